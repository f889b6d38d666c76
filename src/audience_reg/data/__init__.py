"""Corpora: reading them, choosing audiences, splitting and auditing."""

from audience_reg.data.audiences import (
    CONTROLS,
    POST_SELECTIONS,
    SELECTIONS,
    Audiences,
    apply_control,
    parse_audiences,
    recompose_audiences,
    select_audiences,
    shuffle_audiences,
)
from audience_reg.data.audit import audit
from audience_reg.data.corpus import Corpus, article_texts, load_follows, read_articles
from audience_reg.data.join import join_corpora
from audience_reg.data.splits import SPLIT_METHODS, Split, make_splits, visible_labels
from audience_reg.data.synthetic import synthetic_corpus
