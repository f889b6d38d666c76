"""A user's *record*: how much more than usual the articles that they shared belong to each class.

`members` is a 0/1 matrix of articles by users. A *surprise* is an article's label or pseudo-label, less their mean.
"""

from typing import Any

import numpy as np

from audience_reg.linalg import matmul

IMAGINED_SHARES = 2  # of average articles: the shrinkage that keeps a user with one share from deciding


def user_records(members: Any, surprises: np.ndarray, counted: Any) -> np.ndarray:
    """(users, C), from the (articles, C) `surprises`. `counted` (articles, 1) says which articles have one."""
    return (members.T @ surprises) / (members.T @ counted + IMAGINED_SHARES)


def pooled(totals: np.ndarray, voters: np.ndarray) -> np.ndarray:
    """From the sum of an audience's records to its evidence. Its `voters` are far from independent, hence the root."""
    return 2 * totals / np.sqrt(voters.clip(min=1))


def records_of_audiences(members: Any, surprises: np.ndarray) -> np.ndarray:
    """Shaped like `surprises`: the evidence of each article's users, whose records leave that article out."""
    others = members.getnnz(axis=0) - 1
    members = members[:, others > 0]
    shrinkage = (1 / (others + IMAGINED_SHARES))[others > 0, None].astype(np.float32)
    flat = surprises.reshape(len(surprises), -1)
    totals = matmul(members, shrinkage * matmul(members.T, flat)) - matmul(members, shrinkage) * flat
    return pooled(totals, members.getnnz(axis=1)[:, None].astype(np.float32)).reshape(surprises.shape)
