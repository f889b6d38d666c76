"""UNES with 64 labels on new gossipcop articles, by which of their sharers it sees."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from audience_reg import Run, UNESClassifier, make_splits, select_audiences
from audience_reg.data import Split, synthetic_corpus, visible_labels
from audience_reg.study.fit.graphs import fit_unes

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import kept, parser, record

LABELS = 64
DRAWS = 3
FAKE = 0
EVASION = "Five clean accounts"
CLEAN_RECORD = 3  # real articles shared, and no fake one


def cases(corpus, split):
    """The test articles' audiences, by the name of their row."""
    is_fake = corpus.labels() == FAKE
    training = select_audiences(corpus, split.train, size=None)
    shared = training.matrix().T
    is_clean = (shared @ is_fake[split.train] == 0) & (shared @ ~is_fake[split.train] >= CLEAN_RECORD)
    clean = np.array(training.user_ids.to_pylist())[is_clean]
    rng = np.random.default_rng(0)
    return {
        "None": [[]] * len(split.test),
        **{f"First {size}": select_audiences(corpus, split.test, size=size) for size in (1, 5, 20)},
        "All": select_audiences(corpus, split.test, size=None),
        EVASION: [rng.choice(clean, 5, replace=False).tolist() for _ in split.test],
    }


def decisions(corpus, split, setup, seed):
    """For each case, the test articles' classes by one classifier as `train` saves it."""
    labels = visible_labels(corpus, split, seed=seed, count=LABELS)
    with tempfile.TemporaryDirectory() as folder:
        fit_unes(split.known(corpus), replace(split, test=split.test[:0]), Run(setup, seed=seed), labels, Path(folder))
        model = UNESClassifier.from_pretrained(folder)
    texts = corpus.text_column(split.test) if model.reads_text else None
    return {name: model.predict_proba(own, texts=texts).argmax(axis=1) for name, own in cases(corpus, split).items()}


def main():
    quick = parser(__doc__).parse_args().quick
    corpus = synthetic_corpus(150) if quick else held_out.load("gossipcop")
    is_test = held_out.kept_back(corpus)
    at_random = Split(np.flatnonzero(~is_test), np.empty(0, np.int64), np.flatnonzero(is_test))
    [by_time] = make_splits(corpus, "time", test_size=0.2, validation_size=0)
    columns = {
        "`unes`": ("unes", at_random),
        "`unes+text`": ("unes+text", at_random),
        "`unes+text`, later articles": ("unes+text", by_time),
    }
    rows = {}
    for heading, (setup, split) in columns.items():
        truth = corpus.labels()[split.test]
        draw = partial(decisions, corpus, split, setup)
        draws = [kept(f"{setup}-{split.name}-{seed}", partial(draw, seed)) for seed in range(1 if quick else DRAWS)]
        for name in draws[0]:
            row = rows.setdefault(name, {"Sharers": name})
            said = np.array([one[name] for one in draws])
            if name != EVASION:  # only those who spread fakes would try it
                row[heading] = f"{np.mean([100 * f1_score(truth, one, average='macro') for one in said]):.1f}"
            if heading == "`unes+text`":
                row["Fakes that it catches"] = f"{np.mean(said[:, truth == FAKE] == FAKE):.0%}"
    record("graph_unes", list(rows.values()), quick)


if __name__ == "__main__":
    main()
