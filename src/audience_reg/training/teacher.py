"""A teacher that labels training articles from their text and their audience."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer


class AudienceTeacher:
    """Gives each unlabelled training article class probabilities for a text-only student to learn."""

    def __init__(self, use_audience: bool = True, seed: int = 0) -> None:
        self.use_audience = use_audience
        self.seed = seed

    def fit(
        self,
        texts: Any,
        labels: Any,
        *,
        audiences: Any = None,
        user_texts: Any = None,
        user_vectors: Any = None,
        num_labels: int | None = None,
    ) -> Self:
        labels = np.asarray(labels)
        known = np.flatnonzero(labels >= 0)
        targets = np.eye(num_labels or labels.max() + 1)[labels[known]]
        views = {"text": TfidfVectorizer(sublinear_tf=True).fit_transform(texts)}
        if self.use_audience and audiences is not None:
            if hasattr(audiences, "matrix"):
                shares = sp.csr_matrix(audiences.matrix())
                views["audience"] = TfidfTransformer().fit_transform(shares)
            else:
                views["audience"] = TfidfVectorizer(analyzer=list).fit_transform(audiences)
        scores = np.zeros((len(labels), targets.shape[1]))
        for features in views.values():
            kernel = (features @ features[known].T).toarray()
            score = kernel @ np.linalg.solve(kernel[known] + np.eye(len(known)), targets - targets.mean(0))
            if (labels < 0).any():
                scores += score / (score[labels < 0].std() + 1e-9)
        self.probabilities = softmax(2 * scores, axis=1).astype(np.float32)
        self.probabilities[known] = 0
        self.view_weights = dict.fromkeys(views, 1 / len(views))
        return self


def teach(
    corpus: Any, rows: Any, labels: Any, *, use_audience: bool = True, control: str = "none", seed: int = 0
) -> AudienceTeacher:
    """Fit a teacher on `rows` of a corpus. `labels` has one entry for each of `rows`, or for each article."""
    from audience_reg.data import apply_control, select_audiences

    labels = np.asarray(labels)
    if len(labels) != len(rows):
        labels = labels[rows]
    texts = corpus.texts()
    audiences = apply_control(select_audiences(corpus, rows, size=None), control, seed) if use_audience else None
    return AudienceTeacher(use_audience, seed).fit(
        [texts[row] for row in rows], labels, audiences=audiences, num_labels=len(corpus.label_names)
    )
