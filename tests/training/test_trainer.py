"""The default path: fixed user vectors and a teacher, from a share log."""

import copy
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSequenceClassification, Trainer, TrainingArguments

from audience_reg import AudienceCollator, AudienceTeacher, AudienceTrainer, InputError
from audience_reg.models import PooledTransformerForSequenceClassification
from audience_reg.models.recipes import recipe_for
from audience_reg.training.checkpoints import FILE
from audience_reg.training.targets.table import random_projection

ROWS, LOG = tiny.planted()
AUDIENCES = LOG.groupby("article_id", sort=False)["user_id"].agg(list).tolist()
BIOS = {"id": [f"u{n}" for n in range(60)], "text": [f"w{n // 30} w{2 + n % 7} w{9 + n % 5}" for n in range(60)]}


class Vectors:
    """A large part that all users have in common, and a small one that tells the classes apart."""

    def encode(self, ids):
        numbers = np.array([int(user[1:]) for user in ids])
        return 50 + np.column_stack([numbers // 30 * 3, np.sin(numbers), np.cos(numbers)])


def make(folder, data=ROWS, model=None, extra=None, **settings):
    return tiny.trainer(folder, model, data, {"shares": LOG, **(extra or {})}, **{"max_steps": 3, **settings})


def train(*args, **settings):
    made = make(*args, **settings)
    made.train()
    return made


def differ(first, second):
    return any(not torch.allclose(tensor, tiny.weights(second)[name]) for name, tensor in tiny.weights(first).items())


@pytest.fixture(scope="module")
def swapped(tmp_path_factory):
    return train(tmp_path_factory.mktemp("swap"), kind=TrainingArguments)


def test_the_swap_fits_a_teacher_pulls_articles_and_says_so(swapped, tmp_path, capsys):
    hidden = np.arange(24, 96)
    assert (swapped.teacher.probabilities[hidden].argmax(1) == hidden % 2).mean() > 0.95
    assert swapped.model_wrapped is swapped.model and swapped.user_encoder is None
    assert min(swapped.state.log_history[0][name] for name in ("article_user_loss", "teacher_loss")) > 0
    train(tmp_path)
    said = capsys.readouterr().err
    assert "24 labelled and 72 unlabelled" in said and f"{len(LOG)} shares" in said and "who shared" in said


def test_one_update_equals_the_loss_written_as_loops(tmp_path):
    model = tiny.classifier()
    start, weights = copy.deepcopy(model), {"article_user_weight": 0.3, "teacher_weight": 0.7, "prediction_weight": 0.5}
    whole = {"per_device_train_batch_size": 96, "max_steps": 1, "train_sampling_strategy": "sequential"}
    trained = train(tmp_path, model=model, save_strategy="steps", **weights, **whole)
    targets = torch.from_numpy(load_file(tmp_path / "checkpoint-1" / FILE)["targets"])[:, :16]
    loss = 0
    for row, target, judged in zip(ROWS, targets, torch.from_numpy(trained.teacher.probabilities), strict=True):
        ids = torch.tensor([row["input_ids"]])
        logits, article = (
            start(ids).logits,
            start.bert(ids)[0][0, 0] @ torch.from_numpy(random_projection(16, 16).matrix),
        )
        if row["labels"] is None:
            loss += 0.7 * cross_entropy(logits, judged[None]) / 72
        else:
            loss += 0.5 * cross_entropy(logits, torch.tensor([row["labels"]])) / 24
        loss += 0.3 * (1 - article @ target / target.norm() / (1 + article @ article).sqrt()) / 96
    loss.backward()
    torch.optim.SGD(start.parameters(), lr=0.3).step()
    assert_close(model.state_dict(), start.state_dict())


@pytest.mark.parametrize("form", ["dataset", "arrow", "file", "column", "frame", "text", "torch", "transform"])
def test_every_form_of_rows_and_log_gives_the_same_weights(swapped, tmp_path, form):
    LOG.rename(columns=str.upper).to_csv(tmp_path / "log.csv", sep=";", index=False)
    texts = tiny.tokenizer().batch_decode([row["input_ids"] for row in ROWS], skip_special_tokens=True)
    data, log = {
        "dataset": (ROWS, Dataset.from_pandas(LOG)),
        "arrow": (tuple(ROWS), pa.Table.from_pandas(pd.concat([LOG, LOG[:9]]))),
        "file": (ROWS, tmp_path / "log.csv"),
        "column": (Dataset.from_list(ROWS).add_column("audience_ids", AUDIENCES), None),
        "frame": (pd.DataFrame(ROWS).set_index("id"), LOG),
        "text": (Dataset.from_list(ROWS).add_column("text", texts), LOG),
        "torch": (Dataset.from_list(ROWS).with_format("torch", ["input_ids", "attention_mask", "labels"]), LOG),
        "transform": (Dataset.from_list(ROWS).with_transform(lambda batch: batch), LOG),
    }[form]
    assert_close(tiny.weights(train(tmp_path / "out", data, extra={"shares": log})), tiny.weights(swapped))


def test_a_stream_learns_what_the_same_rows_do(tmp_path):
    order = {"train_sampling_strategy": "sequential", "max_steps": 6}
    streamed = train(tmp_path, Dataset.from_list(ROWS).to_iterable_dataset(), **order)
    assert_close(tiny.weights(streamed), tiny.weights(train(tmp_path, **order)))


def test_shares_of_articles_outside_the_training_set_change_no_weight(swapped, tmp_path):
    others = pd.DataFrame({"article_id": ["test-1", "test-2"] * 40, "user_id": [f"u{n}" for n in range(80)]})
    trained = train(tmp_path, extra={"shares": pd.concat([others[:50], LOG, others[50:]])})
    assert_close(tiny.weights(trained), tiny.weights(swapped), rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"article_user_weight": 0}, {"user_user_weight": 0}, {"teacher_weight": 0}])
