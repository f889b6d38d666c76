"""A teacher that labels training articles from their text and their audience, for a text-only student to learn."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from audience_reg.data import Audiences
from audience_reg.data.audiences import is_missing
from audience_reg.errors import InputError
from audience_reg.training.teacher import views
from audience_reg.training.teacher.evidence import class_shares, is_informative, weigh
from audience_reg.training.teacher.judges import Folds, propagate, ridge

logger = logging.getLogger(__name__)

TEXT, AUDIENCE, USER_VECTORS = "text", "audience", "user_vectors"
AUDIENCE_GUESS = 0.8  # before labels are consulted, the weight of the judges that see an informative audience
SHARPNESS = 2.0  # logits are multiplied by this: a student learns a little more from firmer targets


class AudienceTeacher:
    """Gives the unlabelled training articles class probabilities, from every view of them that proves useful.

    With `use_audience=False` it does the same from the text alone, which is self-training. After `fit`:

    - `probabilities` (n, C) is the `teacher_probs` column for `AudienceTrainer`. Labelled rows are all zero.
    - `view_weights` maps each view to its share of the decision; 0 means that it was not used.
    - `informative_views` names the views of the audience that beat chance. With none, the result is self-training's.

    >>> teacher = AudienceTeacher().fit(texts, labels, audiences=user_ids_per_article)
    >>> train = train.add_column("teacher_probs", teacher.probabilities.tolist())
    """

    probabilities: np.ndarray
    view_weights: dict[str, float]
    informative_views: list[str]

    def __init__(self, use_audience: bool = True, seed: int = 0) -> None:
        self.use_audience = use_audience
        self.seed = seed

    def fit(
        self,
        texts: Sequence[str | None],
        labels: Sequence[int | None] | np.ndarray,
        *,
        audiences: Audiences | Sequence[Sequence[str]] | None = None,
        user_texts: Mapping[str, Audiences | Sequence[Sequence[str]]] | None = None,
        user_vectors: Any = None,
        num_labels: int | None = None,
    ) -> Self:
        """Judge these articles, which must be training articles only.

        `labels` are class numbers, negative or None where unknown. `audiences` lists the ids of everyone who shared
        each article. `user_texts` maps a name of your choice to each article's list of its users' texts.
        `user_vectors` is any object with `encode(user_ids)`, such as a fitted `UserGraphEncoder`.
        """
        texts = _checked_texts(texts)
        numbers, classes = _checked_labels(labels, len(texts), num_labels)
        others = _audience_views(len(texts), audiences, user_texts, user_vectors) if self.use_audience else {}
        return self._judge(views.text_view(texts), others, numbers, classes)

    def _judge(self, text: views.View, others: dict[str, views.View], labels: np.ndarray, classes: int) -> Self:
        present = np.unique(labels[labels >= 0])  # a class without a label cannot be taught
        labels = np.where(labels >= 0, np.searchsorted(present, labels), -1)
        folds = Folds(labels, len(present), self._random("folds"))

        scores = [ridge(text.features, folds), propagate(text.graph, folds)]
        credit = [{TEXT: 1.0}, {TEXT: 1.0}]
        logits, weights = _combine(scores, labels, folds, [[0.5, 0.5]])

        beliefs = np.where(labels[:, None] >= 0, folds.one_hot[:, 0], softmax(logits, axis=1))
        useful = [
            name
            for name, view in others.items()  # a follow graph's communities are often topics, and no more
            if is_informative(view.graph, beliefs, labels, self._random(name), confirm=name == USER_VECTORS)
        ]
        for name in useful:
            # On one graph a label can reach a retelling of its story through the text, then go on through the users.
            graph = views.joint_graph(text.graph, others[name].graph)
            scores += [ridge(others[name].features, folds), propagate(graph, folds)]
            credit += [{name: 1.0}, {TEXT: 0.5, name: 0.5}]
        if useful:
            without = [0.5, 0.5] + [0.0, 0.0] * len(useful)
            with_audience = [(1 - AUDIENCE_GUESS) / 2] * 2 + [0.0, AUDIENCE_GUESS / len(useful)] * len(useful)
            logits, weights = _combine(scores, labels, folds, [without, with_audience])
        elif others:
            logger.info("The audiences agree with the labels and texts no more than by chance, so they are not used.")

        frequencies = class_shares(softmax(logits, axis=1), labels, folds.prior)
        self.probabilities = np.zeros((len(labels), classes), np.float32)
        self.probabilities[np.ix_(labels < 0, present)] = _aligned(SHARPNESS * logits[labels < 0], frequencies)
        self.informative_views = useful
        shares = weights / weights.sum() if weights.any() else np.eye(len(weights))[0]
        self.view_weights = {
            name: float(shares @ [parts.get(name, 0.0) for parts in credit]) for name in (TEXT, *others)
        }
        return self

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that adding a view changes nothing about the others."""
        return np.random.default_rng([self.seed, zlib.crc32(str(purpose).encode())])


