"""A finished comparison: its scores, intervals and verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study.compare.cautions import cautions
from audience_reg.study.compare.plan import CONTROLS
from audience_reg.study.compare.verdicts import LEVEL, Circumstances, corrected_level, deciding, judge
from audience_reg.study.results import WORDS, Arm, Finding, Outcomes, Results, model_names, points
from audience_reg.study.scoring.metrics import in_prose, score
from audience_reg.study.scoring.significance import Scores, classical_tests, interval, measure
from audience_reg.study.scoring.test_set import Interval
from audience_reg.study.setups import get_setup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONDITIONS = list(Arm._fields[2:])
SHOWN_SOURCES = 8
WITHHELD = Interval(np.nan, np.nan, np.nan)


@dataclass(repr=False, eq=False)
class Comparison(Outcomes):
    """What `compare` returns. `print` it for the verdicts in words."""

    output_dir: Path

    def __post_init__(self) -> None:
        super().__post_init__()
        self._measured: dict[tuple[Arm, str, tuple[int, ...]], dict[str, Scores]] = {}

    @cached_property
    def results(self) -> pd.DataFrame:
        """One row for each run, source and metric: the contents of results.csv."""
        rows = []
        for arm, seeds in self.outcomes.items():
            for seed, probabilities in zip(seeds, self.probabilities(arm), strict=True):
                for fold, source, metric, value in self._scores_by_part(arm.split, probabilities):
                    rows.append((arm.setup, arm.control, seed, fold, source, metric, value, *arm[2:]))
        columns = ["setup", "control", "seed", "fold", "source", "metric", "value", *CONDITIONS]
        return pd.DataFrame(rows, columns=columns)

    def _scores_by_part(self, split: str, probabilities: np.ndarray) -> Iterator[tuple[int, str, str, float]]:
        """Every metric on each fold and source."""
        sample = self.samples[split]
        for fold, (source, places) in product(range(len(self.splits[split])), self.sources[split].items()):
            own = places[sample.folds[places] == fold]
            if not len(own):
                continue
            scores = score(
                sample.labels[own], probabilities[own], sample.label_names, sample.weights[own], sample.ranked
            )
            for metric, value in scores.items():
                yield fold, source, metric, np.nan if self.is_withheld else value

    @cached_property
    def verdicts(self) -> dict[str, str]:
        """Each setup's verdict: the contents of verdicts.json. Base, which the others are held against, has none."""
        return {finding.arm.setup: finding.verdict for finding in self.headlines}

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The paired differences in `metric` behind the verdicts, with intervals at the corrected level."""
        rows = [
            (finding.arm.setup, against, *difference, self.level(against), finding.verdict, *finding.arm[2:])
            for finding in self.findings
            for against, difference in finding.differences.items()
        ]
        return pd.DataFrame(rows, columns=["setup", "against", *Interval._fields, "level", "verdict", *CONDITIONS])

    @cached_property
    def tests(self) -> pd.DataFrame:
        """McNemar's test, and the t-test and Kruskal-Wallis test on confidences, for each seed and source."""
        return pd.DataFrame(
            {"setup": arm.setup, "against": against, "seed": seed, "source": source, **result}
            | dict(zip(CONDITIONS, arm[2:], strict=True))
            for arm in self._tested
            for against, other in self.opponents(arm).items()
            for source in self.sources[arm.split]
            for seed, result in self.classical(arm, other, source).items()
        )

    def interval(
        self, setup: str, metric: str | None = None, *, source: str = "all", level: float = LEVEL, **where: Any
    ) -> Interval:
        """A setup's mean score, with an interval over seeds and test articles. Folds are pooled.

        `metric` is by default the verdicts': macro-F1, average precision where a class is rare, or R² for regression.
        `where` picks among its runs by columns of `results`, such as `control="shuffled"` or `label_fraction=0.1`.
        """
        return self.estimate(self.find(setup, **where), None, metric, source, level)

    def difference(
        self,
        setup: str,
        against: str | dict[str, Any] = "base",
        metric: str | None = None,
        *,
        source: str = "all",
        level: float = LEVEL,
        **where: Any,
    ) -> Interval:
        """A setup's score minus another's, paired by seed and article. `level` is not corrected.

        `against` is a setup, a control, or the columns that differ, such as `{"selection": "latest"}`.
        """
        arm = self.find(setup, **where)
        if isinstance(against, str):
            against = {"control": against} if against in CONTROLS else {"setup": against, "control": "none"}
        other = self.partner(arm, **against)
        if other is None:
            raise InputError(f"No run with {against} pairs with this run of {setup}. Add it to the comparison.")
        return self.estimate(arm, other, metric, source, level)

    def figures(self, *, map_articles: Sequence[str] | None = None) -> dict[str, "Figure"]:
        """The report's figures, by name."""
        from audience_reg.study.report.page import draw_figures

        return {name: panel.figure for name, panel in draw_figures(self.plain(), map_articles).items()}

    def write_report(self, *, show_user_text: bool = False, map_articles: Sequence[str] | None = None) -> Path:
        """Write report.html into the output folder, and return its path."""
        from audience_reg.study.report.page import render

        path = self.output_dir / "report.html"
        write_text(path, render(self.plain(), show_user_text, map_articles))
        return path

    def plain(self) -> Results:
        """All that the report shows, worked out."""
        shown = {}
        for split, sources in self.sources.items():
            parts = [name for name, places in sources.items() if len(places) < len(sources["all"])]
            shown[split] = ["all", *sorted(parts, key=lambda name: -len(sources[name]))[:SHOWN_SOURCES]]
        scores = {
            (arm, metric, source): self.estimate(arm, None, metric, source)
            for arm in self.arms
            for source in shown[arm.split]
            for metric in self._measure(arm, source, self.seeds(arm))
            if source == "all" or metric == self.metric
        }
        tests = {
            (one.arm, against): list(self.classical(one.arm, other).values())
            for one in self.findings
            for against, other in self.opponents(one.arm).items()
        }
        levels = {against: self.level(against) for against in ("base", "shuffled")}
        notes = cautions(self, self.findings, self.results)
        for finding in self.headlines:
            tfidf = self.partner(finding.arm, setup="tfidf")
            if finding.verdict == "helps" and tfidf and self.estimate(finding.arm, tfidf).estimate <= 0:
                notes.append(f"{finding.arm.setup} helps this model, yet plain tfidf scores at least as well.")
        found = (scores, shown, self.findings, self.headlines, tests, levels, notes)
        return Results(self.corpus, self.splits, self.runs, self.outcomes, self.samples, *found)

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"{self.name(finding.arm)}: {WORDS[finding.verdict]}. {finding.explanation}")
            if not self.is_withheld:
                gaps = ", ".join(f"against {other} {points(gap)}" for other, gap in finding.differences.items())
                lines.append(f"  {in_prose(self.metric)} points {gaps}")
        return "\n".join(lines + self.remarks)

    @cached_property
    def _tested(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.control == "none" and "base" in self.opponents(arm)]

    def level(self, against: str = "base") -> float:
        """The level of the intervals behind the verdicts, corrected for every setup and condition."""
        return corrected_level(len(self._tested), against)

    @cached_property
    def findings(self) -> list[Finding]:
        """One for each setup in each condition; setups that use audiences come first."""
        setups = list(dict.fromkeys(arm.setup for arm in self.arms))
        arms = sorted(self._tested, key=lambda arm: (not get_setup(arm.setup).uses_audience, setups.index(arm.setup)))
        return [
            judge(
                arm,
                {name: self.estimate(arm, to, level=self.level(name)) for name, to in self.opponents(arm).items()},
                self._circumstances(arm),
            )
            for arm in arms
        ]

    def _circumstances(self, arm: Arm) -> Circumstances:
        sample = self.samples[arm.split]
        known = is_labelled(self.corpus.labels())
        runs = [run for by_fold in self.outcomes[arm].values() for run in by_fold]
        return Circumstances(
            labelled=int(known.sum()),
            tested=len(sample.labels),
            articles=len(self.corpus.articles),
            groups=None if sample.groups is None else len(np.unique(sample.groups)),
            seeds=len(self.seeds(arm)),
            has_shares=bool(len(self.corpus.shares)),
            nothing_to_judge=all(run.details.get("unlabelled") == 0 for run in runs),
            same_as_base=self._identical(arm, self.opponents(arm)["base"]),
            has_rare_class=bool(self.rare_labels),
        )

    def _identical(self, arm: Arm, other: Arm) -> bool:
        seeds = self.seeds(arm, other)
        return np.array_equal(self.probabilities(arm, seeds), self.probabilities(other, seeds))

    @cached_property
    def headlines(self) -> list[Finding]:
        """For each setup, the finding that decides its verdict."""
        setups = dict.fromkeys(finding.arm.setup for finding in self.findings)
        return [deciding([one for one in self.findings if one.arm.setup == setup]) for setup in setups]

    def find(self, setup: str, control: str = "none", **where: Any) -> Arm:
        """The one arm that matches. A choice that has no effect on the setup matches any value."""
        wanted = {"setup": setup, "control": control, **where}
        found = [arm for arm in self.arms if _matches(arm, self._as_named(wanted))]
        if not found:
            raise InputError(f"This comparison has no run with {wanted}. Its results list those that it has.")
        differing = [name for name in CONDITIONS if len({getattr(arm, name) for arm in found}) > 1]
        if differing:
            raise InputError(f"{setup} was run with several values of {' and '.join(differing)}. Say which.")
        return found[0]

    def partner(self, arm: Arm, **changes: Any) -> Arm | None:
        """The arm that is like this one, but for `changes`."""
        wanted = {name: value for name, value in arm._asdict().items() if value != "none" or name == "control"}
        wanted |= self._as_named(changes)
        return next((other for other in self.arms if other != arm and _matches(other, wanted)), None)

    def _as_named(self, where: dict[str, Any]) -> dict[str, Any]:
        """A model may be asked for by the path that it was given by."""
        if "model" not in where:
            return where
        return where | {"model": model_names(self.runs).get(str(where["model"]), where["model"])}

    def opponents(self, arm: Arm) -> dict[str, Arm]:
        """What a setup is held against: base, its controls and its rival, where they were run."""
        found = {"base": self.partner(arm, setup="base")}
        found |= {control: self.partner(arm, control=control) for control in CONTROLS}
        rival = get_setup(arm.setup).rival
        if rival:
            found[rival] = self.partner(arm, setup=rival)
        return {name: other for name, other in found.items() if other and self.seeds(arm, other)}

    def seeds(self, *arms: Arm) -> tuple[int, ...]:
        """The seeds that these arms share."""
        return tuple(seed for seed in self.outcomes[arms[0]] if all(seed in self.outcomes[arm] for arm in arms))

    def estimate(
        self, arm: Arm, other: Arm | None = None, metric: str | None = None, source: str = "all", level: float = LEVEL
    ) -> Interval:
        """The interval of an arm's score, or of its difference from another's."""
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, not {level}. For 95%, give 0.95.")
        if source not in self.sources[arm.split]:
            raise InputError(f"No test article has the source {source!r}. Choose from {list(self.sources[arm.split])}.")
        arms = [arm] if other is None else [arm, other]
        metric = metric or self.metric
        seeds = self.seeds(*arms)
        places = self.sources[arm.split][source]
        if not seeds or not np.array_equal(self.rows[arm.split], self.rows[arms[-1].split]):
            raise InputError("Runs can be paired only if they share their test articles and some seeds.")
        sample = self.samples[arm.split].take(places)
        scores = []
        for one in arms:
            measured = self._measure(one, source, seeds)
            if metric not in measured:
                raise InputError(f"Source {source!r} has no metric {metric!r}. Choose from {', '.join(measured)}.")
            scores.append(measured[metric])
        if self.is_withheld:
            return WITHHELD
        if other is not None and self._identical(arm, other) and get_setup(arm.setup).teacher:
            return Interval(0.0, 0.0, 0.0)  # one and the same model, on any test set
        return interval(sample, scores[0] if other is None else scores[0] - scores[1], level)

    def _measure(self, arm: Arm, source: str, seeds: tuple[int, ...]) -> dict[str, Scores]:
        if (arm, source, seeds) not in self._measured:
            places = self.sources[arm.split][source]
            sample = self.samples[arm.split].take(places)
            self._measured[arm, source, seeds] = measure(sample, self.probabilities(arm, seeds)[:, places])
        return self._measured[arm, source, seeds]

    def classical(self, arm: Arm, other: Arm, source: str = "all") -> dict[int, dict[str, float]]:
        """The papers' tests between two arms, by seed."""
        seeds = self.seeds(arm, other)
        places = self.sources[arm.split][source]
        labels = self.samples[arm.split].labels[places]
        pairs = zip(seeds, self.probabilities(arm, seeds), self.probabilities(other, seeds), strict=True)
        return {seed: classical_tests(labels, ours[places], theirs[places]) for seed, ours, theirs in pairs}


def _matches(arm: Arm, wanted: dict[str, Any]) -> bool:
    unknown = [name for name in wanted if name not in Arm._fields]
    if unknown:
        raise InputError(f"Runs cannot be picked by {unknown[0]!r}. Choose from {', '.join(Arm._fields)}.")
    own = arm._asdict()
    return all(own[name] == value or (own[name] == "none" and name != "control") for name, value in wanted.items())
