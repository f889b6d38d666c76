"""Judge every article of a corpus by its text and its audience, and doubt the labels that look wrong."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import erf

from audience_reg import processes
from audience_reg.data import Corpus, visible_labels
from audience_reg.data.audience_data import USER_IDS
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.decision import Line, Outputs
from audience_reg.data.labels import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    activate,
    can_learn,
    is_labelled,
    task_of,
    to_logits,
)
from audience_reg.errors import InputError
from audience_reg.parallel import blocks, progress
from audience_reg.study.descriptions import read_descriptions, with_classes
from audience_reg.study.evidence import evidence, out_of_reach, shown_label
from audience_reg.study.label_figures import LabelFigures
from audience_reg.study.lines import Blocks, column_to_flag, with_flags
from audience_reg.study.rows import whole_corpus
from audience_reg.study.scoring.thresholds import promises, threshold_for
from audience_reg.study.scoring.weighting import Weighting, find_weighting
from audience_reg.study.setups import require_seed
from audience_reg.training.head.output_map import OutputMap, shift_for_shares
from audience_reg.training.teacher import AudienceTeacher, describe_classes, encode_descriptions, teach
from audience_reg.training.teacher.inputs import TEXT, require_few_classes

logger = logging.getLogger(__name__)

BLOCK_SCORES = 2**16  # in the lines that are held in memory at a time
MOST_UNLABELLED_BY_TEXT = 30_000  # that the teacher without shares reads, which serves only to measure


def label(
    data: CorpusSource,
    *,
    labels: int | None = None,
    label_fraction: float = 1.0,
    seed: int = 42,
    text_encoder: Any = None,
    class_descriptions: Any = None,
    explain: bool = False,
    flag: str | None = None,
    precision: float | None = None,
    budget: float | None = None,
    with_text: bool = False,
    columns: dict[str, str] | None = None,
    **reading: Any,
) -> Iterator[Line]:
    """For each article, in order: `id`, the likeliest `label`, its `score`, and every label's in `scores`.

    The scores are probabilities for the corpus's articles, also where the labels were picked by class or by `sample`.

    A labelled article is judged without its own label or that of a copy. It also has that label as `given`, and
    `doubt`: the probability that it is wrong, going by all else and as if all classes were equally common. With
    several labels per article, `labels` lists those that apply, and `doubt` is that of the likeliest mistake. A
    regression's value is `target`, and `doubt` is the probability that a right target would lie closer to it.

    The teacher is fitted by this call, on every article of the corpus. The lines are made as they are taken. How good
    they are, with and without the shares, is logged.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        labels: Keep so many labels and hide the rest, to see what a few would give.
        label_fraction: The same with a share of the labels.
        text_encoder: A pretrained model (Hub id, folder, or object with `encode`) as one more view of the text.
        class_descriptions: A sentence on each class: a dict by name, or a table of `label` and `description`. It may
            name a class that has no label yet. The other classes are described by their names.
        explain: Add `evidence`: the labelled `articles` and the `accounts` that weighed most for the judgement. It
            names users, so keep it as private as the shares.
        flag: A label to look for. It adds `flagged`, where that label is chosen unless one of the next two is given.
        precision: Flag from the lowest score at which, with 90% confidence, this share of the flagged articles have the
            label. It is refused if the labels vouch for no such score.
        budget: Flag this share of the articles, the highest scores first.
        with_text: For a table that people read: add `text`, and give every line `given` and `doubt`, even if None.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Example:
        >>> lines = list(label("corpus"))
        >>> doubted = sorted((line for line in lines if "doubt" in line), key=lambda line: -line["doubt"])
    """
    if labels is not None and not isinstance(labels, int | np.integer):
        raise InputError("`labels` is how many labels to keep. Give a table of labels to `Corpus.load(data, labels=)`.")
    require_seed(seed)
    descriptions = read_descriptions(class_descriptions or {})
    corpus = with_classes(Corpus.load(data, columns=columns, **reading), descriptions)
    names = corpus.label_names
    require_few_classes(len(names))
    column = column_to_flag(corpus.name, names, corpus.task, flag, precision, budget)
    _require_labels(corpus)
    everything = whole_corpus(corpus)
    rows = everything.train
    given = visible_labels(corpus, everything, label_fraction, seed, labels)
    known = is_labelled(given)
    has_shares = len(corpus.shares) > 0

    vectors, class_vectors = pretrained_vectors(corpus, rows, text_encoder, descriptions)
    # First, or its teacher would push ours out of the memo.
    weighting = processes.once(partial(find_weighting, corpus, given))
    if weighting.note:
        logger.warning("%s", weighting.note)
    fit = partial(teach, corpus, labels=given, seed=seed, class_descriptions=descriptions, class_vectors=class_vectors)
    teacher = rival = fit(rows, use_audience=has_shares, text_vectors=vectors)
    views = " and ".join(name for name, weight in teacher.view_weights.items() if weight >= 0.005)
    logger.info("Judged %s articles by their %s, from %s labels.", f"{len(given):,}", views, f"{known.sum():,}")
    judged = _calibrated(teacher.judged, given, weighting)
    if teacher.informative_views:
        others = np.random.default_rng(seed).permutation(rows[~known])[:MOST_UNLABELLED_BY_TEXT]
        rows = np.union1d(rows[known], others)
        rival = fit(rows, use_audience=False, text_vectors=None if vectors is None else vectors[rows])
    if processes.is_helping():
        return iter([])

    _average_those_out_of_reach(judged, corpus, known, teacher)
    by_text = _calibrated(rival.judged, given[rows], weighting.take(rows))[known[rows]]

    # With several labels an article, a rare one seldom reaches a probability of a half.
    shift = shift_for_shares(judged.mean(axis=0), MULTI_LABEL) if corpus.task == MULTI_LABEL else 0.0

    def outputs(scores: np.ndarray) -> Outputs:
        return Outputs(to_logits(scores, corpus.task), corpus.task, shift)

    with processes.together(False):  # the others have left
        figures = LabelFigures.of(corpus, given, outputs(judged[known]), outputs(by_text) if has_shares else None)
    logger.info("%s", figures)

    threshold = precision and _threshold(figures, column, precision)
    lines = with_flags(_blocks(corpus, given, judged, outputs, with_text), column, budget, threshold)
    if not explain:
        return lines
    return (line | {"evidence": own} for line, own in zip(lines, evidence(corpus, given, judged, teacher), strict=True))


def _require_labels(corpus: Corpus) -> None:
    labels = corpus.labels()
    known = labels[is_labelled(labels)]
    if not len(known) or (corpus.task == SINGLE_LABEL and not can_learn(known)):
        found = f'only the label "{corpus.label_names[known[0]]}"' if len(known) else "no labels"
        raise InputError(f"{corpus.name} has {found}. Label a few articles of each class: the others go by them.")


def pretrained_vectors(
    corpus: Corpus, rows: np.ndarray, encoder: Any, descriptions: dict[str, str] | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The teacher's `text_vectors` and `class_vectors`, if there is an encoder."""
    if encoder is None:
        return None, None
    from audience_reg.training.targets.encoders import encode_texts  # torch takes a while to import

    encode = partial(encode_texts, encoder)
    classes = [] if corpus.task == REGRESSION else describe_classes(corpus.label_names, descriptions)
    return encode(corpus.text_column(rows)), encode_descriptions(encode, classes)


