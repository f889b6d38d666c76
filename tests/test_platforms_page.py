"""The walk through docs/reference/platforms.md, with an invented capture in place of the live stream."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
from platform_records import capture, lines

from audience_reg import Corpus
from audience_reg.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "reference" / "platforms.md").read_text(encoding="utf-8")


def fill_in(path):
    """A page's label is the first word of its site's name."""
    sheet = pd.read_csv(path, dtype=str)
    sheet["label"] = sheet["id"].str.extract("//([a-z]+)")
    sheet.to_csv(path, index=False)


def test_a_capture_and_a_sheet_of_labels_give_a_classifier(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("capture").mkdir()
    Path("capture/monday.jsonl").write_text(lines(*capture(80)) + '{"did": "did:plc:cut', encoding="utf-8")
    Path("new.csv").write_text("text\nA miracle cure secret\nThe council budget report\n", encoding="utf-8")
    printed = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "csv":
            fill_in(Path("capture/sheet-1.csv"))
            Path("capture/labels.csv").write_text(block, encoding="utf-8")
        for command in re.findall(r"^audience-reg (.*)", block, re.MULTILINE):
            assert not main(shlex.split(command))
            printed[command.split()[0]] = capsys.readouterr().out
    assert "cut off" in printed["inspect"]
    assert [json.loads(line)["label"] for line in printed["predict"].splitlines()] == ["unreliable", "reliable"]
    stored = Corpus.load("pages")
    assert (len(stored.articles), len(stored.shares)) == (80, 320)
    ids = stored.table("articles")["id"].to_numpy()
    own = {"https://reliable.example/story/0", "https://unreliable.example/story/1"}
    assert set(ids[stored.labels() >= 0]) == own | set(pd.read_csv("capture/sheet-1.csv")["id"])
