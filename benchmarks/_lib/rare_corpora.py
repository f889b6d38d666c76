"""Corpora in which one class is rare, new articles with the same mix, and the ways in which people pick labels."""

import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from _lib.common import data
from audience_reg.data import Corpus, synthetic_corpus
from audience_reg.study.sample import sample

RARE = "rare"
PICKINGS = ["random", "even", "most shared", "sample"]
ROUNDS = 3  # of `sample`. The first is at random, since nothing is labelled yet
PRECISIONS = (0.2, 0.3, 0.5)  # that `predict` is asked for
ARTICLES = 3000
NEW_COMMON = 1800
NEW_RARE = 400  # more than their share, and weighted down, so that the truth is known more exactly
CHARACTERS = 600  # of each text, which makes a fit three times cheaper


@dataclass(frozen=True)
class Problem:
    corpus: str
    column: str
    rare_value: str
    prevalence: float
    labels: int
    text_column: str = "text"


PROBLEMS = {
    "gossipcop": Problem("gossipcop", "label", "fake", 0.05, 150),
    "reddit-college": Problem("reddit-college", "label", "CollegeRant", 0.07, 150),
    "congress-bills": Problem("congress-bills", "enacted", "enacted", 0.029, 300, text_column="title"),
}


@dataclass(frozen=True)
class Draw:
    """A team's articles with their true labels, their shares, and articles that the team never sees."""

    articles: pd.DataFrame
    shares: pd.DataFrame
    new: pd.DataFrame

    @property
    def is_rare(self):
        return (self.articles["label"] == RARE).to_numpy()

    @cached_property
    def new_is_rare(self):
        return (self.new["label"] == RARE).to_numpy()

    @cached_property
    def new_weights(self):
        """What gives the new articles the mix of the team's."""
        is_rare = self.new_is_rare
        prevalence = self.is_rare.mean()
        return np.where(is_rare, prevalence / is_rare.sum(), (1 - prevalence) / (~is_rare).sum())

    def truth_about(self, scores, chosen):
        """The figures of a classifier's scores and decisions for the new articles, by scikit-learn."""
        truth = self.new_is_rare
        weights = self.new_weights
        precision, recall, f1, _ = precision_recall_fscore_support(
            truth, chosen, sample_weight=weights, zero_division=0
        )
        order = np.argsort(-scores, kind="stable")
        top = order[weights[order].cumsum() <= 0.05]
        return {
            "macro_f1": f1.mean(),
            "average_precision": average_precision_score(truth, scores, sample_weight=weights),
            f"prevalence_{RARE}": weights @ truth,
            f"precision_{RARE}": precision[1],
            f"recall_{RARE}": recall[1],
            "top_precision": np.average(truth[top], weights=weights[top]),
        }

    def with_labels(self, rows):
        """The articles, of which only these rows are labelled."""
        return self.articles.assign(label=self.articles["label"].where(self.articles.index.isin(rows)))


@cache
def _tables(name):
    problem = PROBLEMS[name]
    source = pd.read_parquet(data(problem.corpus) / "articles.parquet")
    articles = pd.DataFrame(
        {
            "id": source["id"],
            "text": source[problem.text_column].str[:CHARACTERS],
            "label": np.where(source[problem.column] == problem.rare_value, RARE, "common"),
        }
    )
    shares = pd.read_parquet(data(problem.corpus) / "shares.parquet", columns=["article_id", "user_id"])
    return articles.dropna().drop_duplicates("text"), shares


def draw_corpus(name, seed):
    articles, shares = _tables(name)
    articles = articles.sample(frac=1, random_state=seed)
    rare = articles[articles["label"] == RARE]
    common = articles[articles["label"] != RARE]
    own_rare = round(PROBLEMS[name].prevalence * ARTICLES)
    own_common = ARTICLES - own_rare
    own = pd.concat([rare[:own_rare], common[:own_common]]).sample(frac=1, random_state=seed, ignore_index=True)
    new = pd.concat([rare[own_rare:][:NEW_RARE], common[own_common:][:NEW_COMMON]], ignore_index=True)
    return Draw(own, shares[shares["article_id"].isin(own["id"])], new)


def random_rows(draw, count, rng):
    return rng.choice(len(draw.articles), count, replace=False)


def even_rows(draw, count, rng):
    """Half from each class, or all of the rare class where it has fewer."""
    rare = rng.permutation(np.flatnonzero(draw.is_rare))[: count // 2]
    common = rng.permutation(np.flatnonzero(~draw.is_rare))[: count - len(rare)]
    return np.concatenate([rare, common])


def most_shared_rows(draw, count, rng):
    sizes = draw.articles["id"].map(draw.shares["article_id"].value_counts()).fillna(0).to_numpy()
    return np.lexsort((rng.random(len(sizes)), -sizes))[:count]


def label_by_sample(draw, count, seed):
    """The articles, with the labels and the chances of a few rounds of `sample`."""
    truth = draw.articles.set_index("id")["label"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        draw.articles.drop(columns="label").to_parquet(folder / "articles.parquet")
        draw.shares.to_parquet(folder / "shares.parquet", index=False)
        for number in range(ROUNDS):
            path = folder / f"sheet-{number}.csv"
            sample(folder, size=count // ROUNDS, output=path, seed=seed)
            sheet = pd.read_csv(path, dtype=str)
            sheet.assign(label=sheet["id"].map(truth)).to_csv(path, index=False)
        return Corpus.load(folder).table("articles").to_pandas().dropna(axis="columns", how="all")


def label_by(picking, draw, count, seed):
    """The articles, of which so many are labelled in one of the `PICKINGS`."""
    if picking == "sample":
        return label_by_sample(draw, count, seed)
    pick = {"random": random_rows, "even": even_rows, "most shared": most_shared_rows}[picking]
    return draw.with_labels(pick(draw, count, np.random.default_rng(seed)))


def invented():
    """A small draw of the same form, from the synthetic corpus."""
    corpus = synthetic_corpus(600, text_signal=0.5)
    articles = corpus.table("articles").select(["id", "text"]).to_pandas()
    articles["label"] = np.where(corpus.labels() == 0, RARE, "common")
    articles = articles[(articles["label"] != RARE) | (articles.index % 7 == 0)].reset_index(drop=True)
    shares = corpus.table("shares").select(["article_id", "user_id"]).to_pandas()
    return Draw(articles[:240], shares[shares["article_id"].isin(articles["id"][:240])], articles[240:])
