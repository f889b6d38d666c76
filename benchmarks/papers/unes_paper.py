"""The UNES paper's tables and claims.

Its follow graph is not published. So FANG runs on who shared what, and two other corpora on their real follows.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from audience_reg import Corpus, FollowGraph, Run, UNESClassifier, UserGraphEncoder, make_splits, select_audiences
from audience_reg.data import synthetic_corpus
from audience_reg.study.scoring.significance import intervals
from audience_reg.study.scoring.test_set import TestSet, held_out_groups

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, has_bf16, kept, own_data, parser, record
from _lib.paper_runs import PUBLISHED, gain, predicted, score, shortened, with_interval

PAPER = PUBLISHED["unes"]
BERT = "google-bert/bert-base-uncased"
METRICS = {"Accuracy": "accuracy", "Precision": "macro_precision", "Recall": "macro_recall", "F1": "macro_f1"}
METHODS = {"DeepWalk": "deepwalk", "Cluster-GCN": "cluster_gcn", "GraphSAGE": "graphsage"}
ON_FOLLOWS = [name.split(", ") for name in PAPER["table3"] if name.startswith(tuple(METHODS))]
WITH_FOLLOWS = {"buzzfeed-follows": "kfold", "pheme-scheme": "group-kfold"}  # a story nearly always has one label


def load(name, args):
    if not args.quick:
        return Corpus.load(own_data(args.fang) if name == "fang" and args.fang else data(name))
    corpus = synthetic_corpus(80)
    articles = corpus.table("articles").append_column("split_90", [["train", "train", "train", "test"] * 20])
    return Corpus.from_tables(articles, corpus.shares, follows=None if name == "fang" else corpus.follows)


def pruned(corpus):
    """As in the paper, a user with under two edges stays only if they shared an article."""
    return FollowGraph.from_corpus(corpus).prune(keep=corpus.table("shares")["user_id"])


def table1(args):
    corpus = load("fang", args)
    users = pd.Series(np.diff(corpus.share_offsets))
    is_fake = corpus.labels() == corpus.label_names.index("fake")
    for name, own in {"all": users, "fake": users[is_fake], "real": users[~is_fake]}.items():
        ours = [len(own), sum(own == 0), own.mean(), own.max()]
        pairs = zip(PAPER["table1"][name].items(), ours, strict=True)
        yield {"Paper / ours": name} | {heading: f"{theirs:g} / {figure:.4g}" for (heading, theirs), figure in pairs}


def table2(args):
    for relation, published in PAPER["table2"].items():
        yield {"Edges per sharer": f"Paper, {relation}"} | published
    for name in WITH_FOLLOWS:
        corpus = load(name, args)
        graph = pruned(corpus)
        sharers = corpus.table("shares")["user_id"].to_pandas()
        for relation in PAPER["table2"]:
            edges = graph.adjacency(relation)
            counts = pd.DataFrame({"in": edges.sum(axis=0), "out": edges.sum(axis=1)}, graph.user_ids.to_pandas())
            own = counts["in"].reindex(sharers.unique(), fill_value=0)
            is_alone = ~counts.reindex(sharers, fill_value=0).any(axis=1)
            yield {
                "Edges per sharer": f"{name}, {relation}",
                "Mean": f"{own.mean():.2f}",
                "Quartiles": "{:g}, {:g}, {:g}".format(*own.quantile([0.25, 0.5, 0.75])),
                "Most": int(own.max()),
                "Shares by users without an edge": f"{is_alone.mean():.0%}",
            }


def on_follows(corpus, splits, method, relation):
    """Every fold's probabilities by the paper's classifier: exactly, and without the users who have no vector.

    The graph is embedded once, since that reads no label.
    """
    key = f"{method}-{relation}-{corpus.fingerprint[:8]}"
    encoder = kept(key, lambda: UserGraphEncoder(method, relation, preset="paper").fit(pruned(corpus)))
    shares = corpus.table("shares")
    known = Corpus.from_tables(corpus.table("articles"), shares.filter(encoder.rows(shares["user_id"]) >= 0))
    groups = held_out_groups(corpus, splits)

    def classify(version):
        found = []
        for split in splits:
            train, test = (select_audiences(version, rows, size=None) for rows in (split.train, split.test))
            model = UNESClassifier(encoder, pooling="sum", history=False, calibrate=False)
            model.fit(train, corpus.labels()[split.train], groups=None if groups is None else groups[split.train])
            found.append(model.predict_proba(test))
        return np.concatenate(found)

    return kept(f"{key}-{splits[0].name}", lambda: (classify(corpus), classify(known)))


def by_model(corpus, splits, args):
    """Each model's probabilities, by its name. Only a corpus with follows has the rows "without −1s"."""
    run = partial(predicted, corpus, splits)
    methods = dict.fromkeys(METHODS, "prone") if args.quick else METHODS
    found = {"SVM on TF-IDF": run(Run("svm"))}
    if len(corpus.follows):
        for method, relation in ON_FOLLOWS:
            name = f"{method}, {relation}"
            found[name], found[f"{name}, without −1s"] = on_follows(corpus, splits, methods[method], relation)
    else:
        for name, method in methods.items():
            found[f"{name}, co-share"] = run(Run("unes", graph_method=method, preset="paper"))
    return found | {f"`{setup}`": run(Run(setup)) for setup in ("unes", "unes+text")}


