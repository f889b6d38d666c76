import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from torch.testing import assert_close
from transformers import AutoConfig, pipeline

from audience_reg import AudienceTrainer, Corpus, InputError
from audience_reg.data import Split, make_splits, synthetic_corpus, visible_labels
from audience_reg.models import recipes
from audience_reg.study.fit import api, checks, evaluation_plan, fit, train
from audience_reg.study.fit.baselines import fit_tfidf
from audience_reg.study.fit.settings import Counts, run_settings
from audience_reg.study.predict import predict
from audience_reg.study.predictor import TextModel
from audience_reg.study.setups import SETUPS, Run

TABLES = ("articles", "shares", "users", "posts", "follows")
SHORT = {"max_steps": 3, "disable_tqdm": True}


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(120)


@pytest.fixture(scope="module")
def split(corpus):
    return make_splits(corpus, test_size=0.25)[0]


def save(corpus, split, run, folder):
    """As `train`, on this split and without folds."""
    plan = evaluation_plan.EvaluationPlan(split, evaluation_plan.run_labels(corpus, split, run))
    return api._fit_and_save(corpus, plan, run, folder)


@pytest.mark.parametrize("setup", SETUPS)
def test_every_setup_predicts_and_repeats_itself(corpus, split, setup):
    run = Run(setup, label_fraction=0.5, training=SHORT)
    checks.check(corpus, split, run)
    outcome = fit(corpus, split, run)
    assert outcome.probabilities.shape == (len(split.test), 2)
    np.testing.assert_allclose(outcome.probabilities.sum(1), 1, rtol=1e-5)
    np.testing.assert_array_equal(fit(corpus, split, run.essential()).probabilities, outcome.probabilities)
    logged = {name for entry in outcome.history for name in entry}
    is_left_to_the_teacher = setup == "auto"  # beside it, the cosine losses add nothing to the n-gram model
    assert ("user_spread" in logged) == bool(SETUPS[setup].cosine and not is_left_to_the_teacher)
    assert ("teacher_loss" in logged) == bool(SETUPS[setup].teacher)


@pytest.mark.parametrize("change", [{"control": "shuffled"}, {"control": "recomposed"}, {"selection": "latest"}])
def test_controls_and_selection_reach_the_weights(corpus, split, change):
    run = Run("description", training={**SHORT, "audience_size": 3})
    assert (fit(corpus, split, run).probabilities != fit(corpus, split, replace(run, **change)).probabilities).any()


@pytest.mark.parametrize("setup", ["base", "self-training", "teacher+description+posts", "teacher+graph", "comment"])
def test_test_articles_and_hidden_labels_change_no_weight(corpus, split, setup, tmp_path, monkeypatch):
    labels = visible_labels(corpus, split, 0.3, 0)
    monkeypatch.setattr(evaluation_plan, "visible_labels", lambda *_, **__: labels)
    tables = {name: corpus.table(name).to_pandas() for name in TABLES}
    articles, shares = tables["articles"], tables["shares"]
    hidden = labels < 0
    articles.loc[hidden, "label"] = articles.loc[hidden, "label"].map({"fake": "real", "real": "fake"})
    articles.loc[split.test, "text"] = [f"unheard words {row} unheard words" for row in split.test]
    of_test = shares["article_id"].isin(articles["id"][split.test])
    newcomers = shares[of_test].assign(user_id=lambda frame: "0" + frame["user_id"], text="unheard words", id=None)
    tables["shares"] = pd.concat([shares[~of_test], newcomers, shares[of_test].iloc[::2]])
    users = pd.DataFrame({"id": newcomers["user_id"].unique(), "description": "unheard words"})
    tables["users"] = pd.concat([tables["users"], users])

    run = Run(setup, relation="co-share", training=SHORT)
    save(corpus, split, run, tmp_path / "before")
    save(Corpus.from_tables(**tables), split, run, tmp_path / "after")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setup", "model", "preset"),
    [
        ("description", "han", None),
        ("description", "bert", "paper"),
        ("posts", "gpt2", None),
        ("tfidf", "cnn", None),
        ("unes+text", "cnn", None),
    ],
)
def test_the_saved_classifier_predicts_what_test_results_reports(corpus, split, tmp_path, setup, model, preset):
    if model in tiny.FAMILIES:
        tiny.classifier(model, classes=5).save_pretrained(tmp_path / model)
        tiny.tokenizer().save_pretrained(tmp_path / model)
        model = str(tmp_path / model)
    corpus.save(tmp_path / "corpus")
    found = save(corpus, split, Run(setup, model, preset=preset, training=SHORT), tmp_path / "out")
    rows = pd.DataFrame(predict(tmp_path / "out", tmp_path / "corpus"))
    assert rows["id"].tolist() == list(corpus.articles["id"])
    assert rows["label"][split.test].tolist() == [corpus.label_names[n] for n in found.predictions.chosen.argmax(1)]
    truth = np.array(corpus.articles["label"])[split.test]
    reported = json.loads((tmp_path / "out" / "test_results.json").read_text())["test_macro_f1"]
    assert reported == pytest.approx(f1_score(truth, rows["label"][split.test], average="macro"))
    assert not list((tmp_path / "out").glob("checkpoint-*"))
    if not SETUPS[setup].own_model:
        assert AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "fake", 1: "real"}
        piped = pipeline("text-classification", str(tmp_path / "out"))(corpus.texts()[0], top_k=None)
        assert {one["label"]: one["score"] for one in piped} == pytest.approx(rows["scores"][0], abs=1e-5)


