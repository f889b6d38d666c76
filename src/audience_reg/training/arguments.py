"""`TrainingArguments` with the audience settings, and the checks on them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import TrainingArguments

from audience_reg.data.audiences import CONTROLS, POST_SELECTIONS, SELECTIONS, USER_TEXTS
from audience_reg.errors import InputError
from audience_reg.training.pooling import POOLINGS

WEIGHTS = ("prediction_weight", "teacher_weight", "article_user_weight", "user_user_weight")
AUTOMATIC = -1
WRITERS = 10  # the automatic audience size, where users' text is read
CHOICES = {
    "article_pooling": (None, *POOLINGS),
    "user_pooling": (None, *POOLINGS),
    "user_source": ("auto", "graph", *USER_TEXTS),
    "selection": SELECTIONS,
    "post_selection": POST_SELECTIONS,
    "control": CONTROLS,
}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class AudienceTrainingArguments(TrainingArguments):
    """Every field of `TrainingArguments`, and those below. All can be searched with `hyperparameter_search`.

    The trainer chooses a field that is None, by the model's family and the share of labelled rows. A value that you
    give is always used. `trainer.loss_weights` shows the weights in use.

    Args:
        prediction_weight: The weight of the loss on labels.
        teacher_weight: The weight of the loss on the teacher's pseudo-labels. 0 goes without a teacher.
        article_user_weight: How hard an article is pulled towards its users. 0 switches the cosine losses off.
        user_user_weight: How far the users of one article are pulled together.
        audience_size: How many users of each article the cosine losses use. None takes everyone. The default, -1,
            takes everyone too, but reads the text of only some.
        user_source: What stands for a user in the cosine losses. "auto" takes all that proves informative. "graph"
            takes users' vectors, or else who shared what. "description", "posts", "description+posts" and "comment"
            take that text.
        selection: Whether an audience that is cut short keeps its "earliest" users or its "latest".
        post_selection: Whether a user's "newest" posts are read, or the "oldest". It needs a `Corpus` as `shares`.
        control: "shuffled" gives each article another's audience, and "recomposed" deals the users out afresh. A gain
            that survives this did not come from who shared what.
        article_pooling: How token states become an article vector: "max", "mean", "first" or "last".
        user_pooling: The same for users.
        freeze_user_encoder: False trains a user encoder beside the classifier, as the audience paper does. True
            encodes users' text once, with the classifier's backbone.
        max_user_length: Tokens that an encoder reads of each user.
        min_labelled_share: Labelled rows are repeated until they make up this share of each batch.
        favour_rare_classes: Whether the trained model leans towards rare classes. By default our own models do.
        standardise_targets: Whether a regression trains on targets of mean 0 and variance 1. The trained model
            predicts in your unit either way. By default our own models do.

    Example:
        >>> args = AudienceTrainingArguments("out", learning_rate=1e-4, control="shuffled")
    """

    prediction_weight: float | None = _option(None, "Weight of the loss on labels. Default: by the model.")
    article_user_weight: float | None = _option(
        None, "How hard an article is pulled towards its users. Default: by the model, or 0 if audiences say nothing."
    )
    user_user_weight: float | None = _option(None, "How far the users of one article are pulled together. Default: 1.")
    teacher_weight: float | None = _option(
        None, "Weight of the loss on the teacher's pseudo-labels; 0 goes without a teacher. Default: by the model."
    )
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
    min_labelled_share: float | None = _option(
        None, "Labelled rows are repeated until they make up this share of batches. Default: by the model."
    )
    user_source: str = _option("auto", "What stands for a user in the cosine losses: auto, graph or a kind of text.")
    selection: str = _option("earliest", "Which users an audience keeps if it is cut short: earliest or latest.")
    post_selection: str = _option("newest", "Which of a user's posts are read: newest or oldest.")
    control: str = _option("none", "Break the link between articles and audiences: shuffled or recomposed.")
    favour_rare_classes: bool | None = _option(
        None, "Lean the trained model towards rare classes. Default: for ngrams, cnn and han."
    )
    standardise_targets: bool | None = _option(None, "Train a regression on standardised targets.")

    def __post_init__(self) -> None:
        check_arguments(self)
        super().__post_init__()


_STOCK_FIELDS = {option.name for option in fields(TrainingArguments)}
OWN_FIELDS = {
    option.name: option.default for option in fields(AudienceTrainingArguments) if option.name not in _STOCK_FIELDS
}


def with_values(args: TrainingArguments, **values: Any) -> AudienceTrainingArguments:
    """`args` with these values, and with the audience fields that it lacks. The caller's object is never changed."""
    lacking = {name: default for name, default in OWN_FIELDS.items() if not hasattr(args, name)}
    if lacking or values:
        args = copy.copy(args)
        vars(args).update(lacking | values)
    check_arguments(args)
    return args


def with_defaults(args: AudienceTrainingArguments, defaults: Mapping[str, Any]) -> AudienceTrainingArguments:
    """`args`, with these values in the fields that it leaves open."""
    return with_values(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


def audience_size(args: AudienceTrainingArguments, automatic: int | None = WRITERS) -> int | None:
    """How many users of an article take part in the cosine losses. None means everyone."""
    return automatic if args.audience_size == AUTOMATIC else args.audience_size


def check_arguments(args: AudienceTrainingArguments) -> None:
    for name in WEIGHTS:
        weight = getattr(args, name)
        if weight is None:
            continue
        if not 0 <= float(weight) < math.inf:
            raise InputError(f"{name} is {weight}. Loss weights must be finite and not negative.")
        setattr(args, name, float(weight))  # a search casts its values to the type that it finds here
    for name, value in (("audience_size", audience_size(args)), ("max_user_length", args.max_user_length)):
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}. It must be 1 or more.")
    for name, choices in CHOICES.items():
        if getattr(args, name) not in choices:
            raise InputError(f"{name} is {getattr(args, name)!r}. Choose one of {', '.join(filter(None, choices))}.")
    if not 0 <= (args.min_labelled_share or 0) < 1:
        raise InputError(f"min_labelled_share is {args.min_labelled_share}. It must be at least 0 and below 1.")
