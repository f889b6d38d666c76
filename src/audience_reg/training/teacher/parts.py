"""A corpus that is too large for one fit is judged in parts, which launched processes share.

The labelled articles go into every part, and the others are dealt out at random. A part misses the links to articles
in other parts, which `leanings` then makes up for. The parts do not depend on the number of processes.
"""

import logging

import numpy as np

from audience_reg.data.audience_data import USER_IDS
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress, progress
from audience_reg.storage.memo import content_hash, remembering_nothing
from audience_reg.training import processes
from audience_reg.training.teacher.dealing import Parts, count_parts, deal
from audience_reg.training.teacher.inputs import Articles
from audience_reg.training.teacher.judgement import Judgement, judge_whole, random_stream
from audience_reg.training.teacher.leanings import Leanings

logger = logging.getLogger(__name__)


def judge(articles: Articles, seed: int, *, only_test: bool = False) -> Judgement:
    """As `judge_whole`, in as many parts as the articles need."""
    _require_same_articles(articles)
    count = count_parts(articles)
    if count == 1:
        return processes.once(lambda: judge_whole(articles, seed, only_test=only_test))
    logger.info("The teacher goes through %s articles in %d parts.", f"{len(articles):,}", count)
    parts = deal(articles.labels, count, random_stream(seed, "parts"))
    offset = articles.likelihood().offset

    def judge_part(number: int) -> Judgement:
        part = articles.take(parts.rows(number))
        with hidden_progress(), remembering_nothing():
            found = judge_whole(part, seed, only_test=only_test)
        if only_test:
            return Judgement(found.informative_views)
        logits = found.cross_fitted_logits() - part.likelihood().offset + offset  # its labels may be another mix
        return Judgement(found.informative_views, None, found.view_weights, logits.astype(np.float32))

    with hidden_progress(not processes.is_first()):
        judgements = list(progress("Judging parts", processes.share(judge_part, range(count)), total=count))
    return _joined(articles, parts, judgements)


def _require_same_articles(articles: Articles) -> None:
    sizes = [len(audiences.indices) for audiences in articles.audiences.parts]
    if len(set(processes.gather(content_hash(articles.labels, articles.text_lengths(), sizes)))) > 1:
        raise InputError(
            "The processes of this launch were given different articles, labels or shares. Give every machine the "
            "same data and the same options."
        )


def _joined(articles: Articles, parts: Parts, judgements: list[Judgement]) -> Judgement:
    """A view counts as informative if half the parts found it so."""
    passes = [name for one in judgements for name in one.informative_views]
    informative = [name for name in dict.fromkeys(passes) if 2 * passes.count(name) >= parts.count]
    first = judgements[0]
    if first.logits is None:
        return Judgement(informative)
    weights = {name: float(np.mean([one.view_weights[name] for one in judgements])) for name in first.view_weights}

    logits = np.zeros((len(articles), first.logits.shape[1]))
    for number, one in enumerate(judgements):
        logits[parts.rows(number)] += one.logits
    logits[parts.part_of < 0] /= parts.count
    if articles.audiences.ids is not None:
        leanings = Leanings(articles, parts)
        if USER_IDS not in informative and leanings.are_informative(logits):
            informative.append(USER_IDS)
        if USER_IDS in informative:
            logits = leanings.corrected(logits)
    return Judgement(informative, None, weights, logits)
