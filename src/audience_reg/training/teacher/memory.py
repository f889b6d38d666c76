"""Refuse a job that cannot fit in memory, before it starts."""

from contextlib import suppress
from pathlib import Path

import psutil

from audience_reg.errors import InputError

# Bytes, from the peaks that benchmarks/teacher_scale.py measures.
PER_ARTICLE, PER_SHARE, PER_FOLLOW = 5500, 45, 100
PER_CLASS = 250  # for each article: the judges hold about ten arrays of six fits
PER_DIMENSION = 12  # for each article: three copies of its pretrained vector
ALWAYS_TRIED = 2**28
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


def needed(articles: int, classes: int, shares: int = 0, follows: int = 0, dimensions: int = 0) -> int:
    each = PER_ARTICLE + PER_CLASS * classes + PER_DIMENSION * dimensions
    return articles * each + PER_SHARE * shares + PER_FOLLOW * follows


def available() -> int:
    """The bytes that this process can still take: the least that the machine, a container and `ulimit -v` allow."""
    found, process = [psutil.virtual_memory().available], psutil.Process()
    for limit, counters, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such file, or "max"
            usage = dict(line.split() for line in (_CGROUP / counters).read_text().splitlines())
            found.append(int((_CGROUP / limit).read_text()) - int(usage[used]))
    if hasattr(psutil, "RLIMIT_AS") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        found.append(most - process.memory_info().vms)
    return max(0, min(found))


def require_memory(articles: int, classes: int, shares: int = 0, follows: int = 0, dimensions: int = 0) -> None:
    need = needed(articles, classes, shares, follows, dimensions)
    if need > ALWAYS_TRIED and need > (free := available()):
        fitting = int(float(f"{0.9 * articles * free / need:.2g}"))
        raise InputError(
            f"The teacher needs about {need / 1e9:.1f} GB for {articles:,} articles, {shares:,} shares and {classes} "
            f"classes, and {free / 1e9:.1f} GB are free. About {fitting:,} articles would fit, with their part of the "
            "shares and follows. Keep the labelled articles and a sample of the others, or use a larger machine."
        )
