import json

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from huggingface_hub.errors import HfHubHTTPError
from mock_hub import mock_hub
from peft import LoraConfig, get_peft_model
from safetensors.torch import load
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    TrainingArguments,
)

from audience_reg.models import PooledTransformerForSequenceClassification, build_classifier
from audience_reg.training.hub.model_card import public_name
from audience_reg.training.hub.publishing import PublishingTrainer
from audience_reg.training.trainer import AudienceTrainer

TOKEN, WORD, REPOSITORY = "hf_markertoken", "markerword", "someone/classifier"
TEXTS = ["Aliens built the bridge. Share now!", "The council opened the bridge today."] * 4
LABELS = ["fake", "real"]
AUDIENCES = {"audience_texts": [[f"{WORD} fan", f"I like {WORD}"]] * len(TEXTS)}
COMMON = {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
CNN_FILES = COMMON | {"cnn.py", "classifier.py"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


def cnn():
    torch.manual_seed(0)
    return build_classifier("cnn", TEXTS, LABELS, embedding_size=8, feature_maps=4)


def bert(folder):
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertForSequenceClassification(BertConfig(vocab_size=30, **size)).save_pretrained(folder)
    return folder


def make_trainer(folder, model=None, trainer_class=PublishingTrainer, columns=None, options=None, **args):
    default, tokenizer = cnn()
    if model is not None:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "bridge", "aliens"]
        tokenizer = BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=32)
    rows = Dataset.from_dict({**tokenizer(TEXTS), "labels": [0, 1] * 4, **(columns or {})})
    settings = {"max_steps": 2, "save_steps": 1, "hub_model_id": REPOSITORY, "hub_token": TOKEN, "use_cpu": True}
    return trainer_class(
        args=TrainingArguments(folder / "out", disable_tqdm=True, **settings | args),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        **(options or {"model": model or default}),
    )


def assert_absent(contents, *markers):
    assert contents
    for marker in markers:
        assert not any(str(marker).encode() in content for content in contents), marker


def contents(folder):
    return [file.read_bytes() for file in folder.rglob("*") if file.is_file()]


def assert_download_predicts_the_same(hub, trainer):
    """Runs the example on the uploaded card."""
    example = {}
    code = hub.files[REPOSITORY]["README.md"].decode().split("```python")[1].split("```")[0]
    exec(code.replace(", trust_remote_code=True", ""), example)  # remote code would replace our registered classes
    ours = trainer.model.eval()(**trainer.processing_class(TEXTS[:2], padding=True, return_tensors="pt")).logits
    theirs = example["classify"](TEXTS[:2], top_k=None, function_to_apply="none")
    torch.testing.assert_close(
        torch.tensor([[entry["score"] for entry in row] for row in theirs]), ours.sort(descending=True).values
    )


def test_an_upload_holds_the_fixed_files_whatever_lies_in_the_output_folder(hub, tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.train()
    for name in ("users.csv", "notes.py", "adapter_model.safetensors", "tokenizer.model", "README.md", "runs/log"):
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "out" / name).write_text(WORD)
    trainer.push_to_hub(private=True, revision="draft")
    assert set(hub.files[REPOSITORY]) == CNN_FILES
    assert (hub.private[REPOSITORY], hub.tokens, hub.revisions) == (True, {TOKEN}, ["draft"])
    assert_absent(hub.received, WORD, TOKEN, tmp_path)
    assert_absent(contents(tmp_path / "out"), TOKEN)
    assert trainer.args.hub_token == TOKEN
    assert_download_predicts_the_same(hub, trainer)


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [
        ("end", []),
        ("every_save", []),
        ("checkpoint", ["last-checkpoint"]),
        ("all_checkpoints", ["checkpoint-1", "checkpoint-2"]),
    ],
)
def test_no_hub_strategy_sends_users_optimizer_state_or_the_token(hub, tmp_path, strategy, folders):
    pushing = {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True}
    trainer = make_trainer(tmp_path, trainer_class=AudienceTrainer, columns=AUDIENCES, **pushing)
    trainer.train()
    assert len(hub.commits) == (0 if strategy == "end" else 2)
    trainer.save_model(tmp_path / "saved")
    assert set(hub.files[REPOSITORY]) == CNN_FILES | {f"{folder}/{name}" for folder in folders for name in CNN_FILES}
    assert_users_stayed_in_checkpoints(hub, trainer, tmp_path)


def test_a_hyperparameter_search_leaves_nothing_in_the_upload(hub, tmp_path):
    options = {"model_init": lambda: cnn()[0]}
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint"}
    trainer = make_trainer(tmp_path, trainer_class=AudienceTrainer, columns=AUDIENCES, options=options, **pushing)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)}, n_trials=2, backend="optuna"
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert list((tmp_path / "out").glob("run-*/checkpoint-*"))
    assert {path.removeprefix("last-checkpoint/") for path in hub.files[REPOSITORY]} == CNN_FILES
    assert_users_stayed_in_checkpoints(hub, trainer, tmp_path)


