"""The one way to train a text model on a corpus. The command line, the examples and the benchmarks all come here."""

import logging
import tempfile
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import EarlyStoppingCallback, PrinterCallback, ProgressCallback, set_seed

from audience_reg.data import Corpus, Split
from audience_reg.data.targets import REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.models import IdCollator
from audience_reg.study.fit import recipes
from audience_reg.study.fit.assessment import Assessment
from audience_reg.study.fit.baselines import comments
from audience_reg.study.fit.checkpoints import RunCheckpoints
from audience_reg.study.fit.classifiers import (
    article_length,
    classify,
    family,
    favour_rare_classes,
    new_classifier,
    quiet_library,
    user_length,
)
from audience_reg.study.fit.head import output_layer, transform_outputs
from audience_reg.study.fit.metrics import IN_TARGET_UNITS, MAIN_METRIC, trainer_metrics
from audience_reg.study.fit.outcome import Outcome, Unsaved
from audience_reg.study.fit.teaching import audience_inputs, has_use, trainer_details
from audience_reg.study.fit.texts import Texts, token_table
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.trainer import AudienceTrainer

logger = logging.getLogger(__name__)


class _BarAlone(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass


def training_rows(split: Split, run: Run, labels: np.ndarray) -> np.ndarray:
    """Unlabelled articles take part only where the setup can learn from them."""
    setup = get_setup(run.setup)
    return split.train if setup.cosine or setup.teacher else split.train[is_labelled(labels)[split.train]]


def training_arguments(
    split: Split, run: Run, labels: np.ndarray, folder: Path, *, scratch: bool
) -> tuple[AudienceTrainingArguments, int]:
    """The arguments, and the patience of early stopping. A scratch run is quiet, and is neither resumed nor kept."""
    known, validation = is_labelled(labels[training_rows(split, run, labels)]), is_labelled(labels[split.validation])
    settings = recipes.fitted_settings(run, known.sum(), (~known).sum(), validation.sum())
    if settings["metric_for_best_model"] == "macro_f1" and "metric_for_best_model" not in run.training:
        settings["metric_for_best_model"] = MAIN_METRIC[task_of(labels)]
    if str(settings["metric_for_best_model"]).removeprefix("eval_") in IN_TARGET_UNITS:
        settings.setdefault("greater_is_better", False)
    if scratch:
        settings = {"disable_tqdm": True} | settings | {"save_only_model": True, "push_to_hub": False}
        settings.pop("resume_from_checkpoint", None)
        if not settings["load_best_model_at_end"]:
            settings["save_strategy"] = "no"
    settings["output_dir"] = str(folder)
    patience = settings.pop("patience")
    try:
        return AudienceTrainingArguments(**settings), patience
    except (ValueError, ImportError) as error:
        raise InputError(str(error)) from error


def fit_text(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    """Train on the `labels` that are visible, and predict the test articles. Checkpoints go to `folder`."""
    if folder:
        with quiet_library():
            return _fit_in(corpus, split, run, labels, folder, scratch=False)
    with tempfile.TemporaryDirectory() as scratch, quiet_library():
        return _fit_in(corpus, split, run, labels, Path(scratch), scratch=True)


def _fit_in(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path, *, scratch: bool) -> Outcome:
    checkpoints = RunCheckpoints(corpus, split, run, folder)
    resume = checkpoints.start(None if scratch else run.training.get("resume_from_checkpoint"))
    args, patience = training_arguments(split, run, labels, folder, scratch=scratch)
    if not has_use(corpus, split, run, labels, args):  # then the unlabelled rows must not count towards the epochs
        if not scratch:
            logger.info("The audiences agree with the labels no more than by chance, so only the labels are used.")
        args, patience = training_arguments(split, run := replace(run, setup="base"), labels, folder, scratch=scratch)
    with args.main_process_first(local=False):
        if args.should_save:
            checkpoints.clear_cut_short()
    reads_comments, task = "comment" in get_setup(run.setup).reads, task_of(labels)
    texts = Texts(pa.array(comments(corpus, split, run)) if reads_comments else corpus.text_column())
    train, validation = training_rows(split, run, labels), split.validation[is_labelled(labels)[split.validation]]

    set_seed(args.seed)
    sized = replace(run, max_length=article_length(run, len(split.train), resume))
    model, tokenizer = new_classifier(sized, texts.take(train).arrow(), corpus.label_names, task=task)
    args.max_user_length = args.max_user_length or user_length(run, model)
    middle, unit = _target_scale(labels[train], output_layer(model))
    if task == REGRESSION:
        labels = (labels - middle) / unit
    columns, audience_options = audience_inputs(corpus, split, run, labels, args)

    evaluates = args.eval_strategy != "no"
    stopping = [EarlyStoppingCallback(patience)] if args.load_best_model_at_end and patience else []
    trainer = AudienceTrainer(
        model=model,
        args=args,
        train_dataset=_dataset(tokenizer, texts.take(train), labels[train], columns),
        eval_dataset=_dataset(tokenizer, texts.take(validation), labels[validation], {}) if evaluates else None,
        processing_class=tokenizer,
        data_collator=IdCollator(tokenizer),
        compute_metrics=trainer_metrics(corpus.label_names, task, unit) if evaluates else None,
        callbacks=[checkpoints, *stopping],
        **audience_options,
    )
    # ngrams is done in seconds, and its log would only bury what the trainer says of the audiences.
    brief = run.model == "ngrams" and not any(name.startswith(("logging_", "eval_")) for name in run.training)
    if scratch or brief or args.logging_strategy == "no":
        trainer.remove_callback(PrinterCallback)
    if brief and trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_BarAlone)
    facts = {"data": corpus.name, "setup": run.setup, "base_model": run.model, "label_fraction": run.label_fraction}
    trainer.card_facts.update(facts)
    trainer.quiet = scratch
    trainer.train(resume)

    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # score what will be saved
    head = output_layer(model)
    if task == REGRESSION and head is not None:
        transform_outputs(head, unit, middle)
    elif family(run.model) and run.preset is None:
        favour_rare_classes(model, labels[train], tokenizer, texts.take(train))

    def predict(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        options = {"pooling": args.article_pooling, "batch_size": args.eval_batch_size, "quiet": args.disable_tqdm}
        parts = [classify(model, tokenizer, block, **options) for block in texts.take(rows).blocks()]
        if not parts:
            return np.empty((0, len(corpus.label_names))), np.empty((0, 0))
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def save(assessment: Assessment) -> None:
        trainer.card_facts.update(assessment.card_facts())
        with quiet_library():
            trainer.save_model(_internal_call=True)
        trainer.create_model_card()
        trainer.save_state()
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            assessment.write(folder)
            checkpoints.tidy()
        if args.push_to_hub:  # last, so that a failed upload loses nothing
            trainer.push_to_hub()

    details = trainer_details(trainer) | {"steps": trainer.state.global_step, "epochs": trainer.state.epoch}
    scale = None if head is None else partial(transform_outputs, head)
    unsaved = None if scratch else Unsaved(lambda rows: predict(rows)[0], scale, save)
    return Outcome(*predict(split.test), trainer.state.log_history, details, unsaved)


def _target_scale(labels: np.ndarray, head: Any) -> tuple[float, float]:
    """What to subtract from a regression's targets and divide them by, so that one recipe suits any unit.

    The trained head undoes both, so only what it can undo is done.
    """
    if task_of(labels) != REGRESSION or head is None:
        return 0.0, 1.0
    middle = 0.0 if head.bias is None else float(np.nanmean(labels))
    return middle, float(np.sqrt(np.nanmean((labels - middle) ** 2))) or 1.0


def _dataset(tokenizer: Any, texts: Texts, labels: np.ndarray, columns: dict[str, Any]) -> Dataset:
    values = pa.array(labels.ravel() if task_of(labels) == SINGLE_LABEL else labels.ravel().astype(np.float32))
    if labels.ndim == 2:
        values = pa.ListArray.from_arrays(np.arange(0, labels.size + 1, labels.shape[1], dtype=np.int32), values)
    tokens = token_table(tokenizer, texts)
    table = pa.table({**dict(zip(tokens.column_names, tokens.columns, strict=True)), "labels": values, **columns})
    dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash every token
    return dataset.with_format("numpy", columns=["input_ids"], output_all_columns=True)
