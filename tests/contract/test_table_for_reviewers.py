"""`predict --output FILE.csv` writes what the JSON lines hold, with each text, and nothing that a spreadsheet runs."""

import csv
import json

import pytest
import torch

from audience_reg import predict
from audience_reg.cli import main
from audience_reg.models import build_classifier

TEXTS = ["=1+1", 'hello;@SUM(A1)\n-2, "quoted"', "月亮 \x1b[2J", "", "long " * 10_000]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    torch.manual_seed(0)
    model, tokenizer = build_classifier("ngrams", TEXTS, ["fake", "a;=b"])
    torch.nn.init.normal_(model.model.embeddings.weight)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    lines = [json.dumps({"id": f"00{number}", "text": text}) for number, text in enumerate(TEXTS)]
    (folder / "new.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    options = ["--flag", "fake", "--budget", "0.4", "--explain", "--output", str(folder / "queue.csv")]
    main(["predict", str(folder / "model"), str(folder / "new.jsonl"), *options])
    with (folder / "queue.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_row_says_what_its_line_does(folder, rows):
    lines = predict(folder / "model", folder / "new.jsonl", flag="fake", budget=0.4, explain=True)
    for row, line in zip(rows, lines, strict=True):
        assert (row["id"], row["label"].replace("'", ""), row["flagged"]) == (
            line["id"],
            line["label"],
            str(line["flagged"]),
        )
        assert (float(row["score"]), float(row["score_fake"])) == (line["score"], line["scores"]["fake"])
    assert json.loads(row["words"]) == line["words"]


def test_users_text_stays_text(rows):
    assert [row["text"] for row in rows[:4]] == ["'=1+1", "hello;'@SUM(A1)\n'-2, \"quoted\"", "月亮 \\x1b[2J", ""]
    assert "score_a;'=b" in rows[0]
    assert 10_000 < len(rows[4]["text"]) < 32_767