def _calibrated(judged: np.ndarray, given: np.ndarray, weighting: Weighting) -> np.ndarray:
    """A copy of the teacher's judgements, calibrated anew if the labels are no random sample."""
    task = task_of(given)
    if task == REGRESSION or weighting.is_equal or weighting.is_withheld:
        return judged.copy()
    known = is_labelled(given)
    logits = to_logits(judged, task)
    return activate(OutputMap.fit(given[known], logits[known], weighting.values[known]).apply(logits), task)


def _average_those_out_of_reach(
    judged: np.ndarray, corpus: Corpus, known: np.ndarray, teacher: AudienceTeacher
) -> None:
    """So that no judgement is without grounds. Words may also join an article to a class that has no label."""
    has_other_views = any(weight for view, weight in teacher.view_weights.items() if view not in (TEXT, USER_IDS))
    if not has_other_views and not known.all():
        is_named = known.copy()
        if corpus.task == SINGLE_LABEL:
            is_named |= ~np.isin(judged.argmax(axis=1), corpus.labels())
        unreached = out_of_reach(corpus, is_named, by_users=USER_IDS in teacher.informative_views)
        judged[unreached] = judged[~unreached].mean(axis=0)


def _threshold(figures: LabelFigures, column: Any, precision: float) -> float:
    """For the label in this column, going by the labelled articles' scores."""
    sample = figures.sample
    if not sample.weighting.can_promise:
        raise InputError(
            "No precision can be promised: the labels were picked by hand, or stand for only a part of the corpus. "
            "Use --budget, or label articles from `audience-reg sample`."
        )
    cuts = promises(sample, figures.judged.scores[:, column], sample.truth[:, column])
    return threshold_for(sample.label_names[column], precision, cuts)


def doubts(given: np.ndarray, judged: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    """(n,) between 0 and 1 for labelled articles, from their labels and their judgements.

    `shares` (C,) are how common the judgements take each label to be. That is taken out, or every label of a rare class
    would be doubted.
    """
    task = task_of(given)
    even = judged
    if shares is not None and task != REGRESSION:
        even = activate(to_logits(judged, task) - to_logits(shares.clip(1e-4, 1 - 1e-4), task), task)
    if task == SINGLE_LABEL:
        return 1 - even[np.arange(len(given)), given]
    if task == MULTI_LABEL:  # most labels do not apply, and taking them for even would doubt every article
        return np.minimum(np.abs(even - given), np.abs(judged - given)).max(axis=1)
    errors = np.abs(judged[:, 0] - given)
    # The errors' standard deviation, by their median so that the wrong targets themselves do not widen it.
    spread = 1.4826 * np.median(errors) or errors.mean() or 1
    return erf(errors / (spread * np.sqrt(2)))


def _blocks(
    corpus: Corpus, given: np.ndarray, judged: np.ndarray, outputs: Callable[[np.ndarray], Outputs], with_text: bool
) -> Blocks:
    known = is_labelled(given)
    doubt = np.zeros(len(given))
    doubt[known] = doubts(given[known], judged[known], judged.mean(axis=0))
    for block in progress("Writing lines", blocks(len(given), BLOCK_SCORES // judged.shape[1])):
        found = outputs(judged[block])
        lines = found.lines(corpus.table("articles")["id"][block].to_pylist(), corpus.label_names)
        if with_text:
            for line, text in zip(lines, corpus.text_column(np.r_[block]).to_pylist(), strict=True):
                line |= {"given": None, "doubt": None, "text": text}
        for row, line in enumerate(lines, block.start):
            if known[row]:
                line |= {"given": shown_label(given[row], corpus), "doubt": round(float(doubt[row]), 6)}
        yield lines, found
