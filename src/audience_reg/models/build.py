"""A new n-gram model, CNN or HAN with its tokenizer, from training articles."""

import difflib
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_matrix
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.errors import InputError
from audience_reg.features import smooth_idf
from audience_reg.models.cnn import CNNForSequenceClassification
from audience_reg.models.han import HANForSequenceClassification
from audience_reg.models.ngrams import NgramsConfig, NgramsForSequenceClassification, pair_keys
from audience_reg.models.recipes import FEW_ARTICLES
from audience_reg.models.tokenizer import RESERVED_WORDS, clip_words, frequent_words, ngram_tokenizer, word_tokenizer
from audience_reg.models.word_vectors import read_word_vectors
from audience_reg.ngrams.tokens import (
    INSIDE,
    LONGEST_WORD,
    OPENING_ID,
    RESERVED,
    Parts,
    Texts,
    TokenReader,
    blocks,
    cut,
    in_one_piece,
    numbered,
    text_column,
)
from audience_reg.storage.memo import memoize

logger = logging.getLogger(__name__)

CLASSIFIERS: dict[str, Any] = {
    "ngrams": NgramsForSequenceClassification,
    "cnn": CNNForSequenceClassification,
    "han": HANForSequenceClassification,
}
# An n-gram model's vocabulary is made from a random sample of the texts with about this many bytes at most.
VOCABULARY_BYTES = 2**26
RUN_LENGTHS = (2, 3, 4, 5)
PIECE_SHARE = 0.2  # of the vocabulary, kept for the pieces in which other words are spelled
RUN_WEIGHT = 0.35  # a word has many runs, which together should count about as much as it and its pair
# The settings that decide an n-gram model's features, with their least values.
LIMITS = {"vocab_size": 8, "num_pairs": 1, "num_runs": 0, "runs_per_token": 1, "max_tokens": 2}
NO_WORDS = "The training articles hold no words to make a vocabulary of. Check their text column."

# Config fields without pretrained vectors. Wider embeddings cost more and score alike; word dropout trains <unk>.
FROM_SCRATCH = {"embedding_size": 64, "word_dropout": 0.1}
# Random starting vectors are noise that a CNN cannot train away on few articles, so they start smaller.
SMALL_STD = 0.02


