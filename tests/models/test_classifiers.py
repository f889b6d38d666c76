import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from audience_reg.errors import InputError
from audience_reg.models import (
    CNNConfig,
    CNNModel,
    HANConfig,
    HANModel,
    PooledTransformerForSequenceClassification,
    build_classifier,
    han,
)

TEXTS = ["Aliens built it. They did! Share this now", "", "word", "The council met today. " * 30, "unseen zebra"]
SMALL = {
    "cnn": {"embedding_size": 6, "feature_maps": 4, "max_length": 24},
    "han": {"embedding_size": 6, "gru_size": 3, "max_sentences": 4, "max_words": 6},
}
BACKBONES = {
    "distilbert": {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2},
    "bert": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 2},
    "t5": {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2},
}
id_rows = st.lists(st.lists(st.integers(1, 9), max_size=14), min_size=1, max_size=5).filter(any)


def build(name, folder, **config):
    torch.manual_seed(0)
    kind = name if name in SMALL else "cnn"
    model, tokenizer = build_classifier(kind, TEXTS[:4], ["fake", "real"], **SMALL[kind], **config)
    if name in BACKBONES:
        backbone = AutoConfig.for_model(name, vocab_size=len(tokenizer), **BACKBONES[name])
        AutoModel.from_config(backbone).save_pretrained(folder / "backbone")
        labels = model.config.id2label
        model = PooledTransformerForSequenceClassification.from_backbone(folder / "backbone", id2label=labels)
    return model.eval(), tokenizer


@pytest.fixture(params=["cnn", "han", "distilbert"])
def built(request, tmp_path):
    return build(request.param, tmp_path)


def encode(tokenizer, texts=TEXTS, **options):
    return dict(tokenizer(texts, return_tensors="pt", **{"padding": True, "truncation": True, **options}))


def pad(rows):
    return nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True)


def assert_same_values_and_gradients(model, ours, plain):
    torch.testing.assert_close(ours, plain)
    direction = torch.randn_like(ours)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, list(model.parameters()), direction) for out in (ours, plain))
    )


def test_config_defaults_are_the_papers():
    cnn, hierarchy = CNNConfig(), HANConfig()
    assert (list(cnn.windows), cnn.feature_maps, cnn.max_tokens, cnn.embedding_size) == ([3, 4, 5], 100, 500, 300)
    assert (hierarchy.gru_size, hierarchy.max_sentences, hierarchy.max_words) == (50, 50, 50)


def test_logits_do_not_change_with_padding_or_batch_mates(built):
    model, tokenizer = built
    alone = torch.cat([model(**encode(tokenizer, [text])).logits for text in TEXTS])
    assert alone.isfinite().all()
    torch.testing.assert_close(model(**encode(tokenizer)).logits, alone)
    torch.testing.assert_close(model(**encode(tokenizer, TEXTS[:3], padding="max_length")).logits, alone[:3])


@pytest.mark.parametrize("name", SMALL)
def test_word_models_cut_long_text_themselves_and_take_padding_on_the_left(name, tmp_path):
    model, tokenizer = build(name, tmp_path)
    uncut = encode(tokenizer, truncation=False, padding_side="left")
    assert uncut["input_ids"].shape[1] > 100
    torch.testing.assert_close(model(**uncut).logits, model(**encode(tokenizer)).logits)


def test_the_classifier_reads_the_encoders_pooled_vector(built):
    model, tokenizer = built
    vectors = copy.deepcopy(model.base_model)(**encode(tokenizer)).pooler_output
    assert model.base_model.pools_text
    assert vectors.shape == (len(TEXTS), model.config.hidden_size)
    torch.testing.assert_close(model(**encode(tokenizer)).logits, model.classifier(vectors))


@given(id_rows)
def test_cnn_equals_a_convolution_of_each_text_alone(rows):
    torch.manual_seed(0)
    model = CNNModel(CNNConfig(vocab_size=10, embedding_size=4, feature_maps=3, windows=(1, 2, 5))).double()

    def plain(row):
        if not row:
            return torch.zeros(9)
        words = model.embeddings(torch.tensor(row)).T
        return torch.cat([convolution(words).relu().amax(1) for convolution in model.convolutions])

    for ours in (model(pad(rows)).pooler_output, torch.cat(model.pool_plain(pad(rows), pad(rows) > 0), 1)):
        assert_same_values_and_gradients(model, ours, torch.stack([plain(row) for row in rows]))


def test_masked_gru_equals_a_bidirectional_gru_on_unpadded_input():
    ours, theirs = han.MaskedGRU(4, 3), nn.GRU(4, 3, bidirectional=True)
    backward = {f"{name}_reverse": value for name, value in ours.leftward.state_dict().items()}
    theirs.load_state_dict({**ours.rightward.state_dict(), **backward})
    inputs, lengths = torch.randn(3, 7, 4), torch.tensor([7, 1, 4])
    for states, row, length in zip(ours(inputs, lengths), inputs, lengths, strict=True):
        torch.testing.assert_close(states[:length], theirs(row[:length])[0])
    mask = torch.arange(7) < lengths[:, None]
    torch.testing.assert_close(ours.ragged(inputs[mask], mask), ours(inputs, lengths)[mask])


