"""The loss of one batch: labels, the teacher's judgements and the cosine losses, each a mean over the whole update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from audience_reg import losses
from audience_reg.data.targets import SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.training.audience_side import JointModel
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.targets import Task, count_targets, has_target, logits_of, own_loss
from audience_reg.training.term_log import TermLog


def projection(width: int, size: int) -> Tensor:
    """(width, size): fixed orthonormal directions of the article vector, one for each of the users' dimensions.

    They depend on nothing but their shape, so there is no weight to wrap, shard or save. Where there is room, they
    leave out the direction (1, 1, …), which all vectors share after a ReLU.
    """
    directions = torch.randn(width, size, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return torch.linalg.qr(directions - directions.mean(0) * (width > size)).Q


def has_own_forward(model: Any) -> bool:
    """Whether the model is of the caller's making, so that its loss may not be the usual one."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return not type(model).forward.__module__.startswith(("transformers.", "audience_reg.", "torch."))


@dataclass
class Objective:
    """`args` has no open weight. With `partly_labelled`, a model's own loss cannot leave out rows of floats."""

    args: Any
    task: Task
    partly_labelled: bool = False
    terms: TermLog = field(default_factory=TermLog)
    own_forward: bool = False
    _projection: Tensor | None = None

    def __call__(
        self,
        model: nn.Module,
        classifier: nn.Module,
        inputs: dict[str, Any],
        counts: Tensor,
        processes: int,
        custom: Any,
    ) -> tuple[Tensor, Any]:
        """This batch's part of the update's loss, and the model's output. `counts` are the update's `count_targets`."""
        args, here = self.args, count_targets(inputs)
        judgements, targets = inputs.pop("teacher_probs", None), inputs.pop("audience_target", None)
        joint: list[Any] = []

        def run(**inputs: Any) -> Any:
            if targets is not None:
                output, vectors = classify_and_pool(classifier, inputs, args.article_pooling, through=model)
                joint.append(self._article_user_loss(vectors, targets))
            elif isinstance(classifier, JointModel):
                output, audience = model(**inputs)
                joint.extend(audience or ())
            else:
                output = model(**inputs)
            return output

        on_labels, output = self.on_labels(run, inputs, counts[1], custom)
        articles, labelled, judged = counts.to(on_labels.device).clamp(min=1) / processes  # gradients are averaged
        self.terms.add("prediction_loss", on_labels, here[1])
        loss = args.prediction_weight * on_labels / labelled
        if judgements is not None:
            on_judgements = self.task.loss(logits_of(output), judgements).to(loss.device)
            self.terms.add("teacher_loss", on_judgements, here[2])
            loss = loss + args.teacher_weight * on_judgements / judged
        for name, distances in zip(("article_user", "user_user"), joint, strict=False):
            total = distances.sum().to(loss.device)
            self.terms.add(f"{name}_loss", total, here[0])
            loss = loss + getattr(args, f"{name}_weight") * total / articles
        if len(joint) > 2:
            self.terms.add_users(*joint[2:])
        return loss, output

    def on_labels(
        self, run: Callable[..., Any], inputs: Mapping[str, Any], count: Tensor, custom: Any
    ) -> tuple[Tensor, Any]:
        """Run the model, and sum the loss on labels. A `custom` loss divides by `count`, as `Trainer` has it do."""
        inputs, classes = dict(inputs), self.task.kind == SINGLE_LABEL
        smoothing = self.args.label_smoothing_factor * classes
        labels = inputs.get("labels")
        if labels is not None and not (custom or smoothing or (self.partly_labelled and not classes)):
            output = run(**inputs)
            return own_loss(output, labels), output
        if labels is not None and self.own_forward and not (custom or classes):
            return self._on_floats(run(**inputs | {"labels": labels.nan_to_num()}), labels)
        inputs.pop("labels", None)
        output = run(**inputs)
        logits = logits_of(output)
        if labels is None or (custom and not has_target(labels).any()):
            return logits.sum() * 0, output
        labels = labels.to(logits.device)
        if custom:
            seen, known = output, has_target(labels)
            if not classes and self.partly_labelled:  # floats have no value that a loss would ignore
                seen, labels = type(output)(logits=logits[known]), labels[known]
            count = count.to(logits.device)
            return custom(seen, labels, num_items_in_batch=count) * count, output
        if classes:
            return cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing), output
        return self.task.loss(logits, labels), output

    def _on_floats(self, output: Any, labels: Tensor) -> tuple[Tensor, Any]:
        """The usual loss can leave out unlabelled rows, so it stands in for the model's own if the two are equal."""
        own, logits = own_loss(output, labels.nan_to_num()), logits_of(output)
        if has_target(labels).all():
            return own, output
        if not torch.allclose(own.float(), self.task.loss(logits, labels.nan_to_num()).to(own.device), rtol=0.02):
            raise InputError(
                "This model has a loss of its own, which cannot leave out unlabelled rows. "
                "Pass that loss as `compute_loss_func=`, which gets the labelled rows only."
            )
        return self.task.loss(logits, labels), output

    def _article_user_loss(self, vectors: Tensor, targets: Tensor) -> Tensor:
        targets = targets[:, : vectors.shape[1]].to(vectors.device)  # the leading dimensions say the most
        if self._projection is None:
            self._projection = projection(vectors.shape[1], targets.shape[1]).to(vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            projected = vectors.float() @ self._projection
        # A last coordinate of 1 bounds the gradient of a short vector, which would otherwise drown out the labels'.
        articles, users = pad(projected, (0, 1), value=1.0), pad(targets, (0, 1))
        return losses.article_user_loss(articles, users[:, None], targets.any(1, keepdim=True))
