"""What the manual promises of `AudienceTrainer` with repeated rows, pretrained encoders, and the cost of a step."""

import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset, interleave_datasets
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForSequenceClassification, T5EncoderModel, Trainer, TrainingArguments

from audience_reg import AudienceTeacher, InputError

ROWS, LOG = tiny.planted()
TEXTS = tiny.tokenizer().batch_decode([row["input_ids"] for row in ROWS], skip_special_tokens=True)
UNLABELLED = [{name: value for name, value in row.items() if name != "labels"} for row in ROWS]


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def pretrained(folder, family="bert", **settings):
    """A loaded backbone under a new head."""
    saved(tiny.classifier(family, **{"initializer_range": 0.5, **settings}).base_model, folder)
    torch.seed()
    return AutoModelForSequenceClassification.from_pretrained(folder)


def prepared(folder, model=None, rows=ROWS, extra=None, **settings):
    trainer = tiny.trainer(folder, model, rows, {"shares": LOG, **(extra or {})}, **{"max_steps": 2, **settings})
    trainer.prepare()
    return trainer


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def test_a_step_dispatches_at_most_60_operations_more_than_the_stock_trainers(tmp_path):
    def operations(trainer):
        trainer.train()
        batches = iter(trainer.get_train_dataloader())
        for _ in range(2):  # the first also makes what later steps reuse
            trainer.model.zero_grad()
            with Operations() as mode:
                (batch,), count = trainer.get_batch_samples(batches, 1, torch.device("cpu"))
                trainer.training_step(trainer.model_wrapped, batch, count)
        return mode.count

    ours = prepared(tmp_path, pretrained(tmp_path / "model", "distilbert"))
    assert all(ours.loss_weights.values())
    args = tiny.arguments(tmp_path, TrainingArguments, max_steps=1)
    model = pretrained(tmp_path / "model", "distilbert")
    stock = Trainer(model, args, train_dataset=Dataset.from_list(ROWS[:24]), processing_class=tiny.tokenizer())
    assert 0 < operations(ours) - operations(stock) <= 60


def test_importing_the_trainer_loads_no_reader_eraser_or_command():
    code = "import sys; from audience_reg import AudienceTrainer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    ours = [name for name in loaded if name.startswith("audience_reg")]
    assert "audience_reg.training.trainer" in ours and len(ours) <= 90
    assert not [name for name in ours if set(name.split(".")) & {"ingest", "readers", "erasing", "study", "cli"}]
    assert not {"duckdb", "chardet", "torch_geometric"} & set(loaded)


def test_train_repeats_nothing_of_prepare(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    trainer = prepared(tmp_path / "out", pretrained(tmp_path / "model"), extra={"shares": tmp_path / "log.csv"})
    (tmp_path / "log.csv").unlink()
    assert trainer.train().global_step == 2


@pytest.mark.parametrize("has_log", [True, False])
def test_a_repeated_row_is_one_article_to_the_teacher_and_the_test(tmp_path, has_log):
    rows, log = tiny.planted(signal=False)
    rows = Dataset.from_list(rows)
    if not has_log:
        rows = rows.add_column("audience_ids", log.groupby("article_id", sort=False)["user_id"].agg(list).tolist())
    parts = [rows.select(range(24)), rows.select(range(24, 96))]
    repeated = interleave_datasets(parts, stopping_strategy="all_exhausted")
    extra = {"shares": log if has_log else None}
    trainer = prepared(tmp_path, rows=repeated, extra=extra)
    assert len(repeated) == 144 and trainer.audience_summary[0].startswith("Found 24 labelled and 72 unlabelled")
    assert trainer.loss_weights["article_user_weight"] == 0
    assert trainer.train().metrics["teacher_loss"] > 0


def test_a_probe_does_not_make_a_worse_start_than_none_where_dropout_drowns_the_features(tmp_path):
    def first_loss(**settings):
        model = pretrained(tmp_path / "model", dropout=True, initializer_range=0.002)
        model.bert.pooler.dense.bias.data.fill_(0.5)
        trainer = prepared(tmp_path, model, learning_rate=0.0, per_device_train_batch_size=64, **settings)
        return trainer.train().metrics["prediction_loss"], " ".join(trainer.audience_summary)

    loss, said = first_loss()
    assert loss < first_loss(linear_probe=False)[0] + 0.05 and "dropout drowns" in said


def test_a_head_without_a_bias_refuses_targets_that_lie_far_from_zero_and_learns_them_once_they_are_centred(tmp_path):
    def trained(offset):
        rows = [{**tiny.tokenizer()(f"w{number % 4}"), "labels": offset + number % 4} for number in range(32)]
        model = tiny.classifier("llama", classes=1, initializer_range=0.3)
        settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 30, "article_user_weight": 0}
        return tiny.train(tmp_path, model, rows, **settings).predict(rows[:4]).predictions.ravel()

    with pytest.raises(InputError, match=r"all lie near 2002.*no bias.*Subtract"):
        trained(2000.0)
    assert trained(-2.0) == pytest.approx([-2, -1, 0, 1], abs=0.3)


