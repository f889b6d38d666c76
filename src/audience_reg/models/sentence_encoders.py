"""What a model of sentence-transformers adds to its backbone, read from its files without that library."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers.utils import cached_file

from audience_reg.errors import InputError
from audience_reg.models.loading import ModelName

FILES = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json")
# Our name for each way to pool, by that library's earlier and later names.
POOLINGS = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}


@dataclass(frozen=True)
class SentenceSettings:
    """Any other model has the defaults.

    Attributes:
        other_parts: What the model has beyond pooling and normalising, which only its own library can run.
        files: Where each of `FILES` lies on this machine.
    """

    pooling: str | None = None
    normalises: bool = False
    max_length: int | None = None
    other_parts: str = ""
    files: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, name: ModelName) -> Self:
        files = {}
        for file in FILES:
            try:
                files[file] = Path(cached_file(name, file))
            except (OSError, ValueError, TypeError):
                if not files:
                    return cls()
        contents: list[Any] = [json.loads(files[one].read_bytes()) if one in files else {} for one in FILES]
        modules, pooling, reading, general = contents

        kinds = [module["type"].rpartition(".")[2] for module in modules]
        flags = [
            key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]
        ]
        modes = flags or [pooling.get("pooling_mode")]
        others = [f"a {kind} layer" for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]
        ours = POOLINGS.get(str(modes[0])) if len(modes) == 1 else None
        if ours is None:
            others.append(f"the pooling {modes}")
        if general.get("default_prompt_name"):
            others.append("a default prompt")
        return cls(ours, "Normalize" in kinds, reading.get("max_seq_length"), " and ".join(others), files)


def load_with_library(name: ModelName, settings: SentenceSettings) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(f"{name} has {settings.other_parts}. To run it, install sentence-transformers.") from error
    return SentenceTransformer(str(name), trust_remote_code=False)


def pooling_to_tune(model: nn.Module) -> str | None:
    """The pooling by which the model's vectors will be taken once it is tuned. Refuses what we cannot save whole."""
    name = getattr(model, "name_or_path", "")
    settings = SentenceSettings.of(name)
    if settings.other_parts:
        raise InputError(
            f"{name} has {settings.other_parts}, which tuning would leave out. Choose a model that only pools and "
            "normalises, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return settings.pooling


def copy_settings(model: nn.Module, folder: Path) -> None:
    """Put the files of the model that was tuned beside its new weights, so that it pools and reads as before."""
    for name, source in SentenceSettings.of(getattr(model, "name_or_path", "")).files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(source.read_bytes())
