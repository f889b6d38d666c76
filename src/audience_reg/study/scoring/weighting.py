"""Find out how the labelled articles were picked, and weight them so that they stand for the corpus.

Labels from `sample` go by their chances. Others are held against the unlabelled articles, by a teacher's judgements,
the audiences' sizes and the dates. Where no weights make up for a difference, the figures are withheld.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from audience_reg.data import Corpus
from audience_reg.data.ingest.samples import DRAW_COLUMNS
from audience_reg.data.labels import REGRESSION, activate, can_learn, hide, is_labelled, strata, task_of, to_logits
from audience_reg.data.probabilities import Measured, label_shares, matching_shift
from audience_reg.storage.memo import memoize
from audience_reg.study.terminal import quiet_package

LEVEL = 0.005  # of each test that the labelled articles differ from the rest
SHEET_LEVEL = 0.05  # of the test against the sheets of `sample`, which can measure without the other labels
MISFIT_LEVEL = 0.0005  # of each test that the labelled articles still differ once weighted
LARGEST_MISFIT = 0.5  # in standard deviations
FEWEST_ARTICLES = 12  # of each kind, labelled and unlabelled, for those tests
LEAST_UNLABELLED_SHARE = 0.1  # fewer articles than this could change no figure much
MOST_LABELLED = 3000  # that the tests read
MOST_UNLABELLED = 7000
SIZE_QUANTILES = (0.25, 0.5, 0.75)
FEWEST_IN_RANGE = 4
FEWEST_IN_CLASS = 3  # fewer labels cannot be judged without themselves
GROWTH = 1.1  # a corpus that has grown by less than this factor since a round counts as the same
MOST_ERASED = 2  # rows that a sheet without its record may lack, if the corpus has lost as many unlabelled articles
SKIPPABLE = 0.04  # the share of a round's rows that may be left blank. More would make the intervals useless
FIRST_ROUND = 0.5  # what a label of the first round counts for in the mix, since that draw has the least to go on
TARGETED = 8  # times more of a targeted round lies among the top articles: two fifths of it, for 5% of them
LEAST_WEIGHT = 0.01  # of a label that stands for nothing, since scores divide by weights
ADVICE = "Label articles that `audience-reg sample` draws: their chances are known, so they both train and measure."
ONLY_TYPICAL = (
    "Caution: the labels are of typical articles, which stand only for themselves. So figures for the corpus are "
    "withheld. To measure, label a sheet that `audience-reg sample` draws without --typical."
)
NOT_RANDOM = "Caution: the labelled articles are not a random sample"


@dataclass(frozen=True)
class Weighting:
    """Weights for some articles, and how they were come by.

    Attributes:
        values: (n,). Only their ratios matter, and only those of labelled articles.
        note: What to tell the user of them. It starts with "Caution" where the labels were picked by hand.
        is_equal: Nothing calls for weights, so every article counts alike.
        is_withheld: No weights would make these articles stand for the corpus, so no figure may be given.
        is_partial: The labels stand for only a part of the corpus, such as one period, so nothing may be promised.
        classes: (n,) numbers from 0, where the weights come from an estimate of how common each class is.
        factors: (draws, classes). Each row scales the classes' weights to another estimate that fits the data.
        flagged: (n,) weights that are as right as `values`, and vary less among the articles with the highest scores.
        skipped: How many drawn articles were left without a label. Intervals allow for any label that they may have.
    """

    values: np.ndarray
    note: str = ""
    is_equal: bool = False
    is_withheld: bool = False
    is_partial: bool = False
    classes: np.ndarray | None = None
    factors: np.ndarray | None = None
    flagged: np.ndarray | None = None
    skipped: int = 0

    @classmethod
    def equal(cls, articles: int) -> Self:
        return cls(np.ones(articles), is_equal=True)

    @classmethod
    def withheld(cls, articles: int, caution: str) -> Self:
        return cls(np.ones(articles), caution, is_withheld=True)

    @property
    def can_promise(self) -> bool:
        """Precision follows the mix of classes, so an estimated mix is too unsure to promise one."""
        return not (self.is_withheld or self.is_partial) and self.factors is None

    def take(self, rows: np.ndarray) -> Self:
        taken: Any = {
            name: own[rows] for name in ("values", "classes", "flagged") if (own := getattr(self, name)) is not None
        }
        return replace(self, **taken)


@memoize
def find_weighting(corpus: Corpus, labels: np.ndarray, rows: np.ndarray | None = None) -> Weighting:
    """A weight for each article of the corpus, such that the labelled ones among `rows` stand for all of `rows`.

    Nothing of any other article is read.
    """
    rows = np.arange(len(labels)) if rows is None else rows
    labels = hide(labels, np.setdiff1d(np.arange(len(labels)), rows))
    known = is_labelled(labels)
    draws = draws_of(corpus)
    is_excerpt = draws["sample_pool"].max() > GROWTH * len(labels)  # such as a sheet without its corpus
    if not known.any() or (is_labelled(corpus.labels())[rows].all() and not is_excerpt):  # hiding labels is random
        return Weighting.equal(len(labels))
    chances = draws.groupby("sample_round")["sample_chance"]
    is_certain = known & (chances.transform("min") == 1)
    is_typical = (is_certain & (GROWTH * chances.transform("count") < draws["sample_pool"])).to_numpy()
    others = known & ~is_typical
    if draws["sample_chance"][others].any():
        return _weigh_drawn(corpus, labels, rows, draws, others)
    if not is_typical.any():
        return _weigh_hand_picked(corpus, labels, rows)
    if others.sum() < FEWEST_ARTICLES:
        return Weighting.withheld(len(labels), ONLY_TYPICAL)
    found = _weigh_hand_picked(corpus, hide(labels, is_typical), rows)
    values = found.values * (len(rows) - is_typical.sum()) / found.values[others].sum()
    return replace(found, values=np.where(is_typical, 1, values), is_equal=False)


def draws_of(corpus: Corpus) -> pd.DataFrame:
    """The `DRAW_COLUMNS` of each article, with NaN where nothing is known."""
    articles = corpus.table("articles")
    present = [name for name in articles.column_names if name in DRAW_COLUMNS]
    return articles.select(present).to_pandas().reindex(index=range(len(articles)), columns=DRAW_COLUMNS)


def judge_quietly(corpus: Corpus, labels: np.ndarray, rows: np.ndarray, **options: Any) -> np.ndarray:
    """(rows, C): the teacher's judgements. A labelled article is judged without its own label."""
    from audience_reg.training.teacher import teach  # slow to import

    with quiet_package():
        return teach(corpus, rows, labels, use_audience=len(corpus.shares) > 0, **options).judged


