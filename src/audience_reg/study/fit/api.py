"""Train one run of any setup. To keep it, also calibrate it, score the result and save it.

Every figure is of the finished classifier, or of the folds' models finished in the same way.
"""

import gc
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from audience_reg import processes
from audience_reg.data import Corpus, Split
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.labels import hide, is_labelled
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress
from audience_reg.storage import new_folder, require_unused
from audience_reg.storage.writing import claimed
from audience_reg.study.descriptions import known_under, with_classes
from audience_reg.study.fit.calibration import finish, raw_logits
from audience_reg.study.fit.checkpoints import RunCheckpoints, begun_in_version_1, checkpoint_to_resume
from audience_reg.study.fit.checks import check, check_tuning
from audience_reg.study.fit.common_work import CommonWork, teaching_with
from audience_reg.study.fit.evaluation_plan import EvaluationPlan, SplitOptions, plan_evaluation, run_labels
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.fit.settings import with_equal_steps
from audience_reg.study.fit.starting_model import record_seen, unseen_test_set
from audience_reg.study.rows import NO_ROWS, held_out
from audience_reg.study.scoring.assessment import Assessment, Scores, findings_for
from audience_reg.study.setups import Run, refuse_idle_options
from audience_reg.study.terminal import quiet_package
from audience_reg.training.head.output_map import (
    RawLogits,
)

logger = logging.getLogger(__name__)

_frozen_by_caller = cache(gc.get_freeze_count)  # counting is slow


def train(
    data: CorpusSource,
    run: Run | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    split: str = "auto",
    split_seed: int = 42,
    test_size: float | None = None,
    validation_size: float | None = None,
    folds: int = 5,
    columns: dict[str, str] | None = None,
) -> Scores:
    """Train a classifier on a corpus, score it, calibrate it and save it, as `audience-reg train` does.

    With few labels, and neither `split` nor a size given, every label trains and the scores come from
    cross-validation. Otherwise a tenth of the labels is held out for testing.

    The scores and the calibration are for all of the corpus's articles. Labels that were picked by hand are weighted to
    stand for those. Where no weights can do that, the figures are None, and the summary says what to label.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        run: The setup, the model and their settings. By default, an n-gram model that uses all that the corpus has.
        output_dir: A new or empty folder, for the classifier, its card and `test_results.json`.
        split: A method of `make_splits`. "kfold" and "group-kfold" cross-validate whatever it costs.
        split_seed: Seeds the split, which does not change with the run's seed.
        test_size: The share of the labelled articles to test on.
        validation_size: The share of them to choose a checkpoint by.
        folds: For cross-validation.
        columns: As in `Corpus.load`.

    Returns:
        The contents of `test_results.json`. Their `summary` says it in words.

    Example:
        >>> scores = train("corpus", Run(model="cnn"), output_dir="classifier")
        >>> print(scores.summary)
    """
    if output_dir is None:
        raise InputError('Say where the classifier goes: train(data, output_dir="model").')
    run = run or Run()
    folder = Path(output_dir)
    options = SplitOptions(split, split_seed, folds, test_size, validation_size)
    with claimed(folder) if processes.is_first() else nullcontext():
        _check_destination(run, folder)
        if run.traits.own_model or not run.resume:  # a run resumes with the command that began it
            refuse_idle_options([run])

        corpus = Corpus.load(data, columns=columns)
        with hidden_progress(bool(run.training.get("disable_tqdm"))):
            if not is_labelled(corpus.labels()).any():
                return _tune_encoder(corpus, run, folder)
            corpus = with_classes(corpus, run.class_descriptions)
            if run.resume:
                run, plan = _plan_as_begun(corpus, run, options, folder)
            else:
                plan = plan_evaluation(corpus, run, options)
            check(corpus, plan.split, run)
            return _fit_and_save(corpus, plan, run, folder).scores()


def fit(corpus: Corpus, split: Split, run: Run, common: CommonWork | None = None) -> Outcome:
    """Train on a given split, and predict its test articles. Nothing is calibrated or saved.

    A model that a function makes takes the same steps in every setup, so that runs can be compared.
    """
    corpus = with_classes(corpus, run.class_descriptions)
    labels = run_labels(corpus, split, run)
    if callable(run.essential().model):
        run = with_equal_steps(run, split, labels)
    with hidden_progress(bool(run.training.get("disable_tqdm"))):
        return _learn(corpus, split, run, labels, None, common)


