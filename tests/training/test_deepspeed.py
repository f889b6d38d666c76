"""Real DeepSpeed, in one process on a CPU. The test starts this file as a script, since DeepSpeed's state is global."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, training_args

ROWS, LOG = tiny.planted()
YEARS = [row | {"labels": None if row["labels"] is None else 2000.0 + 3 * row["labels"]} for row in ROWS]
STAGES = (2, 3)
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}


def train(folder, stage=None, *, is_regression=False):
    settings = {**ADAM, "max_steps": 4, "gradient_accumulation_steps": 2}
    if is_regression:
        settings |= {"max_steps": 30, "bf16": True, "standardise_targets": True}
    if stage:
        settings["use_cpu"] = False  # which would switch DeepSpeed off
        automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")
        config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
        settings["deepspeed"] = config | {"zero_optimization": {"stage": stage}, "bf16": {"enabled": "auto"}}
    model = tiny.classifier(classes=1 if is_regression else 2, initializer_range=0.2)
    trainer = tiny.train(folder, model, YEARS if is_regression else ROWS, {"shares": LOG}, **settings)
    assert trainer.is_deepspeed_enabled == bool(stage)
    trainer.save_model()


def logits(folder):
    with torch.no_grad():
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        return model(torch.tensor([row["input_ids"] for row in ROWS])).logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("install deepspeed")
    folder = tmp_path_factory.mktemp("deepspeed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment = os.environ | launch | {"DS_ACCELERATOR": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.mark.parametrize("stage", STAGES)
def test_deepspeed_saves_the_model_that_training_without_it_gives(trained, stage, tmp_path):
    train(tmp_path)
    assert_close(logits(trained / f"classes-{stage}"), logits(tmp_path), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_a_regression_in_bf16_keeps_its_unit(trained, stage):
    values = logits(trained / f"years-{stage}").ravel()
    assert values[1::2].mean() - values[::2].mean() > 0.5
    assert values.mean().item() == pytest.approx(2001.5, abs=1)


def allow_deepspeed_on_a_cpu():
    """accelerate chooses DeepSpeed only beside a GPU, and DeepSpeed would compile a faster exchange between CPUs."""
    import deepspeed.comm.torch
    from accelerate import DistributedType
    from accelerate.state import PartialState

    training_args.is_torch_bf16_gpu_available = lambda: True
    deepspeed.comm.torch.build_shm_op = lambda: None
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.NO)


if __name__ == "__main__":
    allow_deepspeed_on_a_cpu()
    for stage in STAGES:
        train(Path(sys.argv[1]) / f"classes-{stage}", stage)
        train(Path(sys.argv[1]) / f"years-{stage}", stage, is_regression=True)
