"""Write a calibration into the classifier's last layer, so that whatever loads the model gives true probabilities."""

import logging

import numpy as np
from torch import nn

from audience_reg.data.class_shares import Measured
from audience_reg.data.labels import REGRESSION, Task, activate, is_labelled, strata, task_of
from audience_reg.errors import InputError
from audience_reg.models.classifier import PooledClassifier
from audience_reg.models.decision import decision_shift, leaned
from audience_reg.training.head.finishing import Logits
from audience_reg.training.head.layer import note_lean, output_layer, transform_outputs
from audience_reg.training.head.output_map import FEWEST_LABELS, Calibration, fit_calibration
from audience_reg.training.hub.model_card import is_adapter

logger = logging.getLogger(__name__)

HAND_PICKED_LEVEL = 0.005  # of the test that labelled rows have another mix of classes than unlabelled ones
NO_BIAS = "Caution: this model's last layer has no bias, so its scores for a rare class may be too high or too low."


def can_shift(model: nn.Module) -> bool:
    """Whether the model's last layer has a bias. Those of decoders such as GPT-2 and Llama have none."""
    head = output_layer(model)
    return head is not None and head.bias is not None


def calibrate_head(model: nn.Module, calibration: Calibration) -> None:
    """Write a calibration of the model's leaned scores into its weights, and the lean into its config."""
    lean = calibration.factor * decision_shift(model.config)
    if isinstance(model, PooledClassifier):
        model.config.uninformed_logits = None if calibration.prior is None else calibration.prior.tolist()
    if can_shift(model):
        transform_outputs(model, calibration.factor, lean + calibration.shift)
        note_lean(model, calibration.decision_shift)
    else:
        transform_outputs(model, calibration.factor)
        note_lean(model, lean)


def fit_head_calibration(
    model: nn.Module, labels: np.ndarray, leaned_scores: np.ndarray, weights: np.ndarray | None
) -> Calibration:
    """The best calibration of the model's leaned scores that its last layer can hold."""
    if can_shift(model):
        return fit_calibration(labels, leaned_scores, weights)
    without_lean = Calibration(1.0, -decision_shift(model.config))
    scores = without_lean.apply(leaned_scores, task_of(labels))
    factor = fit_calibration(labels, scores, weights, shifts=False).factor
    return Calibration(factor, factor * without_lean.shift)


def calibrate_on_rows(model: nn.Module, task: Task, labels: np.ndarray, logits: Logits) -> None:
    """Calibrate the model on held-out rows, which have these `labels` and may be partly unlabelled."""
    known = is_labelled(labels)
    _check_can_calibrate(model, task, int(known.sum()))
    probabilities = activate(logits(np.arange(len(labels))).astype(np.float64), task.kind)
    scores = leaned(probabilities, model.config)
    weights = _class_weights(labels, scores)
    calibrate_head(model, fit_head_calibration(model, labels[known], scores[known], weights))
    if not can_shift(model):
        logger.warning(NO_BIAS)


def _check_can_calibrate(model: nn.Module, task: Task, label_count: int) -> None:
    head = output_layer(model)
    if task.kind == REGRESSION:
        raise InputError("A regression gives no probabilities, so there is nothing to calibrate.")
    if head is None:
        raise InputError("Calibration is written into the model's last linear layer, and this model has none.")
    name = next(name for name, module in model.named_modules() if module is head)
    if is_adapter(model) and "modules_to_save" not in name and not head.weight.requires_grad:
        logger.warning(
            "Caution: calibration is written into the model's last layer, and this adapter is saved without it. "
            'Merge the adapter before you save, or give it task_type="SEQ_CLS".'
        )
    if label_count < FEWEST_LABELS:
        raise InputError(
            f"Calibration needs {FEWEST_LABELS} labelled rows, and this data set has {label_count}. "
            "Give it more that the model did not train on."
        )


def _class_weights(labels: np.ndarray, scores: np.ndarray) -> np.ndarray | None:
    """Weights that give the labelled rows the mix of classes that all rows have, if theirs is another."""
    known = is_labelled(labels)
    if (~known).sum() < FEWEST_LABELS:
        return None
    measured = Measured(scores[known], scores[~known], float((~known).mean()))
    if not measured.differ(HAND_PICKED_LEVEL):
        return None
    logger.warning("Caution: the labelled rows are not a random sample, so they were weighted to the mix of all rows.")
    classes = np.unique(strata(labels)[known], return_inverse=True)[1]
    return (measured.class_shares(classes).mean(axis=0) / np.bincount(classes))[classes]
