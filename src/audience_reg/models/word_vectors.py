"""Pretrained word vectors, from a GloVe or word2vec text file or from a model in the staticvectors layout."""

import codecs
import json
import lzma
import os
import re
import statistics
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from transformers.utils import cached_file

from audience_reg.errors import InputError
from audience_reg.models.tokenizer import as_token
from audience_reg.storage.formats import ZstdError, only_file, open_bytes

# A word and a way to get its vector: most words of a large file are not wanted, and parsing numbers is the cost.
Entries = Iterator[tuple[str, Callable[[], np.ndarray]]]

NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
HEADER = re.compile(rb"\s*(\d+)\s+\d+\s*")  # word2vec's: how many words, and their size
HUB_ID = re.compile(r"(?!.*\.(txt|vec|bin|gz|bz2|xz|zip)$)\w[\w.-]*/\w[\w.-]*")  # and no missing file
EXPECTED = "Expected UTF-8 text with a word and its numbers on each line; convert a binary word2vec file to text first."


def read_word_vectors(source: str | os.PathLike[str], wanted: list[str], extra: int = 0) -> dict[str, np.ndarray]:
    """Vectors for the `wanted` words that `source` has, and for the first `extra` of its other words.

    Words are spelled as the tokenizer spells them. "paris" takes the vector of "Paris" only if it has none of its own.
    """
    path = Path(source).expanduser()
    wanted_words = set(wanted)
    vectors: dict[str, np.ndarray] = {}
    exact: set[str] = set()
    for word, vector in _text_entries(path) if path.is_file() else _static_entries(path if path.is_dir() else source):
        token = as_token(word)
        if token is None or token in exact or (token in vectors and token != word):
            continue
        if token not in wanted_words and token not in vectors:
            if extra <= 0:
                continue
            extra -= 1
        vectors[token] = vector()
        if not np.isfinite(vectors[token]).all():
            raise InputError(f'{source}: the vector of "{word}" holds a value that is no finite number. Remove it.')
        if token == word:
            exact.add(token)
    if wanted_words.isdisjoint(vectors):
        raise InputError(f"{source} has no vector for any word of the training articles. Is it in their language?")
    return vectors


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Numbered lines that are not blank; as bytes, since some words are characters that `str` takes for spaces."""
    try:
        with _open_zip(path) if path.suffix == ".zip" else open_bytes(path) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, line.removeprefix(codecs.BOM_UTF8)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, ZstdError) as error:
        raise InputError(f"{path} cannot be read ({error}). If it was downloaded, download it again.") from error


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        if member := only_file(archive):
            return archive.open(member)  # which keeps the file open
        names = archive.namelist()
    raise InputError(f"{path} holds {len(names)} files ({', '.join(names[:5])}). Unpack it and name one.")


def _text_entries(path: Path) -> Entries:
    lines = _lines(path)
    head = list(islice(lines, 20))
    header = HEADER.fullmatch(head[0][1]) if head else None
    if header:
        del head[0]
    # A word may itself end in a number, as "route 66" does, so no single line is trusted with the size.
    sizes = [len(list(takewhile(NUMBER.fullmatch, line.split()[:0:-1]))) for _, line in head]
    size = min(statistics.multimode(sizes), default=0)
    if not size:
        raise InputError(f"{path} holds no word vectors. {EXPECTED}")
    for count, (number, line) in enumerate(chain(head, lines), 1):  # noqa: B007
        fields = line.rsplit(None, size)
        if len(fields) == size and line[:1].isspace():
            continue  # the word is a space
        if len(fields) <= size:
            raise InputError(f"{path}, line {number}: expected a word and {size} numbers. Is the file cut short?")

        def vector(fields: list[bytes] = fields, number: int = number) -> np.ndarray:
            try:
                return np.array(fields[1:], dtype=np.float32)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}. {EXPECTED}") from error

        yield fields[0].decode(errors="replace"), vector
    if header and count < (announced := int(header[1])):
        raise InputError(f"{path} has {count} words, but its first line says {announced}. Correct or remove that line.")


def _static_entries(source: str | os.PathLike[str]) -> Entries:
    if not Path(source).is_dir() and not HUB_ID.fullmatch(str(source)):
        raise InputError(f"{source}: no such file or folder. Give a file of word vectors, or a Hub id.")
    try:
        rows = json.loads(Path(cached_file(source, "vocab.json")).read_bytes())["tokens"]
        tensors = load_file(cached_file(source, "model.safetensors"))
        table = tensors["vectors"]
        codewords = tensors.get("codewords")
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{source} gave no word vectors ({type(error).__name__}: {error}). Expected a folder or Hub repository "
            "in the staticvectors layout (vocab.json and model.safetensors), such as NeuML/glove-6B."
        ) from error
    for word in sorted(rows, key=rows.__getitem__):

        def vector(row: int = rows[word]) -> np.ndarray:
            # A quantized row holds one code for each slice of the vector.
            values = table[row] if codewords is None else codewords[np.arange(len(codewords)), table[row]].ravel()
            return values.astype(np.float32)

        yield word, vector
