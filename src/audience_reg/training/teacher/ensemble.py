"""A stacked ensemble: which base learners read which views, and how far each is trusted before the labels are seen."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.evidence import fit_weights, logits_across_folds
from audience_reg.training.teacher.learners import Folds, propagate, retrain, ridge, sparse_ridge
from audience_reg.training.teacher.neighbours import normalised
from audience_reg.training.teacher.views import View, joint_graph

TEXT = "text"
TEXT_VECTORS = "text_vectors"
Prior = dict[int, float]  # a weight for some of the learners, by their number


@dataclass(frozen=True)
class _TextModel:
    """One way to read the text: by its words, or with a pretrained model's help."""

    views: tuple[str, ...]
    graph: csr_matrix
    vectors: list[np.ndarray]
    ridge_scores: np.ndarray
    prior: Prior


class Ensemble:
    """Base learners, and several priors on their weights. `logits` (n, C) is their sum, with weights from the labels.

    Each prior is one way that a corpus can be: only the words tell, or the pretrained vectors too, or the audience
    alone, or audience and text together. A few labels can choose among these, though not set every weight.
    `labelled_logits()` scores `folds.known` with weights that have not seen their labels either.
    """

    def __init__(self, folds: Folds, text: View, pretrained: View | None) -> None:
        assert text.svd_view
        self._folds = folds
        self._scores: list[np.ndarray] = []  # (n, C) for each learner
        self._views: list[tuple[str, ...]] = []  # what each learner reads

        linear = self._add((TEXT,), sparse_ridge(text.features, folds))
        graph = normalised(text.graph + text.svd_view.graph)
        vectors = [text.svd_view.features]
        self._text_models = [self._add_text_model((TEXT,), graph, vectors, linear)]
        if pretrained:
            linear = self._add((TEXT_VECTORS,), ridge(pretrained.features, folds))
            graph = normalised(graph + pretrained.graph)
            vectors = [*vectors, pretrained.features]
            self._text_models.append(self._add_text_model((TEXT, TEXT_VECTORS), graph, vectors, linear))
        self._priors = [model.prior for model in self._text_models]
        self._stack()

    def add_audience(self, views: dict[str, View]) -> None:
        """Add learners for these views of the audience, alone and together with each way to read the text."""
        if not views:
            return
        vectors = []
        ridge_scores = []
        for name, view in views.items():
            dense = self._add_sparse_learner(name, view)
            if dense:
                vectors.append(dense.features)
                ridge_scores.append(self._add_dense_learners(name, dense))

        graphs = [view.graph for view in views.values()]
        if len(views) > 1:  # one of them may follow only the topic, so each also gets a say of its own
            for name, view in views.items():
                self._add_single_graph(name, view.graph)
        graph = graphs[0] if len(graphs) == 1 else normalised(sum(graphs))
        for text_model in self._text_models:
            self._add_joint_learners(text_model, tuple(views), graph, vectors, ridge_scores)
        self._stack()

    def view_weights(self, names: list[str]) -> dict[str, float]:
        """Each view's share of the decision. The views that a learner reads divide its weight equally."""
        total = self._weights.sum()
        shares = self._weights / total if total else np.eye(len(self._weights))[0]
        return {name: float(shares @ [(name in views) / len(views) for views in self._views]) for name in names}

    def _add_text_model(
        self, views: tuple[str, ...], graph: csr_matrix, vectors: list[np.ndarray], linear: Prior
    ) -> _TextModel:
        ridge_scores = ridge(vectors[-1], self._folds)
        propagated_scores = propagate(graph, self._folds)
        propagated = self._add(views, propagated_scores)
        retrained = self._add(views, retrain(propagated_scores + ridge_scores, np.hstack(vectors), None, self._folds))
        prior = _blend(tuning.TEXT_PRIOR, [linear, propagated, retrained])
        return _TextModel(views, graph, vectors, ridge_scores, prior)

    def _add_sparse_learner(self, name: str, view: View) -> View | None:
        """Add a ridge on the view if it is sparse. Returns its dense form, if it has one."""
        if not sparse.issparse(view.features):
            return view
        self._add((name,), sparse_ridge(view.features, self._folds))
        return view.svd_view

    def _add_dense_learners(self, name: str, view: View) -> np.ndarray:
        """Add the learners that read nothing but this view's vectors. Returns the ridge's scores."""
        scores = ridge(view.features, self._folds)
        linear = self._add((name,), scores)
        retrained = self._add((name,), retrain(scores.copy(), view.features, view.graph, self._folds))
        self._priors.append(_blend(tuning.AUDIENCE_PRIOR, [self._text_models[0].prior, linear, retrained]))
        return scores

    def _add_single_graph(self, name: str, graph: csr_matrix) -> None:
        words = self._text_models[0]
        propagated = self._add((TEXT, name), propagate(joint_graph(words.graph, graph), self._folds))
        self._priors.append(_blend(tuning.ONE_GRAPH_PRIOR, [words.prior, propagated]))

    def _add_joint_learners(
        self,
        text: _TextModel,
        names: tuple[str, ...],
        graph: csr_matrix,
        vectors: list[np.ndarray],
        ridge_scores: list[np.ndarray],
    ) -> None:
        """On one graph a label can reach a retelling of its story through the text, then go on through the users."""
        views = (*text.views, *names)
        joint = joint_graph(text.graph, graph)
        scores = propagate(joint, self._folds)
        start = tuning.JOINT_PROPAGATION_GAIN * scores + text.ridge_scores + sum(ridge_scores)
        joint = joint + tuning.AUDIENCE_LINK_GAIN * graph
        propagated = self._add(views, scores)
        retrained = self._add(views, retrain(start, np.hstack(text.vectors + vectors), joint, self._folds))
        self._priors += [_blend(shares, [propagated, retrained]) for shares in tuning.JOINT_PRIORS]

    def _add(self, views: tuple[str, ...], scores: np.ndarray) -> Prior:
        """Add a learner of these views. Returns the prior that it alone decides."""
        self._scores.append(self._folds.out_of_fold(scores) if scores.ndim == 3 else scores)
        self._views.append(views)
        return {len(self._scores) - 1: 1.0}

    def _stack(self) -> None:
        folds = self._folds
        likelihood = folds.likelihood
        scores = np.stack(self._scores, axis=2)
        if folds.covers_every_class:
            scores -= scores[folds.held_out].mean(0)  # the offset describes the labelled articles, not always the rest
        learners = range(len(self._scores))
        priors = np.array([[prior.get(learner, 0.0) for learner in learners] for prior in self._priors])

        self._weights = fit_weights(scores[folds.held_out], likelihood.values[folds.held_out], likelihood, priors)
        self.logits = scores @ self._weights + likelihood.offset
        self.labelled_logits = partial(
            logits_across_folds,
            scores=scores[folds.known],
            values=likelihood.values[folds.known],
            folds=folds.fit_of[folds.known],
            counted=np.isin(folds.known, folds.held_out),
            likelihood=likelihood,
            priors=priors,
        )


def _blend(shares: tuple[float, ...], priors: list[Prior]) -> Prior:
    blended: Prior = {}
    for share, prior in zip(shares, priors, strict=True):
        for learner, weight in prior.items():
            blended[learner] = blended.get(learner, 0.0) + share * weight
    return blended
