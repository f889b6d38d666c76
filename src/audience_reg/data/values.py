"""Cells and columns, whether they come from Python, NumPy, pandas, Arrow or torch."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def is_missing(value: object) -> bool:
    """None, or what pandas puts in an empty cell."""
    return value is None or value is pd.NA or (isinstance(value, float | np.floating) and value != value)


def to_python(value: Any) -> Any:
    """An array, a tensor or one of their scalars as a Python list or number. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(column: Any) -> list[Any]:
    """A column of any of these libraries as a list."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return list(to_python(column))


def places(wanted: pa.Array | pa.ChunkedArray, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Where each wanted id stands in `ids`; -1 if nowhere."""
    return pc.index_in(wanted, ids).fill_null(-1).to_numpy()


def number_ids(column: pa.ChunkedArray, text: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """The distinct ids, sorted as this type of `text`, and each row's place among them.

    The numbering is thus the same for any order of rows, and for integers as for their digits.
    """
    encoded = column.dictionary_encode().combine_chunks()
    ids = encoded.dictionary.cast(text)
    order = pc.sort_indices(ids)
    return ids.take(order), np.argsort(order).astype(np.int32)[encoded.indices]
