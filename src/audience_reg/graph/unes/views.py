"""The UNES classifier's views of an article: its sharers' vectors, their history, and the text's words and characters.

Each view gives *evidence*: a score per class, which is 0 where it says nothing. *Targets* are (articles, classes), and
labels are class numbers. A *layer* is (features + 1, classes): the weights, and the bias in the last row. Here the
views are fitted, and tried on articles that they did not learn from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

from audience_reg.data.labels import SINGLE_LABEL, Task
from audience_reg.data.user_records import pooled, user_records
from audience_reg.errors import InputError
from audience_reg.graph.methods.networks import Tensors
from audience_reg.graph.sparse import degrees
from audience_reg.graph.unes.calibration import STAGES, WHOLE, Trials, calibrate, stage_of
from audience_reg.linalg import compact, has_vector

ENOUGH_TRIED_LABELS = 2000  # then the remaining folds are skipped
VECTOR_PENALTIES = (0.3, 1, 3, 10, 100)  # the choices for C in the paper's logistic regression
TEXT_PENALTY = 3
Pool = Callable[[csr_array, np.ndarray], np.ndarray]  # audiences, and their users' vectors -> a vector for each
Teacher = Callable[[np.ndarray], Any]  # class numbers (n,), -1 where unknown -> probabilities (n, classes)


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
    if history is not None:
        evidence["history"] = pooled(audiences @ history, audiences @ history.any(axis=1, keepdims=True))
    return evidence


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
        self.task = Task(SINGLE_LABEL, self.labels.max() + 1)
        self.names = ["vectors", *["history"] * self.history, *self.texts]
        parts = []
        folds = self.folds[self.rows]
        for fold in np.unique(folds):
            users, audiences = compact(self.audiences[self.rows[folds == fold]])
            parts.append(self.pool(audiences, self.vectors_for(fold, users)))
        vectors = np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]
        # The penalties are for inputs of length 1, and a sum can be thousands long.
        self.scale = np.sqrt(np.square(vectors).sum(axis=1).mean()) or 1.0
        self.inputs = {"vectors": vectors / self.scale, **self.texts}

    def fit_plain(self) -> tuple[Tensors, np.ndarray]:
        """Logistic layers, as in the paper, and equal weights for the views."""
        labels = self.labels[self.rows]
        folds = self.folds[self.rows]
        targets = self.task.targets(labels)
        bias = np.log(targets.mean(axis=0))
        vectors = self.inputs["vectors"]

        def loss_out_of_fold(c: float) -> float:
            logits = np.empty_like(targets)
            for fold in np.unique(folds):
                held = folds == fold
                layer = _fit_logistic(vectors[~held], targets[~held], c)
                logits[held] = vectors[held] @ layer[:-1] + layer[-1] + bias
            return self.task.loss(logits, targets)[0]

        best = min(VECTOR_PENALTIES, key=loss_out_of_fold)
        layers = [_fit_logistic(x, targets, best if x is vectors else TEXT_PENALTY) for x in self.inputs.values()]
        tensors = self._tensors(layers, self.task.targets(self.labels))
        return tensors | {"bias": bias}, np.full(len(self.names), 1 / len(self.names))

    def fit_calibrated(self, teacher: Teacher | None) -> tuple[Tensors, np.ndarray]:
        """Ridge layers with each stage's weights, and the views' weights for whole audiences."""
        targets = self._targets(self.labels, teacher)
        trials = Trials(*map(np.concatenate, zip(*self._trials(teacher), strict=True)))
        reads_text = np.isin(self.names, list(self.texts))
        overall, weights, bias = calibrate(trials, reads_text, targets.sum(axis=0) / targets.sum())
        return self._ridge(targets) | {"stages.weights": weights, "stages.bias": bias}, overall

    def _targets(self, labels: np.ndarray, teacher: Teacher | None) -> np.ndarray:
        """Each article's label, or else what the teacher makes of it from `labels`. A row of zeros teaches nothing."""
        targets = self.task.targets(self.labels)
        if teacher is None:
            return targets
        judged = np.asarray(teacher(labels.copy()), np.float64)
        if judged.shape != targets.shape or not np.isfinite(judged).all() or (judged < 0).any():
            raise InputError(
                f"`teacher` must return probabilities of the shape {targets.shape}: a row for each article, and a "
                f"column for each class. It gave the shape {judged.shape}, or a number that is negative or not finite."
            )
        return np.where(self.labels[:, None] >= 0, targets, normalize(judged, "l1"))

    def _tensors(self, layers: list[np.ndarray], targets: np.ndarray) -> Tensors:
        tensors = {}
        for view, layer in zip(self.inputs, layers, strict=True):
            tensors[f"{view}.weight"] = layer[:-1]
            tensors[f"{view}.bias"] = layer[-1]
        tensors["vectors.weight"] /= self.scale
        if self.history:
            taught = targets.any(axis=1, keepdims=True)
            surprise = targets - taught * (targets.sum(axis=0) / taught.sum())
            tensors["history"] = user_records(self.audiences, surprise, taught)
        return tensors

    def _ridge(self, targets: np.ndarray) -> Tensors:
        taught = np.flatnonzero(targets[self.rows].any(axis=1))
        return self._tensors([_fit_ridge(x[taught], targets[self.rows[taught]]) for x in self.inputs.values()], targets)

    def _trials(self, teacher: Teacher | None) -> Iterator[Trials]:
        """For each fold, trials of whole audiences, and of each stage that its articles reach.

        The teacher is asked again without the fold's labels. Otherwise they would reach the views through the
        neighbours that it judged by them, and the views would seem better than they are.
        """
        tried = 0
        labelled = self.labels >= 0
        for fold in np.unique(self.folds):
            inside = self.folds == fold
            hidden = inside & labelled & np.isin(self.labels, self.labels[~inside])  # no class may vanish
            targets = self._targets(np.where(hidden, -1, self.labels), teacher)
            held = hidden | (inside & ~labelled & targets.any(axis=1))
            tensors = self._ridge(targets * ~held[:, None])

            places = np.flatnonzero(held[self.rows])
            rows = self.rows[places]
            users, audiences = compact(self.audiences[rows])
            vectors = self.vectors_for(fold, users)
            history = tensors["history"][users] if self.history else None
            known = is_known(vectors, history)
            text = {view: dense_evidence(tensors, view, x[places]) for view, x in self.texts.items()}
            for stage in range(WHOLE, STAGES):
                cut = first_sharers(audiences, known, 2**stage - 1) if 0 <= stage < STAGES - 1 else audiences
                found = audience_evidence(tensors, self.pool, cut, vectors, history) | text
                evidence = np.stack(list(found.values()), axis=1)
                if stage == 0:
                    evidence[:, : -len(text) or None] = 0
                trials = Trials(np.full(len(rows), stage), evidence, targets[rows], labelled[rows])
                yield trials.take((stage_of(cut @ known, STAGES) == stage) | (stage == WHOLE))
            tried += hidden.sum()
            if tried >= ENOUGH_TRIED_LABELS:
                return


