"""What is done to the classifier's last layer just before the first step, and just after the last."""

from typing import Any

import numpy as np

from audience_reg import processes
from audience_reg.data.labels import PROBLEM_TYPES, REGRESSION, SINGLE_LABEL, task_of
from audience_reg.data.probabilities import matching_shift
from audience_reg.models.last_layer import TargetScale, output_layer, transform_outputs
from audience_reg.models.ngrams import NgramsConfig
from audience_reg.training.head.output_map import OutputMap, rare_class_shift
from audience_reg.training.head.probe import HeadStart, checked_rows, start_head, was_head_loaded
from audience_reg.training.head.solution import audiences_help, solve
from audience_reg.training.plan import Plan
from audience_reg.training.rows import take_rows
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.targets.table import Targets
from audience_reg.training.training_set import TrainingSet

SAMPLED_ROWS = 512  # on which a model's mean logits are measured
SHORT_SHARE = 0.05  # of the training articles count as short
SAMPLED_TARGETS = 64  # on which a regression's head shows whether it was trained before
SHIFT_PENALTY = 4.0  # on the refitted bias, so that a few rows of a rare class cannot move it far
FEWEST_ROWS = 30  # among fewer, a correlation is mostly luck
FAR_LESS = 0.7  # of the probe's agreement
NEXT_TO_NONE = 0.2
NO_GAIN = "But the labels gain nothing from those vectors, so the cosine losses are off."
HIGH_RATE = 1e-4  # for fine-tuning a transformer


class Head:
    """The classifier's last layer through one run. Making it moves no weight.

    Attributes:
        start: The weights to start from: a linear probe, or an n-gram model's direct solution.
        cosine_weight: The article–user weight that the labels choose, or None where the plan does not ask them.
        scale: That of a regression which trains on standardised targets.
        is_standardised: Whether the model now predicts on that scale.
    """

    def __init__(
        self, training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader, *, was_trained: bool
    ) -> None:
        self._run = training_set, targets, plan, reader
        self._reader = reader
        self._hooks: list[Any] = []
        self.is_standardised = False
        self.start = HeadStart()
        self.cosine_weight: float | None = None
        labels_choose = plan.makes_audience_vectors and plan.chooses_cosine_weight
        if plan.solves:
            solved, weight = processes.once(lambda: solve(training_set, targets, plan, reader.model))
            remark = (
                "The model starts from a direct solution" if plan.takes_steps else "The model is solved without steps"
            )
            if labels_choose:
                self.cosine_weight = weight
                remark += f", in which the labels give the audiences a weight of {weight:g}"
            self.start = HeadStart(f"{remark}.", solved)
        else:
            if plan.fits_probe:
                self.start = start_head(*self._run, was_trained=was_trained)
            if labels_choose and not audiences_help(*self._run):
                self.cosine_weight = 0.0
                self.start = self.start._replace(remark=f"{NO_GAIN} {self.start.remark}".strip())

        labels = training_set.labels[training_set.labelled]
        layer = output_layer(reader.model)
        is_one_number = task_of(labels) == REGRESSION and len(labels) and layer
        self.scale: Any = TargetScale(labels, layer) if is_one_number and plan.choices["standardise_targets"] else None  # type: ignore[arg-type]

    def begin(self, *, is_resumed: bool) -> None:
        """Write the start into the model, and bring a standardised regression to the scale of its targets."""
        training_set, _, plan, reader = self._run
        model: Any = reader.model
        scale = self.scale
        if hasattr(model, "config") and not training_set.is_label_free:
            model.config.problem_type = PROBLEM_TYPES[plan.task.kind]
            for name in ("decision_shift", "uninformed_logits"):  # those of an earlier training
                vars(model.config).pop(name, None)
        if self.start.probe:
            self.start.probe.write_into(model, *(scale.to_standard if scale else ()))
        if not scale:
            return

        layer = output_layer(model)
        saves_standardised = plan.choices["saves_standardised"]
        if is_resumed or self.start.probe:
            is_in_callers_unit = is_resumed and not saves_standardised
        elif plan.is_sharded:  # it cannot be run yet
            is_in_callers_unit = was_head_loaded(model, layer)
        else:
            numbers = np.flatnonzero(training_set.labelled)[:SAMPLED_TARGETS]
            is_in_callers_unit = scale.is_unit_of(reader.logits(numbers)[:, 0], training_set.labels[numbers])
        if is_in_callers_unit:
            transform_outputs(model, *scale.to_standard)
        self._hooks = [] if saves_standardised else scale.convert_saved_state(layer)
        self.is_standardised = True

    def restore_unit(self) -> None:
        if self.is_standardised:
            for hook in self._hooks:
                hook.remove()
            self.scale.restore_model(self._reader.model)
        self.is_standardised = False

    def finish(self, steps: int) -> str | None:
        """Refit the bias and set the decision shift. Gives a caution if the classifier is far from its teacher."""
        training_set, targets, plan, reader = self._run
        model = reader.model
        self.restore_unit()
        config = getattr(model, "config", None)
        if isinstance(config, NgramsConfig):
            config.short_tokens = _short_length(training_set, config.max_tokens)
        decision_shift = config and _decision_shift(*self._run)

        caution = None
        shift: Any = 0.0
        numbers = checked_rows(training_set, targets, plan)
        if plan.takes_steps and not plan.is_sharded and len(numbers) >= FEWEST_ROWS:
            logits = reader.logits(numbers)
            pseudo_labels = targets.pseudo_labels_of(numbers)
            bias = getattr(output_layer(model), "bias", None)
            # A probe has large weights, so a small move of the encoder can raise one class's score on every article.
            # A short run ends before it has corrected that.
            if plan.refits_bias and bias is not None and bias.requires_grad and np.isfinite(logits).all():
                shift = matching_shift(logits, pseudo_labels.mean(0), plan.task.kind, penalty=SHIFT_PENALTY)
            caution = _caution(logits + shift, self.start.logits, pseudo_labels, plan, steps)
        OutputMap(shift=shift, decision_shift=decision_shift).write_into(model)
        return caution


