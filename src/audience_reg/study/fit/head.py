"""Change a trained model's outputs in its last layer, so that whatever loads it later agrees."""

from typing import Any

import torch
from torch import nn


def output_layer(model: Any) -> nn.Linear | None:
    """The last linear layer with one output for each label."""
    layers = [one for one in model.modules() if isinstance(one, nn.Linear)]
    return next((one for one in reversed(layers) if one.out_features == model.config.num_labels), None)


@torch.no_grad()
def transform_outputs(layer: nn.Linear, factor: float, shift: float = 0.0) -> None:
    """Make its outputs `factor` times what they were, plus `shift`, which needs a bias."""
    layer.weight *= factor
    if layer.bias is not None:
        layer.bias.mul_(factor).add_(shift)
