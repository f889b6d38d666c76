"""The UNES classifier's views of an article: its sharers' vectors, their history, and the text's words and characters.

Here they are fitted, and tried on articles that they did not learn from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from audience_reg.features import CHARACTERS, WORDS
from audience_reg.graph.audiences import compact, first_sharers
from audience_reg.graph.methods.networks import Tensors
from audience_reg.graph.unes import linear
from audience_reg.graph.unes.calibration import STAGES, Trial, calibrate, most_known, stage_of
from audience_reg.graph.unes.labels import Teacher, targets_of
from audience_reg.masking import Masks, mask

ENOUGH_TRIED_LABELS = 2000  # then the remaining folds are skipped
Pool = Callable[[csr_array, np.ndarray], np.ndarray]  # audiences, and their users' vectors -> a vector for each


def _headline(text: str) -> str:
    """Character n-grams are costly, so they read only the start of a text, where the title is."""
    return text[:300].lower()


# Saved classifiers rely on these. `read_texts` has masked the texts already.
TEXT_VIEWS: dict[str, dict[str, Any]] = {
    "words": {**WORDS, "masks": ()},
    "characters": {**CHARACTERS, "preprocessor": _headline, "masks": ()},
}
VERSION_1_TOKENS = {"words": r"\w+|[^\w\s]", "characters": None}


def read_texts(texts: Any, rows: np.ndarray, characters: int | None, masks: Masks) -> list[str]:
    """The start of these rows of a list, or of an Arrow, NumPy or pandas column.

    They are masked before they are cut, since no mask would know half an address.
    """
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        chosen = texts.take(rows).to_pylist()
    else:
        chosen = texts.iloc[rows] if hasattr(texts, "iloc") else (texts[row] for row in rows.tolist())
    return ["" if pd.isna(text) else mask(str(text), masks).strip()[:characters] for text in chosen]


def has_vector(vectors: np.ndarray) -> np.ndarray:
    return (vectors != -1).any(axis=1)


def is_known(vectors: np.ndarray, history: np.ndarray | None) -> np.ndarray:
    """Which users some view knows. The others are strangers."""
    return has_vector(vectors) if history is None else has_vector(vectors) | history.any(axis=1)


def dense_evidence(tensors: Tensors, view: str, x: Any) -> np.ndarray:
    return x @ tensors[f"{view}.weight"] + tensors[f"{view}.bias"]


def audience_evidence(
    tensors: Tensors, pool: Pool, audiences: csr_array, vectors: np.ndarray, history: np.ndarray | None
) -> dict[str, np.ndarray]:
    """`vectors` and `history` have a row for each column of `audiences`."""
    evidence = {"vectors": dense_evidence(tensors, "vectors", pool(audiences, vectors))}
    return evidence if history is None else evidence | {"history": linear.history_evidence(audiences, history)}


@dataclass
class Views:
    """The training articles. History learns from all of them, and the dense layers from `rows`."""

    audiences: csr_array
    labels: np.ndarray
    folds: np.ndarray
    rows: np.ndarray
    texts: dict[str, Any]  # each text view's features of `rows`
    vectors_for: Callable[[int, np.ndarray], np.ndarray]  # users' vectors, as the articles of one fold may see them
    pool: Pool
    history: bool

    def __post_init__(self) -> None:
        self.classes = self.labels.max() + 1
        self.names = ["vectors", *["history"] * self.history, *self.texts]
        parts = []
        folds = self.folds[self.rows]
        for fold in np.unique(folds):
            users, audiences = compact(self.audiences[self.rows[folds == fold]])
            parts.append(self.pool(audiences, self.vectors_for(fold, users)))
        pooled = np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]
        # The penalties are for inputs of length 1, and a sum can be thousands long.
        self.scale = np.sqrt(np.square(pooled).sum(axis=1).mean()) or 1.0
        self.inputs = {"vectors": pooled / self.scale, **self.texts}

    def fit_plain(self) -> tuple[Tensors, np.ndarray]:
        """Logistic layers, as in the paper, and equal weights for the views."""
        labels = self.labels[self.rows]
        folds = self.folds[self.rows]

        def layer(view: str, x: Any) -> linear.Dense:
            choices = (0.3, 1, 3, 10, 100) if view == "vectors" else (3,)
            return linear.choose_logistic(x, labels, self.classes, folds, choices)

        tensors = self._tensors(layer, targets_of(self.labels, self.classes, None))
        return tensors | {"bias": linear.log_prior(labels, self.classes)}, np.full(len(self.names), 1 / len(self.names))

    def fit_calibrated(self, teacher: Teacher | None) -> tuple[Tensors, np.ndarray]:
        """Ridge layers with each stage's weights, and the views' weights for whole audiences."""
        targets = targets_of(self.labels, self.classes, teacher)
        whole: list[Trial] = []
        by_stage: list[list[Trial]] = [[] for _ in range(STAGES)]
        for stage, trial in self._trials(teacher):
            (whole if stage is None else by_stage[stage]).append(trial)
        reads_text = np.isin(self.names, list(self.texts))
        overall, weights, bias = calibrate(whole, by_stage, reads_text, targets.sum(axis=0) / targets.sum())
        return self._ridge(targets) | {"stages.weights": weights, "stages.bias": bias}, overall

    def _tensors(self, layer: Callable[[str, Any], linear.Dense], targets: np.ndarray) -> Tensors:
        tensors = {"history": linear.fit_history(self.audiences, targets)} if self.history else {}
        for view, x in self.inputs.items():
            tensors[f"{view}.weight"], tensors[f"{view}.bias"] = layer(view, x)
        tensors["vectors.weight"] /= self.scale
        return tensors

    def _ridge(self, targets: np.ndarray) -> Tensors:
        taught = np.flatnonzero(targets[self.rows].any(axis=1))
        return self._tensors(lambda _, x: linear.fit_ridge(x[taught], targets[self.rows[taught]]), targets)

    def _trials(self, teacher: Teacher | None) -> Iterator[tuple[int | None, Trial]]:
        """For each fold, a trial of whole audiences (None) and one for each stage that its articles reach.

        The teacher is asked again without the fold's labels. Otherwise they would reach the views through the
        neighbours that it judged by them, and the views would seem better than they are.
        """
        tried = 0
        for fold in np.unique(self.folds):
            inside = self.folds == fold
            hidden = inside & (self.labels >= 0) & np.isin(self.labels, self.labels[~inside])  # no class may vanish
            targets = targets_of(np.where(hidden, -1, self.labels), self.classes, teacher)
            targets[hidden] = np.eye(self.classes)[self.labels[hidden]]
            held = hidden | (inside & (self.labels < 0) & targets.any(axis=1))
            if held[self.rows].any():
                yield from self._try(fold, held[self.rows], self._ridge(targets * ~held[:, None]), targets)
            if (tried := tried + hidden.sum()) >= ENOUGH_TRIED_LABELS:
                return

    def _try(
        self, fold: int, held: np.ndarray, tensors: Tensors, targets: np.ndarray
    ) -> Iterator[tuple[int | None, Trial]]:
        rows = self.rows[held]
        users, audiences = compact(self.audiences[rows])
        vectors = self.vectors_for(fold, users)
        history = tensors["history"][users] if self.history else None
        known = is_known(vectors, history)
        text = {view: dense_evidence(tensors, view, x[np.flatnonzero(held)]) for view, x in self.texts.items()}
        for stage in (None, *range(STAGES)):
            cut = audiences if stage is None else first_sharers(audiences, known, most_known(stage))
            found = audience_evidence(tensors, self.pool, cut, vectors, history) | text
            evidence = np.stack([found[view] for view in self.names], axis=1)
            if stage == 0:
                evidence[:, : -len(text) or None] = 0
            at = np.arange(len(rows)) if stage is None else np.flatnonzero(stage_of(cut @ known, STAGES) == stage)
            if len(at):
                yield stage, Trial(evidence[at], targets[rows[at]], self.labels[rows[at]] >= 0)
