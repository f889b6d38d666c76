"""The token pattern and the TF-IDF weighting that all text features share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from audience_reg.masking import WORD_MASKS, Masks, mask

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces: each character is a token, and bigrams do the rest.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0dff"  # \w leaves out vowel signs, and would cut words there
TOKEN = rf"[{UNSPACED}]|(?:[^\W{UNSPACED}]|[{MARKS}])+|[^\w\s]"
WORDS: dict[str, Any] = {"ngram_range": (1, 2)}  # words and word pairs
CHARACTERS: dict[str, Any] = {"analyzer": "char_wb", "ngram_range": (2, 5), "token_pattern": None}  # within words


def smooth_idf(texts: int, occurrences: np.ndarray) -> np.ndarray:
    """The inverse document frequency of terms that occur in so many of the `texts`."""
    return 1 + np.log((1 + texts) / (1 + occurrences))


def rarity(counts: csr_matrix) -> np.ndarray:
    """Each column's inverse document frequency."""
    return smooth_idf(counts.shape[0], counts.getnnz(axis=0))


def weigh(counts: csr_matrix, idf: np.ndarray, *, damp: bool = True) -> csr_matrix:
    """From counts to rows of length 1 or 0, in place. With `damp`, a term that occurs n times counts 1 + log n."""
    from sklearn.preprocessing import normalize  # slow to import

    if damp:
        counts.data = 1 + np.log(counts.data)
    counts.data *= idf.astype(counts.dtype)[counts.indices]
    return normalize(counts, copy=False) if all(counts.shape) else counts


class Tfidf:
    """TF-IDF of masked texts. `options` are those of scikit-learn's `CountVectorizer`.

    To restore a fitted one, give its `terms`, `idf`, `masks` and `token_pattern`.
    """

    def __init__(
        self,
        terms: Sequence[str] | None = None,
        idf: Any = None,
        damp: bool = True,
        masks: Masks = WORD_MASKS,
        token_pattern: str | None = TOKEN,
        **options: Any,
    ) -> None:
        from sklearn.feature_extraction.text import CountVectorizer  # slow to import

        self._counter = CountVectorizer(vocabulary=terms, token_pattern=token_pattern, dtype=np.float64, **options)
        self.idf = idf
        self.masks = masks
        self._damp = damp
        self.token_pattern = token_pattern

    @property
    def terms(self) -> list[str]:
        return self._counter.get_feature_names_out().tolist()

    def fit_transform(self, texts: Iterable[str]) -> csr_matrix:
        counts = self._counter.fit_transform(mask(text, self.masks) for text in texts)
        self.idf = rarity(counts)
        return weigh(counts, self.idf, damp=self._damp)

    def transform(self, texts: Iterable[str]) -> csr_matrix:
        counts = self._counter.transform(mask(text, self.masks) for text in texts)
        return weigh(counts, self.idf, damp=self._damp)
