"""Make scores mean what they say: one factor on the logits, as in temperature scaling, and a shift for each label.

The shifts make each label's mean probability its share of the articles, which no factor can do for a rare class.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar

from audience_reg.data.labels import MULTI_LABEL, activate, task_of
from audience_reg.data.probabilities import effective_count, matching_shift, to_logits, truth_table

FEWEST_LABELS = 10
MOST_LABELS = 5000  # more would not move one number
LOG_FACTOR_BOUNDS = (-4, 4)
PRIOR_SD = 1.0  # of the factor's logarithm. Without a prior it runs off when a few labels are all predicted right
SLIPS = 0.002  # the share of labels taken to be arbitrary, so that a few wrong ones cannot decide
IMAGINED_LABELS = 0.25  # of each class, so that one without a label stays possible


@dataclass(frozen=True)
class Calibration:
    """The calibrated logits are `factor` times the model's, plus `shift` (C,).

    `prior` (C,) are the logits for a text of which the model knows no word, if they are known. `lean` (C,) is
    added to the calibrated logits to decide. Without one, every decision stays as it was.
    """

    factor: float
    shift: np.ndarray
    prior: np.ndarray | None = None
    lean: np.ndarray | None = None

    @property
    def decision_shift(self) -> np.ndarray:
        return -self.shift if self.lean is None else self.lean

    def apply(self, probabilities: np.ndarray, task: str) -> np.ndarray:
        return activate(self.factor * to_logits(probabilities, task) + self.shift, task)


def fit_calibration(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None = None, *, shifts: bool = True
) -> Calibration:
    """The calibration for a model that gave these probabilities on labels that it did not train on.

    `weights` say how many articles each label stands for. Without `shifts`, only the factor is fitted.
    """
    task = task_of(labels)
    classes = probabilities.shape[1]
    choices = 2 if task == MULTI_LABEL else classes
    step = len(labels) // MOST_LABELS + 1
    truth = truth_table(labels, classes)[::step]
    logits = to_logits(probabilities[::step], task)
    weights = np.ones(len(truth)) if weights is None else weights[::step]
    weights = weights * effective_count(weights) / weights.sum()
    shares = (weights @ truth + IMAGINED_LABELS) / (weights.sum() + choices * IMAGINED_LABELS)

    def with_factor(log_factor: float) -> Calibration:
        factor = float(np.exp(log_factor))
        return Calibration(factor, matching_shift(factor * logits, shares, task, weights) if shifts else 0 * shares)

    def cost(log_factor: float) -> float:
        """The negative log posterior."""
        calibration = with_factor(log_factor)
        scaled = activate(calibration.factor * logits + calibration.shift, task)
        chances = np.where(truth, scaled, 1 - scaled) if task == MULTI_LABEL else scaled[truth][:, None]
        log_likelihood = weights @ np.log((1 - SLIPS) * chances + SLIPS / choices).sum(axis=1)
        return (log_factor / PRIOR_SD) ** 2 / 2 - log_likelihood

    best = minimize_scalar(cost, bounds=LOG_FACTOR_BOUNDS, method="bounded", options={"xatol": 0.01})
    return replace(with_factor(best.x), prior=to_logits(shares, task))
