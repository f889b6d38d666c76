"""All that changes a trained classifier's logits, and the shift by which it decides.

Calibration is one factor on the logits, as in temperature scaling, and a shift for each label. The shifts bring each
label's mean probability to its share of the articles, which no factor can do for a rare class.

Only what takes a model needs torch, so it imports `last_layer` when it is called.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from audience_reg.data.decision import decision_shift
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, Task, activate, is_labelled, strata, task_of, to_logits
from audience_reg.data.probabilities import Measured, effective_count, matching_shift, truth_table
from audience_reg.data.values import as_list
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)

FEWEST_LABELS = 10
MOST_LABELS = 5000  # more would not move one number
LOG_FACTOR_BOUNDS = (-4, 4)
PRIOR_SD = 1.0  # of the factor's logarithm. Without a prior it runs off when a few labels are all predicted right
WIDEST_MARGIN = 8.0  # between the usual article's best two logits. The search for a factor starts from no wider one
MILDER_POWERS = np.array([1, 0.5, 0.25, 0])  # of a factor, tried in turn where there is no bias
SLIPS = 0.002  # the share of labels taken to be arbitrary, so that a few wrong ones cannot decide
IMAGINED_LABELS = 0.25  # of each class, so that one without a label stays possible
CLEAR_HARM = 3.0  # a loss of log-likelihood: the labels are 20 times less likely
SHIFT_PENALTY = 0.25  # on a shift that is fitted again, so that it stays finite for a class without a label
FAR_PRIOR = 8192.0  # far from any logit, and exact in half precision
HAND_PICKED_LEVEL = 0.005  # of the test that labelled rows have another mix of classes than unlabelled ones
CLASS_POWER = 0.5  # the share of the log prior that a decision shift takes out
LABEL_POWER = 0.75  # and, with several labels, that of each one's log odds
MEAN_LOGIT_POWER = 0.75  # the share of a memorising model's mean logits that it takes out
UNCALIBRATED = "The scores are not calibrated, since that would have made them worse."
NO_BIAS = "Caution: this model's last layer has no bias, so its scores for a rare class may be too high or too low."


class RawLogits(NamedTuple):
    """A model's logits before it shrinks them towards its prior, as ours do for a short text or an unknown one."""

    logits: np.ndarray  # (n, C)
    reliance: np.ndarray  # (n, 1): the share of the logits that is kept, from 0 to 1

    @classmethod
    def measure(cls, config: Any | None, run: Callable[[], np.ndarray]) -> Self:
        """From a function that runs the model. How far it follows a prior shows how much it relies on each text.

        `config` is None for a model that reads no prior there.
        """
        if config is None:
            logits = run()
            return cls(logits, np.ones((len(logits), 1)))
        stored = getattr(config, "uninformed_logits", None)
        config.uninformed_logits = [FAR_PRIOR] * config.num_labels
        try:
            pulled = run()[:, :1]
            config.uninformed_logits = None
            logits = run()
        finally:
            config.uninformed_logits = stored
        return cls(logits, (FAR_PRIOR - pulled.astype(np.float64)) / (FAR_PRIOR - logits[:, :1].astype(np.float64)))


