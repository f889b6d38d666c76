"""Choose the features of a new `ngrams` model from its training articles, and weigh them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from audience_reg.features import smooth_idf
from audience_reg.models.ngrams import NgramsConfig, pair_keys
from audience_reg.models.ngrams_tokenizer import (
    INSIDE,
    RESERVED,
    Words,
    count_words,
    encode,
    ngram_tokenizer,
    split_words,
)
from audience_reg.storage.memo import memoize

RUN_LENGTHS = (2, 3, 4, 5)
PIECE_SHARE = 0.2  # of the vocabulary, kept for the pieces in which other words are spelled
RUN_WEIGHT = 0.35  # a word has many runs, which together should count about as much as it and its pair
COUNTS = ("vocab_size", "num_pairs", "num_runs")


class Features(NamedTuple):
    tokens: list[str]
    counts: dict[str, int]  # the fields of the config that say how many there are of each kind
    buffers: dict[str, np.ndarray]


def choose_features(texts: pa.Array, limits: NgramsConfig) -> Features:
    """The features of these texts. The counts in `limits` are upper limits."""
    settings = {name: getattr(limits, name) for name in (*COUNTS, "runs_per_token", "max_tokens")}
    return _choose(texts, settings)


@memoize
def _choose(texts: pa.Array, settings: dict[str, int]) -> Features:
    config = NgramsConfig(**settings)
    words = split_words(texts)
    tokens, spellings = _vocabulary(words, config.vocab_size - len(RESERVED))
    config.vocab_size = len(RESERVED) + len(tokens)
    encoded = encode(ngram_tokenizer(tokens, config.max_tokens), words)
    ids = encoded.values.to_numpy().astype(np.int64)
    offsets = encoded.offsets.to_numpy()

    counts = csr_matrix((np.ones(len(ids), np.float32), ids, offsets), (len(texts), config.vocab_size), copy=True)
    counts.sum_duplicates()
    articles = np.bincount(counts.indices, minlength=config.vocab_size)
    damped = np.bincount(counts.indices, 1 + np.log(counts.data), config.vocab_size)
    own = smooth_idf(len(texts), articles) * (articles > 0)
    own[: len(RESERVED)] = 0

    keys, slots, pair_weights = _pairs(ids, offsets, config)
    runs, run_weights, rest = _runs([""] * len(RESERVED) + spellings, articles, damped, len(texts), config)
    # A run that is left out of a token's list is mostly that token's alone, so the token takes over its weight.
    weights = np.concatenate([np.sqrt(own**2 + rest * (articles > 0)), pair_weights, run_weights])
    lengths = np.sqrt(weights[: config.vocab_size] ** 2 + (weights[runs] ** 2).sum(1))
    lengths = np.concatenate([lengths, pair_weights])
    buffers = {"weights": weights, "runs": runs, "lengths": lengths, "slots": slots, "keys": keys}
    return Features(tokens, {name: getattr(config, name) for name in COUNTS}, buffers)


def _top(counts: np.ndarray, limit: int) -> np.ndarray:
    return np.argsort(-counts, kind="stable")[:limit]


def _vocabulary(texts: Words, room: int) -> tuple[list[str], list[str]]:
    """The tokens, and how each is spelled, with a space where a word starts or ends."""
    words, counts = count_words(texts)
    chosen = {words[index]: f" {words[index]} " for index in _top(counts, room - int(PIECE_SHARE * room))}
    holders, runs = _runs_of(list(chosen.values()), (1, *RUN_LENGTHS))
    common = runs.dictionary.take(_top(holders.getnnz(0), int(PIECE_SHARE * room))).to_pylist()
    letters = [letter for run in common if len(letter := run.strip()) == 1]
    for run in (*(f" {letter}" for letter in letters), *letters, *common):
        if run.strip() and len(chosen) < room:
            chosen.setdefault(run.strip() if run[0] == " " else INSIDE + run.strip(), run)
    return list(chosen), list(chosen.values())


def _runs_of(spellings: list[str], lengths: tuple[int, ...]) -> tuple[csr_matrix, pa.DictionaryArray]:
    """(spellings, runs): which holds which; and the runs."""
    array = pa.array(spellings, pa.string())
    sizes = pc.utf8_length(array).to_numpy()
    rows = [np.zeros(0, np.int64)]
    parts = [array[:0]]
    for start in range(sizes.max(initial=0)):
        for length in lengths:
            rows.append(np.flatnonzero(sizes >= start + length))
            parts.append(pc.utf8_slice_codeunits(array.take(rows[-1]), start, start + length))
    runs = pa.concat_arrays(parts).dictionary_encode()
    places = (np.concatenate(rows), runs.indices.to_numpy())
    return csr_matrix((np.ones(len(runs), np.float32), places), (len(array), len(runs.dictionary))).sign(), runs


def _pairs(ids: np.ndarray, offsets: np.ndarray, config: NgramsConfig) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The most frequent pairs' keys, their hash table, and their weights."""
    within = np.ones(len(ids), bool)
    within[offsets[:-1]] = False
    keys, counts = np.unique(pair_keys(ids[:-1], ids[1:])[within[1:]], return_counts=True)
    chosen = _top(counts, config.num_pairs - 1)
    keys, counts = np.append(-1, keys[chosen]), np.append(0, counts[chosen])  # empty slots lead to the first
    config.num_pairs = len(keys)
    slots = np.zeros(config.pair_slots, np.int32)
    filled, first = np.unique(keys[1:] % config.pair_slots, return_index=True)
    slots[filled] = first + 1
    total = max(1, len(offsets) - 1)
    return keys, slots, smooth_idf(total, -total * np.expm1(-counts / total))


def _runs(
    spellings: list[str], articles: np.ndarray, damped: np.ndarray, total: int, config: NgramsConfig
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's runs as features, those features' weights, and each token's squared weight in runs left out."""
    holders, _ = _runs_of(spellings, RUN_LENGTHS)
    # As if words fell into articles independently. A run that many words of an article hold is damped as a term is.
    having = -total * np.expm1(holders.T @ np.log1p(-articles / (total + 1)))
    repeats = ((holders.T @ damped) / having.clip(min=1e-9)).clip(min=1)
    weights = RUN_WEIGHT * smooth_idf(total, having) * (1 + np.log(repeats)) / repeats * (having > 0)

    sharing = holders.getnnz(0) * (having > 0)
    chosen = _top(sharing, min(config.num_runs, int(np.count_nonzero(sharing))))
    chosen = chosen[_top(weights[chosen], len(chosen))]  # so that a long word keeps its weightiest
    config.num_runs = len(chosen)
    kept = holders[:, chosen].sorted_indices()
    token = np.repeat(np.arange(len(spellings)), kept.getnnz(1))
    place = np.arange(kept.nnz) - kept.indptr[token]
    fits = place < config.runs_per_token
    runs = np.zeros((len(spellings), config.runs_per_token), np.int32)
    runs[token[fits], place[fits]] = config.vocab_size + config.num_pairs + kept.indices[fits]
    listed = np.bincount(token[fits], weights[chosen][kept.indices[fits]] ** 2, len(spellings))
    return runs, weights[chosen], (holders @ weights**2 - listed).clip(min=0)
