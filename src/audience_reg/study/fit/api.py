"""Train one run of any setup. To keep it, also score it, calibrate it and save it."""

import gc
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.labels import hide, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress
from audience_reg.storage import new_folder, require_unused
from audience_reg.study.fit.checkpoints import RunCheckpoints, begun_in_version_1, checkpoint_to_resume
from audience_reg.study.fit.checks import check
from audience_reg.study.fit.evaluation_plan import EvaluationPlan, SplitOptions, calibrates, plan_evaluation, run_labels
from audience_reg.study.fit.outcome import Outcome, Unsaved
from audience_reg.study.scoring.assessment import Assessment, Scores, findings_for
from audience_reg.study.scoring.calibration import FEWEST_LABELS, fit_factor, rescale, rescale_across_folds
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.setups import Run, get_setup, refuse_idle_options
from audience_reg.training.teacher.corpus import require_room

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
    _check_destination(run, folder)
    as_begun = begun_in_version_1(run, folder)
    if not run.training.get("resume_from_checkpoint"):  # a run resumes with the command that began it
        refuse_idle_options([run])

    corpus = Corpus.load(data, columns=columns)
    if as_begun:
        run = as_begun
        drawn = options.draw(corpus, run, version=1)
        plan = EvaluationPlan(drawn, run_labels(corpus, drawn, run))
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


def _check_destination(run: Run, folder: Path) -> None:
    if not get_setup(run.setup).own_model:
        checkpoint_to_resume(folder, run.training.get("resume_from_checkpoint"))
        return
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(f"{run.setup} trains in one process. Run it without `accelerate launch`.")
    if run.training.get("push_to_hub"):
        raise InputError(f"--push_to_hub is for text models, and {run.setup} is not one. Leave it out.")
    if run.training.get("resume_from_checkpoint"):
        raise InputError(f"{run.setup} writes no checkpoints. Leave out --resume_from_checkpoint.")
    require_unused(folder)


def _learn(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    fit_setup = pkgutil.resolve_name(f"{__package__}.{get_setup(run.setup).fit}")
    return fit_setup(corpus, split, run, labels, folder)


def _fit_and_save(corpus: Corpus, plan: EvaluationPlan, run: Run, folder: Path) -> tuple[Outcome, Assessment]:
    setup = get_setup(run.setup)
    split = plan.split
    _check_before_folds(corpus, plan, run, folder)
    test_set = TestSet.of(corpus, [split] if len(split.test) else plan.folds)
    findings = findings_for(corpus, test_set, split.name)
    out_of_fold = cross_validate(corpus, plan, run)

    # A text model writes its checkpoints into the folder as it goes.
    with new_folder(folder) if setup.own_model else nullcontext(folder) as place:
        outcome = _learn(corpus, split, run, plan.labels, place)
        unsaved = outcome.unsaved
        outcome.unsaved = None
        calibration = None
        if calibrates(run, plan.labels):
            calibration = _calibrate(unsaved, outcome, plan, out_of_fold)

        if len(split.test):
            tested = outcome.probabilities
        elif calibration:
            tested = rescale_across_folds(test_set.labels, out_of_fold, test_set.folds)
        else:
            tested = out_of_fold
        assessment = Assessment(
            test_set, tested, plan.labels_trained, plan.describe(), calibration, findings, setup.reads_audience
        )
        if unsaved:
            unsaved.save(assessment)
        if setup.own_model:
            assessment.write(place)
    return outcome, assessment


def _check_before_folds(corpus: Corpus, plan: EvaluationPlan, run: Run, folder: Path) -> None:
    """Refuse now what only the last fit would find, after the folds were paid for."""
    setup = get_setup(run.setup)
    if not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    if not setup.own_model:
        RunCheckpoints(corpus, plan.split, run, folder).start(run.training.get("resume_from_checkpoint"))
    if setup.teacher:  # the folds read only a sample of the articles
        require_room(corpus, plan.split.train, audience=setup.teacher == "audience")


def cross_validate(corpus: Corpus, plan: EvaluationPlan, run: Run) -> np.ndarray:
    """The predictions for each fold's test articles, by a model that never saw them, one fold after another."""
    parts = [np.empty((0, len(corpus.label_names)))]
    unwatched = replace(run, training=run.training | {"report_to": "none"})
    for number, fold in enumerate(plan.folds, start=1):
        logger.info("Cross-validation: fold %d of %d", number, len(plan.folds))
        with quiet_package():
            outcome = _learn(corpus, fold, unwatched, hide(plan.labels, fold.test), None)
        parts.append(outcome.probabilities)
        gc.collect()  # a trainer is a cycle of references, and holds its rows and users
    return np.concatenate(parts)


def _calibrate(unsaved: Unsaved | None, outcome: Outcome, plan: EvaluationPlan, out_of_fold: np.ndarray) -> str | None:
    """Scale the classifier's logits, and the outcome's with them. Returns a sentence on it, if it could be done."""
    validation = plan.split.validation[is_labelled(plan.labels)[plan.split.validation]]
    rows = np.concatenate([*(fold.test for fold in plan.folds), validation])
    if unsaved is None or unsaved.scale is None or len(rows) < FEWEST_LABELS:
        logger.warning("The scores are not calibrated: that takes %d held-out labels and a linear head.", FEWEST_LABELS)
        return None
    factor = fit_factor(plan.labels[rows], np.concatenate([out_of_fold, unsaved.predict(validation)]))
    unsaved.scale(factor)
    if len(outcome.probabilities):
        outcome.probabilities = rescale(outcome.probabilities, factor, task_of(plan.labels))
    if plan.folds:
        return f"Its scores are calibrated on {len(rows):,} labels, each predicted by a model that did not train on it."
    return f"Its scores are calibrated on {len(rows):,} labels that it did not train on."


@contextmanager
def quiet_package() -> Iterator[None]:
    """Without the account that every run gives of itself."""
    package = logging.getLogger("audience_reg")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
