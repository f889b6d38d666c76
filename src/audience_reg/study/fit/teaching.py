"""What a setup hands the trainer beside the articles: audiences, users, a teacher and the weights of their losses."""

from dataclasses import replace
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split, apply_control, select_audiences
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


def audience_settings(run: Run, chosen: dict[str, Any]) -> dict[str, Any]:
    """The training settings, with the losses that this setup goes without switched off."""
    setup = get_setup(run.setup)
    if setup.cosine == "graph":
        chosen = {"audience_size": None} | chosen
    if setup.cosine in (None, "auto"):
        weight = run.training.get("prediction_weight", 1.0)
        chosen = chosen | {"prediction_weight": weight, "article_user_weight": 0.0, "user_user_weight": 0.0}
    return chosen


def audience_inputs(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, args: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns that the setup adds to the training rows, and its keyword arguments for `AudienceTrainer`."""
    setup = get_setup(run.setup)
    columns, options = {}, {}
    if setup.teacher:
        columns["teacher_probs"] = fit_teacher(corpus, split, run, labels).probabilities.tolist()
    if setup.cosine not in (None, "auto"):
        text = setup.user_text
        choice = {"selection": run.selection, "post_selection": run.post_selection}
        audiences = select_audiences(
            corpus, split.train, text=text, size=args.audience_size if text else None, **choice
        )
        audiences = apply_control(audiences, run.control, run.seed)
        columns["audience_ids"] = audiences.to_arrow()
        if text:
            options = {"users": audiences.users(), "user_encoder": run.user_encoder}
        else:
            from audience_reg.study.fit.graphs import fit_user_encoder  # numba takes a while to import

            options = {"users": fit_user_encoder(corpus, split, run)}
    return columns, options


def trainer_details(trainer: Any) -> dict[str, Any]:
    return {}
