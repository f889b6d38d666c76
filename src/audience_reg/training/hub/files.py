"""What is published of a saved model: a fixed list of files, and names without local paths."""

import filecmp
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from audience_reg.models.loading import SENTENCE_FILES

logger = logging.getLogger(__name__)

CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "adapter_model.safetensors")
PUBLISHED = (
    *CONFIGS,
    *WEIGHTS,
    *SENTENCE_FILES,
    "labels.json",
    "thresholds.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# What an earlier upload may have left. A stale `adapter_config.json` makes a model unloadable.
REPLACED = (
    *PUBLISHED,
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "classifier.py",
    "cnn.py",
    "han.py",
    "ngrams.py",
    "pooled_transformer.py",
)


def weight_files(saved: Path) -> list[str]:
    return [file.name for pattern in WEIGHTS for file in saved.glob(pattern)]


def has_same_weights(saved: Path, other: Path) -> bool:
    names = weight_files(saved)
    return filecmp.cmpfiles(saved, other, names, shallow=False)[0] == names


def stage(saved: Path, staging: Path, vocabulary_files: Iterable[str]) -> None:
    """Copy the publishable files of a folder that `save_model` has just written. Its only code is the model's."""
    for pattern in (*PUBLISHED, *vocabulary_files, "*.py"):
        for file in saved.glob(pattern):
            copy = staging / file.relative_to(saved)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
            if file.name not in CONFIGS:
                continue
            settings = json.loads(file.read_bytes())
            write_config(copy, settings)
            if file.name == "adapter_config.json" and not is_hub_id(settings["base_model_name_or_path"]):
                logger.warning(
                    "The adapter's base model is not on the Hub, so the upload cannot be used without a copy of it. "
                    "To publish a whole model, push model.merge_and_unload()."
                )


def write_config(path: Path, settings: dict[str, Any]) -> None:
    """Write settings for others to read: every local path is cut down to its last part."""
    path.write_text(json.dumps(_without_paths(settings), indent=2) + "\n")


def _without_paths(value: Any, key: object = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(part, name) for name, part in value.items()}
    return public_name(value) if isinstance(value, str) and str(key).endswith(("_path", "_file", "_dir")) else value


def is_hub_id(name: object) -> bool:
    """Whether this reads as a repository's id, and not as a path on this machine."""
    pattern = r"\w[\w.-]*|\w[\w-]*/\w[\w.-]*"
    return isinstance(name, str) and bool(re.fullmatch(pattern, name, re.ASCII)) and not Path(name).exists()


def public_name(source: object) -> str:
    """A Hub id as it is; of a path or URL only the last part, since the rest may name people or hold a key."""
    text = str(source)
    if is_hub_id(source):
        return text
    path = urlsplit(text).path if "://" in text else text and os.path.abspath(text)  # noqa: PTH100 (links stay)
    return PureWindowsPath(path).name  # it splits at both kinds of slash
