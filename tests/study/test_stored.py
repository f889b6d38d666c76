"""Files written by earlier releases keep opening. They hold invented data; never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from audience_reg import InputError, Run, train
from audience_reg.study.predictor import load_predictor

STORED = Path(__file__).parent / "stored-v1"
# `run.json` in version 2. A checkpoint's targets are in version 1, and the regression's in version 2.
LATER = Path(__file__).parent / "stored-v2"


def resume(checkpoint, folder):
    model = tiny.classifier(max_position_embeddings=40, hidden_size=4, seed=5)
    trainer = tiny.trainer(folder, model, max_steps=3, learning_rate=0.0)
    trainer.train(str(checkpoint))
    return trainer


def test_a_checkpoint_restores_its_user_encoder(tmp_path):
    restored = resume(STORED / "checkpoint-2", tmp_path).user_encoder.state_dict(prefix="encoder.backbone.")
    assert_close(dict(restored), load_file(STORED / "checkpoint-2" / "audience" / "weights.safetensors"))


def test_a_run_resumes_with_the_command_that_began_it_although_the_defaults_have_changed(tmp_path):
    checkpoint = shutil.copytree(STORED / "train" / "checkpoint-1", tmp_path / "checkpoint-1")
    moved = {name: weight + 1 for name, weight in load_file(checkpoint / "model.safetensors").items()}
    save_file(moved, checkpoint / "model.safetensors", {"format": "pt"})  # the stored weights are those of the start
    tmp_path = tmp_path / "out"
    training = {"max_steps": 2, "save_steps": 1, "resume_from_checkpoint": str(checkpoint)}
    assert (
        train(STORED / "train" / "corpus", Run(label_fraction=0.5, training=training), tmp_path)["test_articles"] == 4
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (checkpoint, tmp_path))
    assert_close(after, before, rtol=0, atol=0.05)


@pytest.mark.parametrize("stored", [LATER / "trainer", LATER.with_name("stored-v3")], ids=["version 1", "version 3"])
def test_a_checkpoint_of_the_trainer_resumes_to_the_weights_that_its_release_reached(tmp_path, stored):
    rows, log = tiny.planted()
    model = tiny.classifier(max_position_embeddings=16, hidden_size=4, seed=5)
    settings = {"max_steps": 4, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    trainer = tiny.trainer(tmp_path, model, rows, {"shares": log}, **settings)
    trainer.train(str(stored / "checkpoint-2"))
    assert trainer.teacher is None
    assert_close(dict(model.state_dict()), load_file(stored / "unbroken.safetensors"))


def test_a_regression_that_was_saved_standardised_resumes_to_the_weights_that_its_release_reached(tmp_path):
    rows, log = tiny.planted()
    rows = [row | {"labels": None if row["labels"] is None else 1000.0 + 200 * row["labels"]} for row in rows]
    settings = {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "save_strategy": "steps"}
    for checkpoint, steps in [(LATER / "regression" / "checkpoint-2", 3), (tmp_path / "checkpoint-3", 4)]:
        model = tiny.classifier(classes=1, max_position_embeddings=16, hidden_size=4)
        trainer = tiny.trainer(tmp_path, model, rows, {"shares": log}, learning_rate=0.05, max_steps=steps, **settings)
        trainer.train(str(checkpoint))
    assert_close(dict(model.state_dict()), load_file(LATER / "regression" / "unbroken.safetensors"))


def test_an_older_checkpoints_targets_are_not_taken_for_rows_in_another_order(tmp_path):
    rows, log = tiny.planted()
    model = tiny.classifier(max_position_embeddings=16, hidden_size=4)
    trainer = tiny.trainer(tmp_path, model, rows[::-1], {"shares": log}, max_steps=3)
    trainer.train(str(LATER / "trainer" / "checkpoint-2"))
    assert (trainer.teacher.probabilities[:72].argmax(1) == np.arange(95, 23, -1) % 2).mean() > 0.95


def test_a_checkpoint_of_train_resumes_with_the_loss_weights_that_it_began_with(tmp_path):
    training = {"max_steps": 4, "save_steps": 2, "resume_from_checkpoint": str(LATER / "train" / "checkpoint-2")}
    train(LATER / "corpus", Run(training=training), tmp_path, test_size=0.25)
    resumed = load_file(tmp_path / "checkpoint-4" / "model.safetensors")
    assert_close(resumed, load_file(LATER / "train" / "unbroken.safetensors"))


def test_a_tfidf_classifier_gives_the_same_probabilities():
    probabilities = load_predictor(STORED / "tfidf").outputs(["the moon budget", "council"]).scores
    np.testing.assert_allclose(probabilities, json.loads((STORED / "tfidf" / "expected.json").read_text()))


def test_newer_formats_are_refused(tmp_path):
    newer = shutil.copytree(STORED, tmp_path / "newer")
    for file in (newer / "tfidf" / "tfidf.json", newer / "checkpoint-2" / "audience" / "audience.json"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="Upgrade audience-reg"):
        load_predictor(newer / "tfidf")
    with pytest.raises(InputError, match="Upgrade audience-reg"):
        resume(newer / "checkpoint-2", tmp_path / "out")
