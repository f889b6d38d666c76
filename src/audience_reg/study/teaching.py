"""The teacher of a run, with every view that its corpus has."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from audience_reg.data import Corpus, Split, select_audiences
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.teacher import AudienceTeacher, teach

logger = logging.getLogger(__name__)

MAX_FOLLOWS = 10_000_000  # the teacher embeds them unasked, so their cost must be bounded


def fit_teacher(corpus: Corpus, split: Split, run: Run, labels: np.ndarray) -> AudienceTeacher:
    sees_users = get_setup(run.setup).teacher == "audience"
    needed = sees_users and len(corpus.follows) and (labels[split.train] < 0).any()
    vectors = _follow_vectors(corpus, split.train, run.seed) if needed else None
    return teach(
        corpus, split.train, labels, use_audience=sees_users, control=run.control, seed=run.seed, user_vectors=vectors
    )


def teacher_details(teacher: AudienceTeacher) -> dict[str, Any]:
    """What to report of it: nothing, if it had no article to judge."""
    return {"view_weights": teacher.view_weights} if teacher.probabilities.any() else {}


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    if run.setup != "teacher" or run.control == "none":
        return None
    return replace(run, setup="self-training", control="none")


def _follow_vectors(corpus: Corpus, rows: np.ndarray, seed: int) -> Any:
    """ProNE on the follows from or to those who shared these articles. None if they connect nobody."""
    from audience_reg.graph import FollowGraph, UserGraphEncoder  # numba takes a while to import

    audiences = select_audiences(corpus, rows, size=None)
    sharers, follows = audiences.user_ids.take(np.unique(audiences.indices)), corpus.table("follows")
    near = pc.or_(pc.is_in(follows["follower"], sharers), pc.is_in(follows["followee"], sharers))
    kept = near.to_numpy().copy()
    if not kept.any():
        logger.warning(
            "The follows link nobody who shared a training article to another user, so the teacher goes without them. "
            "Check that shares and follows use the same ids."
        )
        return None
    if (count := kept.sum()) > MAX_FOLLOWS:
        kept[kept] = np.random.default_rng(seed).random(count, dtype=np.float32) < MAX_FOLLOWS / count
    follows = follows.filter(kept)
    graph = FollowGraph.from_edges(follows["follower"], follows["followee"]).prune(keep=sharers)
    return UserGraphEncoder("prone", "followers", seed=seed).fit(graph) if graph.num_edges else None
