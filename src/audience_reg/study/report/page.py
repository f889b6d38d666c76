"""report.html: one file that loads nothing and runs no script. Reports get passed on, so they name nobody."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment, PackageLoader, StrictUndefined

from audience_reg import __version__
from audience_reg.data import Corpus, audit, select_audiences
from audience_reg.data.labels import REGRESSION
from audience_reg.data.probabilities import decisions
from audience_reg.losses import COLLAPSED
from audience_reg.masking import redact
from audience_reg.study.report import figures, maps
from audience_reg.study.report.figures import Panel, styled
from audience_reg.study.results import Arm
from audience_reg.study.scoring.assessment import NAMING_ARTICLES
from audience_reg.study.scoring.metrics import IN_TARGET_UNITS, NAMES, PER_CLASS, in_prose
from audience_reg.study.setups import VARIANTS, get_setup
from audience_reg.study.terminal import printable
from audience_reg.study.verdicts import WORDS, Verdicts, points
from audience_reg.training.hub.files import public_name

SETTINGS = ("model", "preset", "word_vectors", "max_length", "user_encoder", "text_encoder")
VIEWS = {"audience": "Who shared", "user_vectors": "Follows"}
USER_TEXTS = ("description", "comment", "posts")
CLASSICAL_TESTS = {
    "McNemar": ("{only_setup_right:.0f} : {only_other_right:.0f}", "mcnemar_p"),
    "t-test on confidence": ("t = {t:.2f}", "t_p"),
    "Kruskal–Wallis on confidence": ("H = {kruskal_h:.1f}", "kruskal_p"),
}
CASES = 3  # of each kind
SHOWN_SOURCES = 8
_MAY_BE_ID = re.compile(r"\w[\w.:-]{2,}\w")

Table = dict[str, dict[str, str]]  # by row, then heading. A cell's second line is a remark


def draw_figures(comparison: Verdicts, map_articles: Sequence[str] | None) -> list[Panel]:
    shown = _shown(comparison)
    corpus = comparison.corpus
    with styled():
        panels = [
            *maps.article_maps(comparison, shown),
            *maps.user_maps(corpus, map_articles, partial(_quote_article, corpus, 110)),
        ]
        if not comparison.is_withheld:  # the rest show scores
            panels += figures.differences(comparison)
            for draw in (figures.training_curves, figures.bars, figures.label_curves):
                panels += draw(comparison, shown)
            if comparison.task != REGRESSION:
                sources = _largest_sources(comparison, shown[0].split)
                panels += [figures.confidences(comparison, shown, source) for source in ["all", *sources[:3]]]
            panels.append(figures.calibration(comparison, shown))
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
    # No model reads the ids, and an id may hold a user's.
    findings = audit(comparison.corpus)["findings"]
    findings = [one for one in findings if one["kind"] not in NAMING_ARTICLES and one.get("shortcut") != "id"]
    with styled():
        page = environment.get_template("report.html.jinja").render(
            comparison=comparison,
            corpus=comparison.corpus,
            words=WORDS,
            metric=in_prose(comparison.metric),
            get_setup=get_setup,
            cautions=dict.fromkeys(comparison.cautions()),
            collapses=list(_collapses(comparison)),
            panels=panels,
            condition=comparison.name(shown[0], omit=["setup", *VARIANTS]),
            scores=list(_score_tables(comparison)),
            classical=comparison.runs[0].preset == "paper" and _classical_table(comparison),
            teacher=_teacher_table(comparison),
            disagreements=list(_disagreements(comparison, shown, show_user_text)),
            findings=findings,
            seeds=sorted({run.seed for run in comparison.runs}),
            settings=_settings(comparison),
            show_user_text=show_user_text,
            version=__version__,
        )
    return printable(page)  # the file may be shown in a terminal too


def _shown(comparison: Verdicts) -> list[Arm]:
    """One arm of each setup, for the figures that cannot show all: those in the first verdict's condition."""
    arms = [finding.arm for finding in comparison.headlines] + comparison.arms
    wanted = {name: value for name, value in arms[0].choices.items() if name in ("control", *figures.SETTING)}
    chosen: dict[str, Arm] = {}
    for arm in arms:
        if arm.matches(wanted):
            chosen.setdefault(arm.setup, arm)
    return list(chosen.values())


def _collapses(comparison: Verdicts) -> Iterator[str]:
    """Each arm whose user vectors ended up all alike, and in how many of its runs."""
    for arm in comparison.arms:
        spreads = [
            [one["user_spread"] for one in run.history if "user_spread" in one] for run in comparison.stored(arm)
        ]
        if count := sum(values[-1] < COLLAPSED for values in spreads if values):
            yield f"{comparison.name(arm)} ({count} of {len(spreads)} runs)"


def _settings(comparison: Verdicts) -> dict[str, Any]:
    """What a reader needs to repeat the runs, without secrets and folders."""
    run = comparison.runs[0]
    chosen = {name: getattr(run, name) for name in SETTINGS} | run.training
    return {
        name: public_name(value) if isinstance(value, str | Path) else value
        for name, value in chosen.items()
        if value is not None and not name.endswith("token")
    }


def _largest_sources(comparison: Verdicts, split: str) -> list[str]:
    sizes = pd.Series(comparison.sources[split]).map(len)
    return list(sizes[sizes < sizes["all"]].nlargest(SHOWN_SOURCES).index)


