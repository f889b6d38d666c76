"""The tables of `quality/rare_class.py`, from its runs by corpus and by the way in which labels were picked."""

import re
from collections import Counter

import numpy as np

from _lib.rare_corpora import RARE

FIGURES = {
    "macro_f1": "Macro-F1",
    "average_precision": "Average precision",
    f"prevalence_{RARE}": "Prevalence",
    f"precision_{RARE}": "Precision",
    f"recall_{RARE}": "Recall",
    "top_precision": "Precision in the top 5%",
}
USEFUL_GAIN = 0.05


def top_precision(card):
    """The precision among the top 5% that a model card gives, with its interval."""
    row = re.search(rf"^\| {RARE} \| 5% \|.*?(\d+)% \((\d+)% to (\d+)%\)", card, re.MULTILINE)
    return [int(number) / 100 for number in row.groups()] if row else [None] * 3


def tables(results):
    parts = {"intervals": _intervals, "scores": _scores, "verdicts": _verdicts}
    return {
        part: [{"Corpus": name, "Labels": picking} | row(runs) for (name, picking), runs in results.items()]
        for part, row in parts.items()
    }


def count(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def percent(values):
    values = list(values)
    return f"{100 * np.mean(values):.1f}" if values else "–"


def _intervals(runs):
    """Each cell says how often the interval held the truth, and its mean width in points."""
    row = {
        "Said to be hand-picked": count(run["hand_picked"] for run in runs),
        "Withheld": count(run["withheld"] for run in runs),
    }
    for figure, heading in FIGURES.items():
        given = [(*run["printed"][figure][1:], run["truth"][figure]) for run in runs if not run["withheld"]]
        given = [(low, high, truth) for low, high, truth in given if low is not None]
        covered = count(low <= truth <= high for low, high, truth in given)
        row[heading] = f"{covered}; {100 * np.mean([high - low for low, high, _ in given]):.0f}" if given else "–"
    return row


def _scores(runs):
    return {
        "Prevalence": percent(run["truth"][f"prevalence_{RARE}"] for run in runs),
        "Mean score": percent(run["mean_score"] for run in runs),
        "Average precision": percent(run["truth"]["average_precision"] for run in runs),
        "On the labels alone": percent(run["base"]["average_precision"] for run in runs),
        "Macro-F1": percent(run["truth"]["macro_f1"] for run in runs),
    }


def _verdicts(runs):
    gaining = [run for run in runs if _gain(run) >= USEFUL_GAIN]
    # Without a shuffled control, a gain over `base` is all that can be said.
    said = Counter(
        run["verdict"] if "shuffled" in run else re.sub("helps.*", "beats base", run["verdict"]) for run in runs
    )
    shuffled = [run["shuffled"] for run in runs if "shuffled" in run]
    return {
        "Verdicts": ", ".join(f"{times} {verdict}" for verdict, times in said.most_common()),
        "True gain of 5 points or more": count(run in gaining for run in runs),
        "Of those, called `hurts` or `no-effect`": sum(run["verdict"] in ("hurts", "no-effect") for run in gaining),
        "`helps` with shuffled audiences": count(verdict == "helps" for verdict in shuffled) if shuffled else "–",
    }


def _gain(run):
    return run["truth"][run["metric"]] - run["base"][run["metric"]]
