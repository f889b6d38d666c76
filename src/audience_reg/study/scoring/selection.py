"""Find out how the labelled articles were picked, and weight them so that they stand for the corpus.

| Picked | Seen from | Weights |
|---|---|---|
| At random | No difference from the rest | Equal |
| By `sample` | Their chances | The inverse of those |
| By class, such as equally many of each | A teacher judges them otherwise | The classes' estimated shares |
| By how widely they were shared | Their audiences' sizes | Each range of sizes gets its share |
| By their date | Their times | None, but the figures are said to be for that period |
| Otherwise | They still differ once weighted | None: figures are withheld |
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from audience_reg.data import Corpus, Split
from audience_reg.data.class_shares import Measured
from audience_reg.data.labels import REGRESSION, activate, can_learn, hide, is_labelled, strata, task_of
from audience_reg.data.probabilities import label_shares, matching_shift, to_logits
from audience_reg.storage.memo import memoize
from audience_reg.study.scoring.chances import judge_quietly, weights_from_chances
from audience_reg.study.scoring.rounds import Rounds
from audience_reg.study.scoring.weighting import ADVICE, Weighting

LEVEL = 0.005  # of each test that the labelled articles differ from the rest
SHEET_LEVEL = 0.05  # of the test against the sheets of `sample`, which can measure without the other labels
MISFIT_LEVEL = 0.0005  # of each test that the labelled articles still differ once weighted
LARGEST_MISFIT = 0.5  # in standard deviations
FEWEST_ARTICLES = 12  # of each kind, labelled and unlabelled, for those tests
LEAST_UNLABELLED_SHARE = 0.1  # fewer articles than this could change no figure much
MOST_LABELLED = 3000  # that the tests read
MOST_UNLABELLED = 7000
SIZE_RANGES = 4
FEWEST_IN_RANGE = 4
FEWEST_IN_CLASS = 3  # fewer labels cannot be judged without themselves
NOT_RANDOM = "Caution: the labelled articles are not a random sample"


def weigh_test_articles(corpus: Corpus, splits: Sequence[Split]) -> Weighting:
    """The weighting for a score on these splits' test articles."""
    labels = corpus.labels()
    if not all(split.name.startswith("given") for split in splits):
        return find_weighting(corpus, labels)
    # People often draw their own test set at random, however they picked the rest.
    tested = np.concatenate([split.test for split in splits])
    return find_weighting(corpus, labels, np.union1d(tested, np.flatnonzero(~is_labelled(labels))))


@memoize
def find_weighting(corpus: Corpus, labels: np.ndarray, rows: np.ndarray | None = None) -> Weighting:
    """A weight for each article of the corpus, such that the labelled ones among `rows` stand for all of `rows`.

    Nothing of any other article is read.
    """
    rows = np.arange(len(labels)) if rows is None else rows
    labels = hide(labels, np.setdiff1d(np.arange(len(labels)), rows))
    if is_labelled(corpus.labels())[rows].all() or not is_labelled(labels).any():  # hiding labels is random
        return Weighting.equal(len(labels))
    rounds = Rounds.of(corpus, labels)
    if rounds.pools:
        others_are_random = _others_look_random(corpus, labels, rows, rounds)
        weights = weights_from_chances(corpus, labels, rows, rounds, others_are_random=others_are_random)
        weighting = Weighting(weights, "The labels are weighted by their chances in `sample`, as if drawn at random.")
    else:
        weighting = _weigh_hand_picked(corpus, labels, rows)
    return weighting.with_caution("\n".join(rounds.cautions))


def _others_look_random(corpus: Corpus, labels: np.ndarray, rows: np.ndarray, rounds: Rounds) -> bool:
    """Whether the labels from no sheet are like the sheets' in their classes, and like the corpus otherwise."""
    others = hide(labels, rounds.numbers > 0)
    is_other = is_labelled(others)
    if is_other.sum() < FEWEST_ARTICLES or not can_learn(others):
        return False
    classes = strata(labels)
    has_class = (classes[:, None] == np.arange(classes.max() + 1)).astype(np.float64)
    is_drawn = np.isin(rounds.numbers, list(rounds.pools))
    by_class = Measured(has_class[is_drawn], has_class[is_other], unlabelled_share=1.0)
    if by_class.differ(SHEET_LEVEL, 1 / rounds.chances[is_drawn]):
        return False
    return not _weigh_hand_picked(corpus, others, rows).note


