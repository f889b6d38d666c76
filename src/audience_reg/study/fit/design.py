"""Which articles `train` learns from, and which score and calibrate the result."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split, make_splits, visible_labels
from audience_reg.data.targets import MULTI_LABEL, REGRESSION, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.study.fit.classifiers import family
from audience_reg.study.fit.recipes import MIN_VALIDATION
from audience_reg.study.fit.sample import group_numbers, held_out_groups
from audience_reg.study.setups import Run, get_setup

HELD_OUT = 0.1  # the default share for testing, and for validation
FEW_LABELS = 2000  # a tenth of fewer makes a poor test
ENOUGH_TO_CALIBRATE = 100
MOST_WORD_MODEL_ARTICLES = 2000  # up to here, a CNN or HAN is quick enough to train six times unasked
MOST_UNLABELLED = 20_000  # in one fold
EVALUATING = ("eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model", "patience")
NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Design:
    """`folds` divide the labelled training articles. They calibrate, and where there is no test set they also score."""

    split: Split
    labels: np.ndarray
    folds: Sequence[Split] = ()
    remark: str = ""

    @property
    def labels_trained(self) -> int:
        return int(is_labelled(self.labels)[self.split.train].sum())

    def describe(self) -> str:
        trained = f"The classifier trained on {self.labels_trained:,} labels"
        if len(self.split.test):
            text = f"{trained}, and was tested on {len(self.split.test):,} other articles ({self.split.name} split)."
        else:
            text = (
                f"{trained}. Its score is estimated by cross-validation on {sum(len(f.test) for f in self.folds):,} "
                f"of them, in {len(self.folds)} folds{' of whole groups' * (self.split.name == 'group-kfold')}."
            )
        return f"{text} {self.remark}".strip()


def run_labels(corpus: Corpus, split: Split, run: Run, **options: Any) -> np.ndarray:
    """The labels that this run may see."""
    if run.labels is not None and run.label_fraction != 1:
        raise InputError("Give labels or label_fraction, not both: each says how many labels to keep.")
    return visible_labels(corpus, split, run.label_fraction, run.seed, count=run.labels, **options)


def can_learn(labels: np.ndarray) -> bool:
    """Whether the labelled rows differ at all."""
    known = labels[is_labelled(labels)]
    return bool(len(known) and (known != known[0]).any())


def is_drawn(corpus: Corpus, method: Any) -> bool:
    """Whether this split is ours to draw, and not the caller's or the corpus's."""
    if method == "auto":
        return corpus.table("articles")["split"].null_count == len(corpus.articles)
    return isinstance(method, str) and not method.startswith("given")


def evaluates(run: Run) -> bool:
    """Whether the run asks for validation during training."""
    asked = run.training
    by_strategy = asked.get("eval_strategy", "no") != "no" or asked.get("save_strategy") == "best"
    return bool(run.preset or by_strategy or any(asked.get(name) for name in EVALUATING))


def without_idle_validation(corpus: Corpus, split: Split, run: Run) -> Split:
    """Validation labels that are too few to choose a checkpoint are better spent on training."""
    if evaluates(run) or is_labelled(run_labels(corpus, split, run))[split.validation].sum() >= MIN_VALIDATION:
        return split
    return replace(split, train=np.union1d(split.train, split.validation), validation=NO_ROWS)


def choose_design(
    corpus: Corpus, run: Run, method: str, seed: int, folds: int, test_size: float | None, validation_size: float | None
) -> Design:
    """Cross-validate where that is asked for, or where labels are few and no split is; otherwise hold articles out."""
    if folds < 2:
        raise InputError(f"folds is {folds}. Cross-validation needs at least 2.")
    rng, cheap, remark = np.random.default_rng(seed), is_cheap(corpus, run), ""
    spare = validation_size is None and is_drawn(corpus, method) and not evaluates(run)
    asked = method in ("kfold", "group-kfold")
    if asked or (method == "auto" and test_size is None and spare):
        if asked or not is_labelled(corpus.labels()).any():
            make_splits(corpus, method, folds=folds, validation_size=0)  # for its messages on what the corpus lacks
        everything = Split(np.arange(len(corpus.articles)), NO_ROWS, NO_ROWS, method)
        labels = run_labels(corpus, everything, run)
        # Where most labels are hidden, the ordinary test set is about as large as all that are left.
        few = 2 * HELD_OUT * is_labelled(corpus.labels()).sum() < is_labelled(labels).sum() < FEW_LABELS
        if asked or (few and cheap):
            groups = group_numbers(corpus) if method == "group-kfold" else None
            parts, remark = _folds(corpus, everything, labels, groups, folds, rng)
            if len(parts) > 1:
                return Design(everything, labels, parts, remark)
            if asked:
                raise InputError(f"{corpus.name} has too few labels for {method}. Label more articles.")
        elif few:
            remark = (
                f"Cross-validation would let every label train, but at the cost of {folds + 1} runs of this model, "
                "so articles were held out instead. The kfold split does it all the same."
            )

    split = draw_split(corpus, run, method, seed, test_size, validation_size)
    if spare and cheap:
        split = without_idle_validation(corpus, split, run)
    labels = run_labels(corpus, split, run)
    known = is_labelled(labels)
    lacking = known[split.validation].sum() < ENOUGH_TO_CALIBRATE and known.sum() < FEW_LABELS
    if cheap and lacking and calibrates(run, labels):
        return Design(split, labels, _folds(corpus, split, labels, held_out_groups(corpus, [split]), folds, rng)[0])
    return Design(split, labels, remark=remark)


def draw_split(
    corpus: Corpus, run: Run, method: str, seed: int, test: float | None, validation: float | None, **options: Any
) -> Split:
    options["test_size"], options["validation_size"] = (HELD_OUT if one is None else one for one in (test, validation))
    return make_splits(corpus, method, seed=seed, keep_duplicates_together=run.preset != "paper", **options)[0]


def calibrates(run: Run, labels: np.ndarray) -> bool:
    """The papers do not, and UNES sees to its own."""
    return run.preset is None and task_of(labels) != REGRESSION and not get_setup(run.setup).reads_audience


def is_cheap(corpus: Corpus, run: Run) -> bool:
    """By size and never by the clock, so that one command always does one thing."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return False
    setup = get_setup(run.setup)
    if setup.uses_graph and run.graph_method != "prone":
        return False
    if setup.own_model or (kind := family(run.model)) == "ngrams":
        return True
    return kind is not None and len(corpus.articles) <= MOST_WORD_MODEL_ARTICLES


