"""Work on every core, and say how far it has come."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from joblib import cpu_count
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")

BAR_DELAY = 2  # seconds that a job runs before its bar appears
FEW_ROWS = 1500  # fewer take less time than looking for the BLAS libraries

# torchrun sets the first. `accelerate launch` sets the second, for one process too.
LAUNCHER_VARIABLES = ("LOCAL_WORLD_SIZE", "ACCELERATE_DYNAMO_USE_FULLGRAPH")

_cores = cache(cpu_count)
_bars_hidden = ContextVar("bars_hidden", default=False)
_works_alone = ContextVar("works_alone", default=False)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop. It releases the GIL and runs in Python's threads: numba's own pool does not survive a fork."""
    import numba  # slow to import, and reading a corpus needs none of it

    options = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # both the install and the home folder are read-only, so it is compiled at each start
        return numba.njit(**options)(function)


compiled = cache(kernel)  # `compiled(loop)(...)` leaves the import of numba to the first call


def thread_count() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is less.

    Launchers set that to 1 unasked. Under one, the processes of a machine divide its cores instead.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    is_launched = any(name in os.environ for name in LAUNCHER_VARIABLES)
    if is_launched and limit in ("", "1"):
        processes = 1 if _works_alone.get() else processes_on_this_machine()
        return max(_cores() // processes, 1)
    if limit.isdigit() and int(limit):
        return min(_cores(), int(limit))
    return _cores()


def processes_on_this_machine() -> int:
    """Those of this launch, this one included."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def switched_on(flag: ContextVar[bool], is_on: bool = True) -> Iterator[None]:
    token = flag.set(is_on or flag.get())
    try:
        yield
    finally:
        flag.reset(token)


def on_every_core(others_wait: bool = True) -> AbstractContextManager[None]:
    """Take the cores of the machine's other processes too, if those only wait for this one."""
    return switched_on(_works_alone, others_wait)


def blocks(rows: int, size: int = 4096) -> list[slice]:
    """Consecutive ranges of `size` rows."""
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def in_threads(work: Callable[[Job], Result], jobs: Sequence[Job], threads: int | None = None) -> Iterator[Result]:
    """The result of each job, in order. Only a few results wait at a time, however slowly they are taken."""
    threads = threads or thread_count()
    is_nested = threading.current_thread().name.startswith(__name__)
    if threads < 2 or len(jobs) < 2 or is_nested:
        yield from map(work, jobs)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix=__name__)
    waiting: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for every job


def in_blocks(work: Callable[[slice], Result], rows: int, size: int, name: str | None = None) -> Iterator[Result]:
    """`work` on each range of `size` rows, on every core and in order. With a `name` it shows its progress."""
    jobs = blocks(rows, size)
    results = in_threads(work, jobs)
    yield from progress(name, results, total=len(jobs)) if name else results


def single_threaded_blas(rows: int) -> AbstractContextManager[Any]:
    """Keep BLAS to one thread. Our blocks fill the cores, and its idle threads would spin on them."""
    return threadpool_limits(1, "blas") if rows > FEW_ROWS else nullcontext()


def progress(name: str, steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears once a job has taken a while, and never in a file. `options` are those of `tqdm`."""
    disable = True if _bars_hidden.get() else None
    return tqdm(steps, desc=name, delay=BAR_DELAY, mininterval=1, leave=False, disable=disable, **options)


def hidden_progress(hidden: bool = True) -> AbstractContextManager[None]:
    """Draw no bars in here, if `hidden`."""
    return switched_on(_bars_hidden, hidden)
