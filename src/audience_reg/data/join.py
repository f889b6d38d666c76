"""Several corpora as one."""

import logging
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.corpus import Corpus
from audience_reg.data.loading import cached_tables, new_draft
from audience_reg.data.schema import COLUMNS
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

_ARTICLE_IDS = {"articles": ["id"], "shares": ["article_id"]}
_USER_IDS = {"shares": ["user_id"], "users": ["id"], "posts": ["user_id"], "follows": ["follower", "followee"]}


def join_corpora(corpora: Sequence[Corpus]) -> Corpus:
    """Join corpora. Ids become "NAME:ID", so none collide; only real Twitter account ids stay, and meet.

    An article without a `source` gets the name of its corpus. A split column is kept if every corpus has it.
    """
    if not corpora:
        raise InputError("There is no corpus to join. Pass at least one.")
    if len(corpora) == 1:
        return corpora[0]
    if len({corpus.fingerprint for corpus in corpora}) < len(corpora):
        raise InputError("The same corpus is given twice. Pass each one once.")
    if len({tuple(corpus.label_names) for corpus in corpora if corpus.label_names}) > 1:
        listed = "; ".join(f"{corpus.name}: {', '.join(corpus.label_names)}" for corpus in corpora)
        logger.warning("The corpora have different labels, and each stays a class of its own (%s)", listed)
    names: list[str] = []
    for corpus in corpora:
        base = corpus.name.replace(":", "-")
        names.append(next(n for k in range(len(corpora)) if (n := f"{base}-{k + 1}" if k else base) not in names))
    joined = {
        table: pa.concat_tables(
            [_renamed(corpus, table, name) for corpus, name in zip(corpora, names, strict=True)],
            promote_options="default",
        )
        for table in COLUMNS
    }
    for column in joined["articles"].column_names:
        if column.startswith("split") and not all(_has(corpus.table("articles"), column) for corpus in corpora):
            joined["articles"] = joined["articles"].drop_columns(column)
    with new_draft() as draft:
        draft.stored = True
        draft.twitter_ids = all(corpus.twitter_ids for corpus in corpora)
        for corpus in corpora:
            draft.skipped.update(corpus.skipped)
        return Corpus(cached_tables(joined, "+".join(names), draft))


def _has(table: pa.Table, column: str) -> bool:
    return column in table.column_names and table[column].null_count < table.num_rows


def _renamed(corpus: Corpus, table: str, name: str) -> pa.Table:
    data = corpus.table(table)
    columns = dict(zip(data.column_names, data.columns, strict=True))
    for column in _ARTICLE_IDS.get(table, []) + ([] if corpus.twitter_ids else _USER_IDS.get(table, [])):
        columns[column] = pc.binary_join_element_wise(name, columns[column], ":")
    if table == "articles":
        columns["source"] = columns["source"].fill_null(name)
    return pa.table(columns)
