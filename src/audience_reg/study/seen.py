"""Which articles of a corpus saved classifiers have seen, by the records beside their weights."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.near_copies import near_copies
from audience_reg.parallel import blocks
from audience_reg.training.hub.seen import Record, row_keys


class Seen(NamedTuple):
    """What is known of some models and one corpus."""

    articles: np.ndarray  # (articles,) bool: those that any of them trained or validated on, and their near copies
    calibrated: np.ndarray  # (articles,) bool: those to which `trainer.calibrate` fitted any one's probabilities
    unrecorded: list[str]  # the models that may have seen others too, since they have no record or an incomplete one


def seen_by(models: Iterable[str], corpus: Corpus) -> Seen:
    articles, calibrated = np.zeros((2, len(corpus.articles)), bool)
    unrecorded = []
    for model in models:
        record = Record.load(model) or Record(is_complete=False)
        if not record.is_complete:
            unrecorded.append(model)
        if len(record["texts"]):
            articles |= np.isin(corpus.text_keys, record["texts"])
        if record.arrays.keys() - {"texts"}:
            keys = _keys_as_rows(model, corpus, record["lengths"].tolist())
            articles |= np.isin(keys, record["rows"]).any(axis=1)
            calibrated |= np.isin(keys, record["calibration"]).any(axis=1)
    if articles.any():
        copies = near_copies(corpus)
        articles = np.isin(copies, copies[articles])
    return Seen(articles, calibrated, unrecorded)


def _keys_as_rows(model: str, corpus: Corpus, lengths: list[int]) -> np.ndarray:
    """(articles, ways): the key that each would have as a trainer's row, with or without its title, whole or cut."""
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
