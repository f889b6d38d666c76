"""Train one run of any setup. To keep it, also calibrate it, score the result and save it.

Every figure is of the finished classifier, or of the folds' models finished in the same way.
"""

import gc
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from audience_reg import processes
from audience_reg.data import Corpus, Split
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.decision import Outputs
from audience_reg.data.labels import REGRESSION, hide, is_labelled, strata, to_logits
from audience_reg.data.probabilities import label_shares
from audience_reg.data.schema import PARTS
from audience_reg.errors import InputError
from audience_reg.parallel import hidden_progress
from audience_reg.storage import new_folder, require_unused
from audience_reg.storage.writing import claimed
from audience_reg.study.descriptions import with_classes
from audience_reg.study.fit.checkpoints import RunCheckpoints, begun_in_version_1, checkpoint_to_resume
from audience_reg.study.fit.checks import check, check_tuning
from audience_reg.study.fit.common_work import CommonWork, teaching_with
from audience_reg.study.fit.evaluation_plan import (
    NO_ROWS,
    SOME_SEEN,
    EvaluationPlan,
    SplitOptions,
    calibrates,
    plan_evaluation,
    record_seen,
    run_labels,
    seen_by_start,
    why_untestable,
    without_seen,
)
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.fit.settings import with_equal_steps
from audience_reg.study.scoring.assessment import Assessment, Predictions, Scores, findings_for
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting, find_weighting, weigh_test_articles
from audience_reg.study.setups import Run, get_setup, refuse_idle_options
from audience_reg.study.terminal import quiet_package
from audience_reg.training.head.output_map import (
    FEWEST_LABELS,
    NO_BIAS,
    UNCALIBRATED,
    OutputMap,
    RawLogits,
    shift_for_shares,
)

logger = logging.getLogger(__name__)

SAMPLED_LABELS = 1000  # on which the finished model's own bias is measured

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
        resumes = run.training.get("resume_from_checkpoint")
        if not resumes:  # a run resumes with the command that began it
            refuse_idle_options([run])

        corpus = Corpus.load(data, columns=columns)
        with hidden_progress(bool(run.training.get("disable_tqdm"))):
            if not is_labelled(corpus.labels()).any():
                return _tune_encoder(corpus, run, folder)
            corpus = with_classes(corpus, run.class_descriptions)
            if resumes:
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
    parts = corpus.table("articles")["split"].to_pandas()
    rows = np.flatnonzero(~parts.isin(PARTS["validation"] + PARTS["test"]))
    _learn(corpus, Split(rows, NO_ROWS, NO_ROWS, "all"), run, np.full(len(parts), -1), folder).save(None)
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


def _learn(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, common: CommonWork | None = None
) -> Outcome:
    fit_setup = pkgutil.resolve_name(f"{__package__}.{get_setup(run.setup).fit}")
    known = with_classes(split.known(corpus), corpus.label_names, quiet=True)
    with _own_garbage_only(), teaching_with(common):
        return fit_setup(known, split, run, labels, folder, common)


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
    setup = get_setup(run.setup)
    if not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    if not setup.own_model:  # refuse now what only the last fit would find, after the folds were paid for
        RunCheckpoints(corpus, plan.split, run, folder).start(run.training.get("resume_from_checkpoint"))
    split = plan.split
    work = CommonWork(split.known(corpus), plan.folds) if plan.folds else None
    common = work and work.for_fold(split)
    plan, sample = _test_set(corpus, plan, run, common)
    out_of_fold = _cross_validate(corpus, plan, run, work) if work else []

    # A text model writes its checkpoints into the folder as it goes.
    with new_folder(folder) if setup.own_model else nullcontext(folder) as place:
        outcome = _learn(corpus, split, run, plan.labels, place, common)
        predictions, calibration = _finish(corpus, plan, run, outcome, out_of_fold, common)
        findings = findings_for(corpus, sample, split.name, reads_audience=setup.reads_audience)
        method = plan.describe(is_scored=not sample.weighting.is_withheld)
        assessment = Assessment(sample, predictions, plan.labels_trained, method, calibration, findings)
        if setup.own_model:
            assessment.write(place)
        if processes.is_first():
            record_seen(corpus, run, np.union1d(split.train, split.validation), place)
        outcome.save(assessment)
    return assessment


