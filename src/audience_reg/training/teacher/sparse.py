"""Products, column selection and stacking of sparse matrices, on every core."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.parallel import in_blocks, kernel, thread_count

BLOCK_PRODUCTS = 2**23  # a smaller product is not worth a thread


@kernel
def _multiply(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, dense: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(indptr[row], indptr[row + 1]):
            weight = data[entry]
            other = dense[indices[entry]]
            for column in range(len(total)):
                total[column] += weight * other[column]


def matmul(matrix: np.ndarray | csr_matrix, values: np.ndarray) -> np.ndarray:
    """`matrix @ values` in float32, where `values` may have more than two axes."""
    flat = np.ascontiguousarray(values.reshape(len(values), int(np.prod(values.shape[1:]))), np.float32)
    if not sparse.issparse(matrix):
        size = max(32, 4 * BLOCK_PRODUCTS // (flat.size + 1))
        blocks = list(in_blocks(lambda rows: matrix[rows] @ flat, len(matrix), size)) or [matrix @ flat]
        return np.concatenate(blocks).reshape(len(matrix), *values.shape[1:])
    csr = cast(csr_matrix, matrix).tocsr()
    out = np.zeros((csr.shape[0], flat.shape[1]), np.float32)

    def work(rows: slice) -> None:
        _multiply(csr.indptr[rows.start : rows.stop + 1], csr.indices, csr.data, flat, out[rows])

    parts = min(1 + csr.nnz * flat.shape[1] // BLOCK_PRODUCTS, 4 * thread_count())
    list(in_blocks(work, len(out), len(out) // parts + 1))
    return out.reshape(len(out), *values.shape[1:])


@kernel
def _select(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, column_of: np.ndarray) -> tuple[Any, Any, Any]:
    offsets = np.zeros_like(indptr)
    columns = np.empty_like(indices)
    values = np.empty_like(data)
    size = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            column = column_of[indices[entry]]
            columns[size] = column
            values[size] = data[entry]
            size += column >= 0
        offsets[row + 1] = size
    return values[:size].copy(), columns[:size].copy(), offsets


def renumbered(kept: np.ndarray) -> np.ndarray:
    """Each column's place among the kept ones, or -1."""
    places = np.full(len(kept), -1, np.int32)
    chosen = np.flatnonzero(kept)
    places[chosen] = np.arange(len(chosen))
    return places


def column_filter(kept: np.ndarray) -> Callable[[csr_matrix], csr_matrix]:
    """`lambda block: block[:, kept]`, without SciPy's pass over all columns for each block."""
    column_of = renumbered(kept)
    width = np.count_nonzero(kept)
    return lambda block: csr_matrix(
        _select(block.indptr, block.indices, block.data, column_of), (block.shape[0], width)
    )


def stacked(blocks: Iterable[csr_matrix]) -> csr_matrix:
    """One block below the other, as SciPy's `vstack` gives them, but copied on every core."""
    parts = list(blocks)
    bounds = np.cumsum([0, *(part.nnz for part in parts)])
    data = np.empty(bounds[-1], np.float32)
    indices = np.empty(bounds[-1], np.int32)

    def work(one: slice) -> None:
        part = parts[one.start]
        place = slice(bounds[one.start], bounds[one.stop])
        data[place] = part.data
        indices[place] = part.indices

    list(in_blocks(work, len(parts), 1))
    indptr = np.concatenate(
        [[0], *(part.indptr[1:].astype(np.int64) + start for part, start in zip(parts, bounds[:-1], strict=True))]
    )
    return csr_matrix((data, indices, indptr), (len(indptr) - 1, parts[0].shape[1]))
