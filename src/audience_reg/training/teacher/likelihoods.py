"""The likelihood of the labels, which is all that differs between one label, several labels and a number."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, log_softmax, logit, softmax

from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, is_labelled, rarest_label, task_of, to_logits
from audience_reg.data.probabilities import matching_shift
from audience_reg.training.teacher import tuning

ALIGNED_ROWS = 5000  # from which the shift to the classes' shares is found
IMAGINED_ARTICLES = 10
LEAST_OF_PRIOR = 0.1  # a class's estimated share is at least this part of its share of the labels,
LEAST_OF_PREDICTED = 0.4  # and this part of its mean prediction


class Predictions(NamedTuple):
    calibrated: np.ndarray  # (n, C), for every article
    pseudo_labels: np.ndarray  # a student's targets, for the unlabelled articles


class Likelihood:
    """`values` (n, C) holds the labels, 0 where not `known`. A prediction is `expect(offset + weighted scores)`."""

    values: np.ndarray
    offset: np.ndarray
    strata: np.ndarray  # a number for each article; folds get equally many of each
    log_scale = 0.3  # prior mean of the log of the factor between standardised scores and logits

    def __init__(self, labels: np.ndarray) -> None:
        self.known = is_labelled(labels)
        self.task = task_of(labels)

    def expect(self, logits: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood, and its gradient."""
        raise NotImplementedError

    def votes(self, scores: np.ndarray) -> np.ndarray:
        """What articles with these standardised scores tell their neighbours, on the scale of `values`."""
        return self.expect(tuning.FIRMNESS * scores + self.offset)

    def predictions(self, logits: np.ndarray) -> Predictions:
        raise NotImplementedError

    def _aligned(self, logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Probabilities, shifted until the classes are as common as `shares` says. Else a rare class would die out."""
        sample = logits[:: 1 + len(logits) // ALIGNED_ROWS]
        imagined = np.tile(to_logits(shares, self.task), (IMAGINED_ARTICLES, 1))
        return self.expect(logits + matching_shift(np.vstack([sample, imagined]), shares, self.task))


class SingleLabel(Likelihood):
    def __init__(self, labels: np.ndarray, classes: int) -> None:
        super().__init__(labels)
        self._present = np.unique(labels[self.known])  # a class without a label is not taught
        self._classes = classes
        self.strata = np.where(self.known, np.searchsorted(self._present, labels), -1)
        self.values = (labels[:, None] == self._present).astype(np.float32)
        self._prior = self.values.sum(0, dtype=np.float64) / self.known.sum()
        self.offset = np.log(self._prior)

    def expect(self, logits: np.ndarray) -> np.ndarray:
        # Classes first: NumPy is several times slower along a short last axis.
        return np.moveaxis(softmax(np.moveaxis(logits, -1, 0).copy(), axis=0), 0, -1).copy()

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(logits, axis=1)
        return -(logs * values).sum(), np.exp(logs) - values

    def votes(self, scores: np.ndarray) -> np.ndarray:
        return self.expect(tuning.FIRMNESS * scores)

    def predictions(self, logits: np.ndarray) -> Predictions:
        unknown = ~self.known
        shares = self._class_shares(self.expect(logits))
        judged = self._aligned(logits, np.average([self._prior, shares], axis=0, weights=np.bincount(unknown, None, 2)))
        pseudo_labels = self._aligned(tuning.SHARPNESS * logits[unknown], shares)
        return Predictions(self._widened(judged), self._widened(pseudo_labels))

    def _widened(self, probabilities: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(probabilities), self._classes))
        wide[:, self._present] = probabilities
        return wide

    def _class_shares(self, probabilities: np.ndarray) -> np.ndarray:
        """How common each class is among the unlabelled articles: as among the labels, unless that is clearly false.

        People often label equally many of each class, however rare one is. The unlabelled articles' mean prediction
        is then another mixture of the classes' mean cross-fitted predictions, and the mixture can be solved for.
        """
        known = self.known
        labels = self.strata
        prior = self._prior
        if known.all() or np.bincount(labels[known]).min() < 3:
            return prior
        means = np.array([probabilities[labels == label].mean(0) for label in range(len(prior))])
        # One imagined error keeps a few labels that were all judged rightly from passing for certainty.
        variance = (((probabilities[known] - means[labels[known]]) ** 2).sum(0) + 0.5) / (known.sum() - len(prior))
        error = np.sqrt(variance * (1 / known.sum() + 1 / (~known).sum()))
        observed = probabilities[~known].mean(0)
        if (np.abs(observed - prior @ means) < tuning.SHIFT_ERRORS * error).all():
            return prior
        pull = np.eye(len(prior)) / tuning.SHARE_SPREAD
        shares, _ = nnls(np.vstack([(means / error).T, pull]), np.r_[observed / error, pull @ prior])
        # Where people labelled the likeliest articles, the other class's labelled ones resemble the rare class too,
        # and the mixture leaves it no share at all. A student suffers more from too small a share than too large a one.
        shares = np.maximum(shares, np.maximum(LEAST_OF_PRIOR * prior, LEAST_OF_PREDICTED * observed))
        return shares / shares.sum()


class MultiLabel(Likelihood):
    log_scale = 0.0

    def __init__(self, labels: np.ndarray) -> None:
        super().__init__(labels)
        self.values = np.where(self.known[:, None], labels, 0).astype(np.float32)
        counts = self.values.sum(0, dtype=np.float64)
        self._prior = (counts + 0.5) / (self.known.sum() + 1)
        self.offset = logit(self._prior)
        self.strata = rarest_label(self.values)

    def expect(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        return (np.logaddexp(0, logits) - logits * values).sum(), expit(logits) - values

    def predictions(self, logits: np.ndarray) -> Predictions:
        targets = self._aligned(tuning.SHARPNESS * logits[~self.known], self._prior)
        targets = targets.clip(min=1e-6)  # a row of zeros means a labelled article
        return Predictions(self._aligned(logits, self._prior), targets)


class Regression(Likelihood):
    log_scale = -0.7

    def __init__(self, labels: np.ndarray) -> None:
        super().__init__(labels)
        self._mean = labels[self.known].mean(dtype=np.float64)
        self._spread = labels[self.known].std(dtype=np.float64)
        self.values = np.where(self.known, (labels - self._mean) / self._spread, 0).astype(np.float32)[:, None]
        self.offset = np.zeros(1)
        self.strata = self.values[:, 0]

    def expect(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Normal errors of unknown variance, with one imagined error of typical size."""
        errors = logits - values
        squares = (errors**2).sum() + 1
        return len(errors) * np.log(squares) / 2, len(errors) * errors / squares

    def votes(self, scores: np.ndarray) -> np.ndarray:
        return tuning.REGRESSION_VOTE * scores

    def predictions(self, logits: np.ndarray) -> Predictions:
        seen = self.values[self.known]
        judged = self._mean + self._spread * logits.clip(seen.min(), seen.max())
        return Predictions(judged, judged[~self.known])


def likelihood_of(labels: np.ndarray, classes: int) -> Likelihood:
    if task_of(labels) == SINGLE_LABEL:
        return SingleLabel(labels, classes)
    return MultiLabel(labels) if task_of(labels) == MULTI_LABEL else Regression(labels)
