"""The chance with which `sample` draws each article, and the weights that undo those chances."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict

from audience_reg.data import Corpus
from audience_reg.data.labels import REGRESSION, can_learn, hide, is_labelled, task_of
from audience_reg.data.probabilities import are_rare
from audience_reg.features import Tfidf
from audience_reg.study.terminal import quiet_package
from audience_reg.training.teacher import teach

# The parts of a sheet, where a class is rare.
AT_RANDOM = 0.2  # keeps every article's chance above 0, and its weight bounded
LIKELY = 0.4  # by the teacher's probability, which finds the rare class
FLAGGED = 0.4  # by the text alone. A classifier's precision is measured on what it would flag
TOP_SHARE = 0.05  # of the articles count as flagged, or as many as are rare
CHARACTERS_READ = 1000
MOST_REPLAYED = 10_000  # unlabelled articles


@dataclass(frozen=True)
class Rounds:
    """What the sheets of `sample` say of each article of a corpus."""

    numbers: np.ndarray  # the round that gave it its label, or 0
    chances: np.ndarray  # its chance in that round
    skipped: int  # articles that were drawn, in a round that was begun, and have no label
    last: int

    @classmethod
    def of(cls, corpus: Corpus, labels: np.ndarray) -> Self:
        articles = corpus.table("articles")
        if not {"sample_round", "sample_chance"} <= set(articles.column_names):
            return cls(np.zeros(len(labels), np.int64), np.ones(len(labels)), skipped=0, last=0)
        drawn = articles["sample_round"].fill_null(0).to_numpy()
        chances = articles["sample_chance"].fill_null(0.0).to_numpy()
        numbers = np.where(is_labelled(labels) & (chances > 0), drawn, 0)
        skipped = np.isin(drawn, numbers[numbers > 0]) & ~is_labelled(corpus.labels())
        return cls(numbers, chances, int(skipped.sum()), int(drawn.max()))

    @property
    def any_labelled(self) -> bool:
        return bool(self.numbers.any())


def judge_quietly(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows, C): the teacher's judgements. A labelled article is judged without its own label."""
    with quiet_package():
        return teach(corpus, rows, labels, use_audience=len(corpus.shares) > 0).judged


def priorities(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows,): how much each article is worth labelling, with a mean of 1. All are equal unless a class is rare."""
    equal = np.ones(len(rows))
    task = task_of(labels)
    unlabelled = ~is_labelled(labels)[rows]
    if task == REGRESSION or not can_learn(labels[rows]) or unlabelled.sum() < 20:
        return equal
    judged = judge_quietly(corpus, labels, rows)
    shares = judged[unlabelled].mean(axis=0)
    rare = are_rare(shares, task)
    if not rare.any():
        return equal

    likely = judged[:, rare] / shares[rare]
    ranks = stats.rankdata(-_from_text_alone(corpus, rows, judged[:, rare]), axis=0) / len(rows)
    flagged = 1 / (1 + (ranks / shares[rare].clip(min=TOP_SHARE)) ** 3)
    flagged /= flagged.mean(axis=0)
    return AT_RANDOM + LIKELY * likely.mean(axis=1) + FLAGGED * flagged.mean(axis=1)


def _from_text_alone(corpus: Corpus, rows: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """What a linear classifier that learned from the teacher would say of each article, had it never seen it."""
    texts = [f"{text[:CHARACTERS_READ]} ." for text in corpus.text_column(rows).to_pylist()]  # none may lack a token
    features = Tfidf(max_features=50_000).fit_transform(texts)
    folds = KFold(5, shuffle=True, random_state=0)
    return cross_val_predict(Ridge(alpha=3.0), features, judged, cv=folds).reshape(judged.shape)


def chances_for(priority: np.ndarray, size: float) -> np.ndarray:
    """Chances in proportion to `priority` that add up to `size`. What would exceed 1 goes to the others."""
    chances = np.ones(len(priority))
    is_certain = np.zeros(len(priority), bool)
    while not is_certain.all():
        rest = priority[~is_certain]
        chances[~is_certain] = rest * (size - is_certain.sum()) / rest.sum()
        if (chances <= 1).all():
            break
        is_certain = chances >= 1
        chances = chances.clip(max=1)
    return chances


def weights_from_chances(
    corpus: Corpus, labels: np.ndarray, rows: np.ndarray, rounds: Rounds, *, others_are_random: bool
) -> np.ndarray:
    """(articles,): how many of `rows` each labelled article stands for.

    Each round gives an unbiased estimate of any total: what was labelled before counts as itself, and the round's own
    articles by the inverse of their chances (Horvitz and Thompson 1952). The rounds are then mixed, for each article in
    proportion to how likely each was to draw it (the balance heuristic; Veach and Guibas 1995). A sheet holds only its
    own round's chances, so the others are worked out again. Should they come out otherwise, as when the corpus has
    grown, the mix is less exact but still unbiased.

    Labels from elsewhere come before the first round. They are a round of their own only if they look random.
    """
    known = is_labelled(labels)
    labelled = np.flatnonzero(known)
    unlabelled = np.random.default_rng(0).permutation(rows[~known[rows]])
    read = np.union1d(labelled, unlabelled[:MOST_REPLAYED])
    numbers = rounds.numbers[labelled]

    weighted = np.zeros(len(labelled))
    total = np.zeros(len(labelled))
    for number in np.unique(numbers if others_are_random else numbers[numbers > 0]):
        own = numbers == number
        left = len(rows) - (numbers < number).sum()
        inverse = 1 / rounds.chances[labelled[own]] if number else np.ones(own.sum())
        estimate = (numbers < number).astype(np.float64)
        estimate[own] = inverse * left / inverse.sum()  # which allows for a sheet that is only partly filled in

        priority = np.ones(len(labelled))
        if np.ptp(inverse):
            priority = priorities(corpus, hide(labels, rounds.numbers >= number), read)[known[read]]
        likelihood = (priority * own.sum() / left).clip(max=1)
        weighted += likelihood * estimate
        total += likelihood

    weights = np.ones(len(labels))
    weights[labelled] = weighted / total
    return weights
