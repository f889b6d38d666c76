"""Share work between the processes that `accelerate launch` starts, on one machine or on several.

Every process runs the same code on the same data. Inside `together()`, `share` deals jobs out in turn and gives every
process every result. Elsewhere, and without a launcher, a process does all the jobs itself and torch is not imported.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from audience_reg.errors import InputError
from audience_reg.parallel import on_every_core

Job = TypeVar("Job")
Result = TypeVar("Result")

PATIENCE = timedelta(hours=12)  # with a process that is alive and at work; one that has died is noticed at once

_is_together = ContextVar("is_together", default=False)


class ProcessError(InputError):
    """Another process of the same launch has failed or is gone."""


def launched() -> int:
    """How many processes the launcher has started, on all machines."""
    names = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


def is_first() -> bool:
    """Whether this is the one process that prints and writes."""
    names = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def is_helping() -> bool:
    """Whether this process only shares in the work of the first, which has the result to show."""
    return _is_together.get() and not is_first()


@contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Share the work in here with the other processes, all of which must enter too."""
    is_shared = wanted and launched() > 1
    if is_shared:
        _group()
    token = _is_together.set(is_shared)
    try:
        yield
    finally:
        _is_together.reset(token)


def share(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """The result of each job, in order, on every process. Each must list the same jobs, and take every result."""
    if not _is_together.get():
        yield from map(work, jobs)
        return
    rank = _group().rank()
    waiting = iter(jobs)
    while turn := list(islice(waiting, _group().size())):
        try:
            with together(False), on_every_core(len(turn) == 1):
                own = list(map(work, turn[rank : rank + 1]))
        except Exception as error:  # it must reach every process, or the others would wait for ever
            failure = f"Process {rank} of this launch failed with {type(error).__name__}: {error}"
            gather(InputError(str(error)) if isinstance(error, InputError) else ProcessError(failure))
            raise
        for outcome in gather(own):
            if isinstance(outcome, InputError):
                raise outcome
            yield from outcome


def once(work: Callable[[], Result]) -> Result:
    """The result of work that cannot be divided. The first process does it, on every core of its machine."""
    [result] = share(lambda _: work(), [None])
    return result


def gather(value: Result) -> list[Result]:
    """Every process's value, in the order of the processes."""
    if not _is_together.get():
        return [value]
    from torch import distributed

    values: list[Any] = [None] * _group().size()
    try:
        distributed.all_gather_object(values, value, _group())
    except RuntimeError as error:
        raise ProcessError(
            "Another process of this launch has stopped, perhaps killed for want of memory, so the job ends without a "
            "result. See its machine's log, then launch again."
        ) from error
    return values


@cache
def _group() -> Any:
    """A channel of our own, over the CPU. That of training would give up on a process that works for half an hour."""
    import torch
    from accelerate import PartialState

    if not torch.distributed.is_initialized():
        PartialState(cpu=not torch.accelerator.is_available())
    if not torch.distributed.is_initialized():
        raise InputError(
            f"The environment says that there are {launched()} processes, but not where they are. Start them with "
            "`accelerate launch`, or unset WORLD_SIZE."
        )
    try:
        return torch.distributed.new_group(backend="gloo", timeout=PATIENCE)
    except RuntimeError as error:
        raise ProcessError(
            "The processes cannot reach each other over the CPU. On every machine, set GLOO_SOCKET_IFNAME to the "
            f"network interface that joins them, such as eth0.\n{error}"
        ) from error
