import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from mock_hub import mock_hub
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments, pipeline

from audience_reg import AudienceTrainer, predict
from audience_reg.errors import InputError
from audience_reg.models import (
    IdCollator,
    build,
    build_classifier,
    explain,
    ngrams_arguments,
    recipes,
)
from audience_reg.models.ngrams import pair_keys
from audience_reg.study.predictor import TextModel
from audience_reg.training.head.output_map import rare_class_shift

TEXTS = [
    "The council passed its budget, and the mayor agreed.",
    "SHOCKING: aliens are hiding the moon!!! Share before they delete it",
    "The budget of the council grows; the mayor is silent",
    "Aliens bought the moon, says @secret_handle at https://x.example/secret_page or secret@mail.example",
    "市议会通过了预算",
    "外星人藏起了月亮",
    "परिषद ने बजट पारित किया",
]
UNSEEN = ["", " ", "the the the moon moon", "Councillors budgeting alienation", "月亮预算 ☃", "<pad> <s>", TEXTS[1]]


def drawn(names=("a", "b", "c"), **config):
    """A model with random weights, since a new one's are zero."""
    torch.manual_seed(0)
    model, tokenizer = build_classifier("ngrams", TEXTS, names, **config)
    torch.nn.init.normal_(model.model.embeddings.weight)
    torch.nn.init.normal_(model.classifier.weight)
    return model.eval(), tokenizer


def batch(tokenizer, texts, **options):
    return tokenizer(texts, padding=True, truncation=True, return_tensors="pt", **options)


def by_loop(encoder, ids):
    config, table = encoder.config, encoder.embeddings.weight
    known = {encoder.keys[number].item(): number for number in encoder.slots.tolist() if number}
    pairs = [known[key] + config.vocab_size for key in map(pair_keys, ids, ids[1:]) if key in known]
    total, squares = torch.zeros(config.hidden_size - 1), 1e-12
    for term, count in Counter(ids + pairs).items():
        runs = [run for run in encoder.runs[term].tolist() if run] if term < config.vocab_size else []
        for feature in [term, *runs]:
            weight = (1 + math.log(count)) * encoder.weights[feature]
            total, squares = total + weight * table[feature], squares + weight**2
    return total / squares**0.5


@pytest.mark.parametrize("side", ["right", "left"])
def test_vectors_and_gradients_equal_a_plain_loop(side):
    model, tokenizer = drawn()
    encoder, texts = model.model, TEXTS + UNSEEN
    inputs = batch(tokenizer, texts, padding_side=side)
    expected = torch.stack([by_loop(encoder, ids) for ids in tokenizer(texts)["input_ids"]])
    direction = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(expected, encoder.embeddings.weight, direction)
    plain = torch.add(*encoder.by_position(encoder.terms(**inputs))).sum(1)
    for found in (encoder(**inputs).pooler_output[:, :-1], plain):
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, encoder.embeddings.weight, direction)[0], gradient)


def test_the_collator_pads_as_the_stock_one():
    _, tokenizer = drawn()
    rows = [{"input_ids": ids, "labels": n} for n, ids in enumerate(tokenizer(TEXTS)["input_ids"])]
    for tokenizer.padding_side in ("right", "left"):
        torch.testing.assert_close(IdCollator(tokenizer)(rows), dict(DataCollatorWithPadding(tokenizer)(rows)))


def test_no_handle_or_address_is_saved(tmp_path):
    for part in drawn():
        part.save_pretrained(tmp_path)
    assert b"aliens" in (tmp_path / "tokenizer.json").read_bytes()
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())


def test_the_stock_trainer_teaches_it_unseen_words_in_any_script(tmp_path):
    torch.manual_seed(0)
    model, tokenizer = build_classifier("ngrams", TEXTS, ["real", "fake"])
    rows = Dataset.from_dict({**tokenizer(TEXTS), "labels": [0, 1, 0, 1, 0, 1, 0]})
    args = TrainingArguments(tmp_path, **ngrams_arguments(len(rows)), save_strategy="no", use_cpu=True)
    Trainer(model, args, train_dataset=rows, processing_class=tokenizer).train()
    scores = TextModel(model, tokenizer).outputs(["councillors", "alienish", "预算", "月亮", "बजट"]).scores
    assert scores.argmax(1).tolist() == [0, 1, 0, 1, 0]


