"""Change a model's outputs in its last layer, so that whatever loads it later agrees."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

Values = TypeVar("Values", np.ndarray, torch.Tensor)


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
    layer = output_layer(model)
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
    whole = cast(DTensor, weight.to(weight.device_mesh.device_type)).full_tensor()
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
