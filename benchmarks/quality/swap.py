"""What does changing `Trainer` to `AudienceTrainer` gain for MiniLM with 64 labels, and which part gains it?

Every script has `Trainer`'s default batch of 8 and rate of 5e-5, and reads 64 tokens. Scores are macro-F1 of the
classifier's decisions, as means of three draws.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.held_out import table
from _lib.pretrained import WITHOUT_COSINE, Draw, score

CORPORA = ["twitter15", "gossipcop", "reddit-college", "movielens"]
STEPS = 200
DRAWS = 3


def stock(draw, steps):
    return draw.answers(draw.stock_trainer(max_steps=steps))


def swap(draw, steps, **settings):
    rows = draw.rows(draw.split.train)
    return draw.answers(draw.audience_trainer(rows, draw.corpus.shares, max_steps=steps, **settings))


def self_training(draw, steps):
    return draw.answers(draw.audience_trainer(draw.rows(draw.split.train), None, max_steps=steps))


def probe_on_labels(draw, steps):
    """The head from the 64 labels alone, and no fine-tuning."""
    trainer = draw.audience_trainer(draw.rows(draw.labelled), None, max_steps=1, learning_rate=0.0, **WITHOUT_COSINE)
    return draw.answers(trainer)


def main():
    options = parser(__doc__)
    options.add_argument("tables", nargs="*", default=["gain", "parts"], help="gain, parts or both")
    args = options.parse_args()
    steps = 2 if args.quick else STEPS

    def scores(arm, **settings):
        """For each corpus, and then their mean."""
        key = "-".join([arm.__name__, *settings])
        answer = partial(arm, steps=steps, **settings)
        found = [score(Draw.several(name, DRAWS, args.quick), key, answer) for name in CORPORA]
        return np.vstack([found, np.mean(found, axis=0)])

    ours = scores(swap)
    if "gain" in args.tables:
        theirs = scores(stock)
        columns = {"`Trainer`": theirs, "Probe on the labels alone": scores(probe_on_labels), "`AudienceTrainer`": ours}
        record("swap", table([*CORPORA, "Mean"], columns, {"Gain over `Trainer`": ours - theirs}), args.quick)
    if "parts" in args.tables:
        text, teacher = scores(self_training), scores(swap, **WITHOUT_COSINE)
        columns = {"Self-training": text, "Teacher, no cosine losses": teacher, "`AudienceTrainer`": ours}
        gains = {"Gain from audiences": ours - text, "Of which cosine losses": ours - teacher}
        record("swap-parts", table([*CORPORA, "Mean"], columns, gains), args.quick)


if __name__ == "__main__":
    main()
