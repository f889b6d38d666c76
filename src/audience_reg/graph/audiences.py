"""Audiences as a matrix, and how far they meet a graph."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from audience_reg.data import parse_audiences
from audience_reg.errors import InputError
from audience_reg.graph.ids import as_text
from audience_reg.graph.sparse import degrees

LEAST_OVERLAP = 0.1


def audience_matrix(audiences: Any) -> tuple[pa.Array, csr_array]:
    """The distinct users, and a 0/1 matrix of articles by them, from `Audiences` or a list of ids per article."""
    audiences = parse_audiences(audiences)
    return as_text(audiences.user_ids, "audiences"), csr_array(audiences.matrix())


def first_sharers(audiences: csr_array, counted: np.ndarray, most: float) -> csr_array:
    """Each audience while it had `most` of the `counted` users. Rows must still list users in the order of sharing."""
    so_far = np.concatenate([[0], np.cumsum(counted[audiences.indices])])
    early = so_far[1:] - np.repeat(so_far[audiences.indptr[:-1]], degrees(audiences)) <= most
    indptr = np.concatenate([[0], np.cumsum(early)])[audiences.indptr]
    return csr_array((audiences.data[early], audiences.indices[early], indptr), audiences.shape)


def compact(audiences: csr_array) -> tuple[np.ndarray, csr_array]:
    """The users who are in these audiences, and the matrix with their columns alone."""
    users, columns = np.unique(audiences.indices, return_inverse=True)
    return users, csr_array((audiences.data, columns, audiences.indptr), (audiences.shape[0], len(users)))


def require_overlap(user_ids: pa.Array, audiences: csr_array, known: np.ndarray | None) -> None:
    """Refuse training audiences of which under a tenth hold a `known` user; for co-share (None), a repeat sharer."""
    total = np.count_nonzero(degrees(audiences))
    if not total:
        raise InputError("No training article has an audience. Add the users who shared each article.")
    wanted = np.bincount(audiences.indices, minlength=len(user_ids)) > 1 if known is None else known
    met = np.count_nonzero(audiences @ wanted.astype(np.float32))
    if met >= LEAST_OVERLAP * total:
        return
    found = f"The audiences hardly meet the graph: {met:,} of {total:,} hold a user who"
    if known is None:
        raise InputError(
            f"{found} shared another training article too. co-share needs users who come back: "
            "check that a user has the same id in every article, or add more shares."
        )
    raise InputError(
        f"{found} has an edge in it; {user_ids[int(known.argmin())].as_py()!r}, for one, has none. "
        "Check that shares and follows use the same ids, or use the relation co-share."
    )
