"""Who is in an audience: users given by their text, by id in a table, or by id in a graph encoder.

Each class turns rows' audiences into keys with `choose`. A user that it cannot represent takes no place.
"""

import copy
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from audience_reg.data.audience_data import Encoder
from audience_reg.data.audiences import members
from audience_reg.errors import InputError

AUDIENCE_COLUMNS = ("audience_texts", "audience_ids")
BLOCK = 8192  # users handled at a time

Key: TypeAlias = Any  # what stands for one user: a text, a row number or an id, by the class
Keys: TypeAlias = list[Key]
UserSource: TypeAlias = Any  # a table of users, anything with `encode(user_ids)`, or a torch module


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], max_length: int) -> list[list[int]]:
    if not texts:
        return []
    encoded = tokenizer(texts, truncation=True, max_length=max_length, return_attention_mask=False)
    return encoded["input_ids"]


def _ids(audience: Any) -> list[str]:
    return members(audience, "`audience_ids`")


class InlineTexts:
    """Users whose text is in the row itself. A key is the text."""

    column = "audience_texts"

    def choose(self, audiences: Iterable[Any], size: int | None) -> list[Keys]:
        return [members(audience, "`audience_texts`", texts=True)[:size] for audience in audiences]

    def texts(self, keys: Sequence[Key]) -> list[str]:
        return list(keys)

    def tokens(self, keys: Sequence[Key], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[list[int]]:
        return tokenize(tokenizer, list(keys), max_length)


class UserTable:
    """A table with `id`, and `text` or `description`. A key is a row number.

    Ids are searched in a sorted array and texts stay in Arrow, so loader workers copy neither.
    """

    column = "audience_ids"

    def __init__(self, table: UserSource) -> None:
        if not isinstance(table, Dataset):
            try:
                table = Dataset(pa.table(table))
            except (TypeError, ValueError) as error:
                raise InputError(f"`users` must be a table, or have an `encode(user_ids)` method: {error}") from error
        text = next((name for name in ("text", "description") if name in table.column_names), None)
        if text is None or "id" not in table.column_names:
            raise InputError(f"`users` needs the columns `id`, and `text` or `description`; got {table.column_names}.")
        self._table = table.with_format("arrow")
        self._text = text
        ids = []
        written = []
        for block in self._table.iter(BLOCK):
            if pa.types.is_floating(block["id"].type):
                raise InputError("`users` has floating-point ids, which lose the digits of long ids. Use text.")
            ids.append(np.array(block["id"].cast(pa.string()).fill_null("").cast(pa.binary()).to_pylist(), "S"))
            texts = pc.utf8_trim_whitespace(block[text].cast(pa.large_string()).fill_null(""))
            written.append(pc.not_equal(texts, "").to_numpy())
        if not ids:
            raise InputError("`users` has no rows.")
        self._ids, self._rows, counts = np.unique(np.concatenate(ids), return_index=True, return_counts=True)
        if counts.max() > 1:
            raise InputError(
                f"`users` has the id {self._ids[counts.argmax()].decode()!r} twice. Keep one row per user."
            )
        self._written = np.concatenate(written)
        self._tokens: Dataset | None = None

    def find(self, ids: list[str]) -> np.ndarray:
        """The row of each id, or -1."""
        wanted = np.array([user.encode() for user in ids], "S")
        places = np.searchsorted(self._ids, wanted.astype(self._ids.dtype)).clip(max=len(self._ids) - 1)
        return np.where(self._ids[places] == wanted, self._rows[places], -1)

    def has_text(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= 0) & self._written[rows]

    def text_column(self, rows: np.ndarray) -> pa.Array:
        return self._table[:][self._text].cast(pa.large_string()).take(rows).combine_chunks()

    def unknown(self, audiences: Iterable[Any]) -> set[str]:
        ids = list(set(chain.from_iterable(map(_ids, audiences))))
        return {user for user, row in zip(ids, self.find(ids), strict=True) if row < 0}

    def choose(self, audiences: Iterable[Any], size: int | None) -> list[Keys]:
        found = (self.find(_ids(audience)) for audience in audiences)
        return [rows[self.has_text(rows)][:size].tolist() for rows in found]

    def texts(self, keys: Sequence[Key]) -> list[str]:
        return self._table[list(keys)][self._text].to_pylist() if keys else []

    def tokenized(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> "UserTable":
        """This table with every text tokenized into a memory-mapped file, which goes when the result does."""
        result = copy.copy(self)
        folder = tempfile.mkdtemp(prefix="audience-reg-")
        weakref.finalize(result, shutil.rmtree, folder, ignore_errors=True)
        path = str(Path(folder) / "tokens.arrow")
        schema = pa.schema({"input_ids": pa.list_(pa.int32())})
        with pa.ipc.new_stream(path, schema) as writer:
            for block in self._table.iter(BLOCK // 8):
                texts = [text or "" for text in block[self._text].to_pylist()]
                writer.write_table(pa.table({"input_ids": tokenize(tokenizer, texts, max_length)}, schema))
        result._tokens = Dataset.from_file(path).with_format("arrow")
        return result

    def tokens(self, keys: Sequence[Key], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[list[int]]:
        assert self._tokens is not None, "call `tokenized` first"
        return self._tokens[list(keys)]["input_ids"].to_pylist() if keys else []


class UserVectors:
    """Anything with `encode(user_ids)`, or a torch module that is called with them. A key is the id.

    Either gives -1s for a user whom it does not know.
    """

    column = "audience_ids"

    def __init__(self, encoder: Encoder | nn.Module) -> None:
        self.encoder: Any = encoder

    @property
    def is_trainable(self) -> bool:
        is_module = isinstance(self.encoder, nn.Module)
        return is_module and any(weight.requires_grad for weight in self.encoder.parameters())

    @torch.no_grad()
    def encode(self, keys: Sequence[Key]) -> np.ndarray:
        """(users, D), without gradients."""
        vectors = getattr(self.encoder, "encode", self.encoder)(list(keys))
        return np.asarray(vectors.float().cpu() if isinstance(vectors, Tensor) else vectors, dtype=np.float32)

    def encode_for_training(self, keys: Sequence[Key]) -> Tensor:
        """(users, D), with gradients. A module's `encode` may be meant for use after training, and give none."""
        ways = [getattr(self.encoder, "encode", None)]
        if type(self.encoder).forward is not nn.Module.forward:
            ways.append(self.encoder)
        for encode in ways:
            vectors = None if encode is None else encode(list(keys))
            if isinstance(vectors, Tensor) and (vectors.requires_grad or not torch.is_grad_enabled()):
                return vectors
        raise InputError(
            "The module in `users=` cannot be trained, since no gradient reaches its weights. Have its "
            "`forward(user_ids)` or `encode(user_ids)` return a tensor, without `detach` or `no_grad`."
        )

    def choose(self, audiences: Iterable[Any], size: int | None) -> list[Keys]:
        everyone = [_ids(audience) for audience in audiences]
        ids = list(dict.fromkeys(chain.from_iterable(everyone)))
        known: set[str] = set()
        for start in range(0, len(ids), BLOCK):
            block = ids[start : start + BLOCK]
            known.update(block[index] for index in np.flatnonzero((self.encode(block) != -1).any(1)))
        return [list(islice(filter(known.__contains__, audience), size)) for audience in everyone]


Users = InlineTexts | UserTable | UserVectors


def as_users(users: UserSource | None) -> Users:
    """What `users=` may be, as one of the three classes."""
    if users is None:
        return InlineTexts()
    if isinstance(users, Users):
        return users
    if isinstance(users, str | Path):
        raise InputError(f"`users` is the path {users}. Load it first, as in `Corpus.load(path).users`.")
    return UserVectors(users) if hasattr(users, "encode") or isinstance(users, nn.Module) else UserTable(users)


def as_user_list(users: UserSource | list[UserSource] | None) -> list[Users]:
    """The tables and encoders in `users=`."""
    given = users if isinstance(users, list | tuple) else [users]
    return [source for source in map(as_users, given) if not isinstance(source, InlineTexts)]


def require_column(users: Users, columns: Iterable[str]) -> None:
    columns = list(columns)
    if users.column in columns:
        return
    if "audience_ids" in columns:
        raise InputError("A user encoder needs more than the rows' `audience_ids`, so pass `users=`: a table of users.")
    if "audience_texts" in columns:
        raise InputError("`users=` is for rows with `audience_ids`, and these have `audience_texts`. Leave it out.")
    raise InputError(
        f"The training rows have no `{users.column}` column, only {columns}. Add it, with a list per row; "
        "or, to train without users, set article_user_weight and user_user_weight to 0."
    )
