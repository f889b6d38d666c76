"""A new CNN or HAN with its tokenizer, from training articles."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.errors import InputError
from audience_reg.models.cnn import CNNForSequenceClassification
from audience_reg.models.han import HANForSequenceClassification
from audience_reg.models.tokenizer import RESERVED, clip_words, frequent_words, word_tokenizer
from audience_reg.models.word_vectors import read_word_vectors

logger = logging.getLogger(__name__)

CLASSIFIERS = {"cnn": CNNForSequenceClassification, "han": HANForSequenceClassification}

# Config fields without pretrained vectors. Wider embeddings cost more and score alike; word dropout trains <unk>.
FROM_SCRATCH = {"embedding_size": 64, "word_dropout": 0.1}
# Random starting vectors are noise that a CNN cannot train away on fewer articles than this, so they start smaller.
FEW_ARTICLES, SMALL_STD = 5000, 0.02

# TrainingArguments fields that suit each model, chosen on validation articles.
_SCHEDULE = {"per_device_train_batch_size": 32, "lr_scheduler_type": "linear", "warmup_steps": 0.1, "weight_decay": 0.0}
DEFAULTS: dict[str, dict[str, Any]] = {
    "cnn": {"learning_rate": 3e-3, "num_train_epochs": 3, **_SCHEDULE},
    "han": {"learning_rate": 5e-3, "num_train_epochs": 3, **_SCHEDULE},
}


def build_classifier(
    name: str,
    texts: Iterable[str],
    label_names: Sequence[str],
    *,
    word_vectors: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    **config: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A new "cnn" or "han", and a tokenizer for the most frequent words of `texts`.

    `texts` must be training articles only, since the vocabulary is published with the model. `config` sets fields of
    `CNNConfig` or `HANConfig`, where `vocab_size` is an upper limit. The weights follow torch's global seed.
    """
    if name not in CLASSIFIERS:
        raise InputError(f'Expected the model "cnn" or "han", got "{name}".')
    model_class = CLASSIFIERS[name]
    known = {field.name for field in dataclasses.fields(model_class.config_class)}
    if unknown := sorted(config.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        raise InputError(f'"{name}" has no setting "{unknown[0]}".' + (f' Did you mean "{close[0]}"?' if close else ""))
    if max_length is not None and max_length < 2:
        raise InputError(f"max_length is {max_length}, which leaves no room for a word. Give 2 or more.")
    if max_length and name == "cnn":
        config["max_tokens"] = max_length
    texts = list(texts)
    if name == "cnn" and word_vectors is None and len(texts) < FEW_ARTICLES:
        config.setdefault("embedding_std", SMALL_STD)
    settings = model_class.config_class(
        id2label=dict(enumerate(label_names)),
        label2id={label: index for index, label in enumerate(label_names)},
        **(FROM_SCRATCH if word_vectors is None else {"vocab_size": 50_000}) | config,
    )
    max_length = max_length or settings.max_tokens
    if max_length > settings.max_tokens:
        settings.max_sentences = -(-max_length // settings.max_words)

    # Words far past the length limit would never be trained, and counting them takes time.
    room = settings.vocab_size - len(RESERVED)
    words = frequent_words((clip_words(text, max_length) for text in texts), room)
    if not words:
        raise InputError("The training articles hold no words to make a vocabulary of. Check their text column.")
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
