"""Users whose vectors never change: each is encoded once, and each audience is summed once."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from scipy import sparse
from sklearn.preprocessing import normalize

from audience_reg.errors import InputError
from audience_reg.storage import cache_folder, hold
from audience_reg.training.batching import MAX_GROUP_TOKENS, pad_in_groups
from audience_reg.training.collator import Collate, Rows
from audience_reg.training.user_encoders import TextUserEncoder
from audience_reg.training.users import BLOCK, Users, UserVectors, tokenize

Encode = Callable[[list[str]], np.ndarray]


def encoder_key(module: Any, tokenizer: Any, *settings: Any) -> str:
    """A hash of all that decides a text's vector."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    words = json.loads(backend.to_str()) | {"truncation": None, "padding": None} if backend else None
    if words is None and hasattr(tokenizer, "get_vocab"):
        words = tokenizer.get_vocab()
    configs = [part.config.to_dict() for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict")]
    # Where a model was loaded from, and what its head is for, change no vector.
    ignored = dict.fromkeys(["_name_or_path", "architectures", "id2label", "label2id", "problem_type", "use_cache"])
    described = [repr(module), [config | ignored for config in configs[:1]], words, settings]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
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
            if missing := [key for key in wanted if key not in found]:
                vectors = np.asarray(self._encode([wanted[key] for key in missing]), dtype="<f4")
                new = {key: vector.tobytes() for key, vector in zip(missing, vectors, strict=True)}
                with database:
                    database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", new.items())
                found |= new
        return found


def cached_backbone(encoder: TextUserEncoder, tokenizer: Any, max_length: int, *, move: bool = True) -> VectorCache:
    """Encode in evaluation mode and outside autocast, so that runs of any precision can share the vectors."""

    @torch.no_grad()
    def encode(texts: list[str]) -> np.ndarray:
        device = next((encoder.to(PartialState().device) if move else encoder).eval().parameters()).device
        tokens = tokenize(tokenizer, texts, max_length)
        groups, places = pad_in_groups(tokens, tokenizer.pad_token_id or 0, MAX_GROUP_TOKENS // 16)
        vectors = [encoder([{name: part.to(device) for name, part in group.items()}]).float().cpu() for group in groups]
        return torch.cat(vectors).numpy()[places]

    return VectorCache(encode, encoder_key(encoder, tokenizer, encoder.pooling, max_length))


def cached_sentence_encoder(encoder: Any) -> VectorCache | Encode:
    """Anything with `encode(texts)`. Only a torch module has weights to make a key from, so only it is cached."""
    if not hasattr(encoder, "state_dict"):
        return encoder.encode
    settings = [getattr(encoder, name, None) for name in ("max_seq_length", "prompts", "default_prompt_name")]
    key = encoder_key(encoder, getattr(encoder, "tokenizer", None), getattr(encoder, "truncate_dim", None), *settings)
    return VectorCache(encoder.encode, key)


class FrozenUsers:
    """Audiences → rows of D + 2 numbers: the sum of the unit vectors, the number of users, and the squared lengths."""

    def __init__(self, users: Users, encode: VectorCache | Encode | None, example: Any) -> None:
        self._users, self._encode_texts = users, encode
        self.width = self._encode([example], together=False).shape[1]

    def _encode(self, keys: Sequence[Any], together: bool) -> np.ndarray:
        if isinstance(self._users, UserVectors):
            return self._users.encode(keys)
        assert self._encode_texts is not None
        texts = self._users.texts(keys)
        if isinstance(self._encode_texts, VectorCache):
            return self._encode_texts(texts, together)
        return np.asarray(self._encode_texts(texts), dtype=np.float32)

    def sums(self, chosen: list[list[Any]], *, together: bool = False, progress: Callable = iter) -> np.ndarray:
        numbers: dict[Any, int] = {}
        columns = np.fromiter((numbers.setdefault(key, len(numbers)) for key in chain.from_iterable(chosen)), np.int64)
        ends = np.cumsum([0, *map(len, chosen)])
        shape = (len(chosen), len(numbers))
        members = sparse.csr_array((np.ones(len(columns), np.float32), columns, ends), shape).tocsc()
        keys, result = list(numbers), np.zeros((len(chosen), self.width + 2), np.float32)
        starts: Iterable[int] = progress(range(0, len(keys), BLOCK))
        for start in starts:
            units = normalize(self._encode(keys[start : start + BLOCK], together))
            terms = np.column_stack([units, np.ones(len(units), np.float32), np.square(units).sum(1)])
            result += members[:, start : start + BLOCK] @ terms
        return result


class FrozenCollator:
    """Stacks the rows' ready sums. A stream has none, so its audiences go as they are to the training process."""

    def __init__(self, articles: Collate, column: str) -> None:
        self.articles, self.column = articles, column

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if "audience_sums" in rows[0]:
            audience: dict[str, Any] = {"sums": torch.from_numpy(np.stack([row["audience_sums"] for row in rows]))}
        else:
            audience = {"members": [row.get(self.column) for row in rows]}
        return {**self.articles(rows), "audience": audience}
