"""The tables of `quality/rare_class.py` and `quality/intervals.py`, from their runs by corpus and picking."""

import re

import numpy as np

from _lib.rare_corpora import PRECISIONS, RARE

FIGURES = {
    "macro_f1": "Macro-F1",
    "average_precision": "Average precision",
    f"prevalence_{RARE}": "Prevalence",
    f"precision_{RARE}": "Precision",
    f"recall_{RARE}": "Recall",
    "top_precision": "Precision in the top 5%",
}


def top_precision(card):
    """The precision among the top 5% that a model card gives, with its interval."""
    row = re.search(rf"^\| {RARE} \| 5% \|.*?(\d+)% \((\d+)% to (\d+)%\)", card, re.MULTILINE)
    return [int(number) / 100 for number in row.groups()] if row else [None] * 3


def table(results, row):
    return [{"Corpus": name, "Labels": picking} | row(runs) for (name, picking), runs in results.items()]


def count(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def percent(values):
    values = [value for value in values if value is not None]
    return f"{100 * np.mean(values):.1f}" if values else "–"


def coverage(runs, figure, scale=100):
    """How often a figure's interval held the truth, and its mean width."""
    given = [(*run["printed"][figure][1:], run["truth"][figure]) for run in runs]
    given = [(low, high, truth) for low, high, truth in given if low is not None]
    covered = count(low <= truth <= high for low, high, truth in given)
    return f"{covered}; {scale * np.mean([high - low for low, high, _ in given]):.0f}" if given else "–"


def intervals(runs):
    return {heading: coverage(runs, figure) for figure, heading in FIGURES.items()}


def scores(runs):
    return {
        "Prevalence": percent(run["truth"][f"prevalence_{RARE}"] for run in runs),
        "Mean score": percent(run["mean_score"] for run in runs),
        "Average precision": percent(run["truth"]["average_precision"] for run in runs),
        "As printed": percent(run["printed"]["average_precision"][0] for run in runs),
        "Macro-F1": percent(run["truth"]["macro_f1"] for run in runs),
    }


def promises(runs):
    row = {"Draws": len(runs)}
    for place, wanted in enumerate(PRECISIONS):
        given = [run["promises"][place] for run in runs if run["promises"][place] is not None]
        row[f"`--precision {wanted}`"] = f"{len(given)} given, {sum(one >= wanted for one in given)} kept"
    return row


def label(runs):
    return {
        "Average precision": percent(run["truth"]["average_precision"] for run in runs),
        "As printed": percent(run["printed"]["average_precision"][0] for run in runs),
        "Its interval": coverage(runs, "average_precision"),
        "Printed without shares": percent(run["printed"]["by_text"][0] for run in runs),
        "“Shares help”": count(run["helps"] for run in runs),
        "With shuffled audiences": count(run["shuffled_helps"] for run in runs),
        "Interval of the number that remain": coverage(runs, "remaining", scale=1),
    }
