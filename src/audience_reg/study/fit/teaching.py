"""What a setup hands the trainer beside the articles: audiences, users, a teacher and the weights of their losses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split, apply_control, select_audiences
from audience_reg.data.targets import is_labelled
from audience_reg.models import DEFAULTS
from audience_reg.study.setups import COSINE_FIELDS, Run, get_setup
from audience_reg.training.arguments import audience_size
from audience_reg.training.audience_side import is_joint
from audience_reg.training.lesson import Planner, is_tested
from audience_reg.training.sharers import Sharers
from audience_reg.training.teacher import AudienceTeacher, teach
from audience_reg.training.teacher.corpus import corpus_views


def fit_teacher(corpus: Corpus, split: Split, run: Run, labels: np.ndarray) -> AudienceTeacher:
    sees_users = get_setup(run.setup).teacher == "audience"
    return teach(corpus, split.train, labels, use_audience=sees_users, control=run.control, seed=run.seed)


def teacher_details(teacher: AudienceTeacher) -> dict[str, Any]:
    """What to report of it: nothing, if it had no article to judge."""
    return {"view_weights": teacher.view_weights} if teacher.probabilities.any() else {}


def trainer_details(trainer: Any) -> dict[str, Any]:
    return teacher_details(trainer.teacher) if trainer.teacher else {}


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    setup = get_setup(run.setup)
    if not setup.rival or setup.cosine not in (None, "auto") or run.control == "none":
        return None
    # Explicit weights hold whatever the teacher finds, and `fit_teacher` has no pretrained view.
    if (setup.cosine and set(run.training) & {*COSINE_FIELDS, "teacher_weight"}) or run.preset:
        return None
    return None if run.text_encoder or run.model not in DEFAULTS else replace(run, setup=setup.rival, control="none")


def audience_settings(run: Run, chosen: dict[str, Any]) -> dict[str, Any]:
    """The training settings, with the losses that this setup goes without switched off."""
    setup = get_setup(run.setup)
    if not setup.cosine:
        weight = run.training.get("prediction_weight", 1.0)
        return chosen | {"prediction_weight": weight, "article_user_weight": 0.0, "user_user_weight": 0.0}
    defaults: dict[str, Any] = {"audience_size": None} if setup.cosine == "graph" else {}
    if run.preset == "paper":
        defaults["freeze_user_encoder"] = False
    return defaults | chosen | ({} if setup.teacher else {"teacher_weight": 0.0})


def audience_inputs(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, args: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns that the setup adds to the training rows, and its keyword arguments for `AudienceTrainer`."""
    setup = get_setup(run.setup)
    if not setup.cosine and not setup.teacher:
        return {}, {}
    sharers = Sharers(copies=corpus.copies[split.train])
    if setup.teacher == "audience":
        follows = setup.cosine == "auto" or not is_labelled(labels[split.train]).all()
        views = corpus_views(corpus, split.train, control=run.control, seed=run.seed, follows=follows)
        sharers = replace(sharers, ids=views["audiences"], texts=views["user_texts"], encoder=views["user_vectors"])
    if setup.cosine not in (None, "auto"):
        own = _one_kind(corpus, split, run, args)
        sharers = replace(own, copies=sharers.copies, for_teacher=sharers if setup.teacher else None)
    elif args.freeze_user_encoder is False:
        sharers = replace(sharers, for_teacher=sharers)
    options = {"shares": sharers, "user_encoder": run.essential().user_encoder, "text_encoder": run.text_encoder}
    return {"text": corpus.text_column(split.train)}, options


def has_use(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, args: Any) -> bool:
    """False where only the cosine losses could teach the unlabelled articles, and the audiences fail the test.

    Such a run is that of `base`, whose vocabulary and number of steps suit the labelled articles alone.
    """
    setup, known = get_setup(run.setup), labels[split.train]
    if not setup.cosine or (setup.teacher and args.teacher_weight) or is_labelled(known).all():
        return True
    if not is_tested(args) or args.freeze_user_encoder is False or _resumes_jointly(args):
        return True
    columns, options = audience_inputs(corpus, split, run, labels, args)
    sharers, outputs = options["shares"], len(corpus.label_names)
    return bool(sharers and Planner(args, known, outputs, sharers, lambda: columns["text"]).useful_kinds()[0])


def _one_kind(corpus: Corpus, split: Split, run: Run, args: Any) -> Sharers:
    """The users of a setup that names what stands for them."""
    text = get_setup(run.setup).user_text
    choice: dict[str, Any] = {"selection": run.selection, "post_selection": run.post_selection}
    audiences = select_audiences(corpus, split.train, text=text, size=audience_size(args) if text else None, **choice)
    audiences = apply_control(audiences, run.control, run.seed)
    if text:
        return Sharers(texts={text: audiences})
    chosen = (run.graph_method, run.relation) != (Run.graph_method, Run.relation)
    if not (len(corpus.follows) or chosen or args.freeze_user_encoder is False or _resumes_jointly(args)):
        return Sharers(audiences)
    from audience_reg.study.fit.graphs import fit_user_encoder  # numba takes a while to import

    return Sharers(audiences, encoder=fit_user_encoder(corpus, split, run), ids_count=False)


def _resumes_jointly(args: Any) -> bool:
    asked = args.resume_from_checkpoint
    return bool(asked) and any(map(is_joint, [Path(str(asked)), *Path(args.output_dir).glob("checkpoint-*")]))
