"""The compiled n-gram model equals the one in torch, with the tokenizer of `tokenizers`, on any text."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from audience_reg import predict
from audience_reg.errors import InputError
from audience_reg.models import build_classifier, explain, token_column
from audience_reg.models.ngrams_sparse import sparse_features
from audience_reg.models.token_columns import token_reader
from audience_reg.ngrams import tokens
from audience_reg.study.predictor import TextModel, load_predictor

STORED = Path(__file__).parent / "ngrams_format_1"
WORDS = ["moon", "The", "budget", "it’s", "Привет", "月亮", "すごい", "बजट", "ไทย", "한국", "مرحبا", "x" * 45]
MASKED = ["www.", "http://", "t.me/", "ann.bsky.social", "u/", "@a", "did:plc:", "2019", "2020-01-15", "+1 (415) 555"]
ODD = "’“”–—−·éÉİΣßﬁ①⒈²㎠℀…＠．／：，！？。、５٥ि\u0301\u0338\u3099\u1161\u200b\ufe0f\u00a0\u3000\u2028😀𝟓"


def random_texts(count, seed=0):
    rng = random.Random(seed)
    anything = [*map(chr, range(128)), *ODD, *(WORDS + MASKED) * 3, *" " * 40, "<pad>", "<s>", "[new]"]
    numbers = [*"0123456789" * 3, *" " * 12, *"()-./_*+,:a\n", *rng.sample(ODD, 9), "2019"]
    words = [f"{word} " for word in WORDS]
    return ["".join(rng.choices(rng.choice([anything, numbers, words]), k=rng.randrange(40))) for _ in range(count)]


TEXTS = random_texts(1200)


def drawn(**config):
    torch.manual_seed(0)
    model, tokenizer = build_classifier("ngrams", TEXTS[:100], ["a", "b", "c"], **config)
    torch.nn.init.normal_(model.model.embeddings.weight)
    torch.nn.init.normal_(model.classifier.weight)
    torch.nn.init.normal_(model.classifier.bias)
    return model.eval(), tokenizer


@torch.no_grad()
def in_torch(model, tokenizer, texts):
    return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits.numpy()


@pytest.mark.parametrize("length", [12, 1000])
def test_the_ids_are_the_tokenizers_also_when_the_memory_overflows(length, monkeypatch):
    monkeypatch.setattr(tokens, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(tokens, "REMEMBERED", 500)
    _, tokenizer = drawn(max_length=length)
    read = token_reader(tokenizer)
    assert read([*TEXTS, None]).to_pylist() == tokenizer([*TEXTS, ""], truncation=True)["input_ids"]
    assert read.remembered.cache_info().currsize == 500
    assert read(pa.array(["moon", "", ""])[1:]).to_pylist() == [[2], [2]]


def test_no_character_is_cut_from_a_neighbour_that_it_needs():
    """Each one that the loop treats specially, but for most of the Han script, and some that it does not."""
    kinds = tokens._kinds()
    special = np.flatnonzero((kinds > 0) & (kinds != tokens._SIGN) & (kinds != tokens._DIGIT))
    codes = [*special[(special < 0x4E10) | (special > 0x9FF0)], *range(0x80, 0xD800, 211), *range(0xF900, 0x20000, 409)]
    texts = [f"a{c}b {c}\u0338 www.{c} a{c}me{c}b, 12{c} 3 {c}4567, 123 {c} 456" for c in map(chr, codes)]
    _, tokenizer = drawn()
    assert token_column(tokenizer, texts).to_pylist() == tokenizer(texts)["input_ids"]


def test_links_and_handles_are_masked_as_the_tokenizer_masks_them():
    rng = random.Random(0)
    pieces = [*"ab1_/.,:!?@- \n", "1234567", "é", "bsky.social"]
    texts = [rng.choice(["", "a ", "7 "]) + rng.choice(["@", "http://", "HTTPS://"]) for _ in range(3000)]
    texts = [text + "".join(rng.choices(pieces, k=rng.randrange(6))) for text in texts] + ["@" + "a" * 120]
    _, tokenizer = drawn()
    assert token_column(tokenizer, texts).to_pylist() == tokenizer(texts)["input_ids"]


def shrunk(model, tokenizer):
    model.config.update({"uninformed_logits": [0.5, -1.0, 2.0], "short_tokens": 20})


def with_added_token(model, tokenizer):
    shrunk(model, tokenizer)
    tokenizer.add_tokens(["[new]"])


def reading_less_than_the_tokenizer(model, tokenizer):
    shrunk(model, tokenizer)
    model.config.max_tokens = 9


def cut_on_the_left(model, tokenizer):
    tokenizer.model_max_length = 9
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "left"


@pytest.mark.parametrize("change", [shrunk, with_added_token, reading_less_than_the_tokenizer, cut_on_the_left])
def test_the_logits_are_those_of_torch_before_and_after_saving(change, tmp_path):
    model, tokenizer = drawn()
    change(model, tokenizer)
    texts = TEXTS[:400]
    expected = in_torch(model, tokenizer, texts)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for classifier in (TextModel(model, tokenizer), load_predictor(tmp_path)):
        np.testing.assert_allclose(classifier.logits(texts), expected, atol=1e-4)


def test_a_stored_model_of_an_earlier_release_gives_the_logits_of_torch():
    model = AutoModelForSequenceClassification.from_pretrained(STORED)
    expected = in_torch(model, AutoTokenizer.from_pretrained(STORED), TEXTS[:200])
    np.testing.assert_allclose(load_predictor(STORED).logits(TEXTS[:200]), expected, atol=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_matrices_multiply_to_the_article_vectors_however_ids_are_padded(side):
    model, tokenizer = drawn()
    model.config.max_tokens = 15
    inputs = tokenizer(TEXTS[:200], padding=True, padding_side=side, return_tensors="pt")
    features = sparse_features(model.model)
    terms = features.terms(pa.array(inputs["input_ids"].tolist())).matrix
    found = terms @ features.matrix() @ model.model.embeddings.weight.detach().numpy()
    np.testing.assert_allclose(found, model.model(**inputs).pooler_output[:, :-1].detach(), atol=1e-5)


def test_a_words_weight_is_what_its_tokens_and_half_of_its_pairs_add_in_torch():
    model, tokenizer = drawn(problem_type="multi_label_classification")
    ids = tokenizer(["moon budget moon the"], return_tensors="pt")["input_ids"]
    vectors = model.model.by_position(model.model.terms(ids))
    own, paired = (part[0] @ model.classifier.weight[1, :-1] for part in vectors)
    assert paired[2:].abs().min() > 0
    [words] = explain(model, tokenizer, ["moon budget moon the"], label=1)
    assert dict(words)["budget"] == pytest.approx((own[2] + (paired[2] + paired[3]) / 2).item(), abs=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for part in drawn():
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("opening", ['"opening"', '"<s>"'])  # as releases name it
def test_a_usual_model_is_opened_without_transformers(saved, opening, monkeypatch, tmp_path):
    saved = shutil.copytree(saved, tmp_path / "model")
    file = saved / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b'"opening"', opening.encode()))
    monkeypatch.delattr("audience_reg.study.loading.load_text_model")
    assert len(list(predict(saved, TEXTS[:3], explain=True))) == 3


def test_a_newer_or_diverged_model_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    state = load_file(saved / "model.safetensors")
    save_file(state | {"classifier.bias": np.full(3, np.nan, np.float32)}, folder / "model.safetensors")
    with pytest.raises(InputError, match="diverged"):
        list(predict(folder, ["moon"]))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(InputError, match="99"):
        list(predict(folder, ["moon"]))
