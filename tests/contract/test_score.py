"""`score` measures any saved classifier on labels that it has not seen, and compares two."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from huggingface_hub import ModelCard
from scipy.special import softmax
from sklearn import metrics
from tokenizers import Tokenizer

from audience_reg import InputError, Run, export, predict, score, train
from audience_reg.cli import main

NAMES = {0: "Fine", 1: "Scam"}


def articles(start, stop, noise=0.0, labelled=1.0):
    """Every fifth is a scam, which its words mostly give away. `noise` is the share of labels that are dealt anew."""
    rows = []
    for number in range(start, stop):
        rng = np.random.default_rng(number)
        is_scam = number % 5 == 0
        words = [*rng.choice(tiny.WORDS[:4] if is_scam else tiny.WORDS[4:], 2), *rng.choice(tiny.WORDS, 7)]
        is_scam = rng.random() < 0.2 if rng.random() < noise else is_scam
        label = ["fine", "scam"][int(is_scam)] if rng.random() < labelled else None
        rows.append({"id": f"a{number}", "text": " ".join(words), "label": label})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A good classifier from the first 200 articles, and a poor one from the first 100."""
    folder = tmp_path_factory.mktemp("models")
    train(articles(0, 200), Run("base"), folder / "good", split="stratified")
    train(articles(0, 100, noise=1), Run("tfidf"), folder / "poor", split="kfold", folds=2)
    return folder


def trained_in_python(folder, columns, **settings):
    table = articles(0, 100, labelled=0.6)
    table["labels"] = table["label"].map({"fine": 0, "scam": 1}).fillna(-1).astype(int)
    table["input_ids"] = tiny.tokenizer()(table["text"].tolist(), truncation=True, max_length=9)["input_ids"]
    model = tiny.classifier(id2label=NAMES)
    return tiny.train(folder, model, table[["labels", "input_ids", *columns]], **settings)


def test_the_figures_are_those_of_predict_on_the_articles_that_the_model_has_not_seen(models):
    new = articles(200, 500)
    scores = score(models / "poor", pd.concat([articles(0, 100), new]), flag="scam", budget=0.1)
    lines = pd.DataFrame(predict(models / "poor", new, flag="scam", budget=0.1))
    is_scam = new["label"] == "scam"
    expected = {
        "articles": 300,
        "macro_f1": metrics.f1_score(new["label"], lines["label"], average="macro"),
        "average_precision": metrics.average_precision_score(is_scam, lines["scores"].str["scam"]),
        "precision": metrics.precision_score(is_scam, lines["flagged"]),
        "recall": metrics.recall_score(is_scam, lines["flagged"]),
    }
    assert {name: scores[f"test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert json.loads((models / "poor" / "test_results.json").read_text()).keys() <= scores.keys()
    assert "taken as unseen" not in scores.summary


def test_the_better_model_is_kept_whichever_is_named_first(models):
    good, poor = models / "good", models / "poor"
    data = articles(200, 500)
    options = {"flag": "scam", "budget": 0.1}
    scores = score(good, data, against=poor, **options)
    other_way = score(poor, data, against=good, **options)
    for metric in ("average_precision", "macro_f1", "precision", "recall"):
        assert scores[f"gain_{metric}"] == pytest.approx(scores[f"test_{metric}"] - other_way[f"test_{metric}"])
        assert scores[f"gain_{metric}_low"] == pytest.approx(-other_way[f"gain_{metric}_high"])
        assert scores[f"gain_{metric}_low"] > 0
    assert f"Keep {good}:" in scores.summary and f"Keep {good}:" in other_way.summary


def test_a_model_against_itself_gains_nothing_with_no_width(models, capsys, tmp_path):
    articles(200, 300).to_csv(tmp_path / "new.csv", index=False)
    model = str(models / "good")
    main(["score", model, str(tmp_path / "new.csv"), "--against", model, "--flag", "scam", "--budget", "0.2", "--json"])
    printed = capsys.readouterr()
    gains = {name: value for name, value in json.loads(printed.out).items() if name.startswith("gain_")}
    assert "gain_precision_low" in gains and set(gains.values()) == {0}
    assert "Keep either" in printed.err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (articles(0, 100), {}, "has seen every labelled article"),
        (articles(200, 230, labelled=0), {}, "no labels to score on"),
        (articles(200, 230).replace("scam", "fraud"), {}, 'has the label "fraud"'),
        (articles(200, 230).drop(columns="label").assign(target=np.arange(30) / 4), {}, "gives an article one class"),
        (articles(200, 230), {"flag": "spam"}, 'no label "spam"'),
        (articles(200, 230), {"budget": 0.1}, "--flag"),
    ],
)
def test_what_cannot_be_scored_is_refused(models, data, options, message):
    with pytest.raises(InputError, match=message):
        score(models / "poor", data, **options)


def test_without_a_record_the_articles_are_taken_as_unseen_and_it_says_so(models, tmp_path):
    shutil.copytree(models / "poor", tmp_path / "copy", ignore=shutil.ignore_patterns("trained_on*"))
    scores = score(tmp_path / "copy", articles(0, 100))
    assert scores["test_articles"] == 100 and "taken as unseen" in scores.summary


