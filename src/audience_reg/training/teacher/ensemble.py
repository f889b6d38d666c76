"""One fit of the teacher: test each view of the audience, then stack base learners on the text and the views that pass.

The numbers here were chosen on development folds of the public corpora.
"""

import zlib
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import softmax

from audience_reg.data.audience_data import USER_IDS, USER_VECTORS
from audience_reg.linalg import matmul
from audience_reg.parallel import single_threaded_blas
from audience_reg.training.teacher.inputs import TEXT, TEXT_VECTORS, Articles
from audience_reg.training.teacher.learners import Folds, propagate, retrain, ridge, sparse_ridge
from audience_reg.training.teacher.likelihoods import Likelihood
from audience_reg.training.teacher.neighbours import normalised
from audience_reg.training.teacher.views import View, audience_views, dense_view, text_view

# The permutation test of a view
PERMUTATIONS = 300
CONFIRMING_LOSSES = 60  # shuffles that may do as well, where the labels only have to confirm the text's guesses
CLEAR_AFTER = 20  # after so many shuffles,
CLEAR_DEVIATIONS = 25  # a result so far above them ends the test, since the rest cannot come near
SVD_LINK_GAIN = 4  # the weight of the SVD view's similarities among labelled articles, beside 1 for direct links
MAX_TESTED_LABELS = 500

# Priors on the learners' weights in the stack. Each is one way that a corpus can be.
TEXT_PRIOR = (0.2, 0.3, 0.5)  # only the text tells: its ridge, its propagation, its retraining
AUDIENCE_PRIOR = (0.15, 0.3, 0.55)  # one view of the audience tells: the text, that view's ridge, its retraining
ONE_GRAPH_PRIOR = (0.2, 0.8)  # one of several audience graphs tells: the text, propagation on both together
JOINT_PRIORS = ((0.8, 0.2), (0.2, 0.8))  # text and audience tell together: propagation, retraining
WEIGHT_SPREAD = 0.15  # prior standard deviation of a learner's weight: 30 labels barely move it, 500 decide it
LOG_SCALE_BOUNDS = (-5, 3)
MAX_WEIGHING_LABELS = 5000

JOINT_PROPAGATION_GAIN = 3  # where text and audience are retrained together: the weight of propagation in the start,
AUDIENCE_LINK_GAIN = 3  # and that of the audience's own links in the vote


class Judgement(NamedTuple):
    """What the teacher found. After a test of the audiences alone, it has no weights and no logits.

    Attributes:
        informative_views: The views of the audience that beat chance.
        view_weights: Each view's share of the decision.
        audience_graph: Links articles that the same users shared.
        logits: (n, C). A labelled article's come from learners that did not see its label, but weights that did.
        cross_fitted: Gives the logits by weights that did not see it either, which takes more fits.
    """

    informative_views: list[str]
    view_weights: dict[str, float]
    audience_graph: csr_matrix | None = None
    logits: np.ndarray | None = None
    cross_fitted: Callable[[], np.ndarray] | None = None


