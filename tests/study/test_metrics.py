from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

from audience_reg.errors import InputError
from audience_reg.study.scoring.metrics import jackknife, score, trainer_metrics


def predictions(seed, classes, n=40):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n) % classes)
    logits = np.round(rng.normal(size=(n, classes)) + np.eye(classes)[labels])  # rounded, so that scores tie
    return labels, softmax(logits, axis=1), list("abcde"[:classes])


@given(st.integers(0, 999), st.integers(2, 5))
def test_scores_agree_with_scikit_learn(seed, classes):
    labels, probabilities, names = predictions(seed, classes)
    guess, got = probabilities.argmax(axis=1), score(labels, probabilities, names)
    per_class = sk.precision_recall_fscore_support(labels, guess, zero_division=0)
    for metric, values in zip(["precision", "recall", "f1"], per_class, strict=False):
        assert [got[f"{metric}_{name}"] for name in names] == pytest.approx(values)
        assert got[f"macro_{metric}"] == pytest.approx(values.mean())
    assert got["accuracy"] == pytest.approx(sk.accuracy_score(labels, guess))
    assert got["auc"] == pytest.approx(sk.roc_auc_score(np.eye(classes)[labels], probabilities))
    assert got["brier"] == pytest.approx(sk.brier_score_loss(labels, probabilities))


@given(st.integers(0, 999))
def test_several_labels_and_regression_agree_with_scikit_learn_also_with_a_unit_left_out(seed):
    rng, units = np.random.default_rng(seed), np.arange(40) % 5
    truth, probabilities = rng.random((40, 3)) < 0.5, rng.random((40, 3)).round(1)
    targets, values = 1e6 + rng.normal(size=(2, 40))
    several = jackknife(truth.astype(float), probabilities, list("abc"), units)
    numeric = jackknife(targets, values[:, None], ["target"], units)
    for place, rows in enumerate([units >= 0, units != 0]):
        pair = truth[rows], probabilities[rows] > 0.5
        expected = {
            "macro_f1": sk.f1_score(*pair, average="macro"),
            "micro_f1": sk.f1_score(*pair, average="micro"),
            "accuracy": sk.accuracy_score(*pair),
            "auc": sk.roc_auc_score(truth[rows], probabilities[rows]),
            "brier": sk.brier_score_loss(truth[rows].ravel(), probabilities[rows].ravel()),
        }
        assert {name: several[name][place] for name in expected} == pytest.approx(expected)
        pair = targets[rows], values[rows]
        expected = {
            "r2": sk.r2_score(*pair),
            "rmse": sk.root_mean_squared_error(*pair),
            "mae": sk.mean_absolute_error(*pair),
            "pearson": np.corrcoef(*pair)[0, 1],
        }
        assert {name: numeric[name][place] for name in expected} == pytest.approx(expected)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    probabilities = [[0.95, 0.05]] * 2 + [[0.35, 0.65]] * 2
    assert score([0, 1, 1, 1], probabilities, ["a", "b"])["ece"] == pytest.approx((0.45 + 0.35) / 2)


@given(st.integers(0, 999), st.integers(2, 4))
def test_leaving_a_unit_out_equals_scoring_the_rest(seed, classes):
    labels, probabilities, names = predictions(seed, classes)
    units = np.arange(len(labels)) % 6
    fast = jackknife(labels, probabilities, names, units, ranked=np.arange(classes))
    for unit in range(6):
        kept = units != unit
        alone = jackknife(labels[kept], probabilities[kept], names, 0 * units[kept], ranked=np.arange(classes))
        rest = {name: values[0] for name, values in alone.items()}
        assert {name: fast[name][1 + unit] for name in rest} == pytest.approx(rest)


def test_an_absent_class_has_no_scores_and_no_part_in_the_averages():
    got = score([0, 0, -100], [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0, 0, 1]], ["a", "b", "c"])
    assert got["macro_f1"] == got["f1_a"] == pytest.approx(2 / 3)
    assert not {"auc", "f1_b", "recall_c"} & set(got)


def test_no_labels_are_refused():
    with pytest.raises(InputError, match="no labelled article"):
        score([-1], [[0.5, 0.5]], ["a", "b"])


def test_trainer_metrics_score_logits():
    labels, probabilities, names = predictions(0, 3)
    got = trainer_metrics(names)(SimpleNamespace(predictions=(np.log(probabilities), None), label_ids=labels))
    assert got["macro_f1"] == pytest.approx(sk.f1_score(labels, probabilities.argmax(axis=1), average="macro"))
