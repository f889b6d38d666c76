"""What a team gets if it acts on every article whose score for a label reaches a threshold."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from audience_reg.storage import check_version, write_text
from audience_reg.study.scoring.proportions import proportion
from audience_reg.study.scoring.test_set import TestSet

FILE = "thresholds.json"
FORMAT_VERSION = 1
SHARES_FLAGGED = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
MOST_LABELS = 10  # on the card, the rarest first
PROMISE = 0.9  # the chance that a threshold reaches the precision that it is given for
MOST_CUTS = 60

Promises = dict[str, list[list[float]]]  # for each label: thresholds, each with the least precision that it gives


def by_share_flagged(sample: TestSet, probabilities: np.ndarray) -> list[dict[str, Any]]:
    """The card's table: for the rare labels, or else for all, the precision and recall among the top articles."""
    shown = np.flatnonzero(sample.rare if sample.rare.any() else sample.shares > 0)
    rows = []
    for column in sorted(shown, key=lambda column: sample.shares[column])[:MOST_LABELS]:
        scores = probabilities[:, column]
        truth = sample.truth[:, column]
        for share in SHARES_FLAGGED:
            if share > max(4 * sample.shares[column], 0.1):
                break
            threshold = top_threshold(scores, sample.weights, share)
            flagged = scores >= threshold
            rows.append(
                {
                    "label": sample.label_names[int(column)],
                    "share": share,
                    "threshold": threshold,
                    "articles": int(flagged.sum()),
                    "precision": proportion(sample, truth, flagged),
                    "recall": proportion(sample, flagged, truth),
                }
            )
    return rows


def top_threshold(scores: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The highest threshold that flags at least this share of the weight."""
    order = np.argsort(-scores, kind="stable")
    flagged = weights[order].cumsum() / weights.sum()
    return float(scores[order[np.searchsorted(flagged, share - 1e-9)]])


def promises(sample: TestSet, probabilities: np.ndarray) -> Promises:
    """For each label, rising thresholds with the precision that each is sure to give. Each promises more."""
    found: Promises = {}
    for column, name in enumerate(sample.label_names):
        scores = probabilities[:, column]
        truth = sample.truth[:, column]
        cuts = np.unique(scores[truth])[::-1]  # precision peaks at a right article's score
        places = np.unique(np.geomspace(1, len(cuts), MOST_CUTS).round().astype(int)) - 1 if len(cuts) else []
        found[name] = []
        best = 0.0
        for threshold in cuts[places][::-1]:
            least = proportion(sample, truth, scores >= threshold, level=2 * PROMISE - 1).low
            if least > best:
                best = least
                found[name].append([float(threshold), least])
    return found


def write_promises(folder: Path, found: Promises) -> None:
    write_text(folder / FILE, json.dumps({"format_version": FORMAT_VERSION, "labels": found}) + "\n")


def read_promises(model: str | os.PathLike[str]) -> Promises | None:
    """Those of a classifier's folder or Hub repository, if it has any."""
    from transformers.utils import cached_file

    path = cached_file(str(model), FILE, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return None
    stored = json.loads(Path(path).read_text(encoding="utf-8"))
    check_version(model, stored["format_version"], FORMAT_VERSION)
    return stored["labels"]
