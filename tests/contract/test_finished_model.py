"""What is trained is what is scored, saved and served: calibration, decisions, and the figures of `train`."""

import json

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from scipy.special import softmax
from sklearn.metrics import f1_score, log_loss, recall_score
from transformers import AutoConfig, AutoModelForSequenceClassification, BertConfig, pipeline

from audience_reg import Corpus, InputError, Run, decide, predict, train

QUIET = {"disable_tqdm": True}


def text_of(is_fake, words, rng, signal=0.25):
    """One word in four tells the class."""
    own = "f" if is_fake else "r"
    return " ".join(
        f"{own}{rng.integers(12)}x" if rng.random() < signal else f"n{rng.integers(60)}x" for _ in range(words)
    )


def articles(is_fake, words, seed=0, **options):
    rng = np.random.default_rng(seed)
    return {
        "id": [f"a{number}" for number in range(len(is_fake))],
        "text": [text_of(one, count, rng, **options) for one, count in zip(is_fake, words, strict=True)],
        "label": ["fake" if one else "real" for one in is_fake],
    }


@pytest.fixture(scope="module")
def tested_on_short_texts(tmp_path_factory):
    """A model that trained on texts of 60 words, its figures, and the texts of 6 words that gave them."""
    folder = tmp_path_factory.mktemp("short")
    table = articles(np.arange(300) % 5 == 0, [60] * 200 + [6] * 100)
    table["split"] = ["train"] * 160 + ["validation"] * 40 + ["test"] * 100
    scores = train(Corpus.from_tables(table), Run("base", training=QUIET), folder, folds=2)
    return folder, scores, table["text"][200:], table["label"][200:]


def test_the_figures_of_train_are_those_of_predict_on_texts_far_shorter_than_it_trained_on(tested_on_short_texts):
    folder, scores, texts, labels = tested_on_short_texts
    lines = list(predict(folder, texts))
    decided = [line["label"] for line in lines]
    assert scores["test_recall_fake"] == pytest.approx(recall_score(labels, decided, pos_label="fake"))
    assert scores["test_macro_f1"] == pytest.approx(f1_score(labels, decided, average="macro"))
    stored = json.loads((folder / "thresholds.json").read_text())["labels"]["fake"]
    given = np.array([line["scores"]["fake"] for line in lines])
    assert all(np.abs(given - threshold).min() < 1e-5 for threshold, _ in stored)


def test_decide_gives_the_label_of_predict(tested_on_short_texts):
    folder, _, texts, _ = tested_on_short_texts
    config = AutoConfig.from_pretrained(folder)
    answers = pipeline("text-classification", str(folder), device="cpu")(texts, top_k=None, function_to_apply="none")
    logits = [[{one["label"]: one["score"] for one in row}[name] for name in config.label2id] for row in answers]
    decided = decide(torch.tensor(logits, requires_grad=True), config)
    assert [config.id2label[number] for number in decided] == [line["label"] for line in predict(folder, texts)]
    assert (decided != np.argmax(logits, axis=1)).any()


def test_decide_gives_each_task_the_form_of_its_labels():
    several = BertConfig(problem_type="multi_label_classification", decision_shift=[0, 2])
    assert decide([[1, -1], [-1, -3]], several).tolist() == [[1, 1], [0, 0]]
    assert decide([[2001.5]], BertConfig(problem_type="regression", num_labels=1)).tolist() == [2001.5]
    assert decide([[900, 901]], BertConfig()).tolist() == [1]


def test_shrinking_short_texts_is_left_out_where_it_harms_the_validation_articles(tmp_path):
    table = articles(np.arange(400) % 5 == 0, [100] * 100 + [4] * 300, signal=0.9)
    table["split"] = ["train"] * 100 + ["validation"] * 200 + ["test"] * 100
    assert train(Corpus.from_tables(table), Run("base", training=QUIET), tmp_path)["test_brier"] < 0.02


@pytest.mark.parametrize("setup", ["base", "tfidf"])
def test_the_words_of_a_flagged_article_argue_for_the_flag(setup, tested_on_short_texts, tmp_path):
    folder = tested_on_short_texts[0]
    if setup == "tfidf":
        folder = tmp_path
        train(Corpus.from_tables(articles(np.arange(60) % 3 == 0, [30] * 60)), Run(setup), folder, folds=2)
    texts = ["f1x r1x r2x r3x r4x r5x r6x"]
    [plain] = predict(folder, texts, explain=True)
    [flagged] = predict(folder, texts, explain=True, flag="Fake", budget=1)
    assert flagged["flagged"] and flagged["label"] == "real"
    assert flagged["words"][0][0] == "f1x" and plain["words"][0][0].startswith("r")


