"""The UNES paper's tables, on FANG and on the PHEME rumour scheme.

table1, table2   articles and users; edges per sharer
table3, figure4  FANG's five official splits; both come from the same runs
folds            FANG in five-fold cross-validation
scheme           friends against followers on real follows, with stories held out
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, markdown, parser, record
from _lib.studies import PUBLISHED, add_limits, cell, limits, measure, notes, points, seeds, share

PAPER = PUBLISHED["unes"]
METHODS = {"prone": "ProNE", "deepwalk": "DeepWalk", "cluster_gcn": "Cluster-GCN", "graphsage": "GraphSAGE"}
HEADINGS = dict(zip(PAPER["metrics"], ["Accuracy", "Precision", "Recall", "F1", "AUC"], strict=True))
PERCENTS = [10, 30, 50, 70, 90]
BERT = "google-bert/bert-base-uncased"


def fang_rows(study):
    """Each row's name, its key in the paper's table, and how to find its cells."""
    yield "Random", "random", (study, "random", {})
    yield "SVM on TF-IDF (ours: titles)", "svm", (study, "svm", {})
    yield "BERT on articles (ours: titles)", "bert-articles", (f"{study}-bert", "base", {})
    yield "BERT on tweets", "bert-replies", None
    yield "GCN", "gcn", None
    yield "FANG", "fang", None
    for method, relation in product(METHODS, ("friends", "followers", "co-share")):
        lookup = (study, "unes", {"graph_method": method, "relation": relation})
        if relation == "co-share" or f"{method} {relation}" in PAPER["table3"]:
            yield f"{METHODS[method]}, {relation}", f"{method} {relation}", lookup
    yield "TF-IDF, linear", None, (study, "tfidf", {})
    yield "ProNE, co-share, with titles", None, (study, "unes+text", {"relation": "co-share"})


def _cell(lookup, metric, **more):
    return lookup and cell(lookup[0], lookup[1], metric, **lookup[2], **more)


def table3():
    rows = []
    for name, key, lookup in fang_rows("unes_paper-fang-official"):
        row = {"Model": name}
        for place, (metric, heading) in enumerate(HEADINGS.items()):
            theirs = f"{PAPER['table3'][key][place]:.3f}" if key in PAPER["table3"] else "–"
            ours = share(_cell(lookup, metric, split="given:90")) or "–"
            row[f"{heading}: paper / ours"] = f"{theirs} / {ours}"
        rows.append(row)
    return f"{markdown(rows)}\n\n{notes('unes_paper-fang-official', 'unes_paper-fang-official-bert')}"


def figure4():
    rows = [
        {"Model": name} | {f"{n}%": share(_cell(lookup, "auc", split=f"given:{n}")) or "–" for n in PERCENTS}
        for name, _, lookup in fang_rows("unes_paper-fang-official")
        if _cell(lookup, "auc")
    ]
    return markdown(rows)


def folds():
    rows = [
        {"Model": name}
        | {HEADINGS[metric]: share(_cell(lookup, metric)) for metric in ("macro_f1", "auc")}
        | {"AUC, untouched half": share(_cell(lookup, "auc", source="untouched"))}
        for name, _, lookup in fang_rows("unes_paper-fang-folds")
        if _cell(lookup, "auc")
    ]
    return f"{markdown(rows)}\n\n{notes('unes_paper-fang-folds', 'unes_paper-fang-folds-bert')}"


def scheme():
    lookups = {
        "Random": ("unes_paper-scheme", "random", {}),
        "SVM on TF-IDF of tweet and replies": ("unes_paper-scheme", "svm", {}),
        "BERT on the replies": ("scheme-bert", "replies", {}),
    }
    for method, relation in product(METHODS, ("friends", "followers")):
        lookups[f"{METHODS[method]}, {relation}"] = (
            "unes_paper-scheme",
            "unes",
            {"graph_method": method, "relation": relation},
        )
    rows = [
        {"Model": name}
        | {HEADINGS[metric]: share(_cell(lookup, metric)) or "–" for metric in ("auc", "macro_f1")}
        | {"F1 − followers": points(_cell(lookup, "macro_f1 - followers"))}
        for name, lookup in lookups.items()
    ]
    return f"{markdown(rows)}\n\n{notes('unes_paper-scheme', 'unes_paper-scheme-bert')}"


TABLES = {"unes-table3": table3, "unes-figure4": figure4, "unes-folds": folds, "unes-scheme": scheme}


def table1(corpus, quick):
    users, labels = np.diff(corpus.share_offsets), np.array(corpus.articles["label"])
    parts = [users, users[labels == "fake"], users[labels == "real"]]
    figures = {"Articles": len, "Without tweets": lambda n: (n == 0).sum(), "Mean users": np.mean, "Most users": np.max}
    rows = [
        {"": name}
        | {
            f"{column}: paper / ours": f"{theirs:g} / " + (f"{figures[name](part):.4g}" if name in figures else "–")
            for column, theirs, part in zip(PAPER["table1_columns"], values, parts, strict=True)
        }
        for name, values in PAPER["table1"].items()
    ]
    record("unes_paper-table1", rows, quick)


def table2(fang, rumours, quick):
    """A sharer's friends are their mutual follows; their followers are all who follow them."""

    def summary(corpus):
        if not len(corpus.follows):
            return [["–"] * len(PAPER["table2"])] * 2
        edges = corpus.table("follows").to_pandas()
        mutual = edges.merge(edges, left_on=["follower", "followee"], right_on=["followee", "follower"])
        sharers = corpus.table("shares")["user_id"].unique().to_pylist()
        counts = [
            ends.value_counts().reindex(sharers, fill_value=0) for ends in (mutual["followee_x"], edges["followee"])
        ]
        return [
            [
                f"{x:.6g}"
                for x in np.round([n.mean(), n.max(), n.std(), *n.quantile([0.25, 0.5, 0.75]), (n > 5000).sum()], 2)
            ]
            for n in counts
        ]

    own, other = summary(fang), summary(rumours)
    rows = [
        {"Edges per sharer": name}
        | {
            f"FANG {column}: paper / ours": f"{values[i]:g} / {own[i][place]}"
            for i, column in enumerate(PAPER["table2_columns"])
        }
        | {f"pheme-scheme {column}": other[i][place] for i, column in enumerate(PAPER["table2_columns"])}
        for place, (name, values) in enumerate(PAPER["table2"].items())
    ]
    record("unes_paper-table2", rows, quick)


