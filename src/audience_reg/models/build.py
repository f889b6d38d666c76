"""A new CNN or HAN with its tokenizer, from training articles."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.errors import InputError
from audience_reg.models.cnn import CNNForSequenceClassification
from audience_reg.models.han import HANForSequenceClassification
from audience_reg.models.tokenizer import frequent_words, word_tokenizer

CLASSIFIERS = {"cnn": CNNForSequenceClassification, "han": HANForSequenceClassification}

# TrainingArguments fields that suit each model.
DEFAULTS: dict[str, dict[str, Any]] = {
    "cnn": {"learning_rate": 2e-3, "num_train_epochs": 5, "per_device_train_batch_size": 32},
    "han": {"learning_rate": 2e-3, "num_train_epochs": 5, "per_device_train_batch_size": 32},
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
    if name not in CLASSIFIERS:
        raise InputError(f'Expected the model "cnn" or "han", got "{name}".')
    model_class = CLASSIFIERS[name]
    settings = model_class.config_class(
        id2label=dict(enumerate(label_names)),
        label2id={label: index for index, label in enumerate(label_names)},
        **{"embedding_size": 100, **config},
    )
    max_length = max_length or settings.max_tokens
    tokenizer = word_tokenizer(frequent_words((t[: 8 * max_length] for t in texts), settings.vocab_size), max_length)
    settings.vocab_size = len(tokenizer)
    return model_class(settings), tokenizer