def judge_whole(articles: Articles, seed: int, only_test: bool) -> Judgement:
    """Judge articles that are all in memory together."""
    with single_threaded_blas(len(articles)):
        likelihood = articles.likelihood
        views = audience_views(articles.audiences)
        graph = views[USER_IDS].graph if USER_IDS in views else None
        beliefs = likelihood.values
        if not only_test or (views and not likelihood.known.all()):  # else the test needs no guesses from the text
            ensemble = Ensemble(articles, random_stream(seed, "folds"))
            beliefs = likelihood.beliefs(ensemble.logits)
        informative = [name for name in views if _is_informative(name, views[name], beliefs, likelihood.known, seed)]
        if only_test:
            return Judgement(informative, {}, graph)
        if informative:
            ensemble.add_audience({name: views[name] for name in informative})
        return Judgement(informative, ensemble.view_weights(list(views)), graph, ensemble.logits, ensemble.cross_fitted)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each purpose, so that adding a view changes nothing about the others."""
    return np.random.default_rng([seed, zlib.crc32(str(purpose).encode())])


def _is_informative(name: str, view: View, beliefs: np.ndarray, known: np.ndarray, seed: int) -> bool:
    """Whether `view` links like with like more than it does under any of many shuffles of the articles.

    `beliefs` (n, C) are the labels, and the text's guesses where none is `known`. They cover every article, so the
    first test is strong when labels are few. The second uses labels alone, for corpora whose text gives no hint.
    Links by topic alone pass the first. A follow graph's communities are often no more, so labels must confirm those.
    """
    rng = random_stream(seed, name)
    graph = view.graph + view.svd_view.graph if view.svd_view else view.graph
    suggested = _beats_shuffles(graph, beliefs, rng)
    if suggested and name != USER_VECTORS:
        return True

    rows = rng.permutation(np.flatnonzero(known))[:MAX_TESTED_LABELS]
    graph = graph[rows]
    indirect = sparse.triu(graph @ graph.T, 1, format="csr")  # few labelled pairs have a direct link
    links = normalised(graph[:, rows]) + normalised(indirect)
    if view.svd_view:  # this compares every labelled pair, however far apart
        vectors = view.svd_view.features[rows]
        links += SVD_LINK_GAIN * normalised(sparse.triu(vectors @ vectors.T, 1, format="csr"))
    return _beats_shuffles(links, beliefs[rows], rng, CONFIRMING_LOSSES if suggested else 0)


def _beats_shuffles(graph: csr_matrix, beliefs: np.ndarray, rng: np.random.Generator, losses: int = 0) -> bool:
    """Whether linked articles agree more than under all but `losses` of the shuffles."""
    centred = (beliefs - beliefs.mean(0)).astype(np.float32)
    shuffles_at_once = np.clip(2**24 // centred.size, 1, CLEAR_AFTER)

    def agreement(values: np.ndarray) -> np.ndarray:
        """(n, shuffles, C) -> (shuffles,)."""
        return (values * matmul(graph, values)).sum(0, dtype=np.float64).sum(1)

    observed = agreement(centred[:, None])[0] - 1e-6 * centred.var(0).sum() - 1e-12  # a tie is no evidence
    shuffled = np.zeros(0)
    while len(shuffled) < PERMUTATIONS:
        orders = np.stack([rng.permutation(len(centred)) for _ in range(shuffles_at_once)], axis=1)
        shuffled = np.append(shuffled, agreement(centred[orders]))
        if (shuffled >= observed).sum() > losses:
            return False
        # With few articles, a shuffle's agreement can take a few values only, and its spread says little.
        spread_is_known = len(shuffled) >= CLEAR_AFTER and len(centred) > MAX_TESTED_LABELS
        if spread_is_known and observed > shuffled.mean() + CLEAR_DEVIATIONS * shuffled.std():
            break
    return True


class Ensemble:
    """Base learners, and several priors on their weights. `logits` (n, C) is their sum, with weights from the labels.

    Each prior is one way that a corpus can be: only the words tell, or the pretrained vectors too, or the audience
    alone, or audience and text together. A few labels can choose among these, though not set every weight.
    """

    def __init__(self, articles: Articles, rng: np.random.Generator) -> None:
        self._folds = folds = Folds(articles.likelihood, articles.copies, rng)
        self._scores: list[np.ndarray] = []  # (n, C) for each learner
        self._views: list[list[str]] = []  # what each learner reads
        self._priors: list[np.ndarray] = []  # a weight for each learner that there was at the time
        # Each way to read the text, by words or with a pretrained model: its views, graph, vectors and ridge's scores.
        self._readings: list[tuple[list[str], csr_matrix, list[np.ndarray], np.ndarray]] = []

        text = text_view(articles.texts)
        assert text.svd_view
        graph = normalised(text.graph + text.svd_view.graph)
        vectors = text.svd_view.features
        self._add_reading([TEXT], graph, [vectors], sparse_ridge(text.features, folds))
        if articles.text_vectors is not None:
            pretrained = dense_view(articles.text_vectors)
            graph = normalised(graph + pretrained.graph)
            linear = ridge(pretrained.features, folds)
            self._add_reading([TEXT, TEXT_VECTORS], graph, [vectors, pretrained.features], linear)
        self._stack()

    def _add_reading(self, names: list[str], graph: csr_matrix, vectors: list[np.ndarray], linear: np.ndarray) -> None:
        ridged = ridge(vectors[-1], self._folds)
        propagated = propagate(graph, self._folds)
        retrained = retrain(propagated + ridged, np.hstack(vectors), None, self._folds)
        self._blend(
            TEXT_PRIOR, self._add(names[-1:], linear), self._add(names, propagated), self._add(names, retrained)
        )
        self._readings.append((names, graph, vectors, ridged))

    def add_audience(self, views: dict[str, View]) -> None:
        """Add learners for these views of the audience, alone and together with each way to read the text."""
        folds = self._folds
        words = self._priors[0]
        vectors = []
        ridged = []
        for name, view in views.items():
            dense: View | None = view
            if sparse.issparse(view.features):
                self._add([name], sparse_ridge(view.features, folds))
                dense = view.svd_view
            if dense:
                scores = ridge(dense.features, folds)
                retrained = retrain(scores.copy(), dense.features, dense.graph, folds)
                self._blend(AUDIENCE_PRIOR, words, self._add([name], scores), self._add([name], retrained))
                vectors.append(dense.features)
                ridged.append(scores)
            if len(views) > 1:  # one of them may follow only the topic, so each also gets a say of its own
                scores = propagate(_joint_graph(self._readings[0][1], view.graph), folds)
                self._blend(ONE_GRAPH_PRIOR, words, self._add([TEXT, name], scores))

        # On one graph a label can reach a retelling of its story through the text, then go on through the users.
        graph = normalised(sum(view.graph for view in views.values()))
        for text_names, text_graph, text_vectors, text_ridged in self._readings:
            joint = _joint_graph(text_graph, graph)
            scores = propagate(joint, folds)
            start = JOINT_PROPAGATION_GAIN * scores + text_ridged + sum(ridged)
            retrained = retrain(start, np.hstack(text_vectors + vectors), joint + AUDIENCE_LINK_GAIN * graph, folds)
            learners = [self._add([*text_names, *views], found) for found in (scores, retrained)]
            for shares in JOINT_PRIORS:
                self._blend(shares, *learners)
        self._stack()

    def view_weights(self, of_audience: list[str]) -> dict[str, float]:
        """Each view's share of the decision. The views that a learner reads divide its weight equally."""
        weights = self._weights if self._weights.any() else np.ones(1)
        found = dict.fromkeys(self._readings[-1][0] + of_audience, 0.0)
        for share, names in zip(weights / weights.sum(), self._views, strict=False):
            for name in names:
                found[name] += float(share / len(names))
        return found

    def _add(self, names: list[str], scores: np.ndarray) -> np.ndarray:
        """Add a learner of these views. Returns the weights under which it alone decides."""
        self._scores.append(self._folds.out_of_fold(scores) if scores.ndim == 3 else scores)
        self._views.append(names)
        return np.eye(len(self._views))[-1]

    def _blend(self, shares: tuple[float, ...], *weights: np.ndarray) -> None:
        """Add the prior that mixes these weights."""
        self._priors.append(_columns(*weights) @ shares)

    def _stack(self) -> None:
        folds = self._folds
        scores = np.stack(self._scores, axis=2)
        if folds.covers_every_class:
            scores -= scores[folds.held_out].mean(0)  # the offset describes the labelled articles, not always the rest
        priors = _columns(*self._priors).T
        self._weights = _fit_weights(scores[folds.held_out], folds.held_out, folds.likelihood, priors)
        self.logits = scores @ self._weights + folds.likelihood.offset
        self.cross_fitted = partial(_cross_fitted, self.logits, scores[folds.known], folds, priors)


