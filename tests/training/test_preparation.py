"""What the trainer works out before its first step, and what it does to the head after its last."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
from datasets import Dataset
from scipy.sparse import csr_array
from torch.testing import assert_close
from transformers import TrainerCallback

from audience_reg import AudienceTeacher, AudienceTrainer, Corpus, InputError, parallel
from audience_reg.data import synthetic_corpus
from audience_reg.models import build_classifier
from audience_reg.storage.memo import content_hash
from audience_reg.training.hub.model_card import model_card

ROWS, LOG = tiny.planted()
TEXTS = tiny.tokenizer().batch_decode([row["input_ids"] for row in ROWS], skip_special_tokens=True)
LABELS = np.array([-1 if row["labels"] is None else row["labels"] for row in ROWS])


def prepared(folder, data=ROWS, shares=LOG, **settings):
    trainer = tiny.trainer(folder, None, data, {"shares": shares}, **settings)
    trainer.prepare()
    return trainer


def rows_of(corpus, count):
    labels = [int(label) if row < 20 else None for row, label in enumerate(corpus.labels())]
    rows = zip(corpus.articles["id"], corpus.texts(), labels, strict=True)
    return [{"id": id_, "text": text, "labels": label, "input_ids": [2, 3]} for id_, text, label in rows][:count]


def test_a_corpus_gives_all_its_tables_and_only_for_the_training_rows(tmp_path):
    corpus = synthetic_corpus(100)
    rows = rows_of(corpus, 70)
    whole = prepared(tmp_path, rows, corpus).teacher
    assert {"audience", "description", "posts", "comment", "user_vectors"} < set(whole.view_weights)

    shares = corpus.table("shares").to_pandas()
    shares = shares[shares["article_id"].isin([row["id"] for row in rows])]
    cut = Corpus.from_tables(corpus.articles, shares, corpus.users, corpus.posts, corpus.follows)
    np.testing.assert_array_equal(prepared(tmp_path, rows, cut).teacher.probabilities, whole.probabilities)


def test_rows_may_repeat_or_be_unknown_to_the_corpus(tmp_path):
    corpus = synthetic_corpus(60)
    rows = rows_of(corpus, 40)
    sizes = np.diff(corpus.share_offsets)
    trainer = prepared(tmp_path, [*rows, rows[30], {**rows[31], "id": "stranger"}], corpus)
    assert f"{sizes[:40].sum():,} shares of 40 articles" in trainer.audience_summary[0]
    with pytest.raises(InputError, match="The corpus has none of the training rows"):
        prepared(tmp_path, [{**row, "id": "x" + row["id"]} for row in rows], corpus)


def test_unlabelled_rows_without_shares_are_self_trained(tmp_path):
    trainer = prepared(tmp_path, shares=None)
    expected = AudienceTeacher(use_audience=False, seed=42).fit(TEXTS, LABELS)
    np.testing.assert_array_equal(trainer.teacher.probabilities, expected.probabilities)
    assert "self-training" in trainer.audience_summary[1]
    assert trainer.train().metrics["teacher_loss"] > 0


def test_the_weights_in_use_make_the_logged_loss_and_stand_on_the_card(tmp_path):
    trainer = prepared(tmp_path, logging_steps=1, max_steps=1)
    trainer.train()
    weights, logged = trainer.loss_weights, trainer.state.log_history[0]
    terms = [weights[f"{term}_weight"] * logged[f"{term}_loss"] for term in ("prediction", "teacher", "article_user")]
    assert logged["loss"] == pytest.approx(sum(terms), rel=1e-5)
    assert "| `article_user_weight` | 1.5 |" in model_card(trainer).text
    assert prepared(tmp_path, control="shuffled").loss_weights["article_user_weight"] == 0


def test_the_teacher_is_reused_for_the_same_rows_and_not_for_other_texts(tmp_path):
    trainer = prepared(tmp_path, max_steps=1)
    teacher = trainer.teacher
    trainer.train()
    assert trainer.teacher is teacher
    trainer.train_dataset = Dataset.from_list(ROWS).add_column("text", TEXTS[::-1])
    trainer.train()
    assert (trainer.teacher.probabilities != teacher.probabilities).any()


def test_changing_what_the_targets_depend_on_between_two_runs_gives_those_of_a_new_trainer(tmp_path):
    corpus = synthetic_corpus(60)
    posts = corpus.table("posts").to_pandas()
    many = pd.concat([posts] * 120, ignore_index=True).query("user_id in @posts.user_id.unique()[:20]")
    many = many.assign(id=many.index.astype(str), time=None, text=[f"w{n % 7} w{n // 2000}" for n in many.index])
    corpus = Corpus.from_tables(corpus.articles, corpus.shares, posts=many)
    settings = {"max_steps": 1, "user_source": "posts", "article_user_weight": 1, "teacher_weight": 0}

    def spread(trainer):
        return trainer.train().metrics["user_spread"]

    trainer = prepared(tmp_path, rows_of(corpus, 60), corpus, save_strategy="steps", **settings)
    newest = spread(trainer)
    fresh = prepared(tmp_path / "fresh", rows_of(corpus, 60), corpus, post_selection="oldest", **settings)
    oldest = spread(fresh)
    assert newest != oldest
    resumed = tiny.trainer(tmp_path, None, rows_of(corpus, 60), {"shares": corpus}, post_selection="oldest", **settings)
    assert resumed.train(True).metrics["user_spread"] == oldest
    trainer.args.post_selection = "oldest"
    assert spread(trainer) == oldest


@pytest.mark.parametrize("change", ["class names", "model"])
def test_other_class_names_or_another_model_get_a_new_teacher(tmp_path, change):
    trainer = prepared(tmp_path)
    teacher = trainer.teacher
    if change == "model":
        trainer.model = tiny.classifier(seed=1)
    else:
        trainer.model.config.id2label = {0: "w3", 1: "w25"}
    trainer.prepare()
    assert trainer.teacher is not teacher


def test_two_users_who_wrote_the_same_comment_stay_two(tmp_path):
    log = pd.DataFrame({"article_id": ["a0", "a1"], "user_id": ["ann", "bo"], "text": ["wow", "wow"]})
    assert "and 2 comments." in prepared(tmp_path, shares=log).audience_summary[0]


def test_the_latest_users_are_the_earliest_of_a_reversed_log(tmp_path):
    settings = {"max_steps": 2, "audience_size": 1, "teacher_weight": 0, "article_user_weight": 1}
    latest = tiny.train(tmp_path, None, ROWS, {"shares": LOG}, selection="latest", **settings)
    backwards = tiny.train(tmp_path, None, ROWS, {"shares": LOG[::-1]}, **settings)
    assert_close(tiny.weights(latest), tiny.weights(backwards))


@pytest.mark.parametrize("hidden", [False, True])
def test_disable_tqdm_reaches_the_teachers_bars(tmp_path, monkeypatch, hidden):
    seen, bar = set(), parallel.tqdm
    monkeypatch.setattr(
        parallel, "tqdm", lambda *args, **options: seen.add(options["disable"]) or bar(*args, **options)
    )
    prepared(tmp_path, disable_tqdm=hidden)
    assert seen == {True if hidden else None}  # None leaves out a bar that would go to a file


def ngrams_trainer(folder, labels, model=None, problem_type=None, **settings):
    names = ["target"] if problem_type else ["a", "b"]
    built, tokenizer = build_classifier("ngrams", TEXTS, names, problem_type=problem_type)
    rows = Dataset.from_dict({**tokenizer(TEXTS), "labels": labels})
    args = tiny.arguments(folder, article_user_weight=0, **settings)
    return AudienceTrainer(model or built, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)


def test_the_decision_shift_is_in_the_config_and_a_second_train_does_not_add_to_it(tmp_path):
    trainer = ngrams_trainer(tmp_path, [0] * 90 + [1] * 6, learning_rate=0.0, linear_probe=False)
    trainer.train()
    once = trainer.model.config.decision_shift
    trainer.train()
    assert once[1] > once[0] + 0.1 and trainer.model.config.decision_shift == once
    assert not trainer.model.classifier.bias.any()


def test_an_interrupted_regression_is_left_in_the_callers_unit(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = ngrams_trainer(tmp_path, [5000.0 + row % 2 for row in range(96)], problem_type="regression")
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.model.classifier.bias.item() == pytest.approx(5000, abs=5)


def test_a_regression_is_evaluated_and_trained_further_in_the_callers_unit(tmp_path):
    targets = [5000.0 + 1000 * (row % 2) for row in range(96)]
    settings = {"optim": "adamw_torch", "learning_rate": 0.05, "num_train_epochs": 3, "eval_strategy": "epoch"}
    trainer = ngrams_trainer(tmp_path, targets, problem_type="regression", **settings)
    trainer.compute_metrics = lambda result: {"mae": np.abs(result.predictions.ravel() - targets).mean()}
    trainer.train()
    during = [entry["eval_mae"] for entry in trainer.state.log_history if "eval_mae" in entry][-1]
    assert trainer.evaluate()["eval_mae"] == pytest.approx(during, rel=1e-3) and during < 250

    further = ngrams_trainer(tmp_path, targets, trainer.model, "regression", learning_rate=0.0)
    further.compute_metrics = trainer.compute_metrics
    further.train()
    assert further.evaluate()["eval_mae"] == pytest.approx(during, rel=1e-3)


def test_the_memo_reads_all_of_an_argument_and_refuses_what_it_cannot_read():
    long = list(map(str, range(500)))
    assert content_hash(pa.chunked_array([long])) != content_hash(pa.chunked_array([[*long[:250], "x", *long[251:]]]))
    assert content_hash(csr_array(np.eye(3))) != content_hash(csr_array(np.eye(3)[::-1]))
    with pytest.raises(TypeError, match="cannot be hashed"):
        content_hash(object())


def test_the_memo_knows_a_column_again_with_or_without_a_mask_of_nulls():
    masked = pa.array(["a", "b", None]).take([0, 1])
    assert masked.buffers()[0] is not None
    assert content_hash(masked) == content_hash(pa.array(["a", "b"]))
    assert content_hash(pa.array(["a", None, ""])) != content_hash(pa.array(["a", "", None]))
    assert content_hash(pa.array(["a", None])) != content_hash(pa.array(["a", ""]))
