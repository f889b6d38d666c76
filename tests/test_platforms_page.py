"""The walk through docs/reference/platforms.md, with an invented capture in place of the live stream."""

import csv
import json
import re
import shlex
from pathlib import Path

from platform_records import capture, lines

from audience_reg import Corpus
from audience_reg.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "reference" / "platforms.md").read_text(encoding="utf-8")


def test_a_capture_and_a_sheet_of_labels_give_a_classifier(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("capture").mkdir()
    Path("capture/monday.jsonl").write_text(lines(*capture(80)) + '{"did": "did:plc:cut', encoding="utf-8")
    Path("new.csv").write_text("text\nA miracle cure secret\nThe council budget report\n", encoding="utf-8")
    printed = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
        elif language == "csv":  # the page's two rows, then the reader's own
            listed = [row["id"] for row in csv.DictReader(Path("to-label.csv").read_text().splitlines())]
            chosen = [page for page in listed if 2 <= int(page.rpartition("/")[2]) < 40]
            sheet = block + "".join(f"{page},{re.search('//([a-z]+)', page)[1]}\n" for page in chosen)
            Path("capture/labels.csv").write_text(sheet, encoding="utf-8")
        for command in re.findall(r"^audience-reg (.*)", block, re.MULTILINE):
            assert not main(shlex.split(command))
            printed[command.split()[0]] = capsys.readouterr().out
    assert "cut off" in printed["inspect"]
    assert [json.loads(line)["label"] for line in printed["predict"].splitlines()] == ["unreliable", "reliable"]
    stored = Corpus.load("pages")
    assert (len(stored.articles), len(stored.shares), (stored.labels() >= 0).sum()) == (80, 320, 40)
