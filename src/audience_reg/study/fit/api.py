"""Train one run of any setup. To keep it, also score it, calibrate it and save it."""

import gc
import logging
import os
import pkgutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.labels import hide, is_labelled
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress
from audience_reg.storage import new_folder, require_unused
from audience_reg.storage.writing import claimed
from audience_reg.study.fit.checkpoints import RunCheckpoints, begun_in_version_1, checkpoint_to_resume
from audience_reg.study.fit.checks import check
from audience_reg.study.fit.common_work import CommonWork
from audience_reg.study.fit.evaluation import Evaluation
from audience_reg.study.fit.evaluation_plan import EvaluationPlan, SplitOptions, plan_evaluation, run_labels
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.fit.seen import record_seen
from audience_reg.study.fit.tuning import tune_encoder
from audience_reg.study.scoring.assessment import Assessment, Scores
from audience_reg.study.setups import Run, get_setup, refuse_idle_options
from audience_reg.study.terminal import quiet_package
from audience_reg.training import processes

logger = logging.getLogger(__name__)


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
        resumes = run.training.get("resume_from_checkpoint")
        if not resumes:  # a run resumes with the command that began it
            refuse_idle_options([run])

        corpus = Corpus.load(data, columns=columns)
        if not is_labelled(corpus.labels()).any():
            return tune_encoder(corpus, run, folder)
        if resumes:
            run, plan = _plan_as_begun(corpus, run, options, folder)
        else:
            plan = plan_evaluation(corpus, run, options)
        with hidden_progress(bool(run.training.get("disable_tqdm"))):
            check(corpus, plan.split, run)
            _, assessment = _fit_and_save(corpus, plan, run, folder)
    return assessment.scores()


def fit(corpus: Corpus, split: Split, run: Run, output_dir: str | os.PathLike[str] | None = None) -> Outcome:
    """Train on a given split, and predict its test articles.

    With an `output_dir`, the classifier is also calibrated, and saved there with its scores.
    """
    if not len(split.test):
        raise InputError("The split has no labelled test articles.")
    labels = run_labels(corpus, split, run)
    with hidden_progress(bool(run.training.get("disable_tqdm"))):
        if output_dir is None:
            return _learn(corpus, split, run, labels, None)
        outcome, _ = _fit_and_save(corpus, EvaluationPlan(split, labels), run, Path(output_dir))
    return outcome


def _plan_as_begun(corpus: Corpus, run: Run, options: SplitOptions, folder: Path) -> tuple[Run, EvaluationPlan]:
    """The run and the split of the checkpoint to resume, which an earlier release may have drawn in another way."""
    first_run = begun_in_version_1(run, folder)
    if first_run:
        drawn = replace(options, version=1).draw(corpus, first_run)
        return first_run, EvaluationPlan(drawn, run_labels(corpus, drawn, first_run))
    earlier = plan_evaluation(corpus, run, replace(options, version=2))
    try:
        if RunCheckpoints(corpus, earlier.split, run, folder).start(run.training["resume_from_checkpoint"]):
            return run, earlier
    except InputError:
        logger.debug("The checkpoint was not drawn by version 2 of the splits.")
    return run, plan_evaluation(corpus, run, options)


def _check_destination(run: Run, folder: Path) -> None:
    if not get_setup(run.setup).own_model:
        checkpoint_to_resume(folder, run.training.get("resume_from_checkpoint"))
        return
    if processes.launched() > 1:
        raise InputError(f"{run.setup} trains in one process. Run it without `accelerate launch`.")
    if run.training.get("push_to_hub"):
        raise InputError(f"--push_to_hub is for Hugging Face models, and {run.setup} saves none. Leave it out.")
    if run.training.get("resume_from_checkpoint"):
        raise InputError(f"{run.setup} writes no checkpoints. Leave out --resume_from_checkpoint.")
    require_unused(folder)


def _learn(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    fit_setup = pkgutil.resolve_name(f"{__package__}.{get_setup(run.setup).fit}")
    return fit_setup(corpus, split, run, labels, folder)


def _fit_and_save(corpus: Corpus, plan: EvaluationPlan, run: Run, folder: Path) -> tuple[Outcome, Assessment]:
    setup = get_setup(run.setup)
    _check_before_folds(corpus, plan, run, folder)
    evaluation = Evaluation(corpus, plan, run)
    out_of_fold = cross_validate(corpus, evaluation.plan, run)

    # A text model writes its checkpoints into the folder as it goes.
    with new_folder(folder) if setup.own_model else nullcontext(folder) as place:
        outcome = _learn(corpus, plan.split, run, plan.labels, place)
        assessment = evaluation.calibrate_and_assess(outcome, out_of_fold)
        if not setup.own_model and processes.is_first():
            record_seen(corpus, run, np.union1d(plan.split.train, plan.split.validation), place)
        if outcome.unsaved:
            outcome.unsaved.save(assessment)
        if setup.own_model:
            assessment.write(place)
    return replace(outcome, unsaved=None), assessment


def _check_before_folds(corpus: Corpus, plan: EvaluationPlan, run: Run, folder: Path) -> None:
    """Refuse now what only the last fit would find, after the folds were paid for."""
    setup = get_setup(run.setup)
    if not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    if not setup.own_model:
        RunCheckpoints(corpus, plan.split, run, folder).start(run.training.get("resume_from_checkpoint"))


def cross_validate(corpus: Corpus, plan: EvaluationPlan, run: Run) -> np.ndarray:
    """The predictions for each fold's test articles, by a model that never saw them, one fold after another."""
    parts = [np.empty((0, len(corpus.label_names)))]
    unwatched = replace(run, training=run.training | {"report_to": "none"})
    common = CommonWork(corpus, plan.folds)
    for number, fold in enumerate(plan.folds, start=1):
        logger.info("Cross-validation: fold %d of %d", number, len(plan.folds))
        with quiet_package(), common.shared_by(fold):
            outcome = _learn(corpus, fold, unwatched, hide(plan.labels, fold.test), None)
        parts.append(outcome.probabilities)
        gc.collect()  # a trainer is a cycle of references, and holds its rows and users
    return np.concatenate(parts)
