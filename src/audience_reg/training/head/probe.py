"""Start a pretrained model's new head from a linear probe, then fine-tune (Kumar et al. 2022, arXiv 2202.10054).

From a random head, the first few hundred steps go on finding it, and the encoder is bent to suit it meanwhile.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from torch import nn

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Task
from audience_reg.models.pooling import backbone_of, without_adapter

MOST_ROWS = 10_000  # of the labelled rows, and as many of the others
LABEL_WORTH = 4  # a label weighs as much as this many pseudo-labels
PENALTY = 0.25  # the L2 penalty, for each feature, with the features' mean variance at 1
RARITY_POWER = 0.5  # a class weighs by its share to the negative of this, so that a rare one is not penalised away
MAX_ITERATIONS = 200
SHIFT_PENALTY = 4.0  # on a later shift of the bias, so that a few rows of a rare class cannot move it far
TRAINED_LOSS = 0.9  # a head whose loss is under this share of a constant's has learned these labels


@dataclass(frozen=True)
class Probe:
    """A linear layer that was fitted to what the head reads."""

    weight: np.ndarray  # (outputs, features)
    bias: np.ndarray | None

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + (0 if self.bias is None else self.bias)

    @classmethod
    def of_layer(cls, layer: nn.Linear) -> "Probe":
        bias = None if layer.bias is None else layer.bias.detach().float().cpu().numpy()
        return cls(layer.weight.detach().float().cpu().numpy(), bias)


def has_met_a_trainer(model: nn.Module | None) -> bool:
    """Whether accelerate has prepared this model before, as any `Trainer` has it do."""
    return getattr(model, "_is_accelerate_prepared", False)


def is_new_head(model: nn.Module, layer: nn.Linear, *, met_a_trainer: bool) -> bool:
    """Whether this last layer is as it was initialised: not loaded, trained or frozen by the caller."""
    if not layer.weight.requires_grad or _was_loaded(model, layer):
        return False
    if has_zero_bias(layer):
        return True
    # torch counts changes in place, of which initialising is one. It misses those of `Trainer`'s fused optimizer.
    if met_a_trainer or layer.weight._version > 1:
        return False
    return layer.bias is None or layer.bias._version == 1  # a copy starts its count at 0, whatever it has learned


def has_zero_bias(layer: nn.Linear) -> bool:
    """Every family of transformers starts the bias at 0, and the first step moves it. A plain `nn.Linear` does not."""
    return layer.bias is not None and not layer.bias.any()


def _was_loaded(model: nn.Module, layer: nn.Linear) -> bool:
    """transformers marks the weights that it loaded. A copy loses the marks, and then the saved class has to tell."""

    def is_marked(weight: torch.Tensor) -> bool:
        return getattr(weight, "_is_hf_initialized", False)

    classifier = without_adapter(model)
    backbone = {id(weight) for weight in backbone_of(model).parameters()}
    if not any(map(is_marked, classifier.parameters())):
        saved_as = classifier.config.architectures or []
        return any(name.endswith("ForSequenceClassification") for name in saved_as)
    # PEFT trains a copy of the head, and keeps the original beside it.
    heads = [one for one in classifier.parameters() if one.shape == layer.weight.shape and id(one) not in backbone]
    return any(map(is_marked, heads))


def has_learned(head: Probe, task: Task, features: np.ndarray, targets: np.ndarray) -> bool:
    """Whether a head predicts these targets clearly better than their mean does."""
    weights = np.ones((len(targets), 1))
    loss, _ = _loss(task, head.logits(features), targets, weights)
    mean = np.broadcast_to(_link(task, targets.mean(0)), targets.shape)
    return loss < TRAINED_LOSS * _loss(task, mean, targets, weights)[0]


def choose_rows(labelled: np.ndarray, taught: np.ndarray, seed: int) -> np.ndarray:
    """The sorted numbers of the rows to fit on. `taught` marks those that have a pseudo-label."""
    rng = np.random.default_rng(seed)
    parts = [rng.permutation(np.flatnonzero(mask))[:MOST_ROWS] for mask in (labelled, taught)]
    return np.sort(np.concatenate(parts))


def as_targets(task: Task, labels: np.ndarray) -> np.ndarray:
    """(n, outputs): labels in the form that pseudo-labels have."""
    if task.kind == SINGLE_LABEL:
        return (labels[:, None] == np.arange(task.outputs)).astype(np.float64)
    return labels.reshape(len(labels), -1).astype(np.float64)


def fit_probe(task: Task, features: np.ndarray, targets: np.ndarray, labelled: np.ndarray, *, has_bias: bool) -> Probe:
    """Logistic regression on soft targets, or ridge regression for a number.

    Rare classes are weighted up while it is fitted, and the bias takes that out again, so its probabilities are true.

    Args:
        task: The kind of labels.
        features: (n, features), what the head reads.
        targets: (n, outputs), labels and pseudo-labels.
        labelled: (n,) bool, which of them are labels.
        has_bias: Whether the layer has one. A decoder's has none.
    """
    # The direction in which the features are nearest to constant stands in for a bias that the layer lacks.
    constant_direction = None if has_bias else _nearest_to_constant(features)
    constant = np.ones(len(features)) if constant_direction is None else features @ constant_direction
    mean = features.mean(0)
    centred = features - np.outer(constant, mean)
    scale = np.sqrt(np.mean(centred**2)) or 1.0
    inputs = np.column_stack([centred / scale, constant]).astype(np.float32)

    row_weights = np.where(labelled & ~labelled.all(), LABEL_WORTH, 1.0)[:, None]
    shares = np.average(targets, axis=0, weights=row_weights[:, 0])
    if task.kind == REGRESSION:
        spread = targets.std(0) + 1e-12
        solution = _minimise(task, inputs, (targets - shares) / spread, row_weights) * spread
        solution[-1] += shares
    else:
        weighted_targets, weights, log_boost = _weigh_up_rare_classes(task, targets, shares)
        solution = _minimise(task, inputs, weighted_targets, weights * row_weights)
        solution[-1] -= log_boost

    weight = solution[:-1] / scale
    intercept = solution[-1] - mean @ weight
    if constant_direction is None:
        return Probe(weight.T.astype(np.float32), intercept.astype(np.float32))
    return Probe((weight + np.outer(constant_direction, intercept)).T.astype(np.float32), None)


def fit_shift(task: Task, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(outputs,): what to add to all these logits, so that their mean score is that of the targets."""
    weights = np.ones((len(targets), 1))

    def cost(shift: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _loss(task, logits + shift, targets, weights)
        return loss + SHIFT_PENALTY * (shift**2).sum() / 2, gradient.sum(0) + SHIFT_PENALTY * shift

    return minimize(cost, np.zeros(task.outputs), jac=True, method="L-BFGS-B").x


def _nearest_to_constant(features: np.ndarray) -> np.ndarray:
    """The direction u for which `features @ u` is nearest to 1 in every row."""
    gram = features.T.astype(np.float64) @ features
    ridge = 1e-3 * len(features) * features.var(0).mean() + 1e-9
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), features.sum(0, dtype=np.float64))


