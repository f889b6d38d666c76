"""Keep the vectors that an encoder gave texts on disk, so that each text is encoded once."""

import hashlib
import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.errors import InputError
from audience_reg.storage import cache_folder, hold
from audience_reg.training.batching import MAX_GROUP_TOKENS, pad_in_groups
from audience_reg.training.targets.user_encoders import TextUserEncoder
from audience_reg.training.targets.users import tokenize

Encode = Callable[[list[str]], np.ndarray]


def encoder_key(
    module: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    *settings: object,
    without: nn.Module | None = None,
) -> str:
    """A hash of all that decides a text's vector. The weights of the layer `without` decide nothing."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    words = json.loads(backend.to_str()) | {"truncation": None, "padding": None} if backend else None
    if words is None and tokenizer is not None and hasattr(tokenizer, "get_vocab"):
        words = tokenizer.get_vocab()
    configs = [part.config.to_dict() for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict")]
    # Where a model was loaded from, and what its head is for, change no vector.
    ignored = dict.fromkeys(["_name_or_path", "architectures", "id2label", "label2id", "problem_type", "use_cache"])
    described = [repr(module), [config | ignored for config in configs[:1]], words, settings]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    left_out = set() if without is None else {id(weight) for weight in without.parameters()}
    for tensor in module.state_dict(keep_vars=True).values():
        if id(tensor) in left_out or not isinstance(tensor, torch.Tensor):
            continue
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


class VectorCache:
    """One encoder's vectors on disk, under the hash of each text. SQLite lets processes share the file."""

    def __init__(self, encode: Encode, key: str) -> None:
        self._encode = encode
        self._path = cache_folder("user-vectors") / f"v1-{key}.sqlite"
        hold(self._path, self)

    def __call__(self, texts: list[str], together: bool = False) -> np.ndarray:
        """With `together`, every process must ask for the same texts, and each encodes a part of them."""
        keys = [hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts]
        wanted = dict(zip(keys, texts, strict=True))
        state = PartialState()
        if together and state.num_processes > 1:
            self._fetch(dict(list(wanted.items())[state.process_index :: state.num_processes]))
            state.wait_for_everyone()
        found = self._fetch(wanted)
        return np.stack([np.frombuffer(found[key], dtype="<f4") for key in keys])

    def _fetch(self, wanted: dict[bytes, str]) -> dict[bytes, bytes]:
        try:
            return self._read_and_add(wanted)
        except sqlite3.OperationalError as error:
            raise InputError(f"{self._path.parent}: {error}. Set AUDIENCE_REG_CACHE to another folder.") from error
        except sqlite3.DatabaseError:  # the file was cut off
            self._path.unlink(missing_ok=True)
            return self._read_and_add(wanted)

    def _read_and_add(self, wanted: dict[bytes, str]) -> dict[bytes, bytes]:
        with closing(sqlite3.connect(self._path, timeout=600)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(wanted))})"
            found = dict(database.execute(query, list(wanted)))
            missing = [key for key in wanted if key not in found]
            if missing:
                vectors = np.asarray(self._encode([wanted[key] for key in missing]), dtype="<f4")
                new = {key: vector.tobytes() for key, vector in zip(missing, vectors, strict=True)}
                with database:
                    database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", new.items())
                found |= new
        return found


def cached_backbone(
    encoder: TextUserEncoder, tokenizer: PreTrainedTokenizerBase, max_length: int, *, move: bool = True
) -> VectorCache:
    """Encode in evaluation mode and outside autocast, so that runs of any precision can share the vectors."""

    @torch.no_grad()
    def encode(texts: list[str]) -> np.ndarray:
        if move:
            encoder.to(PartialState().device)
        device = next(encoder.eval().parameters()).device
        tokens = tokenize(tokenizer, texts, max_length)
        groups, places = pad_in_groups(tokens, tokenizer.pad_token_id or 0, MAX_GROUP_TOKENS // 16)
        vectors = [encoder([{name: part.to(device) for name, part in group.items()}]).float().cpu() for group in groups]
        return torch.cat(vectors).numpy()[places]

    return VectorCache(encode, encoder_key(encoder, tokenizer, encoder.pooling, max_length))


def cached_sentence_encoder(encoder: Any) -> Encode:
    """Anything with `encode(texts)`. Only a torch module has weights to make a key from, so only it is cached."""
    if not hasattr(encoder, "state_dict"):
        return encoder.encode
    settings = [getattr(encoder, name, None) for name in ("max_seq_length", "prompts", "default_prompt_name")]
    key = encoder_key(encoder, getattr(encoder, "tokenizer", None), getattr(encoder, "truncate_dim", None), *settings)
    return VectorCache(encoder.encode, key)
