"""UNES with 64 labels on new gossipcop articles, by how many of their sharers it sees; and directed walks on PHEME."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.metrics import f1_score

from audience_reg.data import Corpus, Split, make_splits, select_audiences, synthetic_corpus, visible_labels
from audience_reg.graph import FollowGraph, UNESClassifier
from audience_reg.graph.sparse import random_walks
from audience_reg.study.fit.graphs import fit_unes
from audience_reg.study.setups import Run

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import data, parser, record

PARTS = ["sharers", "evasion", "walks"]
LABELS = 64
CLEAN_RECORD = 3  # real articles shared, and no fake one
SHARERS = {"No sharer": 0, "First 1": 1, "First 5": 5, "First 20": 20, "All": None}
# Each row's setup (None: the class without a teacher), and whether it is tested on the latest articles.
ROWS = {
    "`unes+text`": ("unes+text", False),
    "`unes`": ("unes", False),
    "`unes+text` without the teacher": (None, False),
    "`unes+text`, tested on the latest fifth": ("unes+text", True),
}


def train(corpus, split, setup, seed):
    labels = visible_labels(corpus, split, seed=seed, count=LABELS)
    if setup is None:
        audiences, texts = select_audiences(corpus, split.train, size=None), corpus.text_column().take(split.train)
        return UNESClassifier(seed=seed).fit(
            audiences, labels[split.train], texts=texts, groups=corpus.copies[split.train]
        )
    with tempfile.TemporaryDirectory() as folder:
        fit_unes(corpus, replace(split, test=split.test[:0]), Run(setup, seed=seed), labels, Path(folder))
        return UNESClassifier.from_pretrained(folder)


def calibration_error(probabilities, truth):
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    return np.abs(np.bincount((confidence * 10).astype(int).clip(max=9), confidence - right)).sum() / len(truth)


def curve(corpus, name, draws):
    setup, latest = ROWS[name]
    split = make_splits(corpus, "time" if latest else "stratified", test_size=0.2, validation_size=0)[0]
    if not latest:
        kept = held_out.kept_back(corpus)
        split = replace(split, train=np.flatnonzero(~kept), test=np.flatnonzero(kept))
    truth, texts = corpus.labels()[split.test], corpus.text_column().take(split.test)
    found, seconds = {heading: [] for heading in SHARERS}, []
    for seed in range(draws):
        start = time.process_time()
        model = train(corpus, split, setup, seed)
        seconds.append(time.process_time() - start)
        for heading, size in SHARERS.items():
            audiences = [[]] * len(truth) if size == 0 else select_audiences(corpus, split.test, size=size)
            found[heading].append(model.predict_proba(audiences, texts=texts if model.reads_text else None))
    row = {"Setup": name}
    for heading, runs in found.items():
        scores = [100 * f1_score(truth, run.argmax(axis=1), average="macro") for run in runs]
        row[heading] = f"{np.mean(scores):.1f} ± {stats.t.ppf(0.975, draws - 1) * stats.sem(scores):.1f}"
    errors = [np.mean([calibration_error(run, truth) for run in runs]) for runs in found.values()]
    row |= {"Calibration error": f"{max(errors):.3f}", "CPU seconds": f"{np.median(seconds):.0f}"}
    print(row, flush=True)
    return row


def evasion_rows(corpus, draws):
    """How many fake articles `unes+text` catches if accounts with clean records are their first five sharers."""
    kept = held_out.kept_back(corpus)
    split = Split(np.flatnonzero(~kept), np.empty(0, np.int64), np.flatnonzero(kept))
    is_fake = corpus.labels() == 0
    fakes = split.test[is_fake[split.test]]
    training = select_audiences(corpus, split.train, size=None)
    shared = training.matrix().T
    is_clean = (shared @ is_fake[split.train] == 0) & (shared @ ~is_fake[split.train] >= CLEAN_RECORD)
    clean = np.array(training.user_ids.to_pylist())[is_clean]

    caught = {}
    for seed in range(draws):
        model = train(corpus, split, "unes+text", seed)
        rng = np.random.default_rng(seed)
        cases = {
            "Its own first five": select_audiences(corpus, fakes, size=5),
            "None": [[]] * len(fakes),
            "Five accounts with clean records": [rng.choice(clean, 5, replace=False).tolist() for _ in fakes],
        }
        for name, audiences in cases.items():
            probabilities = model.predict_proba(audiences, texts=corpus.text_column(fakes))
            caught.setdefault(name, []).append(np.mean(probabilities.argmax(axis=1) == 0))
    return [
        {"Sharers of a fake article": name, "Caught": f"{np.mean(shares):.0%}", "Fake articles": len(fakes)}
        for name, shares in caught.items()
    ]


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
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = options.parse_args()
    quick = args.quick
    corpus = synthetic_corpus(150) if quick else held_out.load("gossipcop")
    if "sharers" in args.parts:
        record("graph_unes-sharers", [curve(corpus, name, 2 if quick else 5) for name in ROWS], quick)
    if "evasion" in args.parts:
        record("graph_unes-evasion", evasion_rows(corpus, 1 if quick else 2), quick)
    if "walks" in args.parts:
        rumours = corpus if quick else Corpus.load(data("pheme-scheme.tar.xz"))
        record("graph_unes-walks", list(walk_rows(FollowGraph.from_corpus(rumours, "followers"))), quick)


if __name__ == "__main__":
    main()
