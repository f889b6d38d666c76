"""Train several setups on the same splits and seeds, and say whether the audience helped."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.study.compare.comparison import Comparison
from audience_reg.study.compare.jobs import train_runs
from audience_reg.study.compare.plan import SEEDS, SEEDS_WITH_FOLDS, needs_folds, plan_runs, plan_splits
from audience_reg.study.compare.store import RunStore
from audience_reg.study.fit.evaluation_plan import HELD_OUT, is_drawn, seen_by_start, why_untestable, without_seen
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting, weigh_test_articles
from audience_reg.study.setups import Run
from audience_reg.study.spreadsheets import spreadsheet_csv
from audience_reg.training import processes

logger = logging.getLogger(__name__)


def compare(
    data: Any,
    setups: str | Sequence[str] = "auto",
    *,
    output_dir: str | os.PathLike[str],
    model: str | None = None,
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

    Scores are for all of the corpus's articles, as in `train`. Where a class is rare, verdicts go by average precision.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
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
    RunStore(output_dir)  # refuses a folder that is not ours before the corpus is read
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
    if not len(corpus.shares):  # nothing to shuffle
        runs = [run for run in runs if run.setup != "auto" or run.control == "none"]
    methods = split if isinstance(split, list | tuple) else [split]
    spare = validation_size is None and all(is_drawn(corpus, method) for method in methods)
    comparison = run_comparison(corpus, runs, splits, output_dir=output_dir, spare_validation=spare)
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
    if any(run.training.get("push_to_hub") or run.training.get("resume_from_checkpoint") for run in runs):
        raise InputError("compare keeps no model, so it cannot upload or resume one. Use train for that.")
    store = RunStore(output_dir)
    splits = plan_splits(corpus, split)
    store.require_own(corpus)
    seen = _seen_by_any(corpus, runs)
    samples = {}
    for name, folds in splits.items():
        caution = why_untestable(folds, seen)
        if caution:
            weighting = Weighting.withheld(len(corpus.articles), caution)
        else:
            splits[name] = folds if seen is None else without_seen(folds, seen)
            weighting = weigh_test_articles(corpus, splits[name])
        samples[name] = TestSet.of(corpus, splits[name], weighting)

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


def _seen_by_any(corpus: Corpus, runs: Sequence[Run]) -> np.ndarray | None:
    """The articles that any run's starting model trained on, or None if one cannot tell."""
    seen: list[Any] = [seen_by_start(corpus, run) for run in {run.essential().model: run for run in runs}.values()]
    return None if any(own is None for own in seen) else np.any(seen, axis=0)
