"""The losses on labels and on pseudo-labels. Each is a sum over the rows that have one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, TASKS, UNLABELLED, Task
from audience_reg.errors import InputError
from audience_reg.models.pooling import without_adapter

LABEL_COLUMNS = ("labels", "label", "label_ids")

Batch: TypeAlias = Mapping[str, Any]
Output: TypeAlias = Any  # of a model: a `ModelOutput`, a dict or a tuple
CustomLoss: TypeAlias = Callable[..., Tensor]  # the `compute_loss_func` of `Trainer`


def task_of_model(model: nn.Module, labels: Sequence[Any]) -> Task:
    """As the model's config says or, where it does not, as the labels look."""
    config = getattr(model, "config", None)
    kind = TASKS.get(getattr(config, "problem_type", None) or "")
    outputs = getattr(config, "num_labels", None)
    return Task(kind, outputs) if kind and outputs else Task.infer(labels, outputs, kind)


def has_own_forward(model: nn.Module) -> bool:
    """Whether the model is of the caller's making, so that its loss may not be the usual one."""
    module = type(without_adapter(model)).forward.__module__
    return not module.startswith(("transformers.", "audience_reg.", "torch."))


def has_target(targets: Tensor) -> Tensor:
    """(B,) bool, for a batch's labels or pseudo-labels."""
    known = ~targets.isnan() if targets.is_floating_point() else targets != UNLABELLED
    return known.reshape(len(known), -1).all(1)


class Counts(NamedTuple):
    """The three numbers of `count_targets`, by name."""

    articles: Tensor
    labels: Tensor
    pseudo_labels: Tensor


def count_targets(batch: Batch) -> Tensor:
    """(3,): the numbers of articles, of labels and of pseudo-labels. It reads no value back from the device."""
    labels = batch.get("labels")
    pseudo_labels = batch.get("teacher_probs")
    some_tensor = next(value for value in (labels, pseudo_labels, *batch.values()) if isinstance(value, Tensor))
    articles = torch.full((), len(some_tensor), device=some_tensor.device)
    counts = [articles * 0 if part is None else has_target(part).sum() for part in (labels, pseudo_labels)]
    return torch.stack([articles, *counts])


def logits_of(output: Output) -> Tensor:
    if isinstance(output, Mapping):
        return output["logits"].float()
    return next(part for part in output if part.dim() > 1).float()


def task_loss(task: Task, logits: Tensor, targets: Tensor) -> Tensor:
    """The usual loss of the task, on (B, outputs) targets. A row of NaN has none."""
    targets = targets.to(logits.device).reshape(logits.shape)
    known = ~targets.isnan().any(1)
    targets = targets.nan_to_num()
    if task.kind == SINGLE_LABEL:
        return cross_entropy(logits, targets, reduction="sum")
    if task.kind == MULTI_LABEL:
        errors = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    else:
        errors = (logits - targets).square()
    return (errors.mean(1) * known).sum()


@dataclass(frozen=True)
class LabelLoss:
    """The summed loss on a batch's labels. It is the model's own loss wherever it can be, as in `Trainer`.

    Attributes:
        smoothing: The `label_smoothing_factor`.
        custom: The caller's `compute_loss_func`.
        partly_labelled: Whether a batch may hold unlabelled rows. A loss ignores the class -100, but no float.
        own_forward: Whether the model is of the caller's making.
    """

    task: Task
    smoothing: float = 0.0
    custom: CustomLoss | None = None
    partly_labelled: bool = False
    own_forward: bool = False

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        """The batch without its pseudo-labels, and with its labels only if the model's own loss is wanted."""
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "teacher_probs")}
        labels = batch.get("labels")
        if labels is None or self.custom or self._smooths:
            return inputs
        if not self._may_have_nan:
            inputs["labels"] = labels
        elif self.own_forward:
            inputs["labels"] = labels.nan_to_num()
        return inputs

    def __call__(self, output: Output, labels: Tensor | None, count: Tensor) -> Tensor:
        """From the model's `output` on `model_inputs`. A custom loss divides by `count`, as `Trainer` has it do."""
        if labels is None:
            return logits_of(output).sum() * 0
        if self.custom:
            return self._custom_loss(self.custom, output, labels, count)
        if self._smooths:
            logits = logits_of(output)
            return cross_entropy(logits, labels.to(logits.device), reduction="sum", label_smoothing=self.smoothing)
        if not self._may_have_nan:
            return _own_loss(output, labels)
        if self.own_forward:
            return self._usual_loss_if_own(output, labels)
        return task_loss(self.task, logits_of(output), labels)

    @property
    def _smooths(self) -> bool:
        return self.task.kind == SINGLE_LABEL and bool(self.smoothing)

    @property
    def _may_have_nan(self) -> bool:
        return self.task.kind != SINGLE_LABEL and self.partly_labelled

    def _custom_loss(self, custom: CustomLoss, output: Output, labels: Tensor, count: Tensor) -> Tensor:
        logits = logits_of(output)
        labels = labels.to(logits.device)
        known = has_target(labels)
        if not known.any():
            return logits.sum() * 0
        if self._may_have_nan:
            output = type(output)(logits=logits[known])
            labels = labels[known]
        count = count.to(logits.device)
        return custom(output, labels, num_items_in_batch=count) * count

    def _usual_loss_if_own(self, output: Output, labels: Tensor) -> Tensor:
        """The usual loss can leave out unlabelled rows, so it stands in for the model's own if the two are equal."""
        own = _own_loss(output, labels.nan_to_num())
        if has_target(labels).all():
            return own
        logits = logits_of(output)
        usual = task_loss(self.task, logits, labels.nan_to_num())
        if not torch.allclose(own.float(), usual.to(own.device), rtol=0.02):
            raise InputError(
                "This model has a loss of its own, which cannot leave out unlabelled rows. "
                "Pass that loss as `compute_loss_func=`, which gets the labelled rows only."
            )
        return task_loss(self.task, logits, labels)


def _own_loss(output: Output, labels: Tensor) -> Tensor:
    """The model's mean loss as a sum. DataParallel gives a mean for each GPU."""
    means = (output["loss"] if isinstance(output, Mapping) else output[0]).reshape(-1)
    counts = torch.stack([part.sum() for part in has_target(labels).chunk(len(means))]).to(means.device)
    return (means.where(counts > 0, 0.0) * counts).sum()  # the mean over no labels is NaN
