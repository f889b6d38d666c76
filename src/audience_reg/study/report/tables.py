"""The report's tables and cases, as plain data for the template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from audience_reg.data import Corpus, select_audiences
from audience_reg.data.labels import REGRESSION
from audience_reg.data.probabilities import decisions, truth_table
from audience_reg.study.fit.texts import Texts
from audience_reg.study.report.quotes import quote
from audience_reg.study.results import Arm, Results
from audience_reg.study.scoring.metrics import IN_TARGET_UNITS, NAMES, PER_CLASS

VIEWS = {"audience": "Who shared", "user_vectors": "Follows", "description": "Descriptions", "comment": "Comments"}
CASES = 3  # of each kind


class Table(NamedTuple):
    """A cell is a value and a remark below it."""

    title: str
    headings: list[str]
    rows: list[tuple[str, list[tuple[str, str]]]]


def score_tables(comparison: Results) -> dict[str, list[Table]]:
    names = comparison.corpus.label_names
    sources = comparison.shown_sources
    tables: dict[str, list[Table]] = {"overall": [], "details": []}
    for split, labels in comparison.labels.items():
        arms = [arm for arm in comparison.arms if arm.split == split]
        present = [name for name in names if comparison.has(split, f"f1_{name}")]
        suffix = f", {split} split" * (len(comparison.splits) > 1)
        metrics = {name: (metric, "all") for metric, name in NAMES.items() if comparison.has(split, metric)}
        tables["overall"].append(_table(comparison, f"All test articles{suffix}", arms, metrics))
        if len(sources[split]) > 1:
            places = comparison.sources[split]
            title = (
                f"{NAMES[comparison.metric]} by source"
                + " (the largest)" * (len(places) > len(sources[split]))
                + suffix
            )
            columns = {
                f"{source} ({len(places[source]):,})": (comparison.metric, source) for source in sources[split][1:]
            }
            tables["overall"].append(_table(comparison, title, arms, columns))
        for label in present:
            count = truth_table(labels, len(names))[:, names.index(label)].sum()
            columns = {name.capitalize(): (f"{name}_{label}", "all") for name in PER_CLASS}
            tables["details"].append(_table(comparison, f"{label} ({count:,} test articles){suffix}", arms, columns))
    return tables


def _table(comparison: Results, title: str, arms: Sequence[Arm], columns: dict[str, tuple[str, str]]) -> Table:
    def cell(arm: Arm, metric: str, source: str) -> tuple[str, str]:
        if (arm, metric, source) not in comparison.scores:  # a source with one class has no ranking
            return "–", ""
        estimate, low, high = (
            f"{value:.4g}" if metric in IN_TARGET_UNITS else f"{100 * value:.1f}"
            for value in comparison.scores[arm, metric, source]
        )
        return estimate, f"{low} to {high}"

    rows = [(comparison.name(arm, omit=["split"]), [cell(arm, *column) for column in columns.values()]) for arm in arms]
    return Table(title, list(columns), rows)


def teacher_table(comparison: Results) -> Table:
    """In how many runs the teacher used each view. Its weights are left out, since they would read as gains."""
    weights = {
        arm: [fold.details.get("view_weights", {}) for folds in seeds.values() for fold in folds]
        for arm, seeds in comparison.outcomes.items()
    }
    weights = {arm: runs for arm, runs in weights.items() if any(len(run) > 1 for run in runs)}
    views = list(dict.fromkeys(view for runs in weights.values() for run in runs for view in run))

    def cell(shares: list[float]) -> tuple[str, str]:
        if not shares:
            return "–", ""
        return f"{np.count_nonzero(shares)} of {len(shares)}", ""

    rows = [
        (comparison.name(arm), [cell([run[view] for run in runs if view in run]) for view in views])
        for arm, runs in weights.items()
    ]
    return Table(
        "What the teacher read", [VIEWS.get(view, view.replace("_", " ").capitalize()) for view in views], rows
    )


def classical_table(comparison: Results) -> Table:
    """The first seed's statistics, and how many seeds come out significant."""
    rows = []
    for (arm, against), seeds in comparison.tests.items():
        first = seeds[0]
        cells = []
        for statistic, key in [
            (f"{first['only_setup_right']} : {first['only_other_right']}", "mcnemar_p"),
            (f"t = {first['t']:.2f}", "t_p"),
            (f"H = {first['kruskal_h']:.1f}", "kruskal_p"),
        ]:
            p = "p < 0.001" if first[key] < 0.001 else f"p = {first[key]:.3f}"
            count = f"p < 0.05 in {sum(seed[key] < 0.05 for seed in seeds)} of {len(seeds)}"
            cells.append(("undefined", "") if np.isnan(first[key]) else (f"{statistic}, {p}", count))
        rows.append((f"{comparison.name(arm)} against {against}", cells))
    return Table("The papers' tests", ["McNemar", "t-test on confidence", "Kruskal–Wallis on confidence"], rows)


