"""A `Trainer` that also learns from who shared each article. This file tells the story of a run, in order.

`prepare` works out all that the audiences teach, once and before the first step: a table of targets. From then on
`Trainer` trains the plain classifier. Each batch brings the numbers of its rows, and `compute_loss` looks them up.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, TrainOutput

from audience_reg import processes
from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import Task
from audience_reg.errors import InputError
from audience_reg.models.pooling import setting
from audience_reg.parallel import hidden_progress
from audience_reg.training import checkpoints, collator, compat, rows
from audience_reg.training.arguments import for_trainer, with_values
from audience_reg.training.collator import AudienceCollator, Batcher
from audience_reg.training.head import output_map
from audience_reg.training.head.finishing import Head
from audience_reg.training.hub import publishing
from audience_reg.training.hub.model_card import evaluate_for_card, model_card
from audience_reg.training.hub.seen import SeenRows
from audience_reg.training.loss import AudienceLoss, LabelLoss, Loss
from audience_reg.training.plan import Plan
from audience_reg.training.rows import Batch, Collate, RowSource
from audience_reg.training.targets.audiences import Shares, gather_audiences
from audience_reg.training.targets.encoders import EncoderSource
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.targets.table import Encoders, Targets, build_targets
from audience_reg.training.targets.users import UserSource, as_users
from audience_reg.training.teacher import AudienceTeacher
from audience_reg.training.training_set import TrainingSet, task_of_model

if TYPE_CHECKING:
    from audience_reg.training.joint import JointTraining

logger = logging.getLogger(__name__)

WITHOUT_LABELS = "No article has a label, so the cosine losses alone tune the encoder, and no head is saved."


class AudienceTrainer(Trainer):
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
        class_descriptions: A sentence for some or all classes, by their names in the model's `id2label`. It tells the
            teacher what a class is, even one without a label. By default the name itself does.
        audience_loss: Your own article–user loss, with the signature of `losses.article_user_loss`. With fixed users,
            each audience reaches it as one user.
        quiet: Do not print `audience_summary`.

    Example:
        >>> trainer = AudienceTrainer(model, args, train_dataset=train, processing_class=tokenizer, shares=log)
        >>> trainer.train()
        >>> trainer.save_model("classifier")
    """

    args: Any
    push_in_progress: Any = None
    repository_was_empty = False  # when this trainer opened it, so that nobody can depend on its being public
    outdated_logs = 0  # so many entries of the log are of earlier weights, and the card leaves them out
    # What `prepare` makes, and all that it went by:
    _training_set: TrainingSet
    _plan: Plan
    _targets = Targets()
    _head: Head
    _loss: Loss
    _joint: "JointTraining | None" = None  # where a user encoder is trained
    _is_prepared = False
    _prepared_for: list[object] | None = None
    # While `train` runs:
    _resume_from: Path | None = None
    _begin: Callable[[], None] | None = None  # what it has still to do before the first step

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
        class_descriptions: Mapping[str, str] | None = None,
        audience_loss: AudienceLoss | None = None,
        quiet: bool = False,
        **trainer_kwargs: Any,
    ) -> None:
        self.card_facts: dict[str, Any] = {}  # what the card says beyond what the trainer knows, such as `data`
        self.seen = SeenRows(setting(model, "name_or_path"))  # so that `score` can leave out what the model has seen
        self._summary: list[str] = []
        self._evaluated: list[Tensor] = []  # each evaluated row's loss, and whether it has a label
        self._when_train_ends = ExitStack()
        self._quiet = quiet
        self._was_trained = getattr(model, "_is_accelerate_prepared", False)  # as any `Trainer` has accelerate do

        args = for_trainer(args, getattr(data_collator, "chosen_settings", {}))
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        self.add_callback(compat.EpochToSampler)
        finish: Any = TrainerCallback()
        finish.on_train_end = self._after_last_step
        self.callback_handler.callbacks.insert(0, finish)  # so that the caller's callbacks get the finished model

        if isinstance(data_collator, AudienceCollator):
            users = data_collator.users if users is None else users
            user_tokenizer = user_tokenizer or data_collator.user_tokenizer
        tokenizer = self.processing_class or getattr(data_collator, "tokenizer", None)
        self.encoders = Encoders(tokenizer, user_encoder, user_tokenizer, text_encoder, class_descriptions)
        users = users if isinstance(users, list | tuple) else [users]
        self._users = [as_users(one) for one in users if one is not None]
        self._shares = shares
        self.audience_loss = audience_loss

    @property
    def teacher(self) -> AudienceTeacher | None:
        """The teacher that was fitted, or None."""
        return self._targets.teacher

    @property
    def audience_summary(self) -> list[str]:
        """What the trainer found and what it uses, in sentences. It names no user."""
        return self._summary

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weights in use, by their arguments' names, with 0 for a term that is off. Empty until `prepare`."""
        return self._plan.weights if self._is_prepared else {}

    @property
    def user_encoder(self) -> nn.Module | None:
        """The user encoder that is being trained; None before training, and where users' vectors are fixed."""
        return self._joint.user_encoder if self._joint else None

    @property
    def is_label_free(self) -> bool:
        """Whether there was no label to learn from, so that the cosine losses alone tune an encoder."""
        return self._is_prepared and self._training_set.is_label_free

    @property
    def uses_unlabelled_rows(self) -> bool:
        """Whether any loss reads the unlabelled rows. False until `prepare`."""
        return self._is_prepared and self._plan.uses_unlabelled_rows

    # 1. Before the first step

    def prepare(self) -> None:
        """Check the rows, fit the teacher, place the users and settle the loss weights. No weight of the model moves.

        `train` calls this. Call it yourself to see `audience_summary`, `teacher` and `loss_weights` first; `train` then
        reuses the work, unless the rows, the model or an argument has changed.
        """
        args = self.args = with_values(self.args)  # checks them again, since a search may have changed them
        dataset = rows.as_dataset(self.train_dataset)
        has_shares = self._shares is not None
        training_set = TrainingSet(dataset, self.model, self.encoders.tokenizer, args, has_shares=has_shares)
        resumed = self._resume_from and checkpoints.Resumed(self._resume_from)
        began_with = resumed.choices(args, self.model, training_set) if resumed else {}
        is_joint = bool(self._joint) or checkpoints.trains_jointly(args, self._resume_from)
        plan = Plan(self, training_set, began_with, is_joint=is_joint)
        reader = RowReader(self, training_set.dataset, Batcher(self, plan.task))  # runs the model over rows

        with hidden_progress(args.disable_tqdm), compat.before_training(self):
            targets = Targets(training_set.pseudo_labels)
            if plan.fits_teacher or plan.makes_audience_vectors or plan.is_joint:
                audiences = gather_audiences(training_set, self._shares, self._users, plan)  # who shared what
            if plan.fits_teacher or plan.makes_audience_vectors:
                targets = self._targets_for(training_set, audiences, plan, reader, resumed)  # what that teaches
            if plan.makes_audience_vectors and targets.vectors is None:  # the audiences have failed their test
                plan.set_cosine_weight(0.0)
            if plan.is_joint:
                from audience_reg.training.joint import JointTraining

                joint = self._joint or JointTraining(self)
                joint.read(training_set, audiences, plan, reader, self._resume_from)
                self._joint = joint
            head = Head(training_set, targets, plan, reader, was_trained=self._was_trained)  # the weights to start from
            if head.cosine_weight is not None:  # there is no teacher, so the labels say what the audiences are worth
                plan.set_cosine_weight(head.cosine_weight)

        self._loss = Loss(plan, targets, LabelLoss(self, plan.task), head.scale, self.audience_loss, self._joint)
        self._training_set, self._plan, self._targets, self._head = training_set, plan, targets, head
        self._is_prepared = True
        self._prepared_for = self._inputs_of_prepare()
        self._say([*targets.summary, head.start.remark, WITHOUT_LABELS if training_set.is_label_free else ""])

    def _targets_for(
        self, training_set: TrainingSet, audiences: AudienceData, plan: Plan, reader: RowReader, resumed: Any
    ) -> Targets:
        """Those of the previous run or of the checkpoint, if they were made from all the same. Otherwise new ones."""
        classes = setting(self.model, "id2label"), self.encoders.class_descriptions
        keys = checkpoints.keys_of_targets(training_set, audiences, plan, classes)
        is_as_before = self._targets.keys == keys and self._loss.on_labels.model is self.model
        if is_as_before and training_set.pseudo_labels is None:
            return self._targets
        stored = resumed and processes.once(lambda: resumed.targets(keys, training_set, audiences, plan))
        targets = stored or build_targets(training_set, audiences, plan, self.encoders, reader)
        targets.keys = keys
        return targets

    def _inputs_of_prepare(self) -> list[object]:
        """Of the kinds of data set, only a `Dataset` cannot have been edited in place."""
        dataset = self.train_dataset if isinstance(self.train_dataset, Dataset) else object()
        weights = [(weight._version, weight.requires_grad) for weight in self.model.parameters()]
        return [dataset, self.model, weights, self.compute_loss_func, self._resume_from, vars(self.args).copy()]

    def _say(self, sentences: list[str]) -> None:
        earlier = self._summary
        self._summary = list(filter(None, sentences))
        if self._summary and self._summary != earlier and not self._quiet and self.is_world_process_zero():
            say: Any = logger.info if logger.isEnabledFor(logging.INFO) else partial(print, file=sys.stderr)
            say("\n".join(self._summary))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """A new model starts afresh."""
        self._joint = None
        self._was_trained = False
        self.seen = SeenRows()
        return super().call_model_init(trial)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`. A new run first moves earlier checkpoints in its `output_dir` into a subfolder."""
        self._resume_from = checkpoints.checkpoint_to_resume(self.args.output_dir, resume_from_checkpoint)
        self._begin = partial(self._before_first_step, is_new_run=self._resume_from is None and trial is None)
        self.outdated_logs = 0
        self.card_facts.pop("calibration", None)
        try:
            result = super().train(self._resume_from and str(self._resume_from), trial, *args, **kwargs)
        finally:
            self._when_train_ends.close()
            self._resume_from = self._begin = self._prepared_for = None
        self.outdated_logs = len(self.state.log_history)
        return result

    def get_train_dataloader(self) -> DataLoader:
        """The loader of numbered rows. `Trainer.train` asks for it once the model is final, so it prepares here."""
        is_retry = self.is_in_train and not self._begin and self._prepared_for  # with a smaller batch
        if self.train_dataset is not None and not is_retry and self._prepared_for != self._inputs_of_prepare():
            self.prepare()
        if self._joint and self.is_in_train:
            self._joint.wrap()
        if self._begin:
            self._begin()
            self._begin = None
        return super().get_train_dataloader()

    def _before_first_step(self, *, is_new_run: bool) -> None:
        self._was_trained = True
        self.seen.note(self.model, self._training_set.dataset)
        if self.args.load_best_model_at_end:
            self.seen.note(self.model, self.eval_dataset)
        if is_new_run:
            checkpoints.set_aside_earlier_run(self.args)
        if not self._plan.takes_steps:  # the model is solved directly
            for name, value in (("num_train_epochs", 0), ("max_steps", -1)):
                self._when_train_ends.enter_context(compat.swapped(self.args, name, value))
        compat.adapt(self)
        self._head.begin(is_resumed=bool(self._resume_from))
        self._when_train_ends.callback(self._head.restore_unit)  # also after an interruption

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if not self._joint:
            return super().create_optimizer(*args, **kwargs)
        with compat.swapped(self, "model", self._joint):
            return self._joint.add_weights_to(super().create_optimizer())

    # 2. Each step

    def _get_dataloader(
        self, dataset: RowSource, description: str, batch_size: int, sampler_fn: Any = None, *args: Any, **kwargs: Any
    ) -> DataLoader:
        """Private, but the only place that every loader passes: no public hook can change its rows and its sampler."""
        if kwargs.get("is_training"):
            loading = collator.for_training(self, self._training_set, self._plan, self._head.scale, sampler_fn)
        else:
            loading = collator.for_evaluation(self, dataset, self._task, sampler_fn, description == "Evaluation")
        dataset, batcher, sampler_fn, workers = loading
        self.accelerator.dataloader_config.dispatch_batches = False  # or it would join batches of unequal lengths
        with (
            compat.swapped(self, "data_collator", batcher),
            compat.swapped(self.args, "remove_unused_columns", False),
            compat.swapped(self.args, "dataloader_num_workers", workers),
        ):
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *args, **kwargs)

    def _task(self, labels: Any) -> Task:
        return self._plan.task if self._is_prepared else task_of_model(self.model, labels)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """The batches of one update, and what each term of the loss divides by on all processes."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        if rows.ROW_NUMBER not in batches[0]:
            raise InputError("`get_train_dataloader` sets up the audiences, so an override must call the original.")
        counts = torch.from_numpy(sum(map(self._loss.count, batches))).to(device, non_blocking=True)
        return batches, self.accelerator.reduce(counts, "sum") if self.args.world_size > 1 else counts

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        self._loss_was_ours = False
        loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._loss_was_ours:
            raise InputError(
                "This `compute_loss` calls the model itself, so it would train without the audience losses and their "
                "scaling. Pass your loss on labels as `compute_loss_func=`, or call `super().compute_loss`."
            )
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor | tuple[Tensor, Any]:
        """This batch's part of the update's mean loss. In evaluation: the unweighted mean over its labels."""
        self._loss_was_ours = True
        if rows.ROW_NUMBER in inputs:  # a training batch
            loss, output = self._loss(model, inputs, num_items_in_batch)
        else:
            loss, output = LabelLoss(self, self._task(inputs.get("labels", []))).evaluate(model, inputs)
            loss = loss.to(self.args.device)
        return (loss, output) if return_outputs else loss

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Labels keep their precision, where DeepSpeed would have them in that of the model."""
        prepared = super()._prepare_inputs(inputs)
        if isinstance(inputs.get("labels"), Tensor):
            prepared["labels"] = inputs["labels"].to(self.args.device)
        return prepared

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the loss terms, before weighting, to each entry on training."""
        if self._is_prepared and ("loss" in logs or "train_loss" in logs):
            since_last_entry = self._loss.logged.take(self.accelerator)
            if self._joint:
                logs |= self._joint.take_spread()
            elif self._plan.makes_audience_vectors:
                logs |= self._targets.terms
            logs |= self._loss.logged.latest if "train_loss" in logs else since_last_entry
        super().log(logs, start_time)

    # 3. After the last step

    def _after_last_step(self, *_: object, **__: object) -> None:
        if self._joint and self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._joint.tower.load(Path(self.state.best_model_checkpoint))
        caution = self._head.finish(self.state.global_step)
        if caution and self.is_world_process_zero():
            self._summary.append(caution)
            logger.warning(caution)

    def calibrate(self, dataset: rows.RowSource) -> dict[str, float]:
        """Make the classifier's probabilities true, from labelled rows that it did not train on.

        The result is in the weights, so call it between `train` and `save_model`. If the labelled rows have another mix
        of classes than the unlabelled ones of `dataset`, it calibrates for the unlabelled. Rows of a sheet are
        weighted by their `sample_chance`. No decision changes, except by our own models on a text that is unusually
        short or has no known word.

        Returns:
            `log_loss_before`, `log_loss_after`, `brier_before` and `brier_after`, on these rows. Since those
            calibrated it, the figures after are a little too good.

        Example:
            >>> trainer.train()
            >>> trainer.calibrate(validation)
        """
        dataset = rows.in_fixed_order(rows.as_dataset(dataset))
        given = rows.labels_of(dataset)
        task = task_of_model(self.model, given)
        logits = partial(RowReader(self, dataset, Batcher(self, task)).logits, np.arange(len(given)))
        chances = rows.read_column(dataset, "sample_chance")
        self.card_facts["calibration"], figures = output_map.calibrate(self.model, task.read(given), logits, chances)
        self.outdated_logs = len(self.state.log_history)
        self.seen.note(self.model, dataset, "calibration")
        return figures

    # 4. Evaluation

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the logits only: BART also returns its states, which exhaust memory over a data set."""
        scale = self._is_prepared and self._head.is_standardised and self._head.scale
        if scale and "labels" in inputs:
            inputs = {**inputs, "labels": scale.standardise(inputs["labels"])}
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and "labels" in inputs:
            known = torch.from_numpy(rows.has_label(inputs["labels"])).to(loss.device)
            self._evaluated.append(self.accelerator.gather_for_metrics(torch.stack([loss * known, known], 1)))
        if isinstance(logits, tuple):
            logits = logits[0]
        if scale and logits is not None:  # metrics are in the caller's unit
            logits = scale.restore(logits.float())
            labels = None if labels is None else scale.restore(labels)
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """The loss and the metrics are those of the labelled rows. Without any, there are none."""
        self._evaluated = []
        compute_metrics = self.compute_metrics and partial(rows.on_labelled_rows, self.compute_metrics)
        with compat.swapped(self, "compute_metrics", compute_metrics):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._evaluated:
            total, count = torch.cat(self._evaluated).float().sum(0).tolist()
            del output.metrics[f"{metric_key_prefix}_loss"]
            if count:
                output.metrics[f"{metric_key_prefix}_loss"] = total / count
        return output

    # 5. Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Only the trainer's own checkpoints also get what came from audiences.

        Call it on every process, since FSDP and DeepSpeed gather the weights here.
        """
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = _internal_call and output_dir is not None and folder.name.startswith(PREFIX_CHECKPOINT_DIR)
        with publishing.saving(self, folder, is_checkpoint=is_checkpoint):
            super().save_model(output_dir, _internal_call=True)
        if is_checkpoint and self._is_prepared and self.args.should_save:
            checkpoints.save_targets(folder, self._targets, self._plan)
            if self._joint:
                self._joint.tower.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md in the output folder. Takes the arguments of `Trainer.create_model_card`."""
        if self.args.world_size == 1:  # several processes must evaluate together, which `push_to_hub` has them do
            evaluate_for_card(self)
        if self.is_world_process_zero():
            model_card(self, *args, **kwargs).save(Path(self.args.output_dir) / "README.md")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Upload the classifier, its tokenizer and its card. Takes the arguments of `Trainer.push_to_hub`.

        Call it on every process: all of them save, and only then does the first one talk to the Hub.
        """
        job = publishing.push(self, commit_message, token, revision, private, kwargs)
        return job.result() if job and blocking else job

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            publishing.open_repository(self, token, private)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Private, but `Trainer`'s uploads the output folder and the optimizer's state, and passes no public hook."""
        publishing.push_checkpoint(self, Path(checkpoint_folder))
