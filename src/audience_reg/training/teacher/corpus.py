"""A teacher with every view that a corpus has."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data import Audiences, Corpus, apply_control, select_audiences
from audience_reg.data.targets import is_labelled
from audience_reg.errors import InputError
from audience_reg.training.teacher import views
from audience_reg.training.teacher.fitting import AudienceTeacher
from audience_reg.training.teacher.memory import Job
from audience_reg.training.teacher.panel import AUDIENCE
from audience_reg.training.teacher.work import remembered

logger = logging.getLogger(__name__)

USER_TEXTS = {"description": ("users", "description"), "posts": ("posts", "text"), "comment": ("shares", "text")}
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
    text_vectors: Any = None,
    judge: bool = True,
) -> AudienceTeacher:
    """Fit a teacher on these `rows` of a corpus, with their shares, their users' follows and their users' texts.

    `labels` has an entry for each article of the corpus, as `visible_labels` gives them; only `rows` are read.
    `text_vectors`, and the teacher's results, have one for each of `rows`.
    """
    if len(labels) != (articles := len(corpus.articles)):
        raise InputError(f"There are {len(labels)} labels for the corpus's {articles} articles. Give one for each.")
    rows = np.arange(articles)[rows if len(rows) else slice(0)]
    labels = np.asarray(labels)[rows]
    options = {"control": control, "seed": seed, "user_vectors": user_vectors, "follows": not is_labelled(labels).all()}
    return AudienceTeacher(use_audience, seed).fit(
        corpus.text_column(rows),
        labels,
        num_labels=len(corpus.label_names),
        text_vectors=text_vectors,
        judge=judge,
        **(corpus_views(corpus, rows, **options) if use_audience else {"copies": corpus.copies[rows]}),
    )


def corpus_views(
    corpus: Corpus,
    rows: Sequence[int] | np.ndarray,
    *,
    control: str = "none",
    seed: int = 0,
    user_vectors: Any = None,
    follows: bool = True,
) -> dict[str, Any]:
    """The `audiences`, `user_texts`, `user_vectors` and `copies` of these rows, for `AudienceTeacher.fit`.

    Unless `user_vectors` are given or `follows` is false, they are made from the corpus's follows.
    """
    rows = np.arange(len(corpus.articles))[rows if len(rows) else slice(0)]
    require_room(corpus, rows, follows=follows and user_vectors is None)
    found = {kind: apply_control(audiences, control, seed) for kind, audiences in _audiences(corpus, rows).items()}
    if user_vectors is None and follows and AUDIENCE in found and len(corpus.follows):
        user_vectors = _follow_vectors(corpus, found[AUDIENCE].user_ids)
    audiences = found.pop(AUDIENCE, None)
    return {"audiences": audiences, "user_texts": found, "user_vectors": user_vectors, "copies": corpus.copies[rows]}


def require_room(corpus: Corpus, rows: np.ndarray, *, audience: bool = True, follows: bool = True) -> None:
    """Refuse these rows if a teacher of them would not fit in memory."""
    texts = corpus.table("articles").select(["title", "text"]).nbytes
    job = Job(len(rows), len(corpus.label_names), text_bytes=texts)
    if audience:
        edges = min(len(corpus.follows), MAX_FOLLOWS) * follows
        job = replace(job, shares=int(np.diff(corpus.share_offsets)[rows].sum()), follows=edges)
    job.require_memory()
    if audience and _kinds_of_text(corpus):  # choosing the users takes memory too, so the rest is checked first
        read = sum(map(views.characters_read, _audiences(corpus, rows).values()))
        replace(job, user_characters=read).require_memory()


def _kinds_of_text(corpus: Corpus) -> list[str]:
    columns = {kind: corpus.table(table)[column] for kind, (table, column) in USER_TEXTS.items()}
    return [kind for kind, column in columns.items() if column.null_count < len(column)]


@remembered
def _audiences(corpus: Corpus, rows: np.ndarray) -> dict[str, Audiences]:
    found = {AUDIENCE: select_audiences(corpus, rows, size=None)}
    for kind in _kinds_of_text(corpus):
        found[kind] = select_audiences(corpus, rows, text=kind, size=views.reading_limits(len(rows))[0])
    return {kind: audiences for kind, audiences in found.items() if len(audiences.indices)}


@remembered
def _follow_vectors(corpus: Corpus, sharers: pa.Array) -> Any:
    """ProNE on the follows from or to these users. None if they connect nobody."""
    from audience_reg.graph import FollowGraph, UserGraphEncoder  # numba takes a while to import

    follows = corpus.table("follows")
    near = pc.or_(pc.is_in(follows["follower"], sharers), pc.is_in(follows["followee"], sharers))
    kept = near.to_numpy().copy()
    if not kept.any():
        logger.warning(
            "The follows link nobody who shared a training article to another user, so the teacher goes without them. "
            "Check that shares and follows use the same ids."
        )
        return None
    if (count := kept.sum()) > MAX_FOLLOWS:
        kept[kept] = np.random.default_rng(0).random(count, dtype=np.float32) < MAX_FOLLOWS / count
    follows = follows.filter(kept)
    graph = FollowGraph.from_edges(follows["follower"], follows["followee"]).prune(keep=sharers)
    return UserGraphEncoder("prone", "followers", seed=0).fit(graph) if graph.num_edges else None
