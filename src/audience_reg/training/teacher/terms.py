"""TF-IDF of words, word pairs and runs of characters, hashed so that it can be built block by block."""

import copy
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from audience_reg.features import CHARACTERS, TOKEN, smooth_idf
from audience_reg.parallel import in_blocks, kernel
from audience_reg.training.teacher.sparse import Arrays, from_arrays, renumbered, stacked

MAX_CHARACTERS = 3000
MAX_HELD_TERMS = 40_000_000  # a larger matrix is built anew, block by block, whenever it is read
MAX_COLUMNS = 2**22  # for words and pairs, and as many again for runs of characters
WORD_COLUMNS = 2**20  # for users' words, which come without pairs
BLOCK_CHARACTERS = 2**19
_SPACE, _ALONE, _JOINS = range(3)  # a character separates tokens, is one, or is part of one
_SPACE_CODE = ord(" ")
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
        self.block = max(1, BLOCK_CHARACTERS * len(texts) // max(characters, 1))  # texts that are read at once
        self._width = min(MAX_COLUMNS, 2 ** max(characters, 2**15).bit_length() * 2)

        counts = np.zeros(2 * self._width, np.int32)
        self._counted: list[Arrays] = []  # the first blocks, so that `held_if_small` need not count them again
        entries = 0
        for counted in in_blocks(self._count, len(texts), self.block, "Counting terms"):
            hashed = counted[1]
            tally(counts, hashed)
            entries += len(hashed)
            if entries <= MAX_HELD_TERMS:
                self._counted.append(counted)
        self.counts = counts[counts > 1]  # in how many texts each column occurs
        self._column = renumbered(counts > 1)
        self._idf = smooth_idf(len(texts), self.counts).astype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.texts), len(self.counts)

    def __getitem__(self, rows: slice | np.ndarray) -> csr_matrix:
        if isinstance(rows, slice):
            return self._weighted(self._count(rows))
        return stacked(in_blocks(lambda block: self._weighted(self._count(rows[block])), len(rows), self.block))

    def held_if_small(self) -> "csr_matrix | Terms":
        """The whole matrix, or else this object, which gives the same rows."""
        counted = dict(enumerate(self._counted))
        self._counted = []
        if self.counts.sum() > MAX_HELD_TERMS:
            return self

        def weigh(rows: slice) -> csr_matrix:
            block = rows.start // self.block
            return self._weighted(counted.pop(block) if block in counted else self._count(rows))

        return stacked(in_blocks(weigh, len(self.texts), self.block))

    def for_texts(self, texts: pa.Array) -> "Terms":
        """The same columns and weights, for other texts."""
        other = copy.copy(self)
        other.texts = texts
        other._counted = []
        return other

    def _weighted(self, counted: Arrays) -> csr_matrix:
        return from_arrays(_weigh(*counted, self._width, self._column, self._idf), len(self.counts))

    def _count(self, rows: slice | np.ndarray) -> Arrays:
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
        kinds[code] = _kind_of(chr(code))
    return codes, kinds, np.cumsum([0, *map(len, texts)])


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
    codes: np.ndarray, kinds: np.ndarray, offsets: np.ndarray, width: int, runs: tuple[int, int], pairs: bool
) -> Arrays:
    """How often each hashed term occurs in each text."""
    indptr = np.zeros(len(offsets), np.int32)
    found = np.empty(_SLOTS, np.int32)
    entry_in = np.full(_SLOTS, -1, np.int32)  # a hash table from a column to its entry in this text
    columns = np.empty(len(codes) * (runs[1] + 1), np.int32)
    counts = np.zeros(len(columns), np.int16)
    size = 0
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
                size += 1
            counts[entry_in[slot]] += 1
        indptr[row + 1] = size
    return indptr, columns[:size].copy(), counts[:size].copy()


@kernel
def tally(counts: np.ndarray, columns: np.ndarray) -> None:
    """Add 1 to the count of each of these columns."""
    for column in columns:
        counts[column] += 1


@kernel
def _weigh(
    indptr: np.ndarray, hashed: np.ndarray, counts: np.ndarray, width: int, column_of: np.ndarray, idf: np.ndarray
) -> Arrays:
    """From counts of hashed terms to TF-IDF of the kept columns. It overwrites `hashed`."""
    is_run = hashed  # from here on, for the entries that are done
    columns = np.empty(len(hashed), np.int32)
    weights = np.empty(len(hashed), np.float32)
    for entry in range(len(hashed)):  # a loop of its own lets the processor fetch many at once
        columns[entry] = column_of[hashed[entry]]
    offsets = np.zeros(len(indptr), np.int32)
    squares = np.zeros(2)  # of the words' weights, and of the runs'
    size = 0
    for row in range(len(indptr) - 1):
        squares[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            if columns[entry] >= 0:
                damped = 1 + np.log(np.float32(counts[entry])) if counts[entry] > 1 else 1.0
                weight = idf[columns[entry]] * damped
                kind = int(hashed[entry] >= width)
                columns[size] = columns[entry]
                weights[size] = weight
                is_run[size] = kind
                squares[kind] += weight**2
                size += 1
        offsets[row + 1] = size

        kinds_present = int(squares[0] > 0) + int(squares[1] > 0)
        word_scale = 1 / np.sqrt(squares[0] * kinds_present + 1e-30)
        run_scale = 1 / np.sqrt(squares[1] * kinds_present + 1e-30)
        for entry in range(offsets[row], size):
            weights[entry] *= run_scale if is_run[entry] else word_scale
    return offsets, columns[:size], weights[:size]
