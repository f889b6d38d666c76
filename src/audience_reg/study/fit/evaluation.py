"""Calibrate and score a trained classifier, for the corpus's articles and on none that it has seen."""

import logging
from dataclasses import replace

import numpy as np
from torch import nn

from audience_reg.data import Corpus
from audience_reg.data.labels import is_labelled, task_of
from audience_reg.data.probabilities import label_shares, shifted
from audience_reg.study.fit.baselines import TfidfClassifier
from audience_reg.study.fit.evaluation_plan import EvaluationPlan, calibrates
from audience_reg.study.fit.outcome import Outcome, Unsaved
from audience_reg.study.fit.seen import SOME_SEEN, seen_by_start, why_untestable, without_seen
from audience_reg.study.fit.texts import Texts
from audience_reg.study.scoring.assessment import Assessment, Predictions, findings_for
from audience_reg.study.scoring.calibration import calibrate_across_folds
from audience_reg.study.scoring.selection import find_weighting, weigh_test_articles
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.head import head_calibration
from audience_reg.training.head.layer import output_layer
from audience_reg.training.head.lean import lean_for
from audience_reg.training.head.output_map import FEWEST_LABELS, Calibration, fit_calibration

logger = logging.getLogger(__name__)


class Evaluation:
    """`plan` is the one that was given, less the test articles that the run's starting model has seen."""

    def __init__(self, corpus: Corpus, plan: EvaluationPlan, run: Run) -> None:
        self._corpus = corpus
        self._run = run
        self._predicted = plan.split.test
        seen = seen_by_start(corpus, run)
        caution = why_untestable(plan.tested, seen)
        # Only its test articles were vouched for, if the starting model has no record.
        self._may_calibrate = np.zeros(len(plan.labels), bool) if seen is None or caution else ~seen
        self.plan = plan if seen is None or caution else _without_seen(plan, seen)

        if caution:
            weighting = Weighting.withheld(len(plan.labels), caution)
        else:
            weighting = weigh_test_articles(corpus, self.plan.tested)
        self._sample = TestSet.of(corpus, self.plan.tested, weighting)

    def calibrate_and_assess(self, outcome: Outcome, out_of_fold: np.ndarray) -> Assessment:
        """Calibrate the outcome's classifier for good. `out_of_fold` has the scores of the plan's folds."""
        plan = self.plan
        is_held_out = len(plan.split.test) > 0
        leaned = outcome.probabilities[np.isin(self._predicted, plan.split.test)] if is_held_out else out_of_fold
        predictions = Predictions(leaned, leaned, leaned)
        calibration = None
        sentence = None
        if calibrates(self._run, plan.labels):
            calibration, sentence = self._calibrate(outcome.unsaved, out_of_fold)
        if calibration:
            calibrated = calibration.apply(leaned, task_of(plan.labels))
            fair = calibrated if is_held_out else calibrate_across_folds(self._sample, leaned)
            if calibration.lean is not None:
                leaned = shifted(calibrated, calibration.lean, task_of(plan.labels))
            predictions = Predictions(leaned, calibrated, fair)

        reads_audience = get_setup(self._run.setup).reads_audience
        findings = findings_for(self._corpus, self._sample, plan.split.name, reads_audience=reads_audience)
        method = plan.describe(is_scored=not self._sample.weighting.is_withheld)
        return Assessment(self._sample, predictions, plan.labels_trained, method, sentence, findings)

    def _calibrate(self, unsaved: Unsaved | None, out_of_fold: np.ndarray) -> tuple[Calibration | None, str | None]:
        """The calibration that was written into the classifier, and a sentence on it. Test labels play no part."""
        plan = self.plan
        validation = plan.split.validation[is_labelled(plan.labels)[plan.split.validation]]
        rows = np.concatenate([*(fold.test for fold in plan.folds), validation])
        usable = self._may_calibrate[rows]
        model = unsaved and unsaved.model
        has_head = isinstance(model, TfidfClassifier) or (isinstance(model, nn.Module) and output_layer(model))
        if unsaved is None or not has_head or usable.sum() < FEWEST_LABELS:
            logger.warning(
                "The scores are not calibrated: that takes a linear head, and %d labels that the model never saw.",
                FEWEST_LABELS,
            )
            return None, None

        scores = np.concatenate([out_of_fold, unsaved.predict(validation)])[usable]
        rows = rows[usable]
        untested = np.union1d(plan.split.train, plan.split.validation) if len(plan.split.test) else None
        weighting = find_weighting(self._corpus, plan.labels, untested)
        how = "each predicted by a model that did not train on it" if plan.folds else "that it did not train on"
        sentence = f"Its scores are calibrated on {len(rows):,} labels{',' if plan.folds else ''} {how}."
        if weighting.is_withheld:
            sentence += " They hold only for articles like those."

        calibration = self._write_calibration(model, rows, scores, weighting.take(rows))
        if isinstance(model, nn.Module) and not head_calibration.can_shift(model):
            sentence += f"\n{head_calibration.NO_BIAS}"
        return calibration, sentence

    def _write_calibration(
        self, model: object, rows: np.ndarray, scores: np.ndarray, weighting: Weighting
    ) -> Calibration:
        labels = self.plan.labels[rows]
        weights = weighting.values
        if isinstance(model, nn.Module):
            calibration = head_calibration.fit_head_calibration(model, labels, scores, weights)
        else:
            calibration = fit_calibration(labels, scores, weights)
        can_shift = not isinstance(model, nn.Module) or head_calibration.can_shift(model)
        if can_shift and not weighting.is_equal and not weighting.is_withheld:
            # The model's own lean went by the mix of its labels, which is not the corpus's.
            shares = label_shares(labels, scores.shape[1], weights)
            calibration = replace(calibration, lean=lean_for(shares, task_of(labels)))
        empty_texts = sum(not text.strip() for text in Texts(self._corpus.text_column(), rows))
        if empty_texts >= FEWEST_LABELS:  # then the model has learned what an empty text means
            calibration = replace(calibration, prior=None)

        if isinstance(model, nn.Module):
            head_calibration.calibrate_head(model, calibration)
        elif isinstance(model, TfidfClassifier):
            model.calibrate(calibration)
        return calibration


def _without_seen(plan: EvaluationPlan, seen: np.ndarray) -> EvaluationPlan:
    if not any(seen[split.test].any() for split in (plan.split, *plan.folds)):
        return plan
    [split] = without_seen([plan.split], seen) or [plan.split]
    folds = without_seen(plan.folds, seen)
    return replace(plan, split=split, folds=folds, remark=f"{plan.remark} {SOME_SEEN}".strip())
