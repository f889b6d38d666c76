"""Calibrate out-of-fold scores so that the calibration can be scored too."""

import numpy as np

from audience_reg.data.labels import task_of
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.training.head.output_map import fit_calibration


def calibrate_across_folds(sample: TestSet, probabilities: np.ndarray) -> np.ndarray:
    """Each fold calibrated on the others, so that no calibration is scored on the labels that made it."""
    calibrated = probabilities.astype(np.float64)
    for fold in np.unique(sample.folds):
        own = sample.folds == fold
        others = own if own.all() else ~own  # a starting model may have seen all folds but one
        calibration = fit_calibration(sample.labels[others], probabilities[others], sample.weights[others])
        calibrated[own] = calibration.apply(probabilities[own], task_of(sample.labels))
    return calibrated
