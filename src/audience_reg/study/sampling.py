"""The ways in which `sample` chooses articles.

| Way | Higher chances for | Its labels |
|---|---|---|
| Spread, the default | Regions that lack labels, new articles, and a rare class | Train and measure |
| By classifiers | What any of them flags, above all the first | Measure those classifiers best |
| Typical | Nothing is left to chance | Train best, and measure nothing |

Any chances give unbiased figures, as long as they are recorded and above 0. The choices here only decide how much the
labels teach, and how wide the intervals are.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from scipy import optimize, stats
from scipy.cluster import hierarchy
from scipy.sparse import csr_matrix
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict

from audience_reg.data import Corpus
from audience_reg.data.audiences import select_audiences
from audience_reg.data.labels import REGRESSION, can_learn, is_labelled
from audience_reg.data.probabilities import are_rare
from audience_reg.features import weigh
from audience_reg.linalg import commonest, leading_axes, matmul, unit_rows
from audience_reg.storage.memo import memoize
from audience_reg.study.scoring.weighting import draws_of, judge_quietly
from audience_reg.training.teacher.terms import Terms

MOST_JUDGEMENTS = 100_000  # articles times classes. Of a larger corpus, a random part is read
FEWEST_CANDIDATES = 20  # for each row of the sheet, however many classes there are
CHARACTERS_READ = 1000

# The space in which articles are clustered.
COMPONENTS = 64  # of the words, and as many of an encoder's vectors
MOST_FOR_COMPONENTS = 4000  # articles
MOST_TERMS = 2**15
AUDIENCE = 0.7  # how far an article moves towards the others that its users shared
MOST_CLUSTERS = 256  # of a spread draw
LABELS_IN_REGION = 4  # on average. In smaller regions, chance alone would leave many without one

# The parts of a sheet.
EVEN = 0.2  # keeps every article's chance above 0, and its weight bounded
LIKELY = 0.4  # by the teacher's probability, which finds a rare class
FLAGGED = 0.4  # by the text alone. A classifier's precision is measured on what it would flag
TOP_SHARE = 0.05  # of the articles count as flagged, or as many as are rare

# For classifiers: an article's chance, beside that of one which the first of them flags.
FLAGGED_BY_OTHER = 0.5  # it counts for their difference, but not for the first one's precision
NOT_FLAGGED = 0.1  # for all of those together, beside all the flagged. They count for recall


def draw_round(
    corpus: Corpus,
    labels: np.ndarray,
    pool: np.ndarray,
    size: int,
    rng: np.random.Generator,
    *,
    typical: bool = False,
    encode: Callable[[np.ndarray], np.ndarray] | None = None,
    descriptions: dict[str, str] | None = None,
) -> tuple[pd.DataFrame, str]:
    """The draw's columns for `size` of the rows in `pool`, indexed by row, and how they were chosen, in words.

    Only the pool and the articles that have one of `labels` are read.
    `encode` gives rows a pretrained model's vectors.
    """
    most = max(MOST_JUDGEMENTS // max(len(corpus.label_names), 2), FEWEST_CANDIDATES * size)
    labelled = rng.permutation(np.flatnonzero(is_labelled(labels)))[: most // 3]
    candidates = np.sort(rng.permutation(pool)[: most - len(labelled)])
    rows = np.union1d(candidates, labelled)
    known = is_labelled(labels)[rows]
    vectors = encode(rows) if encode else None
    words, points = _words_and_points(corpus, rows, vectors)
    if typical:
        chosen = rng.permutation(rows[_typical(points, known, size, rng)])
        return sheet_columns(chosen, np.ones(size), len(pool)), "each the most typical of a cluster"

    places, lack = _regions(points, known, size, rng)
    rare = _rare_priorities(corpus, labels, rows, words, text_vectors=vectors, class_descriptions=descriptions)
    if rare is None:
        priority = EVEN + (1 - EVEN) * lack
        how = "drawn from all over the corpus"
    else:
        priority = EVEN * (1 + lack) / 2 + rare
        places += MOST_CLUSTERS * np.log2(priority).astype(int)  # first over the range of chances, then the clusters
        how = "drawn with higher chances for those that may have a rare class"
    chances = chances_for((priority * _newness(corpus, size)[rows])[~known], size)
    drawn = rng.permutation(draw(chances, rng, places[~known]))
    return sheet_columns(candidates[drawn], chances[drawn] * len(candidates) / len(pool), len(pool)), how


def draw_flagged(
    odds: np.ndarray, known: np.ndarray, budget: float, size: int, rng: np.random.Generator
) -> pd.DataFrame:
    """As `draw_round`, for classifiers that each flag this share of some articles, which are numbered from 0.

    `odds` (classifiers, articles) ranks them, and `known` marks those that have a label.
    """
    ranks = 1 + np.argsort(np.argsort(-odds, kind="stable"))
    flags = ranks <= max(budget * len(known) + 1e-9, 1)
    flagged = np.where(flags[0], 1, FLAGGED_BY_OTHER * flags.any(axis=0))
    # What the classifiers miss lies mostly just below their thresholds, and may lie anywhere.
    near = 1 / ranks.min(axis=0).clip(min=flags[0].sum())
    others = near / near.sum() + 1 / len(near)
    priority = np.where(flagged > 0, flagged, NOT_FLAGGED * flagged.sum() * others / 2)

    pool = np.flatnonzero(~known)
    chances = chances_for(priority[pool], size)
    places = np.argsort(np.lexsort([ranks.min(axis=0), *flags]))  # by who flags it, and then by its rank
    drawn = rng.permutation(draw(chances, rng, places[pool]))
    return sheet_columns(pool[drawn], chances[drawn], len(pool))


def sheet_columns(rows: np.ndarray, chances: np.ndarray, pool: int) -> pd.DataFrame:
    """`rows` must be in random order, so that the first rows of a sheet are a random part of it."""
    columns = {
        "sample_chance": [float(f"{chance:.5g}") for chance in chances],
        "sample_row": np.arange(1, len(rows) + 1),
        "sample_pool": pool,
    }
    return pd.DataFrame(columns, index=rows)


def chances_for(priority: np.ndarray, size: float) -> np.ndarray:
    """Chances in proportion to `priority` that add up to `size`. What would exceed 1 goes to the others."""
    scale = optimize.brentq(lambda scale: np.minimum(scale * priority, 1).sum() - size, 0, 2 / priority.min())
    return np.minimum(scale * priority, 1)


def draw(chances: np.ndarray, rng: np.random.Generator, places: np.ndarray) -> np.ndarray:
    """The positions of as many articles as the chances add up to, each drawn with its own (Madow 1949).

    The draw takes even steps through the articles in the order of their `places`. So any range of places gets its due
    number of articles, give or take one.
    """
    order = np.lexsort((rng.random(len(chances)), places))
    ends = chances[order].cumsum()
    steps = rng.random() + np.arange(round(ends[-1]))
    return order[np.searchsorted(ends, steps, side="right").clip(max=len(order) - 1)]


# What the corpus holds


@memoize
def _words_and_points(corpus: Corpus, rows: np.ndarray, vectors: np.ndarray | None) -> tuple[csr_matrix, np.ndarray]:
    """Each article's TF-IDF, and its point. Points lie close if the texts are alike, and those of the same sharers."""
    rng = np.random.default_rng(0)
    words = Terms(pc.utf8_slice_codeunits(corpus.text_column(rows), 0, CHARACTERS_READ), runs=(4, 4))[:]
    views = [words[:, commonest(words.getnnz(axis=0), MOST_TERMS)]]
    if vectors is not None:
        views.append(csr_matrix(vectors - vectors.mean(axis=0)))
    parts = []
    for view in views:
        axes = leading_axes(view[rng.permutation(view.shape[0])[:MOST_FOR_COMPONENTS]], COMPONENTS, rng)
        directions = unit_rows(matmul(view, axes))
        parts.append(unit_rows(directions - directions.mean(axis=0), 1e-4))
    own = unit_rows(np.hstack(parts))
    shares = select_audiences(corpus, rows, size=None).matrix()
    shares = weigh(shares, shares.getnnz(axis=0) ** -0.5, damp=False)  # a user who shares much says less of each
    others = matmul(shares, matmul(shares.T, own)) - own * (shares.getnnz(axis=1) > 0)[:, None]
    return words, unit_rows(own + AUDIENCE * unit_rows(others, 1e-4))


