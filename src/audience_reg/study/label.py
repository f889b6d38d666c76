"""Judge every article of a corpus by its text and its audience, and doubt the labels that look wrong."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import erf

from audience_reg.data import Corpus, Split, visible_labels
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.study.lines import score_lines
from audience_reg.training.teacher import AudienceTeacher, teach
from audience_reg.training.teacher.corpus import require_room

logger = logging.getLogger(__name__)

BLOCK = 4096  # lines held in memory at a time


def label(
    data: Any,
    *,
    labels: int | None = None,
    label_fraction: float = 1.0,
    seed: int = 42,
    text_encoder: Any = None,
    columns: dict[str, str] | None = None,
    **reading: Any,
) -> Iterator[dict[str, Any]]:
    """For each article, in order: `id`, the likeliest `label`, its `score`, and every label's in `scores`.

    A labelled article is judged without its own label or that of a copy. It also has that label as `given`, and
    `doubt`: the probability, going by all else, that it is wrong. With several labels per article, `labels` lists
    those that apply, and `doubt` is that of the likeliest mistake. A regression's value is `target`, and `doubt` is
    the probability that a right target would lie closer to it.

    The teacher is fitted by this call, on every article of the corpus. The lines are made as they are taken.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        labels: Keep so many labels and hide the rest, to see what a few would give.
        label_fraction: The same with a share of the labels.
        text_encoder: A pretrained model (Hub id, folder, or object with `encode`) as one more view of the text.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Example:
        >>> lines = list(label("corpus"))
        >>> doubted = sorted((line for line in lines if "doubt" in line), key=lambda line: -line["doubt"])
    """
    if labels is not None and not isinstance(labels, int | np.integer):
        raise InputError("`labels` is how many labels to keep. Give a table of labels to `Corpus.load(data, labels=)`.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be 0 or more.")
    corpus = Corpus.load(data, columns=columns, **reading)
    rows = np.arange(len(corpus.articles))
    given = corpus.labels()
    if not is_labelled(given).any() or (corpus.task == SINGLE_LABEL and len(corpus.label_names) < 2):
        found = f'only the label "{corpus.label_names[0]}"' if is_labelled(given).any() else "no labels"
        raise InputError(f"{corpus.name} has {found}. Label a few articles of each class: the others go by them.")
    if labels is not None or label_fraction != 1:
        given = visible_labels(corpus, Split(rows, rows[:0], rows[:0]), label_fraction, seed, labels)
    vectors = None
    if text_encoder is not None:
        from audience_reg.training.encoders import encode_texts  # torch takes a while to import

        require_room(corpus, rows)  # not only after hours of encoding
        vectors = encode_texts(text_encoder, corpus.text_column())
    teacher = teach(corpus, rows, given, use_audience=len(corpus.shares) > 0, seed=seed, text_vectors=vectors)
    logger.info("%s", _account(teacher, given))
    return _lines(corpus, given, teacher.judged)


def doubts(given: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """(n,) between 0 and 1 for labelled articles, from their labels and their rows of `AudienceTeacher.judged`."""
    if task_of(given) == SINGLE_LABEL:
        return 1 - judged[np.arange(len(given)), given]
    errors = np.abs(judged - given.reshape(judged.shape)).max(1)
    if task_of(given) == MULTI_LABEL:
        return errors
    # The errors' standard deviation, by their median so that the wrong targets themselves do not widen it.
    spread = 1.4826 * np.median(errors) or errors.mean() or 1
    return erf(errors / (spread * np.sqrt(2)))


def _lines(corpus: Corpus, given: np.ndarray, judged: np.ndarray) -> Iterator[dict[str, Any]]:
    names = corpus.label_names
    known = is_labelled(given)
    doubt = np.zeros(len(given))
    doubt[known] = doubts(given[known], judged[known])
    for start in range(0, len(given), BLOCK):
        ids = corpus.table("articles")["id"][start : start + BLOCK].to_pylist()
        for row, line in enumerate(score_lines(ids, names, judged[start : start + BLOCK], corpus.task), start):
            if known[row]:
                line |= {"given": _shown(given[row], names, corpus.task), "doubt": round(float(doubt[row]), 6)}
            yield line


def _shown(given: Any, names: list[str], task: str) -> Any:
    if task == MULTI_LABEL:
        return [name for name, applies in zip(names, given, strict=True) if applies]
    return float(str(given)) if task == REGRESSION else names[given]  # by its digits, 0.1 stays 0.1


def _account(teacher: AudienceTeacher, given: np.ndarray) -> str:
    weights = ", ".join(f"{name} {weight:.0%}" for name, weight in teacher.view_weights.items() if weight >= 0.005)
    return f"Judged {len(given):,} articles from {is_labelled(given).sum():,} labels. What decided: {weights}."
