"""The results of few_labels.py: scores with intervals, the tables of the docs, and the README's picture."""

import math

import numpy as np

from _lib.common import markdown, provenance
from _lib.few_labels_runs import (
    ALONE,
    COSINE,
    CURVE,
    DEFAULT,
    EVERY,
    EVERY_AUTO,
    FEW,
    FIVE,
    GENRES,
    PROLIFIC,
    RIVALLED,
    SELF,
    SETFIT,
    SHUFFLED,
    TEACHER,
    Arm,
)
from _lib.held_out import kept_back
from _lib.studies import points, recorded, save

NAME = "few_labels"
BALANCED = Arm("setfit-balanced")
PAIRS = [
    *((DEFAULT, other) for other in (ALONE, SELF, SHUFFLED, TEACHER, EVERY, SETFIT, BALANCED)),
    *((DEFAULT._replace(most_shares=most), other) for most in PROLIFIC for other in (ALONE, EVERY)),
    (GENRES[0], GENRES[1]),
    (COSINE, ALONE),
    (SHUFFLED, SELF),
    (EVERY_AUTO, EVERY),
]
MEAN = "mean of the five"


def label(arm, other=None):
    name = " ".join(str(part) for part in arm if part not in (None, "none"))
    return name if other is None else f"{name} - {label(other)}"


def _cells(study, runs, parts, **where):
    """`runs` maps each arm to its runs, all on the same first folds or draws."""
    from audience_reg.study.compare.significance import interval, measure
    from audience_reg.study.scoring.test_set import TestSet

    splits = study.splits[: len(next(iter(runs.values())))]
    whole, rows = TestSet.of(study.corpus, splits), np.concatenate([split.test for split in splits])
    where = {"corpus": study.name, "split": study.method, **where}
    for part in parts:
        places = np.flatnonzero(kept_back(study.corpus)[rows] | (part == "all"))
        sample, scores = whole.take(places), {}
        for arm, kept in runs.items():
            found = [run["probabilities"] for run in kept]
            found = np.concatenate(found)[None] if len(splits) > 1 else np.stack(found)
            scores[arm] = measure(sample, found[:, places])["macro_f1"]
        named = {label(arm): one for arm, one in scores.items()}
        named |= {label(a, b): scores[a] - scores[b] for a, b in PAIRS if a in scores and b in scores}
        seconds = {label(arm): np.mean([run["seconds"] for run in kept]) for arm, kept in runs.items()}
        for name, one in named.items():
            values = {key: round(float(value), 4) for key, value in interval(sample, one)._asdict().items()}
            timed = {"seconds": round(float(seconds[name]), 1)} if name in seconds and part == "all" else {}
            yield {**where, "articles": part, "score": name, **values, **timed}


def record(studies, quick):
    cells, commits = [], set()
    for study, arms in studies.items():
        runs = {arm: kept for arm in arms if len(kept := study.kept(arm)) == study.draws}
        if DEFAULT not in runs and GENRES[0] not in runs:
            continue
        commits |= {str(run["commit"]) for kept in runs.values() for run in kept}
        cells += _cells(study, runs, ["all", "kept back"])
        if study.method == "kfold" and not quick and (rival := study.kept(SETFIT)):
            paired = {DEFAULT: runs[DEFAULT][: len(rival)]}
            for head, arm in enumerate((SETFIT, BALANCED)):
                paired[arm] = [run | {"probabilities": run["probabilities"][head]} for run in rival]
            cells += _cells(study, paired, ["all"], split="beside SetFit", folds=len(rival))
    save(NAME, {**provenance(), "trained_at": sorted(commits)}, {"cells": cells}, quick)


def find(corpus, arm, other=None, *, split="kfold", articles="all"):
    if corpus == MEAN:  # the corpora are independent, so their margins add in squares
        five = [find(name, arm, other, articles=articles) for name in FIVE]
        if not all(five):
            return None
        mean = sum(one["estimate"] for one in five) / len(five)
        margin = math.hypot(*(one["high"] - one["low"] for one in five)) / 2 / len(five)
        return {"estimate": mean, "low": mean - margin, "high": mean + margin}
    wanted = {"corpus": corpus, "split": split, "articles": articles, "score": label(arm, other)}
    return next((cell for cell in (recorded(NAME) or {}).get("cells", []) if wanted.items() <= cell.items()), None)


def score(found):
    """71.2 ± 2.5"""
    return f"{100 * found['estimate']:.1f} ± {50 * (found['high'] - found['low']):.1f}" if found else ""


def row(corpus, columns, **where):
    """`columns` maps headings to an arm, for its score, or to a list of two, for their difference."""
    return {
        heading: points(find(corpus, *arms, **where)) if isinstance(arms, list) else score(find(corpus, arms, **where))
        for heading, arms in columns.items()
    }


