"""The tables of few_labels.py's results, and the README's picture."""

import math

from _lib.common import markdown
from _lib.few_labels_runs import (
    ALONE,
    COSINE,
    CURVE,
    CURVED,
    DEFAULT,
    EVERY,
    EVERY_AUTO,
    FEW,
    FIVE,
    FROZEN,
    GENRES,
    OTHERS,
    PROLIFIC,
    RIVALLED,
    SELF,
    SETFIT,
    SHUFFLED,
    TEACHER,
    WITHOUT_PROLIFIC,
    Arm,
)
from _lib.few_labels_scores import BALANCED, BESIDE_SETFIT, label
from _lib.studies import first_cell, noted_table, points

MEANS = {"mean of the five": FIVE, "mean of all eight": FIVE + OTHERS}
# What the articles are, and what their labels say.
ABOUT = {
    "gossipcop": ("Celebrity news", "fake or real"),
    "politifact": ("Political news", "fake or real"),
    "twitter15": ("Tweets", "four kinds of rumour"),
    "reddit-college": ("Reddit posts", "which of eight forums"),
    "movielens": ("Film plots", "which of five genres"),
    "pheme": ("Tweets on breaking news", "rumour or not"),
    "onstartups": ("Questions on start-ups", "which of nine areas"),
    "congress-bills": ("Bills in Congress", "which of 29 policy areas"),
}


def find(corpus, arm, other=None, *, split="kfold", articles="all"):
    """An arm's score, or its difference from another's. None if it is not recorded."""
    if corpus in MEANS:
        return _mean([find(name, arm, other, articles=articles) for name in MEANS[corpus]])
    result = "few_labels-setfit" if split == BESIDE_SETFIT else f"few_labels-{corpus}"
    return first_cell(result, {"corpus": corpus, "split": split, "articles": articles, "score": label(arm, other)})


def _mean(cells):
    """The corpora are independent, so their margins add in squares."""
    if not all(cells):
        return None
    mean = sum(one["estimate"] for one in cells) / len(cells)
    margin = math.hypot(*(one["high"] - one["low"] for one in cells)) / 2 / len(cells)
    return {"estimate": mean, "low": mean - margin, "high": mean + margin}


def percent(found):
    """71.2"""
    return f"{100 * found['estimate']:.1f}" if found else ""


def score(found):
    """71.2 ± 2.5"""
    return f"{percent(found)} ± {50 * (found['high'] - found['low']):.1f}" if found else ""


def row(corpus, columns, **where):
    """`columns` maps headings to an arm, for its score, or to a list of two, for their difference.

    What is not recorded is left out, so a table has no empty column.
    """
    cells = {}
    for heading, arms in columns.items():
        is_pair = isinstance(arms, list)
        found = find(corpus, *arms, **where) if is_pair else find(corpus, arms, **where)
        if found:
            cells[heading] = points(found) if is_pair else score(found)
    return cells


def by_corpus(columns, **where):
    five, eight = MEANS
    rows = {name: row(name, columns, **where) for name in (*FIVE, five, *OTHERS, eight)}
    return [{"Corpus": name} | cells for name, cells in rows.items() if cells]


def headline():
    arms = {"Labels alone": ALONE, "With unlabelled text": SELF, "With audiences too": DEFAULT, "Every label": EVERY}
    return markdown(
        [
            {"Corpus": f"{articles}: {labels} ({name})"}
            | {heading: percent(find(name, arm)) for heading, arm in arms.items()}
            | {"Gain from audiences (95% interval)": points(find(name, DEFAULT, SELF))}
            for name, (articles, labels) in ABOUT.items()
            if find(name, DEFAULT)
        ]
    )


def scores():
    arms = {
        "Labels alone": ALONE,
        "Frozen MiniLM": FROZEN,
        "Self-training": SELF,
        "Cosine losses": COSINE,
        "Teacher": TEACHER,
        "**Default**": DEFAULT,
        "Every label": EVERY,
    }
    return noted_table(by_corpus(arms), [f"few_labels-{name}" for name in FIVE + OTHERS])


GAINS = {
    "Default − labels alone": [DEFAULT, ALONE],
    "Default − frozen MiniLM": [DEFAULT, FROZEN],
    "Default − self-training": [DEFAULT, SELF],
    "Default − shuffled": [DEFAULT, SHUFFLED],
    "Default − every label": [DEFAULT, EVERY],
}
PARTS = {
    "Cosine losses − labels alone": [COSINE, ALONE],
    "Default − teacher": [DEFAULT, TEACHER],
    "Shuffled − self-training": [SHUFFLED, SELF],
    "Every label: default − labels alone": [EVERY_AUTO, EVERY],
}


