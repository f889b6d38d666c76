"""Pretrained encoders, which give the teacher a view of the articles and can read users' text, and their cache."""

import copy
import hashlib
import json
import math
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from accelerate import PartialState
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedModel, PreTrainedTokenizerBase

from audience_reg import processes
from audience_reg.data.audience_data import Encoder
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models.loading import (
    SentenceSettings,
    length_limit,
    load_config,
    load_tokenizer,
    loading,
    max_positions,
)
from audience_reg.models.pooling import backbone_of, pool, setting
from audience_reg.models.token_columns import pad_ids, tokenize
from audience_reg.parallel import blocks, progress
from audience_reg.storage import cache_entry

EncoderSource: TypeAlias = str | os.PathLike[str] | nn.Module | Encoder  # a Hub id, a folder, a model, or has `encode`
Encode: TypeAlias = Callable[[list[Any]], np.ndarray]

VIEW_TOKENS = 128  # the start of an article tells its topic, at a fraction of the cost
VIEW_CHARACTERS = 16 * VIEW_TOKENS  # so many that cutting a text before it is tokenized loses nothing
ARTICLES_AT_ONCE = 512
USERS_AT_ONCE = 8192
MAX_GROUP_TOKENS = 4096  # bounds the memory of one call of an encoder, however many texts there are
# Encoders in which every token attends to every other, and which take ready embeddings and a ready mask.
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
# Where a model was loaded from, and what its head is for, change no vector.
IDLE_SETTINGS = dict.fromkeys(["_name_or_path", "architectures", "id2label", "label2id", "problem_type", "use_cache"])


def encode_texts(
    encoder: Any, texts: pa.Array | list[str], tokenizer: PreTrainedTokenizerBase | None = None
) -> np.ndarray:
    """(n, D) vectors of the start of each text, for `AudienceTeacher.fit(text_vectors=...)`."""
    encode = cached_encoder(encoder, tokenizer, at_most=VIEW_TOKENS)

    def encode_starts(block: list[str]) -> np.ndarray:
        return encode([(text or ".")[:VIEW_CHARACTERS] for text in block])

    return in_blocks(encode_starts, texts, ARTICLES_AT_ONCE, "Reading articles")


def in_blocks(encode: Encode, texts: Any, size: int = USERS_AT_ONCE, name: str = "Encoding users") -> np.ndarray:
    """(n, D) vectors of a long column. Several processes take the blocks in turn."""
    jobs = blocks(len(texts), size)
    parts = processes.share(lambda block: np.asarray(encode(as_list(texts[block])), np.float32), jobs)
    return np.concatenate(list(progress(name, parts, total=len(jobs))))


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
    own = SentenceSettings(encoder if is_name else None)
    if own.other_parts:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise InputError(f"{encoder} has {own.other_parts}. To run it, install sentence-transformers.") from error
        encoder = SentenceTransformer(str(encoder), trust_remote_code=False)
    if encodes_itself(encoder):
        if not isinstance(encoder, nn.Module):  # only weights can tell whether cached vectors are its own
            return encoder.encode
        names = ("truncate_dim", "max_seq_length", "prompts", "default_prompt_name")
        settings = [getattr(encoder, name, None) for name in names]
        cache: Any = VectorCache(encoder, getattr(encoder, "tokenizer", None), *settings)
        return partial(cache, encoder.encode)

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


