"""The runs of few_labels.py: what is trained, and where its predictions are kept."""

import hashlib
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from _lib import held_out
from _lib.common import COMMIT

FEW = 64
FOLDS, SETFIT_FOLDS = 5, 3
FIVE = ["twitter15", "politifact", "gossipcop", "reddit-college", "movielens"]
RIVALLED = ["twitter15", "gossipcop", "reddit-college"]
CURVE = [16, FEW, 256, 1024]
PROLIFIC = [50]


class Arm(NamedTuple):
    setup: str
    labels: int | None = FEW
    control: str = "none"
    most_shares: int | None = None  # accounts that shared more articles than this are removed


DEFAULT, ALONE, SELF, SETFIT = Arm("auto"), Arm("base"), Arm("self-training"), Arm("setfit")
COSINE, TEACHER, SHUFFLED = Arm("graph"), Arm("teacher"), Arm("auto", control="shuffled")
EVERY, EVERY_AUTO = Arm("base", None), Arm("auto", None)
MAIN = [DEFAULT, TEACHER, SELF, COSINE, SHUFFLED, EVERY_AUTO, EVERY, ALONE]
GENRES = [arm._replace(labels=256) for arm in (DEFAULT, SELF, ALONE)]
FIRST = [DEFAULT, SELF, EVERY, ALONE]  # trained on every corpus before the other arms are


def plan():
    """The arms of each corpus and split. The default comes first, so that its time includes all that is remembered."""
    arms = {(name, "kfold"): list(MAIN) for name in held_out.CORPORA}
    for name in RIVALLED:
        arms[name, "kfold"] += [Arm(setup, count) for setup in ("auto", "base") for count in CURVE if count != FEW]
    arms["gossipcop", "kfold"] += [DEFAULT._replace(most_shares=most) for most in PROLIFIC]
    arms |= {("gossipcop", split): [DEFAULT, EVERY, ALONE] for split in ("time", "group")}
    return arms | {("movielens-genres", "kfold"): GENRES}


class Study:
    """One corpus and split. A split with one test set has five draws of the labels in place of five folds."""

    def __init__(self, name, method, folder, quick):
        from audience_reg.data import make_splits

        self.name, self.method, self.folder, self.quick = name, method, folder, quick
        self.corpus = load(name, quick)
        self.splits = make_splits(self.corpus, method, folds=2 if quick else FOLDS, test_size=0.2, validation_size=0)
        self.draws = 2 if quick else FOLDS

    def _job(self, arm, draw):
        from audience_reg import Run
        from audience_reg.study.compare.plan import on_fold
        from audience_reg.study.fit import run_labels

        split = self.splits[draw % len(self.splits)]
        run = on_fold(Run(arm.setup, control=arm.control, labels=arm.labels), draw)
        labels = run_labels(self.corpus, split, run)
        key = hashlib.sha256(b"".join(part.tobytes() for part in (split.train, split.test, labels))).hexdigest()[:12]
        words = (self.name, self.method, *arm, draw, key)
        return split, run, labels, self.folder / f"{'_'.join(map(str, words))}.npz"

    def train(self, arms, draw):
        """One fold's runs together, so that the teacher's views are made once. Another process may have taken it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"{self.name}_{self.method}_{draw}_{arms[0].setup}.lock"
        with suppress(Timeout), FileLock(self.folder / name, timeout=0):
            for arm in arms:
                self._train(arm, draw)

    def _train(self, arm, draw):
        from audience_reg.storage import whole
        from audience_reg.study.fit import fit

        split, run, labels, path = self._job(arm, draw)
        if path.exists():
            return
        corpus = without_prolific(self.corpus, arm.most_shares) if arm.most_shares else self.corpus
        if arm == SETFIT:
            import setfit  # noqa: F401 (so that importing it is not timed)

            from _lib import setfit_rival

        start = time.process_time()
        if arm == SETFIT:
            texts, known = corpus.text_column(), np.flatnonzero(labels >= 0)
            given, tested = (texts.take(rows).to_pylist() for rows in (known, split.test))
            found = setfit_rival.setfit(given, labels[known].tolist(), tested, run.seed)
        else:
            found = fit(corpus, split, replace(run, training={"max_steps": 2}) if self.quick else run).probabilities
        seconds = time.process_time() - start
        with whole(path) as scratch, scratch.open("wb") as file:
            np.savez(file, probabilities=found, seconds=seconds, commit=COMMIT)
        print(f"{self.name}, {self.method} {draw + 1}: {arm} took {seconds:.1f} CPU seconds", flush=True)

    def kept(self, arm):
        """This arm's runs, up to the first that is missing."""
        paths = (self._job(arm, draw)[3] for draw in range(self.draws))
        return [dict(np.load(path)) for path in takewhile(Path.exists, paths)]


@cache
def load(name, quick):
    from audience_reg.data import synthetic_corpus

    return synthetic_corpus(200) if quick else held_out.load(name)


@cache
def without_prolific(corpus, most):
    import pyarrow.compute as pc

    from audience_reg import Corpus

    shares = corpus.table("shares")
    counts = shares.group_by("user_id").aggregate([("article_id", "count_distinct")])
    prolific = counts["user_id"].filter(pc.greater(counts["article_id_count_distinct"], most))
    shares = shares.filter(pc.invert(pc.is_in(shares["user_id"], prolific)))
    return Corpus.from_tables(corpus.table("articles"), shares, name=corpus.name)
