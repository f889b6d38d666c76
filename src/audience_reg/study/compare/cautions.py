"""What limits a comparison, and what to do about it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from audience_reg.data.labels import REGRESSION
from audience_reg.data.probabilities import decisions
from audience_reg.study.results import Arm, Finding, Outcomes
from audience_reg.study.scoring.significance import ASSUMED_SEED_SD, ENOUGH_DF

ERRATIC = 0.06  # a standard deviation between seeds from which a few of them no longer hold the level
FEW_GROUPS = 10


def cautions(comparison: Outcomes, findings: list[Finding], results: pd.DataFrame) -> list[str]:
    notes = list(comparison.remarks)
    if comparison.is_withheld:
        return notes
    seeds = min(len(by_seed) for by_seed in comparison.outcomes.values())
    for split in comparison.splits:
        is_too_small = any(finding.too_small and finding.arm.split == split for finding in findings)
        notes += _on_test_set(comparison, split, seeds, is_too_small)
        notes += _on_seeds(comparison, split, seeds, results)
    notes += _on_constant_answers(comparison)
    return list(dict.fromkeys(notes))


def _on_test_set(comparison: Outcomes, split: str, seeds: int, is_too_small: bool) -> Iterator[str]:
    sample = comparison.samples[split]
    has_folds = len(comparison.splits[split]) > 1
    groups = None if sample.groups is None else len(np.unique(sample.groups))
    if groups and groups < FEW_GROUPS:
        yield (
            f"The {split} split tests on {_counted(groups, 'held-out group')}. Intervals must cover groups not yet "
            f"seen, so they are {'wide' if groups > 1 else 'unbounded'}."
            + ("" if has_folds else " The group-kfold split tests on every group.")
        )
    elif is_too_small:
        helps = {"the kfold split": not has_folds, "five seeds": seeds < 5, "more labelled articles": True}
        advice = ", or ".join(change for change, would_help in helps.items() if would_help)
        yield (
            f"With {_counted(seeds, 'seed')} and {len(sample.labels):,} test articles, some intervals are too wide to "
            f"show a useful gain. They narrow with {advice}."
        )


def _on_seeds(comparison: Outcomes, split: str, seeds: int, results: pd.DataFrame) -> Iterator[str]:
    folds = len(comparison.splits[split])
    if seeds * folds == 1:
        yield (
            "One seed shows nothing of the luck of training, so the intervals assume that it has a standard "
            f"deviation of {100 * ASSUMED_SEED_SD:.0f} points. Run five seeds."
        )
    scores = results.query("split == @split and source == 'all' and metric == @comparison.metric")
    spread = scores.groupby([*Arm._fields, "fold"])["value"].std().max()
    if (seeds - 1) * folds < ENOUGH_DF and spread > ERRATIC:
        yield (
            f"Scores vary by up to {100 * spread:.0f} points between seeds. With so few seeds, even these "
            "intervals may be too narrow. Run five."
        )


def _on_constant_answers(comparison: Outcomes) -> Iterator[str]:
    if comparison.task == REGRESSION or comparison.rare_labels:  # a ranking does not depend on the answers
        return
    for arm in comparison.arms:
        guesses = decisions(comparison.probabilities(arm), comparison.task)
        constant = int((guesses == guesses[:, :1]).all(axis=(1, 2)).sum())
        if constant and arm.control == "none":
            yield (
                f"{comparison.name(arm)} gave every test article the same answer with {constant} of {len(guesses)} "
                "seeds, so it is easy to beat. It may need more epochs or labels."
            )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
