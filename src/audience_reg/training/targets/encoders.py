"""Pretrained encoders, which give the teacher a view of the articles and can read users' text."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedModel, PreTrainedTokenizerBase

from audience_reg import processes
from audience_reg.data.audience_data import Encoder
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models.loading import length_limit, load_config, load_tokenizer, loading, max_positions
from audience_reg.models.pooling import backbone_of, pool
from audience_reg.models.sentence_encoders import SentenceSettings, load_with_library
from audience_reg.parallel import blocks, progress
from audience_reg.training.targets.vector_cache import Encode, VectorCache

EncoderSource: TypeAlias = str | os.PathLike[str] | nn.Module | Encoder  # a Hub id, a folder, a model, or has `encode`

VIEW_TOKENS = 128  # the start of an article tells its topic, at a fraction of the cost
CHARACTERS_PER_TOKEN = 16  # at the most, so that cutting a text before it is tokenized loses nothing
BLOCK = 512
MAX_GROUP_TOKENS = 4096  # bounds the memory of one call of an encoder, however many texts there are
# Encoders in which every token attends to every other, and which take ready embeddings and a ready mask.
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}


def encode_texts(
    encoder: Any, texts: pa.Array | list[str], tokenizer: PreTrainedTokenizerBase | None = None
) -> np.ndarray:
    """(n, D) vectors of the start of each text, for `AudienceTeacher.fit(text_vectors=...)`."""
    encode = cached_encoder(encoder, tokenizer, at_most=VIEW_TOKENS)

    def encode_block(block: slice) -> np.ndarray:
        starts = [(text or ".")[: CHARACTERS_PER_TOKEN * VIEW_TOKENS] for text in as_list(texts[block])]
        return np.asarray(encode(starts), np.float32)

    jobs = blocks(len(texts), BLOCK)
    return np.concatenate(list(progress("Reading articles", processes.share(encode_block, jobs), total=len(jobs))))


def cached_encoder(
    encoder: Any,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    pooling: str | None = None,
    max_length: int | None = None,
    at_most: int | None = None,
) -> Encode:
    """A function from texts to vectors. It reads `max_length` tokens, or else its own limit up to `at_most`.

    A model of sentence-transformers gives its own vectors, also by name. Others take the mean of their last states.
    """
    is_name = isinstance(encoder, str | os.PathLike)
    own = SentenceSettings.of(encoder) if is_name else SentenceSettings()
    if own.other_parts:
        encoder = load_with_library(encoder, own)
    if hasattr(encoder, "encode") and not isinstance(encoder, str):
        own_encode: Encode = encoder.encode
        if not isinstance(encoder, nn.Module):  # only weights can tell whether cached vectors are its own
            return own_encode
        names = ("truncate_dim", "max_seq_length", "prompts", "default_prompt_name")
        settings = [getattr(encoder, name, None) for name in names]
        return partial(VectorCache(encoder, getattr(encoder, "tokenizer", None), *settings), own_encode)

    backbone, tokenizer = load_encoder(encoder, tokenizer)
    limit = reading_length(backbone, tokenizer, max_length)
    limit = max_length or min(limit, at_most or limit, own.max_length or limit)
    network = TextEncoder(backbone.to(PartialState().device) if is_name else backbone, pooling or own.pooling or "mean")
    own_tokenizer: Any = copy.deepcopy(tokenizer)  # or the saved classifier's would keep this truncation

    def encode(texts: list[str]) -> np.ndarray:
        """Outside autocast, so that runs of any precision can share the vectors."""
        tokens = tokenize(own_tokenizer, texts, limit)
        groups, places = pad_in_groups(tokens, own_tokenizer.pad_token_id or 0, MAX_GROUP_TOKENS // 16)
        with predicting(network):
            vectors = torch.cat([network([group]).float().cpu() for group in groups])
        return (nn.functional.normalize(vectors) if own.normalises else vectors).numpy()[places]

    return partial(VectorCache(network, own_tokenizer, network.pooling, limit, own.normalises), encode)


@contextmanager
def predicting(model: nn.Module, *, dropout: bool = False) -> Iterator[None]:
    """Run a model without gradients, and leave it as it was.

    Quantized layers stay in training mode, since on a CPU bitsandbytes would else repack them for inference, for good.
    """
    was_training = model.training
    for part in model.modules():
        part.training = dropout or type(part).__module__.startswith("bitsandbytes.")
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def load_encoder(
    encoder: object, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """The backbone and tokenizer of a model, a folder or a Hub id."""
    if isinstance(encoder, str | os.PathLike):
        return _load_backbone(encoder), tokenizer or load_tokenizer(encoder)
    if not isinstance(encoder, nn.Module):
        raise InputError(
            f"`user_encoder` must be a model, a folder, a Hub id or have `encode(texts)`; got {type(encoder).__name__}."
        )
    origin = getattr(encoder, "name_or_path", "")
    if tokenizer is None and origin:
        try:
            tokenizer = load_tokenizer(origin)
        except InputError as error:
            raise InputError(f"Found no tokenizer for the user encoder {origin!r}. Pass `user_tokenizer=`.") from error
    backbone = backbone_of(encoder)
    known_tokens = getattr(getattr(backbone, "config", None), "vocab_size", None)
    if known_tokens and tokenizer is not None and tokenizer.vocab_size > known_tokens:
        raise InputError(
            f"The user encoder knows {known_tokens} tokens and the tokenizer has {tokenizer.vocab_size}. "
            "Pass the encoder's own tokenizer as `user_tokenizer=`."
        )
    return backbone, tokenizer


def _load_backbone(name: str | os.PathLike[str]) -> PreTrainedModel:
    try:
        is_half = any(saved_as.endswith("EncoderModel") for saved_as in load_config(name).architectures or ())
        kind = AutoModelForTextEncoding if is_half else AutoModel  # such as T5 without its decoder
        with loading(name):
            backbone, report = kind.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except InputError as error:
        raise InputError(f"The encoder could not be loaded. {error}") from error
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)  # which no vector passes
    if missing:
        raise InputError(f"The encoder {name} lacks weights, such as {missing[0]}, so its vectors would be random.")
    return backbone


def reading_length(backbone: nn.Module, tokenizer: PreTrainedTokenizerBase | None, max_user_length: int | None) -> int:
    """How many tokens of a user's text this encoder reads."""
    if tokenizer is None:
        raise InputError("Users' text needs a tokenizer. Pass it as `processing_class=` or `user_tokenizer=`.")
    positions = max_positions(backbone)
    if max_user_length and max_user_length > positions:
        raise InputError(f"max_user_length is {max_user_length}, and the user encoder reads {positions} tokens.")
    return max_user_length or length_limit(backbone, tokenizer)


