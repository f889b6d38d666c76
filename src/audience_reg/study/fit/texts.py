"""Articles' texts and tokens, kept in Arrow so that only a block at a time becomes Python objects."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from audience_reg.models.token_columns import token_reader
from audience_reg.parallel import blocks, progress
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
        common = common_rows.get()
        if common and common.texts.column is self.column and np.isin(common.texts.rows, self.rows).all():
            return common.texts
        return self

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):  # `take` would first join all the chunks of the column
            return [self.column[row].as_py() for row in self.rows[place].tolist()]
        return self.column[int(self.rows[place])].as_py()

    def __iter__(self) -> Iterator[str]:
        return (text for block in blocks(len(self), BLOCK) for text in self[block])


class CommonRows(NamedTuple):
    """Texts on which several folds train, and their tokens under the hash of the latest tokenizer."""

    texts: Texts
    tokens: dict[str, pa.Table]


common_rows: ContextVar[CommonRows | None] = ContextVar("common_rows", default=None)


def token_table(tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
    """The columns `input_ids` and `length`. The `common_rows` are tokenized once."""
    common = common_rows.get()
    if not common or texts.for_vocabulary() is texts or not tokenizer.is_fast:
        return _tokenized(tokenizer, texts)
    key = content_hash(tokenizer.backend_tokenizer.to_str(), tokenizer.model_max_length, tokenizer.truncation_side)
    if key not in common.tokens:
        common.tokens.clear()
        common.tokens[key] = _tokenized(tokenizer, common.texts)
    others = np.setdiff1d(texts.rows, common.texts.rows)
    table = pa.concat_tables([common.tokens[key], _tokenized(tokenizer, Texts(texts.column, others))])
    return table.take(pc.index_in(texts.rows, pa.array(np.append(common.texts.rows, others))))


def _tokenized(tokenizer: PreTrainedTokenizerBase, texts: Texts) -> pa.Table:
    """Mapped from a nameless file, which goes when the table does."""
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "length": pa.int32()})
    read = token_reader(tokenizer)
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for block in progress("Tokenizing", blocks(len(texts), BLOCK)):
                ids = read(texts[block])
                writer.write_table(pa.table({"input_ids": ids, "length": pc.list_value_length(ids)}, schema))
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()
