"""Change a model's outputs in its last layer, so that whatever loads it later agrees."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from audience_reg.data.labels import MULTI_LABEL, is_labelled, task_of

Values = TypeVar("Values", np.ndarray, torch.Tensor)

CLASS_LEAN = 0.5  # the share of the log prior that is taken out
LABEL_LEAN = 0.75  # and, with several labels, that of each one's log odds
MEAN_LOGIT_LEAN = 0.75  # the share of a memorising model's mean logits that is taken out


def output_layer(model: nn.Module) -> nn.Linear | None:
    """The last linear layer with one output for each label."""
    outputs = getattr(getattr(model, "config", None), "num_labels", None)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == outputs]
    return layers[-1] if layers else None


def transform_outputs(model: nn.Module, factor: float, shift: float | np.ndarray = 0.0) -> None:
    """Make the model's outputs `factor` times what they were, plus `shift`, which needs a bias."""
    with editing_head(model) as (weight, bias):
        weight.mul_(factor)
        if bias is not None:
            bias.mul_(factor)
            bias.add_(torch.as_tensor(shift).to(bias))


@contextmanager
def editing_head(model: nn.Module) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The whole weight and bias of the model's `output_layer`, to be changed in place.

    FSDP and DeepSpeed spread those over the processes, so every process must make the same change.
    """
    layer = model if isinstance(model, nn.Linear) else output_layer(model)
    assert layer is not None
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass it holds a whole copy, which saving would discard
    with torch.no_grad(), _gathered(model, layer), _whole(layer.weight) as weight, _whole(layer.bias) as bias:
        assert weight is not None
        yield weight, bias


def _gathered(model: nn.Module, layer: nn.Linear) -> AbstractContextManager[object]:
    """DeepSpeed's stage 3 and the first FSDP put whole weights in place of the shards, and then take the changes."""
    if hasattr(layer.weight, "ds_id"):
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=0)
    if isinstance(model, FullyShardedDataParallel):
        return FullyShardedDataParallel.summon_full_params(model, writeback=True)
    return nullcontext()


@contextmanager
def _whole(weight: Tensor | None) -> Iterator[Tensor | None]:
    """The same for the second FSDP, whose weights are distributed tensors."""
    if not isinstance(weight, DTensor):
        yield weight
        return
    whole = weight.to(weight.device_mesh.device_type).full_tensor()
    yield whole
    weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))


@dataclass(frozen=True)
class TargetScale:
    """The mean and spread of a regression's targets. Training on standardised ones lets one recipe suit any unit."""

    mean: float
    spread: float

    @classmethod
    def of(cls, targets: np.ndarray, head: nn.Linear) -> Self:
        """The trained head must undo the scale, and without a bias it cannot undo a mean."""
        mean = 0.0 if head.bias is None else float(np.nanmean(targets))
        spread = float(np.sqrt(np.nanmean((targets - mean) ** 2)))
        return cls(mean, spread or 1.0)

    def standardise(self, values: Values) -> Values:
        return (values - self.mean) / self.spread

    def restore(self, values: Values) -> Values:
        return values * self.spread + self.mean

    def standardise_head(self, model: nn.Module, outputs: np.ndarray, targets: np.ndarray) -> None:
        """A head whose `outputs` are already near their `targets` was trained before, and keeps what it learned."""
        if np.square(outputs - targets).mean() < 0.5 * np.square(self.restore(outputs) - targets).mean():
            transform_outputs(model, 1 / self.spread, -self.mean / self.spread)

    def restore_head(self, model: nn.Module) -> None:
        transform_outputs(model, self.spread, self.mean)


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
