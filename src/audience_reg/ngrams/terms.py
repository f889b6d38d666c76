"""The n-gram model's features as sparse matrices: an article vector is `terms @ features @ embeddings`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from audience_reg.parallel import compiled

_PAIR_FACTOR = 2_654_435_761  # that of `pair_keys`, whose file must stand alone


class Terms(NamedTuple):
    """Those of many texts. A term is a token or a known pair of neighbouring tokens, and 0 stands for none."""

    by_place: np.ndarray  # (tokens, 2): each token, and the pair that it ends
    starts: np.ndarray  # (texts + 1,): where each text starts among them
    matrix: csr_matrix  # (texts, terms): how much each counts


class Features:
    """Made from the `buffers` of an `NgramsModel`, which says what they hold."""

    def __init__(self, buffers: Mapping[str, np.ndarray], max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.weights = buffers["weights"]
        self.keys = buffers["keys"]
        # Compiled loops check no index, so a damaged file must not be able to give one that is out of range.
        self.runs = buffers["runs"].clip(0, len(self.weights) - 1)
        self.slots = buffers["slots"].clip(0, len(self.keys) - 1)
        self.lengths = buffers["lengths"].reshape(len(self.runs) + len(self.keys))

    def terms(self, input_ids: pa.Array | pa.ChunkedArray) -> Terms:
        """From a list of token ids for each text."""
        ids = pc.list_flatten(input_ids).to_numpy().astype(np.int32)
        starts = np.append(0, pc.list_value_length(input_ids).to_numpy().cumsum(dtype=np.int64))
        by_place = compiled(_look_up)(ids, starts, self.slots, self.keys, len(self.runs), self.max_tokens)
        entries = compiled(_weigh)(by_place.ravel(), 2 * starts, self.lengths, np.full(len(self.lengths), -1))
        return Terms(by_place, starts, csr_matrix(entries, (len(input_ids), len(self.lengths))))

    def matrix(self) -> csr_matrix:
        """(terms, features): the weight of each feature in each term. A token also has its runs of characters."""
        tokens = np.arange(len(self.runs), dtype=np.int32)
        listed = np.column_stack([tokens, self.runs])
        features = np.append(listed[listed > 0], np.arange(len(tokens), len(self.lengths)))
        sizes = np.append(np.count_nonzero(listed, axis=1), np.ones_like(self.keys))
        entries = self.weights[features], features, np.append(0, sizes.cumsum())
        return csr_matrix(entries, (len(self.lengths), len(self.weights)))


def _look_up(
    ids: np.ndarray, starts: np.ndarray, slots: np.ndarray, keys: np.ndarray, vocab_size: int, max_tokens: int
) -> np.ndarray:
    terms = np.empty((len(ids), 2), np.int32)
    for text in range(len(starts) - 1):
        previous = read = 0
        for place in range(starts[text], starts[text + 1]):
            read += ids[place] > 0  # padding does not count
            token = ids[place] * (0 < ids[place] < vocab_size and read <= max_tokens)
            key = previous * _PAIR_FACTOR + token
            pair = slots[np.uint64(key) % np.uint64(len(slots))]
            terms[place, 0] = token
            terms[place, 1] = (vocab_size + pair) * (keys[pair] == key)
            previous = token
    return terms


def _weigh(
    terms: np.ndarray, starts: np.ndarray, lengths: np.ndarray, entry_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A CSR matrix's arrays. A term that occurs n times counts 1 + log n, and a text's weights have length 1."""
    values = np.empty(len(terms), np.float32)
    columns = np.empty(len(terms), np.int32)
    indptr = np.empty(len(starts), np.int32)
    size = indptr[0] = 0
    for text in range(len(starts) - 1):
        first = size  # a term whose entry is in an earlier text is new to this one
        for term in terms[starts[text] : starts[text + 1]]:
            if entry_of[term] >= first:
                values[entry_of[term]] += 1
            elif term:
                entry_of[term] = size
                columns[size] = term
                values[size] = 1
                size += 1
        squares = 1e-12
        for entry in range(first, size):
            values[entry] = 1 + math.log(values[entry])
            weight = values[entry] * lengths[columns[entry]]
            squares += weight * weight
        for entry in range(first, size):  # an operation on a slice would take seconds to compile
            values[entry] /= math.sqrt(squares)
        indptr[text + 1] = size
    return values[:size], columns[:size], indptr