def _test_set(
    corpus: Corpus, plan: EvaluationPlan, run: Run, common: CommonWork | None
) -> tuple[EvaluationPlan, TestSet]:
    """The plan without what the run's starting model has seen, and the articles that then give the figures."""
    seen = seen_by_start(corpus, run)
    caution = why_untestable(plan.tested, seen)
    if caution:
        weighting = Weighting.withheld(len(plan.labels), caution)
    else:
        with teaching_with(common):
            weighting = weigh_test_articles(corpus, plan.tested)
    sample = TestSet.of(corpus, plan.tested, weighting)
    if seen is None or caution:  # a given split vouches for its test articles alone
        return replace(plan, seen=np.ones(len(plan.labels), bool)), sample

    unseen = ~seen[np.concatenate([split.test for split in plan.tested])]
    [split] = without_seen([plan.split], seen) or [plan.split]
    plan = replace(plan, split=split, folds=without_seen(plan.folds, seen), seen=seen)
    if unseen.all():
        return plan, sample
    sample = replace(sample, weighted_by=_standing_for_all(sample.weighting, sample.labels, unseen))
    remark = f"{plan.remark} {SOME_SEEN}".strip()
    return replace(plan, remark=remark), replace(sample.take(unseen), every_label=sample.every_label)


def _standing_for_all(weighting: Weighting, labels: np.ndarray, part: np.ndarray) -> Weighting:
    """Weights under which a `part` of these articles has the mix of classes of them all.

    The labels of new articles were often picked otherwise than the old ones, and the weights are for both together.
    """
    classes = strata(labels) + 1  # 0 where there is no label
    totals, in_part = (np.bincount(classes, weighting.values * rows) for rows in (1, part))
    scales = totals / np.where(in_part, in_part, 1)
    return replace(weighting, values=weighting.values * scales[classes], is_equal=False)


def _cross_validate(corpus: Corpus, plan: EvaluationPlan, run: Run, common: CommonWork) -> list[RawLogits]:
    """For each fold's test articles, the logits of a model that never saw them."""
    parts = []
    unwatched = replace(run, training=run.training | {"report_to": "none"})
    corpus = with_classes(plan.split.known(corpus), corpus.label_names, quiet=True)
    for number, fold in enumerate(plan.folds, start=1):
        logger.info("Cross-validation: fold %d of %d", number, len(plan.folds))
        with quiet_package():
            outcome = _learn(corpus, fold, unwatched, hide(plan.labels, fold.test), None, common.for_fold(fold))
            parts.append(_raw_logits(corpus, outcome, fold.test))
        del outcome  # before the next model is built
    return parts


def _outputs(corpus: Corpus, outcome: Outcome, rows: np.ndarray) -> Outputs:
    """A run without a classifier of texts has only the scores of its test articles, which `rows` must then be."""
    if outcome.classifier:
        return outcome.classifier.outputs(corpus.text_column(rows))
    scores = outcome.probabilities
    return Outputs(scores if corpus.task == REGRESSION else to_logits(scores, corpus.task), corpus.task)


def _raw_logits(corpus: Corpus, outcome: Outcome, rows: np.ndarray) -> RawLogits:
    """With the model's decision shift in them, which makes up for a bias that differs from fold to fold by chance."""
    classifier = outcome.classifier
    config = classifier.config if classifier and classifier.has_prior else None
    logits, reliance = RawLogits.measure(config, lambda: _outputs(corpus, outcome, rows).logits)
    return RawLogits(logits + outcome.decision_shift, reliance)


