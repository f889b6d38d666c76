"""UNES with every method on FANG's co-share graph and on PHEME's real follows, and what directed walks do there."""

import numpy as np
from common import data, parser, record
from sklearn.metrics import log_loss, roc_auc_score

from audience_reg.data import Corpus, make_splits, select_audiences, synthetic_corpus
from audience_reg.graph import METHODS, FollowGraph, UNESClassifier, UserGraphEncoder
from audience_reg.graph.methods.walks import random_walks

VARIANTS = {
    "Sum, as in the paper": {"pooling": "sum", "history": False, "calibrate": False},
    "Calibrated mean": {"history": False},
    "With history (default)": {},
    "With history and text": {},
}


def cross_validate(corpus, splits, encoder, variant, graph=None, groups=None):
    """Mean AUC over the folds, its standard error, and the log loss."""
    labels, texts, scores = corpus.labels(), np.array(corpus.texts(), object), []

    def inputs(rows):
        audiences = select_audiences(corpus, rows, size=None)
        return {"audiences": audiences, "graph": graph, "texts": texts[rows] if "text" in variant else None}

    for split in splits:
        model = UNESClassifier(encoder, **VARIANTS[variant])
        model.fit(
            labels=labels[split.train], groups=groups and [groups[row] for row in split.train], **inputs(split.train)
        )
        truth, chances = labels[split.test], model.predict_proba(**inputs(split.test))
        auc = np.mean([roc_auc_score(truth == label, chances[:, label]) for label in np.unique(truth)])
        scores.append((auc, log_loss(truth, chances, labels=model.label_names)))
    auc, loss = np.mean(scores, axis=0)
    return f"{auc:.3f} ± {np.std(scores, axis=0, ddof=1)[0] / len(scores) ** 0.5:.3f} ({loss:.2f})"


def walk_rows(graph):
    rng = np.random.default_rng(0)
    for name, edges in [("Follower to followee", graph.edges), ("Both ways (default)", graph.edges + graph.edges.T)]:
        walks = random_walks(edges.tocsr(), np.arange(graph.num_users).repeat(10), 80, rng)
        reached = np.count_nonzero(np.bincount(walks[:, 1:][walks[:, 1:] >= 0]))
        yield {
            "Walks": name,
            "Mean length": f"{(walks >= 0).sum(axis=1).mean():.1f}",
            "Walks that end early": f"{(walks[:, -1] < 0).mean():.0%}",
            "Users that no walk steps to": f"{1 - reached / graph.num_users:.0%}",
        }


def main():
    quick = parser(__doc__).parse_args().quick
    names = ("fang.tar.xz", "pheme-scheme.tar.xz")
    fang, pheme = (synthetic_corpus(80) if quick else Corpus.load(data(name)) for name in names)
    methods, folds = (["prone"], 2) if quick else (METHODS, 5)

    splits, rows = make_splits(fang, "kfold", folds=folds, validation_size=0), []
    for method in methods:
        encoder = UserGraphEncoder(method, "co-share")
        rows.append(
            {"Method": f"`{method}`"} | {name: cross_validate(fang, splits, encoder, name) for name in VARIANTS}
        )
    record("graph-unes-fang", rows, quick)

    graph, stories = FollowGraph.from_corpus(pheme, "followers"), list(pheme.articles["group"])
    record("graph-walks", list(walk_rows(graph)), quick)
    splits, rows = make_splits(pheme, "group-kfold", folds=folds, validation_size=0), []
    for method in methods:
        row = {"Method": f"`{method}`"}
        for relation in ("followers", "friends"):
            # Pruned without a look at any share, so that one fit serves every fold.
            encoder = UserGraphEncoder(method, relation).fit(graph.prune())
            row[relation] = cross_validate(pheme, splits, encoder, "Calibrated mean", graph, stories)
        rows.append(row)
    record("graph-unes-pheme", rows, quick)


if __name__ == "__main__":
    main()
