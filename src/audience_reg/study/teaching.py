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


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    if run.setup != "teacher" or run.control == "none":
        return None
    return replace(run, setup="self-training", control="none")


def _follow_vectors(corpus: Corpus, rows: np.ndarray, seed: int) -> Any:
    """ProNE on the follows, or None if they reach nobody who shared these articles. Other articles play no part."""
    from audience_reg.graph import FollowGraph, UserGraphEncoder  # numba takes a while to import

    audiences = select_audiences(corpus, rows, size=None)
    sharers, follows = audiences.user_ids.take(np.unique(audiences.indices)), corpus.table("follows")
    near = pc.or_(pc.is_in(follows["follower"], sharers), pc.is_in(follows["followee"], sharers))
    near = pc.and_(near, pc.not_equal(follows["follower"], follows["followee"]))
    if len(follows) > MAX_FOLLOWS:
        places = np.flatnonzero(near.to_numpy())
        kept = np.zeros(len(follows), bool)
        kept[np.random.default_rng(seed).choice(places, min(len(places), MAX_FOLLOWS), replace=False)] = True
        follows = follows.filter(kept)
    if pc.any(near).as_py():
        graph = FollowGraph.from_edges(follows["follower"], follows["followee"]).prune(keep=sharers)
        if graph.num_edges:
            return UserGraphEncoder("prone", "followers", seed=seed).fit(graph)
    logger.warning(
        "The follows link nobody who shared a training article to another user, so the teacher goes without them. "
        "Check that shares and follows use the same ids."
    )
    return None
