"""Which judges look at which views, and what each is trusted with before the labels are consulted."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.training.teacher.evidence import weigh, weigh_across_folds
from audience_reg.training.teacher.judges import Folds, propagate, retrain, ridge, sparse_ridge
from audience_reg.training.teacher.neighbours import normalised
from audience_reg.training.teacher.views import View, joint_graph

TEXT, TEXT_VECTORS, AUDIENCE, USER_VECTORS = "text", "text_vectors", "audience", "user_vectors"
Guess = dict[int, float]  # a weight for some of the judges, by their number


@dataclass(frozen=True)
class _Reading:
    """One way to read the text: by its words, or with a pretrained model's help."""

    views: tuple[str, ...]
    graph: csr_matrix
    vectors: list[np.ndarray]
    linear: np.ndarray  # the scores of a ridge regression on the vectors
    guess: Guess


class Panel:
    """Judges, and several guesses at their weights. `logits` (n, C) is their verdict, weighed by the labels.

    Each guess is one way that a corpus can be: only the words tell, or the pretrained vectors too, or the audience
    alone, or audience and text together. A few labels can choose among these, though not set every weight.
    `labelled_logits()` judges `folds.known` with weights that have not seen their labels either.
    """

    def __init__(self, folds: Folds, text: View, pretrained: View | None) -> None:
        assert text.outline
        self._folds = folds
        self._scores: list[np.ndarray] = []
        self._views: list[tuple[str, ...]] = []
        alone = self._seat((TEXT,), sparse_ridge(text.features, folds))
        graph, vectors = normalised(text.graph + text.outline.graph), [text.outline.features]
        self._readings = [self._read((TEXT,), graph, vectors, alone)]
        if pretrained:
            alone = self._seat((TEXT_VECTORS,), ridge(pretrained.features, folds))
            graph, vectors = normalised(graph + pretrained.graph), [*vectors, pretrained.features]
            self._readings.append(self._read((TEXT, TEXT_VECTORS), graph, vectors, alone))
        self._guesses = [reading.guess for reading in self._readings]
        self._weigh()

    def add_audience(self, views: dict[str, View]) -> None:
        """Seat judges of these views of the audience, alone and together with each reading of the text."""
        if not views:
            return
        folds, words = self._folds, self._readings[0]
        alone = [found for name, view in views.items() if (found := self._look_at(name, view))]
        vectors, linear = [one for one, _ in alone], sum(scores for _, scores in alone)
        graphs = [view.graph for view in views.values()]
        for name, view in views.items() if len(views) > 1 else ():  # one of them may follow only the topic
            spread = self._seat((TEXT, name), propagate(joint_graph(words.graph, view.graph), folds))
            self._guesses.append(_blend((0.2, words.guess), (0.8, spread)))
        graph = graphs[0] if len(graphs) == 1 else normalised(sum(graphs))
        for reading in self._readings:
            # On one graph a label can reach a retelling of its story through the text, then go on through the users.
            names, joint = (*reading.views, *views), joint_graph(reading.graph, graph)
            scores = propagate(joint, folds)
            start, joint = 3 * scores + reading.linear + linear, joint + 3 * graph
            spread = self._seat(names, scores)
            retrained = self._seat(names, retrain(start, np.hstack(reading.vectors + vectors), joint, folds))
            self._guesses += [_blend((0.8, spread), (0.2, retrained)), _blend((0.2, spread), (0.8, retrained))]
        self._weigh()

    def _read(self, views: tuple[str, ...], graph: csr_matrix, vectors: list[np.ndarray], alone: Guess) -> _Reading:
        linear, scores = ridge(vectors[-1], self._folds), propagate(graph, self._folds)
        spread = self._seat(views, scores)
        retrained = self._seat(views, retrain(scores + linear, np.hstack(vectors), None, self._folds))
        return _Reading(views, graph, vectors, linear, _blend((0.2, alone), (0.3, spread), (0.5, retrained)))

    def _look_at(self, name: str, view: View) -> tuple[np.ndarray, np.ndarray] | None:
        """Seat the judges that see nothing but this view. If it has vectors, returns them and their ridge scores."""
        if sparse.issparse(view.features):
            self._seat((name,), sparse_ridge(view.features, self._folds))
            if not view.outline:
                return None
            view = view.outline
        scores = ridge(view.features, self._folds)
        linear = self._seat((name,), scores)
        retrained = self._seat((name,), retrain(scores.copy(), view.features, view.graph, self._folds))
        self._guesses.append(_blend((0.15, self._readings[0].guess), (0.3, linear), (0.55, retrained)))
        return view.features, scores

    def view_weights(self, names: list[str]) -> dict[str, float]:
        """Each view's share of the decision. The views that a judge looks at divide its weight equally."""
        shares = self._weights / self._weights.sum() if self._weights.any() else np.eye(len(self._weights))[0]
        return {name: float(shares @ [(name in views) / len(views) for views in self._views]) for name in names}

    def _seat(self, views: tuple[str, ...], scores: np.ndarray) -> Guess:
        """Add a judge of these views. Returns the guess that it alone decides."""
        self._scores.append(self._folds.unseen(scores) if scores.ndim == 3 else scores)
        self._views.append(views)
        return {len(self._scores) - 1: 1.0}

    def _weigh(self) -> None:
        stacked, rows, task = np.stack(self._scores, axis=2), self._folds.held_out, self._folds.task
        if self._folds.covers_every_class:
            stacked -= stacked[rows].mean(0)  # the offset describes the labelled articles, not always the others
        guesses = np.array([[guess.get(judge, 0.0) for judge in range(len(self._scores))] for guess in self._guesses])
        self._weights = weigh(stacked[rows], task.values[rows], task, guesses)
        self.logits = stacked @ self._weights + task.offset
        known = self._folds.known
        labelled = stacked[known], task.values[known], self._folds.fit_of[known], np.isin(known, rows)
        self.labelled_logits = partial(weigh_across_folds, *labelled, task, guesses)


def _blend(*parts: tuple[float, Guess]) -> Guess:
    judges = {judge for _, guess in parts for judge in guess}
    return {judge: sum(share * guess.get(judge, 0.0) for share, guess in parts) for judge in judges}
