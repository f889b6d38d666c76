import json
import socket

import pandas as pd
import pytest
import torch

from audience_reg import Corpus, UserGraphEncoder
from audience_reg.cli import main
from audience_reg.data import synthetic_corpus


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic_corpus(100).save("corpus")

    def command(line):
        capsys.readouterr()
        main(line.split())
        return capsys.readouterr().out

    return command


def test_the_demo_needs_no_network_and_finds_the_planted_effect(run, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the demo opened a connection"))
    printed = run("demo")
    assert "synthetic" in printed.splitlines()[0]
    assert printed.splitlines()[-1].startswith("audience-reg train https://ndownloader.figshare.com/files/6453753")
    assert json.loads((tmp_path / "audience-reg-demo" / "verdicts.json").read_text())["teacher"] == "helps"
    assert "<html" in (tmp_path / "audience-reg-demo" / "report.html").read_text(encoding="utf-8")


def test_train_takes_training_arguments_and_predict_prints_only_json_lines(run, tmp_path):
    options = "--max_steps 2 --learning_rate 0.02 --bf16 --audience_size all --freeze_user_encoder --save_steps 1"
    run(f"train corpus --setup description --output_dir out {options}")
    args = torch.load(tmp_path / "out" / "training_args.bin", weights_only=False)
    assert (args.learning_rate, args.bf16, args.audience_size, args.freeze_user_encoder) == (0.02, True, None, True)
    assert (tmp_path / "out" / "checkpoint-2" / "audience").is_dir()
    (tmp_path / "new.csv").write_text("ID;Body\n007;some words\n9007199254740993;\n")
    rows = [json.loads(line) for line in run("predict out new.csv --columns text=Body").splitlines()]
    assert [row["id"] for row in rows] == ["007", "9007199254740993"]
    assert all(list(row) == ["id", "label", "score"] and row["label"] in ("fake", "real") for row in rows)


def test_convert_joins_and_inspect_counts(run):
    synthetic_corpus(40, seed=1).save("other")
    run("convert corpus other --output_dir both")
    counts = json.loads(run("inspect both --json"))
    assert counts["articles"] == 140 and counts["labels"] == {"fake": 70, "real": 70}
    assert counts["shares"] == len(Corpus.load("corpus").shares) + len(Corpus.load("other").shares)
    assert "fake 70, real 70" in run("inspect both")


def test_embed_saves_an_encoder(run):
    run("embed corpus --method prone --relation friends --dim 8 --output_dir encoder")
    assert UserGraphEncoder.from_pretrained("encoder").encode(["u1", "u2"]).shape == (2, 8)


def test_compare_adds_its_controls(run):
    printed = run("compare corpus --setups comment --seeds 1 --max_steps 1 --label_fraction 0.5 1 --output_dir out")
    results = pd.read_csv("out/results.csv")
    arms = {("base", "none"), ("tfidf", "none"), ("comment", "none"), ("comment", "shuffled")}
    assert set(zip(results["setup"], results["control"], strict=True)) == arms
    assert set(results["label_fraction"]) == {0.5, 1.0} and "report.html" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --setup base --output_dir out", "nowhere"),
        ("train corpus --setup base --output_dir corpus", "already exists"),
        ("train corpus --setup base --split kfold --output_dir out", "Use `compare`"),
        ("train corpus --setup posts --user_user_weight -1 --output_dir out", "not negative"),
        ("train corpus --setup base --deepspeed x.json --output_dir out", "accelerate launch"),
        ("predict ./nowhere corpus", "no model in"),
        ("predict corpus corpus", "no model in"),
    ],
)
def test_bad_input_ends_in_one_message(run, tmp_path, line, message):
    with pytest.raises(SystemExit, match=message):
        run(line)
    assert not (tmp_path / "out").exists()
