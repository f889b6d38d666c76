"""Does each of our models score the same on 1, 4 and 8 devices? Test macro-F1 with 64 labels, over three seeds.

Steps of gradient accumulation stand for the devices. The tests show that both give the same updates.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from audience_reg import Run, make_splits
from audience_reg.data import synthetic_corpus
from audience_reg.study.fit import fit
from audience_reg.study.fit.api import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import parser, record

CASES = {"ngrams": "reddit-college", "cnn": "twitter15", "han": "twitter15"}
DEVICES = (1, 4, 8)


def score(corpus, split, model, devices, seed, quick):
    training = {"gradient_accumulation_steps": devices, **({"max_steps": 1} if quick else {})}
    with quiet_package():
        outcome = fit(corpus, split, Run(model=model, labels=64, seed=seed, training=training))
    return 100 * f1_score(corpus.labels()[split.test], outcome.probabilities.argmax(1), average="macro")


def row(model, name, quick):
    corpus = synthetic_corpus(120) if quick else held_out.load(name)
    [split] = make_splits(corpus, "stratified", test_size=0.2, validation_size=0)
    seeds = range(1 if quick else 3)
    means = np.mean([[score(corpus, split, model, devices, seed, quick) for devices in DEVICES] for seed in seeds], 0)
    cells = {f"{devices} ×": f"{mean:.1f}" for devices, mean in zip(DEVICES, means, strict=True)}
    print(model, cells, file=sys.stderr, flush=True)
    return {"Model": model, "Corpus": name, **cells, "Largest gap": f"{np.ptp(means):.1f}"}


def main():
    quick = parser(__doc__).parse_args().quick
    cases = {"ngrams": "invented"} if quick else CASES
    record("batches", [row(model, name, quick) for model, name in cases.items()], quick)


if __name__ == "__main__":
    main()
