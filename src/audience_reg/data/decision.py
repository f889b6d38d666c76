"""From a classifier's logits to its scores and its decisions.

The likeliest class is seldom a rare one, so naming it finds little of what people look for. A model's config therefore
holds a `decision_shift`: a number for each label, which is added to the logits only to decide. The scores stay
probabilities. A config without it names the likeliest class.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, TASKS, activate

Line = dict[str, Any]


@dataclass(frozen=True)
class Outputs:
    """What a classifier says of n articles. Every command takes its scores and decisions from here."""

    logits: np.ndarray  # (n, C); a regression's values
    task: str
    decision_shift: np.ndarray | float = 0.0

    @classmethod
    def of(cls, logits: np.ndarray, config: Any) -> Self:
        return cls(logits, task_in(config), decision_shift(config))

    @property
    def scores(self) -> np.ndarray:
        """(n, C) probabilities, as `pipeline` gives them, in float64. A regression's values stay as they are."""
        return activate(self.logits.astype(np.float64), self.task)

    @property
    def shifted_logits(self) -> np.ndarray:
        return self.logits.astype(np.float64) + self.decision_shift

    @property
    def shifted_scores(self) -> np.ndarray:
        """(n, C): scores that decide without a shift, by the largest or by a half. `compare` stores these."""
        return activate(self.shifted_logits, self.task)

    @property
    def best(self) -> np.ndarray:
        """(n,): the number of the chosen class. With several labels, that of the one which applies most clearly."""
        return self.shifted_logits.argmax(axis=-1)

    @property
    def chosen(self) -> np.ndarray:
        """(n, C) bool: the labels that each article is given."""
        if self.task == MULTI_LABEL:
            return self.shifted_logits > 0
        return self.best[..., None] == np.arange(self.logits.shape[-1])

    def lines(self, ids: list[str], names: list[str]) -> list[Line]:
        """What `predict` and `label` give for each article."""
        scores = self.scores if self.task == REGRESSION else self.scores.round(6)  # a target may be of any size
        lines: list[Line] = [
            {"id": article, "label": names[best], "score": row[best], "scores": dict(zip(names, row, strict=True))}
            for article, best, row in zip(ids, self.best.tolist(), scores.tolist(), strict=True)
        ]
        if self.task == MULTI_LABEL:
            for line, chosen in zip(lines, self.chosen.tolist(), strict=True):
                line["labels"] = list(compress(names, chosen))
        elif self.task == REGRESSION and len(names) == 1:
            for line in lines:
                line["target"] = line["score"]
        return lines


def decide(logits: Any, config: Any) -> np.ndarray:
    """What `predict` would decide for these logits. Unlike their argmax, it favours rare classes.

    Args:
        logits: (articles, labels), as an array or a tensor.
        config: The config of the model that gave them.

    Returns:
        The decisions in the form that labels have: a class number for each article, a row of 0 and 1 with several
        labels per article, or a regression's value.

    Example:
        >>> from transformers import BertConfig
        >>> decide([[2.0, 0.0], [0.5, 0.0]], BertConfig(decision_shift=[0.0, 1.0]))
        array([0, 1])
    """
    if hasattr(logits, "detach"):
        logits = logits.detach().cpu().double()
    outputs = Outputs.of(np.asarray(logits), config)
    if outputs.task == REGRESSION:
        return outputs.logits[..., 0] if config.num_labels == 1 else outputs.logits
    return outputs.chosen.astype(np.int64) if outputs.task == MULTI_LABEL else outputs.best


def decision_shift(config: Any) -> np.ndarray:
    """(C,): the one that the config holds, or zeros."""
    stored = getattr(config, "decision_shift", None)
    if stored is None or len(stored) != config.num_labels:  # the model may have been given other labels since
        return np.zeros(config.num_labels)
    return np.array(stored, np.float64)


def task_in(config: Any) -> str:
    """As `pipeline` reads it: a lone logit is that of a label which may apply, unless it is a regression's."""
    task = TASKS.get(config.problem_type, SINGLE_LABEL)
    return MULTI_LABEL if config.num_labels == 1 and task != REGRESSION else task
