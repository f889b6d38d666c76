"""Products on every core, unit rows and the SVD, for dense and sparse matrices of float32."""

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, issparse

from audience_reg.parallel import blocks, in_blocks, kernel

BLOCK_PRODUCTS = 2**23  # a smaller product is not worth a thread
SPARE_DIMENSIONS = 16  # searching for more components than are wanted makes those more exact
POWER_ITERATIONS = 2
FEW_ROWS = 1000  # fewer get one more iteration, which costs next to nothing


def matmul(matrix: Any, values: np.ndarray) -> np.ndarray:
    """`matrix @ values` in float32, where `values` may have more than two axes. Threads do not change the result."""
    rows = matrix.shape[0]
    other_axes = values.shape[1:]
    flat = np.ascontiguousarray(values.reshape(len(values), int(np.prod(other_axes))), np.float32)
    product = np.zeros((rows, flat.shape[1]), np.float32)
    if issparse(matrix):
        matrix = matrix.tocsr()

    def multiply(part: slice) -> None:
        if issparse(matrix):
            _multiply(matrix.indptr[part.start :], matrix.indices, matrix.data, flat, product[part])
        else:
            product[part] = matrix[part] @ flat

    list(in_blocks(multiply, rows, max(32, rows * BLOCK_PRODUCTS // (matrix.size * flat.shape[1] + 1))))
    return product.reshape(rows, *other_axes)


@kernel
def _multiply(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, dense: np.ndarray, out: np.ndarray) -> None:
    """SciPy's product is slower for wide `dense`, and needs a copy of each thread's rows."""
    for row in range(len(out)):
        total = out[row]  # by index, so that numba knows it to be contiguous
        start = indptr[row]
        rest = start + (indptr[row + 1] - start) // 4 * 4
        for entry in range(start, rest, 4):  # four at a time, so that the total is read and written less often
            w0, w1, w2, w3 = data[entry], data[entry + 1], data[entry + 2], data[entry + 3]
            i0, i1, i2, i3 = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
            row0, row1, row2, row3 = dense[i0], dense[i1], dense[i2], dense[i3]
            for column in range(len(total)):
                total[column] += w0 * row0[column] + w1 * row1[column] + w2 * row2[column] + w3 * row3[column]
        for entry in range(rest, indptr[row + 1]):
            weight = data[entry]
            other = dense[indices[entry]]
            for column in range(len(total)):
                total[column] += weight * other[column]


def unit_rows(vectors: Any, shortest: float = 0.0) -> Any:
    """Scale rows to length 1, in place. A dense row no longer than `shortest` is taken for rounding, and becomes 0."""
    if issparse(vectors):
        from sklearn.utils.sparsefuncs_fast import inplace_csr_row_normalize_l2  # slow to import

        inplace_csr_row_normalize_l2(vectors)
        return vectors
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))  # small squares vanish in float32
    vectors /= np.where(lengths > shortest, lengths, np.inf).astype(vectors.dtype)[:, None]
    return vectors


def has_vector(vectors: np.ndarray) -> np.ndarray:
    """(n,) bool. An encoder gives a user whom it does not know a row of -1."""
    return (vectors != -1).any(axis=1)


def compact(matrix: Any) -> tuple[np.ndarray, Any]:
    """The columns of a CSR matrix that have an entry, and the matrix of those alone. Entries keep their order."""
    columns, places = np.unique(matrix.indices, return_inverse=True)
    return columns, type(matrix)((matrix.data, places, matrix.indptr), (matrix.shape[0], len(columns)))


def whiten(x: np.ndarray, power: float = 0.0) -> np.ndarray:
    """Overwrite a tall x = U S Vᵀ with U S^power, strongest direction first. Those that it lacks become zero."""
    gram = np.zeros((x.shape[1], x.shape[1]))
    for part in blocks(len(x)):
        block = x[part].astype(np.float64)
        gram += block.T @ block
    squares, directions = np.linalg.eigh(gram)
    real = squares > 1e-10 * squares[-1]
    scale = np.where(real, squares, 1) ** ((power - 1) / 2) * real
    change = (directions * scale)[:, ::-1].astype(np.float32)
    for part in blocks(len(x)):
        x[part] = x[part] @ change
    return x


def leading_axes(matrix: csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
    """(columns, size): the right singular vectors, as in Halko, Martinsson and Tropp (2011). Zero beyond the rank.

    Only the short side is orthogonalised between products. On a wide matrix scikit-learn's takes twice as long.
    """
    transposed = matrix.T.tocsr()
    basis = rng.standard_normal((matrix.shape[0], size + SPARE_DIMENSIONS), np.float32)
    for _ in range(POWER_ITERATIONS + (matrix.shape[0] < FEW_ROWS)):
        basis = whiten(matmul(matrix, matmul(transposed, basis)))
    return np.ascontiguousarray(whiten(matmul(transposed, basis))[:, :size])


def commonest(counts: np.ndarray, size: int) -> np.ndarray:
    """The sorted numbers of the `size` columns with the highest counts."""
    return np.sort(np.argsort(-counts, kind="stable")[:size])