def assert_users_stayed_in_checkpoints(hub, trainer, folder):
    assert any(WORD.encode() in content for content in contents(folder / "out")), "the marker was never used"
    assert_absent(contents(folder / "out"), TOKEN)
    assert_absent([*hub.received, *contents(folder / "saved")], WORD, TOKEN)
    assert load(hub.files[REPOSITORY]["model.safetensors"]).keys() == cnn()[0].state_dict().keys()
    assert b"| `article_user_weight` | 0.1 |" in hub.files[REPOSITORY]["README.md"]
    assert_download_predicts_the_same(hub, trainer)


def test_a_refused_upload_warns_during_training_and_raises_at_the_end(hub, tmp_path, caplog):
    hub.refuse_commits = True
    trainer = make_trainer(tmp_path, push_to_hub=True)
    trainer.train()
    with pytest.raises(HfHubHTTPError, match="may not write"):
        trainer.push_to_hub()
    assert "upload during training failed" in caplog.text
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_background_upload_outlives_the_call(hub, tmp_path):
    make_trainer(tmp_path).push_to_hub(blocking=False).result()
    assert set(hub.files[REPOSITORY]) == CNN_FILES


def test_an_adapter_on_a_hub_model_is_uploaded_and_predicts_the_same(hub, tmp_path):
    hub.files["someone/base"] = {file.name: file.read_bytes() for file in bert(tmp_path / "base").iterdir()}
    base = AutoModelForSequenceClassification.from_pretrained(
        "someone/base", id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2))
    trainer = make_trainer(tmp_path, model, learning_rate=0.1, push_to_hub=True)
    trainer.train()
    trainer.save_model()
    files = hub.files[REPOSITORY]
    assert set(files) == COMMON - {"config.json", "model.safetensors"} | {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    metadata = ModelCard(files["README.md"].decode()).data
    assert (metadata.library_name, metadata.base_model) == ("peft", "someone/base")
    assert_download_predicts_the_same(hub, trainer)


def test_an_adapter_on_a_local_model_names_no_path_and_warns(hub, tmp_path, caplog):
    base = AutoModelForSequenceClassification.from_pretrained(bert(tmp_path / "base"))
    make_trainer(tmp_path, get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2))).push_to_hub()
    assert_absent(hub.received, tmp_path)
    assert "merge_and_unload" in caplog.text


def test_a_local_backbone_and_local_data_leave_no_path(hub, tmp_path):
    trainer = make_trainer(tmp_path, PooledTransformerForSequenceClassification.from_backbone(bert(tmp_path / "base")))
    trainer.card_facts["data"] = [tmp_path / "corpus", f"https://me:{TOKEN}@example.org/news.zip?key={TOKEN}"]
    trainer.push_to_hub()
    assert set(hub.files[REPOSITORY]) == COMMON | {"pooled_transformer.py", "classifier.py"}
    assert_absent(hub.received, tmp_path, TOKEN)
    assert b"| Data | corpus, news.zip |" in hub.files[REPOSITORY]["README.md"]
    assert json.loads(hub.files[REPOSITORY]["config.json"])["text_config"]["model_type"] == "bert"
    assert_download_predicts_the_same(hub, trainer)


@pytest.mark.parametrize(
    ("source", "name"), [("org/model", "org/model"), (r"C:\Users\me\news", "news"), ("../a/b/", "b"), ("~/c", "c")]
)
def test_only_a_hub_id_keeps_its_slash(source, name):
    assert public_name(source) == name


def test_the_card_gives_data_setup_weights_metrics_per_class_and_limits(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.model.config.id2label = {0: "fake", 1: "<b>a|b"}
    trainer.args.article_user_weight = 0.25
    metrics = {"test_macro_f1": 0.75, "test_precision_fake": 0.5, "test_recall_fake": 1.0, "test_f1_fake": 2 / 3}
    metrics |= {"test_f1_<b>a|b": 0.125, "test_runtime": 3.0}
    trainer.card_facts.update(data="news", setup="description", base_model="cnn", label_fraction=0.1, metrics=metrics)
    trainer.create_model_card(license="mit", tags="rumours")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    for line in [
        "| Data | news |",
        "| Setup | description |",
        "| Share of the labels used | 0.1 |",
        "| `article_user_weight` | 0.25 |",
        "| test_macro_f1 | 0.75 |",
        "| fake | 0.5 | 1 | 0.6667 |",
        r"| \<b\>a\|b |  |  | 0.125 |",
        "A score is no fact check",
        "trust_remote_code=True",
    ]:
        assert line in card.text
    assert (card.data.license, card.data.tags, card.data.base_model) == ("mit", ["audience-reg", "rumours"], None)
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("test_macro_f1", 0.75)]


def test_the_card_reports_the_evaluation_of_the_weights_that_were_kept(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "f1_fake"}
    trainer = make_trainer(tmp_path, max_steps=3, eval_strategy="steps", eval_steps=1, **best)
    scores = iter([0.25, 0.75, 0.5, 0.125])
    trainer.compute_metrics = lambda _: {"f1_fake": next(scores)}
    for action, expected in [(trainer.train, 0.75), (trainer.evaluate, 0.125)]:
        action()
        trainer.create_model_card()
        assert f"| fake |  |  | {expected} |" in (tmp_path / "out" / "README.md").read_text()
