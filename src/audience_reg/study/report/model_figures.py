"""Figures of what the models did: their training, their confidence and their article vectors."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from audience_reg.study.report.canvas import GREY, INK, Panel, canvas, legend, look, plain, scatter
from audience_reg.study.report.projections import overlap, robust_mds, robust_pca
from audience_reg.study.report.score_figures import short_name
from audience_reg.study.results import Arm, Results, mapped_positions
from audience_reg.training.term_log import COLLAPSED

CURVES = {
    "eval_macro_f1": ("Validation macro-F1", "Macro-F1"),
    "eval_loss": ("Validation loss", "Cross-entropy"),
    "prediction_loss": ("Loss on training labels", "Cross-entropy"),
    "teacher_loss": ("Loss on the teacher's labels", "Cross-entropy"),
    "article_user_loss": ("Article–user loss", "Cosine distance"),
    "user_user_loss": ("User–user loss", "Cosine distance"),
    "user_spread": ("Spread between audiences", "Cosine distance"),
}


def training_curves(comparison: Results, shown: Sequence[Arm]) -> Iterator[tuple[str, Panel]]:
    for key, (title, unit) in CURVES.items():
        lines = [
            (number, arm, np.array(points))
            for number, real in enumerate(shown)
            for arm in (real, real._replace(control="shuffled"))
            for folds in list(comparison.outcomes.get(arm, {}).values())[:3]
            if (points := [(entry["epoch"], entry[key]) for entry in folds[0].history if {key, "epoch"} <= set(entry)])
        ]
        if not lines:
            continue
        figure, axes = canvas(title, 2.5, "Epoch", unit)
        handles = {}
        for number, arm, line in lines:
            style = look(number, arm.control)
            every = max(len(line) // 5, 1)
            (handles[short_name(arm)],) = axes.plot(*line.T, lw=1.1, ms=4, markevery=every, alpha=0.85, **style)
        if key == "user_spread":
            handles["collapsed below"] = axes.axhline(COLLAPSED, color=INK, lw=1, ls=":")
            axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid()
        legend(figure, list(handles.items()))
        yield f"training/{key}", Panel("training", figure)


def collapses(comparison: Results) -> dict[str, str]:
    """For each arm whose user vectors ended up all alike, in how many of its runs."""
    found = {}
    for arm, seeds in comparison.outcomes.items():
        histories = [run.history for folds in seeds.values() for run in folds]
        spreads = [[entry["user_spread"] for entry in history if "user_spread" in entry] for history in histories]
        if count := sum(values[-1] < COLLAPSED for values in spreads if values):
            found[comparison.name(arm)] = f"{count} of {len(histories)} runs"
    return found


def confidences(comparison: Results, shown: Sequence[Arm], sources: Sequence[str]) -> Iterator[tuple[str, Panel]]:
    split = shown[0].split
    labels = comparison.labels[split]
    probabilities = [comparison.probabilities(arm) for arm in shown]
    for source in sources:
        title = "Confidence" if source == "all" else f"Confidence on {source}"
        figure, axes = canvas(title, 1.2 + 0.5 * len(shown), "Probability of the chosen class")
        for number, one in enumerate(probabilities):
            values = one[:, comparison.sources[split][source]].max(axis=2).ravel()
            if values.std() > 1e-6:
                some = np.quantile(values, np.linspace(0, 1, min(len(values), 2000)))
                parts = axes.violinplot([some], [number], orientation="horizontal", widths=0.85, showextrema=False)
                parts["bodies"][0].set(facecolor=look(number)["color"], alpha=0.55)  # type: ignore[index]
            axes.plot([values.min(), values.mean(), values.max()], [number] * 3, "|-", color=INK, lw=0.8, ms=10)
        axes.set_yticks(range(len(shown)), [plain(arm.setup.replace("+", " +"), 13, 3) for arm in shown])
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.grid(axis="x")
        yield f"confidence/{source}", Panel("confidence", figure, "Ticks mark the least, the mean and the most.")

    figure, axes = canvas("Calibration", 2.7, "Mean confidence", "Accuracy")
    handles = {}
    for number, (arm, one) in enumerate(zip(shown, probabilities, strict=True)):
        confidence, right = one.max(axis=2).ravel(), (one.argmax(axis=2) == labels).ravel()
        bins = np.array_split(np.argsort(confidence, kind="stable"), np.clip(len(labels) // 25, 1, 8))
        means = np.array([(confidence[part].mean(), right[part].mean()) for part in bins])
        (handles[arm.setup],) = axes.plot(*means.T, ms=5, lw=1.2, **look(number))
    chance = 1 / probabilities[0].shape[2]
    (handles["calibrated"],) = axes.plot([chance, 1], [chance, 1], color=GREY, ls=":", zorder=1)
    axes.grid()
    legend(figure, list(handles.items()))
    yield "calibration", Panel("confidence", figure, "Below the dotted line, a model is surer than it should be.")


def article_maps(comparison: Results, shown: Sequence[Arm]) -> Iterator[tuple[str, Panel]]:
    fold = comparison.splits[shown[0].split][0]
    labels = comparison.corpus.labels()[fold.test[mapped_positions(len(fold.test))]]
    names = comparison.corpus.label_names
    for arm in shown:
        vectors = next(iter(comparison.outcomes[arm].values()))[0].vectors
        if len(vectors) < 10 or not np.ptp(vectors, axis=0).any():
            continue
        points = robust_mds(vectors)
        figure = scatter(f"{arm.setup}: robust MDS", points, labels, names, "Dimension")
        yield f"mds/{arm.setup}", Panel("mds", figure, _overlap(points, labels))
        points, outliers = robust_pca(vectors)
        figure = scatter(f"{arm.setup}: robust PCA", points[:, :2], labels, names, "Component")
        caption = _overlap(points[~outliers], labels[~outliers])
        caption += f" Measured in three components, without the outliers ({outliers.sum()})."
        yield f"pca/{arm.setup}", Panel("pca", figure, caption)


def _overlap(points: np.ndarray, labels: np.ndarray) -> str:
    value = overlap(points, labels)
    return "Too few articles in each class for an overlap." if np.isnan(value) else f"Overlap {value:.3f}."
