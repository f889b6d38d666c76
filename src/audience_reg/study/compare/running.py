"""Train several setups on the same splits and seeds, and say whether the audience helped."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study import fit
from audience_reg.study.compare.comparison import Comparison
from audience_reg.study.compare.jobs import Job, as_trained, job_name, train_all
from audience_reg.study.compare.plan import SEEDS, SEEDS_WITH_FOLDS, needs_folds, on_fold, plan_runs, plan_splits
from audience_reg.study.compare.store import RunStore
from audience_reg.study.fit import checks
from audience_reg.study.fit.evaluation_plan import HELD_OUT, is_drawn, without_idle_validation
from audience_reg.study.results import Arm, model_names
from audience_reg.study.setups import Run
from audience_reg.study.terminal import each_warning_once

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
    sizes = {
        "folds": folds,
        "test_size": HELD_OUT if test_size is None else test_size,
        "validation_size": HELD_OUT if validation_size is None else validation_size,
    }
    splits = plan_splits(corpus, split, seed=split_seed, keep_duplicates_together=keep_duplicates_together, **sizes)
    if report:
        from audience_reg.study.report.user_maps import article_rows  # matplotlib is slow to import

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
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "compare trains each run in one process, so it does not run under a launcher. Start it once for each "
            "GPU instead, with CUDA_VISIBLE_DEVICES and the same output_dir: the processes share the runs out."
        )
    if not runs:
        raise InputError("There are no runs to compare. Give at least one.")
    store = RunStore(output_dir)
    splits = plan_splits(corpus, split)
    store.require_own(corpus)
    models = model_names(runs)
    jobs: dict[str, Job] = {}
    asked: dict[tuple[str, str], tuple[Split, Run]] = {}
    merged: dict[tuple[str, int], Split] = {}
    keys: dict[Arm, dict[int, list[str]]] = {}
    for name, folds in splits.items():
        for run in runs:
            if run.training.get("push_to_hub") or run.training.get("resume_from_checkpoint"):
                raise InputError("compare keeps no model, so it cannot upload or resume one. Use train for that.")
            arm = Arm.of(run, name, models)
            own = []
            for fold, part in enumerate(folds):
                seeded = on_fold(run, fold)
                if (lean := without_idle_validation(corpus, part, seeded) if spare_validation else part) is not part:
                    part = merged.setdefault((name, fold), lean)
                trained = as_trained(corpus, part, seeded)
                turn = (list(splits).index(name), fold, run.seed)
                own.append(store.key(corpus, part, trained))
                jobs.setdefault(own[-1], Job(trained, part, job_name(run, fold, len(folds)), turn))
                asked[own[-1], run.setup] = part, seeded
            if keys.setdefault(arm, {}).setdefault(run.seed, own) != own:
                raise InputError(
                    f"Two runs of {run.setup} differ only in settings that results.csv has no column for. "
                    "Compare them in separate calls, which may share the output_dir."
                )
    finished = {key: stored for key in jobs if (stored := store.load(key))}
    # Runs that differ only in their seed pass or fail together.
    unchecked = {
        (id(part), repr(replace(run, seed=0))): (part, run)
        for (key, _), (part, run) in asked.items()
        if key not in finished
    }
    with each_warning_once(checks.logger):
        for part, run in unchecked.values():
            fit.check(corpus, part, run)
    store.create(corpus)
    train_all(corpus, jobs, finished, store)

    outcomes = {arm: {seed: [finished[key] for key in own] for seed, own in by.items()} for arm, by in keys.items()}
    comparison = Comparison(corpus, splits, runs, outcomes, store.folder)
    files = {
        "results.csv": _csv(comparison.results),
        "differences.csv": _csv(comparison.differences),
        "verdicts.json": json.dumps(comparison.verdicts, indent=2) + "\n",
    }
    with store.lock("tables"):
        results = store.folder / "results.csv"
        if not results.exists() or results.read_bytes() != files["results.csv"].encode():
            (store.folder / "report.html").unlink(missing_ok=True)  # it would tell of other results
        for name, text in files.items():
            write_text(store.folder / name, text)
    return comparison


def _csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run a source's name that starts like a formula; an apostrophe keeps it text."""
    text = frame.select_dtypes(exclude="number")
    safe = {name: text[name].astype(str).str.replace(r"^(\s*[=+\-@])", r"'\1", regex=True) for name in text}
    return frame.assign(**safe).to_csv(index=False, lineterminator="\n")
