"""Figures of scores and their intervals."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from audience_reg.data.labels import is_labelled
from audience_reg.study.report.canvas import COLOURS, GREY, INK, Panel, canvas, legend, look, plain
from audience_reg.study.results import Arm, Finding, Results
from audience_reg.study.scoring.metrics import NAMES, in_prose
from audience_reg.study.setups import VARIANTS, get_setup

CURVES = ("macro_f1", "micro_f1", "accuracy", "average_precision", "auc", "r2", "pearson")


def differences(comparison: Results) -> Iterator[tuple[str, Panel]]:
    """The differences that decided each verdict, then every condition of each setup that has several."""
    if not comparison.findings:
        return
    rows = [(comparison.name(one.arm), one) for one in comparison.headlines]
    figure = _forest(comparison, f"Gain in {in_prose(comparison.metric)}, with its interval", rows)
    yield (
        "differences",
        Panel(
            "verdicts",
            figure,
            "An interval that crosses 0 shows no gain. It rules out a useful one only if it also ends below 5.",
        ),
    )
    for setup in [one.arm.setup for one in comparison.headlines]:
        rows = [(comparison.name(one.arm, ["setup"]), one) for one in comparison.findings if one.arm.setup == setup]
        if len(rows) > 1:
            yield f"differences/{setup}", Panel("conditions", _forest(comparison, f"Gain of {setup}", rows))


def _forest(comparison: Results, title: str, rows: list[tuple[str, Finding]]) -> Figure:
    figure, axes = canvas(title, x="Points gained (right of 0 is better)")
    opponents = list(dict.fromkeys(name for one in comparison.findings for name in one.differences))
    y = 0.0
    handles = {}
    for heading, finding in rows:
        y += _heading(axes, y, heading)
        for against, gap in finding.differences.items():
            y += 1
            style = look(opponents.index(against))
            axes.plot([100 * gap.low, 100 * gap.high], [y, y], color=style["color"], lw=2, solid_capstyle="butt")
            (handles[f"against {against}"],) = axes.plot(100 * gap.estimate, y, ms=6, **style)
        y += 1.6
    axes.axvline(0, color=INK, lw=1, zorder=1)
    ends = [abs(end) for one in comparison.findings for gap in one.differences.values() for end in gap]
    reach = 108 * max([0.01, *(end for end in ends if end < 1)])  # an unbounded interval runs off the edge
    axes.set(ylim=(y - 0.8, -0.7), xlim=(-reach, reach), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    figure.set_figheight(1.0 + 0.2 * y)
    legend(figure, list(handles.items()))
    return figure


def bars(comparison: Results, shown: Sequence[Arm]) -> Iterator[tuple[str, Panel]]:
    """Each audience setup beside its controls, and beside its other choices of users, posts and graph."""
    arms = [arm for arm in shown if get_setup(arm.setup).uses_audience]
    if not arms:
        return
    base = [("base", [("no audience", arm)]) for arm in shown if arm.setup == "base"]
    others = [name for name in Arm._fields if name not in ("control", *VARIANTS)]
    conditions = ("setup", "model", "split", "label_fraction", "labels")
    shuffling = []
    selection = []
    for arm in arms:
        kin = [one for one in comparison.arms if all(getattr(one, name) == getattr(arm, name) for name in others)]
        controls = [(one.control, one) for one in kin if one[2:] == arm[2:] and one != arm]
        variants = [(comparison.name(one, omit=conditions), one) for one in kin if one.control == "none"]
        shuffling += [(arm.setup, [("own audience", arm), *controls])] * bool(controls)
        selection += [(arm.setup, variants)] * (len(variants) > 1)
    metrics = {comparison.metric: NAMES[comparison.metric]}
    names = comparison.corpus.label_names
    if len(names) == 2:
        metrics |= {f"f1_{name}": f"F1 of {name}" for name in names if comparison.has(arms[0].split, f"f1_{name}")}
    for section, groups in {"shuffling": shuffling, "selection": selection}.items():
        for metric, title in metrics.items() if groups else ():
            yield f"{section}/{metric}", Panel(section, _bars(comparison, base + groups, metric, title))


def _bars(comparison: Results, groups: list[tuple[str, list[tuple[str, Arm]]]], metric: str, title: str) -> Figure:
    ticks: dict[float, str] = {}
    step = 1.5 if any(len(name) > 15 for _, members in groups for name, _ in members) else 1.0
    rows = sum(step * len(members) + 1.2 for _, members in groups)
    figure, axes = canvas(title, 0.95 + 0.22 * rows, "Score in %, with 95% interval")
    y = least = 0.0
    for setup, members in groups:
        _heading(axes, y, setup)
        for number, (name, arm) in enumerate(members):
            y += step
            estimate, low, high = (100 * value for value in comparison.scores[arm, metric, "all"])
            least, low = min(least, estimate - 5), max(low, estimate - 200)  # R² has no floor
            colour = GREY if setup == "base" else COLOURS[number % 6]
            axes.barh(y, estimate, height=0.78, color=colour, alpha=0.6)
            axes.plot([low, high], [y, y], color=INK, lw=1.3)
            axes.text(102, y, f"{estimate:.1f}", va="center", fontsize=9.5)
            ticks[y] = plain(name, 15 if step == 1 else 21)
        y += 1.2
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=9.5)
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(least if metric == "r2" else 0, 100), ylim=(y - 0.5, -0.7))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure


def label_curves(comparison: Results, shown: Sequence[Arm]) -> Iterator[tuple[str, Panel]]:
    """Scores against the share of labels: over counts or fractions, or else over splits that train on more and more."""
    labelled = is_labelled(comparison.corpus.labels())
    sizes = {name: 100 * labelled[folds[0].train].sum() / labelled.sum() for name, folds in comparison.splits.items()}
    fractions = sorted({arm.label_fraction for arm in comparison.arms})
    steps: list[tuple[float, dict[str, object]]]
    if len(counts := sorted({arm.labels for arm in comparison.arms if isinstance(arm.labels, int)})) > 1:
        steps = [(one, {"labels": one}) for one in counts]
        axis = "Labels kept"
    elif len(fractions) > 1:
        steps = [(100 * one, {"label_fraction": one}) for one in fractions]
        axis = "Training labels kept (%)"
    elif max(sizes.values()) > 1.5 * min(sizes.values()):
        steps = [(sizes[name], {"split": name}) for name in sorted(sizes, key=sizes.__getitem__)]
        axis = "Share of labels in training (%)"
    else:
        return
    lines = list(enumerate(shown))
    lines += [(number, arm._replace(control="shuffled")) for number, arm in enumerate(shown)]
    for metric in CURVES:
        if not all(comparison.has(split, metric) for split in comparison.splits):
            continue
        figure, axes = canvas(NAMES[metric], 3.0, axis, "Score in %")
        handles = {}
        for number, arm in lines:
            along = [(x, one) for x, change in steps if (one := arm._replace(**change)) in comparison.outcomes]  # type: ignore[arg-type]
            if not along:
                continue
            xs = [x for x, _ in along]
            estimate, low, high = 100 * np.array([comparison.scores[one, metric, "all"] for _, one in along]).T
            style = look(number, arm.control)
            (handles[short_name(arm)],) = axes.plot(xs, estimate, ms=5, **style)
            if arm.control == "none":
                axes.fill_between(xs, low, high, color=style["color"], alpha=0.09, lw=0)
        if steps[-1][0] > 10 * steps[0][0]:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks([x for x, _ in steps], [f"{x:.2g}" if x < 10 else f"{x:.0f}" for x, _ in steps])
        axes.grid()
        legend(figure, list(handles.items()))
        yield f"labels/{metric}", Panel("labels", figure)


def short_name(arm: Arm) -> str:
    return arm.setup if arm.control == "none" else f"{arm.setup}, {arm.control}"


def _heading(axes: Axes, y: float, text: str) -> float:
    """Write across the rows; returns how many rows it takes beyond the first."""
    box = {"facecolor": "white", "lw": 0, "pad": 1}
    text = plain(text, 48, 3)
    extra = 0.8 * text.count("\n")
    axes.text(0, y + extra / 2, text, transform=axes.get_yaxis_transform(), va="center", size=9.5, bbox=box)
    return extra
