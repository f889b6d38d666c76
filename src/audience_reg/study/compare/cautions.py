"""What limits a comparison, and what to do about it."""

import numpy as np
import pandas as pd

from audience_reg.data.labels import REGRESSION
from audience_reg.study.compare.significance import ASSUMED_SEED_SD, ENOUGH_DF
from audience_reg.study.results import Arm, Finding, Outcomes
from audience_reg.study.scoring.metrics import decisions
from audience_reg.study.scoring.test_set import TestSet

ERRATIC = 0.06  # a standard deviation between seeds from which a few of them no longer hold the level


def cautions(
    comparison: Outcomes, samples: dict[str, TestSet], findings: list[Finding], results: pd.DataFrame
) -> list[str]:
    notes = []
    seeds = min(len(by_seed) for by_seed in comparison.outcomes.values())
    small = [one for one in findings if one.too_small]
    for split, sample in samples.items():
        folds = len(comparison.splits[split])
        size = len(sample.labels)
        if sample.groups is not None and (groups := len(np.unique(sample.groups))) < 10:
            notes.append(
                f"The {split} split tests on {groups} held-out group{'s' * (groups > 1)}. Intervals must cover "
                f"groups not yet seen, so they are {'wide' if groups > 1 else 'unbounded'}."
                + " The group-kfold split tests on every group."
                * (folds == 1)
            )
        elif any(one.arm.split == split for one in small):
            advice = ["the kfold split"] * (folds == 1) + ["five seeds"] * (seeds < 5) + ["more labelled articles"]
            notes.append(
                f"With {seeds} seed{'s' * (seeds > 1)} and {size:,} test articles, some intervals are too wide to show "
                f"a useful gain. They narrow with {', or '.join(advice)}."
            )
        if seeds * folds == 1:
            notes.append(
                "One seed shows nothing of the luck of training, so the intervals assume that it has a standard "
                f"deviation of {100 * ASSUMED_SEED_SD:.0f} points. Run five seeds."
            )
        scores = results.query("split == @split and source == 'all' and metric == @comparison.metric")
        spread = scores.groupby([*Arm._fields, "fold"])["value"].std().max()
        if (seeds - 1) * folds < ENOUGH_DF and spread > ERRATIC:
            notes.append(
                f"Scores vary by up to {100 * spread:.0f} points between seeds. With so few seeds, even these "
                "intervals may be too narrow. Run five."
            )
    for arm in comparison.arms if comparison.task != REGRESSION else ():
        guesses = decisions(comparison.probabilities(arm), comparison.task)
        if arm.control == "none" and (count := int((guesses == guesses[:, :1]).all(axis=(1, 2)).sum())):
            notes.append(
                f"{comparison.name(arm)} gave every test article the same answer with {count} of {len(guesses)} "
                "seeds, so it is easy to beat. It may need more epochs or labels."
            )
    return list(dict.fromkeys(notes))
