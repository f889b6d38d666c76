"""Train several setups on the same splits and seeds, and say whether the audience helped."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from filelock import Timeout
from tqdm import tqdm

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study import fit
from audience_reg.study.compare.comparison import Comparison
from audience_reg.study.compare.plan import on_fold, plan_runs, plan_splits
from audience_reg.study.compare.store import RunStore
from audience_reg.study.fit.teaching import fit_teacher, likely_twin, teacher_details
from audience_reg.study.results import Arm, StoredRun, mapped_positions
from audience_reg.study.setups import Run, get_setup


class Job(NamedTuple):
    """One model to train."""

    run: Run
    split: Split
    name: str
    turn: tuple[int, ...] = ()  # split, fold and seed: jobs that share views and graph embeddings follow each other

    @property
    def kind(self) -> tuple[str, str]:
        """Jobs of one kind take about equally long."""
        return self.run.setup + " control" * bool(likely_twin(self.run)), str(self.run.model)


def compare(
    data: Corpus | str | os.PathLike[str],
    setups: str | Sequence[str] = "auto",
    *,
    output_dir: str | os.PathLike[str],
    model: str | None = None,
    seeds: int | Sequence[int] = 5,
    split: str | Split | Sequence[str | Split] | Mapping[str, Sequence[Split]] = "auto",
    folds: int = 5,
    split_seed: int = 42,
    test_size: float = 0.1,
    validation_size: float = 0.1,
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
        seeds: How many, counted from `seed` (42), or the seeds themselves.
        split: One or several methods of `make_splits`, or ready splits.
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
        >>> comparison = compare("corpus", ["teacher"], label_fraction=0.1, output_dir="study")
        >>> comparison.verdicts["teacher"]
        'helps'
    """
    settings |= {"model": model, "label_fraction": label_fraction, "labels": labels}
    runs = plan_runs(setups, seeds=seeds, controls=controls, **settings)
    RunStore(output_dir)  # refuses a folder that is not ours before the corpus is read
    corpus = data if isinstance(data, Corpus) else Corpus.load(data, columns=columns)
    if keep_duplicates_together is None:
        keep_duplicates_together = settings.get("preset") != "paper"
    sizes = {"folds": folds, "test_size": test_size, "validation_size": validation_size}
    splits = plan_splits(corpus, split, seed=split_seed, keep_duplicates_together=keep_duplicates_together, **sizes)
    if report:
        from audience_reg.study.report.user_maps import article_rows  # matplotlib is slow to import

        article_rows(corpus, map_articles)
    comparison = run_comparison(corpus, runs, splits, output_dir=output_dir)
    if report:
        comparison.write_report(show_user_text=show_user_text, map_articles=map_articles)
    return comparison


