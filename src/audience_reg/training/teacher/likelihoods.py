"""The likelihood of the labels, which is all that differs between one label, several labels and a number."""

from typing import Any

import numpy as np
from scipy.special import softmax

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Task, is_labelled, rarest_label, task_of
from audience_reg.data.probabilities import Measured, matching_shift

SHARPNESS = 2.0  # logits are multiplied by this: a student learns a little more from firmer targets
FIRMNESS = 2.0  # from standardised scores to the logits of a vote
REGRESSION_VOTE = 0.7  # from standardised scores to a vote on a number
SHIFT_PENALTY = 0.3  # the precision of the prior on a shift of the logits
ALIGNED_ROWS = 5000  # from which the shift to given shares is found
HAND_PICKED_LEVEL = 0.005  # of the test that the labelled articles have another mix of classes than the rest
MOST_ESTIMATED_SHARES = 100  # classes. With more, each one's share is too small to estimate from scores
IMAGINED_LABELS = 0.5  # of a class that has only a description
EXCESS_ERRORS = 2  # standard errors by which its lookalikes must be commoner among the unlabelled articles
FEWEST_IN_CLASS = 3  # labels, for that test
LEAST_OF_PRIOR = 0.1  # a class's estimated share is at least this part of its share of the labels,
LEAST_OF_PREDICTED = 0.4  # and this part of its mean prediction


