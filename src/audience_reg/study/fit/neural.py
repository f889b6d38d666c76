"""One run of a text model. It builds the model and the rows, and calls `AudienceTrainer` as any Python user would."""

import logging
import sys
import tempfile
import uuid
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    EarlyStoppingCallback,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    set_seed,
)

from audience_reg.data import Corpus, Split
from audience_reg.data.decision import Outputs
from audience_reg.data.ingest.label_columns import name_of
from audience_reg.data.labels import PROBLEM_TYPES, REGRESSION, UNLABELLED, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.models import IdCollator, PooledTransformerForSequenceClassification, build_classifier
from audience_reg.models.extend import with_new_words
from audience_reg.models.loading import length_limit, load_config, load_tokenizer, loading, padding_side, quiet_library
from audience_reg.models.recipes import PAPER_CONFIG, is_built_anew
from audience_reg.models.token_columns import mapped_token_column
from audience_reg.study.fit.baselines import comments
from audience_reg.study.fit.checkpoints import RunCheckpoints
from audience_reg.study.fit.common_work import CommonWork
from audience_reg.study.fit.outcome import Outcome, teacher_details
from audience_reg.study.fit.settings import training_arguments, training_rows
from audience_reg.study.own_model import Classifier
from audience_reg.study.predictor import TextModel
from audience_reg.study.rows import with_label
from audience_reg.study.scoring.assessment import Assessment
from audience_reg.study.scoring.metrics import trainer_metrics
from audience_reg.study.setups import Run
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.checkpoints import Resumed, trains_jointly
from audience_reg.training.hub.seen import SeenRows
from audience_reg.training.trainer import AudienceTrainer

logger = logging.getLogger(__name__)


def fit_neural(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, common: CommonWork | None = None
) -> Outcome:
    """Train on the `labels` that are visible, from the start or from the checkpoint that the run resumes.

    Without a `folder` for the model it keeps nothing, and predicts the test articles.
    """
    texts = corpus.text_column()
    if "comment" in run.traits.reads:
        texts = pa.array(comments(corpus, split, run))
        common = None
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory() as place, quiet_library():
        checkpoints = RunCheckpoints(corpus, split, run, Path(place))
        resume = checkpoints.start(run.resume if folder else None)
        new_trainer = partial(_new_trainer, corpus, split, labels, texts, common, checkpoints, resume, not folder)
        trainer = new_trainer(run)
        if _drops_unlabelled_rows(trainer, run, labels[split.train], resume):
            if folder:
                logger.info("So only the labelled articles are used.")
            trainer = new_trainer(replace(run, setup="base"))  # its vocabulary and length suit those alone
        with trainer.args.main_process_first(local=False):
            if trainer.args.should_save:
                checkpoints.clear_cut_short()
        trainer.train(str(resume) if resume else None)

    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # score what will be saved
    classifier = TextModel(model, trainer.processing_class, trainer.args.eval_batch_size)
    if folder:
        return Outcome(np.empty(0), classifier=classifier, save=partial(_save, trainer, checkpoints))
    logits, vectors = classifier.logits_and_vectors(texts.take(split.test), trainer.args.article_pooling)
    details = teacher_details(getattr(trainer, "teacher", None))
    details |= {"steps": trainer.state.global_step, "epochs": trainer.state.epoch}
    scores = Outputs.of(logits, model.config).shifted_scores
    return Outcome(scores, vectors, trainer.state.log_history, details, classifier)