def run_comparison(
    corpus: Corpus, runs: Sequence[Run], split: Any = "auto", *, output_dir: str | os.PathLike[str]
) -> Comparison:
    """Train exactly these runs on every fold of `split`, and write the tables. Nothing is added; no report."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "compare trains each run in one process, so it does not run under a launcher. Start it once for each "
            "GPU instead, with CUDA_VISIBLE_DEVICES and the same output_dir: the processes share the runs out."
        )
    if not runs:
        raise InputError("There are no runs to compare. Give at least one.")
    store, splits = RunStore(output_dir), plan_splits(corpus, split)
    jobs: dict[str, Job] = {}
    keys: dict[Arm, dict[int, list[str]]] = {}
    for name, folds in splits.items():
        for run in runs:
            if run.training.get("push_to_hub") or run.training.get("resume_from_checkpoint"):
                raise InputError("compare keeps no model, so it cannot upload or resume one. Use train for that.")
            arm, own = Arm.of(run, name), []
            for fold, part in enumerate(folds):
                own.append(store.key(corpus, part, on_fold(run, fold)))
                turn = (list(splits).index(name), fold, run.seed)
                jobs.setdefault(own[-1], Job(on_fold(run, fold), part, _job_name(run, fold, len(folds)), turn))
            if keys.setdefault(arm, {}).setdefault(run.seed, own) != own:
                raise InputError(
                    f"Two runs of {run.setup} differ only in settings that results.csv has no column for. "
                    "Compare them in separate calls, which may share the output_dir."
                )
    finished = {key: stored for key in jobs if (stored := store.load(key))}
    # Runs that differ only in their seed pass or fail together.
    unchecked = {
        (id(job.split), repr(replace(job.run, seed=0))): job for key, job in jobs.items() if key not in finished
    }
    for job in unchecked.values():
        fit.check(corpus, job.split, job.run)
    store.create()
    _train_all(corpus, jobs, finished, store)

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


def _train_all(corpus: Corpus, jobs: dict[str, Job], finished: dict[str, StoredRun], store: RunStore) -> None:
    """Fill `finished`: first with the runs that no other process holds, then by waiting for the rest."""
    if finished:
        tqdm.write(f"Reusing {len(finished)} of {len(jobs)} runs from {store.folder}.", file=sys.stderr)
    twins = {key: store.key(corpus, job.split, twin) for key, job in jobs.items() if (twin := likely_twin(job.run))}
    for wait in (False, True):
        for key in sorted([key for key in jobs if key not in finished], key=lambda key: (jobs[key].turn, key in twins)):
            if (twin_key := twins.get(key)) in jobs and twin_key not in finished and not store.load(twin_key):
                continue  # another process is training its twin, which the second pass waits for
            if wait and not store.load(key):
                tqdm.write(f"Waiting for another process to finish {jobs[key].name}.", file=sys.stderr)
            try:
                lock = store.lock(key).acquire(blocking=wait)
            except Timeout:
                continue
            with lock:
                if not (stored := store.load(key)):
                    progress = f"Run {len(finished) + 1} of {len(jobs)}: {jobs[key].name}. {time_left(jobs, finished)}"
                    tqdm.write(progress.strip(), file=sys.stderr)
                    store.save(key, _repeat(corpus, jobs[key], store) or _train(corpus, jobs[key]))
                    stored = store.load(key)  # so that a fresh run and a reused one give the same bytes
            assert stored is not None
            finished[key] = stored


def _repeat(corpus: Corpus, job: Job, store: RunStore) -> StoredRun | None:
    """The outcome of a finished run that learned from exactly the targets that this job would."""
    twin, start = likely_twin(job.run), time.monotonic()
    if not (stored := twin and store.load(store.key(corpus, job.split, twin))):
        return None
    labels = fit.run_labels(corpus, job.split, job.run)
    teacher = fit_teacher(corpus, job.split, job.run, labels)
    if teacher.informative_views:
        return None
    tqdm.write(f"With {job.run.control} audiences this is self-training, whose outcome is reused.", file=sys.stderr)
    return replace(stored, details=stored.details | teacher_details(teacher), seconds=time.monotonic() - start)


def _train(corpus: Corpus, job: Job) -> StoredRun:
    start = time.monotonic()
    outcome = fit.fit(corpus, job.split, job.run)
    if not np.isfinite(outcome.probabilities).all():
        raise InputError(f"Training diverged in {job.name}: its predictions are not numbers. Lower learning_rate.")
    vectors = np.empty((0, 0), dtype=np.float32)
    if outcome.article_vectors is not None:
        vectors = np.asarray(outcome.article_vectors[mapped_positions(len(job.split.test))], dtype=np.float32)
    probabilities = np.asarray(outcome.probabilities, dtype=np.float64)
    return StoredRun(probabilities, vectors, outcome.history, outcome.details, time.monotonic() - start)


def time_left(jobs: Mapping[str, Job], finished: Mapping[str, StoredRun]) -> str:
    """From the finished runs of each kind. A kind not yet timed counts as long as the slowest, a twin as nothing."""
    timed: dict[tuple[str, str], list[float]] = {}
    for key, stored in finished.items():
        timed.setdefault(jobs[key].kind, []).append(stored.seconds)
    if not timed:
        return ""
    typical = {kind: float(np.median(seconds)) for kind, seconds in timed.items()}
    left = [job for key, job in jobs.items() if key not in finished]
    seconds = sum(typical.get(job.kind, 0 if likely_twin(job.run) else max(typical.values())) for job in left)
    rough = any(job.kind not in typical and not get_setup(job.run.setup).own_model for job in left)
    return f"{'At least' if rough else 'About'} {tqdm.format_interval(seconds)} left."


def _job_name(run: Run, fold: int, folds: int) -> str:
    parts = [run.setup, run.control * (run.control != "none"), f"seed {run.seed}"]
    parts += [f"{run.label_fraction * 100:g}% of labels" * (run.label_fraction < 1), f"fold {fold}" * (folds > 1)]
    return ", ".join(filter(None, [*parts, run.labels and f"{run.labels} labels"]))


def _csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run a source's name that starts like a formula; an apostrophe keeps it text."""
    text = frame.select_dtypes(exclude="number")
    safe = {name: text[name].astype(str).str.replace(r"^(\s*[=+\-@])", r"'\1", regex=True) for name in text}
    return frame.assign(**safe).to_csv(index=False, lineterminator="\n")