def encodes_itself(encoder: object) -> bool:
    return hasattr(encoder, "encode") and not isinstance(encoder, str)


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
    known_tokens = setting(backbone, "vocab_size")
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
    """Groups of padded token ids → (texts, D)."""

    def __init__(self, backbone: PreTrainedModel, pooling: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling

    def forward(self, groups: list[dict[str, Tensor]]) -> Tensor:
        backbone = self.backbone
        groups = send_to_device(groups, next(self.parameters()).device, non_blocking=True)
        calls = zip(self._inputs(groups), groups, strict=True)
        return torch.cat(
            [pool(backbone, backbone(**inputs), group["attention_mask"], self.pooling) for inputs, group in calls]
        )

    def _inputs(self, groups: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
        backbone = self.backbone
        ids = [group["input_ids"] for group in groups]
        is_plain = setting(backbone, "model_type") in PLAIN_ENCODERS and not setting(backbone, "is_decoder")
        if is_plain and backbone.config._attn_implementation == "sdpa":
            # One lookup, since each would make a gradient as large as the whole embedding table. And a 4-D mask,
            # since the library waits for the device to find out whether a 2-D mask masks anything.
            flat = backbone.get_input_embeddings()(torch.cat([part.flatten() for part in ids])[None])[0]
            return [
                {
                    "inputs_embeds": embedded.unflatten(0, group["input_ids"].shape),
                    "attention_mask": group["attention_mask"].bool()[:, None, None, :],
                }
                for embedded, group in zip(flat.split([part.numel() for part in ids]), groups, strict=True)
            ]
        if setting(backbone, "is_encoder_decoder") and hasattr(backbone, "decoder"):
            start = setting(backbone, "decoder_start_token_id") or 0
            shifted = (nn.functional.pad(part[:, :-1], (1, 0), value=start) for part in ids)
            return [{**group, "decoder_input_ids": part} for group, part in zip(groups, shifted, strict=True)]
        return groups


def length_groups(lengths: np.ndarray, call_cost: int) -> list[np.ndarray]:
    """Indices of texts, in the groups with the least padded tokens plus `call_cost` tokens for each group."""
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    ends = np.append(0, counts.cumsum())
    best = [0]  # the least cost of the texts of so many widths,
    starts = [0]  # and where its last group starts
    for stop, width in enumerate(widths, 1):
        costs = best + (ends[stop] - ends[:stop]) * width + call_cost
        best.append(costs.min())
        starts.append(costs.argmin())
    groups = []
    stop = len(widths)
    while stop:
        members = order[ends[starts[stop]] : ends[stop]]
        per_call = max(1, max(MAX_GROUP_TOKENS, call_cost) // widths[stop - 1])
        groups += np.array_split(members, math.ceil(len(members) / per_call))
        stop = starts[stop]
    return groups


def pad_in_groups(tokens: Sequence[Any], pad_id: int, call_cost: int) -> tuple[list[dict[str, Tensor]], np.ndarray]:
    """Encoder inputs for each group, and for each text its row among all the groups' outputs."""
    groups = length_groups(np.array(list(map(len, tokens))), call_cost)
    inputs = [pad_ids([tokens[member] for member in members], pad_id) for members in groups]
    return inputs, np.argsort(np.concatenate(groups or [np.zeros(0)]))


class VectorCache:
    """One encoder's vectors, under the hash of each text. SQLite lets processes share the file.

    A file belongs to a pretrained model, as its first weights tell it, and to the `settings`. It keeps the vectors of
    the latest other weights only, since a script without a seed has new random layers in every run. The weights of
    the layer `without` decide no vector.
    """

    def __init__(
        self,
        module: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        *settings: object,
        without: nn.Module | None = None,
    ) -> None:
        left_out = set(without.parameters() if without else ())
        state = module.state_dict(keep_vars=True).values()
        weights = [tensor for tensor in state if torch.is_tensor(tensor) and tensor not in left_out]
        digest = hashlib.sha256(_describe(module, tokenizer, settings))
        self._path = cache_entry("user-vectors", f"v2-{_with_weights(digest, weights[:1])}.sqlite", self)
        self._stamp = _with_weights(digest, weights[1:])
        self._is_tidy = False

    def __call__(self, encode: Encode, texts: list[str], stand_for: Iterable[Any] | None = None) -> np.ndarray:
        """(texts, D). Only those that are missing go to `encode`, or else what they `stand_for`."""
        keys = [hashlib.blake2b((self._stamp + text).encode(), digest_size=16).digest() for text in texts]
        wanted = dict(zip(keys, stand_for or texts, strict=True))
        try:
            found = self._read_and_add(encode, wanted)
        except sqlite3.OperationalError as error:
            raise InputError(f"{self._path.parent}: {error}. Set AUDIENCE_REG_CACHE to another folder.") from error
        except sqlite3.DatabaseError:  # the file was cut off
            self._path.unlink(missing_ok=True)
            found = self._read_and_add(encode, wanted)
        return np.stack([np.frombuffer(found[key], dtype="<f4") for key in keys])

    def _read_and_add(self, encode: Encode, wanted: dict[bytes, Any]) -> dict[bytes, bytes]:
        with closing(sqlite3.connect(self._path, timeout=600, isolation_level="IMMEDIATE")) as database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, stamp TEXT, vector BLOB)")
            query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(wanted))})"
            found = dict(database.execute(query, list(wanted)))
            missing = [key for key in wanted if key not in found]
            if not missing:
                return found
            vectors = np.asarray(encode([wanted[key] for key in missing]), dtype="<f4")
            found.update(zip(missing, map(np.ndarray.tobytes, vectors), strict=True))
            with database:
                if not self._is_tidy:
                    database.execute("DELETE FROM vectors WHERE stamp != ?", [self._stamp])
                entries = [(key, self._stamp, found[key]) for key in missing]
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?)", entries)
            self._is_tidy = True
        return found


def _with_weights(digest: "hashlib._Hash", weights: list[torch.Tensor]) -> str:
    for tensor in weights:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _describe(module: nn.Module, tokenizer: Any, settings: object) -> bytes:
    """All that decides a text's vector, apart from the weights."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    words = json.loads(backend.to_str()) | {"truncation": None, "padding": None} if backend else None
    if words is None and hasattr(tokenizer, "get_vocab"):
        words = tokenizer.get_vocab()
    configs: list[Any] = [part.config for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict")]
    config = configs[0].to_dict() | IDLE_SETTINGS if configs else None
    return json.dumps([repr(module), config, words, settings], sort_keys=True, default=str).encode()