def test_a_saved_model_that_trains_on_a_grown_corpus_is_scored_and_calibrated_for_all_of_it(tmp_path):
    """The old labels were picked half and half, and the new ones at random. So weights for both suit neither."""
    is_fake = np.r_[np.arange(60) % 2 == 0, np.arange(540) % 10 == 0]
    table = articles(is_fake, [20] * 600, signal=0.15)
    table["label"] = [label if row < 60 or row >= 500 else None for row, label in enumerate(table["label"])]
    old = Corpus.from_tables({name: column[:300] for name, column in table.items()})
    short = QUIET | {"max_steps": 10}
    train(old, Run("base", training=short), tmp_path / "old", folds=2)
    run = Run("base", str(tmp_path / "old"), training=short)
    scores = train(Corpus.from_tables(table), run, tmp_path / "new", folds=2)
    assert scores["test_articles"] == 100
    assert scores["test_prevalence_fake"] == pytest.approx(is_fake.mean(), abs=0.04)
    said = [line["scores"]["fake"] for line in predict(tmp_path / "new", table["text"][60:500])]
    assert np.mean(said) == pytest.approx(0.1, abs=0.035)


def test_a_saved_model_gets_a_new_head_for_other_classes(tested_on_short_texts, tmp_path):
    table = articles(np.arange(30) % 2 == 0, [10] * 30, seed=1) | {"label": ["x", "y", "z"] * 10}
    run = Run("base", str(tested_on_short_texts[0]), training=QUIET | {"max_steps": 2})
    train(Corpus.from_tables(table), run, tmp_path, split="stratified")
    assert list(next(predict(tmp_path, [""]))["scores"]) == ["x", "y", "z"]


def calibrating(folder, model):
    return tiny.trainer(folder, model, tiny.rows(8), per_device_eval_batch_size=500)


def logits_of(trainer, rows):
    return trainer.predict(Dataset.from_list(rows).select_columns(["input_ids"])).predictions.astype(float)


def rows_for(trainer, chances_of, count=300):
    """Rows whose label is 1 with the chance that a function gives for the model's standardised log-odds."""
    rows = [{"input_ids": row["input_ids"]} for row in tiny.rows(count)]
    odds = np.diff(logits_of(trainer, rows))[:, 0]
    chances = chances_of((odds - odds.mean()) / odds.std())
    labels = (np.random.default_rng(0).random(count) < chances).astype(int)
    return [row | {"labels": int(label)} for row, label in zip(rows, labels, strict=True)], labels


def test_calibrate_gives_a_rare_class_its_share_and_keeps_the_decisions(tmp_path):
    trainer = calibrating(tmp_path, tiny.classifier())
    trainer.train()
    rows = [row | {"labels": int(number < 6)} for number, row in enumerate(tiny.rows(60))]
    before = decide(logits_of(trainer, rows), trainer.model.config)
    trainer.calibrate(Dataset.from_list(rows))
    after = logits_of(trainer, rows)
    assert softmax(after, axis=1)[:, 1].mean() == pytest.approx(0.1, abs=0.01)
    assert (decide(after, trainer.model.config) == before).all()
    with pytest.raises(InputError, match="needs 10 labelled rows"):
        trainer.calibrate(Dataset.from_list(rows[:5]))


@pytest.mark.parametrize("spread", [30, 3000])
def test_huge_logits_are_calibrated_and_flagged_by_their_order(spread, tmp_path):
    model = tiny.classifier(initializer_range=0.5)
    trainer = calibrating(tmp_path, model)
    rows, labels = rows_for(trainer, lambda odds: 1 / (1 + np.exp(-2 * odds)))
    model.classifier.weight.data *= spread / np.diff(logits_of(trainer, rows)).std()
    trainer.save_model(tmp_path / "huge")
    texts = [tiny.tokenizer().decode(row["input_ids"], skip_special_tokens=True) for row in rows]
    flagged = np.array([line["flagged"] for line in predict(tmp_path / "huge", texts, flag="LABEL_1", budget=0.05)])
    odds = np.diff(logits_of(trainer, rows))[:, 0]
    assert odds[flagged].min() >= odds[~flagged].max() - 1e-3 * spread

    trainer.calibrate(Dataset.from_list(rows))
    scores = softmax(logits_of(trainer, rows), axis=1)
    assert scores.min() > 1e-5 and log_loss(labels, scores) < 0.55


