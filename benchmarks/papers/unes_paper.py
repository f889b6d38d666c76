"""The UNES paper's tables and figures, by its method and by our default.

Its follow graph is not published. FANG runs on who shared what, and two other corpora on their real follows.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run, make_splits
from audience_reg.data import synthetic_corpus

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import unes_report as report
from _lib.common import data, own_data, parser, record
from _lib.paper_runs import Part, Study, run_command
from _lib.unes_report import METHODS, OFFICIAL, PAPER, PERCENTS, PRESETS, WITH_FOLLOWS

TABLES = report.TABLES
BERT = "google-bert/bert-base-uncased"
METRICS = tuple(PAPER["metrics"])
AGAINST = {"svm": "svm", "followers": {"relation": "followers"}, "deepwalk": {"graph_method": "deepwalk"}}


def load(name, args):
    if args.quick:
        corpus = synthetic_corpus(80)
        parts = [["train", "train", "train", "test"] * 20]
        articles = corpus.table("articles").append_column("split_90", parts).append_column("split_50", parts)
        return Corpus.from_tables(articles, corpus.shares, follows=corpus.follows)
    return Corpus.load(own_data(args.fang) if name == "fang" and args.fang else data(name))


def load_official(study, args):
    """The official splits as they are: the paper did not remove copies of test titles from training."""
    corpus = load("fang", args)
    names = [f"given:{percent}" for percent in ([90] if args.quick else PERCENTS)]
    return corpus, {name: make_splits(corpus, name, keep_duplicates_together=False) for name in names}


def load_folds(study, args):
    name = study.picked_by["corpora"]
    corpus = load(name, args)
    if name == "fang":  # our defaults were chosen on the training half of the official 50% split
        articles = corpus.table("articles").to_pandas()
        articles["source"] = np.where(articles["split_50"] == "train", "tuning", "untouched")
        corpus = Corpus.from_tables(articles, corpus.shares, follows=corpus.follows, name=corpus.name)
    method = "group-kfold" if name == "pheme-scheme" else "kfold"  # a story nearly always has one label
    return corpus, {method: make_splits(corpus, method, folds=2 if args.quick else 5)}


def table1(args):
    corpus = load("fang", args)
    articles = corpus.table("articles").to_pandas()
    users = articles["id"].map(corpus.table("shares")["article_id"].to_pandas().value_counts()).fillna(0)
    figures = {"Articles": len, "Without tweets": lambda n: (n == 0).sum(), "Mean users": np.mean, "Most users": np.max}
    rows = []
    for name, published in PAPER["table1"].items():
        row = {"": name}
        for column, theirs in zip(PAPER["table1_columns"], published, strict=True):
            part = users if column == "all" else users[articles["label"] == column]
            ours = f"{figures[name](part):.4g}" if name in figures else "–"
            row[f"{column}: paper / ours"] = f"{theirs:g} / {ours}"
        rows.append(row)
    record("unes_paper-table1", rows, args.quick)


def edges_per_sharer(corpus):
    """The figures of table 2, by relation. A sharer's friends are their mutual follows."""
    edges = corpus.table("follows").to_pandas()
    mutual = edges.merge(edges.rename(columns={"follower": "followee", "followee": "follower"}))
    sharers = corpus.table("shares")["user_id"].unique().to_pylist()
    found = {}
    for relation, own in {"friends": mutual, "followers": edges}.items():
        counts = own["followee"].value_counts().reindex(sharers, fill_value=0)
        figures = [counts.mean(), counts.max(), counts.std(), *counts.quantile([0.25, 0.5, 0.75]), sum(counts > 5000)]
        found[relation] = [f"{round(figure, 2):g}" for figure in figures]
    return found


def table2(args):
    columns = {"Edges per sharer": list(PAPER["table2"])}
    for place, relation in enumerate(PAPER["table2_columns"]):
        columns[f"The paper's {relation}"] = [f"{published[place]:g}" for published in PAPER["table2"].values()]
    for name in ["fang", *WITH_FOLLOWS] if args.fang else WITH_FOLLOWS:
        for relation, figures in edges_per_sharer(load(name, args)).items():
            columns[f"{name} {relation}"] = figures
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    record("unes_paper-table2", rows, args.quick)


