"""Judge every article of a corpus by its text and its audience, and doubt the labels that look wrong."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import erf

from audience_reg.data import Corpus, Split, visible_labels
from audience_reg.data.audience_data import USER_IDS
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.decision import Line, Outputs
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activate, is_labelled, task_of, to_logits
from audience_reg.errors import InputError
from audience_reg.parallel import blocks
from audience_reg.study.evidence import Evidence, out_of_reach, shown_label
from audience_reg.study.scoring.weighting import find_weighting
from audience_reg.training import processes
from audience_reg.training.head.output_map import OutputMap, shift_for_shares
from audience_reg.training.teacher import AudienceTeacher, teach
from audience_reg.training.teacher.inputs import TEXT

logger = logging.getLogger(__name__)

BLOCK = 4096  # lines held in memory at a time


def label(
    data: CorpusSource,
    *,
    labels: int | None = None,
    label_fraction: float = 1.0,
    seed: int = 42,
    text_encoder: Any = None,
    explain: bool = False,
    columns: dict[str, str] | None = None,
    **reading: Any,
) -> Iterator[Line]:
    """For each article, in order: `id`, the likeliest `label`, its `score`, and every label's in `scores`.

    The scores are probabilities for the corpus's articles, also where the labels were picked by class or by `sample`.

    A labelled article is judged without its own label or that of a copy. It also has that label as `given`, and
    `doubt`: the probability that it is wrong, going by all else and as if all classes were equally common. With
    several labels per article, `labels` lists those that apply, and `doubt` is that of the likeliest mistake. A
    regression's value is `target`, and `doubt` is the probability that a right target would lie closer to it.

    The teacher is fitted by this call, on every article of the corpus. The lines are made as they are taken.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        labels: Keep so many labels and hide the rest, to see what a few would give.
        label_fraction: The same with a share of the labels.
        text_encoder: A pretrained model (Hub id, folder, or object with `encode`) as one more view of the text.
        explain: Add `evidence`: the labelled `articles` and the `accounts` that weighed most for the judgement. It
            names users, so keep it as private as the shares.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Example:
        >>> lines = list(label("corpus"))
        >>> doubted = sorted((line for line in lines if "doubt" in line), key=lambda line: -line["doubt"])
    """
    if labels is not None and not isinstance(labels, int | np.integer):
        raise InputError("`labels` is how many labels to keep. Give a table of labels to `Corpus.load(data, labels=)`.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be 0 or more.")
    corpus = Corpus.load(data, columns=columns, **reading)
    rows = np.arange(len(corpus.articles))
    given = corpus.labels()
    if not is_labelled(given).any() or (corpus.task == SINGLE_LABEL and len(corpus.label_names) < 2):
        found = f'only the label "{corpus.label_names[0]}"' if is_labelled(given).any() else "no labels"
        raise InputError(f"{corpus.name} has {found}. Label a few articles of each class: the others go by them.")
    if labels is not None or label_fraction != 1:
        given = visible_labels(corpus, Split(rows, rows[:0], rows[:0]), label_fraction, seed, labels)
    vectors = None
    if text_encoder is not None:
        from audience_reg.training.targets.encoders import encode_texts  # torch takes a while to import

        vectors = encode_texts(text_encoder, corpus.text_column())
    teacher = teach(corpus, rows, given, use_audience=len(corpus.shares) > 0, seed=seed, text_vectors=vectors)
    views = " and ".join(name for name, weight in teacher.view_weights.items() if weight >= 0.005)
    logger.info(
        "Judged %s articles by their %s, from %s labels.", f"{len(rows):,}", views, f"{is_labelled(given).sum():,}"
    )
    judged = _for_the_corpus(corpus, given, teacher)
    lines = _lines(corpus, given, judged)
    if not explain:
        return lines
    evidence = Evidence(corpus, given, judged, teacher)
    return (line | {"evidence": own} for line, own in zip(lines, evidence, strict=True))


def _for_the_corpus(corpus: Corpus, given: np.ndarray, teacher: AudienceTeacher) -> np.ndarray:
    """The teacher's judgements, calibrated anew if the labels are no random sample, and none without grounds."""
    known = is_labelled(given)
    judged = teacher.judged.copy()
    with processes.together(False):
        weighting = find_weighting(corpus, given)
    if weighting.note:
        logger.warning("%s", weighting.note)
    if corpus.task != REGRESSION and not weighting.is_equal and not weighting.is_withheld:
        logits = to_logits(judged, corpus.task)
        judged = activate(
            OutputMap.fit(given[known], logits[known], weighting.values[known]).apply(logits), corpus.task
        )

    has_other_views = any(weight for view, weight in teacher.view_weights.items() if view not in (TEXT, USER_IDS))
    if not has_other_views and not known.all():
        unreached = out_of_reach(corpus, known, by_users=USER_IDS in teacher.informative_views)
        judged[unreached] = judged[~unreached].mean(axis=0)
    return judged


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


def _lines(corpus: Corpus, given: np.ndarray, judged: np.ndarray) -> Iterator[Line]:
    known = is_labelled(given)
    shares = judged.mean(axis=0)
    doubt = np.zeros(len(given))
    doubt[known] = doubts(given[known], judged[known], shares)
    # With several labels an article, a rare one seldom reaches a probability of a half.
    shift = shift_for_shares(shares, MULTI_LABEL) if corpus.task == MULTI_LABEL else 0.0
    for block in blocks(len(given), BLOCK):
        outputs = Outputs(to_logits(judged[block], corpus.task), corpus.task, shift)
        lines = outputs.lines(corpus.table("articles")["id"][block].to_pylist(), corpus.label_names)
        for row, line in enumerate(lines, block.start):
            if known[row]:
                line |= {"given": shown_label(given[row], corpus), "doubt": round(float(doubt[row]), 6)}
            yield line
