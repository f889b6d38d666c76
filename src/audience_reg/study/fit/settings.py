"""A run's training arguments: its model's recipe, what its setup switches off, and when to evaluate and save."""

import logging
import math
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from audience_reg.data import Split
from audience_reg.data.labels import task_of
from audience_reg.errors import InputError
from audience_reg.models.recipes import TUNING_ARGUMENTS, Recipe, RecipeLength, WholeUpdate
from audience_reg.processes import launched
from audience_reg.study.rows import with_label
from audience_reg.study.scoring.metrics import IN_TARGET_UNITS, MAIN_METRIC
from audience_reg.study.setups import SET_BY_RUN, Run
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.plan import TEACHER_WEIGHT
from audience_reg.training.rows import labelled_draws

logger = logging.getLogger(__name__)

Settings = dict[str, Any]  # fields of `AudienceTrainingArguments`, and `patience`

EVERY_MODEL = {
    "patience": 3,
    "logging_steps": 0.05,
    "save_total_limit": 2,
    "restore_callback_states_from_checkpoint": True,
    "standardise_targets": True,
}
LOWER_IS_BETTER = ("brier", "ece", *IN_TARGET_UNITS)
ASKING_TO_EVALUATE = ("eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model", "patience")
# A run that sets one of these, by how their names start, takes its recipe's steps even after a direct solution.
ABOUT_STEPS = ("save_", "eval_", "logging_", "patience", "load_best", "metric_for", "optim", "adam_", "resume_")
MIN_VALIDATION = 50  # fewer labels than this choose among checkpoints by luck
EVALUATIONS = 4  # in a run of a fixed number of steps


class Counts(NamedTuple):
    """How many articles a run has."""

    labelled: int
    unlabelled: int
    validation: int


def training_rows(split: Split, run: Run, labels: np.ndarray) -> np.ndarray:
    """Unlabelled articles take part only where the setup can learn from them."""
    return split.train if run.traits.learns_unlabelled else with_label(split.train, labels)


def training_arguments(
    split: Split, run: Run, labels: np.ndarray, folder: Path | None = None, *, scratch: bool = True
) -> tuple[AudienceTrainingArguments, int]:
    """The arguments, and the patience of early stopping. A scratch run is quiet, and is neither resumed nor kept."""
    labelled, validation = (len(with_label(rows, labels)) for rows in (split.train, split.validation))
    counts = Counts(labelled, len(training_rows(split, run, labels)) - labelled, validation)
    if not labelled:
        run = replace(run, training=TUNING_ARGUMENTS | run.training)
    settings = run_settings(run, counts, MAIN_METRIC[task_of(labels)])
    if scratch:
        settings.setdefault("disable_tqdm", True)
        settings |= {"save_only_model": True, "push_to_hub": False, "resume_from_checkpoint": None}
        if not settings["load_best_model_at_end"]:
            settings["save_strategy"] = "no"
    settings["output_dir"] = str(folder or tempfile.gettempdir())
    patience = settings.pop("patience")
    try:
        return AudienceTrainingArguments(**settings), patience
    except (ValueError, ImportError) as error:
        raise InputError(str(error)) from error


def with_equal_steps(run: Run, split: Split, labels: np.ndarray) -> Run:
    """The run with the steps and the batch that suit all the training articles, whichever of them its setup reads."""
    args, _ = training_arguments(split, replace(run, setup="auto"), labels)
    batches = math.ceil(len(split.train) / (args.train_batch_size * args.gradient_accumulation_steps))
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches)
    equal = {"max_steps": steps, "per_device_train_batch_size": args.per_device_train_batch_size, "patience": 0}
    if args.eval_strategy != "no" and not any(name.startswith(("eval_", "save_")) for name in run.training):
        equal["eval_steps"] = math.ceil(steps / EVALUATIONS)  # an epoch of a few labels is only a step or two
    return replace(run, training=equal | run.training)


def run_settings(run: Run, counts: Counts, metric: str = "macro_f1") -> Settings:
    """The recipe's settings, overridden by the preset's and then by the run's own `training`."""
    _check_names(run.training)
    recipe = run.recipe
    settings = EVERY_MODEL | recipe.arguments_for(counts.labelled + counts.unlabelled)
    settings |= {
        "per_device_eval_batch_size": recipe.eval_batch_size,
        "metric_for_best_model": "loss" if run.training.get("prediction_loss_only") else metric,
        "seed": run.seed,
        "use_cpu": not torch.accelerator.is_available(),  # needed for bf16, and for several processes
    }
    if run.preset:
        settings |= {**(recipe.paper_arguments or {}), "favour_rare_classes": False, "linear_probe": False}
    if recipe.is_ours:
        update = WholeUpdate(settings["per_device_train_batch_size"])
        settings["per_device_train_batch_size"] = update.per_batch(_batches_per_update(settings | run.training))
    if "num_train_epochs" in run.training:
        settings.pop("max_steps", None)
    settings |= _of_setup(run) | run.essential().training

    if str(settings["metric_for_best_model"]).removeprefix("eval_") in LOWER_IS_BETTER:
        settings.setdefault("greater_is_better", False)
    settings |= _schedule(run, recipe, settings, counts)
    if any(name in recipe.arguments or name.startswith(ABOUT_STEPS) for name in run.training):
        settings |= {name: int(value) for name, value in settings.items() if isinstance(value, RecipeLength)}
    if not counts.validation and (settings["eval_strategy"] != "no" or settings.get("eval_on_start")):
        raise InputError("This split has no labelled validation articles, so there is nothing to evaluate on.")
    return _with_checkpoints(settings)


