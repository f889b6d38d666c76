"""Corpora: reading them, choosing audiences, splitting and auditing."""

from audience_reg.data.audiences import (
    CONTROLS,
    POST_SELECTIONS,
    SELECTIONS,
    Audiences,
    apply_control,
    recompose_audiences,
    select_audiences,
    shuffle_audiences,
)
from audience_reg.data.audit import audit
from audience_reg.data.corpus import Corpus, article_texts, load_follows, read_articles
from audience_reg.data.join import join_corpora
from audience_reg.data.splits import SPLIT_METHODS, Split, make_splits, visible_labels
from audience_reg.data.synthetic import synthetic_corpus

__all__ = [
    "CONTROLS",
    "POST_SELECTIONS",
    "SELECTIONS",
    "SPLIT_METHODS",
    "Audiences",
    "Corpus",
    "Split",
    "apply_control",
    "article_texts",
    "audit",
    "join_corpora",
    "load_follows",
    "make_splits",
    "read_articles",
    "recompose_audiences",
    "select_audiences",
    "shuffle_audiences",
    "synthetic_corpus",
    "visible_labels",
]
