"""What a saved classifier has seen, as 64-bit hashes of texts, so that it is never scored on those articles.

The record lies beside the weights, and is no part of any upload.
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from audience_reg.data.values import as_list
from audience_reg.parallel import blocks
from audience_reg.storage import check_version, whole

FILE = "trained_on.safetensors"
FORMAT_VERSION = 2  # version 1 has only `texts`, and is always complete
FIGURES = "test_results.json"
THRESHOLDS = "thresholds.json"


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
        return cls(load_file(path), notes.get("is_complete") != "False")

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
    """The rows that one trainer's model has seen. They are hashed only when the model is saved.

    Attributes:
        folders: Where the model has been loaded from or saved since it last changed. Figures there are its own.
    """

    def __init__(self, loaded_from: str | None = None) -> None:
        self.folders = [Path(loaded_from).resolve()] if loaded_from else []
        self._record: Record | None = None
        self._waiting: list[tuple[str, Any]] = []

    @property
    def scored_folder(self) -> Path | None:
        """The latest of `folders` in which `score` or `train` has stored figures."""
        return next((folder for folder in reversed(self.folders) if (folder / FIGURES).is_file()), None)

    def note(self, model: Any, dataset: Any, name: str = "rows") -> None:
        """The model is being changed by these rows: a data set, or several in a dict. `name` is that of their array."""
        if self._record is None:  # take over what it had seen before
            config = getattr(model, "config", None)
            start = getattr(config, "name_or_path", "")
            was_trained = hasattr(config, "decision_shift") or "ForSequenceClassification" in str(
                getattr(config, "architectures", "")
            )
            self._record = (start and Record.load(start)) or Record(is_complete=not was_trained and name == "rows")
        self._waiting += [(name, one) for one in (dataset.values() if isinstance(dataset, dict) else [dataset])]
        self.folders.clear()

    def write(self, folder: Path, tokenizer: Any) -> None:
        """Beside the weights that were just saved. The figures of earlier weights in that folder are removed."""
        if folder.resolve() not in self.folders:
            self.folders.append(folder.resolve())
            for name in (FIGURES, THRESHOLDS):
                (folder / name).unlink(missing_ok=True)
        if self._record:
            while self._waiting:
                _hash_into(self._record, *self._waiting.pop(), tokenizer)
            self._record.save(folder)


def _hash_into(record: Record, name: str, dataset: Any, tokenizer: Any) -> None:
    from audience_reg.training.rows import as_dataset, read_column  # reading a record takes no torch
    from audience_reg.training.training_set import decoded

    dataset = as_dataset(dataset)
    texts = read_column(dataset, "text")
    if texts is None:
        tokens = read_column(dataset, "input_ids")
        if tokens is None or not hasattr(tokenizer, "batch_decode"):
            record.is_complete = False
            return
        record.add("lengths", [np.max(pc.list_value_length(tokens))])
        texts = list(decoded(tokens, tokenizer))
    record.add(name, np.concatenate([row_keys(map(str, as_list(texts[block]))) for block in blocks(len(texts))]))
