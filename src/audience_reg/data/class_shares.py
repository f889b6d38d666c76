"""Hold labelled articles against unlabelled ones, by what can be measured of both, such as a model's scores.

A labelled article's scores must come from a model that did not see its label. Only then would the two kinds look alike
if the labels were a random sample.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from audience_reg.data.probabilities import effective_count

SMALLEST_GAP = 0.15  # in standard deviations. A large corpus proves smaller ones too, which change no figure
DRAWS = 200
IMAGINED = 0.5  # articles of each class that look like any other, as in Jeffreys' prior
SUM_TO_ONE = 100.0  # the weight of that condition in the least squares


@dataclass(frozen=True)
class Measured:
    """The same D measures of the labelled articles, (n, D), and of the unlabelled ones, (m, D)."""

    labelled: np.ndarray
    unlabelled: np.ndarray
    unlabelled_share: float  # of the corpus, of which the two may be samples

    def differ(self, level: float, weights: np.ndarray | None = None, smallest_gap: float = SMALLEST_GAP) -> bool:
        """Whether a test at this `level` finds that the labelled articles have other means than the corpus."""
        from scipy import stats  # slow to import

        count = len(self.labelled)
        weights = np.ones(count) if weights is None else weights
        # The labelled articles are a part of the corpus too.
        parts = weights / weights.sum() - (1 - self.unlabelled_share) / count
        gaps = np.abs(parts @ self.labelled - self.unlabelled_share * self.unlabelled.mean(axis=0))

        # The scores of a rare class are skewed, and the larger of the two variances is safe in both directions.
        own_mean = np.average(self.labelled, axis=0, weights=weights)
        own_variance = np.average((self.labelled - own_mean) ** 2, axis=0, weights=weights)
        spread = np.sqrt(np.maximum(own_variance, self.unlabelled.var(axis=0))) + 1e-6
        errors = spread * np.sqrt(parts @ parts + self.unlabelled_share**2 / len(self.unlabelled))
        critical = stats.t.isf(level / 2 / len(gaps), max(effective_count(weights) - 1, 1))
        return bool(((gaps > critical * errors) & (gaps > smallest_gap * spread)).any())

    def class_shares(self, classes: np.ndarray) -> np.ndarray:
        """(DRAWS, K): how common the labelled articles' K `classes`, numbered from 0, may be in the corpus.

        If people picked articles by their class alone, the unlabelled articles' mean is a mixture of the classes'
        means, and the mixture can be solved for (Lipton, Wang and Smola 2018). The draws are a Bayesian bootstrap's.
        """
        rng = np.random.default_rng(0)
        members = (classes == np.arange(classes.max() + 1)[:, None]).astype(np.float64)
        count = len(members)
        own_shares = members.mean(axis=1)
        scale = self.labelled.std() or 1.0
        observed = self.unlabelled.mean(axis=0)
        observed_error = self.unlabelled.std(axis=0) / np.sqrt(len(self.unlabelled))
        # What the measures cannot tell apart stays as it is among the labels.
        conditions = np.vstack([SUM_TO_ONE * np.ones(count), 0.05 * np.eye(count)])

        draws = []
        for _ in range(DRAWS):
            weights = members * rng.exponential(size=len(classes))
            weights[np.arange(count), rng.integers(len(classes), size=count)] += rng.gamma(IMAGINED, size=count)
            means = weights @ self.labelled / weights.sum(axis=1, keepdims=True)
            wanted = rng.normal(observed, observed_error)
            shares, _ = nnls(np.vstack([means.T / scale, conditions]), np.r_[wanted / scale, conditions @ own_shares])
            draws.append(shares / shares.sum())
        return self.unlabelled_share * np.array(draws) + (1 - self.unlabelled_share) * own_shares
