"""Tables that a program holds: a DataFrame, a Dataset, a DatasetDict, a list of texts."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import IterableDataset

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.tables import StagedTable, from_memory, is_table
from audience_reg.data.schema import PARTS, READ
from audience_reg.errors import InputError


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def open_table(draft: CorpusBuilder, data: Any, table: str, name: str | None = None) -> StagedTable:
    if isinstance(data, pd.Series):
        data = data.to_frame("text")
    elif isinstance(data, pa.Array | pa.ChunkedArray):
        data = {"text": data}
    elif isinstance(data, IterableDataset) or (isinstance(data, Iterable) and not is_table(data)):
        rows = data.tolist() if isinstance(data, np.ndarray) else list(data)
        data = rows if rows and all(isinstance(row, Mapping) for row in rows) else {"text": rows}
    elif not is_table(data):
        raise InputError(f"{table} is of type {type(data).__name__}. Pass a path, a DataFrame, a Dataset or a list.")
    raw = from_memory(draft.db, data, name or table, draft.columns.wanted(table))
    raw.optional = table == "articles"
    return raw


def name_splits(parts: list[tuple[str, StagedTable]]) -> None:
    """Say in a column which split each part is, if one is for testing."""
    known = {name for names in PARTS.values() for name in names}
    if {split.lower() for split, _ in parts} & set(PARTS["test"]) and len({split for split, _ in parts}) > 1:
        for split, raw in parts:
            raw.add_column("split", split if split.lower() in known else None)


def open_tables(draft: CorpusBuilder, data: Any) -> list[tuple[str, StagedTable]]:
    """One table of articles, or a dict of tables: either ours by their names, or the splits of the articles."""
    if not (isinstance(data, Mapping) and data and all(_is_whole_table(one) for one in data.values())):
        return [("articles", open_table(draft, data, "articles"))]
    if "articles" in data:
        for name in data.keys() - READ.keys():
            raise InputError(f'A corpus has no table "{name}". Choose from {", ".join(READ)}.')
        return [(table, open_table(draft, one, table)) for table, one in data.items()]
    parts = [(str(split), open_table(draft, one, "articles", str(split))) for split, one in data.items()]
    name_splits(parts)
    return [("articles", raw) for _, raw in parts]


def _is_whole_table(data: Any) -> bool:
    if isinstance(data, Mapping):  # unless it is a column as `DataFrame.to_dict` gives it
        return not any(isinstance(values, str) or np.isscalar(values) or values is None for values in data.values())
    return is_table(data) or isinstance(data, IterableDataset)
