"""What all figures share. Each is one narrow panel, so that it reads on a phone and tiles on a desktop."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, without the yellow that is lost on white. Shape always says the same as colour.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["o", "^", "s", "D", "v", "P", "X", "*"]
GREY, INK = "#767676", "#1c2430"
WIDTH = 4.0  # inches
STYLE = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "text.color": INK,
    "svg.fonttype": "none",  # the browser's fonts know every script
    "svg.hashsalt": "audience-reg",
}


@dataclass(frozen=True)
class Panel:
    """A figure, the section of the report that it belongs to, and a line that says what it shows."""

    section: str
    figure: Figure
    caption: str = ""

    @property
    def title(self) -> str:
        return self.figure.get_suptitle().replace("\n", " ").replace(r"\$", "$")

    @property
    def uri(self) -> str:
        image = io.BytesIO()
        with styled():
            self.figure.savefig(image, format="svg", dpi=200, metadata=dict.fromkeys(["Date", "Creator", "Type"]))
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def plain(text: str, width: int = 40, lines: int = 2) -> str:
    """Text that fits, and that matplotlib does not read as a formula."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if any(character >= "\u2e80" for character in text):  # East Asian characters are twice as wide
        width = width * 3 // 5
    parts = textwrap.wrap(text, width)
    return ("\n".join(parts[:lines]) + "…" * (len(parts) > lines)).replace("$", r"\$")


def canvas(title: str, height: float = 2.9, x: str = "", y: str = "") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(plain(title), x=0.01, ha="left", fontsize=10, fontweight="bold")
    axes = figure.add_subplot()
    axes.set(xlabel=plain(x), ylabel=plain(y, 30))
    return figure, axes


def legend(figure: Figure, entries: Sequence[tuple[str, Any]], **options: Any) -> None:
    """Put a legend below the axes, and make the figure taller by as much."""
    names = [plain(name, 36) for name, _ in entries]
    columns = 2 if max(map(len, names)) <= 19 else 1
    rows = -(-sum(name.count("\n") + 1 for name in names) // columns)
    figure.set_figheight(figure.get_figheight() + 0.21 * rows + 0.1)
    handles = [handle for _, handle in entries]
    figure.legend(handles, names, loc="outside lower left", ncols=columns, columnspacing=1, fontsize=9.5, **options)


def look(number: int, control: str = "none") -> dict[str, Any]:
    """A colour and a marker. A control looks like its setup, but dashed and hollow."""
    style = {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}
    return style if control == "none" else style | {"ls": "--", "mfc": "white"}


def scatter(title: str, points: np.ndarray, classes: np.ndarray, names: Sequence[str], axis: str) -> Figure:
    """A map of (n, 2) points. Beyond seven classes the rarest are grey, since more colours cannot be told apart."""
    figure, axes = canvas(title, 3.1, f"{axis} 1", f"{axis} 2")
    counts = np.bincount(classes, minlength=len(names))
    common = sorted(np.argsort(-counts, kind="stable")[: len(COLOURS)])
    kinds = [(names[c], classes == c, look(i)) for i, c in enumerate(common)]
    kinds.append(("other classes", ~np.isin(classes, common), {"color": GREY, "marker": "."}))
    size = 4.5 if len(points) < 300 else 3.2
    handles = {}
    for layer in range(4):  # in turns, so that no class buries the others
        for name, chosen, style in kinds:
            if chosen.any():
                part = points[chosen][layer::4].T
                (handles[f"{name} ({chosen.sum():,})"],) = axes.plot(
                    *part, ls="", ms=size, mew=0, alpha=0.7, rasterized=True, **style
                )
    axes.set(xticks=[], yticks=[])
    legend(figure, list(handles.items()), markerscale=7 / size, handletextpad=0.1)
    return figure