@given(id_rows)
def test_han_equals_a_loop_over_sentences(rows):
    torch.manual_seed(0)
    model = HANModel(HANConfig(vocab_size=10, embedding_size=4, gru_size=2, max_sentences=3, max_words=4)).double()

    def attend(level, inputs):
        states = level.gru(inputs[None], torch.tensor([len(inputs)]))[0]
        return level.context(level.projection(states).tanh())[:, 0].softmax(0) @ states

    def plain(row):
        sentences = []
        for token in row:
            if not sentences or token == model.config.boundary_token_id or len(sentences[-1]) == 4:
                sentences.append([])
            sentences[-1].append(token)
        vectors = [attend(model.words, model.embeddings(torch.tensor(sentence))) for sentence in sentences[:3]]
        return attend(model.sentences, torch.stack(vectors)) if row else torch.zeros(4)

    ours = model(pad(rows)).pooler_output
    assert_same_values_and_gradients(model, ours, torch.stack([plain(row) for row in rows]))


def test_inputs_embeds_give_the_logits_of_their_ids(built):
    model, tokenizer = built
    batch = encode(tokenizer)
    vectors = model.get_input_embeddings()(batch["input_ids"])
    logits = model(inputs_embeds=vectors, attention_mask=batch["attention_mask"]).logits
    torch.testing.assert_close(logits, model(**batch).logits)
    alone = vectors[:1, : batch["attention_mask"][0].sum()]
    torch.testing.assert_close(model(inputs_embeds=alone).logits, logits[:1])


@pytest.mark.parametrize("name", SMALL)
def test_integrated_gradients_add_up_to_the_change_of_the_logit(name, tmp_path):
    model, tokenizer = build(name, tmp_path, embedding_std=1.0)
    vectors = model.get_input_embeddings()(encode(tokenizer, TEXTS[:1])["input_ids"]).detach()
    path = (vectors * (torch.arange(500)[:, None, None] + 0.5) / 500).requires_grad_()
    (gradients,) = torch.autograd.grad(model(inputs_embeds=path).logits[:, 0].mean(), path)
    end, start = model(inputs_embeds=torch.cat([vectors, 1e-5 * vectors])).logits[:, 0]
    assert (gradients * vectors).sum().item() == pytest.approx((end - start).item(), rel=0.02)


@pytest.mark.parametrize("name", SMALL)
def test_a_hook_on_the_embeddings_sees_and_replaces_one_vector_per_token(name, tmp_path):
    model, tokenizer = build(name, tmp_path)
    batch = encode(tokenizer)
    others = torch.randn(*batch["input_ids"].shape, 6)
    expected = model(**batch, inputs_embeds=others).logits
    assert not torch.allclose(expected, model(**batch).logits)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, vectors: others.view_as(vectors))
    torch.testing.assert_close(model(**batch).logits, expected)


@pytest.mark.parametrize("name", SMALL)
def test_off_the_cpu_no_step_waits_for_a_value(name, tmp_path):
    """The meta device has shapes and no values, so anything that would make a GPU's host wait raises there."""
    model, tokenizer = build(name, tmp_path)
    grus, called = [module for module in model.modules() if isinstance(module, nn.GRU)], []
    for gru in grus:
        gru.register_forward_hook(lambda module, *_: called.append(module))
    batch = {**encode(tokenizer), "labels": torch.zeros(len(TEXTS), dtype=torch.long)}
    model.to("meta").train()(**{key: value.to("meta") for key, value in batch.items()}).loss.backward()
    assert called == grus
    assert all(weight.grad is not None for weight in model.parameters())


def test_han_gives_attention_for_each_token_and_sentence(tmp_path):
    model, tokenizer = build("han", tmp_path)
    output = model(**encode(tokenizer), output_attentions=True)
    assert output.sentence_ids[0, :14].tolist() == [0] * 5 + [1] * 4 + [2] * 4 + [-1]
    sums = [output.word_attentions[0][output.sentence_ids[0] == sentence].sum().item() for sentence in (0, 1, 2, -1)]
    assert sums == pytest.approx([1, 1, 1, 0])
    assert (output.sentence_attentions > 0).sum(1).tolist() == [3, 1, 1, 4, 1]
    torch.testing.assert_close(output.sentence_attentions.sum(1), torch.ones(len(TEXTS)))


