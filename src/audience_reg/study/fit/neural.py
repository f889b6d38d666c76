"""One run of a text model. It builds the rows and calls `AudienceTrainer` as any Python user would."""

import logging
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import EarlyStoppingCallback, PreTrainedTokenizerBase, PrinterCallback, ProgressCallback, set_seed

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import REGRESSION, UNLABELLED, is_labelled, task_of
from audience_reg.models import IdCollator
from audience_reg.models.loading import quiet_library
from audience_reg.parallel import hidden_progress
from audience_reg.study.fit.baselines import comments
from audience_reg.study.fit.checkpoints import RunCheckpoints
from audience_reg.study.fit.classifiers import article_length, new_classifier, user_length
from audience_reg.study.fit.classify import classify
from audience_reg.study.fit.outcome import Outcome, Unsaved, teacher_details
from audience_reg.study.fit.settings import training_arguments, training_rows
from audience_reg.study.fit.texts import Texts, token_table
from audience_reg.study.scoring import thresholds
from audience_reg.study.scoring.assessment import Assessment
from audience_reg.study.scoring.metrics import trainer_metrics
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.joint import JointTraining
from audience_reg.training.trainer import AudienceTrainer

logger = logging.getLogger(__name__)


def fit_neural(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    """Train on the `labels` that are visible, and predict the test articles. Checkpoints go to `folder`."""
    is_scratch = folder is None
    reads_comments = "comment" in get_setup(run.setup).reads
    texts = Texts(pa.array(comments(corpus, split, run)) if reads_comments else corpus.text_column())

    with _folder_or_scratch(folder) as place, quiet_library():
        checkpoints = RunCheckpoints(corpus, split, run, place)
        resume = checkpoints.start(None if is_scratch else run.training.get("resume_from_checkpoint"))
        new_trainer = partial(_new_trainer, corpus, split, labels, texts, checkpoints, resume, is_scratch)
        trainer = new_trainer(run)
        if not _uses_unlabelled_rows(trainer, run, labels[split.train], resume):
            if not is_scratch:
                logger.info("So only the labelled articles are used.")
            trainer = new_trainer(replace(run, setup="base"))  # its vocabulary and length suit those alone
        train_from(trainer, checkpoints, resume)

    predict = partial(_predict, trainer, texts)
    details = teacher_details(trainer.teacher) | {"steps": trainer.state.global_step, "epochs": trainer.state.epoch}
    outcome = Outcome(*predict(split.test), trainer.state.log_history, details)
    if not is_scratch:
        outcome.unsaved = Unsaved(
            predict=lambda rows: predict(rows)[0],
            save=partial(save_trained, trainer, checkpoints),
            model=trainer.model,
        )
    return outcome


@contextmanager
def _folder_or_scratch(folder: Path | None) -> Iterator[Path]:
    if folder:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)


def _new_trainer(
    corpus: Corpus,
    split: Split,
    labels: np.ndarray,
    texts: Texts,
    checkpoints: RunCheckpoints,
    resume: str | None,
    is_scratch: bool,
    run: Run,
) -> AudienceTrainer:
    setup = get_setup(run.setup)
    task = task_of(labels)
    args, patience = training_arguments(split, run, labels, checkpoints.folder, scratch=is_scratch)
    train = training_rows(split, run, labels)
    validation = split.validation[is_labelled(labels)[split.validation]]

    set_seed(args.seed)
    sized = replace(run, max_length=article_length(run, len(split.train), resume))
    model, tokenizer = new_classifier(
        sized, texts.take(train).for_vocabulary().arrow(), corpus.label_names, task, resume
    )
    args.max_user_length = args.max_user_length or user_length(run, model)

    columns = {}
    if setup.cosine or setup.teacher:
        columns = {"id": corpus.table("articles")["id"].take(train), "text": texts.take(train).arrow()}
    evaluation = {}
    if args.eval_strategy != "no":
        evaluation["eval_dataset"] = token_dataset(tokenizer, texts.take(validation), labels[validation], {})
        evaluation["compute_metrics"] = trainer_metrics(corpus.label_names, task)
    stopping = [EarlyStoppingCallback(patience)] if args.load_best_model_at_end and patience else []
    trainer = AudienceTrainer(
        model=model,
        args=args,
        train_dataset=token_dataset(tokenizer, texts.take(train), labels[train], columns),
        processing_class=tokenizer,
        data_collator=IdCollator(tokenizer),
        callbacks=[checkpoints, *stopping],
        quiet=is_scratch,
        **evaluation,
        **audience_options(corpus, split, run, args, resume),
    )
    trainer.card_facts.update(
        data=corpus.name,
        setup=run.setup,
        base_model=run.model,
        label_fraction=run.label_fraction,
        has_titles=corpus.table("articles")["title"].null_count < len(corpus.articles),
    )
    trim_log(trainer, run, is_scratch)
    return trainer


