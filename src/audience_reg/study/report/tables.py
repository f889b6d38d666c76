"""The report's tables and cases, as plain data for the template. Reports get passed on, so they name nobody."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, starmap
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data import Corpus, select_audiences
from audience_reg.data.labels import REGRESSION
from audience_reg.data.probabilities import decisions
from audience_reg.masking import redact
from audience_reg.study.fit.texts import Texts
from audience_reg.study.results import Arm
from audience_reg.study.scoring.metrics import IN_TARGET_UNITS, NAMES, PER_CLASS
from audience_reg.study.verdicts import Verdicts

VIEWS = {"audience": "Who shared", "user_vectors": "Follows", "description": "Descriptions", "comment": "Comments"}
USER_TEXTS = {"description": ("users", "description"), "comment": ("shares", "text"), "posts": ("posts", "text")}
CASES = 3  # of each kind
SHOWN_SOURCES = 8
HIDDEN = "[user]"
_MAY_BE_ID = re.compile(r"\w[\w.:-]{2,}\w")

Rows = dict[str, dict[str, str]]  # by row, then heading. A cell's second line is a remark


def _table(rows: Rows) -> pd.DataFrame:
    return pd.DataFrame(rows.values(), list(rows)).fillna("–")


def largest_sources(comparison: Verdicts, split: str) -> list[str]:
    sizes = pd.Series(comparison.sources[split]).map(len)
    return list(sizes[sizes < sizes["all"]].nlargest(SHOWN_SOURCES).index)


def score_tables(comparison: Verdicts) -> dict[str, dict[str, pd.DataFrame]]:
    """By title: the "overall" tables, and the "details" of each class."""
    tables: dict[str, dict[str, pd.DataFrame]] = {"overall": {}, "details": {}}

    def add(kind: str, title: str, split: str, columns: dict[str, tuple[str, str]]) -> None:
        """Each column is a metric on a source. Those that are undefined are left out."""
        rows = {
            comparison.name(arm, ["split"]): {
                heading: _score(comparison, arm, metric, source)
                for heading, (metric, source) in columns.items()
                if metric in comparison.measured(arm, source)
            }
            for arm in comparison.arms
            if arm.split == split
        }
        if any(rows.values()):
            tables[kind][title + f", {split} split" * (len(comparison.splits) > 1)] = _table(rows)

    for split, sample in comparison.samples.items():
        add("overall", "All test articles", split, {name: (metric, "all") for metric, name in NAMES.items()})
        places = comparison.sources[split]
        sources = largest_sources(comparison, split)
        title = f"{NAMES[comparison.metric]} by source" + " (the largest)" * (len(places) > 1 + SHOWN_SOURCES)
        add("overall", title, split, {f"{one} ({len(places[one]):,})": (comparison.metric, one) for one in sources})
        for label, count in zip(sample.label_names, sample.truth.sum(axis=0), strict=True):
            columns = {name.capitalize(): (f"{name}_{label}", "all") for name in PER_CLASS}
            add("details", f"{label} ({count:,} test articles)", split, columns)
    return tables


def _score(comparison: Verdicts, arm: Arm, metric: str, source: str) -> str:
    found = comparison.estimate(arm, None, metric, source)
    return "{}\n{} to {}".format(*(f"{one:.4g}" if metric in IN_TARGET_UNITS else f"{100 * one:.1f}" for one in found))


def teacher_table(comparison: Verdicts) -> pd.DataFrame:
    """In how many runs the teacher used each view. Its weights are left out, since they would read as gains."""
    rows = {}
    for arm in comparison.arms:
        weights = pd.DataFrame(run.details.get("view_weights", {}) for run in comparison.stored(arm))
        if len(weights.columns) > 1:
            rows[comparison.name(arm)] = {
                VIEWS.get(view, view.replace("_", " ").capitalize()): f"{(own > 0).sum()} of {own.count()}"
                for view, own in weights.items()
            }
    return _table(rows)


def classical_table(comparison: Verdicts) -> pd.DataFrame:
    """The first seed's statistics, and how many seeds come out significant."""
    tests = {
        "McNemar": ("{only_setup_right} : {only_other_right}", "mcnemar_p"),
        "t-test on confidence": ("t = {t:.2f}", "t_p"),
        "Kruskal–Wallis on confidence": ("H = {kruskal_h:.1f}", "kruskal_p"),
    }

    def cell(seeds: list[dict[str, float]], statistic: str, key: str) -> str:
        p = np.array([seed[key] for seed in seeds])
        first = "p < 0.001" if p[0] < 0.001 else f"p = {p[0]:.3f}"
        text = f"{statistic.format_map(seeds[0])}, {first}\np < 0.05 in {(p < 0.05).sum()} of {len(p)}"
        return "undefined" if np.isnan(p[0]) else text

    rows = {}
    for arm, *_ in comparison.findings:
        for against, other in comparison.opponents(arm).items():
            seeds = list(comparison.classical(arm, other).values())
            rows[f"{comparison.name(arm)} against {against}"] = {name: cell(seeds, *tests[name]) for name in tests}
    return _table(rows)


