"""An adapter reloads as it was trained, however it was put on its model."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, pipeline

from audience_reg import InputError, predict

TEXTS = ["w1 w2 <added> w3", "w4", "w5 w6 w7 w8 w9"]


def loaded(family, folder, tokenizer):
    """A model whose head is new, and whose embeddings have grown by more than the tokenizer has."""
    base = tiny.classifier(family).base_model
    if getattr(base, "pooler", None) is not None:  # as in the files of a masked language model
        base.pooler = None
    base.save_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    return model


@pytest.fixture
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<added>"])
    return tokenizer


def scores_of(model, tokenizer):
    return model.eval()(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1).detach()


def predicted(folder):
    return [list(line["scores"].values()) for line in predict(folder, TEXTS)]


def save(model, tokenizer, folder):
    trainer = tiny.trainer(folder, model)
    trainer.processing_class = tokenizer
    trainer.save_model()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"task_type": None}),
        ("bert", {"target_modules": "all-linear"}),
        ("bert", {"modules_to_save": ["word_embeddings"]}),
        ("deberta-v2", {}),
        ("roberta", {}),
        ("distilbert", {"target_modules": ["q_lin"]}),
        ("llama", {}),
        ("bart", {}),
    ],
)
def test_predict_gives_the_scores_of_the_adapter_that_was_saved(family, options, tokenizer, tmp_path):
    config = LoraConfig(**{"task_type": "SEQ_CLS", "r": 2, "init_lora_weights": False} | options)
    model = get_peft_model(loaded(family, tmp_path / "base", tokenizer), config)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("pooler", "classif", "score")):  # or their scores would all be near 0.5
            torch.nn.init.normal_(weight, std=0.5)
    save(model, tokenizer, tmp_path / "saved")
    np.testing.assert_allclose(predicted(tmp_path / "saved"), scores_of(model, tokenizer), atol=1e-5)


def test_pipeline_opens_the_folder_of_an_adapter_that_transformers_added(tmp_path):
    tokenizer = tiny.tokenizer()
    tiny.classifier("deberta-v2").base_model.save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", initializer_range=0.5)
    model.add_adapter(LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    save(model, tokenizer, tmp_path / "saved")
    expected = scores_of(model, tokenizer)
    np.testing.assert_allclose(predicted(tmp_path / "saved"), expected, atol=1e-5)
    answers = pipeline("text-classification", str(tmp_path / "saved"), tokenizer=tokenizer)(TEXTS)
    np.testing.assert_allclose([answer["score"] for answer in answers], expected.amax(1), atol=1e-5)


def test_the_adapter_that_is_not_active_is_kept_in_a_subfolder(tokenizer, tmp_path):
    base = loaded("llama", tmp_path / "base", tokenizer)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    expected = scores_of(model, tokenizer)
    model.add_adapter("second", LoraConfig(task_type="SEQ_CLS", r=3, init_lora_weights=False))
    model.set_adapter("second")
    save(model, tokenizer, tmp_path / "saved")
    first = PeftModel.from_pretrained(loaded("llama", tmp_path / "base", tokenizer), tmp_path / "saved" / "default")
    np.testing.assert_allclose(scores_of(first, tokenizer), expected, atol=1e-5)


def test_an_adapter_that_peft_saved_opens_with_new_tokens_and_is_refused_without_its_pooler(tokenizer, tmp_path):
    models = {}
    for family in ("llama", "deberta-v2"):
        base = loaded(family, tmp_path / f"{family}-base", tokenizer)
        models[family] = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
        models[family].save_pretrained(tmp_path / family)
        tokenizer.save_pretrained(tmp_path / family)
    np.testing.assert_allclose(predicted(tmp_path / "llama"), scores_of(models["llama"], tokenizer), atol=1e-5)
    with pytest.raises(InputError, match="lacks pooler"):
        predicted(tmp_path / "deberta-v2")
