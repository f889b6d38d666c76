"""Train a comparison's runs, each once, and keep them in its folder under a key of all that decided their outcome."""

import hashlib
import html
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from audience_reg import __version__
from audience_reg.data import Corpus, Split
from audience_reg.data.decision import Outputs
from audience_reg.data.labels import is_labelled, to_logits
from audience_reg.errors import InputError
from audience_reg.models.recipes import is_built_anew
from audience_reg.storage import check_version, require_unused, whole, write_text
from audience_reg.storage.memo import content_hash
from audience_reg.storage.writing import file_digest
from audience_reg.study import fit
from audience_reg.study.compare.plan import SEED_STEP
from audience_reg.study.descriptions import known_under
from audience_reg.study.fit import checks
from audience_reg.study.fit.common_work import CommonWork, teaching_with
from audience_reg.study.fit.evaluation_plan import without_idle_validation
from audience_reg.study.fit.outcome import teacher_details
from audience_reg.study.label import pretrained_vectors
from audience_reg.study.label_figures import LabelFigures
from audience_reg.study.results import Arm, StoredRun, mapped_positions, model_names
from audience_reg.study.rows import whole_corpus, with_label
from audience_reg.study.setups import COSINE_FIELDS, Run
from audience_reg.study.terminal import quiet_package
from audience_reg.training.teacher import AudienceTeacher, teach

FORMAT_VERSION = 1
MARKER = "audience-reg-comparison.json"
CORPUS = "runs/corpus.json"
KEPT_HASHES = 64
OF_THE_TEACHER = ("seed", "labels", "label_fraction", "text_encoder", "class_descriptions")


def _article_hashes(corpus: Corpus) -> np.ndarray:
    """Of each article's text. Ids would not do: unrelated corpora number their articles alike."""
    digests = (hashlib.blake2b(text.as_buffer(), digest_size=8).digest() for text in corpus.text_column())
    return np.frombuffer(b"".join(digests), "<u8")


class RunStore:
    """Several processes may use one store: a run is locked while it trains, and appears whole or not at all."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._file_digest = cache(file_digest)
        try:  # in this order, since another process may be creating the store: it writes the marker first
            require_unused(folder)
        except InputError:
            marker = self.folder / MARKER
            if not marker.exists():
                raise InputError(
                    f"{folder} already exists and holds no comparison. Choose a new or empty folder."
                ) from None
            check_version(folder, json.loads(marker.read_bytes() or "{}").get("format_version", 1), FORMAT_VERSION)

    def require_own(self, corpus: Corpus) -> None:
        """Refuse to replace the results of another corpus. One that has grown, or been corrected, is the same."""
        record = self.folder / CORPUS
        report = self.folder / "report.html"
        if record.exists():
            then = json.loads(record.read_bytes())
            if then["fingerprint"] == corpus.fingerprint:
                return
            other = np.isin(np.array(then["articles"], np.uint64), _article_hashes(corpus)).mean() < 0.5
        elif report.exists():  # only the report says what an older release compared
            page = html.unescape(report.read_text(encoding="utf-8"))
            other = corpus.fingerprint[:16] not in page and f"help on {corpus.name}?" not in page
        else:
            return
        if other:
            raise InputError(
                f"{self.folder} holds a comparison on another corpus than {corpus.name}, whose results would be "
                "replaced. Choose a new folder."
            )

    def create(self, corpus: Corpus) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / MARKER).exists():
            (self.folder / MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n", encoding="utf-8")
        some = np.unique(_article_hashes(corpus))[:KEPT_HASHES].tolist()
        write_text(self.folder / CORPUS, json.dumps({"fingerprint": corpus.fingerprint, "articles": some}) + "\n")

    def write_tables(self, files: dict[str, str]) -> None:
        results = self.folder / "results.csv"
        with self.lock("tables"):
            if not results.exists() or results.read_bytes() != files[results.name].encode():
                (self.folder / "report.html").unlink(missing_ok=True)  # it would tell of other results
            for name, text in files.items():
                write_text(self.folder / name, text)

    def key(self, corpus: Corpus, split: Split, run: Run) -> str:
        run = run.essential()
        settings = asdict(run)
        for name in ("model", "word_vectors", "user_encoder", "text_encoder"):
            if settings[name] and not is_built_anew(settings[name]) and Path(settings[name]).exists():
                settings[name] = self._digest(Path(settings[name]))
        if callable(run.model):
            settings["model"] = run.model.facts.digest
        settings["label_fraction"] = float(settings["label_fraction"])
        rows = split.train, split.validation, split.test
        asked = json.dumps(settings, sort_keys=True, default=str)
        return content_hash(__version__, corpus.fingerprint, rows, asked)[:32]

    def _digest(self, path: Path) -> str:
        """A hash of a file's bytes, or of a model folder's: a model may be retrained in place, or moved."""
        digests = {}
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            parts = file.relative_to(path).parts
            ours = file.resolve().is_relative_to(self.folder.resolve()) and parts
            if file.is_file() and not ours and not any(part.startswith((".", "checkpoint-")) for part in parts):
                digests[parts] = self._file_digest(file)
        return content_hash(digests)

    def lock(self, key: str) -> FileLock:
        """The system releases it when its process dies."""
        return FileLock(self.folder / "runs" / f"{key}.lock")

    def load(self, key: str) -> StoredRun | None:
        """None for a run that is still to do, or whose file was cut short, as by an interrupted copy."""
        try:
            with (self.folder / "runs" / f"{key}.npz").open("rb") as stream, np.load(stream) as file:
                return StoredRun(file["probabilities"], file["vectors"], **json.loads(file["notes"].item()))
        except (FileNotFoundError, BadZipFile, EOFError):
            return None

    def save(self, key: str, run: StoredRun) -> None:
        notes = json.dumps({"history": run.history, "details": run.details, "seconds": run.seconds}, default=str)
        with whole(self.folder / "runs" / f"{key}.npz") as scratch, scratch.open("wb") as stream:
            np.savez_compressed(stream, probabilities=run.probabilities, vectors=run.vectors, notes=notes)


class Job(NamedTuple):
    """One model to train."""

    run: Run
    split: Split
    name: str
    common: CommonWork | None
    twin: str | None = None  # the key of its `likely_twin`
    turn: tuple[Any, ...] = ()  # split, fold and seed: jobs that share views and graph embeddings follow each other

    @property
    def kind(self) -> tuple[str, str, bool]:
        """Jobs of one kind take about equally long."""
        return self.run.setup, self.run.model, bool(self.twin)


def likely_twin(run: Run) -> Run | None:
    """The run that this one repeats if its teacher drops the audience, as a control's nearly always does."""
    setup = run.traits
    if not setup.rival or setup.cosine not in (None, "auto") or run.control == "none" or run.preset:
        return None
    if setup.cosine and set(run.training) & {*COSINE_FIELDS, "teacher_weight"}:  # these hold whatever it finds
        return None
    if run.text_encoder or not run.recipe.is_ours:  # `_train` asks a teacher without a pretrained view
        return None
    return replace(run, setup=setup.rival, control="none")