def test_each_term_changes_the_result(swapped, tmp_path, change):
    assert differ(train(tmp_path, **change), swapped)


@pytest.mark.parametrize("users", [None, BIOS, Vectors(), [BIOS, Vectors()]])
def test_users_are_pulled_together_by_the_weight_and_keep_their_spread(tmp_path, users):
    runs = [
        make(
            tmp_path,
            extra={"users": users},
            max_steps=1,
            article_user_weight=1,
            user_user_weight=weight,
            teacher_weight=0,
        )
        for weight in (0, 1, 1000)
    ]
    logs = [run.train().metrics for run in runs]
    assert logs[0]["user_user_loss"] > logs[1]["user_user_loss"] > logs[2]["user_user_loss"]
    assert min(log["user_spread"] for log in logs) > 0.9


def loaded(folder):
    tiny.classifier().save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder)


@pytest.mark.parametrize("pretrained", [True, False])
def test_the_default_pull_is_twice_the_share_of_unlabelled_rows(tmp_path, pretrained):
    def trained(**settings):
        model = loaded(tmp_path / "model") if pretrained else tiny.classifier()
        return train(tmp_path, model=model, extra={"text_encoder": False}, **settings)

    default = trained()
    assert default.loss_weights["article_user_weight"] == 1.5
    assert_close(tiny.weights(default), tiny.weights(trained(article_user_weight=1.5)), rtol=0, atol=0)
    assert differ(default, trained(article_user_weight=0.1))


def test_a_model_is_pretrained_if_its_weights_were_loaded_whatever_its_name(tmp_path):
    whole = loaded(tmp_path)
    around_a_backbone = PooledTransformerForSequenceClassification.from_backbone(tmp_path)
    adapted = get_peft_model(loaded(tmp_path), LoraConfig(task_type="SEQ_CLS"))
    only_named = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tmp_path))
    assert all(recipe_for(model).is_pretrained for model in (whole, copy.deepcopy(whole), around_a_backbone, adapted))
    assert not recipe_for(only_named).is_pretrained