def test_a_pipeline_reads_both_texts_of_a_pair():
    model, tokenizer = drawn()
    loaded = pipeline("text-classification", model, tokenizer=tokenizer, top_k=None, device="cpu")
    pair = loaded({"text": TEXTS[0], "text_pair": TEXTS[1]})
    assert all(math.isfinite(one["score"]) for one in pair)
    assert pair != loaded({"text": TEXTS[0], "text_pair": TEXTS[2]})


def test_an_upload_holds_no_user_and_predicts_the_same_without_this_package(tmp_path):
    model, tokenizer = drawn()
    users = [["secret_reporter"], ["secret_fan"]] * 3 + [["secret_reporter"]]
    rows = Dataset.from_dict({**tokenizer(TEXTS), "labels": [0, 1, 2, 1, 0, None, None], "audience_ids": users})
    with mock_hub(tmp_path) as hub:
        args = TrainingArguments(tmp_path / "out", max_steps=2, hub_model_id="team/ngrams", hub_token="t", use_cpu=True)
        trainer = AudienceTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        trainer.push_to_hub()
        script = f"""
import sys
sys.modules["audience_reg"] = None
from transformers import pipeline
print([one["score"] for one in pipeline("text-classification", "team/ngrams", trust_remote_code=True)({UNSEEN!a})])
"""
        run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    scores = TextModel(model, tokenizer).outputs(UNSEEN).scores
    np.testing.assert_allclose(json.loads(run.stdout), scores.max(1), atol=1e-5)
    assert not any(b"secret" in content for content in hub.received)


def test_a_model_saved_in_format_1_gives_its_recorded_scores():
    folder = Path(__file__).parent / "ngrams_format_1"
    loaded = pipeline("text-classification", str(folder), device="cpu")
    expected = json.loads((folder / "scores.json").read_text())
    np.testing.assert_allclose([one["score"] for one in loaded(UNSEEN)], expected, atol=1e-5)
    np.testing.assert_allclose([max(line["scores"].values()) for line in predict(folder, UNSEEN)], expected, atol=1e-5)


def test_the_remembered_vocabulary_is_that_of_these_texts_and_limits():
    def vocabulary(texts, **limits):
        return set(build_classifier("ngrams", texts, ["a", "b"], **limits)[1].get_vocab())

    assert {"ab", "c"} <= vocabulary(["ab", "c"])
    assert "bc" in vocabulary(["a", "bc"])
    assert len(vocabulary(TEXTS)) > 20 >= len(vocabulary(TEXTS, vocab_size=20))


def test_a_bias_left_to_chance_by_few_articles_is_mostly_taken_out():
    before = np.array([20.0, -20.0, -30.0])
    after = before + rare_class_shift(np.array([0, 1] * 3), 3, before, recipes.NGRAMS.memorises)
    assert 0 < after[0] - after[1] < 0.3 * (before[0] - before[1])
    assert after[2] < after[:2].min() - 10  # it has no label


