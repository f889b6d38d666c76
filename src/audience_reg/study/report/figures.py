"""Figures of scores, training and confidence. Each is one narrow panel, so that it reads on a phone too."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from scipy import stats

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled
from audience_reg.losses import COLLAPSED
from audience_reg.study.results import Arm
from audience_reg.study.scoring.metrics import NAMES, confidence_and_outcome, in_prose
from audience_reg.study.scoring.test_set import Interval
from audience_reg.study.setups import VARIANTS
from audience_reg.study.verdicts import Verdicts

# Okabe and Ito's colours, without the yellow that is lost on white. Shape always says the same as colour.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "o^sDvPX*"
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "svg.fonttype": "none",  # the browser's fonts know every script
    "svg.hashsalt": "audience-reg",
}
AMOUNTS = ("labels", "label_fraction", "split")  # the conditions that set the number of labels
SETTING = ("model", *AMOUNTS)  # those that are no variant of a setup
LABEL_CURVES = ("macro_f1", "micro_f1", "accuracy", "average_precision", "auc", "r2", "pearson")
TRAINING_CURVES = {
    "eval_macro_f1": "Validation macro-F1",
    "eval_r2": "Validation R²",
    "eval_loss": "Validation loss",
    "prediction_loss": "Loss on training labels",
    "teacher_loss": "Loss on the teacher's labels",
    "article_user_loss": "Article–user loss",
    "user_user_loss": "User–user loss",
    "user_spread": "Spread between audiences",
}
CALIBRATION_AXES = {
    SINGLE_LABEL: ("Mean confidence", "Accuracy"),
    MULTI_LABEL: ("Mean probability", "Share that apply"),
    REGRESSION: ("Mean prediction", "Mean target"),
}


class Panel:
    """A figure with one pair of axes. Its name begins with its section of the report, as in "training/eval_loss"."""

    def __init__(self, name: str, title: str, x: str, y: str = "", caption: str = "") -> None:
        self.name = name
        self.title = title
        self.caption = caption
        self.figure = Figure((4, 3), layout="constrained")
        self.figure.suptitle(plain(title), x=0.01, ha="left", fontsize=10, fontweight="bold")
        self.axes = self.figure.add_subplot(xlabel=x, ylabel=y)
        self.keys: dict[str, Artist] = {}  # for the legend

    def plot(self, key: str, *data: Any, **style: Any) -> None:
        [self.keys[plain(key, 36)]] = self.axes.plot(*data, **style)

    def add_legend(self) -> None:
        """Below the axes. The figure grows by as much."""
        if keys := self.keys:
            columns = 2 if max(map(len, keys)) <= 19 else 1
            legend = self.figure.legend(keys.values(), keys, loc="outside lower left", ncols=columns)
            self.figure.set_figheight(3 + legend.get_window_extent().height / self.figure.dpi)

    @property
    def uri(self) -> str:
        image = io.BytesIO()
        self.figure.savefig(image, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


@contextmanager
def styled() -> Iterator[None]:
    """Panels are drawn and saved under this."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def plain(text: str, width: int = 40, lines: int = 2) -> str:
    """Text that fits, and that matplotlib does not read as a formula."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if max(text, default="") >= "\u2e80":  # East Asian characters are twice as wide
        width = width * 3 // 5
    return textwrap.fill(text, width, max_lines=lines, placeholder="…").replace("$", r"\$")


def looks() -> Iterator[dict[str, str]]:
    for colour, marker in zip(cycle(COLOURS), cycle(MARKERS)):
        yield {"color": colour, "marker": marker}


def _bar_chart(name: str, title: str, axis: str, groups: dict[str, dict[str, Interval]], caption: str = "") -> Panel:
    """Under each heading some named bars, in points, with their intervals."""
    panel = Panel(name, title, axis, caption=caption)
    axes = panel.axes
    ticks = {}
    y = 0.0
    for heading, members in groups.items():
        text = plain(heading, 28, 4)
        axes.text(0, y, text, backgroundcolor="white", transform=axes.get_yaxis_transform(), va="top")
        y += 1.6 + 0.7 * text.count("\n")
        for (member, interval), colour in zip(members.items(), cycle(COLOURS)):
            estimate, *ends = np.multiply(100, interval)
            axes.barh(y, estimate, color=colour, alpha=0.6)
            low, high = np.clip(ends, estimate - 200, estimate + 200)  # R² has no floor
            axes.hlines(y, low, high, "black")
            ticks[y] = plain(f"{member}: {estimate:z.1f}", 18)
            y += 1.2
    axes.axvline(color="grey", zorder=1)
    axes.set(yticks=list(ticks), yticklabels=ticks.values(), ylim=(y, -0.3), frame_on=False)
    axes.grid(False, axis="y")
    panel.figure.set_figheight(0.9 + 0.27 * y)
    return panel


def differences(comparison: Verdicts) -> Iterator[Panel]:
    """Those behind the verdicts, for each setup in each condition."""
    groups = {
        comparison.name(one.arm): {f"against {other}": gap for other, gap in one.differences.items()}
        for one in comparison.findings
    }
    if groups:
        title = f"Gain in {in_prose(comparison.metric)}, with its interval"
        caption = "An interval that crosses 0 shows no gain. It rules out a useful one only if it also ends below 5."
        yield _bar_chart("differences", title, "Points gained", groups, caption)


def _alike(comparison: Verdicts, arm: Arm, but_for: Sequence[str]) -> list[Arm]:
    """The arms that differ from this one in no other conditions than these."""
    own = {name: getattr(arm, name) for name in but_for}
    return [one for one in comparison.arms if one._replace(**own) == arm]


def bars(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    """Each audience setup beside its controls, and beside its other choices of users, posts and graph."""
    metrics = {comparison.metric: NAMES[comparison.metric]}
    names = comparison.corpus.label_names
    if len(names) == 2:
        metrics |= {f"f1_{name}": f"F1 of {name}" for name in names}
    for (section, varied), metric in product({"shuffling": ["control"], "selection": VARIANTS}.items(), metrics):
        if metric not in comparison.measured(shown[0]):
            continue
        same = set(Arm._fields).difference(varied)
        groups = {}
        for arm in shown:
            if len(alike := _alike(comparison, arm, varied)) > 1 or arm.setup == "base":
                usual = "no audience" if arm.setup == "base" else "own audience"
                groups[arm.setup] = {
                    comparison.name(one, same) or usual: comparison.estimate(one, metric=metric) for one in alike
                }
        if groups.keys() - {"base"}:
            yield _bar_chart(f"{section}/{metric}", metrics[metric], "Score in %", groups)


def _lines(shown: Sequence[Arm]) -> Iterator[tuple[Arm, str, dict[str, Any]]]:
    """Each arm and its shuffled control, with the name and the look of its line."""
    for arm, look in zip(shown, looks(), strict=False):
        yield arm, arm.setup, look
        yield arm._replace(control="shuffled"), f"{arm.setup}, shuffled", look | {"ls": "--", "mfc": "white"}


def label_curves(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    """Scores against the number of labels, by the condition that varies it."""
    labelled = is_labelled(comparison.corpus.labels())
    counts: dict[Arm, Any] = {}
    for arm in comparison.arms:
        in_split = labelled[comparison.splits[arm.split][0].train].sum()
        counts[arm] = round(arm.label_fraction * in_split) if arm.labels == "all" else arm.labels
    condition = min(AMOUNTS, key=lambda name: name not in comparison.varied)
    ticks = sorted(counts[arm] for arm in _alike(comparison, shown[0], [condition]))
    if ticks[-1] <= ticks[0] * (1.5 if condition == "split" else 1):
        return
    for metric in LABEL_CURVES:
        if all(metric in comparison.measured(arm) for arm in counts):
            panel = Panel(f"labels/{metric}", NAMES[metric], "Labels to train on", "Score in %")
            for arm, key, style in _lines(shown):
                if along := sorted(_alike(comparison, arm, [condition]), key=counts.__getitem__):
                    xs = [counts[one] for one in along]
                    estimate, *ends = 100 * np.transpose([comparison.estimate(one, metric=metric) for one in along])
                    panel.plot(key, xs, estimate, **style)
                    panel.axes.fill_between(xs, *ends, color=style["color"], alpha=0.06, lw=0)
            panel.axes.set(xscale="log", xticks=ticks, xticklabels=ticks)
            panel.axes.minorticks_off()
            yield panel


def training_curves(comparison: Verdicts, shown: Sequence[Arm]) -> Iterator[Panel]:
    for logged, title in TRAINING_CURVES.items():
        lines = [
            (key, style, np.transpose(points))
            for arm, key, style in _lines(shown)
            for first, *_ in list(comparison.outcomes.get(arm, {}).values())[:3]
            if (points := [(one["epoch"], one[logged]) for one in first.history if logged in one])
        ]
        # Fixed user vectors have no curve.
        if all(logged.startswith("user_") and np.ptp(ys) < 1e-6 and ys[0] > COLLAPSED for *_, (_, ys) in lines):
            continue
        panel = Panel(f"training/{logged}", title, "Epoch")
        for key, style, line in lines:
            panel.plot(key, *line, markevery=0.2, **style)
        if logged == "user_spread":
            panel.keys["collapsed below"] = panel.axes.axhline(COLLAPSED, color="black", ls=":")
        yield panel


def confidences(comparison: Verdicts, shown: Sequence[Arm], source: str) -> Panel:
    title = "Confidence" if source == "all" else f"Confidence on {source}"
    caption = "Ticks mark the least, the mean and the most."
    panel = Panel(f"confidence/{source}", title, "Probability of the likeliest label", caption=caption)
    values = [comparison.probabilities(arm, source).max(axis=2) for arm in shown]
    some = [np.quantile(own, np.linspace(0, 1, 1000)) for own in values]
    places = -np.arange(len(shown))
    panel.axes.violinplot(some, places, orientation="horizontal", widths=0.85, showmeans=True)
    panel.axes.set_yticks(places, [plain(arm.setup, 13) for arm in shown])
    return panel


def calibration(comparison: Verdicts, shown: Sequence[Arm]) -> Panel:
    """What was said against what was so, in bins of equal count; or of equal width, where most scores are near 0."""
    caption = "Below the dotted line, a model predicts too much."
    panel = Panel("calibration", "Calibration", *CALIBRATION_AXES[comparison.task], caption)
    sample = comparison.samples[shown[0].split]
    count = np.clip(len(sample.labels) // 25, 1, 8)
    for arm, look in zip(shown, looks(), strict=False):
        by_seed = [confidence_and_outcome(sample.labels, one) for one in comparison.probabilities(arm)]
        said, truth, weights = map(np.ravel, np.broadcast_arrays(*zip(*by_seed, strict=True), sample.weights[:, None]))
        places = said if comparison.task == MULTI_LABEL else stats.rankdata(said, "ordinal") / len(said)
        bins = np.ceil(places * count)
        means = [np.average([said, truth], 1, weights * (bins == one)) for one in np.unique(bins)]
        panel.plot(arm.setup, *np.transpose(means), **look)
    panel.axes.axline((said[0], said[0]), slope=1, color="grey", ls=":")
    return panel
