"""`Run(model=function)` takes a model of the caller's, and class descriptions come from a file."""

import json
import math
from functools import partial

import numpy as np
import pytest
import tiny
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from audience_reg import Corpus, InputError, Run, compare, predict, score, train
from audience_reg.data import synthetic_corpus

SHORT = {"max_steps": 3, "disable_tqdm": True}


@pytest.fixture(scope="module")
def corpus():
    rows, shares = tiny.planted(120, labelled=60)
    articles = {
        "id": [row["id"] for row in rows],
        "text": tiny.tokenizer().batch_decode([row["input_ids"] for row in rows], skip_special_tokens=True),
        "label": [{0: "a", 1: "b"}.get(row["labels"]) for row in rows],
    }
    return Corpus.from_tables(articles, shares)


def test_a_lora_model_is_trained_saved_and_scored_as_train_scored_it(corpus, tmp_path):
    tiny.classifier().base_model.save_pretrained(tmp_path / "base")

    def lora():
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        return get_peft_model(model, LoraConfig(r=2, task_type="SEQ_CLS")), tiny.tokenizer()

    scores = train(corpus, Run(model=lora, training=SHORT), tmp_path / "out", split="stratified", test_size=0.3)
    assert (tmp_path / "out" / "adapter_config.json").exists()
    assert next(predict(tmp_path / "out", ["w1 w2"]))["scores"].keys() == {"a", "b"}
    again = score(tmp_path / "out", corpus)
    assert again["test_articles"] == scores["test_articles"]
    assert again["test_brier"] == pytest.approx(scores["test_brier"], abs=1e-4)


def test_a_function_that_would_spoil_the_figures_is_refused(corpus, tmp_path):
    kept = tiny.classifier()
    faults = {
        "returned before": lambda: (kept, tiny.tokenizer()),
        "as a pair": tiny.classifier,
        "id2label={0: 'a', 1: 'b'}": lambda: (tiny.classifier(id2label={0: "b", 1: "a"}), tiny.tokenizer()),
        "label_2": lambda: (tiny.classifier(classes=3), tiny.tokenizer()),
    }
    for message, function in faults.items():
        with pytest.raises(InputError, match=message):
            train(corpus, Run(model=function, training=SHORT), tmp_path, split="stratified")


def test_descriptions_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "classes.csv"
    path.write_text("Label;Description\r\nFake ;Made up, to mislead\r\n;\r\nreal;\r\n", encoding="utf-16")
    assert Run(class_descriptions=path).class_descriptions == {"fake": "Made up, to mislead", "real": "real"}
    for text, message in [("label,description\na,x\nA,y\n", "two descriptions"), ("label,text\na,x\n", "It needs")]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            Run(class_descriptions=path)


def test_a_described_class_without_a_label_is_one_of_the_models(tmp_path):
    run = Run(labels=20, class_descriptions={"Satire": "A joke that looks like news"})
    train(synthetic_corpus(120), run, tmp_path, split="stratified")
    assert list(json.loads((tmp_path / "config.json").read_text())["id2label"].values()) == ["fake", "real", "satire"]


def test_a_comparison_has_a_plain_trainer_and_equal_steps_and_notices_another_model(corpus, tmp_path, capsys):
    def make(width):
        model = tiny.classifier(intermediate_size=width)
        return model, tiny.tokenizer()

    options = {"seeds": 1, "split": "stratified", "test_size": 0.3, "report": False, "output_dir": tmp_path}
    training = {"num_train_epochs": 1, "disable_tqdm": True}
    comparison = compare(corpus, "self-training", model=partial(make, 8), training=training, **options)
    assert set(comparison.results["setup"]) == {"base", "tfidf", "self-training", "trainer"}
    assert "trainer" not in comparison.verdicts
    assert np.isfinite(comparison.difference("self-training", "trainer").estimate)
    taken = [run.details["steps"] for arm in comparison.arms if arm.setup != "tfidf" for run in comparison.stored(arm)]
    assert taken == [math.ceil((120 - 18) / 16)] * 3

    for width, reused in ((8, 4), (12, 1)):
        capsys.readouterr()
        compare(corpus, "self-training", model=partial(make, width), training=training, **options)
        assert f"Reusing {reused} of 4 runs" in capsys.readouterr().err
