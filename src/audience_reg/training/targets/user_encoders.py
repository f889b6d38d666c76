"""The network that turns users' text into vectors, and the tokenizer that goes with it."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.errors import InputError
from audience_reg.models.loading import load_tokenizer, loading
from audience_reg.models.pooling import backbone_of, pool
from audience_reg.training import compat

# Encoders in which every token attends to every other, and which take ready embeddings and a ready mask.
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}


class TextUserEncoder(nn.Module):
    """Groups of padded token ids → (users, D)."""

    def __init__(self, backbone: PreTrainedModel, pooling: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling
        self.recompute_groups = False

    def save_memory(self) -> None:
        """Recompute activations in the backward pass: layer by layer where the backbone can, else group by group."""
        if getattr(self.backbone, "supports_gradient_checkpointing", False):
            compat.enable_checkpointing(self.backbone)
        else:
            self.recompute_groups = True

    def forward(self, groups: list[dict[str, Tensor]]) -> Tensor:
        calls = zip(self._inputs(groups), (group["attention_mask"] for group in groups), strict=True)
        if self.recompute_groups and self.training:
            return torch.cat([checkpoint(self._encode, *call, use_reentrant=False) for call in calls])
        return torch.cat([self._encode(*call) for call in calls])

    def _encode(self, inputs: dict[str, Any], mask: Tensor) -> Tensor:
        return pool(self.backbone, self.backbone(**inputs), mask, self.pooling)

    def _inputs(self, groups: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
        config = getattr(self.backbone, "config", None)
        ids = [group["input_ids"] for group in groups]
        if config is not None and _is_plain_encoder(config):
            # One lookup, since each would make a gradient as large as the whole embedding table. And a 4-D mask,
            # since the library waits for the device to find out whether a 2-D mask masks anything.
            flat = self.backbone.get_input_embeddings()(torch.cat([part.flatten() for part in ids])[None])[0]
            return [
                {
                    "inputs_embeds": embedded.unflatten(0, group["input_ids"].shape),
                    "attention_mask": group["attention_mask"].bool()[:, None, None, :],
                }
                for embedded, group in zip(flat.split([part.numel() for part in ids]), groups, strict=True)
            ]
        if config is not None and getattr(config, "is_encoder_decoder", False):
            start = getattr(config, "decoder_start_token_id", None) or 0
            shifted = (nn.functional.pad(part[:, :-1], (1, 0), value=start) for part in ids)
            return [{**group, "decoder_input_ids": part} for group, part in zip(groups, shifted, strict=True)]
        return list(groups)


def _is_plain_encoder(config: PreTrainedConfig) -> bool:
    return (
        getattr(config, "model_type", None) in PLAIN_ENCODERS
        and config._attn_implementation == "sdpa"
        and not getattr(config, "is_decoder", False)
    )


def load_encoder(
    encoder: object,
    tokenizer: PreTrainedTokenizerBase | None,
    classifier: nn.Module | None = None,
    classifier_tokenizer: PreTrainedTokenizerBase | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """The backbone and tokenizer for `user_encoder=`, which is a model, a folder or a Hub id."""
    if isinstance(encoder, str | os.PathLike):
        try:
            with loading(encoder):
                backbone = AutoModel.from_pretrained(encoder, dtype=torch.float32, trust_remote_code=False)
        except InputError as error:
            raise InputError(f"The encoder could not be loaded. {error}") from error
        return backbone, tokenizer or load_tokenizer(encoder)
    if not isinstance(encoder, nn.Module):
        raise InputError(
            f"`user_encoder` must be a model, a folder, a Hub id or have `encode(texts)`; got {type(encoder).__name__}."
        )
    origin = getattr(encoder, "name_or_path", "")
    if tokenizer is None and origin and origin != getattr(classifier, "name_or_path", ""):
        try:
            tokenizer = load_tokenizer(origin)
        except InputError as error:
            raise InputError(f"Found no tokenizer for the user encoder {origin!r}. Pass `user_tokenizer=`.") from error
    backbone = backbone_of(encoder)
    tokenizer = tokenizer or classifier_tokenizer
    known_tokens = getattr(getattr(backbone, "config", None), "vocab_size", None)
    if known_tokens and tokenizer is not None and tokenizer.vocab_size > known_tokens:
        raise InputError(
            f"The user encoder knows {known_tokens} tokens and the tokenizer has {tokenizer.vocab_size}. "
            "Pass the encoder's own tokenizer as `user_tokenizer=`."
        )
    return backbone, tokenizer
