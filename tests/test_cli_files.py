"""`--config`, `--output`, `--help`, and how a command ends when the machine or the user stops it."""

import json
import os
import signal
import subprocess
import sys

import numba
import pytest
import torch
from safetensors.torch import save_file

from audience_reg import InputError, cli, parallel
from audience_reg.cli.options import COMMANDS, parse
from audience_reg.data import synthetic_corpus
from audience_reg.storage.writing import claimed, new_folder, writable_or_temporary

YAML = """
data: corpus
output_dir: out
save_strategy: no
learning_rate: 1e-4
bf16: true
unlabelled: [007, no]
columns: {articles.text: body}
audience_size: null
labels: 64
"""
TYPED = (
    "train corpus --output_dir out --save_strategy no --learning_rate 1e-4 --bf16 --unlabelled 007 no "
    "--columns articles.text=body --audience_size all --labels 64"
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_help_imports_torch_or_transformers():
    code = f"""
import contextlib, sys
from audience_reg.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {{"torch", "transformers", "numpy"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--article_user_weight" in done.stdout and "--dry_run" in done.stdout


def test_a_config_file_gives_what_typing_gives_and_typing_wins(tmp_path):
    (tmp_path / "run.yaml").write_text(YAML, encoding="utf-8-sig")
    assert parse(["train", "--config", "run.yaml"]) == parse(TYPED.split())
    (tmp_path / "run.json").write_text(json.dumps({"labels": [16, 64], "unlabelled": ["a"], "show_user_text": True}))
    _, options = parse(["compare", "data", "--output_dir", "out", "--config", "run.json", "--unlabelled", "b"])
    assert (options["labels"], options["unlabelled"], options["show_user_text"]) == ([16, 64], ["b"], True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat: 1", "Did you mean learning_rate"),
        ("labels: many", "run.yaml: labels: invalid int"),
        ("labels: [1, 2]", "takes one"),
        ("model: cnn\nmodel: han", "given twice"),
        ("- model", "each option's name and its value"),
        ("model: [cnn", "cannot be read as YAML"),
        ("fsdp_config: !!python/object/apply:os.getcwd {}", "cannot be read as YAML"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        cli.main(["train", "corpus", "--output_dir", "out", "--config", "run.yaml"])


def test_output_holds_what_would_be_printed_and_never_replaces_the_input(tmp_path, capsys):
    synthetic_corpus(40).save("corpus")
    cli.main(["label", "corpus"])
    printed = capsys.readouterr().out
    cli.main(["label", "corpus", "--output", "lines.jsonl"])
    assert (tmp_path / "lines.jsonl").read_text() == printed and not capsys.readouterr().out
    refused = {"corpus/corpus.json": "would replace", "corpus/a.csv": "as labels", "a.xlsx": "JSON", ".": "plain file"}
    for output, message in refused.items():
        with pytest.raises(SystemExit, match=message):
            cli.main(["label", "corpus", "--output", output])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_earlier_output_and_one_line(tmp_path, monkeypatch, capsys, number):
    def lines(corpus, with_text):
        yield {"id": "a"}
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None  # as DuckDB does

    monkeypatch.setattr(cli, "_load", lambda options: options.pop("data"))
    monkeypatch.setattr("audience_reg.study.label.label", lines)
    (tmp_path / "lines.jsonl").write_text("earlier")
    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(SystemExit) as stopped:
            cli.main(["label", "corpus", "--output", "lines.jsonl"])
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    assert stopped.value.code == 128 + number and len(capsys.readouterr().err.splitlines()) == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("lines.jsonl", "earlier")]


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_limit_on_the_size_of_files_ends_in_one_line(monkeypatch, save):
    resource = pytest.importorskip("resource")

    def write_weights(output_dir):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            save({"weight": torch.zeros(100_000)}, "weights")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setitem(cli.COMMANDS, "demo", write_weights)
    with pytest.raises(SystemExit, match="Could not write to out: there is no room"):
        cli.main(["demo", "--output_dir", "out"])


def test_two_runs_cannot_fill_one_folder(tmp_path):
    with claimed("out"), pytest.raises(InputError, match="Another run is writing"), claimed(tmp_path / "out"):
        pass
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="already exists"), new_folder("out") as slower:
        (slower / "model").write_text("second")
        with new_folder("out") as faster:
            (faster / "model").write_text("first")
    assert (tmp_path / "out" / "model").read_text() == "first"


def test_a_loop_compiles_where_numba_has_nowhere_to_cache_it():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # without a file, as without a folder to write to
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(namespace["double"])
    assert parallel.kernel(namespace["double"])(21) == 42


def test_a_read_only_folder_is_replaced_by_a_private_one(tmp_path, monkeypatch):
    assert writable_or_temporary(tmp_path / "new" / "cache") == tmp_path / "new" / "cache"
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # the tests may run as root
    other = writable_or_temporary(tmp_path / "home" / "cache")
    assert other.is_dir() and not other.is_relative_to(tmp_path) and not other.stat().st_mode & 0o077


def test_a_launchers_limit_of_one_thread_leaves_no_core_idle(monkeypatch):
    monkeypatch.setattr(parallel, "_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})
    assert parallel.thread_count() == 1
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    assert parallel.thread_count() == 4
    with parallel.on_every_core():
        assert parallel.thread_count() == 8
    os.environ["OMP_NUM_THREADS"] = "2"
    assert parallel.thread_count() == 2
