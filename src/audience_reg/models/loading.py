"""Open models and tokenizers by folder or Hub id, with one message for each way in which that fails.

What a model of sentence-transformers adds to its backbone is read from its files, without that library.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenizers.models import WordLevel
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file
from transformers.utils import logging as hf_logging

from audience_reg.errors import InputError
from audience_reg.models.pooling import setting
from audience_reg.ngrams.tokens import NO_LIMIT

ModelName = str | os.PathLike[str]

DEFAULT_TOKENS = 512  # what a transformer reads of a text, unless it is told otherwise
SENTENCE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Our name for each way to pool, by the names in sentence-transformers. Its earlier ones go on with "_token".
SENTENCE_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}


@contextmanager
def loading(name: ModelName) -> Iterator[None]:
    """Turn the many ways in which a model can be missing into one message."""
    expected = "A model is ngrams, cnn, han, a Hub id or a folder written by `save_pretrained`."
    path = Path(name)
    is_local = path.exists() or path.is_absolute() or str(name).startswith(".")
    if is_local and not (path / "config.json").is_file():
        raise InputError(f"There is no model in {name}: it has no config.json. {expected}")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"The model {str(name)!r} could not be loaded. {expected}\n{error}") from error


@contextmanager
def quiet_library() -> Iterator[None]:
    """Without the bars that transformers shows for every model that it loads or saves."""
    set_hook = getattr(hf_logging, "set_tqdm_hook", lambda hook: None)  # before transformers 5.4, the bars stay
    previous = set_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        set_hook(previous)


def load_config(name: ModelName) -> PreTrainedConfig:
    with loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: ModelName) -> PreTrainedTokenizerBase:
    """The tokenizer that is saved with a model. One without a padding token, as a decoder's is, gets one."""
    missing = f"{name} has no tokenizer. Save one beside the model with `tokenizer.save_pretrained`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{missing}\n{error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what a folder without tokenizer files gives
        raise InputError(missing)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def was_loaded(model: nn.Module) -> bool:
    """Whether the weights of this model, or of a part of it, came from `from_pretrained`.

    Its name cannot tell: a model that is made from a loaded config has one, and a model around a loaded backbone has
    none. Only the loading of weights leaves this attribute behind.
    """
    return any("_weight_conversions" in vars(part) for part in model.modules())


def padding_side(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    """Decoders' tokenizers often pad on the left, for generation. Positions would then depend on batch mates."""
    return tokenizer.padding_side if model.config.model_type == "xlnet" else "right"  # XLNet reads the last position


def length_limit(backbone: nn.Module, tokenizer: PreTrainedTokenizerBase) -> int:
    """How many tokens of a text the backbone reads by default."""
    is_word_model = getattr(backbone, "pools_text", False) and reads_words(tokenizer)
    if is_word_model and tokenizer.model_max_length < NO_LIMIT:
        return tokenizer.model_max_length
    limit = min(tokenizer.model_max_length, DEFAULT_TOKENS)
    if max_positions(backbone) < limit:
        return int(max_positions(backbone) - 2)  # RoBERTa reserves two positions
    return limit


def max_positions(backbone: nn.Module) -> float:
    """The most tokens that the backbone can take."""
    count = setting(backbone, "max_position_embeddings") or 0
    return count if count > 2 else math.inf


def reads_words(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this tokenizer has whole words only, so that a word outside its vocabulary is lost."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return isinstance(getattr(backend, "model", None), WordLevel)


def _sentence_files(name: ModelName) -> dict[str, bytes]:
    """The contents of the `SENTENCE_FILES` that this model has."""
    files = {}
    for file in SENTENCE_FILES:
        with suppress(OSError, ValueError, TypeError):
            files[file] = Path(cached_file(name, file)).read_bytes()
        if not files:
            break
    return files


def copy_sentence_files(name: ModelName, folder: Path) -> None:
    """Beside the weights of a model that was tuned from this one, so that it pools and reads as before."""
    for file, content in _sentence_files(name).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)


class SentenceSettings:
    """How a model of sentence-transformers makes a text's vector. Any other model has none of these.

    Attributes:
        other_parts: What the model has beyond pooling and normalising, which only its own library can run.
    """

    def __init__(self, name: ModelName | None) -> None:
        files = _sentence_files(name) if name else {}
        contents: list[Any] = [json.loads(files.get(file, "{}")) for file in SENTENCE_FILES]
        modules, pooling, reading, general = contents
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        flags = [key.partition("pooling_mode_")[2].partition("_token")[0] for key in pooling if pooling[key] is True]
        mode = " and ".join(filter(None, flags)) or str(pooling.get("pooling_mode"))

        self.pooling = SENTENCE_POOLINGS.get(mode)
        self.normalises = "Normalize" in kinds
        self.max_length = reading.get("max_seq_length")
        others = [f"a {kind} layer" for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]
        if files and not self.pooling:
            others.append(f"the pooling {mode}")
        if general.get("default_prompt_name"):
            others.append("a default prompt")
        self.other_parts = " and ".join(others)
