"""TF-IDF of words, word pairs and runs of characters, hashed so that it can be built block by block."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from audience_reg.features import CHARACTERS, TOKEN, smooth_idf
from audience_reg.parallel import in_blocks, kernel
from audience_reg.training.teacher.sparse import renumbered, stacked

MAX_CHARACTERS = 3000
MAX_COLUMNS = 2**22  # for words and pairs, and as many again for runs of characters
WORD_COLUMNS = 2**20  # for users' words, which come without pairs
BLOCK_CHARACTERS = 2**19
_SPACE, _ALONE, _JOINS = range(3)  # a character separates tokens, is one, or is part of one
_SLOTS = 2**16  # well above the number of terms in one text
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Terms:
    """The texts' TF-IDF matrix, of which `terms[rows]` builds a part: the whole can be twenty times the texts' size.

    Rows have length 1 or 0, and words weigh as much as runs of characters. A term in one text only is left out.
    `runs` gives the shortest and the longest run.
    """

    def __init__(self, texts: pa.Array, runs: tuple[int, int] = CHARACTERS["ngram_range"]) -> None:
        self.texts = texts
        self._runs = runs
        characters = int(pc.binary_length(texts).to_numpy().clip(max=MAX_CHARACTERS).sum())
        self.block = max(1, BLOCK_CHARACTERS * len(texts) // max(characters, 1))
        self._width = min(MAX_COLUMNS, 2 ** max(characters, 2**15).bit_length() * 2)
        counts = np.zeros(2 * self._width, np.int32)
        for _, columns, _ in in_blocks(self._count, len(texts), self.block, "Counting terms"):
            tally(counts, columns)
        kept = counts > 1
        self.counts = counts[kept]  # in how many texts each column occurs
        self.shape = (len(texts), len(self.counts))
        self._column = renumbered(kept)
        self._idf = smooth_idf(len(texts), self.counts).astype(np.float32)

    def __getitem__(self, rows: slice | np.ndarray) -> csr_matrix:
        if isinstance(rows, slice):
            return self._weighted(rows)
        return stacked(in_blocks(lambda block: self._weighted(rows[block]), len(rows), self.block))

    def _weighted(self, rows: slice | np.ndarray) -> csr_matrix:
        indptr, columns, weights = _weigh(*self._count(rows), self._width, self._column, self._idf)
        return csr_matrix((weights, columns, indptr), (len(indptr) - 1, self.shape[1]))

    def _count(self, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        chosen = self.texts[rows] if isinstance(rows, slice) else self.texts.take(rows)
        return _count(*_characters(chosen), self._width, self._runs, True)


def word_sets(texts: pa.Array) -> csr_matrix:
    """Texts by hashed words, 1 where the word occurs."""
    indptr, columns, _ = _count(*_characters(texts), WORD_COLUMNS, (0, 0), False)
    return csr_matrix((np.ones(len(columns), np.float32), columns, indptr), (len(texts), WORD_COLUMNS))


def _characters(column: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The code points of all texts, with a space around each; the kind of each code point; and where texts start."""
    texts = [f" {text[:MAX_CHARACTERS].lower()[:MAX_CHARACTERS]} " for text in column.to_pylist()]
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.int32)
    kinds = np.bincount(codes, minlength=1)
    for code in np.flatnonzero(kinds):
        kinds[code] = _SPACE if chr(code).isspace() else _JOINS if re.fullmatch(TOKEN, chr(code) * 2) else _ALONE
    return codes, kinds, np.cumsum([0, *map(len, texts)])


@kernel
def _mixed(state: np.uint64, value: int) -> np.uint64:
    state = (state ^ np.uint64(value)) * _MIX
    return state ^ (state >> np.uint64(32))


@kernel
def _list_terms(
    codes: np.ndarray, kinds: np.ndarray, width: int, runs: tuple[int, int], pairs: bool, found: np.ndarray
) -> int:
    """Write the column of each term of one text, which has a space at both ends. Returns how many there are."""
    size = 0
    mask = np.uint64(width - 1)
    token = _MIX
    previous = np.uint64(0)
    for place in range(len(codes) - 1):
        kind = kinds[codes[place]]
        if kind != _SPACE:
            token = _mixed(token, codes[place])
            if kind == _ALONE or kinds[codes[place + 1]] != _JOINS:
                found[size] = token & mask
                found[size + 1] = _mixed(previous * _MIX, token) & mask
                size += 2 if previous and pairs else 1
                token, previous = _MIX, token
        elif kinds[codes[place + 1]] == _SPACE:
            continue
        run = _mixed(_MIX, 32 if kind == _SPACE else codes[place])
        for last in range(place + 1, place + runs[1]):
            ends = kinds[codes[last]] == _SPACE
            run = _mixed(run, 32 if ends else codes[last])
            found[size] = width + np.int64(run & mask)
            size += last + 1 - place >= runs[0]
            if ends:
                break
    return size


@kernel
def _count(
    codes: np.ndarray, kinds: np.ndarray, offsets: np.ndarray, width: int, runs: tuple[int, int], pairs: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The three arrays of a CSR matrix of texts by hashed terms."""
    indptr = np.zeros(len(offsets), np.int32)
    found = np.empty(_SLOTS, np.int32)
    slots = np.full(_SLOTS, -1, np.int32)
    columns = np.empty(len(codes) * (runs[1] + 1), np.int32)
    counts = np.zeros(len(columns), np.int16)
    size = 0
    for row in range(len(offsets) - 1):
        first = size
        for column in found[: _list_terms(codes[offsets[row] : offsets[row + 1]], kinds, width, runs, pairs, found)]:
            slot = column & (_SLOTS - 1)
            while slots[slot] >= first and columns[slots[slot]] != column:
                slot = (slot + 1) & (_SLOTS - 1)
            if slots[slot] < first:  # what earlier texts left here counts as empty
                slots[slot] = size
                columns[size] = column
                size += 1
            counts[slots[slot]] += 1
        indptr[row + 1] = size
    return indptr, columns[:size], counts[:size]


@kernel
def tally(counts: np.ndarray, columns: np.ndarray) -> None:
    for column in columns:
        counts[column] += 1


@kernel
def _weigh(
    indptr: np.ndarray, hashed: np.ndarray, counts: np.ndarray, width: int, column_of: np.ndarray, idf: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    columns = np.empty(len(hashed), np.int32)
    weights = np.empty(len(hashed), np.float32)
    for entry in range(len(hashed)):  # a loop of its own lets the processor fetch many at once
        columns[entry] = column_of[hashed[entry]]
    offsets = np.zeros(len(indptr), np.int32)
    squares = np.zeros(2)
    size = 0
    for row in range(len(indptr) - 1):
        squares[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            if columns[entry] >= 0:
                weight = idf[columns[entry]] * (1 + np.log(np.float32(counts[entry])) if counts[entry] > 1 else 1.0)
                is_run = int(hashed[entry] >= width)
                columns[size] = columns[entry]
                weights[size] = weight
                hashed[size] = is_run
                squares[is_run] += weight**2
                size += 1
        offsets[row + 1] = size
        parts = int(squares[0] > 0) + int(squares[1] > 0)
        for part in range(2):
            squares[part] = 1 / np.sqrt(squares[part] * parts + 1e-30)
        for entry in range(offsets[row], size):
            weights[entry] *= squares[hashed[entry]]
    return offsets, columns[:size], weights[:size]
