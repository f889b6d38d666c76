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
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.data.decision import decide, decision_shift, task_in
from audience_reg.data.labels import MULTI_LABEL, REGRESSION
from audience_reg.errors import InputError
from audience_reg.models.loading import padding_side
from audience_reg.storage import new_folder, require_unused
from audience_reg.study.loading import load_text_model
from audience_reg.study.predictor import TextModel
from audience_reg.study.scoring import thresholds
from audience_reg.training.hub.files import write_config

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUTS = ["logits", "decisions"]
OTHER_KINDS = {"tfidf.json": "a tfidf classifier", "unes_config.json": "a UNES classifier, which reads users"}
TOLERANCE = 1e-3  # between the export's logits and the model's, relative to the largest of those or to 1
WAY_OUT = f"A newer torch than {torch.__version__} may export it. Otherwise serve the model with transformers."


def export(model: str | os.PathLike[str], output_dir: str | os.PathLike[str]) -> None:
    """Write a text classifier as `model.onnx` and `tokenizer.json`, which need only onnxruntime and tokenizers.

    The model takes `input_ids` and `attention_mask` in int64, of any batch size, and gives the calibrated `logits`,
    and the `decisions` that `decide` makes of them. For pairs of texts, a BERT also takes `token_type_ids`. The
    tokenizer truncates and pads by itself. `config.json` names the labels, and `thresholds.json` has the thresholds of
    `predict --precision`. Before anything is kept, onnxruntime must give the logits and decisions of `predict`.

    Args:
        model: A folder that `train` or `save_model` wrote, or a Hub id.
        output_dir: A new or empty folder.

    Example:
        >>> export("classifier", "served")
        >>> session = onnxruntime.InferenceSession("served/model.onnx")
    """
    for file, kind in OTHER_KINDS.items():
        if Path(model, file).exists():
            raise InputError(f"{model} is {kind}, and has no ONNX form. Export one from the default setup of `train`.")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"Exporting needs {', '.join(missing)}. Install them: pip install 'audience-reg[export]'")
    require_unused(output_dir)
    classifier, tokenizer = load_text_model(str(model))
    if not tokenizer.is_fast:
        raise InputError(f"The tokenizer of {model} is written in Python, so there is no tokenizer.json to serve.")
    classifier.to("cpu", torch.float32).eval()
    tokenizer.padding_side = padding_side(classifier, tokenizer)
    settings = classifier.config.to_diff_dict() | {"id2label": classifier.config.id2label, "dtype": "float32"}
    settings.pop("auto_map", None)  # it names modelling files, which the export goes without
    promises = thresholds.read_promises(model) or {name: [] for name in classifier.config.id2label.values()}

    with new_folder(output_dir) as folder:
        thresholds.write_promises(folder, promises)
        write_config(folder / "config.json", settings)
        tokenizer.save_pretrained(folder)  # for servers that load it through transformers
        _standalone(tokenizer).save(str(folder / "tokenizer.json"))
        _write_onnx(classifier, tokenizer, folder / "model.onnx")
        _check_same_logits(classifier, tokenizer, folder)


