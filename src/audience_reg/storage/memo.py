"""Remember costly results in this process, so that the runs of a comparison share them. Nothing goes to disk."""

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import psutil
import pyarrow as pa
from scipy.sparse import csr_array, csr_matrix

from audience_reg.parallel import switched_on

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_RESULTS = 64
MAX_BYTES = psutil.virtual_memory().total // 32

_results: OrderedDict[str, tuple[Any, int]] = OrderedDict()  # each with its size; the least recently used first
_is_off = ContextVar("memo_is_off", default=False)


def memoize(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep the latest results under a hash of the arguments. Callers share a result, so none may change it."""

    @wraps(function)
    def recall(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _is_off.get():
            return function(*args, **kwargs)
        key = content_hash(function.__module__, function.__qualname__, args, kwargs)
        if key in _results:
            _results.move_to_end(key)
            return _results[key][0]
        result = function(*args, **kwargs)
        _remember(key, result)
        return result

    return recall


def remembering_nothing() -> AbstractContextManager[None]:
    """For work that will not come again, and whose results would only take memory."""
    return switched_on(_is_off)


def forget() -> None:
    """Drop every remembered result."""
    _results.clear()


def content_hash(*values: object) -> str:
    """A hash that tells these values from any others. It refuses a type whose whole content it cannot read."""
    digest = hashlib.sha256()
    for part in _bytes_of(values):
        digest.update(part)
    return digest.hexdigest()


def _remember(key: str, result: object) -> None:
    size = _size_of(result)
    if size > MAX_BYTES:
        return
    _results[key] = result, size
    while len(_results) > MAX_RESULTS or sum(size for _, size in _results.values()) > MAX_BYTES:
        _results.popitem(last=False)


def _bytes_of(value: Any) -> Iterator[Any]:
    match value:
        case None | str() | int() | float() | np.generic():
            yield f"{value!r},".encode()
        case tuple() | list():
            yield f"{len(value)}:".encode()
            for item in value:
                yield from _bytes_of(item)
        case np.ndarray() if value.dtype != object:
            yield from _bytes_of((value.shape, str(value.dtype)))
            yield np.ascontiguousarray(value).data
        case pa.Array():
            yield from _bytes_of((str(value.type), len(value), value.offset, value.null_count))
            first = 0 if value.null_count else 1  # an array without nulls may or may not have a mask that says so
            yield from filter(None, value.buffers()[first:])
        case _:
            yield from _bytes_of(_content_of(value))


def _content_of(value: Any) -> Any:
    """A compound value as simpler ones."""
    match value:
        case Mapping():
            return list(value.items())
        case csr_array() | csr_matrix():
            return value.shape, value.indptr, value.indices, value.data
        case pa.ChunkedArray():
            return value.chunks
        case object(fingerprint=fingerprint):
            return fingerprint
        case _ if dataclasses.is_dataclass(value):
            return type(value).__name__, vars(value)
    raise TypeError(f"A {type(value).__name__} cannot be hashed by its content.")


def _size_of(value: Any) -> int:
    match value:
        case object(nbytes=size):
            return int(size)
        case tuple():
            return sum(map(_size_of, value))
        case dict(parts) | object(__dict__=parts):
            return _size_of(tuple(parts.values()))
    return 0
