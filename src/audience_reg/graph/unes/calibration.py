"""How far to trust each view of an article, which depends on how many of its sharers are known.

An article with m known sharers is at *stage* `m.bit_length()`: 0, 1, 2 to 3, 4 to 7, and so on. Each stage has its own
weights. They are fitted on articles that the views did not learn from, with audiences cut to their first sharers.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

STAGES = 8
# Penalties on the squared distance from a first guess, in units of log loss: a few labels cannot move far from it.
PULL = 0.25
STAGE_PULL = 1.0
CONFIDENCE_PULL = 2.0


class Trial(NamedTuple):
    """What the views made of some held-out articles."""

    evidence: np.ndarray  # (articles, views, classes)
    targets: np.ndarray  # (articles, classes): the label, or else the teacher's probabilities
    labelled: np.ndarray  # (articles,)


def stage_of(known: np.ndarray, stages: int) -> np.ndarray:
    return np.frexp(known)[1].clip(max=stages - 1)


def most_known(stage: int) -> float:
    return 2**stage - 1 if stage < STAGES - 1 else np.inf


def calibrate(
    whole: list[Trial], by_stage: list[list[Trial]], reads_text: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The views' weights for whole audiences, then each stage's weights (stages, views) and bias (stages, classes).

    `reads_text` marks the views that need no sharer, and `prior` holds the class frequencies.
    """
    log_prior = np.log(prior)
    overall = _weigh(whole, np.full(len(reads_text), 1 / len(reads_text)), log_prior, PULL)
    stages = [(np.zeros(len(reads_text)), log_prior)]
    if reads_text.any():
        weights, bias = _weigh(by_stage[0], reads_text / reads_text.sum(), log_prior, PULL)
        stages = [_set_confidence(by_stage[0], weights * reads_text, bias, log_prior)]
    for trials in by_stage[1:]:
        if trials or len(stages) == 1:  # an audience larger than any in training is treated as the largest were
            stages.append(_set_confidence(trials, *_weigh(trials, *overall, STAGE_PULL), log_prior))
    return overall[0], *map(np.array, zip(*stages, strict=True))  # type: ignore[return-value]


def _weigh(trials: list[Trial], weights: np.ndarray, bias: np.ndarray, pull: float) -> tuple[np.ndarray, np.ndarray]:
    """Refine these weights and this bias. Weights stay positive, so that chance cannot turn a view upside down."""
    if not trials:
        return weights, bias
    evidence, targets, _ = map(np.concatenate, zip(*trials, strict=True))
    views = len(weights)
    start = np.concatenate([weights, bias])

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(values[:views] @ evidence + values[views:], axis=1)
        error = np.exp(logs) - targets
        moved = values - start
        slope = np.concatenate([np.einsum("avc,ac->v", evidence, error), error.sum(axis=0)])
        return pull * moved @ moved - (logs * targets).sum(), slope + 2 * pull * moved

    best = minimize(loss, start, jac=True, bounds=[(0.01, None)] * views + [(None, None)] * len(bias)).x
    return best[:views], best[views:]


def _set_confidence(
    trials: list[Trial], weights: np.ndarray, bias: np.ndarray, log_prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale all evidence by the factor that suits the real labels: a teacher may be too sure, or too shy."""
    if all(trial.labelled.all() for trial in trials):
        return weights, bias
    evidence, targets, labelled = map(np.concatenate, zip(*trials, strict=True))
    shift = weights @ evidence[labelled] + bias - log_prior
    targets = targets[labelled]

    def loss(power: float) -> float:
        return CONFIDENCE_PULL * power**2 - (log_softmax(np.exp(power) * shift + log_prior, axis=1) * targets).sum()

    factor = np.exp(minimize_scalar(loss, bounds=(-6, 2)).x)
    return factor * weights, log_prior + factor * (bias - log_prior)