def _finish(
    corpus: Corpus,
    plan: EvaluationPlan,
    run: Run,
    outcome: Outcome,
    out_of_fold: list[RawLogits],
    common: CommonWork | None,
) -> tuple[Predictions, str | None]:
    """Calibrate the classifier for good. Gives what it then predicts, and a sentence on the calibration."""
    shift = outcome.decision_shift
    unchanged = [OutputMap()] * (1 + len(out_of_fold))
    calibrated = _calibrate(corpus, plan, outcome, out_of_fold, common) if calibrates(run, plan.labels) else None
    [final, *by_other_folds], sentence = calibrated or (unchanged, None)

    def of_folds(maps: list[OutputMap]) -> Outputs:
        parts = [one.apply(fold.logits - shift, fold.reliance) for one, fold in zip(maps, out_of_fold, strict=True)]
        return Outputs(
            np.concatenate(parts), corpus.task, shift if final.decision_shift is None else final.decision_shift
        )

    fair = None
    if len(plan.split.test):
        outputs = _outputs(corpus, outcome, plan.split.test)
    else:
        outputs = of_folds([final] * len(out_of_fold))
        fair = of_folds(by_other_folds).scores if calibrated else None
    chosen = None if corpus.task == REGRESSION else outputs.chosen
    return Predictions(scores=outputs.scores, chosen=chosen, fair_scores=fair), sentence


def _calibrate(
    corpus: Corpus, plan: EvaluationPlan, outcome: Outcome, out_of_fold: list[RawLogits], common: CommonWork | None
) -> tuple[list[OutputMap], str] | None:
    """Write a calibration into the classifier. The test set's labels play no part.

    Gives that calibration, and a sentence on it. Where the folds also score, one for each fold follows, which is fitted
    on the others: no calibration is scored on the labels that made it.
    """
    classifier = outcome.classifier
    split = plan.split
    parts = [*(fold.test for fold in plan.folds), split.validation[is_labelled(plan.labels)[split.validation]]]
    rows = np.concatenate(parts)
    usable = ~plan.seen[rows]
    if classifier is None or classifier.has_bias is None or usable.sum() < FEWEST_LABELS:
        logger.warning(
            "The scores are not calibrated: that takes a linear head, and %d labels that the model never saw.",
            FEWEST_LABELS,
        )
        return None

    has_bias = classifier.has_bias
    shift = outcome.decision_shift
    logits, reliance = map(np.concatenate, zip(*out_of_fold, _raw_logits(corpus, outcome, parts[-1]), strict=True))
    untested = np.union1d(split.train, split.validation)
    # Where the folds score, this is the call that their test set made, whose result is remembered.
    with teaching_with(common):
        weighting = find_weighting(corpus, plan.labels, *([untested] if len(split.test) else []))
    if plan.seen[untested].any():
        articles = np.arange(len(plan.labels))
        labels = hide(plan.labels, ~np.isin(articles, untested))
        weighting = _standing_for_all(weighting, labels, np.isin(articles, rows[usable]))

    def fit_to(chosen: np.ndarray) -> OutputMap:
        labels = plan.labels[rows[chosen]]
        weights = None if weighting.is_equal else weighting.values[rows[chosen]]
        fitted = OutputMap.fit(
            labels, logits[chosen] - shift, weights, reliance=reliance[chosen], decision_shift=shift, has_bias=has_bias
        )
        if weights is None or weighting.is_withheld or not has_bias:
            return fitted
        # The model's own decision shift went by the mix of its labels, which is not the corpus's.
        return replace(fitted, decision_shift=shift_for_shares(label_shares(labels, len(shift), weights), corpus.task))

    maps = [fit_to(usable)]
    final = maps[0]
    if plan.folds and has_bias:  # the folds' biases differ from this model's by chance, and the factor multiplies that
        trained = split.train[is_labelled(plan.labels)[split.train]]
        trained = trained[:: len(trained) // SAMPLED_LABELS + 1]
        final = final.suited_to(
            plan.labels[trained], _outputs(corpus, outcome, trained).logits, weighting.values[trained]
        )
    classifier.calibrate(final)
    for fold in [] if len(split.test) else plan.folds:
        others = ~np.isin(rows, fold.test)
        maps.append(fit_to(others) if others.any() else maps[0])  # a starting model may have seen all folds but one

    how = ", each predicted by a model that did not train on it" if plan.folds else " that it did not train on"
    sentence = f"Its scores are calibrated on {usable.sum():,} labels{how}."
    if weighting.is_withheld:
        sentence += " They hold only for articles like those."
    if maps[0].factor == 1:
        sentence = UNCALIBRATED
    return maps, sentence if has_bias else f"{sentence}\n{NO_BIAS}"