def _new_trainer(
    corpus: Corpus,
    split: Split,
    labels: np.ndarray,
    texts: pa.Array,
    common: CommonWork | None,
    checkpoints: RunCheckpoints,
    resume: Path | None,
    is_scratch: bool,
    run: Run,
) -> AudienceTrainer:
    task = task_of(labels)
    args, patience = training_arguments(split, run, labels, checkpoints.folder, scratch=is_scratch)
    train = training_rows(split, run, labels)
    own = texts if np.array_equal(train, np.arange(len(texts))) else texts.take(train)
    if common and not np.isin(common.rows, train).all():
        common = None

    # A kept model has words of all its texts, as it has from Python, and as its checkpoints expect.
    words = common.texts if common and is_scratch else own
    set_seed(args.seed)
    if is_built_anew(run.model):
        model, tokenizer = _build(run, words, corpus.label_names, task, len(split.train), resume)
    elif callable(run.model):
        model, tokenizer = _call(run, corpus.label_names, task)
    else:
        model, tokenizer = _load(run, words, corpus.label_names if is_labelled(labels).any() else None, task, resume)
    args.max_user_length = args.max_user_length or _user_length(run, model)

    ids = common.tokens(tokenizer, train) if common and tokenizer.is_fast else mapped_token_column(tokenizer, own)
    columns = {"id": corpus.table("articles")["id"].take(train), "text": own} if run.traits.learns_unlabelled else {}
    options: dict[str, Any] = {
        "train_dataset": _dataset(ids, labels[train], **columns),
        "processing_class": tokenizer,
        "data_collator": IdCollator(tokenizer),
        "callbacks": [checkpoints],
    }
    if args.load_best_model_at_end and patience:
        options["callbacks"].append(EarlyStoppingCallback(patience))
    if args.eval_strategy != "no":
        validation = with_label(split.validation, labels)
        options["eval_dataset"] = _dataset(mapped_token_column(tokenizer, texts.take(validation)), labels[validation])
        options["compute_metrics"] = trainer_metrics(corpus.label_names, task)
    if run.setup == "trainer":
        trainer = Trainer(model, args, **options)
    else:
        options |= _audience_options(corpus, split, run, args, resume)
        trainer = AudienceTrainer(model, args, quiet=is_scratch, **options)
        trainer.card_facts.update(
            data=corpus.name,
            setup=run.setup,
            base_model=run.base_model,
            label_fraction=run.label_fraction,
            has_titles=corpus.table("articles")["title"].null_count < len(corpus.articles),
        )
    _trim_log(trainer, run, is_scratch)
    return trainer


def _build(run: Run, texts: pa.Array, names: list[str], task: str, articles: int, resume: Path | None) -> Classifier:
    """One of our own models, with the vocabulary of `texts`.

    `articles` counts the unlabelled training articles too, so that every setup of a comparison reads as much of a text.
    """
    recipe = run.recipe
    length = run.max_length
    if not length and not run.preset:  # a checkpoint's length decided its vocabulary
        length = load_config(str(resume)).max_tokens if resume and recipe.long_read else recipe.tokens_for(articles)
    config = PAPER_CONFIG if run.preset and not run.word_vectors else {}
    return build_classifier(
        run.model,
        texts,
        names,
        word_vectors=run.word_vectors,
        max_length=length,
        problem_type=PROBLEM_TYPES[task],
        **config,
    )


def _load(run: Run, texts: pa.Array, names: list[str] | None, task: str, resume: Path | None) -> Classifier:
    """A saved model, with a head for these labels, or without labels its encoder. Ours learn the words of `texts`."""
    is_ours = run.recipe.is_ours
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    classes = _classes(names or [], task)
    with loading(run.model):
        if names is None:
            model = AutoModel.from_pretrained(run.model, **options)
        elif run.preset and not is_ours:
            model = PooledTransformerForSequenceClassification.from_backbone(run.model, **classes)
        else:
            model = AutoModelForSequenceClassification.from_pretrained(
                run.model, ignore_mismatched_sizes=True, **classes, **options
            )
    tokenizer = _suited(load_tokenizer(run.model), model, run)
    if not is_ours:
        return model, tokenizer

    saved_names = list(load_config(run.model).id2label.values())
    if saved_names != names:  # what it says of its old classes is wrong for these
        model.classifier = type(model)(model.config).classifier
        logger.info(
            "The starting model has the classes %s, and these labels have %s. So it gets a new head, for those.",
            saved_names,
            names,
        )
    if resume and Resumed(resume).is_before_version_2:  # vocabularies were not extended then
        return model, tokenizer
    return with_new_words(model, tokenizer, texts)


def _call(run: Run, names: list[str], task: str) -> Classifier:
    """What the caller's function makes, told of the corpus's classes."""
    model, tokenizer = run.model()
    config = model.config
    own = [name_of(name) for _, name in sorted(config.id2label.items())]
    is_named = own != [f"label_{number}" for number in range(len(own))] and task != REGRESSION
    if names and (len(own) != len(names) or (is_named and own != names)):
        raise InputError(
            f"{run.model} returns a model with the outputs {own}, and the corpus has {names}. "
            f"Make it with id2label={dict(enumerate(names))}."
        )
    config.update(_classes(names, task) if names else {})
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, _suited(tokenizer, model, run)


def _classes(names: list[str], task: str) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": PROBLEM_TYPES[task],
    }


