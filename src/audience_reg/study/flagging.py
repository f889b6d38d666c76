"""Mark the articles that a team should review: by the precision that it wants, or by how many it can read."""

import json
import logging
import math
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import special

from audience_reg.data.decision import Line
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, activate
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

Blocks = Iterable[tuple[list[Line], np.ndarray]]  # some lines, and their (n, C) logits


@dataclass(frozen=True)
class Flagging:
    """The options of `predict` that say what to flag. With a label alone, the classifier's own decision counts."""

    label: str | None = None
    precision: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in ("precision", "budget") if getattr(self, name) is not None}
        if len(given) > 1:
            raise InputError("Give --precision or --budget, not both: each of them sets the threshold.")
        for name, value in given.items():
            if self.label is None:
                raise InputError(f"--{name} needs the label to look for. Add --flag LABEL.")
            if not 0 < value <= 1:
                raise InputError(f"--{name} is {value:g}. Give a share above 0 and up to 1, such as 0.05 for 5%.")

    def column(self, model: str | os.PathLike[str], names: list[str]) -> int | None:
        """Which of a classifier's labels to flag."""
        if self.label is None:
            return None
        # A corpus's labels are read in lower case.
        alike = [name for name in names if name.lower() == self.label.lower()]
        if not alike:
            raise InputError(f'{model} has no label "{self.label}" to flag. Choose from {", ".join(names)}.')
        return names.index(self.label if self.label in alike else alike[0])

    def flag(self, blocks: Blocks, model: str | os.PathLike[str], names: list[str], task: str) -> Iterator[Line]:
        """The blocks' lines, with `flagged`. What cannot be done is refused before any block is taken."""
        if self.label is not None and task == REGRESSION and self.budget is None:
            raise InputError(f"{model} predicts a number, so only --budget can flag: it takes the highest.")
        column = self.column(model, names)
        plain = chain.from_iterable(lines for lines, _ in blocks)
        if column is None:
            return plain
        if self.budget is not None:
            return _within_budget(blocks, column, task, self.budget)
        if self.precision is None:
            return (line | {"flagged": names[column] in line.get("labels", [line["label"]])} for line in plain)
        threshold = threshold_for(model, names[column], self.precision)
        return (
            line | {"flagged": score >= threshold}
            for lines, logits in blocks
            for line, score in zip(lines, activate(logits.astype(np.float64), task)[:, column].tolist(), strict=True)
        )


def threshold_for(model: str | os.PathLike[str], label: str, precision: float) -> float:
    """The lowest score from which a saved classifier may be promised to reach this precision."""
    from audience_reg.study.scoring.thresholds import PROMISE, read_promises  # slow to import

    promises = read_promises(model)
    if promises is None:
        raise InputError(
            f"No precision can be promised for {model}: its labels were picked by hand or stand for only a part of the "
            "corpus, such as one period, or it comes from Python or from an earlier release. Use --budget, or "
            "run `audience-reg score MODEL DATA --save` on new labels from `audience-reg sample`."
        )
    for threshold, promised in promises[label]:
        if promised >= precision:
            logger.info(
                "Flagging %s from a score of %.3g, whose precision is %g%% or more with %g%% confidence.",
                *(label, threshold, 100 * precision, 100 * PROMISE),
            )
            return threshold
    most = math.floor(100 * max((promised for _, promised in promises[label]), default=0)) / 100
    raise InputError(
        f'No threshold can promise a precision of {precision:g} for "{label}": the labels vouch for {most:g} at most. '
        "Ask for less, use --budget, or label more articles from `audience-reg sample` and train again."
    )


def _within_budget(blocks: Blocks, column: int, task: str, budget: float) -> Iterator[Line]:
    """Flag that share of the lines, the highest scores first. They wait in a file until every score is known.

    They are ranked by the label's log-odds, which keep their order where scores round to 0 or 1.
    """
    odds = array("d")
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for lines, logits in blocks:
            others = special.logsumexp(np.delete(logits, column, axis=1), axis=1) if task == SINGLE_LABEL else 0
            odds.extend(logits[:, column] - others)
            waiting.write(json.dumps(lines) + "\n")

        count = math.floor(budget * len(odds) + 1e-9)
        if odds and not count:
            logger.warning("A budget of %g is less than one of %d articles, so none is flagged.", budget, len(odds))
        flagged = np.zeros(len(odds), bool)
        flagged[np.argsort(-np.array(odds), kind="stable")[:count]] = True
        waiting.seek(0)
        for line, is_flagged in zip(chain.from_iterable(map(json.loads, waiting)), flagged.tolist(), strict=True):
            yield line | {"flagged": is_flagged}
