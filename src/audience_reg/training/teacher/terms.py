"""TF-IDF of words, word pairs and runs of characters, hashed so that it can be built block by block."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix, vstack

from audience_reg.features import CHARACTERS, TOKEN, smooth_idf
from audience_reg.parallel import in_blocks, in_threads, kernel

MAX_CHARACTERS = 3000
MAX_HELD_TERMS = 44_000_000  # a larger matrix is built anew, block by block, whenever it is read
MAX_COLUMNS = 2**22  # for words and pairs, and as many again for runs of characters
WORD_COLUMNS = 2**20  # for users' words, which come without pairs
BLOCK_CHARACTERS = 2**19
_SPACE, _ALONE, _JOINS = range(3)  # a character separates tokens, is one, or is part of one
_SPACE_CODE = ord(" ")
_SLOTS = 2**16  # well above the number of terms in one text
_MIX = np.uint64(0x9E3779B97F4A7C15)

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # a CSR matrix's data, indices and indptr, for compiled loops


class Terms:
    """The texts' TF-IDF matrix, of which `terms[rows]` builds a part: the whole can be twenty times the texts' size.

    Rows have length 1 or 0, and words weigh as much as runs of characters. A term in one text only is left out.
    `runs` gives the shortest and the longest run.
    """

    def __init__(self, texts: pa.Array, runs: tuple[int, int] = CHARACTERS["ngram_range"]) -> None:
        self.texts = texts
        self._runs = runs
        characters = int(pc.binary_length(texts).to_numpy().clip(max=MAX_CHARACTERS).sum())
        self.block = max(1, BLOCK_CHARACTERS * len(texts) // max(characters, 1))  # texts that are read at once
        self._width = min(MAX_COLUMNS, 2 ** max(characters, 2**15).bit_length() * 2)

        counts = np.zeros(2 * self._width, np.int32)
        self._counted: list[Arrays] = []  # the blocks of a small matrix, so that they need not be counted again
        entries = 0
        for counted in in_blocks(self._count, len(texts), self.block, "Counting terms"):
            np.add.at(counts, counted[1], np.int32(1))
            entries += len(counted[1])
            self._counted.append(counted)
            if entries > MAX_HELD_TERMS:
                self._counted.clear()
        kept = np.flatnonzero(counts > 1)
        self.counts = counts[kept]  # in how many texts each column occurs
        self._column = np.full_like(counts, -1)
        self._column[kept] = np.arange(len(kept))
        self._first_run = np.searchsorted(kept, self._width)
        self._idf = smooth_idf(len(texts), self.counts).astype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.texts), len(self.counts)

    def __getitem__(self, rows: slice | np.ndarray) -> csr_matrix:
        if isinstance(rows, slice):
            return self._weighted(self._count(rows))
        return vstack(list(in_blocks(lambda block: self._weighted(self._count(rows[block])), len(rows), self.block)))

    def held_if_small(self) -> "csr_matrix | Terms":
        """The whole matrix, or else this object, which gives the same rows."""
        held = list(in_threads(self._weighted, self._counted))
        self._counted.clear()
        return vstack(held) if held else self

    def for_texts(self, texts: pa.Array) -> "Terms":
        """The same columns and weights, for other texts."""
        other = copy.copy(self)
        other.texts = texts
        return other

    def _weighted(self, counted: Arrays) -> csr_matrix:
        counts, hashed, indptr = counted
        weighted = _weigh(counts, self._column.take(hashed), indptr, self._first_run, self._idf)
        return csr_matrix(weighted, (len(indptr) - 1, len(self.counts)))

    def _count(self, rows: slice | np.ndarray) -> Arrays:
        chosen = self.texts[rows] if isinstance(rows, slice) else self.texts.take(rows)
        return _counted(chosen, self._width, self._runs, pairs=True)


def by_blocks(matrix: csr_matrix | Terms, work: Callable[[csr_matrix], Any], name: str) -> list[Any]:
    """`work` on the whole matrix if it is held, or else on one block after another, with a progress bar."""
    if not isinstance(matrix, Terms):
        return [work(matrix)]
    return list(in_blocks(lambda rows: work(matrix[rows]), len(matrix.texts), matrix.block, name))


def word_sets(texts: pa.Array) -> csr_matrix:
    """Texts by hashed words, 1 where the word occurs."""
    counts, columns, indptr = _counted(texts, WORD_COLUMNS, (0, 0), pairs=False)
    return csr_matrix((np.ones_like(counts, np.float32), columns, indptr), (len(texts), WORD_COLUMNS))


def _counted(column: pa.Array, width: int, runs: tuple[int, int], *, pairs: bool) -> Arrays:
    """How often each hashed term occurs in each text."""
    texts = [f" {text[:MAX_CHARACTERS].lower()[:MAX_CHARACTERS]} " for text in column.to_pylist()]
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.int32)
    kinds = np.bincount(codes, minlength=1)
    for code in np.flatnonzero(kinds):
        kinds[code] = _kind_of(chr(code))
    offsets = np.cumsum([0, *map(len, texts)])
    counts, columns, indptr = _count(codes, kinds, offsets, width, runs, pairs, np.full(_SLOTS, -1, np.int32))
    return counts.copy(), columns.copy(), indptr  # which frees the room that was not needed


def _kind_of(character: str) -> int:
    if character.isspace():
        return _SPACE
    return _JOINS if re.fullmatch(TOKEN, character * 2) else _ALONE


@kernel
def _mixed(state: np.uint64, value: int) -> np.uint64:
    """A hash, after it has read one more value."""
    state = (state ^ np.uint64(value)) * _MIX
    return state ^ (state >> np.uint64(32))


@kernel
def _list_terms(
    codes: np.ndarray, kinds: np.ndarray, width: int, runs: tuple[int, int], pairs: bool, found: np.ndarray
) -> int:
    """Write the column of each term of one text, which has a space at both ends. Returns how many there are.

    A column is written first, and then kept by counting it: a branch in its place would be mispredicted too often.
    """
    shortest_run, longest_run = runs
    size = 0
    mask = np.uint64(width - 1)
    token = _MIX
    previous_token = np.uint64(0)
    for place in range(len(codes) - 1):
        kind = kinds[codes[place]]
        next_kind = kinds[codes[place + 1]]
        if kind == _SPACE and next_kind == _SPACE:
            continue

        # The token that ends here, and its pair with the one before.
        if kind != _SPACE:
            token = _mixed(token, codes[place])
            if kind == _ALONE or next_kind != _JOINS:
                found[size] = token & mask
                found[size + 1] = _mixed(previous_token * _MIX, token) & mask
                size += 2 if previous_token and pairs else 1
                previous_token = token
                token = _MIX

        # The runs of characters that start here, up to the next space.
        run = _mixed(_MIX, _SPACE_CODE if kind == _SPACE else codes[place])
        for last in range(place + 1, place + longest_run):
            ends = kinds[codes[last]] == _SPACE
            run = _mixed(run, _SPACE_CODE if ends else codes[last])
            found[size] = width + np.int64(run & mask)
            size += last + 1 - place >= shortest_run
            if ends:
                break
    return size


@kernel
def _count(
    codes: np.ndarray,
    kinds: np.ndarray,
    offsets: np.ndarray,
    width: int,
    runs: tuple[int, int],
    pairs: bool,
    entry_in: np.ndarray,
) -> Arrays:
    """`codes` are the texts' code points, and `entry_in` a hash table from a column to its entry in a text."""
    indptr = np.empty(len(offsets), np.int32)
    found = np.empty(_SLOTS, np.int32)
    columns = np.empty(len(codes) * (runs[1] + 1), np.int32)
    counts = np.empty(len(columns), np.int16)
    size = indptr[0] = 0
    for row in range(len(offsets) - 1):
        first_entry = size  # what earlier texts left in the table counts as empty
        terms = _list_terms(codes[offsets[row] : offsets[row + 1]], kinds, width, runs, pairs, found)
        for column in found[:terms]:
            slot = column & (_SLOTS - 1)
            while entry_in[slot] >= first_entry and columns[entry_in[slot]] != column:
                slot = (slot + 1) & (_SLOTS - 1)
            if entry_in[slot] < first_entry:
                entry_in[slot] = size
                columns[size] = column
                counts[size] = 0
                size += 1
            counts[entry_in[slot]] += 1
        indptr[row + 1] = size
    return counts[:size], columns[:size], indptr


@kernel
def _weigh(counts: np.ndarray, columns: np.ndarray, indptr: np.ndarray, first_run: int, idf: np.ndarray) -> Arrays:
    """From counts to TF-IDF. Negative `columns` are dropped, in place, and those before `first_run` are words."""
    weights = np.empty(len(columns), np.float32)
    offsets = np.empty(len(indptr), np.int32)
    size = offsets[0] = 0
    for row in range(len(indptr) - 1):
        of_words = of_runs = 0.0  # the sums of their squared weights
        for entry in range(indptr[row], indptr[row + 1]):
            column = columns[entry]
            if column >= 0:
                weight = idf[column] * (1 + math.log(counts[entry]) if counts[entry] > 1 else 1.0)
                columns[size] = column
                weights[size] = weight
                of_words += weight * weight * (column < first_run)
                of_runs += weight * weight * (column >= first_run)
                size += 1
        offsets[row + 1] = size
        kinds = (of_words > 0) + (of_runs > 0)
        scales = 1 / math.sqrt(of_words * kinds + 1e-30), 1 / math.sqrt(of_runs * kinds + 1e-30)
        for entry in range(offsets[row], size):
            weights[entry] *= scales[int(columns[entry] >= first_run)]
    return weights[:size], columns[:size], offsets
