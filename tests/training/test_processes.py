import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from training.families import FAMILIES
from training.two_processes import (
    CAN_SHARD,
    CASES,
    label_in_parts,
    predict_in_blocks,
    run,
    started_from_a_probe,
    train_and_save,
)

from audience_reg import InputError, processes
from audience_reg.data import synthetic_corpus

TESTS = Path(__file__).parents[1]


def launch(script, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # `--cpu` would start one process only.
    options = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, script, *arguments]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    synthetic_corpus(160).save(folder / "corpus")
    launch(TESTS / "training" / "two_processes.py", folder)
    return folder


@pytest.fixture(scope="module")
def ranks(launched):
    return [torch.load(launched / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_same_weights_and_logs_as_one(ranks, case, tmp_path):
    alone = run(case, tmp_path)
    for result in (*ranks[0][case], *ranks[1][case]):
        assert result["processes"] == 2
        assert_close(result["weights"], alone["weights"])
        assert result["logs"] == pytest.approx(alone["logs"], abs=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_processes_save_the_weights_of_one_whether_they_copy_the_model_or_shard_it(launched, name, tmp_path):
    train_and_save(name, tmp_path)
    alone = load_file(tmp_path / "model.safetensors")
    for way in ["replicated", "sharded"] if CAN_SHARD else ["replicated"]:  # torch 2.6 shards on GPUs only
        assert_close(load_file(launched / way / name / "model.safetensors"), alone, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not CAN_SHARD, reason="torch 2.6 shards on GPUs only")
def test_the_calibration_of_train_is_in_the_weights_that_fsdp_saves(launched):
    assert "calibrated on" in (launched / "sharded-command" / "README.md").read_text(encoding="utf-8")
    saved = [load_file(launched / name / "model.safetensors") for name in ("command", "sharded-command")]
    assert_close(*saved, rtol=1e-2, atol=1e-3)


def test_label_and_predict_share_their_work_and_write_what_one_process_writes(launched, ranks):
    assert [rank["parts"] for rank in ranks] == [4, 4]  # two with shares, and two without to measure those
    for command, name in [(label_in_parts, "labelled.jsonl"), (predict_in_blocks, "predicted.jsonl")]:
        command(launched, f"alone-{name}")
        assert (launched / name).read_text() == (launched / f"alone-{name}").read_text()


def test_a_lost_process_ends_the_job_with_one_line_and_no_file(launched):
    assert "Another process of this launch has stopped" in (launched / "message.txt").read_text()
    assert not list(launched.glob("*lost.jsonl*"))


def test_the_first_process_alone_fits_the_teacher(ranks):
    assert [rank["teachers"] for rank in ranks] == [1, 0]


def test_processes_whose_new_layers_differ_get_the_probe_of_one_process(ranks, tmp_path):
    alone = started_from_a_probe(tmp_path, seed=0)
    for rank in ranks:
        assert_close(rank["probe"], alone, rtol=1e-3, atol=1e-3)


def test_a_channel_that_cannot_be_opened_names_the_setting_that_helps(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "new_group", Mock(side_effect=RuntimeError("Gloo connectFullMesh failed")))
    with pytest.raises(InputError, match="GLOO_SOCKET_IFNAME"), processes.together():
        pass


def test_two_processes_resume_exactly(ranks):
    assert_close(*ranks[0]["resume"], rtol=0, atol=0)


def test_the_example_script_trains_in_two_processes(tmp_path):
    synthetic_corpus(160).save(tmp_path / "corpus")
    options = ["--labels", 40, "--split", "stratified", "--max_steps", 4, "--per_device_train_batch_size", 16]
    best = ["--output_dir", tmp_path / "out"]
    printed = launch(TESTS.parent / "examples" / "run.py", tmp_path / "corpus", *options, *best)
    assert printed.count("test_results.json") == 1
    assert json.loads((tmp_path / "out" / "trainer_state.json").read_text())["global_step"] == 4
    assert not list((tmp_path / "out").glob("checkpoint-*"))
