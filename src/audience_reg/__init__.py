"""Train a text classifier with its audience; predict from text alone."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from audience_reg import losses
    from audience_reg.data import Corpus
    from audience_reg.errors import InputError
    from audience_reg.graph import FollowGraph, UNESClassifier, UserGraphEncoder
    from audience_reg.models import (
        CNNConfig,
        CNNForSequenceClassification,
        HANConfig,
        HANForSequenceClassification,
        PooledTransformerConfig,
        PooledTransformerForSequenceClassification,
    )
    from audience_reg.study.compare import compare
    from audience_reg.training.arguments import AudienceTrainingArguments
    from audience_reg.training.collator import AudienceCollator
    from audience_reg.training.teacher import AudienceTeacher
    from audience_reg.training.trainer import AudienceTrainer

__version__ = version("audience-reg")

__all__ = [
    "AudienceCollator",
    "AudienceTeacher",
    "AudienceTrainer",
    "AudienceTrainingArguments",
    "CNNConfig",
    "CNNForSequenceClassification",
    "Corpus",
    "FollowGraph",
    "HANConfig",
    "HANForSequenceClassification",
    "InputError",
    "PooledTransformerConfig",
    "PooledTransformerForSequenceClassification",
    "UNESClassifier",
    "UserGraphEncoder",
    "compare",
    "losses",
]

_HOMES = {
    **{
        f"{model}{part}": "models"
        for model in ("CNN", "HAN", "PooledTransformer")
        for part in ("Config", "ForSequenceClassification")
    },
    "AudienceCollator": "training.collator",
    "AudienceTeacher": "training.teacher",
    "AudienceTrainer": "training.trainer",
    "AudienceTrainingArguments": "training.arguments",
    "Corpus": "data",
    "FollowGraph": "graph",
    "InputError": "errors",
    "UNESClassifier": "graph",
    "UserGraphEncoder": "graph",
    "compare": "study.compare",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("audience_reg.losses")
    if name not in _HOMES:
        raise AttributeError(f"module 'audience_reg' has no attribute {name!r}")
    return getattr(import_module(f"audience_reg.{_HOMES[name]}"), name)


# The models register with the Auto classes as soon as transformers is loaded, before or after this package.
# Programs that only read data or embed graphs never load it, and save its seconds and memory.
register_post_import_hook(lambda _: import_module("audience_reg.models"), "transformers")
