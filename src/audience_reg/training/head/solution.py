"""The n-gram model's direct solution, and the choice of the cosine losses' weight by the labels.

Both are ridge regressions on the texts' features. Audiences enter as further features: a first regression predicts each
article's audience vector from its text, and the classifier reads that prediction beside the text, with a weight. So the
audiences add directions to the text's own, and crowd out none. All of it is linear in the text.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from scipy.optimize import minimize
from scipy.sparse import issparse

from audience_reg.data.labels import REGRESSION, Task
from audience_reg.linalg import matmul
from audience_reg.models.ngrams_sparse import sparse_features
from audience_reg.training.head.probe import Probe, chosen_rows
from audience_reg.training.plan import Plan
from audience_reg.training.rows import read_column
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.targets.table import Targets
from audience_reg.training.teacher.terms import Terms
from audience_reg.training.training_set import TrainingSet

MOST_ROWS = 150_000  # of the labelled rows, and as many of the others
MOST_TRIED = 20_000  # the same, where the regression only stands in for another model
MOST_COMPARED = 500  # labels that choose the weight
PENALTY = 1.0  # for features of length 1 and rows of weight 1
ROUNDS = 12  # of conjugate gradients. Stopping early acts as a little more penalty
LABEL_WORTH = 6  # beside pseudo-labels, a label has this weight at the most
AUDIENCE_PENALTY = 3.0
AUDIENCE_SIZE = 16  # the leading dimensions of the audience vectors, which all count alike
WEIGHTS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)  # the values of `article_user_weight` among which the labels choose
WEIGHT_OF_TEXT = 10.0  # at this `article_user_weight`, audiences count as much as the text
CLEAR_GAIN = 0.03  # in correlation with the labels
SMALLEST_SHARE = 0.005
USUAL_FACTOR = 3.0  # from a ridge regression's scores to logits
BIAS_PENALTY = 0.1


class Features:
    """A (rows, features) matrix, kept as the factors whose product it is, which are far smaller."""

    def __init__(self, *factors: Any) -> None:
        self.factors = factors

    @cached_property
    def _transposed(self) -> list[Any]:
        return [factor.T.tocsr() if issparse(factor) else factor.T for factor in self.factors]

    def take(self, rows: np.ndarray) -> "Features":
        return Features(self.factors[0][rows], *self.factors[1:])

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """(features, k): the sum of the rows by these (rows, k) coefficients."""
        for factor in self._transposed:
            coefficients = matmul(factor, coefficients)
        return coefficients

    def scores(self, weights: np.ndarray) -> np.ndarray:
        for factor in reversed(self.factors):
            weights = matmul(factor, weights)
        return weights


class Ridge(NamedTuple):
    """A regression on centred features and targets."""

    coefficients: np.ndarray  # (rows, k), from which `Features.weights` gives its weights
    held_out: np.ndarray  # (rows, k): about what it would predict for each row, had it not seen that row


def fit_ridge(
    features: Features, targets: np.ndarray, row_weights: np.ndarray, penalty: float, beside: np.ndarray
) -> Ridge:
    """By conjugate gradients in the space of the rows. `beside` are (rows, m) further features, which are centred.

    One more target, of random signs, measures how far a row's own target moves its prediction (Hutchinson 1989).
    """
    roots = np.sqrt(row_weights, dtype=np.float32)[:, None]
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(targets), 1))

    def times_system(values: np.ndarray) -> np.ndarray:
        weighted = _centred(roots * values)
        products = _centred(features.scores(features.weights(weighted))) + beside @ (beside.T @ weighted)
        return roots * products + penalty * values

    residual = np.hstack([roots * targets, signs]).astype(np.float32)
    direction = residual.copy()
    solution = np.zeros_like(residual)
    for _ in range(ROUNDS):
        squares = np.square(residual).sum(0) + 1e-20
        product = times_system(direction)
        step = squares / ((direction * product).sum(0) + 1e-20)
        solution += step * direction
        residual -= step * product
        direction = residual + np.square(residual).sum(0) / squares * direction

    coefficients = roots * solution[:, :-1]
    kinds = np.unique(row_weights, return_inverse=True)[1]
    diagonal = np.bincount(kinds, (signs * solution)[:, -1]) / np.bincount(kinds)
    held_out = targets - coefficients / (diagonal[kinds] * row_weights).clip(min=1e-3)[:, None]
    return Ridge(_centred(coefficients), held_out)


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(0)


# The audiences


def predict_audiences(features: Features, vectors: np.ndarray) -> Ridge:
    """From the text to the leading dimensions of the audience vectors. A typical prediction has the length 1."""
    leading = _centred(vectors[:, :AUDIENCE_SIZE])
    spread = leading.std(0)
    leading = leading / np.where(spread > 1e-3 * spread.max(), spread, np.inf)
    ridge = fit_ridge(features, leading, np.ones(len(leading)), AUDIENCE_PENALTY, leading[:, :0])
    length = np.sqrt(np.square(ridge.held_out).sum(1).mean()) or 1.0
    return Ridge(ridge.coefficients / length, ridge.held_out / length)


def agreement_by_weight(features: Features, audiences: np.ndarray, labels: np.ndarray, task: Task) -> np.ndarray:
    """For each of `WEIGHTS`: how well (n, outputs) labels correlate with their predictions, each left out in turn."""
    count = len(labels)
    of_text = features.scores(features.weights(_centred(np.eye(count, dtype=np.float32))))
    audiences = _centred(audiences)
    targets = _centred(labels) / _spread(labels.mean(0), task)
    agreements = []
    for weight in WEIGHTS:
        kernel = _centred(of_text) + weight / WEIGHT_OF_TEXT * audiences @ audiences.T
        inverse = np.linalg.inv(kernel + PENALTY * np.eye(count) + 100)  # the constant stands for a free intercept
        # Without its own label a row also has another mean, which alone would make the correlation negative.
        held_out = targets * count / (count - 1) - inverse @ targets / inverse.diagonal()[:, None]
        agreements.append((held_out * targets).sum() / (np.linalg.norm(held_out) * np.linalg.norm(targets) + 1e-12))
    return np.array(agreements)


def _spread(means: np.ndarray, task: Task) -> np.ndarray | float:
    """What to divide each output by, so that a rare class counts as much as its few articles allow."""
    return 1.0 if task.kind == REGRESSION else np.sqrt(means + SMALLEST_SHARE)


def _agreements(training_set: TrainingSet, numbers: np.ndarray, features: Features, audiences: Ridge) -> np.ndarray:
    labelled = np.flatnonzero(training_set.labelled[numbers])
    compared = labelled[:: len(labelled) // MOST_COMPARED + 1]
    labels = training_set.task.targets(training_set.labels[numbers[compared]])
    return agreement_by_weight(features.take(compared), audiences.held_out[compared], labels, training_set.task)


def audiences_help(training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader) -> bool:
    """Whether the labels gain where audiences count as much as the text, as they do in a model that takes steps."""
    numbers = chosen_rows(training_set, training_set.articles.first_row, plan, MOST_TRIED)
    if plan.reads_rows:
        vectors = _centred(reader.article_vectors(numbers))
        features = Features(vectors / np.sqrt(np.square(vectors).sum(1).mean() + 1e-12))
    else:
        features = Features(Terms(training_set.article_texts.take(training_set.articles.of_row[numbers]))[:])
    agreements = _agreements(training_set, numbers, features, predict_audiences(features, targets.vectors_of(numbers)))
    return bool(agreements[-1] > agreements[0] + CLEAR_GAIN)


# The n-gram model


@dataclass(frozen=True)
class Solution(Probe):
    """A last layer, and the n-gram model's vectors that it reads."""

    embeddings: Any = None  # (features, hidden_size - 1)

    def write_into(self, model: Any, factor: float = 1.0, shift: float = 0.0) -> None:
        super().write_into(model, factor, shift)
        with torch.no_grad():
            model.model.embeddings.weight.copy_(torch.from_numpy(self.embeddings))


