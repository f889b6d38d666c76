"""Texts to token ids to padded batches, in Arrow and NumPy, so that a large corpus never becomes Python lists."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import default_data_collator

from audience_reg.errors import InputError
from audience_reg.models.loading import reads_words
from audience_reg.models.tokenizer import clip_words, encode, is_ngram_tokenizer, split_words

Texts: TypeAlias = Iterable[str] | pa.Array | pa.ChunkedArray
IDS = pa.list_(pa.int32())
BLOCK_BYTES = 2**24


def text_column(texts: Texts) -> pa.ChunkedArray:
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        try:
            texts = pa.array(list(texts), pa.large_string(), from_pandas=True)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(f"Give each article's text as a string of valid Unicode. {error}") from error
    return texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([texts])


def in_one_piece(texts: pa.ChunkedArray) -> pa.Array:
    """A missing text is an empty one."""
    return texts.cast(pa.large_string()).combine_chunks().fill_null("")


def blocks(texts: pa.ChunkedArray, most: int) -> Iterator[pa.Array]:
    ends = pc.binary_length(texts).fill_null(0).to_numpy().cumsum(dtype=np.int64)
    start = 0
    while start < len(texts):
        stop = min(start + most, int(np.searchsorted(ends, ends[start] + BLOCK_BYTES, "right")))
        yield in_one_piece(texts[start:stop])
        start = stop


def token_column(tokenizer: Any, texts: Texts) -> pa.ChunkedArray:
    """Each text's ids, truncated, and never empty: a decoder's tokenizer adds nothing to an empty text."""
    texts = text_column(texts)
    if is_ngram_tokenizer(tokenizer):
        return pa.chunked_array([encode(tokenizer, split_words(one)) for one in blocks(texts, len(texts))], IDS)
    parts = []
    for block in map(pa.Array.to_pylist, blocks(texts, 512)):
        if reads_words(tokenizer):
            block = [clip_words(text, tokenizer.model_max_length) for text in block]
        ids = tokenizer(block, truncation=True, return_attention_mask=False)["input_ids"]
        parts.append(pa.array([text or [tokenizer.pad_token_id] for text in ids], IDS))
    return pa.chunked_array(parts, IDS)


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
