"""Keep the vectors that an encoder gave texts on disk, so that each text is encoded once."""

import hashlib
import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from audience_reg.errors import InputError
from audience_reg.storage import cache_entry

Encode: TypeAlias = Callable[[list[str]], np.ndarray]

# Where a model was loaded from, and what its head is for, change no vector.
IDLE_SETTINGS = dict.fromkeys(["_name_or_path", "architectures", "id2label", "label2id", "problem_type", "use_cache"])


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
        left_out = set() if without is None else set(map(id, without.parameters()))
        state = module.state_dict(keep_vars=True).values()
        weights = [tensor for tensor in state if isinstance(tensor, torch.Tensor) and id(tensor) not in left_out]
        digest = hashlib.sha256(_describe(module, tokenizer, settings))
        self._path = cache_entry("user-vectors", f"v2-{_with_weights(digest, weights[:1])}.sqlite", self)
        self._stamp = _with_weights(digest, weights[1:])
        self._is_tidy = False

    def __call__(self, encode: Encode, texts: list[str]) -> np.ndarray:
        """(texts, D). Only those that are missing go to `encode`."""
        keys = [hashlib.blake2b((self._stamp + text).encode(), digest_size=16).digest() for text in texts]
        wanted = dict(zip(keys, texts, strict=True))
        try:
            found = self._read_and_add(encode, wanted)
        except sqlite3.OperationalError as error:
            raise InputError(f"{self._path.parent}: {error}. Set AUDIENCE_REG_CACHE to another folder.") from error
        except sqlite3.DatabaseError:  # the file was cut off
            self._path.unlink(missing_ok=True)
            found = self._read_and_add(encode, wanted)
        return np.stack([np.frombuffer(found[key], dtype="<f4") for key in keys])

    def _read_and_add(self, encode: Encode, wanted: dict[bytes, str]) -> dict[bytes, bytes]:
        with closing(sqlite3.connect(self._path, timeout=600, isolation_level="IMMEDIATE")) as database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, stamp TEXT, vector BLOB)")
            query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(wanted))})"
            found = dict(database.execute(query, list(wanted)))
            missing = [key for key in wanted if key not in found]
            if not missing:
                return found
            vectors = np.asarray(encode([wanted[key] for key in missing]), dtype="<f4")
            new = {key: vector.tobytes() for key, vector in zip(missing, vectors, strict=True)}
            with database:
                if not self._is_tidy:
                    database.execute("DELETE FROM vectors WHERE stamp != ?", [self._stamp])
                entries = [(key, self._stamp, vector) for key, vector in new.items()]
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?)", entries)
            self._is_tidy = True
        return found | new


def _with_weights(digest: "hashlib._Hash", weights: list[torch.Tensor]) -> str:
    for tensor in weights:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _describe(module: nn.Module, tokenizer: PreTrainedTokenizerBase | None, settings: object) -> bytes:
    """All that decides a text's vector, apart from the weights."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    words = json.loads(backend.to_str()) | {"truncation": None, "padding": None} if backend else None
    if words is None and tokenizer is not None and hasattr(tokenizer, "get_vocab"):
        words = tokenizer.get_vocab()
    configs: list[Any] = [part.config for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict")]
    config = configs[0].to_dict() | IDLE_SETTINGS if configs else None
    return json.dumps([repr(module), config, words, settings], sort_keys=True, default=str).encode()
