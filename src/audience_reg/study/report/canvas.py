"""What all figures share. Each is one narrow panel, so that it reads on a phone and tiles on a desktop."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure

# Okabe and Ito's colours, without the yellow that is lost on white. Shape always says the same as colour.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["o", "^", "s", "D", "v", "P", "X", "*"]
GREY, INK = "#767676", "#1c2430"
WIDTH = 4.0  # inches
STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "lines.linewidth": 1.2,
    "lines.markersize": 5,
    "text.color": INK,
    "svg.fonttype": "none",  # the browser's fonts know every script
    "svg.hashsalt": "audience-reg",
}


class Panel:
    """A figure with one pair of axes. Its name begins with its section of the report, as in "training/eval_loss"."""

    def __init__(self, name: str, title: str, x: str, y: str = "", height: float = 2.7, caption: str = "") -> None:
        self.name = name
        self.title = title
        self.caption = caption
        self.figure = Figure(figsize=(WIDTH, height), layout="constrained")
        self.figure.suptitle(plain(title), x=0.01, ha="left", fontsize=10, fontweight="bold")
        self.axes = self.figure.add_subplot(xlabel=x, ylabel=y)
        self.keys: dict[str, Artist] = {}  # for the legend

    def plot(self, key: str, *data: Any, **style: Any) -> None:
        [self.keys[plain(key, 36)]] = self.axes.plot(*data, **style)

    def add_legend(self) -> None:
        """Below the axes. The figure grows by as much."""
        if self.keys:
            columns = 2 if max(map(len, self.keys)) <= 19 else 1
            legend = self.figure.legend(self.keys.values(), self.keys, loc="outside lower left", ncols=columns)
            self.figure.set_figheight(self.figure.get_figheight() + legend.get_window_extent().height / self.figure.dpi)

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
    if max(text, default="") >= "\u2e80":  # East Asian characters are twice as wide
        width = width * 3 // 5
    return textwrap.fill(text, width, max_lines=lines, placeholder="…").replace("$", r"\$")


def look(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}
