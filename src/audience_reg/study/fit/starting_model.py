"""A saved classifier records what it has trained on, so that training it further is never scored on those articles."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import strata
from audience_reg.errors import InputError
from audience_reg.models.loading import load_config
from audience_reg.models.recipes import is_built_anew, recipe_named
from audience_reg.study.fit.evaluation_plan import EvaluationPlan
from audience_reg.study.rows import are_given, tested_rows
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting
from audience_reg.study.seen import seen_by
from audience_reg.study.setups import Run
from audience_reg.training.hub.seen import Record

FEWEST_UNSEEN = 10  # test articles
SOME_SEEN = "Articles that the starting model had trained on were not tested."
ALL_SEEN = (
    "Caution: the starting model has trained on nearly all of the labelled articles, with their labels or without. So "
    "they cannot score or calibrate it, and figures are withheld. Train from scratch, or label articles that are new."
)
UNKNOWN = (
    "Caution: the starting model has no record of what it trained on, and a score on articles that it saw would be too "
    'high. So figures are withheld. Mark articles that it never saw as "test" in a column `split`, or train from '
    "scratch."
)


def unseen_test_set(corpus: Corpus, plan: EvaluationPlan, run: Run) -> tuple[EvaluationPlan, TestSet]:
    """The plan without what the run's starting model has seen, and the articles that then give the figures."""
    seen = seen_at_start(corpus, [run])
    caution = why_untestable(plan.tested, seen)
    sample = TestSet.of(corpus, plan.tested, caution)
    if seen is None or caution:  # a given split vouches for its test articles alone
        return replace(plan, seen=np.ones(len(plan.labels), bool)), sample

    unseen = ~seen[tested_rows(plan.tested)]
    [split] = without_seen([plan.split], seen) or [plan.split]
    plan = replace(plan, split=split, folds=without_seen(plan.folds, seen), seen=seen)
    if unseen.all():
        return plan, sample
    sample = replace(sample, weighted_by=standing_for_all(sample.weighting, sample.labels, unseen))
    remark = f"{plan.remark} {SOME_SEEN}".strip()
    return replace(plan, remark=remark), replace(sample.take(unseen), every_label=sample.every_label)


def standing_for_all(weighting: Weighting, labels: np.ndarray, part: np.ndarray) -> Weighting:
    """Weights under which a `part` of these articles has the mix of classes of them all.

    The labels of new articles were often picked otherwise than the old ones, and the weights are for both together.
    """
    classes = strata(labels) + 1  # 0 where there is no label
    totals, in_part = (np.bincount(classes, weighting.values * rows) for rows in (1, part))
    scales = totals / np.where(in_part, in_part, 1)
    return replace(weighting, values=weighting.values * scales[classes], is_equal=False)


def seen_at_start(corpus: Corpus, runs: Sequence[Run]) -> np.ndarray | None:
    """(articles,) bool: those that any run's starting model trained on, and their copies. None if nobody can tell."""
    starts = set(filter(None, map(_start, runs)))
    return seen_by(starts, corpus).articles if all(_record(corpus, one).is_complete for one in starts) else None


def without_seen(splits: Sequence[Split], seen: np.ndarray) -> list[Split]:
    """The same splits, tested only on articles that were not seen. One that has none is dropped."""
    return [replace(split, test=unseen) for split in splits if len(unseen := split.test[~seen[split.test]])]


def why_untestable(splits: Sequence[Split], seen: np.ndarray | None) -> str | None:
    """The caution, if the starting model leaves these splits nothing to test on. A given split is the user's word."""
    if seen is None:
        return None if are_given(splits) else UNKNOWN
    was_seen = seen[tested_rows(splits)]
    return ALL_SEEN if was_seen.any() and (~was_seen).sum() < FEWEST_UNSEEN else None


def record_seen(corpus: Corpus, run: Run, rows: np.ndarray, folder: Path) -> None:
    """Note that the classifier in `folder` has seen these rows, and all that its starting model had."""
    start = _start(run)
    record = _record(corpus, start) if start else Record()
    record.add("texts", corpus.text_keys[rows])
    record.save(folder)


def _start(run: Run) -> str:
    """The folder or Hub id that the run's weights come from, or ""."""
    return "" if run.traits.own_model or is_built_anew(run.model) else run.base_model


def _record(corpus: Corpus, model: str) -> Record:
    return Record.load(model) or Record(is_complete=not _may_know_corpus(corpus, model))


def _may_know_corpus(corpus: Corpus, model: str) -> bool:
    """Whether this package trained the model, or anyone did on these labels. A pretrained encoder is neither."""
    try:
        config = load_config(model)
    except InputError:  # checking the run reports it
        return False
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    has_these_labels = is_classifier and set(config.id2label.values()) >= set(corpus.label_names)
    was_trained_here = hasattr(config, "decision_shift") or (Path(model) / "test_results.json").exists()
    return has_these_labels or was_trained_here or (recipe_named(model).is_ours and config.problem_type is not None)
