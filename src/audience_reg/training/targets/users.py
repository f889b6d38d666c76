"""What `users=` may be: a table of users' texts, or something that gives each user a vector."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor, nn

from audience_reg.data.audience_data import Encoder
from audience_reg.data.audiences import Audiences
from audience_reg.errors import InputError
from audience_reg.linalg import has_vector
from audience_reg.parallel import blocks
from audience_reg.training.targets.encoders import USERS_AT_ONCE

UserSource: TypeAlias = Any  # a table of users, anything with `encode(user_ids)`, or a torch module

NEEDS_IDS = "`users=` is for rows with `audience_ids`, and these have `audience_texts`. Leave it out."


class UserTable:
    """A table with `id`, and `text` or `description`. The texts stay in Arrow."""

    def __init__(self, table: UserSource) -> None:
        try:
            table = table.with_format("arrow")[:] if isinstance(table, Dataset) else pa.table(table)
        except (TypeError, ValueError) as error:
            raise InputError(f"`users` must be a table, or have an `encode(user_ids)` method: {error}") from error
        text = next((name for name in ("text", "description") if name in table.column_names), None)
        if text is None or "id" not in table.column_names:
            raise InputError(f"`users` needs the columns `id`, and `text` or `description`; got {table.column_names}.")
        if not len(table):
            raise InputError("`users` has no rows.")
        if pa.types.is_floating(table["id"].type):
            raise InputError("`users` has floating-point ids, which lose the digits of long ids. Use text.")
        self._ids = pd.Index(table["id"].cast(pa.large_string()).fill_null("").to_numpy(), object)
        if self._ids.has_duplicates:
            raise InputError(
                f"`users` has the id {self._ids[self._ids.duplicated()][0]!r} twice. Keep one row per user."
            )
        self._texts = table[text].cast(pa.large_string()).fill_null("").combine_chunks()
        self._is_written = np.asarray(pc.match_substring_regex(self._texts, r"[^\s\p{Z}]"))

    def find(self, ids: pa.Array) -> np.ndarray:
        """The row of each id, or -1."""
        return self._ids.get_indexer(ids.to_pylist())

    def writers(self, audiences: Audiences) -> Audiences:
        """The same audiences with their users' text. A user without any takes no place."""
        rows = self.find(audiences.user_ids)
        has_text = (rows >= 0) & self._is_written[rows]
        return replace(audiences, texts=self._texts.take(rows.clip(min=0))).only(has_text).compact()


class UserVectors:
    """Anything with `encode(user_ids)`, or a torch module that is called with them.

    Either gives -1s for a user whom it does not know.
    """

    def __init__(self, encoder: Encoder | nn.Module) -> None:
        self.encoder: Any = encoder
        self.is_trainable = isinstance(encoder, nn.Module) and any(one.requires_grad for one in encoder.parameters())

    @torch.no_grad()
    def encode(self, keys: list[str]) -> np.ndarray:
        """(users, D), without gradients."""
        vectors = getattr(self.encoder, "encode", self.encoder)(keys)
        return np.asarray(vectors.float().cpu() if isinstance(vectors, Tensor) else vectors, dtype=np.float32)

    def encode_for_training(self, keys: list[str]) -> Tensor:
        """(users, D), with gradients. A module's `encode` may be meant for use after training, and give none."""
        ways = [getattr(self.encoder, "encode", None)]
        if type(self.encoder).forward is not nn.Module.forward:
            ways.append(self.encoder)
        for encode in filter(callable, ways):
            vectors = encode(keys)
            if isinstance(vectors, Tensor) and (vectors.requires_grad or not torch.is_grad_enabled()):
                return vectors
        raise InputError(
            "The module in `users=` cannot be trained, since no gradient reaches its weights. Have its "
            "`forward(user_ids)` or `encode(user_ids)` return a tensor, without `detach` or `no_grad`."
        )

    def knows(self, ids: pa.Array) -> Iterator[np.ndarray]:
        """Whether it knows each of these users, block by block."""
        return (has_vector(self.encode(ids[block].to_pylist())) for block in blocks(len(ids), USERS_AT_ONCE))


Users: TypeAlias = UserTable | UserVectors


def as_users(users: UserSource) -> Users:
    if isinstance(users, Users):
        return users
    if isinstance(users, str | Path):
        raise InputError(f"`users` is the path {users}. Load it first, as in `Corpus.load(path).users`.")
    return UserVectors(users) if hasattr(users, "encode") or isinstance(users, nn.Module) else UserTable(users)
