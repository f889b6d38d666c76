"""The one place that settles loss weights.

A weight in the arguments says one of three things. None leaves it to this file, 0 switches its term off, and any other
value is used as it is. The first functions here ask which terms the caller wants, before any targets are made.
`settle_weights` then gives the numbers, once it is known which terms have targets.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from audience_reg.errors import InputError
from audience_reg.models.recipes import Recipe
from audience_reg.training.arguments import WEIGHTS, AudienceTrainingArguments

USER_USER_WEIGHT = 1.0
LEAST_PULL = 0.1  # of the article–user loss
LABELLED_SHARE = 0.25  # of a batch, at the least
# Beside a jointly trained user encoder: the audience paper's weights for its CNN.
JOINT_WEIGHTS = {"prediction_weight": 0.8, "article_user_weight": 0.1, "user_user_weight": 0.1}


@dataclass(frozen=True)
class LossWeights:
    """The weights in use, by their arguments' names. A term that takes no part has 0."""

    prediction_weight: float = 1.0
    teacher_weight: float = 0.0
    article_user_weight: float = 0.0
    user_user_weight: float = 0.0


def wants_teacher(args: AudienceTrainingArguments, *, joint: bool) -> bool:
    """The paper's joint training has no teacher, unless its weight is given."""
    return not joint if args.teacher_weight is None else args.teacher_weight > 0


def wants_cosine_losses(args: AudienceTrainingArguments) -> bool:
    """Whether either cosine loss is left on. A user–user weight alone is for a trained encoder, or for the log."""
    if args.article_user_weight != 0:
        return True
    if args.freeze_user_encoder is False:
        return args.user_user_weight != 0
    return bool(args.user_user_weight)


def tests_audiences(args: AudienceTrainingArguments) -> bool:
    """Whether audiences must pass the permutation test. A cosine weight that was given holds without it."""
    return args.article_user_weight is None and not args.user_user_weight


def user_user_weight(args: AudienceTrainingArguments) -> float:
    """With fixed users this term acts before training, so its weight is needed before the others."""
    return USER_USER_WEIGHT if args.user_user_weight is None else args.user_user_weight


def weighs_by_count(args: AudienceTrainingArguments, recipe: Recipe, *, taught: bool) -> bool:
    """Whether labels and pseudo-labels weigh by their numbers. Giving either weight switches that off."""
    return taught and recipe.by_count is not None and args.prediction_weight is None and args.teacher_weight is None


def labelled_share(recipe: Recipe, *, by_count: bool) -> float:
    """The default of `min_labelled_share`, which says how often labels recur and so goes with their weight."""
    return recipe.by_count.labelled_share if recipe.by_count and by_count else LABELLED_SHARE


def settle_weights(
    args: AudienceTrainingArguments,
    recipe: Recipe,
    labelled: np.ndarray,
    *,
    taught: bool,
    pulled: bool,
    joint: bool,
    label_free: bool,
    resumed: Mapping[str, float],
) -> LossWeights:
    """The caller's weights, or else those that the run began with, or else the recipe's.

    Args:
        args: The caller's arguments.
        recipe: That of the model's family.
        labelled: (n,) bool, which training rows have a label.
        taught: Whether some rows have pseudo-labels.
        pulled: Whether some rows have users to be pulled towards.
        joint: Whether a user encoder is trained too.
        label_free: Whether there is nothing but shares to learn from.
        resumed: What a resumed run's checkpoint had settled on.
    """
    given = {name: getattr(args, name) for name in WEIGHTS if getattr(args, name) is not None}
    began_with = {name: resumed[name] for name in WEIGHTS if resumed.get(name)}
    weights = _recipe_weights(args, recipe, labelled, taught=taught, joint=joint) | began_with | given
    if not taught:
        weights["teacher_weight"] = 0.0
    if label_free:
        weights["prediction_weight"] = 0.0
    if not pulled:
        weights["article_user_weight"] = 0.0
        weights["user_user_weight"] = 0.0
    settled = LossWeights(**weights)
    moves_classifier = settled.prediction_weight or settled.teacher_weight or settled.article_user_weight
    if label_free and not (moves_classifier or joint):
        raise InputError("No training row has a label, and the cosine losses are off, so nothing would be learned.")
    if not (moves_classifier or joint):
        raise InputError("Every loss weight is 0, so nothing would be learned.")
    return settled


def _recipe_weights(
    args: AudienceTrainingArguments, recipe: Recipe, labelled: np.ndarray, *, taught: bool, joint: bool
) -> dict[str, float]:
    pull = 2 * float(1 - labelled.mean())  # the more articles have a label, the less an audience adds to it
    weights = {
        "prediction_weight": 1.0,
        "teacher_weight": recipe.teacher_weight,
        "article_user_weight": max(LEAST_PULL, pull),
        "user_user_weight": USER_USER_WEIGHT,
    }
    if joint:
        return weights | JOINT_WEIGHTS
    if recipe.by_count and weighs_by_count(args, recipe, taught=taught):
        weights |= shared_by_count(recipe.by_count.total, recipe.by_count.label_worth, labelled)
        weights["article_user_weight"] *= recipe.by_count.pull
    return weights


def shared_by_count(total: float, label_worth: float, labelled: np.ndarray) -> dict[str, float]:
    """Divide `total` between labels and pseudo-labels by their numbers, with a label counted `label_worth` times."""
    labels = label_worth * labelled.sum()
    share = float(labels / (labels + (~labelled).sum()))
    return {"prediction_weight": total * share, "teacher_weight": total * (1 - share)}
