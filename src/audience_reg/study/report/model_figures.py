"""Figures of what the models did: their training, their confidence and their article vectors."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from audience_reg.data.labels import MULTI_LABEL, REGRESSION
from audience_reg.study.report.canvas import GREY, INK, Panel, canvas, legend, look, plain, scatter
from audience_reg.study.report.classes import map_classes
from audience_reg.study.report.projections import overlap, robust_mds, robust_pca
from audience_reg.study.report.score_figures import short_name
from audience_reg.study.results import Arm, Results, mapped_positions
from audience_reg.study.scoring.metrics import confidence_and_outcome
from audience_reg.training.term_log import COLLAPSED

FEWEST_FOR_OVERLAP = 20  # articles of a class
CURVES = {
    "eval_macro_f1": ("Validation macro-F1", "Macro-F1"),
    "eval_r2": ("Validation R²", "R²"),
    "eval_loss": ("Validation loss", "Loss"),
    "prediction_loss": ("Loss on training labels", "Loss"),
    "teacher_loss": ("Loss on the teacher's labels", "Loss"),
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
        if key.startswith("user_") and all(np.ptp(line[:, 1]) < 1e-6 and line[0, 1] > COLLAPSED for *_, line in lines):
            continue  # fixed user vectors have no curve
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
    weights = comparison.samples[split].weights
    probabilities = [comparison.probabilities(arm) for arm in shown]
    pairs: list[tuple[np.ndarray, ...]]
    if comparison.task == REGRESSION:
        pairs = [(one.ravel(), np.tile(labels, len(one)), np.tile(weights, len(one))) for one in probabilities]
        figure = _against_truth("Predictions and targets", "Mean prediction", "Mean target", shown, pairs, len(labels))
        yield "calibration", Panel("confidence", figure, "Below the dotted line, a model predicts too much.")
        return
    several = comparison.task == MULTI_LABEL
    for source in sources:
        title = "Confidence" if source == "all" else f"Confidence on {source}"
        figure, axes = canvas(
            title, 1.2 + 0.5 * len(shown), f"Probability of the {'likeliest label' if several else 'chosen class'}"
        )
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

    pairs = []
    for one in probabilities:
        said, truth = np.array([confidence_and_outcome(labels, seed) for seed in one]).swapaxes(0, 1)
        pairs.append((said.ravel(), truth.ravel(), np.broadcast_to(weights[:, None], said.shape).ravel()))
    axes_names = ("Mean probability", "Share that apply") if several else ("Mean confidence", "Accuracy")
    figure = _against_truth("Calibration", *axes_names, shown, pairs, len(labels), evenly=several)
    yield "calibration", Panel("confidence", figure, "Below the dotted line, a model's scores are too high.")


def _against_truth(
    title: str, x: str, y: str, shown: Sequence[Arm], pairs: Sequence[tuple], articles: int, evenly: bool = False
) -> Figure:
    """What was said against what was so, in bins of equal count; or of equal width, where most scores are near 0."""
    figure, axes = canvas(title, 2.7, x, y)
    handles = {}
    ends = []
    count = int(np.clip(articles // 25, 1, 8))
    for number, (arm, (said, truth, stands_for)) in enumerate(zip(shown, pairs, strict=True)):
        order = np.argsort(said, kind="stable")
        bins = np.array_split(order, np.searchsorted(said[order], np.arange(1, count) / count) if evenly else count)
        means = np.array([np.average([said[part], truth[part]], 1, stands_for[part]) for part in bins if len(part)])
        (handles[arm.setup],) = axes.plot(*means.T, ms=5, lw=1.2, **look(number))
        ends += [means.min(), means.max()]
    (handles["calibrated"],) = axes.plot(*[[min(ends), max(ends)]] * 2, color=GREY, ls=":", zorder=1)
    axes.grid()
    legend(figure, list(handles.items()))
    return figure


def article_maps(comparison: Results, shown: Sequence[Arm]) -> Iterator[tuple[str, Panel]]:
    fold = comparison.splits[shown[0].split][0]
    classes, names = map_classes(comparison.corpus)
    labels = classes[fold.test[mapped_positions(len(fold.test))]]
    for arm in shown:
        vectors = next(iter(comparison.outcomes[arm].values()))[0].vectors
        if len(vectors) < 10 or not np.ptp(vectors, axis=0).any():
            continue
        scores, outliers = robust_pca(vectors)
        points = robust_mds(vectors)
        figure = scatter(f"{arm.setup}: robust MDS", points, labels, names, "Dimension")
        yield f"mds/{arm.setup}", Panel("mds", figure, _overlap(points, labels, outliers))
        figure = scatter(f"{arm.setup}: robust PCA", scores[:, :2], labels, names, "Component")
        yield f"pca/{arm.setup}", Panel("pca", figure, _overlap(scores, labels, outliers))


def _overlap(points: np.ndarray, labels: np.ndarray, outliers: np.ndarray) -> str:
    """It fits a Gaussian to each class, which a few points or one far outlier would decide."""
    classes, counts = np.unique(labels[~outliers], return_counts=True)
    counted = ~outliers & np.isin(labels, classes[counts >= FEWEST_FOR_OVERLAP])
    value = overlap(points[counted], labels[counted])
    if np.isnan(value):
        return "Too few articles in each class for an overlap."
    return f"Overlap {value:.3f}, without the outliers ({outliers.sum()})."
