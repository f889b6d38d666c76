"""Make up for the links that parts cut: an article also hears how its users' articles were judged in the other parts.

A user's *leaning* is the mean judgement of those articles, against that of all articles. It takes one sum for each
user, which is all that the processes exchange.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import logit

from audience_reg.data import Audiences
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, task_of
from audience_reg.training import processes
from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.dealing import Parts
from audience_reg.training.teacher.inputs import Articles
from audience_reg.training.teacher.sparse import matmul


@dataclass(frozen=True)
class _PartShares:
    """Who shared the articles that were dealt to one part."""

    rows: np.ndarray  # the articles' numbers in the corpus
    users: np.ndarray  # the users' numbers in the corpus
    members: csr_matrix  # those articles by those users

    @classmethod
    def of(cls, audiences: Audiences, rows: np.ndarray) -> "_PartShares":
        chosen = audiences.take(rows)
        users, columns = np.unique(chosen.indices, return_inverse=True)
        ones = np.ones(len(columns), np.float32)
        return cls(rows, users, csr_matrix((ones, columns, chosen.indptr), (len(rows), len(users))))

    def sums(self, beliefs: np.ndarray) -> np.ndarray:
        """(users, C + 1): the sum of the beliefs about each user's articles in this part, and then their number."""
        return matmul(self.members.T, np.column_stack([beliefs[self.rows], np.ones(len(self.rows))]))


class Leanings:
    """What the users of each article say about it, going by their articles in other parts."""

    def __init__(self, articles: Articles, parts: Parts) -> None:
        audiences = articles.audiences.ids
        assert audiences is not None
        self._articles = articles
        self._likelihood = articles.likelihood()
        self._task = task_of(articles.labels)
        self._parts = parts
        self._users = len(audiences.user_ids)
        self._shares = cache(lambda part: _PartShares.of(audiences, parts.dealt_to(part)))  # of this process's parts

    def are_informative(self, logits: np.ndarray) -> bool:
        """Whether they agree with the articles' own parts more than by chance. No part alone may have enough links."""
        beliefs = self._beliefs(logits)
        agreement = ((beliefs - beliefs.mean(0)) * self._of_articles(beliefs)).sum(1)
        return bool(agreement.sum() > tuning.LEANING_DEVIATIONS * np.linalg.norm(agreement))

    def corrected(self, logits: np.ndarray) -> np.ndarray:
        """The parts' `logits` (n, C), with the leanings added.

        After the first round the leanings echo each article's own label, so a labelled one keeps that round's. A label
        that other parts saw too, or that of a copy, is in them from the start, and its article gets none.
        """
        known = self._likelihood.known
        _, group, group_sizes = np.unique(self._articles.copies, return_inverse=True, return_counts=True)
        is_labelled_in_one_part = known & (self._parts.part_of >= 0) & (group_sizes[group] == 1)
        gain = tuning.REGRESSION_LEANING_GAIN if self._task == REGRESSION else tuning.LEANING_GAIN

        corrected = logits.copy()
        changing = ~known | is_labelled_in_one_part
        for _ in range(tuning.LEANING_ROUNDS):
            leanings = self._of_articles(self._beliefs(corrected))
            corrected[changing] = logits[changing] + gain * leanings[changing]
            changing = ~known
        return corrected

    def _beliefs(self, logits: np.ndarray) -> np.ndarray:
        likelihood = self._likelihood
        return np.where(likelihood.known[:, None], likelihood.values, likelihood.expect(logits)).astype(np.float32)

    def _of_articles(self, beliefs: np.ndarray) -> np.ndarray:
        """(n, C), on the scale of logits: the mean leaning of each article's users."""
        numbers = range(self._parts.count)
        totals = np.zeros((self._users, beliefs.shape[1] + 1), np.float32)
        for users, sums in processes.share(lambda part: self._sums(part, beliefs), numbers):
            totals[users] += sums

        average = beliefs.mean(0, dtype=np.float64)
        leanings = np.zeros(beliefs.shape, np.float32)
        for rows, found in processes.share(lambda part: self._in_part(part, beliefs, totals, average), numbers):
            leanings[rows] = found
        return leanings - leanings.mean(0, dtype=np.float64)  # or each round would tilt the corpus further one way

    def _sums(self, part: int, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = self._shares(part)
        return shares.users, shares.sums(beliefs)

    def _in_part(
        self, part: int, beliefs: np.ndarray, totals: np.ndarray, average: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The part's rows, and their leanings."""
        shares = self._shares(part)
        here = shares.sums(beliefs)
        everywhere = totals[shares.users]
        elsewhere = everywhere - here
        imagined = tuning.IMAGINED_SHARES
        means = (elsewhere[:, :-1] + imagined * average) / (elsewhere[:, -1:] + imagined)
        leanings = self._as_logits(means) - self._as_logits(average)
        leanings *= here[:, -1:] ** tuning.USER_ACTIVITY_POWER  # the part has heard much of a busy user already

        links_articles = everywhere[:, -1:] > 1
        linking_users = matmul(shares.members, links_articles)
        return shares.rows, matmul(shares.members, leanings) / linking_users.clip(min=1)

    def _as_logits(self, means: np.ndarray) -> np.ndarray:
        if self._task == REGRESSION:
            return means
        probabilities = means.clip(1e-6, 1 - 1e-6)
        return logit(probabilities) if self._task == MULTI_LABEL else np.log(probabilities)