def graph_runs(corpus, preset, args):
    """UNES by each method and relation, and the cheap models of the text."""
    relations = []
    if corpus != "fang" or args.fang:
        relations += ["friends", "followers"]
    if corpus == "fang":
        relations += ["co-share"]
    methods = ["prone"] if args.quick else METHODS
    settings = {"preset": "paper"} if preset == "paper" else {}
    runs = [Run("unes", graph_method=one, relation=other, **settings) for one, other in product(methods, relations)]
    if corpus == "fang":
        runs.append(Run("unes+text", relation="co-share", **settings))
    return [*runs, Run("random"), Run("svm"), Run("tfidf")]


def bert_run(setup, args):
    if args.quick and not args.plan:
        from _lib import invented

        return Run(setup, invented.tiny_bert())
    return Run(setup, BERT)


def graphs_in_folds(corpus, preset, args, minutes):
    picked_by = {"corpora": corpus, "parts": "graph", "preset": preset}
    runs = graph_runs(corpus, preset, args)
    name = report.folds_study(corpus, preset)
    return Study(name, load_folds, runs, minutes, picked_by, metrics=METRICS, against=AGAINST)


def bert_in_folds(corpus, setup, args, minutes, max_length):
    name = report.folds_study(corpus, "bert")
    picked_by = {"corpora": corpus, "parts": "bert"}
    limits = {"num_train_epochs": 2, "bf16": True, "max_length": max_length}
    return Study(name, load_folds, [bert_run(setup, args)], minutes, picked_by, limits=limits, metrics=METRICS)


def parts(args):
    official = [
        Study(OFFICIAL, load_official, graph_runs("fang", "paper", args), 12, {"parts": "graph"}, metrics=METRICS),
        Study(
            f"{OFFICIAL}-bert",
            load_official,
            [bert_run("base", args)],
            7,
            {"parts": "bert"},
            limits={"num_train_epochs": 2, "bf16": True, "max_length": 32},
            metrics=METRICS,
        ),
    ]
    fang = graphs_in_folds("fang", "default", args, 1)
    buzzfeed = graphs_in_folds("buzzfeed-follows", "default", args, 3)
    folds = [fang, graphs_in_folds("fang", "paper", args, 15), bert_in_folds("fang", "base", args, 10, max_length=32)]
    follows = [
        buzzfeed,
        graphs_in_folds("pheme-scheme", "default", args, 4),
        graphs_in_folds("buzzfeed-follows", "paper", args, 20),
        graphs_in_folds("pheme-scheme", "paper", args, 20),
        bert_in_folds("pheme-scheme", "replies", args, 6, max_length=64),
    ]
    graphs = [study for study in folds + follows if study.picked_by["parts"] == "graph"]
    return {
        "table1": Part("articles and users", count=table1),
        "table2": Part("edges per sharer", count=table2),
        "table3": Part("FANG's official split with 90% for training", official, (report.table3,)),
        "figure4": Part("the same runs: all five official splits", official, (report.figure4,)),
        "folds": Part("FANG in five folds", folds, (report.folds,)),
        "follows": Part("friends against followers, in five folds", follows, (report.follows, report.follows_text)),
        "figure3": Part("users' vectors beside random ones", [buzzfeed], figures=("users/graph", "users/random")),
        "figure5": Part("the audiences of two articles", [buzzfeed], figures=("users/two-articles",)),
        "table4": Part("articles on which text and audience disagree", [fang], report=True),
        "claims": Part("each claim's outcome", graphs, (report.claims,)),
    }


QUICK_SAMPLE = {
    ("table3", OFFICIAL),
    ("figure4", f"{OFFICIAL}-bert"),
    ("folds", "unes_paper-fang-default"),
    ("follows", "unes_paper-pheme-scheme-bert"),
    ("follows", "unes_paper-pheme-scheme-paper"),
    ("claims", "unes_paper-pheme-scheme-paper"),
}


def main():
    options = parser(__doc__)
    options.add_argument("--corpora", nargs="+", choices=["fang", *WITH_FOLLOWS])
    options.add_argument("--parts", nargs="+", choices=["graph", "bert"])
    options.add_argument("--preset", nargs="+", choices=PRESETS, help="of the graphs and the classifier, in folds")
    options.add_argument("--fang", help="a copy of FANG with its follows, as `benchmarks/data.py fang-follows` builds")
    run_command(options, parts, QUICK_SAMPLE)


if __name__ == "__main__":
    main()
