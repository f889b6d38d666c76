"""An `OutputMap` finds true probabilities, and a model that it is written into gives what it says."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from scipy import special

from audience_reg.models import build_classifier
from audience_reg.study.predictor import TextModel
from audience_reg.training.head.output_map import OutputMap, RawLogits


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_the_true_probabilities_are_found_from_labels_that_were_picked_with_known_weights(task):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 3)) + [0, 0, -3]
    distorted = 3 * logits + [1, 0, 6]
    if task == "multi_label":
        activate = special.expit
        true = activate(logits)
        labels = (rng.random(logits.shape) < true).astype(float)
        has_rare = labels[:, 2] > 0
    else:
        activate = partial(special.softmax, axis=1)
        true = activate(logits)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        has_rare = labels == 2
    weights = np.where(has_rare, 1.0, 4.0)
    picked = rng.random(6000) < 1 / weights
    calibration = OutputMap.fit(labels[picked], distorted[picked], weights[picked])
    assert calibration.factor == pytest.approx(1 / 3, rel=0.12)
    assert np.abs(activate(calibration.apply(distorted)) - true).mean() < 0.02


def test_a_few_labels_that_are_all_predicted_right_do_not_make_the_model_certain():
    said = np.random.default_rng(0).dirichlet([1, 1, 1], 12)
    assert OutputMap.fit(said.argmax(1), np.log(said)).factor < 8


def test_a_gap_that_sampling_error_explains_moves_true_probabilities_less_than_the_labels_would():
    rng = np.random.default_rng(0)
    moved = []
    gaps = []
    for _ in range(20):
        logits = rng.normal(size=(40, 2))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        before, after = (
            special.softmax(one, axis=1)[:, 1] for one in (logits, OutputMap.fit(labels, logits).apply(logits))
        )
        moved.append(after.mean() - before.mean())
        gaps.append(labels.mean() - before.mean())
    assert np.abs(moved).mean() < 0.75 * np.abs(gaps).mean()


def test_a_map_is_moved_only_for_a_model_whose_bias_makes_it_worse_than_a_constant():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=90)
    logits = 0.02 * (np.eye(3)[labels] + 0.5 * rng.normal(size=(90, 3)))
    fitted = OutputMap.fit(labels, logits)
    assert fitted.suited_to(labels, logits) is fitted
    biased = logits + np.array([0.1, 0, -0.1])
    moved = fitted.suited_to(labels, biased)
    assert (fitted.apply(biased).argmax(1) == labels).mean() < 0.5 < (moved.apply(biased).argmax(1) == labels).mean()


@pytest.mark.parametrize("shrinks_short_texts", [True, False])
def test_the_written_model_gives_what_the_map_applies_also_on_short_and_unknown_texts(shrinks_short_texts):
    torch.manual_seed(0)
    model, tokenizer = build_classifier("ngrams", [" ".join(tiny.WORDS)] * 3, ["a", "b", "c"], short_tokens=9)
    torch.nn.init.normal_(model.model.embeddings.weight, std=10)
    classifier = TextModel(model, tokenizer)
    run = partial(classifier.logits, [" ".join(tiny.WORDS), "w1 w2", "", "月"])
    logits, reliance = RawLogits.measure(model.config, run)
    assert reliance[0] == 1 and 0 < reliance[1] < 1 and not reliance[2:].any()
    mapped = OutputMap(2.0, np.array([1.0, 0, -1]), np.zeros(3), np.array([0.0, -2, -3]), shrinks_short_texts)
    classifier.calibrate(mapped)
    np.testing.assert_allclose(run(), mapped.apply(logits, reliance), atol=1e-3)
