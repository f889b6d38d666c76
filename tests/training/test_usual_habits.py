"""What people commonly do with `Trainer` gives the right result with `AudienceTrainer` too, or a clear error."""

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.testing import assert_close
from torch.utils.data import SequentialSampler
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, TrainerCallback

from audience_reg import AudienceTrainer, InputError
from audience_reg.data.decision import decision_shift

ROWS, LOG = tiny.planted()
SHARES = {"shares": LOG}
LABELLED = [row | {"labels": number % 2} for number, row in enumerate(ROWS)]
PRICES = [row | {"labels": None if row["labels"] is None else 1000.0 + 200 * row["labels"]} for row in ROWS]
SAVING_REGRESSION = {"standardise_targets": True, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.05}


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([row["input_ids"] for row in ROWS])).logits


def loaded(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"train_sampling_strategy": "group_by_length"}, {}),
        ({"dataloader_drop_last": True}, {}),
        ({"prediction_loss_only": True}, {}),
        ({}, {"preprocess_logits_for_metrics": lambda logits, labels: logits.softmax(1)}),
    ],
)
def test_calibration_does_not_depend_on_how_the_trainer_evaluates(tmp_path, settings, extra):
    held_out = [
        {"input_ids": [2, *[4 + 20 * (row % 2)] * (1 + row % 7), 3], "labels": int(row % 2 and row % 5 > 0)}
        for row in range(45)
    ]
    plain = tiny.trainer(tmp_path, tiny.classifier(initializer_range=0.5))
    other = tiny.trainer(tmp_path, tiny.classifier(initializer_range=0.5), extra=extra, **settings)
    plain.calibrate(held_out)
    other.calibrate(held_out)
    assert_close(tiny.weights(other), tiny.weights(plain))


def test_a_regressions_checkpoints_predict_in_the_callers_unit(tmp_path):
    settings = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    extra = SHARES | {"eval_dataset": PRICES}
    trainer = tiny.train(tmp_path, tiny.classifier(classes=1), PRICES, extra, **SAVING_REGRESSION, **settings)
    assert logits(trainer.model).mean() == pytest.approx(1100, abs=100)
    assert_close(logits(loaded(trainer.state.best_model_checkpoint)), logits(trainer.model))


def test_a_resumed_regression_ends_where_an_unbroken_one_does(tmp_path):
    unbroken = tiny.train(tmp_path, tiny.classifier(classes=1), PRICES, SHARES, max_steps=4, **SAVING_REGRESSION)
    model = tiny.classifier(classes=1, seed=1)
    resumed = tiny.trainer(tmp_path / "other", model, PRICES, SHARES, max_steps=4, **SAVING_REGRESSION)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_close(logits(resumed.model), logits(unbroken.model))
    assert_close(logits(loaded(tmp_path / "other/checkpoint-4")), logits(unbroken.model))


