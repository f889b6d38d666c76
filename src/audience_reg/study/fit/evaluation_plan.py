"""Which articles `train` learns from, and which score and calibrate the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from audience_reg import processes
from audience_reg.data import Corpus, Split, make_splits, visible_labels
from audience_reg.data.labels import REGRESSION, can_learn, hide, is_labelled, task_of
from audience_reg.data.near_copies import near_copies
from audience_reg.data.splits import VERSION, fold_tests
from audience_reg.errors import InputError
from audience_reg.study.fit.settings import MIN_VALIDATION, asks_to_evaluate
from audience_reg.study.rows import NO_ROWS, tested_rows, whole_corpus, with_label
from audience_reg.study.scoring.test_set import group_numbers, held_out_groups
from audience_reg.study.setups import Run

HELD_OUT = 0.1  # the default share for testing, and for validation
FEW_LABELS = 2000  # a tenth of fewer makes a poor test
ENOUGH_TO_CALIBRATE = 100
MOST_UNLABELLED = 20_000  # in one fold


@dataclass(frozen=True)
class SplitOptions:
    """The options of `train` that say how to split. A size of None leaves the choice to us."""

    method: str = "auto"
    seed: int = 42
    folds: int = 5
    test_size: float | None = None
    validation_size: float | None = None
    version: int = VERSION

    def draw(self, corpus: Corpus, run: Run) -> Split:
        return make_splits(
            corpus,
            self.method,
            seed=self.seed,
            test_size=HELD_OUT if self.test_size is None else self.test_size,
            validation_size=HELD_OUT if self.validation_size is None else self.validation_size,
            keep_duplicates_together=not run.preset,
            version=self.version,
        )[0]


@dataclass(frozen=True)
class EvaluationPlan:
    """`folds` divide the labelled training articles. They calibrate, and where there is no test set they also score."""

    split: Split
    labels: np.ndarray
    folds: Sequence[Split] = ()
    remark: str = ""
    seen: np.ndarray = field(default_factory=lambda: NO_ROWS)  # (articles,) bool: what a starting model may know

    @property
    def labels_trained(self) -> int:
        return len(with_label(self.split.train, self.labels))

    @property
    def tested(self) -> Sequence[Split]:
        """The splits whose test articles give the score."""
        return [self.split] if len(self.split.test) else self.folds

    def describe(self, *, is_scored: bool = True) -> str:
        trained = f"The classifier trained on {self.labels_trained:,} labels"
        if not is_scored:
            return f"{trained}."
        tested = len(tested_rows(self.tested))
        if len(self.split.test):
            text = f"{trained}, and was tested on {tested:,} other articles ({self.split.name} split)."
        else:
            folds = "folds of whole groups" if self.split.name == "group-kfold" else "folds"
            count = "all" if tested == self.labels_trained else f"{tested:,}"
            how = f"by cross-validation on {count} of them, in {len(self.folds)} {folds}"
            text = f"{trained}. Its score is estimated {how}."
        return f"{text} {self.remark}".strip()


def plan_evaluation(corpus: Corpus, run: Run, options: SplitOptions) -> EvaluationPlan:
    """Cross-validate where that is asked for, or where labels are few and no split is; otherwise hold articles out."""
    if options.folds < 2:
        raise InputError(f"folds is {options.folds}. Cross-validation needs at least 2.")
    if options.method in ("kfold", "group-kfold"):
        make_splits(corpus, options.method, folds=options.folds, validation_size=0)  # it names what the corpus lacks
        plan = _cross_validation(corpus, run, options)
        if len(plan.folds) < 2:
            raise InputError(f"{corpus.name} has too few labels for {options.method}. Label more articles.")
        return plan

    cheap = is_cheap(corpus, run)
    is_ours_to_draw = is_drawn(corpus, options.method)
    may_spare_validation = is_ours_to_draw and options.validation_size is None and not asks_to_evaluate(run)
    is_left_to_us = may_spare_validation and options.method == "auto" and options.test_size is None
    remark = ""
    if is_left_to_us and _has_few_labels(corpus, run):
        if cheap:
            plan = _cross_validation(corpus, run, options)
            if len(plan.folds) > 1:
                return plan
        else:
            remark = (
                f"Cross-validation would let every label train, but at the cost of {options.folds + 1} runs of this "
                "model, so articles were held out instead. To cross-validate anyway, pass --split kfold."
            )

    split = options.draw(corpus, run)
    if may_spare_validation and cheap:
        split = without_idle_validation(corpus, split, run)
    labels = run_labels(corpus, split, run)
    labelled = is_labelled(labels)
    lacks_validation = labelled[split.validation].sum() < ENOUGH_TO_CALIBRATE and labelled.sum() < FEW_LABELS
    if cheap and lacks_validation and calibrates(run, labels):
        by_group = held_out_groups(corpus, [split]) is not None
        return EvaluationPlan(split, labels, _folds(corpus, split, labels, options, by_group=by_group))
    return EvaluationPlan(split, labels, remark=remark)


def run_labels(corpus: Corpus, split: Split, run: Run) -> np.ndarray:
    """The labels that this run may see."""
    return visible_labels(corpus, split, run.label_fraction, run.seed, count=run.labels)


def is_drawn(corpus: Corpus, method: object) -> bool:
    """Whether this split is ours to draw, and not the caller's or the corpus's."""
    if method == "auto":
        return corpus.table("articles")["split"].null_count == len(corpus.articles)
    return isinstance(method, str) and not method.startswith("given")


def without_idle_validation(corpus: Corpus, split: Split, run: Run) -> Split:
    """Validation labels that are too few to choose a checkpoint are better spent on training."""
    if asks_to_evaluate(run) or len(with_label(split.validation, run_labels(corpus, split, run))) >= MIN_VALIDATION:
        return split
    return replace(split, train=np.union1d(split.train, split.validation), validation=NO_ROWS)


def calibrates(run: Run, labels: np.ndarray) -> bool:
    """The papers do not, and UNES sees to its own."""
    return run.preset is None and task_of(labels) != REGRESSION and not run.traits.reads_audience


def is_cheap(corpus: Corpus, run: Run) -> bool:
    """Whether to train six times unasked. By size and never by the clock, so one command always does one thing."""
    if processes.launched() > 1:
        return False
    setup = run.traits
    if setup.uses_graph and run.graph_method != "prone":
        return False
    return setup.own_model or len(corpus.articles) <= run.recipe.cheap_up_to


def _has_few_labels(corpus: Corpus, run: Run) -> bool:
    """Where most labels are hidden, the ordinary test set is about as large as all that are left, and will do."""
    in_corpus = is_labelled(corpus.labels()).sum()
    visible = is_labelled(run_labels(corpus, whole_corpus(corpus), run)).sum()
    return bool(2 * HELD_OUT * in_corpus < visible < FEW_LABELS)


def _cross_validation(corpus: Corpus, run: Run, options: SplitOptions) -> EvaluationPlan:
    split = whole_corpus(corpus, options.method)
    labels = run_labels(corpus, split, run)
    folds = _folds(corpus, split, labels, options, by_group=options.method == "group-kfold")
    unlabelled = (~is_labelled(labels)).sum()
    remark = (
        f"To save time, the folds read {MOST_UNLABELLED:,} of the {unlabelled:,} unlabelled articles, "
        "so the estimate may be low."
    )
    return EvaluationPlan(split, labels, folds, remark if unlabelled > MOST_UNLABELLED else "")


def _folds(corpus: Corpus, split: Split, labels: np.ndarray, options: SplitOptions, *, by_group: bool) -> list[Split]:
    """Folds of the labelled training articles. A fold trains on no copy, nor held-out group, of what it tests."""
    labelled = is_labelled(labels)[split.train]
    unlabelled = split.train[~labelled]
    if len(unlabelled) > MOST_UNLABELLED:
        unlabelled = np.random.default_rng(options.seed).choice(unlabelled, MOST_UNLABELLED, replace=False)
    pool = np.union1d(split.train[labelled], unlabelled)
    copies = near_copies(corpus)
    units = group_numbers(corpus) if by_group else copies

    folds = []
    training_labels = hide(labels, split.validation)
    tests = fold_tests(corpus, training_labels, by_group=by_group, folds=options.folds, seed=options.seed)
    for number, test in enumerate(tests, start=1):
        leaks = np.isin(units[pool], units[test]) | np.isin(copies[pool], copies[test])
        train = pool[~leaks]
        if len(test) and can_learn(labels[train]):
            folds.append(Split(train, split.validation, test, f"fold-{number}"))
    return folds
