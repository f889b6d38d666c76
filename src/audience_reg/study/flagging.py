"""Mark the articles that a team should review: by the precision that it wants, or by how many it can read."""

import json
import logging
import math
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from audience_reg.data.labels import REGRESSION
from audience_reg.errors import InputError
from audience_reg.study.lines import Line
from audience_reg.study.scoring.thresholds import PROMISE, read_promises

logger = logging.getLogger(__name__)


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

    def mark(self, lines: Iterable[Line], model: str | os.PathLike[str], names: list[str], task: str) -> Iterable[Line]:
        """The same lines, with `flagged`. What cannot be done is refused before any line is taken."""
        label = self.label
        if label is None:
            return lines
        if task == REGRESSION and self.budget is None:
            raise InputError(f"{model} predicts a number, so only --budget can flag: it takes the highest.")
        if label not in names:  # a corpus's labels are read in lower case
            label = next((name for name in names if name.lower() == label.lower()), label)
        if label not in names:
            raise InputError(f'{model} has no label "{label}" to flag. Choose from {", ".join(names)}.')
        if self.budget is not None:
            return _within_budget(lines, label, self.budget)
        if self.precision is not None:
            threshold = _threshold_for(model, label, self.precision)
            return (line | {"flagged": line["scores"][label] >= threshold} for line in lines)
        return (line | {"flagged": label in line.get("labels", [line["label"]])} for line in lines)


def _threshold_for(model: str | os.PathLike[str], label: str, precision: float) -> float:
    promises = read_promises(model)
    if promises is None:
        raise InputError(
            f"No precision can be promised for {model}: its labels were picked by hand, or it comes from Python or "
            "from an earlier release. Use --budget, or `audience-reg train` it with labels from `audience-reg sample`."
        )
    for threshold, promised in promises[label]:
        if promised >= precision:
            logger.info(
                "Flagging %s from a score of %.3g, whose precision is %.0f%% or more with %.0f%% confidence.",
                *(label, threshold, math.floor(100 * promised), 100 * PROMISE),
            )
            return threshold
    most = math.floor(100 * max((promised for _, promised in promises[label]), default=0)) / 100
    raise InputError(
        f'No threshold can promise a precision of {precision:g} for "{label}": the labels vouch for {most:g} at most. '
        "Ask for less, use --budget, or label more articles from `audience-reg sample` and train again."
    )


def _within_budget(lines: Iterable[Line], label: str, budget: float) -> Iterator[Line]:
    """Flag that share of the lines, the highest scores first. They wait in a file until every score is known."""
    scores = array("d")
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for line in lines:
            scores.append(line["scores"][label])
            print(json.dumps(line), file=waiting)

        count = math.floor(budget * len(scores) + 1e-9)
        if scores and not count:
            logger.warning("A budget of %g is less than one of %d articles, so none is flagged.", budget, len(scores))
        flagged = np.zeros(len(scores), bool)
        flagged[np.argsort(-np.array(scores), kind="stable")[:count]] = True
        waiting.seek(0)
        for text, is_flagged in zip(waiting, flagged.tolist(), strict=True):
            yield json.loads(text) | {"flagged": is_flagged}
