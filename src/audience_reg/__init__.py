"""Train a text classifier with its audience; predict from text alone."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from audience_reg import losses
    from audience_reg.data import Corpus
    from audience_reg.errors import InputError
    from audience_reg.graph import FollowGraph, UNESClassifier, UserGraphEncoder
    from audience_reg.study.compare import compare
    from audience_reg.training.arguments import AudienceTrainingArguments
    from audience_reg.training.collator import AudienceCollator
    from audience_reg.training.teacher import AudienceTeacher
    from audience_reg.training.trainer import AudienceTrainer

__version__ = version("audience-reg")

_HOMES = {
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
