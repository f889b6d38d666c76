"""Train a comparison's runs: each once, whichever process gets to it first."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from filelock import Timeout
from tqdm import tqdm

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.models.recipes import recipe_named
from audience_reg.study import fit
from audience_reg.study.compare.store import RunStore
from audience_reg.study.fit.outcome import teacher_details
from audience_reg.study.results import StoredRun, mapped_positions
from audience_reg.study.setups import COSINE_FIELDS, Run, get_setup
from audience_reg.study.terminal import quiet_package
from audience_reg.training.teacher import teach


class Job(NamedTuple):
    """One model to train."""

    run: Run
    split: Split
    name: str
    turn: tuple[int, ...] = ()  # split, fold and seed: jobs that share views and graph embeddings follow each other

    @property
    def kind(self) -> tuple[str, str]:
        """Jobs of one kind take about equally long."""
        setup = f"{self.run.setup} control" if likely_twin(self.run) else self.run.setup
        return setup, str(self.run.model)


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    setup = get_setup(run.setup)
    if not setup.rival or setup.cosine not in (None, "auto") or run.control == "none" or run.preset:
        return None
    if setup.cosine and set(run.training) & {*COSINE_FIELDS, "teacher_weight"}:  # these hold whatever it finds
        return None
    if run.text_encoder or not recipe_named(run.model).is_ours:  # `_repeat` asks a teacher without a pretrained view
        return None
    return replace(run, setup=setup.rival, control="none")


def unlabelled(corpus: Corpus, split: Split, run: Run) -> int:
    """How many training articles this run sees no label of."""
    return int((~is_labelled(fit.run_labels(corpus, split, run))[split.train]).sum())


def as_trained(corpus: Corpus, split: Split, run: Run) -> Run:
    """A teacher alone adds nothing where every article has a label, so such a run is base's, and is trained once."""
    setup = get_setup(run.setup)
    if setup.teacher and not setup.cosine and not unlabelled(corpus, split, run):
        return replace(run, setup="base", control="none")
    return run


def train_all(corpus: Corpus, jobs: dict[str, Job], finished: dict[str, StoredRun], store: RunStore) -> None:
    """Fill `finished`: first with the runs that no other process holds, then by waiting for the rest."""
    if finished:
        tqdm.write(f"Reusing {len(finished)} of {len(jobs)} runs from {store.folder}.", file=sys.stderr)
    twins = {}
    for key, job in jobs.items():
        twin = likely_twin(job.run)
        if twin:
            twins[key] = store.key(corpus, job.split, twin)

    for wait in (False, True):
        waiting = [key for key in jobs if key not in finished]
        for key in sorted(waiting, key=lambda key: (jobs[key].turn, key in twins)):
            twin_key = twins.get(key)
            if twin_key in jobs and twin_key not in finished and not store.load(twin_key):
                continue  # another process is training its twin, which the second pass waits for
            if wait and not store.load(key):
                tqdm.write(f"Waiting for another process to finish {jobs[key].name}.", file=sys.stderr)
            with suppress(Timeout), store.lock(key).acquire(blocking=wait):
                if not store.load(key):
                    progress = f"Run {len(finished) + 1} of {len(jobs)}: {jobs[key].name}. {time_left(jobs, finished)}"
                    tqdm.write(progress.strip(), file=sys.stderr)
                    store.save(key, _repeat(corpus, jobs[key], store) or _train(corpus, jobs[key]))
                stored = store.load(key)  # so that a fresh run and a reused one give the same bytes
                assert stored is not None
                finished[key] = stored


def _repeat(corpus: Corpus, job: Job, store: RunStore) -> StoredRun | None:
    """The outcome of a finished run that learned from exactly the targets that this job would."""
    twin = likely_twin(job.run)
    start = time.monotonic()
    stored = twin and store.load(store.key(corpus, job.split, twin))
    if not stored:
        return None
    labels = fit.run_labels(corpus, job.split, job.run)
    with quiet_package():  # what it says of shuffled audiences would read as a verdict on the real ones
        teacher = teach(job.split.known(corpus), job.split.train, labels, control=job.run.control, seed=job.run.seed)
    if teacher.informative_views:
        return None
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
    details = outcome.details | {"unlabelled": unlabelled(corpus, job.split, job.run)}
    return StoredRun(probabilities, vectors, outcome.history, details, time.monotonic() - start)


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


def job_name(run: Run, fold: int, folds: int) -> str:
    parts = [run.setup] if run.control == "none" else [run.setup, run.control]
    parts.append(f"seed {run.seed}")
    if run.label_fraction < 1:
        parts.append(f"{run.label_fraction * 100:g}% of labels")
    if folds > 1:
        parts.append(f"fold {fold}")
    if run.labels:
        parts.append(f"{run.labels} labels")
    return ", ".join(parts)
