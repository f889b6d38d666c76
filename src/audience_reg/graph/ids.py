"""Ids as text, whatever they came as, and their numbering."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.errors import InputError
from audience_reg.graph.sparse import Lookup
from audience_reg.parallel import blocks

TEXT = pa.large_string()


def id_column(values: Any, name: str) -> pa.ChunkedArray:
    """Check a sequence of ids. Integers stay integers here, which takes far less memory than their digits."""
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a sequence of ids, not one {type(values).__name__}. Put it in a list.")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _to_arrow(values, name)
    column = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    if not len(column):
        return pa.chunked_array([pa.array([], TEXT)])
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string_view(column.type):
        column = column.cast(TEXT)
    is_text = column.type in (pa.string(), TEXT)
    if column.null_count or (is_text and pc.any(pc.equal(column, "")).as_py()):
        missing = pc.fill_null(pc.equal(column, ""), True) if is_text else pc.is_null(column)
        raise InputError(f"{name}[{pc.index(missing, True).as_py()}] is empty. Drop the rows that have no id.")
    if not is_text and not pa.types.is_integer(column.type):
        raise InputError(
            f"{name} holds {column.type} values, but ids are strings or integers: long ids lose digits as floats. "
            "Read the column as text, for example with dtype=str."
        )
    return column


def _to_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if not hasattr(values, "dtype"):
        values = list(values)
    elif not hasattr(values, "iloc"):
        values = np.asarray(values)
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} has the shape {values.shape}. Pass one flat sequence of ids.")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # integers among strings, or beyond 64 bits
        for place, value in enumerate(values):
            if not isinstance(value, str | int | np.integer):
                raise InputError(f"{name}[{place}] is {value!r}, but ids are strings or integers.") from None
        return pa.array([str(value) for value in values], TEXT)


def as_text(values: Any, name: str) -> pa.Array:
    return id_column(values, name).cast(TEXT).combine_chunks()


def number(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct ids as sorted text, and each row's place among them.

    Sorting as text makes the numbering, and so a fit, the same for any order of rows and either type of id.
    """
    distinct = pc.unique(column)
    text = distinct.cast(TEXT)
    order = pc.sort_indices(text)
    return text.take(order), pc.index_in(column, distinct.take(order)).to_numpy()


def number_pairs(first: pa.ChunkedArray, second: pa.ChunkedArray) -> tuple[pa.Array, Lookup, Lookup]:
    """As `number`, over two columns together. Each comes back as a function from a range of rows to their places.

    Integers are looked up on demand, so that nothing as long as the columns is made.
    """
    if first.type != second.type:
        first = first.cast(TEXT)
        second = second.cast(TEXT)
    if not pa.types.is_integer(first.type):
        ids, codes = number(pa.chunked_array(first.chunks + second.chunks))
        return ids, codes[: len(first)].__getitem__, codes[len(first) :].__getitem__
    distinct = first[:0].to_numpy()
    for part in blocks(len(first), 2**21):
        distinct = np.concatenate([distinct, first[part].to_numpy(), second[part].to_numpy()])
        distinct.sort()
        distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
    text = pa.array(distinct).cast(TEXT)
    order = pc.sort_indices(text)
    ids = text.take(order)
    find = pd.Index(distinct[order.to_numpy()]).get_indexer
    del text, order
    pa.default_memory_pool().release_unused()  # Arrow keeps what it has freed, which NumPy cannot then use
    return ids, lambda part: find(first[part].to_numpy()), lambda part: find(second[part].to_numpy())


def places(wanted: pa.Array, ids: pa.Array) -> np.ndarray:
    """Where each wanted id stands in `ids`; -1 if nowhere."""
    return pc.index_in(wanted, ids).fill_null(-1).to_numpy()
