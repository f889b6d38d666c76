"""The loss of one batch (equation 10 of the audience paper, with a term for pseudo-labels).

    loss = prediction_weight   × the mean loss on labels
         + teacher_weight      × the mean loss on pseudo-labels
         + article_user_weight × the mean cosine distance from an article to its users
         + user_user_weight    × the mean cosine distance between an article's users

The last term appears here only if a user encoder is trained. Fixed users were pulled together before training, and
each audience has become one vector in the table of targets. A batch brings the numbers of its rows, which index that
table. Every mean is over the whole update, and what it divides by is counted on the host, so no step waits for a GPU.
As in the paper, an article without an audience adds 0 to the cosine terms and still counts in their means.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, pad
from transformers import Trainer

from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, Task
from audience_reg.errors import InputError
from audience_reg.linalg import unit_rows
from audience_reg.models.last_layer import TargetScale
from audience_reg.models.pooling import Output, classify_and_pool, logits_of, without_adapter
from audience_reg.training.plan import Plan
from audience_reg.training.rows import HAS_LABEL, ROW_NUMBER, Batch, has_label
from audience_reg.training.targets.table import Targets, random_projection

AudienceLoss: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]  # with the signature of `losses.article_user_loss`


@dataclass(eq=False)
class Loss:
    """The weighted sum of a run's terms. It also keeps their means for the log.

    Attributes:
        on_labels: The first term.
        scale: That of a regression which trains on standardised targets.
        audience_loss: The caller's own article–user loss.
        joint: The `JointTraining` of a run that trains a user encoder.
        names: The terms that take part.
        logged: Their running means.
    """

    plan: Plan
    targets: Targets
    on_labels: "LabelLoss"
    scale: TargetScale | None
    audience_loss: AudienceLoss | None
    joint: nn.Module | None

    def __post_init__(self) -> None:
        plan = self.plan
        if not (plan.weights["prediction_weight"] or plan.uses_unlabelled_rows):
            raise InputError(
                "Nothing would be learned: the teacher and the cosine losses are off, and either no training row has a "
                "label or prediction_weight is 0."
            )
        self.names = ["prediction"]
        if plan.weights["teacher_weight"]:
            self.names.append("teacher")
        if plan.is_joint:
            self.names += ["article_user", "user_user"]
        elif plan.makes_audience_vectors and plan.choices["pulls_in_steps"]:  # else a direct solution holds the term
            self.names.append("article_user")
        self.logged = RunningMeans([f"{name}_loss" for name in self.names])
        weights = torch.tensor([plan.weights[f"{name}_weight"] for name in self.names], device=plan.args.device)
        self._weights = weights * plan.args.world_size  # since the processes average their gradients
        self._projection: list[Tensor] = []

    def count(self, batch: Batch) -> np.ndarray:
        """For each term, how many of this batch's rows its mean is over."""
        numbers = batch[ROW_NUMBER]
        counts = {"prediction": batch[HAS_LABEL].sum(), "teacher": self.targets.is_taught(numbers).sum()}
        return np.array([counts.get(name, len(numbers)) for name in self.names], np.float32)

    def __call__(self, wrapped: nn.Module, batch: Batch, counts: Tensor | None) -> tuple[Tensor, Output]:
        """This batch's part of the update's loss, and the model's output.

        Args:
            wrapped: The model as `Trainer` calls it.
            batch: From the training loader.
            counts: `count`, summed over the whole update and all processes. None takes this batch for all of it.
        """
        numbers = batch[ROW_NUMBER]
        counts_here = self.count(batch)
        if counts is None:
            counts = on_device_of(counts_here * self.plan.args.world_size, self._weights)
        inputs = self.on_labels.model_inputs(batch, batch[HAS_LABEL])

        sums = {}  # of each term, over this batch
        if self.joint:  # it runs the classifier and the user encoder, and gives both cosine terms
            output, sums = (self.joint if wrapped is self.on_labels.model else wrapped)(numbers=numbers, **inputs)
        elif "article_user" in self.names:
            output, articles = classify_and_pool(
                self.on_labels.model, inputs, self.plan.choices["article_pooling"], wrapped
            )
            sums["article_user"] = self._distance_to_audiences(articles, numbers)
        else:
            output = wrapped(**inputs)
        sums["prediction"] = self.on_labels(output, batch.get("labels"), batch[HAS_LABEL], counts[0])
        if "teacher" in self.names:
            sums["teacher"] = self._loss_on_pseudo_labels(logits_of(output), numbers)

        totals = torch.stack([sums[name].to(self._weights) for name in self.names])
        self.logged.add(totals.detach(), counts_here)
        return (totals * (self._weights / counts.clamp(min=1))).sum(), output

    def _loss_on_pseudo_labels(self, logits: Tensor, numbers: np.ndarray) -> Tensor:
        pseudo_labels = self.targets.pseudo_labels_of(numbers)
        if self.scale:
            pseudo_labels = self.scale.standardise(pseudo_labels)
        targets = on_device_of(np.nan_to_num(pseudo_labels), logits)
        return summed_loss(self.plan.task, logits, targets, self.targets.is_taught(numbers))

    def _distance_to_audiences(self, articles: Tensor, numbers: np.ndarray) -> Tensor:
        """The summed cosine distance from the (B, width) article vectors to their audience vectors."""
        audiences = self.targets.vectors_of(numbers)
        if not self._projection:
            fixed = self.targets.projection or random_projection(articles.shape[1], audiences.shape[1])
            self._projection = [on_device_of(part, articles) for part in fixed]
        matrix, offset = self._projection
        with torch.autocast(articles.device.type, enabled=False):
            projected = torch.addmm(offset, articles, matrix)
        # A last coordinate of 1 bounds the gradient of a short vector, which would otherwise drown out the labels'.
        projected = pad(projected, (0, 1), value=1)
        audiences = np.pad(unit_rows(audiences[:, : len(offset)]), ((0, 0), (0, 1)))

        users = on_device_of(audiences, articles)
        if self.audience_loss:  # each audience counts as one user
            return per_article(self.audience_loss, projected, users[:, None], users.any(1, keepdim=True)).sum()
        cosines = (projected * users).sum(1) / torch.linalg.vector_norm(projected, dim=1)
        return int(audiences.any(1).sum()) - cosines.sum()  # an article without an audience adds nothing


