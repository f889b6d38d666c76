"""What is known of each training row's audience, gathered from the rows, a share log and `users=`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg import data
from audience_reg.data.audiences import Audiences, group_shares, members, parse_audiences
from audience_reg.errors import InputError
from audience_reg.training.users import BLOCK, InlineTexts, Users, UserTable, UserVectors

logger = logging.getLogger(__name__)

ID_COLUMNS = ("id", "article_id")
WITHOUT_USERS = "To train without users, set article_user_weight and user_user_weight to 0."


@dataclass(frozen=True)
class Sharers:
    """The audiences of the training rows, in their order.

    Attributes:
        ids: Who shared each article.
        texts: Each kind of users' text, by name.
        encoder: Gives `ids` vectors through `encode(user_ids)`.
        ids_count: False where only the texts or the encoder are to feed the cosine losses.
        copies: A number for each row, shared by copies of one text. Default: equal texts.
        for_teacher: What the teacher sees, if that is something else.
    """

    ids: Audiences | None = None
    texts: Mapping[str, Audiences] = field(default_factory=dict)
    encoder: Any = None
    ids_count: bool = True
    copies: np.ndarray | None = None
    for_teacher: "Sharers | None" = None

    def __bool__(self) -> bool:
        return any(one is not None and len(one.indices) for one in (self.ids, *self.texts.values()))

    def teacher_options(self) -> dict[str, Any]:
        views = {"audiences": self.ids, "user_texts": self.texts, "user_vectors": self.encoder} if self else {}
        return {**views, "copies": self.copies}

    def describe(self) -> str:
        parts = [f"{len(one.user_ids):,} users' texts ({name})" for name, one in self.texts.items()]
        if self.ids is not None:
            shared = np.count_nonzero(np.diff(self.ids.indptr))
            parts.insert(
                0, f"{len(self.ids.indices):,} shares of {shared:,} articles by {len(self.ids.user_ids):,} users"
            )
        return ", ".join(parts + ["users' vectors"] * (self.encoder is not None)) or "no audiences"


def gather(columns: Mapping[str, Any], log: Any, users: list[Users]) -> Sharers:
    """Join it all up. `columns` are those of the training rows. With no source of audiences, the result is empty."""
    if isinstance(log, Sharers):
        return log
    ids = None
    texts: dict[str, Audiences] = {}
    if log is not None:
        ids, texts = _from_log(columns, log)
    elif "audience_ids" in columns:
        ids = parse_audiences(columns["audience_ids"], "`audience_ids`")
    if "audience_texts" in columns:
        texts["audience_texts"] = parse_audiences(columns["audience_texts"], "`audience_texts`", texts=True)
    sharers = Sharers(ids, {name: one for name, one in texts.items() if len(one.indices)})
    if (ids is not None or texts) and not sharers:
        name = "audience_texts" if ids is None else "audience_ids"
        blank = ids is None and any(len(row) for row in _rows(columns[name]) if hasattr(row, "__len__"))
        cause = (
            "every user's text is empty" if blank else f"`{name}` is empty in all {len(columns[name])} training rows"
        )
        raise InputError(f"No training row has an audience: {cause}. {WITHOUT_USERS}")
    for source in users:
        if ids is None and texts and not isinstance(source, InlineTexts):
            raise InputError("`users=` is for rows with `audience_ids`, and these have `audience_texts`. Leave it out.")
        if ids is not None and isinstance(source, UserTable):
            name = "users" + "+" * sum(name.startswith("users") for name in sharers.texts)
            sharers = replace(sharers, texts={**sharers.texts, name: _from_table(ids, source)})
        elif ids is not None and isinstance(source, UserVectors):
            if sharers.encoder is not None:
                raise InputError("`users=` has two graph encoders. Give one.")
            blocks = (ids.user_ids[start : start + BLOCK].to_pylist() for start in range(0, len(ids.user_ids), BLOCK))
            if not any((source.encode(block) != -1).any() for block in blocks):
                raise InputError(
                    "The audiences' ids match no user that the graph encoder knows. Check that they agree."
                )
            sharers = replace(sharers, encoder=source)
    return sharers


def _rows(column: Any) -> list[Any]:
    return column.to_pylist() if hasattr(column, "to_pylist") else column


def _from_log(columns: Mapping[str, Any], log: Any) -> tuple[Audiences, dict[str, Audiences]]:
    """Only the shares of training rows are read, so those of test articles change nothing."""
    if "audience_ids" in columns:
        raise InputError("The rows have `audience_ids`, and there is a log in `shares=` too. Give one of them.")
    name = next((name for name in ID_COLUMNS if name in columns), None)
    if name is None:
        raise InputError("`shares=` is joined to the training rows by their `id` column, and they have none. Keep it.")
    whole = [
        int(one) if isinstance(one, float) and abs(one) < 2**24 and one % 1 == 0 else one
        for one in _rows(columns[name])
    ]
    ids = pa.array([next(iter(members([one], f"`{name}`")), "").strip() for one in whole], pa.string())
    distinct = pc.unique(ids)
    shares = data.read_shares(log)
    places = pc.index_in(shares["article_id"], distinct)
    if places.null_count == len(places):
        theirs = f"such as {shares['article_id'][0].as_py()!r}" if len(shares) else "of which there are none"
        raise InputError(
            f"No share is of a training row: the log's `article_id`s, {theirs}, match no `{name}`, "
            f"such as {ids[0].as_py()!r}. Spell them alike."
        )
    shares = shares.append_column("place", places).filter(places.is_valid())
    if "time" in shares.column_names:
        shares = shares.sort_by("time")
    articles, rows = shares["place"].to_numpy(), pc.index_in(ids, distinct).to_numpy()
    found = group_shares(articles, shares["user_id"], len(distinct), "`shares`").take(rows)
    if "text" not in shares.column_names:
        return found, {}
    return found, {"comment": group_shares(articles, shares["text"], len(distinct), "`shares`", texts=True).take(rows)}


def _from_table(ids: Audiences, table: UserTable) -> Audiences:
    """The same audiences with their users' text. A user without any takes no place."""
    names = ids.user_ids
    rows = np.concatenate(
        [table.find(names[start : start + BLOCK].to_pylist()) for start in range(0, len(names), BLOCK)]
    )
    written = table.has_text(rows)
    if not written.any():
        unknown = f"the audiences' ids, such as {names[0].as_py()!r}, match no user in `users`"
        cause = "every user's text is empty" if (rows >= 0).any() else unknown
        raise InputError(f"`users=` adds nothing: {cause}. Correct it, or leave it out.")
    if (rows < 0).any():
        logger.warning("%d ids in `audience_ids` match no user in `users`, so they have no text.", (rows < 0).sum())
    kept = ids.only(written).compact()
    return replace(kept, texts=table.text_column(rows[written]))
