"""Under a split by time, nothing that happened in the test period teaches the model."""

import numpy as np
import pandas as pd

from audience_reg import Corpus, Run, make_splits, predict, train
from audience_reg.data import synthetic_corpus


def test_shares_that_come_after_the_cut_change_nothing(tmp_path):
    corpus = synthetic_corpus(120)
    articles = corpus.articles.to_pandas()
    articles.loc[np.arange(120) % 4 > 0, "label"] = None
    shares = corpus.shares.to_pandas()
    plain = Corpus.from_tables(articles, shares)
    [split] = make_splits(plain, "time", test_size=0.3)
    # Accounts that turn up later, and share old articles by their true class.
    late = {"user_id": corpus.articles["label"][:], "time": articles["time"][split.test].min()}
    telling = Corpus.from_tables(articles, pd.concat([shares, pd.DataFrame(late | {"article_id": articles["id"]})]))

    scores = []
    for number, one in enumerate([plain, telling]):
        run = Run("teacher", training={"max_steps": 3})
        train(one, run, tmp_path / str(number), split="time", test_size=0.3, folds=2)
        scores.append([row["scores"] for row in predict(tmp_path / str(number), corpus.texts()[:10])])
    assert scores[0] == scores[1]
