"""What a follows table adds to the teacher: its own macro-F1 on the hidden 90% of the training labels."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel
from sklearn.metrics import f1_score

from audience_reg import Corpus
from audience_reg.data import make_splits, synthetic_corpus, visible_labels
from audience_reg.training.teacher import teach

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record

AUDIENCE = 5
SPLIT = {"seed": 42, "test_size": 0.25, "validation_size": 0.05}


def planted(tweets, loyalty):
    """Twitter15's texts, shared by BlogCatalog's users. Each class has three of the twelve largest interest groups."""
    follows = pd.read_parquet(data("blogcatalog") / "follows.parquet")
    users, groups = pd.read_parquet(data("blogcatalog") / "groups.parquet").to_numpy().T
    largest = pd.Series(groups).value_counts().index[:12]
    communities = [np.unique(users[np.isin(groups, largest[label::4])]) for label in range(4)]
    rng, everyone = np.random.default_rng(0), np.unique(users)
    sharers = [
        str(rng.choice(communities[label] if rng.random() < loyalty else everyone))
        for label in tweets.labels().repeat(AUDIENCE)
    ]
    shares = {"article_id": np.repeat(tweets.articles["id"], AUDIENCE), "user_id": sharers}
    return Corpus.from_tables(tweets.table("articles"), shares, follows=follows)


def scores(corpus, seeds, use_audience=True):
    split = make_splits(corpus, "stratified", **SPLIT)[0]
    found = []
    for seed in seeds:
        labels = visible_labels(corpus, split, 0.1, seed)
        guesses = teach(corpus, split.train, labels, use_audience=use_audience, seed=seed).probabilities.argmax(1)
        hidden = labels[split.train] < 0
        found.append(100 * f1_score(corpus.labels()[split.train][hidden], guesses[hidden], average="macro"))
    return np.array(found)


def row(name, corpus, seeds):
    tables = {table: corpus.table(table) for table in ("articles", "shares", "users", "posts")}
    text, whole = scores(corpus, seeds, use_audience=False), scores(corpus, seeds)
    without = scores(Corpus.from_tables(**tables), seeds)
    low, high = ttest_rel(whole, without).confidence_interval() if (whole != without).any() else (0, 0)
    means = {"Text alone": text, "Without follows": without, "With follows": whole}
    gain = f"{(whole - without).mean():+.1f} ({low:+.1f} to {high:+.1f})"
    return {"Corpus": name, **{key: f"{value.mean():.1f}" for key, value in means.items()}, "Gain from follows": gain}


def main():
    args = parser(__doc__).parse_args()
    if args.quick:
        corpora = {"synthetic": synthetic_corpus(60)}
    else:
        tweets = Corpus.load(data("twitter15"))
        corpora = {
            "pheme-scheme": Corpus.load(data("pheme-scheme.tar.xz")),
            "Invented shares, 80% by interest": planted(tweets, 0.8),
            "Invented shares, all at random": planted(tweets, 0),
        }
    seeds = range(42, 44 if args.quick else 52)
    record("teacher-follows", [row(name, corpus, seeds) for name, corpus in corpora.items()], args.quick)


if __name__ == "__main__":
    main()
