"""A `Trainer` that also learns from who shared each article.

`prepare` works out all that the audiences teach, once and before the first step. From then on `Trainer` trains the
plain classifier, and `compute_loss` looks up each batch's targets.
"""

import inspect
import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import broadcast, recursively_apply
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, EvalPrediction, TrainOutput

from audience_reg import processes
from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import PROBLEM_TYPES, SINGLE_LABEL, Task, is_labelled
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models import sentence_encoders
from audience_reg.models.adapters import complete_adapter
from audience_reg.models.last_layer import StandardisedHead, TargetScale
from audience_reg.models.pooling import backbone_of, without_adapter
from audience_reg.models.recipes import WholeUpdate, recipe_for
from audience_reg.parallel import hidden_progress
from audience_reg.training import checkpoints, compat, rows
from audience_reg.training.arguments import OWN_FIELDS, AudienceTrainingArguments, with_values
from audience_reg.training.collator import FROM_TRAINER, AudienceCollator
from audience_reg.training.head import finishing, output_map
from audience_reg.training.head.probe import HeadStart
from audience_reg.training.hub.model_card import model_card
from audience_reg.training.hub.publishing import Publisher
from audience_reg.training.hub.seen import SeenRows
from audience_reg.training.loss import AudienceLoss, LabelLoss, Loss
from audience_reg.training.plan import Plan, make_plan
from audience_reg.training.rows import Batch, Batcher, Collate, RowSource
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

IS_EVALUATION = re.compile("eval_.*runtime").fullmatch  # of the keys of an entry in the log


