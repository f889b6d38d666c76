"""One fit of the teacher: test each view of the audience, then stack base learners on the text and the views that pass.

The numbers here were chosen on development folds of the public corpora.
"""

import zlib
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.user_records import records_of_audiences
from audience_reg.linalg import matmul
from audience_reg.parallel import progress, single_threaded_blas
from audience_reg.storage.memo import memoize
from audience_reg.training.teacher.classes import description_evidence
from audience_reg.training.teacher.inputs import TEXT, TEXT_VECTORS, Articles
from audience_reg.training.teacher.learners import (
    Folds,
    graph_smoother,
    propagate,
    retrain,
    ridge,
    ridge_smoother,
    sparse_ridge,
)
from audience_reg.training.teacher.neighbours import normalised
from audience_reg.training.teacher.stacking import Stack
from audience_reg.training.teacher.views import View, audience_views, dense_view, text_view

# The permutation test of a view
PERMUTATIONS = 300
CONFIRMING_LOSSES = 60  # shuffles that may do as well, where the labels only have to confirm the text's guesses
CLEAR_AFTER = 20  # after so many shuffles,
CLEAR_DEVIATIONS = 25  # a result so far above them ends the test, since the rest cannot come near
MAX_TESTED_LABELS = 500
MAX_TESTED_CLASSES = 32

# Priors on the learners' weights in the stack. Each is one way that a corpus can be.
TEXT_PRIOR = (0.2, 0.3, 0.5)  # only the text tells: its ridge, its propagation, its retraining
AUDIENCE_PRIOR = (0.15, 0.3, 0.55)  # one view of the audience tells: the text, that view's ridge, its retraining
ONE_GRAPH_PRIOR = (0.2, 0.8)  # one of several audience graphs tells: the text, propagation on both together
JOINT_PRIORS = ((0.8, 0.2), (0.2, 0.8))  # text and audience tell together: propagation, retraining
# In the last stack: the first one, what it teaches a model of the text, and the users' records.
LAST_PRIORS = ((0.6, 0.4, 0), (0.1, 0.9, 0), (0.6, 0.2, 0.2), (0, 0.25, 0.75))
LAST_ROUNDS = 2
LEAST_PRETRAINED_SHARE = 0.25  # of the first stack, for that model of the text to read the pretrained vectors too
NEIGHBOUR_GAIN = 0.5  # in that model of the text, beside 1 for the ridge: the weight of the neighbours' votes,
NAME_GAIN = 0.5  # and that of the classes' descriptions

JOINT_PROPAGATION_GAIN = 3  # where text and audience are retrained together: the weight of propagation in the start,
AUDIENCE_LINK_GAIN = 3  # and that of the audience's own links in the vote


class Judgement(NamedTuple):
    """What the teacher found. After a test of the audiences alone, it has no weights and no logits.

    Attributes:
        informative_views: The views of the audience that beat chance.
        audience_graph: Links articles that the same users shared.
        view_weights: Each view's share of the decision.
        logits: (n, C). A labelled article's come from learners that did not see its label, but weights that did.
        cross_fitted: Gives the logits by weights that did not see it either, which takes more fits.
    """

    informative_views: list[str]
    audience_graph: csr_matrix | None
    view_weights: dict[str, float]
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
            ensemble = copy(_text_ensemble(replace(articles, audiences=AudienceData()), seed))
            beliefs = likelihood.beliefs(ensemble.stack.logits)
        informative = [name for name in views if _is_informative(name, views[name], beliefs, likelihood.known, seed)]
        if only_test:
            return Judgement(informative, graph, {})
        if informative:
            ensemble.add_audience({name: views[name] for name in informative})
        return Judgement(informative, graph, *ensemble.finish(list(views)))


@memoize
def _text_ensemble(articles: Articles, seed: int) -> "Ensemble":
    """A teacher, its control and self-training all start from this."""
    return Ensemble(articles, text_view(articles.texts, articles.common_texts), random_stream(seed, "folds"))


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
    kinds = [graph[:, rows], sparse.triu(graph @ graph.T, 1, format="csr")]  # few labelled pairs have a direct link
    if view.svd_view:  # this compares every labelled pair, however far apart
        vectors = view.svd_view.features[rows]
        kinds.append(sparse.triu(vectors @ vectors.T, 1, format="csr"))
    # Each kind then varies alike under shuffles. In a large corpus, a handful of direct links would drown the rest.
    links = sum(kind / (np.linalg.norm(kind.data) or 1) for kind in kinds)
    return _beats_shuffles(links, beliefs[rows], rng, CONFIRMING_LOSSES if suggested else 0)