def on_device_of(values: np.ndarray, other: Tensor) -> Tensor:
    """As a tensor, with floats in float32. The host goes on while it is copied."""
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    return torch.from_numpy(values).to(other.device, non_blocking=True)


def per_article(loss: AudienceLoss, articles: Tensor, users: Tensor, mask: Tensor) -> Tensor:
    """(B,): an article–user loss of the caller's."""
    values = loss(articles, users, mask)
    if not isinstance(values, Tensor) or values.shape != articles.shape[:1]:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"`audience_loss` gave {found} for {len(articles)} articles. Return a tensor with one loss for each, as "
            "`losses.article_user_loss` does: the trainer takes the mean over the whole update."
        )
    return values


def summed_loss(task: Task, logits: Tensor, targets: Tensor, known: np.ndarray) -> Tensor:
    """The usual loss of the task on (B, outputs) targets, summed over the `known` rows. The others hold zeros."""
    targets = targets.reshape(logits.shape)
    if task.kind == SINGLE_LABEL:
        return cross_entropy(logits, targets, reduction="sum")
    loss = binary_cross_entropy_with_logits if task.kind == MULTI_LABEL else mse_loss
    return (loss(logits, targets, reduction="none") * on_device_of(known[:, None] / logits.shape[1], logits)).sum()


