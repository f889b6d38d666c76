"""The finished runs of a comparison, and every score and interval that they give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import can_learn
from audience_reg.errors import InputError
from audience_reg.study.rows import tested_rows
from audience_reg.study.scoring.metrics import MAIN_METRIC, score
from audience_reg.study.scoring.significance import Scores, classical_tests, interval, measure
from audience_reg.study.scoring.test_set import NO_GAIN, UNKNOWN, Interval, TestSet
from audience_reg.study.setups import VARIANTS, Run, Setup, get_setup, require_choice
from audience_reg.training.hub.files import public_name

CONTROLS = ("shuffled", "recomposed")
LEVEL = 0.95
KEPT_VECTORS = 500  # enough for a map
IN_WORDS = {  # the conditions whose value is not enough
    "split": "{} split",
    "label_fraction": "{:g}% of labels",
    "labels": "{} labels",
    "selection": "{} users",
    "post_selection": "{} posts",
}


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
    return np.linspace(0, test_size - 1, min(test_size, KEPT_VECTORS)).round().astype(np.int64)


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
    def of(cls, run: Run, split: str, models: Mapping[str, str]) -> "Arm":
        variants = {name: "none" if name in run.idle else getattr(run, name) for name in VARIANTS}
        model = "none" if run.traits.own_model else models[str(run.model)]
        return cls(
            run.setup, run.control, model, split, float(run.label_fraction), **variants, labels=run.labels or "all"
        )

    @property
    def traits(self) -> Setup:
        return get_setup(self.setup)

    @property
    def choices(self) -> dict[str, Any]:
        """Its fields, but for those that have no effect on it."""
        return {name: value for name, value in self._asdict().items() if value != "none" or name == "control"}

    def matches(self, wanted: Mapping[str, Any]) -> bool:
        """A choice that has no effect on this arm matches any value."""
        return all(self.choices.get(name, value) == value for name, value in wanted.items())


CONDITIONS = Arm._fields[2:]


def varying(arms: Sequence[Arm]) -> list[str]:
    """The conditions in which these arms differ."""
    return [name for name in CONDITIONS if len({getattr(arm, name) for arm in arms} - {"none"}) > 1]


@dataclass(repr=False, eq=False)
class Results:
    """Finished runs on a corpus."""

    corpus: Corpus
    splits: dict[str, list[Split]]
    runs: Sequence[Run]
    outcomes: dict[Arm, dict[int, list[StoredRun]]]  # by arm, then seed, then fold
    samples: dict[str, TestSet]  # by split

    def __post_init__(self) -> None:
        samples = self.samples.values()
        self.arms = list(self.outcomes)
        self.task = self.corpus.task
        self.is_withheld = any(sample.weighting.is_withheld for sample in samples)
        rare = dict.fromkeys(name for sample in samples for name in compress(sample.label_names, sample.rare))
        # A test set of one class has nothing to rank.
        self.rare_labels = list(rare) if all(can_learn(sample.labels) for sample in samples) else []
        self.metric = "average_precision" if self.rare_labels else MAIN_METRIC[self.task]  # verdicts go by it
        self.rows = {name: tested_rows(folds) for name, folds in self.splits.items()}
        self.sources = {name: _sources(self.corpus, rows) for name, rows in self.rows.items()}
        self.varied = varying(self.arms)
        self._measured: dict[tuple[Arm, str, tuple[int, ...]], dict[str, Scores]] = {}

    @cached_property
    def results(self) -> pd.DataFrame:
        """One row for each run, source and metric: the contents of results.csv."""
        rows = []
        for arm, seeds in self.outcomes.items():
            sample = self.samples[arm.split]
            by_seed = zip(seeds, self.probabilities(arm), strict=True)
            parts = product(by_seed, np.unique(sample.folds), self.sources[arm.split].items())
            for (seed, said), fold, (source, places) in parts:
                if len(own := places[sample.folds[places] == fold]):
                    found = score(sample.labels[own], said[own], sample.label_names, sample.weights[own], sample.ranked)
                    rows += [(*arm[:2], seed, fold, source, *figure, *arm[2:]) for figure in found.items()]
        table = pd.DataFrame(
            rows, columns=["setup", "control", "seed", "fold", "source", "metric", "value", *CONDITIONS]
        )
        return table.assign(value=np.nan) if self.is_withheld else table

    def stored(self, arm: Arm) -> list[StoredRun]:
        """An arm's runs, of every seed and fold."""
        return [run for folds in self.outcomes[arm].values() for run in folds]

    def seeds(self, *arms: Arm) -> tuple[int, ...]:
        """The seeds that these arms share."""
        return tuple(seed for seed in self.outcomes[arms[0]] if all(seed in self.outcomes[arm] for arm in arms))

    def probabilities(self, arm: Arm, source: str = "all", *paired: Arm) -> np.ndarray:
        """(seeds, a source's test articles, classes), for the seeds that the `paired` arms have too."""
        runs = [self.outcomes[arm][seed] for seed in self.seeds(*paired, arm)]
        pooled = np.stack([np.concatenate([run.probabilities for run in folds]) for folds in runs])
        return pooled[:, self.sources[arm.split][source]]

    def sample(self, split: str, source: str) -> TestSet:
        return self.samples[split].take(self.sources[split][source])

    def measured(self, arm: Arm, source: str = "all", *paired: Arm) -> dict[str, Scores]:
        """Every metric that is defined on a source's test articles."""
        key = (arm, source, self.seeds(*paired, arm))
        if key not in self._measured:
            self._measured[key] = measure(self.sample(arm.split, source), self.probabilities(arm, source, *paired))
        return self._measured[key]

    def estimate(
        self, arm: Arm, other: Arm | None = None, metric: str | None = None, source: str = "all", level: float = LEVEL
    ) -> Interval:
        """The interval of an arm's score, or of its difference from another's."""
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, not {level}. For 95%, give 0.95.")
        require_choice("source", source, self.sources[arm.split])
        paired = other or arm
        if not self.seeds(arm, paired) or not np.array_equal(self.rows[arm.split], self.rows[paired.split]):
            raise InputError("Runs can be paired only if they share their test articles and some seeds.")
        metric = metric or self.metric
        measured = self.measured(arm, source, paired)
        require_choice("metric", metric, measured)
        if self.is_withheld:
            return UNKNOWN
        scores = measured[metric]
        if other:
            if self.is_same_model(arm, other):
                return NO_GAIN
            scores -= self.measured(other, source, arm)[metric]
        return interval(self.sample(arm.split, source), scores, level)

    def paired(self, arm: Arm, other: Arm, source: str = "all") -> list[np.ndarray]:
        """The `probabilities` of both, for the seeds that they share."""
        return [self.probabilities(one, source, arm, other) for one in (arm, other)]

    def is_same_model(self, arm: Arm, other: Arm) -> bool:
        """Whether an arm's teacher changed nothing."""
        ours, theirs = self.paired(arm, other)
        return bool(arm.traits.teacher) and np.array_equal(ours, theirs)

    def classical(self, arm: Arm, other: Arm, source: str = "all") -> dict[int, dict[str, float]]:
        """The papers' tests between two arms, by seed."""
        labels = self.sample(arm.split, source).labels
        by_seed = zip(self.seeds(arm, other), *self.paired(arm, other, source), strict=True)
        return {seed: classical_tests(labels, *pair) for seed, *pair in by_seed}

    def partner(self, arm: Arm, **changes: Any) -> Arm | None:
        """The arm that is like this one, but for `changes`."""
        return next((other for other in self.arms if other != arm and other.matches(arm.choices | changes)), None)

    def opponents(self, arm: Arm) -> dict[str, Arm]:
        """What a setup is held against: base, its controls and its rival, where they were run."""
        found = {"base": self.partner(arm, setup="base")}
        found |= {control: self.partner(arm, control=control) for control in CONTROLS}
        if rival := arm.traits.rival:
            found[rival] = self.partner(arm, setup=rival)
        return {name: other for name, other in found.items() if other and self.seeds(arm, other)}

    def name(self, arm: Arm, omit: Collection[str] = ()) -> str:
        """An arm in words, with only those of its conditions that vary in this comparison."""
        values = arm._replace(model=Path(arm.model).name, label_fraction=100 * arm.label_fraction)._asdict()
        shown = [name for name in ("setup", "control", *self.varied) if values[name] != "none" and name not in omit]
        return ", ".join(IN_WORDS.get(name, "{}").format(values[name]) for name in shown)


def _sources(corpus: Corpus, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The places of each source's articles among `rows`; "all" is everything."""
    names = corpus.table("articles")["source"].take(rows).to_pandas().replace("all", "all (source)")
    return {"all": np.arange(len(rows))} | names.groupby(names).indices