def _score_tables(comparison: Verdicts) -> Iterator[tuple[str, Table, bool]]:
    """Each with its title, and whether it is about one class."""
    for split, sample in comparison.samples.items():
        places = comparison.sources[split]
        # Each column is a metric on a source.
        overall = {
            "All test articles": {name: (metric, "all") for metric, name in NAMES.items()},
            f"{NAMES[comparison.metric]} on the largest sources": {
                f"{one} ({len(places[one]):,})": (comparison.metric, one) for one in _largest_sources(comparison, split)
            },
        }
        by_class = {
            f"{label} ({count:,} test articles)": {name.capitalize(): (f"{name}_{label}", "all") for name in PER_CLASS}
            for label, count in zip(sample.label_names, sample.truth.sum(axis=0), strict=True)
        }
        for title, columns in (overall | by_class).items():
            table = {
                comparison.name(arm, ["split"]): {
                    heading: _score(comparison, arm, metric, source)
                    for heading, (metric, source) in columns.items()
                    if metric in comparison.measured(arm, source)
                }
                for arm in comparison.arms
                if arm.split == split
            }
            yield title + f", {split} split" * ("split" in comparison.varied), table, title in by_class


def _score(comparison: Verdicts, arm: Arm, metric: str, source: str) -> str:
    found = comparison.estimate(arm, None, metric, source)
    return "{}\n{} to {}".format(*(f"{one:.4g}" if metric in IN_TARGET_UNITS else f"{100 * one:.1f}" for one in found))


def _teacher_table(comparison: Verdicts) -> Table:
    """In how many runs the teacher used each view. Its weights are left out, since they would read as gains."""
    table = {}
    for arm in comparison.arms:
        weights = pd.DataFrame(run.details.get("view_weights", {}) for run in comparison.stored(arm))
        if len(weights.columns) > 1:
            table[comparison.name(arm)] = {
                VIEWS.get(view, view.capitalize()): f"{(own > 0).sum()} of {own.count()}"
                for view, own in weights.items()
            }
    return table


def _classical_table(comparison: Verdicts) -> Table:
    """The first seed's statistics, and how many seeds come out significant."""
    table: Table = defaultdict(dict)
    for arm in comparison.tested:
        for against, other in comparison.opponents(arm).items():
            seeds = pd.DataFrame(comparison.classical(arm, other).values())
            first = seeds.loc[0].dropna()
            for name, (statistic, p) in CLASSICAL_TESTS.items():
                if p in first:
                    table[f"{comparison.name(arm)} against {against}"][name] = (
                        f"{statistic.format_map(first)}, p = {first[p]:.2g}\n"
                        f"p < 0.05 in {(seeds[p] < 0.05).sum()} of {len(seeds)}"
                    )
    return table


def _disagreements(comparison: Verdicts, shown: Sequence[Arm], show_user_text: bool) -> Iterator[dict[str, Any]]:
    """For each setup, the test articles on which it and base differ most, with every setup's answer."""
    corpus = comparison.corpus
    task = comparison.task
    sample = comparison.samples[shown[0].split]
    rows = comparison.rows[shown[0].split]
    means = {arm.setup: comparison.probabilities(arm).mean(axis=0) for arm in shown}
    truth = sample.labels[:, None] if task == REGRESSION else sample.truth
    errors = {setup: abs(one - truth).sum(axis=1) for setup, one in means.items()}

    def is_right(setup: str) -> np.ndarray:
        if task == REGRESSION:  # nearer than base usually is
            return errors[setup] <= np.median(errors["base"])
        return (decisions(means[setup], task) == truth).all(axis=1)

    def in_words(values: np.ndarray, form: str) -> str:
        if task == REGRESSION:
            return f"{values[0]:.4g}"
        chosen = compress(zip(corpus.label_names, values, strict=True), decisions(values, task))
        return "; ".join(starmap(form.format, chosen)) or "none"

    def case(place: int) -> dict[str, Any]:
        row = rows[place]
        return {
            "row": row + 1,  # an id may hold the article's author
            "text": _quote_article(corpus, 300, row),
            "label": in_words(truth[place], "{}"),
            "shares": np.diff(corpus.share_offsets)[row],
            "answers": [(one, in_words(means[one][place], "{}, {:.2f}"), is_right(one)[place]) for one in means],
            "users": _user_texts(corpus, row) if show_user_text else [],
        }

    for setup in comparison.by_setup:
        if {setup, "base"} <= set(means):
            order = np.argsort(-abs(errors[setup] - errors["base"]), kind="stable")
            ours, theirs = is_right(setup)[order], is_right("base")[order]
            won, lost = order[ours > theirs], order[ours < theirs]
            distinct = [places[~pd.Index(sample.units[places]).duplicated()][:CASES] for places in (won, lost)]
            yield {"setup": setup, "won": len(won), "lost": len(lost), "cases": map(case, np.concatenate(distinct))}


def _user_texts(corpus: Corpus, row: int) -> list[tuple[str, str]]:
    """What the article's first few users wrote, by kind."""
    return [
        (kind, _quote(corpus, 200, text))
        for kind in USER_TEXTS
        for text in select_audiences(corpus, np.array([row]), text=kind, size=3).users()["text"]
    ]


def _quote_article(corpus: Corpus, length: int, row: int) -> str:
    return _quote(corpus, length, corpus.text_column(np.array([row]))[0].as_py())


def _quote(corpus: Corpus, length: int, text: str) -> str:
    """The start of a text on one line, without handles, links, long numbers or the ids of the corpus's users."""
    text = redact(" ".join(text[: 8 * length].split()))
    # A plain word that is also somebody's id says nothing of them.
    words = pa.array([word for word in _MAY_BE_ID.findall(text) if not word.isalpha()], pa.string())
    user_ids = corpus.sharers[0]
    named = user_ids.filter(pc.is_in(user_ids, words)).to_pylist()
    text = _MAY_BE_ID.sub(lambda word: "[user]" if word[0] in named else word[0], text)
    return text if len(text) <= length else text[:length].rstrip() + "…"
