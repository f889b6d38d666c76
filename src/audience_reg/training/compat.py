"""Where the releases of transformers and the ways to shard differ, and where global state is in our way."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import broadcast, patch_environment
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import deepspeed

from audience_reg import processes

OLD_LAYER_NORM_NAMES = {"LayerNorm.gamma", "LayerNorm.beta"}


def adapt(trainer: Trainer) -> None:
    """Before the first step."""
    model = trainer.model
    # Our loss is a part of the whole update's mean already, so nothing may divide it by the accumulation steps.
    trainer.loss_is_scaled_for_ga = True  # from 5.20
    trainer.model_accepts_loss_kwargs = True  # what earlier releases go by
    if not trainer.is_deepspeed_enabled:  # which is told not to scale, and counts its steps by this number
        trainer.accelerator.gradient_accumulation_steps = 1  # up to 5.5.0, accelerate divides a second time

    # Early releases save a loaded model's layer norms as `gamma` and `beta`, and then resume without them.
    conversions = getattr(model, "_weight_conversions", None) or []
    conversions[:] = [one for one in conversions if OLD_LAYER_NORM_NAMES.isdisjoint(one.source_patterns)]

    # accelerate gives the input embeddings an FSDP unit of their own, and fails if they lie in one already.
    # BERT and its kin name the module around them as a unit, so that name goes.
    if trainer.is_fsdp_enabled and getattr(model, "_no_split_modules", None):
        around = {type(part).__name__ for part in model.modules() if model.get_input_embeddings() in part.children()}
        model._no_split_modules = [name for name in model._no_split_modules if name not in around]


class EpochToSampler(TrainerCallback):
    """Older accelerate never tells the sampler the epoch in which a run resumes, so it repeats the first's order."""

    def on_epoch_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: Any = None,
        **kwargs: Any,
    ) -> None:
        batches = train_dataloader
        while getattr(batches, "batch_sampler", None) is not None:
            batches = batches.batch_sampler
        if hasattr(getattr(batches, "sampler", None), "set_epoch"):
            batches.sampler.set_epoch(int(state.epoch or 0))


@contextmanager
def before_training(trainer: Trainer) -> Iterator[None]:
    """For the work before the first step. The processes share it, and it draws none of training's random numbers.

    All get the first process's weights, as they will in training: without a seed, their new layers differ. And
    `from_pretrained` gives each a whole encoder. Under DeepSpeed's stage 3 it would wait for the others, to give each a
    shard, and under FSDP's frugal loading it would leave the weights empty on all but the first.
    """
    args = trainer.args
    if not is_sharded(trainer):
        if trainer.is_deepspeed_enabled:  # its first two stages leave the model on the CPU until later
            trainer.model.to(args.device)
        if args.world_size > 1:
            broadcast([weight.data for weight in trainer.model.parameters()])
    with (
        processes.together(args.world_size > 1),
        torch.random.fork_rng([args.device] if args.device.type == "cuda" else []),
        swapped(deepspeed, "_hf_deepspeed_config_weak_ref", None),
        patch_environment(fsdp_cpu_ram_efficient_loading="false"),
    ):
        yield


def is_sharded(trainer: Trainer) -> bool:
    """Whether FSDP or DeepSpeed spreads the model over processes, so that one cannot run it alone."""
    weights = trainer.model.parameters()
    return trainer.is_fsdp_enabled or any(isinstance(one, DTensor) or hasattr(one, "ds_id") for one in weights)


def saving_whole_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """FSDP and DeepSpeed can be set to save in shards. `Trainer` then writes no weights that anything can load."""
    if trainer.is_fsdp_enabled:
        return swapped(trainer.accelerator.state.fsdp_plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
    if trainer.is_deepspeed_enabled and trainer.deepspeed is not None:
        return swapped(trainer.deepspeed._config.zero_config, "gather_16bit_weights_on_model_save", True)
    return nullcontext()


def checkpoint_alike(trainer: Trainer, other: PreTrainedModel) -> None:
    """Have another model recompute its activations if the trainer's does. The name for that changed in 5.23."""
    name = "activation_checkpointing" if hasattr(trainer.args, "activation_checkpointing") else "gradient_checkpointing"
    is_wanted = getattr(trainer.args, name) or getattr(trainer.model, f"is_{name}", False)
    if is_wanted and getattr(other, "supports_gradient_checkpointing", False):
        getattr(other, f"{name}_enable")({"use_reentrant": False})


@contextmanager
def swapped(holder: object, name: str, value: object) -> Iterator[None]:
    """Give `Trainer` another value for a while, where it reads an attribute and offers no argument."""
    previous = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, previous)