class Round(NamedTuple):
    """One draw. Each array has an entry for every article of the corpus."""

    inverse: np.ndarray  # of the chance of each article that it got a label, and else 0
    earlier: np.ndarray  # 1 for an article that had a label already, and so stands for itself
    covers: np.ndarray  # 1 for an article of which its estimate speaks. Without a record, the share that it speaks of
    is_recorded: bool
    has_gaps: bool  # labels or rows were lost, perhaps for what they say, and too many to allow for
    skipped: int  # rows without a label, above the last that has one
    is_among_unseen: bool = False  # its record names every article that it speaks of, labelled or not


def _round(number: int, numbers: np.ndarray, draws: pd.DataFrame, has_label: np.ndarray) -> Round:
    drawn = draws[numbers == number]
    inverse = np.where(has_label & (numbers == number), 1 / draws["sample_chance"], 0)
    # The order of the draw is random, so the rows up to any point are a fair sample, if all of them have a label.
    reached = draws["sample_row"][inverse > 0].max()
    due = drawn[~(drawn["sample_row"] > reached)]
    skipped = int((inverse[due.index] == 0).sum())
    has_gaps = skipped > SKIPPABLE * len(due)

    first = draws["sample_first"].fillna(draws["sample_round"]).to_numpy()
    last = draws["sample_last"].to_numpy()
    among = draws["sample_among"].astype("string").str.contains(rf"\b{number}\b", na=False).to_numpy(bool)
    scope = among | ~among.any()
    in_pool = (first <= number) & (number <= last) & scope
    if in_pool[drawn.index].all() and (among.any() or number in last or number in first[numbers != number]):
        covers = in_pool | (has_label & ~(first > number) & scope)
        earlier = has_label & covers & ~(in_pool & ((numbers == 0) | (numbers >= number)))
        # Such an article had a label when this round was drawn, and has lost it.
        has_gaps |= (scope & ~covers & (among | (first < number))).any()
        return Round(inverse, earlier, covers, True, has_gaps, skipped, among.any())

    # Without its record, a sheet says at most how many articles had no label, and not which.
    earlier = has_label & (numbers < number)
    pool_today = (~earlier).sum()
    pool = drawn["sample_pool"].fillna(pool_today).max()
    lost = max(pool - pool_today, 0)  # articles that were labelled by hand since, or erased
    if pd.isna(reached):  # the inverse chances of a whole draw add up to its pool, give or take the largest
        has_gaps |= GROWTH * inverse.sum() + inverse.max() < pool
    else:
        has_gaps |= reached - due["sample_row"].nunique() > min(lost, MOST_ERASED)
    by_hand = earlier & (numbers == 0)
    earlier = earlier - by_hand * min(lost / max(by_hand.sum(), 1), 1.0)
    covers = np.full(len(draws), (pool + earlier.sum()) / len(draws))
    return Round(inverse, earlier, covers, False, has_gaps, skipped)


