"""From the runs of few_labels.py to scores with intervals, in a result file for each corpus and one for SetFit."""

import numpy as np

from _lib.common import provenance
from _lib.few_labels_runs import (
    ALONE,
    COSINE,
    DEFAULT,
    EVERY,
    EVERY_AUTO,
    FROZEN,
    GENRES,
    SELF,
    SETFIT,
    SHUFFLED,
    TEACHER,
    WITHOUT_PROLIFIC,
    Arm,
)
from _lib.held_out import kept_back
from _lib.studies import rounded, save

BALANCED = Arm("setfit-balanced")
BESIDE_SETFIT = "beside SetFit"
PAIRS = [
    *((DEFAULT, other) for other in (ALONE, SELF, SHUFFLED, TEACHER, EVERY, FROZEN, SETFIT, BALANCED)),
    (WITHOUT_PROLIFIC, ALONE),
    (WITHOUT_PROLIFIC, EVERY),
    (GENRES[0], GENRES[1]),
    (COSINE, ALONE),
    (SHUFFLED, SELF),
    (EVERY_AUTO, EVERY),
]


def label(arm, other=None):
    name = " ".join(str(part) for part in arm if part not in (None, "none"))
    return name if other is None else f"{name} - {label(other)}"


def record(name, studies, quick):
    """Record these finished studies as one result, and return its path. `name` is a corpus, or "setfit"."""
    cells = []
    every_run = []
    for study in studies:
        runs = {arm: study.kept(arm) for arm in study.arms}
        every_run += [run for kept in runs.values() for run in kept]
        if SETFIT in runs:
            both_heads = runs[SETFIT]
            for head, arm in enumerate((SETFIT, BALANCED)):
                runs[arm] = [run | {"probabilities": run["probabilities"][head]} for run in both_heads]
            cells += _cells(study, runs, "all", split=BESIDE_SETFIT, folds=study.draws)
        else:
            cells += _cells(study, runs, "all", split=study.method)
            cells += _cells(study, runs, "kept back", split=study.method)
    options = "--setfit" if name == "setfit" else f"--corpora {name}"
    head = provenance() | {
        "command": f"python benchmarks/quality/few_labels.py {options}",
        "cpu_seconds": round(sum(float(run["seconds"]) for run in every_run)),
        "trained_at": sorted({str(run["commit"]) for run in every_run}),
    }
    return save(f"few_labels-{name}", head, cells, quick=quick, is_whole=True)


def _cells(study, runs, articles, **where):
    """Each arm's score and each pair's difference, on "all" test articles or on those "kept back"."""
    from audience_reg.study.scoring.significance import interval, measure
    from audience_reg.study.scoring.test_set import TestSet

    rows = np.concatenate([split.test for split in study.splits])
    places = np.arange(len(rows)) if articles == "all" else np.flatnonzero(kept_back(study.corpus)[rows])
    sample = TestSet.of(study.corpus, study.splits).take(places)
    scores = {}
    for arm, kept in runs.items():
        found = [run["probabilities"] for run in kept]
        by_seed = np.concatenate(found)[None] if len(study.splits) > 1 else np.stack(found)
        scores[arm] = measure(sample, by_seed[:, places])["macro_f1"]

    where = {"corpus": study.name, **where, "articles": articles}
    for arm, score in scores.items():
        seconds = round(float(np.mean([run["seconds"] for run in runs[arm]])), 1)
        yield where | {"score": label(arm)} | rounded(interval(sample, score)) | {"seconds": seconds}
    for arm, other in PAIRS:
        if arm in scores and other in scores:
            yield where | {"score": label(arm, other)} | rounded(interval(sample, scores[arm] - scores[other]))
