"""Write a classifier as ONNX, with a tokenizer file, so that it can be served without torch or this package."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.errors import InputError
from audience_reg.models import token_column
from audience_reg.models.loading import padding_side, quiet_library
from audience_reg.models.token_columns import pad_ids
from audience_reg.storage import new_folder, require_unused
from audience_reg.study.loading import load_text_model
from audience_reg.training.hub.staging import without_paths

INPUTS = ("input_ids", "attention_mask")
LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
OTHER_KINDS = {"tfidf.json": "a tfidf classifier", "unes_config.json": "a UNES classifier, which reads users"}
TOLERANCE = 1e-3  # between the export's logits and the model's, relative to the largest of those or to 1


def export(model: str | os.PathLike[str], output_dir: str | os.PathLike[str]) -> None:
    """Write a text classifier as `model.onnx` and `tokenizer.json`, which need only onnxruntime and tokenizers.

    The model takes `input_ids` and `attention_mask` in int64, of any batch size, and gives the calibrated `logits`.
    The tokenizer truncates and pads by itself. `config.json` names the labels. Before anything is kept, onnxruntime
    must give the logits that the model gives.

    Args:
        model: A folder that `train` or `save_model` wrote, or a Hub id.
        output_dir: A new or empty folder.

    Example:
        >>> export("classifier", "served")
        >>> session = onnxruntime.InferenceSession("served/model.onnx")
    """
    _check_can_export(Path(model))
    require_unused(output_dir)
    with quiet_library():
        classifier, tokenizer = load_text_model(str(model))
    if not tokenizer.is_fast:
        raise InputError(f"The tokenizer of {model} is written in Python, so there is no tokenizer.json to serve.")
    classifier = classifier.to("cpu", torch.float32).eval()
    standalone = _standalone_tokenizer(classifier, tokenizer)

    with new_folder(output_dir) as folder:
        tokenizer.save_pretrained(folder)  # for servers that load it through transformers
        standalone.save(str(folder / "tokenizer.json"))
        _write_config(classifier, folder / "config.json")
        _write_onnx(classifier, _encoded(standalone, _sample_texts(tokenizer, [7, 3])), folder / "model.onnx")
        _check_same_logits(classifier, tokenizer, folder)


def _check_can_export(model: Path) -> None:
    for file, kind in OTHER_KINDS.items():
        if (model / file).exists():
            raise InputError(f"{model} is {kind}, and has no ONNX form. Export one from the default setup of `train`.")
    missing = [name for name in LIBRARIES if find_spec(name) is None]
    if missing:
        raise InputError(f"Exporting needs {', '.join(missing)}. Install them: pip install 'audience-reg[export]'")


def _standalone_tokenizer(classifier: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """One that does unasked what `predict` asks of the classifier's."""
    standalone = _reading_special_tokens_as_text(tokenizer.backend_tokenizer)
    standalone.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    standalone.enable_padding(
        direction=padding_side(classifier, tokenizer), pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
    )
    return standalone


def _reading_special_tokens_as_text(original: Tokenizer) -> Tokenizer:
    """A copy for which "[SEP]" in an article is text. The file has no setting for that, so those entries must go."""
    settings = json.loads(original.to_str())
    ordinary = [token for token in settings["added_tokens"] if not token["special"]]
    changed = Tokenizer.from_str(json.dumps(settings | {"added_tokens": ordinary}))
    if all(changed.token_to_id(token["content"]) == token["id"] for token in ordinary):
        return changed
    return Tokenizer.from_str(original.to_str())  # without them, the other added tokens would get other ids


def _write_config(classifier: PreTrainedModel, path: Path) -> None:
    settings = without_paths(json.loads(classifier.config.to_json_string()))
    settings.pop("auto_map", None)  # it names modelling files, which the export goes without
    settings |= {"id2label": classifier.config.id2label, "dtype": "float32"}
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


class _Logits(nn.Module):
    """A classifier with just the export's inputs and output."""

    def __init__(self, classifier: PreTrainedModel) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.classifier(input_ids=input_ids, attention_mask=attention_mask, return_dict=True).logits


def _write_onnx(classifier: PreTrainedModel, example: dict[str, np.ndarray], path: Path) -> None:
    classifier.config.use_cache = False
    module = classifier.for_serving() if hasattr(classifier, "for_serving") else _Logits(classifier)
    inputs = tuple(torch.from_numpy(example[name]) for name in INPUTS)
    shape = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    try:
        with _quiet_exporter():
            program = torch.export.export(module.eval(), inputs, dynamic_shapes=(shape, shape), strict=False)
            onnx = torch.onnx.export(program, input_names=INPUTS, output_names=["logits"], dynamo=True, verbose=False)
    except Exception as error:  # torch has many kinds, for the many things that it cannot trace
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch {torch.__version__} cannot export a {type(classifier).__name__}: {cause} "
            "A newer torch may. Otherwise serve the model with transformers."
        ) from error
    assert onnx is not None
    for node in onnx.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    onnx.model.graph.metadata_props.clear()
    onnx.save(path)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own workings, at length."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)


@torch.no_grad()
def _check_same_logits(classifier: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Serve the files as a user would. Tracing can fix a size, or a branch, without a word."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    standalone = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for lengths in ([1], [20, 2, 11], [min(tokenizer.model_max_length, 2500) + 10, 5]):
        texts = _sample_texts(tokenizer, lengths)
        ids = token_column(tokenizer, texts).to_pylist()
        batch = pad_ids(ids, tokenizer.pad_token_id, padding_side(classifier, tokenizer))
        expected = _Logits(classifier)(**batch).numpy()
        try:
            [logits] = session.run(None, _encoded(standalone, texts))
            fault = "" if _is_close(logits, expected) else "its logits differ from the model's"
        except Exception as error:  # onnxruntime's errors share no narrower class
            fault = " ".join(str(error).split())
        if fault:
            raise InputError(
                f"The export fails on {len(texts)} texts of up to {max(lengths)} words, so it was not kept: {fault}. "
                f"A newer torch than {torch.__version__} may export it. Otherwise serve the model with transformers."
            )


def _is_close(logits: np.ndarray, expected: np.ndarray) -> bool:
    limit = TOLERANCE * max(np.abs(expected).max(), 1)
    return logits.shape == expected.shape and bool(np.abs(logits - expected).max() <= limit)


def _sample_texts(tokenizer: PreTrainedTokenizerBase, lengths: list[int]) -> list[str]:
    """Texts of so many words each, from the tokenizer's own vocabulary."""
    rng = np.random.default_rng(0)
    words = sorted(token for token in tokenizer.get_vocab() if token.isalpha()) or ["word"]
    return [" ".join(words[index] for index in rng.integers(len(words), size=length)) for length in lengths]


def _encoded(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([one.ids for one in encodings], np.int64),
        "attention_mask": np.array([one.attention_mask for one in encodings], np.int64),
    }