def _cluster(points: np.ndarray, count: int, rng: np.random.Generator) -> KMeans:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # copies may leave a cluster empty
        return KMeans(min(count, len(points)), max_iter=20, random_state=rng.integers(2**31)).fit(points)


def _regions(
    points: np.ndarray, known: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each article: the place of its cluster, and how much its region lacks labels.

    Like clusters have places close together, and make a region. The lack has a mean of 1 among the unlabelled.
    """
    if len(points) < 2:
        return np.zeros(1, int), np.ones(1)
    clusters = _cluster(points, int(np.clip(size, 32, MOST_CLUSTERS)), rng)
    tree = hierarchy.linkage(clusters.cluster_centers_, "ward")
    places = np.argsort(hierarchy.leaves_list(tree))[clusters.labels_]
    regions = hierarchy.fcluster(tree, 1 + known.sum() // LABELS_IN_REGION, "maxclust")[clusters.labels_]
    due = np.bincount(regions) * known.mean()
    lack = ((1 + due) / (1 + np.bincount(regions, known)))[regions]
    return places, lack / lack[~known].mean()


def _newness(corpus: Corpus, size: int) -> np.ndarray:
    """(articles,): a factor for those that no round could draw so far, which only this one will stand for.

    It gives their labels the same weight as this round's others have once the rounds are mixed.
    """
    draws = draws_of(corpus)
    earlier = draws["sample_chance"][is_labelled(corpus.labels())].count()
    return np.where(draws["sample_last"].isna(), 1 + earlier / size, 1)


def _typical(points: np.ndarray, known: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of the articles at the centres of the largest clusters without a label (Hacohen et al. 2022)."""
    clusters = _cluster(points, size + min(known.sum(), MOST_CLUSTERS), rng)
    numbers = clusters.labels_
    distances = np.linalg.norm(points - clusters.cluster_centers_[numbers], axis=1)
    # In each cluster the labelled articles come first, so the turn of the next is the number of labels there.
    turns = pd.Series(np.where(known, -1, distances)).groupby(numbers).rank(method="first")
    order = np.lexsort((-np.bincount(numbers)[numbers], turns, known))
    return order[:size]


# A rare class


def _rare_priorities(
    corpus: Corpus, labels: np.ndarray, rows: np.ndarray, words: csr_matrix, **teaching: Any
) -> np.ndarray | None:
    """(rows,): how much each article may add to what is known of the rare classes. None if no class is rare."""
    unlabelled = ~is_labelled(labels)[rows]
    if corpus.task == REGRESSION or not can_learn(labels[rows]) or unlabelled.sum() < 20:
        return None
    judged = judge_quietly(corpus, labels, rows, **teaching)
    shares = judged[unlabelled].mean(axis=0)
    rare = are_rare(shares, corpus.task)
    if not rare.any():
        return None
    likely = judged[:, rare] / shares[rare]

    # What a linear classifier that learned from the teacher would say of each article, had it never seen it.
    from_text = likely
    if words.nnz:
        folds = KFold(5, shuffle=True, random_state=0)
        from_text = cross_val_predict(Ridge(alpha=3.0, tol=0.01), words, judged[:, rare], cv=folds)
    ranks = stats.rankdata(-from_text.reshape(len(rows), -1), axis=0) / len(rows)
    flagged = 1 / (1 + (ranks / shares[rare].clip(min=TOP_SHARE)) ** 3)
    flagged /= flagged.mean(axis=0)
    return LIKELY * likely.mean(axis=1) + FLAGGED * flagged.mean(axis=1)
