import pytest
import torch
from training.families import family

from audience_reg import InputError
from audience_reg.study import export as exporting
from audience_reg.study.export import export

pytest.importorskip("onnxruntime")


def saved(folder):
    model, tokenizer = family("ngrams")
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_an_onnx_export_that_answers_otherwise_is_not_kept(tmp_path, monkeypatch):
    write = exporting._write_onnx
    monkeypatch.setattr(exporting, "_write_onnx", lambda _, *others: write(family("ngrams")[0], *others))
    with pytest.raises(InputError, match="logits differ"):
        export(saved(tmp_path / "model"), tmp_path / "served")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_what_cannot_be_exported_is_named(tmp_path):
    (tmp_path / "tfidf.json").write_text("{}")
    with pytest.raises(InputError, match="is a tfidf classifier"):
        export(tmp_path, tmp_path / "served")
