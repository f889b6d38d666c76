"""report.html: one file that loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from audience_reg.data import audit
from audience_reg.study.report import model_figures, score_figures, tables
from audience_reg.study.report.canvas import Panel, styled
from audience_reg.study.report.user_maps import user_maps
from audience_reg.study.results import WORDS, Arm, Results, points, public_name
from audience_reg.study.scoring.assessment import NAMING_ARTICLES
from audience_reg.study.scoring.metrics import in_prose
from audience_reg.study.setups import get_setup
from audience_reg.study.terminal import printable


def draw_figures(comparison: Results, map_articles: Sequence[str] | None = None) -> dict[str, Panel]:
    shown = _shown(comparison)
    with styled():
        if comparison.is_withheld:  # only what shows no score
            maps = model_figures.article_maps(comparison, shown)
            return dict(chain(maps, user_maps(comparison.corpus, map_articles)))
        return dict(
            chain(
                score_figures.differences(comparison),
                model_figures.training_curves(comparison, shown),
                model_figures.confidences(comparison, shown, comparison.shown_sources[shown[0].split][:4]),
                model_figures.article_maps(comparison, shown),
                score_figures.bars(comparison, shown),
                user_maps(comparison.corpus, map_articles),
                score_figures.label_curves(comparison, shown),
            )
        )


def render(comparison: Results, show_user_text: bool, map_articles: Sequence[str] | None) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"points": points, "count": "{:,}".format}
    panels: dict[str, list[Panel]] = {}
    for panel in draw_figures(comparison, map_articles).values():
        panels.setdefault(panel.section, []).append(panel)
    shown = _shown(comparison)
    corpus = comparison.corpus
    page = environment.get_template("report.html.jinja").render(
        comparison=comparison,
        corpus=corpus,
        answer=_answer(comparison),
        words=WORDS,
        metric=in_prose(comparison.metric),
        get_setup=get_setup,
        cautions=comparison.cautions,
        collapses=model_figures.collapses(comparison),
        panels=panels,
        condition=comparison.name(shown[0], omit=["setup", "selection", "post_selection", "graph_method", "relation"]),
        scores=tables.score_tables(comparison),
        classical=tables.classical_table(comparison),
        teacher=tables.teacher_table(comparison),
        disagreements=tables.disagreements(comparison, shown, show_user_text),
        findings=_findings(comparison),
        seeds=sorted({run.seed for run in comparison.runs}),
        settings=_settings(comparison),
        show_user_text=show_user_text,
        version=version("audience-reg"),
    )
    return printable(page)  # the file may be shown in a terminal too


def _findings(comparison: Results) -> list[str]:
    """What the audit found, but for what no model reads and what quotes ids, which may hold a user's."""
    findings = audit(comparison.corpus)["findings"]
    return [one["message"] for one in findings if one["kind"] not in NAMING_ARTICLES and one.get("shortcut") != "id"]


def _shown(comparison: Results) -> list[Arm]:
    """One arm of each setup, for the figures that cannot show all: those in the first verdict's condition."""
    deciding = [finding.arm for finding in comparison.headlines]
    focus = (deciding or comparison.arms)[0]
    chosen: dict[str, Arm] = {}
    for arm in comparison.arms:
        alike = all(
            getattr(arm, name) == getattr(focus, name) for name in ("split", "label_fraction", "labels", "control")
        )
        if alike and (arm.model == focus.model or "none" in (arm.model, focus.model)):
            chosen[arm.setup] = arm if arm in deciding else chosen.get(arm.setup, arm)
    return list(chosen.values())


def _answer(comparison: Results) -> str:
    found = [one for one in comparison.headlines if get_setup(one.arm.setup).uses_audience]
    if comparison.is_withheld:
        return "These labels cannot tell."
    helped = [one.arm.setup for one in found if one.verdict == "helps"]
    if helped:
        return f"Yes, with {' and '.join(helped)}."
    if not found:
        return "No setup in this comparison uses audiences."
    if not len(comparison.corpus.shares):
        return "This corpus has no shares."
    idle = all(
        run.details.get("unlabelled") == 0
        for one in found
        for folds in comparison.outcomes[one.arm].values()
        for run in folds
    )
    if idle and all(get_setup(one.arm.setup).teacher and not any(one.differences["base"]) for one in found):
        return "No. Every article has a label, so the teacher had nothing to judge."
    if any(one.verdict == "helps-without-audience" for one in found):
        return "There is a gain, but it cannot be traced to who shared."
    if all(one.verdict == "hurts" for one in found):
        return "No. It made the model worse."
    if any(one.verdict == "inconclusive" for one in found):
        return "This comparison is too small to tell."
    return "No, or too little to matter."


def _settings(comparison: Results) -> dict[str, Any]:
    """What a reader needs to repeat the runs. Reports get passed on, so secrets and folders stay out."""
    run = asdict(comparison.runs[0])
    chosen = {
        name: run[name] for name in ("model", "preset", "word_vectors", "max_length", "user_encoder", "text_encoder")
    }
    chosen |= {name: value for name, value in run["training"].items() if not name.endswith("token")}
    return {
        name: public_name(value) if isinstance(value, str | Path) else value
        for name, value in chosen.items()
        if value is not None
    }
