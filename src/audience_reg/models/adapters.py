"""Save an adapter, such as LoRA, so that it gives the logits that it gave in training.

peft saves the adapter's own weights, and a head only if it knows its name. It saves nothing of the model's config.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file
from torch import Tensor
from transformers import Trainer

from audience_reg.errors import InputError
from audience_reg.models.loading import load_config
from audience_reg.models.pooling import backbone_of

LABELS = "labels.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every name in that file
SETTINGS = ("problem_type", "pad_token_id", "decision_shift", "uninformed_logits", "short_tokens")


def is_adapter(model: Any) -> bool:
    """Whether saving gives an adapter. `peft_config` cannot tell, since older peft leaves it on a merged model."""
    return hasattr(model, "get_base_model") or any(hasattr(part, "adapter_layer_names") for part in model.modules())


def complete_adapter(trainer: Trainer, folder: Path, *, is_checkpoint: bool) -> None:
    """If the trainer has just saved an adapter in `folder`, add what peft has left out."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not is_adapter(model):
        return
    folder.mkdir(parents=True, exist_ok=True)
    settings = {key: getattr(model.config, key, None) for key in ("id2label", *SETTINGS)}
    (folder / LABELS).write_text(json.dumps(settings, indent=2) + "\n")

    # peft puts "default" at the top and others in subfolders. `Trainer` resumes from that, but readers open the top.
    if hasattr(model, "get_base_model") and model.active_adapter != "default" and not is_checkpoint:
        if "default" in model.peft_config:
            (folder / "default").mkdir(exist_ok=True)
            for file in folder.glob("adapter_*"):
                shutil.copy(file, folder / "default")
        shutil.copytree(folder / model.active_adapter, folder, dirs_exist_ok=True)

    file = folder / WEIGHTS
    if file.exists() and not trainer.is_fsdp_enabled:
        save_file(_weights_beside_base(model) | load(file.read_bytes()), file, {"format": "pt"})


def _weights_beside_base(model: Any) -> dict[str, Tensor]:
    """What the base model's files may lack: the head, the pooler and a resized embedding."""
    backbone = backbone_of(model)
    stored = {weight for name, weight in backbone.named_parameters() if "pooler." not in name}
    with suppress(InputError):  # peft's own test of this needs the network
        if load_config(model.name_or_path).get_text_config().vocab_size != model.config.get_text_config().vocab_size:
            stored -= set(backbone.get_input_embeddings().parameters())
    of_peft = {"original_module", *model.peft_config}
    return {
        PREFIX + name.removeprefix(PREFIX): weight.detach().contiguous()
        for name, weight in model.named_parameters()
        if weight not in stored and of_peft.isdisjoint(name.split("."))
        if weight.is_floating_point() and weight.numel()  # neither quantized nor sharded
    }
