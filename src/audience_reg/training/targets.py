"""What the classifier is asked to predict: labels, and a teacher's judgements. Losses here are sums over rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from audience_reg.data.audiences import is_missing
from audience_reg.data.targets import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled
from audience_reg.errors import InputError

UNLABELLED = -100
LABEL_COLUMNS = ("labels", "label", "label_ids")
PROBLEM_TYPES = {
    SINGLE_LABEL: "single_label_classification",
    MULTI_LABEL: "multi_label_classification",
    REGRESSION: "regression",
}


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class Task:
    """The kind of labels that a model learns, and its number of outputs."""

    kind: str
    outputs: int

    @classmethod
    def of(cls, model: Any, labels: Sequence[Any]) -> Self:
        """As the model's config says or, if it does not, as its labels look."""
        config = getattr(model, "config", None)
        kind = {name: kind for kind, name in PROBLEM_TYPES.items()}.get(getattr(config, "problem_type", None) or "")
        lists = [label for label in map(plain, labels) if isinstance(label, list | tuple)]
        outputs = getattr(config, "num_labels", None) or max(map(len, lists), default=0)
        if not outputs:
            numbers = [
                label for label in map(plain, labels) if isinstance(label, int | float) and not is_missing(label)
            ]
            outputs = 1 if any(number % 1 for number in numbers) else int(max([1, *numbers])) + 1
        return cls(kind or (REGRESSION if outputs == 1 else MULTI_LABEL if lists else SINGLE_LABEL), outputs)

    def read(self, labels: Sequence[Any]) -> np.ndarray:
        """Labels as people write them, in the one form of `data.targets`."""
        width = 1 if self.kind == SINGLE_LABEL else self.outputs
        values = np.full((len(labels), width), np.nan)
        for row, label in enumerate(map(plain, labels)):
            parts = label if isinstance(label, list | tuple) else [label]
            if any(isinstance(part, str) for part in parts):
                raise InputError(
                    f"`labels` holds the name {label!r}. Use class numbers: `dataset.class_encode_column`."
                )
            if len(parts) == width:
                values[row] = [np.nan if is_missing(part) else part for part in parts]
            elif len(parts) > 1 or (parts and not is_missing(parts[0]) and parts[0] >= 0):
                raise InputError(
                    f"`labels` holds {label!r}, and a {PROBLEM_TYPES[self.kind]} model with {self.outputs} outputs "
                    f"needs {width} number{'s' * (width > 1)} in each row. Check `num_labels` and `problem_type`."
                )
        values[values == UNLABELLED if self.kind == REGRESSION else values < 0] = np.nan
        unknown = np.isnan(values)
        if (partly := unknown.any(1) & ~unknown.all(1)).any():
            raise InputError(
                f"`labels` holds {plain(labels[int(partly.argmax())])}, which is only partly labelled. "
                "Give a value for each output (0 where a label does not apply), or None for the whole row."
            )
        known = values[~unknown]
        if np.isinf(known).any() or (self.kind == MULTI_LABEL and (known > 1).any()):
            wanted = "0 or 1 for each label" if self.kind == MULTI_LABEL else "finite numbers"
            raise InputError(f"`labels` holds {known[np.abs(known).argmax()]:g}. Give {wanted}.")
        if self.kind != SINGLE_LABEL:
            return (values[:, 0] if self.kind == REGRESSION and width == 1 else values).astype(np.float32)
        if (known % 1).any():
            raise InputError(
                f"`labels` holds {known[known % 1 > 0][0]:g}, no class number. For regression, set num_labels=1."
            )
        if (known >= self.outputs).any():
            raise InputError(
                f"`labels` holds {known.max():g}, and the model has {self.outputs} classes. Set `num_labels`."
            )
        return np.nan_to_num(values[:, 0], nan=UNLABELLED).astype(np.int64)

    def check(self, labels: np.ndarray) -> None:
        """Refuse training labels from which there is nothing to learn."""
        if not is_labelled(labels).any():
            raise InputError("No training row has a label.")
        if self.kind == SINGLE_LABEL and len(found := np.unique(labels[labels >= 0])) < 2:
            raise InputError(
                f"Every labelled training row has the class {found[0]}, and one class is nothing to learn. "
                "Number the classes from 0: a negative label marks an unlabelled row."
            )

    def check_judgements(self, judgements: Sequence[Any]) -> None:
        given = [plain(row) for row in judgements if not is_missing(row) and len(row)]
        if any(len(row) != self.outputs for row in given):
            raise InputError(f"`teacher_probs` needs one probability for each of the model's {self.outputs} classes.")
        values = np.array(given, np.float32)
        if not np.isfinite(values).all() or (self.kind != REGRESSION and (values < 0).any()):
            raise InputError("`teacher_probs` holds negative numbers or NaN. Give probabilities, not logits.")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The usual loss of the task, on (B, outputs) targets. A row of NaN has none."""
        targets = targets.to(logits.device).reshape(logits.shape)
        known, targets = ~targets.isnan().any(1), targets.nan_to_num()
        if self.kind == SINGLE_LABEL:
            return cross_entropy(logits, targets, reduction="sum")
        if self.kind == MULTI_LABEL:
            return (binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1) * known).sum()
        return ((logits - targets).square().mean(1) * known).sum()


def has_target(targets: Tensor) -> Tensor:
    """(B,) bool, for a batch's labels or a teacher's judgements."""
    known = ~targets.isnan() if targets.is_floating_point() else targets != UNLABELLED
    return known.reshape(len(known), -1).all(1)


def count_targets(batch: Mapping[str, Any]) -> Tensor:
    """The numbers of articles, of labelled ones, and of those that a teacher judged. Reads no value back."""
    labels, judgements = batch.get("labels"), batch.get("teacher_probs")
    like = next(value for value in (labels, judgements, *batch.values()) if isinstance(value, Tensor))
    articles = torch.full((), len(like), device=like.device)
    counts = [articles * 0 if part is None else has_target(part).sum() for part in (labels, judgements)]
    return torch.stack([articles, *counts])


def logits_of(output: Any) -> Tensor:
    return (
        output["logits"] if isinstance(output, Mapping) else next(part for part in output if part.dim() > 1)
    ).float()


def own_loss(output: Any, labels: Tensor) -> Tensor:
    """The model's own loss, so that custom heads work as in `Trainer`. DataParallel gives a mean for each GPU."""
    means = (output["loss"] if isinstance(output, Mapping) else output[0]).reshape(-1)
    counts = torch.stack([part.sum() for part in has_target(labels).chunk(len(means))]).to(means.device)
    return (means.where(counts > 0, 0.0) * counts).sum()  # the mean over no labels is NaN
