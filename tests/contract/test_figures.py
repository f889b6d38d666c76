"""What `train` says of a classifier, what `predict` promises, and when they say nothing."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

from audience_reg import Corpus, InputError, Run, compare, predict, train

TFIDF = Run("tfidf")


def noise(rng, count):
    return [" ".join(f"w{word}" for word in rng.integers(300, size=8)) for _ in range(count)]


def posts(count, scams, seed=0):
    """Articles in the order of their dates, of which an evenly spread share are scams. Most of those say so."""
    rng = np.random.default_rng(seed)
    is_scam = np.arange(count) % round(1 / scams) == 0
    cues = np.where(is_scam & (rng.random(count) < 0.9), " parcel fee", " choir meets")
    return pd.DataFrame(
        {
            "id": [f"a{row}" for row in range(count)],
            "text": np.char.add(noise(rng, count), cues),
            "label": np.where(is_scam, "scam", "fine"),
            "time": pd.date_range("2026-01-01", periods=count, freq="8h"),
        }
    )


def is_promised(model, label, precision):
    try:
        list(predict(model, ["w1"], flag=label, precision=precision))
    except InputError as error:
        assert "vouch for" in str(error)
        return False
    return True


def test_a_precision_just_above_a_flat_curve_is_promised_one_time_in_ten_at_most(tmp_path):
    """Each of 60 labels is a run of its own, and applies to 49% of the articles whatever they say."""
    rng = np.random.default_rng(0)
    names = np.array([f"kind{number}" for number in range(60)])
    labels = [names[rng.random(60) < 0.49].tolist() for _ in range(400)]
    articles = {"id": list(map(str, range(400))), "text": noise(rng, 400), "labels": labels}
    train(Corpus.from_tables(articles), Run("tfidf"), tmp_path, test_size=0.6)
    assert sum(is_promised(tmp_path, name, 0.5) for name in names) <= stats.binom.ppf(0.95, 60, 0.1)
    assert all(is_promised(tmp_path, name, 0.3) for name in names[:10])


def test_labels_from_one_period_give_no_promise_and_the_same_number_from_all_do(tmp_path):
    articles = posts(500, scams=0.2)
    for name, known in {"all": articles.index % 4 == 0, "early": articles.index < 125}.items():
        train(articles.assign(label=articles["label"].where(known)), TFIDF, tmp_path / name)
    assert is_promised(tmp_path / "all", "scam", 0.6)
    with pytest.raises(InputError, match="such as one period"):
        list(predict(tmp_path / "early", ["w1"], flag="scam", precision=0.6))


def test_the_thresholds_of_release_0_5_1_still_flag(tmp_path):
    train(posts(200, scams=0.2), TFIDF, tmp_path)
    stored = Path(shutil.copy(Path(__file__).parent / "stored_thresholds" / "thresholds.json", tmp_path))
    threshold = min(cut for cut, least in json.loads(stored.read_text())["labels"]["scam"] if least >= 0.7)
    lines = list(predict(tmp_path, posts(50, scams=0.2, seed=1)["text"].tolist(), flag="scam", precision=0.7))
    assert [line["flagged"] for line in lines] == [line["scores"]["scam"] >= threshold for line in lines]
    assert {line["flagged"] for line in lines} == {True, False}


@pytest.mark.parametrize("classes", [2, 3])
def test_a_budget_takes_the_highest_scores_where_they_all_round_to_0_or_1(tmp_path, classes):
    model = tiny.classifier(classes=classes, initializer_range=1.0).eval()
    model.classifier.weight.data *= 100
    model.save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    texts = [f"w{first} w{second}" for first in range(10) for second in range(6)]
    with torch.no_grad():
        logits = model(**tokenizer(texts, return_tensors="pt")).logits.double()
    column = logits.argmax(dim=1).mode().values.item()
    others = [other for other in range(classes) if other != column]
    odds = logits[:, column] - logits[:, others].logsumexp(dim=1)
    assert (odds > 40).sum() > 12

    lines = predict(tmp_path, texts, flag=f"LABEL_{column}", budget=0.1)
    assert {row for row, line in enumerate(lines) if line["flagged"]} == set(odds.topk(6).indices.tolist())


@pytest.mark.parametrize(("count", "options"), [(370, {"split": "time"}), (120, {"test_size": 0.1})])
def test_a_test_that_is_too_small_says_so_once_and_prevalence_comes_from_every_label(tmp_path, count, options):
    articles = posts(count, scams=0.08)
    scores = train(articles, TFIDF, tmp_path, **options)
    [line] = [line for line in scores.summary.splitlines() if "too small" in line]
    assert f"{scores['test_articles']} articles" in line
    assert "--split kfold" in line
    assert not re.search(r"\b[01]\.\d{3}\b", scores.summary)

    scams = int((articles["label"] == "scam").sum())
    found = [scores[f"test_prevalence_scam{end}"] for end in ("", "_low", "_high")]
    assert found == pytest.approx([scams / count, *stats.binomtest(scams, count).proportion_ci()])
    assert f"scam is rare: {scams / count:.1%}" in scores.summary


def test_a_score_whose_interval_spans_everything_is_not_printed_and_the_others_are(tmp_path):
    summary = train(posts(150, scams=0.02), TFIDF, tmp_path, folds=3).summary
    assert "Test macro-F1 " in summary
    assert "too small to give average precision: it has 150 articles, 3 of them scam" in summary


def test_the_calibration_error_of_a_calibrated_model_may_be_0(tmp_path):
    """One word sets each article's chance, and 2,000 labels teach those chances almost exactly."""
    rng = np.random.default_rng(0)
    kinds = rng.integers(5, size=2000)
    texts = [f"kind{kind} kind{kind} only{row}" for row, kind in enumerate(kinds)]
    lows = []
    for run in range(4):
        labels = np.where(rng.random(2000) < 0.55 + 0.1 * kinds, "yes", "no")
        articles = pd.DataFrame({"id": range(2000), "text": texts, "label": labels})
        lows.append(train(articles, TFIDF, tmp_path / str(run), test_size=0.2, validation_size=0.3)["test_ece_low"])
    assert lows == [0] * 4


def test_escape_bytes_in_a_corpus_are_written_out_in_the_report(tmp_path):
    articles = posts(40, scams=0.5)
    articles = articles.assign(
        text="\x1b]0;title\x07\x9b2J " + articles["text"],
        label=articles["label"] + "\x1b[31m",
        source=["north\x1b[0m\u202e", "south"] * 10 + ["south"] * 20,
    )
    compare(articles, [], output_dir=tmp_path, seeds=1, test_size=0.5, training={"max_steps": 1})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", page)
    assert r"scam\x1b[31m" in page
