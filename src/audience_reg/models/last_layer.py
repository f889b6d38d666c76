"""Find a model's last layer and edit it, also where it is sharded. A regression's unit is kept there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from audience_reg.models.classifier import PooledClassifier
from audience_reg.models.pooling import setting

Values = TypeVar("Values", np.ndarray, torch.Tensor)
COARSEST_STEP = 0.05  # between the numbers that a regression can answer, in standard deviations of its targets


def output_layer(model: nn.Module) -> nn.Linear | None:
    """The last linear layer with one output for each label, of those that the model runs."""
    outputs = setting(model, "num_labels")
    layers = [one for one in _modules_in_use(model) if isinstance(one, nn.Linear) and one.out_features == outputs]
    return layers[-1] if layers else None


def _modules_in_use(module: nn.Module) -> Iterator[nn.Module]:
    """PEFT keeps the original head beside a copy for each adapter, and runs the active adapter's."""
    yield module
    children = list(module.children())
    if "modules_to_save" in module._modules:
        wrapper: Any = module
        copies = [copy for name, copy in wrapper.modules_to_save.items() if name in wrapper.active_adapters]
        children = copies if copies and not wrapper.disable_adapters else [wrapper.original_module]
    for child in children:
        yield from _modules_in_use(child)


def has_prior(model: nn.Module) -> bool:
    """Whether the model reads `uninformed_logits` in its config."""
    return any(isinstance(module, PooledClassifier) for module in model.modules())


def transform_outputs(model: nn.Module, factor: float, shift: float | np.ndarray = 0.0) -> None:
    """Make the model's outputs `factor` times what they were, plus `shift`, which needs a bias."""
    with editing_head(model) as (weight, bias):
        weight.mul_(factor)
        if bias is not None:
            bias.mul_(factor).add_(torch.as_tensor(shift).to(bias))


@contextmanager
def editing_head(model: nn.Module) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The whole weight and bias of the model's `output_layer`, to be changed in place.

    FSDP and DeepSpeed spread those over the processes, so every process must make the same change.
    """
    layer: Any = output_layer(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass it holds a whole copy, which saving would discard
    with torch.no_grad(), _gathered(model, layer), _whole(layer.weight) as weight, _whole(layer.bias) as bias:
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
def _whole(weight: Any) -> Iterator[Any]:
    """The same for the second FSDP, whose weights are distributed tensors."""
    if not isinstance(weight, DTensor):
        yield weight
        return
    whole = weight.to(weight.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    yield whole
    weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))


class TargetScale:
    """The mean and spread of a regression's targets. Training on standardised ones lets one recipe suit any unit.

    Attributes:
        to_standard: The factor and the shift that take outputs from the caller's unit to the standard one.
    """

    def __init__(self, targets: np.ndarray, head: nn.Linear) -> None:
        self.mean = 0.0 if head.bias is None else float(targets.mean())  # only a bias can undo it
        self.spread = float(np.sqrt(np.square(targets - self.mean).mean())) or 1.0
        self.to_standard = 1 / self.spread, -self.mean / self.spread

    def standardise(self, values: Values) -> Values:
        return (values - self.mean) / self.spread

    def restore(self, values: Values) -> Values:
        return values * self.spread + self.mean

    def is_unit_of(self, outputs: np.ndarray, targets: np.ndarray) -> bool:
        """Whether a head's `outputs` are near their `targets` as they are, since it was trained on such before."""
        return np.square(outputs - targets).mean() < 0.5 * np.square(self.restore(outputs) - targets).mean()

    def convert_saved_state(self, head: nn.Linear) -> list[RemovableHandle]:
        """Hooks by which whatever saves or loads a standardised head, as a checkpoint does, has the caller's unit."""
        return [
            head.register_state_dict_post_hook(partial(_transform_state, self.spread, self.mean)),
            head.register_load_state_dict_pre_hook(partial(_transform_state, *self.to_standard)),
        ]

    def restore_model(self, model: nn.Module) -> None:
        """Have a model that was trained on standardised targets predict in the caller's unit.

        In bfloat16 the number after 2000 is 2008. Where that is too coarse for the targets, the model goes on in
        float32. All of it does, since a saved model loads in one type.
        """
        if abs(self.mean) * torch.finfo(torch.bfloat16).eps > COARSEST_STEP * self.spread:
            nn.Module.float(model)  # transformers refuses it for a quantized model, whose packed weights it leaves
            for weight in model.parameters():
                if hasattr(weight, "ds_tensor"):  # the shard of DeepSpeed's stage 3
                    weight.ds_tensor.data = weight.ds_tensor.data.float()
            output_layer(model).register_forward_hook(_without_autocast)  # type: ignore[union-attr]
        transform_outputs(model, self.spread, self.mean)


def _without_autocast(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if output.dtype == layer.weight.dtype:
        return output
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(inputs[0].to(layer.weight.dtype), layer.weight, layer.bias)


def _transform_state(
    factor: float, shift: float, layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """As `transform_outputs`, in a state dict. Its tensors are the model's own, so they must be replaced."""
    for name, added in ((f"{prefix}weight", 0), (f"{prefix}bias", shift)):
        if name in state:
            state[name] = state[name].float() * factor + added
