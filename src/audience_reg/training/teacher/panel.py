"""Which judges look at which views, and what each is trusted with before the labels are consulted."""

import numpy as np

from audience_reg.training.teacher.evidence import weigh
from audience_reg.training.teacher.judges import Folds, propagate, ridge
from audience_reg.training.teacher.views import View, joint_graph

TEXT, TEXT_VECTORS, AUDIENCE, USER_VECTORS = "text", "text_vectors", "audience", "user_vectors"
AUDIENCE_GUESS = 0.8  # the weight of the judges that see an informative audience


class Panel:
    """Judges, and several guesses at their weights. `logits` (n, C) is their verdict, weighed by the labels."""

    def __init__(self, folds: Folds, text: View, pretrained: View | None) -> None:
        self._folds, self._text = folds, text
        self._scores: list[np.ndarray] = []
        self._credit: list[dict[str, float]] = []
        self._guesses = [self._seat(TEXT, ridge(text.features, folds), propagate(text.graph, folds))]
        if pretrained:
            both = self._seat(TEXT_VECTORS, ridge(pretrained.features, folds), propagate(pretrained.graph, folds))
            self._guesses.append(_blend((0.3, self._guesses[0]), (0.7, both)))
        self._weigh()

    def add_audience(self, views: dict[str, View]) -> None:
        if not views:
            return
        linked, outlined, folds = [], [], self._folds
        for name, view in views.items():
            self._seat(name, ridge(view.features, folds))
            # On one graph a label can reach a retelling of its story through the text, then go on through the users.
            linked.append(self._seat(name, propagate(joint_graph(self._text.graph, view.graph), folds), joint=True))
            if view.outline:
                outlined.append(
                    self._seat(name, ridge(view.outline.features, folds), propagate(view.outline.graph, folds))
                )
        audience = [_blend(*((1 / len(linked), one) for one in linked)), *outlined]
        self._guesses += [
            _blend((1 - AUDIENCE_GUESS, text), (AUDIENCE_GUESS, one)) for text in self._guesses for one in audience
        ]
        self._weigh()

    def view_weights(self, names: list[str]) -> dict[str, float]:
        shares = self._weights / self._weights.sum() if self._weights.any() else np.eye(len(self._weights))[0]
        return {name: float(shares @ [parts.get(name, 0.0) for parts in self._credit]) for name in names}

    def _seat(self, name: str, *scores: np.ndarray, joint: bool = False) -> dict[int, float]:
        """Add judges of one view. Returns the guess that they decide, with equal weights."""
        first = len(self._scores)
        self._scores += scores
        self._credit += [{TEXT: 0.5, name: 0.5} if joint else {name: 1.0}] * len(scores)
        return dict.fromkeys(range(first, len(self._scores)), 1 / len(scores))

    def _weigh(self) -> None:
        stacked, rows, task = np.stack(self._scores, axis=2), self._folds.held_out, self._folds.task
        if len(rows) == len(self._folds.known):
            stacked -= stacked[rows].mean(0)  # the offset describes the labelled articles, not always the others
        guesses = np.array([[guess.get(judge, 0.0) for judge in range(len(self._scores))] for guess in self._guesses])
        self._weights = weigh(stacked[rows], task.values[rows], task, guesses)
        self.logits = stacked @ self._weights + task.offset


def _blend(*parts: tuple[float, dict[int, float]]) -> dict[int, float]:
    judges = {judge for _, guess in parts for judge in guess}
    return {judge: sum(share * guess.get(judge, 0.0) for share, guess in parts) for judge in judges}
