"""report.html: one file that loads nothing and runs no script."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from audience_reg.data import audit
from audience_reg.losses import COLLAPSED
from audience_reg.study.report import figures, maps, tables
from audience_reg.study.report.canvas import Panel, styled
from audience_reg.study.results import Arm
from audience_reg.study.scoring.assessment import NAMING_ARTICLES
from audience_reg.study.scoring.metrics import in_prose
from audience_reg.study.setups import VARIANTS, get_setup
from audience_reg.study.terminal import printable
from audience_reg.study.verdicts import WORDS, Verdicts, points
from audience_reg.training.hub.files import public_name


def draw_figures(comparison: Verdicts, map_articles: Sequence[str] | None) -> list[Panel]:
    shown = _shown(comparison)
    with styled():
        panels = [*maps.article_maps(comparison, shown), *maps.user_maps(comparison.corpus, map_articles)]
        if not comparison.is_withheld:  # the rest show scores
            sources = ["all", *tables.largest_sources(comparison, shown[0].split)[:3]]
            panels += [
                *figures.differences(comparison),
                *figures.training_curves(comparison, shown),
                *figures.confidences(comparison, shown, sources),
                figures.calibration(comparison, shown),
                *figures.bars(comparison, shown),
                *figures.label_curves(comparison, shown),
            ]
        for panel in panels:
            panel.add_legend()
    return panels


def render(comparison: Verdicts, show_user_text: bool, map_articles: Sequence[str] | None) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"points": points, "count": "{:,}".format}
    panels = defaultdict(list)
    for panel in draw_figures(comparison, map_articles):
        panels[panel.name.partition("/")[0]].append(panel)
    shown = _shown(comparison)
    page = environment.get_template("report.html.jinja").render(
        comparison=comparison,
        corpus=comparison.corpus,
        words=WORDS,
        metric=in_prose(comparison.metric),
        get_setup=get_setup,
        cautions=dict.fromkeys(comparison.cautions()),
        collapses=_collapses(comparison),
        panels=panels,
        condition=comparison.name(shown[0], omit=["setup", *VARIANTS]),
        scores=tables.score_tables(comparison),
        classical=tables.classical_table(comparison) if comparison.runs[0].preset == "paper" else None,
        teacher=tables.teacher_table(comparison),
        disagreements=list(tables.disagreements(comparison, shown, show_user_text)),
        findings=_findings(comparison),
        seeds=sorted({run.seed for run in comparison.runs}),
        settings=_settings(comparison),
        show_user_text=show_user_text,
        version=version("audience-reg"),
    )
    return printable(page)  # the file may be shown in a terminal too


def _findings(comparison: Verdicts) -> list[str]:
    """What the audit found, but for what no model reads and what quotes ids, which may hold a user's."""
    findings = audit(comparison.corpus)["findings"]
    return [one["message"] for one in findings if one["kind"] not in NAMING_ARTICLES and one.get("shortcut") != "id"]


def _collapses(comparison: Verdicts) -> dict[str, str]:
    """For each arm whose user vectors ended up all alike, in how many of its runs."""
    found = {}
    for arm in comparison.arms:
        spreads = [
            [one["user_spread"] for one in run.history if "user_spread" in one] for run in comparison.stored(arm)
        ]
        if count := sum(values[-1] < COLLAPSED for values in spreads if values):
            found[comparison.name(arm)] = f"{count} of {len(spreads)} runs"
    return found


def _shown(comparison: Verdicts) -> list[Arm]:
    """One arm of each setup, for the figures that cannot show all: those in the first verdict's condition."""
    deciding = [finding.arm for finding in comparison.headlines]
    focus = (deciding or comparison.arms)[0]
    wanted = {name: getattr(focus, name) for name in ("control", *figures.SETTING)}
    if focus.model == "none":
        del wanted["model"]
    chosen: dict[str, Arm] = {}
    for arm in comparison.arms:
        if arm.matches(wanted) and (arm in deciding or arm.setup not in chosen):
            chosen[arm.setup] = arm
    return list(chosen.values())


def _settings(comparison: Verdicts) -> dict[str, Any]:
    """What a reader needs to repeat the runs. Reports get passed on, so secrets and folders stay out."""
    run = vars(comparison.runs[0])
    chosen = {
        name: run[name] for name in ("model", "preset", "word_vectors", "max_length", "user_encoder", "text_encoder")
    }
    chosen |= {name: value for name, value in run["training"].items() if not name.endswith("token")}
    return {
        name: public_name(value) if isinstance(value, str | Path) else value
        for name, value in chosen.items()
        if value is not None
    }
