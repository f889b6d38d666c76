"""Start a pretrained model's new head from a linear probe, then fine-tune (Kumar et al. 2022, arXiv 2202.10054).

From a random head, the first few hundred steps go on finding it, and the encoder is bent to suit it meanwhile.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import nn

from audience_reg import processes
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, Task
from audience_reg.models.last_layer import editing_head, output_layer
from audience_reg.models.pooling import backbone_of, without_adapter
from audience_reg.training.plan import Plan
from audience_reg.training.rows import sample
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.targets.table import Targets, ridge
from audience_reg.training.training_set import TrainingSet

MOST_ROWS = 10_000  # of the labelled rows, and as many of the others
TRIED_ROWS = 128  # on which the probe is tried with dropout
CHECKED_ROWS = 512
LABEL_WORTH = 4  # a label weighs as much as this many pseudo-labels
PENALTY = 0.25  # the L2 penalty, for each feature, with the features' mean variance at 1
RARITY_POWER = 0.5  # a class weighs by its share to the negative of this, so that a rare one is not penalised away
MAX_ITERATIONS = 200
TRAINED_LOSS = 0.9  # a head whose loss is under this share of a constant's has learned these labels
DROWNED = 100  # the variance that dropout adds to what the head reads, as a multiple of that between articles
KEPT = "The head was loaded, trained or frozen before, so it is kept as it is."
DROWNED_REMARK = (
    " But dropout drowns the little of the text that reaches this model's head, so expect to need many more steps."
)
NO_PROBE = "No linear probe can be fitted, since {}. The head starts as it is, and needs more steps."
NOT_LINEAR = NO_PROBE.format("the model's logits do not come straight from a linear layer")


@dataclass(frozen=True)
class Probe:
    """A linear layer over what the head reads."""

    weight: np.ndarray  # (outputs, features)
    bias: np.ndarray | float = 0.0

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias

    def write_into(self, model: Any, factor: float = 1.0, shift: float = 0.0) -> None:
        """Make it the model's last layer, with its outputs multiplied and shifted."""
        with editing_head(model) as (weight, bias):
            weight.copy_(torch.from_numpy(self.weight * factor))
            if bias is not None:
                bias.copy_(torch.as_tensor(self.bias * factor + shift))


class HeadStart(NamedTuple):
    """A sentence for the summary, and the probe to write into the head, if any, with its logits for `checked_rows`."""

    remark: str = ""
    probe: Probe | None = None
    logits: np.ndarray | None = None


