"""report.html: one file that loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from audience_reg.data import audit
from audience_reg.study.comparison import Comparison
from audience_reg.study.plan import Arm
from audience_reg.study.report import model_figures, score_figures, tables
from audience_reg.study.report.canvas import Panel, styled
from audience_reg.study.report.user_maps import user_maps
from audience_reg.study.setups import get_setup
from audience_reg.study.significance import ASSUMED_SEED_SD, ENOUGH_DF
from audience_reg.study.verdicts import WORDS, points

SHOWN_SOURCES = 8
ERRATIC = 0.06  # a standard deviation between seeds from which a few of them no longer hold the level


def draw_figures(comparison: Comparison, map_articles: Sequence[str] | None = None) -> dict[str, Panel]:
    shown = _shown(comparison)
    with styled():
        return dict(
            chain(
                score_figures.differences(comparison),
                model_figures.training_curves(comparison, shown),
                model_figures.confidences(comparison, shown, _sources(comparison, shown[0].split)[:4]),
                model_figures.article_maps(comparison, shown),
                score_figures.bars(comparison, shown),
                user_maps(comparison.corpus, map_articles),
                score_figures.label_curves(comparison, shown),
            )
        )


def render(comparison: Comparison, show_user_text: bool, map_articles: Sequence[str] | None) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"points": points, "count": "{:,}".format}
    panels: dict[str, list[Panel]] = {}
    for panel in draw_figures(comparison, map_articles).values():
        panels.setdefault(panel.section, []).append(panel)
    shown, corpus = _shown(comparison), comparison.corpus
    return environment.get_template("report.html.jinja").render(
        comparison=comparison,
        corpus=corpus,
        answer=_answer(comparison),
        words=WORDS,
        get_setup=get_setup,
        cautions=_cautions(comparison),
        collapses=model_figures.collapses(comparison),
        panels=panels,
        condition=comparison.name(shown[0], omit=["setup", "selection", "post_selection", "graph_method", "relation"]),
        scores=tables.score_tables(comparison, {split: _sources(comparison, split) for split in comparison.splits}),
        classical=tables.classical_table(comparison),
        teacher=tables.teacher_table(comparison),
        disagreements=tables.disagreements(comparison, shown, show_user_text),
        findings=audit(corpus)["findings"],
        seeds=sorted({run.seed for run in comparison.runs}),
        settings=_settings(comparison),
        show_user_text=show_user_text,
        version=version("audience-reg"),
    )


def _shown(comparison: Comparison) -> list[Arm]:
    """One arm of each setup, for the figures that cannot show all: those in the first verdict's condition."""
    deciding = [finding.arm for finding in comparison.headlines]
    focus = (deciding or comparison.arms)[0]
    chosen: dict[str, Arm] = {}
    for arm in comparison.arms:
        alike = (arm.split, arm.label_fraction, arm.control) == (focus.split, focus.label_fraction, focus.control)
        if alike and (arm.model == focus.model or "none" in (arm.model, focus.model)):
            chosen[arm.setup] = arm if arm in deciding else chosen.get(arm.setup, arm)
    return list(chosen.values())


def _sources(comparison: Comparison, split: str) -> list[str]:
    """The whole test set, then the largest sources that are not all of it."""
    sizes = {name: len(places) for name, places in comparison.sources[split].items()}
    parts = sorted((name for name in sizes if sizes[name] < sizes["all"]), key=lambda name: -sizes[name])
    return ["all", *parts[:SHOWN_SOURCES]]


def _answer(comparison: Comparison) -> str:
    found = [one for one in comparison.headlines if get_setup(one.arm.setup).uses_audience]
    if helped := [one.arm.setup for one in found if one.verdict == "helps"]:
        return f"Yes, with {' and '.join(helped)}."
    if not found:
        return "No setup in this comparison uses audiences."
    if any(one.verdict == "helps-without-audience" for one in found):
        return "There is a gain, but it cannot be traced to who shared."
    if all(one.verdict == "hurts" for one in found):
        return "No. It made the model worse."
    return "This comparison is too small to tell." if any(one.too_small for one in found) else "Not measurably."


def _cautions(comparison: Comparison) -> list[str]:
    """What limits this comparison, and what to do about it."""
    notes = []
    seeds = min(len(by_seed) for by_seed in comparison.outcomes.values())
    small = [one for one in comparison.findings if one.too_small]
    for split, sample in comparison.samples.items():
        folds, size = len(comparison.splits[split]), len(sample.labels)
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
        scores = comparison.results.query("split == @split and source == 'all' and metric == 'macro_f1'")
        spread = scores.groupby([*Arm._fields, "fold"])["value"].std().max()
        if (seeds - 1) * folds < ENOUGH_DF and spread > ERRATIC:
            notes.append(
                f"Scores vary by up to {100 * spread:.0f} points between seeds. With so few seeds, even these "
                "intervals may be too narrow. Run five."
            )
    for one in comparison.headlines:
        tfidf = comparison.partner(one.arm, setup="tfidf")
        if one.verdict == "helps" and tfidf and comparison.estimate(tfidf)[0] >= comparison.estimate(one.arm)[0]:
            notes.append(f"{one.arm.setup} helps this model, yet plain tfidf scores at least as well.")
    for arm in comparison.arms:
        guesses = comparison.probabilities(arm).argmax(axis=2)
        if arm.control == "none" and (count := int((np.ptp(guesses, axis=1) == 0).sum())):
            notes.append(
                f"{comparison.name(arm)} gave every test article the same class with {count} of {len(guesses)} "
                "seeds, so it is easy to beat. It may need more epochs or labels."
            )
    return list(dict.fromkeys(notes))


def _settings(comparison: Comparison) -> dict[str, Any]:
    """What a reader needs to repeat the runs. Reports get passed on, so secrets and folders stay out."""
    run = asdict(comparison.runs[0])
    chosen = {name: run[name] for name in ("model", "preset", "word_vectors", "max_length", "user_encoder")}
    chosen |= {name: value for name, value in run["training"].items() if not name.endswith("token")}
    return {
        name: Path(value).name if isinstance(value, str | Path) and Path(value).is_absolute() else value
        for name, value in chosen.items()
        if value is not None
    }
