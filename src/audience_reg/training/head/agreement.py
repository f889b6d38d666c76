"""Say so when training ends with a classifier that has not learned what its teacher knows."""

import numpy as np
from transformers import TrainingArguments

CHECKED_ROWS = 512
FEWEST_ROWS = 30  # among fewer, a correlation is mostly luck
FAR_LESS = 0.7  # of the probe's agreement
NEXT_TO_NONE = 0.2
HIGH_RATE = 1e-4  # for fine-tuning a transformer


def checked_rows(pseudo_labels: np.ndarray) -> np.ndarray:
    """The sorted numbers of some rows that have a pseudo-label. They are the same at every call."""
    taught = np.flatnonzero(~np.isnan(pseudo_labels).any(1))
    return np.sort(np.random.default_rng(0).permutation(taught)[:CHECKED_ROWS])


def agreement(scores: np.ndarray, pseudo_labels: np.ndarray) -> float:
    """The correlation of (n, outputs) scores with pseudo-labels, as a mean over the outputs.

    Unlike the share of equal answers, it is near 0 for a model that never names a rare class and cannot rank it.
    """
    ours = scores - scores.mean(0)
    theirs = pseudo_labels - pseudo_labels.mean(0)
    varies = theirs.std(0) > 1e-6
    if not varies.any():
        return 1.0
    correlations = (ours * theirs).mean(0) / (ours.std(0) * theirs.std(0) + 1e-12)
    return float(np.nan_to_num(correlations[varies]).mean())


def caution(
    reached: float, of_probe: float | None, args: TrainingArguments, *, steps: int, has_own_loss: bool
) -> str | None:
    """The line to print, if the classifier's agreement is far under the probe's or, without a probe, next to none."""
    if of_probe is None:
        if reached >= NEXT_TO_NONE:
            return None
        return (
            f"Caution: the classifier has learned little from its teacher: their scores correlate at {reached:.2f}. "
            f"The likely cause is that {steps:,} steps at a learning rate of {args.learning_rate:g} are too few. "
            "Train for longer, or at a higher rate."
        )
    if reached >= FAR_LESS * of_probe:
        return None
    if args.learning_rate > HIGH_RATE:
        cause = f"a learning rate of {args.learning_rate:g}, which undid what the model knew. Try 5e-5 or less"
    elif has_own_loss:
        cause = "that `compute_loss_func` outweighs the teacher. Scale it down, or raise `teacher_weight`"
    elif not args.warmup_steps:
        cause = "that the first steps moved the model too far. Set `warmup_steps`, or lower the learning rate"
    else:
        cause = "that other losses outweigh the teacher. Raise `teacher_weight`, or lower the learning rate"
    return (
        f"Caution: the classifier agrees with its teacher far less than the linear probe that it started from: their "
        f"scores correlate at {reached:.2f}, and the probe's did at {of_probe:.2f}. The likely cause is {cause}."
    )
