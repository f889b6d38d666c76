"""What is done to the classifier's last layer around training: a regression's unit, the lean, and calibration."""

import logging
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, Trainer

from audience_reg.data.class_shares import Measured
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Task, activate, is_labelled, strata, task_of
from audience_reg.data.probabilities import to_logits
from audience_reg.errors import InputError
from audience_reg.models.classifier import PooledClassifier
from audience_reg.models.decision import decision_shift, leaned
from audience_reg.parallel import blocks
from audience_reg.training import rows
from audience_reg.training.calibration import FEWEST_LABELS, Calibration, fit_calibration
from audience_reg.training.collator import Collate
from audience_reg.training.head import output_layer, transform_outputs
from audience_reg.training.label_losses import LABEL_COLUMNS, logits_of, task_of_model
from audience_reg.training.preparation import Prepared
from audience_reg.training.probe import fit_shift

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 512  # on which a model's mean logits are measured
SAMPLED_TARGETS = 64  # on which a regression's head shows whether it was trained before
CLASS_LEAN = 0.5  # the share of the log prior that is taken out
LABEL_LEAN = 0.75  # and, with several labels, that of each one's log odds
MEAN_LOGIT_LEAN = 0.75  # the share of a memorising model's mean logits that is taken out
HAND_PICKED_LEVEL = 0.005  # of the test that labelled rows have another mix of classes than unlabelled ones
NO_BIAS = "Caution: this model's last layer has no bias, so its scores for a rare class may be too high or too low."

Logits = Callable[[np.ndarray], np.ndarray]  # from numbers of training rows to the model's (n, outputs) logits


def logits_on_rows(model: nn.Module, prepared: Prepared, transform: rows.RowTransform, collate: Collate) -> Logits:
    """A function that runs the model, as it then is, on training rows."""

    @torch.no_grad()
    def logits(numbers: np.ndarray) -> np.ndarray:
        chosen = rows.take_rows(prepared.training_set.dataset, numbers.tolist())
        device = next(model.parameters()).device
        was_training = model.training
        model.eval()
        parts = []
        for block in blocks(len(chosen), prepared.recipe.eval_batch_size):
            batch = collate(transform(chosen[block], [None] * len(chosen[block])))
            inputs = {name: value.to(device) for name, value in batch.items() if name != "labels"}
            parts.append(logits_of(model(**inputs)).cpu())
        model.train(was_training)
        return torch.cat(parts).numpy()

    return logits


def standardise_head(model: nn.Module, prepared: Prepared, logits: Logits) -> None:
    """Before a regression trains on standardised targets, bring a head that was trained before to that scale."""
    if prepared.scale is None or output_layer(model) is None:
        return
    numbers = np.flatnonzero(prepared.training_set.labelled)[:SAMPLED_TARGETS]
    prepared.scale.standardise_head(model, logits(numbers)[:, 0], prepared.training_set.labels[numbers])


