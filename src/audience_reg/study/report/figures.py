"""Figures of scores and their intervals, of training, and of confidence."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy import stats

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, is_labelled
from audience_reg.losses import COLLAPSED
from audience_reg.study.report.canvas import GREY, INK, Panel, look, plain
from audience_reg.study.results import CONTROLS, Arm
from audience_reg.study.scoring.metrics import NAMES, confidence_and_outcome, in_prose
from audience_reg.study.scoring.test_set import Interval
from audience_reg.study.setups import VARIANTS
from audience_reg.study.verdicts import Finding, Verdicts

SETTING = ("model", "split", "label_fraction", "labels")  # the conditions that are no variant of a setup
LABEL_CURVES = ("macro_f1", "micro_f1", "accuracy", "average_precision", "auc", "r2", "pearson")
TRAINING_CURVES = {
    "eval_macro_f1": ("Validation macro-F1", "Macro-F1"),
    "eval_r2": ("Validation R²", "R²"),
    "eval_loss": ("Validation loss", "Loss"),
    "prediction_loss": ("Loss on training labels", "Loss"),
    "teacher_loss": ("Loss on the teacher's labels", "Loss"),
    "article_user_loss": ("Article–user loss", "Cosine distance"),
    "user_user_loss": ("User–user loss", "Cosine distance"),
    "user_spread": ("Spread between audiences", "Cosine distance"),
}

Groups = list[tuple[str, dict[str, Interval]]]  # under each heading, some named bars


def _bar_chart(name: str, title: str, axis: str, groups: Groups, caption: str = "") -> Panel:
    """Bars in points, with their intervals."""
    panel = Panel(name, title, axis, caption=caption)
    axes = panel.axes
    across = axes.get_yaxis_transform()
    ticks = {}
    y = 0.0
    for heading, members in groups:
        text = plain(heading, 30, 4)
        axes.text(0, y, text, bbox={"color": "white", "pad": 1}, transform=across, va="top")
        y += 0.4 + 0.7 * text.count("\n")
        for number, (member, interval) in enumerate(members.items()):
            y += 1.2
            estimate, low, high = 100 * np.array(interval)
            axes.barh(y, estimate, color=look(number)["color"], alpha=0.6)
            axes.hlines(y, max(low, estimate - 200), min(high, estimate + 200), color=INK)  # R² has no floor
            axes.text(1.02, y, f"{estimate:z.1f}", transform=across, va="center")
            ticks[y] = plain(member, 20)
        y += 0.9
    axes.axvline(0, color=INK, zorder=1)
    axes.set(yticks=list(ticks), yticklabels=list(ticks.values()), ylim=(y, -0.3))
    axes.yaxis.grid(visible=False)
    axes.spines.left.set_visible(False)
    panel.figure.set_figheight(0.9 + 0.27 * y)
    return panel


def differences(comparison: Verdicts) -> Iterator[Panel]:
    """The differences that decided each verdict, then every condition of each setup that has several."""

    def groups(findings: list[Finding], *omit: str) -> Groups:
        return [
            (comparison.name(one.arm, omit), {f"against {other}": gap for other, gap in one.differences.items()})
            for one in findings
        ]

    axis = "Points gained (right of 0 is better)"
    if comparison.headlines:
        title = f"Gain in {in_prose(comparison.metric)}, with its interval"
        caption = "An interval that crosses 0 shows no gain. It rules out a useful one only if it also ends below 5."
        yield _bar_chart("differences", title, axis, groups(comparison.headlines), caption)
    for setup, findings in comparison.by_setup.items():
        if len(findings) > 1:
            yield _bar_chart(f"differences/{setup}", f"Gain of {setup}", axis, groups(findings, "setup"))


def bars(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    """Each audience setup beside its controls, and beside its other choices of users, posts and graph."""
    base = {arm.setup: {"no audience": arm} for arm in shown if arm.setup == "base"}
    shuffling = {}
    selection = {}
    for arm in shown:
        if controls := {name: other for name, other in comparison.opponents(arm).items() if name in CONTROLS}:
            shuffling[arm.setup] = {"own audience": arm} | controls
        own = {name: getattr(arm, name) for name in VARIANTS}
        variants = [one for one in comparison.arms if one._replace(**own) == arm]
        if len(variants) > 1:
            selection[arm.setup] = {comparison.name(one, ["setup", *SETTING]): one for one in variants}

    sections = {"shuffling": shuffling, "selection": selection}
    metrics = {comparison.metric: NAMES[comparison.metric]}
    names = comparison.corpus.label_names
    if len(names) == 2:
        metrics |= {f"f1_{name}": f"F1 of {name}" for name in names}
    for (section, by_setup), (metric, title) in product(sections.items(), metrics.items()):
        if by_setup and metric in comparison.measured(shown[0]):
            groups = [
                (setup, {name: comparison.estimate(arm, metric=metric) for name, arm in members.items()})
                for setup, members in (base | by_setup).items()
            ]
            yield _bar_chart(f"{section}/{metric}", title, "Score in %, with 95% interval", groups)


def _lines(shown: Sequence[Arm]) -> Iterator[tuple[Arm, str, dict[str, Any]]]:
    """Each arm and its shuffled control, with the name and the look of its line."""
    for number, arm in enumerate(shown):
        yield arm, arm.setup, look(number)
        yield arm._replace(control="shuffled"), f"{arm.setup}, shuffled", look(number) | {"ls": "--", "mfc": "white"}


def _label_steps(comparison: Verdicts) -> tuple[str, str, dict[Any, float]]:
    """The condition by which the number of labels varies, its axis, and where each of its values lies on that."""
    counts: dict[Any, float] = {arm.labels: arm.labels for arm in comparison.arms if isinstance(arm.labels, int)}
    if len(counts) > 1:
        return "labels", "Labels kept", counts
    fractions = {arm.label_fraction: 100 * arm.label_fraction for arm in comparison.arms}
    if len(fractions) > 1:
        return "label_fraction", "Training labels kept (%)", fractions
    labelled = is_labelled(comparison.corpus.labels())
    sizes = {name: 100 * labelled[folds[0].train].sum() / labelled.sum() for name, folds in comparison.splits.items()}
    return "split", "Share of labels in training (%)", sizes if max(sizes.values()) > 1.5 * min(sizes.values()) else {}


def label_curves(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    """Scores against the number of labels."""
    condition, axis, places = _label_steps(comparison)
    ticks = sorted(places.values())
    for metric in LABEL_CURVES:
        if not places or not all(metric in comparison.measured(arm) for arm in comparison.arms):
            continue
        panel = Panel(f"labels/{metric}", NAMES[metric], axis, "Score in %")
        for arm, key, style in _lines(shown):
            along = [(x, arm._replace(**{condition: value})) for value, x in places.items()]
            scores = sorted((x, *comparison.estimate(one, metric=metric)) for x, one in along if one in comparison.arms)
            if scores:
                xs, estimate, low, high = (np.array(scores) * [1, 100, 100, 100]).T
                panel.plot(key, xs, estimate, **style)
                if arm.control == "none":
                    panel.axes.fill_between(xs, low, high, color=style["color"], alpha=0.09, lw=0)
        panel.axes.set_xscale("log" if ticks[-1] > 10 * ticks[0] else "linear")
        panel.axes.minorticks_off()
        panel.axes.set_xticks(ticks, [f"{round(x, 1):g}" for x in ticks])
        yield panel


def training_curves(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    for logged, (title, unit) in TRAINING_CURVES.items():
        lines = [
            (key, style, np.transpose(points))
            for arm, key, style in _lines(shown)
            for first, *_ in list(comparison.outcomes.get(arm, {}).values())[:3]
            if (points := [(one["epoch"], one[logged]) for one in first.history if {logged, "epoch"} <= set(one)])
        ]
        # Fixed user vectors have no curve.
        if all(logged.startswith("user_") and np.ptp(ys) < 1e-6 and ys[0] > COLLAPSED for *_, (_, ys) in lines):
            continue
        panel = Panel(f"training/{logged}", title, "Epoch", unit)
        for key, style, line in lines:
            panel.plot(key, *line, markevery=0.2, alpha=0.85, **style)
        if logged == "user_spread":
            panel.keys["collapsed below"] = panel.axes.axhline(COLLAPSED, color=INK, ls=":")
        panel.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        yield panel


def confidences(comparison: Verdicts, shown: Sequence[Arm], sources: Sequence[str]) -> Iterator[Panel]:
    if comparison.task == REGRESSION:
        return
    axis = f"Probability of the {'likeliest label' if comparison.task == MULTI_LABEL else 'chosen class'}"
    caption = "Ticks mark the least, the mean and the most."
    for source in sources:
        title = "Confidence" if source == "all" else f"Confidence on {source}"
        panel = Panel(f"confidence/{source}", title, axis, height=1.2 + 0.5 * len(shown), caption=caption)
        values = [comparison.probabilities(arm, source).max(axis=2).ravel() for arm in shown]
        some = [np.quantile(own, np.linspace(0, 1, min(len(own), 2000))) for own in values]
        panel.axes.violinplot(some, range(len(shown)), orientation="horizontal", widths=0.85, showmeans=True)
        panel.axes.set_yticks(range(len(shown)), [plain(arm.setup.replace("+", " +"), 13, 3) for arm in shown])
        panel.axes.invert_yaxis()
        yield panel


def calibration(comparison: Verdicts, shown: Sequence[Arm]) -> Panel:
    """What was said against what was so, in bins of equal count; or of equal width, where most scores are near 0."""
    title, x, y = {
        REGRESSION: ("Predictions and targets", "Mean prediction", "Mean target"),
        MULTI_LABEL: ("Calibration", "Mean probability", "Share that apply"),
    }.get(comparison.task, ("Calibration", "Mean confidence", "Accuracy"))
    panel = Panel("calibration", title, x, y, caption="Below the dotted line, a model predicts too much.")
    sample = comparison.samples[shown[0].split]
    count = np.clip(len(sample.labels) // 25, 1, 8)
    for number, arm in enumerate(shown):
        by_seed = [confidence_and_outcome(sample.labels, one) for one in comparison.probabilities(arm)]
        said, truth, weights = map(np.ravel, np.broadcast_arrays(*zip(*by_seed, strict=True), sample.weights[:, None]))
        places = said if comparison.task == MULTI_LABEL else stats.rankdata(said, "ordinal") / len(said)
        bins = np.ceil(places * count)
        means = np.array([np.average([said, truth], 1, weights * (bins == one)) for one in np.unique(bins)])
        panel.plot(arm.setup, *means.T, **look(number))
    ends = np.sort(panel.axes.dataLim.extents)[[0, -1]]
    panel.plot("calibrated", ends, ends, color=GREY, ls=":", zorder=1)
    return panel
