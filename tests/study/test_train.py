"""What `train` promises with few labels, and for each task."""

import json

import numpy as np
import pytest
import tiny
from sklearn.metrics import f1_score
from study.invented_runs import corpus_for
from transformers import pipeline

from audience_reg import Corpus, InputError, Run, make_splits, predict, train
from audience_reg.data import synthetic_corpus
from audience_reg.study.fit import api, evaluation_plan
from audience_reg.study.fit.checkpoints import RunCheckpoints

SHORT = {"max_steps": 2, "disable_tqdm": True}


def changed(corpus, **columns):
    return Corpus.from_tables(corpus.table("articles").to_pydict() | columns, corpus.table("shares"))


def chosen(corpus, run=None, split="auto", test_size=None):
    return evaluation_plan.plan_evaluation(
        corpus, run or Run(), evaluation_plan.SplitOptions(split, test_size=test_size)
    )


def test_with_few_labels_every_one_trains_and_is_tested_by_a_model_that_never_saw_it(tmp_path, monkeypatch):
    corpus, seen, learn = corpus_for("single_label"), [], api._learn

    def watched(corpus, split, run, labels, *more):
        outcome = learn(corpus, split, run, labels, *more)
        seen.append((split, labels, outcome.probabilities))
        return outcome

    monkeypatch.setattr(api, "_learn", watched)
    scores = train(corpus, Run("tfidf"), tmp_path)
    *folds, (last, labels, _) = seen
    assert len(last.train) == 90 and (labels >= 0).sum() == scores["train_labels"] == scores["test_articles"] == 60
    assert all((labels[fold.test] < 0).all() and not np.isin(fold.test, fold.train).any() for fold, labels, _ in folds)
    rows, guesses = np.concatenate([one[0].test for one in folds]), np.concatenate([one[2] for one in folds]).argmax(1)
    assert sorted(rows) == list(range(60))
    assert scores["test_macro_f1"] == pytest.approx(f1_score(corpus.labels()[rows], guesses, average="macro"))
    assert scores == json.loads((tmp_path / "test_results.json").read_text())
    assert scores["test_macro_f1_low"] < scores["test_macro_f1"] <= scores["test_macro_f1_high"]


@pytest.mark.parametrize("split", ["auto", "group-kfold", "group"])
def test_a_fold_trains_on_no_copy_of_what_it_tests_nor_on_a_held_out_group(split):
    plain = synthetic_corpus(120)
    labels = plain.table("articles")["label"].to_pylist()[:80] + [None] * 40
    corpus = changed(plain, title=[None] * 120, text=[f"story {row % 50}" for row in range(120)], label=labels)
    groups, folds = np.array(corpus.articles["group"]), chosen(corpus, split=split).folds
    assert len(folds) > 2
    for fold in folds:
        assert not set(fold.train % 50) & set(fold.test % 50)
        assert split == "auto" or not set(groups[fold.train]) & set(groups[fold.test])


@pytest.mark.parametrize("method", ["kfold", "group-kfold"])
def test_train_cross_validates_on_the_folds_of_make_splits(method):
    corpus = synthetic_corpus(200)
    ours, documented = chosen(corpus, split=method).folds, make_splits(corpus, method)
    assert [fold.test.tolist() for fold in ours] == [fold.test.tolist() for fold in documented]


def test_a_split_that_is_asked_for_or_given_is_kept_and_a_costly_model_says_what_it_did():
    corpus = synthetic_corpus(100)
    assert len(chosen(corpus, test_size=0.3).split.test) == pytest.approx(30, abs=8)
    given = chosen(changed(corpus, split=["train"] * 70 + ["validation"] * 10 + ["test"] * 20))
    assert (given.split.train.max(), given.split.test.min()) == (69, 80)
    assert all(fold.train.max() < 70 and fold.test.max() < 70 for fold in given.folds)
    costly = chosen(corpus, Run(model="org/bert"))
    assert not costly.folds and "held out instead" in costly.describe()
    assert len(chosen(corpus, Run(model="org/bert"), "kfold").folds) == 5


def test_folds_of_a_large_corpus_read_some_of_its_unlabelled_articles(monkeypatch):
    monkeypatch.setattr(evaluation_plan, "MOST_UNLABELLED", 10)
    found = chosen(corpus_for("single_label"))
    assert len(found.split.train) == 90 and "10 of the 30 unlabelled" in found.describe()
    assert {len(fold.train) + len(fold.test) for fold in found.folds} == {70}


def test_a_group_that_gives_the_label_away_is_named_beside_the_score_and_on_the_card(tmp_path):
    plain = synthetic_corpus(80)
    corpus = changed(plain, group=[f"outlet {2 * (row % 4) + label}" for row, label in enumerate(plain.labels())])
    scores = train(corpus, Run("base", training=SHORT), tmp_path / "out", folds=2)
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert "The group alone predicts the label" in scores.summary and "The group alone predicts the label" in card
    assert "group alone" not in train(corpus, Run("tfidf"), tmp_path / "apart", split="group-kfold").summary


