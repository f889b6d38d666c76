"""Join the training rows to their audiences, from `shares=`, `users=` and the rows' own columns."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data import Audiences, Corpus, parse_audiences, read_shares, select_audiences
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.audiences import USER_TEXTS, group_shares, members
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.parallel import blocks
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size
from audience_reg.training.targets.users import BLOCK, Users, UserTable, UserVectors
from audience_reg.training.teacher.corpus import corpus_audiences, follow_encoder
from audience_reg.training.teacher.views import reading_limits

logger = logging.getLogger(__name__)

ID_COLUMNS = ("id", "article_id")
WITHOUT_USERS = "To train without users, set article_user_weight and user_user_weight to 0."
LARGEST_EXACT_FLOAT = 2**24  # in float32, which a data set's format may have turned whole ids into

Shares = Any  # a `Corpus`, or anything that `read_shares` takes
Columns = Mapping[str, Any]  # the training rows' columns, each a list or an Arrow array


def gather_audiences(
    columns: Columns, shares: Shares, users: Sequence[Users], args: AudienceTrainingArguments, *, teach: bool
) -> AudienceData:
    """The audiences of the training rows, in their order. Shares of other articles are never read.

    With no source of audiences, the result is empty. `teach` says that a teacher will read it, which takes every kind
    of knowledge whatever `args.user_source` names.
    """
    if shares is not None and "audience_ids" in columns:
        raise InputError("The rows have `audience_ids`, and there is a log in `shares=` too. Give one of them.")
    if isinstance(shares, Corpus):
        has_vectors = any(isinstance(source, UserVectors) for source in users)
        audiences = _from_corpus(columns, shares, args, teach=teach, follows=not has_vectors)
    else:
        audiences = _from_columns(columns) if shares is None else _from_log(columns, shares)
        if args.post_selection != "newest":
            raise InputError("post_selection chooses among a corpus's posts. Pass the `Corpus` as `shares=`.")
    if "audience_texts" in columns:
        audiences = _with_inline_texts(audiences, columns["audience_texts"])
    if args.selection == "latest" and not isinstance(shares, Corpus):
        audiences = audiences.map(Audiences.latest_first)
    if shares is None and not audiences and {"audience_ids", "audience_texts"} & set(columns):
        raise InputError(f"No training row has an audience: {_why_nobody(columns)}. {WITHOUT_USERS}")
    for source in users:
        audiences = _with_users(audiences, source)
    return audiences.with_control(args.control, args.seed)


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


def _from_columns(columns: Columns) -> AudienceData:
    if "audience_ids" not in columns:
        return AudienceData()
    return AudienceData(parse_audiences(columns["audience_ids"], "`audience_ids`"))


def _with_inline_texts(audiences: AudienceData, column: Any) -> AudienceData:
    writers = parse_audiences(column, "`audience_texts`", texts=True)
    if not len(writers.indices):
        return audiences
    return replace(audiences, texts={**audiences.texts, "audience_texts": writers})


def _why_nobody(columns: Columns) -> str:
    name = "audience_ids" if "audience_ids" in columns else "audience_texts"
    lists = as_list(columns[name])
    if name == "audience_texts" and any(len(row) for row in lists if hasattr(row, "__len__")):
        return "every user's text is empty"
    return f"`{name}` is empty in all {len(lists)} training rows"


def _from_corpus(
    columns: Columns, corpus: Corpus, args: AudienceTrainingArguments, *, teach: bool, follows: bool
) -> AudienceData:
    ids = _article_ids(columns)
    known_ids = corpus.table("articles")["id"].combine_chunks()
    row_in_corpus = pc.index_in(ids, known_ids)
    if row_in_corpus.null_count == len(ids):
        raise _no_match("The corpus has none of the training rows: its `id`s", known_ids, ids)
    rows = pc.unique(row_in_corpus.drop_null())
    audiences = _of_corpus_rows(corpus, rows.to_numpy().astype(np.int64), args, teach=teach, follows=follows)
    if len(rows) == len(ids):
        return audiences
    places = pc.index_in(row_in_corpus, rows).fill_null(-1).to_numpy()  # a row may repeat, or not be in the corpus
    return audiences.map(lambda part: part.take(places))


def _of_corpus_rows(
    corpus: Corpus, rows: np.ndarray, args: AudienceTrainingArguments, *, teach: bool, follows: bool
) -> AudienceData:
    choice = {"selection": args.selection, "post_selection": args.post_selection}
    is_usual_choice = args.selection == "earliest" and args.post_selection == "newest"
    size = audience_size(args, automatic=reading_limits(len(rows)).users)

    if teach or args.user_source == "auto":
        audiences = corpus_audiences(corpus, rows, follows=follows)
    elif args.user_source == "graph":
        ids = select_audiences(corpus, rows, size=None)
        has_follows = follows and len(corpus.follows) and len(ids.indices)
        audiences = AudienceData(ids, encoder=follow_encoder(corpus, ids.user_ids) if has_follows else None)
    else:
        audiences = AudienceData()
    if audiences.ids is not None and args.selection == "latest":
        audiences = replace(audiences, ids=audiences.ids.latest_first())

    # Texts that were read for the teacher are read again only if the cosine losses ask for other users, or for more.
    texts = dict(audiences.texts)
    named = [args.user_source] if args.user_source in USER_TEXTS else []
    for kind in dict.fromkeys([*texts, *named]):
        already_read = reading_limits(len(rows)).users if kind in texts else 0
        users_needed = None if size is None else max(size, already_read)
        if users_needed != already_read or not is_usual_choice:
            texts[kind] = select_audiences(corpus, rows, text=kind, size=users_needed, **choice)
    return replace(audiences, texts={kind: writers for kind, writers in texts.items() if len(writers.indices)})


def _from_log(columns: Columns, log: Shares) -> AudienceData:
    ids = _article_ids(columns)
    distinct = pc.unique(ids)
    shares = _read_log(log)
    places = pc.index_in(shares["article_id"], distinct)
    if places.null_count == len(places):
        raise _no_match("No share is of a training row: the log's `article_id`s", shares["article_id"], ids)
    shares = shares.append_column("place", places).filter(places.is_valid())

    sharers = group_shares(shares["place"].to_numpy(), shares["user_id"], len(distinct), "`shares`")
    comments = _comments(shares, len(distinct))
    audiences = AudienceData(sharers, {"comment": comments} if len(comments.indices) else {})
    rows = pc.index_in(ids, distinct).to_numpy()
    return audiences.map(lambda part: part.take(rows))


def _read_log(log: Shares) -> pa.Table:
    """The reader's advice on a missing column names its `columns=`, which the trainer does not take."""
    try:
        return read_shares(log)
    except InputError as error:
        cause, advice, _ = str(error).partition("Rename one, or map it")
        if not advice:
            raise
        raise InputError(
            f"{cause}Rename it, or read the log first and pass the result: `shares=audience_reg.data.read_shares(log, "
            """columns={"article_id": "YOURS", "user_id": "YOURS"})`."""
        ) from error