def _standalone(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """One that does unasked what `predict` asks of the classifier's."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    added = settings["added_tokens"]
    # The file cannot say that "<pad>" in an article is text, so such entries go, unless others would get new ids.
    ordinary = [token for token in added if not (token["special"] and tokenizer.split_special_tokens)]
    standalone = Tokenizer.from_str(json.dumps(settings | {"added_tokens": ordinary}))
    if any(standalone.token_to_id(token["content"]) != token["id"] for token in ordinary):
        standalone = Tokenizer.from_str(json.dumps(settings))
    standalone.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    standalone.enable_padding(
        direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
    )
    return standalone


class _Served(nn.Module):
    """A classifier with just the export's inputs and outputs."""

    def __init__(self, classifier: nn.Module, config: Any) -> None:
        super().__init__()
        self.classifier = classifier
        self.task = task_in(config)
        self.shift = nn.Buffer(torch.from_numpy(decision_shift(config)).float())

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        is_first = torch.ones_like(attention_mask).cumsum(1) == 1
        is_empty = attention_mask.sum(1, keepdim=True) == 0
        mask = attention_mask + (is_first & is_empty).long()  # as in `predict`, an empty text is one pad token
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        logits = self.classifier(input_ids=input_ids, attention_mask=mask, **types, return_dict=True).logits
        if self.task == REGRESSION:
            return logits, logits.squeeze(1).clone()
        shifted = logits + self.shift
        return logits, (shifted > 0).long() if self.task == MULTI_LABEL else shifted.argmax(1)


def _write_onnx(classifier: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path) -> None:
    classifier.config.use_cache = False
    served = classifier.for_serving() if hasattr(classifier, "for_serving") else classifier
    module = _Served(served, classifier.config).eval()
    # Only these models take no token types for types of 0.
    names = INPUTS if hasattr(classifier.config.get_text_config(), "type_vocab_size") else INPUTS[:2]
    example = tokenizer(_sample_texts(tokenizer, [7, 3]), padding=True, truncation=True, return_token_type_ids=True)
    inputs = tuple(torch.tensor(example[name]) for name in names)
    shapes = [[torch.export.Dim.AUTO] * 2] * len(names)
    try:
        with _quiet_exporter():
            program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
            onnx: Any = torch.onnx.export(program, output_names=OUTPUTS, dynamo=True, verbose=False)
    except Exception as error:  # torch has many kinds, for the many things that it cannot trace
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export a {type(classifier).__name__}: {cause} {WAY_OUT}") from error
    graph = onnx.model.graph
    _widen_inputs(graph, tokenizer.pad_token_id)
    for part in (graph, *graph.all_nodes()):
        part.metadata_props.clear()  # stack traces, with this machine's paths
    onnx.save(path)


def _widen_inputs(graph: Any, pad_id: int) -> None:
    """Let the graph take what torch cannot trace: a batch of texts without any token, and no `token_type_ids`."""
    import onnx_ir as ir

    tape = ir.tape.Tape()

    def constant(name: str, values: Any) -> Any:
        return tape.op("Constant", [], {"value": ir.tensor(np.int64(values))}, output=ir.val(name))

    traced = list(graph.inputs)
    given = [ir.val(value.name, value.dtype, [None, None]) for value in traced]
    shape = tape.op("Shape", given[:1])
    lacking = tape.op("Sub", [constant("one_column", [0, 0, 0, 1]), tape.op("Size", given[:1])])
    pads = tape.op("Max", [lacking, constant("no_column", 0)])
    for old, new, fill in zip(traced, given, (pad_id, 0, 0), strict=False):
        padded = tape.op("Pad", [tape.op("Expand", [new, shape]), pads, constant(f"{new.name}_fill", fill)])
        ir.convenience.replace_all_uses_with(old, padded)
    graph.inputs.clear()
    graph.inputs.extend(given)
    graph.insert_before(graph[0], tape.nodes)
    for optional in given[2:]:  # an input that is also a stored value may be left out
        optional.const_value = ir.tensor(np.zeros((1, 1), np.int64))
        graph.register_initializer(optional)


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


def _check_same_logits(classifier: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Serve the files as a user would. Tracing can fix a size, or a branch, without a word."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    standalone = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for lengths in ([0], [20, 0, 2, 11], [min(tokenizer.model_max_length, 2500) + 10, 5]):
        texts = _sample_texts(tokenizer, lengths)
        expected = TextModel(classifier, tokenizer).outputs(texts).logits
        encodings = standalone.encode_batch(texts)
        inputs = np.array([(one.ids, one.attention_mask) for one in encodings], np.int64)
        try:
            logits, decisions = session.run(OUTPUTS, {"input_ids": inputs[:, 0], "attention_mask": inputs[:, 1]})
            limit = TOLERANCE * np.abs(expected).max(initial=1)
            if logits.shape != expected.shape or not np.allclose(logits, expected, rtol=0, atol=limit):
                raise ValueError("its logits differ from the model's")
            if not np.array_equal(decisions, decide(logits, classifier.config)):
                raise ValueError("its decisions differ from those of `predict`")
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise InputError(
                f"The export fails on {len(texts)} texts of up to {max(lengths)} words, so it was not kept: "
                f"{str(error).strip()}. {WAY_OUT}"
            ) from error


def _sample_texts(tokenizer: PreTrainedTokenizerBase, lengths: list[int]) -> list[str]:
    """Texts of so many words each, from the tokenizer's own vocabulary."""
    rng = np.random.default_rng(0)
    words = sorted(filter(str.isalpha, tokenizer.get_vocab())) or ["word"]
    return [" ".join(rng.choice(words, length)) for length in lengths]