def train_runs(
    corpus: Corpus, runs: Sequence[Run], splits: dict[str, list[Split]], store: RunStore, spare_validation: bool
) -> dict[Arm, dict[int, list[StoredRun]]]:
    """Every run on every fold, by arm, seed and fold. All are checked before the first is trained."""
    models = model_names(runs)
    jobs: dict[str, Job] = {}  # by the store's key, which runs that would learn the same share
    keys: dict[Arm, dict[int, list[str]]] = {}
    finished: dict[str, StoredRun] = {}
    unchecked = {}
    shared: dict[tuple[Any, ...], list[CommonWork | None]] = {}
    for (name, folds), run in product(splits.items(), runs):
        by_fold = [replace(run, seed=run.seed + SEED_STEP * fold) for fold in range(len(folds))]
        parts = list(map(partial(without_idle_validation, corpus), folds, by_fold)) if spare_validation else folds
        design = (name, *(len(split.train) for split in parts))
        if design not in shared:
            shared[design] = list(map(CommonWork(corpus, parts).for_fold, parts))
        own_keys = []
        for fold, (asked, split, common) in enumerate(zip(by_fold, parts, shared[design], strict=True)):
            trained = _as_trained(corpus, split, asked)
            twin = likely_twin(trained)
            twin_key = store.key(corpus, split, twin) if twin else None
            turn = (name, fold, run.seed, bool(twin))
            key = store.key(corpus, split, trained)
            jobs.setdefault(key, Job(trained, split, _name(run, fold, len(folds)), common, twin_key, turn))
            own_keys.append(key)
            if stored := store.load(key):
                finished[key] = stored
            else:  # runs that differ only in their seed pass or fail together
                unchecked[design, fold, repr(replace(run, seed=0))] = (split, asked)
        if keys.setdefault(Arm.of(run, name, models), {}).setdefault(run.seed, own_keys) != own_keys:
            raise InputError(
                f"Two runs of {run.setup} differ only in settings that results.csv has no column for. "
                "Compare them in separate calls, which may share the output_dir."
            )

    warn_once = cache(checks.logger.warning)
    for split, asked in unchecked.values():
        fit.check(corpus, split, asked, warn_once)
    store.create(corpus)
    _finish(corpus, jobs, finished, store)
    return {arm: {seed: [finished[key] for key in own] for seed, own in keys[arm].items()} for arm in keys}


def _unlabelled(corpus: Corpus, split: Split, run: Run) -> int:
    """How many training articles this run sees no label of."""
    return len(split.train) - len(with_label(split.train, fit.run_labels(corpus, split, run)))


def _as_trained(corpus: Corpus, split: Split, run: Run) -> Run:
    """A teacher alone adds nothing where every article has a label, so such a run is base's, and is trained once."""
    setup = run.traits
    if setup.teacher and not setup.cosine and not _unlabelled(corpus, split, run):
        return replace(run, setup="base", control="none")
    return run