def _columns(*vectors: np.ndarray) -> np.ndarray:
    """Side by side, with zeros below the shorter ones."""
    return np.array(list(zip_longest(*vectors, fillvalue=0.0)))


def _joint_graph(first: csr_matrix, second: csr_matrix) -> csr_matrix:
    """A third of the weight for each graph's links, and a third for the links on which both agree."""
    return first + (second + normalised(first.multiply(second).sqrt()))


def _cross_fitted(logits: np.ndarray, scores: np.ndarray, folds: Folds, priors: np.ndarray) -> np.ndarray:
    """`logits`, with those of the labelled articles, whose `scores` these are, by weights from the other folds.

    Weights fitted on all would favour whichever learner happens to agree with a wrong label.
    """
    logits = logits.copy()
    fold_of = folds.fit_of[folds.known]
    counted = np.isin(folds.known, folds.held_out)
    for fold in np.unique(fold_of):
        inside = fold_of == fold
        others = counted & ~inside
        weights = _fit_weights(scores[others], folds.known[others], folds.likelihood, priors)
        logits[folds.known[inside]] = scores[inside] @ weights + folds.likelihood.offset
    return logits


def _fit_weights(scores: np.ndarray, rows: np.ndarray, likelihood: Likelihood, priors: np.ndarray) -> np.ndarray:
    """A weight of 0 or more for each learner, such that `scores @ weights + likelihood.offset` are calibrated logits.

    `scores` (len(rows), C, learners) are cross-fitted. Each row of `priors` is a hypothesis on the weights before any
    label is seen. The labels of `rows` refine each one, and the results are averaged by how well they explain them.
    """
    scores = scores[:MAX_WEIGHING_LABELS].astype(np.float64)
    values = likelihood.values[rows[:MAX_WEIGHING_LABELS]]

    def cost(point: np.ndarray, prior: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log posterior and its gradient, at the log of a common scale and then the weights."""
        scale = np.exp(point[0])
        weights = point[1:]
        loss, gradient = likelihood.loss(scale * (scores @ weights) + likelihood.offset, values)
        slope = scale * np.tensordot(gradient, scores, 2)
        scale_excess = point[0] - likelihood.log_scale
        pull = (weights - prior) / WEIGHT_SPREAD**2
        penalty = (scale_excess**2 + pull @ (weights - prior)) / 2
        return loss + penalty, np.append(slope @ weights + scale_excess, slope + pull)

    bounds = [LOG_SCALE_BOUNDS] + [(0, None)] * priors.shape[1]
    fits = [minimize(cost, np.append(likelihood.log_scale, prior), prior, jac=True, bounds=bounds) for prior in priors]
    return softmax([-fit.fun for fit in fits]) @ [np.exp(fit.x[0]) * fit.x[1:] for fit in fits]