def _decision_shift(training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader) -> np.ndarray | None:
    """What to add to the logits before deciding, so that rare classes are named often enough."""
    if not plan.choices["favour_rare_classes"] or plan.task.kind == REGRESSION or not training_set.labelled.any():
        return None
    numbers = np.flatnonzero(training_set.labelled | plan.uses_unlabelled_rows)
    labels = training_set.labels[numbers]
    mean_logits = None
    if plan.task.kind == SINGLE_LABEL:
        if plan.fits_teacher:  # a class that only its name has taught counts as one label
            taught = targets.pseudo_labels_of(numbers[targets.is_taught(numbers)]).argmax(1)
            labels = np.append(labels, np.setdiff1d(taught, labels))
        if plan.recipe.memorises and not plan.solves:
            mean_logits = reader.logits(_evenly(numbers)).mean(0)
    return rare_class_shift(labels, plan.task.outputs, mean_logits, plan.recipe.memorises)


def _short_length(training_set: TrainingSet, max_tokens: int) -> int:
    """The length under which a text is shorter than nearly all that an n-gram model learned from."""
    numbers = _evenly(np.arange(len(training_set.labels))).tolist()
    lengths: list[Any] = [
        np.count_nonzero(row["input_ids"]) for row in take_rows(training_set.dataset, numbers) if "input_ids" in row
    ]
    return int(np.clip(np.quantile(lengths or [1], SHORT_SHARE), 1, max_tokens))


def _evenly(numbers: np.ndarray) -> np.ndarray:
    return numbers[:: len(numbers) // SAMPLED_ROWS + 1]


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


def _caution(
    logits: np.ndarray, probes: np.ndarray | None, pseudo_labels: np.ndarray, plan: Plan, steps: int
) -> str | None:
    """The line to print, if these logits agree far less than the probe's did or, without a probe, hardly at all."""
    args = plan.args
    reached = agreement(plan.task.activate(logits), pseudo_labels)
    if probes is None:
        if reached >= NEXT_TO_NONE:
            return None
        return (
            f"Caution: the classifier has learned little from its teacher: their scores correlate at {reached:.2f}. "
            f"The likely cause is that {steps:,} steps at a learning rate of {args.learning_rate:g} are too few. "
            "Train for longer, or at a higher rate."
        )
    of_probe = agreement(plan.task.activate(probes), pseudo_labels)
    if reached >= FAR_LESS * of_probe:
        return None
    if args.learning_rate > HIGH_RATE:
        cause = f"a learning rate of {args.learning_rate:g}, which undid what the model knew. Try 5e-5 or less"
    elif plan.has_own_loss:
        cause = "that `compute_loss_func` outweighs the teacher. Scale it down, or raise `teacher_weight`"
    elif not args.warmup_steps:
        cause = "that the first steps moved the model too far. Set `warmup_steps`, or lower the learning rate"
    else:
        cause = "that other losses outweigh the teacher. Raise `teacher_weight`, or lower the learning rate"
    return (
        f"Caution: the classifier agrees with its teacher far less than the linear probe that it started from: their "
        f"scores correlate at {reached:.2f}, and the probe's did at {of_probe:.2f}. The likely cause is {cause}."
    )