def official(corpus, percent):
    """The official split as it is: the paper did not remove copies of test titles from training."""
    return make_splits(corpus, f"given:{percent}", keep_duplicates_together=False)


def table3(args):
    for name, published in PAPER["table3"].items():
        figures = {heading: f"{figure:.3f}" for heading, figure in zip([*METRICS, "AUC"], published, strict=True)}
        yield {"By": "Paper", "Model": name} | figures
    corpus = load("fang", args)
    splits = official(corpus, 90)
    sample = TestSet.of(corpus, splits)
    bert = shortened(Run("base", BERT), args.quick, max_length=32, bf16=has_bf16(), num_train_epochs=2)
    found = {"BERT on titles": predicted(corpus, splits, bert)} | by_model(corpus, splits, args)
    flagged = {name: own.argmax(axis=1) == corpus.label_names.index("fake") for name, own in found.items()}
    by_graphsage = next(own for name, own in flagged.items() if name.startswith("GraphSAGE"))
    for name, probabilities in found.items():
        scores = intervals(sample, probabilities)
        row = {"By": "Us", "Model": name} | {heading: f"{scores[key].estimate:.3f}" for heading, key in METRICS.items()}
        row["AUC"] = with_interval(scores["auc"])
        row["Called fake (by GraphSAGE too)"] = f"{flagged[name].sum()} ({(flagged[name] & by_graphsage).sum()})"
        yield row


def figure4(args):
    """AUC on each official split, and in five folds."""
    corpus = load("fang", args)
    columns = {}
    for percent in [90] if args.quick else [10, 30, 50, 70]:
        splits = official(corpus, percent)
        sample = TestSet.of(corpus, splits)
        found = by_model(corpus, splits, args)
        columns[f"{percent}%"] = {name: f"{intervals(sample, own)['auc'].estimate:.3f}" for name, own in found.items()}
    splits = make_splits(corpus, "kfold", folds=2 if args.quick else 5)
    sample = TestSet.of(corpus, splits)
    found = by_model(corpus, splits, args)
    columns["Five folds"] = {name: score(sample, own, "auc") for name, own in found.items()}
    for rival in ("SVM", "DeepWalk"):
        theirs = next(own for name, own in found.items() if name.startswith(rival))
        columns[f"− {rival}"] = {
            name: gain(sample, own, theirs, "auc") for name, own in found.items() if own is not theirs
        }
    return as_rows(columns, "AUC")


def follows(args):
    """AUC in five folds, and the differences that the paper claims for GraphSAGE on friends."""
    columns = {}
    for corpus_name, method in WITH_FOLLOWS.items():
        corpus = load(corpus_name, args)
        splits = make_splits(corpus, "kfold" if args.quick else method, folds=2 if args.quick else 5)
        sample = TestSet.of(corpus, splits)
        found = by_model(corpus, splits, args)
        for suffix in ("", ", without −1s"):
            own = {name: found.get(name + suffix, found[name]) for name in found if "−1s" not in name}
            column = {name: score(sample, one, "auc") for name, one in own.items() if name + suffix in found}
            for rival in ("SVM on TF-IDF", "DeepWalk, friends", "GraphSAGE, followers"):
                column[f"GraphSAGE, friends − {rival}"] = gain(sample, own["GraphSAGE, friends"], own[rival], "auc")
            if not suffix:
                column["`unes` − SVM on TF-IDF"] = gain(sample, own["`unes`"], own["SVM on TF-IDF"], "auc")
            columns[corpus_name + suffix] = column
    return as_rows(columns, "AUC")


def as_rows(columns, heading):
    names = next(iter(columns.values()))
    return [{heading: name} | {title: column.get(name, "") for title, column in columns.items()} for name in names]


PARTS = {part.__name__: part for part in (table1, table2, table3, figure4, follows)}


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    options.add_argument("--fang", help="a copy of FANG with its follows, as `benchmarks/data.py fang-follows` builds")
    args = options.parse_args()
    for name in args.parts or PARTS:
        record(f"unes_paper-{name}", list(PARTS[name](args)), args.quick)


if __name__ == "__main__":
    main()
