"""No score comes from an article that the model has in effect seen, and cautions are about what bears on the score."""

import numpy as np
import pytest
from study.invented_runs import pretend_to_train

from audience_reg import Corpus, Run, compare, make_splits, train
from audience_reg.data import audit
from audience_reg.data.near_copies import near_copies

SHORT = {"max_steps": 10, "disable_tqdm": True}


def coin_flips(count, **columns):
    rng = np.random.default_rng(0)
    rows = [
        (" ".join(f"w{word}" for word in rng.integers(5000, size=24)), rng.choice(["a", "b"])) for _ in range(count)
    ]
    return {
        "id": list(range(count)),
        "text": [text for text, _ in rows],
        "label": [str(one) for _, one in rows],
    } | columns


@pytest.mark.parametrize(
    "change",
    ["RT @name{n}: {text}", "{text} https://example.org/{n}", "{text}!{marks} #tag{n}", "so true{n} {text}"],
)
def test_near_copies_stay_in_one_fold_and_are_reported(change):
    plain = coin_flips(40)
    texts = [change.format(text=text, n=n, marks="!" * n) for n in range(4) for text in plain["text"]]
    corpus = Corpus.from_tables({"id": list(range(160)), "text": texts, "label": plain["label"] * 4})
    assert len(set(near_copies(corpus))) == 40
    for fold in make_splits(corpus, "kfold"):
        assert not set(fold.test % 40) & set(fold.train % 40)
    assert [one["count"] for one in audit(corpus)["findings"] if one["kind"] == "near_copies"] == [120]


def test_a_template_that_fills_the_corpus_is_no_group_of_copies():
    form = "this is the weekly notice that the council sends to every household about its plans for {}"
    table = {"id": list(range(60)), "text": [form.format(n) for n in range(60)], "label": ["a", "b"] * 30}
    assert len(set(near_copies(Corpus.from_tables(table)))) == 60


def test_training_further_is_scored_only_on_articles_that_the_model_never_saw(tmp_path, monkeypatch):
    def further(count, name, **columns):
        run = Run("base", model=str(tmp_path / "first"), training=SHORT)
        return train(Corpus.from_tables(coin_flips(count, **columns)), run, tmp_path / name, folds=2)

    train(Corpus.from_tables(coin_flips(60)), Run("base", training=SHORT), tmp_path / "first", folds=2)
    scores = further(90, "second")
    assert scores["test_articles"] == 30 and scores["test_macro_f1"] < 0.75
    assert further(63, "third")["test_macro_f1"] is None

    pretend_to_train(monkeypatch)
    options = {"model": str(tmp_path / "first"), "output_dir": tmp_path / "study", "report": False}
    assert sorted(compare(Corpus.from_tables(coin_flips(90)), **options).rows["kfold"]) == list(range(60, 90))

    (tmp_path / "first" / "trained_on.safetensors").unlink()  # as after an upload, or from an earlier release
    scores = further(90, "fourth")
    assert scores["test_macro_f1"] is None and "Caution: the starting model has no record" in scores.summary
    assert further(90, "fifth", split=["train"] * 60 + ["test"] * 30)["test_macro_f1"] is not None


def test_a_stray_label_gets_a_caution_and_an_id_that_no_model_reads_gets_none(tmp_path):
    table = coin_flips(100, label=["a"] * 50 + ["b"] * 49 + ["stray"])
    corpus = Corpus.from_tables(table)
    assert "id" in [one.get("shortcut") for one in audit(corpus)["findings"]]
    [caution] = [line for line in train(corpus, Run("tfidf"), tmp_path).summary.splitlines() if "Caution" in line]
    assert "stray" in caution


def test_a_comparison_holds_no_user_id_and_no_raw_escape(tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    ids = [f"at://did:plc:author{n}/app.bsky.feed.post/1" for n in range(40)]
    table = coin_flips(40, id=ids, label=["a\x1b[2J", "b"] * 20)
    table["text"] = [f"by reader_77 and @somebody {text}" for text in table["text"]]
    corpus = Corpus.from_tables(table, {"article_id": ids, "user_id": ["reader_77"] * 40})
    compare(corpus, output_dir=tmp_path, folds=2)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "by [user] and [user]" in page and "did:plc" not in page and "reader_77" not in page
    assert b"\x1b" not in (tmp_path / "results.csv").read_bytes()