def _beats_shuffles(graph: csr_matrix, beliefs: np.ndarray, rng: np.random.Generator, losses: int = 0) -> bool:
    """Whether linked articles agree more than under all but `losses` of the shuffles."""
    centred = (beliefs - beliefs.mean(0)).astype(np.float32)
    if centred.shape[1] > MAX_TESTED_CLASSES:  # a random projection keeps the articles' agreements, at a bounded cost
        centred = centred @ rng.standard_normal((centred.shape[1], MAX_TESTED_CLASSES), np.float32)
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


class Reading(NamedTuple):
    """One way to read the text: by its words, or with a pretrained model too."""

    names: list[str]  # of its views
    graph: csr_matrix
    closest: csr_matrix  # the same without the links of the SVD view
    vectors: list[np.ndarray]
    ridged: Any = None  # the scores of a ridge regression on the last of those


class Ensemble:
    """Base learners, and several priors on their weights. `stack` is their sum, with weights from the labels.

    Each prior is one way that a corpus can be: only the words tell, or the pretrained vectors too, or the audience
    alone, or audience and text together. A few labels can choose among these, though not set every weight.
    """

    def __init__(self, articles: Articles, text: View, rng: np.random.Generator) -> None:
        self._folds = folds = Folds(articles.likelihood, articles.copies, rng)
        # Tuples, so that a shallow copy can take more learners.
        self._scores: tuple[np.ndarray, ...] = ()  # for each learner (n, fits, C), or (n, C) out of fold
        self._views: tuple[list[str], ...] = ()  # what each learner reads
        self._priors: tuple[np.ndarray, ...] = ()  # a weight for each learner that there was at the time
        self._readings: tuple[Reading, ...] = ()
        self._members: csr_matrix | None = None

        assert text.svd_view
        graph = normalised(text.graph + text.svd_view.graph)
        vectors = text.svd_view.features
        self._named = description_evidence(articles, text, [graph_smoother(graph), ridge_smoother(vectors)], folds)
        self._add_reading(Reading([TEXT], graph, text.graph, [vectors]), sparse_ridge(text.features, folds))
        if articles.text_vectors is not None:
            pretrained = dense_view(articles.text_vectors)
            graphs = normalised(graph + pretrained.graph), text.graph + pretrained.graph
            self._add_reading(Reading([TEXT, TEXT_VECTORS], *graphs, [vectors, pretrained.features]))
        self._restack()

    def _add_reading(self, reading: Reading, linear: np.ndarray | None = None) -> None:
        folds = self._folds
        names = reading.names
        ridged = folds.standardise(ridge(reading.vectors[-1], folds) + self._named)
        linear = ridged if linear is None else linear + folds.out_of_fold(self._named)
        propagated = propagate(reading.graph, folds, self._named)
        retrained = retrain(propagated + ridged, np.hstack(reading.vectors), None, folds)
        self._blend(
            TEXT_PRIOR, self._add(names[-1:], linear), self._add(names, propagated), self._add(names, retrained)
        )
        self._readings += (reading._replace(ridged=ridged),)

    def add_audience(self, views: dict[str, View]) -> None:
        """Add learners for these views of the audience, alone and together with each way to read the text."""
        folds = self._folds
        words = self._priors[0]
        vectors = []
        ridged = []
        for name, view in progress("Reading audiences", views.items()):
            dense = view.svd_view or view
            if sparse.issparse(dense.features):
                self._add([name], sparse_ridge(dense.features, folds))
            else:
                scores = ridge(dense.features, folds)
                scores += self._named * ~scores.any(0)  # only its description can start a class without a label
                retrained = retrain(scores.copy(), dense.features, dense.graph, folds)
                self._blend(AUDIENCE_PRIOR, words, self._add([name], scores), self._add([name], retrained))
                vectors.append(dense.features)
                ridged.append(scores)
            if len(views) > 1:  # one of them may follow only the topic, so each also gets a say of its own
                scores = propagate(_joint_graph(self._readings[0].graph, view.graph), folds, self._named)
                self._blend(ONE_GRAPH_PRIOR, words, self._add([TEXT, name], scores))

        # On one graph a label can reach a retelling of its story through the text, then go on through the users.
        graph = normalised(sum(view.graph for view in views.values()))
        for text_names, text_graph, _, text_vectors, text_ridged in self._readings:
            joint = _joint_graph(text_graph, graph)
            scores = propagate(joint, folds, self._named)
            start = JOINT_PROPAGATION_GAIN * scores + text_ridged + sum(ridged)
            retrained = retrain(start, np.hstack(text_vectors + vectors), joint + AUDIENCE_LINK_GAIN * graph, folds)
            learners = [self._add([*text_names, *views], found) for found in (scores, retrained)]
            for shares in JOINT_PRIORS:
                self._blend(shares, *learners)
        self._members = views[USER_IDS].features if USER_IDS in views else None
        self._restack()

    def finish(self, of_audience: list[str]) -> tuple[dict[str, float], np.ndarray, Callable[[], np.ndarray]]:
        """Stack the stack with what its guesses teach: to a model of the text, and as the records of the users.

        Returns the last three fields of a `Judgement`.
        """
        folds = self._folds
        first = self.stack
        pretrained_share = first.shares @ [TEXT_VECTORS in names for names in self._views]
        reading = self._readings[-1 if pretrained_share > LEAST_PRETRAINED_SHARE else 0]
        gains = {ridge_smoother(np.hstack(reading.vectors)): 1.0, graph_smoother(reading.closest): NEIGHBOUR_GAIN}
        start = np.zeros_like(self._scores[1])
        for weight, scores in zip(first.weights.tolist(), self._scores, strict=True):
            if scores.ndim == 3:
                start += weight * scores
        guesses = folds.standardise(start)
        scale = (first.logits - first.logits.mean(0)).std() or 1.0

        priors = np.array(LAST_PRIORS)[:2, :2] if self._members is None else np.array(LAST_PRIORS)
        for _ in progress("Stacking", range(1 if folds.has_many_classes else LAST_ROUNDS)):
            votes = folds.votes(guesses)
            taught = [folds.taught(votes, gains, NAME_GAIN * self._named)]
            if self._members is not None:  # a few articles have far more known users than the rest
                taught.append(np.arcsinh(folds.standardise(records_of_audiences(self._members, votes))))
            taught = [folds.standardise(scores) for scores in taught]
            stack_on = partial(_last_stack, list(map(folds.out_of_fold, taught)), priors, folds, scale)
            last = stack_on(first.logits)
            parts = zip(last.weights.tolist(), [start, *taught], strict=True)
            mixed: Any = sum(weight * scores for weight, scores in parts)
            guesses = folds.standardise(mixed)

        found = dict.fromkeys(self._readings[-1].names + of_audience, 0.0)
        shares = [*last.shares[0] * first.shares, *last.shares[1:]]
        for share, views in zip(shares, [*self._views, reading.names, [USER_IDS]], strict=False):
            for name in views:  # the views that a learner reads divide its weight equally
                found[name] += float(share / len(views))
        return found, last.logits, partial(_cross_fitted, first, stack_on)  # which processes can send one another

    def _add(self, names: list[str], scores: np.ndarray) -> np.ndarray:
        """Add a learner of these views. Returns the weights under which it alone decides."""
        self._scores += (scores,)
        self._views += (names,)
        return np.eye(len(self._views))[-1]

    def _blend(self, shares: tuple[float, ...], *weights: np.ndarray) -> None:
        """Add the prior that mixes these weights."""
        self._priors += (_columns(*weights) @ shares,)

    def _restack(self) -> None:
        self.stack = Stack(self._scores, _columns(*self._priors).T, self._folds, self._folds.likelihood.log_scale)


def _last_stack(taught: list[np.ndarray], priors: np.ndarray, folds: Folds, scale: float, logits: np.ndarray) -> Stack:
    """Of the first stack's `logits`, whose spread is `scale`, and what those have `taught`."""
    return Stack([(logits - folds.likelihood.offset) / scale, *taught], priors, folds, np.log(scale))


def _cross_fitted(first: Stack, stack_on: Callable[[np.ndarray], Stack]) -> np.ndarray:
    return stack_on(first.cross_fitted()).cross_fitted()


def _columns(*vectors: np.ndarray) -> np.ndarray:
    """Side by side, with zeros below the shorter ones."""
    return np.array(list(zip_longest(*vectors, fillvalue=0.0)))


def _joint_graph(first: csr_matrix, second: csr_matrix) -> csr_matrix:
    """A third of the weight for each graph's links, and a third for the links on which both agree."""
    return first + (second + normalised(first.multiply(second).sqrt()))
