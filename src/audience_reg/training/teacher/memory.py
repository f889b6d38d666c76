"""Refuse a job that cannot fit in memory, before it starts."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from audience_reg.errors import InputError

# Bytes, from the peaks that benchmarks/speed/teacher_scale.py measures.
PER_ARTICLE = 4000
PER_SHARE = 40
PER_FOLLOW = 170
PER_CLASS = 250  # for each article: the learners hold about ten arrays of six fits
PER_DIMENSION = 12  # for each article: three copies of its pretrained vector
PER_CHARACTER = 3  # of users' texts, counted once for each article that they are read for
ALWAYS_TRIED = 2**28
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


@dataclass(frozen=True)
class JobSize:
    """The sizes that decide how much memory a teacher needs. What is in memory already is left at 0."""

    articles: int
    classes: int
    shares: int = 0
    follows: int = 0
    dimensions: int = 0
    user_characters: int = 0
    text_bytes: int = 0

    @property
    def needed(self) -> int:
        each = PER_ARTICLE + PER_CLASS * self.classes + PER_DIMENSION * self.dimensions
        of_users = PER_SHARE * self.shares + PER_FOLLOW * self.follows + PER_CHARACTER * self.user_characters
        return self.articles * each + of_users + self.text_bytes

    def require_memory(self) -> None:
        need = self.needed
        free = available() if need > ALWAYS_TRIED else need
        if need > free:
            fitting = int(float(f"{0.9 * self.articles * free / need:.2g}"))
            raise InputError(
                f"The teacher needs about {need / 1e9:.1f} GB for {self.articles:,} articles, {self.shares:,} shares "
                f"and {self.classes} classes, and {free / 1e9:.1f} GB are free. About {fitting:,} articles would fit, "
                "with their part of the shares and follows. Keep the labelled articles and a sample of the others, "
                "or use a larger machine."
            )


def available() -> int:
    """The bytes that this process can still take: the least that the machine, a container and `ulimit -v` allow."""
    found = [psutil.virtual_memory().available]
    process = psutil.Process()
    for limit, counters, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such file, or "max"
            usage = dict(line.split() for line in (_CGROUP / counters).read_text().splitlines())
            found.append(int((_CGROUP / limit).read_text()) - int(usage[used]))
    if hasattr(psutil, "RLIMIT_AS") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        found.append(most - process.memory_info().vms)
    return max(0, min(found))
