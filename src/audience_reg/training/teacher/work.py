"""How the teacher spends the machine: blocks of rows on every core, and a memory of what it has worked out."""

import hashlib
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, TypeVar

import numba
import numpy as np
import pyarrow as pa
from joblib import cpu_count
from scipy import sparse
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits
from tqdm import tqdm

T = TypeVar("T")
MAX_REMEMBERED_BYTES = 2**29
MAX_REMEMBERED = 64
BLOCK_PRODUCTS = 2**23  # a smaller product is not worth a thread
FEW_ROWS = 1500  # fewer take less time than looking for the BLAS libraries

kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
_cores = cache(cpu_count)
_remembered: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()


def threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit)) if limit.isdigit() and int(limit) else _cores()


def in_blocks(work: Callable[[slice], T], rows: int, size: int, name: str | None = None) -> Iterator[T]:
    """`work` on each range of `size` rows, in order. A `name` gets a progress bar once the job has taken a while."""
    jobs = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    with progress(name, range(len(jobs))) if name else nullcontext() as bar:
        alone = len(jobs) < 2 or threads() < 2 or threading.current_thread().name.startswith(__name__)
        for result in map(work, jobs) if alone else _in_threads(work, jobs):
            if bar is not None:
                bar.update()
            yield result


def _in_threads(work: Callable[[slice], T], jobs: list[slice]) -> Iterator[T]:
    """Only a few results wait at a time, however slowly they are taken."""
    pool, waiting = ThreadPoolExecutor(threads(), __name__), deque[Future[T]]()
    try:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > 2 * threads():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def own_threads(rows: int) -> AbstractContextManager[Any]:
    """Keep BLAS to one thread. The blocks fill the cores, and its idle threads would spin on them."""
    return threadpool_limits(1, "blas") if rows > FEW_ROWS else nullcontext()


def progress(name: str, steps: range) -> tqdm:
    """A bar that appears only once a job has taken a while."""
    return tqdm(steps, desc=name, delay=5, mininterval=1, leave=False)


@kernel
def _multiply(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, dense: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(indptr[row], indptr[row + 1]):
            weight, other = data[entry], dense[indices[entry]]
            for column in range(len(total)):
                total[column] += weight * other[column]


def times(matrix: Any, values: np.ndarray) -> np.ndarray:
    """`matrix @ values` in float32, where `values` may have more than two axes."""
    flat = np.ascontiguousarray(values.reshape(len(values), int(np.prod(values.shape[1:]))), np.float32)
    if not sparse.issparse(matrix):
        size = max(32, 4 * BLOCK_PRODUCTS // (flat.size + 1))
        blocks = list(in_blocks(lambda rows: matrix[rows] @ flat, len(matrix), size)) or [matrix @ flat]
        return np.concatenate(blocks).reshape(len(matrix), *values.shape[1:])
    matrix, out = matrix.tocsr(), np.zeros((matrix.shape[0], flat.shape[1]), np.float32)

    def work(rows: slice) -> None:
        _multiply(matrix.indptr[rows.start : rows.stop + 1], matrix.indices, matrix.data, flat, out[rows])

    parts = min(1 + matrix.nnz * flat.shape[1] // BLOCK_PRODUCTS, 4 * threads())
    list(in_blocks(work, len(out), len(out) // parts + 1))
    return out.reshape(len(out), *values.shape[1:])


@kernel
def _select(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, column_of: np.ndarray) -> tuple[Any, Any, Any]:
    offsets, columns, values, size = np.zeros_like(indptr), np.empty_like(indices), np.empty_like(data), 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            column = column_of[indices[entry]]
            columns[size], values[size] = column, data[entry]
            size += column >= 0
        offsets[row + 1] = size
    return values[:size].copy(), columns[:size].copy(), offsets


def renumbered(kept: np.ndarray) -> np.ndarray:
    """Each column's place among the kept ones, or -1."""
    places, chosen = np.full(len(kept), -1, np.int32), np.flatnonzero(kept)
    places[chosen] = np.arange(len(chosen))
    return places


def column_filter(kept: np.ndarray) -> Callable[[csr_matrix], csr_matrix]:
    """`lambda block: block[:, kept]`, without SciPy's pass over all columns for each block."""
    column_of, width = renumbered(kept), np.count_nonzero(kept)
    return lambda block: csr_matrix(
        _select(block.indptr, block.indices, block.data, column_of), (block.shape[0], width)
    )


def stacked(blocks: Iterable[csr_matrix]) -> csr_matrix:
    """One block below the other, as SciPy's `vstack` gives them, but copied on every core."""
    parts = list(blocks)
    bounds = np.cumsum([0, *(part.nnz for part in parts)])
    data, indices = np.empty(bounds[-1], np.float32), np.empty(bounds[-1], np.int32)

    def work(one: slice) -> None:
        part, place = parts[one.start], slice(bounds[one.start], bounds[one.stop])
        data[place], indices[place] = part.data, part.indices

    list(in_blocks(work, len(parts), 1))
    indptr = np.concatenate(
        [[0], *(part.indptr[1:].astype(np.int64) + start for part, start in zip(parts, bounds[:-1], strict=True))]
    )
    return csr_matrix((data, indices, indptr), (len(indptr) - 1, parts[0].shape[1]))


def remembered(make: Callable[..., T]) -> Callable[..., T]:
    """Keep the latest results in this process, under a hash of the arguments. Nothing is written to disk."""

    @wraps(make)
    def recall(*arguments: Any) -> T:
        digest = hashlib.sha256(make.__qualname__.encode())
        for part in _parts(arguments):
            digest.update(part)
        key = digest.digest()
        if key in _remembered:
            _remembered.move_to_end(key)
            return _remembered[key][0]
        result = make(*arguments)
        if (size := _size(result)) <= MAX_REMEMBERED_BYTES:
            _remembered[key] = result, size
        while len(_remembered) > MAX_REMEMBERED or sum(kept for _, kept in _remembered.values()) > MAX_REMEMBERED_BYTES:
            _remembered.popitem(last=False)
        return result

    return recall


def forget() -> None:
    _remembered.clear()


def _parts(value: Any) -> Iterator[Any]:
    """Bytes that tell this value from any other."""
    if isinstance(value, tuple):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, csr_matrix):
        yield from _parts((value.shape, value.indptr, value.indices, value.data))
    elif isinstance(value, pa.Array):
        yield from _parts((str(value.type), len(value), value.offset))
        yield from filter(None, value.buffers())
    elif isinstance(value, np.ndarray):
        yield from _parts((value.shape, str(value.dtype)))
        yield np.ascontiguousarray(value).data
    else:
        yield f"{getattr(value, 'fingerprint', value)!r},".encode()


def _size(value: Any) -> int:
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_size(part) for part in parts.values())