def _finish(corpus: Corpus, jobs: dict[str, Job], finished: dict[str, StoredRun], store: RunStore) -> None:
    """Add the other jobs to those `finished`: first train those that no other process holds, then wait for the rest."""
    if finished:
        tqdm.write(f"Reusing {len(finished)} of {len(jobs)} runs from {store.folder}.", file=sys.stderr)
    for wait, (key, job) in product((False, True), sorted(jobs.items(), key=lambda item: item[1].turn)):
        if key in finished:
            continue
        twin = store.load(job.twin) if job.twin else None
        if job.twin in jobs and not twin:
            continue  # another process is training its twin, which the second pass waits for
        if wait and not store.load(key):
            tqdm.write(f"Waiting for another process to finish {job.name}.", file=sys.stderr)
        with suppress(Timeout), store.lock(key).acquire(blocking=wait):
            if not store.load(key):
                progress = f"Run {len(finished) + 1} of {len(jobs)}: {job.name}.{time_left(jobs, finished)}"
                tqdm.write(progress, file=sys.stderr)
                store.save(key, _train(corpus, job, twin))
            stored = store.load(key)  # so that a fresh run and a reused one give the same bytes
            assert stored
            finished[key] = stored


def _train(corpus: Corpus, job: Job, twin: StoredRun | None) -> StoredRun:
    """Or take the twin's outcome, if it learned from exactly the targets that this job would."""
    run = job.run
    split = job.split
    start = time.monotonic()
    if twin:
        # What it says of shuffled audiences would read as a verdict on the real ones.
        with quiet_package(), teaching_with(job.common):
            teacher = _teach(known_under(split, corpus), split, run)
        if not teacher.informative_views:
            return replace(twin, details=twin.details | teacher_details(teacher), seconds=time.monotonic() - start)

    outcome = fit.fit(corpus, split, run, job.common)
    if not np.isfinite(outcome.probabilities).all():
        raise InputError(f"Training diverged in {job.name}: its predictions are not numbers. Lower learning_rate.")
    vectors = outcome.article_vectors
    vectors = np.empty((0, 0)) if vectors is None else vectors[mapped_positions(len(split.test))]
    details = outcome.details | {"unlabelled": _unlabelled(corpus, split, run)}
    seconds = time.monotonic() - start
    return StoredRun(outcome.probabilities.astype(float), vectors.astype(np.float32), outcome.history, details, seconds)


def _teach(corpus: Corpus, split: Split, run: Run, use_audience: bool = True) -> AudienceTeacher:
    descriptions = run.class_descriptions
    text_vectors, class_vectors = pretrained_vectors(corpus, split.train, run.text_encoder, descriptions)
    return teach(
        corpus,
        split.train,
        fit.run_labels(corpus, split, run),
        use_audience=use_audience,
        control=run.control,
        seed=run.seed,
        text_vectors=text_vectors,
        class_descriptions=descriptions,
        class_vectors=class_vectors,
    )


def judge_shared(corpus: Corpus, run: Run, store: RunStore) -> LabelFigures | None:
    """How good `label` is with this run's labels, with shares and without. Labels that the run hides test it too.

    It reads every article's shares, so it is kept apart from the runs, of which none learns from it.
    """
    every_row = whole_corpus(corpus)
    run = Run("teacher", **{name: getattr(run, name) for name in OF_THE_TEACHER})
    key = store.key(corpus, every_row, run)
    with quiet_package():
        if not store.load(key):
            known = is_labelled(corpus.labels())
            both = [_teach(corpus, every_row, run, with_shares).judged[known] for with_shares in (True, False)]
            store.save(key, StoredRun(np.stack(both), np.empty((0, 0)), [], {}, 0))
        stored = store.load(key)
        assert stored
        outputs = (Outputs(to_logits(one, corpus.task), corpus.task) for one in stored.probabilities)
        figures = LabelFigures.of(corpus, corpus.labels(), *outputs)
    return None if figures.sample.weighting.is_withheld else figures


def time_left(jobs: Mapping[str, Job], finished: Mapping[str, StoredRun]) -> str:
    """From the finished runs of each kind. A kind not yet timed counts as long as the slowest, a twin as nothing."""
    if not finished:
        return ""
    timed = defaultdict(list)
    for key, stored in finished.items():
        timed[jobs[key].kind].append(stored.seconds)
    typical = {kind: median(seconds) for kind, seconds in timed.items()}
    left = [job for key, job in jobs.items() if key not in finished]
    seconds = sum(typical.get(job.kind, 0 if job.twin else max(typical.values())) for job in left)
    rough = any(job.kind not in typical and not job.run.traits.own_model for job in left)
    return f" {'At least' if rough else 'About'} {tqdm.format_interval(seconds)} left."


def _name(run: Run, fold: int, folds: int) -> str:
    is_said = {
        run.setup: True,
        run.control: run.control != "none",
        f"seed {run.seed}": True,
        f"{run.label_fraction * 100:g}% of labels": run.label_fraction < 1,
        f"fold {fold}": folds > 1,
        f"{run.labels} labels": run.labels,
    }
    return ", ".join(filter(is_said.get, is_said))
