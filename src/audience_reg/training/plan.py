"""Every choice of a run, made once: which parts run, and how much each loss weighs.

An argument says one of three things. None leaves the choice to this file, a weight of 0 switches its part off, and any
other value is used as it is. A resumed run keeps the choices that it began with.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from audience_reg.data.labels import REGRESSION, Task
from audience_reg.errors import InputError
from audience_reg.models import sentence_encoders
from audience_reg.models.ngrams import NgramsForSequenceClassification
from audience_reg.models.pooling import backbone_of, is_bare_encoder
from audience_reg.models.recipes import Recipe, recipe_for
from audience_reg.training.arguments import WEIGHTS, AudienceTrainingArguments, wants_cosine_losses
from audience_reg.training.options import AUTOMATIC
from audience_reg.training.training_set import TrainingSet

logger = logging.getLogger(__name__)

LEAST_PULL = 0.1  # of the article–user loss
# Beside a jointly trained user encoder: the audience paper's weights for its CNN, and its pooling.
JOINT = {"prediction_weight": 0.8, "article_user_weight": 0.1, "user_user_weight": 0.1, "article_pooling": "max"}
WITHOUT_COSINE_LOSSES = {"article_user_weight": 0.0, "user_user_weight": 0.0}


@dataclass(frozen=True)
class Plan:
    """What one run does.

    Attributes:
        args: As the caller gave them.
        choices: The value of each argument that may be left open, by its name. A loss that takes no part weighs 0.
        is_joint: A user encoder is trained beside the classifier.
        fits_teacher: A teacher gives the unlabelled rows pseudo-labels.
        makes_audience_vectors: Users get fixed vectors, for the cosine losses.
        tests_audiences: Audiences must pass the permutation test to take part in those.
        reads_rows: The model is pretrained, and its vectors of the rows serve the teacher and the projection.
        fits_projection: The map from its vectors to the users' is fitted. Other models get a random one.
        chooses_cosine_weight: The labels settle the cosine losses' weight: it is open, and there is no teacher.
        solves: A new n-gram model starts from a direct solution.
        takes_steps: False where that solution is all that the arguments ask for.
        fits_probe: A new head starts from a linear probe.
        refits_bias: The head's bias is fitted to the pseudo-labels again after training.
        is_sharded: The model's weights are spread over the processes, so that none can run it alone.
        has_own_loss: The caller gave `compute_loss_func`.
    """

    args: AudienceTrainingArguments
    recipe: Recipe
    task: Task
    choices: Mapping[str, Any]
    is_joint: bool
    fits_teacher: bool
    makes_audience_vectors: bool
    tests_audiences: bool
    reads_rows: bool
    fits_projection: bool
    chooses_cosine_weight: bool
    solves: bool
    takes_steps: bool
    fits_probe: bool
    refits_bias: bool
    is_sharded: bool
    has_own_loss: bool

    def __post_init__(self) -> None:
        weights = self.weights
        if not (weights["prediction_weight"] or self.uses_unlabelled_rows):
            raise InputError(
                "Nothing would be learned: the teacher and the cosine losses are off, and either no training row has a "
                "label or prediction_weight is 0."
            )

    @property
    def weights(self) -> dict[str, float]:
        return {name: self.choices[name] for name in WEIGHTS}

    @property
    def uses_unlabelled_rows(self) -> bool:
        return self.is_joint or bool(self.choices["teacher_weight"] or self.choices["article_user_weight"])

    def with_cosine_weight(self, weight: float) -> "Plan":
        """The plan once the audiences have been tested, or the labels have chosen that weight."""
        if weight:
            return replace(self, choices={**self.choices, "article_user_weight": weight})
        return replace(self, makes_audience_vectors=False, choices={**self.choices, **WITHOUT_COSINE_LOSSES})


def make_plan(
    args: AudienceTrainingArguments,
    model: nn.Module,
    training_set: TrainingSet,
    began_with: Mapping[str, Any],
    *,
    is_joint: bool,
    is_sharded: bool,
    has_own_loss: bool,
    has_own_audience_loss: bool,
    has_user_encoder: bool,
) -> Plan:
    """The caller's choices, or else those that a resumed run `began_with`, or else those of the model's recipe."""
    recipe = recipe_for(model)
    has_article_vector = backbone_of(model) is not model or is_bare_encoder(model)
    reads_rows = recipe.is_pretrained and has_article_vector and not is_sharded
    fits_projection = reads_rows and began_with.get("fits_projection", True)
    wants_probe = recipe.is_pretrained and not is_joint if args.linear_probe is None else args.linear_probe

    # The paper's joint training has no teacher, unless its weight is given.
    wants_teacher = args.teacher_weight != 0 and (
        not is_joint or args.teacher_weight or began_with.get("teacher_weight")
    )
    is_teachable = training_set.task.kind != REGRESSION or training_set.task.outputs == 1  # a teacher judges one number
    lacks_targets = not (
        training_set.labelled.all() or training_set.pseudo_labels is not None or training_set.is_label_free
    )
    fits_teacher = bool(wants_teacher and is_teachable and lacks_targets)
    is_taught = fits_teacher or (training_set.pseudo_labels is not None and args.teacher_weight != 0)

    has_targets = is_taught or (training_set.labelled.any() and args.prediction_weight != 0)
    may_start = (not is_joint if args.linear_probe is None else args.linear_probe) and not began_with
    solves = bool(may_start and has_targets and _is_new_ngrams(model) and training_set.has_token_ids)
    asks_for_steps = has_own_loss or has_own_audience_loss or is_joint or args.label_smoothing_factor > 0
    takes_steps = not solves or asks_for_steps or not recipe.has_length_and_rate_of(args)

    tests_audiences = args.article_user_weight is None and not args.user_user_weight
    makes_audience_vectors = training_set.has_audiences and wants_cosine_losses(args) and not is_joint
    if makes_audience_vectors and tests_audiences and not has_article_vector:
        logger.warning("The model has no `base_model` to take an article vector from, so the cosine losses are off.")
        makes_audience_vectors = False

    # Steps would undo what a direct solution holds of the audiences, so they pull only if the caller asks for it.
    pulls_in_steps = began_with.get("pulls_in_steps", not (solves and tests_audiences) or has_own_audience_loss)
    is_as_usual = (args.user_source, args.audience_size, args.freeze_user_encoder) == ("auto", AUTOMATIC, None)
    if is_taught and not pulls_in_steps and is_as_usual and not has_user_encoder:
        makes_audience_vectors = False  # beside a teacher they add nothing to the solution

    choices: dict[str, Any] = {
        "prediction_weight": 1.0,
        "teacher_weight": recipe.teacher_weight,
        "article_user_weight": max(
            LEAST_PULL, 2 * float(1 - training_set.labelled.mean())
        ),  # a label says more than a share
        "user_user_weight": 1.0,
        "min_labelled_share": recipe.labelled_share(is_taught=False),
        "article_pooling": "mean" if fits_projection else None,  # None stands for what the model's own head reads
        "standardise_targets": recipe.is_ours and not has_own_loss,  # such a loss expects the caller's unit
        "favour_rare_classes": not has_own_loss,  # and may weigh the classes already
        "saves_standardised": False,
        "fits_projection": fits_projection,
        "pulls_in_steps": pulls_in_steps,
    }
    if training_set.is_label_free and recipe.is_pretrained:
        choices["article_pooling"] = sentence_encoders.pooling_to_tune(model) or choices["article_pooling"]
    if is_joint:
        choices |= JOINT
    elif recipe.by_count and is_taught and args.prediction_weight is None and args.teacher_weight is None:
        choices |= weights_by_count(recipe.by_count.total, recipe.by_count.label_worth, training_set.labelled)
        choices["article_user_weight"] *= recipe.by_count.pull
        choices["min_labelled_share"] = recipe.labelled_share(is_taught=True)
    choices |= began_with
    choices |= {name: getattr(args, name) for name in choices if getattr(args, name, None) is not None}
    if not is_taught:
        choices["teacher_weight"] = 0.0
    if training_set.is_label_free:
        choices["prediction_weight"] = 0.0
    if not (makes_audience_vectors or is_joint):
        choices |= WITHOUT_COSINE_LOSSES

    return Plan(
        args,
        recipe,
        training_set.task,
        choices,
        is_joint=is_joint,
        fits_teacher=fits_teacher,
        makes_audience_vectors=makes_audience_vectors,
        tests_audiences=tests_audiences,
        reads_rows=reads_rows,
        fits_projection=fits_projection,
        chooses_cosine_weight=tests_audiences and bool(training_set.labelled.any()) and not (is_taught or began_with),
        solves=solves,
        takes_steps=takes_steps,
        fits_probe=wants_probe and not solves and not training_set.is_label_free and not began_with,
        refits_bias=wants_probe and not has_own_loss and not args.load_best_model_at_end,  # the best stays as measured
        is_sharded=is_sharded,
        has_own_loss=has_own_loss,
    )


def _is_new_ngrams(model: nn.Module) -> bool:
    """Its vectors start at zero. One with an adapter is left to its steps, as is one that DeepSpeed has cut up."""
    if not isinstance(model, NgramsForSequenceClassification):
        return False
    vectors, *others = model.parameters()
    return (
        vectors.requires_grad
        and len(others) == 2
        and others[0].requires_grad
        and len(vectors) > 0
        and not vectors.any()
    )


def weights_by_count(total: float, label_worth: float, labelled: np.ndarray) -> dict[str, float]:
    """Divide `total` between labels and pseudo-labels by their numbers, with a label counted `label_worth` times."""
    labels = label_worth * labelled.sum()
    share = float(labels / (labels + (~labelled).sum()))
    return {"prediction_weight": total * share, "teacher_weight": total * (1 - share)}