def disagreements(comparison: Verdicts, shown: Sequence[Arm], show_user_text: bool) -> Iterator[dict[str, Any]]:
    """For each setup, the test articles on which it and base differ most, with every setup's answer."""
    corpus = comparison.corpus
    sample = comparison.samples[shown[0].split]
    rows = comparison.rows[shown[0].split]
    means = {arm.setup: comparison.probabilities(arm).mean(axis=0) for arm in shown}
    numeric = comparison.task == REGRESSION
    truth = sample.labels[:, None] if numeric else sample.truth
    errors = {setup: np.abs(one - truth).sum(axis=1) for setup, one in means.items()}

    def is_right(setup: str) -> np.ndarray:
        if numeric:  # nearer than base usually is
            return errors[setup] <= np.median(errors["base"])
        return (decisions(means[setup], comparison.task) == truth).all(axis=1)

    def in_words(values: np.ndarray, form: str) -> str:
        if numeric:
            return f"{values[0]:.4g}"
        chosen = compress(zip(corpus.label_names, values, strict=True), decisions(values, comparison.task))
        return "; ".join(starmap(form.format, chosen)) or "none"

    def case(place: int) -> dict[str, Any]:
        row = rows[place]
        return {
            "row": row + 1,  # an id may hold the article's author
            "text": quote_article(corpus, row, 300),
            "label": in_words(truth[place], "{}"),
            "shares": corpus.share_offsets[row + 1] - corpus.share_offsets[row],
            "answers": [(one, in_words(means[one][place], "{}, {:.2f}"), is_right(one)[place]) for one in means],
            "users": _user_texts(corpus, row) if show_user_text else [],
        }

    for setup in comparison.by_setup:
        if {setup, "base"} <= set(means):
            order = np.argsort(-np.abs(errors[setup] - errors["base"]), kind="stable")
            gained = (is_right(setup).astype(int) - is_right("base"))[order]
            won = order[gained > 0]
            lost = order[gained < 0]
            distinct = [places[~pd.Index(corpus.copies[rows[places]]).duplicated()][:CASES] for places in (won, lost)]
            yield {"setup": setup, "won": len(won), "lost": len(lost), "cases": map(case, np.concatenate(distinct))}


def _user_texts(corpus: Corpus, row: int) -> list[tuple[str, str]]:
    """What the article's first few users wrote, by kind."""
    return [
        (kind, _quote(corpus, text, 200))
        for kind, (table, column) in USER_TEXTS.items()
        if pc.any(pc.not_equal(corpus.table(table)[column], "")).as_py()
        for text in select_audiences(corpus, np.array([row]), text=kind, size=3).users()["text"]
    ]


def quote_article(corpus: Corpus, row: int, length: int) -> str:
    return _quote(corpus, Texts(corpus.text_column())[int(row)], length)


def _quote(corpus: Corpus, text: str, length: int) -> str:
    """The start of a text on one line, without handles, links, long numbers or the ids of the corpus's users."""
    text = redact(" ".join(text[: 8 * length].split()))
    # A plain word that is also somebody's id says nothing of them.
    words = pa.array([word for word in _MAY_BE_ID.findall(text) if not word.isalpha()], pa.string())
    user_ids = corpus.sharers[0]
    named = set(user_ids.filter(pc.is_in(user_ids, words)).to_pylist())
    text = _MAY_BE_ID.sub(lambda word: HIDDEN if word[0] in named else word[0], text)
    return text if len(text) <= length else text[:length].rstrip() + "…"