def _suited(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, run: Run) -> PreTrainedTokenizerBase:
    """The model's tokenizer, set to pad as that model needs and to read as much as the run asks."""
    tokenizer.padding_side = padding_side(model, tokenizer)
    model.config.pad_token_id = tokenizer.pad_token_id
    if model.config.is_encoder_decoder:  # BART and T5 refuse a batch in which one article holds their end token
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
    if run.max_length and run.max_length > tokenizer.model_max_length:
        raise InputError(f"max_length is {run.max_length}, and {run.model} reads {tokenizer.model_max_length} tokens.")
    if run.max_length or not run.recipe.is_ours:  # our own tokenizers know their limit
        tokenizer.model_max_length = run.max_length or length_limit(model.base_model, tokenizer)
    return tokenizer


def _user_length(run: Run, model: PreTrainedModel) -> int | None:
    """How many tokens of a user to read, where the tokenizer's limit was changed for the articles' sake."""
    if run.user_encoder or callable(run.model):
        return None
    if is_built_anew(run.model):
        was_lengthened = run.recipe.long_read and not run.max_length
        return type(model.config).max_tokens if was_lengthened else None
    return length_limit(model.base_model, load_tokenizer(run.model)) if run.max_length else None


def _audience_options(
    corpus: Corpus, split: Split, run: Run, args: AudienceTrainingArguments, resume: Path | None
) -> dict[str, Any]:
    """The trainer's keyword arguments about users and encoders."""
    setup = run.traits
    essential = run.essential()
    options = {name: getattr(essential, name) for name in ("user_encoder", "text_encoder", "class_descriptions")}
    if setup.cosine or setup.teacher == "audience":
        options["shares"] = corpus
    if setup.cosine == "graph":
        is_chosen = (run.graph_method, run.relation) != (Run.graph_method, Run.relation)
        if corpus.follows or is_chosen or trains_jointly(args, resume):  # or else users are placed by their shares
            from audience_reg.study.fit.graphs import fit_user_encoder  # slow to import

            options["users"] = fit_user_encoder(corpus, split, run)
    return options


def _drops_unlabelled_rows(trainer: AudienceTrainer, run: Run, labels: np.ndarray, resume: Path | None) -> bool:
    """Whether the trainer finds nothing to teach them. Only its test of the audiences can leave them so."""
    args = trainer.args
    is_left_to_test = run.traits.cosine and args.teacher_weight == 0 and args.article_user_weight is None
    if not is_left_to_test or trains_jointly(args, resume) or len(np.unique(is_labelled(labels))) == 1:
        return False
    trainer.prepare()
    return not trainer.uses_unlabelled_rows


class _BarAlone(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass


def _trim_log(trainer: AudienceTrainer, run: Run, is_scratch: bool) -> None:
    """Print the losses only if the run asks for them. They would bury what the trainer says of the audiences."""
    asks_for_log = any(name.startswith(("logging_", "eval_")) for name in run.training)
    if asks_for_log and not is_scratch and trainer.args.logging_strategy != "no":
        return
    trainer.remove_callback(PrinterCallback)
    had_bar = trainer.pop_callback(ProgressCallback)
    if had_bar and sys.stderr.isatty():
        trainer.add_callback(_BarAlone)


def _dataset(ids: pa.ChunkedArray, labels: np.ndarray, **columns: Any) -> Dataset:
    if task_of(labels) == REGRESSION:  # in a corpus this is a target like any other, and to the trainer it is none
        labels = np.where(labels == UNLABELLED, np.nextafter(UNLABELLED, 0), labels)
    values = pa.array(labels if labels.ndim == 1 else list(labels))
    table = pa.table({"input_ids": ids, "length": pc.list_value_length(ids), "labels": values, **columns})
    dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash every token
    return dataset.with_format("numpy", columns=["input_ids"], output_all_columns=True)


def _save(trainer: AudienceTrainer, checkpoints: RunCheckpoints, assessment: Assessment | None) -> None:
    """Write the model, its card and its scores, then remove its checkpoints, and upload it if that was asked for."""
    if assessment:
        trainer.card_facts.update(assessment.card_facts())
    trainer.seen = SeenRows()  # the record is made from the corpus, which knows more than the rows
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
        try:
            trainer.push_to_hub()
        except Exception:
            logger.warning(
                "The upload failed. The model is saved in %s, and its README.md has the results.", checkpoints.folder
            )
            raise
