"""The README's picture: macro-F1 against the number of labels."""

import numpy as np
from matplotlib.figure import Figure

# For each of few_labels.py's columns: its name in the legend, and its style.
CURVES = {
    "Default": ("Our default", {"color": "#0072B2", "marker": "o"}),
    "Frozen MiniLM": ("Frozen MiniLM", {"color": "#009E73", "marker": "^"}),
    "Labels alone": ("Labels alone", {"color": "#777777", "marker": "s"}),
}
POINTS = {
    "With class names and unlabelled text": ("Ours without audiences", {"color": "black", "marker": "x"}),
    "`sample --typical` and MiniLM": (
        "Ours with typical labels and MiniLM",
        {"color": "#D55E00", "marker": "*", "s": 110},
    ),
}


def draw(panels, counts, path):
    """`panels` has each corpus's resampled scores by column. The points are for the second of the `counts`."""
    means = {key: np.mean([panel[key] for panel in panels.values()], axis=0) for key in [*CURVES, *POINTS]}
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for place, (title, panel) in enumerate(({"Mean of the seven": means} | panels).items(), start=1):
        axes = figure.add_subplot(2, 4, place)
        for key, (label, style) in CURVES.items():
            scores = np.array(panel[key])
            axes.plot(counts, scores[:, 0], label=label, markersize=5, **style)
            low, high = np.percentile(scores, [2.5, 97.5], axis=1)
            axes.fill_between(counts, low, high, color=style["color"], alpha=0.12, linewidth=0)
        for key, (label, style) in POINTS.items():
            axes.scatter(counts[1], panel[key][0], label=label, zorder=3, **style)
        axes.set_title(title, fontsize=11)
        axes.set_xscale("log")
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    figure.supxlabel("Labelled articles")
    figure.supylabel("Macro-F1, from text alone")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)