def test_onnx_gives_the_same_logits_at_other_shapes(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, tokenizer = drawn()
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in tokenizer.model_input_names}
    example = dict(batch(tokenizer, TEXTS[:2]))
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=False)
    torch.onnx.export(program, f=tmp_path / "model.onnx", dynamo=True)
    inputs = batch(tokenizer, UNSEEN + TEXTS)
    (logits,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    np.testing.assert_allclose(logits, model(**inputs).logits.detach(), atol=1e-4)


def test_half_precision_and_added_tokens_do_not_break_it():
    model, tokenizer = drawn()
    inputs = batch(tokenizer, TEXTS)
    expected = model(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(**inputs).logits.float(), expected, atol=0.2, rtol=0.05)
    tokenizer.add_tokens(["[new]"])
    torch.testing.assert_close(model(**batch(tokenizer, [text + " [new]" for text in TEXTS])).logits, expected)
    torch.testing.assert_close(model.bfloat16()(**inputs).logits.float(), expected, atol=0.3, rtol=0.05)


def test_the_words_weights_add_up_to_the_decision():
    model, tokenizer = drawn()
    logits = model(**batch(tokenizer, UNSEEN)).logits.detach().numpy()
    explained = explain(model, tokenizer, UNSEEN, top=None)
    for row, words in zip(logits, explained, strict=True):
        gain, best = row - logits[0], row.argmax()
        assert sum(weight for _, weight in words) == pytest.approx(gain[best] - (gain.sum() - gain[best]) / 2, abs=1e-4)
        assert [weight for _, weight in words] == sorted((weight for _, weight in words), reverse=True)
    assert explained[0] == []
    assert {word for word, _ in explained[3]} == {"councillors", "budgeting", "alienation"}
    with pytest.raises(InputError, match="Only ngrams"):
        explain(*build_classifier("cnn", TEXTS, ["a", "b"]), TEXTS)


def test_a_large_corpus_gives_a_bounded_model_and_number_of_steps(monkeypatch):
    monkeypatch.setattr(build, "VOCABULARY_BYTES", 1000)
    texts = [f"w{number:04} common" for number in range(5000)]
    _, tokenizer = build_classifier("ngrams", texts, ["a", "b"])
    numbers = [int(token[1:]) for token in tokenizer.get_vocab() if len(token) == 5 and token[0] == "w"]
    assert len(numbers) < 100
    assert max(numbers) - min(numbers) > 4000
    config = build_classifier("ngrams", TEXTS, ["a", "b"], vocab_size=30, num_pairs=5, num_runs=7)[0].config
    assert (config.vocab_size <= 30, config.num_pairs, config.num_runs) == (True, 5, 7)
    assert recipes.ngrams_arguments(10**7)["max_steps"] == recipes.NGRAMS.max_steps


@pytest.mark.parametrize("name", ["ngrams", "cnn", "han"])
def test_a_saved_model_gets_its_own_recipe(name, tmp_path):
    for part in build_classifier(name, TEXTS, ["a", "b"]):
        part.save_pretrained(tmp_path)
    assert recipes.recipe_named(str(tmp_path)) is recipes.recipe_named(name)


def test_rare_labels_are_favoured_and_unseen_ones_are_not():
    shift = rare_class_shift(np.array([[1, 0, 0], [1, 1, 0]] + [[1, 0, 0]] * 6 + [[np.nan] * 3]), 3, None, 0)
    np.testing.assert_allclose(shift, [0, math.log(4) * 0.75, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["", " ", None], {}, "no words"),
        ([], {}, "no words"),
        ("one text", {}, "one string"),
        ([1, 2], {}, "as a string"),
        (TEXTS, {"word_vectors": "glove.txt"}, "Word vectors are for"),
        (TEXTS, {"num_pair": 3}, 'Did you mean "num_pairs"'),
        (TEXTS, {"hidden_size": 1}, "2 or more"),
    ],
)
def test_bad_input_is_named(texts, options, message):
    with pytest.raises(InputError, match=message):
        build_classifier("ngrams", texts, ["a", "b"], **options)


def test_a_calibrated_model_is_less_sure_of_a_text_that_is_shorter_than_those_it_learned_from(tmp_path):
    model, tokenizer = drawn(("a", "b"))
    texts = [" ".join([text] * 4) for text in TEXTS[:4]] * 5
    rows = Dataset.from_dict({**tokenizer(texts, truncation=True, max_length=12), "labels": [0, 1] * 10})
    args = TrainingArguments(str(tmp_path), max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    log = pd.DataFrame({"article_id": range(20), "user_id": "kim"})
    rows = rows.add_column("id", range(20))
    AudienceTrainer(model, args, train_dataset=rows, processing_class=tokenizer, shares=log).train()
    assert model.config.short_tokens == 12

    inputs = batch(tokenizer, ["the moon", texts[0]])
    before = model.eval()(**inputs).logits
    [weights] = explain(model, tokenizer, ["the moon"])
    model.config.uninformed_logits = [0.0, 0.0]
    kept = (inputs["attention_mask"][0].sum().item() / 12) ** 0.5
    torch.testing.assert_close(model(**inputs).logits, before * torch.tensor([[kept], [1.0]]))
    assert dict(explain(model, tokenizer, ["the moon"])[0]) == pytest.approx({w: kept * x for w, x in weights})
