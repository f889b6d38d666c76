"""What `AudienceTrainer` does with one batch, in training and in evaluation."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction

from audience_reg.data.labels import Task, is_labelled
from audience_reg.errors import InputError
from audience_reg.training import compat, loaders, rows
from audience_reg.training.collator import (
    NOT_FOR_THE_MODEL,
    ArticleCollator,
    AudienceCollator,
    Collate,
)
from audience_reg.training.head.layer import StandardisedHead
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
from audience_reg.training.loss import Objective


class SteppingTrainer(PublishingTrainer):
    """A `Trainer` whose training loss is an `Objective`, and which evaluates on rows that may have no label."""

    data_collator: Collate
    _only_pads: bool  # whether the collator does no more than pad
    _evaluation_terms: list[Tensor]
    _evaluation_loss: LabelLoss | None = None
    _objective: Objective | None = None
    _standardised: StandardisedHead | None = None  # while a regression trains

    def _columns(self) -> loaders.ColumnFilter:
        model = self.accelerator.unwrap_model(self.model)
        return loaders.ColumnFilter.of(model, self.args, self.label_names, only_pads=self._only_pads)

    def _label_loss(self, task: Task, *, partly_labelled: bool = False, own_forward: bool = False) -> LabelLoss:
        return LabelLoss(task, self.args.label_smoothing_factor, self.compute_loss_func, partly_labelled, own_forward)

    def _evaluation_parts(self, dataset: rows.RowSource, *, labelled_only: bool) -> tuple[rows.RowSource, Collate]:
        labels = rows.labels_in(rows.read_columns(dataset, LABEL_COLUMNS)) or []
        task = self._objective.label_loss.task if self._objective else task_of_model(self.model, labels)
        labelled = is_labelled(task.read(labels))
        partly_labelled = rows.is_stream(dataset) or not labelled.all()
        self._evaluation_loss = self._label_loss(task, partly_labelled=partly_labelled)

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
            loss, output = self._objective(model, inputs, counts, processes)
        else:
            labels = inputs.get("labels")
            label_loss = self._evaluation_loss or self._label_loss(task_of_model(self.model, inputs.get("labels", [])))
            output = model(**label_loss.model_inputs(inputs))
            label_count = Counts(*counts).labels
            total = label_loss(output, labels, label_count)
            loss = total / label_count.clamp(min=1).to(total.device)
        loss = loss.to(self.args.device)
        return (loss, output) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """As in `Trainer`, with the logits only: BART also returns its states, which exhaust memory over a data set."""
        scale = self._standardised and self._standardised.scale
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
        """The loss and the metrics are those of the labelled rows. Without any, there are none."""
        self._evaluation_terms = []
        compute_metrics = self.compute_metrics and partial(_on_labelled_rows, self.compute_metrics)
        with compat.swapped(self, "compute_metrics", compute_metrics):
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


def _on_labelled_rows(
    compute_metrics: Callable[..., dict[str, float]], everything: EvalPrediction, **options: bool
) -> dict[str, float]:
    """Under `batch_eval_metrics` this gets each batch's tensors, and `options` says whether it is the last."""

    def is_array(value: object) -> bool:
        return isinstance(value, np.ndarray | Tensor)

    labels = everything.label_ids  # a list of batches under `eval_do_concat_batches=False`, which is left as it is
    known = has_target(torch.as_tensor(labels)).cpu().numpy() if is_array(labels) else None
    if known is None or known.all():
        return compute_metrics(everything, **options)
    if not known.any() and not options.get("compute_result"):
        return {}
    parts = (everything.predictions, labels, everything.inputs, everything.losses)
    labelled = recursively_apply(lambda values: values[known], parts, test_type=is_array)
    return compute_metrics(EvalPrediction(*labelled), **options)
