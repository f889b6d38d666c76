"""The one way to train a text model on a corpus. The command line, the examples and the benchmarks all come here."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import EarlyStoppingCallback, PrinterCallback, set_seed

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.models import DEFAULTS
from audience_reg.storage import require_unused
from audience_reg.study.fit import recipes
from audience_reg.study.fit.baselines import comments
from audience_reg.study.fit.checkpoints import RunCheckpoints
from audience_reg.study.fit.classifiers import (
    article_length,
    classify,
    favour_rare_classes,
    new_classifier,
    quiet_library,
    token_ids,
    user_length,
)
from audience_reg.study.fit.metrics import trainer_metrics
from audience_reg.study.fit.outcome import Outcome, scores_on_test, write_scores
from audience_reg.study.fit.teaching import audience_inputs, trainer_details
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.trainer import AudienceTrainer

logger = logging.getLogger(__name__)


def training_rows(split: Split, run: Run, labels: np.ndarray) -> np.ndarray:
    """Unlabelled articles take part only where the setup can learn from them."""
    setup = get_setup(run.setup)
    return split.train if setup.cosine or setup.teacher else split.train[labels[split.train] >= 0]


def training_arguments(
    split: Split, run: Run, labels: np.ndarray, folder: Path, *, scratch: bool
) -> tuple[AudienceTrainingArguments, int]:
    """The arguments, and the patience of early stopping. A scratch run is quiet, and is neither resumed nor kept."""
    known = labels[training_rows(split, run, labels)] >= 0
    settings = recipes.fitted_settings(run, known.sum(), (~known).sum(), (labels[split.validation] >= 0).sum())
    if scratch:
        settings = {"disable_tqdm": True} | settings | {"save_only_model": True, "push_to_hub": False}
        if not settings["load_best_model_at_end"]:
            settings["save_strategy"] = "no"
    settings["output_dir"] = str(folder)
    patience = settings.pop("patience")
    try:
        return AudienceTrainingArguments(**settings), patience
    except ValueError as error:
        raise InputError(str(error)) from error


def fit_text(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    """Train on the `labels` that are visible, predict the test articles, and save in `folder` if there is one."""
    if folder:
        return _fit_in(corpus, split, run, labels, folder, scratch=False)
    with tempfile.TemporaryDirectory() as scratch, quiet_library():
        return _fit_in(corpus, split, run, labels, Path(scratch), scratch=True)


def _fit_in(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path, *, scratch: bool) -> Outcome:
    checkpoints = RunCheckpoints(corpus, split, run, folder)
    resume = checkpoints.resume_from(run.training.get("resume_from_checkpoint"))
    if resume is None or Path(resume).resolve().parent != folder.resolve():
        require_unused(folder)
    args, patience = training_arguments(split, run, labels, folder, scratch=scratch)
    texts = comments(corpus, split, run) if "comment" in get_setup(run.setup).reads else corpus.texts()
    train, validation = training_rows(split, run, labels), split.validation[labels[split.validation] >= 0]

    set_seed(args.seed)
    sized = replace(run, max_length=article_length(run, len(split.train), resume))
    model, tokenizer = new_classifier(sized, [texts[row] for row in train], corpus.label_names)
    args.max_user_length = args.max_user_length or user_length(run, model)
    columns, audience_options = audience_inputs(corpus, split, run, labels, args)

    def dataset(rows: np.ndarray, **more: Any) -> Dataset:
        ids = token_ids(tokenizer, [texts[row] for row in rows])
        lengths = [len(text) for text in ids]
        table = {"input_ids": pa.array(ids, pa.list_(pa.int32())), "length": lengths, "labels": labels[rows], **more}
        return Dataset(pa.table(table))

    evaluates = args.eval_strategy != "no"
    stopping = [EarlyStoppingCallback(patience)] if args.load_best_model_at_end and patience else []
    trainer = AudienceTrainer(
        model=model,
        args=args,
        train_dataset=dataset(train, **columns),
        eval_dataset=dataset(validation) if evaluates else None,
        processing_class=tokenizer,
        compute_metrics=trainer_metrics(corpus.label_names) if evaluates else None,
        callbacks=[checkpoints, *stopping],
        **audience_options,
    )
    if scratch or args.logging_strategy == "no":
        trainer.remove_callback(PrinterCallback)
    facts = {"data": corpus.name, "setup": run.setup, "base_model": run.model, "label_fraction": run.label_fraction}
    trainer.card_facts.update(facts)
    trainer.train(resume)

    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # score what will be saved
    if run.model in DEFAULTS and run.preset is None:
        favour_rare_classes(model, labels[train])
    test_texts = [texts[row] for row in split.test]
    options = {"pooling": args.article_pooling, "batch_size": args.eval_batch_size, "quiet": args.disable_tqdm}
    probabilities, vectors = classify(model, tokenizer, test_texts, **options)
    if not scratch:
        trainer.card_facts["metrics"] = scores = scores_on_test(corpus, split, probabilities)
        trainer.save_model(_internal_call=True)
        trainer.create_model_card()
        trainer.save_state()
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            write_scores(scores, folder)
            checkpoints.tidy()
        if args.push_to_hub:  # last, so that a failed upload loses nothing
            trainer.push_to_hub()
    details = trainer_details(trainer) | {"steps": trainer.state.global_step, "epochs": trainer.state.epoch}
    return Outcome(probabilities, vectors, trainer.state.log_history, details)
