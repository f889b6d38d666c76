"""Users' timelines that hold nothing of a split's held-out articles."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg import Corpus

HEADLINE_CHARACTERS = 150  # of an article that has no title
MOST_POSTS = 30  # in one timeline


def with_timelines(corpus, split):
    """The corpus with stand-in timelines: the headlines of other training articles that each user shared.

    Every second training share of a user becomes a post, and is then no share any more. So no audience's timelines hold
    the headline of its own article, and a user with one share has no timeline.
    """
    articles = corpus.table("articles")
    shares = corpus.table("shares").select(["article_id", "user_id", "time"]).to_pandas()
    shares["row"] = np.repeat(np.arange(len(articles)), np.diff(corpus.share_offsets))
    shares = shares[shares["row"].isin(split.train)].sample(frac=1, random_state=0)
    turn = shares.groupby("user_id").cumcount()
    is_post = turn % 2 == 1

    posted = shares[is_post & (turn < 2 * MOST_POSTS)]
    headlines = pc.coalesce(articles["title"], pc.utf8_slice_codeunits(articles["text"], 0, HEADLINE_CHARACTERS))
    posts = pa.table({"user_id": posted["user_id"], "text": headlines.take(posted["row"].to_numpy())})
    kept = shares[~is_post].sort_index().drop(columns="row")
    return Corpus.from_tables(articles, kept, posts=posts, name=corpus.name)


def without_held_out_posts(corpus, split):
    """The corpus without any post whose text its user also wrote under an article outside the training set."""
    is_held_out = ~np.isin(np.arange(len(corpus.articles)), split.train)
    shares = corpus.table("shares")
    answers = shares.filter(np.repeat(is_held_out, np.diff(corpus.share_offsets))).to_pandas()
    posts = corpus.table("posts").to_pandas()
    answers_held_out = posts["id"].notna() & posts["id"].isin(answers["id"])
    answers_held_out |= posts.set_index(["user_id", "text"]).index.isin(
        list(zip(answers["user_id"], answers["text"], strict=True))
    )
    tables = (
        corpus.table("articles"),
        shares,
        corpus.table("users"),
        posts[~answers_held_out],
        corpus.table("follows"),
    )
    return Corpus.from_tables(*tables, name=corpus.name)