@pytest.mark.parametrize("is_rare", [True, False])
def test_a_decoder_without_a_bias_gets_better_and_no_further_from_the_shares(is_rare, tmp_path):
    model = tiny.classifier("gpt2", initializer_range=0.5)
    model.transformer.ln_f.weight.data[0] = 0  # a constant feature, which stands in for a bias
    model.transformer.ln_f.bias.data[0] = 1
    trainer = calibrating(tmp_path, model)
    rows, labels = rows_for(trainer, lambda odds: 0.07 if is_rare else 1 / (1 + np.exp(-odds)))
    model.score.weight.data *= 3 / np.diff(logits_of(trainer, rows)).std()
    model.score.weight.data[0, 0] += np.diff(logits_of(trainer, rows)).mean() + 6 * is_rare
    before = softmax(logits_of(trainer, rows), axis=1)[:, 1]
    trainer.calibrate(Dataset.from_list(rows))
    after = softmax(logits_of(trainer, rows), axis=1)[:, 1]
    assert abs(after.mean() - labels.mean()) <= max(abs(before.mean() - labels.mean()), labels.std() / 300**0.5)
    assert log_loss(labels, after) <= log_loss(labels, before) - 0.05


def test_calibrate_edits_the_head_of_the_active_adapter(tmp_path):
    lora = {"task_type": "SEQ_CLS", "r": 2, "target_modules": ["query"]}
    model = get_peft_model(tiny.classifier(), LoraConfig(**lora), "first")
    model.add_adapter("second", LoraConfig(**lora))
    model.set_adapter("first")
    others = {name: weight.clone() for name, weight in model.named_parameters() if "first" not in name}
    trainer = calibrating(tmp_path, model)
    rows = [row | {"labels": int(number < 6)} for number, row in enumerate(tiny.rows(60))]
    trainer.calibrate(Dataset.from_list(rows))
    assert softmax(logits_of(trainer, rows), axis=1)[:, 1].mean() == pytest.approx(0.1, abs=0.01)
    assert all(torch.equal(weight, model.get_parameter(name)) for name, weight in others.items())


def test_calibrate_weights_rows_by_their_chance_in_sample(tmp_path):
    trainer = calibrating(tmp_path, tiny.classifier())
    rows = [row | {"labels": int(number < 20)} for number, row in enumerate(tiny.rows(80))]
    drawn = [row | {"sample_chance": 0.5 if row["labels"] else 0.1} for row in rows]
    picked_by_hand = [row | {"sample_chance": None} for row in rows[:20]]
    trainer.calibrate(Dataset.from_list(drawn + picked_by_hand))
    assert softmax(logits_of(trainer, rows), axis=1)[:, 1].mean() == pytest.approx(40 / 640, abs=0.01)
    with pytest.raises(InputError, match="sample_chance"):
        trainer.calibrate(Dataset.from_list([row | {"sample_chance": 0.0} for row in rows]))


@pytest.mark.parametrize("in_bfloat16", ["weights", "autocast"])
def test_a_regression_on_years_keeps_its_unit_in_bfloat16(in_bfloat16, tmp_path):
    encode = tiny.tokenizer()
    rows = [{**encode(f"w{number % 4}"), "labels": 2000.0 + number % 4} for number in range(64)]
    model = tiny.classifier(classes=1, initializer_range=0.3)
    if in_bfloat16 == "weights":
        model = model.to(torch.bfloat16)
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 40, "bf16": in_bfloat16 == "autocast"}
    trainer = tiny.train(
        tmp_path, model, rows, standardise_targets=True, article_user_weight=0, user_user_weight=0, **settings
    )
    assert logits_of(trainer, rows[:4])[:, 0] == pytest.approx([2000, 2001, 2002, 2003], abs=0.4)
    trainer.save_model(tmp_path / "saved")
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    answers = saved(torch.tensor([row["input_ids"] for row in rows[:4]])).logits[:, 0].tolist()
    assert answers == pytest.approx([2000, 2001, 2002, 2003], abs=0.4)