@pytest.mark.parametrize("setup", ["auto", "tfidf"])
@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_each_task_is_learned_and_pipeline_agrees_with_predict(task, setup, tmp_path):
    corpus, whole = corpus_for(task), corpus_for(task, labelled=90)
    training = {"max_steps": 25, "disable_tqdm": True} if setup == "auto" else {}
    scores = train(corpus, Run(setup, training=training), tmp_path, folds=2)
    texts, truth = corpus.texts()[60:], whole.labels()[60:]
    rows = list(predict(tmp_path, texts))
    if task == "regression":
        values = np.array([row["target"] for row in rows])
        assert scores["test_r2"] > 0.3 and np.abs(values - truth).mean() < 0.7 * np.abs(truth - truth.mean()).mean()
    else:
        found = [[name in row.get("labels", [row["label"]]) for name in "abc"] for row in rows]
        assert np.mean(found == (truth if truth.ndim == 2 else np.eye(3)[truth])) > 0.85
        assert "calibrated on 60 labels" in scores.summary
    if setup == "auto":
        [piped] = pipeline("text-classification", str(tmp_path), top_k=None)(texts[:1])
        assert {one["label"]: one["score"] for one in piped} == pytest.approx(rows[0]["scores"], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("classes", "problem"), [(1, None), (1, "regression"), (3, "multi_label_classification")])
def test_predict_gives_what_pipeline_gives_for_any_head(tmp_path, classes, problem):
    tiny.classifier(classes=classes, problem_type=problem, initializer_range=1.0).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    [piped], [row] = pipeline("text-classification", str(tmp_path))("w1 w2"), predict(tmp_path, ["w1 w2"])
    assert (row["label"], row["score"]) == (piped["label"], pytest.approx(piped["score"], abs=1e-5))
    with pytest.raises(InputError, match="Leave out --explain"):
        next(predict(tmp_path, ["w1"], explain=True))


def test_predict_opens_a_lora_classifier(tmp_path):
    peft = pytest.importorskip("peft")
    tiny.classifier().base_model.save_pretrained(tmp_path / "base")
    names = dict(enumerate("abc"))
    model = type(tiny.classifier()).from_pretrained(tmp_path / "base", id2label=names)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    tiny.trainer(tmp_path / "run", model, tiny.rows(classes=3)).save_model(str(tmp_path / "out"))
    expected = model.eval()(**tiny.tokenizer()("w1 w2", return_tensors="pt")).logits.softmax(-1)[0].tolist()
    [row] = predict(tmp_path / "out", ["w1 w2"])
    assert row["scores"] == pytest.approx(dict(zip("abc", expected, strict=True)), abs=1e-5)


def test_unes_is_cross_validated_too_and_falls_back_on_the_text(tmp_path):
    corpus = corpus_for("single_label")
    assert train(corpus, Run("unes+text"), tmp_path, folds=2)["test_articles"] == 60
    with_shares, alone = next(predict(tmp_path, corpus)), next(predict(tmp_path, corpus.texts()))
    assert (
        with_shares["label"] == alone["label"] == "abc"[corpus.labels()[0]] and with_shares["score"] != alone["score"]
    )


def test_tfidf_explains_with_the_terms_of_the_text(tmp_path):
    articles = {"id": list(range(20)), "text": [f"{word} story {n}" for n in range(10) for word in ("moon", "tax")]}
    train(Corpus.from_tables(articles | {"label": ["fake", "real"] * 10}), Run("tfidf"), tmp_path)
    [row] = predict(tmp_path, ["a moon story"], explain=True)
    assert row["label"] == "fake" and "moon" in row["words"][0][0] and row["words"][0][1] > 0


@pytest.mark.parametrize("finished", [False, True])
def test_a_kill_during_the_first_checkpoint_leaves_a_way_on(tmp_path, monkeypatch, finished):
    corpus, options, out = synthetic_corpus(40), SHORT | {"save_steps": 1}, tmp_path / "out"

    def killed(*_, **__):
        if not finished:
            (out / "checkpoint-1" / "trainer_state.json").unlink()
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluation_plan, "is_cheap", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunCheckpoints, "on_save", killed)
        train(corpus, Run("base", training=options), out)
    with pytest.raises(InputError, match="Add --resume_from_checkpoint"):
        train(corpus, Run("base", training=options), out)
    train(corpus, Run("base", training=options | {"resume_from_checkpoint": True}), out)
    assert (out / "model.safetensors").exists() and len(list(out.glob("unfinished-*"))) == finished