def test_an_interrupted_run_resumes_to_the_same_weights_and_only_as_itself(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation_plan, "is_cheap", lambda *_: False)
    training = {"num_train_epochs": 3, "eval_strategy": "epoch", "per_device_train_batch_size": 32}
    run = Run("teacher+description", label_fraction=0.5, training=training)
    train(corpus, run, tmp_path / "unbroken")
    step = AudienceTrainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 7:
            raise KeyboardInterrupt
        return step(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AudienceTrainer, "training_step", interrupted)
        train(corpus, run, tmp_path / "out")
    with pytest.raises(InputError, match="already exists"):
        train(corpus, run, tmp_path / "out")
    again = replace(run, training={**run.training, "resume_from_checkpoint": "true"})
    with pytest.raises(InputError, match="another label_fraction"):
        train(corpus, replace(again, label_fraction=0.4), tmp_path / "out")
    with pytest.raises(InputError, match="another learning_rate"):
        train(corpus, replace(again, training={**again.training, "learning_rate": 1}), tmp_path / "out")
    train(corpus, again, tmp_path / "out")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "unbroken")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (Run("descripton"), "Did you mean 'description'"),
        (Run("description"), "no training article .* has a user with text"),
        (Run("teacher"), "no training article .* has a share"),
        (Run("base", model="./no-such-model"), "no model in ./no-such-model"),
        (Run("base", model="./bert", word_vectors="glove.txt"), "for cnn and han"),
        (Run("base", word_vectors="./no-such-vectors.txt"), "no-such-vectors"),
        (Run("base", training={"epochs": 2}), "has epochs"),
        (Run("base", training={"prediction_weight": -1}), "not negative"),
        (Run("base", training={"metric_for_best_model": "f1"}), "no metric 'f1'"),
        (Run("base", training={"activation_checkpointing": True}), "is for transformers"),
        (Run("svm"), "saves no classifier"),
    ],
)
def test_a_run_that_cannot_work_stops_before_it_writes(corpus, tmp_path, run, message):
    with pytest.raises(InputError, match=message):
        train(Corpus.from_tables(corpus.articles), run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_users_setup_never_trains_without_users(corpus, tmp_path):
    with pytest.raises(InputError, match="would train without users"):
        train(corpus, Run("posts", training={"article_user_weight": 0, "user_user_weight": 0}), tmp_path)


@pytest.mark.parametrize(
    ("model", "expected"), [("cnn", [32, 0.8, 0.1]), ("han", [32, 0.5, 0.25]), ("org/bert", [8, 0.33, 0.33])]
)
def test_the_paper_preset_has_section_4_2s_settings(model, expected):
    chosen = run_settings(Run("posts", model, preset="paper"), Counts(1000, 0, 10))
    assert [
        chosen[name] for name in ("per_device_train_batch_size", "prediction_weight", "user_user_weight")
    ] == expected
    assert (chosen["learning_rate"], chosen["patience"], chosen["metric_for_best_model"]) == (1e-4, 7, "loss")
    assert chosen["load_best_model_at_end"] and chosen["eval_strategy"] == "epoch"


def test_few_labels_train_for_longer_and_choose_no_checkpoint_by_luck():
    few = run_settings(Run("base", "cnn"), Counts(30, 0, 4))
    assert few["num_train_epochs"] == 200 and not few["load_best_model_at_end"]
    assert run_settings(Run("base", training={"num_train_epochs": 2}), Counts(30, 0, 4))["num_train_epochs"] == 2


def test_tfidf_reads_unspaced_scripts_and_gives_an_unseen_class_no_chance():
    texts = ["月球将被拍卖", "月球是假的", "议会通过预算", "议会今天开会", "चाँद बिकाऊ है", "बजट पारित हुआ"]
    classifier = fit_tfidf(texts, np.array([0, 0, 2, 2, 0, 2]), ["a", "b", "c"])
    probabilities = classifier.outputs(["有人想买月球", "新的预算", "चाँद"]).scores.round(6)
    assert probabilities.argmax(1).tolist() == [0, 2, 0] and not probabilities[:, 1].any()
    assert "चाँद" in classifier.vectorizer.terms


def test_a_split_without_validation_trains(corpus, split):
    bare = Split(split.train, np.array([], np.int64), split.test)
    assert fit(corpus, bare, Run("base", preset="paper", training=SHORT)).details["steps"] == 3


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({"save_steps": 10}, {"eval_strategy": "steps", "eval_steps": 10, "load_best_model_at_end": True}),
        ({"eval_steps": 50, "save_steps": 100}, {"eval_steps": 50, "load_best_model_at_end": True}),
        ({"save_strategy": "best"}, {"load_best_model_at_end": True}),
        ({"save_strategy": "no"}, {"eval_strategy": "epoch", "load_best_model_at_end": False}),
        ({"metric_for_best_model": "brier"}, {"greater_is_better": False}),
    ],
)
def test_the_best_model_is_kept_whenever_the_options_allow(training, expected):
    chosen = run_settings(Run("base", training=training), Counts(5000, 0, 500))
    assert {name: chosen[name] for name in expected} == expected


