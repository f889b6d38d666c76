"""Articles' texts and tokens, kept in Arrow so that only a block at a time becomes Python objects."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from audience_reg.models import token_column
from audience_reg.parallel import progress

BLOCK = 2048


class Texts(Sequence[str]):
    """Some rows of a column of strings."""

    def __init__(self, column: pa.Array | pa.ChunkedArray, rows: np.ndarray | None = None) -> None:
        self._column = column
        self._rows = np.arange(len(column)) if rows is None else rows

    def take(self, rows: np.ndarray) -> "Texts":
        return Texts(self._column, self._rows[rows])

    def arrow(self) -> pa.Array | pa.ChunkedArray:
        """Without a copy, if these are all the rows."""
        if np.array_equal(self._rows, np.arange(len(self._column))):
            return self._column
        return self._column.take(self._rows)

    def blocks(self) -> Iterator[list[str]]:
        return (self[start : start + BLOCK] for start in range(0, len(self), BLOCK))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):  # `take` would first join all the chunks of the column
            return [self._column[row].as_py() for row in self._rows[place].tolist()]
        return self._column[int(self._rows[place])].as_py()

    def __iter__(self) -> Iterator[str]:
        return (text for block in self.blocks() for text in block)


def token_table(tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
    """The columns `input_ids` and `length`, mapped from a nameless file that goes when they do."""
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "length": pa.int32()})
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for start in progress("Tokenizing", range(0, len(texts), BLOCK)):
                ids = token_column(tokenizer, texts[start : start + BLOCK])
                writer.write_table(pa.table({"input_ids": ids, "length": pc.list_value_length(ids)}, schema))
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()