def test_accumulation_gives_the_same_weights_as_one_large_batch(swapped, tmp_path):
    parts = train(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert_close(tiny.weights(parts), tiny.weights(swapped))


def test_audiences_that_fail_the_test_take_no_part_unless_a_weight_is_given(tmp_path):
    data, log = tiny.planted(labelled=96, signal=False)
    stock = Trainer(
        tiny.classifier(dropout=True),
        tiny.arguments(tmp_path, TrainingArguments, max_steps=3),
        train_dataset=Dataset.from_list(data),
        processing_class=tiny.tokenizer(),
    )
    stock.train()
    ours = train(tmp_path, data, tiny.classifier(dropout=True), {"shares": log})
    assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert ours.teacher is None and "cosine losses are off" in ours.audience_summary[-1]
    assert differ(train(tmp_path, data, tiny.classifier(dropout=True), {"shares": log}, article_user_weight=1), ours)


def test_rows_that_bring_judgements_get_no_second_teacher(swapped, tmp_path):
    data = Dataset.from_list(ROWS).add_column("teacher_probs", swapped.teacher.probabilities.tolist())
    trained = train(tmp_path, data)
    assert trained.teacher is None
    assert_close(tiny.weights(trained), tiny.weights(swapped))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_cosine_loss_alone_moves_every_family(tmp_path, family):
    model = tiny.classifier(family)
    start = copy.deepcopy(model.base_model.state_dict())
    train(tmp_path, model=model, max_steps=1, prediction_weight=0, teacher_weight=0, article_user_weight=1)
    assert any(not torch.equal(tensor, start[name]) for name, tensor in model.base_model.state_dict().items())
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_pretrained_classifier_lends_the_teacher_its_encoder(tmp_path, monkeypatch):
    tiny.classifier().save_pretrained(tmp_path / "pretrained")
    model, seen, fit = type(tiny.classifier()).from_pretrained(tmp_path / "pretrained").eval(), [], AudienceTeacher.fit
    expected = model.bert(torch.tensor([ROWS[5]["input_ids"]]))[0][0].mean(0).detach()
    monkeypatch.setattr(AudienceTeacher, "fit", lambda *a, **k: seen.append(k.get("text_vectors")) or fit(*a, **k))
    for classifier, extra in [(model, {}), (None, {}), (model, {"text_encoder": False})]:
        train(tmp_path / "out", model=classifier, extra=extra, max_steps=1)
    assert_close(torch.from_numpy(seen[0][5]), expected)
    assert seen[1:] == [None, None]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_resumed_run_equals_an_unbroken_one_and_checkpoints_hold_no_user(tmp_path, adapter):
    def new(folder):
        model = tiny.classifier(dropout=True)
        if adapter:
            model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"]))
        settings = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2}
        return make(folder, model=model, extra={"users": BIOS}, max_steps=4, freeze_user_encoder=True, **settings)

    unbroken, resumed = new(tmp_path / "unbroken"), new(tmp_path / "resumed")
    unbroken.train()
    checkpoint = tmp_path / "unbroken" / "checkpoint-2"
    resumed.train(str(checkpoint))
    assert_close(tiny.weights(resumed), tiny.weights(unbroken), rtol=0, atol=0)
    weights = "adapter_model.safetensors" if adapter else "model.safetensors"
    assert {file.name for file in checkpoint.rglob("*.safetensors")} == {weights, FILE}
    unbroken.save_model(tmp_path / "saved")
    assert not (tmp_path / "saved" / FILE).exists()


@pytest.mark.parametrize("blank", [None, -100, "filled"])
@pytest.mark.parametrize("task", ["multi_label_classification", "regression"])
def test_several_labels_and_regression_learn_from_unlabelled_rows(tmp_path, task, blank):
    several = task != "regression"
    if blank == "filled":
        blank = [-1.0, -1.0, -1.0] if several else float("nan")
    truth = [[n % 2, 1 - n % 2, int(n % 3 == 0)] if several else n % 2 * 3 - 1 for n in range(96)]
    data = tuple({**row, "labels": blank if row["labels"] is None else truth[n]} for n, row in enumerate(ROWS))
    model = tiny.classifier(classes=3 if several else 1)
    trained = train(tmp_path, data, model, learning_rate=0.01)
    assert model.config.problem_type == task
    assert np.corrcoef(trained.teacher.probabilities[24:, 0], np.arange(72) % 2)[0, 1] > 0.8

    result = trained.predict(data)
    logits, labels = torch.from_numpy(result.predictions[:24]), torch.tensor(truth[:24]).float().reshape(24, -1)
    expected = (binary_cross_entropy_with_logits if several else mse_loss)(logits, labels)
    assert len(result.predictions) == 96 and result.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("cast", [float, bool, np.int8])
