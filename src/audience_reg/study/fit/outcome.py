"""What a run gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from audience_reg.data.decision import decision_shift
from audience_reg.study.scoring.assessment import Assessment
from audience_reg.training.teacher import AudienceTeacher

if TYPE_CHECKING:
    from audience_reg.study.predictor import Predictor


@dataclass
class Outcome:
    """A trained run.

    Attributes:
        probabilities: (test articles, C), with the decision shift in them, so that the largest is the model's decision.
            For regression, (test articles, 1) values. A run that is to be saved may leave them to its finished
            `classifier`.
        classifier: The model, if it reads text alone.
        save: Writes that model, with what is said of it.
    """

    probabilities: np.ndarray
    article_vectors: np.ndarray | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    classifier: "Predictor | None" = None
    save: Callable[[Assessment | None], None] = lambda _: None

    @property
    def decision_shift(self) -> np.ndarray:
        return decision_shift(self.classifier.config) if self.classifier else np.zeros(1)


def teacher_details(teacher: AudienceTeacher | None) -> dict[str, Any]:
    """What an outcome's `details` say of a teacher: nothing, if it had no article to judge."""
    if teacher is None or not teacher.probabilities.any():
        return {}
    return {"view_weights": teacher.view_weights}
