"""How well scores put a class's articles first: on all articles, and with each unit of them left out in turn."""

import numpy as np
from scipy import sparse

MOST_BLOCKS = 200
FEWEST_BLOCKS = 20
MOST_CELLS = 10**7  # blocks × articles × classes


def auc(probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(1 + G,): the mean AUC of each class against the rest; on all rows, then without each unit 0 … G-1."""
    member = sparse.csr_array((weights, (units + 1, np.arange(len(units)))))
    positives = weights @ truth - member @ truth.astype(np.float64)
    negatives = weights @ ~truth - member @ (~truth).astype(np.float64)
    everyone = _rivals_below(probabilities, truth, weights, 0 * units)
    own_unit = _rivals_below(probabilities, truth, weights, units)
    # A pair is lost with either of its rows; pairs inside one unit would be taken away twice.
    lost = np.where(truth, everyone - own_unit, positives[0] - everyone)
    ordered = weights @ (everyone * truth) - member @ lost

    has_pairs = np.minimum(positives, negatives) > weights.min() / 2
    by_class = np.divide(ordered, positives * negatives, out=np.zeros(ordered.shape), where=has_pairs)
    counted = has_pairs.sum(axis=1)
    return np.where(counted, by_class.sum(axis=1) / counted.clip(min=1), 0.5)


def _rivals_below(probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(n, C): the weight of the same unit's rows, on the other side of class c, that score lower. Ties count half."""
    below = np.empty(probabilities.shape)
    first = units * len(units)  # ranks are offset by unit, so that one search serves all units
    for column in range(probabilities.shape[1]):
        keys = first + np.unique(probabilities[:, column], return_inverse=True)[1]
        for side in (truth[:, column], ~truth[:, column]):
            order = np.argsort(keys[~side])
            find = keys[~side][order].searchsorted
            up_to = np.r_[0, weights[~side][order].cumsum()]
            halfway = (up_to[find(keys[side], "left")] + up_to[find(keys[side], "right")]) / 2
            below[side, column] = halfway - up_to[find(first[side])]
    return below


def average_precision(
    probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """(1 + B,): the classes' mean average precision; on all rows, then without each of B blocks of units.

    It is no sum over rows, so each block costs a pass of its own. A unit is a block unless there are many.
    """
    affordable = int(np.clip(MOST_CELLS // probabilities.size, FEWEST_BLOCKS, MOST_BLOCKS))
    blocks = units % affordable
    kept = weights * (blocks != np.arange(-1, blocks.max() + 1)[:, None])

    totals = np.zeros(len(kept))
    counted = np.zeros(len(kept))
    for scores, is_positive in zip(probabilities.T, truth.T, strict=True):
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # tied rows are flagged together
        flagged = kept[:, order].cumsum(axis=1)[:, ends]
        found = (kept * is_positive)[:, order].cumsum(axis=1)[:, ends]
        precision = found / flagged.clip(min=1e-300)
        positives = found[:, -1]
        totals += (np.diff(found, axis=1, prepend=0) * precision).sum(axis=1) / positives.clip(min=1e-300)
        counted += positives > 0
    return totals / counted.clip(min=1)
