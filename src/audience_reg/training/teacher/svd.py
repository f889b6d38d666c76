"""The leading components of a wide sparse matrix, by a randomised SVD of a sample of its rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse import csr_matrix

from audience_reg.parallel import in_blocks
from audience_reg.training.teacher.sparse import column_filter, matmul
from audience_reg.training.teacher.terms import Terms

MAX_ENTRIES = 6_000_000  # the most of a matrix from which its components are found,
MAX_COLUMNS = 2**16  # and the most of its columns
SPARE_DIMENSIONS = 16  # searching for more components than are wanted makes those more exact
POWER_ITERATIONS = 3


class Components(NamedTuple):
    """`vectors` (n, D) are the matrix's rows along its components. `project` gives the same for other rows."""

    vectors: np.ndarray
    project: Callable[[csr_matrix], np.ndarray]


def components(features: csr_matrix | Terms, counts: np.ndarray, size: int) -> Components:
    """`size` components or fewer. `counts` says in how many rows each column occurs."""
    articles = features.shape[0]
    if not len(counts):
        return Components(np.zeros((articles, 1), np.float32), lambda rows: np.zeros((rows.shape[0], 1), np.float32))
    is_common = np.zeros(len(counts), bool)
    is_common[np.argsort(-counts, kind="stable")[:MAX_COLUMNS]] = True
    common_columns = column_filter(is_common)

    rng = np.random.default_rng(0)
    sample_size = max(1, int(MAX_ENTRIES * articles / counts.sum()))
    sample = common_columns(features[np.sort(rng.permutation(articles)[:sample_size])])
    axes = _right_singular_vectors(sample, size, rng)

    def project(rows: csr_matrix) -> np.ndarray:
        return matmul(common_columns(rows), axes)

    if sample_size >= articles:
        return Components(matmul(sample, axes), project)
    projected = in_blocks(lambda rows: project(features[rows]), articles, sample_size // 8 + 1, "Projecting articles")
    return Components(np.vstack(list(projected)), project)


def _right_singular_vectors(matrix: csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
    """(columns, `size` or fewer), as in Halko, Martinsson and Tropp (2011)."""
    transposed = matrix.T.tocsr()
    basis = rng.standard_normal((matrix.shape[0], size + SPARE_DIMENSIONS), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis, _ = linalg.qr(matmul(matrix, matmul(transposed, basis)), mode="economic", check_finite=False)
    axes = matmul(transposed, basis)
    squares, rotation = np.linalg.eigh((axes.T @ axes).astype(np.float64))
    kept = np.flatnonzero(squares > 1e-5 * squares[-1])[::-1][:size]
    return axes @ (rotation[:, kept] / np.sqrt(squares[kept])).astype(np.float32)
