"""The n-gram model's logits, and the words that they come from. The model is linear, so that account is exact.

An article vector is `terms @ features @ embeddings`, of which the first two are sparse.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load_file
from scipy.sparse import csr_matrix
from tokenizers import Tokenizer

from audience_reg.data.decision import Outputs
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.ngrams.tokens import INSIDE, RESERVED, Texts, TokenReader, blocks, can_be_cut
from audience_reg.parallel import compiled, progress

BLOCK = 8192  # texts
DIVERGED = "The model's predictions are not numbers: its training diverged. Lower learning_rate."
_FORMAT = ("audience_reg_ngrams", 1)
_PAIR_FACTOR = 2_654_435_761  # that of `pair_keys`, whose file must stand alone

Words = list[list[tuple[str, float]]]  # for each text, its words and their weights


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


class SparseClassifier:
    """What an `NgramsForSequenceClassification` with this `config` and `state` computes.

    `read` gives texts' ids, at least one for each, and `spell` an id's token.
    """

    def __init__(
        self,
        config: Any,
        state: Mapping[str, np.ndarray],
        read: Callable[[Texts], pa.ChunkedArray],
        spell: Callable[[int], Any],
    ) -> None:
        self.config = config
        self.read = read
        self.spell = spell
        state = {name.removeprefix("model."): values for name, values in state.items()}
        self.features = Features(state, config.max_tokens)
        self.table = self.features.matrix() @ state["embeddings.weight"]  # (terms, D): all that each adds
        self.head = state["classifier.weight"][:, :-1]
        self.bias = state["classifier.bias"] + state["classifier.weight"][:, -1]  # the vector ends in a constant 1

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Open a saved n-gram model without transformers. None for any other, and for an unusual one."""
        try:
            config = json.loads((folder / "config.json").read_bytes())
            if (config["model_type"], config["format_version"]) != _FORMAT or any(folder.glob("adapter_config.json")):
                return None
            settings = json.loads((folder / "tokenizer_config.json").read_bytes())
            backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
            if not can_be_cut(backend, settings):
                return None
            names = {int(number): name for number, name in config["id2label"].items()}
            config = {"problem_type": None, "short_tokens": 1} | config | {"id2label": names, "num_labels": len(names)}
            state = load_file(folder / "model.safetensors")
            state["classifier.bias"].shape = len(names)
            read = TokenReader(backend.get_vocab(with_added_tokens=False), settings["model_max_length"])
            return cls(SimpleNamespace(**config), state, read, backend.id_to_token)
        except Exception:  # transformers opens more kinds of file, and names what is wrong with the rest
            return None

    def logits(self, texts: Texts) -> np.ndarray:
        return self.logits_and_vectors(texts)[0]

    def logits_and_vectors(self, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        """(n, C) and (n, D), for one text or more."""
        ids = map(self.read, progress("Predicting", blocks(texts, BLOCK)))
        found = [self._judge(self.features.terms(block)) for block in ids]
        logits, vectors, _ = map(np.concatenate, zip(*found, strict=True))
        return logits, np.pad(vectors, [(0, 0), (0, 1)], constant_values=1)

    def _judge(self, terms: Terms) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The logits, the vectors, and how far each text's own logits count beside the prior."""
        vectors = terms.matrix @ self.table
        logits = vectors @ self.head.T + self.bias
        if not np.isfinite(logits).all():
            raise InputError(DIVERGED)
        prior = np.array(getattr(self.config, "uninformed_logits", None) or [], np.float32)
        if len(prior) != len(self.bias):
            return logits, vectors, np.ones(len(logits))
        tokens = terms.by_place[:, 0]
        share_of_usual = np.add.reduceat(tokens > 0, terms.starts[:-1], dtype=np.float32) / self.config.short_tokens
        has_known = np.logical_or.reduceat((self.features.weights > 0)[tokens], terms.starts[:-1])
        evidence = np.sqrt(share_of_usual.clip(max=1)) * has_known
        return evidence[:, None] * logits + (1 - evidence[:, None]) * prior, vectors, evidence

    def explain(self, texts: Texts, label: int | None, top: int | None = 10) -> Words:
        """As `models.explain`."""
        explained = []
        for block in blocks(texts, BLOCK):
            ids = self.read(block)
            terms = self.features.terms(ids)
            logits, _, evidence = self._judge(terms)
            outputs = Outputs.of(logits, self.config)
            head = self.head
            if outputs.task == SINGLE_LABEL:
                head = head - (head.sum(0) - head) / (len(head) - 1)
            directions = evidence[:, None] * head[outputs.best if label is None else label]
            by_text = np.split(terms.by_place, terms.starts[1:-1])
            for tokens, found, row, direction in zip(ids.to_pylist(), by_text, terms.matrix, directions, strict=True):
                shares = row.toarray()[0, found] / np.bincount(found.ravel())[found]
                weights, paired = (shares * (self.table[found] @ direction)).T
                paired[2:] /= 2  # the first word's pair is with the start token
                weights += paired
                weights[1:-1] += paired[2:]
                words = _by_word(list(map(self.spell, tokens)), weights.tolist())
                words.sort(key=lambda word: -abs(word[1]) if outputs.task == REGRESSION else -word[1])
                explained.append(words[:top])
        return explained


def _by_word(tokens: list[str], weights: list[float]) -> list[tuple[str, float]]:
    """Join the pieces of a word, and add up its occurrences."""
    totals: dict[str, float] = defaultdict(float)
    rest = ""
    pending = 0.0
    for token, weight in zip(reversed(tokens), reversed(weights), strict=True):
        rest = token.removeprefix(INSIDE) + rest
        pending += weight
        if not token.startswith(INSIDE):
            totals[rest] += pending
            rest = ""
            pending = 0.0
    return [(word, weight) for word, weight in totals.items() if weight or word not in RESERVED]
