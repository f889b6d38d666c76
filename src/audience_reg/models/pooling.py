"""One vector for a text, from the backbone of any classifier."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from audience_reg.errors import InputError

Output: TypeAlias = Any  # of a model: a `ModelOutput`, a dict or a tuple

POOLINGS = ("max", "mean", "first", "last")


def setting(model: object, name: str) -> Any:
    """A field of the model's config, or None. A model of the caller's making may have no config at all."""
    return getattr(getattr(model, "config", None), name, None)


def class_names(model: object) -> list[str]:
    """In the order of their numbers. The list is empty if the model's config has none."""
    return [str(name) for _, name in sorted((setting(model, "id2label") or {}).items())]


def without_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """The classifier without PEFT's wrapper. Adapter layers stay in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The classifier without its head. A model that has no `base_model` is its own backbone."""
    classifier = without_adapter(model)
    return getattr(classifier, "base_model", classifier)


def is_bare_encoder(model: PreTrainedModel) -> bool:
    """Whether this is what `AutoModel` loads, with no head."""
    inner = without_adapter(model)
    if not isinstance(inner, PreTrainedModel) or backbone_of(model) is not inner:
        return False
    return "labels" not in inspect.signature(inner.forward).parameters


def pool(backbone: nn.Module, output: Any, mask: Tensor | None, pooling: str) -> Tensor:
    """A backbone's output and its (B, T) attention mask → (B, D). Padding may be on either side."""
    if getattr(backbone, "pools_text", False):
        return output.pooler_output
    states = output if isinstance(output, Tensor) else output[0]
    if states.dim() == 2:
        return states
    if mask is None:
        mask = states.new_ones(states.shape[:2])
    if mask.shape[1] != states.shape[1]:  # Funnel shortens the sequence as it goes
        mask = nn.functional.adaptive_max_pool1d(mask.float(), states.shape[1])
    mask = mask.to(states.device).unsqueeze(-1)
    if pooling == "mean":
        return states.masked_fill(mask == 0, 0.0).sum(1, dtype=torch.float32) / mask.sum(1).clamp(min=1)
    real = mask.bool()
    if pooling == "max":
        pooled = states.masked_fill(~real, -torch.inf).max(1).values
    else:
        seen = real.cumsum(1)
        position = (real if pooling == "first" else seen == seen[:, -1:]).byte().argmax(1, keepdim=True)
        pooled = states.take_along_dim(position, 1).squeeze(1)
    return pooled.where(real.any(1), 0.0)


def head_pooling(model: PreTrainedModel) -> str:
    """The pooling that is closest to what the classifier's own head reads."""
    if setting(model, "classifier_pooling") == "mean":
        return "mean"
    is_causal = hasattr(model, "score") or setting(model, "is_encoder_decoder") or model.config.model_type == "xlnet"
    return "last" if is_causal else "first"


def _keep_states(backbone: PreTrainedModel, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    # On the module itself, since DataParallel runs a copy of it in each thread.
    backbone.kept_states = (output, kwargs.get("attention_mask"))


def _widen_logits(pooling: str, model: PreTrainedModel, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    backbone = backbone_of(model)
    if backbone is model or getattr(backbone, "kept_states", None) is None:
        raise InputError(
            f"{type(model).__name__} has no `base_model` that it calls, so there is no article vector to regularize. "
            "Use a model from AutoModelForSequenceClassification, or set `base_model_prefix` on your class."
        )
    states, mask = backbone.kept_states
    backbone.kept_states = None
    if not isinstance(mask, Tensor) or mask.dim() != 2:  # else it is the better one: prompt tuning makes it longer
        mask = kwargs.get("attention_mask")
    vectors = pool(backbone, states, mask, pooling)
    logits = logits_of(output)
    return _with_logits(output, torch.cat([logits, vectors.to(logits)], 1))


def logits_of(output: Output) -> Tensor:
    """(B, outputs), in float32."""
    return output[_logits_place(output)].float()


def _logits_place(output: Any) -> Any:
    """In a tuple, the logits follow the loss, if there is one."""
    return "logits" if isinstance(output, Mapping) else int(output[0].dim() < 2)


def _with_logits(output: Any, logits: Tensor) -> Any:
    place = _logits_place(output)
    if isinstance(output, dict):
        output[place] = logits
        return output
    return (*output[:place], logits, *output[place + 1 :])


def classify_and_pool(
    model: PreTrainedModel, inputs: Mapping[str, Any], pooling: str | None, through: nn.Module | None = None
) -> tuple[Any, Tensor]:
    """Run a classifier once, or the wrapper `through` which it is trained; return its output and (B, D) vectors.

    The vectors are taken where the backbone ends. The input of the head would not do: decoders feed it a state per
    token, and other models feed it after dropout. They leave the model as further columns of the logits, which every
    wrapper knows how to gather, move and differentiate. A model without a head has no logits of any use.
    """
    run = model if through is None else through
    if is_bare_encoder(model):
        output = run(**inputs)
        articles = pool(backbone_of(model), output, inputs.get("attention_mask"), pooling or "mean")
        # Several processes wait for a gradient of every weight, so BERT's pooler stays in the graph.
        pooled = getattr(output, "pooler_output", None)
        return {"logits": articles if pooled is None else pooled}, articles.float()
    with (
        backbone_of(model).register_forward_hook(_keep_states, with_kwargs=True),
        model.register_forward_hook(partial(_widen_logits, pooling or head_pooling(model)), with_kwargs=True),
    ):
        output = run(**inputs)
    classes = model.config.num_labels
    logits, vectors = logits_of(output).split([classes, logits_of(output).shape[1] - classes], 1)
    return _with_logits(output, logits.contiguous()), vectors
