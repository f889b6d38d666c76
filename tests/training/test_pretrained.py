"""What a pretrained model gets: a head from a linear probe, a fitted projection, and tuning without labels."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, Trainer, TrainingArguments

from audience_reg import Corpus, InputError, Run, train
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Task
from audience_reg.models.last_layer import output_layer
from audience_reg.training.checkpoints import FILE
from audience_reg.training.head import probe
from audience_reg.training.targets import first_pass, table

LOG = tiny.planted()[1]
KINDS = np.arange(96) % 2
# Each class has words of its own at every place, so that even a random encoder tells them apart.
TEXTS = [" ".join(f"w{3 * (row % 2) + (row * place) % 3}" for place in range(1, 4 + row % 3)) for row in range(96)]
ROWS = [
    {"id": f"a{row}", **tiny.tokenizer()(text), "labels": row % 2 if row < 24 else None}
    for row, text in enumerate(TEXTS)
]
UNLABELLED = [{name: value for name, value in row.items() if name != "labels"} for row in ROWS]


def pretrained(folder, family="bert", kind=AutoModelForSequenceClassification, **settings):
    """A loaded backbone under a new head."""
    if not (folder / family).exists():
        tiny.classifier(family, initializer_range=0.5).base_model.save_pretrained(folder / family)
        tiny.tokenizer().save_pretrained(folder / family)
    torch.manual_seed(0)
    return kind.from_pretrained(folder / family, **settings)


def started(folder, model, rows=ROWS, extra=None, **settings):
    """A trainer after one step that moves nothing."""
    settings = {"max_steps": 1, "learning_rate": 0.0, **settings}
    return tiny.train(folder / "out", model, tuple(rows), {"shares": LOG, **(extra or {})}, **settings)


def logits(trainer):
    return trainer.predict(UNLABELLED).predictions


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_head_of_every_family_knows_the_classes_before_any_step(tmp_path, family):
    trainer = started(tmp_path, pretrained(tmp_path, family, initializer_range=0.02))
    assert "linear probe, fitted to 24 labels and 72 pseudo-labels" in trainer.audience_summary[-1]
    assert (logits(trainer).argmax(1) == KINDS).mean() > 0.9


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_an_adapter_starts_from_a_probe_which_is_saved_with_it(tmp_path, family):
    model = get_peft_model(pretrained(tmp_path, family), LoraConfig(task_type="SEQ_CLS", r=2))
    trainer = started(tmp_path, model)
    assert (logits(trainer).argmax(1) == KINDS).mean() > 0.9
    trainer.save_model(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "adapter_model.safetensors").values()
    assert any(np.array_equal(weight, output_layer(model).weight.detach()) for weight in saved)


@pytest.mark.parametrize("standardise", [False, True])
def test_several_labels_and_a_number_get_a_probe_too(tmp_path, standardise):
    several = [{**row, "labels": None if n >= 24 else [n % 2, 1 - n % 2, 0]} for n, row in enumerate(ROWS)]
    found = logits(started(tmp_path, pretrained(tmp_path, num_labels=3), several)) > 0
    assert (found == np.column_stack([KINDS, 1 - KINDS, 0 * KINDS])).mean() > 0.9
    numbers = [{**row, "labels": None if n >= 24 else 500.0 + 100 * (n % 2)} for n, row in enumerate(ROWS)]
    values = logits(started(tmp_path, pretrained(tmp_path, num_labels=1), numbers, standardise_targets=standardise))
    assert np.abs(values.ravel() - 500 - 100 * KINDS).mean() < 25


def test_a_head_that_the_caller_has_put_in_gets_a_probe(tmp_path):
    model = pretrained(tmp_path)
    model.classifier = torch.nn.Linear(16, 2)
    assert (logits(started(tmp_path, model)).argmax(1) == KINDS).mean() > 0.9


def test_the_probe_is_scikit_learns_logistic_and_ridge_regression():
    rng = np.random.default_rng(0)
    features = (5 + rng.normal(size=(300, 8)) * np.arange(1, 9)).astype(np.float32)
    labels = np.argsort(np.argsort(features[:, 7] + 5 * rng.normal(size=300))) // 100  # three even classes
    penalty = probe.PENALTY * features.var(0).sum()
    task = Task(SINGLE_LABEL, 3)
    ours = probe.fit_probe(task, features, task.targets(labels), labels >= 0, has_bias=True)
    theirs = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=5000).fit(features.astype(float), labels)
    np.testing.assert_allclose(softmax(ours.logits(features), 1), theirs.predict_proba(features), atol=0.01)
    ours = probe.fit_probe(Task(REGRESSION, 1), features, 7.0 * labels[:, None], labels >= 0, has_bias=True)
    np.testing.assert_allclose(
        ours.logits(features)[:, 0], Ridge(penalty).fit(features, 7 * labels).predict(features), atol=0.02
    )


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", [SINGLE_LABEL, MULTI_LABEL])
def test_the_probe_ranks_a_rare_class_and_keeps_its_probabilities_true(kind, has_bias):
    rng = np.random.default_rng(0)
    is_rare = rng.random(3000) < 0.04
    features = (30 + rng.normal(size=(3000, 20)) + 0.8 * is_rare[:, None]).astype(np.float32)
    features[:, 0] = 30 + 0.1 * rng.normal(size=3000)
    targets = np.column_stack([~is_rare, is_rare]).astype(float)
    found = probe.fit_probe(Task(kind, 2), features, targets, np.ones(3000, bool), has_bias=has_bias).logits(features)
    scores = (softmax(found, 1) if kind == SINGLE_LABEL else expit(found))[:, 1]
    assert average_precision_score(is_rare, scores) > 0.8
    assert scores.mean() == pytest.approx(is_rare.mean(), abs=0.01)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("how", ["loaded", "loaded and copied", "one step", "one step of Trainer", "frozen", "probed"])
def test_a_head_that_the_caller_has_trained_is_never_overwritten(tmp_path, family, how):
    model = pretrained(tmp_path, family)
    if "loaded" in how:
        model.save_pretrained(tmp_path / "whole")
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "whole")
        model = copy.deepcopy(model) if "copied" in how else model
    elif how == "one step":
        model(torch.tensor([ROWS[0]["input_ids"]]), labels=torch.tensor([0])).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-4).step()
    elif how == "one step of Trainer":
        args = TrainingArguments(tmp_path / "stock", max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
        Trainer(model, args, train_dataset=Dataset.from_list(ROWS[:24]), processing_class=tiny.tokenizer()).train()
    elif how == "frozen":
        output_layer(model).requires_grad_(False)
    else:
        started(
            tmp_path, model, [{**row, "labels": 1 - n % 2} for n, row in enumerate(ROWS[:24])], article_user_weight=0
        )
    before = output_layer(model).weight.detach().clone()
    assert "kept as it is" in started(tmp_path, model, ROWS[:24], article_user_weight=0).audience_summary[-1]
    assert_close(output_layer(model).weight.detach(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "is_refitted"), [({}, True), ({"linear_probe": False}, False), ({"frozen": True}, False)]
)
def test_scores_that_have_drifted_towards_one_class_are_brought_back(tmp_path, settings, is_refitted):
    model = pretrained(tmp_path)
    settings = dict(settings)
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor([1.0, -1.0]))
    model.classifier.requires_grad_(not settings.pop("frozen", False))
    trainer = started(tmp_path, model, **settings)
    share = softmax(logits(trainer), 1)[:, 1].mean()
    assert share == (pytest.approx(0.5, abs=0.08) if is_refitted else pytest.approx(expit(-2)))


def test_where_no_probe_can_be_fitted_the_trainer_says_so_and_trains(tmp_path):
    model = pretrained(tmp_path)
    model.classifier = torch.nn.Sequential(model.classifier, torch.nn.Tanh())
    trainer = started(tmp_path, model, learning_rate=0.1)
    assert any("No linear probe can be fitted" in line for line in trainer.audience_summary)
    assert trainer.state.global_step == 1


def test_the_probe_can_be_switched_off_and_a_model_that_learned_nothing_says_so(tmp_path, caplog):
    model = pretrained(tmp_path)
    model.classifier.weight.data[:] = 0
    trainer = started(tmp_path, model, linear_probe=False)
    assert not model.classifier.weight.any()
    assert "has learned little from its teacher" in trainer.audience_summary[-1] and "Caution" in caplog.text


def test_training_that_undoes_the_probe_says_so_with_the_cause(tmp_path):
    trainer = started(tmp_path, pretrained(tmp_path), optim="adamw_torch", learning_rate=30.0, max_steps=4)
    assert "far less than the linear probe" in trainer.audience_summary[-1]
    assert "learning rate of 30" in trainer.audience_summary[-1]


def test_the_rows_are_read_once_for_teacher_projection_and_probe_and_not_at_all_the_next_time(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    read, run = [], first_pass.RowReader._run

    def counting(self, rows, dropout=False):
        read.append(0 if dropout else len(rows))
        return run(self, rows, dropout=dropout)

    monkeypatch.setattr(first_pass.RowReader, "_run", counting)
    cold = started(tmp_path, pretrained(tmp_path))
    assert sum(read) == 1 + len(set(TEXTS))  # and one row that shows the vectors' widths
    read.clear()
    assert_close(tiny.weights(started(tmp_path, pretrained(tmp_path))), tiny.weights(cold), rtol=0, atol=0)
    assert sum(read) == 1


def test_a_stream_gets_the_probe_that_the_same_rows_do(tmp_path):
    listed = started(tmp_path, pretrained(tmp_path))
    stream = Dataset.from_list(ROWS).to_iterable_dataset()
    streamed = tiny.train(
        tmp_path / "out", pretrained(tmp_path), stream, {"shares": LOG}, max_steps=1, learning_rate=0.0
    )
    assert_close(tiny.weights(streamed), tiny.weights(listed))


def test_the_projection_is_a_ridge_regression():
    rng = np.random.default_rng(0)
    articles = 3 + rng.normal(size=(200, 12)).astype(np.float32)
    audiences = articles[:, :4] + rng.normal(size=(200, 4))
    fitted = table.fit_projection(articles, audiences)
    ridge = Ridge(table.PENALTY * articles.var(0).sum()).fit(articles, audiences)
    expected = ridge.predict(articles) - audiences.mean(0)
    expected *= table.LENGTH / np.sqrt(np.square(expected).sum(1).mean())
    np.testing.assert_allclose(articles @ fitted.matrix + fitted.offset, expected, atol=1e-3)


def test_a_resumed_run_keeps_its_projection_and_fits_no_second_probe(tmp_path):
    settings = {"max_steps": 4, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2}
    unbroken = started(tmp_path, pretrained(tmp_path), **settings)
    assert "projection_matrix" in load_file(tmp_path / "out" / "checkpoint-2" / FILE)
    resumed = tiny.trainer(tmp_path / "resumed", pretrained(tmp_path), ROWS, {"shares": LOG}, **settings)
    resumed.train(str(tmp_path / "out" / "checkpoint-2"))
    assert_close(tiny.weights(resumed), tiny.weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
@pytest.mark.parametrize("rows", [UNLABELLED, [{**row, "labels": None} for row in ROWS]], ids=["no column", "all None"])
def test_without_labels_the_cosine_losses_tune_a_plain_encoder(tmp_path, kind, rows):
    settings = {"max_steps": 12, "optim": "adamw_torch", "learning_rate": 0.01, "logging_steps": 6}
    trainer = started(tmp_path, pretrained(tmp_path, kind=kind), rows, **settings)
    first, second = (entry["article_user_loss"] for entry in trainer.state.log_history[:2])
    assert second < first and trainer.teacher is None and trainer.loss_weights["prediction_weight"] == 0

    trainer.save_model(tmp_path / "encoder")
    encoder, report = AutoModel.from_pretrained(tmp_path / "encoder", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_close(encoder.state_dict(), trainer.model.base_model.state_dict())
    later = started(tmp_path, AutoModelForSequenceClassification.from_pretrained(tmp_path / "encoder"))
    assert "starts from a linear probe" in later.audience_summary[-1]


def test_an_encoder_without_a_head_refuses_labels(tmp_path):
    with pytest.raises(InputError, match="has no head"):
        started(tmp_path, pretrained(tmp_path, kind=AutoModel))


def test_train_tunes_an_encoder_on_a_corpus_without_labels(tmp_path):
    pretrained(tmp_path)
    log = LOG.assign(user_id="reader-" + LOG["user_id"])
    corpus = Corpus.from_tables(pd.DataFrame({"id": [row["id"] for row in ROWS], "text": TEXTS}), log)
    with pytest.raises(InputError, match=r"has no labels.*--model sentence-transformers"):
        train(corpus, output_dir=tmp_path / "encoder")
    result = train(corpus, Run(model=str(tmp_path / "bert"), training={"max_steps": 2}), tmp_path / "encoder")
    assert "tuned on who shared 96 articles" in result.summary
    assert not any(b"reader-" in file.read_bytes() for file in (tmp_path / "encoder").iterdir())
    assert "feature-extraction" in (tmp_path / "encoder" / "README.md").read_text(encoding="utf-8")
    tuned, untouched = (AutoModel.from_pretrained(tmp_path / name) for name in ("encoder", "bert"))
    assert not torch.equal(tuned.encoder.layer[0].output.dense.weight, untouched.encoder.layer[0].output.dense.weight)
