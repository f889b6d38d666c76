"""The audience paper's tables, and what real audiences add when every label is known.

table1          the data sets' sizes
table2, table3  the paper's protocol; both tables come from the same runs
defaults        our default model and setup on each data set, in five folds
audiences       the cosine losses and UNES on corpora that have audiences, in five folds
"""

import argparse
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import data, markdown, parser, record
from _lib.studies import PUBLISHED, add_limits, cell, limits, measure, notes, points, seeds, share

PAPER = PUBLISHED["audience"]
MODELS = {"cnn": "cnn", "han": "han", "distilbert": "distilbert/distilbert-base-uncased"}
NAMES = {"cnn": "CNN", "han": "HAN", "distilbert": "DistilBERT"}
SETUPS = ["base", "description", "posts", "description+posts"]
SOURCES = {"politifact": "PolitiFact", "gossipcop": "GossipCop", "recovery": "ReCOVery"}
SPLITS = {"plain": False, "copies together": True}
# What stands for a user in the cosine losses. Only PHEME's users have text.
AUDIENCES = {"politifact": "graph", "gossipcop": "graph", "pheme": "description"}
PER_CLASS = [f"{metric}_{label}" for label in ("fake", "real") for metric in PAPER["metrics"]]


def class_table(table, label):
    """The rows that have been run."""
    rows = []
    for model, setup, source in product(MODELS, SETUPS, SOURCES):
        found = [
            cell(f"audience_paper-{model}", setup, f"{m}_{label}", source=source, split="plain")
            for m in PAPER["metrics"]
        ]
        if found[0]:
            row = {"Model": NAMES[model], "Setup": setup, "Source": SOURCES[source]}
            paper = {name: cells[source] for name, cells in PAPER[table][model].items()}
            for name, theirs, own in zip(["Precision", "Recall", "F1"], paper[setup], found, strict=True):
                row[f"{name}: paper / ours"] = f"{theirs:.3f} / {share(own)}"
            rows.append(row | {"Paper's best F1 with users": f"{max(paper[name][2] for name in SETUPS[1:]):.3f}"})
    return f"{markdown(rows)}\n\n{notes(*(f'audience_paper-{model}' for model in MODELS))}"


def defaults_table():
    best, ours = {"Model": "The paper's best of 12"}, {"Model": "`ngrams`, one for each data set"}
    for source, name in SOURCES.items():
        best[name] = f"{max(cells[source][2] for setups in PAPER['table2'].values() for cells in setups.values()):.3f}"
        ours[name] = share(cell(f"audience_paper-defaults-{source}", "auto", "f1_fake")) or "–"
    return f"{markdown([best, ours])}\n\n{notes(*(f'audience_paper-defaults-{source}' for source in SOURCES))}"


def audiences_table():
    rows = []
    for corpus, users in AUDIENCES.items():
        study = f"audience_paper-audiences-{corpus}"
        for setup in ("base", users, "unes", "unes+text"):
            if found := cell(study, setup, selection="earliest"):
                row = {"Corpus": corpus, "Setup": f"`{setup}`", "Macro-F1": share(found)}
                for other in ("base", "shuffled", "latest"):
                    if gain := cell(study, setup, f"macro_f1 - {other}", selection="earliest"):
                        row[f"− {other}"] = points(gain)
                rows.append(row)
    return f"{markdown(rows)}\n\n{notes(*(f'audience_paper-audiences-{corpus}' for corpus in AUDIENCES))}"


TABLES = {
    "audience-table2": lambda: class_table("table2", "fake"),
    "audience-table3": lambda: class_table("table3", "real"),
    "audience-defaults": defaults_table,
    "audience-audiences": audiences_table,
}


def count(corpus, quick):
    ours = corpus.table("articles").to_pandas().value_counts(["source", "label"])
    rows = [
        {"Source": name}
        | {
            f"{label}: paper / ours": f"{n:,} / {ours.get((source, label), 0):,}"
            for label, n in PAPER["table1"][source].items()
        }
        for source, name in SOURCES.items()
    ]
    record("audience_paper-table1", rows, quick)


