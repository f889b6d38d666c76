"""Which articles are near copies: one text with another handle or link, other punctuation, or a few words changed.

A model that trained on one knows the others, so they must stay on one side of a split.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from audience_reg.data.corpus import Corpus
from audience_reg.data.duplicates import linked_groups
from audience_reg.data.labels import is_labelled
from audience_reg.storage.memo import memoize

ALL_READ_UP_TO = 50_000  # in a larger corpus, only the labelled articles are compared
MOST_READ = 200_000
CHARACTERS_READ = 1500
FEWEST_WORDS = 3  # what is left of a shorter text says too little
ALIKE = 0.75  # the least share of their pairs of words that two texts have in common (Jaccard's index)
BANDS = 12  # MinHash finds nine in ten of the pairs that are just so alike, and nearly all closer ones
HASHES_IN_BAND = 6
LARGEST_GROUP = 0.1  # a share of the labelled articles. So many are a template, in which the few other words matter
ALWAYS_A_GROUP = 10

_LINKS_AND_NAMES = r"(?:https?://|www\.)\S+|\b[a-z0-9.-]+\.[a-z]{2,6}/\S*|(?:\b(?:rt|via|cc) )?\S*@\S+|\bu/\S+"
_TRAILING_TAGS = r"(?:\s#\S+)+\s*$"
_NO_WORD = r"[^\pL\pN\pM]+"


@memoize
def near_copies(corpus: Corpus) -> np.ndarray:
    """A number for each article, the same for copies and near copies. Without near ones, it is `corpus.copies`."""
    copies = corpus.copies
    labelled = is_labelled(corpus.labels())
    rows = np.arange(len(copies)) if len(copies) <= ALL_READ_UP_TO else np.flatnonzero(labelled)[:MOST_READ]
    rows = rows[np.unique(copies[rows], return_index=True)[1]]
    links = _alike(_word_pairs(corpus.text_column(rows)))
    count = copies.max() + 1
    groups = linked_groups(copies[rows[links]], count)
    texts_labelled = np.bincount(groups[np.unique(copies[labelled])], minlength=count)
    is_template = texts_labelled > max(LARGEST_GROUP * texts_labelled.sum(), ALWAYS_A_GROUP)
    groups = np.where(is_template[groups], count + np.arange(count), groups)
    return np.unique(groups, return_inverse=True)[1][copies]


def _word_pairs(texts: pa.Array) -> csr_array:
    """(texts, pairs): which pairs of neighbouring words each text has. One that is too short has none."""
    plain = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, CHARACTERS_READ))
    for pattern in (_LINKS_AND_NAMES, _TRAILING_TAGS, _NO_WORD):
        plain = pc.replace_substring_regex(plain, pattern, " ")
    words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(plain))
    numbers = pc.list_flatten(words).dictionary_encode().indices.to_numpy().astype(np.int64)
    owners = pc.list_parent_indices(words).to_numpy()
    is_long_enough = pc.list_value_length(words).to_numpy() >= FEWEST_WORDS
    kept = (owners[:-1] == owners[1:]) & is_long_enough[owners[1:]]
    distinct, pairs = np.unique((numbers[:-1] << 32 | numbers[1:])[kept], return_inverse=True)
    counts = csr_array((np.ones(len(pairs), np.int32), (owners[1:][kept], pairs)), shape=(len(texts), len(distinct)))
    return counts.sign()


def _alike(pairs: csr_array) -> np.ndarray:
    """(2, n): the two ends of links between rows that are alike. MinHash proposes them, and each is then checked."""
    sizes = np.diff(pairs.indptr)
    rows = np.flatnonzero(sizes)
    if not len(rows):
        return np.zeros((2, 0), int)
    rng = np.random.default_rng(0)
    proposed = []
    for _ in range(BANDS):
        keys = np.zeros(len(rows), np.uint64)
        for _ in range(HASHES_IN_BAND):
            hashes = rng.integers(2**32, size=pairs.shape[1], dtype=np.uint32)
            keys = keys * np.uint64(1_000_003) + np.minimum.reduceat(hashes[pairs.indices], pairs.indptr[rows])
        _, leaders, buckets = np.unique(keys, return_index=True, return_inverse=True)
        partners = rows[leaders[buckets]]
        proposed.append(np.stack([partners, rows])[:, partners != rows])

    first, second = links = np.unique(np.hstack(proposed), axis=1)
    common = pairs[first].multiply(pairs[second]).sum(axis=1)
    return links[:, common >= ALIKE * (sizes[first] + sizes[second] - common)]