@dataclass(frozen=True)
class OutputMap:
    """The new logits are `factor` times the model's, plus `shift` (C,).

    Attributes:
        decision_shift: (C,), to add to the new logits in order to decide. None leaves the model's as it is.
        prior: (C,), the logits for a text of which the model knows no word. It is written with a decision shift.
        shrinks_short_texts: Whether an unusually short text is moved towards the prior too.
    """

    factor: float = 1.0
    shift: np.ndarray | float = 0.0
    decision_shift: np.ndarray | None = None
    prior: np.ndarray | None = None
    shrinks_short_texts: bool = True

    @classmethod
    def fit(
        cls,
        labels: np.ndarray,
        logits: np.ndarray,
        weights: np.ndarray | None = None,
        *,
        reliance: np.ndarray | None = None,
        decision_shift: np.ndarray | float = 0.0,
        has_bias: bool = True,
    ) -> Self:
        """The calibration of a model that gave these (n, C) logits for labelled articles which it did not train on.

        Args:
            weights: How many articles each label stands for. None if the labels are a random sample.
            reliance: As in `RawLogits`. The prior is left out where it harms these articles.
            decision_shift: The model's. It is carried over, so that the decisions stay as they were.
            has_bias: Without one, only the factor is fitted.
        """
        task = task_of(labels)
        rows = slice(None, None, len(labels) // MOST_LABELS + 1)
        is_random = weights is None
        weights = _mean_of_one(weights, len(labels))[rows]
        logits = logits[rows].astype(np.float64)
        truth = truth_table(labels[rows], logits.shape[1])
        choices = 2 if task == MULTI_LABEL else logits.shape[1]
        count = effective_count(weights)
        weights = weights * count / weights.sum()
        shares = (weights @ truth + IMAGINED_LABELS) / (count + choices * IMAGINED_LABELS)

        def loss(mapped: np.ndarray) -> float:
            scores = activate(mapped, task)
            chances = np.where(truth, scores, 1 - scores) if task == MULTI_LABEL else scores[truth][:, None]
            return -weights @ np.log((1 - SLIPS) * chances + SLIPS / choices).sum(axis=1)

        def gaps(factor: float) -> np.ndarray:
            return weights @ activate(factor * logits, task) / count - shares

        def best_shift(factor: float) -> np.ndarray:
            # Most of a gap within the shares' standard error is put down to chance, and little of one far beyond it.
            scores = activate(factor * logits, task)
            variances = np.minimum((scores * (1 - scores)).mean(axis=0), shares * (1 - shares)) / len(scores)
            gap = gaps(factor)
            errors = gap * variances / (variances + gap**2 + 1e-12)
            if task != MULTI_LABEL:
                errors -= shares * errors.sum()
            # Labels that need weights have also misled the model in training, so then its own mean counts for nothing.
            aim = shares + is_random * errors
            return matching_shift(factor * logits, aim, task, weights) if has_bias else 0 * shares

        # Huge logits hide the slope of the loss, so the search starts from smaller ones.
        margins = np.abs(logits) if task == MULTI_LABEL else np.diff(np.sort(logits)[:, -2:])
        start = WIDEST_MARGIN / max(np.median(margins), WIDEST_MARGIN)

        def cost(log_factor: float) -> float:
            factor = start * np.exp(log_factor)
            return (log_factor / PRIOR_SD) ** 2 / 2 + loss(factor * logits + best_shift(factor))

        best = minimize_scalar(cost, bounds=LOG_FACTOR_BOUNDS, method="bounded", options={"xatol": 0.01})
        factor = float(start * np.exp(best.x))
        if not has_bias:  # a factor also moves a rare class's mean score, and no shift can bring that back
            allowed = np.maximum(np.abs(gaps(1)), np.sqrt(shares * (1 - shares) / count))
            factor = next(one for one in factor**MILDER_POWERS if (np.abs(gaps(one)) <= allowed).all())

        shift = best_shift(factor)
        fitted = cls(factor, shift, factor * decision_shift - shift, to_logits(shares, task) if has_bias else None)
        if reliance is None:
            return fitted
        for simpler in (
            replace(fitted, shrinks_short_texts=False),
            replace(fitted, shrinks_short_texts=False, prior=None),
        ):
            if loss(simpler.apply(logits, reliance[rows])) + CLEAR_HARM < loss(fitted.apply(logits, reliance[rows])):
                fitted = simpler
        return fitted

    def suited_to(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """A map that was fitted to the folds' models, for the final one, which gives these logits for its own labels.

        The models' biases differ by chance, and the large factor of a barely trained one multiplies that. If the final
        model would then do clearly worse than a constant, its shift is fitted again. It must have a bias.
        """
        task = Task(task_of(labels), logits.shape[1])
        truth = task.targets(labels)
        weights = _mean_of_one(weights, len(labels))
        shares = np.average(truth, 0, weights)
        mapped = self.apply(logits)
        loss = partial(task.loss, targets=truth, weights=weights[:, None])
        if loss(mapped)[0] < loss(task.link(shares[None]))[0] + CLEAR_HARM:
            return self
        return replace(self, shift=self.shift + matching_shift(mapped, shares, task.kind, weights, SHIFT_PENALTY))

    def apply(self, logits: np.ndarray, reliance: np.ndarray | None = None) -> np.ndarray:
        """(n, C): the logits that the model gives once this map is written into it."""
        mapped = self.factor * logits.astype(np.float64) + self.shift
        if reliance is None or self.prior is None:
            return mapped
        kept = reliance if self.shrinks_short_texts else reliance > 0
        return kept * mapped + (1 - kept) * self.prior

    def write_into(self, model: Any) -> None:
        """Change a torch model's last layer and config, so that whatever loads it agrees. Every process calls it."""
        from audience_reg.models import last_layer

        if self.factor != 1 or np.any(self.shift):
            last_layer.transform_outputs(model, self.factor, self.shift)
        if self.decision_shift is None:
            return
        config = model.config
        config.decision_shift = self.decision_shift.tolist()
        vars(config).pop("uninformed_logits", None)
        if self.prior is not None and last_layer.has_prior(model):
            config.uninformed_logits = self.prior.tolist()
        if not self.shrinks_short_texts and hasattr(config, "short_tokens"):
            config.short_tokens = 1


def rare_class_shift(labels: np.ndarray, outputs: int, mean_logits: np.ndarray | None, memorises: int) -> np.ndarray:
    """(outputs,): the decision shift under which rare classes are named often enough for a good macro-F1.

    Cross-entropy aims at accuracy, so a part of the log prior is taken out. A model that memorises its training rows
    leaves its bias to chance: the fewer they are, the more of the shift comes from its `mean_logits` on them. At
    `memorises` rows, the two count alike.
    """
    known = labels[is_labelled(labels)]
    if task_of(labels) == MULTI_LABEL:
        return shift_for_shares((known.sum(0) + 1) / (len(known) + 2), MULTI_LABEL) * known.any(0)
    counts = np.bincount(known, minlength=outputs)
    seen = counts > 0
    excess = CLASS_POWER * np.log(counts.clip(min=1))
    if mean_logits is not None:
        gap = MEAN_LOGIT_POWER * mean_logits - excess
        excess += (gap - gap[seen].mean()) * memorises / (memorises + len(labels))
    excess[~seen] = excess[seen].max()  # a class without a label gets the least favourable shift
    return excess.mean() - excess


def shift_for_shares(shares: np.ndarray, task: str) -> np.ndarray:
    """(C,): the same for true probabilities, in a corpus where the labels have these shares."""
    logits = to_logits(shares, task)
    if task == MULTI_LABEL:
        return -LABEL_POWER * logits.clip(max=0) * (shares > 0)
    return -CLASS_POWER * (logits - logits.max()) * (shares > 0)


def calibrate(
    model: Any, labels: np.ndarray, run: Callable[[], np.ndarray], chances: Any = None
) -> tuple[str, dict[str, float]]:
    """Calibrate a torch model on held-out rows. Gives a sentence for its card, and its figures before and after.

    Args:
        labels: Of every row. Some may be unlabelled.
        run: Gives the model's (n, C) logits for the rows, as the model then is.
        chances: The rows' column `sample_chance`, if they have one.
    """
    from audience_reg.models import last_layer

    head = last_layer.output_layer(model)
    if head is None:
        raise InputError("Calibration is written into the model's last linear layer, and this model has none.")
    if REGRESSION in (task_of(labels), model.config.problem_type):
        raise InputError("A regression gives no probabilities, so there is nothing to calibrate.")
    weights = _inverse_chances(chances, is_labelled(labels))
    known = is_labelled(labels) if weights is None else weights > 0
    if known.sum() < FEWEST_LABELS:
        raise InputError(
            f"Calibration needs {FEWEST_LABELS} labelled rows, and this data set has {known.sum()}. "
            "Give it more that the model did not train on."
        )

    config = model.config if last_layer.has_prior(model) else None
    logits, reliance = RawLogits.measure(config, run)
    task = Task(task_of(labels), logits.shape[1])
    shift = decision_shift(model.config)
    weights = _class_weights(labels, task.activate(logits + shift)) if weights is None else weights[known]
    labels, logits, reliance = labels[known], logits[known], reliance[known]
    earlier = OutputMap(prior=getattr(config, "uninformed_logits", None))
    fitted = OutputMap.fit(
        labels, logits, weights, reliance=reliance, decision_shift=shift, has_bias=head.bias is not None
    )
    fitted.write_into(model)

    truth = task.targets(labels)
    shares = _mean_of_one(weights, len(labels))[:, None] / len(labels)
    figures = {}
    for when, output_map in (("before", earlier), ("after", fitted)):
        mapped = output_map.apply(logits, reliance)
        figures[f"log_loss_{when}"] = float(task.loss(mapped, truth, shares)[0] / task.width)
        # With two classes or several labels, the Brier score is a mean over the outputs.
        squares = (shares * (task.activate(mapped) - truth) ** 2).sum()
        figures[f"brier_{when}"] = float(squares / (2 if task.outputs == 2 else task.width))

    if head.bias is None:
        logger.warning(NO_BIAS)
    if fitted.factor == 1:
        logger.warning(UNCALIBRATED)
        return "", figures
    return f"Its scores are calibrated on {len(labels):,} held-out labels.", figures


def _mean_of_one(weights: np.ndarray | None, count: int) -> np.ndarray:
    return np.ones(count) if weights is None else weights / weights.mean()


def _inverse_chances(chances: Any, known: np.ndarray) -> np.ndarray | None:
    """(n,) weights for the labelled rows that `sample` drew, and 0 for all others. None if it drew none of them."""
    if chances is None:
        return None
    written = pd.Series(as_list(chances)).replace("", None)
    drawn = known & written.notna().to_numpy()
    numbers = pd.to_numeric(written, errors="coerce").to_numpy(np.float64)
    if not ((numbers[drawn] > 0) & (numbers[drawn] <= 1)).all():
        raise InputError("`sample_chance` must hold numbers above 0 and up to 1, as `audience-reg sample` wrote them.")
    return drawn / np.where(drawn, numbers, 1) if drawn.any() else None


def _class_weights(labels: np.ndarray, scores: np.ndarray) -> np.ndarray | None:
    """Weights that give the labelled rows the mix of classes that all rows have, if theirs is another."""
    known = is_labelled(labels)
    if (~known).sum() < FEWEST_LABELS:
        return None
    measured = Measured(scores[known], scores[~known], float((~known).mean()))
    if not measured.differ(HAND_PICKED_LEVEL):
        return None
    logger.warning("Caution: the labelled rows are not a random sample, so they were weighted to the mix of all rows.")
    classes = np.unique(strata(labels)[known], return_inverse=True)[1]
    return (measured.class_shares(classes).mean(axis=0) / np.bincount(classes))[classes]
