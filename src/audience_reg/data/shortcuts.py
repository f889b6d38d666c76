"""Ways to guess the label without reading the article, each scored alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.corpus import Corpus
from audience_reg.data.labels import strata

MARGIN = 0.05
_FOLDS = 5
_MAX_ARTICLES = 200_000

_ADVICE = {
    "group": "Split by group, or a model is rewarded for recognising the event or publisher.",
    "source": "Read the results for each source.",
    "id": "The classes may have been collected apart. The classifier reads no id, so just keep ids out of the texts.",
    "time": "The classes come from different periods, and topics give the period away. Try a split by time.",
    "audience_size": "Anything that can count sharers gains from this, whoever they are.",
    "has_users": "Users were collected unevenly across the classes, so any use of them can seem to help.",
    "has_follows": "The follow graph was collected unevenly across the classes, so any use of it can seem to help.",
}
_NAMES = {
    "audience_size": "The audience's size",
    "has_users": "Having any users",
    "has_follows": "The share of an audience that is in the follow graph",
}


def _features(corpus: Corpus) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each shortcut's name, its value for every article, and whether the values are categories."""
    articles = corpus.table("articles")
    follows = corpus.table("follows")
    for name in ("group", "source"):
        yield name, pd.factorize(articles[name].to_pandas())[0], True
    ids = articles["id"]
    yield "id", pc.rank(pc.utf8_lpad(ids, 40, "0")).to_numpy(), False  # padded, so that numbers sort as numbers
    yield "time", pc.rank(articles["time"], tiebreaker="dense").to_numpy(), False
    offsets = corpus.share_offsets
    sizes = np.diff(offsets)
    yield "audience_size", sizes, False
    yield "has_users", sizes > 0, True
    if follows.num_rows:
        in_graph = pa.chunked_array(follows["follower"].chunks + follows["followee"].chunks).unique()
        sharers, numbers = corpus.sharers
        known = np.r_[0, pc.is_in(sharers, in_graph).to_numpy(zero_copy_only=False)[numbers].cumsum()]
        yield "has_follows", np.diff(known[offsets]) / sizes.clip(1), False


def _guess(values: np.ndarray, labels: np.ndarray, categories: bool, folds: np.ndarray) -> np.ndarray:
    """Out-of-fold guesses: the likeliest class in the article's category, or in its range of values."""
    from sklearn.tree import DecisionTreeClassifier  # slow to import, and only the audit needs it

    guesses = np.empty_like(labels)
    for fold in np.unique(folds):
        train = folds != fold
        test = folds == fold
        cells = values.astype(np.int64) - int(values.min())
        if not categories:
            tree = DecisionTreeClassifier(max_leaf_nodes=64, min_samples_leaf=10, random_state=0)
            cells = tree.fit(values[train, None], labels[train]).apply(values[:, None])
        counts = np.zeros((cells.max() + 1, labels.max() + 1))
        np.add.at(counts, (cells[train], labels[train]), 1)
        prior = counts.sum(0) / counts.sum()
        # Macro-F1 counts rare classes as much as common ones, so they get a lighter burden of proof.
        guesses[test] = ((counts + prior) / np.sqrt(prior.clip(1e-9))).argmax(1)[cells[test]]
    return guesses


def _macro_f1(labels: np.ndarray, guesses: np.ndarray) -> float:
    n = labels.max() + 1
    hits, true, guessed = (np.bincount(values, minlength=n) for values in (labels[labels == guesses], labels, guesses))
    return float(np.mean(2 * hits[true > 0] / (true + guessed)[true > 0]))


def score_shortcuts(corpus: Corpus) -> list[dict[str, Any]]:
    """The cross-validated macro-F1 of each shortcut that varies in this corpus, best first.

    `chance` is the macro-F1 of guessing at the classes' own rates. A shortcut `counts` if it beats that by `MARGIN`
    and by more than luck allows in a corpus of this size. With several labels, an article's class is its rarest
    label here; with a target, it is the quintile.
    """
    rng = np.random.default_rng(0)
    classes = strata(corpus.labels())
    rows = rng.permutation(np.flatnonzero(classes >= 0))[:_MAX_ARTICLES]
    if classes.max() < 1 or len(rows) < 2 * _FOLDS:
        return []
    rows = rows[np.argsort(classes[rows], kind="stable")]
    labels = classes[rows]
    folds = np.arange(len(rows)) % _FOLDS
    chance = 1 / len(np.unique(labels))
    luck = 3 * float(np.std([_macro_f1(labels, rng.permutation(labels)) for _ in range(50)]))
    scores = []
    for name, values, categories in _features(corpus):
        if len(np.unique(values[rows])) > 1:
            guesses = _guess(values[rows], labels, categories, folds)
            score = _macro_f1(labels, guesses)
            scores.append(
                {
                    "shortcut": name,
                    "macro_f1": round(score, 3),
                    "accuracy": round(float(np.mean(guesses == labels)), 3),
                    "chance": round(chance, 3),
                    "counts": score > chance + max(MARGIN, luck),
                }
            )
    return sorted(scores, key=lambda score: -score["macro_f1"])


def shortcut_findings(scores: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for score in scores:
        if score["counts"]:
            name = score["shortcut"]
            message = (
                f"{_NAMES.get(name, f'The {name}')} alone predicts the label with a macro-F1 of "
                f"{score['macro_f1']:.2f} (chance: {score['chance']:.2f}). {_ADVICE[name]}"
            )
            yield {"kind": "shortcut", "message": message} | {key: score[key] for key in score if key != "counts"}
