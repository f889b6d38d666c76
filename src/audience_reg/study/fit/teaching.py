"""The teacher of a run, with every view that its corpus has."""

from dataclasses import replace
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.teacher import AudienceTeacher, teach


def fit_teacher(corpus: Corpus, split: Split, run: Run, labels: np.ndarray) -> AudienceTeacher:
    sees_users = get_setup(run.setup).teacher == "audience"
    return teach(corpus, split.train, labels, use_audience=sees_users, control=run.control, seed=run.seed)


def teacher_details(teacher: AudienceTeacher) -> dict[str, Any]:
    """What to report of it: nothing, if it had no article to judge."""
    return {"view_weights": teacher.view_weights} if teacher.probabilities.any() else {}


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    setup = get_setup(run.setup)
    if not setup.rival or setup.cosine or run.control == "none":
        return None
    return replace(run, setup=setup.rival, control="none")
