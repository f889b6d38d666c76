"""What is done to the classifier's last layer just before the first step, and just after the last."""

import numpy as np

from audience_reg import processes
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL
from audience_reg.data.probabilities import matching_shift
from audience_reg.models.last_layer import StandardisedHead, TargetScale, output_layer
from audience_reg.models.ngrams import NgramsConfig
from audience_reg.training.head.output_map import OutputMap, rare_class_shift
from audience_reg.training.head.probe import HeadStart, checked_rows, start_head, was_head_loaded
from audience_reg.training.head.solution import audiences_help, solve
from audience_reg.training.plan import Plan
from audience_reg.training.rows import iterate_rows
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


def choose_start(
    training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader, *, was_trained: bool
) -> tuple[Plan, HeadStart]:
    """The weights to start from, and the plan once the labels have had their say on the cosine losses."""
    labels_choose = plan.makes_audience_vectors and plan.chooses_cosine_weight
    if plan.solves:
        solved, weight = processes.once(lambda: solve(training_set, targets, plan, reader.model))
        remark = "The model starts from a direct solution" if plan.takes_steps else "The model is solved without steps"
        if labels_choose:
            plan = plan.with_cosine_weight(weight)
            remark += f", in which the labels give the audiences a weight of {weight:g}"
        return plan, HeadStart(f"{remark}.", solved)

    start = HeadStart()
    if plan.fits_probe:
        start = start_head(training_set, targets, plan, reader, was_trained=was_trained)
    if labels_choose and not audiences_help(training_set, targets, plan, reader):
        return plan.with_cosine_weight(0), start._replace(remark=f"{NO_GAIN} {start.remark}".strip())
    return plan, start


def target_scale(training_set: TrainingSet, plan: Plan, reader: RowReader) -> TargetScale | None:
    """That of a regression which trains on standardised targets."""
    is_one_number = plan.task.kind == REGRESSION and training_set.labels.ndim == 1
    head = output_layer(reader.model)
    if plan.choices["standardise_targets"] and is_one_number and training_set.labelled.any() and head is not None:
        return TargetScale.of(training_set.labels, head)
    return None


def begin_head(
    training_set: TrainingSet,
    plan: Plan,
    reader: RowReader,
    start: HeadStart,
    scale: TargetScale | None,
    *,
    is_resumed: bool,
) -> StandardisedHead | None:
    """Write the probe into the head. A regression that trains on standardised targets is brought to their scale."""
    model = reader.model
    for name in ("decision_shift", "uninformed_logits"):  # those of an earlier training
        getattr(getattr(model, "config", None), "__dict__", {}).pop(name, None)
    if start.probe:
        start.probe.write_into(model, *(scale.to_standard if scale else ()))
    if scale is None:
        return None

    saves_standardised = plan.choices["saves_standardised"]
    is_in_callers_unit = is_resumed and not saves_standardised
    if plan.is_sharded and not is_resumed:  # it cannot be run yet
        is_in_callers_unit = was_head_loaded(model, output_layer(model))
    elif not (is_resumed or start.probe):
        numbers = np.flatnonzero(training_set.labelled)[:SAMPLED_TARGETS]
        is_in_callers_unit = scale.is_unit_of(reader.logits(numbers)[:, 0], training_set.labels[numbers])
    if is_in_callers_unit:
        OutputMap(*scale.to_standard).write_into(model)
    return StandardisedHead(model, scale, saves_standardised=saves_standardised)


def finish_head(
    training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader, start: HeadStart, steps: int
) -> str | None:
    """Refit the bias and set the decision shift. Gives a caution if the classifier has ended far from its teacher."""
    config = getattr(reader.model, "config", None)
    if isinstance(config, NgramsConfig):
        config.short_tokens = _short_length(training_set, config.max_tokens)
    finished = OutputMap(
        decision_shift=None if config is None else _decision_shift(training_set, targets, plan, reader)
    )

    caution = None
    numbers = checked_rows(training_set, targets, plan)
    if plan.takes_steps and not plan.is_sharded and len(numbers) >= FEWEST_ROWS:
        logits = reader.logits(numbers)
        pseudo_labels = targets.pseudo_labels_of(numbers)
        bias = getattr(output_layer(reader.model), "bias", None)
        # A probe has large weights, so a small move of the encoder can raise one class's score on every article.
        # A short run ends before it has corrected that.
        if plan.refits_bias and bias is not None and bias.requires_grad and np.isfinite(logits).all():
            shift = matching_shift(logits, pseudo_labels.mean(0), plan.task.kind, penalty=SHIFT_PENALTY)
            finished = OutputMap(shift=shift, decision_shift=finished.decision_shift)
        reached = agreement(plan.task.activate(finished.apply(logits)), pseudo_labels)
        of_probe = None if start.logits is None else agreement(plan.task.activate(start.logits), pseudo_labels)
        caution = _caution(reached, of_probe, plan, steps)
    finished.write_into(reader.model)
    return caution


def _decision_shift(training_set: TrainingSet, targets: Targets, plan: Plan, reader: RowReader) -> np.ndarray | None:
    """What to add to the logits before deciding, so that rare classes are named often enough."""
    if not plan.choices["favour_rare_classes"] or plan.task.kind == REGRESSION or not training_set.labelled.any():
        return None
    numbers = np.flatnonzero(training_set.labelled | plan.uses_unlabelled_rows)
    labels = training_set.labels[numbers]
    if (
        plan.fits_teacher and plan.task.kind == SINGLE_LABEL
    ):  # a class that only its name has taught counts as one label
        taught = targets.pseudo_labels_of(numbers[targets.is_taught(numbers)]).argmax(1)
        labels = np.append(labels, np.setdiff1d(taught, labels))
    mean_logits = None
    if plan.recipe.memorises and not plan.solves and plan.task.kind == SINGLE_LABEL:
        mean_logits = reader.logits(_evenly(numbers)).mean(0)
    return rare_class_shift(labels, plan.task.outputs, mean_logits, plan.recipe.memorises)


def _short_length(training_set: TrainingSet, max_tokens: int) -> int:
    """The length under which a text is shorter than nearly all that an n-gram model learned from."""
    blocks = iterate_rows(training_set.dataset, _evenly(np.arange(len(training_set.labels))), SAMPLED_ROWS)
    lengths = [int(np.count_nonzero(row["input_ids"])) for block in blocks for row in block if "input_ids" in row]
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


def _caution(reached: float, of_probe: float | None, plan: Plan, steps: int) -> str | None:
    """The line to print, if the classifier's agreement is far under the probe's or, without a probe, next to none."""
    args = plan.args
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