def test_saving_replaces_the_results_on_the_card_and_nothing_else(models, tmp_path):
    folder = shutil.copytree(models / "good", tmp_path / "copy")
    before = ModelCard.load(folder / "README.md").text
    for stop in (300, 500):
        scores = score(folder, articles(200, stop), save=True)
    card = ModelCard.load(folder / "README.md")
    assert json.loads((folder / "test_results.json").read_text()) == scores
    assert card.text.count("## Results") == 1 and "tested on 300 labelled" in card.text
    assert card.text.split("## Results")[0] == before.split("## Results")[0]
    assert card.text.split("## Limits")[1] == before.split("## Limits")[1]
    on_card = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert on_card["test_macro_f1"] == round(scores["test_macro_f1"], 4)

    own = "---\nlicense: mit\n---\n# Mine\n\n## Results\n\nMy own.\n"
    (folder / "README.md").write_text(own)
    score(folder, articles(200, 300), save=True)
    assert (folder / "README.md").read_text().startswith(own)


def test_saved_thresholds_keep_their_promise(models, tmp_path):
    folder = shutil.copytree(models / "good", tmp_path / "copy", ignore=shutil.ignore_patterns("thresholds.json"))
    later = articles(600, 1100)
    with pytest.raises(InputError, match="No precision can be promised"):
        next(predict(folder, later, flag="scam", precision=0.7))
    score(folder, articles(200, 600), save=True)
    flagged = [line["flagged"] for line in predict(folder, later, flag="scam", precision=0.7)]
    assert sum(flagged) > 30 and (later["label"][flagged] == "scam").mean() >= 0.7


@pytest.mark.parametrize("columns", [["text"], []])
def test_a_model_from_python_is_not_scored_on_its_rows_even_the_unlabelled_ones(tmp_path, columns):
    trained_in_python(tmp_path / "run", columns).save_model(tmp_path / "model")
    scores = score(tmp_path / "model", articles(0, 160))
    assert scores["test_articles"] == 60 and "taken as unseen" not in scores.summary
    assert scores["test_recall_Scam"] is not None
    as_numbers = articles(0, 160).replace({"fine": "0", "scam": "1"})
    assert score(tmp_path / "model", as_numbers) == scores


def test_new_weights_lose_the_thresholds_of_the_old_and_calibration_is_not_its_own_test(tmp_path):
    trainer = trained_in_python(tmp_path / "run", ["text"])
    held_out = articles(100, 200)
    trainer.save_model(tmp_path / "model")
    assert score(tmp_path / "model", held_out, save=True)["test_brier"] > 0
    trainer.save_model(tmp_path / "model")
    assert (tmp_path / "model" / "thresholds.json").exists()

    tokens = tiny.tokenizer()(held_out["text"].tolist())["input_ids"]
    trainer.calibrate(held_out.assign(input_ids=tokens, label=(held_out["label"] == "scam").astype(int)))
    trainer.save_model(tmp_path / "model")
    assert not (tmp_path / "model" / "thresholds.json").exists()
    scores = score(tmp_path / "model", held_out)
    assert scores["test_articles"] == 100 and scores["test_auc"] and scores["test_brier"] is None


def test_an_export_decides_and_flags_as_predict_does(models, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = shutil.copytree(models / "good", tmp_path / "copy")
    score(folder, articles(200, 500), save=True)
    export(folder, tmp_path / "served")
    new = articles(600, 800)
    encodings = Tokenizer.from_file(str(tmp_path / "served" / "tokenizer.json")).encode_batch(new["text"].tolist())
    inputs = {"input_ids": [one.ids for one in encodings], "attention_mask": [one.attention_mask for one in encodings]}
    session = onnxruntime.InferenceSession(tmp_path / "served" / "model.onnx")
    logits, decisions = session.run(["logits", "decisions"], {name: np.int64(rows) for name, rows in inputs.items()})

    lines = pd.DataFrame(predict(folder, new, flag="scam", precision=0.7))
    assert decisions.tolist() == (lines["label"] == "scam").tolist() != logits.argmax(axis=1).tolist()
    promises = json.loads((tmp_path / "served" / "thresholds.json").read_text())["labels"]["scam"]
    threshold = next(cut for cut, precision in promises if precision >= 0.7)
    assert (softmax(logits, axis=1)[:, 1] >= threshold).tolist() == lines["flagged"].tolist()


def test_several_labels_and_a_number_are_scored_and_compared_too(tmp_path):
    table = articles(0, 260)
    first = table["text"].str.contains(r"\bw1\b")
    is_scam = table.pop("label") == "scam"
    lists = [["scam"] * one + ["first"] * other for one, other in zip(is_scam, first, strict=True)]
    for name, data in (("lists", table.assign(labels=lists)), ("number", table.assign(target=is_scam + first / 2))):
        train(data[:120], Run("tfidf"), tmp_path / name, split="stratified")
        new = data[120:]
        scores = score(tmp_path / name, new, against=tmp_path / name, save=True)
        lines = pd.DataFrame(predict(tmp_path / name, new[["id", "text"]]))
        if name == "number":
            assert scores["test_r2"] == pytest.approx(metrics.r2_score(new["target"], lines["target"]))
        else:
            found = ["scam" in labels for labels in lines["labels"]]
            assert scores["test_f1_scam"] == pytest.approx(metrics.f1_score(is_scam[120:], found))
        assert "Keep either" in scores.summary
