"""Cells and columns, whether they come from Python, NumPy, pandas, Arrow or torch."""

from typing import Any

import numpy as np
import pandas as pd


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