def first_sharers(audiences: csr_array, counted: np.ndarray, most: float) -> csr_array:
    """Each audience while it had `most` of the `counted` users. Rows must still list users in the order of sharing."""
    so_far = np.concatenate([[0], np.cumsum(counted[audiences.indices])])
    early = so_far[1:] - np.repeat(so_far[audiences.indptr[:-1]], degrees(audiences)) <= most
    cut = audiences.copy()
    cut.data *= early
    cut.eliminate_zeros()
    return cut


def _fit_ridge(x: Any, targets: np.ndarray) -> np.ndarray:
    """Least squares, for rows of about length 1. It takes soft targets, and a tenth of logistic regression's time."""
    # Targets sum to 1, so the last class follows from the others. The factor puts evidence near the scale of log-odds.
    scaled = 2 * targets.shape[1] * (targets - targets.mean(axis=0))[:, :-1]
    layer = layer_of(Ridge(1.0 if issparse(x) else 3.0, tol=0.01).fit(x, scaled))
    return np.column_stack([layer, -layer.sum(axis=1)])


def _fit_logistic(x: Any, targets: np.ndarray, c: float) -> np.ndarray:
    """Its evidence is log-odds, less those of the class frequencies. There is none for a class without a label."""
    layer = np.zeros((x.shape[1] + 1, targets.shape[1]))
    seen = targets.any(axis=0)
    if seen.sum() > 1:
        both = [-0.5, 0.5] if seen.sum() == 2 else 1  # two classes come as one column
        layer[:, seen] = layer_of(LogisticRegression(C=c, max_iter=1000).fit(x, targets.argmax(axis=1))) * both
        bias = layer[-1, seen] - np.log(targets.sum(axis=0)[seen])
        layer[-1, seen] = bias - bias.mean()
    return layer


def layer_of(model: Any) -> np.ndarray:
    """The layer of a fitted linear model of scikit-learn."""
    return np.vstack([np.atleast_2d(model.coef_).T, model.intercept_])
