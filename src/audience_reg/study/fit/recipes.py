"""Training settings: each model's defaults, the paper's, and how they adapt to few labels."""

import logging
import math
import os
from dataclasses import fields
from typing import Any

import torch

from audience_reg.errors import InputError
from audience_reg.models import DEFAULTS, ngrams_arguments
from audience_reg.study.fit.classifiers import family
from audience_reg.study.fit.teaching import audience_settings
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.rows import labelled_draws

logger = logging.getLogger(__name__)

TRANSFORMER = {"learning_rate": 5e-5, "num_train_epochs": 3, "per_device_train_batch_size": 16, "warmup_steps": 0.06}
EVERY_MODEL = {
    "patience": 3,
    "metric_for_best_model": "macro_f1",
    "per_device_eval_batch_size": 32,
    "logging_steps": 0.05,
    "save_total_limit": 2,
    "restore_callback_states_from_checkpoint": True,
}
# Audience paper, section 4.2. It sets no limit on epochs: early stopping ends the run.
PAPER = {
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "num_train_epochs": 100,
    "logging_steps": 50,
    "patience": 7,
    "metric_for_best_model": "loss",
}
PAPER_BATCH_AND_WEIGHTS = {"cnn": (32, 0.8, 0.1, 0.1), "han": (32, 0.5, 0.25, 0.25), None: (8, 0.33, 0.33, 0.33)}

MIN_STEPS = 200  # a few epochs over a few labels would be over before anything is learned
MAX_NGRAMS_STEPS = 2000  # a large corpus is learned from part of an epoch
TAUGHT = 11.0  # labels and teacher together. With less, the cosine losses crowd out what the teacher knows
LABEL_WORTH = 6  # to an n-gram model, one label weighs as much as this many of the teacher's judgements
MAX_PRETRAINED_EPOCHS = 50
MIN_VALIDATION = 50  # fewer labels than this choose among checkpoints by luck


def settings(run: Run) -> dict[str, Any]:
    """The model's defaults, overridden by the preset and then by the run's own `training`."""
    known = {option.name for option in fields(AudienceTrainingArguments)} | {"patience"}
    if unknown := sorted(set(run.training) - known):
        raise InputError(f"`training` has {', '.join(unknown)}, which AudienceTrainingArguments does not.")
    kind = family(run.model)
    chosen = EVERY_MODEL | (DEFAULTS[kind] if kind else TRANSFORMER) | {"seed": run.seed}
    chosen["use_cpu"] = not torch.accelerator.is_available()  # needed for bf16, and for several processes
    if run.preset == "paper":
        names = ("per_device_train_batch_size", "prediction_weight", "article_user_weight", "user_user_weight")
        values = PAPER_BATCH_AND_WEIGHTS.get(kind, PAPER_BATCH_AND_WEIGHTS[None])
        chosen |= PAPER | dict(zip(names, values, strict=True))
    if run.training.get("prediction_loss_only"):
        chosen["metric_for_best_model"] = "loss"
    chosen |= run.training
    if str(chosen["metric_for_best_model"]).removeprefix("eval_") in ("brier", "ece"):
        chosen.setdefault("greater_is_better", False)
    return audience_settings(run, chosen)


def fitted_settings(run: Run, labelled: int, unlabelled: int, validation: int) -> dict[str, Any]:
    """`settings`, with the length of training and the use of validation suited to these numbers of articles."""
    kind, chosen = family(run.model), settings(run)
    if kind == "ngrams" and run.preset is None:
        suited = _for_ngrams(run, labelled, unlabelled)
        chosen |= {name: value for name, value in suited.items() if name not in run.training}
    share = chosen.get("min_labelled_share", AudienceTrainingArguments.min_labelled_share)
    batch = chosen["per_device_train_batch_size"] * chosen.get("gradient_accumulation_steps", 1)
    batch *= int(os.environ.get("WORLD_SIZE", 1))
    epoch = math.ceil((labelled_draws(labelled, unlabelled, share) + unlabelled) / batch)

    schedule: dict[str, Any] = {"eval_strategy": "epoch"}
    if run.preset is None and not {"num_train_epochs", "max_steps"} & set(run.training):
        least, most = (1, MAX_NGRAMS_STEPS) if kind == "ngrams" else (MIN_STEPS, math.inf)
        epochs = min(math.ceil(least / epoch), least if kind else MAX_PRETRAINED_EPOCHS)
        if epoch * chosen["num_train_epochs"] > most:
            schedule = {"max_steps": most, "eval_strategy": "steps", "eval_steps": most // 4}
        elif epochs > chosen["num_train_epochs"]:
            interval = epoch * math.ceil(epochs / chosen["num_train_epochs"])
            schedule = {"num_train_epochs": epochs, "eval_strategy": "steps", "eval_steps": interval}
    asked = run.training
    if "eval_steps" in asked or "save_steps" in asked:
        schedule |= {"eval_strategy": "steps", "eval_steps": asked.get("save_steps")}
    elif asked.get("save_strategy") == "epoch":
        schedule["eval_strategy"] = "epoch"
    wanted = ("eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model", "patience")
    insists = run.preset or asked.get("save_strategy") == "best" or any(asked.get(name) for name in wanted)
    if validation < (1 if insists else MIN_VALIDATION):
        schedule["eval_strategy"] = "no"
    chosen |= schedule | {name: asked[name] for name in schedule if name in asked}
    if not validation and (chosen["eval_strategy"] != "no" or asked.get("eval_on_start")):
        raise InputError("This split has no labelled validation articles, so there is nothing to evaluate on.")
    return _with_checkpoints(chosen)


def _for_ngrams(run: Run, labelled: int, unlabelled: int) -> dict[str, Any]:
    """A linear model memorises labels that recur in every batch, so they recur less and weigh by their number."""
    suited = ngrams_arguments(int(labelled + unlabelled)) | {"per_device_eval_batch_size": 256}
    if get_setup(run.setup).teacher and unlabelled and not {"prediction_weight", "teacher_weight"} & set(run.training):
        on_labels = float(LABEL_WORTH * labelled / (LABEL_WORTH * labelled + unlabelled))
        suited |= {"prediction_weight": TAUGHT * on_labels, "teacher_weight": TAUGHT * (1 - on_labels)}
        suited |= {"min_labelled_share": 0.1, "adam_epsilon": 4 * suited["adam_epsilon"]}  # as the gradients grow
    return suited


def _with_checkpoints(chosen: dict[str, Any]) -> dict[str, Any]:
    """Save whenever the model is evaluated, so that the best can be kept, unless the run says when to save."""
    evaluation = chosen["eval_strategy"]
    if evaluation == "no":
        return chosen | {"metric_for_best_model": None, "load_best_model_at_end": False}
    interval = chosen.get("eval_steps") or chosen["logging_steps"]
    chosen = {"save_strategy": evaluation, **({"save_steps": interval} if evaluation == "steps" else {})} | chosen
    in_step = chosen["save_strategy"] == evaluation and (evaluation == "epoch" or chosen["save_steps"] % interval == 0)
    if not in_step and chosen["save_strategy"] != "best" and "load_best_model_at_end" not in chosen:
        logger.warning(
            "Checkpoints are not saved at evaluations, so training runs to its end and keeps the last weights."
        )
        return chosen | {"load_best_model_at_end": False}
    return {"load_best_model_at_end": True} | chosen
