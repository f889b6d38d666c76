"""Keep the size of an update the same on any number of devices.

Our own models learn in a few dozen to a few hundred updates. If each of eight devices took a whole batch, there would
be an eighth of those, and the model would not learn. So a recipe's batch is divided among the devices, and among the
steps of gradient accumulation.
"""

from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from audience_reg.models.recipes import recipe_for
from audience_reg.training.processes import launched

BATCH_SIZE = "per_device_train_batch_size"


def batches_per_update(settings: Mapping[str, Any]) -> int:
    """How many batches make one update under these fields of `TrainingArguments`."""
    devices = launched()
    if devices == 1 and not settings.get("use_cpu"):  # one process drives every GPU that it sees, by DataParallel
        devices = max(torch.cuda.device_count(), 1)
    return devices * max(settings.get("gradient_accumulation_steps", 1), 1)


def divided_batch(update_size: int, batches: int) -> dict[str, int]:
    """The argument with which so many batches make an update of about this many rows."""
    return {BATCH_SIZE: max(round(update_size / batches), 1)}


def divided_recipe_batch(args: TrainingArguments, model: nn.Module, rows: object) -> dict[str, int]:
    """`divided_batch`, if `args` hold the batch size and length that the model's recipe worked out for these rows.

    Those come from `ngrams_arguments`, which cannot know the devices. Any other batch size is the caller's, and stays.
    """
    if not isinstance(rows, Sized) or args.deepspeed:  # DeepSpeed has copied the batch size into its config by now
        return {}
    recipe = recipe_for(model)
    suited = recipe.arguments_for(len(rows))
    is_worked_out = suited != recipe.arguments
    names = (BATCH_SIZE, "num_train_epochs", "learning_rate")
    batches = args.world_size * max(args.n_gpu, 1) * args.gradient_accumulation_steps
    if batches > 1 and is_worked_out and all(getattr(args, name) == suited[name] for name in names):
        return divided_batch(suited[BATCH_SIZE], batches)
    return {}