def solve(training_set: TrainingSet, targets: Targets, plan: Plan, model: Any) -> tuple[Solution, float]:
    """The n-gram model's weights, and the `article_user_weight` that they hold."""
    task = plan.task
    distinct = training_set.articles.first_row
    is_read = training_set.labelled[distinct] | targets.is_taught(distinct) | plan.makes_audience_vectors
    numbers = chosen_rows(training_set, distinct[is_read], plan, MOST_ROWS)
    ids = read_column(training_set.dataset, "input_ids")
    ids = ids.take(numbers) if isinstance(ids, pa.ChunkedArray) else pa.array([ids[number] for number in numbers])
    sparse = sparse_features(model.model)
    features = Features(sparse.terms(ids).matrix, sparse.matrix())

    weight = plan.weights["article_user_weight"]
    audiences = np.zeros((len(numbers), 0), np.float32)
    to_audiences = np.zeros((len(model.model.weights), 0), np.float32)
    if weight:
        predicted = predict_audiences(features, targets.vectors_of(numbers))
        if plan.chooses_cosine_weight:
            weight = WEIGHTS[_agreements(training_set, numbers, features, predicted).argmax()]
        audiences = predicted.held_out * np.sqrt(weight / WEIGHT_OF_TEXT)
        to_audiences = features.weights(predicted.coefficients)

    row_weights = _row_weights(training_set.labelled[numbers], targets.is_taught(numbers), plan)
    fitted = np.flatnonzero(row_weights)
    row_weights = row_weights[fitted]
    wanted = targets.wanted(training_set, numbers[fitted])
    means = np.average(wanted, axis=0, weights=row_weights)
    unit = np.sqrt(np.square(wanted - means).mean()) + 1e-12 if task.kind == REGRESSION else _spread(means, task)
    features = features.take(fitted)
    beside = _centred(audiences[fitted]).astype(np.float32)
    ridge = fit_ridge(features, (wanted - means) / unit, row_weights, PENALTY, beside)
    weights = features.weights(ridge.coefficients)
    weights += to_audiences @ (np.sqrt(weight / WEIGHT_OF_TEXT) * beside.T @ ridge.coefficients).astype(np.float32)

    # The article vector holds the main directions of the weights and, where there is room, the predicted audience.
    width = model.config.hidden_size - 1
    axes = np.linalg.eigh((weights.T @ weights).astype(np.float64))[1][:, ::-1][:, :width].astype(np.float32)
    embeddings = np.hstack([weights @ axes, to_audiences, np.zeros((len(weights), width), np.float32)])[:, :width]
    factor, bias = (
        (unit, means) if task.kind == REGRESSION else _link(ridge.held_out @ axes @ axes.T, wanted, row_weights, task)
    )
    head = np.pad(factor * axes, ((0, 0), (0, width + 1 - axes.shape[1])))
    middle = features.scores(embeddings).mean(0)
    return Solution(head.astype(np.float32), bias - head[:, :-1] @ middle, embeddings), weight


