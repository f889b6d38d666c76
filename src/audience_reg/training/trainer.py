"""A `Trainer` that also learns from who shared each article."""

import copy
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from audience_reg.errors import InputError
from audience_reg.training import rows
from audience_reg.training.arguments import (
    USE_DDP,
    AudienceTrainingArguments,
    check_arguments,
    uses_audience,
    with_audience_defaults,
)
from audience_reg.training.audience_side import AudienceSide, JointModel, choose_users
from audience_reg.training.collator import (
    LABEL_COLUMNS,
    NOT_FOR_THE_MODEL,
    ArticleCollator,
    AudienceCollator,
    Collate,
    is_unlabelled,
)
from audience_reg.training.hub.publishing import PublishingTrainer
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.targets import check_targets, count_targets, label_loss, teacher_loss
from audience_reg.training.term_log import TermLog
from audience_reg.training.users import as_users, require_column


def _has_checkpoints(folder: str) -> bool:
    return any(Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*"))


class AudienceTrainer(PublishingTrainer):
    """Train any sequence classifier with its audience. `self.model` stays the plain classifier.

    Training rows hold the model's inputs, `labels` (None or negative for an unlabelled row), `audience_texts` or
    `audience_ids`, and optionally `teacher_probs`. Evaluation and prediction never read users.

    Takes every argument of `Trainer`, and:
        users: For rows with `audience_ids`. A table with `id`, and `text` or `description`; or a fitted
            `UserGraphEncoder`, or anything else with `encode(user_ids)`.
        user_encoder: Replaces the default, a copy of the classifier's backbone. A model, folder or Hub id; or a
            sentence encoder with `encode(texts)`, which is never trained.
        user_tokenizer: The tokenizer for `user_encoder`, if it cannot be found from its name.
    """

    loss_is_scaled_for_ga = True
    data_collator: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *trainer_args: Any,
        users: Any = None,
        user_encoder: Any = None,
        user_tokenizer: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        if args is None:
            names = (f"tmp_trainer{f'-{number}' if number else ''}" for number in itertools.count())
            args = AudienceTrainingArguments(next(name for name in names if not _has_checkpoints(name)))
        args = with_audience_defaults(args)
        # Dispatching cuts every tensor of a batch by rows, and users are not laid out by article.
        args.accelerator_config.dispatch_batches = False
        if (
            args.world_size > 1
            and uses_audience(args)
            and (args.ddp_find_unused_parameters is False or args.ddp_static_graph)
        ):
            raise InputError(
                "A process whose batch has no users would hang with ddp_find_unused_parameters=False or "
                "ddp_static_graph=True. Leave both unset."
            )
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True
        super().__init__(model, args, *trainer_args, **trainer_kwargs)
        if args.n_gpu > 1:
            raise InputError(
                f"One process sees {args.n_gpu} GPUs, and AudienceTrainer does not support DataParallel. {USE_DDP} "
                "(or choose one GPU with CUDA_VISIBLE_DEVICES=0)."
            )
        self._tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        given = trainer_args[0] if trainer_args else trainer_kwargs.get("data_collator")
        if given is None:
            self.data_collator = AudienceCollator(self._tokenizer, article_collator=self.data_collator)
        elif isinstance(given, AudienceCollator):
            users = given.users if users is None else users
            if given.user_tokenizer is not given.tokenizer:
                user_tokenizer = user_tokenizer or given.user_tokenizer
            for name, value in given.chosen_settings.items():
                setattr(args, name, value)
        self._users, self._user_encoder, self._user_tokenizer = as_users(users), user_encoder, user_tokenizer
        self._side: AudienceSide | None = None
        self._joint: JointModel | None = None
        self._resume_from: Path | None = None
        self._own_folders: set[str] = set()
        self._terms = TermLog()

    @property
    def user_encoder(self) -> nn.Module | None:
        """The user encoder that is being trained; None before training, and where users' vectors are fixed."""
        return self._side.encoder.backbone if self._side and self._side.encoder else None

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._side = self._joint = None
        return super().call_model_init(trial)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = self._get_output_dir(trial)
        fresh = not resume_from_checkpoint and folder not in self._own_folders
        if fresh and self.args.save_strategy != "no" and _has_checkpoints(folder):
            raise InputError(
                f"{folder} holds checkpoints of an earlier run, which this one would overwrite. Choose another "
                "output_dir, remove them, or go on from them with train(resume_from_checkpoint=True)."
            )
        self._own_folders.add(folder)
        self.model_wrapped, self._terms, self._resume_from = self.model, TermLog(), None
        return super().train(resume_from_checkpoint, trial, *args, **kwargs)

    # Data

    def get_train_dataloader(self) -> Any:
        """Check the training set, and set up the audience side for it."""
        args, dataset = self.args, self.train_dataset
        if dataset is None:
            raise InputError("Training needs a `train_dataset`.")
        check_arguments(args)  # a search may have changed them
        first = rows.first_row(dataset)
        names = [name for name in (*LABEL_COLUMNS, "teacher_probs") if name in first]
        if uses_audience(args):
            require_column(self._users, first)
            names.append(self._users.column)
        columns = rows.read_columns(dataset, names)
        labelled = check_targets(columns, self.model.config.num_labels, args, whole=not rows.is_stream(dataset))

        articles = self._get_collator_with_removed_columns(self.data_collator)
        keep = sums = None
        if uses_audience(args):
            chosen = choose_users(self._users, columns[self._users.column], args.audience_size)
            side = self._set_up_side(chosen, articles([first]))
            if not rows.is_stream(dataset):
                sums = side.sum_all(chosen, self.is_local_process_zero() and not args.disable_tqdm)
            keep = self._users.column if sums is None else None
            self._train_collator = side.collator(articles, args.device)
        else:
            self._side, self._train_collator = None, articles
        self._joint = JointModel(self.model, self._side, args.article_pooling)

        if rows.is_stream(dataset):
            prepared: Any = (rows.SizedStreamedRows if has_length(dataset) else rows.StreamedRows)(dataset, keep)
        else:
            prepared = rows.IndexedRows(dataset, keep, sums)
        return self._get_dataloader(
            prepared, "Training", self._train_batch_size, lambda _: self._sampler(labelled), is_training=True
        )

    def _sampler(self, labelled: np.ndarray) -> Any:
        args = self.args
        if labelled.all() or not labelled.any() or args.train_sampling_strategy == "sequential":
            return self._get_train_sampler(self.train_dataset)
        seed = args.seed if args.data_seed is None else args.data_seed
        return rows.MixedSampler(labelled, args.min_labelled_share, seed, lambda: int(self.state.epoch or 0))

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Collate:
        if description == "Training":
            return self._train_collator
        return ArticleCollator(super()._get_collator_with_removed_columns(data_collator, description))

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        """Reached only by evaluation sets, which lose their users whatever `remove_unused_columns` says."""
        dataset = dataset.remove_columns([name for name in NOT_FOR_THE_MODEL if name in dataset.column_names])
        for name in set(LABEL_COLUMNS) & set(dataset.column_names) if description == "Evaluation" else ():
            labelled = [not is_unlabelled(label) for label in rows.read_columns(dataset, [name])[name]]
            if any(labelled) and not all(labelled):  # unlabelled rows would count as a loss of 0
                dataset = dataset.select(np.flatnonzero(labelled))
        return super()._remove_unused_columns(dataset, description)

    # The user encoder

    def _set_up_side(self, chosen: list[list[Any]], example: Mapping[str, Any]) -> AudienceSide:
        args = self.args
        if self._side is None:
            inputs = {name: value for name, value in example.items() if name not in ("labels", "teacher_probs")}
            encoder = self._user_encoder
            if self.model_init and isinstance(encoder, nn.Module) and not args.freeze_user_encoder:
                encoder = copy.deepcopy(encoder)  # every trial starts from the same weights
            # Its own random numbers: every process builds the same side, and the classifier's dropout is as without.
            with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
                torch.manual_seed(args.seed + 1)
                with torch.no_grad():
                    _, vectors = classify_and_pool(self.model.eval(), self._prepare_inputs(inputs), "mean")
                self._side = AudienceSide(
                    args,
                    self.model,
                    self._tokenizer,
                    users=self._users,
                    chosen=chosen,
                    user_encoder=encoder,
                    user_tokenizer=self._user_tokenizer,
                    article_width=vectors.shape[-1],
                    checkpoint=self._resume_from,
                )
        if self._resume_from:
            self._side.load(self._resume_from)
            self._resume_from = None
        if self._side.encoder and (args.activation_checkpointing or self.model.is_activation_checkpointing):
            self._side.encoder.save_memory()
        return self._side

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        return super().create_optimizer(self._joint if model is None else model)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._joint is None:
            raise InputError("`get_train_dataloader` sets up the audiences, so an override must call the original.")
        self.create_optimizer()
        if self._side is not None:
            # An optimizer made by the caller lacks these. A new group would not fit the caller's scheduler.
            held = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
            lacking = [weight for weight in self._side.parameters() if weight.requires_grad and id(weight) not in held]
            self.optimizer.param_groups[0]["params"].extend(lacking)
        self.accelerator.prepare_model(self.model, evaluation_mode=True)  # or evaluation would run without autocast
        self.model_wrapped = self.accelerator.prepare_model(self._joint)
        return super()._prepare_for_training(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Only the trainer's own checkpoints also get the user encoder."""
        super().save_model(output_dir, _internal_call)
        is_checkpoint = _internal_call and output_dir and Path(output_dir).name.startswith(PREFIX_CHECKPOINT_DIR)
        if is_checkpoint and self._side is not None and self.args.should_save:
            self._side.save(Path(str(output_dir)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._resume_from = Path(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        super()._load_best_model()
        if self._side is not None:
            self._side.load(Path(self.state.best_model_checkpoint))

    # The loss

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The batches of one update, with its numbers of articles, labels and teacher's targets on all processes."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        return batches, self.accelerator.reduce(sum(count_targets(batch).to(device) for batch in batches), "sum")

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the update's mean loss. In evaluation: the unweighted loss on labels."""
        args, inputs = self.args, dict(inputs)
        here = count_targets(inputs)
        training = model.training or "audience" in inputs
        if training and isinstance(num_items_in_batch, Tensor) and num_items_in_batch.shape == here.shape:
            counts, processes = num_items_in_batch, self.accelerator.num_processes
        else:
            counts, processes = here, 1
        articles, labelled, taught = counts.clamp(min=1) / processes  # the processes' gradients are averaged

        targets = inputs.pop("teacher_probs", None)
        labels = inputs.get("labels")
        if self.compute_loss_func or self.label_smoother:
            inputs.pop("labels", None)
        if model is self.model:
            model = JointModel(model, self._side, args.article_pooling)
        output, audience = model(**inputs, with_audience=True)

        if self.compute_loss_func:
            on_labels = self.compute_loss_func(output, labels, num_items_in_batch=counts[1].clamp(min=1))
            on_labels = on_labels * counts[1]
        else:
            on_labels = label_loss(output, labels, here[1], args.label_smoothing_factor if self.label_smoother else 0)
        if not training:
            return (on_labels / labelled, output) if return_outputs else on_labels / labelled

        self._terms.add("prediction_loss", on_labels, here[1])
        loss = args.prediction_weight * on_labels / labelled
        if targets is not None:
            on_targets = teacher_loss(output, targets)
            self._terms.add("teacher_loss", on_targets, here[2])
            loss = loss + args.teacher_weight * on_targets / taught
        if audience is not None:
            article_user, user_user = audience[0].sum(), audience[1].sum()
            self._terms.add("article_user_loss", article_user, here[0])
            self._terms.add("user_user_loss", user_user, here[0])
            self._terms.add_users(*audience[2:])
            loss = loss + (args.article_user_weight * article_user + args.user_user_weight * user_user) / articles
        return (loss, output) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the logits only: BART also returns its states, which exhaust memory over a data set."""
        inputs = {name: value for name, value in inputs.items() if name != "teacher_probs"}
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        return loss, logits[0] if isinstance(logits, tuple) else logits, labels

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._terms.take(self.accelerator))
        super().log(logs, start_time)
