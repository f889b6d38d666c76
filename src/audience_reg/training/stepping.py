"""What `AudienceTrainer` does with one batch, in training and in evaluation."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput

from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.training import loaders, rows
from audience_reg.training.collator import (
    NOT_FOR_THE_MODEL,
    ArticleCollator,
    AudienceCollator,
    Collate,
)
from audience_reg.training.head import TargetScale
from audience_reg.training.hub.publishing import PublishingTrainer
from audience_reg.training.label_losses import (
    LABEL_COLUMNS,
    Batch,
    Counts,
    LabelLoss,
    count_targets,
    has_target,
    task_of_model,
)
from audience_reg.training.objective import Objective


class SteppingTrainer(PublishingTrainer):
    """A `Trainer` whose training loss is an `Objective`, and which evaluates on rows that may have no label."""

    data_collator: Collate
    _has_own_padding: bool
    _evaluation_terms: list[Tensor]
    _evaluation_loss: LabelLoss | None = None
    _objective: Objective | None = None
    _scale: TargetScale | None = None  # of the model's outputs, while a regression trains

    def _columns(self) -> loaders.ColumnFilter:
        model = self.accelerator.unwrap_model(self.model)
        return loaders.ColumnFilter.of(model, self.args, self.label_names, own_padding=self._has_own_padding)

    def _evaluation_parts(self, dataset: rows.RowSource, *, labelled_only: bool) -> tuple[rows.RowSource, Collate]:
        labels = rows.labels_in(rows.read_columns(dataset, LABEL_COLUMNS)) or []
        task = self._objective.label_loss.task if self._objective else task_of_model(self.model, labels)
        labelled = is_labelled(task.read(labels))
        partly_labelled = rows.is_stream(dataset) or not labelled.all()
        self._evaluation_loss = LabelLoss(task, self.args.label_smoothing_factor, partly_labelled)

        chosen = np.flatnonzero(labelled) if labelled_only and labelled.any() else None
        transform = self._columns().transform(task, None, NOT_FOR_THE_MODEL)
        collate = self.data_collator
        if not isinstance(collate, AudienceCollator):
            collate = ArticleCollator(collate)
        return rows.transformed(dataset, transform, chosen), collate

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """The batches of one update, with its numbers of articles, labels and pseudo-labels on all processes."""
        if self._objective is None:
            raise InputError("`get_train_dataloader` sets up the audiences, so an override must call the original.")
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        counts = sum(count_targets(batch).to(device) for batch in batches)
        return batches, self.accelerator.reduce(counts, "sum")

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
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Any]:
        """This batch's part of the update's mean loss. In evaluation: the unweighted mean over its labels."""
        self._loss_was_ours = True
        counts = count_targets(inputs)
        if self._objective and (model.training or "audience" in inputs):
            processes = 1
            if isinstance(num_items_in_batch, Tensor) and num_items_in_batch.shape == counts.shape:
                counts = num_items_in_batch
                processes = self.accelerator.num_processes
            loss, output = self._objective(model, inputs, counts, processes, self.compute_loss_func)
        else:
            inputs = {name: value for name, value in inputs.items() if name != "teacher_probs"}
            label_loss = self._evaluation_loss or LabelLoss(
                task_of_model(self.model, inputs.get("labels", [])), self.args.label_smoothing_factor
            )
            labels = Counts(*counts).labels
            loss, output = label_loss(model, inputs, labels, self.compute_loss_func)
            loss = loss / labels.clamp(min=1).to(loss.device)
        loss = loss.to(self.args.device)
        return (loss, output) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the logits only: BART also returns its states, which exhaust memory over a data set."""
        scale = self._scale
        if scale and "labels" in inputs:
            inputs = {**inputs, "labels": scale.standardise(inputs["labels"])}
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and "labels" in inputs:
            known = has_target(inputs["labels"]).to(loss.device)
            self._evaluation_terms.append(self.accelerator.gather_for_metrics(torch.stack([loss * known, known], 1)))
        if isinstance(logits, tuple):
            logits = logits[0]
        if scale and logits is not None:  # metrics are in the caller's unit
            logits = scale.restore(logits)
            labels = None if labels is None else scale.restore(labels)
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """The loss is the mean over labelled rows. Without any, there is none."""
        self._evaluation_terms = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._evaluation_terms:
            total, count = torch.cat(self._evaluation_terms).float().sum(0).tolist()
            del output.metrics[f"{metric_key_prefix}_loss"]
            if count:
                output.metrics[f"{metric_key_prefix}_loss"] = total / count
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the loss terms, before weighting, to each entry on training."""
        if self._objective and ("loss" in logs or "train_loss" in logs):
            terms = self._objective.terms
            since_last_entry = terms.take(self.accelerator)
            logs.update(terms.latest if "train_loss" in logs else since_last_entry)
        super().log(logs, start_time)
