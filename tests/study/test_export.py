import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from training.families import TEXTS, family

from audience_reg import InputError, predict
from audience_reg.study import export as exporting
from audience_reg.study.export import export

pytest.importorskip("onnxruntime")

UNSEEN = [*TEXTS[:3], "", "w1 <pad> [SEP] w2 w2 w2. Unknown words!", " ".join(TEXTS * 3)]
SERVER = """
import json, sys
sys.modules.update(torch=None, transformers=None, audience_reg=None)
import numpy as np, onnxruntime, tokenizers
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
encodings = tokenizer.encode_batch(json.load(sys.stdin))
inputs = {"input_ids": [one.ids for one in encodings], "attention_mask": [one.attention_mask for one in encodings]}
logits = onnxruntime.InferenceSession("model.onnx").run(None, {name: np.array(ids) for name, ids in inputs.items()})[0]
print(json.dumps((np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).tolist()))
"""


def saved(name, folder):
    model, tokenizer = family(name)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.config.uninformed_logits = [-2.0, 0.5]
    model.config.short_tokens = 6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["ngrams", "cnn", "han", "bert"])
def test_the_export_gives_the_scores_of_predict_without_torch(name, tmp_path):
    if name == "han" and torch.__version__ < "2.13":
        pytest.skip("earlier releases fix a GRU's batch size")
    export(saved(name, tmp_path / "model"), tmp_path / "served")
    command = [sys.executable, "-c", SERVER]
    done = subprocess.run(command, cwd=tmp_path / "served", input=json.dumps(UNSEEN), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labels = json.loads((tmp_path / "served" / "config.json").read_text())["id2label"].values()
    expected = [[line["scores"][label] for label in labels] for line in predict(tmp_path / "model", UNSEEN)]
    np.testing.assert_allclose(json.loads(done.stdout), expected, atol=1e-4)
    for file in (tmp_path / "served").iterdir():
        assert b"site-packages" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()


def test_an_export_that_answers_otherwise_is_not_kept(tmp_path, monkeypatch):
    write = exporting._write_onnx
    monkeypatch.setattr(exporting, "_write_onnx", lambda _, *others: write(family("bert")[0], *others))
    with pytest.raises(InputError, match="logits differ"):
        export(saved("bert", tmp_path / "model"), tmp_path / "served")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_what_cannot_be_exported_is_named(tmp_path):
    (tmp_path / "tfidf.json").write_text("{}")
    with pytest.raises(InputError, match="is a tfidf classifier"):
        export(tmp_path, tmp_path / "served")
