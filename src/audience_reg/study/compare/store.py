"""The folder of a comparison: finished runs, each under a key of everything that decided its outcome."""

import hashlib
import html
import json
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.models.recipes import is_built_anew
from audience_reg.storage import check_version, whole, write_text
from audience_reg.study.fit.texts import Texts
from audience_reg.study.results import StoredRun
from audience_reg.study.setups import Run

FORMAT_VERSION = 1
MARKER = "audience-reg-comparison.json"
CORPUS = "runs/corpus.json"
KEPT_HASHES = 64


def _article_hashes(corpus: Corpus) -> np.ndarray:
    """Of each article's text. Ids would not do: unrelated corpora number their articles alike."""
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in Texts(corpus.text_column()))
    return np.frombuffer(b"".join(digests), "<u8")


class RunStore:
    """Several processes may use one store: a run is locked while it trains, and appears whole or not at all."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._digests: dict[str, str] = {}
        marker = self.folder / MARKER
        # In this order, since another process may be creating the store: it writes the marker first.
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())) and not marker.exists():
            raise InputError(f"{folder} already exists and holds no comparison. Choose a new or empty folder.")
        if marker.exists():
            check_version(folder, json.loads(marker.read_bytes() or "{}").get("format_version", 1), FORMAT_VERSION)

    def require_own(self, corpus: Corpus) -> None:
        """Refuse to replace the results of another corpus. One that has grown, or been corrected, is the same."""
        record = self.folder / CORPUS
        report = self.folder / "report.html"
        if record.exists():
            then = json.loads(record.read_bytes())
            if then["fingerprint"] == corpus.fingerprint:
                return
            other = np.isin(np.array(then["articles"], np.uint64), _article_hashes(corpus)).mean() < 0.5
        elif report.exists():  # only the report says what an older release compared
            page = html.unescape(report.read_text(encoding="utf-8"))
            other = corpus.fingerprint[:16] not in page and f"help on {corpus.name}?" not in page
        else:
            return
        if other:
            raise InputError(
                f"{self.folder} holds a comparison on another corpus than {corpus.name}, whose results would be "
                "replaced. Choose a new folder."
            )

    def create(self, corpus: Corpus) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / MARKER).exists():
            (self.folder / MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n", encoding="utf-8")
        (self.folder / "runs").mkdir(exist_ok=True)
        some = np.unique(_article_hashes(corpus))[:KEPT_HASHES].tolist()
        write_text(self.folder / CORPUS, json.dumps({"fingerprint": corpus.fingerprint, "articles": some}) + "\n")

    def write_tables(self, files: dict[str, str]) -> None:
        results = self.folder / "results.csv"
        with self.lock("tables"):
            if not results.exists() or results.read_bytes() != files[results.name].encode():
                (self.folder / "report.html").unlink(missing_ok=True)  # it would tell of other results
            for name, text in files.items():
                write_text(self.folder / name, text)

    def key(self, corpus: Corpus, split: Split, run: Run) -> str:
        settings = asdict(run.essential())
        for name in ("model", "word_vectors", "user_encoder", "text_encoder"):
            if settings[name] and not is_built_anew(settings[name]) and Path(settings[name]).exists():
                settings[name] = self._digest(Path(settings[name]))
        settings["label_fraction"] = float(settings["label_fraction"])
        rows = [np.asarray(part).tolist() for part in (split.train, split.validation, split.test)]
        identity = json.dumps(
            [version("audience-reg"), corpus.fingerprint, rows, settings], sort_keys=True, default=str
        )
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def _digest(self, path: Path) -> str:
        """A hash of a file's bytes, or of a model folder's: a model may be retrained in place, or moved."""
        if str(path) not in self._digests:
            digest = hashlib.sha256()
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                parts = file.relative_to(path).parts
                ours = file.resolve().is_relative_to(self.folder.resolve()) and parts
                if file.is_file() and not ours and not any(part.startswith((".", "checkpoint-")) for part in parts):
                    with file.open("rb") as stream:
                        digest.update("/".join(parts).encode() + hashlib.file_digest(stream, "sha256").digest())
            self._digests[str(path)] = digest.hexdigest()
        return self._digests[str(path)]

    def lock(self, key: str) -> FileLock:
        """The system releases it when its process dies."""
        return FileLock(self.folder / "runs" / f"{key}.lock")

    def load(self, key: str) -> StoredRun | None:
        """None for a run that is still to do, or whose file was cut short, as by an interrupted copy."""
        try:
            with (self.folder / "runs" / f"{key}.npz").open("rb") as stream, np.load(stream) as file:
                return StoredRun(file["probabilities"], file["vectors"], **json.loads(file["notes"].item()))
        except (FileNotFoundError, BadZipFile, EOFError):
            return None

    def save(self, key: str, run: StoredRun) -> None:
        notes = json.dumps({"history": run.history, "details": run.details, "seconds": run.seconds}, default=str)
        with whole(self.folder / "runs" / f"{key}.npz") as scratch, scratch.open("wb") as stream:
            np.savez_compressed(stream, probabilities=run.probabilities, vectors=run.vectors, notes=notes)
