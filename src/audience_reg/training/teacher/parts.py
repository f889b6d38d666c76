"""A corpus that is too large for one fit is judged in parts, which launched processes share.

The labelled articles go into every part, and the others are dealt out at random. A part misses the links to articles
in other parts, which its users' records then make up for. The parts do not depend on the number of processes.
"""

import logging
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.compute as pc

from audience_reg import processes
from audience_reg.data.audience_data import USER_IDS
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.data.user_records import IMAGINED_SHARES
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress, processes_on_this_machine, progress
from audience_reg.storage.memo import content_hash, remembering_nothing
from audience_reg.training.teacher.ensemble import Judgement, judge_whole, random_stream
from audience_reg.training.teacher.inputs import Articles, StoredTexts
from audience_reg.training.teacher.views import USER_ACTIVITY_POWER, memberships, reading_limits

logger = logging.getLogger(__name__)

PART_ARTICLES = 100_000  # the most that one part is dealt,
PART_BYTES = 2 * 2**30  # and the most memory that it may need
SMALLEST_PART_BYTES = 2**27  # so much is tried however little seems to be free
MAX_COMMON_LABELS = 10_000  # labelled articles that go into every part; any more are dealt out with the rest
LEAST_OF_A_CLASS = 5  # among those, if it has so many

# Bytes at the peak of a fit.
PER_ARTICLE = 4000
PER_SHARE = 40
PER_CLASS = 250  # for each article: the learners hold about ten arrays of six fits
PER_DIMENSION = 12  # for each article: three copies of its pretrained vector
PER_CHARACTER = 3  # of users' texts, counted once for each article that they are read for
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))

RECORD_ROUNDS = 3  # in which each user's judgements are summed over the parts
RECORD_GAIN = 3.2  # of the users' mean record in standard deviations, beside 1 for the logits of the article's own part
REGRESSION_RECORD_GAIN = 3.0  # the same for a number
LEAST_SPREAD = 0.15  # of a class's labels, or a rare class's records would decide alone
RECORD_DEVIATIONS = 6  # above chance, for records to count. Each link is counted from both ends, so this is about 4


def judge(articles: Articles, seed: int, only_test: bool) -> Judgement:
    """As `judge_whole`, in as many parts as the articles need."""
    sizes = [len(audiences.indices) for audiences in articles.audiences.parts]
    texts = articles.texts if isinstance(articles.texts, StoredTexts) else pc.binary_length(articles.texts).to_numpy()
    if len(set(processes.gather(content_hash(articles.labels, texts, sizes)))) > 1:
        raise InputError(
            "The processes of this launch were given different articles, labels or shares. Give every machine the "
            "same data and the same options."
        )
    count = _count_parts(articles)
    if count == 1:
        return processes.once(lambda: judge_whole(articles, seed, only_test))
    logger.info("The teacher goes through %s articles in %d parts.", f"{len(articles):,}", count)
    part_of = deal(articles.labels, count, random_stream(seed, "parts"))

    def judge_part(number: int) -> tuple[np.ndarray, Judgement]:
        rows = np.flatnonzero((part_of == number) | (part_of < 0))
        part = articles.take(rows)
        with hidden_progress(), remembering_nothing():
            found = judge_whole(part, seed, only_test)
        # Its labels may be another mix than the corpus's, so it leaves out their offset.
        logits = found.cross_fitted() - part.likelihood.offset if found.cross_fitted else None
        return rows, Judgement(found.informative_views, None, found.view_weights, logits)

    passes = []
    weights = []
    logits = np.zeros(articles.likelihood.values.shape)
    with hidden_progress(not processes.is_first()):
        for rows, found in progress("Judging parts", processes.share(judge_part, range(count)), total=count):
            passes += found.informative_views
            weights.append(found.view_weights)
            if not only_test:
                logits[rows] += found.logits
    informative = [name for name in dict.fromkeys(passes) if 2 * passes.count(name) >= count]
    if only_test:
        return Judgement(informative, None, {})

    logits[part_of < 0] /= count
    logits += articles.likelihood.offset
    corrected = processes.once(lambda: _with_records(articles, count, logits, USER_IDS in informative))
    if corrected is not None:
        informative = list(dict.fromkeys([*informative, USER_IDS]))
        logits = corrected
    return Judgement(informative, None, pd.DataFrame(weights).mean().to_dict(), logits, logits.copy)


def _count_parts(articles: Articles) -> int:
    """It goes by the articles alone, so that every machine gives the same result, unless memory is short."""
    needed = bytes_needed(articles)
    planned = _even(max(len(articles) / PART_ARTICLES, needed / PART_BYTES))
    free = bytes_available()
    if planned > 1 or needed > free:  # then this machine's processes all work at once
        free //= processes_on_this_machine()
    count = max(planned, *processes.gather(_even(needed / max(free, SMALLEST_PART_BYTES))))
    if count > planned:
        logger.warning(
            "Memory is short, so the teacher takes %d parts in place of %d. Its results will differ a little from "
            "those on a larger machine.",
            count,
            planned,
        )
    return count


