"""What the classes are called is evidence: an article that resembles a class's description may belong to it."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from audience_reg.errors import InputError
from audience_reg.linalg import matmul, unit_rows
from audience_reg.training.teacher.inputs import Articles, checked_texts
from audience_reg.training.teacher.learners import Folds, Smoother
from audience_reg.training.teacher.terms import by_blocks
from audience_reg.training.teacher.views import View

logger = logging.getLogger(__name__)

Descriptions = Mapping[Any, str | None] | Sequence[str | None]

PLACEHOLDER = re.compile(r"(label|class)?[\W_\d]*", re.IGNORECASE)  # such as "LABEL_0" or "3"

# Chosen on development folds of the public corpora. A description's *fit* is how many standard deviations more than
# usual the articles of its class resemble it.
GAIN = 1.7  # of a description that fits, beside 1 for a learner's scores. It falls with the root of the class's labels
WORDS_BESIDE_VECTORS = 0.4  # where the descriptions have vectors, the weight of their words beside 1 for those
FULL_FIT = 0.6  # from here a description counts fully
PRIOR_FIT = 1.5  # of one imagined class, which decides where the labels cannot
HALF_CLASS = 2  # labels with which a class counts half in the mean fit of all descriptions
SHRINKAGE = 4  # labels that the mean fit is worth for each class
OWN_WORDS = 0.5  # the weight of an article's own resemblance, beside 1 for each smoothing of the others'


def describe_classes(names: Sequence[Any], descriptions: Mapping[Any, str | None] | None = None) -> list[str]:
    """A text for each class: its description, or else its name. One that is only a number becomes empty."""
    if descriptions is not None and not isinstance(descriptions, Mapping):
        raise InputError('class_descriptions maps a class\'s name to a sentence, as in {"spam": "Unwanted adverts"}.')
    names = [str(name) for name in names]
    texts = [name.replace("_", " ") for name in names]
    numbers = {name.lower(): number for number, name in enumerate(names)}  # a corpus's labels are read in lower case
    numbers |= {name: number for number, name in enumerate(names)}
    for name, text in (descriptions or {}).items():
        number = numbers.get(str(name), numbers.get(str(name).strip().lower()))
        if number is None:
            raise InputError(f'class_descriptions describes "{name}", which is none of the classes {names[:20]}.')
        if not isinstance(text, str | None):
            raise InputError(f'The description of "{name}" is a {type(text).__name__}. Give a sentence.')
        if text is not None:
            texts[number] = text
    return ["" if PLACEHOLDER.fullmatch(text) else text for text in texts]


def checked_descriptions(descriptions: Descriptions | None, classes: int) -> list[str]:
    """A text for each class, from any form that `AudienceTeacher.fit` takes."""
    if descriptions is None:
        return [""] * classes
    if isinstance(descriptions, Mapping) and not any(isinstance(key, str) for key in descriptions):
        return describe_classes(range(classes), descriptions)
    if isinstance(descriptions, str) or len(descriptions) != classes:
        raise InputError(f"class_descriptions needs a text for each of the {classes} classes, in their order.")
    if isinstance(descriptions, Mapping):
        return describe_classes(list(descriptions), descriptions)
    return describe_classes(range(classes), dict(enumerate(descriptions)))


def encode_descriptions(encode: Callable[[list[str]], np.ndarray], descriptions: list[str]) -> np.ndarray | None:
    """Their `class_vectors`. None if all are empty, or if the encoder only looks up the articles that it knows."""
    if not any(descriptions):
        return None
    try:
        return encode(descriptions)
    except (LookupError, ValueError) as error:
        logger.warning("The text encoder cannot read the classes' names (%r), so only their words count.", error)
        return None


def description_evidence(articles: Articles, text: View, smoothers: list[Smoother], folds: Folds) -> np.ndarray | float:
    """(n, fits, C) to add to a learner's standardised scores, or 0. Each fit weighs it by the labels that it sees.

    Few articles hold a description's very words, so the `smoothers` pass their resemblance on to similar ones.
    """
    columns = folds.likelihood.columns
    descriptions = checked_texts([articles.descriptions[column] for column in columns])
    is_described = np.array([bool(articles.descriptions[column]) for column in columns])
    if not is_described.any():
        return 0.0
    assert text.terms
    terms = text.terms.for_texts(descriptions)[:].T.tocsr()
    own = _standardised(np.vstack(by_blocks(text.features, lambda rows: (rows @ terms).toarray(), "Reading classes")))
    by_words = OWN_WORDS * own + sum(_standardised(smooth(own[:, None])[:, 0]) for smooth in smoothers)
    evidence = GAIN * _weighed(_standardised(by_words), folds)
    if articles.text_vectors is not None and articles.class_vectors is not None:
        vectors = unit_rows(articles.class_vectors[columns] * is_described[:, None].astype(np.float32))
        if is_described.sum() > 1:  # what all descriptions have in common tells no class
            vectors[is_described] -= vectors[is_described].mean(0)
        by_vectors = matmul(unit_rows(articles.text_vectors.copy()), vectors.T)
        evidence = WORDS_BESIDE_VECTORS * evidence + GAIN * _weighed(_standardised(by_vectors), folds)
    return evidence


def _standardised(resemblance: np.ndarray) -> np.ndarray:
    """Mean 0 and variance 1 in each column that varies."""
    spread = resemblance.std(0)
    return (resemblance - resemblance.mean(0)) / np.where(spread > 1e-6, spread, np.float32("inf"))


def _weighed(resemblance: np.ndarray, folds: Folds) -> np.ndarray:
    """From (n, C) to (n, fits, C). A description counts if the labels bear out both it and the descriptions at large.

    So wrong names do little harm, and right ones vouch for that of a class without a label.
    """
    seen = folds.seen[:, :, 0].T.astype(np.float32)
    labels = folds.values[:, 0]
    counts = seen @ labels
    totals = seen @ (labels * resemblance[folds.known])
    weights = resemblance.any(0) / (counts + HALF_CLASS)
    mean_fit = ((weights * totals).sum(1) + PRIOR_FIT) / ((weights * counts).sum(1) + 1)
    own_fit = (totals + SHRINKAGE * mean_fit[:, None]) / (counts + SHRINKAGE)
    reliance = (mean_fit[:, None] / FULL_FIT).clip(0, 1) * (own_fit / FULL_FIT).clip(0, 1)
    return resemblance[:, None] * (reliance / np.sqrt(counts + 1))
