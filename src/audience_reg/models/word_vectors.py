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

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file

from audience_reg.errors import InputError
from audience_reg.models.tokenizer import token_speller
from audience_reg.storage.formats import only_file, open_bytes

# A word and a way to get its vector: most words of a large file are not wanted, and parsing numbers is the cost.
Entries = Iterator[tuple[str, Callable[[], np.ndarray]]]

NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
FILE_ENDINGS = (".txt", ".vec", ".bin", ".gz", ".bz2", ".xz", ".zip")
EXPECTED = "Expected UTF-8 text with a word and its numbers on each line; convert a binary word2vec file to text first."


def read_word_vectors(source: str | os.PathLike[str], wanted: list[str], extra: int = 0) -> dict[str, np.ndarray]:
    """Vectors for the `wanted` words that `source` has, and for the first `extra` of its other words.

    Words are spelled as the tokenizer spells them. "paris" takes the vector of "Paris" only if it has none of its own.
    """
    path = Path(source).expanduser()
    spell = token_speller()
    wanted_words = set(wanted)
    vectors: dict[str, np.ndarray] = {}
    exact: set[str] = set()
    for word, vector in _text_entries(path) if path.is_file() else _static_entries(str(source)):
        token = spell(word)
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
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                member = only_file(archive)
                names = archive.namelist()
            if member is None:
                raise InputError(f"{path} holds {len(names)} files ({', '.join(names[:5])}). Unpack it and name one.")
            opened = zipfile.Path(path, member.filename).open("rb")
        else:
            opened = open_bytes(path)
        with opened as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, line.removeprefix(codecs.BOM_UTF8)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({error}). If it was downloaded, download it again.") from error


def _text_entries(path: Path) -> Entries:
    lines = _lines(path)
    head = list(islice(lines, 20))
    first = head[0][1].split() if head else []
    announced = None
    if len(first) == 2 and all(field.isdigit() for field in first):  # word2vec's header: words, then size
        announced = int(first[0])
        head = head[1:]
    # A word may itself end in a number, as "route 66" does, so no single line is trusted with the size.
    sizes = [len(list(takewhile(NUMBER.fullmatch, line.split()[:0:-1]))) for _, line in head]
    size = min(statistics.multimode(sizes), default=0)
    if size == 0:
        raise InputError(f"{path} holds no word vectors. {EXPECTED}")
    count = 0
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
    if announced is not None and count < announced:
        raise InputError(f"{path} has {count} words, but its first line says {announced}. Correct or remove that line.")


def _static_entries(source: str) -> Entries:
    folder = Path(source).expanduser()
    if not folder.is_dir() and (source.endswith(FILE_ENDINGS) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        raise InputError(f"{source}: no such file or folder. Give a file of word vectors, or a Hub id.")
    try:
        vocabulary, weights = (
            folder / name if folder.is_dir() else Path(hf_hub_download(source, name))
            for name in ("vocab.json", "model.safetensors")
        )
        rows = json.loads(vocabulary.read_text(encoding="utf-8"))["tokens"]
        tensors = load_file(weights)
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
