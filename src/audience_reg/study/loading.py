"""Open a saved Hugging Face classifier: a whole model, or an adapter and the model that it started from."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available

from audience_reg.errors import InputError
from audience_reg.models import adapters
from audience_reg.models.loading import NO_LIMIT, length_limit, load_tokenizer, loading, quiet_library

HEADS = ("classifier.weight", "score.weight", "out_proj.weight", "logits_proj.weight")
_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "output_loading_info": True}


@quiet_library()
def load_text_model(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The classifier, on the accelerator if there is one, and its tokenizer."""
    if _is_adapter(name):
        classifier, tokenizer, missing = _load_adapter(name)
    else:
        with loading(name):
            classifier, report = AutoModelForSequenceClassification.from_pretrained(name, **_OPTIONS)
        tokenizer = load_tokenizer(name)
        missing = report["missing_keys"]
    if missing:
        raise InputError(f"{name} is not a trained classifier: it lacks {min(missing)}. Train it first.")
    if getattr(classifier.config, "pad_token_id", None) is None:  # a decoder finds its last token by it
        classifier.config.pad_token_id = tokenizer.pad_token_id
    if tokenizer.model_max_length > NO_LIMIT:
        tokenizer.model_max_length = length_limit(classifier.base_model, tokenizer)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    return classifier.to(device), tokenizer


def _is_adapter(name: str) -> bool:
    if Path(name).exists():
        return (Path(name) / "adapter_config.json").is_file()
    with loading(name):
        return find_adapter_config_file(name) is not None


def _load_adapter(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, list[str]]:
    """The merged model, its tokenizer, and the weights that neither the adapter nor its base has."""
    if not is_peft_available():
        raise InputError(f"{name} is an adapter, which only peft can load. Install it: pip install peft")
    from peft import PeftConfig, PeftModel

    def file(part: str) -> str | None:
        return cached_file(name, part, _raise_exceptions_for_missing_entries=False)

    base = PeftConfig.from_pretrained(name).base_model_name_or_path
    weights = file(adapters.WEIGHTS)
    if not base or not weights:
        lack = f"has no {adapters.WEIGHTS}" if base else "does not name the model that it started from"
        raise InputError(f"The adapter {name} {lack}. Save `model.merge_and_unload()` and predict with that.")
    heights = {
        key.removeprefix(adapters.PREFIX).replace(".base_layer", ""): len(weight)
        for key, weight in load_file(weights).items()
        if weight.dim()
    }
    # peft saves no labels. Our trainer does; for any other adapter, the head's size tells how many there are.
    heads = [height for key, height in heights.items() if key.endswith(HEADS) and "lora_" not in key]
    classes: dict[str, Any] = {"num_labels": min(heads)} if heads else {}
    found = {}
    if labels := file(adapters.LABELS):
        found = json.loads(Path(labels).read_bytes())
        classes = {"id2label": {int(number): label for number, label in found["id2label"].items()}}
    with loading(base):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base, ignore_mismatched_sizes=True, **classes, **_OPTIONS
        )
    for key, weight in model.named_parameters():
        if weight is model.get_input_embeddings().weight and heights.get(key, len(weight)) != len(weight):
            model.resize_token_embeddings(heights[key], mean_resizing=False)  # tokens were added for training
            break
    model.config.decision_shift = None  # the base model's was for another head
    model.config.update({key: found[key] for key in adapters.SETTINGS if key in found})
    tokenizer = load_tokenizer(name if file("tokenizer_config.json") else base)
    model = PeftModel.from_pretrained(model, name)
    if model.active_peft_config.is_prompt_learning:
        raise InputError(f"{name} is a learned prompt, which cannot be merged into its model. Load it with peft.")
    new = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    return model.merge_and_unload(), tokenizer, [key for key in new if key not in heights]
