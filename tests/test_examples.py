"""The example scripts, run as their docstrings say, with a tiny model in place of MiniLM."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from docs_data import example, write_tutorial_data
from sklearn.metrics import silhouette_score
from transformers import pipeline

FILES = ["--train_file", "corpus/articles.csv", "--shares_file", "corpus/shares.csv", "--model_name_or_path", "minilm"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tutorial_data()

    def run_script(name, *words):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *words])
        example(name)["main"]()

    return run_script


def test_classify_learns_the_scams_that_no_label_shows(run):
    run("invent_corpus", "--fill", "new-articles.csv")
    schedule = ["--learning_rate", "1e-4", "--per_device_train_batch_size", "32", "--save_strategy", "no"]
    run("classify", *FILES, *schedule, "--validation_file", "new-articles.csv", "--output_dir", "out")

    assert json.loads(Path("out/eval_results.json").read_text())["eval_macro_f1"] > 0.85
    labelled = " ".join(pd.read_csv("corpus/articles.csv").dropna()["text"])
    unseen = [
        f"News from Old Town: {scam}. Thanks!" for scam in example("invent_corpus")["SCAMS"] if scam not in labelled
    ]
    answers = [answer["label"] for answer in pipeline("text-classification", "out")(unseen)]
    assert answers.count("scam") > len(unseen) / 2


def separation(encoder, articles):
    """How well the mean vectors of new articles tell scams from the rest, without any classifier."""
    states = pipeline("feature-extraction", encoder)(articles["text"].tolist())
    vectors = [np.mean(tokens, axis=0) for [tokens] in states]
    return silhouette_score(vectors, articles["label"], metric="cosine")


def test_tuning_without_labels_moves_the_scams_apart(run):
    run("invent_corpus", "--fill", "new-articles.csv")
    run("tune_encoder", *FILES, "--learning_rate", "5e-3", "--output_dir", "out")

    articles = pd.read_csv("new-articles.csv")[:200]
    assert separation("out", articles) > separation("minilm", articles) + 0.2


def test_inventing_a_corpus_overwrites_nothing(run):
    Path("corpus/articles.csv").write_text("mine")
    with pytest.raises(SystemExit):
        run("invent_corpus")
    assert Path("corpus/articles.csv").read_text() == "mine"
