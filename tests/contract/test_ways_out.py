"""What is trained is what is scored, saved and served: each kind of model, for each task, by every way out."""

import json
import random
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from scipy.special import expit, softmax
from sklearn import metrics
from tokenizers import Tokenizer, processors
from transformers import AutoModelForSequenceClassification, pipeline

from audience_reg import AudienceTrainer, Corpus, Run, decide, export, predict, train
from audience_reg.models import build_classifier

ONE, SEVERAL, NUMBER = TASKS = ("single_label_classification", "multi_label_classification", "regression")
NAMES = {ONE: ["a", "b", "c"], SEVERAL: ["a", "b"], NUMBER: ["target"]}
LABELS = {ONE: [0, 1, 2], SEVERAL: [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]], NUMBER: [10.0, 20.0, 40.0]}
OURS = {
    "ngrams": {},
    "cnn": {"embedding_size": 8, "feature_maps": 4},
    "han": {"embedding_size": 8, "gru_size": 4, "max_sentences": 3, "max_words": 8},
}
ADAPTERS = ["lora-two-adapters", "lora-new-pad-token", "lora-deberta"]
KINDS = [*OURS, "bert-pairs", "decoder", *ADAPTERS]
# Exporting is slow, so these meet each kind and each task, but not each pair of them.
EXPORTED = [("ngrams", ONE), ("cnn", SEVERAL), ("han", NUMBER), ("bert-pairs", ONE), ("decoder", SEVERAL)]
EXPORTED += [("lora-new-pad-token", NUMBER)]


def every_case(kinds):
    return pytest.mark.parametrize(("kind", "task"), [(kind, task) for kind in kinds for task in TASKS])


def article(number, length):
    """A class, of which the last is rare, and a text that hints at it."""
    rng = random.Random(number)
    kind = [0, 0, 1, 0, 0, 1, 0, 2][number % 8]
    own = tiny.WORDS[10 * kind : 10 * kind + 10]
    return kind, " ".join(rng.choice(own if rng.random() < 0.5 else tiny.WORDS) for _ in range(length))


def shares(count):
    log = [
        (f"a{number}", f"u{article(number, 0)[0]}-{(number + user) % 5}") for number in range(count) for user in (0, 1)
    ]
    return pd.DataFrame(log, columns=["article_id", "user_id"])


NEW = [article(number, 1 + number % 12)[1] for number in range(200, 240)]
NEW += ["w1 [LINK] w2 [LINK]", "w1 <pad> [SEP] w2. Unknown words!", "zebra", " ".join(tiny.WORDS * 3)]


def pretrained(family, folder, task, **settings):
    """As from the Hub: a backbone whose head is new."""
    tiny.classifier(family, initializer_range=0.3, **settings).base_model.save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(
        folder, id2label=dict(enumerate(NAMES[task])), problem_type=task
    )


def decoder_tokenizer():
    """Like GPT-2's, it adds no token to a text and has none for padding."""
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.pad_token = None
    return tokenizer


