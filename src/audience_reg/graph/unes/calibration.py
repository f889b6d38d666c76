"""How far to trust each view of an article, which depends on how many of its sharers are known.

An article with m known sharers is at *stage* `m.bit_length()`: 0, 1, 2 to 3, 4 to 7, and so on. Each stage has its own
weights. They are fitted on articles that the views did not learn from, with audiences cut to their first sharers.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from audience_reg.data.labels import SINGLE_LABEL, Task

STAGES = 8
WHOLE = -1  # in place of a stage, for an audience that is not cut
# Penalties on the squared distance from a first guess, in units of log loss: a few labels cannot move far from it.
PULL = 0.25
STAGE_PULL = 1.0
CONFIDENCE_PULL = 2.0


class Trials(NamedTuple):
    """What the views made of held-out articles. An article has a row for each stage that it reaches."""

    stage: np.ndarray  # (n,), or `WHOLE`
    evidence: np.ndarray  # (n, views, classes)
    targets: np.ndarray  # (n, classes): the label, or else the teacher's probabilities
    labelled: np.ndarray  # (n,)

    def take(self, rows: np.ndarray) -> "Trials":
        return Trials(*(column[rows] for column in self))

    def loss(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        return Task(SINGLE_LABEL, logits.shape[1]).loss(logits, self.targets)


def stage_of(known: np.ndarray, stages: int) -> np.ndarray:
    return np.frexp(known)[1].clip(max=stages - 1)


def calibrate(trials: Trials, reads_text: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The views' weights for whole audiences, then each stage's weights (stages, views) and bias (stages, classes).

    `reads_text` marks the views that need no sharer, and `prior` holds the class frequencies.
    """
    log_prior = np.log(prior)
    *by_stage, whole = (trials.take(trials.stage == stage) for stage in (*range(STAGES), WHOLE))
    overall = _weigh(whole, np.full(len(reads_text), 1 / len(reads_text)), log_prior, PULL)
    stages = [(np.zeros(len(reads_text)), log_prior)]
    if reads_text.any():
        weights, bias = _weigh(by_stage[0], reads_text / reads_text.sum(), log_prior, PULL)
        stages = [_set_confidence(by_stage[0], weights * reads_text, bias, log_prior)]
    for own in by_stage[1:]:
        if len(own.stage) or len(stages) == 1:  # an audience larger than any in training is treated as the largest were
            stages.append(_set_confidence(own, *_weigh(own, *overall, STAGE_PULL), log_prior))
    return overall[0], *map(np.array, zip(*stages, strict=True))  # type: ignore[return-value]


def _weigh(trials: Trials, weights: np.ndarray, bias: np.ndarray, pull: float) -> tuple[np.ndarray, np.ndarray]:
    """Refine these weights and this bias. Weights stay positive, so that chance cannot turn a view upside down."""
    views = len(weights)
    start = np.append(weights, bias)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        value, error = trials.loss(values[:views] @ trials.evidence + values[views:])
        moved = values - start
        slope = np.append(np.einsum("avc,ac->v", trials.evidence, error), error.sum(axis=0))
        return value + pull * moved @ moved, slope + 2 * pull * moved

    best = minimize(loss, start, jac=True, bounds=[(0.01, None)] * views + [(None, None)] * len(bias)).x
    return best[:views], best[views:]


def _set_confidence(
    trials: Trials, weights: np.ndarray, bias: np.ndarray, log_prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale all evidence by the factor that suits the real labels: a teacher may be too sure, or too shy."""
    if trials.labelled.all():
        return weights, bias
    real = trials.take(trials.labelled)
    shift = weights @ real.evidence + bias - log_prior

    def loss(power: float) -> float:
        return CONFIDENCE_PULL * power**2 + real.loss(np.exp(power) * shift + log_prior)[0]

    factor = np.exp(minimize_scalar(loss, bounds=(-6, 2)).x)
    return factor * weights, log_prior + factor * (bias - log_prior)
