"""Texts to token ids to padded batches, in Arrow and NumPy, so that a large corpus never becomes Python lists."""

import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import default_data_collator

from audience_reg.models.loading import reads_words
from audience_reg.models.tokenizer import clip_words
from audience_reg.ngrams.tokens import IDS, Texts, TokenReader, blocks, can_be_cut
from audience_reg.parallel import progress


def token_column(tokenizer: Any, texts: Texts) -> pa.ChunkedArray:
    """Each text's ids, truncated, and never empty: a decoder's tokenizer adds nothing to an empty text."""
    return token_reader(tokenizer)(texts)


def mapped_token_column(tokenizer: Any, texts: Texts) -> pa.ChunkedArray:
    """The same, mapped from a nameless file, which goes when the column does."""
    schema = pa.schema({"ids": IDS})
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for ids in map(token_reader(tokenizer), progress("Tokenizing", blocks(texts, 4096))):
                writer.write(pa.table([ids], schema=schema))
        file.flush()
        return pa.ipc.open_stream(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).read_all()["ids"]


def token_reader(tokenizer: Any) -> Callable[[Texts], pa.ChunkedArray]:
    """`token_column` for several calls. That of an n-gram model remembers the words of earlier ones."""
    if can_be_cut(getattr(tokenizer, "backend_tokenizer", None), vars(tokenizer)):
        return TokenReader(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False), tokenizer.model_max_length)
    return partial(_by_tokenizer, tokenizer)


def _by_tokenizer(tokenizer: Any, texts: Texts) -> pa.ChunkedArray:
    parts = []
    for block in map(pa.Array.to_pylist, blocks(texts, 512)):
        if reads_words(tokenizer):
            block = [clip_words(text, tokenizer.model_max_length) for text in block]
        parts.append(pa.array(tokenize(tokenizer, block), IDS))
    return pa.chunked_array(parts, IDS)


def tokenize(tokenizer: Any, texts: list[str], max_length: int | None = None) -> list[list[int]]:
    """Each text's ids, never empty: a decoder's tokenizer adds nothing to an empty text."""
    if not texts:
        return []
    encoded = tokenizer(texts, truncation=True, max_length=max_length, return_attention_mask=False)["input_ids"]
    return [ids or [tokenizer.pad_token_id or 0] for ids in encoded]


def pad_ids(rows: Sequence[Any], pad_id: int, side: str = "right") -> dict[str, torch.Tensor]:
    sizes = np.array([len(row) for row in rows])
    mask = np.arange(sizes.max())[:: -1 if side == "left" else 1] < sizes[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}


class IdCollator:
    """Pads `input_ids` as `DataCollatorWithPadding` does, many times faster if the rows hold NumPy arrays."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = pad_ids([row["input_ids"] for row in rows], self.tokenizer.pad_token_id, self.tokenizer.padding_side)
        others = [name for name in rows[0] if name not in (*batch, "length")]
        return batch | default_data_collator([{name: row[name] for name in others} for row in rows])