def build_classifier(
    name: str,
    texts: Texts,
    label_names: Sequence[str],
    *,
    word_vectors: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    **config: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Build a new n-gram model, CNN or HAN, with a tokenizer for the most frequent words of the training articles.

    Args:
        name: "ngrams", "cnn" or "han".
        texts: Training articles only, since the vocabulary is published with the model.
        label_names: The classes, in the order of their numbers.
        word_vectors: For the CNN and HAN: a GloVe or word2vec text file, or a Hub repository.
        max_length: Tokens read of each article.
        config: Fields of the model's config, where `vocab_size` is an upper limit.

    Returns:
        The model, whose weights follow torch's global seed, and its tokenizer.

    Example:
        >>> model, tokenizer = build_classifier("ngrams", training_texts, ["fake", "real"])
    """
    if name not in CLASSIFIERS:
        raise InputError(f'Expected the model "ngrams", "cnn" or "han", got "{name}".')
    model_class = CLASSIFIERS[name]
    known = model_class.config_class().to_dict()
    if unknown := sorted(config.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        raise InputError(f'"{name}" has no setting "{unknown[0]}".' + (f' Did you mean "{close[0]}"?' if close else ""))
    if max_length is not None and max_length < 2:
        raise InputError(f"max_length is {max_length}, which leaves no room for a word. Give 2 or more.")
    if max_length and name != "han":
        config["max_tokens"] = max_length
    config |= {"id2label": dict(enumerate(label_names)), "label2id": {one: i for i, one in enumerate(label_names)}}
    texts = text_column(texts)
    if name == "ngrams":
        if word_vectors is not None:
            raise InputError('Word vectors are for "cnn" and "han". Choose one of them, or leave out word_vectors.')
        return _ngrams(texts, config)
    if name == "cnn" and word_vectors is None and len(texts) < FEW_ARTICLES:
        config.setdefault("embedding_std", SMALL_STD)
    settings = model_class.config_class(
        **(FROM_SCRATCH if word_vectors is None else {"vocab_size": 50_000}) | config,
    )
    max_length = max_length or settings.max_tokens
    if max_length > settings.max_tokens:
        settings.max_sentences = -(-max_length // settings.max_words)

    # Words far past the length limit would never be trained, and counting them takes time.
    room = settings.vocab_size - len(RESERVED_WORDS)
    clipped = (clip_words(text, max_length) for block in blocks(texts, 4096) for text in block.to_pylist())
    words = frequent_words(clipped, room)
    if not words:
        raise InputError(NO_WORDS)
    vectors = {} if word_vectors is None else read_word_vectors(word_vectors, words, extra=room - len(words))
    tokenizer = word_tokenizer([*words, *vectors], max_length)
    settings.vocab_size = len(tokenizer)
    if not vectors:
        return model_class(settings), tokenizer

    table = torch.from_numpy(np.stack(list(vectors.values())))
    settings.embedding_size = table.shape[1]
    if config.get("embedding_size") not in (None, table.shape[1]):
        raise InputError(f"The vectors of {word_vectors} have {table.shape[1]} numbers. Leave embedding_size out.")
    model = model_class(settings)
    model.model.embeddings.weight.data[tokenizer.convert_tokens_to_ids(list(vectors))] = table
    logger.info("%d of %d training words have a pretrained vector.", len(vectors.keys() & set(words)), len(words))
    return model, tokenizer


def _ngrams(texts: pa.ChunkedArray, config: dict[str, Any]) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    size = pc.sum(pc.binary_length(texts), min_count=0).as_py()
    if size > VOCABULARY_BYTES:
        count = max(1, len(texts) * VOCABULARY_BYTES // size)
        texts = texts.filter(np.random.default_rng(0).permutation(len(texts)) < count)
    labels = len(config["id2label"])
    config.setdefault("hidden_size", min(max(labels + 1, NgramsConfig.hidden_size), 129))  # a number for each class
    settings = NgramsConfig(**config)
    for field, least in (LIMITS | {"hidden_size": 2}).items():
        if getattr(settings, field) < least:
            raise InputError(f"{field} is {getattr(settings, field)}. It must be {least} or more.")

    tokens, limits, buffers = _features(in_one_piece(texts), {field: getattr(settings, field) for field in LIMITS})
    settings.update(limits)
    model = NgramsForSequenceClassification(settings)
    for field, values in buffers.items():
        model.model.get_buffer(field).copy_(torch.from_numpy(values))
    if settings.problem_type == "multi_label_classification":
        # The loss is a mean over the labels, which leaves each a small gradient; and most labels seldom apply.
        model.model.weights *= labels**0.5
        model.classifier.weight.data *= labels**0.5
        model.classifier.bias.data -= math.log((labels + 1) / 2)
    return model, ngram_tokenizer(tokens, settings.max_tokens)


@memoize
def _features(texts: pa.Array, limits: dict[str, int]) -> tuple[list[str], dict[str, int], dict[str, np.ndarray]]:
    """Choose and weigh the features of these texts: the tokens, the `limits` cut to what there is, and the buffers."""
    config = NgramsConfig(**limits)
    parts = cut(texts)
    spellings = dict.fromkeys(RESERVED, "") | _vocabulary(parts, config.vocab_size - len(RESERVED))
    size = config.vocab_size = len(spellings)
    encoded = TokenReader(numbered(spellings), config.max_tokens).ids(parts)
    ids = np.asarray(encoded.values, np.int64)

    counts = csr_matrix((np.ones(len(ids), np.float32), ids, encoded.offsets), (len(texts), size), copy=True)
    counts.sum_duplicates()
    articles = counts.getnnz(0)
    articles[: len(RESERVED)] = 0
    if not articles.any():
        raise InputError(NO_WORDS)
    damped = np.bincount(counts.indices, 1 + np.log(counts.data), size)

    keys, slots, pair_weights = _pairs(ids, len(texts), config)
    runs, run_weights, rest = _runs(list(spellings.values()), articles, damped, len(texts), config)
    # A run that is left out of a token's list is mostly that token's alone, so the token takes over its weight.
    own = np.sqrt(smooth_idf(len(texts), articles) ** 2 + rest) * (articles > 0)
    weights = np.concatenate([own, pair_weights, run_weights])
    lengths = np.append(np.sqrt(own**2 + (weights[runs] ** 2).sum(1)), pair_weights)
    buffers = {"weights": weights, "runs": runs, "lengths": lengths, "slots": slots, "keys": keys}
    return list(spellings), {field: getattr(config, field) for field in LIMITS}, buffers


def _top(counts: np.ndarray, limit: int) -> np.ndarray:
    return np.argsort(-counts, kind="stable")[:limit]


def _vocabulary(parts: Parts, room: int) -> dict[str, str]:
    """The tokens, and how each is spelled, with a space where a word starts or ends."""
    words = parts.words.values.dictionary_encode()
    counts = np.bincount(words.indices, np.bincount(parts.numbers)[pc.list_parent_indices(parts.words)])
    commonest = words.dictionary.take(np.argsort(-counts, kind="stable"))
    is_word = pc.match_substring_regex(commonest, f"^[^<]{{1,{LONGEST_WORD}}}$|^<$")  # and so no reserved token
    pieces = int(PIECE_SHARE * room)
    chosen = {word: f" {word} " for word in commonest.filter(is_word)[: room - pieces].to_pylist()}
    holders, runs = _runs_of(list(chosen.values()), (1, *RUN_LENGTHS))
    common = runs.dictionary.take(_top(holders.getnnz(0), pieces)).to_pylist()
    letters = [letter for run in common if len(letter := run.strip()) == 1]
    for run in (*(f" {letter}" for letter in letters), *letters, *common):
        if run.strip() and len(chosen) < room:
            chosen.setdefault(run.strip() if run[0] == " " else INSIDE + run.strip(), run)
    return chosen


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


def _pairs(ids: np.ndarray, total: int, config: NgramsConfig) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The most frequent pairs' keys, their hash table, and their weights."""
    keys, counts = np.unique(pair_keys(ids[:-1], ids[1:])[ids[1:] != OPENING_ID], return_counts=True)
    chosen = _top(counts, config.num_pairs - 1)
    keys, counts = np.append(-1, keys[chosen]), np.append(0, counts[chosen])  # empty slots lead to the first
    config.num_pairs = len(keys)
    slots = np.zeros(config.pair_slots, np.int32)
    filled, first = np.unique(keys[1:] % config.pair_slots, return_index=True)
    slots[filled] = first + 1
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
    fits = np.arange(config.runs_per_token) < kept.getnnz(1)[:, None]
    listed = kept.indices[(kept.indptr[:-1, None] + np.arange(config.runs_per_token))[fits]]
    runs = np.zeros(fits.shape, np.int32)
    runs[fits] = config.vocab_size + config.num_pairs + listed
    squares = np.bincount(fits.nonzero()[0], weights[chosen][listed] ** 2, len(spellings))
    return runs, weights[chosen], (holders @ weights**2 - squares).clip(min=0)
