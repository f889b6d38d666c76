"""Check what the teacher is given, and bring it into one form."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from audience_reg.data.duplicates import copies_among
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, UNLABELLED, Task, can_learn
from audience_reg.data.values import as_list, is_missing
from audience_reg.errors import InputError

Texts: TypeAlias = Sequence[str | None] | pa.Array | pa.ChunkedArray
Labels = Sequence[Any] | np.ndarray

NOTHING_TO_LEARN = {
    SINGLE_LABEL: "labels of two classes or more",
    MULTI_LABEL: "two articles whose labels differ",
    REGRESSION: "two different targets",
}


def checked_texts(texts: Texts) -> pa.Array:
    """One Arrow array, in which a missing text is an empty one."""
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    is_arrow = isinstance(texts, pa.Array | pa.ChunkedArray)
    column: pa.Array = texts if is_arrow and _holds_strings(texts) else _encoded(as_list(texts))
    strings = column.cast(pa.large_string()).fill_null("")
    return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings


def _holds_strings(column: pa.Array | pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def _encoded(texts: list[Any]) -> pa.Array:
    texts = ["" if is_missing(text) else text for text in texts]
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"texts[{row}] is a {type(text).__name__}. Give each article's text as a string.")
    return pa.array([text.encode(errors="replace") for text in texts], pa.large_binary())


def checked_labels(labels: Labels, articles: int, num_labels: int | None) -> tuple[np.ndarray, int]:
    """The labels in the form of `data.labels`, and the width of a prediction."""
    if len(labels) != articles:
        raise InputError(f"labels has {len(labels)} entries for {articles} texts. Give one each, -1 if unknown.")
    labels, kind = _without_lone_column(labels)
    task = Task.infer(labels, num_labels, kind)
    if task.kind == REGRESSION and isinstance(labels, np.ndarray) and labels.dtype.kind == "f":
        # In an array of floats only NaN is unlabelled, as in a corpus.
        values = np.where(labels == UNLABELLED, labels, task.read(labels))
    else:
        values = task.read(labels)
    if not can_learn(values):
        raise InputError(f"The teacher needs {NOTHING_TO_LEARN[task.kind]}. Label more articles.")
    return values, task.outputs


def _without_lone_column(labels: Labels) -> tuple[Labels, str | None]:
    """A single column is one label that applies or not if it holds only 0 and 1, and otherwise a plain list."""
    first: Any = next((label for label in labels if not is_missing(label)), None)
    if np.shape(first) != (1,):
        return labels, None
    values = Task(REGRESSION, 1).read(labels)
    if np.isin(values[~np.isnan(values)], (0, 1)).all():
        return values[:, None], MULTI_LABEL
    return values, None


def checked_vectors(vectors: Any, articles: int) -> np.ndarray:
    """(articles, D) finite floats."""
    vectors = np.asarray(vectors)
    if vectors.ndim != 2 or len(vectors) != articles or vectors.dtype.kind not in "iuf" or not vectors.shape[1]:
        raise InputError(f"text_vectors has the shape {vectors.shape}. Give {articles} rows of numbers, one per text.")
    if not np.isfinite(vectors).all():
        raise InputError("text_vectors holds NaN or infinity. Give a row of zeros for a text that has no vector.")
    return vectors.astype(np.float32, copy=False)


def checked_copies(copies: Sequence[int] | np.ndarray | None, texts: pa.Array, known: np.ndarray) -> np.ndarray:
    """A number for each article, shared by labelled copies. Unless given, copies are found as in a corpus."""
    if copies is None:
        numbers = -1 - np.arange(len(known))
        numbers[known] = copies_among(texts.filter(known))
        return numbers
    if np.shape(copies) != known.shape:
        raise InputError(f"copies has the shape {np.shape(copies)}. Give a number for each of {len(known)} texts.")
    return np.asarray(copies)
