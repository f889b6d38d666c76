"""Texts that stay in Arrow until they are read."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa


class Texts(Sequence[str]):
    def __init__(self, column: pa.Array) -> None:
        self.column = column

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, place: Any) -> Any:
        return self.column[place].as_py()