def test_classes_may_be_floats_or_booleans(swapped, tmp_path, cast):
    data = tuple({**row, "labels": None if row["labels"] is None else cast(row["labels"])} for row in ROWS)
    assert_close(tiny.weights(train(tmp_path, data)), tiny.weights(swapped))


def test_the_loss_of_a_partly_labelled_set_is_that_of_its_labelled_rows(swapped):
    rows = [{**row, "labels": -100 if n % 3 else row["labels"]} for n, row in enumerate(ROWS[:24])]
    result = swapped.predict(rows)
    expected = cross_entropy(torch.from_numpy(result.predictions), torch.tensor([row["labels"] for row in rows])).item()
    assert [result.metrics["test_loss"], swapped.evaluate(rows)["eval_loss"]] == pytest.approx([expected] * 2)
    assert "test_loss" not in swapped.predict(ROWS[24:]).metrics and "eval_loss" not in swapped.evaluate(ROWS[24:])


def test_a_weighted_loss_is_finite_in_a_batch_without_labels(tmp_path):
    def weighted(output, labels, num_items_in_batch):
        return cross_entropy(output.logits, labels, weight=torch.tensor([1.0, 3.0]))

    options = {"max_steps": 5, "logging_steps": 1, "logging_nan_inf_filter": False}
    trained = train(tmp_path, extra={"compute_loss_func": weighted}, train_sampling_strategy="sequential", **options)
    assert np.isfinite([value for entry in trained.state.log_history for value in entry.values()]).all()


def test_one_transform_serves_training_and_evaluation(tmp_path):
    raw = Dataset.from_dict({"body": ["w1 w2", "w3"] * 4, "y": [0, 1] * 4, "bios": [["w5", "w6"], ["w7"]] * 4})
    raw.set_transform(
        lambda rows: {**tiny.tokenizer()(rows["body"]), "labels": rows["y"], "audience_texts": rows["bios"]}
    )
    assert tiny.train(tmp_path, data=raw, article_user_weight=1).evaluate(raw)["eval_loss"] > 0


def test_the_final_metrics_have_the_terms_under_logging_by_epoch(tmp_path):
    metrics = make(tmp_path, logging_strategy="epoch", max_steps=-1).train().metrics
    assert {"prediction_loss", "teacher_loss", "article_user_loss", "user_user_loss", "user_spread"} < set(metrics)


@pytest.mark.parametrize("freeze", [None, False])
def test_a_collator_sets_the_audience_size_and_its_subclass_sees_the_audiences(tmp_path, freeze):
    class Counting(AudienceCollator):
        seen = 0

        def __call__(self, rows):
            self.seen += sum(len(row.get("audience_texts", ())) for row in rows)
            return super().__call__(rows)

    settings, collator = (
        {"freeze_user_encoder": freeze, "article_user_weight": 1},
        Counting(tiny.tokenizer(), audience_size=10),
    )
    args = tiny.arguments(tmp_path, audience_size=3, **settings)
    before = args.to_dict()
    trained = AudienceTrainer(tiny.classifier(), args, collator, Dataset.from_list(tiny.rows()))
    trained.train()
    assert args.to_dict() == before and collator.seen == sum(len(row["audience_texts"]) for row in tiny.rows())
    assert_close(tiny.weights(trained), tiny.weights(tiny.train(tmp_path, audience_size=10, **settings)))
    assert differ(trained, tiny.train(tmp_path, audience_size=3, **settings))


