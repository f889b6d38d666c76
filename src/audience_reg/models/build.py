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
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.errors import InputError
from audience_reg.models.cnn import CNNForSequenceClassification
from audience_reg.models.han import HANForSequenceClassification
from audience_reg.models.ngrams import NgramsConfig, NgramsForSequenceClassification
from audience_reg.models.ngrams_features import choose_features
from audience_reg.models.ngrams_tokenizer import ngram_tokenizer
from audience_reg.models.recipes import FEW_ARTICLES
from audience_reg.models.token_columns import Texts, blocks, in_one_piece, text_column
from audience_reg.models.tokenizer import RESERVED, clip_words, frequent_words, word_tokenizer
from audience_reg.models.word_vectors import read_word_vectors

logger = logging.getLogger(__name__)

CLASSIFIERS: dict[str, Any] = {
    "ngrams": NgramsForSequenceClassification,
    "cnn": CNNForSequenceClassification,
    "han": HANForSequenceClassification,
}
# An n-gram model's vocabulary is made from a random sample of the texts with about this many bytes at most.
VOCABULARY_BYTES = 2**26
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
    known = set(model_class.config_class().to_dict())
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
        return _ngrams(_sample(texts), config)
    if name == "cnn" and word_vectors is None and len(texts) < FEW_ARTICLES:
        config.setdefault("embedding_std", SMALL_STD)
    settings = model_class.config_class(
        **(FROM_SCRATCH if word_vectors is None else {"vocab_size": 50_000}) | config,
    )
    max_length = max_length or settings.max_tokens
    if max_length > settings.max_tokens:
        settings.max_sentences = -(-max_length // settings.max_words)

    # Words far past the length limit would never be trained, and counting them takes time.
    room = settings.vocab_size - len(RESERVED)
    every = (text for block in blocks(texts, 4096) for text in block.to_pylist())
    words = frequent_words((clip_words(text, max_length) for text in every), room)
    if not words:
        raise InputError(NO_WORDS)
    vectors = {} if word_vectors is None else read_word_vectors(word_vectors, words, extra=room - len(words))
    tokenizer = word_tokenizer([*words, *vectors], max_length)
    settings.vocab_size = len(tokenizer)
    if not vectors:
        return model_class(settings), tokenizer

    table = torch.from_numpy(np.stack(list(vectors.values())))
    if config.get("embedding_size", table.shape[1]) != table.shape[1]:
        raise InputError(f"The vectors of {word_vectors} have {table.shape[1]} numbers. Leave embedding_size out.")
    settings.embedding_size = table.shape[1]
    model = model_class(settings)
    with torch.no_grad():
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(list(vectors))] = table
    logger.info("%d of %d training words have a pretrained vector.", len(vectors.keys() & set(words)), len(words))
    return model, tokenizer


def _sample(texts: pa.ChunkedArray) -> pa.Array:
    size = pc.sum(pc.binary_length(texts)).as_py() or 0
    if size > VOCABULARY_BYTES:
        count = max(1, len(texts) * VOCABULARY_BYTES // size)
        texts = texts.filter(np.random.default_rng(0).permutation(len(texts)) < count)
    return in_one_piece(texts)


def _ngrams(texts: pa.Array, config: dict[str, Any]) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    room = min(max(len(config["id2label"]) + 1, NgramsConfig.hidden_size), 65)  # a number for each class
    settings = NgramsConfig(**{"hidden_size": room} | config)
    least = {"vocab_size": 8, "num_pairs": 1, "num_runs": 0, "runs_per_token": 1, "hidden_size": 2}
    for field, value in least.items():
        if getattr(settings, field) < value:
            raise InputError(f"{field} is {getattr(settings, field)}. It must be {value} or more.")
    tokens, counts, buffers = choose_features(texts, settings)
    settings.update(counts)
    if not buffers["weights"][: settings.vocab_size].any():
        raise InputError(NO_WORDS)
    model = NgramsForSequenceClassification(settings)
    for field, values in buffers.items():
        model.model.get_buffer(field).copy_(torch.from_numpy(values))
    if settings.problem_type == "multi_label_classification":
        # The loss is a mean over the labels, which leaves each a small gradient; and most labels seldom apply.
        with torch.no_grad():
            model.model.weights *= settings.num_labels**0.5
            model.classifier.weight *= settings.num_labels**0.5
            model.classifier.bias.sub_(math.log((settings.num_labels + 1) / 2))
    return model, ngram_tokenizer(tokens, settings.max_tokens)
