"""The tables of the UNES paper, from the results of papers/unes_paper.py."""

from itertools import product

from _lib.common import markdown
from _lib.studies import PUBLISHED, cell, claimed_gain, noted_table, points, recorded, share

PAPER = PUBLISHED["unes"]
METHODS = {"prone": "ProNE", "deepwalk": "DeepWalk", "cluster_gcn": "Cluster-GCN", "graphsage": "GraphSAGE"}
HEADINGS = dict(zip(PAPER["metrics"], ["Accuracy", "Precision", "Recall", "F1", "AUC"], strict=True))
PERCENTS = [10, 30, 50, 70, 90]
PRESETS = {"paper": "The paper's", "default": "Our default"}
WITH_FOLLOWS = ["buzzfeed-follows", "pheme-scheme"]
OFFICIAL = "unes_paper-fang-official"
QUOTED = {"bert-replies": "BERT on tweets", "gcn": "GCN", "fang": "FANG"}


def folds_study(corpus, part):
    """`part` is "paper", "default" or "bert"."""
    return f"unes_paper-{corpus}-{part}"


def finder(study, setup, **where):
    """A function that looks up this arm's cell for a metric."""
    return lambda metric, **more: cell(study, setup, metric, **where, **more)


def official_rows():
    """Each row's name, its key in the paper's table 3, and the finder of our cells."""
    yield "Random", "random", finder(OFFICIAL, "random")
    yield "SVM on TF-IDF (ours: titles)", "svm", finder(OFFICIAL, "svm")
    yield "BERT on articles (ours: titles)", "bert-articles", finder(f"{OFFICIAL}-bert", "base")
    for key, name in QUOTED.items():
        yield name, key, lambda metric, **more: None
    for method, relation in product(METHODS, ("friends", "followers", "co-share")):
        find = finder(OFFICIAL, "unes", graph_method=method, relation=relation)
        yield f"{METHODS[method]}, {relation}", f"{method} {relation}", find
    yield "TF-IDF, linear", None, finder(OFFICIAL, "tfidf")
    yield "ProNE, co-share, with titles", None, finder(OFFICIAL, "unes+text")


def table3():
    rows = []
    for name, key, find in official_rows():
        published = PAPER["table3"].get(key)
        if not published and not find("auc"):
            continue
        row = {"Model": name}
        for place, (metric, heading) in enumerate(HEADINGS.items()):
            theirs = f"{published[place]:.3f}" if published else "–"
            ours = share(find(metric, split="given:90")) or "–"
            row[f"{heading}: paper / ours"] = f"{theirs} / {ours}"
        rows.append(row)
    return noted_table(rows, [OFFICIAL, f"{OFFICIAL}-bert"])


def figure4():
    rows = [
        {"Model": name} | {f"{percent}%": share(find("auc", split=f"given:{percent}")) for percent in PERCENTS}
        for name, _, find in official_rows()
        if find("auc")
    ]
    return markdown(rows) if rows else ""


def text_rows(corpus):
    """The name and finder of each model of the text. They do not depend on the preset."""
    yield "SVM on TF-IDF", finder(folds_study(corpus, "default"), "svm")
    yield "TF-IDF, linear", finder(folds_study(corpus, "default"), "tfidf")
    yield "BERT", finder(folds_study(corpus, "bert"), "base")
    yield "BERT on the replies", finder(folds_study(corpus, "bert"), "replies")


def folds():
    arms = [("", name, find) for name, find in text_rows("fang")]
    for preset, classifier in PRESETS.items():
        study = folds_study("fang", preset)
        for method, relation in product(METHODS, ("friends", "followers", "co-share")):
            find = finder(study, "unes", graph_method=method, relation=relation)
            arms.append((classifier, f"{METHODS[method]}, {relation}", find))
        arms.append((classifier, "ProNE, co-share, with titles", finder(study, "unes+text")))
    rows = [
        {
            "Model": name,
            "Classifier": classifier,
            "F1": share(find("macro_f1")),
            "AUC": share(find("auc")),
            "AUC, untouched half": share(find("auc", source="untouched")),
            "AUC − SVM": points(find("auc - svm")),
        }
        for classifier, name, find in arms
        if find("auc")
    ]
    return noted_table(rows, [folds_study("fang", part) for part in (*PRESETS, "bert")])


def follows():
    rows = []
    for corpus in WITH_FOLLOWS:
        for preset, method in product(PRESETS, METHODS):
            friends = finder(folds_study(corpus, preset), "unes", graph_method=method, relation="friends")
            followers = finder(folds_study(corpus, preset), "unes", graph_method=method, relation="followers")
            if friends("auc"):
                rows.append(
                    {
                        "Corpus": corpus,
                        "Classifier": PRESETS[preset],
                        "Method": METHODS[method],
                        "AUC, friends": share(friends("auc")),
                        "AUC, followers": share(followers("auc")),
                        "Friends − followers, AUC": points(friends("auc - followers")),
                        "Friends − followers, F1": points(friends("macro_f1 - followers")),
                    }
                )
    return noted_table(rows, [folds_study(corpus, preset) for corpus, preset in product(WITH_FOLLOWS, PRESETS)])


def follows_text():
    rows = [
        {"Corpus": corpus, "Model": name, "F1": share(find("macro_f1")), "AUC": share(find("auc"))}
        for corpus in WITH_FOLLOWS
        for name, find in text_rows(corpus)
        if find("auc")
    ]
    return noted_table(rows, [folds_study(*pair) for pair in product(WITH_FOLLOWS, ("default", "bert"))])


def above_chance(found):
    return found and {key: found[key] - 0.5 for key in ("estimate", "low", "high")}


def outcomes(corpus, preset):
    """Each claim's difference in AUC. The paper's method is GraphSAGE on friends, and ours ProNE on followers."""
    method, relation = ("graphsage", "friends") if preset == "paper" else ("prone", "followers")
    if corpus == "fang":
        relation = "co-share"
    find = finder(folds_study(corpus, preset), "unes")
    own = {"graph_method": method, "relation": relation}
    found = {
        "The audience alone predicts the label (AUC − 50)": above_chance(find("auc", **own)),
        "It beats an SVM on the text": find("auc - svm", **own),
        "GraphSAGE beats DeepWalk": find("auc - deepwalk", graph_method="graphsage", relation=relation),
    }
    if corpus != "fang":
        found["Friends are better than followers"] = find("auc - followers", graph_method=method, relation="friends")
    return found


def claims():
    by_claim = {}
    for corpus in ("fang", *WITH_FOLLOWS):
        ours = outcomes(corpus, "default")
        for claim, theirs in outcomes(corpus, "paper").items():
            row = {"Claim": claim, "Corpus": corpus}
            row |= {"The paper's method": claimed_gain(theirs), "Our default": claimed_gain(ours[claim])}
            by_claim.setdefault(claim, []).append(row)
    studies = [folds_study(corpus, preset) for corpus, preset in product(("fang", *WITH_FOLLOWS), PRESETS)]
    rows = [row for own in by_claim.values() for row in own]
    return noted_table(rows, studies) if any(map(recorded, studies)) else ""


TABLES = {
    "unes-claims": claims,
    "unes-table3": table3,
    "unes-figure4": figure4,
    "unes-folds": folds,
    "unes-follows": follows,
    "unes-follows-text": follows_text,
}