def _weigh_hand_picked(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> Weighting:
    """For labels whose chances nobody recorded."""
    known = is_labelled(labels)[rows]
    if not _can_compare(known):
        return Weighting.equal(len(labels))
    weighting = _weigh_by_evidence(corpus, labels, rows)
    if weighting.is_withheld:
        return weighting
    times = corpus.table("articles")["time"].take(rows).to_pandas()
    caution = _period_caution(times, known)
    return replace(weighting.with_caution(caution), is_partial=bool(caution))


def _can_compare(known: np.ndarray) -> bool:
    """Whether enough of these articles are labelled, and enough are not."""
    return min(known.sum(), (~known).sum()) >= FEWEST_ARTICLES and (~known).mean() >= LEAST_UNLABELLED_SHARE


def _period_caution(times: pd.Series, known: np.ndarray) -> str:
    """What to say if the labelled articles are from another period than the rest, or else ""."""
    known = known[times.notna()]
    times = times.dropna()
    if not _can_compare(known):
        return ""
    ranks = times.rank(pct=True).to_numpy()
    places = np.column_stack([ranks, abs(ranks - 0.5)])  # the second finds a period in the middle
    if not Measured(places[known], places[~known], float((~known).mean())).differ(LEVEL, smallest_gap=LARGEST_MISFIT):
        return ""
    spelling = "%Y-%m-%d" if times.max() - times.min() > pd.Timedelta(weeks=1) else "%Y-%m-%d %H:%M"
    own, others = (_period(times[part], spelling) for part in (known, ~known))
    return (
        f"{NOT_RANDOM} in time: most date from {own}, and most others from {others}. "
        "The figures hold for the labelled period, and may not for another."
    )


def _period(times: pd.Series, spelling: str) -> str:
    first, last = times.quantile([0.1, 0.9])
    return f"{first:{spelling}} to {last:{spelling}}"


def _weigh_by_evidence(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> Weighting:
    """By what a teacher and the audiences' sizes show."""
    known = is_labelled(labels)[rows]
    unlabelled_share = float((~known).mean())
    rng = np.random.default_rng(0)
    labelled = np.sort(rng.permutation(rows[known])[:MOST_LABELLED])
    read = np.union1d(labelled, rng.permutation(rows[~known])[:MOST_UNLABELLED])
    is_known = np.isin(read, labelled)

    def measured(values: np.ndarray) -> Measured:
        return Measured(values[is_known], values[~is_known], unlabelled_share)

    judged = _judgements(corpus, labels, read)
    sizes = np.diff(corpus.share_offsets)
    by_class = measured(judged)
    by_size = measured(stats.rankdata(sizes[read])[:, None])
    by_rank = measured(stats.rankdata(np.column_stack([judged.round(6), sizes[read]]), axis=0))

    candidates: list[Weighting | None] = []
    differences = []
    if by_class.differ(LEVEL):
        differences.append("have another mix of classes")
        candidates.append(_weigh_classes(labels, labelled, by_class))
    if by_size.differ(LEVEL):
        widely = "more" if by_size.labelled.mean() > by_size.unlabelled.mean() else "less"
        differences.append(f"were shared {widely} widely")
        candidates.append(_weigh_sizes(sizes, rows, known, widely))
    if not differences:
        return Weighting.equal(len(labels))
    for weighting in filter(None, candidates):
        weights = weighting.values[labelled]
        if not any(measures.differ(MISFIT_LEVEL, weights, LARGEST_MISFIT) for measures in (by_rank, by_class)):
            return weighting
    note = (
        f"{NOT_RANDOM}: they {' and '.join(differences)} than the rest, and no weights make up for that. "
        f"So figures for the corpus are withheld, and scores hold only for articles like the labelled ones. {ADVICE}"
    )
    return Weighting.withheld(len(labels), note)


def _judgements(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows, D): a teacher's judgements, with the labelled articles' mix of classes taken for granted."""
    own = labels[rows][is_labelled(labels)[rows]]
    if not can_learn(own):
        return np.zeros((len(rows), 1))
    judged = judge_quietly(corpus, labels, rows).astype(np.float64)
    task = task_of(labels)
    if task == REGRESSION:
        return judged
    shares = label_shares(own, judged.shape[1]).clip(1e-6, 1 - 1e-6)
    logits = to_logits(judged, task)
    judged = activate(logits + matching_shift(logits[is_labelled(labels)[rows]], shares, task), task)
    is_judged_fairly = (shares * len(own)).round() >= FEWEST_IN_CLASS
    return judged * is_judged_fairly


def _weigh_classes(labels: np.ndarray, read: np.ndarray, by_class: Measured) -> Weighting:
    """`by_class` holds the measures of the labelled articles in `read`."""
    classes = strata(labels)
    present, numbers = np.unique(classes[read], return_inverse=True)
    draws = by_class.class_shares(numbers)
    shares = draws.mean(axis=0)
    classes = np.searchsorted(present, classes).clip(max=len(present) - 1)
    note = (
        f"{NOT_RANDOM}: they have another mix of classes than the rest. The figures are weighted to an estimate of "
        f"the corpus's mix, which holds if each class's labelled articles are typical of it. {ADVICE}"
    )
    return Weighting((shares / np.bincount(numbers))[classes], note, classes=classes, factors=draws / shares)


def _weigh_sizes(sizes: np.ndarray, rows: np.ndarray, known: np.ndarray, widely: str) -> Weighting | None:
    """None if some range of audience sizes has too few labels to stand for it."""
    cuts = np.unique(np.quantile(sizes[rows], np.arange(1, SIZE_RANGES) / SIZE_RANGES))
    ranges = np.searchsorted(cuts, sizes)
    articles = np.bincount(ranges[rows], minlength=len(cuts) + 1)
    labelled = np.bincount(ranges[rows[known]], minlength=len(cuts) + 1)
    if (labelled < np.minimum(articles, FEWEST_IN_RANGE)).any():
        return None
    note = (
        f"{NOT_RANDOM}: they were shared {widely} widely than the rest. The figures are weighted to the sizes of the "
        f"corpus's audiences, which holds if nothing else decided what was labelled. {ADVICE}"
    )
    return Weighting((articles / labelled.clip(min=1))[ranges], note)