def finish_head(model: nn.Module, prepared: Prepared, logits: Logits, *, favour_rare: bool) -> None:
    """Have a regression predict in the caller's unit, or note in a classifier's config how it leans to rare classes."""
    training_set = prepared.training_set
    if prepared.scale is not None and output_layer(model) is not None:
        prepared.scale.restore_head(model)
    if not hasattr(model, "config"):
        return
    for name in ("decision_shift", "uninformed_logits"):  # those of an earlier training
        vars(model.config).pop(name, None)
    if not favour_rare or training_set.task.kind == REGRESSION or not training_set.labelled.any():
        return

    numbers = np.arange(len(training_set.labels))
    if not prepared.uses_unlabelled_rows:
        numbers = numbers[training_set.labelled]
    mean_logits = None
    if prepared.recipe.memorises and training_set.task.kind == SINGLE_LABEL:
        mean_logits = logits(numbers[:: len(numbers) // SAMPLED_ROWS + 1]).mean(0)
    labels = training_set.labels[numbers]
    shift = rare_class_shift(labels, training_set.task.outputs, mean_logits, prepared.recipe.memorises)
    _note_lean(model, shift)


def refit_bias(model: nn.Module, task: Task, logits: np.ndarray, pseudo_labels: np.ndarray) -> None:
    """Give the model the mix of classes that the pseudo-labels have. `logits` are its outputs on their rows.

    A probe has large weights, so a small move of the encoder can raise one class's score on every article.
    A short run ends before it has corrected that.
    """
    head = output_layer(model)
    if head is not None and head.bias is not None and head.bias.requires_grad and np.isfinite(logits).all():
        transform_outputs(model, 1.0, fit_shift(task, logits, pseudo_labels))


def rare_class_shift(labels: np.ndarray, outputs: int, mean_logits: np.ndarray | None, memorises: int) -> np.ndarray:
    """(outputs,): what to add to the logits, so that rare classes are named often enough for a good macro-F1.

    Cross-entropy aims at accuracy, so a part of the log prior is taken out. A model that memorises its training rows
    leaves its bias to chance: the fewer they are, the more of the shift comes from its `mean_logits` on them. At
    `memorises` rows, the two count alike.
    """
    known = labels[is_labelled(labels)]
    if task_of(labels) == MULTI_LABEL:
        log_odds = np.log((known.sum(0) + 1) / ((1 - known).sum(0) + 1))
        return -LABEL_LEAN * log_odds.clip(max=0) * known.any(0)
    counts = np.bincount(known, minlength=outputs)
    excess = CLASS_LEAN * np.log(counts.clip(min=1))
    if mean_logits is not None:
        seen = counts > 0  # a class without a label must stay unlikely
        gap = MEAN_LOGIT_LEAN * mean_logits - excess
        excess += (gap - gap[seen].mean()) * seen * memorises / (memorises + len(labels))
    return excess.mean() - excess


def lean_for(shares: np.ndarray, task: str) -> np.ndarray:
    """(C,): the same lean for true probabilities, in a corpus where the labels have these shares."""
    logits = to_logits(shares, task)
    if task == MULTI_LABEL:
        return -LABEL_LEAN * logits.clip(max=0) * (shares > 0)
    return -CLASS_LEAN * (logits - logits.max()) * (shares > 0)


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
        _note_lean(model, calibration.decision_shift)
    else:
        transform_outputs(model, calibration.factor)
        _note_lean(model, lean)


def _note_lean(model: nn.Module, shift: np.ndarray) -> None:
    cast(PreTrainedConfig, model.config).decision_shift = shift.tolist()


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


def calibrate(trainer: Trainer, dataset: rows.RowSource) -> None:
    """All of `AudienceTrainer.calibrate`."""
    model = trainer.model
    dataset = rows.as_dataset(dataset)
    given = rows.labels_in(rows.read_columns(dataset, LABEL_COLUMNS)) or []
    task = task_of_model(model, given)
    labels = task.read(given)
    known = is_labelled(labels)
    if task.kind == REGRESSION:
        raise InputError("A regression gives no probabilities, so there is nothing to calibrate.")
    if output_layer(model) is None:
        raise InputError("Calibration is written into the model's last linear layer, and this model has none.")
    if known.sum() < FEWEST_LABELS:
        raise InputError(
            f"Calibration needs {FEWEST_LABELS} labelled rows, and this data set has {known.sum()}. "
            "Give it more that the model did not train on."
        )

    probabilities = activate(np.asarray(trainer.predict(dataset).predictions, np.float64), task.kind)
    scores = leaned(probabilities, model.config)
    weights = _class_weights(labels, scores)
    calibration = fit_head_calibration(model, labels[known], scores[known], weights)
    calibrate_head(model, calibration)
    trainer.card_facts["calibration"] = f"Its scores are calibrated on {known.sum():,} held-out labels."
    if not can_shift(model):
        logger.warning(NO_BIAS)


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
