import logging
import tempfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from sklearn.metrics import f1_score
from study.invented_runs import pretend_to_train
from tqdm import tqdm

from audience_reg import AudienceTrainer, AudienceTrainingArguments
from audience_reg.data import Corpus, make_splits, synthetic_corpus, visible_labels
from audience_reg.graph import UserGraphEncoder
from audience_reg.models import build_classifier
from audience_reg.storage.memo import forget
from audience_reg.study import fit
from audience_reg.study.compare import compare, run_comparison
from audience_reg.study.compare.jobs import RunStore
from audience_reg.study.setups import Run
from audience_reg.training.teacher import corpus as teacher_corpus

RUN = Run("teacher", label_fraction=0.1, training={"max_steps": 3, "disable_tqdm": True})


@pytest.fixture(scope="module")
def tables():
    """Nobody shares twice or writes anything, so only the follows link one audience to another."""
    corpus = synthetic_corpus(200, n_users=2000, text_signal=0.05)
    shares = corpus.table("shares").select(["article_id", "user_id"]).to_pandas()
    shares = shares.sample(frac=1, random_state=0).drop_duplicates("user_id")
    return {"articles": corpus.table("articles"), "shares": shares, "follows": corpus.table("follows").to_pandas()}


def taught(tables, run=RUN, **changes):
    """The trainer's teacher, and its macro-F1 on the hidden labels."""
    corpus = Corpus.from_tables(**tables | changes)
    split = make_splits(corpus, "stratified")[0]
    labels = visible_labels(corpus, split, run.label_fraction, run.seed)
    texts = corpus.text_column(split.train).to_pylist()
    model, tokenizer = build_classifier("ngrams", texts, corpus.label_names)
    ids = corpus.table("articles")["id"].take(split.train).to_pylist()
    rows = Dataset.from_dict({"id": ids, "text": texts, "labels": labels[split.train], **tokenizer(texts)})
    args = AudienceTrainingArguments(tempfile.gettempdir(), control=run.control, article_user_weight=0)
    trainer = AudienceTrainer(model, args, train_dataset=rows, shares=corpus if run.setup == "teacher" else None)
    trainer.prepare()
    teacher, hidden = trainer.teacher, labels[split.train] < 0
    guesses = teacher.probabilities[hidden].argmax(1)
    return teacher, f1_score(corpus.labels()[split.train][hidden], guesses, average="macro")


def test_follows_teach_when_audiences_have_no_user_in_common(tables):
    (teacher, score), (without, lower) = taught(tables), taught(tables, follows=None)
    assert teacher.informative_views == ["user_vectors"]
    assert without.informative_views == []
    assert score > 0.85 > 0.7 > lower
    for rival in (replace(RUN, control="shuffled"), replace(RUN, setup="self-training")):
        np.testing.assert_array_equal(taught(tables, rival)[0].probabilities, without.probabilities)


@pytest.mark.parametrize("kind", ["other ids", "self-follows", "one edge", "one celebrity", "leaves"])
def test_follows_that_say_nothing_change_nothing(tables, kind, caplog):
    users = tables["shares"]["user_id"]
    follows = {
        "other ids": "@" + tables["follows"],
        "self-follows": pd.DataFrame({"follower": users, "followee": users}),
        "one edge": pd.DataFrame({"follower": users.iloc[:1], "followee": "stranger"}),
        "one celebrity": pd.DataFrame({"follower": users, "followee": "celebrity"}),
        "leaves": pd.DataFrame({"follower": users, "followee": users + "x"}),
    }[kind]
    teacher, _ = taught(tables, follows=follows)
    np.testing.assert_array_equal(teacher.probabilities, taught(tables, follows=None)[0].probabilities)
    assert kind == "one edge" or ("use the same ids" in caplog.text) == (kind == "other ids")


