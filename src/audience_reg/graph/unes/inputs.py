"""Check the audiences, labels and texts that the UNES classifier is given, and bring them into one form."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from audience_reg.data.audiences import parse_audiences
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.features import CHARACTERS, WORDS
from audience_reg.graph.follow_graph import as_text
from audience_reg.graph.sparse import degrees
from audience_reg.masking import Masks, mask

LEAST_OVERLAP = 0.1


def _headline(text: str) -> str:
    """Character n-grams are costly, so they read only the start of a text, where the title is."""
    return text[:300].lower()


# Saved classifiers rely on these. `read_texts` has masked the texts already.
TEXT_VIEWS: dict[str, dict[str, Any]] = {
    "words": {**WORDS, "masks": ()},
    "characters": {**CHARACTERS, "preprocessor": _headline, "masks": ()},
}
VERSION_1_TOKENS = {"words": r"\w+|[^\w\s]", "characters": None}


def read_texts(texts: Any, rows: np.ndarray, characters: int | None, masks: Masks) -> list[str]:
    """The start of these rows of a list, or of an Arrow, NumPy or pandas column.

    They are masked before they are cut, since no mask would know half an address.
    """
    chosen = as_list(texts.take(rows)) if hasattr(texts, "take") else (texts[row] for row in rows.tolist())
    return ["" if pd.isna(text) else mask(str(text), masks).strip()[:characters] for text in chosen]


def audience_matrix(audiences: Any, **columns: Any) -> tuple[pa.Array, csr_array]:
    """The distinct users, and a 0/1 matrix of articles by them. Each of `columns` needs an entry for each article."""
    audiences = parse_audiences(audiences)
    for name, values in columns.items():
        if values is not None and len(values) != len(audiences):
            raise InputError(f"There are {len(audiences):,} audiences and {len(values):,} {name}. Give one for each.")
    return as_text(audiences.user_ids, "audiences"), csr_array(audiences.matrix())


def little_overlap(audiences: csr_array, known: np.ndarray) -> str:
    """The start of a complaint if under a tenth of the audiences hold a known user. `known` counts those of each."""
    met = np.count_nonzero(known)
    total = np.count_nonzero(degrees(audiences))
    if met >= LEAST_OVERLAP * total:
        return ""
    return f"The audiences hardly meet the graph: {met:,} of {total:,} hold a user who"


def require_overlap(user_ids: pa.Array, audiences: csr_array, known: np.ndarray | None) -> None:
    """Refuse training audiences of which too few hold a `known` user; for co-share (None), a repeat sharer."""
    if not audiences.nnz:
        raise InputError("No training article has an audience. Add the users who shared each article.")
    wanted = np.bincount(audiences.indices, minlength=len(user_ids)) > 1 if known is None else known
    found = little_overlap(audiences, audiences @ wanted)
    if not found:
        return
    if known is None:
        raise InputError(
            f"{found} shared another training article too. co-share needs users who come back: "
            "check that a user has the same id in every article, or add more shares."
        )
    raise InputError(
        f"{found} has an edge in it; {user_ids[int(known.argmin())].as_py()!r}, for one, has none. "
        "Check that shares and follows use the same ids, or use the relation co-share."
    )


def number_labels(labels: Any) -> tuple[list[Any], np.ndarray]:
    """The sorted names, and each article's place among them or -1."""
    values = pd.Series(as_list(labels))
    if any(isinstance(value, list | tuple | set | np.ndarray) for value in values):
        raise InputError("UNES gives each article one label, and `labels` holds lists. Give a name or number for each.")
    values = values.mask(values < 0 if pd.api.types.is_numeric_dtype(values) else values == "")
    numbers, names = pd.factorize(values.convert_dtypes(), sort=True)
    if len(names) < 2:
        raise InputError(f"Training needs labels of two classes or more, and these have {names.tolist()}.")
    return names.tolist(), numbers
