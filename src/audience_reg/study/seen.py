"""Which articles of a corpus a saved classifier has seen, by the record beside its weights."""

import os
from typing import Any, NamedTuple

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.near_copies import near_copies
from audience_reg.parallel import blocks
from audience_reg.training.hub.seen import Record, row_keys


class Seen(NamedTuple):
    """What is known of one model and one corpus."""

    articles: np.ndarray  # (articles,) bool: those that it trained or validated on, and their near copies
    is_known: bool  # False if it may have seen others too, since it has no record or an incomplete one
    calibrated: np.ndarray  # (articles,) bool: those to which `trainer.calibrate` fitted its probabilities


def seen_by(model: str | os.PathLike[str], corpus: Corpus) -> Seen:
    record = Record.load(model) or Record(is_complete=False)
    keys = _keys_as_rows(model, corpus, record)
    articles: Any = np.isin(keys, record["rows"]).any(axis=1)
    calibrated: Any = np.isin(keys, record["calibration"]).any(axis=1)
    if len(record["texts"]):
        articles |= np.isin(corpus.text_keys, record["texts"])
    if articles.any():
        copies = near_copies(corpus)
        articles = np.isin(copies, copies[articles])
    return Seen(articles, record.is_complete, calibrated)


def _keys_as_rows(model: str | os.PathLike[str], corpus: Corpus, record: Record) -> np.ndarray:
    """(articles, ways): the key that each would have as a trainer's row, with or without its title, whole or cut."""
    if record.arrays.keys() <= {"texts"}:
        return np.empty((len(corpus.articles), 0), np.uint64)
    lengths = record["lengths"].tolist()
    if lengths:
        from audience_reg.models.loading import load_tokenizer  # slow to import

        tokenizer = load_tokenizer(model)

    def keys(texts: list[str]) -> np.ndarray:
        tokens = [tokenizer(texts, truncation=True, max_length=length)["input_ids"] for length in lengths]
        decoded = [tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in tokens]
        return np.column_stack([row_keys(way) for way in (texts, *decoded)])

    articles = corpus.table("articles")
    columns = [corpus.text_column()]
    if articles["title"].null_count < len(articles):
        columns.append(articles["text"])
    return np.hstack([np.vstack([keys(one[block].to_pylist()) for block in blocks(len(one))]) for one in columns])
