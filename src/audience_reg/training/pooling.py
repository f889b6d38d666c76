"""One vector for a text, from the backbone of any classifier."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from audience_reg.errors import InputError

POOLINGS = ("max", "mean", "first", "last")


def backbone_of(model: Any) -> Any:
    """The classifier without its head, and without PEFT's wrapper. Adapter layers stay in it."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return getattr(model, "base_model", model)


def pool(backbone: nn.Module, output: Any, mask: Tensor | None, pooling: str) -> Tensor:
    """A backbone's output and its (B, T) attention mask → (B, D). Padding may be on either side."""
    if getattr(backbone, "pools_text", False):
        return output.pooler_output
    states = output if isinstance(output, Tensor) else output[0]
    if states.dim() == 2:
        return states
    if mask is None:
        mask = states.new_ones(states.shape[:2])
    if mask.shape[1] != states.shape[1]:  # Funnel shortens the sequence as it goes
        mask = nn.functional.adaptive_max_pool1d(mask.float(), states.shape[1])
    real = mask.bool().unsqueeze(-1)
    if pooling == "max":
        pooled = states.masked_fill(~real, -torch.inf).max(1).values
    elif pooling == "mean":
        pooled = states.float().where(real, 0.0).sum(1) / real.sum(1).clamp(min=1)
    else:
        seen = real.cumsum(1)
        position = (real if pooling == "first" else seen == seen[:, -1:]).byte().argmax(1, keepdim=True)
        pooled = states.take_along_dim(position, 1).squeeze(1)
    return pooled.where(real.any(1), 0.0)


def classify_and_pool(model: nn.Module, inputs: Mapping[str, Any], pooling: str) -> tuple[Any, Tensor]:
    """Run a classifier once; return its output and the (B, D) article vectors.

    The vectors are taken where the backbone ends. The input of the head would not do: decoders feed it a state per
    token, and other models feed it after dropout.
    """
    backbone = backbone_of(model)
    vectors = []

    def keep(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask")  # prompt tuning makes it longer than the one that we passed
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            mask = inputs.get("attention_mask")
        vectors.append(pool(module, output, mask, pooling))

    with backbone.register_forward_hook(keep, with_kwargs=True):
        output = model(**inputs)
    if backbone is model or not vectors:
        raise InputError(
            f"{type(model).__name__} has no `base_model` that it calls, so there is no article vector to regularize. "
            "Use a model from AutoModelForSequenceClassification, or set `base_model_prefix` on your class."
        )
    return output, vectors[-1]