def test_a_large_graph_is_sampled_around_the_training_sharers_alone(tables, monkeypatch):
    monkeypatch.setattr(teacher_corpus, "MAX_FOLLOWS", len(tables["follows"]) // 3)
    forget()
    sizes, embed = [], UserGraphEncoder.fit
    monkeypatch.setattr(
        UserGraphEncoder, "fit", lambda self, graph: sizes.append(graph.num_edges) or embed(self, graph)
    )
    teacher, score = taught(tables)
    assert sizes[0] == pytest.approx(teacher_corpus.MAX_FOLLOWS, rel=0.1)
    assert score > 0.8

    corpus = Corpus.from_tables(**tables)
    trained = corpus.table("articles")["id"].take(make_splits(corpus, "stratified")[0].train).to_pylist()
    shares = tables["shares"][tables["shares"]["article_id"].isin(trained)]
    np.testing.assert_array_equal(taught(tables, shares=shares)[0].probabilities, teacher.probabilities)


def test_train_says_what_the_teacher_relied_on(tables, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "audience_reg"):
        fit.train(Corpus.from_tables(**tables), RUN, tmp_path / "model", split="stratified")
    assert "by their text and users' vectors." in caplog.text


def test_a_teacher_with_nothing_to_judge_reports_no_weights(tables):
    corpus = Corpus.from_tables(**tables)
    outcome = fit.fit(corpus, make_splits(corpus, "stratified")[0], replace(RUN, label_fraction=1))
    assert "view_weights" not in outcome.details


def test_a_control_waits_for_the_twin_that_another_worker_is_training(tables, tmp_path, monkeypatch):
    corpus, trained = Corpus.from_tables(**tables), pretend_to_train(monkeypatch)
    split, store = make_splits(corpus, "stratified")[0], RunStore(tmp_path)
    runs = [replace(RUN, control="shuffled"), replace(RUN, setup="self-training")]
    store.create(corpus)
    held = store.lock(store.key(corpus, split, runs[1])).acquire()
    monkeypatch.setattr(tqdm, "write", lambda text, **_: text.startswith("Waiting") and held.lock.release())
    run_comparison(corpus, runs, split, output_dir=tmp_path)
    assert trained == runs[1:]


def test_a_control_that_equals_self_training_is_not_trained_twice(tables, tmp_path, monkeypatch):
    corpus, trained, train = Corpus.from_tables(**tables), [], fit.fit
    monkeypatch.setattr(fit, "fit", lambda *args: trained.append(args[2]) or train(*args))
    options = {"label_fraction": RUN.label_fraction, "training": RUN.training, "split": "stratified"}
    whole = compare(corpus, "teacher", seeds=1, output_dir=tmp_path / "whole", **options)
    assert [run.setup for run in trained] == ["base", "tfidf", "teacher", "self-training"]

    control = replace(RUN, control="shuffled")
    alone = run_comparison(corpus, [control], "stratified", output_dir=tmp_path / "alone", spare_validation=True)
    assert trained[-1] == control
    [arm] = alone.arms
    np.testing.assert_array_equal(whole.probabilities(arm), alone.probabilities(arm))
    assert whole.outcomes[arm][42][0].details == alone.outcomes[arm][42][0].details

    report = (tmp_path / "whole" / "report.html").read_text(encoding="utf-8")
    table = report.partition("What the teacher read")[2].partition("</table>")[0]
    assert "Follows" in table
    assert (table.count("1 of 1"), table.count("0 of 1")) == (3, 3)


def test_a_control_keeps_a_declared_class_under_a_split_by_time(tables, tmp_path, monkeypatch):
    trained = pretend_to_train(monkeypatch)
    run = replace(RUN, class_descriptions={"satire": "A joke"})
    runs = [replace(run, control="shuffled"), replace(run, setup="self-training")]
    run_comparison(Corpus.from_tables(**tables), runs, "time", output_dir=tmp_path)
    assert trained == runs[1:]


def test_a_control_whose_audience_passes_by_chance_is_trained(tables, tmp_path, monkeypatch):
    monkeypatch.setattr("audience_reg.training.teacher.ensemble._is_informative", lambda *_, **__: True)
    runs = [replace(RUN, control="shuffled"), replace(RUN, setup="self-training")]
    comparison = run_comparison(Corpus.from_tables(**tables), runs, "stratified", output_dir=tmp_path)
    control, rival = map(comparison.probabilities, comparison.arms)
    assert (control != rival).any()


def test_cosine_losses_whose_audiences_fail_the_test_give_the_result_of_labels_alone():
    corpus = synthetic_corpus(200, audience_signal=0)
    split, run = make_splits(corpus, "stratified")[0], Run("description", labels=20)
    base, pulled = (fit.fit(corpus, split, one).probabilities for one in (replace(run, setup="base"), run))
    np.testing.assert_array_equal(pulled, base)