def _row_weights(labelled: np.ndarray, taught: np.ndarray, plan: Plan) -> np.ndarray:
    """Each term's weight is shared among its rows. A pseudo-label weighs 1, unless a label would weigh too much."""
    taught = taught & ~labelled
    if not (taught.any() and plan.weights["teacher_weight"]):
        return labelled.astype(np.float64)
    of_label = plan.weights["prediction_weight"] / max(labelled.sum(), 1)
    of_pseudo_label = plan.weights["teacher_weight"] / taught.sum()
    return (of_label * labelled + of_pseudo_label * taught) / max(
        of_pseudo_label, of_label * labelled.any() / LABEL_WORTH
    )


def _link(scores: np.ndarray, wanted: np.ndarray, row_weights: np.ndarray, task: Task) -> tuple[float, np.ndarray]:
    """The factor and the bias that make probabilities of held-out scores."""
    step = len(scores) // 5000 + 1
    scores = scores[::step]
    wanted = wanted[::step]
    weights = row_weights[::step, None] / row_weights.mean()

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        log_ratio, bias = values[0], values[1:]
        scaled = USUAL_FACTOR * np.exp(log_ratio) * scores
        loss, gradient = task.loss(scaled + bias, wanted, weights)
        slope = np.append((gradient * scaled).sum() + log_ratio, gradient.sum(0) + BIAS_PENALTY * bias)
        return loss + (log_ratio**2 + BIAS_PENALTY * bias @ bias) / 2, slope

    bounds = [(-5, 5)] + [(None, None)] * task.outputs
    found = minimize(cost, np.zeros(1 + task.outputs), jac=True, method="L-BFGS-B", bounds=bounds).x
    return USUAL_FACTOR * np.exp(found[0]), found[1:]
