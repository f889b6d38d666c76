"""The data folder: find a data set in it, or build it there."""

import os
import tempfile
from pathlib import Path

import pandas as pd
from filelock import FileLock

from _lib.corpora.catalogue import DATA_SETS
from _lib.corpora.sources import SourceError
from audience_reg import Corpus, InputError

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "corpora"
PACKED = ".tar.xz"  # a set may also lie there as its published files, packed


def folder():
    return Path(os.environ.get("AUDIENCE_REG_DATA") or DEFAULT_FOLDER)


def find(name):
    """Where the data set lies, or None."""
    return next((path for path in (folder() / name, folder() / f"{name}{PACKED}") if path.exists()), None)


def ensure(name):
    """Where the data set lies, once it has been built if need be."""
    if not find(name):
        if name not in DATA_SETS:
            raise SourceError(f"{folder()} has no {name}, and benchmarks/data.py builds only {', '.join(DATA_SETS)}.")
        try:
            folder().mkdir(parents=True, exist_ok=True)
            with FileLock(folder() / f".{name}.lock"):
                if not find(name):  # another process may have built it meanwhile
                    _build(name)
        except OSError as error:
            raise SourceError(
                f"Could not build {name} in {folder()}: {error}. "
                "Set AUDIENCE_REG_DATA to a folder that you may write to, with 2 GB of room."
            ) from error
    return find(name)


def _build(name):
    """The data set appears whole and with the right counts, or not at all."""
    data_set = DATA_SETS[name]
    print(describe(name), flush=True)
    with tempfile.TemporaryDirectory(dir=folder(), prefix=f".{name}-") as scratch:
        downloads = [Path(scratch) / f"source-{number}" for number in range(len(data_set.sources))]
        built = Path(scratch) / name
        try:
            for source, download in zip(data_set.sources, downloads, strict=True):
                source.download(download)
            _convert(data_set, downloads, built)
        except SourceError as error:
            raise SourceError(
                f"{name} was not built. {error}\nIf the files now lie elsewhere, give that address in "
                f"benchmarks/_lib/corpora/catalogue.py. Or put a copy of your own at {folder() / name}."
            ) from error
        built.rename(folder() / name)


def _convert(data_set, downloads, built):
    try:
        tables = data_set.convert(*downloads)
    except (InputError, FileNotFoundError, KeyError, ValueError) as error:
        raise SourceError(f"Its source has changed, and no longer has the expected layout: {error}") from error
    built.mkdir()
    for name, table in tables.items():
        table.dropna(axis="columns", how="all").to_parquet(built / f"{name}.parquet", index=False, compression="zstd")
    found = count(built, data_set.counts)
    if found != data_set.counts:
        raise SourceError(f"Its source has changed: it gives {in_words(found)}, not {in_words(data_set.counts)}.")


def count(path, names):
    """The rows of these tables. "labelled" counts the articles that have a label."""
    if "articles" not in names:
        return {name: len(pd.read_parquet(path / f"{name}.parquet")) for name in names}
    corpus = Corpus.load(path)
    articles = corpus.table("articles")
    labels = articles["labels" if corpus.task == "multi_label" else "label"]
    return {name: len(labels.drop_null() if name == "labelled" else corpus.table(name)) for name in names}


def difference(name):
    """How the data set in the folder differs in its counts from the one that is built here. None if it does not."""
    data_set = DATA_SETS[name]
    found = count(find(name), data_set.counts)
    if found == data_set.counts:
        return None
    return f"{find(name)} has {in_words(found)}, not {in_words(data_set.counts)}"


def describe(name):
    data_set = DATA_SETS[name]
    return "\n".join([name, f"  Terms: {data_set.terms}", *(f"  From:  {source}" for source in data_set.sources)])


def in_words(counts):
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())