@dataclass
class Prepared:
    """What one call of `train` learns from.

    Attributes:
        scale: That of a regression which trains on standardised targets.
        summary: What was found and what is used, in sentences.
        made_for: All that it depends on, to tell whether it still holds. None once it has been trained on.
    """

    training_set: TrainingSet
    plan: Plan
    targets: Targets
    head_start: HeadStart
    scale: TargetScale | None
    loss: Loss
    summary: list[str]
    made_for: list[object] | None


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
    data_collator: Collate
    push_in_progress: Any = None
    also_published: Sequence[Path] = ()  # files that belong to the model, though `save_model` does not write them
    outdated_logs = 0  # so many entries of the log are of earlier weights, and the card leaves them out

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
        self.seen = SeenRows()  # so that `score` can leave out what the model has seen
        self._publisher = Publisher(self)
        self._prepared: Prepared | None = None
        self._joint: JointTraining | None = None
        self._resume_from: Path | None = None
        self._standardised: StandardisedHead | None = None  # while a regression trains
        self._evaluated: list[Tensor] = []  # each evaluated row's loss, and whether it has a label
        self._begin: Callable[[], None] | None = None  # what `train` has still to do before its first step
        self._quiet = quiet
        self._only_pads = data_collator is None or type(data_collator) is DataCollatorWithPadding
        self._was_trained = getattr(model, "_is_accelerate_prepared", False)  # as any `Trainer` has accelerate do

        args = args or AudienceTrainingArguments("tmp_trainer")
        args = with_values(args, **getattr(data_collator, "chosen_settings", {}))
        batch_size = args.per_device_train_batch_size
        if isinstance(batch_size, WholeUpdate) and not args.deepspeed:  # DeepSpeed has copied it into its config by now
            batches = args.world_size * max(args.n_gpu, 1) * args.gradient_accumulation_steps
            args = with_values(args, per_device_train_batch_size=batch_size.per_batch(batches))
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        self.add_callback(compat.EpochToSampler)

        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if data_collator is None:
            self.data_collator = AudienceCollator(tokenizer, article_collator=self.data_collator)
        elif isinstance(data_collator, AudienceCollator):
            users = data_collator.users if users is None else users
            user_tokenizer = user_tokenizer or data_collator.user_tokenizer
        self._shares = shares
        self._users = [
            as_users(one) for one in (users if isinstance(users, list | tuple) else [users]) if one is not None
        ]
        self._encoders = Encoders(tokenizer, user_encoder, user_tokenizer, text_encoder, class_descriptions)
        self._audience_loss = audience_loss

    # What it found

    @property
    def teacher(self) -> AudienceTeacher | None:
        """The teacher that was fitted, or None."""
        return self._prepared.targets.teacher if self._prepared else None

    @property
    def audience_summary(self) -> list[str]:
        """What the trainer found and what it uses, in sentences. It names no user."""
        return self._prepared.summary if self._prepared else []

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weights in use, by their arguments' names, with 0 for a term that is off. Empty until `prepare`."""
        return self._prepared.plan.weights if self._prepared else {}

    @property
    def user_encoder(self) -> nn.Module | None:
        """The user encoder that is being trained; None before training, and where users' vectors are fixed."""
        return self._joint.user_encoder if self._joint else None

    @property
    def is_label_free(self) -> bool:
        """Whether there was no label to learn from, so that the cosine losses alone tune an encoder."""
        return self._prepared is not None and self._prepared.training_set.is_label_free

    @property
    def uses_unlabelled_rows(self) -> bool:
        """Whether any loss reads the unlabelled rows. False until `prepare`."""
        return self._prepared is not None and self._prepared.plan.uses_unlabelled_rows

    # Before the first step

    def prepare(self) -> None:
        """Check the rows, fit the teacher, place the users and settle the loss weights. No weight of the model moves.

        `train` calls this. Call it yourself to see `audience_summary`, `teacher` and `loss_weights` first; `train` then
        reuses the work, unless `model_init` gives it a new model.
        """
        args = with_values(self.args)  # a search may have changed them
        dataset = rows.as_dataset(self.train_dataset)
        training_set = TrainingSet(
            dataset, self.model, self._encoders.tokenizer, args, has_shares=self._shares is not None
        )
        if self.compute_loss_func:
            training_set.check_one_output(self.model)
        resumed = checkpoints.Resumed(self._resume_from) if self._resume_from else None
        plan = make_plan(
            args,
            self.model,
            training_set,
            resumed.choices(args, recipe_for(self.model), training_set) if resumed else {},
            is_joint=self._joint is not None or checkpoints.trains_jointly(args, self._resume_from),
            is_sharded=compat.is_sharded(self),
            has_own_loss=self.compute_loss_func is not None,
            has_own_audience_loss=self._audience_loss is not None,
            has_user_encoder=self._encoders.user_encoder is not None,
        )
        if not plan.is_sharded:
            self._copy_first_model()
        reader = self._reader(training_set.dataset, plan.task)

        with (
            hidden_progress(args.disable_tqdm),
            processes.together(args.world_size > 1),
            compat.loading_whole_models(),
            torch.random.fork_rng([args.device] if args.device.type == "cuda" else []),  # dropout stays as without
        ):
            targets = Targets(training_set.pseudo_labels)
            if plan.fits_teacher or plan.makes_audience_vectors or plan.is_joint:
                audiences = gather_audiences(training_set, self._shares, self._users, plan)
            if plan.fits_teacher or plan.makes_audience_vectors:
                targets = self._reuse_or_build_targets(training_set, audiences, plan, reader, resumed)
            if plan.makes_audience_vectors and targets.vectors is None:
                plan = plan.with_cosine_weight(0)
            if plan.is_joint:
                from audience_reg.training.joint import JointTraining

                joint = self._joint or JointTraining(self, self._audience_loss)
                joint.read(training_set, audiences, plan, self._encoders, reader, self._resume_from)
                self._joint = joint
            plan, head_start = finishing.choose_start(
                training_set, targets, plan, reader, was_trained=self._was_trained
            )

        summary = [*targets.summary, *filter(None, [head_start.remark])]
        if training_set.is_label_free:
            summary.append("No article has a label, so the cosine losses alone tune the encoder, and no head is saved.")
        if summary != self.audience_summary:
            self._say("\n".join(summary))
        scale = finishing.target_scale(training_set, plan, reader)
        loss = Loss(plan, targets, self.model, self._label_loss(plan.task), scale, self._audience_loss, self._joint)
        self._prepared = Prepared(
            training_set, plan, targets, head_start, scale, loss, summary, self._inputs_of_prepare()
        )

    def _inputs_of_prepare(self) -> list[object]:
        """Of the kinds of data set, only a `Dataset` cannot have been edited in place."""
        dataset = self.train_dataset if isinstance(self.train_dataset, Dataset) else object()
        names = (*OWN_FIELDS, "seed", "max_steps", "num_train_epochs", "learning_rate", "label_smoothing_factor")
        weights = [
            (weight._version, weight.requires_grad) for weight in self.model.parameters()
        ]  # torch counts changes
        settings = [getattr(self.args, name) for name in names]
        return [dataset, self.model, self.compute_loss_func, self._resume_from, settings, weights]

    def _copy_first_model(self) -> None:
        """Give every process the first one's weights, as training will. Without a seed, their new layers differ."""
        if self.is_deepspeed_enabled:  # its first two stages leave the model on the CPU until later
            self.model.to(self.args.device)
        if self.args.world_size > 1:
            broadcast([weight.data for weight in self.model.parameters()])

    def _reuse_or_build_targets(
        self,
        training_set: TrainingSet,
        audiences: AudienceData,
        plan: Plan,
        reader: RowReader,
        resumed: checkpoints.Resumed | None,
    ) -> Targets:
        """Those of the previous run or of the checkpoint, if they were made for these rows. Otherwise new ones."""
        key = checkpoints.targets_key(training_set, audiences, plan)
        if self._prepared and self._prepared.targets.key == key and training_set.pseudo_labels is None:
            return self._prepared.targets
        # The checkpoint may be on one machine only.
        stored = resumed and processes.once(lambda: resumed.targets(key, training_set, audiences, plan))
        return replace(stored or build_targets(training_set, audiences, plan, self._encoders, reader), key=key)

    def _say(self, text: str) -> None:
        if self._quiet or not text or not self.is_world_process_zero():
            return
        if logger.isEnabledFor(logging.INFO):
            logger.info(text)
        else:
            print(text, file=sys.stderr)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """A new model starts afresh: it may be another backbone, which gives the teacher another view."""
        self._joint = None
        self._prepared = None
        self._was_trained = False
        self.seen = SeenRows()
        return super().call_model_init(trial)

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`. A new run first moves earlier checkpoints in its `output_dir` into a subfolder."""
        self._resume_from = checkpoints.checkpoint_to_resume(self.args.output_dir, resume_from_checkpoint)
        self._begin = partial(self._before_first_step, is_new_run=self._resume_from is None and trial is None)
        length = self.args.num_train_epochs, self.args.max_steps
        self.outdated_logs = 0
        self.card_facts.pop("calibration", None)
        finish = _AtTrainEnd(self._after_last_step)
        self.callback_handler.callbacks.insert(0, finish)  # so that the caller's callbacks get the finished model
        try:
            result = super().train(self._resume_from and str(self._resume_from), trial, *args, **kwargs)
        finally:
            self.remove_callback(finish)
            self._restore_unit()  # also after an interruption
            self._resume_from = self._begin = None
            if self._prepared and not self._prepared.plan.takes_steps:
                self.args.num_train_epochs, self.args.max_steps = length
            if self._prepared:
                self._prepared.made_for = None
        self.outdated_logs = len(self.state.log_history)
        return result

    def get_train_dataloader(self) -> DataLoader:
        """The loader of numbered rows. `Trainer.train` asks for it once the model is final, so it prepares here."""
        is_retry = self.is_in_train and self._begin is None  # `Trainer` starts again with a smaller batch
        is_prepared = self._prepared and (is_retry or self._prepared.made_for == self._inputs_of_prepare())
        if self.train_dataset is not None and not is_prepared:
            self.prepare()
        if self._joint and self.is_in_train:
            self._joint.wrap()
        if self._begin:
            self._begin()
            self._begin = None
        return super().get_train_dataloader()

    def _before_first_step(self, *, is_new_run: bool) -> None:
        run = self._run
        self._was_trained = True
        self.seen.note_start(self.model)
        self.seen.note(run.training_set.column)
        if self.args.load_best_model_at_end:
            self.seen.note_dataset(self.eval_dataset)
        if is_new_run and self.args.save_strategy != "no":
            with self.args.main_process_first(local=self.args.save_on_each_node):
                if self.args.should_save:
                    checkpoints.set_aside_earlier_run(self.args.output_dir)
        if not run.plan.takes_steps:
            self.args.num_train_epochs, self.args.max_steps = 0, -1
        compat.leave_scaling_to_us(self)
        compat.shard_embeddings_once(self)
        compat.keep_names_of_layer_norms(self.model)
        if hasattr(self.model, "config") and not run.training_set.is_label_free:
            self.model.config.problem_type = PROBLEM_TYPES[run.plan.task.kind]
        reader = self._reader(run.training_set.dataset, run.plan.task)
        is_resumed = self._resume_from is not None
        self._standardised = finishing.begin_head(
            run.training_set, run.plan, reader, run.head_start, run.scale, is_resumed=is_resumed
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._joint is None:
            return super().create_optimizer(*args, **kwargs)
        with compat.swapped(self, "model", self._joint):
            optimizer = super().create_optimizer()
        self._joint.add_weights_to(optimizer)
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """The batches of one update, and what each term of the loss divides by on all processes."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        if rows.ROW_NUMBER not in batches[0]:
            raise InputError("`get_train_dataloader` sets up the audiences, so an override must call the original.")
        counts = torch.from_numpy(sum(map(self._run.loss.count, batches))).to(device, non_blocking=True)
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
        is_training_batch = rows.ROW_NUMBER in inputs
        if is_training_batch:
            loss, output = self._run.loss(model, inputs, num_items_in_batch)
        else:
            labels = inputs.get("labels")
            known = np.zeros(1, bool) if labels is None else rows.has_label(labels)
            label_loss = self._label_loss(self._task([] if labels is None else labels))
            output = model(**label_loss.model_inputs(inputs, known))
            count = max(int(known.sum()), 1)
            loss = label_loss(output, labels, known, torch.tensor(count)).to(self.args.device) / count
        return (loss, output) if return_outputs else loss

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Labels keep their precision, where DeepSpeed would have them in that of the model."""
        prepared = super()._prepare_inputs(inputs)
        if isinstance(inputs.get("labels"), Tensor):
            prepared["labels"] = inputs["labels"].to(self.args.device)
        return prepared

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the loss terms, before weighting, to each entry on training."""
        if self._prepared and ("loss" in logs or "train_loss" in logs):
            terms = self._prepared.loss.logged
            since_last_entry = terms.take(self.accelerator)
            logs |= self._joint.take_spread() if self._joint else self._prepared.targets.terms
            logs |= terms.latest if "train_loss" in logs else since_last_entry
        super().log(logs, start_time)

    # After the last step

    def _after_last_step(self) -> None:
        run = self._run
        if self._joint and self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._joint.tower.load(Path(self.state.best_model_checkpoint))
        self._restore_unit()
        reader = self._reader(run.training_set.dataset, run.plan.task)
        caution = finishing.finish_head(
            run.training_set, run.targets, run.plan, reader, run.head_start, self.state.global_step
        )
        if caution and self.is_world_process_zero():
            run.summary.append(caution)
            logger.warning(caution)

    def _restore_unit(self) -> None:
        if self._standardised:
            self._standardised.restore(self.model)
        self._standardised = None

    def calibrate(self, dataset: rows.RowSource) -> dict[str, float]:
        """Make the classifier's probabilities true, from labelled rows that it did not train on.

        The result is in the weights, so call it between `train` and `save_model`. If the labelled rows have another mix
        of classes than the unlabelled ones of `dataset`, it calibrates for the unlabelled. Rows of a sheet are
        weighted by their `sample_chance`. No decision changes, except
        by our own models on a text that is unusually short or has no known word.

        Returns:
            `log_loss_before`, `log_loss_after`, `brier_before` and `brier_after`, on these rows. Since those
            calibrated it, the figures after are a little too good.

        Example:
            >>> trainer.train()
            >>> trainer.calibrate(validation)
        """
        dataset = rows.in_fixed_order(rows.as_dataset(dataset))
        columns = rows.read_columns(dataset, [*rows.LABEL_COLUMNS, "sample_chance"])
        given = rows.labels_in(columns)
        task = task_of_model(self.model, given)
        logits = partial(self._reader(dataset, task).logits, np.arange(len(given)))
        chances = as_list(columns["sample_chance"]) if "sample_chance" in columns else None
        self.card_facts["calibration"], figures = output_map.calibrate(self.model, task.read(given), logits, chances)
        self.outdated_logs = len(self.state.log_history)
        self.seen.note_dataset(dataset, is_calibration=True)
        return figures

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the logits only: BART also returns its states, which exhaust memory over a data set."""
        scale = self._standardised and self._standardised.scale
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
        compute_metrics = self.compute_metrics and partial(_on_labelled_rows, self.compute_metrics)
        with compat.swapped(self, "compute_metrics", compute_metrics):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._evaluated:
            total, count = torch.cat(self._evaluated).float().sum(0).tolist()
            del output.metrics[f"{metric_key_prefix}_loss"]
            if count:
                output.metrics[f"{metric_key_prefix}_loss"] = total / count
        return output

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Only the trainer's own checkpoints also get what came from audiences.

        Call it on every process, since FSDP and DeepSpeed gather the weights here.
        """
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = _internal_call and output_dir is not None and folder.name.startswith(PREFIX_CHECKPOINT_DIR)
        is_encoder = self.is_label_free and not is_checkpoint
        # Tuning without labels leaves a head untrained, which would later pass for a trained one.
        drops_head = is_encoder and without_adapter(self.model) is self.model and not compat.is_sharded(self)
        with (
            compat.swapped(self, "model", backbone_of(self.model) if drops_head else self.model),
            compat.swapped(self.args, "hub_token", None),  # or `training_args.bin` would hold it
            nullcontext() if is_checkpoint else compat.saving_whole_weights(self),
        ):
            super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:
            complete_adapter(self, folder, is_checkpoint=is_checkpoint)
            if is_encoder:
                sentence_encoders.copy_settings(self.model, folder)
            elif not is_checkpoint:
                self.seen.write(folder, self._encoders.tokenizer)
            if is_checkpoint and self._prepared:
                checkpoints.save_targets(folder, self._prepared.targets, self._prepared.plan)
            if is_checkpoint and self._joint:
                self._joint.tower.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md in the output folder. Takes the arguments of `Trainer.create_model_card`."""
        if self.args.world_size == 1:  # several processes must evaluate together, which `push_to_hub` has them do
            self._evaluate_for_card()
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
        self._evaluate_for_card()
        job = self._publisher.push(commit_message, token, revision, private, kwargs)
        return job.result() if job and blocking else job

    def _evaluate_for_card(self) -> None:
        """The card describes the finished model. If only earlier weights were evaluated, evaluate again."""
        evaluations = [place for place, entry in enumerate(self.state.log_history) if any(map(IS_EVALUATION, entry))]
        is_outdated = evaluations and evaluations[-1] < self.outdated_logs
        if is_outdated and self.eval_dataset is not None and "metrics" not in self.card_facts:
            self.evaluate()

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self._publisher.open_repository(token, private)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Private, but `Trainer`'s uploads the output folder and the optimizer's state, and passes no public hook."""
        self._publisher.push_checkpoint(Path(checkpoint_folder))

    # From rows to batches

    def _get_dataloader(
        self, dataset: RowSource, description: str, batch_size: int, sampler_fn: Any = None, *args: Any, **kwargs: Any
    ) -> DataLoader:
        """Private, but the only place that every loader passes: no public hook can change its rows and its sampler."""
        workers = self.args.dataloader_num_workers
        if kwargs.get("is_training"):
            dataset, collate = self._training_rows()
            sampler_fn = partial(self._training_sampler, sampler_fn)
            if rows.is_stream(dataset) and self.uses_unlabelled_rows:
                workers = min(workers, 1)  # more would draw other rows than those that have targets
        else:
            dataset = rows.as_dataset(dataset)
            labels = rows.labels_in(rows.read_columns(dataset, rows.LABEL_COLUMNS))
            collate = self._batcher(self._task(labels))
            labelled = np.flatnonzero(is_labelled(collate.task.read(labels)))
            dataset = rows.numbered(
                dataset, collate, labelled if description == "Evaluation" and len(labelled) else None
            )
        # Dispatching would join the processes' batches, each padded to a length of its own.
        self.accelerator.dataloader_config.dispatch_batches = False
        with (
            compat.swapped(self, "data_collator", collate),
            compat.swapped(self.args, "remove_unused_columns", False),
            compat.swapped(self.args, "dataloader_num_workers", workers),
        ):
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *args, **kwargs)

    def _training_rows(self) -> tuple[RowSource, Any]:
        """The rows and their collator. Those that no loss reads are left out, unless the caller picks the rows."""
        training_set = self._run.training_set
        batcher = replace(self._batcher(training_set.task, is_training=True), scale=self._run.scale)
        if training_set.is_label_free:
            batcher = replace(batcher, drop={*batcher.drop, *rows.LABEL_COLUMNS})
        elif training_set.hides_labels:
            batcher = replace(batcher, hidden_labels=training_set.labels)
        chosen = np.flatnonzero(training_set.labelled | self.uses_unlabelled_rows | self._has_own_sampler)
        return rows.numbered(training_set.given, batcher, chosen, training_set.stream_numbers()), batcher.for_training

    def _training_sampler(self, stock: Callable[[RowSource], Sampler], chosen: RowSource) -> Sampler:
        """One that keeps labels in every batch, or else `Trainer`'s own."""
        args = self.args
        training_set = self._run.training_set
        labelled = training_set.labelled
        strategy = args.train_sampling_strategy
        has_all_rows = len(chosen) == len(labelled)
        if (
            not has_all_rows
            or labelled.all()
            or not labelled.any()
            or self._has_own_sampler
            or strategy == "sequential"
        ):
            return stock(training_set.dataset if has_all_rows else chosen)  # the caller's may have a `length` column
        if strategy not in ("random", "group_by_length"):
            raise InputError(
                f"train_sampling_strategy={strategy!r} cannot keep labels in every batch beside unlabelled rows. "
                'Use "group_by_length", which saves padding too.'
            )
        return rows.MixedSampler(
            labelled,
            self._run.plan.choices["min_labelled_share"],
            args.seed if args.data_seed is None else args.data_seed,
            lambda: int(self.state.epoch or 0),
            training_set.lengths(args.length_column_name) if strategy == "group_by_length" else None,
            args.train_batch_size * args.gradient_accumulation_steps,
        )

    def _batcher(self, task: Task, *, is_training: bool = False) -> Batcher:
        """It keeps what `remove_unused_columns` would. Padding takes no strings, and only our collator audiences."""
        model = without_adapter(self.accelerator.unwrap_model(self.model))
        read = {*inspect.signature(model.forward).parameters, *rows.LABEL_COLUMNS, *self.label_names}
        drop = {*rows.NOT_FOR_THE_MODEL, rows.ROW_NUMBER}
        if self._only_pads:
            drop |= {*rows.ID_COLUMNS, "text"} - read
        is_ours = isinstance(self.data_collator, AudienceCollator)
        if is_ours and is_training and type(self.data_collator) is not AudienceCollator:
            read |= set(rows.AUDIENCE_COLUMNS)
            drop -= read
        keep = read if self.args.remove_unused_columns else None
        return Batcher(task, self.data_collator, keep, drop, {FROM_TRAINER: True} if is_ours else {})

    def _reader(self, dataset: RowSource, task: Task) -> RowReader:
        recipe = recipe_for(self.model)
        batch_size = recipe.eval_batch_size if recipe.is_ours else self.args.per_device_eval_batch_size
        return RowReader(self.model, dataset, self._batcher(task), batch_size, self.accelerator.autocast)

    def _task(self, labels: Any) -> Task:
        return self._prepared.plan.task if self._prepared else task_of_model(self.model, labels)

    def _label_loss(self, task: Task) -> LabelLoss:
        smoothing = self.args.label_smoothing_factor if task.kind == SINGLE_LABEL else 0
        return LabelLoss(task, self.model, smoothing, self.compute_loss_func)

    @property
    def _run(self) -> Prepared:
        assert self._prepared is not None
        return self._prepared

    @property
    def _has_own_sampler(self) -> bool:
        return type(self)._get_train_sampler is not Trainer._get_train_sampler


class _AtTrainEnd(TrainerCallback):
    """Calls a function once the last step is taken and the best checkpoint is loaded."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_end(self, *_: object, **__: object) -> None:
        self._function()


def _on_labelled_rows(
    compute_metrics: Callable[..., dict[str, float]], everything: EvalPrediction, **options: bool
) -> dict[str, float]:
    """Under `batch_eval_metrics` this gets each batch's tensors, and `options` says whether it is the last."""

    def is_array(value: object) -> bool:
        return isinstance(value, np.ndarray | Tensor)

    labels = everything.label_ids  # a list of batches under `eval_do_concat_batches=False`, which is left as it is
    known = rows.has_label(torch.as_tensor(labels)) if is_array(labels) else None
    if known is None or known.all():
        return compute_metrics(everything, **options)
    if not known.any() and not options.get("compute_result"):
        return {}
    parts = (everything.predictions, labels, everything.inputs, everything.losses)
    labelled = recursively_apply(lambda values: values[known], parts, test_type=is_array)
    return compute_metrics(EvalPrediction(*labelled), **options)