def _weigh_drawn(
    corpus: Corpus, labels: np.ndarray, rows: np.ndarray, draws: pd.DataFrame, can_measure: np.ndarray
) -> Weighting:
    """For labels of which some come from `sample`. All `can_measure` but the typical ones."""
    known = is_labelled(labels)
    numbers = draws["sample_round"].where(draws["sample_chance"] > 0, 0).to_numpy(np.int64)
    whole = []
    notes: list[str] = []
    for number in filter(None, np.unique(numbers[can_measure])):
        one = _round(number, numbers, draws, is_labelled(corpus.labels()))  # also by labels that are hidden here
        # The articles that a round leaves out may be new ones, or those of an earlier sheet that has lost them.
        follows_loss = len(set(numbers[numbers < number]) | {0}) < number or (notes and not one.is_recorded)
        if one.has_gaps or (follows_loss and not one.is_among_unseen and round(one.covers.sum()) < len(labels)):
            notes.append(
                f"Caution: round {number} of `sample`, or one before it, lacks labels or rows, and people skip rows "
                "for what they say. So its labels train, but do not measure. Put back any row or sheet that was "
                "deleted, and label every row down to the last one that you did. If blank means another class, write "
                "it in, and settle any tied votes."
            )
        else:
            whole.append(one)
    if not whole:
        return Weighting.withheld(len(labels), " ".join([*notes, "Until then, figures for the corpus are withheld."]))
    largest = np.max([one.covers[rows] for one in whole], axis=0).mean()
    whole = [one for one in whole if one.is_recorded or GROWTH * one.covers[rows].mean() >= largest]

    by_hand = known & (numbers == 0)
    if _look_random(corpus, labels, rows, by_hand, _mix(whole, known, rows)):
        own = whole[0]._replace(inverse=by_hand * 1.0, earlier=np.zeros(len(labels)), skipped=0)
        whole = [own, *(one._replace(earlier=np.maximum(one.earlier, by_hand)) for one in whole)]

    is_outgrown = bool(GROWTH * largest < 1)
    if is_outgrown:
        notes.append(
            f"Caution: the sheets stand for {largest * len(rows):,.0f} of the {len(rows):,} articles. The others came "
            "later, or `sample --models` left them out, and the figures do not hold for them. Label another sheet."
        )
    skipped = sum(one.skipped for one in whole)
    if skipped:
        notes.append(
            f"Caution: the sheets lack the labels of {skipped} of their rows. The intervals are widened to allow for "
            "any label there. Fill them in to narrow the intervals again."
        )
    note = "\n".join(["The labels are weighted by their chances in `sample`, as if drawn at random.", *notes])
    flagged = _mix(whole, known, rows, for_flagged=True)
    return Weighting(_mix(whole, known, rows), note, is_partial=is_outgrown, flagged=flagged, skipped=skipped)