def untrained(kind, task, texts, folder):
    torch.manual_seed(0)
    if kind in OURS:
        return build_classifier(kind, texts, NAMES[task], problem_type=task, **OURS[kind])
    if kind in ("decoder", "lora-new-pad-token"):
        model = pretrained("gpt2", folder, task, pad_token_id=None, n_positions=64)
        tokenizer = decoder_tokenizer()
        tokenizer.add_special_tokens({"pad_token": "[SEP]" if kind == "decoder" else "<new-pad>"})
        model.config.pad_token_id = tokenizer.pad_token_id
    else:
        model = pretrained("deberta-v2" if kind == "lora-deberta" else "bert", folder, task)
        tokenizer = tiny.tokenizer()
    if kind == "bert-pairs":
        tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names  # so that they are saved
        tokenizer.add_tokens(["[LINK]"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if kind in ADAPTERS:
        options = {"task_type": "SEQ_CLS", "init_lora_weights": False, "fan_in_fan_out": kind == "lora-new-pad-token"}
        model = get_peft_model(model, LoraConfig(r=2, **options))
    if kind == "lora-two-adapters":
        model.add_adapter("second", LoraConfig(r=3, **options))
        model.set_adapter("default" if task == ONE else "second")
    return model, tokenizer


@dataclass
class Trained:
    trainer: Any
    folder: Path
    task: str

    def logits(self, *texts):
        rows = Dataset.from_dict(dict(self.trainer.processing_class(*texts, truncation=True)))
        return self.trainer.predict(rows).predictions

    def scores(self, *texts):
        return scores_of(self.logits(*texts), self.task)


def scores_of(logits, task):
    logits = np.asarray(logits, np.float64)
    return {ONE: softmax(logits, axis=1), SEVERAL: expit(logits), NUMBER: logits}[task]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains, calibrates and saves a case when it is first asked for."""

    @cache
    def case(kind, task):
        folder = tmp_path_factory.mktemp(kind)
        classes, texts = zip(*(article(number, 12) for number in range(120)), strict=True)
        model, tokenizer = untrained(kind, task, texts[:96], folder / "base")
        pairs = [[f"[LINK] {text[:8]}" for text in texts]] if kind == "bert-pairs" else []
        labels = [None if 32 <= number < 96 else LABELS[task][one] for number, one in enumerate(classes)]
        ids = [f"a{number}" for number in range(120)]
        rows = Dataset.from_dict({"id": ids, "text": texts, "labels": labels, **tokenizer(list(texts), *pairs)})
        held_out = rows.select(range(96, 120))
        settings = {"optim": "adamw_torch", "learning_rate": 0.02 if kind in OURS else 0.002, "max_steps": 4}
        settings |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 64}
        args = tiny.arguments(folder / "saved", per_device_train_batch_size=32, **settings)
        options = {"processing_class": tokenizer, "shares": shares(96), "quiet": True}
        trainer = AudienceTrainer(model, args, None, rows.select(range(96)), held_out, **options)
        trainer.train()
        if task != NUMBER and kind not in ("han", "lora-deberta"):  # those are left as training ends
            trainer.calibrate(held_out)
        trainer.save_model()
        trainer.create_model_card()
        return Trained(trainer, folder / "saved", task)

    return case


def assert_same(scores, expected):
    assert np.ptp(expected, axis=0).max() > 2e-3, "a model that gives all texts one score agrees with anything"
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=1e-5)


def predicted(folder, texts, task):
    """The scores of `predict`, and its decisions in the form that labels have."""
    lines = list(predict(folder, texts))
    names = NAMES[task]
    read = {
        ONE: lambda line: names.index(line["label"]),
        SEVERAL: lambda line: [int(name in line["labels"]) for name in names],
        NUMBER: lambda line: line["target"],
    }[task]
    scores = [[line["scores"][name] for name in names] for line in lines]
    return np.array(scores), np.array([read(line) for line in lines])


def piped(classify, texts, task):
    answers = classify(texts, truncation=True, top_k=None, batch_size=4 + len(texts) // 4)
    return [[{one["label"]: one["score"] for one in answer}[name] for name in NAMES[task]] for answer in answers]


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def on_card(card, name):
    """The first number in the row of a table that has this name."""
    return float(re.search(rf"^\| {name} \| (\S+)", card, re.MULTILINE)[1])


def decided_by_card(card, scores, task):
    numbers = [on_card(card, name) for name in NAMES[task]]
    return (scores * numbers).argmax(1) if task == ONE else scores > numbers


@every_case(KINDS)
def test_predict_gives_the_trainers_scores_and_decides_as_the_card_says(trained, kind, task):
    case = trained(kind, task)
    logits = case.logits(NEW)
    scores, decisions = predicted(case.folder, NEW, task)
    assert_same(scores, scores_of(logits, task))
    np.testing.assert_allclose(decisions, decide(logits, case.trainer.model.config), atol=1e-4, rtol=1e-5)
    if task != NUMBER:
        np.testing.assert_array_equal(decisions, decided_by_card(card_of(case.folder), scores, task))


@pytest.mark.parametrize("task", [ONE, SEVERAL])
def test_the_decision_favours_rare_classes(trained, task):
    scores, decisions = predicted(trained("han", task).folder, NEW, task)
    if task == ONE:
        assert (decisions == 2).sum() > (scores.argmax(1) == 2).sum()
    else:
        assert decisions[:, 1].sum() > (scores[:, 1] > 0.5).sum()


@every_case(KINDS)
def test_the_pipeline_of_the_cards_example_gives_the_trainers_scores(trained, kind, task, monkeypatch):
    case = trained(kind, task)
    monkeypatch.chdir(case.folder.parent)
    code = card_of(case.folder).split("```python")[1].split("```")[0]
    example = {}
    exec(code.replace(", trust_remote_code=True", ""), example)  # remote code would replace our registered classes
    assert_same(piped(example["classify"], NEW[-12:], task), case.scores(NEW[-12:]))


@every_case(KINDS)
def test_the_cards_loss_is_that_of_the_saved_model(trained, kind, task):
    case = trained(kind, task)
    assert on_card(card_of(case.folder), "eval_loss") == pytest.approx(case.trainer.evaluate()["eval_loss"], rel=1e-3)


def test_the_card_gives_the_latest_evaluation_of_the_weights_that_were_kept(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    every_step = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    rows = Dataset.from_list(tiny.rows())
    trainer = tiny.train(tmp_path, extra={"eval_dataset": rows}, **best, **every_step)
    trainer.create_model_card()
    assert trainer.state.best_global_step < 3
    assert on_card(card_of(tmp_path), "eval_loss") == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-3)
    other = trainer.evaluate(rows.select([0]))["eval_loss"]
    trainer.create_model_card()
    assert on_card(card_of(tmp_path), "eval_loss") == pytest.approx(other, rel=1e-3)


def served(folder, texts, inputs=("input_ids", "attention_mask")):
    """The logits of an export, by onnxruntime and tokenizers alone."""
    import onnxruntime

    encodings = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batch = {name: np.array([getattr(one, fields[name]) for one in encodings], np.int64) for name in inputs}
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, batch)[0]


@pytest.mark.parametrize(("kind", "task"), EXPORTED)
def test_the_onnx_export_gives_the_trainers_scores_and_the_decisions_of_predict(trained, kind, task, tmp_path):
    pytest.importorskip("onnxruntime")
    if kind == "han" and torch.__version__ < "2.13":
        pytest.skip("earlier releases fix a GRU's batch size")
    case = trained(kind, task)
    export(case.folder, tmp_path)
    assert_same(scores_of(served(tmp_path, NEW), task), case.scores(NEW))

    config = json.loads((tmp_path / "config.json").read_text())
    assert (list(config["id2label"].values()), config["problem_type"]) == (NAMES[task], task)
    for texts in ([""], ["", " ", *NEW]):
        logits = served(tmp_path, texts)
        scores, decisions = predicted(case.folder, texts, task)
        np.testing.assert_allclose(scores_of(logits, task), scores, atol=1e-4, rtol=1e-5)
        if task != NUMBER:
            shifted = logits + config["decision_shift"]
            np.testing.assert_array_equal(shifted.argmax(1) if task == ONE else shifted > 0, decisions)

    if kind == "bert-pairs":
        pairs = list(zip(NEW[:20], NEW[20:40], strict=True))
        expected = case.scores(NEW[:20], NEW[20:40])
        assert_same(scores_of(served(tmp_path, pairs, case.trainer.processing_class.model_input_names), task), expected)
        assert not np.allclose(scores_of(served(tmp_path, pairs), task), expected, atol=1e-3)
    for file in tmp_path.iterdir():
        assert b"site-packages" not in file.read_bytes() and str(tmp_path.parent).encode() not in file.read_bytes()


@every_case([*OURS, "bert", "gpt2"])
def test_the_figures_of_train_are_those_of_the_saved_model_on_texts_shorter_than_it_learned_from(kind, task, tmp_path):
    validation = 24 if (kind, task) in [("ngrams", ONE), ("cnn", ONE)] else 104  # too few, so it calibrates on folds
    parts = ["train"] * 48 + ["validation"] * validation + ["test"] * 160
    classes, texts = zip(*(article(n, 4 if part == "test" else 30) for n, part in enumerate(parts)), strict=True)
    column, values = {
        ONE: ("label", "abc"),
        SEVERAL: ("labels", [["a"], ["a"], ["b"]]),
        NUMBER: ("target", LABELS[task]),
    }[task]
    table = {"id": list(range(len(parts))), "text": texts, "split": parts, column: [values[one] for one in classes]}
    if kind not in OURS:
        pretrained(kind, tmp_path / "base", task)
        (tiny.tokenizer() if kind == "bert" else decoder_tokenizer()).save_pretrained(tmp_path / "base")
    training = {"max_steps": 6, "learning_rate": 0.02 if kind in OURS else 0.002, "disable_tqdm": True}
    run = Run("base", kind if kind in OURS else str(tmp_path / "base"), training=training)
    figures = train(Corpus.from_tables(table), run, tmp_path / "saved", folds=2)

    texts = list(texts[-160:])
    truth = np.array([LABELS[task][one] for one in classes[-160:]])
    scores, decisions = predicted(tmp_path / "saved", texts, task)
    unrounded = np.array(piped(pipeline("text-classification", str(tmp_path / "saved")), texts, task))
    assert_same(unrounded, scores)
    card = card_of(tmp_path / "saved")
    if task == NUMBER:
        headline = "r2"
        expected = {"r2": metrics.r2_score(truth, decisions), "mae": metrics.mean_absolute_error(truth, decisions)}
    else:
        headline = "macro_f1"
        table = np.eye(3)[truth] if task == ONE else truth
        expected = {
            "macro_f1": metrics.f1_score(truth, decisions, average="macro"),
            "recall_b": metrics.recall_score(truth, decisions, average=None)[1],
            "average_precision": metrics.average_precision_score(table, unrounded),
        }
        np.testing.assert_array_equal(decisions, decided_by_card(card, unrounded, task))
    assert {name: figures[f"test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert on_card(card, f"test_{headline}") == pytest.approx(expected[headline], abs=1e-3)
    assert f"{figures[f'test_{headline}']:.3f}" in figures.summary.splitlines()[0]


def test_a_calibration_from_folds_does_not_leave_a_barely_trained_model_worse_than_a_constant(tmp_path):
    """Its factor is large, and multiplies the chance difference between the folds' bias and the final model's."""
    classes, texts = zip(*(article(number, 30) for number in range(148)), strict=True)
    labels = [["b" if kind == 2 else "a"] for kind in classes[:48]]
    corpus = Corpus.from_tables({"id": list(range(48)), "text": texts[:48], "labels": labels})
    train(corpus, Run("base", "cnn", training={"max_steps": 10}), tmp_path, split="kfold", folds=2)
    truth = np.array([LABELS[SEVERAL][kind] for kind in classes[48:]])
    assert np.square(predicted(tmp_path, list(texts[48:]), SEVERAL)[0] - truth).mean() < truth.var(0).mean()
