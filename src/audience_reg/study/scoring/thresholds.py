"""What a team gets if it acts on every article whose score for a label reaches a threshold."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from audience_reg.errors import InputError
from audience_reg.storage import check_version, write_text
from audience_reg.study.scoring.test_set import Interval, TestSet, least_share, proportion

logger = logging.getLogger(__name__)

FILE = "thresholds.json"
FORMAT_VERSION = 1
SHARES_FLAGGED = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
MOST_LABELS = 10  # on the card, the rarest first
PROMISE = 0.9  # the chance that a threshold reaches the precision that it is given for
MOST_CUTS = 60
UNFORESEEN_MISSES = 6  # the highest scores are too sure, so the first cut is chosen as if it had so many more


def top_share(scores: np.ndarray, share: float, weights: np.ndarray) -> np.ndarray:
    """(n,) bool: the articles with the highest scores that make up this share of the weights, and any that tie."""
    order = np.argsort(-scores)
    share_above = weights[order].cumsum() / weights.sum()
    return scores >= scores[order[np.searchsorted(share_above, share - 1e-9)]]


def of_flags(sample: TestSet, truth: np.ndarray, flagged: np.ndarray) -> dict[str, Interval]:
    """What flagging these articles gives. Both are (n,) bool."""
    return {"precision": proportion(sample, truth, flagged), "recall": proportion(sample, flagged, truth)}


def by_share_flagged(sample: TestSet, probabilities: np.ndarray) -> list[dict[str, Any]]:
    """The card's table: for the rare labels, or else for all, the precision and recall among the top articles."""
    is_shown = sample.rare if sample.rare.any() else sample.shares > 0
    rows = []
    for column in sorted(np.flatnonzero(is_shown), key=sample.shares.item)[:MOST_LABELS]:
        scores = probabilities[:, column]
        truth = sample.truth[:, column]
        for share in SHARES_FLAGGED:
            if share > max(4 * sample.shares[column], 0.1):
                break
            flagged = top_share(scores, share, sample.weights)
            row = {"label": sample.label_names[int(column)], "share": share, "threshold": float(scores[flagged].min())}
            rows.append(row | {"articles": int(flagged.sum())} | of_flags(sample, truth, flagged))
    return rows


def promises(sample: TestSet, scores: np.ndarray, truth: np.ndarray) -> list[list[float]]:
    """For one label: rising thresholds, each with the most precision that it can be given for.

    The cuts are tested in a fixed sequence, from a high score downwards, and a precision is promised up to the first
    cut that fails to show it (Angelopoulos et al. 2021). So it takes one wrong test to make a false promise, however
    many cuts there are. The sequence starts where the scores alone, without the labels, expect the best result.
    """
    sample = sample.for_flagged()
    order = np.argsort(-scores, kind="stable")
    weights = sample.weights[order]
    counts = weights.cumsum() ** 2 / (weights**2).cumsum()
    hits = counts * (weights * scores[order]).cumsum() / weights.cumsum()
    first = special.betaincinv(hits + 1e-9, counts - hits + UNFORESEEN_MISSES, 1 - PROMISE).argmax()
    cuts = scores[order[np.geomspace(first + 1, len(scores), MOST_CUTS).round().astype(int) - 1]]

    lowest = {}  # for each precision, the last cut that holds it
    least = 1.0
    for cut in np.unique(cuts)[::-1].tolist():
        least = min(least, least_share(sample, truth, scores >= cut, 1 - PROMISE))
        lowest[least] = scores[truth & (scores >= cut)].min(initial=1.0)  # below that, it would add only misses
    return sorted([cut, least] for least, cut in lowest.items())


def threshold_for(label: str, precision: float, cuts: list[list[float]]) -> float:
    """The lowest score from which a label's `promises` hold this precision."""
    for threshold, promised in cuts:
        if promised >= precision:
            message = "Flagging %s from a score of %.3g, whose precision is %g%% or more with %g%% confidence."
            logger.info(message, label, threshold, 100 * precision, 100 * PROMISE)
            return threshold
    most = math.floor(100 * max((promised for _, promised in cuts), default=0)) / 100
    raise InputError(
        f'No threshold can promise a precision of {precision:g} for "{label}": the labels vouch for {most:g} at most. '
        "Ask for less, use --budget, or start again with more labels from `audience-reg sample`."
    )


def write_promises(folder: Path, by_label: dict[str, list[list[float]]]) -> None:
    write_text(folder / FILE, json.dumps({"format_version": FORMAT_VERSION, "labels": by_label}) + "\n")


def read_promises(model: str | os.PathLike[str]) -> dict[str, list[list[float]]] | None:
    """Those of a classifier's folder or Hub repository, if it has any."""
    from transformers.utils import cached_file

    path = cached_file(str(model), FILE, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return None
    stored = json.loads(Path(path).read_text(encoding="utf-8"))
    check_version(model, stored["format_version"], FORMAT_VERSION)
    return stored["labels"]
