"""What the classifier is asked to predict: labels, and a teacher's probabilities. Losses here are sums over rows."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from audience_reg.errors import InputError
from audience_reg.training.arguments import AudienceTrainingArguments, uses_audience
from audience_reg.training.collator import LABEL_COLUMNS, UNLABELLED, is_unlabelled


def check_targets(
    columns: Mapping[str, list[Any]], classes: int, args: AudienceTrainingArguments, *, whole: bool
) -> np.ndarray:
    """Refuse targets that cannot be learned, and say which rows have a label. `whole` is false for a stream's start."""
    labels = next((columns[name] for name in LABEL_COLUMNS if name in columns), None)
    targets = [target for target in columns.get("teacher_probs", []) if target is not None and len(target)]
    if labels is None and not targets:
        raise InputError("The training rows have no `labels` column.")
    for label in labels or []:
        if isinstance(label, str):
            raise InputError(f"`labels` holds the name {label!r}. Use class numbers: `dataset.class_encode_column`.")
        if isinstance(label, int | np.integer) and 1 < classes <= label:
            raise InputError(f"`labels` holds {label}, and the model has {classes} classes. Set `num_labels`.")
    labelled = np.array([not is_unlabelled(label) for label in labels or []], dtype=bool)
    kinds = (torch.as_tensor(label) for label, known in zip(labels or [], labelled, strict=True) if known)
    if not labelled.all() and (classes == 1 or any(one.dim() or one.is_floating_point() for one in islice(kinds, 1))):
        raise InputError(
            "Some rows are unlabelled (None or a negative integer), which only class numbers allow. Make `labels` "
            "integers; or, for regression and several labels per row, floats with no row left out."
        )
    if any(len(target) != classes for target in targets):
        raise InputError(f"`teacher_probs` needs one probability for each of the model's {classes} classes.")
    if targets and not (np.stack(targets) >= 0).all():
        raise InputError("`teacher_probs` holds negative numbers or NaN. Give probabilities, not logits.")
    if whole and not labelled.any() and not targets:
        raise InputError("No training row has a label.")
    if not (args.prediction_weight or uses_audience(args) or (targets and args.teacher_weight)):
        raise InputError("Every loss weight is 0, so nothing would be learned.")
    return labelled


def count_targets(batch: Mapping[str, Any]) -> Tensor:
    """The numbers of articles, of labelled ones, and of those with a teacher's target. Reads no value back."""
    labels, targets = batch.get("labels"), batch.get("teacher_probs")
    like = next(value for value in (labels, targets, *batch.values()) if isinstance(value, Tensor))
    articles = torch.full((), len(like), device=like.device)
    none = torch.zeros_like(articles)
    labelled = none if labels is None else (labels != UNLABELLED).reshape(len(labels), -1).any(1).sum()
    return torch.stack([articles, labelled, none if targets is None else targets.any(1).sum()])


def _logits(output: Any) -> Tensor:
    return (output["logits"] if isinstance(output, Mapping) else next(part for part in output if part.dim())).float()


def label_loss(output: Any, labels: Tensor | None, count: Tensor, smoothing: float) -> Tensor:
    """The model's own loss unless labels are smoothed, so regression and custom losses work as in `Trainer`."""
    if labels is None:
        return _logits(output).sum() * 0
    if smoothing:
        return cross_entropy(_logits(output), labels, reduction="sum", label_smoothing=smoothing)
    mean = output["loss"] if isinstance(output, Mapping) else output[0]
    return mean.where(count > 0, 0.0) * count  # the mean over no labels is NaN


def teacher_loss(output: Any, targets: Tensor) -> Tensor:
    return cross_entropy(_logits(output), targets, reduction="sum")
