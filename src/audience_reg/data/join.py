"""Several corpora as one."""

import logging
from collections.abc import Iterator, Sequence
from itertools import combinations

import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.corpus import Corpus
from audience_reg.data.ingest.memory import open_table
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from audience_reg.data.loading import cached_draft, new_draft
from audience_reg.data.schema import COLUMNS, USER_COLUMNS
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

_ARTICLE_IDS = {"articles": "id", "shares": "article_id"}
_COUNTED = r"^\d{1,6}$"  # an id that a data set may well have made by counting its users


def join_corpora(corpora: Sequence[Corpus], users: str | None = None) -> Corpus:
    """Join corpora. Articles' ids become "NAME:ID", so none collide; one with the same id and text stays one article.

    Users keep their ids, so a user in two corpora is one user. With `users="separate"` their ids become "NAME:ID" too.
    Where the shared ids are small numbers, which may agree by chance, you must say "same" or "separate".

    An article without a `source` gets the name of its corpus. A split column is kept if every corpus has it.

    Example:
        >>> corpus = join_corpora([Corpus.load("monday"), Corpus.load("tuesday")], users="same")
    """
    if users not in (None, "same", "separate"):
        raise InputError(f'users is "{users}". Choose "same" or "separate".')
    if not corpora:
        raise InputError("There is no corpus to join. Pass at least one.")
    if len(corpora) == 1:
        return corpora[0]
    if len({corpus.fingerprint for corpus in corpora}) < len(corpora):
        raise InputError("The same corpus is given twice. Pass each one once.")
    tasks = {corpus.task for corpus in corpora if corpus.label_names}
    if REGRESSION in tasks and len(tasks) > 1:
        listed = "; ".join(f"{corpus.name}: {corpus.task}" for corpus in corpora)
        raise InputError(f"Classes and numbers cannot be learned as one task ({listed}). Join corpora of one kind.")
    if users is None:
        _require_known_users(corpora)
    if len({tuple(corpus.label_names) for corpus in corpora if corpus.label_names}) > 1:
        listed = "; ".join(f"{corpus.name}: {', '.join(corpus.label_names)}" for corpus in corpora)
        logger.warning("The corpora have different labels, and each stays a class of its own (%s)", listed)
    names: list[str] = []
    for corpus in corpora:
        base = corpus.name.replace(":", "-")
        names.append(next(n for k in range(len(corpora)) if (n := f"{base}-{k + 1}" if k else base) not in names))
    first: dict[tuple[str, int], str] = {}
    renamed = []
    for corpus, name in zip(corpora, names, strict=True):
        ids = corpus.table("articles")["id"].to_pylist()
        keys = zip(
            ids, map(hash, zip(corpus.table("articles")["title"].to_pylist(), corpus.texts(), strict=True)), strict=True
        )
        new_ids = pa.array([first.setdefault(key, f"{name}:{key[0]}") for key in keys], pa.string())
        renamed.append(dict(_renamed(corpus, name, new_ids, users == "separate", MULTI_LABEL in tasks)))
    joined = {table: pa.concat_tables([one[table] for one in renamed], promote_options="default") for table in COLUMNS}
    for column in joined["articles"].column_names:
        if column.startswith("split") and not all(_has(corpus.table("articles"), column) for corpus in corpora):
            joined["articles"] = joined["articles"].drop_columns(column)
    with new_draft() as draft:
        draft.twitter_ids = users != "separate" and all(corpus.twitter_ids for corpus in corpora)
        draft.joined = list(dict.fromkeys([*names, *(name for corpus in corpora for name in corpus.joined)]))
        for corpus in corpora:
            draft.skipped.update(corpus.skipped)
        for table, data in joined.items():
            draft.put(table, raw := open_table(draft, data, table))
            raw.stored = True
        return Corpus(cached_draft(draft, "+".join(names)))


def _user_ids(corpus: Corpus) -> pa.Array:
    chunks = [
        chunk for table, names in USER_COLUMNS.items() for name in names for chunk in corpus.table(table)[name].chunks
    ]
    return pa.chunked_array(chunks, pa.string()).unique()


def _require_known_users(corpora: Sequence[Corpus]) -> None:
    for (one, ours), (other, theirs) in combinations([(corpus, _user_ids(corpus)) for corpus in corpora], 2):
        shared = ours.filter(pc.is_in(ours, theirs))
        counted = pc.match_substring_regex(shared, _COUNTED).true_count
        if counted > len(shared) / 2 and not (one.twitter_ids and other.twitter_ids):
            raise InputError(
                f"{one.name} and {other.name} have {len(shared):,} user ids in common, but those are small numbers, "
                'which may agree by chance. Say whether they are the same people: users="same" or users="separate" '
                "(--users same, --users separate)."
            )


def _has(table: pa.Table, column: str) -> bool:
    return column in table.column_names and table[column].null_count < table.num_rows


def _renamed(corpus: Corpus, name: str, ids: pa.Array, separate: bool, lists: bool) -> Iterator[tuple[str, pa.Table]]:
    for table in COLUMNS:
        data = corpus.table(table)
        columns = dict(zip(data.column_names, data.columns, strict=True))
        if own := _ARTICLE_IDS.get(table):
            columns[own] = ids.take(pc.index_in(columns[own], corpus.table("articles")["id"].combine_chunks()))
        for column in USER_COLUMNS.get(table, []) if separate else ():
            columns[column] = pc.binary_join_element_wise(name, columns[column], ":")
        if table == "articles":
            columns["source"] = columns["source"].fill_null(name)
            if lists and corpus.task == SINGLE_LABEL:
                labels = [label and [label] for label in columns.pop("label").to_pylist()]
                columns["labels"] = pa.array(labels, pa.list_(pa.string()))
        yield table, pa.table(columns)
