"""Count a corpus, and look for what would make a score on it misleading, such as ways to guess a label unread."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.metrics import f1_score
from sklearn.tree import DecisionTreeClassifier

from audience_reg.data.audiences import Audiences
from audience_reg.data.corpus import Corpus
from audience_reg.data.duplicates import first_ids
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled, strata
from audience_reg.data.near_copies import near_copies
from audience_reg.data.schema import COLUMNS, PARTS, UNKNOWN_ARTICLE
from audience_reg.data.values import places

BOILERPLATE_TITLES = 5
_EXAMPLES = 5

_Finding = dict[str, Any]

MARGIN = 0.05
_FOLDS = 5
_MAX_ARTICLES = 200_000

# Each may show a finding's `count`, its `examples` and its other figures.
_MESSAGES = {
    "duplicate_texts": (
        "Articles that are a duplicate of an earlier one: {count:,} (distinct texts: {texts:,}). "
        "A plain random split would test on texts that it trained on; the default splits do not."
    ),
    "near_copies": (
        "Articles that are a near copy of an earlier one, as with another handle or link: {count:,}. "
        "The default splits keep them together, and intervals count them as one."
    ),
    "boilerplate": (
        f"Articles whose text stands under {BOILERPLATE_TITLES} titles or more: "
        "{count:,} (distinct texts: {texts:,}). That is a site's boilerplate, crawled in place of the article."
    ),
    "text_under_two_labels": (
        "Articles whose text also stands under another label: {count:,} (distinct texts: {texts:,}). "
        "No model can get all of these conflicting labels right."
    ),
    "id_under_two_labels": "Ids that stand under two labels: {count:,} ({examples}). Both are kept.",
    "given_split_leak": (
        "Articles whose text is in several parts of the given split: {count:,} (distinct texts: {texts:,}). "
        "By default, the training copies are left out."
    ),
    "empty_texts": "Articles with no title and no text: {count:,}. Only their audience can tell their class.",
    "rare_labels": (
        "Labels with fewer than 3 articles: {count:,} ({examples}). Each weighs on macro-F1 "
        "as much as any class, though it can hardly be learned. Check them for typing errors."
    ),
    "one_class": "Every label is of one class, and training needs two. `audience-reg sample` draws articles to label.",
    "unknown_articles": (
        "Shares that name an unknown article, and were left out: {count:,}. Check how the ids are spelled."
    ),
    "rounded_ids": "All long user ids end in zeros, as when a spreadsheet keeps 15 digits. Export the column as text.",
    "unknown_users": (
        "Shares by an unknown user, whom the users table lacks: {count:,} (distinct users: {users:,}). "
        "They are kept, without a description."
    ),
    "shares_before_article": (
        "Shares that are older than their article: {count:,} (articles: {articles:,}). Either the dates are "
        "wrong, or these users shared something else; the earliest users are the ones chosen by default."
    ),
}

_CATEGORIES = ("group", "source", "has_users")  # the other shortcuts have an order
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


def audit(corpus: Corpus) -> dict[str, Any]:
    """Counts and findings, ready for JSON. It names articles by id, and holds no user id and no text."""
    articles, shares, users, posts, follows = map(corpus.table, COLUMNS)
    sharers = corpus.sharers[0]
    described = users.filter(pc.field("description").is_valid())["id"]
    sizes = np.diff(corpus.share_offsets)
    shortcuts = score_shortcuts(corpus)
    labels = corpus.labels()
    known = labels[is_labelled(labels)]
    source = articles["source"].to_pandas()
    return {
        "name": corpus.name,
        "articles": articles.num_rows,
        "task": corpus.task,
        "labels": _label_counts(corpus, labels),
        "unlabelled": len(labels) - len(known),
        **({"target": _spread(known)} if corpus.task == REGRESSION else {}),
        "sources": {name: _label_counts(corpus, labels[rows]) for name, rows in source.groupby(source).indices.items()},
        "groups": pc.count_distinct(articles["group"]).as_py(),
        "shares": shares.num_rows,
        "shares_with_comment": shares.num_rows - shares["text"].null_count,
        "users": len(sharers),
        "users_with_description": _among(sharers, described),
        "users_with_posts": _among(sharers, posts["user_id"]),
        "posts": posts.num_rows,
        "follows": follows.num_rows,
        "users_in_follows": len(corpus.user_ids(["follows"])),
        "articles_without_audience": int((sizes == 0).sum()),
        "audience_sizes": _spread(sizes) | {"mean": round(float(sizes.mean()), 1)},
        "skipped": corpus.skipped,
        "shortcuts": shortcuts,
        "findings": [
            *(finding for finding in _text_findings(corpus) + _share_findings(corpus) if finding["count"]),
            *(_shortcut_finding(**score) for score in shortcuts if score["counts"]),
        ],
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    """Empty, if there are no values."""
    return {name: getattr(np, name)(values).item() for name in ("min", "median", "mean", "max") if len(values)}


def _label_counts(corpus: Corpus, labels: np.ndarray) -> dict[str, int]:
    known = labels[is_labelled(labels)]
    if corpus.task == REGRESSION:
        return {"target": len(known)}
    counts = known.sum(0) if corpus.task == MULTI_LABEL else np.bincount(known, minlength=len(corpus.label_names))
    return dict(zip(corpus.label_names, map(int, counts), strict=True))


def _among(ids: pa.Array, others: pa.ChunkedArray) -> int:
    return pc.is_in(ids, others.unique()).true_count


def _finding(kind: str, count: int, examples: Iterable[str] = (), **figures: int) -> _Finding:
    """With a `count` of 0, nothing of this kind was found."""
    shown = list(islice(examples, _EXAMPLES))
    message = _MESSAGES[kind].format(count=count, examples=", ".join(shown), **figures)
    return {"kind": kind, "message": message, "count": int(count), **figures} | ({"examples": shown} if shown else {})


def _shortcut_finding(counts: bool, **score: Any) -> _Finding:
    name = score["shortcut"]
    message = (
        f"{_NAMES.get(name, f'The {name}')} alone predicts the label with a macro-F1 of "
        f"{score['macro_f1']:.2f} (chance: {score['chance']:.2f}). {_ADVICE[name]}"
    )
    return {"kind": "shortcut", "message": message} | score


def _text_findings(corpus: Corpus) -> list[_Finding]:
    articles = corpus.table("articles")
    frame = articles.select(["id", "title", "label", "split"]).to_pandas().assign(copy=corpus.copies)
    if corpus.task == MULTI_LABEL:
        frame["label"] = pc.binary_join(articles["labels"], "|").to_pandas()
    elif corpus.task == REGRESSION:
        frame["label"] = corpus.labels()
    frame["part"] = frame["split"].map({name: part for part, names in PARTS.items() for name in names})
    distinct = frame.groupby("copy")[["title", "label", "part"]].transform("nunique")

    def about(kind: str, rows: pd.Series) -> _Finding:
        examples = frame[rows].drop_duplicates("copy")["id"]
        return _finding(kind, rows.sum(), examples, texts=len(examples))

    ids = frame["id"]
    near = ids[pd.Series(near_copies(corpus)).duplicated() & ~frame["copy"].duplicated()]
    labels_per_id = frame["label"].groupby(first_ids(ids.tolist())).nunique()
    twice = labels_per_id.index[labels_per_id > 1]
    empty = ids[pc.equal(articles["text"], "").to_numpy() & frame["title"].isna()]
    counts = {} if corpus.task == REGRESSION else _label_counts(corpus, corpus.labels())
    rare = [name for name, count in counts.items() if count < 3]
    has_one_class = corpus.task == SINGLE_LABEL and len(counts) == 1
    return [
        about("duplicate_texts", frame["copy"].duplicated()),
        _finding("near_copies", len(near), near),
        about("boilerplate", distinct["title"] >= BOILERPLATE_TITLES),
        about("text_under_two_labels", distinct["label"] > 1),
        _finding("id_under_two_labels", len(twice), twice),
        about("given_split_leak", (distinct["part"] > 1) & frame["part"].notna()),
        _finding("empty_texts", len(empty), empty),
        _finding("rare_labels", len(rare), rare),
        _finding("one_class", sum(counts.values()) if has_one_class else 0),
    ]


def _share_findings(corpus: Corpus) -> list[_Finding]:
    articles, shares, users = map(corpus.table, ("articles", "shares", "users"))
    sharers, numbers = corpus.sharers
    long_ids = sharers.filter(pc.match_substring_regex(sharers, r"^\d{17,}$"))
    are_rounded = len(long_ids) >= 3 and not pc.match_substring_regex(long_ids, r"^\d{15}0+$").false_count
    is_unknown = (places(sharers, users["id"]) < 0) & bool(users)
    shared = corpus.shared_articles()
    early = shared[shares["time"].to_numpy() < articles["time"].to_numpy()[shared]]
    ids = articles["id"].take(np.unique(early)).to_pylist()
    return [
        _finding("unknown_articles", corpus.skipped.get(UNKNOWN_ARTICLE, 0)),
        _finding("rounded_ids", len(long_ids) if are_rounded else 0),
        _finding("unknown_users", is_unknown[numbers].sum(), users=int(is_unknown.sum())),
        _finding("shares_before_article", len(early), ids, articles=len(ids)),
    ]


def _shortcuts(corpus: Corpus) -> dict[str, np.ndarray]:
    """Each shortcut's value for every article."""
    articles = corpus.table("articles")
    sharers, numbers = corpus.sharers
    audiences = Audiences(corpus.share_offsets, numbers, sharers)
    in_graph = audiences.only(places(sharers, corpus.user_ids(["follows"])) >= 0)
    return {
        **{name: pd.factorize(articles[name].to_pandas())[0] for name in ("group", "source")},
        "id": pc.rank(pc.utf8_lpad(articles["id"], 40, "0")).to_numpy(),  # padded, so that numbers sort as numbers
        "time": pc.rank(articles["time"], tiebreaker="dense").to_numpy(),
        "audience_size": audiences.sizes,
        "has_users": audiences.sizes > 0,
        "has_follows": in_graph.sizes / audiences.sizes.clip(1),
    }


