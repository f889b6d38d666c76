"""What is done to the classifier's last layer just before the first step, and just after the last."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, Task, activate
from audience_reg.models.ngrams import NgramsConfig
from audience_reg.training import rows
from audience_reg.training.collator import Row
from audience_reg.training.head import agreement
from audience_reg.training.head.layer import StandardisedHead, note_lean, output_layer, transform_outputs
from audience_reg.training.head.lean import rare_class_shift
from audience_reg.training.head.probe import fit_shift
from audience_reg.training.head.warm_start import pseudo_labels_of
from audience_reg.training.label_losses import Batch, logits_of
from audience_reg.training.preparation import Prepared
from audience_reg.training.targets.encoders import is_sharded

SAMPLED_ROWS = 512  # on which a model's mean logits are measured
SHORT_SHARE = 0.05  # of the training articles count as short
SAMPLED_TARGETS = 64  # on which a regression's head shows whether it was trained before

Logits = Callable[[np.ndarray], np.ndarray]  # from sorted numbers of rows to the model's (n, outputs) logits


class AtTrainEnd(TrainerCallback):
    """Calls a function once the last step is taken and the best checkpoint is loaded."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._function()


def logits_on_rows(
    model: nn.Module, dataset: rows.RowSource, to_batch: Callable[[Sequence[Row]], Batch], batch_size: int
) -> Logits:
    """A function that runs the model, as it then is. Unlike `Trainer.predict`, it keeps every row and their order."""

    @torch.no_grad()
    def logits(numbers: np.ndarray) -> np.ndarray:
        device = next(model.parameters()).device
        was_training = model.training
        model.eval()
        parts = []
        for batch_rows in rows.iterate_rows(dataset, numbers, batch_size):
            inputs = {name: value.to(device) for name, value in to_batch(batch_rows).items()}
            parts.append(logits_of(model(**inputs)).cpu())
        model.train(was_training)
        return torch.cat(parts).numpy()

    return logits


def begin_head(model: nn.Module, prepared: Prepared, logits: Logits, *, is_resumed: bool) -> StandardisedHead | None:
    """Write the probe into the head. A regression that trains on standardised targets is brought to their scale."""
    if prepared.head_start.probe:
        prepared.head_start.write_into(model)
    scale = prepared.scale
    if scale is None:
        return None
    if is_resumed:
        is_in_callers_unit = not prepared.saves_standardised
    elif prepared.head_start.probe:
        is_in_callers_unit = True
    else:
        numbers = np.flatnonzero(prepared.training_set.labelled)[:SAMPLED_TARGETS]
        is_in_callers_unit = scale.is_unit_of(logits(numbers)[:, 0], prepared.training_set.labels[numbers])
    if is_in_callers_unit:
        transform_outputs(model, *scale.to_standard)
    return StandardisedHead(model, scale, saves_standardised=prepared.saves_standardised)


def set_lean(model: nn.Module, prepared: Prepared, logits: Logits) -> None:
    """Note in a classifier's config how its decisions lean towards rare classes."""
    if not hasattr(model, "config"):
        return
    for name in ("decision_shift", "uninformed_logits"):  # those of an earlier training
        vars(model.config).pop(name, None)
    training_set = prepared.training_set
    if not prepared.args.favour_rare_classes or training_set.task.kind == REGRESSION or not training_set.labelled.any():
        return

    numbers = np.arange(len(training_set.labels))
    if not prepared.uses_unlabelled_rows:
        numbers = numbers[training_set.labelled]
    mean_logits = None
    if prepared.recipe.memorises and training_set.task.kind == SINGLE_LABEL:
        mean_logits = logits(numbers[:: len(numbers) // SAMPLED_ROWS + 1]).mean(0)
    labels = training_set.labels[numbers]
    shift = rare_class_shift(labels, training_set.task.outputs, mean_logits, prepared.recipe.memorises)
    note_lean(model, shift)


def note_short_length(model: nn.Module, prepared: Prepared) -> None:
    """Tell an n-gram model below what length a text is shorter than nearly all that it learned from."""
    config = getattr(model, "config", None)
    if not isinstance(config, NgramsConfig):
        return
    count = len(prepared.training_set.labels)
    numbers = np.arange(count)[:: count // SAMPLED_ROWS + 1]
    blocks = rows.iterate_rows(prepared.training_set.dataset, numbers, SAMPLED_ROWS)
    lengths = [int(np.count_nonzero(row["input_ids"])) for block in blocks for row in block if "input_ids" in row]
    config.short_tokens = int(np.clip(np.quantile(lengths or [1], SHORT_SHARE), 1, config.max_tokens))


def check_against_teacher(model: nn.Module, prepared: Prepared, logits: Logits, steps: int) -> str | None:
    """Undo a drift of the classifier's bias. Gives a caution if it has ended far from its teacher."""
    pseudo_labels = pseudo_labels_of(prepared.training_set, prepared.targets)
    if pseudo_labels is None or not prepared.weights.teacher_weight or is_sharded(model):
        return None
    numbers = agreement.checked_rows(pseudo_labels)
    if len(numbers) < agreement.FEWEST_ROWS:
        return None
    task = prepared.training_set.task
    outputs = logits(numbers)
    if prepared.refits_bias:
        _refit_bias(model, task, outputs, pseudo_labels[numbers])
    reached = agreement.agreement(activate(outputs, task.kind), pseudo_labels[numbers])
    of_probe = prepared.head_start.agreement
    return agreement.caution(reached, of_probe, prepared.args, steps=steps, has_own_loss=prepared.has_own_loss)


def _refit_bias(model: nn.Module, task: Task, logits: np.ndarray, pseudo_labels: np.ndarray) -> None:
    """Give the model the mix of classes that the pseudo-labels have. `logits` are its outputs on their rows.

    A probe has large weights, so a small move of the encoder can raise one class's score on every article.
    A short run ends before it has corrected that.
    """
    head = output_layer(model)
    if head is not None and head.bias is not None and head.bias.requires_grad and np.isfinite(logits).all():
        transform_outputs(model, 1.0, fit_shift(task, logits, pseudo_labels))
