"""Train one run of any setup. To keep it, also score it, calibrate it and save it."""

import gc
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.targets import hide, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.storage import new_folder, require_unused
from audience_reg.study.fit.assessment import Assessment, Scores, findings_for
from audience_reg.study.fit.calibration import FEWEST_LABELS, fit_factor, rescale, rescale_across_folds
from audience_reg.study.fit.checkpoints import RunCheckpoints, begun_in_version_1, checkpoint_to_resume
from audience_reg.study.fit.checks import check
from audience_reg.study.fit.design import Design, calibrates, choose_design, draw_split, run_labels
from audience_reg.study.fit.outcome import Outcome, Unsaved
from audience_reg.study.fit.sample import Sample
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.teacher.corpus import require_room

logger = logging.getLogger(__name__)


def fit(corpus: Corpus, split: Split, run: Run, output_dir: str | os.PathLike[str] | None = None) -> Outcome:
    """With an `output_dir`, the classifier is calibrated on the validation labels, and saved there with its scores."""
    if not len(split.test):
        raise InputError("The split has no labelled test articles.")
    labels = run_labels(corpus, split, run)
    if output_dir is None:
        return _learn(corpus, split, run, labels, None)
    return _keep(corpus, Design(split, labels), run, Path(output_dir))[0]


def train(
    data: Any,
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
    """What `audience-reg train` does. Returns the contents of `test_results.json`; their `summary` says it in words.

    With few labels, and neither `split` nor a size given, every label trains and the scores come from
    cross-validation. Otherwise a tenth of the labels is held out for testing.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        run: The setup, the model and their settings.
        split: A method of `make_splits`. "kfold" and "group-kfold" cross-validate whatever it costs.
    """
    if output_dir is None:
        raise InputError('Say where the classifier goes: train(data, output_dir="model").')
    run, folder = run or Run(), Path(output_dir)
    if get_setup(run.setup).own_model:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(f"{run.setup} trains in one process. Run it without `accelerate launch`.")
        if run.training.get("push_to_hub"):
            raise InputError(f"--push_to_hub is for text models, and {run.setup} is not one. See docs/hub.md.")
        require_unused(folder)
        earlier = None
    else:
        checkpoint_to_resume(folder, run.training.get("resume_from_checkpoint"))
        earlier = begun_in_version_1(run, folder)
    corpus = Corpus.load(data, columns=columns)
    if earlier:
        run, drawn = earlier, draw_split(corpus, earlier, split, split_seed, test_size, validation_size, version=1)
        design = Design(drawn, run_labels(corpus, drawn, run))
    else:
        design = choose_design(corpus, run, split, split_seed, folds, test_size, validation_size)
    check(corpus, design.split, run)
    return _keep(corpus, design, run, folder)[1].scores()


def _learn(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    return pkgutil.resolve_name(f"{__package__}.{get_setup(run.setup).fit}")(corpus, split, run, labels, folder)


def _keep(corpus: Corpus, design: Design, run: Run, folder: Path) -> tuple[Outcome, Assessment]:
    setup, split, labels = get_setup(run.setup), design.split, design.labels
    if not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    if not setup.own_model:  # a checkpoint of another run is refused before the folds are paid for
        RunCheckpoints(corpus, split, run, folder).start(run.training.get("resume_from_checkpoint"))
    if setup.teacher:  # the folds read a sample, so they would pass where the last run cannot
        unlabelled = not is_labelled(labels[split.train]).all()
        require_room(corpus, split.train, audience=setup.teacher == "audience", follows=unlabelled)
    sample = Sample.of(corpus, [split] if len(split.test) else design.folds)
    findings = findings_for(corpus, sample, split.name)
    unseen = cross_validate(corpus, design, run)

    # A text model writes checkpoints as it goes.
    with new_folder(folder) if setup.own_model else nullcontext(folder) as place:
        outcome = _learn(corpus, split, run, labels, place)
        unsaved, outcome.unsaved = outcome.unsaved, None
        factor, calibration = _calibrate(unsaved, design, unseen) if calibrates(run, labels) else (1.0, None)
        if len(split.test):
            if calibration:
                outcome.probabilities = rescale(outcome.probabilities, factor, task_of(labels))
            tested = outcome.probabilities
        else:
            tested = rescale_across_folds(sample.labels, unseen, sample.folds) if calibration else unseen
        said = design.describe(), calibration, findings
        assessment = Assessment(sample, tested, design.labels_trained, *said, setup.reads_audience)
        if unsaved:
            unsaved.save(assessment)
        if setup.own_model:
            assessment.write(place)
    return outcome, assessment


def cross_validate(corpus: Corpus, design: Design, run: Run) -> np.ndarray:
    """The predictions for each fold's test articles, by a model that never saw them, one fold after another."""
    parts = [np.empty((0, len(corpus.label_names)))]
    unwatched = replace(run, training=run.training | {"report_to": "none"})
    for number, fold in enumerate(design.folds):
        logger.info("Cross-validation: fold %d of %d", number + 1, len(design.folds))
        with quiet_package():
            parts.append(_learn(corpus, fold, unwatched, hide(design.labels, fold.test), None).probabilities)
        gc.collect()  # a trainer is a cycle of references, and holds its rows and users
    return np.concatenate(parts)


def _calibrate(unsaved: Unsaved | None, design: Design, unseen: np.ndarray) -> tuple[float, str | None]:
    """Scale the classifier's logits. Returns the factor, and a sentence on it unless nothing could be done."""
    validation = design.split.validation[is_labelled(design.labels)[design.split.validation]]
    rows = np.concatenate([*(fold.test for fold in design.folds), validation])
    if unsaved is None or unsaved.scale is None or len(rows) < FEWEST_LABELS:
        logger.warning("The scores are not calibrated: that takes %d held-out labels and a linear head.", FEWEST_LABELS)
        return 1.0, None
    factor = fit_factor(design.labels[rows], np.concatenate([unseen, unsaved.predict(validation)]))
    unsaved.scale(factor)
    how = "each predicted by a model that did not train on it" if design.folds else "that it did not train on"
    return factor, f"Its scores are calibrated on {len(rows):,} labels{',' * bool(design.folds)} {how}."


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
