import json
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mock_hub import card_errors, mock_hub
from peft import LoraConfig, get_peft_model
from safetensors.torch import load
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    Trainer,
)

from audience_reg import Corpus, score
from audience_reg.errors import InputError
from audience_reg.models import PooledTransformerForSequenceClassification, build_classifier
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.hub.files import public_name
from audience_reg.training.hub.model_card import model_card
from audience_reg.training.trainer import AudienceTrainer

TOKEN, WORD, REPOSITORY = "hf_markertoken", "markerword", "someone/classifier"
TEXTS = ["Aliens built the bridge. Share now!", "The council opened the bridge today."] * 4
LABELS = ["fake", "real"]
AUDIENCES = {"audience_texts": [[f"{WORD} fan", f"I like {WORD}"]] * len(TEXTS)}
COMMON = {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
# The user encoder that is trained jointly, since its words and weights go into checkpoints.
JOINT = {"freeze_user_encoder": False, "article_user_weight": 0.1}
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


def make_trainer(folder, model=None, columns=None, options=None, **args):
    default, tokenizer = cnn()
    if model is not None:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "bridge", "aliens"]
        tokenizer = BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=32)
    rows = Dataset.from_dict({**tokenizer(TEXTS), "labels": [0, 1] * 4, **(columns or {})})
    settings = {"max_steps": 2, "save_steps": 1, "hub_model_id": REPOSITORY, "hub_token": TOKEN, "use_cpu": True}
    settings |= {} if columns else {"article_user_weight": 0, "user_user_weight": 0}
    return AudienceTrainer(
        args=AudienceTrainingArguments(folder / "out", disable_tqdm=True, **settings | args),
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


def example_of(hub):
    code = hub.files[REPOSITORY]["README.md"].decode().split("```python")[1].split("```")[0]
    return code.replace(", trust_remote_code=True", "")  # remote code would replace our registered classes


def assert_download_predicts_the_same(hub, trainer):
    """Runs the example on the uploaded card."""
    example = {}
    exec(example_of(hub), example)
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
    trainer.push_to_hub(private=True)
    assert set(hub.files[REPOSITORY]) == CNN_FILES
    assert (hub.private[REPOSITORY], hub.tokens, hub.revisions) == (True, {TOKEN}, ["main"])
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
    pushing = {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True, **JOINT}
    trainer = make_trainer(tmp_path, columns=AUDIENCES, **pushing)
    trainer.train()
    assert len(hub.commits) == (0 if strategy == "end" else 2)
    trainer.save_model(tmp_path / "saved")
    assert set(hub.files[REPOSITORY]) == CNN_FILES | {f"{folder}/{name}" for folder in folders for name in CNN_FILES}
    assert_users_stayed_in_checkpoints(hub, trainer, tmp_path)


def test_a_hyperparameter_search_leaves_nothing_in_the_upload(hub, tmp_path):
    options = {"model_init": lambda: cnn()[0]}
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint", **JOINT}
    trainer = make_trainer(tmp_path, columns=AUDIENCES, options=options, **pushing)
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


def test_the_mock_hub_refuses_a_missing_branch_and_an_invalid_card(hub):
    api = HfApi(token=TOKEN)
    api.create_repo(REPOSITORY)
    with pytest.raises(RevisionNotFoundError):
        api.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=REPOSITORY, revision="draft")
    card = b"""---
model-index:
- name: a
  results: [{task: {type: a}, dataset: {name: a b, type: a b}, metrics: [{type: f1, value: 1}]}]
---
"""
    with pytest.raises(ValueError, match="required pattern"):
        api.upload_file(path_or_fileobj=card, path_in_repo="README.md", repo_id=REPOSITORY)
    assert not hub.commits


def test_a_push_to_a_new_revision_makes_the_branch(hub, tmp_path):
    trainer = make_trainer(tmp_path, push_to_hub=True, hub_revision="training", hub_always_push=True)
    trainer.train()
    trainer.push_to_hub(revision="team/draft")
    assert hub.revisions == ["training", "training", "team/draft"]
    assert (set(hub.branches[REPOSITORY, "team/draft"]), hub.files[REPOSITORY]) == (CNN_FILES, {})


@pytest.mark.parametrize(("strategy", "public"), [("end", 0), ("every_save", 1)])
def test_a_private_push_makes_the_trainers_new_repository_private_first(hub, tmp_path, caplog, strategy, public):
    trainer = make_trainer(tmp_path, push_to_hub=True, hub_strategy=strategy, max_steps=1)
    trainer.train()
    trainer.push_to_hub(private=True)
    assert (hub.private[REPOSITORY], hub.public_commits, len(hub.commits)) == (True, public, public + 1)
    assert ("were public" in caplog.text) == bool(public)


def test_nothing_private_is_sent_to_a_public_repository_that_was_in_use(hub, tmp_path):
    hub.files[REPOSITORY] = {"config.json": b"{}"}
    for pushing in (True, False):
        with pytest.raises(InputError, match="is public"):
            make_trainer(tmp_path, push_to_hub=pushing).push_to_hub(private=True)
    with pytest.raises(InputError, match="is public"):
        make_trainer(tmp_path, push_to_hub=True, hub_private_repo=True)
    assert not hub.commits and not hub.private.get(REPOSITORY)


