"""Open a saved Hugging Face classifier: a whole model, or an adapter and the model that it started from."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available

from audience_reg.errors import InputError
from audience_reg.models.loading import NO_LIMIT, length_limit, load_tokenizer, loading

HEADS = ("classifier.weight", "score.weight", "out_proj.weight", "logits_proj.weight")
_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "output_loading_info": True}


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
    weights = file("adapter_model.safetensors")
    if not base or not weights:
        lack = "has no adapter_model.safetensors" if base else "does not name the model that it started from"
        raise InputError(f"The adapter {name} {lack}. Save `model.merge_and_unload()` and predict with that.")
    with safe_open(weights, "pt") as saved:
        shapes = {key.removeprefix("base_model.model."): saved.get_slice(key).get_shape() for key in saved.keys()}  # noqa: SIM118
    # peft saves no labels. Our trainer does; for any other adapter, the head's size tells how many there are.
    heads = [shape[0] for key, shape in shapes.items() if key.endswith(HEADS) and "lora_" not in key]
    settings: dict[str, Any] = {"num_labels": min(heads)} if heads else {}
    labels = file("labels.json")
    found = {}
    if labels:
        found = json.loads(Path(labels).read_text(encoding="utf-8"))
        names = {int(number): label for number, label in found["id2label"].items()}
        settings = {"id2label": names, "problem_type": found.get("problem_type")}
    with loading(base):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base, ignore_mismatched_sizes=True, **settings, **_OPTIONS
        )
    model.config.decision_shift = found.get("decision_shift")
    tokenizer = load_tokenizer(name if file("tokenizer_config.json") else base)
    model = PeftModel.from_pretrained(model, name)
    if model.active_peft_config.is_prompt_learning:
        raise InputError(f"{name} is a learned prompt, which cannot be merged into its model. Load it with peft.")
    return model.merge_and_unload(), tokenizer, [key for key in report["missing_keys"] if key not in shapes]
