"""`TrainingArguments` with the audience settings, and the checks on them."""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any

from transformers import TrainingArguments

from audience_reg.data.audiences import CONTROLS, POST_SELECTIONS, SELECTIONS, USER_TEXTS
from audience_reg.errors import InputError
from audience_reg.models.pooling import POOLINGS
from audience_reg.models.recipes import WholeUpdate
from audience_reg.training.options import AUTOMATIC, AudienceOptions

WEIGHTS = ("prediction_weight", "teacher_weight", "article_user_weight", "user_user_weight")
# The automatic audience size, where users' text is read:
FIXED_WRITERS = 100  # by TF-IDF, once
ENCODED_WRITERS = 30  # by a pretrained encoder, once
WRITERS = 10  # by a trained encoder at every step, as in the audience paper
CHOICES = {
    "article_pooling": (None, *POOLINGS),
    "user_pooling": (None, *POOLINGS),
    "user_source": ("auto", "graph", *USER_TEXTS),
    "selection": SELECTIONS,
    "post_selection": POST_SELECTIONS,
    "control": CONTROLS,
}


@dataclass
class AudienceTrainingArguments(AudienceOptions, TrainingArguments):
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
        favour_rare_classes: Whether the saved model's decisions lean towards rare classes; its scores never do. By
            default they do, unless you pass `compute_loss_func`.
        standardise_targets: Whether a regression trains on targets of mean 0 and variance 1. The trained model
            predicts in your unit either way. By default our own models do.
        linear_probe: Whether a pretrained model's new head starts from a linear probe, and a new n-gram model from its
            direct solution. By default they do, except in joint training. Trained weights are never overwritten.

    Example:
        >>> args = AudienceTrainingArguments("out", learning_rate=1e-4, control="shuffled")
    """

    def __post_init__(self) -> None:
        check_arguments(self)
        super().__post_init__()


OWN_FIELDS = {option.name: option.default for option in fields(AudienceOptions)}


def with_values(args: TrainingArguments, **values: Any) -> AudienceTrainingArguments:
    """`args` with these values, and with the audience fields that it lacks. The caller's object is never changed."""
    lacking = {name: default for name, default in OWN_FIELDS.items() if not hasattr(args, name)}
    if lacking or values:
        args = copy.copy(args)
        vars(args).update(lacking | values)
    check_arguments(args)
    return args


def for_trainer(args: TrainingArguments | None, of_collator: dict[str, Any]) -> AudienceTrainingArguments:
    """With a collator's settings, and with a recipe's batch size divided among the devices."""
    args = with_values(args or AudienceTrainingArguments("tmp_trainer"), **of_collator)
    batch_size = args.per_device_train_batch_size
    if not isinstance(batch_size, WholeUpdate) or args.deepspeed:  # DeepSpeed has copied it into its config by now
        return args
    batches = args.world_size * max(args.n_gpu, 1) * args.gradient_accumulation_steps
    return with_values(args, per_device_train_batch_size=batch_size.per_batch(batches))


def wants_cosine_losses(args: AudienceTrainingArguments) -> bool:
    """Whether either cosine loss is left on. A user–user weight alone is for a trained encoder, or for the log."""
    wants_user_user = args.user_user_weight != 0 if args.freeze_user_encoder is False else bool(args.user_user_weight)
    return args.article_user_weight != 0 or wants_user_user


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
