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

from audience_reg.data import Corpus, Split, apply_control, select_audiences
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
from audience_reg.study.fit.teaching import fit_teacher, teacher_details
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


def _audience_columns(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, size: int | None
) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """What the setup adds to the training rows, the `users` that go with them, and details worth reporting."""
    setup = get_setup(run.setup)
    columns, users, details = {}, None, {}
    if setup.teacher:
        teacher = fit_teacher(corpus, split, run, labels)
        columns["teacher_probs"] = teacher.probabilities.tolist()
        details = teacher_details(teacher)
    if setup.cosine:
        text = setup.user_text
        audiences = select_audiences(
            corpus,
            split.train,
            text=text,
            size=size if text else None,  # the trainer counts only the users that the graph knows
            selection=run.selection,
            post_selection=run.post_selection,
        )
        audiences = apply_control(audiences, run.control, run.seed)
        columns["audience_ids"] = audiences.to_arrow()
        if text:
            users = audiences.users()
        else:
            from audience_reg.study.fit.graphs import fit_user_encoder  # numba takes a while to import

            users = fit_user_encoder(corpus, split, run)
    return columns, users, details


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
    columns, users, details = _audience_columns(corpus, split, run, labels, args.audience_size)
    if len(weights := details.get("view_weights", {})) > 1 and not scratch and args.process_index == 0:
        logger.info("The teacher's weights: %s.", ", ".join(f"{view} {share:.0%}" for view, share in weights.items()))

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
        users=users,
        user_encoder=run.essential().user_encoder,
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
    details |= {"steps": trainer.state.global_step, "epochs": trainer.state.epoch}
    return Outcome(probabilities, vectors, trainer.state.log_history, details)
