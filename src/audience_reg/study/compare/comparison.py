"""Train several setups on the same splits and seeds, and say whether the audience helped."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from audience_reg import processes
from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study.compare.jobs import RunStore, judge_shared, train_runs
from audience_reg.study.compare.plan import SEEDS, SEEDS_WITH_FOLDS, needs_folds, plan_runs, plan_splits
from audience_reg.study.descriptions import with_classes
from audience_reg.study.fit.evaluation_plan import HELD_OUT, is_drawn
from audience_reg.study.fit.starting_model import seen_at_start, why_untestable, without_seen
from audience_reg.study.lines import spreadsheet_csv
from audience_reg.study.results import CONDITIONS, CONTROLS, LEVEL, Arm, model_names, varying
from audience_reg.study.scoring.metrics import in_prose
from audience_reg.study.scoring.test_set import Interval, TestSet
from audience_reg.study.setups import Run, require_choice
from audience_reg.study.verdicts import WORDS, Verdicts, points

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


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
        if self.shared:
            lines += [
                "Is the share log worth keeping?",
                f"  For new texts: {self.answer}",
                f"  For articles that have been shared, as `label` judges them: {self.shared.on_shares}",
                f"  {self.shared.on_quality}",
            ]
        return "\n".join(lines + self.remarks)

    def find(self, setup: str, control: str = "none", **where: Any) -> Arm:
        """The one arm that matches. A choice that has no effect on the setup matches any value."""
        wanted = {"setup": setup, "control": control, **where}
        found = [arm for arm in self.arms if arm.matches(self._as_named(wanted))]
        if not found:
            raise InputError(f"This comparison has no run with {wanted}. Its results list those that it has.")
        if differing := varying(found):
            raise InputError(f"{setup} was run with several values of {' and '.join(differing)}. Say which.")
        return found[0]

    def _as_named(self, where: dict[str, Any]) -> dict[str, Any]:
        """A model may be asked for by the path that it was given by."""
        for name in where:
            require_choice("column", name, Arm._fields)
        if "model" not in where:
            return where
        return where | {"model": model_names(self.runs).get(str(where["model"]), where["model"])}


def compare(
    data: Any,
    setups: str | Sequence[str] = "auto",
    *,
    output_dir: str | os.PathLike[str],
    model: str | Callable[[], Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    split: str | Split | Sequence[str | Split] | Mapping[str, Sequence[Split]] = "auto",
    folds: int = 5,
    split_seed: int = 42,
    test_size: float | None = None,
    validation_size: float | None = None,
    keep_duplicates_together: bool | None = None,
    label_fraction: float | Sequence[float] = 1.0,
    labels: int | Sequence[int] | None = None,
    controls: str | Sequence[str] = ("shuffled",),
    columns: dict[str, str] | None = None,
    show_user_text: bool = False,
    map_articles: Sequence[str] | None = None,
    report: bool = True,
    **settings: Any,
) -> Comparison:
    """Hold `setups` against the base model and against themselves with shuffled audiences.

    `base`, `tfidf`, each setup's rival and the shuffled controls are added unasked. Finished runs in
    `output_dir` are reused, so a comparison can be interrupted, extended, or shared between processes.

    The verdicts are about new texts. For articles that have been shared, the result also says what the shares add to
    the judgements of `label`.

    Scores are for all of the corpus's articles, as in `train`. Where a class is rare, verdicts go by average precision.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        model: As in `Run`. A function adds the setup "trainer": its model under the plain `Trainer`.
        seeds: How many, counted from `seed` (42), or the seeds themselves. By default 5.
        split: One or several methods of `make_splits`, or ready splits. With under 1,000 labels and a quick
            model, the default is five folds and two seeds, unless `seeds` or `test_size` is given.
        validation_size: By default 0.1; but where that leaves under 50 labels to validate on, they train instead.
        keep_duplicates_together: By default true, except under `preset="paper"`.
        label_fraction: The share of training and validation labels to keep; one or several.
        labels: The number to keep, in place of a share; one or several.
        controls: Add "recomposed" for audiences that are dealt out afresh.
        columns: As in `Corpus.load`.
        show_user_text: Quote users in the report. Otherwise it holds nothing of them.
        map_articles: The ids of two articles whose audiences the report maps.
        settings: Other fields of `Run`, such as `preset`, `word_vectors`, `max_length` and `training`.
            `selection`, `post_selection`, `graph_method` and `relation` may each be several values.

    Example:
        >>> comparison = compare("corpus", output_dir="study")
        >>> comparison.verdicts["auto"]
        'helps'
    """
    settings |= {"model": model, "label_fraction": label_fraction, "labels": labels}
    runs = plan_runs(setups, seeds=SEEDS if seeds is None else seeds, controls=controls, **settings)
    store = RunStore(output_dir)  # refuses a folder that is not ours before the corpus is read
    corpus = Corpus.load(data, columns=columns)
    if seeds is None and test_size is None and isinstance(split, str) and split == "auto" and needs_folds(corpus, runs):
        logger.info("With so few labels, every one is tested: %d folds, and %d seeds.", folds, SEEDS_WITH_FOLDS)
        split = "kfold"
        runs = plan_runs(setups, seeds=SEEDS_WITH_FOLDS, controls=controls, **settings)
    if keep_duplicates_together is None:
        keep_duplicates_together = settings.get("preset") != "paper"
    splits = plan_splits(
        corpus,
        split,
        seed=split_seed,
        folds=folds,
        test_size=HELD_OUT if test_size is None else test_size,
        validation_size=HELD_OUT if validation_size is None else validation_size,
        keep_duplicates_together=keep_duplicates_together,
    )
    if report:
        from audience_reg.study.report.maps import article_rows  # matplotlib is slow to import

        article_rows(corpus, map_articles)
    if not corpus.shares:  # nothing to shuffle
        runs = [run for run in runs if run.setup != "auto" or run.control == "none"]
    methods = split if isinstance(split, list | tuple) else [split]
    spare = validation_size is None and all(is_drawn(corpus, method) for method in methods)
    comparison = run_comparison(corpus, runs, splits, output_dir=output_dir, spare_validation=spare)
    with_audience = [run for run in runs if run.traits.uses_audience]
    if with_audience and corpus.shares and not comparison.is_withheld:
        comparison.shared = judge_shared(comparison.corpus, with_audience[0], store)
    if report:
        comparison.write_report(show_user_text=show_user_text, map_articles=map_articles)
    return comparison


def run_comparison(
    corpus: Corpus,
    runs: Sequence[Run],
    split: Any = "auto",
    *,
    output_dir: str | os.PathLike[str],
    spare_validation: bool = False,
) -> Comparison:
    """Train exactly these runs on every fold of `split`, and write the tables. Nothing is added; no report.

    With `spare_validation`, validation labels that are too few to choose a checkpoint are trained on.
    """
    if processes.launched() > 1:
        raise InputError(
            "compare trains each run in one process, so it does not run under a launcher. Start it once for each "
            "GPU instead, with CUDA_VISIBLE_DEVICES and the same output_dir: the processes share the runs out."
        )
    if not runs:
        raise InputError("There are no runs to compare. Give at least one.")
    if any(run.training.get("push_to_hub") or run.resume for run in runs):
        raise InputError("compare keeps no model, so it cannot upload or resume one. Use train for that.")
    store = RunStore(output_dir)
    corpus = with_classes(corpus, runs[0].class_descriptions)
    splits = plan_splits(corpus, split)
    store.require_own(corpus)
    seen = seen_at_start(corpus, runs)
    samples = {}
    for name, folds in splits.items():
        caution = why_untestable(folds, seen)
        if seen is not None and not caution:
            splits[name] = without_seen(folds, seen)
        samples[name] = TestSet.of(corpus, splits[name], caution)

    outcomes = train_runs(corpus, runs, splits, store, spare_validation)
    comparison = Comparison(corpus, splits, runs, outcomes, samples, store.folder)
    store.write_tables(
        {
            "results.csv": spreadsheet_csv(comparison.results),
            "differences.csv": spreadsheet_csv(comparison.differences),
            "verdicts.json": json.dumps(comparison.verdicts, indent=2) + "\n",
        }
    )
    return comparison
