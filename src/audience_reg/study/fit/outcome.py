"""What a run gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from audience_reg.study.scoring.assessment import Assessment
from audience_reg.training.teacher import AudienceTeacher


@dataclass(frozen=True)
class Unsaved:
    """A trained classifier that waits to be calibrated and saved."""

    predict: Callable[[np.ndarray], np.ndarray]  # from rows of the corpus to scores that lean as in an `Outcome`
    save: Callable[[Assessment], None]
    model: object = None  # a torch module or a `TfidfClassifier`


@dataclass
class Outcome:
    """The scores are the model's as it was trained, with its lean: the largest is its decision."""

    probabilities: np.ndarray  # (test articles, classes); for regression, (test articles, 1) values
    article_vectors: np.ndarray | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    unsaved: Unsaved | None = None


def teacher_details(teacher: AudienceTeacher | None) -> dict[str, Any]:
    """What an outcome's `details` say of a teacher: nothing, if it had no article to judge."""
    if teacher is None or not teacher.probabilities.any():
        return {}
    return {"view_weights": teacher.view_weights}
