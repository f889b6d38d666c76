"""`TrainingArguments` with the audience settings, and the checks on them."""

import copy
import math
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import TrainingArguments

from audience_reg.errors import InputError
from audience_reg.training.pooling import POOLINGS

WEIGHTS = ("prediction_weight", "article_user_weight", "user_user_weight", "teacher_weight")
AUTOMATIC = -1
WRITERS = 10  # the automatic audience size, where users' text is read
# What is left open becomes this under the audience paper's jointly trained user encoder.
JOINT = {"prediction_weight": 0.8, "article_user_weight": 0.1, "user_user_weight": 0.1, "article_pooling": "max"}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class AudienceTrainingArguments(TrainingArguments):
    """Every field of `TrainingArguments`, and those below. All can be searched with `hyperparameter_search`.

    The trainer chooses a weight that is None. A weight that you give is always used.
    """

    prediction_weight: float | None = _option(None, "Weight of the loss on labels. Default: 1.")
    article_user_weight: float | None = _option(
        None, "How hard an article is pulled towards its users. Default: 0.1 to 2, or 0 if audiences say nothing."
    )
    user_user_weight: float | None = _option(None, "How far the users of one article are pulled together. Default: 1.")
    # The few labels recur in every batch, and at equal weight the student overfits them.
    teacher_weight: float = _option(2.5, "Weight of the loss on the teacher's judgements; 0 goes without a teacher.")
    audience_size: int | None = _option(
        AUTOMATIC, "How many users of each article the cosine losses use. -1 takes all, but reads the text of 10."
    )
    article_pooling: str | None = _option(
        None, "How token states become an article vector: max, mean, first or last. Default: as the model's head."
    )
    user_pooling: str | None = _option(None, "The same for users. Default: as articles; mean for another encoder.")
    freeze_user_encoder: bool | None = _option(
        None, "False trains a user encoder beside the classifier, as the audience paper does. Default: fixed vectors."
    )
    max_user_length: int | None = _option(None, "Tokens kept of each user's text. Default: the model's limit, or 512.")
    min_labelled_share: float = _option(0.25, "Labelled rows are repeated until they make up this share of batches.")

    def __post_init__(self) -> None:
        check_arguments(self)
        super().__post_init__()


OWN_FIELDS = {
    option.name: option.default for option in fields(AudienceTrainingArguments)[len(fields(TrainingArguments)) :]
}


def with_values(args: TrainingArguments, **values: Any) -> Any:
    """`args` with these values, and with the audience fields that it lacks. The caller's object is never changed."""
    values = {name: default for name, default in OWN_FIELDS.items() if not hasattr(args, name)} | values
    if values:
        args = copy.copy(args)
        vars(args).update(values)
    check_arguments(args)
    return args


def with_defaults(args: AudienceTrainingArguments, defaults: dict[str, Any]) -> Any:
    """`args`, with these values in the fields that it leaves open."""
    return with_values(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


def uses_audience(args: AudienceTrainingArguments) -> bool:
    """Whether the cosine losses are left on. Without the article–user term, nothing of users reaches the classifier."""
    if args.freeze_user_encoder is False:
        return args.article_user_weight != 0 or args.user_user_weight != 0
    return args.article_user_weight != 0 or bool(args.user_user_weight)


def audience_size(args: AudienceTrainingArguments, automatic: int | None = WRITERS) -> int | None:
    return automatic if args.audience_size == AUTOMATIC else args.audience_size


def check_arguments(args: AudienceTrainingArguments) -> None:
    for name in WEIGHTS:
        if (weight := getattr(args, name)) is not None:
            if not 0 <= float(weight) < math.inf:
                raise InputError(f"{name} is {weight}. Loss weights must be finite and not negative.")
            setattr(args, name, float(weight))  # a search casts its values to the type that it finds here
    for name, value in (("audience_size", audience_size(args)), ("max_user_length", args.max_user_length)):
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}. It must be 1 or more.")
    for name in ("article_pooling", "user_pooling"):
        if (getattr(args, name) or "max") not in POOLINGS:
            raise InputError(f"{name} is {getattr(args, name)!r}. Choose one of {', '.join(POOLINGS)}.")
    if not 0 <= args.min_labelled_share < 1:
        raise InputError(f"min_labelled_share is {args.min_labelled_share}. It must be at least 0 and below 1.")
