"""What a pretrained model gets from its first pass over the rows: a fitted projection, and a head from a probe."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from audience_reg.data.labels import REGRESSION, activate
from audience_reg.data.values import as_list, is_missing
from audience_reg.training import processes
from audience_reg.training.head import probe
from audience_reg.training.head.agreement import agreement, checked_rows
from audience_reg.training.head.layer import editing_head, output_layer
from audience_reg.training.head.probe import Probe
from audience_reg.training.targets import projection
from audience_reg.training.targets.first_pass import FirstPass
from audience_reg.training.targets.table import AudienceTargets
from audience_reg.training.training_set import TrainingSet


@dataclass(frozen=True)
class HeadStart:
    """How the head starts.

    Attributes:
        probe: The layer to write into it, or None to leave it as it is.
        remark: A sentence for the summary.
        agreement: How well the probe agrees with the pseudo-labels, as `agreement.agreement` measures it.
    """

    probe: Probe | None = None
    remark: str = ""
    agreement: float | None = None

    def write_into(self, model: nn.Module) -> None:
        """Make the probe the model's last layer."""
        assert self.probe is not None
        with editing_head(model) as (weight, bias):
            weight.copy_(torch.from_numpy(self.probe.weight))
            if bias is not None:
                bias.copy_(torch.as_tensor(self.probe.bias))

    @classmethod
    def without_probe(cls, cause: str) -> "HeadStart":
        return cls(
            remark=f"No linear probe can be fitted, since {cause}. The head starts as it is, and needs more steps."
        )


KEPT = HeadStart(remark="The head was loaded, trained or frozen before, so it is kept as it is.")


def with_projection(
    targets: AudienceTargets, first_pass: FirstPass, pooling: str | None, seed: int, *, is_label_free: bool
) -> AudienceTargets:
    """The targets, with a projection that is fitted from the model's article vectors to their audience vectors."""
    if targets.vectors is None:
        return targets
    has_audience = np.flatnonzero(targets.vectors.any(1))
    if len(has_audience) < 2:
        return targets
    numbers = np.sort(np.random.default_rng(seed).permutation(has_audience)[: projection.MOST_ROWS])
    if pooling not in (None, first_pass.pooling):
        first_pass = replace(first_pass, pooling=str(pooling))
    length = projection.TUNING_LENGTH if is_label_free else projection.LENGTH
    fitted = projection.fit_projection(first_pass(numbers).articles, targets.vectors[numbers], length)
    return replace(targets, projection=fitted)


def start_head(
    training_set: TrainingSet,
    pseudo_labels: np.ndarray | None,
    first_pass: FirstPass,
    seed: int,
    *,
    met_a_trainer: bool,
) -> HeadStart:
    """Fit a probe to the labels and to the `pseudo_labels` (n, outputs), in which a row without one is NaN."""
    layer = output_layer(first_pass.model)
    if layer is not None and not probe.is_new_head(first_pass.model, layer, met_a_trainer=met_a_trainer):
        return KEPT
    if layer is None or not first_pass.finds_head_inputs:
        return HeadStart.without_probe("the model's logits do not come straight from a linear layer")

    task = training_set.task
    labelled = training_set.labelled
    targets = probe.as_targets(task, training_set.labels)
    taught = np.zeros(len(targets), bool)
    if pseudo_labels is not None:
        taught = ~np.isnan(pseudo_labels).any(1)
        targets[taught] = pseudo_labels[taught]
    numbers = probe.choose_rows(labelled, taught, seed)
    if len(numbers) < 2:
        return HeadStart.without_probe("fewer than two of the rows that were read have a label")
    features = first_pass(numbers).head_inputs
    # Unless its bias is still 0, a head that looks new may have been trained, and shows it only in what it predicts.
    if not probe.has_zero_bias(layer) and probe.has_learned(Probe.of_layer(layer), task, features, targets[numbers]):
        return KEPT
    if not np.isfinite(features).all() or not np.ptp(features, axis=0).any():
        return HeadStart.without_probe("the head's input is the same for every article, or is not a number")

    fit = partial(probe.fit_probe, task, features, targets[numbers], labelled[numbers], has_bias=layer.bias is not None)
    fitted = processes.once(fit)
    fitted_on = f"{labelled[numbers].sum():,} labels"
    agreed = None
    if pseudo_labels is not None and taught.any():
        fitted_on += f" and {taught[numbers].sum():,} pseudo-labels"
        checked = checked_rows(pseudo_labels)
        scores = activate(fitted.logits(first_pass(checked).head_inputs), task.kind)
        agreed = agreement(scores, pseudo_labels[checked])
    return HeadStart(fitted, f"The head starts from a linear probe, fitted to {fitted_on}.", agreed)


def pseudo_labels_of(training_set: TrainingSet, targets: AudienceTargets) -> np.ndarray | None:
    """(n, outputs): the teacher's pseudo-labels, or else the rows' own. NaN where a row has none, or a label."""
    if targets.pseudo_labels is not None:
        values = targets.pseudo_labels.astype(np.float64)
    elif training_set.has_pseudo_labels:
        blank = [np.nan] * training_set.task.outputs
        given = as_list(training_set.columns["teacher_probs"])
        values = np.array([blank if is_missing(row) or not len(row) else row for row in given], np.float64)
    else:
        return None
    if training_set.task.kind != REGRESSION:
        values[~values.any(1)] = np.nan
    values[training_set.labelled] = np.nan
    return values
