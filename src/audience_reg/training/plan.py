"""Every choice of a run: which parts run, and how much each loss weighs. Only `set_cosine_weight` revises one.

An argument says one of three things. None leaves the choice to this file, a weight of 0 switches its part off, and any
other value is used as it is. A resumed run keeps the choices that it began with.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from audience_reg.data.labels import REGRESSION
from audience_reg.errors import InputError
from audience_reg.models.last_layer import output_layer
from audience_reg.models.loading import SentenceSettings
from audience_reg.models.ngrams import NgramsForSequenceClassification
from audience_reg.models.pooling import backbone_of, is_bare_encoder, setting
from audience_reg.models.recipes import COUNTED_SHARE, LABELLED_SHARE, recipe_for
from audience_reg.training.arguments import WEIGHTS, wants_cosine_losses
from audience_reg.training.compat import is_sharded
from audience_reg.training.options import AUTOMATIC
from audience_reg.training.training_set import TrainingSet

logger = logging.getLogger(__name__)

TEACHER_WEIGHT = 2.5  # the few labels recur in every batch, and at equal weight the model overfits them
LEAST_COSINE_WEIGHT = 0.1
# Where labels and pseudo-labels weigh by their numbers:
COUNTED_WEIGHT = 2.75  # they share this weight,
LABEL_WORTH = 6  # a label counts as this many pseudo-labels,
COUNTED_COSINE = 0.25  # and this is left of the article–user weight. More would crowd out what the teacher knows.
# Beside a jointly trained user encoder: the audience paper's weights for its CNN, and its pooling.
JOINT = {"prediction_weight": 0.8, "article_user_weight": 0.1, "user_user_weight": 0.1, "article_pooling": "max"}
FARTHEST_MEAN = 100  # of targets from 0, in standard deviations, for a head without a bias


class Plan:
    """What one run does: what the caller chose, or else what a resumed run `began_with`, or else what suits the model.

    Attributes:
        args: As the caller gave them.
        choices: The value of each argument that may be left open, by its name. A loss that takes no part weighs 0.
            Its entry `pulls_in_steps` is False where a direct solution holds the cosine term, and the steps do not.
        is_joint: A user encoder is trained beside the classifier.
        is_sharded: The model's weights are spread over the processes, so that none can run it alone.
        has_own_loss: The caller gave `compute_loss_func`.
        fits_teacher: A teacher gives the unlabelled rows pseudo-labels.
        solves: A new n-gram model starts from a direct solution.
        takes_steps: False where that solution is all that the arguments ask for.
        fits_probe: A new head starts from a linear probe.
        refits_bias: The head's bias is fitted to the pseudo-labels again after training.
        reads_rows: The model is pretrained, and its vectors of the rows serve the teacher and the projection.
        makes_audience_vectors: Users get fixed vectors, for the cosine losses.
        tests_audiences: Audiences must pass the permutation test to take part in those.
        chooses_cosine_weight: The labels settle the cosine losses' weight: it is open, and there is no teacher.
    """

    def __init__(
        self, trainer: Any, training_set: TrainingSet, began_with: Mapping[str, Any], *, is_joint: bool
    ) -> None:
        model = trainer.model
        self.args = args = trainer.args
        self.recipe = recipe = recipe_for(model)
        self.task = task = training_set.task
        self.is_joint = is_joint
        self.is_sharded = is_sharded(trainer)
        self.has_own_loss = has_own_loss = trainer.compute_loss_func is not None
        has_own_audience_loss = trainer.audience_loss is not None
        labelled = training_set.labelled
        has_labels = bool(labelled.any())
        if task.kind == REGRESSION and has_labels and not began_with:
            _check_regression(model, training_set.labels[labelled], has_own_loss)

        # The teacher. It judges one number at the most, and the paper's joint training has none unless it is asked for.
        wants_teacher = args.teacher_weight != 0
        brings_pseudo_labels = training_set.pseudo_labels is not None
        self.fits_teacher = bool(
            wants_teacher
            and (not is_joint or args.teacher_weight or began_with.get("teacher_weight"))
            and (task.kind != REGRESSION or task.outputs == 1)
            and has_labels
            and not (labelled.all() or brings_pseudo_labels)
        )
        is_taught = self.fits_teacher or (wants_teacher and brings_pseudo_labels)

        # The weights to start from.
        wants_start = not is_joint if args.linear_probe is None else args.linear_probe
        wants_probe = wants_start and bool(recipe.is_pretrained or args.linear_probe)
        has_targets = is_taught or (has_labels and args.prediction_weight != 0)
        is_solvable = has_targets and training_set.has_token_ids and _is_new_ngrams(model)
        self.solves = wants_start and is_solvable and not began_with
        asks_for_steps = has_own_loss or has_own_audience_loss or is_joint or args.label_smoothing_factor > 0
        self.takes_steps = not self.solves or asks_for_steps or not recipe.has_length_and_rate_of(args)
        self.fits_probe = wants_probe and not (training_set.is_label_free or began_with)
        self.refits_bias = wants_probe and not (has_own_loss or args.load_best_model_at_end)  # the best stays as it is

        # The cosine losses.
        has_article_vector = backbone_of(model) is not model or is_bare_encoder(model)
        self.reads_rows = recipe.is_pretrained and has_article_vector and not self.is_sharded
        self.tests_audiences = args.article_user_weight is None and not args.user_user_weight
        self.chooses_cosine_weight = self.tests_audiences and has_labels and not (is_taught or began_with)
        self.makes_audience_vectors = training_set.has_audiences and wants_cosine_losses(args) and not is_joint
        if self.makes_audience_vectors and self.tests_audiences and not has_article_vector:
            logger.warning(
                "The model has no `base_model` to take an article vector from, so the cosine losses are off."
            )
            self.makes_audience_vectors = False
        # Steps would undo what a direct solution holds of the audiences, so they pull only if the caller asks for it.
        pulls = began_with.get("pulls_in_steps", has_own_audience_loss or not (self.solves and self.tests_audiences))
        is_as_usual = (args.user_source, args.audience_size, args.freeze_user_encoder) == ("auto", AUTOMATIC, None)
        if is_taught and not pulls and is_as_usual and trainer.encoders.user_encoder is None:
            self.makes_audience_vectors = False  # beside a teacher they add nothing to the solution

        fits_projection = self.reads_rows and began_with.get("fits_projection", True)
        choices: dict[str, Any] = {
            "prediction_weight": 1.0,
            "teacher_weight": TEACHER_WEIGHT,
            "article_user_weight": usual_cosine_weight(labelled),
            "user_user_weight": 1.0,
            "min_labelled_share": LABELLED_SHARE,
            "article_pooling": "mean" if fits_projection else None,  # None stands for what the model's own head reads
            "standardise_targets": recipe.is_ours and not has_own_loss,  # such a loss expects the caller's unit
            "favour_rare_classes": not has_own_loss,  # and may weigh the classes already
            "saves_standardised": False,
            "fits_projection": fits_projection,  # other models get a random map into the users' space
            "pulls_in_steps": pulls,
        }
        if training_set.is_label_free and recipe.is_pretrained:
            choices["article_pooling"] = _pooling_to_tune(model) or choices["article_pooling"]
        if is_joint:
            choices |= JOINT
        elif recipe.memorises and is_taught and args.prediction_weight is None and args.teacher_weight is None:
            choices |= weights_by_count(COUNTED_WEIGHT, labelled)
            choices["article_user_weight"] *= COUNTED_COSINE
        choices |= began_with
        self.choices = choices | {
            name: getattr(args, name) for name in choices if getattr(args, name, None) is not None
        }
        self.choices["teacher_weight"] *= is_taught
        self.choices["prediction_weight"] *= not training_set.is_label_free
        if not (self.makes_audience_vectors or is_joint):
            self.set_cosine_weight(0.0)

    @property
    def weights(self) -> dict[str, float]:
        return {name: self.choices[name] for name in WEIGHTS}

    @property
    def uses_unlabelled_rows(self) -> bool:
        return self.is_joint or bool(self.choices["teacher_weight"] or self.choices["article_user_weight"])

    def set_cosine_weight(self, weight: float) -> None:
        """The one choice that waits until the audiences have been tested, or the labels have had their say."""
        self.choices["article_user_weight"] = weight
        if not weight:
            self.choices["user_user_weight"] = 0.0
            self.makes_audience_vectors = False


def usual_cosine_weight(labelled: np.ndarray) -> float:
    """The article–user weight. It falls with the share of labelled rows, since a label says more than a share."""
    return max(LEAST_COSINE_WEIGHT, 2 * float(1 - labelled.mean()))


def weights_by_count(total: float, labelled: np.ndarray) -> dict[str, float]:
    """The choices that divide `total` between labels and pseudo-labels by their numbers."""
    labels = LABEL_WORTH * labelled.sum()
    share = float(labels / (labels + (~labelled).sum()))
    return {
        "prediction_weight": total * share,
        "teacher_weight": total * (1 - share),
        "min_labelled_share": COUNTED_SHARE,
    }


def _is_new_ngrams(model: nn.Module) -> bool:
    """Its vectors start at zero. One with an adapter is left to its steps, as is one that DeepSpeed has cut up."""
    if not isinstance(model, NgramsForSequenceClassification):
        return False
    vectors, head, *others = model.parameters()
    return len(others) == 1 and vectors.requires_grad and head.requires_grad and len(vectors) > 0 and not vectors.any()


def _pooling_to_tune(model: nn.Module) -> str | None:
    """That by which a sentence encoder's vectors will be taken once it is tuned. Refuses what we cannot save whole."""
    name = setting(model, "name_or_path")
    own = SentenceSettings(name)
    if own.other_parts:
        raise InputError(
            f"{name} has {own.other_parts}, which tuning would leave out. Choose a model that only pools and "
            "normalises, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return own.pooling


def _check_regression(model: nn.Module, targets: np.ndarray, has_own_loss: bool) -> None:
    head = output_layer(model)
    if has_own_loss:
        if not setting(model, "problem_type") and np.array_equal(np.unique(targets), [0, 1]):
            raise InputError(
                "The model has one output, the labels are 0 and 1, and the loss is your own. Say what that output is. "
                'For a logit, load the model with problem_type="multi_label_classification": your loss then gets '
                'labels of shape (batch, 1). For a number, give problem_type="regression".'
            )
    elif head and head.bias is None and (abs(targets.mean(0)) > FARTHEST_MEAN * targets.std(0)).any():
        raise InputError(
            f"The targets all lie near {targets.mean():.4g}, and this model's last layer has no bias that could add so "
            "much to every answer. Subtract that number from the targets, or choose an encoder such as BERT."
        )
