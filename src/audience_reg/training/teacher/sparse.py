"""Products, column selection and stacking of sparse matrices, on every core."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.sparse import csc_matrix, csr_matrix

from audience_reg.parallel import in_blocks, in_threads, kernel, thread_count

BLOCK_PRODUCTS = 2**23  # a smaller product is not worth a thread

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # a sparse matrix's indptr, indices and data, for compiled loops


def arrays_of(matrix: csr_matrix | csc_matrix) -> Arrays:
    return matrix.indptr, matrix.indices, matrix.data


def from_arrays(arrays: Arrays, width: int) -> csr_matrix:
    indptr, indices, data = arrays
    return csr_matrix((data, indices, indptr), (len(indptr) - 1, width))


def matmul(matrix: np.ndarray | csr_matrix | csc_matrix, values: np.ndarray) -> np.ndarray:
    """`matrix @ values` in float32, where `values` may have more than two axes."""
    other_axes = values.shape[1:]
    flat = np.ascontiguousarray(values.reshape(len(values), int(np.prod(other_axes))), np.float32)
    product = _dense_product(matrix, flat) if isinstance(matrix, np.ndarray) else _sparse_product(matrix.tocsr(), flat)
    return product.reshape(len(product), *other_axes)


def _dense_product(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not len(matrix):
        return matrix @ values
    block_size = max(32, 4 * BLOCK_PRODUCTS // (values.size + 1))
    return np.concatenate(list(in_blocks(lambda rows: matrix[rows] @ values, len(matrix), block_size)))


def _sparse_product(matrix: csr_matrix, values: np.ndarray) -> np.ndarray:
    product = np.zeros((matrix.shape[0], values.shape[1]), np.float32)

    def multiply(rows: slice) -> None:
        _multiply(matrix.indptr[rows.start : rows.stop + 1], matrix.indices, matrix.data, values, product[rows])

    block_count = min(1 + matrix.nnz * values.shape[1] // BLOCK_PRODUCTS, 4 * thread_count())
    list(in_blocks(multiply, len(product), len(product) // block_count + 1))
    return product


@kernel
def _multiply(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, dense: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(indptr[row], indptr[row + 1]):
            weight = data[entry]
            other = dense[indices[entry]]
            for column in range(len(total)):
                total[column] += weight * other[column]


def renumbered(kept: np.ndarray) -> np.ndarray:
    """Each column's place among the kept ones, or -1."""
    places = np.full(len(kept), -1, np.int32)
    chosen = np.flatnonzero(kept)
    places[chosen] = np.arange(len(chosen))
    return places


def column_filter(kept: np.ndarray) -> Callable[[csr_matrix], csr_matrix]:
    """`lambda block: block[:, kept]`, without SciPy's pass over all columns for each block."""
    column_of = renumbered(kept)
    width = int(np.count_nonzero(kept))
    return lambda block: from_arrays(_select(*arrays_of(block), column_of), width)


@kernel
def _select(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, column_of: np.ndarray) -> Arrays:
    offsets = np.zeros_like(indptr)
    columns = np.empty_like(indices)
    values = np.empty_like(data)
    size = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            column = column_of[indices[entry]]
            columns[size] = column
            values[size] = data[entry]
            size += column >= 0  # else the next entry overwrites it, which is faster than a branch
        offsets[row + 1] = size
    return offsets, columns[:size].copy(), values[:size].copy()


def stacked(blocks: Iterable[csr_matrix]) -> csr_matrix:
    """One block below the other, as SciPy's `vstack` gives them, but copied on every core."""
    matrices = list(blocks)
    starts = np.cumsum([0, *(matrix.nnz for matrix in matrices)])
    data = np.empty(starts[-1], np.float32)
    indices = np.empty(starts[-1], np.int32)

    def copy(number: int) -> np.ndarray:
        """Returns where its rows end."""
        matrix = matrices[number]
        place = slice(starts[number], starts[number + 1])
        data[place] = matrix.data
        indices[place] = matrix.indices
        return matrix.indptr[1:].astype(np.int64) + starts[number]

    indptr = np.concatenate([[0], *in_threads(copy, range(len(matrices)))])
    return from_arrays((indptr, indices, data), matrices[0].shape[1])
