"""What `compare` returns: a finished comparison, to be asked by the names of setups and conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study.results import CONDITIONS, CONTROLS, LEVEL, Arm, model_names
from audience_reg.study.scoring.metrics import in_prose
from audience_reg.study.scoring.test_set import Interval
from audience_reg.study.verdicts import WORDS, Verdicts, points

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Comparison(Verdicts):
    """What `compare` returns. `print` it for the verdicts in words."""

    output_dir: Path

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
            for arm in self.tested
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
        other = self.partner(arm, **self._as_named(against))
        if other is None:
            raise InputError(f"No run with {against} pairs with this run of {setup}. Add it to the comparison.")
        return self.estimate(arm, other, metric, source, level)

    def figures(self, *, map_articles: Sequence[str] | None = None) -> dict[str, "Figure"]:
        """The report's figures, by name."""
        from audience_reg.study.report.page import draw_figures

        return {panel.name: panel.figure for panel in draw_figures(self, map_articles)}

    def write_report(self, *, show_user_text: bool = False, map_articles: Sequence[str] | None = None) -> Path:
        """Write report.html into the output folder, and return its path."""
        from audience_reg.study.report.page import render

        path = self.output_dir / "report.html"
        write_text(path, render(self, show_user_text, map_articles))
        return path

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"{self.name(finding.arm)}: {WORDS[finding.verdict]}. {finding.explanation}")
            if not self.is_withheld:
                gaps = ", ".join(f"against {other} {points(gap)}" for other, gap in finding.differences.items())
                lines.append(f"  {in_prose(self.metric)} points {gaps}")
        return "\n".join(lines + self.remarks)

    def find(self, setup: str, control: str = "none", **where: Any) -> Arm:
        """The one arm that matches. A choice that has no effect on the setup matches any value."""
        wanted = {"setup": setup, "control": control, **where}
        found = [arm for arm in self.arms if arm.matches(self._as_named(wanted))]
        if not found:
            raise InputError(f"This comparison has no run with {wanted}. Its results list those that it has.")
        differing = [name for name in CONDITIONS if len({getattr(arm, name) for arm in found}) > 1]
        if differing:
            raise InputError(f"{setup} was run with several values of {' and '.join(differing)}. Say which.")
        return found[0]

    def _as_named(self, where: dict[str, Any]) -> dict[str, Any]:
        """A model may be asked for by the path that it was given by."""
        if unknown := [name for name in where if name not in Arm._fields]:
            raise InputError(f"Runs cannot be picked by {unknown[0]!r}. Choose from {', '.join(Arm._fields)}.")
        if "model" not in where:
            return where
        return where | {"model": model_names(self.runs).get(str(where["model"]), where["model"])}