def audience_options(
    corpus: Corpus, split: Split, run: Run, args: AudienceTrainingArguments, resume: str | None
) -> dict[str, Any]:
    """The trainer's keyword arguments about users and encoders."""
    setup = get_setup(run.setup)
    essential = run.essential()
    options: dict[str, Any] = {"user_encoder": essential.user_encoder, "text_encoder": essential.text_encoder}
    if setup.cosine or setup.teacher == "audience":
        options["shares"] = corpus
    if setup.cosine == "graph":
        is_chosen = (run.graph_method, run.relation) != (Run.graph_method, Run.relation)
        is_joint = JointTraining.is_wanted(args, Path(resume) if resume else None)
        if len(corpus.follows) or is_chosen or is_joint:  # otherwise the trainer places users by who shared what
            from audience_reg.study.fit.graphs import fit_user_encoder  # slow to import

            with hidden_progress(args.disable_tqdm):
                options["users"] = fit_user_encoder(corpus, split, run)
    return options


def _uses_unlabelled_rows(trainer: AudienceTrainer, run: Run, labels: np.ndarray, resume: str | None) -> bool:
    """False where only the cosine losses could teach the unlabelled articles, and the audiences fail the test."""
    relies_on_cosine = get_setup(run.setup).cosine and trainer.args.teacher_weight == 0
    is_joint = JointTraining.is_wanted(trainer.args, Path(resume) if resume else None)
    if not relies_on_cosine or is_joint or is_labelled(labels).all():
        return True
    trainer.prepare()
    return trainer.loss_weights["article_user_weight"] > 0 or trainer.args.article_user_weight is not None


class _BarAlone(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass


def trim_log(trainer: AudienceTrainer, run: Run, is_scratch: bool) -> None:
    """Print the losses only if the run asks for them. They would bury what the trainer says of the audiences."""
    asks_for_log = any(name.startswith(("logging_", "eval_")) for name in run.training)
    if asks_for_log and not is_scratch and trainer.args.logging_strategy != "no":
        return
    trainer.remove_callback(PrinterCallback)
    had_bar = trainer.pop_callback(ProgressCallback)
    if had_bar and sys.stderr.isatty():
        trainer.add_callback(_BarAlone)


def token_dataset(
    tokenizer: PreTrainedTokenizerBase, texts: Texts, labels: np.ndarray, columns: dict[str, Any]
) -> Dataset:
    if task_of(labels) == REGRESSION:  # in a corpus this is a target like any other, and to the trainer it is none
        labels = np.where(labels == UNLABELLED, np.nextafter(UNLABELLED, 0), labels)
    values = pa.array(labels.ravel())
    if labels.ndim == 2:
        values = pa.ListArray.from_arrays(np.arange(0, labels.size + 1, labels.shape[1], dtype=np.int32), values)
    table = token_table(tokenizer, texts).append_column("labels", values)
    for name, column in columns.items():
        table = table.append_column(name, column)
    dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash every token
    return dataset.with_format("numpy", columns=["input_ids"], output_all_columns=True)


def _predict(trainer: AudienceTrainer, texts: Texts, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scores and article vectors of these rows of the corpus."""
    args = trainer.args
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # score what will be saved
    if not len(rows):
        return np.empty((0, model.config.num_labels)), np.empty((0, 0))
    options = {"pooling": args.article_pooling, "batch_size": args.eval_batch_size}
    with hidden_progress(args.disable_tqdm):
        parts = [classify(model, trainer.processing_class, block, **options) for block in texts.take(rows).blocks()]
    scores, vectors = zip(*parts, strict=True)
    return np.concatenate(scores), np.concatenate(vectors)


def train_from(trainer: AudienceTrainer, checkpoints: RunCheckpoints, resume: str | None) -> None:
    """Clear away what a killed run has left, and train from the start or from the checkpoint to `resume`."""
    with trainer.args.main_process_first(local=False):
        if trainer.args.should_save:
            checkpoints.clear_cut_short()
    trainer.train(resume)


def save_trained(trainer: AudienceTrainer, checkpoints: RunCheckpoints, assessment: Assessment | None = None) -> None:
    """Write the model, its card and its scores, then remove its checkpoints, and upload it if that was asked for."""
    if assessment:
        trainer.card_facts.update(assessment.card_facts())
    with quiet_library():
        trainer.save_model(_internal_call=True)  # which keeps it from uploading already
    trainer.create_model_card()
    trainer.save_state()
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        if assessment:
            assessment.write(checkpoints.folder)
        checkpoints.tidy()
    if trainer.args.push_to_hub:  # last, so that a failed upload loses nothing
        _upload(trainer, checkpoints.folder)


def _upload(trainer: AudienceTrainer, folder: Path) -> None:
    trainer.also_published = list(folder.glob(thresholds.FILE))
    try:
        trainer.push_to_hub()
    except Exception:
        logger.warning("The upload failed. The model is saved in %s, and its README.md has the results.", folder)
        raise
