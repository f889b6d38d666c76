"""What a judgement of `label` rests on: the labelled articles and the accounts that tie an article to its label."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from audience_reg.data import Corpus
from audience_reg.data.labels import REGRESSION, is_labelled, task_of
from audience_reg.data.near_copies import near_copies
from audience_reg.data.probabilities import truth_table
from audience_reg.features import TOKEN, rarity, weigh
from audience_reg.parallel import blocks
from audience_reg.study.fit.texts import Texts
from audience_reg.training.teacher import AudienceTeacher, tuning
from audience_reg.training.teacher.ensemble import TEXT, TEXT_VECTORS

SHOWN = 5  # articles, and as many accounts
CHARACTERS_READ = 2000
MOST_CELLS = 2**22  # articles × labelled articles, at a time


def word_counts(corpus: Corpus) -> sparse.csr_matrix:
    """(articles, hashed words). Punctuation is no word."""
    pattern = TOKEN.removesuffix(r"|[^\w\s]")
    vectorizer = HashingVectorizer(token_pattern=pattern, n_features=2**26, alternate_sign=False, norm=None, dtype="f")
    counts = vectorizer.transform(text[:CHARACTERS_READ] for text in Texts(corpus.text_column()))
    words, columns = np.unique(counts.indices, return_inverse=True)
    return sparse.csr_matrix((counts.data, columns, counts.indptr), (counts.shape[0], max(len(words), 1)))


def share_matrix(corpus: Corpus) -> sparse.csr_matrix:
    """(articles, users): who shared what."""
    user_ids, numbers = corpus.sharers
    shape = (len(corpus.articles), max(len(user_ids), 1))
    return sparse.csr_matrix((np.ones(len(numbers), np.float32), numbers, corpus.share_offsets), shape)


def out_of_reach(corpus: Corpus, known: np.ndarray, *, by_users: bool) -> np.ndarray:
    """(articles,) bool: the unlabelled ones that no chain of shared words, or users, joins to a labelled one."""
    holdings = word_counts(corpus)
    if by_users:
        holdings = sparse.hstack([holdings, share_matrix(corpus)], format="csr")
    articles, others = holdings.shape
    offsets = np.r_[holdings.indptr, np.full(others, holdings.nnz)]
    graph = sparse.csr_array((holdings.data, holdings.indices + articles, offsets), (articles + others,) * 2)
    components = connected_components(graph, directed=False)[1][:articles]
    return ~np.isin(components, components[known])


@dataclass
class Evidence:
    """Names, for each article, what speaks most for the label that the teacher gave it.

    The teacher's learners spread labels between articles with the same words or users. So a labelled article counts by
    how close it is in the views that the teacher relied on, and by how far its label lies from the average towards the
    judgement. An account counts likewise, by the other articles that it shared.
    """

    corpus: Corpus
    given: np.ndarray
    judged: np.ndarray
    teacher: AudienceTeacher

    def __post_init__(self) -> None:
        known = is_labelled(self.given)
        self._labelled = np.flatnonzero(known)
        self._copies = near_copies(self.corpus)
        self._is_regression = task_of(self.given) == REGRESSION
        own = self.given[known]
        self._values = own[:, None] if self._is_regression else truth_table(own, self.judged.shape[1]).astype(float)
        self._votes = self._values - self._values.mean(axis=0)

        text_weight = sum(self.teacher.view_weights.get(view, 0) for view in (TEXT, TEXT_VECTORS))
        counts = word_counts(self.corpus)
        self._views = {"text": (text_weight, weigh(counts, rarity(counts)))}
        self._shares = None
        if self.teacher.informative_views:
            self._read_shares(known, 1 - text_weight)

    def _read_shares(self, known: np.ndarray, weight: float) -> None:
        shares = share_matrix(self.corpus)
        self._shares = shares
        self._activity = np.asarray(shares.sum(axis=0)).ravel()
        self._damping = (self._activity - 1).clip(min=1) ** tuning.USER_ACTIVITY_POWER * (self._activity > 1)
        self._views["audience"] = (weight, normalize(shares.multiply(np.sqrt(self._damping)).tocsr()))
        beliefs = self.judged.astype(np.float64)
        beliefs[known] = self._values
        self._has_label = beliefs > 0.5
        self._beliefs = beliefs - beliefs.mean(axis=0)
        self._sharers = shares.T.tocsr()
        self._leanings = self._sharers @ self._beliefs

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """For each article in order: its `articles` and `accounts`, the weightiest first."""
        labelled = {name: (weight, rows[self._labelled].T.tocsr()) for name, (weight, rows) in self._views.items()}
        for block in blocks(len(self.judged), max(MOST_CELLS // len(self._labelled), 1)):
            closeness = {
                name: weight * (self._views[name][1][block] @ others).toarray()
                for name, (weight, others) in labelled.items()
            }
            for place, row in enumerate(range(len(self.judged))[block]):
                own = {name: values[place] for name, values in closeness.items()}
                yield {"articles": self._articles(row, own), "accounts": self._accounts(row)}

    def _direction(self, row: int) -> tuple[int, float]:
        """The column that was decided on, and whether its value was judged to be high (1) or low (-1)."""
        if self._is_regression:
            return 0, float(np.sign(self.judged[row, 0] - self._values.mean()))
        return int(self.judged[row].argmax()), 1.0

    def _articles(self, row: int, closeness: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        column, sign = self._direction(row)
        support = sum(closeness.values()) * sign * self._votes[:, column]
        if is_labelled(self.given[row : row + 1])[0]:  # it was judged without its own label, and its copies'
            support[self._copies[self._labelled] == self._copies[row]] = 0
        found = []
        for place, weight in _weightiest(support):
            other = int(self._labelled[place])
            found.append(
                {
                    "id": self.corpus.table("articles")["id"][other].as_py(),
                    "given": shown_label(self.given[other], self.corpus),
                    "through": max(closeness, key=lambda view: closeness[view][place]),
                    "weight": weight,
                }
            )
        return found

    def _accounts(self, row: int) -> list[dict[str, Any]]:
        if self._shares is None:
            return []
        column, sign = self._direction(row)
        users = self._shares.indices[self._shares.indptr[row] : self._shares.indptr[row + 1]]
        support = sign * (self._leanings[users, column] - self._beliefs[row, column]) * self._damping[users]
        found = []
        for place, weight in _weightiest(support):
            user = int(users[place])
            others = self._sharers.indices[self._sharers.indptr[user] : self._sharers.indptr[user + 1]]
            others = others[others != row]
            account = {"id": self.corpus.sharers[0][user].as_py(), "shared": len(others)}
            if not self._is_regression:
                account["same_label"] = int(self._has_label[others, column].sum())
            found.append(account | {"weight": weight})
        return found


def _weightiest(support: np.ndarray) -> list[tuple[int, float]]:
    """The places of the largest entries above 0, each with its share of all that are."""
    places = np.flatnonzero(support > 1e-9)
    total = support[places].sum()
    places = places[np.argsort(-support[places], kind="stable")[:SHOWN]]
    return [(int(place), round(float(support[place] / total), 4)) for place in places]


def shown_label(given: Any, corpus: Corpus) -> Any:
    """An article's label as people write it."""
    if np.ndim(given):
        return [name for name, applies in zip(corpus.label_names, given, strict=True) if applies]
    if corpus.task == REGRESSION:
        return float(str(given))  # by its digits, 0.1 stays 0.1
    return corpus.label_names[given]
