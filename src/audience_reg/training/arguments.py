"""`TrainingArguments` with the audience settings, and the checks on them."""

import math
import os
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import TrainingArguments

from audience_reg.errors import InputError
from audience_reg.training.pooling import POOLINGS

WEIGHTS = ("prediction_weight", "article_user_weight", "user_user_weight", "teacher_weight")
USE_DDP = "Run one process per GPU instead: accelerate launch --multi_gpu --num_processes N your_script.py"


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class AudienceTrainingArguments(TrainingArguments):
    """Every field of `TrainingArguments`, and those below. All can be searched with `hyperparameter_search`."""

    prediction_weight: float = _option(0.8, "Weight of the loss on labels.")
    article_user_weight: float = _option(0.1, "Weight of the cosine distance between an article and its users.")
    user_user_weight: float = _option(0.1, "Weight of the cosine distance between the users of one article.")
    # The few labels recur in every batch, and at equal weight the student overfits them.
    teacher_weight: float = _option(2.5, "Weight of the loss on `teacher_probs`, where rows have them.")
    audience_size: int | None = _option(10, "How many users of each article to use, in the order given.")
    article_pooling: str = _option("max", "How token states become an article vector: max, mean, first or last.")
    user_pooling: str | None = _option(None, "The same for users. Default: as articles; mean for another encoder.")
    freeze_user_encoder: bool = _option(False, "Encode each user once, with fixed weights, and cache the vectors.")
    max_user_length: int | None = _option(None, "Tokens kept of each user's text. Default: the model's limit, or 512.")
    min_labelled_share: float = _option(0.25, "Labelled rows are repeated until they make up this share of batches.")

    def __post_init__(self) -> None:
        check_arguments(self)
        super().__post_init__()


def with_audience_defaults(args: TrainingArguments) -> Any:
    """Give plain `TrainingArguments`, or someone's subclass of them, the fields that they lack."""
    stock = {option.name for option in fields(TrainingArguments)}
    for option in fields(AudienceTrainingArguments):
        if option.name not in stock and not hasattr(args, option.name):
            setattr(args, option.name, option.default)
    check_arguments(args)
    return args


def uses_audience(args: AudienceTrainingArguments) -> bool:
    return args.article_user_weight > 0 or args.user_user_weight > 0


def check_arguments(args: AudienceTrainingArguments) -> None:
    for name in WEIGHTS:
        weight = float(getattr(args, name))
        if not 0 <= weight < math.inf:
            raise InputError(f"{name} is {weight}. Loss weights must be finite and not negative.")
        setattr(args, name, weight)  # a search casts its values to the type that it finds here
    for name in ("audience_size", "max_user_length"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise InputError(f"{name} is {value}. It must be 1 or more.")
    for name in ("article_pooling", "user_pooling"):
        if (getattr(args, name) or "max") not in POOLINGS:
            raise InputError(f"{name} is {getattr(args, name)!r}. Choose one of {', '.join(POOLINGS)}.")
    if not 0 <= args.min_labelled_share < 1:
        raise InputError(f"min_labelled_share is {args.min_labelled_share}. It must be at least 0 and below 1.")
    for name, asked in (("FSDP", args.fsdp), ("DeepSpeed", args.deepspeed)):
        if asked or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise InputError(f"AudienceTrainer does not support {name}. {USE_DDP}")
