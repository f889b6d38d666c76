"""The chance with which `sample` draws each article, and the weights that undo those chances."""

import numpy as np
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict

from audience_reg.data import Corpus
from audience_reg.data.labels import REGRESSION, can_learn, hide, is_labelled, task_of
from audience_reg.data.probabilities import are_rare
from audience_reg.features import Tfidf
from audience_reg.study.scoring.rounds import Pool, Rounds
from audience_reg.study.terminal import quiet_package
from audience_reg.training.teacher import teach

# The parts of a sheet, where a class is rare.
AT_RANDOM = 0.2  # keeps every article's chance above 0, and its weight bounded
LIKELY = 0.4  # by the teacher's probability, which finds the rare class
FLAGGED = 0.4  # by the text alone. A classifier's precision is measured on what it would flag
TOP_SHARE = 0.05  # of the articles count as flagged, or as many as are rare
CHARACTERS_READ = 1000
MOST_REPLAYED = 10_000  # unlabelled articles
LEAST_WEIGHT = 0.01  # of a label that stands for nothing, since scores divide by weights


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

    Each round gives an unbiased estimate of any total in its pool: what was labelled before counts as itself, and the
    round's own articles by the inverse of their chances (Horvitz and Thompson 1952). The rounds are then mixed, for
    each article in proportion to how likely each was to draw it (the balance heuristic; Veach and Guibas 1995). A sheet
    holds only its own round's chances, so the others are worked out again. Should they come out otherwise, the mix is
    less exact but still unbiased.

    Labels from elsewhere are a round of their own, before the first, only if they look random. Otherwise they count as
    themselves, less the share of them that came after a round: its own articles stand for those already.
    """
    known = is_labelled(labels)
    labelled = np.flatnonzero(known)
    unlabelled = np.random.default_rng(0).permutation(rows[~known[rows]])
    read = np.union1d(labelled, unlabelled[:MOST_REPLAYED])
    numbers = rounds.numbers[labelled]
    pools = dict(rounds.pools)
    if others_are_random:
        pools = {number: Pool(pool.articles) for number, pool in pools.items()}
        pools[0] = pools[min(pools)]

    weighted = np.zeros(len(labelled))
    total = np.zeros(len(labelled))
    for number, (pool, others_before) in pools.items():
        own = (numbers == number) & pool[labelled]
        if not own.any():
            continue
        estimate = np.where(numbers == 0, others_before, 1.0) * (numbers < number) * pool[labelled]
        left = pool[rows].sum() - estimate.sum()
        inverse = 1 / rounds.chances[labelled[own]] if number else np.ones(own.sum())
        estimate[own] = inverse * left / inverse.sum()  # which allows for a sheet that is only partly filled in

        priority = np.ones(len(labelled))
        if np.ptp(inverse):
            priority = priorities(corpus, hide(labels, rounds.numbers >= number), read)[known[read]]
        likelihood = (priority * own.sum() / left).clip(max=1) * pool[labelled]
        weighted += likelihood * estimate
        total += likelihood

    weights = np.ones(len(labels))
    is_in_a_pool = total > 0
    weights[labelled[is_in_a_pool]] = weighted[is_in_a_pool] / total[is_in_a_pool]
    return weights.clip(min=LEAST_WEIGHT)