def test_the_vector_cache_does_not_grow_with_each_new_random_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    sizes = []
    for _ in range(3):
        prepared(tmp_path, pretrained(tmp_path / "model", "distilbert"))
        sizes.append([file.stat().st_size for file in (tmp_path / "cache").rglob("*.sqlite")])
    assert len(sizes[2]) == 1 and sizes[2][0] < 1.5 * sizes[0][0]


def sentence_model(folder, *more_modules):
    """The files of a sentence-transformers model that reads six tokens, takes the first state and normalises it."""
    saved(tiny.classifier(initializer_range=0.5).base_model, folder)
    kinds = ["Transformer", "Pooling", *more_modules, "Normalize"]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 6}))
    return folder


def teachers_view(folder, encoder):
    with patch.object(AudienceTeacher, "fit", autospec=True, side_effect=AudienceTeacher.fit) as fit:
        prepared(folder, extra={"text_encoder": encoder})
    return fit.call_args_list[0].kwargs["text_vectors"]


def test_a_sentence_model_gives_its_own_vectors_by_name(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    name = str(sentence_model(tmp_path / "model"))
    expected = library.SentenceTransformer(name).encode(TEXTS)
    np.testing.assert_allclose(teachers_view(tmp_path, name), expected, atol=1e-5)


def test_a_sentence_model_that_is_tuned_by_no_step_gives_the_vectors_that_it_gave(tmp_path):
    name = sentence_model(tmp_path / "model")
    trainer = prepared(tmp_path, AutoModel.from_pretrained(name), UNLABELLED, learning_rate=0.0)
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    first_state = trainer.model.eval()(**tiny.tokenizer()(TEXTS, truncation=True, max_length=6, return_tensors="pt"))
    expected = torch.nn.functional.normalize(first_state[0][:, 0]).detach()
    np.testing.assert_allclose(teachers_view(tmp_path, str(tmp_path / "tuned")), expected, atol=1e-5)


def test_a_sentence_model_with_a_layer_that_tuning_would_drop_is_refused_by_name(tmp_path):
    model = AutoModel.from_pretrained(sentence_model(tmp_path / "model", "Dense"))
    with pytest.raises(InputError, match="model has a Dense layer"):
        prepared(tmp_path, model, UNLABELLED)


def test_an_encoder_only_t5_gives_its_encoders_vectors(tmp_path):
    encoder = T5EncoderModel(tiny.classifier("t5").config).eval()
    expected = encoder(torch.tensor([row["input_ids"] for row in ROWS]))[0].mean(1).detach()
    np.testing.assert_allclose(teachers_view(tmp_path, str(saved(encoder, tmp_path / "t5"))), expected, atol=1e-5)


def test_an_encoder_that_lacks_weights_is_refused(tmp_path):
    file = saved(tiny.classifier().base_model, tmp_path / "model") / "model.safetensors"
    save_file({name: one for name, one in load_file(file).items() if "query" not in name}, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks weights, such as .*query"):
        teachers_view(tmp_path, str(tmp_path / "model"))


@pytest.mark.parametrize("users", [[f"u{n}" for n in range(96)], ["bot"] * 96], ids=["nobody twice", "one shares all"])
def test_tuning_on_a_log_that_links_no_articles_says_that_there_is_nothing_to_learn(tmp_path, users):
    log = pd.DataFrame({"article_id": [row["id"] for row in ROWS], "user_id": users})
    with pytest.raises(InputError, match="nothing to learn"):
        prepared(tmp_path, pretrained(tmp_path / "model"), UNLABELLED, {"shares": log})


def test_an_order_that_cannot_keep_labels_in_every_batch_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"batch_rebalance.*group_by_length"):
        prepared(tmp_path, train_sampling_strategy="batch_rebalance").train()


def test_the_summary_says_in_sentences_what_happened(tmp_path):
    bios = {"id": [f"u{n}" for n in range(60)], "text": [f"w{n // 30} w{2 + n % 7}" for n in range(60)]}
    taught = prepared(tmp_path, extra={"users": bios}).audience_summary[1]
    assert taught == "A teacher judges the unlabelled articles by their text, who shared them and users' texts."
    assert "the audiences were shuffled" in prepared(tmp_path, control="shuffled").audience_summary[1]
    alone = " ".join(prepared(tmp_path, extra={"shares": None}).audience_summary)
    assert "self-training" in alone and "no shares" not in alone


def test_a_quantized_model_with_an_adapter_trains_on_a_cpu(tmp_path):
    quantizing = pytest.importorskip("bitsandbytes")
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig

    saved(tiny.classifier(hidden_size=64, intermediate_size=64, initializer_range=0.2).base_model, tmp_path / "model")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["classifier"])
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model", quantization_config=config)
    layers = [layer for layer in model.modules() if isinstance(layer, quantizing.nn.Linear4bit)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True  # as on the processors where it repacks
    trainer = prepared(tmp_path, get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2)))
    assert np.isfinite(trainer.train().training_loss) and "linear probe" in " ".join(trainer.audience_summary)
    assert layers and not any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)