def _even(parts: float) -> int:
    """Rounded up, and beyond 1 to an even number, which two processes can share."""
    return 1 if parts <= 1 else 2 * math.ceil(parts / 2)


def bytes_needed(articles: Articles) -> int:
    """To judge these articles in one part, beside what they take themselves."""
    needed = len(articles) * (PER_ARTICLE + PER_CLASS * articles.outputs)
    if articles.text_vectors is not None:
        needed += PER_DIMENSION * articles.text_vectors.size
    if articles.audiences.ids is not None:
        needed += PER_SHARE * len(articles.audiences.ids.indices)
    users, longest = reading_limits(len(articles))
    for writers in articles.audiences.texts.values():
        lengths = pc.binary_length(writers.texts).fill_null(0).to_numpy().clip(max=longest)
        needed += PER_CHARACTER * int(lengths[writers.first(users).indices].sum())
    return needed


def bytes_available() -> int:
    """What this process can still take: the least that the machine, a container and `ulimit` allow."""
    found = [psutil.virtual_memory().available]
    for limit, counters, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such file, or "max"
            usage = dict(line.split() for line in (_CGROUP / counters).read_text().splitlines())
            found.append(int((_CGROUP / limit).read_text()) - int(usage[used]))
    with suppress(AttributeError):  # psutil reads these limits on Linux and FreeBSD only
        process = psutil.Process()
        taken = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, taken.vms), (psutil.RLIMIT_DATA, taken.data)):
            most, _ = process.rlimit(kind)
            if most != psutil.RLIM_INFINITY:
                found.append(most - size)
    return min(found)


def deal(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each article's part, or -1 for one that is in all. Parts are of equal size, and have a label of every class."""
    labelled = rng.permutation(np.flatnonzero(is_labelled(labels)))
    values = labels[labelled]
    if task_of(labels) == SINGLE_LABEL:
        classes = [values == label for label in np.unique(values)]
    else:  # those with each column's largest value, and its smallest
        columns = values.reshape(len(values), -1).T
        classes = [column == extreme for column in columns for extreme in (column.max(), column.min())]

    part_of = np.zeros(len(labels), int)
    part_of[labelled[: min(MAX_COMMON_LABELS, len(labels) // count)]] = -1
    for members in classes:
        part_of[labelled[members][:LEAST_OF_A_CLASS]] = -1
    dealt = rng.permutation(np.flatnonzero(part_of == 0))
    part_of[dealt] = np.arange(len(dealt)) % count
    return part_of


def _with_records(articles: Articles, parts: int, logits: np.ndarray, passed: bool) -> np.ndarray | None:
    """The parts' `logits` (n, C), moved by the records of each article's users. None if those tell nothing.

    Unless the sharers have `passed` their test already, the records must agree with the logits more than by chance.
    """
    if articles.audiences.ids is None:
        return None
    likelihood = articles.likelihood
    members = memberships(articles.audiences.ids)
    members = members[:, members.getnnz(axis=0) > 1]
    activity = members.getnnz(axis=0)[:, None]
    damping = (activity / parts).clip(min=1) ** USER_ACTIVITY_POWER  # each part has heard much of a busy user already
    weights = np.float32(damping / (activity - 1 + IMAGINED_SHARES))
    own_weights = members @ weights  # of an article in the records of its users, from which it is left out
    labels = likelihood.values[likelihood.known]
    is_regression = likelihood.task.kind == REGRESSION
    gain = REGRESSION_RECORD_GAIN if is_regression else RECORD_GAIN
    scale = gain / members.getnnz(axis=1).clip(min=1)[:, None] / labels.std(0).clip(min=LEAST_SPREAD)

    def records(beliefs: np.ndarray) -> np.ndarray:
        surprises = np.float32(beliefs - beliefs.mean(0))
        found = scale * (members @ (weights * (members.T @ surprises)) - own_weights * surprises)
        return found - found.mean(0)  # or each round would tilt the corpus further one way

    if not passed:
        beliefs = likelihood.beliefs(logits)
        agreement = ((beliefs - beliefs.mean(0)) * records(beliefs)).sum(1)
        if agreement.sum() <= RECORD_DEVIATIONS * np.linalg.norm(agreement):
            return None

    corrected = logits
    for _ in range(RECORD_ROUNDS):
        corrected = logits + records(likelihood.beliefs(corrected))
        if is_regression:  # more evidence makes a class surer, but a number no larger
            corrected *= logits.std() / (corrected.std() or 1)

    # The guesses echo each labelled article's own label, so only the other labels count for it, and no copy's.
    known = likelihood.known[:, None]
    has_copy = pd.Series(articles.copies).duplicated(keep=False).to_numpy()[:, None]
    by_labels = records(np.where(known, likelihood.values, labels.mean(0)))
    return np.where(known, logits + by_labels * ~has_copy, corrected)
