"""Check what the teacher is given, and bring it into one form."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.audiences import is_missing
from audience_reg.data.targets import is_labelled
from audience_reg.errors import InputError

_FORMS = (
    "labels must be class numbers (0, 1, ...) with -1 or None for an unlabelled article, a row of 0 and 1 for each "
    "article, or floats to predict."
)


def checked_texts(texts: Any) -> pa.Array:
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    if not isinstance(texts, pa.Array | pa.ChunkedArray) or "string" not in str(texts.type).partition("<")[0]:
        texts = texts.to_pylist() if hasattr(texts, "to_pylist") else texts
        texts = ["" if is_missing(text) else text for text in texts]
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise InputError(f"texts[{row}] is a {type(text).__name__}. Give each article's text as a string.")
        texts = pa.array([text.encode(errors="replace") for text in texts], pa.large_binary())
    texts = texts.cast(pa.large_string()).fill_null("")
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def checked_labels(labels: Any, articles: int, num_labels: int | None) -> tuple[np.ndarray, int]:
    """The labels in one of the forms of `data.targets`, and the width of a prediction."""
    values = _as_array(labels)
    if len(values) != articles or values.ndim > 2:
        raise InputError(f"labels has the shape {values.shape} for {articles} texts. Give one each, -1 if unknown.")
    if values.dtype.kind not in "biuf" or np.isinf(values).any():
        raise InputError(_FORMS)
    if values.ndim == 2 and (values.shape[1] > 1 or np.isin(values[~np.isnan(values)], (0, 1)).all()):
        return _several(values.astype(np.float32), num_labels)
    values = values.ravel()
    given = values[~np.isnan(values)]
    # pandas turns class numbers into floats as soon as one is missing, so whole numbers are classes unless told.
    if (num_labels == 1 and values.dtype.kind == "f") or (num_labels is None and (given % 1).any()):
        if len(np.unique(given)) < 2:
            raise InputError(f"The teacher needs two different targets, and these articles have {given[:1].tolist()}.")
        return values.astype(np.float64), 1
    if (given % 1).any():
        raise InputError(f"{_FORMS} With floats, num_labels is 1.")
    values = np.where(np.isnan(values), -1, values).astype(np.int64).clip(min=-1)
    if len(known := np.unique(values[values >= 0])) < 2:
        raise InputError(f"The teacher needs labels of two classes or more, and these articles have {known.tolist()}.")
    if num_labels is not None and known[-1] >= num_labels:
        raise InputError(f"labels holds {known[-1]}, and num_labels is {num_labels}. Classes are numbered from 0.")
    return values, num_labels or int(known[-1]) + 1


def _as_array(labels: Any) -> np.ndarray:
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        return labels
    rows = (
        labels.to_pylist() if hasattr(labels, "to_pylist") else labels.tolist() if hasattr(labels, "tolist") else labels
    )
    rows = list(rows)
    shape = next((np.shape(row) for row in rows if not is_missing(row)), ())
    try:
        return np.array([np.full(shape, np.nan) if is_missing(row) else row for row in rows])
    except ValueError as error:
        raise InputError(f"The rows of labels differ in length. {_FORMS}") from error


def _several(values: np.ndarray, num_labels: int | None) -> tuple[np.ndarray, int]:
    given = values[is_labelled(values)]
    if not np.isnan(values[~is_labelled(values)]).all() or ((given < 0) | (given > 1)).any():
        raise InputError("With several labels, each article has a 0 or 1 for every label, or NaN for all of them.")
    if num_labels not in (None, values.shape[1]):
        raise InputError(f"labels has {values.shape[1]} columns, and num_labels is {num_labels}. Make them agree.")
    if not len(given) or (given == given[0]).all():
        raise InputError("The teacher needs two articles whose labels differ. Label more articles.")
    return values, values.shape[1]


def checked_vectors(vectors: Any, articles: int) -> np.ndarray:
    vectors = np.asarray(vectors)
    if vectors.ndim != 2 or len(vectors) != articles or vectors.dtype.kind not in "iuf" or not vectors.shape[1]:
        raise InputError(f"text_vectors has the shape {vectors.shape}. Give {articles} rows of numbers, one per text.")
    if not np.isfinite(vectors).all():
        raise InputError("text_vectors holds NaN or infinity. Give a row of zeros for a text that has no vector.")
    return vectors.astype(np.float32, copy=False)


def checked_copies(copies: Any, texts: pa.Array, known: np.ndarray) -> np.ndarray:
    """A number for each article, shared by labelled copies. Unless given, copies differ only in case and spacing."""
    if copies is not None:
        if np.shape(copies) != known.shape:
            raise InputError(f"copies has the shape {np.shape(copies)}. Give a number for each of {len(known)} texts.")
        return np.asarray(copies)
    plain = pc.replace_substring_regex(pc.utf8_lower(texts.filter(known)), r"\s+", "")
    copies = -1 - np.arange(len(known))
    copies[known] = np.where(pc.binary_length(plain).to_numpy(), plain.dictionary_encode().indices, copies[known])
    return copies