def papers_protocol(corpus, model, args):
    """With users' timelines in the data, it runs all four setups."""
    from audience_reg import Run, make_splits

    settings = {"preset": "paper", "word_vectors": None if model == "distilbert" else args.word_vectors, **limits(args)}
    setups = SETUPS if len(corpus.posts) else ["base"]
    runs = [Run(setup, model=MODELS[model], seed=seed, **settings) for seed in seeds(args) for setup in setups]
    splits = {  # version 1 draws the rows of the recorded runs
        name: make_splits(corpus, "stratified", keep_duplicates_together=SPLITS[name], version=1)
        for name in args.splits
    }
    measure(f"audience_paper-{model}", corpus, runs, splits, metrics=PER_CLASS, quick=args.quick)


def in_folds(study, corpus, arms, args, **options):
    from audience_reg import Run, make_splits

    runs = [Run(**arm, model="ngrams", seed=seed, **limits(args)) for seed in seeds(args) for arm in arms]
    splits = {"kfold": make_splits(corpus, "kfold", folds=2 if args.quick else 5)}
    measure(study, corpus, runs, splits, quick=args.quick, **options)


def defaults(corpus, args):
    from audience_reg import Corpus

    articles = corpus.table("articles").to_pandas()
    for source in list(SOURCES)[: 1 if args.quick else None]:
        own = Corpus.from_tables(articles[articles["source"] == source], name=source)
        in_folds(f"audience_paper-defaults-{source}", own, [{"setup": "auto"}], args, metrics=PER_CLASS)


def audiences(name, args):
    from audience_reg.data import synthetic_corpus

    users = AUDIENCES[name]
    arms = [{"setup": "base"}, {"setup": users}, {"setup": users, "control": "shuffled"}]
    arms += (
        [{"setup": "unes"}, {"setup": "unes+text"}] if users == "graph" else [{"setup": users, "selection": "latest"}]
    )
    corpus = synthetic_corpus(60) if args.quick else held_out.load(name)
    against = [{"selection": "latest"}] * (users != "graph")
    in_folds(f"audience_paper-audiences-{name}", corpus, arms, args, metrics=["macro_f1"], against=against)


def main():
    from _lib import invented

    from audience_reg import Corpus
    from audience_reg.data import join_corpora

    options = parser(__doc__)
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    tables = ["table1", "table2", "table3", "defaults", "audiences"]
    options.add_argument("table", nargs="?", choices=tables, help="may be left out with --quick, which then runs all")
    options.add_argument("--models", nargs="+", choices=MODELS, default=["cnn", "han"])
    options.add_argument("--corpora", nargs="+", choices=AUDIENCES, default=list(AUDIENCES))
    options.add_argument("--data", nargs="+", help="your own crawls of FakeNewsNet and ReCOVery")
    options.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    options.add_argument("--word_vectors", help="the paper used 300-dimensional GloVe: NeuML/glove-6B")
    add_limits(options, seeds=3)
    args = options.parse_args()
    if not args.table and not args.quick:
        options.error("name a table")
    if args.quick:
        MODELS["distilbert"], args.splits = invented.tiny_bert(), ["plain"]
        args.models, args.corpora = list(MODELS), args.corpora[:1]

    for table in [args.table] if args.table else [name for name in tables if name != "table3"]:
        if table == "audiences":
            for name in args.corpora:
                audiences(name, args)
        else:
            shared = ("fakenewsnet-articles.tar.xz", "recovery.tar.xz")
            paths = [*invented.crawl(), *(args.data or [])] if args.quick else args.data or map(data, shared)
            corpus = join_corpora([Corpus.load(path) for path in paths])
            if table == "table1":
                count(corpus, args.quick)
                continue
            if table == "defaults":
                defaults(corpus, args)
            for model in [] if table == "defaults" else args.models:
                papers_protocol(corpus, model, args)
        print(TABLES[f"audience-{table}"]())


if __name__ == "__main__":
    main()