class TextEncoder(nn.Module):
    """Groups of padded token ids → (texts, D). With `recomputes`, the backward pass runs each group again."""

    def __init__(self, backbone: PreTrainedModel, pooling: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling
        self.recomputes = False

    def forward(self, groups: list[dict[str, Tensor]]) -> Tensor:
        device = next(self.parameters()).device
        groups = [{name: part.to(device, non_blocking=True) for name, part in group.items()} for group in groups]
        encode = partial(checkpoint, self._encode, use_reentrant=False) if self.recomputes else self._encode
        calls = zip(self._inputs(groups), groups, strict=True)
        return torch.cat([encode(inputs, group["attention_mask"]) for inputs, group in calls])

    def _encode(self, inputs: dict[str, Any], mask: Tensor) -> Tensor:
        return pool(self.backbone, self.backbone(**inputs), mask, self.pooling)

    def _inputs(self, groups: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
        config = getattr(self.backbone, "config", None)
        ids = [group["input_ids"] for group in groups]
        is_plain = getattr(config, "model_type", None) in PLAIN_ENCODERS and not getattr(config, "is_decoder", False)
        if is_plain and self.backbone.config._attn_implementation == "sdpa":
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
        if getattr(config, "is_encoder_decoder", False) and hasattr(self.backbone, "decoder"):
            start = getattr(config, "decoder_start_token_id", None) or 0
            shifted = (nn.functional.pad(part[:, :-1], (1, 0), value=start) for part in ids)
            return [{**group, "decoder_input_ids": part} for group, part in zip(groups, shifted, strict=True)]
        return groups


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], max_length: int) -> list[list[int]]:
    if not texts:
        return []
    encoded = tokenizer(texts, truncation=True, max_length=max_length, return_attention_mask=False)
    return encoded["input_ids"]


def length_groups(lengths: np.ndarray, call_cost: int) -> list[np.ndarray]:
    """Indices of texts, in the groups with the least padded tokens plus `call_cost` tokens for each group."""
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    best = np.zeros(len(ends))
    starts = np.zeros(len(ends), dtype=int)
    for stop, width in enumerate(widths, 1):
        costs = best[:stop] + (ends[stop] - ends[:stop]) * width + call_cost
        starts[stop] = costs.argmin()
        best[stop] = costs[starts[stop]]
    groups = []
    stop = len(widths)
    while stop:
        members = order[ends[starts[stop]] : ends[stop]]
        per_call = max(1, max(MAX_GROUP_TOKENS, call_cost) // max(widths[stop - 1], 1))
        groups += np.array_split(members, -(-len(members) // per_call))
        stop = starts[stop]
    return groups


def pad_in_groups(tokens: Sequence[Any], pad_id: int, call_cost: int) -> tuple[list[dict[str, Tensor]], np.ndarray]:
    """Encoder inputs for each group, and for each text its row among all the groups' outputs."""
    lengths = np.array([len(text) for text in tokens], dtype=np.int64)
    places = np.zeros(len(tokens), dtype=np.int64)
    inputs = []
    done = 0
    for members in length_groups(lengths, call_cost):
        mask = np.arange(max(lengths[members].max(), 1)) < lengths[members, None]
        ids = np.full(mask.shape, pad_id, dtype=np.int64)
        ids[mask] = np.concatenate([tokens[member] for member in members])
        inputs.append({"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()})
        places[members] = np.arange(done, done + len(members))
        done += len(members)
    return inputs, places