def _guess(values: np.ndarray, labels: np.ndarray, categories: bool) -> np.ndarray:
    """Out-of-fold guesses: the likeliest class in the article's category, or in its range of values."""
    guesses = np.empty_like(labels)
    for fold in range(_FOLDS):
        train = np.arange(len(labels)) % _FOLDS != fold
        cells = values + 1  # the category -1 stands for none
        if not categories:
            tree = DecisionTreeClassifier(max_leaf_nodes=64, min_samples_leaf=10, random_state=0)
            cells = tree.fit(values[train, None], labels[train]).apply(values[:, None])
        counts = np.zeros((cells.max() + 1, labels.max() + 1))
        np.add.at(counts, (cells[train], labels[train]), 1)
        prior = counts.sum(0) / counts.sum()
        # Macro-F1 counts rare classes as much as common ones, so they get a lighter burden of proof.
        guesses[~train] = ((counts + prior) / np.sqrt(prior.clip(1e-9))).argmax(1)[cells[~train]]
    return guesses


def score_shortcuts(corpus: Corpus) -> list[dict[str, Any]]:
    """The cross-validated macro-F1 of each shortcut that varies in this corpus, best first.

    `chance` is the macro-F1 of guessing at the classes' own rates. A shortcut `counts` if it beats that by `MARGIN`
    and by more than luck allows in a corpus of this size. With several labels, an article's class is its rarest
    label here; with a target, it is the quintile.
    """
    classes = strata(corpus.labels())
    rows = np.random.default_rng(0).permutation(np.flatnonzero(classes >= 0))[:_MAX_ARTICLES]
    if classes.max() < 1 or len(rows) < 2 * _FOLDS:
        return []
    rows = rows[np.argsort(classes[rows], kind="stable")]  # so that each fold gets its share of every class
    labels = classes[rows]
    present = len(np.unique(labels))
    chance = 1 / present
    luck = 3 * chance * ((present - 1) / (len(labels) - 1)) ** 0.5  # three deviations of shuffled labels' score
    scores = []
    for name, values in _shortcuts(corpus).items():
        if len(np.unique(values[rows])) > 1:
            guesses = _guess(values[rows], labels, name in _CATEGORIES)
            score = float(f1_score(labels, guesses, average="macro"))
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
