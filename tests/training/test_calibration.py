"""Calibration makes probabilities true, and changes no decision."""

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from scipy import special
from transformers import GPT2Config, GPT2ForSequenceClassification

from audience_reg import InputError
from audience_reg.models.decision import decide, leaned
from audience_reg.training.head import head_calibration
from audience_reg.training.head.output_map import fit_calibration


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_the_true_probabilities_are_found_from_labels_that_were_picked_with_known_weights(task):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 3)) + [0, 0, -3]
    distorted = 3 * logits + [1, 0, 6]
    if task == "multi_label":
        true, said = special.expit(logits), special.expit(distorted)
        labels = (rng.random(logits.shape) < true).astype(float)
        has_rare = labels[:, 2] > 0
    else:
        true, said = special.softmax(logits, axis=1), special.softmax(distorted, axis=1)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        has_rare = labels == 2
    weights = np.where(has_rare, 1.0, 4.0)
    picked = rng.random(6000) < 1 / weights
    calibration = fit_calibration(labels[picked], said[picked], weights[picked])
    assert calibration.factor == pytest.approx(1 / 3, rel=0.12)
    assert np.abs(calibration.apply(said, task) - true).mean() < 0.02


def test_a_few_labels_that_are_all_predicted_right_do_not_make_the_model_certain():
    said = np.random.default_rng(0).dirichlet([1, 1, 1], 12)
    assert fit_calibration(said.argmax(1), said).factor < 8


def test_the_trainer_calibrates_with_one_call_and_keeps_its_decisions(tmp_path):
    rows = tiny.rows(60)
    held_out = Dataset.from_list([row | {"labels": int(number < 6)} for number, row in enumerate(rows)])
    trainer = tiny.trainer(tmp_path, tiny.classifier(), rows)
    trainer.train()

    def probabilities():
        return special.softmax(trainer.predict(held_out).predictions.astype(float), axis=1)

    before = decide(probabilities(), trainer.model.config)
    trainer.calibrate(held_out)
    assert probabilities()[:, 1].mean() == pytest.approx(0.1, abs=0.01)
    assert (decide(probabilities(), trainer.model.config) == before).all()
    with pytest.raises(InputError, match="needs 10 labelled rows"):
        trainer.calibrate(held_out.select(range(5)))


def test_a_head_without_a_bias_gets_the_factor_alone():
    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=20, pad_token_id=0, initializer_range=1.0)
    config.decision_shift = [0.0, 1.0]
    model = GPT2ForSequenceClassification(config).eval()
    ids = torch.randint(1, 20, (50, 4))

    def scores():
        return leaned(model(ids).logits.detach().double().softmax(1).numpy(), model.config)

    before = scores()
    calibration = head_calibration.fit_head_calibration(model, np.arange(50) % 2, before, None)
    head_calibration.calibrate_head(model, calibration)
    assert calibration.factor < 0.5 and (scores().argmax(1) == before.argmax(1)).all()
    said = model(ids).logits.detach().softmax(1).numpy()
    assert calibration.apply(before, "single_label") == pytest.approx(said, abs=1e-4)