def _tune_encoder(corpus: Corpus, run: Run, folder: Path) -> Scores:
    """For a corpus without labels: tune a pretrained encoder on who shared what, and save it.

    There is nothing to score it on, so the result has only a `summary`. Articles that a `split` column holds out stay
    out, since they may serve to test a later classifier.
    """
    check_tuning(corpus, run)
    rows = np.flatnonzero(~held_out(corpus))
    _learn(corpus, Split(rows, NO_ROWS, NO_ROWS), run, np.full(len(corpus.articles), -1), folder).save(None)
    scores = Scores()
    scores.summary = (
        f"The encoder was tuned on who shared {len(rows):,} articles, and holds no user data. Without labels it "
        f"has no score. Once you have some, train with `--model {folder}`, and compare with `--model {run.model}`."
    )
    return scores


def _plan_as_begun(corpus: Corpus, run: Run, options: SplitOptions, folder: Path) -> tuple[Run, EvaluationPlan]:
    """The run and the split of the checkpoint to resume, which an earlier release may have drawn in another way."""
    first_run = begun_in_version_1(run, folder)
    if first_run:
        drawn = replace(options, version=1).draw(corpus, first_run)
        return first_run, EvaluationPlan(drawn, run_labels(corpus, drawn, first_run))
    earlier = plan_evaluation(corpus, run, replace(options, version=2))
    with suppress(InputError):  # unless it was drawn by version 2 of the splits
        if RunCheckpoints(corpus, earlier.split, run, folder).start(run.resume):
            return run, earlier
    return run, plan_evaluation(corpus, run, options)


def _check_destination(run: Run, folder: Path) -> None:
    if not run.traits.own_model:
        checkpoint_to_resume(folder, run.resume)
    elif processes.launched() > 1:
        raise InputError(f"{run.setup} trains in one process. Run it without `accelerate launch`.")
    else:
        require_unused(folder)


def _learn(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, common: CommonWork | None = None
) -> Outcome:
    fit_setup = pkgutil.resolve_name(f"{__package__}.{run.traits.fit}")
    with _own_garbage_only(), teaching_with(common):
        return fit_setup(known_under(split, corpus), split, run, labels, folder, common)


@contextmanager
def _own_garbage_only() -> Iterator[None]:
    """A trainer is a cycle of references, so it takes a collection to free it, and `Trainer` itself asks for one.

    Each would search the million objects of torch and transformers, which takes longer than a small run.
    """
    with ExitStack() as afterwards:
        if not _frozen_by_caller():  # which must stay so
            gc.freeze()
            afterwards.callback(gc.unfreeze)
        yield
        gc.collect()


def _fit_and_save(corpus: Corpus, plan: EvaluationPlan, run: Run, folder: Path) -> Assessment:
    setup = run.traits
    if not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    split = plan.split
    if run.resume:  # refuse now what only the last fit would find, after the folds were paid for
        RunCheckpoints(corpus, split, run, folder).start(run.resume)
    known = known_under(split, corpus)
    work = CommonWork(known, plan.folds) if plan.folds else None
    common = work and work.for_fold(split)

    # A text model writes its checkpoints into the folder as it goes.
    with teaching_with(common), new_folder(folder) if setup.own_model else nullcontext(folder) as place:
        plan, sample = unseen_test_set(corpus, plan, run)
        out_of_fold = _cross_validate(known, plan, run, work) if work else []
        outcome = _learn(corpus, split, run, plan.labels, place, common)
        predictions, calibration = finish(corpus, plan, run, outcome, out_of_fold)
        findings = findings_for(corpus, sample, split.name, reads_audience=setup.reads_audience)
        method = plan.describe(is_scored=not sample.weighting.is_withheld)
        assessment = Assessment(sample, predictions, plan.labels_trained, method, calibration, findings)
        if setup.own_model:
            assessment.write(place)
        if processes.is_first():
            record_seen(corpus, run, np.union1d(split.train, split.validation), place)
        outcome.save(assessment)
    return assessment


def _cross_validate(corpus: Corpus, plan: EvaluationPlan, run: Run, common: CommonWork) -> list[RawLogits]:
    """For each fold's test articles, the logits of a model that never saw them."""
    parts = []
    unwatched = replace(run, training=run.training | {"report_to": "none"})
    for number, fold in enumerate(plan.folds, start=1):
        logger.info("Cross-validation: fold %d of %d", number, len(plan.folds))
        with quiet_package():
            outcome = _learn(corpus, fold, unwatched, hide(plan.labels, fold.test), None, common.for_fold(fold))
            parts.append(raw_logits(corpus, outcome, fold.test))
        del outcome  # before the next model is built
    return parts