def test_every_process_saves_alike_and_only_the_first_talks_to_the_hub(hub, tmp_path, monkeypatch):
    """FSDP and DeepSpeed gather the weights in `save_model`, and hang if one process leaves a call out."""
    calls, save = [], Trainer.save_model
    monkeypatch.setattr(Trainer, "save_model", lambda *args, **kw: calls.append(len(hub.received)) or save(*args, **kw))
    trainer = make_trainer(tmp_path)
    for first in (False, True):
        trainer.is_world_process_zero = lambda first=first: first
        trainer.push_to_hub()
        assert len(hub.commits) == first
    assert calls == [0] * 4


@pytest.mark.parametrize("saved_in", ["out", "elsewhere"])
def test_what_score_has_stored_is_uploaded_for_as_long_as_it_is_of_these_weights(hub, tmp_path, saved_in):
    trainer = make_trainer(tmp_path, max_steps=8, learning_rate=0.05, save_strategy="no")
    trainer.train()
    folder = tmp_path / saved_in
    trainer.save_model(folder)
    texts = [f"{text} {'now ' * (number // 8)}" for number, text in enumerate(TEXTS * 10)][8:]
    score(folder, Corpus.from_tables({"id": list(range(72)), "text": texts, "label": LABELS * 36}), save=True)
    stored = (folder / "thresholds.json").read_bytes()
    loaded = make_trainer(tmp_path / "later", options={"model": type(trainer.model).from_pretrained(folder)})
    for pushing in (trainer, trainer, loaded):
        pushing.push_to_hub()
        assert hub.files[REPOSITORY]["thresholds.json"] == stored
        card = ModelCard(hub.files[REPOSITORY]["README.md"].decode())
        assert "| test_macro_f1 |" in card.text and card.data.eval_results and "\n\n## Limits" in card.text

    trainer.model.classifier.bias.data += torch.tensor([1.0, 0])
    for _ in range(2):
        trainer.push_to_hub()
        assert "thresholds.json" not in hub.files[REPOSITORY]
        assert b"test_macro_f1" not in hub.files[REPOSITORY]["README.md"]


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
        "labels.json",
    }
    assert json.loads(files["labels.json"])["id2label"] == {"0": "a", "1": "b", "2": "c"}
    metadata = ModelCard(files["README.md"].decode()).data
    assert (metadata.library_name, metadata.base_model) == ("peft", "someone/base")
    assert_download_predicts_the_same(hub, trainer)


def test_an_upload_replaces_the_files_of_an_earlier_model_and_keeps_the_owners_own(hub, tmp_path):
    hub.files["someone/base"] = {file.name: file.read_bytes() for file in bert(tmp_path / "base").iterdir()}
    hub.files[REPOSITORY] = {"LICENSE": b"mine", "notes/config.json": b"{}"}
    make_trainer(tmp_path / "cnn").push_to_hub()
    base = AutoModelForSequenceClassification.from_pretrained("someone/base")
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2))
    make_trainer(tmp_path / "adapter", model).push_to_hub()
    assert not {"config.json", "model.safetensors", "cnn.py", "classifier.py"} & set(hub.files[REPOSITORY])
    merged = make_trainer(tmp_path / "merged", model.merge_and_unload())
    merged.push_to_hub()
    assert set(hub.files[REPOSITORY]) == COMMON | {"LICENSE", "notes/config.json"}
    assert b"transformers 5" not in hub.files[REPOSITORY]["README.md"]
    assert_download_predicts_the_same(hub, merged)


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
    metrics = {"test_macro_f1": 0.75, "test_precision_fake": 0.5, "test_recall_fake": 1.0, "test_f1_fake": 2 / 3}
    metrics |= {"test_f1_<b>a|b": 0.125, "test_runtime": 3.0}
    trainer.card_facts.update(data="news", setup="description", base_model="cnn", label_fraction=0.1, metrics=metrics)
    trainer.create_model_card(license="mit", tags="rumours")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    for line in [
        "| Data | news |",
        "| Setup | description |",
        "| Share of the labels used | 0.1 |",
        "| test_macro_f1 | 0.75 |",
        "| fake | 0.5 | 1 | 0.6667 |",
        r"| \<b\>a\|b |  |  | 0.125 |",
        "A score is no fact check",
        "not calibrated",
        "trust_remote_code=True",
        "transformers 5.2 or later",
    ]:
        assert line in card.text
    assert (card.data.license, card.data.tags, card.data.base_model) == ("mit", ["audience-reg", "rumours"], None)
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("test_macro_f1", 0.75)]


