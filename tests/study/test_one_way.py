"""`train` is the documented Python call and no more, and no option is ignored in silence."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from datasets import Dataset
from sklearn.metrics import f1_score
from study.invented_runs import corpus_for
from transformers import TrainingArguments, set_seed

from audience_reg import AudienceTrainer, Corpus, InputError, Run, cli, compare, make_splits, train
from audience_reg.data import synthetic_corpus, visible_labels
from audience_reg.data.labels import PROBLEM_TYPES, activate
from audience_reg.graph import UserGraphEncoder
from audience_reg.models import build_classifier, ngrams_arguments
from audience_reg.study.compare.plan import plan_runs
from audience_reg.study.fit import fit
from audience_reg.study.setups import SETUPS

SHORT = {"max_steps": 3, "disable_tqdm": True}


def by_the_docs(corpus, split, labels, folder, shares):
    """The test articles' scores with the model's lean, from the Python call that the manual shows."""
    texts, ids = np.array(corpus.texts()), np.array(corpus.articles["id"])
    set_seed(42)
    problem_type = PROBLEM_TYPES[corpus.task]
    model, tokenizer = build_classifier("ngrams", texts[split.train], corpus.label_names, problem_type=problem_type)
    rows = Dataset.from_dict({"id": ids, "text": texts, "labels": labels.tolist()})
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    args = TrainingArguments(folder, **ngrams_arguments(len(split.train)), save_strategy="no", disable_tqdm=True)
    trainer = AudienceTrainer(
        model, args, train_dataset=rows.select(split.train), processing_class=tokenizer, shares=shares
    )
    trainer.train()
    logits = trainer.predict(rows.select(split.test)).predictions
    return activate(logits.reshape(len(logits), -1) + getattr(model.config, "decision_shift", 0), corpus.task)


@pytest.mark.parametrize("setup", ["auto", "self-training"])
@pytest.mark.parametrize("task", ["with users' texts and follows", "single_label", "multi_label", "regression"])
def test_train_and_the_python_call_make_the_same_decisions(task, setup, tmp_path):
    corpus = synthetic_corpus(150) if "users" in task else corpus_for(task, labelled=90)
    split = make_splits(corpus, "stratified", test_size=0.3, validation_size=0)[0]
    labels = visible_labels(corpus, split, count=20)
    in_python = by_the_docs(corpus, split, labels, tmp_path, corpus if setup == "auto" else None)
    np.testing.assert_allclose(in_python, fit(corpus, split, Run(setup, labels=20)).probabilities, rtol=1e-3, atol=1e-4)


def test_audiences_lift_the_default_model_on_twitter15(real_data):
    corpus = Corpus.load(real_data / "twitter15")

    def score(setup):
        scores = []
        for fold, split in enumerate(make_splits(corpus, "kfold", validation_size=0)[:3]):
            guesses = fit(corpus, split, Run(setup, labels=64, seed=42 + fold)).probabilities.argmax(1)
            scores.append(f1_score(corpus.labels()[split.test], guesses, average="macro"))
        return np.mean(scores)

    assert score("auto") > score("self-training") + 0.03


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(80)


OTHER_VALUES = {
    "selection": "latest",
    "post_selection": "oldest",
    "graph_method": "deepwalk",
    "relation": "friends",
    "control": "shuffled",
    "user_encoder": "./no-such-encoder",
    "text_encoder": "./no-such-encoder",
}


@pytest.mark.parametrize("setup", ["auto", "base", "teacher", "description", "graph", "tfidf", "unes"])
def test_what_a_run_calls_idle_changes_no_prediction_and_is_refused(corpus, setup, tmp_path):
    split = make_splits(corpus, test_size=0.25)[0]
    plain = Run(setup, labels=20, training={} if SETUPS[setup].own_model else SHORT)
    idle = {name: value for name, value in OTHER_VALUES.items() if replace(plain, **{name: value}).ignored_options()}
    with_idle = fit(corpus, split, replace(plain, **idle))
    np.testing.assert_array_equal(with_idle.probabilities, fit(corpus, split, plain).probabilities)
    for name, value in idle.items():
        with pytest.raises(InputError, match=f"{name} would change nothing in {setup}"):
            train(corpus, replace(plain, **{name: value}), tmp_path)


@pytest.mark.parametrize("setup", ["graph", "auto"])
def test_the_selection_of_a_short_audience_makes_a_run_of_its_own(corpus, setup):
    training = SHORT | {"audience_size": 2, "article_user_weight": 2.0}
    planned = plan_runs(setup, seeds=1, labels=20, selection=["earliest", "latest"], training=training)
    early, late = (run for run in planned if run.setup == setup and run.control == "none")
    split = make_splits(corpus, test_size=0.25)[0]
    assert early.essential() != late.essential()
    assert (fit(corpus, split, early).probabilities != fit(corpus, split, late).probabilities).any()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (Run("teacher", training={"article_user_weight": 1.0}), "article_user_weight would change nothing"),
        (Run("graph", training={"teacher_weight": 1.0}), "teacher_weight would change nothing"),
        (Run("tfidf", "han"), "model would change nothing"),
        (Run("graph", graph_method="nonsense"), "Choose from prone"),
        (Run(training={"control": "shuffled"}), "Give it there"),
    ],
)
def test_an_option_that_cannot_act_is_refused(corpus, run, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(corpus, run, tmp_path)


def test_compare_refuses_an_option_that_none_of_its_runs_reads(corpus, tmp_path):
    with pytest.raises(InputError, match=r"graph_method would change nothing.*reads it: graph"):
        compare(corpus, "auto", graph_method=["prone", "deepwalk"], output_dir=tmp_path)


@pytest.mark.parametrize(("setup", "taught"), [("auto", False), ("teacher+description", True)])
def test_the_papers_preset_has_no_teacher_unless_the_setup_names_one(corpus, setup, taught):
    outcome = fit(corpus, make_splits(corpus)[0], Run(setup, preset="paper", labels=20, training=SHORT))
    assert ("view_weights" in outcome.details) == taught


def test_embed_uses_who_shared_what_where_there_are_no_follows(corpus, tmp_path):
    Corpus.from_tables(corpus.articles, corpus.shares).save(tmp_path / "corpus")
    level = logging.getLogger("audience_reg").level
    cli.main(["embed", str(tmp_path / "corpus"), "--output_dir", str(tmp_path / "vectors")])
    assert UserGraphEncoder.from_pretrained(tmp_path / "vectors").relation == "co-share"
    assert logging.getLogger("audience_reg").level == level
