"""Open models and tokenizers by folder or Hub id, with one message for each way in which that fails."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers.models import WordLevel
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as hf_logging

from audience_reg.errors import InputError
from audience_reg.ngrams.tokens import NO_LIMIT

ModelName = str | os.PathLike[str]

DEFAULT_TOKENS = 512  # what a transformer reads of a text, unless it is told otherwise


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
    count = getattr(getattr(backbone, "config", None), "max_position_embeddings", None) or -1
    return count if count > 2 else math.inf


def reads_words(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this tokenizer has whole words only, so that a word outside its vocabulary is lost."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return isinstance(getattr(backend, "model", None), WordLevel)
