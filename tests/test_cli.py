import io
import json
import re
import socket
import sys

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
    assert printed.splitlines()[-1].startswith("audience-reg compare twitter15")
    assert json.loads((tmp_path / "audience-reg-demo" / "verdicts.json").read_text())["auto"] == "helps"
    assert "<html" in (tmp_path / "audience-reg-demo" / "report.html").read_text(encoding="utf-8")


def test_train_takes_training_arguments_and_predict_prints_only_json_lines(run, tmp_path):
    options = "--max_steps 2 --learning_rate 0.02 --bf16 --audience_size all --freeze_user_encoder --save_steps 1"
    run(f"train corpus --setup description --output_dir out {options}")
    args = torch.load(tmp_path / "out" / "training_args.bin", weights_only=False)
    assert (args.learning_rate, args.bf16, args.audience_size, args.freeze_user_encoder) == (0.02, True, None, True)
    assert (tmp_path / "out" / "checkpoint-2").is_dir()
    (tmp_path / "new.csv").write_text("ID;Body\n007;some words\n9007199254740993;\n")
    rows = [json.loads(line) for line in run("predict out new.csv --columns text=Body").splitlines()]
    assert [row["id"] for row in rows] == ["007", "9007199254740993"]
    assert all(list(row) == ["id", "label", "score", "scores"] and row["label"] in ("fake", "real") for row in rows)


def test_convert_joins_and_inspect_counts(run):
    synthetic_corpus(40, seed=1).save("other")
    run("convert corpus other --output_dir both")
    counts = json.loads(run("inspect both --json"))
    assert counts["articles"] == 140 and counts["labels"] == {"fake": 70, "real": 70}
    assert counts["shares"] == len(Corpus.load("corpus").shares) + len(Corpus.load("other").shares)
    assert re.search(r"^fake +70\nreal +70$", run("inspect both"), re.MULTILINE)


def test_train_needs_no_option_and_predict_explains_standard_input(run, monkeypatch):
    printed = run("train corpus --labels 60 --folds 2 --output_dir out")
    assert re.search(r"macro-F1 [\d.]+ \(95% interval [\d.]+ to [\d.]+\)", printed) and "60 labels" in printed
    text = Corpus.load("corpus").texts()[0]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps({"text": text}).encode())))
    row = json.loads(run("predict out - --explain"))
    assert row["words"] and all(word in text for word, _ in row["words"])


def test_label_and_erase(run):
    rows = [json.loads(line) for line in run("label corpus").splitlines()]
    assert len(rows) == 100 and all("doubt" in row for row in rows)
    run("erase corpus --users u1 u2")
    assert not {"u1", "u2"} & set(Corpus.load("corpus").shares["user_id"])


def test_a_label_cannot_steer_the_terminal(run, tmp_path):
    labels = ["\x1b]0;title\x07red", "\x9b2Jtwo\nlines"] * 2
    pd.DataFrame({"id": list("abcd"), "text": list("wxyz"), "label": labels}).to_csv("odd.csv", index=False)
    printed = run("inspect odd.csv")
    assert r"\x1b]0;title\x07red" in printed and printed.replace("\n", "").isprintable()
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", "no\x1b[2Jwhere"])
    assert "\x1b" not in str(stopped.value)


def test_reading_options_reach_the_corpus(run):
    pd.DataFrame({"id": list("abcdef"), "text": list("uvwxyz")}).to_csv("plain.csv", index=False)
    pd.DataFrame({"id": list("abcdef"), "label": ["x", "y", "unknown"] * 2}).to_csv("sheet.csv", index=False)
    with pytest.raises(SystemExit, match="--unlabelled"):
        run("inspect plain.csv --labels_file sheet.csv")
    for option, unlabelled in [("--unlabelled", 2), ("--classes", 0)]:
        counts = json.loads(run(f"inspect plain.csv --labels_file sheet.csv {option} unknown --json"))
        assert counts["unlabelled"] == unlabelled


def test_label_prints_what_it_flags_by_precision(run):
    lines = pd.DataFrame(map(json.loads, run("label corpus --flag fake --precision 0.6").splitlines()))
    scores = lines["scores"].str["fake"]
    assert scores[lines["flagged"]].min() > scores[~lines["flagged"]].max()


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
        ("train corpus --folds 1 --output_dir out", "needs at least 2"),
        ("train corpus --labels 20 --label_fraction 0.5 --output_dir out", "Choose one"),
        ("train corpus --seed -1 --output_dir out", "0 or more"),
        ("train corpus --setup tfidf --resume_from_checkpoint --output_dir out", "would change nothing in tfidf"),
        ("score ./nowhere corpus --per_device_eval_batch_size -1", "1 or more"),
        ("train corpus --resume_from_checkpoint --output_dir out", "Leave out --resume_from_checkpoint"),
        ("erase corpus", "id"),
        ("train corpus --setup posts --user_user_weight -1 --output_dir out", "not negative"),
        ("train corpus --setup base --deepspeed x.json --output_dir out", "deepspeed"),
        ("predict ./nowhere corpus", "no model in"),
        ("predict corpus corpus", "no model in"),
    ],
)
def test_bad_input_ends_in_one_message(run, tmp_path, line, message):
    with pytest.raises(SystemExit, match=message):
        run(line)
    assert not (tmp_path / "out").exists()