class LabelLoss:
    """The loss on labels, summed over the `known` rows of a batch. It is the model's own wherever it can be.

    A loss ignores the class -100. No float can be ignored, so for other tasks unlabelled rows must be left out here.
    """

    def __init__(self, trainer: Trainer, task: Task) -> None:
        self.task = task
        self.model = trainer.model
        self.smoothing = trainer.args.label_smoothing_factor if task.kind == SINGLE_LABEL else 0
        self.custom = trainer.compute_loss_func

    def model_inputs(self, batch: Batch, known: np.ndarray) -> dict[str, Any]:
        """What the model reads of the batch. It gets the labels only if its own loss is wanted."""
        inputs = {name: value for name, value in batch.items() if name not in ("labels", ROW_NUMBER, HAS_LABEL)}
        if "labels" in batch and not (self.custom or self.smoothing):
            inputs["labels"] = batch["labels"].nan_to_num() if self._has_nan(known) else batch["labels"]
        return inputs

    def __call__(self, output: Output, labels: Tensor | None, known: np.ndarray, count: Tensor) -> Tensor:
        """From the model's `output` on `model_inputs`. A custom loss divides by `count`, as `Trainer` has it do."""
        logits = logits_of(output)
        if labels is None or not known.any():
            return logits.sum() * 0
        labels = labels.to(logits.device)
        if self.custom:
            if self._has_nan(known):
                output = type(output)(logits=logits[known])
                labels = labels[known]
            count = count.to(logits.device)
            return self.custom(output, labels, num_items_in_batch=count) * count
        if self.smoothing:
            return cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)
        if not self._has_nan(known):
            return _own_loss(output, known)
        labels = labels.nan_to_num()
        self._require_usual_loss(output, labels)
        return summed_loss(self.task, logits, labels, known)

    def evaluate(self, wrapped: nn.Module, batch: Batch) -> tuple[Tensor, Output]:
        """The unweighted mean over a batch's labels, and the model's output."""
        known = has_label(batch["labels"]) if "labels" in batch else np.zeros(1, bool)
        output = wrapped(**self.model_inputs(batch, known))
        count = max(int(known.sum()), 1)
        return self(output, batch.get("labels"), known, torch.tensor(count)) / count, output

    def _has_nan(self, known: np.ndarray) -> bool:
        return self.task.kind != SINGLE_LABEL and not known.all()

    def _require_usual_loss(self, output: Output, labels: Tensor) -> None:
        """The usual loss may stand in for that of a model of the caller's making only if the two are equal."""
        home = type(without_adapter(self.model)).forward.__module__
        if home.startswith(("transformers.", "audience_reg.", "torch.")):
            return
        everyone = np.ones(len(labels), bool)
        usual = summed_loss(self.task, logits_of(output), labels, everyone)
        if not torch.allclose(_own_loss(output, everyone).to(usual), usual, rtol=0.02):
            raise InputError(
                "This model has a loss of its own, which cannot leave out unlabelled rows. "
                "Pass that loss as `compute_loss_func=`, which gets the labelled rows only."
            )


def _own_loss(output: Output, known: np.ndarray) -> Tensor:
    """The model's mean loss as a sum. DataParallel gives a mean for each GPU, which is NaN where that got no label."""
    means: Any = output["loss"] if isinstance(output, Mapping) else output[0]
    if means.numel() == 1:
        return means.reshape(()) * int(known.sum())
    counts = [int(part.sum()) for part in torch.from_numpy(known).chunk(len(means))]
    return torch.stack([mean * count for mean, count in zip(means, counts, strict=True) if count]).sum()


class RunningMeans:
    """Sums that stay on the device until they are logged. `latest` has each one's last logged mean."""

    def __init__(self, names: Sequence[str]) -> None:
        self.latest: dict[str, float] = {}
        self._names = names
        self._totals: Any = 0
        self._counts: Any = 0

    def add(self, totals: Tensor, counts: np.ndarray | Tensor) -> None:
        self._totals = self._totals + totals
        self._counts = self._counts + counts

    def take(self, accelerator: Accelerator) -> dict[str, float]:
        """The means over all processes since the last call. Every process must call it."""
        own = torch.zeros(2, len(self._names), device=accelerator.device)
        own[0] += self._totals
        own[1] += torch.as_tensor(self._counts).to(own)
        self._totals = self._counts = 0
        totals, counts = accelerator.reduce(own, "sum").tolist()
        means = {name: total / count for name, total, count in zip(self._names, totals, counts, strict=True) if count}
        self.latest |= means
        return means
