"""The n-gram model's direct solution, and the labels' choice of the cosine losses' weight."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch.nn.functional import cross_entropy

from audience_reg import AudienceTrainer, AudienceTrainingArguments
from audience_reg.data.labels import REGRESSION, Task
from audience_reg.models import build_classifier, ngrams_arguments
from audience_reg.training.head import solution


def regression(seed, rows=60):
    rng = np.random.default_rng(seed)
    left = sparse.random(rows, 40, 0.3, "csr", np.float32, seed)
    right = sparse.random(40, 50, 0.05, "csr", np.float32, seed)
    features = (left @ right).toarray()
    return solution.Features(left, right), features, features[:, :2] + 0.3 * rng.normal(size=(rows, 2))


@pytest.mark.parametrize("seed", range(3))
def test_the_regression_is_scikit_learns(seed):
    factors, features, targets = regression(seed)
    beside = np.random.default_rng(seed).normal(size=(60, 2)).astype(np.float32) / 4
    beside -= beside.mean(0)
    ours = solution.fit_ridge(factors, targets - targets.mean(0), np.ones(60), 3.0, beside)
    theirs = Ridge(3.0).fit(np.hstack([features, beside]), targets)
    weights = np.vstack([factors.weights(ours.coefficients), beside.T @ ours.coefficients])
    np.testing.assert_allclose(weights, theirs.coef_.T, atol=0.01)


def test_the_agreement_without_audiences_is_that_of_leaving_each_label_out():
    factors, features, targets = regression(0, rows=30)
    left_out = cross_val_predict(Ridge(solution.PENALTY), features, targets, cv=LeaveOneOut())
    left_out -= (targets.sum(0) - targets) / 29
    centred = targets - targets.mean(0)
    expected = (left_out * centred).sum() / np.linalg.norm(left_out) / np.linalg.norm(centred)
    found = solution.agreement_by_weight(factors, np.zeros((30, 1)), targets, Task(REGRESSION, 2))
    assert found[0] == pytest.approx(expected, abs=0.01)


def invented(count, seed):
    """Each class has 200 words of its own, so that 20 labels show few of them, and users of its own."""
    rng = np.random.default_rng(seed)
    kinds = np.arange(count) % 2
    words = ["".join(word) for word in np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (600, 9))]
    own = rng.integers(200, size=(count, 3)) + 200 * kinds[:, None]
    texts = [" ".join(words[n] for n in row) for row in np.hstack([own, rng.integers(400, 600, size=(count, 3))])]
    users = rng.integers(30, size=(count, 5)) + 30 * kinds[:, None]
    return texts, kinds, pd.DataFrame({"article_id": np.repeat(np.arange(count), 5), "user_id": users.ravel()})


TEXTS, KINDS, LOG = invented(600, 0)
NEW_TEXTS, NEW_KINDS, _ = invented(400, 1)


def trained(folder, labels=KINDS, names=("LABEL_0", "LABEL_1"), extra=None, **settings):
    model, tokenizer = build_classifier("ngrams", TEXTS, names)
    labels = [label if number < 20 else None for number, label in enumerate(labels.tolist())]
    rows = Dataset.from_dict({"id": range(600), "text": TEXTS, "labels": labels, **tokenizer(TEXTS)})
    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    args = AudienceTrainingArguments(folder, **quiet, **ngrams_arguments(len(rows)) | settings)
    trainer = AudienceTrainer(model, args, train_dataset=rows, processing_class=tokenizer, shares=LOG, **(extra or {}))
    trainer.train()
    with torch.no_grad():
        return trainer, model.eval()(**tokenizer(NEW_TEXTS, padding=True, return_tensors="pt")).logits.numpy()


def accuracy(logits):
    return (logits.argmax(1) == NEW_KINDS).mean()


def test_the_recipe_takes_no_step_and_leaves_the_arguments_as_they_were(tmp_path):
    trainer, logits = trained(tmp_path)
    assert trainer.state.global_step == 0 and trainer.args.num_train_epochs == 3
    assert accuracy(logits) > 0.9


def test_the_solution_holds_the_audiences_at_the_weight_that_the_labels_choose(tmp_path):
    trainer, logits = trained(tmp_path, teacher_weight=0)
    _, of_labels = trained(tmp_path, teacher_weight=0, article_user_weight=0)
    assert trainer.loss_weights["article_user_weight"] > 0
    assert accuracy(logits) > 0.85 > 0.75 > accuracy(of_labels)


@pytest.mark.parametrize(("settings", "is_used"), [({}, False), ({"audience_size": 3}, True)])
def test_beside_a_teacher_audience_vectors_take_part_only_if_something_asks_for_them(tmp_path, settings, is_used):
    trainer, logits = trained(tmp_path, **settings)
    assert bool(trainer.loss_weights["article_user_weight"]) == is_used and accuracy(logits) > 0.9


def own_loss(output, labels, num_items_in_batch):
    return cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "change",
    [{"max_steps": 5}, {"num_train_epochs": 1}, {"learning_rate": 0.01}, {"extra": {"compute_loss_func": own_loss}}],
)
def test_a_callers_own_steps_rate_or_loss_go_on_from_the_solution(tmp_path, change):
    trainer, logits = trained(tmp_path, **change)
    assert trainer.state.global_step > 0 and accuracy(logits) > 0.9


def test_a_number_is_solved_in_the_callers_unit(tmp_path):
    _, values = trained(tmp_path, 2000.0 + 10 * KINDS, ["year"])
    assert values.mean() == pytest.approx(2005, abs=1)
    assert np.corrcoef(values[:, 0], NEW_KINDS)[0, 1] > 0.7


def test_a_model_that_takes_steps_goes_without_audiences_from_which_the_labels_gain_nothing(tmp_path):
    rows, log = tiny.planted(labelled=48)
    plain = [{**row, **tiny.tokenizer()(f"w{number % 2} w{2 + number % 7}")} for number, row in enumerate(rows)]
    trainer = tiny.trainer(tmp_path, None, plain, {"shares": log}, teacher_weight=0)
    trainer.prepare()
    assert trainer.loss_weights["article_user_weight"] == 0 and "gain nothing" in trainer.audience_summary[-1]