def test_a_callback_at_the_end_of_training_gets_the_finished_model(tmp_path):
    class Save(TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            model.save_pretrained(tmp_path / "logged")

    uneven = [row | {"labels": int(number < 6) if number < 24 else None} for number, row in enumerate(ROWS)]
    trainer = tiny.train(tmp_path, None, uneven, SHARES | {"callbacks": [Save]}, linear_probe=True)
    logged = loaded(tmp_path / "logged")
    assert_close(logits(logged), logits(trainer.model))
    assert logged.config.decision_shift == trainer.model.config.decision_shift


@pytest.mark.parametrize(("name", "settings"), [("target", {}), ("Label", {}), ("spam", {"label_names": ["spam"]})])
def test_labels_under_another_name_are_not_taken_for_no_labels(tmp_path, name, settings):
    rows = [{"id": row["id"], "input_ids": row["input_ids"], name: row["labels"]} for row in ROWS]
    with pytest.raises(InputError, match=f"If '{name}' holds the labels"):
        tiny.train(tmp_path, None, rows, SHARES, **settings)


def test_classes_that_the_rows_number_otherwise_than_the_model_get_a_caution(tmp_path, caplog):
    model = tiny.classifier(id2label={0: "real", 1: "fake"}, label2id={"real": 0, "fake": 1})
    named = [row | {"labels": ["real", "fake"][row["labels"]]} for row in LABELLED]
    rows = Dataset.from_list(named).class_encode_column("labels")
    tiny.trainer(tmp_path, model, rows.align_labels_with_mapping(model.config.label2id, "labels"), SHARES).prepare()
    assert "another's name" not in caplog.text
    tiny.trainer(tmp_path, model, rows, SHARES).prepare()
    assert "another's name" in caplog.text


def test_a_class_without_a_label_is_not_favoured(tmp_path):
    shift = decision_shift(tiny.train(tmp_path, tiny.classifier(classes=3), ROWS, SHARES, max_steps=1).model.config)
    assert shift[2] == shift.min()


def test_one_logit_with_ones_own_loss_is_not_taken_for_a_regression(tmp_path):
    def loss(output, labels, num_items_in_batch):
        return binary_cross_entropy_with_logits(output.logits, labels)

    extra = SHARES | {"compute_loss_func": loss}
    with pytest.raises(InputError, match="multi_label_classification"):
        tiny.train(tmp_path, tiny.classifier(classes=1), ROWS, extra)

    model = tiny.classifier(classes=1, problem_type="multi_label_classification", initializer_range=0.2)
    tiny.train(tmp_path, model, ROWS, extra, optim="adamw_torch", learning_rate=0.01, num_train_epochs=3)
    assert ((logits(model)[:, 0] > 0).numpy() == np.arange(96) % 2).mean() > 0.75


def test_a_model_that_always_wants_labels_and_a_collator_that_adds_names_train_to_the_end(tmp_path):
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.EmbeddingBag(44, 2)

        def forward(self, input_ids, labels, names=None):
            logits = self.words(input_ids)
            return {"loss": cross_entropy(logits, labels), "logits": logits}

    def collate(rows):
        batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "labels")}
        return batch | {"names": [row["id"] for row in rows]}

    extra = SHARES | {"data_collator": collate}
    trainer = tiny.train(tmp_path, Bag(), ROWS, extra, remove_unused_columns=False, max_steps=2)
    assert trainer.state.global_step == 2


def test_the_stock_collator_is_spared_the_ids(tmp_path):
    extra = SHARES | {"data_collator": DataCollatorWithPadding(tiny.tokenizer())}
    kept = tiny.train(tmp_path, None, ROWS, extra, remove_unused_columns=False, max_steps=2)
    assert_close(tiny.weights(kept), tiny.weights(tiny.train(tmp_path, None, ROWS, SHARES, max_steps=2)))


@pytest.mark.parametrize("settings", [{}, {"teacher_weight": 0, "article_user_weight": 0}])
def test_ones_own_sampler_orders_all_the_rows(tmp_path, settings):
    class InOrder(AudienceTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return SequentialSampler(self.train_dataset)

    arguments = tiny.arguments(tmp_path, **settings)
    trainer = InOrder(tiny.classifier(), arguments, train_dataset=ROWS, processing_class=tiny.tokenizer(), shares=LOG)
    drawn = torch.cat([batch["input_ids"] for batch in trainer.get_train_dataloader()])
    assert drawn.tolist() == [row["input_ids"] for row in ROWS]


@pytest.mark.parametrize("in_batches", [False, True])
def test_metrics_are_of_the_labelled_rows_and_predictions_of_all(tmp_path, in_batches):
    seen = []

    def count(result, compute_result=True):
        assert len(result.predictions) == len(result.label_ids)
        seen.extend(result.label_ids.tolist())
        return {"rows": len(seen)}

    trainer = tiny.trainer(tmp_path, extra={"compute_metrics": count}, batch_eval_metrics=in_batches)
    result = trainer.predict(ROWS)
    assert seen == [row["labels"] for row in ROWS[:24]]
    assert result.metrics["test_rows"] == 24
    assert in_batches or len(result.predictions) == 96
