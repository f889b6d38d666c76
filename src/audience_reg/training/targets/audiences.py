"""Join the training articles to their audiences, from `shares=`, `users=` and the rows' own columns."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg import data  # its readers are imported when they are first used
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.audiences import (
    USER_TEXTS,
    Audiences,
    group_comments,
    group_shares,
    parse_audiences,
    select_audiences,
)
from audience_reg.data.values import places
from audience_reg.errors import InputError, MissingColumn
from audience_reg.training.arguments import audience_size
from audience_reg.training.plan import Plan
from audience_reg.training.targets.users import NEEDS_IDS, Users, UserTable, UserVectors
from audience_reg.training.teacher.corpus import ids_and_texts, with_follows
from audience_reg.training.teacher.views import reading_limits
from audience_reg.training.training_set import WITHOUT_USERS, TrainingSet

if TYPE_CHECKING:
    from audience_reg.data import Corpus

logger = logging.getLogger(__name__)

Shares: TypeAlias = Any  # a `Corpus`, or anything that `read_shares` takes


def gather_audiences(training_set: TrainingSet, shares: Shares, users: Sequence[Users], plan: Plan) -> AudienceData:
    """The audience of each of `training_set.articles`. Shares of other articles are never read.

    The result's `ids` lists who shared each article, and its `texts` and `encoder` hold what else is known of those
    users. With no source of audiences, it is empty.
    """
    args = plan.args
    if shares is not None and "audience_ids" in training_set.columns:
        raise InputError("The rows have `audience_ids`, and there is a log in `shares=` too. Give one of them.")
    is_corpus = shares is not None and isinstance(shares, data.Corpus)
    if args.post_selection != "newest" and not is_corpus:
        raise InputError("post_selection chooses among a corpus's posts. Pass the `Corpus` as `shares=`.")
    if shares is None:
        audiences = AudienceData(_from_column(training_set, "audience_ids"))
    else:
        ids = training_set.ids.take(training_set.articles.first_row)
        audiences = _from_corpus(ids, shares, plan, users) if is_corpus else _from_log(ids, shares)

    writers = _from_column(training_set, "audience_texts")
    if writers is not None and len(writers.indices):
        audiences = replace(audiences, texts={**audiences.texts, "audience_texts": writers})
    if args.selection == "latest" and not is_corpus:
        audiences = audiences.map(Audiences.latest_first)
    if shares is None and training_set.has_audiences and not audiences:
        name = "audience_ids" if audiences.ids is not None else "audience_texts"
        cause = f"`{name}` is empty in all {len(training_set.labels)} training rows, or every user's text is empty"
        raise InputError(f"No training row has an audience: {cause}. {WITHOUT_USERS}")
    for source in users:
        audiences = _with_users(audiences, source)
    return audiences.with_control(args.control, args.seed)


def _from_log(ids: pa.Array, log: Shares) -> AudienceData:
    """Who shared each of these articles, in the log's order, and what they wrote when sharing."""
    try:
        shares = data.read_shares(log)
    except MissingColumn as error:  # the reader's advice names its `columns=`, which the trainer does not take
        raise InputError(
            f"{error.cause}Rename it, or read the log first and pass the result: "
            """`shares=audience_reg.data.read_shares(log, columns={"article_id": "YOURS", "user_id": "YOURS"})`."""
        ) from error
    matches = pc.index_in(shares["article_id"], ids)
    articles = matches.drop_null().to_numpy()
    if not len(articles):
        raise _no_match("No share is of a training row: the log's `article_id`s", shares["article_id"], ids)
    shares = shares.filter(matches.is_valid())
    sharers = group_shares(articles, shares["user_id"], len(ids), "`shares`")
    written = np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(shares["text"]), "").fill_null(False))
    comments = {"comment": group_comments(shares, written, articles[written], len(ids))} if len(written) else {}
    return AudienceData(sharers, comments)


def _from_column(training_set: TrainingSet, name: str) -> Audiences | None:
    if name not in training_set.columns:
        return None
    of_rows = parse_audiences(training_set.columns[name], f"`{name}`", texts=name == "audience_texts")
    return of_rows.take(training_set.articles.first_row)


