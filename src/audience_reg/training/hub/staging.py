"""Which files are published, and how they are copied out of a saved model."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from audience_reg.models.classifier import PooledClassifier
from audience_reg.training.hub.files import is_hub_id, public_name

logger = logging.getLogger(__name__)

CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
LABELS = "labels.json"
WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "adapter_model.safetensors")
PUBLISHED = (
    *CONFIGS,
    *WEIGHTS,
    LABELS,
    "thresholds.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
VOCABULARIES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)


def has_weights(saved: Path) -> bool:
    return any(file for pattern in WEIGHTS for file in saved.glob(pattern))


def replaced_files() -> list[str]:
    """Patterns for what an earlier upload may have left. A stale `adapter_config.json` makes a model unloadable."""
    ours = [PooledClassifier, *PooledClassifier.__subclasses__()]
    modules = [model.__module__ for model in ours if model.__module__.startswith("audience_reg.")]
    return [*PUBLISHED, *VOCABULARIES, *(f"{module.rpartition('.')[2]}.py" for module in modules)]


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A config in which every local path is cut down to its last part."""
    cleaned = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            cleaned[key] = without_paths(value)
        elif isinstance(value, str) and key.endswith(("_path", "_file", "_dir")):
            cleaned[key] = public_name(value)
    return cleaned


def code_files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    """The modelling files in `folder` that a config's `auto_map` needs."""
    entries = [entry if isinstance(entry, list) else [entry] for entry in settings.get("auto_map", {}).values()]
    modules = {folder / f"{name.rpartition('.')[0]}.py" for names in entries for name in names if name}
    present = [module for module in modules if module.parent == folder and module.is_file()]
    return [*present, *(Path(file) for module in present for file in get_relative_import_files(module))]


def stage(saved: Path, staging: Path, vocabulary_files: list[str]) -> None:
    """Copy the publishable files of a folder that `save_model` has just written."""
    for pattern in (*PUBLISHED, *vocabulary_files):
        for file in saved.glob(pattern):
            shutil.copyfile(file, staging / file.name)
    for file in (staging / name for name in CONFIGS if (staging / name).exists()):
        settings = json.loads(file.read_text(encoding="utf-8"))
        file.write_text(json.dumps(without_paths(settings), indent=2) + "\n", encoding="utf-8")
        for module in code_files(saved, settings):
            shutil.copyfile(module, staging / module.name)
        if file.name == "adapter_config.json" and not is_hub_id(settings.get("base_model_name_or_path")):
            logger.warning(
                "The adapter's base model is not on the Hub, so the upload cannot be used without a copy of it. "
                "To publish a whole model, push model.merge_and_unload()."
            )
