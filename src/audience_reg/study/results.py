"""What a comparison found, as plain data: `compare` makes it, and `report` draws it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import can_learn, task_of
from audience_reg.study.scoring.metrics import MAIN_METRIC
from audience_reg.study.scoring.test_set import Interval, TestSet
from audience_reg.study.setups import VARIANTS, Run, get_setup

WORDS = {
    "helps": "helps",
    "helps-without-audience": "helps, but not because of who shared",
    "inconclusive": "the data could not tell",
    "no-effect": "no useful gain",
    "hurts": "hurts",
}
NAMED_LABELS = 3
KEPT_VECTORS = 500  # enough for a map


@dataclass(frozen=True)
class StoredRun:
    """What is kept of a run. It holds no weights and nothing of users."""

    probabilities: np.ndarray  # (test articles, classes)
    vectors: np.ndarray  # of the test articles at `mapped_positions`; empty if the model has none
    history: list[dict[str, Any]]
    details: dict[str, Any]
    seconds: float


def mapped_positions(test_size: int) -> np.ndarray:
    """The places in a test set whose vectors are kept: the same for every run."""
    return np.unique(np.linspace(0, test_size - 1, min(test_size, KEPT_VECTORS)).round().astype(np.int64))


def public_name(source: Any) -> str:
    """A file or folder on this machine goes by its last part: results get passed on, and paths name people."""
    path = Path(source)
    local = path.is_absolute() or str(source).startswith((".", "~")) or len(path.parts) > 2
    return path.resolve().name if local else str(source)


def model_names(runs: Sequence[Run]) -> dict[str, str]:
    """Each model's public name, with a number where two folders have the same."""
    names: dict[str, str] = {}
    for number, model in enumerate(dict.fromkeys(str(run.model) for run in runs), 1):
        name = public_name(model)
        names[model] = f"{name} ({number})" if name in names.values() else name
    return names


class Arm(NamedTuple):
    """What the runs that are averaged together have in common. A choice that has no effect on them is "none"."""

    setup: str
    control: str
    model: str
    split: str
    label_fraction: float
    selection: str
    post_selection: str
    graph_method: str
    relation: str
    labels: int | str = "all"

    @classmethod
    def of(cls, run: Run, split: str, models: Mapping[str, str] | None = None) -> "Arm":
        setup = get_setup(run.setup)
        variants = {name: getattr(run, name) if name in run.variants else "none" for name in VARIANTS}
        model = "none" if setup.own_model else (models or model_names([run]))[str(run.model)]
        return cls(
            run.setup, run.control, model, split, float(run.label_fraction), **variants, labels=run.labels or "all"
        )


def points(interval: Interval) -> str:
    """A difference in percentage points, with its interval."""
    estimate, low, high = (f"{round(100 * value, 1) + 0:+.1f}".replace("-", "−") for value in interval)
    return f"{estimate} ({low} to {high})"


class Finding(NamedTuple):
    """What became of one setup in one condition."""

    arm: Arm
    differences: dict[str, Interval]  # against "base", and against its controls and rival where they were run
    verdict: str
    too_small: bool  # whether more labels might change the verdict
    explanation: str
    labels_needed: int | None = None  # about how many labelled articles would settle it


@dataclass(repr=False, eq=False)
class Outcomes:
    """Finished runs on a corpus."""

    corpus: Corpus
    splits: dict[str, list[Split]]
    runs: Sequence[Run]
    outcomes: dict[Arm, dict[int, list[StoredRun]]]  # by arm, then seed, then fold
    samples: dict[str, TestSet]  # by split

    def __post_init__(self) -> None:
        self.arms = list(self.outcomes)
        self.task = task_of(self.corpus.labels())
        self.is_withheld = any(sample.weighting.is_withheld for sample in self.samples.values())
        self.rare_labels = _rare_labels(self.samples)
        self.metric = "average_precision" if self.rare_labels else MAIN_METRIC[self.task]  # verdicts go by it
        self.rows = {name: np.concatenate([fold.test for fold in folds]) for name, folds in self.splits.items()}
        self.labels = {name: self.corpus.labels()[rows] for name, rows in self.rows.items()}
        self.sources = {name: _sources(self.corpus, rows) for name, rows in self.rows.items()}

    @property
    def remarks(self) -> list[str]:
        """What to know of how the verdicts were reached, a line each."""
        lines = [line for sample in self.samples.values() for line in sample.weighting.note.splitlines()]
        if self.rare_labels and not self.is_withheld:
            named = ", ".join(self.rare_labels[:NAMED_LABELS]) + (", …" if self.rare_labels[NAMED_LABELS:] else "")
            lines.insert(0, f"A class is rare ({named}), so setups are judged by their ranking: by average precision.")
        return list(dict.fromkeys(lines))

    def probabilities(self, arm: Arm, seeds: Sequence[int] | None = None) -> np.ndarray:
        """(seeds, test articles, classes), the articles in the order of `rows[arm.split]`."""
        runs = self.outcomes[arm]
        return np.stack([np.concatenate([run.probabilities for run in runs[seed]]) for seed in seeds or runs])

    def name(self, arm: Arm, omit: Sequence[str] = ()) -> str:
        """An arm in words, with only those of its conditions that vary in this comparison."""
        words = {
            "control": arm.control,
            "model": Path(arm.model).name,
            "split": f"{arm.split} split",
            "label_fraction": f"{100 * arm.label_fraction:g}% of labels",
            "labels": f"{arm.labels} labels",
            "selection": f"{arm.selection} users",
            "post_selection": f"{arm.post_selection} posts",
            "graph_method": arm.graph_method,
            "relation": arm.relation,
        }
        parts = [] if "setup" in omit else [arm.setup]
        for name, text in words.items():
            varies = name == "control" or len({getattr(one, name) for one in self.arms} - {"none"}) > 1
            if varies and getattr(arm, name) != "none" and name not in omit:
                parts.append(text)
        return ", ".join(parts)


def _rare_labels(samples: Mapping[str, TestSet]) -> list[str]:
    """None where some test set has one class only, and so nothing to rank."""
    if not all(can_learn(sample.labels) for sample in samples.values()):
        return []
    rare = [name for sample in samples.values() for name in compress(sample.label_names, sample.rare)]
    return list(dict.fromkeys(rare))


def _sources(corpus: Corpus, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The places of each source's articles among `rows`; "all" is everything."""
    names = corpus.table("articles")["source"].take(rows).to_pandas().replace("all", "all (source)")
    return {"all": np.arange(len(rows)), **dict(sorted(names.groupby(names).indices.items()))}


@dataclass(repr=False, eq=False)
class Results(Outcomes):
    """The same, with every statistic that the report shows."""

    scores: dict[tuple[Arm, str, str], Interval]  # by arm, metric and source
    shown_sources: dict[str, list[str]]  # by split: "all", then the largest
    findings: list[Finding]
    headlines: list[Finding]
    tests: dict[tuple[Arm, str], list[dict[str, float]]]  # the papers' tests by arm and opponent, for each seed
    levels: dict[str, float]  # of the intervals against "base" and against "shuffled"
    cautions: list[str]

    def has(self, split: str, metric: str) -> bool:
        """Whether the metric is defined on this split's test articles."""
        return any((arm, metric, "all") in self.scores for arm in self.arms if arm.split == split)