def _folds(
    corpus: Corpus, split: Split, labels: np.ndarray, groups: np.ndarray | None, count: int, rng: np.random.Generator
) -> tuple[list[Split], str]:
    """Folds of the labelled training articles, and a remark. A fold trains on no copy or group of what it tests."""
    units, known = corpus.copies if groups is None else groups, is_labelled(labels)
    rows, unlabelled, remark = split.train[known[split.train]], split.train[~known[split.train]], ""
    if len(unlabelled) > MOST_UNLABELLED:
        remark = (
            f"To save time, the folds read {MOST_UNLABELLED:,} of the {len(unlabelled):,} unlabelled articles, "
            "so the estimate may be low."
        )
        unlabelled = rng.choice(unlabelled, MOST_UNLABELLED, replace=False)
    pool, rows = np.union1d(rows, unlabelled), rows[units[rows] >= 0]
    _, first, unit, sizes = np.unique(units[rows], return_index=True, return_inverse=True, return_counts=True)
    # Largest first, each to the emptiest fold. Equal ones go round in the order of their labels, which stratifies.
    held, dealt = np.zeros(count, np.int64), np.empty(len(sizes), np.int64)
    for number in np.lexsort((rng.random(len(sizes)), _strata(labels[rows])[first], -sizes)):
        dealt[number] = held.argmin()
        held[dealt[number]] += sizes[number]
    found = []
    for number in np.flatnonzero(held):
        test = rows[dealt[unit] == number]
        train = pool[~np.isin(units[pool], units[test]) & ~np.isin(corpus.copies[pool], corpus.copies[test])]
        if can_learn(labels[train]):
            found.append(Split(train, split.validation, test, f"fold-{number + 1}"))
    return found, remark


def _strata(labels: np.ndarray) -> np.ndarray:
    """A number for each labelled row by which to spread them: its class or target, or its rarest label."""
    if task_of(labels) != MULTI_LABEL:
        return labels
    return (labels / labels.sum(axis=0).clip(min=1)).argmax(axis=1)