def _mix(rounds: list[Round], known: np.ndarray, rows: np.ndarray, *, for_flagged: bool = False) -> np.ndarray:
    """(articles,): how many of `rows` each article stands for, given the labels of those that are `known`.

    Each round gives an estimate of any total: what was labelled before counts as itself, and the round's own articles
    by the inverse of their chances (Horvitz and Thompson 1952), scaled to allow for a sheet that was stopped early.
    The rounds are mixed by their numbers of labels. A mix that went by the chances would vary less, but later chances
    depend on earlier labels, which makes it too low for a rare class. `for_flagged` favours the targeted rounds, which
    say most about the articles with the highest scores.
    """
    weighted, total = np.zeros((2, len(known)))
    for place, one in enumerate(rounds):
        inverse = one.inverse * known
        earlier = one.earlier * known
        left = one.covers[rows].sum() - earlier.sum()
        worth = 1 if place else FIRST_ROUND
        if for_flagged:
            worth = TARGETED if np.ptp(inverse[inverse > 0]) else 1
        say = worth * np.count_nonzero(inverse) * one.covers
        weighted += say * (earlier + inverse * left / inverse.sum())
        total += say
    return np.divide(weighted, total, out=np.ones(len(known)), where=total > 0).clip(min=LEAST_WEIGHT)


def _look_random(
    corpus: Corpus, labels: np.ndarray, rows: np.ndarray, by_hand: np.ndarray, weights: np.ndarray
) -> bool:
    """Whether the labels `by_hand` are like the sheets' in their classes, and like the corpus otherwise."""
    others = hide(labels, ~by_hand)
    if by_hand.sum() < FEWEST_ARTICLES or not can_learn(others):
        return False
    classes = strata(labels)
    has_class = np.eye(classes.max() + 1)[classes]
    is_drawn = is_labelled(labels) & ~by_hand
    by_class = Measured(has_class[is_drawn], has_class[by_hand], unlabelled_share=1.0)
    return not by_class.differ(SHEET_LEVEL, weights[is_drawn]) and not _weigh_hand_picked(corpus, others, rows).note


