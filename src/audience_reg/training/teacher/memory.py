"""How much memory one fit of the teacher needs, and how much there is."""

from contextlib import suppress
from pathlib import Path

import psutil

from audience_reg.training.teacher.inputs import Articles
from audience_reg.training.teacher.views import characters_read

# Bytes, from the peaks that benchmarks/speed/teacher_scale.py measures.
PER_ARTICLE = 4000
PER_SHARE = 40
PER_CLASS = 250  # for each article: the learners hold about ten arrays of six fits
PER_DIMENSION = 12  # for each article: three copies of its pretrained vector
PER_CHARACTER = 3  # of users' texts, counted once for each article that they are read for
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


def bytes_needed(articles: Articles) -> int:
    """To judge these articles in one part, beside what they take themselves."""
    audiences = articles.audiences
    dimensions = 0 if articles.text_vectors is None else articles.text_vectors.shape[1]
    shares = 0 if audiences.ids is None else len(audiences.ids.indices)
    characters = sum(map(characters_read, audiences.texts.values()))
    for_each_article = PER_ARTICLE + PER_CLASS * articles.outputs + PER_DIMENSION * dimensions
    return for_each_article * len(articles) + PER_SHARE * shares + PER_CHARACTER * characters


def available() -> int:
    """The bytes that this process can still take: the least that the machine, a container and `ulimit` allow."""
    found = [psutil.virtual_memory().available]
    process = psutil.Process()
    for limit, counters, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such file, or "max"
            usage = dict(line.split() for line in (_CGROUP / counters).read_text().splitlines())
            found.append(int((_CGROUP / limit).read_text()) - int(usage[used]))
    if hasattr(psutil, "RLIMIT_AS"):
        taken = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, taken.vms), (psutil.RLIMIT_DATA, getattr(taken, "data", 0))):
            most, _ = process.rlimit(kind)
            if most != psutil.RLIM_INFINITY:
                found.append(most - size)
    return max(0, min(found))
