"""Arithmetic on (n, C) probabilities, for one label an article or several, and on the classes' shares."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize, nnls

from audience_reg.data.labels import MULTI_LABEL, Task

RARE = 1 / 3  # of an even share: under a sixth of the articles, with two classes
SMALLEST_GAP = 0.15  # in standard deviations. A large corpus proves smaller ones too, which change no figure
DRAWS = 200
DRAWN_SHARES = 20_000  # the most draws times classes, since each draw solves for every class
IMAGINED = 0.5  # articles of each class that look like any other, as in Jeffreys' prior
SUM_TO_ONE = 100.0  # the weight of that condition in the least squares


def truth_table(labels: np.ndarray, classes: int) -> np.ndarray:
    """(n, C) bool: the labels that apply."""
    return labels > 0.5 if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def decisions(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Bool, shaped like `probabilities`: the likeliest class, or every label that is likelier than not."""
    if task == MULTI_LABEL:
        return probabilities > 0.5
    return probabilities.argmax(axis=-1)[..., None] == np.arange(probabilities.shape[-1])


def matching_shift(
    logits: np.ndarray, shares: np.ndarray, task: str, weights: np.ndarray | None = None, penalty: float = 0.0
) -> np.ndarray:
    """(C,): what to add to the logits so that each label's mean prediction is its entry in `shares`.

    It is the bias of least loss on labels with those shares, where a row counts as one label or as its weight. With a
    `penalty`, the precision of a normal prior on the shift, the shares are evidence and few rows cannot move it far.
    """
    weights = np.ones(len(logits)) if weights is None else weights
    total = weights.sum()
    logits = np.asfortranarray(logits)  # NumPy is slow along a short last axis
    loss_of = Task(task, len(shares)).loss

    def cost(shift: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = loss_of(logits + shift, shares, weights[:, None])
        return (loss + penalty * shift @ shift / 2) / total, (gradient.sum(0) + penalty * shift) / total

    return minimize(cost, np.zeros(len(shares)), jac=True, method="L-BFGS-B", tol=1e-12, options={"gtol": 1e-6}).x


def effective_count(weights: np.ndarray) -> float:
    """How many equal parts these unequal ones are worth (Kish 1965)."""
    squares = (weights.astype(np.float64) ** 2).sum()
    return float(weights.sum() ** 2 / squares) if squares else 0.0


def label_shares(labels: np.ndarray, classes: int, weights: np.ndarray | None = None) -> np.ndarray:
    """(C,): the share of these labelled articles that has each label."""
    return np.average(truth_table(labels, classes), axis=0, weights=weights)


def are_rare(shares: np.ndarray, task: str) -> np.ndarray:
    """(C,) bool: the labels that occur, but far less often than they would if all were equally common."""
    even_share = 0.5 if task == MULTI_LABEL else 1 / max(int(np.count_nonzero(shares)), 1)
    return (shares > 0) & (shares < RARE * even_share)


@dataclass(frozen=True)
class Measured:
    """The same D measures of the labelled articles, (n, D), and of the unlabelled ones, (m, D).

    A labelled article's scores must come from a model that did not see its label. Only then would the two kinds look
    alike if the labels were a random sample.
    """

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
        """(draws, K): how common the labelled articles' K `classes`, numbered from 0, may be in the corpus.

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
        for _ in range(np.clip(DRAWN_SHARES // count, 10, DRAWS)):
            weights = members * rng.exponential(size=len(classes))
            weights[np.arange(count), rng.integers(len(classes), size=count)] += rng.gamma(IMAGINED, size=count)
            means = weights @ self.labelled / weights.sum(axis=1, keepdims=True)
            wanted = rng.normal(observed, observed_error)
            shares, _ = nnls(np.vstack([means.T / scale, conditions]), np.r_[wanted / scale, conditions @ own_shares])
            draws.append(shares / shares.sum())
        return self.unlabelled_share * np.array(draws) + (1 - self.unlabelled_share) * own_shares
