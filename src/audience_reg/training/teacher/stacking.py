"""Weigh learners by how well they predict the labels that they did not see."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from audience_reg.parallel import progress
from audience_reg.training.teacher.learners import Folds

WEIGHT_SPREAD = 0.15  # prior standard deviation of a learner's weight: 30 labels barely move it, 500 decide it
LOG_SCALE_BOUNDS = (-5, 3)
MAX_LABELS = 5000  # from which the weights are found,
MAX_SCORES = 100_000  # and the most of those labels times the classes


class Stack:
    """The weighted sum of some learners' scores, as calibrated `logits` (n, C).

    Each row of `priors` is a hypothesis on the weights before any label is seen, and `log_scale` one on their common
    factor. The labels refine each row, and the results are averaged by how well they explain them.
    """

    def __init__(self, learners: Sequence[np.ndarray], priors: np.ndarray, folds: Folds, log_scale: float) -> None:
        self._folds = folds
        self._priors = priors
        self._log_scale = log_scale
        scores = np.stack([folds.out_of_fold(learner) for learner in learners], axis=2, dtype=np.float32)
        if folds.covers_every_class:
            scores -= scores[folds.held_out].mean(0)  # the offset describes the labelled articles, not always the rest
        self._scores = scores[folds.known]
        self._counted = np.isin(folds.known, folds.held_out)
        self.weights = self._fit(self._counted)
        self.logits = scores @ self.weights.astype(np.float32) + folds.likelihood.offset

    @property
    def shares(self) -> np.ndarray:
        """The weights, as parts of 1."""
        weights = self.weights if self.weights.any() else np.eye(len(self.weights))[0]
        return weights / weights.sum()

    def cross_fitted(self) -> np.ndarray:
        """`logits`, with those of the labelled articles by weights from the other folds.

        Weights fitted on all would favour whichever learner happens to agree with a wrong label.
        """
        folds = self._folds
        logits = self.logits.copy()
        fold_of = folds.fit_of[folds.known]
        for fold in progress("Judging labelled articles", np.unique(fold_of).tolist()):
            inside = fold_of == fold
            weights = self._fit(self._counted & ~inside)
            logits[folds.known[inside]] = self._scores[inside] @ weights + folds.likelihood.offset
        return logits

    def _fit(self, counted: np.ndarray) -> np.ndarray:
        """A weight of 0 or more for each learner, from the labelled articles that are `counted`."""
        likelihood = self._folds.likelihood
        places = np.flatnonzero(counted)[: min(MAX_LABELS, MAX_SCORES // self._scores.shape[1])]
        values = likelihood.values[self._folds.known[places]]
        scores = self._scores[places].astype(np.float64).reshape(values.size, self._scores.shape[2])

        def cost(point: np.ndarray, prior: np.ndarray) -> tuple[float, np.ndarray]:
            """The negative log posterior and its gradient, at the log of the common factor and then the weights."""
            scale = np.exp(point[0])
            weights = point[1:]
            logits = (scores @ (scale * weights)).reshape(values.shape) + likelihood.offset
            loss, gradient = likelihood.loss(logits, values)
            slope = scale * (gradient.ravel() @ scores)
            scale_excess = point[0] - self._log_scale
            pull = (weights - prior) / WEIGHT_SPREAD**2
            penalty = (scale_excess**2 + pull @ (weights - prior)) / 2
            return loss + penalty, np.append(slope @ weights + scale_excess, slope + pull)

        bounds = [LOG_SCALE_BOUNDS] + [(0, None)] * scores.shape[1]
        starts = np.insert(self._priors, 0, self._log_scale, axis=1)
        fits = [minimize(cost, start, start[1:], jac=True, bounds=bounds, tol=1e-5) for start in starts]
        return softmax([-fit.fun for fit in fits]) @ [np.exp(fit.x[0]) * fit.x[1:] for fit in fits]