def _weigh_hand_picked(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> Weighting:
    """For labels whose chances nobody recorded."""
    known = is_labelled(labels)[rows]
    if not _can_compare(known):
        return Weighting.equal(len(labels))
    weighting = _weigh_by_evidence(corpus, labels, rows, known)
    times = corpus.table("articles")["time"].take(rows).to_pandas()
    if weighting.is_withheld or not (caution := _period_caution(times.dropna(), known[times.notna()])):
        return weighting
    return replace(weighting, note=f"{weighting.note}\n{caution}".strip(), is_partial=True)


def _can_compare(known: np.ndarray) -> bool:
    """Whether enough of these articles are labelled, and enough are not."""
    return min(known.sum(), (~known).sum()) >= FEWEST_ARTICLES and (~known).mean() >= LEAST_UNLABELLED_SHARE


def _period_caution(times: pd.Series, known: np.ndarray) -> str:
    """What to say if the labelled articles are from another period than the rest, or else ""."""
    if not _can_compare(known):
        return ""
    ranks = times.rank(pct=True).to_numpy()
    places = np.column_stack([ranks, abs(ranks - 0.5)])  # the second finds a period in the middle
    if not Measured(places[known], places[~known], (~known).mean()).differ(LEVEL, smallest_gap=LARGEST_MISFIT):
        return ""
    spelling = "%Y-%m-%d" if times.max() - times.min() > pd.Timedelta(weeks=1) else "%Y-%m-%d %H:%M"
    own, others = (" to ".join(times[part].quantile([0.1, 0.9]).dt.strftime(spelling)) for part in (known, ~known))
    return (
        f"{NOT_RANDOM} in time: most date from {own}, and most others from {others}. "
        "The figures hold for the labelled period, and may not for another."
    )


def _weigh_by_evidence(corpus: Corpus, labels: np.ndarray, rows: np.ndarray, known: np.ndarray) -> Weighting:
    """By what a teacher and the audiences' sizes show. `known` marks those of the `rows` that have a label."""
    rng = np.random.default_rng(0)
    labelled = np.sort(rng.permutation(rows[known])[:MOST_LABELLED])
    read = np.union1d(labelled, rng.permutation(rows[~known])[:MOST_UNLABELLED])
    is_known = np.isin(read, labelled)
    judged = _judgements(corpus, labels, read, is_known)
    sizes = np.diff(corpus.share_offsets)
    ranks = stats.rankdata(np.c_[sizes[read], judged.round(6)], axis=0)
    by_class, by_size, by_rank = (
        Measured(values[is_known], values[~is_known], (~known).mean()) for values in (judged, ranks[:, :1], ranks)
    )

    candidates: dict[str, Weighting | None] = {}  # for each difference
    if by_class.differ(LEVEL):
        candidates["have another mix of classes"] = _weigh_classes(labels, labelled, by_class)
    if by_size.differ(LEVEL):
        widely = "more" if by_size.labelled.mean() > by_size.unlabelled.mean() else "less"
        candidates[f"were shared {widely} widely"] = _weigh_sizes(sizes, rows, known)
    if not candidates:
        return Weighting.equal(len(labels))
    for difference, found in candidates.items():
        if found and not any(
            measures.differ(MISFIT_LEVEL, found.values[labelled], LARGEST_MISFIT) for measures in (by_rank, by_class)
        ):
            return replace(found, note=f"{NOT_RANDOM}: they {difference} than the rest. {found.note} {ADVICE}")
    note = (
        f"{NOT_RANDOM}: they {' and '.join(candidates)} than the rest, and no weights make up for that. "
        f"So figures for the corpus are withheld, and scores hold only for articles like the labelled ones. {ADVICE}"
    )
    return Weighting.withheld(len(labels), note)


def _judgements(corpus: Corpus, labels: np.ndarray, rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(rows, D): a teacher's judgements, with the labelled articles' mix of classes taken for granted."""
    own = labels[rows[known]]
    if not can_learn(own):
        return np.zeros((len(rows), 1))
    judged = judge_quietly(corpus, labels, rows).astype(float)
    task = task_of(labels)
    if task == REGRESSION:
        return judged
    shares = label_shares(own, judged.shape[1]).clip(1e-6, 1 - 1e-6)
    logits = to_logits(judged, task)
    is_judged_fairly = (shares * len(own)).round() >= FEWEST_IN_CLASS
    return activate(logits + matching_shift(logits[known], shares, task), task) * is_judged_fairly


def _weigh_classes(labels: np.ndarray, read: np.ndarray, by_class: Measured) -> Weighting:
    """`by_class` holds the measures of the labelled articles in `read`."""
    classes = strata(labels)
    present, numbers = np.unique(classes[read], return_inverse=True)
    draws = by_class.class_shares(numbers)
    shares = draws.mean(axis=0)
    classes = np.searchsorted(present, classes).clip(max=len(present) - 1)
    note = (
        "The figures are weighted to an estimate of the corpus's mix, "
        "which holds if each class's labelled articles are typical of it."
    )
    return Weighting((shares / np.bincount(numbers))[classes], note, classes=classes, factors=draws / shares)


def _weigh_sizes(sizes: np.ndarray, rows: np.ndarray, known: np.ndarray) -> Weighting | None:
    """None if some range of audience sizes has too few labels to stand for it."""
    cuts = np.unique(np.quantile(sizes[rows], SIZE_QUANTILES))
    ranges = np.searchsorted(cuts, sizes)
    articles, labelled = (np.bincount(ranges[part], minlength=len(cuts) + 1) for part in (rows, rows[known]))
    if (labelled < np.minimum(articles, FEWEST_IN_RANGE)).any():
        return None
    note = (
        "The figures are weighted to the sizes of the corpus's audiences, "
        "which holds if nothing else decided what was labelled."
    )
    return Weighting((articles / labelled.clip(min=1))[ranges], note)
