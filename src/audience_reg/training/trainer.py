"""A `Trainer` that also learns from who shared each article."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from audience_reg import losses
from audience_reg.data.labels import PROBLEM_TYPES, Task, is_labelled
from audience_reg.models.pooling import backbone_of, without_adapter
from audience_reg.models.recipes import recipe_for
from audience_reg.parallel import hidden_progress
from audience_reg.training import compat, loaders, rows
from audience_reg.training.arguments import AudienceTrainingArguments, with_values
from audience_reg.training.batch_size import divided_recipe_batch
from audience_reg.training.checkpoints import Resumed, save_targets
from audience_reg.training.collator import NOT_FOR_THE_MODEL, AudienceCollator, Collate, Row, WithTargets
from audience_reg.training.head import finishing
from audience_reg.training.head.head_calibration import calibrate_on_rows
from audience_reg.training.head.probe import has_met_a_trainer
from audience_reg.training.hub.publishing import saves_checkpoint
from audience_reg.training.joint import JointTraining
from audience_reg.training.label_losses import LABEL_COLUMNS, Batch, has_own_forward, task_of_model
from audience_reg.training.loaders import SamplerFactory
from audience_reg.training.loss import AudienceLoss, FixedUsersForward, Forward, Objective
from audience_reg.training.output_folder import checkpoint_to_resume, set_aside_earlier_run
from audience_reg.training.preparation import Preparation, Prepared, Sources
from audience_reg.training.stepping import SteppingTrainer
from audience_reg.training.targets.audiences import Shares
from audience_reg.training.targets.encoders import Encoders, EncoderSource, is_sharded
from audience_reg.training.targets.first_pass import FirstPass
from audience_reg.training.targets.table import AudienceTargets
from audience_reg.training.targets.users import AUDIENCE_COLUMNS, UserSource, as_user_list
from audience_reg.training.teacher import AudienceTeacher
from audience_reg.training.term_log import TermLog
from audience_reg.training.training_set import TrainingSet

logger = logging.getLogger(__name__)


class AudienceTrainer(SteppingTrainer):
    """A `Trainer` for any sequence classifier, which also learns from unlabelled rows and from who shared each article.

    Training rows hold the model's inputs and `labels`, which is None for an unlabelled row. Before the first step, a
    teacher gives the unlabelled rows pseudo-labels, from their text and audience. Each user also gets a fixed vector,
    towards which the cosine losses pull that user's articles. `self.model` stays the plain classifier: evaluation,
    prediction and the saved model never read users. A pretrained model's new head starts from a linear probe.

    With shares and no label at all, the cosine losses alone tune the encoder. The model may then be an `AutoModel`.

    It takes every argument of `Trainer`, and these:

    Args:
        shares: A table or file with `article_id` and `user_id`, which is joined to the rows' `id`. A `Corpus` gives
            its shares, descriptions, posts, comments and follows. Only shares of training rows are read. Without it,
            rows may list their users as `audience_ids` or `audience_texts`. With no users at all, unlabelled rows
            are learned by self-training.
        users: More about those users. A table with `id`, and `text` or `description`; a fitted `UserGraphEncoder`, or
            anything else with `encode(user_ids)`; or a list of both. A torch module that maps a list of ids to their
            vectors is trained if `freeze_user_encoder` is False.
        user_encoder: Reads users' text. A model, folder or Hub id, or a sentence encoder with `encode(texts)`.
        user_tokenizer: The tokenizer for `user_encoder`, if it cannot be found from its name.
        text_encoder: Gives the teacher a pretrained view of the articles; of the same kinds as `user_encoder`. By
            default it is the classifier's own encoder, if that is pretrained. False goes without.
        audience_loss: Your own article–user loss, with the signature of `losses.article_user_loss`. With fixed users,
            each audience reaches it as one user.
        quiet: Do not print `audience_summary`.

    Example:
        >>> trainer = AudienceTrainer(model, args, train_dataset=train, processing_class=tokenizer, shares=log)
        >>> trainer.train()
        >>> trainer.save_model("classifier")
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collate | None = None,
        *trainer_args: Any,
        shares: Shares = None,
        users: UserSource | list[UserSource] | None = None,
        user_encoder: EncoderSource | None = None,
        user_tokenizer: PreTrainedTokenizerBase | None = None,
        text_encoder: EncoderSource | bool | None = None,
        audience_loss: AudienceLoss | None = None,
        quiet: bool = False,
        **trainer_kwargs: Any,
    ) -> None:
        self._joint: JointTraining | None = None
        self._prepared: Prepared | None = None
        self._resume_from: Path | None = None
        self._is_new_run = False
        self._is_about_to_train = False
        self._cautions: list[str] = []
        self._evaluation_terms = []
        self._quiet = quiet
        self._only_pads = data_collator is None or type(data_collator) is DataCollatorWithPadding

        args = args or AudienceTrainingArguments("tmp_trainer")
        args = with_values(args, **getattr(data_collator, "chosen_settings", {}))
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        self.add_callback(compat.EpochToSampler)
        self.args = with_values(self.args, **divided_recipe_batch(self.args, self.model, self.train_dataset))
        self._train_batch_size = self.args.train_batch_size

        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if data_collator is None:
            self.data_collator = AudienceCollator(tokenizer, article_collator=self.data_collator)
        elif isinstance(data_collator, AudienceCollator):
            users = data_collator.users if users is None else users
            if data_collator.user_tokenizer is not data_collator.tokenizer:
                user_tokenizer = user_tokenizer or data_collator.user_tokenizer
        encoders = Encoders(tokenizer, user_encoder, user_tokenizer, text_encoder)
        self._sources = Sources(shares, as_user_list(users), encoders, audience_loss, has_met_a_trainer(model))

    # What it found

    @property
    def teacher(self) -> AudienceTeacher | None:
        """The teacher that was fitted, or None."""
        return self._targets.teacher

    @property
    def audience_summary(self) -> list[str]:
        """What the trainer found and what it uses, in sentences. It names no user."""
        return [*self._prepared.summary, *self._cautions] if self._prepared else []

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weights in use, by their arguments' names, with 0 for a term that is off. Empty until `prepare`."""
        return asdict(self._prepared.weights) if self._prepared else {}

    @property
    def user_encoder(self) -> nn.Module | None:
        """The user encoder that is being trained; None before training, and where users' vectors are fixed."""
        return self._joint.user_encoder if self._joint else None

    @property
    def is_label_free(self) -> bool:
        """Whether there was no label to learn from, so that the cosine losses alone tune an encoder."""
        return self._prepared is not None and self._prepared.training_set.is_label_free

    @property
    def _targets(self) -> AudienceTargets:
        return self._prepared.targets if self._prepared else AudienceTargets()

    # Training

    def prepare(self) -> None:
        """Check the rows, fit the teacher, place the users and settle the loss weights. No weight of the model moves.

        `train` calls this. Call it yourself to see `audience_summary`, `teacher` and `loss_weights` first; `train` then
        reuses the work, unless `model_init` gives it a new model.
        """
        args = with_values(self.args)  # a search may have changed them
        dataset = rows.as_dataset(self.train_dataset)
        tokenizer = self._sources.encoders.tokenizer
        training_set = TrainingSet(dataset, self.model, tokenizer, args, has_shares=self._sources.shares is not None)
        sharded = self.is_fsdp_enabled or is_sharded(self.model)
        if self.is_deepspeed_enabled and not sharded:  # its first two stages leave the model on the CPU until later
            self.model.to(args.device)
        self._cautions = []
        said_before = self.audience_summary
        preparation = Preparation(
            training_set,
            FirstPass(self.model, dataset, self._to_batch(training_set.task), autocast=self.accelerator.autocast),
            self._sources,
            Resumed(self._resume_from),
            shared=self.accelerator.num_processes > 1,
            joint=self._joint is not None or JointTraining.is_wanted(args, self._resume_from),
            sharded=sharded,
            has_own_loss=self.compute_loss_func is not None,
        )
        with hidden_progress(args.disable_tqdm):
            self._prepared = preparation.prepare(args, previous=self._targets)
        if self.audience_summary != said_before:
            self._say(self.audience_summary)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`. A new run first moves earlier checkpoints in its `output_dir` into a subfolder."""
        self._resume_from = checkpoint_to_resume(self.args.output_dir, resume_from_checkpoint)
        self._is_new_run = self._resume_from is None and trial is None
        self._is_about_to_train = True
        self._objective = None
        if self._joint:
            self.model_wrapped = self.model
        finish = finishing.AtTrainEnd(self._finish)
        self.callback_handler.callbacks.insert(0, finish)  # so that the caller's callbacks get the finished model
        try:
            return super().train(self._resume_from and str(self._resume_from), trial, *args, **kwargs)
        finally:
            self.remove_callback(finish)
            self._restore_unit()  # also after an interruption
            self._resume_from = None
            self._is_about_to_train = False

    def calibrate(self, dataset: rows.RowSource) -> None:
        """Make the classifier's probabilities true, from labelled rows that it did not train on.

        The result is in the weights, so call it between `train` and `save_model`. If the labelled rows have another mix
        of classes than the unlabelled ones of `dataset`, it calibrates for the unlabelled. No decision changes, except
        by our own models on a text that is unusually short or has no known word.

        Example:
            >>> trainer.train()
            >>> trainer.calibrate(validation)
        """
        dataset = rows.as_dataset(dataset)
        given = rows.labels_in(rows.read_columns(dataset, LABEL_COLUMNS)) or []
        task = task_of_model(self.model, given)
        labels = task.read(given)
        calibrate_on_rows(self.model, task, labels, self._logits(dataset, task))
        self.card_facts["calibration"] = f"Its scores are calibrated on {is_labelled(labels).sum():,} held-out labels."

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """A new model starts afresh: it may be another backbone, which gives the teacher another view."""
        self._joint = None
        self._prepared = None
        return super().call_model_init(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Only the trainer's own checkpoints also get what came from audiences."""
        folder = Path(output_dir or "")
        is_checkpoint = saves_checkpoint(output_dir, _internal_call)
        with compat.swapped(self, "model", self.model if is_checkpoint else self._model_to_publish):
            super().save_model(output_dir, _internal_call)
        if is_checkpoint and self.args.should_save and self._prepared:
            save_targets(folder, self._prepared.targets, self._prepared.choices)
            if self._joint:
                self._joint.save(folder)

    @property
    def _model_to_publish(self) -> nn.Module:
        """Tuning without labels leaves a head untrained, which would later pass for a trained one."""
        is_whole = without_adapter(self.model) is self.model and not is_sharded(self.model)
        return backbone_of(self.model) if self.is_label_free and is_whole else self.model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._joint is None:
            return super().create_optimizer(*args, **kwargs)
        with compat.swapped(self, "model", self._joint.model):
            optimizer = super().create_optimizer()
        self._joint.add_weights_to(optimizer)
        return optimizer

    def _begin(self, prepared: Prepared) -> None:
        """What a run does once its rows have passed every check, and before its first step."""
        self._is_about_to_train = False
        if self._is_new_run and self.args.save_strategy != "no":
            with self.args.main_process_first(local=self.args.save_on_each_node):
                if self.args.should_save:
                    set_aside_earlier_run(self.args.output_dir)
        logits = self._logits(prepared.training_set.dataset, prepared.training_set.task)
        is_resumed = self._resume_from is not None
        self._standardised = finishing.begin_head(self.model, prepared, logits, is_resumed=is_resumed)

    def _finish(self) -> None:
        """What a run does after its last step."""
        prepared = self._prepared
        assert prepared is not None
        if self._joint and self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._joint.load(Path(self.state.best_model_checkpoint))
        self._restore_unit()
        logits = self._logits(prepared.training_set.dataset, prepared.training_set.task)
        finishing.set_lean(self.model, prepared, logits)
        finishing.note_short_length(self.model, prepared)
        caution = finishing.check_against_teacher(self.model, prepared, logits, self.state.global_step)
        if caution and self.is_world_process_zero():
            self._cautions = [caution]
            logger.warning(caution)

    def _restore_unit(self) -> None:
        if self._standardised:
            self._standardised.restore(self.model)
        self._standardised = None

    def _say(self, lines: list[str]) -> None:
        if self._quiet or not lines or not self.is_world_process_zero():
            return
        if logger.isEnabledFor(logging.INFO):
            logger.info("\n".join(lines))
        else:
            print("\n".join(lines), file=sys.stderr)

    def _logits(self, dataset: rows.RowSource, task: Task) -> finishing.Logits:
        recipe = recipe_for(self.model)
        batch_size = recipe.eval_batch_size if recipe.is_ours else self.args.per_device_eval_batch_size
        return finishing.logits_on_rows(self.model, dataset, self._to_batch(task), batch_size)

    # Data

    def get_train_dataloader(self) -> DataLoader:
        """Prepare the targets and the loss, and give the loader whose rows carry the targets."""
        if self.train_dataset is not None:
            self.prepare()
            assert self._prepared is not None
            self._set_up_training(self._prepared)
            if self._is_about_to_train:  # and not again, where `Trainer` retries with a smaller batch
                self._begin(self._prepared)
        return super().get_train_dataloader()

    def _get_dataloader(
        self,
        dataset: rows.RowSource,
        description: str,
        batch_size: int,
        sampler_fn: SamplerFactory | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> DataLoader:
        """Private, but the only place that every loader passes: no public hook can change its rows and its sampler."""
        if kwargs.get("is_training"):
            assert self._prepared is not None
            dataset = self._training_rows
            collate: Collate = self._training_collator
            sampler_fn = loaders.training_order(
                self._prepared, sampler_fn, lambda: int(self.state.epoch or 0), has_own_sampler=self._has_own_sampler
            )
        else:
            labelled_only = description == "Evaluation"
            dataset, collate = self._evaluation_parts(rows.as_dataset(dataset), labelled_only=labelled_only)
        # Dispatching would join the processes' batches, each padded to a length of its own.
        self.accelerator.dataloader_config.dispatch_batches = False
        with compat.swapped(self, "data_collator", collate), compat.swapped(self.args, "remove_unused_columns", False):
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *args, **kwargs)

    def _to_batch(self, task: Task) -> Callable[[Sequence[Row]], Batch]:
        transform = self._columns().transform(task, None, NOT_FOR_THE_MODEL)
        return loaders.model_inputs(self.model, transform, self._audience_collator().articles)

    def _audience_collator(self) -> AudienceCollator:
        if isinstance(self.data_collator, AudienceCollator):
            return self.data_collator
        return AudienceCollator(self._sources.encoders.tokenizer, article_collator=self.data_collator)

    def _set_up_training(self, prepared: Prepared) -> None:
        """Make the rows that carry their targets, their collator, and the loss that reads their batches."""
        training_set = prepared.training_set
        task = training_set.task
        compat.leave_scaling_to_us(self)
        compat.shard_embeddings_once(self)
        compat.keep_names_of_layer_norms(self.model)
        if hasattr(self.model, "config") and not training_set.is_label_free:
            self.model.config.problem_type = PROBLEM_TYPES[task.kind]

        collator = self._audience_collator()
        is_subclass = type(collator) is not AudienceCollator  # it gets the audiences, whether or not it needs them
        transform = self._columns().transform(task, prepared.scale, () if is_subclass else AUDIENCE_COLUMNS)
        transform = loaders.add_targets(transform, prepared)
        collate: Collate = collator
        loss = self._sources.audience_loss or losses.article_user_loss
        pooling = prepared.args.article_pooling
        forward: Forward = FixedUsersForward(self.model, pooling, prepared.targets.projection, loss)
        if prepared.is_joint:
            example = self._to_batch(task)([rows.first_row(training_set.dataset)])
            forward = self._joint = self._joint or JointTraining(self)
            collate = self._joint.set_up(prepared, self._sources, transform, collator, example, self._resume_from)

        partly_labelled = training_set.is_partly_labelled
        label_loss = self._label_loss(task, partly_labelled=partly_labelled, own_forward=has_own_forward(self.model))
        self._objective = Objective(prepared.weights, label_loss, forward, TermLog(prepared.targets.terms))
        self._training_rows = loaders.training_rows(prepared, transform, has_own_sampler=self._has_own_sampler)
        self._training_collator = WithTargets(collate)

    @property
    def _has_own_sampler(self) -> bool:
        return type(self)._get_train_sampler is not Trainer._get_train_sampler