def _comments(shares: pa.Table, articles: int) -> Audiences:
    """What users wrote when sharing. A comment belongs to one share, so two people who wrote the same stay apart."""
    written = shares.filter(pc.not_equal(pc.utf8_trim_whitespace(shares["text"]), ""))
    keys = pc.binary_join_element_wise(written["user_id"], written["article_id"], "\t").cast(pa.large_string())
    found = group_shares(written["place"].to_numpy(), keys, articles, "`shares`")
    texts = written["text"].cast(pa.large_string()).take(pc.index_in(found.user_ids, keys))
    return replace(found, texts=texts.combine_chunks())


def _article_ids(columns: Columns) -> pa.Array:
    """The training rows' ids, as text."""
    name = next((name for name in ID_COLUMNS if name in columns), None)
    if name is None:
        raise InputError("`shares=` is joined to the training rows by their `id` column, and they have none. Keep it.")
    column = columns[name]
    if isinstance(column, pa.ChunkedArray) and column.type in (pa.string(), pa.large_string()):
        return pc.utf8_trim_whitespace(column).fill_null("").cast(pa.string()).combine_chunks()
    return pa.array([_id_as_text(value, name) for value in as_list(column)], pa.string())


def _id_as_text(value: object, column: str) -> str:
    if isinstance(value, float) and abs(value) < LARGEST_EXACT_FLOAT and value.is_integer():
        value = int(value)
    found = members([value], f"`{column}`")
    return found[0].strip() if found else ""


def _no_match(subject: str, theirs: pa.Array, ours: pa.Array) -> InputError:
    example = f"such as {theirs[0].as_py()!r}" if len(theirs) else "of which there are none"
    return InputError(f"{subject}, {example}, match no `id`, such as {ours[0].as_py()!r}. Spell them alike.")


def _with_users(audiences: AudienceData, source: Users) -> AudienceData:
    """Add what one entry of `users=` knows."""
    ids = audiences.ids
    if ids is None:
        if audiences.texts:
            raise InputError("`users=` is for rows with `audience_ids`, and these have `audience_texts`. Leave it out.")
        raise InputError("`users=` needs to know who shared each article. Pass `shares=` too, or leave it out.")
    if isinstance(source, UserTable):
        name = "users" + "+" * sum(name.startswith("users") for name in audiences.texts)
        return replace(audiences, texts={**audiences.texts, name: _with_table_texts(ids, source)})

    assert isinstance(source, UserVectors)
    if audiences.encoder is not None:
        raise InputError("`users=` has two graph encoders. Give one.")
    vectors = (source.encode(ids.user_ids[block].to_pylist()) for block in blocks(len(ids.user_ids), BLOCK))
    if not any((block != -1).any() for block in vectors):
        raise InputError("The audiences' ids match no user that the graph encoder knows. Check that they agree.")
    return replace(audiences, encoder=source)


def _with_table_texts(ids: Audiences, table: UserTable) -> Audiences:
    """The same audiences with their users' text. A user without any takes no place."""
    names = ids.user_ids
    rows = np.concatenate([table.find(names[block].to_pylist()) for block in blocks(len(names), BLOCK)])
    has_text = table.has_text(rows)
    if not has_text.any():
        unknown = f"the audiences' ids, such as {names[0].as_py()!r}, match no user in `users`"
        cause = "every user's text is empty" if (rows >= 0).any() else unknown
        raise InputError(f"`users=` adds nothing: {cause}. Correct it, or leave it out.")
    if (rows < 0).any():
        logger.warning("%d ids in `audience_ids` match no user in `users`, so they have no text.", (rows < 0).sum())
    return replace(ids.only(has_text).compact(), texts=table.text_column(rows[has_text]))