def by_corpus(columns, **where):
    return markdown([{"Corpus": name, **row(name, columns, **where)} for name in (*FIVE, MEAN, "pheme")])


def scores():
    arms = {"Labels alone": ALONE, "Self-training": SELF, "Cosine losses": COSINE, "Teacher": TEACHER}
    table = by_corpus(arms | {"**Default**": DEFAULT, "Every label": EVERY})
    return f"{table}\n\n`{recorded(NAME)['command']}` on {recorded(NAME)['hardware']}." if recorded(NAME) else ""


def rival():
    rows = []
    for name in RIVALLED:
        ours, theirs, balanced = (find(name, arm, split="beside SetFit") for arm in (DEFAULT, SETFIT, BALANCED))
        if not ours:
            continue
        scores = {"Default": ours, "SetFit": theirs, "Balanced": balanced}
        gains = row(
            name,
            {"Default − SetFit": [DEFAULT, SETFIT], "Default − balanced": [DEFAULT, BALANCED]},
            split="beside SetFit",
        )
        rows.append(
            {"Corpus": name, "Folds": ours["folds"]}
            | {heading: f"{100 * one['estimate']:.1f}" for heading, one in scores.items()}
            | {heading: gain if ours["folds"] > 1 else gain.split()[0] for heading, gain in gains.items()}
            | {"CPU seconds": f"{ours['seconds']:.0f} against {theirs['seconds']:.0f}"}
        )
    return markdown(rows)


def harder():
    cases = {"Random folds": ("kfold", DEFAULT), "Later articles": ("time", DEFAULT)}
    cases["Other publishers"] = ("group", DEFAULT)
    cases |= {f"No account with over {most} articles": ("kfold", Arm("auto", most_shares=most)) for most in PROLIFIC}
    rows = []
    for case, (split, arm) in cases.items():
        columns = {"Labels alone": ALONE, "Default": arm, "Every label": EVERY}
        columns |= {"Default − labels alone": [arm, ALONE], "Default − every label": [arm, EVERY]}
        rows.append({"Test": case, **row("gossipcop", columns, split=split)})
    return markdown(rows)


def genres():
    default, self_training, alone = GENRES
    columns = {"Labels alone": alone, "Self-training": self_training, "Default": default}
    columns["Default − self-training"] = [default, self_training]
    parts = {"All": "all", "Kept back": "kept back"}
    return markdown([{"Films": name, **row("movielens-genres", columns, articles=one)} for name, one in parts.items()])


GAINS = {"− labels alone": ALONE, "− self-training": SELF, "− shuffled": SHUFFLED, "− every label": EVERY}
GAINS = {f"Default {name}": [DEFAULT, other] for name, other in GAINS.items()}
TABLES = {
    "few-labels-scores": scores,
    "few-labels-gains": lambda: by_corpus(GAINS),
    "few-labels-parts": lambda: by_corpus(
        {
            "Cosine losses − labels alone": [COSINE, ALONE],
            "Default − teacher": [DEFAULT, TEACHER],
            "Shuffled − self-training": [SHUFFLED, SELF],
            "Every label: default − labels alone": [EVERY_AUTO, EVERY],
        }
    ),
    "few-labels-kept-back": lambda: by_corpus({"Default": DEFAULT, **GAINS}, articles="kept back"),
    "few-labels-setfit": rival,
    "few-labels-gossipcop": harder,
    "few-labels-genres": genres,
}


def draw(path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    lines = {"With audiences (the default)": ("auto", "#0072B2", "o"), "Labels alone": ("base", "#777777", "s")}
    for axes, corpus in zip(
        figure.subplots(1, len(RIVALLED)), ("gossipcop", "reddit-college", "twitter15"), strict=True
    ):
        for name, (setup, colour, marker) in lines.items():
            found = {count: one for count in CURVE if (one := find(corpus, Arm(setup, count)))}
            mean, low, high = ([100 * one[key] for one in found.values()] for key in ("estimate", "low", "high"))
            axes.plot(list(found), mean, color=colour, marker=marker, markersize=5, label=name)
            axes.fill_between(list(found), low, high, color=colour, alpha=0.13, linewidth=0)
        if found := find(corpus, BALANCED, split="beside SetFit"):  # the stronger of its two heads
            axes.plot(
                FEW, 100 * found["estimate"], "D", color="#D55E00", markersize=7, label="SetFit (MiniLM, balanced)"
            )
        if found := find(corpus, EVERY):
            axes.axhline(100 * found["estimate"], color="black", linestyle="--", linewidth=1, label="Every label")
        axes.set(title=corpus, xscale="log", xlabel="Labelled articles", xlim=(CURVE[0] / 1.2, CURVE[-1] * 1.2))
        axes.set_xticks(CURVE, [f"{count:,}" for count in CURVE])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    figure.axes[0].set_ylabel("Macro-F1, from text alone")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
