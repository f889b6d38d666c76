"""What is done to the classifier's last layer around training: a regression's unit, and the lean to rare classes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from audience_reg.data.labels import REGRESSION, SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.parallel import blocks
from audience_reg.training import rows
from audience_reg.training.collator import Collate
from audience_reg.training.head import output_layer, rare_class_shift, transform_outputs
from audience_reg.training.label_losses import logits_of
from audience_reg.training.preparation import Prepared

SAMPLED_ROWS = 512  # on which a model's mean logits are measured
SAMPLED_TARGETS = 64  # on which a regression's head shows whether it was trained before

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
    head = output_layer(model)
    if prepared.scale is None or head is None:
        return
    numbers = np.flatnonzero(prepared.training_set.labelled)[:SAMPLED_TARGETS]
    prepared.scale.standardise_head(head, logits(numbers)[:, 0], prepared.training_set.labels[numbers])


def finish_head(model: nn.Module, prepared: Prepared, logits: Logits, *, favour_rare: bool) -> np.ndarray | None:
    """Have a regression predict in the caller's unit, or lean a classifier towards rare classes.

    Returns the shift of the logits that makes the lean, if there is one.
    """
    head = output_layer(model)
    training_set = prepared.training_set
    if prepared.scale is not None and head is not None:
        prepared.scale.restore_head(head)
    if not favour_rare or training_set.task.kind == REGRESSION or not training_set.labelled.any():
        return None
    assert head is not None

    numbers = np.arange(len(training_set.labels))
    if not prepared.uses_unlabelled_rows:
        numbers = numbers[training_set.labelled]
    mean_logits = None
    if prepared.recipe.memorises and training_set.task.kind == SINGLE_LABEL:
        mean_logits = logits(numbers[:: len(numbers) // SAMPLED_ROWS + 1]).mean(0)
    shift = rare_class_shift(training_set.labels[numbers], head.out_features, mean_logits, prepared.recipe.memorises)
    transform_outputs(head, 1.0, shift)
    return shift


def check_can_lean(model: nn.Module) -> None:
    head = output_layer(model)
    if head is None or head.bias is None:
        raise InputError(
            "favour_rare_classes moves the bias of the model's last layer, which has none. Leave it unset."
        )
