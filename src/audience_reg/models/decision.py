"""From a classifier's probabilities to its decision, which leans towards rare classes.

The likeliest class is seldom a rare one, so naming it finds little of what people look for. The lean is therefore kept
apart from the probabilities, as `decision_shift` in the model's config: a number for each label, which is added to the
logits only to decide. A config without it names the likeliest class.
"""

import numpy as np
from transformers import PreTrainedConfig

from audience_reg.data.labels import SINGLE_LABEL, TASKS
from audience_reg.data.probabilities import decisions, shifted


def decision_shift(config: PreTrainedConfig) -> np.ndarray:
    """(labels,): the lean that the config holds, or zeros."""
    stored = getattr(config, "decision_shift", None)
    if stored is None or len(stored) != config.num_labels:  # the model may have been given other labels since
        return np.zeros(config.num_labels)
    return np.array(stored, np.float64)


def leaned(probabilities: np.ndarray, config: PreTrainedConfig) -> np.ndarray:
    """(n, C) scores whose largest is the model's decision. With several labels, all that are above 0.5 are."""
    return shifted(probabilities, decision_shift(config), _task(config))


def decide(probabilities: np.ndarray, config: PreTrainedConfig) -> np.ndarray:
    """(n, C) bool: the labels that the model gives to articles with these probabilities."""
    return decisions(leaned(probabilities, config), _task(config))


def _task(config: PreTrainedConfig) -> str:
    return TASKS.get(config.problem_type, SINGLE_LABEL)