class Likelihood:
    """For several labels an article. A prediction is `expect(offset + weighted scores)`.

    Attributes:
        values: (n, C), the labels, and 0 where not `known`.
        columns: The class or label of each column of `values`.
        strata: A number for each article; folds get equally many of each.
        log_scale: The prior mean of the log of the factor between standardised scores and logits.
    """

    log_scale = 0.0

    def __init__(self, labels: np.ndarray, outputs: int, described: Any = ()) -> None:
        self.columns = np.arange(outputs)
        self._described = np.array(described, int)
        self.known = is_labelled(labels)
        self.task = Task(task_of(labels), outputs)
        self._read(labels)

    def _read(self, labels: np.ndarray) -> None:
        self.values = np.nan_to_num(labels)
        self.strata = rarest_label(self.values)
        self._prior = (self.values.sum(0, dtype=np.float64) + 0.5) / (self.known.sum() + 1)
        self.offset = self.task.link(self._prior)

    def expect(self, logits: np.ndarray) -> np.ndarray:
        return self.task.activate(logits)

    def beliefs(self, logits: np.ndarray) -> np.ndarray:
        """The labels, and predictions where there is none."""
        return np.where(self.known[:, None], self.values, self.expect(logits))

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood, and its gradient."""
        return self.task.loss(logits, values)

    def votes(self, scores: np.ndarray) -> np.ndarray:
        """What articles with these standardised scores tell their neighbours, on the scale of `values`."""
        return self.expect(FIRMNESS * scores + self.offset)

    def shift(self, logits: np.ndarray) -> np.ndarray:
        """(C,): the bias that the labels bear out, fitted on the labelled articles' own logits.

        So the labels' shares are evidence, with their sampling error. If a draw has few of a class by chance, the
        logits of its articles show that too, and the other articles are not forced to the same shares.
        """
        return matching_shift(logits[self.known], self._prior, self.task.kind, penalty=SHIFT_PENALTY)

    def judged(self, logits: np.ndarray) -> np.ndarray:
        """Predictions in the form of the caller's labels."""
        return self.expect(logits).clip(min=1e-6)  # to a student, a row of zeros means a labelled article

    def pseudo_labels(self, logits: np.ndarray) -> np.ndarray:
        """Firmer predictions, in which each class is as common as before. Else a rare one would die out."""
        sharpened = SHARPNESS * logits
        return self.judged(sharpened + self._aligning(sharpened, self.expect(logits).mean(0)))

    def _aligning(self, logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
        sample = logits[:: 1 + len(logits) // ALIGNED_ROWS]
        return matching_shift(sample, shares, self.task.kind, penalty=SHIFT_PENALTY)


class SingleLabel(Likelihood):
    """Its columns are the classes that have a label or a description. The others are not taught."""

    log_scale = 0.3

    def _read(self, labels: np.ndarray) -> None:
        self.columns = np.union1d(labels[self.known], self._described)
        self.values = (labels[:, None] == self.columns).astype(np.float32)
        self.strata = self.values.argmax(1)
        self._counts = self.values.sum(0, dtype=np.float64)
        imagined = self._counts.clip(min=IMAGINED_LABELS)
        self._prior = imagined / imagined.sum()
        self.offset = np.log(self._prior)

    def expect(self, logits: np.ndarray) -> np.ndarray:
        # Classes first: NumPy is several times slower along a short last axis.
        return np.moveaxis(softmax(np.moveaxis(logits, -1, 0).copy(), axis=0), 0, -1).copy()

    def votes(self, scores: np.ndarray) -> np.ndarray:
        return self.expect(FIRMNESS * scores)

    def shift(self, logits: np.ndarray) -> np.ndarray:
        """People often label equally many of each class. If that shows, the shares are estimated under label shift."""
        known = self.known
        if known.all():
            return super().shift(logits)
        if not self._counts.all():
            # A class without a label is rare, unless clearly more of the unlabelled articles resemble it than of the
            # labelled.
            even = self.expect(logits - self.offset)
            error = even.std(0) / np.sqrt(known.sum())
            excess = even[~known].mean(0) - even[known].mean(0) - EXCESS_ERRORS * error
            shares = self.expect(logits[~known] + super().shift(logits)).mean(0)
            shares = np.maximum(shares, excess * (self._counts == 0))
        elif self._counts.min() < FEWEST_IN_CLASS or len(self.columns) > MOST_ESTIMATED_SHARES:
            return super().shift(logits)
        else:
            predicted = self.expect(logits)
            measured = Measured(predicted[known], predicted[~known], unlabelled_share=1.0)
            if not measured.differ(HAND_PICKED_LEVEL):
                return super().shift(logits)
            # Where people labelled the likeliest articles, the other class's labelled ones resemble the rare class too,
            # and the mixture leaves it no share at all. A student suffers more from too small a share than too large.
            least = np.maximum(LEAST_OF_PRIOR * self._prior, LEAST_OF_PREDICTED * measured.unlabelled.mean(0))
            shares = measured.class_shares(self.strata[known]).mean(0).clip(min=least)
        return self._aligning(logits[~known], shares / shares.sum())

    def judged(self, logits: np.ndarray) -> np.ndarray:
        judged = np.zeros((len(logits), self.task.outputs))
        judged[:, self.columns] = self.expect(logits)
        return judged


class Regression(Likelihood):
    """Its values are standardised."""

    log_scale = -0.7

    def _read(self, labels: np.ndarray) -> None:
        self._mean = np.nanmean(labels, dtype=np.float64)
        self._spread = np.nanstd(labels, dtype=np.float64)
        self.strata = np.nan_to_num((labels - self._mean) / self._spread).astype(np.float32)
        self.values = self.strata[:, None]
        self.offset = np.zeros(1)

    def loss(self, logits: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Normal errors of unknown variance, with one imagined error of typical size."""
        errors = logits - values
        squares = (errors**2).sum() + 1
        return len(errors) * np.log(squares) / 2, len(errors) * errors / squares

    def votes(self, scores: np.ndarray) -> np.ndarray:
        return REGRESSION_VOTE * scores

    def shift(self, logits: np.ndarray) -> np.ndarray:
        return self.offset

    def judged(self, logits: np.ndarray) -> np.ndarray:
        return self._mean + self._spread * logits.clip(self.values.min(), self.values.max())

    pseudo_labels = judged


LIKELIHOODS = {SINGLE_LABEL: SingleLabel, MULTI_LABEL: Likelihood, REGRESSION: Regression}
