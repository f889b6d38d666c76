"""A teacher with every view that a corpus has."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from audience_reg.data import Corpus, apply_control, select_audiences
from audience_reg.errors import InputError
from audience_reg.training.teacher import views
from audience_reg.training.teacher.fitting import AUDIENCE, AudienceTeacher

logger = logging.getLogger(__name__)

USER_TEXTS = ("description", "posts", "comment")
MAX_FOLLOWS = 10_000_000  # the teacher embeds them unasked, so their cost must be bounded


def teach(
    corpus: Corpus,
    rows: Sequence[int] | np.ndarray,
    labels: np.ndarray,
    *,
    use_audience: bool = True,
    control: str = "none",
    seed: int = 0,
    user_vectors: Any = None,
) -> AudienceTeacher:
    """Fit a teacher on these `rows` of a corpus, with their shares, their users' follows and their users' texts.

    `labels` has an entry for each article of the corpus, as `visible_labels` gives them; only `rows` are read.
    The teacher's `probabilities` follow the order of `rows`.
    """
    texts = corpus.texts()
    if len(labels) != len(texts):
        raise InputError(f"There are {len(labels)} labels for the corpus's {len(texts)} articles. Give one for each.")
    found = {}
    for kind in (None, *USER_TEXTS) if use_audience else ():
        audiences = select_audiences(corpus, rows, text=kind, size=views.MAX_WRITERS if kind else None)
        if len(audiences.indices):
            found[kind or AUDIENCE] = apply_control(audiences, control, seed)
    if user_vectors is None and AUDIENCE in found and len(corpus.follows) and (np.asarray(labels)[rows] < 0).any():
        user_vectors = _follow_vectors(corpus, rows, seed)
    return AudienceTeacher(use_audience, seed).fit(
        [texts[row] for row in rows],
        np.asarray(labels)[rows],
        audiences=found.pop(AUDIENCE, None),
        user_texts=found,
        user_vectors=user_vectors,
        num_labels=len(corpus.label_names),
    )


def _follow_vectors(corpus: Corpus, rows: Sequence[int] | np.ndarray, seed: int) -> Any:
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
