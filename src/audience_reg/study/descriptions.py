"""What each class is, in a sentence of the user's. A class may be declared so before any article has its label."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from audience_reg.data import Corpus, Split
from audience_reg.data.ingest.label_columns import name_of
from audience_reg.data.ingest.table_files import from_file
from audience_reg.data.labels import REGRESSION
from audience_reg.data.loading import new_draft
from audience_reg.errors import InputError
from audience_reg.study.terminal import quiet_package

logger = logging.getLogger(__name__)

COLUMNS = ["label", "description"]


def read_descriptions(given: Mapping[str, str] | str | os.PathLike[str]) -> dict[str, str]:
    """From a table of `label` and `description`, or a dict. Names are spelled as a corpus spells its labels."""
    descriptions: dict[str, str] = {}
    for label, sentence in given.items() if isinstance(given, Mapping) else _rows(Path(given).expanduser()):
        name = name_of("" if label is None else label)
        if not name or not isinstance(sentence, str | None):
            raise InputError(f"Class descriptions need a label and a sentence, and one is {label!r} and {sentence!r}.")
        described = (sentence or "").strip() or name
        if descriptions.setdefault(name, described) != described:
            raise InputError(f'The class "{name}" has two descriptions. Keep one.')
    return descriptions


def _rows(path: Path) -> list[tuple[str, str]]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Class descriptions are a table of `label` and `description`.")
    with new_draft() as draft:
        raw = from_file(draft.db, path, str(path), COLUMNS, draft.scratch)
        positions = [raw.position(name) for name in COLUMNS]
        if None in positions:
            raise InputError(f"{path} has the columns {', '.join(raw.header)}. It needs `label` and `description`.")
        cells = ", ".join(f"c{position}::VARCHAR" for position in positions)
        return draft.db.sql(f"SELECT {cells} FROM {raw.table} WHERE {raw.filled}").fetchall()


def with_classes(corpus: Corpus, names: Iterable[str] | None) -> Corpus:
    """The corpus, with those of these names that no article has yet at the end of its `label_names`."""
    declared = [name for name in names or () if name not in corpus.label_names]
    if not declared:
        return corpus
    if corpus.task == REGRESSION:
        raise InputError(f"{corpus.name} has a number to predict, and no classes. Leave out the class descriptions.")
    logger.info("No article has the label %s yet. The descriptions declare it as a class.", " or ".join(declared))
    wider = copy.copy(corpus)
    wider.label_names = [*corpus.label_names, *declared]
    wider.fingerprint = f"{corpus.fingerprint}-{declared}"  # work that is remembered goes by it
    return wider


def known_under(split: Split, corpus: Corpus) -> Corpus:
    """`split.known(corpus)`, which keeps the classes that were declared."""
    with quiet_package():
        return with_classes(split.known(corpus), corpus.label_names)
