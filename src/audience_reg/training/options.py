"""The fields that `AudienceTrainingArguments` adds. They stand apart so that `--help` need not import transformers."""

from dataclasses import dataclass, field
from typing import Any

AUTOMATIC = -1


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class AudienceOptions:
    prediction_weight: float | None = _option(None, "Weight of the loss on labels. Default: by the model.")
    article_user_weight: float | None = _option(
        None, "How hard an article is pulled towards its users. Default: by the model, or 0 if audiences say nothing."
    )
    user_user_weight: float | None = _option(None, "How far the users of one article are pulled together. Default: 1.")
    teacher_weight: float | None = _option(
        None, "Weight of the loss on the teacher's pseudo-labels; 0 goes without a teacher. Default: by the model."
    )
    audience_size: int | None = _option(
        AUTOMATIC,
        "How many users of each article the cosine losses use. -1 takes all, but reads the text of only some.",
    )
    article_pooling: str | None = _option(
        None, "How token states become an article vector: max, mean, first or last. Default: by the model."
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
    favour_rare_classes: bool | None = _option(None, "Lean the model's decisions towards rare classes. Default: yes.")
    standardise_targets: bool | None = _option(None, "Train a regression on standardised targets.")
    linear_probe: bool | None = _option(
        None, "Start from a linear probe, or ngrams from its solution. Default: yes, but not in joint training."
    )
