"""A teacher with every view that a corpus has."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.audience_data import AudienceData, Encoder
from audience_reg.data.audiences import Audiences, select_audiences
from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.storage.memo import memoize
from audience_reg.training.teacher import parts, views
from audience_reg.training.teacher.classes import describe_classes
from audience_reg.training.teacher.fitting import AudienceTeacher
from audience_reg.training.teacher.inputs import StoredTexts

if TYPE_CHECKING:
    from audience_reg.data.corpus import Corpus

logger = logging.getLogger(__name__)

# Each kind of users' text, with the table and the column that hold it.
TEXT_COLUMNS = {"description": ("users", "description"), "posts": ("posts", "text"), "comment": ("shares", "text")}
MAX_FOLLOWS = 10_000_000  # the teacher embeds them unasked, so their cost must be bounded


def teach(
    corpus: Corpus,
    rows: Sequence[int] | np.ndarray,
    labels: np.ndarray,
    *,
    use_audience: bool = True,
    control: str = "none",
    seed: int = 0,
    user_vectors: Encoder | None = None,
    text_vectors: np.ndarray | None = None,
    class_descriptions: Mapping[str, str] | None = None,
    class_vectors: np.ndarray | None = None,
    judge: bool = True,
) -> AudienceTeacher:
    """Fit a teacher on some articles of a corpus, with their shares, their users' follows and their users' texts.

    Args:
        corpus: The corpus.
        rows: The training articles. The teacher's results have an entry for each of these.
        labels: An entry for each article of the corpus, as `visible_labels` gives them. Only `rows` are read.
        use_audience: False judges by the text alone, which is self-training.
        control: "shuffled" or "recomposed" breaks the link between articles and their audiences.
        seed: Seeds the folds, the permutation test and the control.
        user_vectors: Anything with `encode(user_ids)`. By default the vectors are made from the corpus's follows.
        text_vectors: (len(rows), D) vectors of the articles from a pretrained model.
        class_descriptions: A sentence for some classes, by their names. The others are described by their names.
        class_vectors: (C, D) vectors of each class's sentence or name, from the model that gave `text_vectors`.
        judge: False stops after the test of the audiences.

    Returns:
        The fitted teacher.

    Example:
        >>> split = make_splits(corpus, "stratified")[0]
        >>> teacher = teach(corpus, split.train, visible_labels(corpus, split, count=64))
        >>> guesses = teacher.judged.argmax(axis=1)
    """
    articles = len(corpus.articles)
    if len(labels) != articles:
        raise InputError(f"There are {len(labels)} labels for the corpus's {articles} articles. Give one for each.")
    rows = np.arange(articles)[rows if len(rows) else slice(0)]
    labels = np.asarray(labels)[rows]
    audiences = AudienceData()
    if use_audience:
        audiences = ids_and_texts(corpus, rows)
        if user_vectors is None and not is_labelled(labels).all():
            audiences = with_follows(corpus, audiences)
        audiences = audiences.with_control(control, seed)
    return AudienceTeacher(use_audience, seed).fit(
        StoredTexts(corpus, rows) if len(rows) > parts.PART_ARTICLES else corpus.text_column(rows),
        labels,
        audiences=audiences.ids,
        user_texts=audiences.texts,
        user_vectors=audiences.encoder if user_vectors is None else user_vectors,
        num_labels=len(corpus.label_names),
        text_vectors=text_vectors,
        class_descriptions=describe_classes(corpus.label_names, class_descriptions),
        class_vectors=class_vectors,
        judge=judge,
    )


def with_follows(corpus: Corpus, audiences: AudienceData) -> AudienceData:
    """With users' vectors from the follow graph, if the corpus has one."""
    if audiences and len(corpus.follows):
        return replace(audiences, encoder=follow_encoder(corpus, audiences.parts[0].user_ids))
    return audiences


@memoize
def ids_and_texts(corpus: Corpus, rows: np.ndarray) -> AudienceData:
    """Who shared these articles, and all that those users wrote. No other article's shares are read."""
    if np.array_equal(rows, np.arange(len(corpus.articles))):  # the corpus holds these already, and they can be large
        user_ids, users = corpus.sharers
        ids = Audiences(corpus.share_offsets, users, user_ids)
    else:
        ids = select_audiences(corpus, rows, size=None)
    if not len(ids.indices):
        return AudienceData()
    texts: dict[str, Audiences] = {}
    for kind, (table, column) in TEXT_COLUMNS.items():
        if pc.count(corpus.table(table)[column]).as_py():
            texts[kind] = select_audiences(corpus, rows, text=kind, size=views.reading_limits(len(rows)).users)
    return AudienceData(ids, {kind: writers for kind, writers in texts.items() if len(writers.indices)})


@memoize
def follow_encoder(corpus: Corpus, sharers: pa.Array) -> Encoder | None:
    """ProNE on the follows from or to these users. None if they connect nobody."""
    from audience_reg.graph import FollowGraph, UserGraphEncoder  # slow to import, and few corpora have follows

    follows = corpus.table("follows")
    touches_sharer = pc.or_(pc.is_in(follows["follower"], sharers), pc.is_in(follows["followee"], sharers))
    kept = touches_sharer.to_numpy().copy()
    count = kept.sum()
    if not count:
        logger.warning(
            "The follows link nobody who shared a training article to another user, so the teacher goes without them. "
            "Check that shares and follows use the same ids."
        )
        return None
    if count > MAX_FOLLOWS:
        kept[kept] = np.random.default_rng(0).random(count, dtype=np.float32) < MAX_FOLLOWS / count
    follows = follows.filter(kept)
    graph = FollowGraph.from_edges(follows["follower"], follows["followee"]).prune(keep=sharers)
    return UserGraphEncoder("prone", "followers", seed=0).fit(graph) if graph.num_edges else None
