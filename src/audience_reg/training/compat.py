"""Where the releases of transformers differ."""

from typing import Any

from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments


def leave_scaling_to_us(trainer: Trainer) -> None:
    """Our loss is a part of the whole update's mean already, so nothing may divide it by the accumulation steps."""
    trainer.loss_is_scaled_for_ga = True  # from 5.20
    trainer.model_accepts_loss_kwargs = True  # what earlier releases go by
    if not trainer.is_deepspeed_enabled:  # which is told not to scale, and counts its steps by this number
        trainer.accelerator.gradient_accumulation_steps = 1  # up to 5.5.0, accelerate divides a second time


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


def wants_checkpointing(args: TrainingArguments, model: PreTrainedModel) -> bool:
    """Gradient checkpointing is called activation checkpointing from 5.23."""
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    return bool(getattr(args, name) or getattr(model, f"is_{name}", False))


def enable_checkpointing(model: PreTrainedModel) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
