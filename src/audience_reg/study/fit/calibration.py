"""Calibrate a trained classifier, and get the predictions that its figures rest on."""

import logging
from dataclasses import replace
from typing import cast

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.decision import Outputs
from audience_reg.data.labels import hide, to_logits
from audience_reg.data.probabilities import label_shares
from audience_reg.study.fit.evaluation_plan import EvaluationPlan, calibrates
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.fit.starting_model import standing_for_all
from audience_reg.study.rows import with_label
from audience_reg.study.scoring.assessment import Predictions
from audience_reg.study.scoring.weighting import find_weighting
from audience_reg.study.setups import Run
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


def finish(
    corpus: Corpus, plan: EvaluationPlan, run: Run, outcome: Outcome, out_of_fold: list[RawLogits]
) -> tuple[Predictions, str | None]:
    """Calibrate the classifier for good. Gives what it then predicts, and a sentence on the calibration."""
    shift = outcome.decision_shift
    calibrated = calibrates(run, plan.labels) and _calibrate(corpus, plan, outcome, out_of_fold)
    [final, *by_other_folds], sentence = calibrated or ([OutputMap(decision_shift=shift)], None)

    def of_folds(maps: list[OutputMap]) -> Outputs:
        parts = [one.apply(fold.logits - shift, fold.reliance) for one, fold in zip(maps, out_of_fold, strict=True)]
        return Outputs(np.concatenate(parts), corpus.task, cast(np.ndarray, final.decision_shift))

    test = plan.split.test
    outputs = _outputs(corpus, outcome, test) if len(test) else of_folds([final] * len(out_of_fold))
    fair_scores = of_folds(by_other_folds).scores if by_other_folds else None
    return Predictions(outputs.scores, outputs.chosen, fair_scores), sentence


def raw_logits(corpus: Corpus, outcome: Outcome, rows: np.ndarray) -> RawLogits:
    """With the model's decision shift in them, which makes up for a bias that differs from fold to fold by chance."""
    classifier = outcome.classifier
    config = classifier.config if classifier and classifier.has_prior else None
    logits, reliance = RawLogits.measure(config, lambda: _outputs(corpus, outcome, rows).logits)
    return RawLogits(logits + outcome.decision_shift, reliance)


def _outputs(corpus: Corpus, outcome: Outcome, rows: np.ndarray) -> Outputs:
    """A run without a classifier of texts has only the scores of its test articles, which `rows` must then be."""
    if outcome.classifier:
        return outcome.classifier.outputs(corpus.text_column(rows))
    return Outputs(to_logits(outcome.probabilities, corpus.task), corpus.task)


def _calibrate(
    corpus: Corpus, plan: EvaluationPlan, outcome: Outcome, out_of_fold: list[RawLogits]
) -> tuple[list[OutputMap], str] | None:
    """Write a calibration into the classifier. The test set's labels play no part.

    Gives that calibration, and a sentence on it. Where the folds also score, one for each fold follows, which is fitted
    on the others: no calibration is scored on the labels that made it.
    """
    classifier = outcome.classifier
    split = plan.split
    validation = with_label(split.validation, plan.labels)
    rows = np.concatenate([*(fold.test for fold in plan.folds), validation])
    usable = ~plan.seen[rows]
    if classifier is None or classifier.has_bias is None or usable.sum() < FEWEST_LABELS:
        logger.warning(
            "The scores are not calibrated: that takes a linear head, and %d labels that the model never saw.",
            FEWEST_LABELS,
        )
        return None

    has_bias = classifier.has_bias
    shift = outcome.decision_shift
    logits, reliance = map(np.concatenate, zip(*out_of_fold, raw_logits(corpus, outcome, validation), strict=True))
    untested = np.union1d(split.train, split.validation)
    # Where the folds score, this is the call that their test set made, whose result is remembered.
    weighting = find_weighting(corpus, plan.labels, *([untested] if len(split.test) else []))
    if plan.seen[untested].any():
        articles = np.arange(len(plan.labels))
        labels = hide(plan.labels, ~np.isin(articles, untested))
        weighting = standing_for_all(weighting, labels, np.isin(articles, rows[usable]))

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

    fitted = final = fit_to(usable)
    if plan.folds and has_bias:  # the folds' biases differ from this model's by chance, and the factor multiplies that
        trained = with_label(split.train, plan.labels)
        trained = trained[:: len(trained) // SAMPLED_LABELS + 1]
        on_trained = _outputs(corpus, outcome, trained).logits
        final = fitted.suited_to(plan.labels[trained], on_trained, weighting.values[trained])
    classifier.calibrate(final)
    maps = [fitted]
    for fold in [] if len(split.test) else plan.folds:
        others = ~np.isin(rows, fold.test)
        maps.append(fit_to(others) if others.any() else fitted)  # a starting model may have seen all folds but one

    how = ", each predicted by a model that did not train on it" if plan.folds else " that it did not train on"
    sentence = f"Its scores are calibrated on {usable.sum():,} labels{how}."
    if weighting.is_withheld:
        sentence += " They hold only for articles like those."
    if fitted.factor == 1:
        sentence = UNCALIBRATED
    return maps, sentence if has_bias else f"{sentence}\n{NO_BIAS}"