def test_the_summary_goes_to_the_log_where_that_is_read(tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "audience_reg"):
        train(tmp_path, max_steps=1)
    assert "24 labelled" in caplog.text and "24 labelled" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "log", "message"),
    [
        (lambda rows: rows.remove_columns("id"), LOG, "by their `id` column"),
        (lambda rows: rows, LOG.assign(article_id="x" + LOG["article_id"]), "'xa0', match no `id`, such as 'a0'"),
        (lambda rows: rows.add_column("audience_ids", AUDIENCES), LOG, "Give one of them"),
        (lambda rows: rows.add_column("audience_id", AUDIENCES), None, "audience_id'.*Call it audience_ids"),
        (lambda rows: rows.map(lambda row: {"labels": 1 if row["labels"] else -1}), LOG, "one class is nothing"),
    ],
)
def test_a_log_that_cannot_be_used_is_refused(tmp_path, change, log, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, change(Dataset.from_list(ROWS)), extra={"shares": log})


def test_a_misspelt_column_of_pseudo_labels_is_refused(tmp_path):
    data = Dataset.from_list(ROWS).add_column("teacher_prob", [[0.5, 0.5]] * 96)
    with pytest.raises(InputError, match=r"teacher_prob'.*Call it teacher_probs"):
        train(tmp_path, data, extra={"shares": None}, article_user_weight=0, user_user_weight=0)


def test_a_checkpoint_that_was_cut_off_blocks_neither_a_new_run_nor_a_resumed_one(tmp_path):
    (tmp_path / "checkpoint-9").mkdir()
    train(tmp_path, save_strategy="steps", save_steps=2)
    assert make(tmp_path, max_steps=4).train(True).global_step == 4


def test_predict_keeps_the_targets_of_a_partly_labelled_regression(tmp_path):
    rows = [{**row, "labels": label} for row, label in zip(ROWS, [0.7, None, 2.5, None], strict=False)]
    result = make(tmp_path, model=tiny.classifier(classes=1)).predict(rows)
    np.testing.assert_allclose(result.label_ids, [0.7, np.nan, 2.5, np.nan])
    assert result.metrics["test_loss"] == pytest.approx(np.mean((result.predictions.ravel()[::2] - [0.7, 2.5]) ** 2))


def test_columns_that_a_format_hides_still_teach(swapped, tmp_path):
    data = Dataset.from_list(ROWS).add_column("teacher_probs", swapped.teacher.probabilities.tolist())
    hidden = data.with_format("torch", ["input_ids", "attention_mask"])
    assert_close(tiny.weights(train(tmp_path, hidden)), tiny.weights(swapped))
    hidden = Dataset.from_list(tiny.rows()).with_format("torch", ["input_ids", "attention_mask", "labels"])
    assert_close(tiny.weights(tiny.train_jointly(tmp_path, data=hidden)), tiny.weights(tiny.train_jointly(tmp_path)))


def test_unused_columns_and_a_collator_of_tensors_change_nothing(swapped, tmp_path):
    assert_close(tiny.weights(train(tmp_path, remove_unused_columns=False)), tiny.weights(swapped))
    data = Dataset.from_list([{**row, "labels": -1 if row["labels"] is None else row["labels"]} for row in ROWS])

    def stack(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    assert_close(
        tiny.weights(train(tmp_path, data.with_format("torch"), extra={"data_collator": stack})), tiny.weights(swapped)
    )


class Bag(torch.nn.Module):
    """A model with no config and no backbone."""

    def __init__(self, loss):
        super().__init__()
        self.words, self.loss = torch.nn.EmbeddingBag(44, 2), loss

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.words(input_ids)
        return {"logits": logits} if labels is None else {"loss": self.loss(logits, labels), "logits": logits}


def test_a_plain_module_learns_from_the_teacher_and_keeps_its_own_loss(tmp_path):
    assert make(tmp_path, model=Bag(cross_entropy)).train().metrics["teacher_loss"] > 0
    data = tuple({**row, "labels": None if row["labels"] is None else [n % 2, 1 - n % 2]} for n, row in enumerate(ROWS))
    assert make(tmp_path, data, Bag(binary_cross_entropy_with_logits)).train().metrics["prediction_loss"] > 0
    with pytest.raises(InputError, match="compute_loss_func"):
        train(tmp_path, data, Bag(torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0))))
