"""The network that turns users' text into vectors, and the tokenizer that goes with it."""

import copy
import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerFast

from audience_reg.errors import InputError
from audience_reg.training import compat
from audience_reg.training.pooling import backbone_of, pool

# Encoders in which every token attends to every other, and which take ready embeddings and a ready mask.
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
MAX_USER_WORDS = 50_000


class TextUserEncoder(nn.Module):
    """Groups of padded token ids → (users, D)."""

    def __init__(self, backbone: Any, pooling: str) -> None:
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


def _is_plain_encoder(config: Any) -> bool:
    return (
        getattr(config, "model_type", None) in PLAIN_ENCODERS
        and config._attn_implementation == "sdpa"
        and not getattr(config, "is_decoder", False)
    )


def copy_backbone(model: nn.Module, *, share_frozen: bool) -> Any:
    """A separate copy of a classifier's backbone. Weights that LoRA leaves frozen need not be held twice."""
    backbone = backbone_of(model)
    shared = {id(weight): weight for weight in backbone.parameters() if share_frozen and not weight.requires_grad}
    return copy.deepcopy(backbone, shared)


def load_encoder(encoder: Any, tokenizer: Any, classifier: Any, classifier_tokenizer: Any) -> tuple[Any, Any]:
    """The backbone and tokenizer for `user_encoder=`, which is a model, a folder or a Hub id."""
    if isinstance(encoder, str | Path):
        try:
            return AutoModel.from_pretrained(encoder, dtype=torch.float32), tokenizer or AutoTokenizer.from_pretrained(
                encoder
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The user encoder {str(encoder)!r} could not be loaded: {error}") from error
    if not isinstance(encoder, nn.Module):
        raise InputError(
            f"`user_encoder` must be a model, a folder, a Hub id or have `encode(texts)`; got {type(encoder).__name__}."
        )
    origin = getattr(encoder, "name_or_path", "")
    if tokenizer is None and origin and origin != getattr(classifier, "name_or_path", ""):
        try:
            tokenizer = AutoTokenizer.from_pretrained(origin)
        except (OSError, ValueError) as error:
            raise InputError(f"Found no tokenizer for the user encoder {origin!r}. Pass `user_tokenizer=`.") from error
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what a folder without tokenizer files gives
            raise InputError(f"Found no tokenizer for the user encoder {origin!r}. Pass `user_tokenizer=`.")
    backbone, tokenizer = backbone_of(encoder), tokenizer or classifier_tokenizer
    rows = getattr(getattr(backbone, "config", None), "vocab_size", None)
    if rows and tokenizer is not None and tokenizer.vocab_size > rows:
        raise InputError(
            f"The user encoder knows {rows} tokens and the tokenizer has {tokenizer.vocab_size}. "
            "Pass the encoder's own tokenizer as `user_tokenizer=`."
        )
    return backbone, tokenizer


def length_limit(backbone: Any, tokenizer: Any) -> int:
    """How many tokens of a text the backbone reads by default."""
    if getattr(backbone, "pools_text", False) and reads_words(tokenizer) and tokenizer.model_max_length < 1e6:
        return tokenizer.model_max_length
    limit = min(tokenizer.model_max_length, 512)
    return int(positions(backbone) - 2) if positions(backbone) < limit else limit  # RoBERTa reserves two positions


def positions(backbone: Any) -> float:
    count = getattr(getattr(backbone, "config", None), "max_position_embeddings", None) or -1
    return count if count > 2 else math.inf


def reads_words(tokenizer: Any) -> bool:
    """Whether this tokenizer has whole words only, so that a word outside its vocabulary is lost."""
    return isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), WordLevel)


def unknown_words(tokenizer: Any, texts: Iterable[str]) -> list[str]:
    """Words that the tokenizer lacks and that at least two texts have, most common first."""
    backend, known = tokenizer.backend_tokenizer, tokenizer.get_vocab()
    counts: Counter[str] = Counter()
    for text in texts:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = {word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)} if backend.pre_tokenizer else {text}
        counts.update(word for word in words if word not in known)
    return sorted((word for word in counts if counts[word] > 1), key=lambda word: (-counts[word], word))[
        :MAX_USER_WORDS
    ]


def add_words(backbone: Any, tokenizer: Any, words: list[str]) -> Any:
    """Give the backbone a fresh vector for each word, and return a new tokenizer that knows them."""
    first = max(backbone.get_input_embeddings().num_embeddings, len(tokenizer))
    scale = backbone.get_input_embeddings().weight.std().item()
    weight = backbone.resize_token_embeddings(first + len(words), mean_resizing=False).weight
    nn.init.normal_(weight.data[first:], std=scale)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= tokenizer.get_vocab() | {word: first + offset for offset, word in enumerate(words)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        model_max_length=tokenizer.model_max_length,
        split_special_tokens=tokenizer.split_special_tokens,
        **tokenizer.special_tokens_map,
    )