def compare_models(corpus, args, bert):
    from audience_reg import Corpus
    from audience_reg.data import make_splits
    from audience_reg.study.setups import Run

    study = {"folds": "unes_paper-fang-folds", "scheme": "unes_paper-scheme"}.get(
        args.table, "unes_paper-fang-official"
    )
    if study == "unes_paper-fang-official":
        # The official splits as they are: the paper did not remove copies of test titles from training.
        names = [f"given:{percent}" for percent in ([90] if args.quick else PERCENTS)]
        splits = {name: make_splits(corpus, name, keep_duplicates_together=False) for name in names}
    else:
        if study == "unes_paper-fang-folds":  # the defaults were chosen on the training half of the official 50% split
            articles = corpus.table("articles").to_pandas()
            articles["source"] = np.where(articles["split_50"] == "train", "tuning", "untouched")
            corpus = Corpus.from_tables(articles, corpus.shares, follows=corpus.follows, name=corpus.name)
        method = "group-kfold" if study == "unes_paper-scheme" else "kfold"
        splits = {method: make_splits(corpus, method, folds=2 if args.quick else 5)}
    common = {"metrics": PAPER["metrics"], "quick": args.quick}

    if "graph" in args.parts:
        relations = ["friends", "followers"] * bool(len(corpus.follows)) + ["co-share"] * (args.table != "scheme")
        methods = ["prone"] if args.quick else METHODS
        arms = [{"setup": "unes", "graph_method": m, "relation": r} for m, r in product(methods, relations)]
        arms += [{"setup": "random"}, {"setup": "svm"}]
        if args.table != "scheme":
            arms += [{"setup": "tfidf"}, {"setup": "unes+text", "relation": "co-share"}]
        runs = [Run(**arm, seed=seed, preset=args.preset) for seed in seeds(args) for arm in arms]
        measure(
            study, corpus, runs, splits, against=[{"relation": "followers"}] * (study == "unes_paper-scheme"), **common
        )
    if "bert" in args.parts:
        runs = [
            Run("replies" if study == "unes_paper-scheme" else "base", model=bert, seed=seed, **limits(args))
            for seed in seeds(args)
        ]
        measure(f"{study}-bert", corpus, runs, splits, **common)


def main():
    from _lib import invented

    from audience_reg import Corpus
    from audience_reg.data import synthetic_corpus

    options = parser(__doc__)
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    tables = ["table1", "table2", "table3", "figure4", "folds", "scheme"]
    options.add_argument("table", nargs="?", choices=tables, help="may be left out with --quick, which then runs all")
    options.add_argument("--parts", nargs="+", choices=["graph", "bert"], default=["graph", "bert"])
    options.add_argument("--fang", help="your copy of FANG, if it has user_relationships.tsv")
    options.add_argument("--preset", choices=["paper"], help="the paper's graph sizes, epochs and classifier")
    add_limits(options, seeds=3)
    args = options.parse_args()
    if not args.table and not args.quick:
        options.error("name a table")

    if args.quick:
        rumours = synthetic_corpus(80)
        parts = [["train", "train", "train", "test"] * 20]
        articles = rumours.table("articles").append_column("split_90", parts).append_column("split_50", parts)
        fang = Corpus.from_tables(articles, rumours.shares, follows=rumours.follows)
    else:
        fang, rumours = Corpus.load(args.fang or data("fang.tar.xz")), Corpus.load(data("pheme-scheme.tar.xz"))
    for table in [args.table] if args.table else tables:
        args.table = table
        if args.table == "table1":
            table1(fang, args.quick)
        elif args.table == "table2":
            table2(fang, rumours, args.quick)
        else:
            compare_models(
                rumours if args.table == "scheme" else fang, args, invented.tiny_bert() if args.quick else BERT
            )
            print(TABLES[f"unes-{args.table}"]())


if __name__ == "__main__":
    main()
