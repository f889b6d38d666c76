"""A `Trainer` that also learns from who shared each article."""

import inspect
import itertools
import logging
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from audience_reg.data.targets import is_labelled
from audience_reg.errors import InputError
from audience_reg.training import compat, rows
from audience_reg.training.arguments import JOINT, AudienceTrainingArguments, uses_audience, with_defaults, with_values
from audience_reg.training.audience_side import is_joint
from audience_reg.training.collator import NOT_FOR_THE_MODEL, TARGET, ArticleCollator, AudienceCollator, WithTargets
from audience_reg.training.hub.publishing import PublishingTrainer
from audience_reg.training.joint import Joint
from audience_reg.training.lesson import Lesson, default_weights
from audience_reg.training.objective import Objective, has_own_forward
from audience_reg.training.preparation import Preparation
from audience_reg.training.sharers import ID_COLUMNS
from audience_reg.training.targets import LABEL_COLUMNS, PROBLEM_TYPES, Task, count_targets, has_target
from audience_reg.training.teacher import AudienceTeacher
from audience_reg.training.term_log import TermLog
from audience_reg.training.text_vectors import is_pretrained
from audience_reg.training.users import AUDIENCE_COLUMNS, InlineTexts, as_users

logger = logging.getLogger(__name__)


def _checkpoints(folder: str) -> list[Path]:
    """The whole ones, oldest first. A run that is killed while it saves leaves one without its state."""
    found = (path.parent for path in Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"))
    steps = {path.name.rpartition("-")[2]: path for path in found}
    return [steps[step] for step in sorted(filter(str.isdigit, steps), key=int)]


@contextmanager
def _swapped(holder: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, previous)


class AudienceTrainer(PublishingTrainer):
    """Train any sequence classifier with its audience. `self.model` stays the plain classifier.

    Training rows hold the model's inputs and `labels`, which is None for an unlabelled row. Before the first step, the
    trainer makes user vectors and, if some rows are unlabelled, has a teacher judge them. Evaluation and prediction
    never read users.

    Takes every argument of `Trainer`, and:
        shares: A table or file with `article_id` and `user_id`, joined to the rows' `id`. Without it, the rows need
            a list of users each, as `audience_ids` or `audience_texts`.
        users: More about those users. A table with `id`, and `text` or `description`; a fitted `UserGraphEncoder`, or
            anything else with `encode(user_ids)`; or a list of both.
        user_encoder: Reads users' text. A model, folder or Hub id, or a sentence encoder with `encode(texts)`.
        user_tokenizer: The tokenizer for `user_encoder`, if it cannot be found from its name.
        text_encoder: Gives the teacher a pretrained view of the articles; of the same kinds as `user_encoder`.
            Default: the classifier's own encoder, if that is pretrained. False goes without.

    Example:
        >>> trainer = AudienceTrainer(model, args, train_dataset=train, processing_class=tokenizer, shares=log)
        >>> trainer.train()
    """

    data_collator: Any
    quiet = False  # whether to keep `audience_summary` to itself

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *trainer_args: Any,
        shares: Any = None,
        users: Any = None,
        user_encoder: Any = None,
        user_tokenizer: Any = None,
        text_encoder: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        if args is None:
            names = (f"tmp_trainer{f'-{number}' if number else ''}" for number in itertools.count())
            args = AudienceTrainingArguments(next(name for name in names if not _checkpoints(name)))
        given = trainer_args[0] if trainer_args else trainer_kwargs.get("data_collator")
        super().__init__(
            model, with_values(args, **getattr(given, "chosen_settings", {})), *trainer_args, **trainer_kwargs
        )
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if given is None:
            self.data_collator = AudienceCollator(tokenizer, article_collator=self.data_collator)
        elif isinstance(given, AudienceCollator):
            users = given.users if users is None else users
            if given.user_tokenizer is not given.tokenizer:
                user_tokenizer = user_tokenizer or given.user_tokenizer
        self.add_callback(compat.EpochToSampler)
        self._shares, self._pads_itself = shares, given is None
        self._users: list[Any] = [
            one
            for one in map(as_users, users if isinstance(users, list | tuple) else [users])
            if not isinstance(one, InlineTexts)
        ]
        self._encoders = {
            "tokenizer": tokenizer,
            "user_encoder": user_encoder,
            "user_tokenizer": user_tokenizer,
            "text_encoder": text_encoder,
        }
        self._lesson, self._joint = Lesson(), Joint(self)
        self._resume_from: Path | None = None
        self._objective: Objective | None = None
        self._evaluation: Objective | None = None
        self._own_folders: set[str] = set()
        self._eval_losses: list[Tensor] = []

    @property
    def teacher(self) -> AudienceTeacher | None:
        """The teacher that was fitted, or None."""
        return self._lesson.teacher

    @property
    def audience_summary(self) -> list[str]:
        """What the trainer found, and what it uses. It names no user."""
        return self._lesson.summary

    @property
    def user_encoder(self) -> nn.Module | None:
        """The user encoder that is being trained; None before training, and where users' vectors are fixed."""
        side = self._joint.side
        return side.encoder.backbone if side and side.encoder else None

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._joint = Joint(self)
        return super().call_model_init(trial)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = self.args.output_dir
        earlier = _checkpoints(folder)
        if resume_from_checkpoint is True:
            if not earlier:
                raise InputError(f"{folder} has no whole checkpoint to resume from. Start afresh, with train().")
            resume_from_checkpoint = str(earlier[-1])
        fresh = not resume_from_checkpoint and trial is None and folder not in self._own_folders
        if fresh and earlier and self.args.save_strategy != "no":
            raise InputError(
                f"{folder} holds checkpoints of an earlier run, which this one would overwrite. To start afresh, as "
                f"when you run a notebook's cell again, remove them first (`!rm -r {shlex.quote(str(folder))}/"
                "checkpoint-*`) or choose another output_dir. To go on, call train(resume_from_checkpoint=True)."
            )
        self._own_folders.add(folder)
        if self._joint.model is not None:
            self.model_wrapped = self.model
        self._objective, self._resume_from = None, resume_from_checkpoint and Path(resume_from_checkpoint)
        result = super().train(resume_from_checkpoint, trial, *args, **kwargs)
        if self._joint.side and self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._joint.side.load(Path(self.state.best_model_checkpoint))
        return result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Only the trainer's own checkpoints also get what came from audiences."""
        super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or "")
        if _internal_call and folder.name.startswith(PREFIX_CHECKPOINT_DIR) and self.args.should_save:
            self._lesson.save(folder)
            if self._joint.side:
                self._joint.side.save(folder)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._joint.model is None:
            return super().create_optimizer(*args, **kwargs)
        with _swapped(self, "model", self._joint.model):
            self._joint.complete(optimizer := super().create_optimizer())
        return optimizer

    # Data

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Private, but the only place that every loader passes: no public hook can change its rows and its sampler."""
        dataset = rows.as_dataset(dataset)
        if description == "Training":
            dataset, collate, sampler_fn = self._for_training(dataset, sampler_fn)
        else:
            dataset, collate = self._for_evaluation(dataset, description), self.data_collator
            collate = collate if isinstance(collate, AudienceCollator) else ArticleCollator(collate)
        # Dispatching would join the processes' batches, each padded to a length of its own.
        self.accelerator.dataloader_config.dispatch_batches = False
        with _swapped(self, "data_collator", collate), _swapped(self.args, "remove_unused_columns", False):
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *args, **kwargs)

    def _preparer(self, task: Task, drop: Iterable[str]) -> rows.Preparer:
        """It passes on what `remove_unused_columns` leaves, and what the audience losses need."""
        model = self.accelerator.unwrap_model(self.model)
        forward = (model.get_base_model() if hasattr(model, "get_base_model") else model).forward
        read = {*inspect.signature(forward).parameters, *LABEL_COLUMNS, *self.label_names, *NOT_FOR_THE_MODEL}
        ours = {*ID_COLUMNS, "text"} - read if self._pads_itself else set()
        return rows.Preparer(task, read if self.args.remove_unused_columns else None, {*drop, *ours})

    def _for_evaluation(self, dataset: Any, description: str) -> Any:
        labels = rows.labels_in(rows.read_columns(dataset, LABEL_COLUMNS)) or []
        task = self._objective.task if self._objective else Task.of(self.model, labels)
        labelled = is_labelled(task.read(labels))
        chosen = np.flatnonzero(labelled) if description == "Evaluation" and labelled.any() else None
        self._evaluation = Objective(self.args, task, partly_labelled=not labelled.all() or rows.is_stream(dataset))
        return rows.prepared(dataset, self._preparer(task, NOT_FOR_THE_MODEL), chosen)

    def _for_training(self, dataset: Any, stock_sampler: Any) -> tuple[Any, Any, Any]:
        """Check the training set, work out what audiences teach, and return its rows, collator and sampler."""
        args, checkpoint = with_values(self.args), self._resume_from or None  # a search may have changed them
        compat.leave_scaling_to_us(self)
        prepared = Preparation(self, dataset, self._shares, self._users, self._encoders)
        prepared.check_sources()
        if hasattr(self.model, "config"):
            self.model.config.problem_type = PROBLEM_TYPES[prepared.task.kind]
        joint = is_joint(checkpoint) or self._joint.model is not None  # as when a smaller batch size is tried
        joint |= args.freeze_user_encoder is False and uses_audience(args)
        lesson = prepared.lesson(self._lesson, checkpoint, joint=joint)
        if lesson.summary != self._lesson.summary and self.is_world_process_zero() and not self.quiet:
            text = "\n".join(lesson.summary)
            logger.info(text) if logger.isEnabledFor(logging.INFO) else print(text, file=sys.stderr)
        self._lesson = lesson
        taught = (lesson.judgements is not None or prepared.judged) and args.teacher_weight > 0
        weights = default_weights(prepared.labelled, pretrained=is_pretrained(self.model), taught=taught)
        args = with_defaults(args, JOINT if joint else weights)
        pulled = joint or (lesson.targets is not None and args.article_user_weight > 0)
        if not (args.prediction_weight or taught or pulled):
            raise InputError("Every loss weight is 0, so nothing would be learned.")
        partly = not prepared.labelled.all() or rows.is_stream(dataset)
        self._objective = Objective(args, prepared.task, partly, TermLog(lesson.terms), has_own_forward(self.model))

        collator = self.data_collator
        if not isinstance(collator, AudienceCollator):
            collator = AudienceCollator(self._encoders["tokenizer"], article_collator=collator)
        # A subclass of the collator is called with the audiences, whether or not it needs them.
        unread = set() if type(collator) is not AudienceCollator else set(AUDIENCE_COLUMNS)
        prepare = self._preparer(prepared.task, unread)
        added = {"teacher_probs": lesson.judgements, TARGET: lesson.targets}
        prepare.added = prepared.hidden | {name: values for name, values in added.items() if values is not None}
        if joint:
            articles = self._preparer(prepared.task, NOT_FOR_THE_MODEL)
            example = collator.articles(articles([rows.first_row(dataset)], [None]))
            side, columns = self._joint.set_up(args, prepared, example, checkpoint)
            prepare.added |= columns
            prepare.drop, prepare.fixed = prepare.drop - {side.users.column}, side.encoder is None
            collator = side.collator(collator, args.device)
        collator, self._resume_from = WithTargets(collator), None

        if rows.is_stream(dataset):
            prepare.numbers = prepared.stream_numbers() if prepare.added else {}
            return rows.prepared(dataset, prepare), collator, None
        if partly and not (taught or pulled):  # the unlabelled rows have nothing to teach
            return rows.prepared(dataset, prepare, np.flatnonzero(prepared.labelled)), collator, stock_sampler
        if not partly or not prepared.labelled.any() or args.train_sampling_strategy == "sequential":
            return rows.prepared(dataset, prepare), collator, lambda _: stock_sampler(dataset)
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = rows.MixedSampler(
            prepared.labelled, args.min_labelled_share, seed, lambda: int(self.state.epoch or 0)
        )
        return rows.prepared(dataset, prepare), collator, lambda _: sampler

    # The loss

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The batches of one update, with its numbers of articles, labels and judgements on all processes."""
        if self._objective is None:
            raise InputError("`get_train_dataloader` sets up the audiences, so an override must call the original.")
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        return batches, self.accelerator.reduce(sum(count_targets(batch).to(device) for batch in batches), "sum")

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._loss_was_ours = False
        loss = super().training_step(model, inputs, num_items_in_batch)
        if not self._loss_was_ours:
            raise InputError(
                "This `compute_loss` calls the model itself, so it would train without the audience losses and their "
                "scaling. Pass your loss on labels as `compute_loss_func=`, or call `super().compute_loss`."
            )
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the update's mean loss. In evaluation: the unweighted mean over its labels."""
        self._loss_was_ours, inputs = True, dict(inputs)
        counts, processes = count_targets(inputs), 1
        if self._objective and (model.training or "audience" in inputs):
            if isinstance(num_items_in_batch, Tensor) and num_items_in_batch.shape == counts.shape:
                counts, processes = num_items_in_batch, self.accelerator.num_processes
            classifier = self._joint.model or self.model
            model = classifier if model is self.model else model
            loss, output = self._objective(model, classifier, inputs, counts, processes, self.compute_loss_func)
        else:
            inputs.pop("teacher_probs", None)
            objective = self._evaluation or Objective(self.args, Task.of(self.model, inputs.get("labels", [])))
            loss, output = objective.on_labels(model, inputs, counts[1], self.compute_loss_func)
            loss = loss / counts[1].clamp(min=1).to(loss.device)
        loss = loss.to(self.args.device)
        return (loss, output) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the logits only: BART also returns its states, which exhaust memory over a data set."""
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and "labels" in inputs:
            known = has_target(inputs["labels"]).to(loss.device)
            self._eval_losses.append(self.accelerator.gather_for_metrics(torch.stack([loss * known, known], 1)))
        return loss, logits[0] if isinstance(logits, tuple) else logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is the mean over labelled rows. Without any, there is none."""
        self._eval_losses = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_losses:
            total, count = torch.cat(self._eval_losses).float().sum(0).tolist()
            del output.metrics[f"{metric_key_prefix}_loss"]
            output.metrics.update({f"{metric_key_prefix}_loss": total / count} if count else {})
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._objective and ("loss" in logs or "train_loss" in logs):
            terms = self._objective.terms
            taken = terms.take(self.accelerator)
            logs.update(terms.latest if "train_loss" in logs else taken)
        super().log(logs, start_time)