def _from_corpus(ids: pa.Array, corpus: "Corpus", plan: Plan, users: Sequence[Users]) -> AudienceData:
    known_ids = corpus.table("articles")["id"].combine_chunks()
    matches = pc.index_in(ids, known_ids)
    rows = matches.drop_null()
    if not len(rows):
        raise _no_match("The corpus has none of the training rows: its `id`s", known_ids, ids)
    has_vectors = any(isinstance(source, UserVectors) for source in users)
    audiences = _of_corpus_rows(corpus, rows.to_numpy().astype(np.int64), plan, follows=not has_vectors)
    if len(rows) == len(ids):
        return audiences
    order = places(matches, rows)
    return audiences.map(lambda part: part.take(order))


def _of_corpus_rows(corpus: "Corpus", rows: np.ndarray, plan: Plan, *, follows: bool) -> AudienceData:
    """A teacher takes every kind of knowledge, whatever `user_source` names."""
    args = plan.args
    is_usual_choice = args.selection == "earliest" and args.post_selection == "newest"
    usual_size = reading_limits(len(rows)).users
    size = audience_size(args, automatic=usual_size)

    if plan.fits_teacher or args.user_source == "auto":
        audiences = ids_and_texts(corpus, rows)
    elif args.user_source == "graph":
        audiences = AudienceData(select_audiences(corpus, rows, size=None))
    else:
        audiences = AudienceData()
    if follows:
        audiences = with_follows(corpus, audiences)
    if audiences.ids is not None and args.selection == "latest":
        audiences = replace(audiences, ids=audiences.ids.latest_first())

    # Texts that were read for the teacher are read again only if the cosine losses ask for other users, or for more.
    texts = dict(audiences.texts)
    named = [args.user_source] if args.user_source in USER_TEXTS else []
    for kind in dict.fromkeys([*texts, *named]):
        already_read = usual_size if kind in texts else 0
        users_needed = None if size is None else max(size, already_read)
        if users_needed != already_read or not is_usual_choice:
            texts[kind] = select_audiences(
                corpus, rows, text=kind, size=users_needed, selection=args.selection, post_selection=args.post_selection
            )
    return replace(audiences, texts={kind: writers for kind, writers in texts.items() if len(writers.indices)})


def _no_match(subject: str, theirs: pa.Array, ours: pa.Array) -> InputError:
    example = f"such as {theirs[0].as_py()!r}" if len(theirs) else "of which there are none"
    return InputError(f"{subject}, {example}, match no `id`, such as {ours[0].as_py()!r}. Spell them alike.")


def _with_users(audiences: AudienceData, source: Users) -> AudienceData:
    """Add what one entry of `users=` knows."""
    ids = audiences.ids
    if ids is None and audiences.texts:
        raise InputError(NEEDS_IDS)
    if ids is None:
        raise InputError("`users=` needs to know who shared each article. Pass `shares=` too, or leave it out.")
    if isinstance(source, UserTable):
        name = "users" + "+" * sum(name.startswith("users") for name in audiences.texts)
        return replace(audiences, texts={**audiences.texts, name: _with_table_texts(ids, source)})
    if audiences.encoder is not None:
        raise InputError("`users=` has two graph encoders. Give one.")
    if not any(block.any() for block in source.knows(ids.user_ids)):
        raise InputError("The audiences' ids match no user that the graph encoder knows. Check that they agree.")
    return replace(audiences, encoder=source)


def _with_table_texts(ids: Audiences, table: UserTable) -> Audiences:
    writers = table.writers(ids)
    is_unknown = table.find(ids.user_ids) < 0
    if not len(writers.indices):
        unknown = f"the audiences' ids, such as {ids.user_ids[0].as_py()!r}, match no user in `users`"
        cause = unknown if is_unknown.all() else "every user's text is empty"
        raise InputError(f"`users=` adds nothing: {cause}. Correct it, or leave it out.")
    if is_unknown.any():
        logger.warning("%d ids in the audiences match no user in `users`, so they have no text.", is_unknown.sum())
    return writers


def source_kind(audiences: AudienceData, user_source: str) -> str | None:
    """The kind of knowledge in `audiences` that the argument `user_source` names, or None for all."""
    if user_source == "auto":
        return None
    kind = user_source
    if user_source == "graph":
        kind = USER_IDS if audiences.encoder is None else USER_VECTORS
    if kind not in audiences.kinds:
        raise InputError(
            f"user_source is {user_source!r}, and the training rows have {audiences.describe()}. "
            'Pass a `Corpus` that has it as `shares=`, or leave user_source at "auto".'
        )
    return kind