def _combine(
    scores: list[np.ndarray], labels: np.ndarray, folds: Folds, guesses: list[list[float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Every article's logits, and the judges' weights."""
    stacked = np.stack(scores, axis=2).astype(np.float64)
    if len(folds.held_out) == (labels >= 0).sum():
        stacked -= stacked[folds.held_out].mean(0)  # the prior describes the labelled articles, not always the others
    weights = weigh(stacked[folds.held_out], labels[folds.held_out], folds.prior, np.array(guesses))
    return stacked @ weights + np.log(folds.prior), weights


def _aligned(logits: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Probabilities, shifted until the classes are as common as `prior` says. Else a rare class would die out."""
    shift = np.zeros(len(prior))
    for _ in range(100):
        # Ten imagined articles that fit the prior keep a handful of real ones from being forced to.
        totals = softmax(logits + shift, axis=1).sum(0) + 10 * softmax(np.log(prior) + shift)
        shift += np.log(prior * totals.sum() / totals)
    return softmax(logits + shift, axis=1)


def _audience_views(
    articles: int, audiences: Any, user_texts: Mapping[str, Any] | None, user_vectors: Any
) -> dict[str, views.View]:
    found = {}
    if user_vectors is not None and (audiences is None or not hasattr(user_vectors, "encode")):
        raise InputError("user_vectors needs an `encode(user_ids)` method, and `audiences` to say who shared what.")
    if user_texts is not None and not isinstance(user_texts, Mapping):
        raise InputError('user_texts maps names to texts, as in {"description": texts_per_article}.')
    if audiences is not None:
        shares, user_ids = views.memberships(audiences, "audiences", articles)
        found[AUDIENCE] = views.share_view(shares)
        if user_vectors is not None:
            found[USER_VECTORS] = views.user_vector_view(shares, user_ids, user_vectors)
    for name, written in (user_texts or {}).items():
        if name in (TEXT, AUDIENCE, USER_VECTORS):
            raise InputError(f"user_texts has the key {name!r}, which names another view. Choose another name.")
        found[name] = views.user_text_view(*views.memberships(written, f"user_texts[{name!r}]", articles, words=True))
    if not found:
        logger.warning("The teacher was given no audiences, so it judges by the text alone.")
    return found


def _checked_texts(texts: Any) -> list[str]:
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    texts = ["" if is_missing(text) else text for text in texts]
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"texts[{row}] is a {type(text).__name__}. Give each article's text as a string.")
    return texts


def _checked_labels(labels: Any, articles: int, num_labels: int | None) -> tuple[np.ndarray, int]:
    """Class numbers with -1 for unknown, and the number of classes."""
    values = np.array([-1 if is_missing(label) else label for label in labels])
    if values.shape != (articles,):
        raise InputError(f"labels has the shape {values.shape} for {articles} texts. Give one each, -1 if unknown.")
    if values.dtype.kind not in "biuf" or (values % 1).any():
        raise InputError("labels must be class numbers (0, 1, ...), with -1 or None for an unlabelled article.")
    values = values.astype(np.int64).clip(min=-1)
    if len(known := np.unique(values[values >= 0])) < 2:
        raise InputError(f"The teacher needs labels of two classes or more, and these articles have {known.tolist()}.")
    if num_labels is not None and known[-1] >= num_labels:
        raise InputError(f"labels holds {known[-1]}, and num_labels is {num_labels}. Classes are numbered from 0.")
    return values, num_labels or int(known[-1]) + 1