def _weigh_up_rare_classes(
    task: Task, targets: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Targets and weights under which rare classes count for more, and what that adds to each logit."""
    least = 1 / len(targets)
    if task.kind == MULTI_LABEL:
        boost = ((1 - shares).clip(min=least) / shares.clip(min=least)) ** RARITY_POWER
        weights = boost * targets + (1 - targets)
        return boost * targets / weights, weights / weights.mean(0), np.log(boost)
    boost = shares.clip(min=least) ** -RARITY_POWER
    weights = (boost * targets).sum(1, keepdims=True)
    return boost * targets / weights, weights / weights.mean(), np.log(boost / boost.min())


def _minimise(task: Task, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(features + 1, outputs). The last row is the intercept, which is penalised only enough to stay finite."""
    penalties = np.full((inputs.shape[1], 1), PENALTY * (inputs.shape[1] - 1))
    penalties[-1] = 0.01
    total = weights.sum() / weights.shape[1]

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution = flat.reshape(len(penalties), -1)
        loss, gradient = _loss(task, inputs @ solution.astype(np.float32), targets, weights)
        slope = inputs.T @ gradient.astype(np.float32) + penalties * solution
        return (loss + (penalties * solution**2).sum() / 2) / total, slope.ravel() / total

    start = np.zeros(len(penalties) * targets.shape[1])
    found = minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS})
    return found.x.reshape(len(penalties), -1)


def _loss(task: Task, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted loss, summed over rows, and its gradient in the logits. scikit-learn takes no soft targets."""
    logits = logits.astype(np.float64)
    if task.kind == SINGLE_LABEL:
        logs = log_softmax(logits, axis=1)
        return -(weights * targets * logs).sum(), weights * (np.exp(logs) - targets)
    if task.kind == MULTI_LABEL:
        return (weights * (np.logaddexp(0, logits) - logits * targets)).sum(), weights * (expit(logits) - targets)
    return (weights * (logits - targets) ** 2).sum() / 2, weights * (logits - targets)


def _link(task: Task, means: np.ndarray) -> np.ndarray:
    """The logits that predict these means."""
    if task.kind == REGRESSION:
        return means
    means = means.clip(1e-9, 1 - 1e-9)
    return np.log(means / (1 - means)) if task.kind == MULTI_LABEL else np.log(means)