def start_head(
    training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader, *, was_trained: bool
) -> HeadStart:
    """Fit a probe to the labels and pseudo-labels, if the head is new. `was_trained`: the model has met a `Trainer`."""
    layer = output_layer(reader.model)
    if plan.is_sharded:
        return HeadStart(NO_PROBE.format("the model is sharded"))
    if backbone_of(reader.model) is reader.model:
        return HeadStart(NO_PROBE.format("the model has no `base_model`"))
    if layer is None:
        return HeadStart(NOT_LINEAR)
    if not is_new_head(reader.model, layer, was_trained=was_trained):
        return HeadStart(KEPT)

    distinct = training_set.articles.first_row
    numbers = np.union1d(distinct[training_set.labelled[distinct]], taught_rows(training_set, targets, plan))
    numbers = chosen_rows(training_set, numbers, plan, MOST_ROWS)
    has_label = training_set.labelled[numbers]
    wanted = targets.wanted(training_set, numbers)
    features = reader.head_inputs(numbers)
    if not features.size:
        return HeadStart(NOT_LINEAR)

    # Unless its bias is still 0, a head that looks new may have been trained, and shows it only in what it predicts.
    present = Probe(*(weight.detach().float().cpu().numpy() for weight in layer.parameters()))
    if not _has_zero_bias(layer) and _relative_loss(plan.task, present.logits(features), wanted) < TRAINED_LOSS:
        return HeadStart(KEPT)
    if not np.ptp(features, axis=0).sum() > 0:
        return HeadStart(NO_PROBE.format("the head's input is the same for every article, or is not a number"))

    def fit_and_try() -> tuple[Probe, bool]:
        """A probe that does worse than a constant with dropout on is fitted again. Also: whether dropout drowns it."""
        fit = partial(fit_probe, plan.task, features, wanted, has_label, has_bias=layer.bias is not None)
        fitted = fit()
        tried = slice(None, None, len(numbers) // TRIED_ROWS + 1)
        noisy = reader.head_inputs_in_training(numbers[tried])
        if _relative_loss(plan.task, fitted.logits(noisy), wanted[tried]) < 1:
            return fitted, False
        noise = (noisy - features[tried]).var(0)
        return fit(noise=noise), noise.sum() > DROWNED * features.var(0).sum()

    probe, is_drowned = processes.once(fit_and_try)
    remark = f"The head starts from a linear probe, fitted to {has_label.sum():,} labels"
    logits = None
    if not has_label.all():
        remark += f" and {(~has_label).sum():,} pseudo-labels"
        logits = probe.logits(reader.head_inputs(checked_rows(training_set, targets, plan)))
    return HeadStart(f"{remark}.{DROWNED_REMARK if is_drowned else ''}", probe, logits)


def chosen_rows(training_set: TrainingSet, numbers: np.ndarray, plan: Plan, most: int) -> np.ndarray:
    """Of these rows, so many labelled ones at the `most`, and as many others, in order."""
    rng = np.random.default_rng(plan.args.seed)
    has_label = training_set.labelled[numbers]
    return np.sort(np.concatenate([rng.permutation(numbers[kind])[:most] for kind in (has_label, ~has_label)]))


def taught_rows(training_set: TrainingSet, targets: Targets, plan: Plan) -> np.ndarray:
    """The numbers of the distinct rows that learn from a pseudo-label alone."""
    distinct = training_set.articles.first_row
    is_taught = targets.is_taught(distinct) & (plan.weights["teacher_weight"] > 0)
    return distinct[is_taught & ~training_set.labelled[distinct]]


def checked_rows(training_set: TrainingSet, targets: Targets, plan: Plan) -> np.ndarray:
    """Some of those, on which the probe and the trained classifier are compared with the teacher."""
    return sample(taught_rows(training_set, targets, plan), CHECKED_ROWS)


def is_new_head(model: nn.Module, layer: nn.Linear, *, was_trained: bool) -> bool:
    """Whether this last layer is as it was initialised: not loaded, trained or frozen by the caller."""
    if not layer.weight.requires_grad or was_head_loaded(model, layer):
        return False
    if _has_zero_bias(layer):
        return True
    # torch counts changes in place, of which initialising is one. It misses those of `Trainer`'s fused optimizer.
    if was_trained or layer.weight._version > 1:
        return False
    return layer.bias is None or layer.bias._version == 1  # a copy starts its count at 0, whatever it has learned


def _has_zero_bias(layer: nn.Linear) -> bool:
    """Every family of transformers starts the bias at 0, and the first step moves it. A plain `nn.Linear` does not."""
    return layer.bias is not None and not layer.bias.any()


def was_head_loaded(model: nn.Module, layer: Any) -> bool:
    """transformers marks the weights that it loaded. A copy loses the marks, and then the saved class has to tell."""
    classifier = without_adapter(model)
    loaded = {weight for weight in classifier.parameters() if getattr(weight, "_is_hf_initialized", False)}
    if not loaded:
        return "ForSequenceClassification" in str(classifier.config.architectures)
    # PEFT trains a copy of the head, and keeps the original beside it.
    heads = loaded - set(backbone_of(model).parameters())
    return any(weight.shape == layer.weight.shape for weight in heads)


def _relative_loss(task: Task, logits: np.ndarray, targets: np.ndarray) -> float:
    """The loss of these logits, as a share of that of the best constant."""
    constant = task.link(targets.mean(0, keepdims=True))
    return task.loss(logits, targets)[0] / (task.loss(constant, targets)[0] + 1e-12)


def fit_probe(
    task: Task,
    features: np.ndarray,
    targets: np.ndarray,
    labelled: np.ndarray,
    *,
    has_bias: bool,
    noise: np.ndarray | float = 0.0,
) -> Probe:
    """Logistic regression on soft targets, or ridge regression for a number.

    Rare classes are weighted up while it is fitted, and the bias takes that out again, so its probabilities are true.

    Args:
        task: The kind of labels.
        features: (n, features), what the head reads.
        targets: (n, outputs), labels and pseudo-labels.
        labelled: (n,) bool, which of them are labels.
        has_bias: Whether the layer has one. A decoder's has none.
        noise: (features,), the variance that dropout adds. It acts as a further penalty (Wager et al. 2013).
    """
    # The direction in which the features are nearest to constant stands in for a bias that the layer lacks.
    constant = np.ones(len(features))
    if not has_bias:
        constant_direction = ridge(features, constant, 1e-3 * len(features) / features.shape[1])
        constant = features @ constant_direction
    mean = features.mean(0)
    centred = features - np.outer(constant, mean)
    scale = np.sqrt(np.mean(centred**2))
    inputs = np.column_stack([centred / scale, constant]).astype(np.float32)

    noise = np.broadcast_to(noise, len(mean)) / scale**2

    row_weights = np.where(labelled & ~labelled.all(), LABEL_WORTH, 1.0)[:, None]
    shares = np.average(targets, axis=0, weights=row_weights[:, 0])
    if task.kind == REGRESSION:
        spread = targets.std(0) + 1e-12
        solution = _minimise(task, inputs, (targets - shares) / spread, row_weights, noise) * spread
        solution[-1] += shares
    else:
        least = 1 / len(targets)
        if task.kind == MULTI_LABEL:
            boost = ((1 - shares).clip(min=least) / shares.clip(min=least)) ** RARITY_POWER
            weights = boost * targets + (1 - targets)
            log_boost = np.log(boost)
        else:
            boost = shares.clip(min=least) ** -RARITY_POWER
            weights = (boost * targets).sum(1, keepdims=True)
            log_boost = np.log(boost / boost.min())
        solution = _minimise(task, inputs, boost * targets / weights, weights / weights.mean(0) * row_weights, noise)
        solution[-1] -= log_boost

    weight = solution[:-1] / scale
    intercept = solution[-1] - mean @ weight
    if has_bias:
        return Probe(weight.T, intercept)
    return Probe((weight + np.outer(constant_direction, intercept)).T)


def _minimise(
    task: Task, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """(features + 1, outputs). The last row is the intercept, which is penalised only enough to stay finite."""
    total = weights.sum() / weights.shape[1]
    curvature = 1 if task.kind == REGRESSION else 1 / 2  # of the loss, at the most
    penalties = np.append(PENALTY * len(noise) + total * curvature * noise, 0.01)[:, None]

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution = flat.reshape(len(penalties), -1)
        loss, gradient = task.loss(inputs @ solution.astype(np.float32), targets, weights)
        slope = inputs.T @ gradient.astype(np.float32) + penalties * solution
        return (loss + (penalties * solution**2).sum() / 2) / total, slope.ravel() / total

    start = np.zeros(len(penalties) * targets.shape[1])
    found = minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS})
    return found.x.reshape(len(penalties), -1)