def disagreements(comparison: Results, shown: Sequence[Arm], show_user_text: bool) -> list[dict[str, Any]]:
    """For each setup, the test articles on which it and base differ most, with every setup's answer."""
    corpus = comparison.corpus
    split = shown[0].split
    labels = comparison.labels[split]
    rows = comparison.rows[split]
    names = corpus.label_names
    means = {arm.setup: comparison.probabilities(arm).mean(axis=0) for arm in shown}
    if "base" not in means:
        return []
    texts = Texts(corpus.text_column())
    numeric = comparison.task == REGRESSION
    truth = labels[:, None] if numeric else truth_table(labels, len(names))
    errors = {setup: np.abs(one - truth).sum(axis=1) for setup, one in means.items()}
    if numeric:  # right is to be nearer than base usually is
        right = {setup: one <= np.median(errors["base"]) for setup, one in errors.items()}
    else:
        right = {setup: (decisions(one, comparison.task) == truth).all(axis=1) for setup, one in means.items()}

    def answer(values: np.ndarray) -> str:
        if numeric:
            return f"{values[0]:.4g}"
        chosen = np.flatnonzero(decisions(values, comparison.task))
        return "; ".join(f"{names[c]}, {values[c]:.2f}" for c in chosen) or "none"

    def case(place: int) -> dict[str, Any]:
        row = int(rows[place])
        given = f"{labels[place]:.4g}" if numeric else "; ".join(names[c] for c in np.flatnonzero(truth[place]))
        return {
            "row": row + 1,  # an id may hold the article's author
            "text": quote(corpus, texts[row], 300),
            "label": given or "none",
            "shares": int(corpus.share_offsets[row + 1] - corpus.share_offsets[row]),
            "answers": [(setup, answer(one[place]), right[setup][place]) for setup, one in means.items()],
            "users": _user_texts(corpus, row) if show_user_text else [],
        }

    found = []
    for setup in [one.arm.setup for one in comparison.headlines if one.arm.setup in means]:
        order = np.argsort(-np.abs(errors[setup] - errors["base"]), kind="stable")
        won = order[(right[setup] & ~right["base"])[order]]
        lost = order[(~right[setup] & right["base"])[order]]
        cases = [case(place) for places in (won, lost) for place in _distinct(places, corpus.copies[rows])[:CASES]]
        found.append({"setup": setup, "won": len(won), "lost": len(lost), "cases": cases})
    return found


def _distinct(places: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The first of each text's copies, in order."""
    return places[np.sort(np.unique(copies[places], return_index=True)[1])]


def _user_texts(corpus: Corpus, row: int) -> list[tuple[str, str]]:
    """What the article's first few users wrote, by kind."""
    kinds = {"description": ("users", "description"), "comment": ("shares", "text"), "posts": ("posts", "text")}
    return [
        (kind, quote(corpus, text, 200))
        for kind, (table, column) in kinds.items()
        if pc.any(pc.not_equal(corpus.table(table)[column], "")).as_py()
        for text in select_audiences(corpus, np.array([row]), text=kind, size=3).users()["text"]
    ]
