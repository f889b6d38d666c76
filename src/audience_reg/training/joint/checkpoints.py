"""The user tower's part of a checkpoint: `audience/`, with its weights and the words that it added."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from audience_reg.errors import InputError
from audience_reg.storage import check_version

FORMAT_VERSION = 1
FOLDER = "audience"
WEIGHTS = "weights.safetensors"
DESCRIPTION = "audience.json"


def is_joint(checkpoint: Path | None) -> bool:
    """Whether a checkpoint holds weights that were trained beside the classifier."""
    return checkpoint is not None and (checkpoint / FOLDER).is_dir()


def save(checkpoint: Path, tensors: Mapping[str, Tensor], words: list[str]) -> None:
    folder = checkpoint / FOLDER
    folder.mkdir(exist_ok=True)
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, folder / WEIGHTS)
    description = {"format_version": FORMAT_VERSION, "words": words}
    (folder / DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")


def added_words(checkpoint: Path) -> list[str]:
    """The words that the user encoder knows beyond the classifier's. It also checks that the checkpoint opens."""
    path = checkpoint / FOLDER / DESCRIPTION
    if not path.exists():
        raise InputError(
            f"{checkpoint} holds no user encoder, so it is not a checkpoint of this kind of run. "
            "To start from its classifier, load that with `from_pretrained` and train without resuming."
        )
    description = json.loads(path.read_text(encoding="utf-8"))
    check_version(checkpoint, description["format_version"], FORMAT_VERSION)
    return description["words"]


def has_weights(checkpoint: Path, prefix: str) -> bool:
    """Whether its run trained this part of the tower. Some runs trained only a projection, onto fixed vectors."""
    added_words(checkpoint)
    with safe_open(checkpoint / FOLDER / WEIGHTS, "pt") as file:
        names = file.keys()
    return any(name.startswith(prefix) for name in names)


@torch.no_grad()
def restore(tensors: Mapping[str, Tensor], checkpoint: Path) -> None:
    """Overwrite these tensors with the saved ones of the same names."""
    added_words(checkpoint)
    saved = load_file(checkpoint / FOLDER / WEIGHTS)
    for name, tensor in tensors.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise InputError(f"{checkpoint} was made with another user encoder: {name} does not match.")
        tensor.copy_(saved[name])
