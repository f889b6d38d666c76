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
from audience_reg.data.corpus import Corpus, article_texts
from audience_reg.data.erasing import erase_users
from audience_reg.data.join import join_corpora
from audience_reg.data.rows import load_follows, read_articles, read_shares
from audience_reg.data.splits import SPLIT_METHODS, Split, make_splits
from audience_reg.data.synthetic import synthetic_corpus
from audience_reg.data.visible import visible_labels