def test_max_length_cuts_articles_only_and_left_padding_changes_no_score(corpus, split, tmp_path):
    tiny.classifier("gpt2").save_pretrained(tmp_path / "gpt2")
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(tmp_path / "gpt2")
    save(corpus, split, Run("description", str(tmp_path / "gpt2"), max_length=9, training=SHORT), tmp_path / "out")
    assert torch.load(tmp_path / "out" / "training_args.bin", weights_only=False).max_user_length == 64
    texts = ["w1", "w2 w3 w4 w5 w6"]
    alone, together = (TextModel(tiny.classifier("gpt2"), tokenizer, size).logits(texts) for size in (1, 2))
    np.testing.assert_allclose(alone, together, atol=1e-6)


@pytest.mark.parametrize("model", ["cnn", "han"])
def test_neftune_reaches_the_word_models(corpus, split, model):
    plain, noisy = (Run("description", model, training={**SHORT, **more}) for more in ({}, {"neftune_noise_alpha": 5}))
    assert (fit(corpus, split, plain).probabilities != fit(corpus, split, noisy).probabilities).any()


def test_a_teacher_with_nothing_to_judge_says_so(corpus, split, caplog):
    checks.check(corpus, split, Run("teacher", label_fraction=0.5))
    assert "nothing to judge" not in caplog.text
    checks.check(corpus, split, Run("teacher"))
    assert "nothing to judge" in caplog.text


@pytest.fixture(scope="module")
def long_articles():
    """The class shows only after 600 words."""
    labels = ["fake", "real"] * 20
    texts = [f"story{row} " + "and so on " * 200 + f"{label}ending " * 3 for row, label in enumerate(labels)]
    return Corpus.from_tables({"id": [str(row) for row in range(40)], "text": texts, "label": labels})


def test_a_cnn_learns_from_the_end_of_long_articles_when_they_are_few(long_articles, tmp_path, monkeypatch):
    run = Run("base", "cnn", training={"max_steps": 25, "disable_tqdm": True})
    monkeypatch.setattr(evaluation_plan, "is_cheap", lambda *_: False)
    assert train(long_articles, run, tmp_path / "out", test_size=0.25)["test_macro_f1"] == 1
    piped = pipeline("text-classification", str(tmp_path / "out"))(long_articles.texts()[:2], truncation=True)
    assert [row["label"] for row in piped] == ["fake", "real"]


@pytest.mark.parametrize(
    ("options", "few", "tokens"),
    [
        ({}, 5000, 2000),
        ({"label_fraction": 0.1}, 50, 500),  # base has few articles then, yet must read what its rivals read
        ({"preset": "paper"}, 5000, 500),
        ({"max_length": 30}, 5000, 30),
    ],
)
def test_how_much_a_cnn_reads(corpus, split, tmp_path, monkeypatch, options, few, tokens):
    monkeypatch.setattr(recipes, "FEW_ARTICLES", few)
    save(corpus, split, Run("base", "cnn", training=SHORT, **options), tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").max_tokens == tokens


def test_a_resumed_cnn_keeps_the_length_and_vocabulary_of_its_checkpoint(long_articles, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation_plan, "is_cheap", lambda *_: False)
    training = {"max_steps": 2, "save_steps": 1, "disable_tqdm": True}
    with monkeypatch.context() as patch:
        patch.setattr(recipes, "FEW_ARTICLES", 0)
        train(long_articles, Run("base", "cnn", training=training), tmp_path / "unbroken")
    resume = {"resume_from_checkpoint": str(tmp_path / "unbroken" / "checkpoint-1")}
    train(long_articles, Run("base", "cnn", training=training | resume), tmp_path / "out")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "unbroken")), rtol=0, atol=0)