def beside_setfit():
    arms = {"Default": DEFAULT, "SetFit": SETFIT, "Balanced": BALANCED}
    gains = {"Default − SetFit": [DEFAULT, SETFIT], "Default − balanced": [DEFAULT, BALANCED]}
    rows = []
    for name in RIVALLED:
        found = {heading: find(name, arm, split=BESIDE_SETFIT) for heading, arm in arms.items()}
        if found["Default"]:
            rows.append(
                {"Corpus": name, "Folds": found["Default"]["folds"]}
                | {heading: percent(one) for heading, one in found.items()}
                | row(name, gains, split=BESIDE_SETFIT)
                | {"CPU seconds": f"{found['Default']['seconds']:.0f} against {found['SetFit']['seconds']:.0f}"}
            )
    return noted_table(rows, ["few_labels-setfit"])


def harder():
    cases = {
        "Random folds": ("kfold", DEFAULT),
        "Later articles": ("time", DEFAULT),
        "Other publishers": ("group", DEFAULT),
        f"No account with over {PROLIFIC} articles": ("kfold", WITHOUT_PROLIFIC),
    }
    rows = []
    for case, (split, arm) in cases.items():
        columns = {"Labels alone": ALONE, "Default": arm, "Every label": EVERY}
        columns |= {"Default − labels alone": [arm, ALONE], "Default − every label": [arm, EVERY]}
        rows.append({"Test": case} | row("gossipcop", columns, split=split))
    return markdown(rows)


def genres():
    default, self_training, alone = GENRES
    columns = {"Labels alone": alone, "Self-training": self_training, "Default": default}
    columns["Default − self-training"] = [default, self_training]
    rows = [
        {"Films": articles.capitalize()} | row("movielens-genres", columns, articles=articles)
        for articles in ("all", "kept back")
    ]
    return noted_table(rows, ["few_labels-movielens-genres"])


TABLES = {
    "few-labels-headline": headline,
    "few-labels-scores": scores,
    "few-labels-gains": lambda: markdown(by_corpus(GAINS)),
    "few-labels-parts": lambda: markdown(by_corpus(PARTS)),
    "few-labels-kept-back": lambda: markdown(by_corpus({"Default": DEFAULT, **GAINS}, articles="kept back")),
    "few-labels-setfit": beside_setfit,
    "few-labels-gossipcop": harder,
    "few-labels-genres": genres,
}


def draw(path):
    from matplotlib.figure import Figure

    corpora = [name for name in CURVED if find(name, DEFAULT)]
    if not corpora:
        return
    figure = Figure(figsize=(max(10, 3 * len(corpora)), 3.7), layout="constrained")
    for axes, corpus in zip(figure.subplots(1, len(corpora), squeeze=False)[0], corpora, strict=True):
        _panel(axes, corpus)
    figure.axes[0].set_ylabel("Macro-F1, from text alone")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=130)


def _panel(axes, corpus):
    lines = {
        "With unlabelled text and audiences": ("auto", "#0072B2", "o"),
        "Labels alone": ("base", "#777777", "s"),
    }
    for name, (setup, colour, marker) in lines.items():
        counts = [count for count in CURVE if find(corpus, Arm(setup, count))]
        cells = [find(corpus, Arm(setup, count)) for count in counts]
        mean, low, high = ([100 * one[key] for one in cells] for key in ("estimate", "low", "high"))
        axes.plot(counts, mean, color=colour, marker=marker, markersize=5, label=name)
        axes.fill_between(counts, low, high, color=colour, alpha=0.13, linewidth=0)
    rivals = {
        "SetFit (MiniLM, balanced)": (find(corpus, BALANCED, split=BESIDE_SETFIT), "#D55E00", "D"),
        "Frozen MiniLM": (find(corpus, FROZEN), "#009E73", "^"),
    }
    for name, (found, colour, marker) in rivals.items():
        if found:
            axes.plot(FEW, 100 * found["estimate"], marker, color=colour, markersize=7, label=name)
    every = find(corpus, EVERY)
    if every:
        axes.axhline(100 * every["estimate"], color="black", linestyle="--", linewidth=1, label="Every label")
    axes.set(title=f"{ABOUT[corpus][0]}\n({corpus})", xscale="log", xlabel="Labelled articles")
    axes.set_xlim(CURVE[0] / 1.2, CURVE[-1] * 1.2)
    axes.set_xticks(CURVE, [f"{count:,}" for count in CURVE])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
