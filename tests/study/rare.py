"""An invented corpus with a rare class, whose every label is known, and ways to label a part of it."""

from functools import cache

import numpy as np
import pandas as pd

from audience_reg import Corpus

ARTICLES = 800
PREVALENCE = 0.08


@cache
def world(seed=0, articles=ARTICLES):
    """The articles with their true labels, and the shares. A third of the words and most users go with the class."""
    rng = np.random.default_rng(seed)
    is_bad = rng.permutation(articles) < PREVALENCE * articles
    words = np.where(rng.random((articles, 12)) < 0.3, 100 + 100 * is_bad[:, None], 0) + rng.integers(
        60, size=(articles, 12)
    )
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    table = pd.DataFrame({"id": [f"a{row}" for row in range(articles)], "text": texts})
    shared = np.repeat(np.arange(articles), rng.integers(2, 12, articles))
    in_ring = is_bad[shared] & (rng.random(len(shared)) < 0.7)
    users = np.where(in_ring, rng.integers(12, size=len(shared)), rng.integers(12, 200, len(shared)))
    shares = pd.DataFrame({"article_id": table["id"].to_numpy()[shared], "user_id": [f"u{user}" for user in users]})
    return table.assign(label=np.where(is_bad, "bad", "ok")), shares.drop_duplicates()


def labelled(rows):
    articles, shares = world()
    return Corpus.from_tables(articles.assign(label=articles["label"].where(articles.index.isin(rows))), shares)


def is_bad():
    return (world()[0]["label"] == "bad").to_numpy()


def audience_sizes():
    articles, shares = world()
    return articles["id"].map(shares["article_id"].value_counts()).to_numpy()


def at_random(count=150):
    return labelled(range(count))


def evenly(each=35):
    return labelled([*np.flatnonzero(is_bad())[:each], *np.flatnonzero(~is_bad())[:each]])


def most_shared(count=120):
    return labelled(np.argsort(-audience_sizes(), kind="stable")[:count])
