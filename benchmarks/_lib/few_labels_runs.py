"""The runs of few_labels.py: what is trained, and where its predictions are kept."""

import hashlib
import time
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from filelock import FileLock, Timeout

from _lib import held_out
from _lib.common import COMMIT
from audience_reg import Corpus, Run, make_splits
from audience_reg.data import synthetic_corpus, visible_labels

FEW = 64
FOLDS = 5
SETFIT_FOLDS = 3
FIVE = ["twitter15", "politifact", "gossipcop", "reddit-college", "movielens"]  # picked for their audiences
OTHERS = ["pheme", "onstartups", "congress-bills"]
RIVALLED = ["twitter15", "gossipcop", "reddit-college"]  # by SetFit, which is slow
CURVED = ["gossipcop", "reddit-college", "twitter15", "onstartups"]
CURVE = [16, FEW, 256, 1024]
PROLIFIC = 50


class Arm(NamedTuple):
    setup: str
    labels: int | None = FEW
    control: str = "none"
    most_shares: int | None = None  # accounts that shared more articles than this are removed


DEFAULT = Arm("auto")
ALONE = Arm("base")
SELF = Arm("self-training")
COSINE = Arm("graph")
TEACHER = Arm("teacher")
SHUFFLED = Arm("auto", control="shuffled")
EVERY = Arm("base", None)
EVERY_AUTO = Arm("auto", None)
WITHOUT_PROLIFIC = Arm("auto", most_shares=PROLIFIC)
FROZEN = Arm("frozen-minilm")
SETFIT = Arm("setfit")
GENRES = [arm._replace(labels=256) for arm in (DEFAULT, SELF, ALONE)]


def plan():
    """The arms of each corpus, by split. The default comes first, so that its time includes all that is remembered."""
    main = [DEFAULT, TEACHER, SELF, COSINE, SHUFFLED, EVERY_AUTO, EVERY, ALONE, FROZEN]
    arms = {name: {"kfold": list(main)} for name in FIVE + OTHERS}
    for name in CURVED:
        arms[name]["kfold"] += [Arm(setup, count) for setup in ("auto", "base") for count in CURVE if count != FEW]
    arms["gossipcop"]["kfold"].append(WITHOUT_PROLIFIC)
    for split in ("time", "group"):
        arms["gossipcop"][split] = [DEFAULT, EVERY, ALONE]
    arms["movielens-genres"] = {"kfold": GENRES}
    return arms


class Study:
    """Some arms on one corpus and split. A split with one test set has draws of the labels in place of folds."""

    def __init__(self, name, method, arms, folder, *, quick, draws=FOLDS):
        self.name = name
        self.method = method
        self.arms = arms
        self.folder = folder
        self.quick = quick
        self.draws = 2 if quick else draws
        self.corpus = load(name, quick)
        splits = make_splits(self.corpus, method, folds=2 if quick else FOLDS, test_size=0.2, validation_size=0)
        self.splits = splits[: self.draws]

    def train(self):
        """Each draw's runs together, so that the teacher's views are made once. Another process may have taken it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for draw in range(self.draws):
            lock = FileLock(self.folder / f"{self.name}_{self.method}_{draw}.lock", timeout=0)
            with suppress(Timeout), lock:
                for arm in self.arms:
                    self._train(arm, draw)

    def kept(self, arm):
        """This arm's runs, up to the first that is missing."""
        paths = (self._job(arm, draw).path for draw in range(self.draws))
        return [dict(np.load(path)) for path in takewhile(Path.exists, paths)]

    def is_finished(self):
        return all(self._job(arm, draw).path.exists() for arm in self.arms for draw in range(self.draws))

    def _job(self, arm, draw):
        split = self.splits[draw % len(self.splits)]
        seed = 42 + 10_000 * draw  # as `compare` seeds its folds
        labels = visible_labels(self.corpus, split, seed=seed, count=arm.labels)
        digest = hashlib.sha256(f"{version('audience-reg')} {self.corpus.fingerprint}".encode())
        for part in (split.train, split.test, labels):
            digest.update(part.tobytes())
        words = (self.name, self.method, *arm, draw, digest.hexdigest()[:12])
        return Job(split, seed, labels, self.folder / f"{'_'.join(map(str, words))}.npz")

    def _train(self, arm, draw):
        job = self._job(arm, draw)
        if job.path.exists():
            return
        predict = {SETFIT: self._setfit, FROZEN: self._frozen}.get(arm, self._ours)
        start = time.process_time()
        probabilities = predict(arm, job)
        seconds = time.process_time() - start
        unfinished = job.path.with_suffix(".unfinished.npz")
        np.savez(unfinished, probabilities=probabilities, seconds=seconds, commit=COMMIT)
        unfinished.replace(job.path)
        print(f"{self.name}, {self.method} {draw + 1}: {arm} took {seconds:.1f} CPU seconds", flush=True)

    def _ours(self, arm, job):
        from audience_reg.study.fit import fit

        corpus = without_prolific(self.corpus, arm.most_shares) if arm.most_shares else self.corpus
        training = {"max_steps": 2} if self.quick else {}
        run = Run(arm.setup, control=arm.control, labels=arm.labels, seed=job.seed, training=training)
        return fit(corpus, job.split, run).probabilities

    def _setfit(self, arm, job):
        from _lib import rivals

        texts = np.array(self.corpus.texts(), dtype=object)
        known = job.labels >= 0
        return rivals.setfit(
            texts[known].tolist(), job.labels[known].tolist(), texts[job.split.test].tolist(), job.seed
        )

    def _frozen(self, arm, job):
        from _lib import rivals

        known = job.labels >= 0
        classes = len(self.corpus.label_names)
        return rivals.linear_probe(self._vectors[known], job.labels[known], self._vectors[job.split.test], classes)

    @cached_property
    def _vectors(self):
        from _lib import invented, rivals

        return rivals.encode(self.corpus.texts(), invented.tiny_bert() if self.quick else rivals.MINILM)


class Job(NamedTuple):
    split: object
    seed: int
    labels: np.ndarray  # (articles,), and -1 where the run sees none
    path: Path  # of its predictions


@cache
def load(name, quick):
    return synthetic_corpus(200) if quick else held_out.load(name)


@cache
def without_prolific(corpus, most):
    shares = corpus.table("shares")
    counts = shares.group_by("user_id").aggregate([("article_id", "count_distinct")])
    prolific = counts["user_id"].filter(pc.greater(counts["article_id_count_distinct"], most))
    shares = shares.filter(pc.invert(pc.is_in(shares["user_id"], prolific)))
    return Corpus.from_tables(corpus.table("articles"), shares, name=corpus.name)