def test_the_card_gives_intervals_thresholds_findings_and_what_the_audiences_did(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(AudienceTrainer, "audience_summary", ["Found 40 users."])
    row = {
        "share": 0.05,
        "threshold": 0.9,
        "articles": 41,
        "recall": (0.27, 0.2, 0.35),
        "precision": (0.95, 0.84, 0.99),
    }
    trainer.card_facts.update(
        data="my corpus",
        base_model="ngrams",
        labels=150,
        metrics={"test_macro_f1": 0.75, "test_f1_fake": 0.5, "test_r2": 0.25},
        intervals={"test_macro_f1": (0.625, 0.875), "test_f1_fake": (0.25, 0.75), "test_r2": (None, 0.5)},
        estimate="By cross-validation.",
        calibration="Calibrated on 150 labels.",
        thresholds=[{"label": "real", **row}, {"label": "fake", **row, "precision": (None, None, None)}],
        findings=["The group alone predicts the label."],
    )
    card = model_card(trainer)
    for line in [
        "| Labelled articles trained on | 150 |",
        "- Found 40 users.",
        "By cross-validation.",
        "| test_macro_f1 | 0.75 (0.625 to 0.875) |",
        "| test_r2 | 0.25 (up to 0.5) |",
        "| fake |  |  | 0.5 (0.25 to 0.75) |",
        "| real | 5% | 0.9 | 41 | 95% (84% to 99%) | 27% (20% to 35%) |",
        "| fake | 5% | 0.9 | 41 |  | 27% (20% to 35%) |",
        "- The group alone predicts the label.",
        "- Calibrated on 150 labels.",
    ]:
        assert line in card.text.splitlines()
    assert "not calibrated" not in card.text and card.data.base_model is None
    result = card.data.eval_results[0]
    assert (result.dataset_name, result.dataset_type) == ("my corpus", "my-corpus")
    assert "0.625 to 0.875" in result.metric_name


@pytest.mark.parametrize(
    ("task", "labels", "read"),
    [
        ("single_label_classification", LABELS, lambda logits: logits.softmax(0).max()[None]),
        ("multi_label_classification", LABELS, lambda logits: logits.sigmoid().sort(descending=True).values),
        ("regression", ["target"], lambda logits: logits),
    ],
)
@pytest.mark.parametrize("adapter", [False, True])
def test_the_cards_example_gives_the_scores_of_its_task(hub, tmp_path, task, labels, read, adapter):
    hub.files["someone/base"] = {file.name: file.read_bytes() for file in bert(tmp_path / "base").iterdir()}
    settings = {"id2label": dict(enumerate(labels)), "problem_type": task, "ignore_mismatched_sizes": True}
    model = AutoModelForSequenceClassification.from_pretrained("someone/base", **settings)
    trainer = make_trainer(tmp_path, get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2)) if adapter else model)
    trainer.push_to_hub()
    example = {}
    exec(example_of(hub).replace("\nclassify(", "\nanswer = classify("), example)
    logits = trainer.model.eval()(**trainer.processing_class("The text of an article.", return_tensors="pt")).logits
    assert [entry["score"] for entry in example["answer"]] == pytest.approx(read(logits[0]).tolist(), abs=1e-6)


@pytest.fixture(scope="module")
def idle_trainer(tmp_path_factory):
    return make_trainer(tmp_path_factory.mktemp("idle"))


MARKUP = [
    "<img src=x>",
    "[a](b)",
    "# ",
    "- ",
    "1. ",
    "> ",
    "---",
    "```",
    "**",
    "_",
    "|",
    "&amp;",
    "a+b",
    "新闻",
    "😀",
    "\\",
]


@given(
    st.lists(st.sampled_from([*MARKUP, "\n", " ", "a", "https://example.org"])).map(lambda parts: "".join(parts) + "z")
)
def test_any_name_gives_a_valid_card_and_is_shown_as_it_is(idle_trainer, text):
    idle_trainer.model.config.id2label = {0: text, 1: "real"}
    idle_trainer.card_facts.update(data=text, setup=text, findings=[text], estimate=text, metrics={"test_f1": 0.5})
    with patch.object(AudienceTrainer, "audience_summary", [text]):
        card = model_card(idle_trainer, dataset_tags=text, finetuned_from=text)
    assert card_errors(str(card)) == []
    blocks = MarkdownIt().enable("table").parse(card.text)
    pieces = [piece for block in blocks for piece in block.children or ()]
    assert {piece.type for piece in pieces} <= {"text", "softbreak", "code_inline"}
    assert [piece.content for piece in pieces].count(" ".join(text.split())) >= 4


def test_a_tuned_sentence_encoder_is_uploaded_with_its_pooling(hub, tmp_path):
    settings = {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling")],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    }
    (bert(tmp_path / "base") / "1_Pooling").mkdir()
    for name, content in settings.items():
        (tmp_path / "base" / name).write_text(json.dumps(content))
    columns = {"id": list("abcdefgh"), "labels": [None] * 8, "audience_ids": [["ann"], ["bo"], ["cy"], ["di"]] * 2}
    trainer = make_trainer(tmp_path, AutoModel.from_pretrained(tmp_path / "base"), columns)
    trainer.train()
    trainer.push_to_hub()
    assert {name: json.loads(hub.files[REPOSITORY][name]) for name in settings} == settings
    assert b"feature-extraction" in hub.files[REPOSITORY]["README.md"]