def asks_to_evaluate(run: Run) -> bool:
    """Whether the run wants validation during training, however few the labels."""
    asked = run.training
    by_strategy = asked.get("eval_strategy", "no") != "no" or asked.get("save_strategy") == "best"
    return bool(run.preset or by_strategy or any(asked.get(name) for name in ASKING_TO_EVALUATE))


def _check_names(training: Settings) -> None:
    known = {option.name for option in fields(AudienceTrainingArguments)} | {"patience"}
    unknown = sorted(set(training) - known)
    if unknown:
        raise InputError(f"`training` has {', '.join(unknown)}, which AudienceTrainingArguments does not.")
    for name, field in SET_BY_RUN.items():
        if name in training:
            raise InputError(f"`training` has {name}, which the run's own `{field}` sets. Give it there.")


def _of_setup(run: Run) -> Settings:
    """The trainer's arguments that make this setup: they switch off what it goes without."""
    setup = run.traits
    essential = run.essential()
    settings: Settings = {name: getattr(essential, name) for name in ("control", "selection", "post_selection")}
    if "comment" in setup.reads:  # its control acts on the model's input, not on the trainer's audiences
        settings["control"] = "none"
    if setup.cosine:
        settings["user_source"] = setup.cosine
        if setup.cosine == "graph":
            settings["audience_size"] = None
        if run.preset:
            settings["freeze_user_encoder"] = False
    else:
        settings |= {"article_user_weight": 0.0, "user_user_weight": 0.0}
        if run.preset:
            settings["prediction_weight"] = 1.0

    is_joint = run.training.get("freeze_user_encoder", settings.get("freeze_user_encoder")) is False
    if not setup.teacher:
        settings["teacher_weight"] = 0.0
    elif is_joint and setup.cosine not in (None, "auto"):  # joint training has a teacher only if one is asked for
        settings["teacher_weight"] = TEACHER_WEIGHT
    return settings


def _schedule(run: Run, recipe: Recipe, settings: Settings, counts: Counts) -> Settings:
    """How long to train and when to evaluate, unless the run says."""
    asked = run.training
    schedule: Settings = {"eval_strategy": "epoch"}
    if run.preset is None and not {"num_train_epochs", "max_steps"} & set(asked):
        epoch = _steps_per_epoch(run, recipe, settings, counts)
        length = recipe.length_for(settings["num_train_epochs"], epoch)
        if "max_steps" in length:
            schedule = {**length, "eval_strategy": "steps", "eval_steps": length["max_steps"] // EVALUATIONS}
        elif length:  # as many evaluations as the recipe's own epochs would have
            interval = epoch * math.ceil(length["num_train_epochs"] / settings["num_train_epochs"])
            schedule = {**length, "eval_strategy": "steps", "eval_steps": interval}

    if "eval_steps" in asked or "save_steps" in asked:
        schedule |= {"eval_strategy": "steps", "eval_steps": asked.get("save_steps")}
    elif asked.get("save_strategy") == "epoch":
        schedule["eval_strategy"] = "epoch"
    if counts.validation < (1 if asks_to_evaluate(run) else MIN_VALIDATION):
        schedule["eval_strategy"] = "no"
    return {name: asked.get(name, value) for name, value in schedule.items()}


def _steps_per_epoch(run: Run, recipe: Recipe, settings: Settings, counts: Counts) -> int:
    share = settings.get("min_labelled_share")
    if share is None:
        share = recipe.labelled_share(is_taught=bool(run.traits.teacher))
    rows = labelled_draws(counts.labelled, counts.unlabelled, share) + counts.unlabelled
    update = settings["per_device_train_batch_size"] * _batches_per_update(settings)
    return math.ceil(rows / update)


def _batches_per_update(settings: Settings) -> int:
    devices = launched()
    if devices == 1 and not settings.get("use_cpu"):  # one process drives every GPU that it sees, by DataParallel
        devices = max(torch.cuda.device_count(), 1)
    return devices * max(settings.get("gradient_accumulation_steps", 1), 1)


def _with_checkpoints(settings: Settings) -> Settings:
    """Save whenever the model is evaluated, so that the best can be kept, unless the run says when to save."""
    evaluation = settings["eval_strategy"]
    if evaluation == "no":
        return settings | {"metric_for_best_model": None, "load_best_model_at_end": False}

    settings = {"save_strategy": evaluation} | settings
    saves_at_evaluations = settings["save_strategy"] == evaluation
    if evaluation == "steps":
        interval = settings.get("eval_steps") or settings["logging_steps"]
        settings.setdefault("save_steps", interval)
        saves_at_evaluations &= settings["save_steps"] % interval == 0
    can_keep_best = saves_at_evaluations or settings["save_strategy"] == "best"
    if not can_keep_best and "load_best_model_at_end" not in settings:
        logger.warning(
            "Checkpoints are not saved at evaluations, so training runs to its end and keeps the last weights."
        )
    return {"load_best_model_at_end": can_keep_best} | settings
