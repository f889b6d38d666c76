"""What a saved classifier has seen, as 64-bit hashes of texts, so that it is never scored on those articles.

The record lies beside the weights, and is no part of any upload.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors import safe_open
from safetensors.numpy import save_file

from audience_reg.data.values import as_list
from audience_reg.parallel import blocks
from audience_reg.storage import check_version, whole

FILE = "trained_on.safetensors"
FORMAT_VERSION = 2  # version 1 has only `texts`, and is always complete
OF_EARLIER_WEIGHTS = ("test_results.json", "thresholds.json")

ReadColumn = Callable[[str], Any]  # gives a column of some rows by its name, or None


@dataclass
class Record:
    """The contents of the file.

    Attributes:
        arrays: Each is sorted, and may be absent. `texts` has the `Corpus.text_keys` of what `train` read. `rows` has
            the `row_keys` of what a trainer read, and `calibration` those of the rows that only calibrated the model.
            Rows without a text were decoded from their tokens, of which they had at most one of the `lengths`.
        is_complete: False if the model may have seen more, as when it started from a classifier without a record.
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    is_complete: bool = True

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> Self | None:
        path = Path(model, FILE)
        if not path.is_file():
            return None
        with safe_open(path, "numpy") as stored:
            notes = stored.metadata()
            check_version(path, int(notes["format_version"]), FORMAT_VERSION)
            names = stored.keys()
            return cls({name: stored.get_tensor(name) for name in names}, notes.get("is_complete") != "False")

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays.get(name, np.empty(0, np.uint64))

    def add(self, name: str, values: Any) -> None:
        self.arrays[name] = np.union1d(self[name], np.asarray(values, np.uint64))

    def save(self, folder: Path) -> None:
        notes = {"format_version": str(FORMAT_VERSION), "is_complete": str(self.is_complete)}
        with whole(folder / FILE) as scratch:
            save_file(self.arrays, scratch, metadata=notes)


def row_keys(texts: Iterable[str | None]) -> np.ndarray:
    """A hash of each text's letters and digits, so that it does not matter how a script joined a title to its text."""
    given = pa.array(texts, pa.large_string()).fill_null("")
    letters = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(given, "NFKC")), r"[^\pL\pN\pM]+", "")
    kept = pc.if_else(pc.equal(letters, ""), given, letters)
    return np.frombuffer(b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in kept.to_pylist()), "<u8")


class SeenRows:
    """The rows that one trainer's model has seen. They are hashed only when the model is saved."""

    def __init__(self) -> None:
        self._record: Record | None = None
        self._waiting: list[tuple[str, ReadColumn]] = []
        self._up_to_date: set[Path] = set()

    def note_start(self, model: Any) -> None:
        """Take over what the model had seen before this trainer first changed it."""
        if self._record is None:
            config = getattr(model, "config", None)
            start = getattr(config, "name_or_path", "")
            stored = Record.load(start) if start else None
            architectures = getattr(config, "architectures", None) or ()
            was_trained = hasattr(config, "decision_shift") or "ForSequenceClassification" in str(architectures)
            self._record = stored or Record(is_complete=not was_trained)

    def note(self, read_column: ReadColumn, *, is_calibration: bool = False) -> None:
        self._waiting.append(("calibration" if is_calibration else "rows", read_column))
        self._up_to_date.clear()

    def note_dataset(self, dataset: Any, *, is_calibration: bool = False) -> None:
        """Takes what `eval_dataset` may be: a data set, or several by name."""
        from audience_reg.training.rows import as_dataset, read_columns  # reading a record takes no torch

        for one in map(as_dataset, dataset.values() if isinstance(dataset, dict) else [dataset]):
            self.note(lambda name, one=one: read_columns(one, [name]).get(name), is_calibration=is_calibration)  # type: ignore[misc]

    def write(self, folder: Path, tokenizer: Any) -> None:
        """Beside the weights that were just saved. The figures of earlier weights in that folder are removed."""
        if self._record is None and not self._waiting:
            return
        record = self._record = self._record or Record(is_complete=False)
        while self._waiting:
            _hash_into(record, *self._waiting.pop(), tokenizer)
        record.save(folder)
        if folder.resolve() not in self._up_to_date:
            for name in OF_EARLIER_WEIGHTS:
                (folder / name).unlink(missing_ok=True)
            self._up_to_date.add(folder.resolve())


def _hash_into(record: Record, name: str, read_column: ReadColumn, tokenizer: Any) -> None:
    texts = read_column("text")
    tokens = read_column("input_ids") if texts is None and hasattr(tokenizer, "batch_decode") else None
    if texts is not None:
        keys = [row_keys(map(str, as_list(texts[block]))) for block in blocks(len(texts))]
    elif tokens is not None:
        keys = []
        longest = 0
        for block in blocks(len(tokens)):
            ids = as_list(tokens[block])
            longest = max(longest, *map(len, ids))
            keys.append(row_keys(tokenizer.batch_decode(ids, skip_special_tokens=True)))
        record.add("lengths", [longest])
    else:
        record.is_complete = False
        return
    record.add(name, np.concatenate(keys))
