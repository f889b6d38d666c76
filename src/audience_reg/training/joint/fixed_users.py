"""Users whose vectors are given, so that only a projection is trained. Each audience is summed once."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import normalize

from audience_reg.losses import AudienceSums
from audience_reg.parallel import blocks, progress
from audience_reg.training.collator import Collate, Rows
from audience_reg.training.targets.embedding_cache import Encode, VectorCache
from audience_reg.training.targets.users import BLOCK, Key, Keys, Users, UserVectors


class FixedUsers:
    """Turns audiences into their `AudienceSums`, packed as rows of `width` + 2 numbers."""

    def __init__(self, users: Users, encode_texts: Encode | None, some_user: Key) -> None:
        self._users = users
        self._encode_texts = encode_texts
        self.width = self._encode([some_user], together=False).shape[1]

    def sums(self, chosen: list[Keys], *, together: bool = False) -> np.ndarray:
        """With `together`, every process must ask for the same audiences, and each encodes a part of the users."""
        keys = list(dict.fromkeys(chain.from_iterable(chosen)))
        numbers = {key: number for number, key in enumerate(keys)}
        columns = np.fromiter((numbers[key] for key in chain.from_iterable(chosen)), np.int64)
        ends = np.cumsum([0, *map(len, chosen)])
        members = sparse.csr_array((np.ones(len(columns), np.float32), columns, ends), (len(chosen), len(keys))).tocsc()

        packed = np.zeros((len(chosen), self.width + 2), np.float32)
        for block in progress("Encoding users", blocks(len(keys), BLOCK)):
            units = normalize(self._encode(keys[block], together))
            ones = np.ones(len(units), np.float32)
            packed += members[:, block] @ np.column_stack([units, ones, np.square(units).sum(1)])
        return packed

    def of_batch(self, audience: Mapping[str, Any], size: int | None, device: torch.device) -> AudienceSums:
        """The sums for what `FixedUsersCollator` put in a batch."""
        packed = audience.get("sums")
        if packed is None:
            chosen = self._users.choose(audience["members"], size)
            with torch.autocast(device.type, enabled=False):
                packed = torch.from_numpy(self.sums(chosen)).to(device)
        return AudienceSums(total=packed[:, :-2], size=packed[:, -2], squares=packed[:, -1])

    def _encode(self, keys: Keys, together: bool) -> np.ndarray:
        if isinstance(self._users, UserVectors):
            return self._users.encode(keys)
        assert self._encode_texts is not None
        texts = self._users.texts(keys)
        if isinstance(self._encode_texts, VectorCache):
            return self._encode_texts(texts, together)
        return np.asarray(self._encode_texts(texts), dtype=np.float32)


class FixedUsersCollator:
    """Stacks the rows' ready sums. A stream has none, so its audiences go as they are to the training process."""

    def __init__(self, articles: Collate, column: str) -> None:
        self.articles = articles
        self.column = column

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if "audience_sums" in rows[0]:
            audience: dict[str, Any] = {"sums": torch.from_numpy(np.stack([row["audience_sums"] for row in rows]))}
        else:
            audience = {"members": [row.get(self.column) for row in rows]}
        return {**self.articles(rows), "audience": audience}