@pytest.mark.parametrize("name", BACKBONES)
def test_pooled_transformer_is_the_maximum_of_its_pretrained_backbone_and_reloads(name, tmp_path):
    model, tokenizer = build(name, tmp_path)
    backbone = AutoModel.from_pretrained(tmp_path / "backbone")
    states = (backbone.encoder if name == "t5" else backbone)(**encode(tokenizer, TEXTS[:1])).last_hidden_state
    model.save_pretrained(tmp_path / "saved")
    for candidate in (model, AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(candidate.base_model(**encode(tokenizer)).pooler_output[:1], states.amax(1))


def test_save_and_load_give_the_same_logits_in_a_pipeline(built, tmp_path):
    model, tokenizer = built
    for part in built:
        part.save_pretrained(tmp_path / "saved")
    classify = pipeline("text-classification", str(tmp_path / "saved"))
    results = classify(TEXTS, truncation=True, function_to_apply="none", batch_size=2)
    scores, classes = model(**encode(tokenizer)).logits.max(1)
    assert [result["label"] for result in results] == [["fake", "real"][index] for index in classes]
    assert [result["score"] for result in results] == pytest.approx(scores.tolist(), abs=1e-6)
    encoder = AutoModel.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(*(part(**encode(tokenizer)).pooler_output for part in (encoder, model.base_model)))


def test_models_load_where_the_package_is_missing(tmp_path):
    expected = []
    for name in ("cnn", "han", "distilbert"):
        model, tokenizer = build(name, tmp_path)
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        expected.append(model(**encode(tokenizer)).logits.softmax(1).amax(1))
    script = f"""
import sys
sys.modules["audience_reg"] = None
from transformers import pipeline
pipelines = [pipeline("text-classification", name, trust_remote_code=True) for name in ("cnn", "han", "distilbert")]
print([[result["score"] for result in classify({TEXTS!r}, truncation=True)] for classify in pipelines])
"""
    environment = {**os.environ, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    torch.testing.assert_close(torch.tensor(json.loads(run.stdout)), torch.stack(expected))


@pytest.mark.parametrize("name", ["cnn", "han", "distilbert"])
def test_models_saved_in_format_1_give_their_recorded_logits(name):
    folder = Path(__file__).parent / "format_1"
    model = AutoModelForSequenceClassification.from_pretrained(folder / name)
    logits = model(**encode(AutoTokenizer.from_pretrained(folder / "tokenizer"))).logits
    torch.testing.assert_close(logits, torch.tensor(json.loads((folder / "logits.json").read_text())[name]))


@pytest.mark.parametrize("name", ["cnn", "han", "distilbert"])
def test_this_release_of_transformers_saves_every_setting_as_format_1_has_it(name, tmp_path):
    folder = Path(__file__).parent / "format_1" / name
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    stored, saved = (json.loads((place / "config.json").read_text()) for place in (folder, tmp_path))
    for key in stored.keys() - {"transformers_version", "text_config", "label2id"}:
        assert saved[key] == stored[key], key


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "audience_reg_cnn", "format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)


def train(model, tokenizer, folder, **args):
    rows = Dataset.from_dict({**tokenizer(TEXTS[:4], truncation=True), "labels": [0, 1, 0, 1]})
    arguments = TrainingArguments(folder, max_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True, **args)
    Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    return model


def test_the_stock_trainer_moves_every_weight_in_bf16(built, tmp_path):
    model, tokenizer = built
    before = copy.deepcopy(model.state_dict())
    train(model, tokenizer, tmp_path, learning_rate=0.1, bf16=True)
    assert [name for name, value in model.state_dict().items() if torch.equal(value, before[name])] == []


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.5.4"), reason="their Trainer divides the loss twice")
def test_accumulation_gives_the_same_weights_as_one_large_batch(tmp_path):
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    whole, halves = (
        train(
            *build("cnn", tmp_path, classifier_dropout=0.0, word_dropout=0.0),
            tmp_path,
            per_device_train_batch_size=4 // parts,
            gradient_accumulation_steps=parts,
            **plain,
        ).state_dict()
        for parts in (1, 2)
    )
    torch.testing.assert_close(whole, halves)


@pytest.mark.parametrize(
    ("name", "target"), [("cnn", "convolutions.0"), ("han", "projection"), ("distilbert", "v_lin")]
)
def test_lora_adapters_train_and_merge(name, target, tmp_path):
    model, tokenizer = build(name, tmp_path)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, target_modules=[target]))
    train(model, tokenizer, tmp_path, learning_rate=0.1, gradient_checkpointing=name == "distilbert").eval()
    assert all(value.any() for key, value in model.named_parameters() if "lora_B" in key)
    logits = model(**encode(tokenizer)).logits
    torch.testing.assert_close(model.merge_and_unload()(**encode(tokenizer)).logits, logits)


def test_an_exported_program_gives_the_same_logits_at_other_shapes(built):
    model, tokenizer = built
    example = encode(tokenizer, [TEXTS[0], TEXTS[2]])
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=False)
    fixed_batch = isinstance(model.base_model, HANModel) and torch.__version__ < "2.13"  # as torch 2.6 exports a GRU
    for texts in [TEXTS[2:4]] if fixed_batch else [TEXTS, [""]]:
        batch = encode(tokenizer, texts)
        torch.testing.assert_close(program.module()(**batch).logits, model(**batch).logits)
