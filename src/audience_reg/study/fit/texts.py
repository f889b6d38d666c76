"""Articles' texts and tokens, kept in Arrow so that only a block at a time becomes Python objects."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from audience_reg.models import token_column
from audience_reg.parallel import progress
from audience_reg.storage.memo import content_hash

BLOCK = 2048


class Texts(Sequence[str]):
    """Some rows of a column of strings."""

    def __init__(self, column: pa.Array | pa.ChunkedArray, rows: np.ndarray | None = None) -> None:
        self.column = column
        self.rows = np.arange(len(column)) if rows is None else rows

    def take(self, rows: np.ndarray) -> "Texts":
        return Texts(self.column, self.rows[rows])

    def arrow(self) -> pa.Array | pa.ChunkedArray:
        """Without a copy, if these are all the rows."""
        if np.array_equal(self.rows, np.arange(len(self.column))):
            return self.column
        return self.column.take(self.rows)

    def for_vocabulary(self) -> "Texts":
        """Those from which to make a vocabulary: all, or in a fold those that it has in common with the others."""
        common = self.common_rows()
        return self if common is None else common.texts

    def common_rows(self) -> "CommonRows | None":
        """The `CommonRows` in use, if these texts hold every one of them."""
        common = _common.get()
        if common is None or common.texts.column is not self.column:
            return None
        return common if np.isin(common.texts.rows, self.rows).all() else None

    def blocks(self) -> Iterator[list[str]]:
        return (self[start : start + BLOCK] for start in range(0, len(self), BLOCK))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):  # `take` would first join all the chunks of the column
            return [self.column[row].as_py() for row in self.rows[place].tolist()]
        return self.column[int(self.rows[place])].as_py()

    def __iter__(self) -> Iterator[str]:
        return (text for block in self.blocks() for text in block)


class CommonRows:
    """Rows of a column on which several folds train. They are tokenized once."""

    def __init__(self, column: pa.Array, rows: np.ndarray) -> None:
        self.texts = Texts(column, rows)
        self._tokens: dict[str, pa.Table] = {}  # of the latest tokenizer, under its hash

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the runs in here."""
        token = _common.set(self)
        try:
            yield
        finally:
            _common.reset(token)

    def token_table(self, tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
        """Of `texts`, which hold these rows and some others."""
        key = content_hash(tokenizer.backend_tokenizer.to_str(), tokenizer.model_max_length, tokenizer.truncation_side)
        if key not in self._tokens:
            self._tokens = {key: _tokenized(tokenizer, self.texts)}
        others = Texts(texts.column, np.setdiff1d(texts.rows, self.texts.rows))
        table = pa.concat_tables([self._tokens[key], _tokenized(tokenizer, others)])
        rows = np.concatenate([self.texts.rows, others.rows])
        return table.take(pc.index_in(texts.rows, pa.array(rows)))


_common: ContextVar[CommonRows | None] = ContextVar("common_rows", default=None)


def token_table(tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
    """The columns `input_ids` and `length`."""
    common = texts.common_rows()
    if common is None or not tokenizer.is_fast:
        return _tokenized(tokenizer, texts)
    return common.token_table(tokenizer, texts)


def _tokenized(tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
    """Mapped from a nameless file, which goes when the table does."""
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "length": pa.int32()})
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for start in progress("Tokenizing", range(0, len(texts), BLOCK)):
                ids = token_column(tokenizer, texts[start : start + BLOCK])
                writer.write_table(pa.table({"input_ids": ids, "length": pc.list_value_length(ids)}, schema))
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()
