"""What the cosine losses give a CNN on their own, without the teacher, in five folds.

Users are their ids. Finished runs are kept under benchmarks/runs/.
"""

import sys
from pathlib import Path

from audience_reg import Run, make_splits
from audience_reg.data import synthetic_corpus
from audience_reg.study.compare import run_comparison

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import HERE, parser, record
from _lib.studies import points, scratch

LABELS = {"twitter15": {"label_fraction": 0.1}, "gossipcop": {"labels": 64}, "reddit-college": {"labels": 64}}
ARMS = {"Labels alone": ("base", "none"), "Shuffled": ("graph", "shuffled"), "Cosine losses": ("graph", "none")}


def main():
    quick = parser(__doc__).parse_args().quick
    table = []
    for name, labels in list(LABELS.items())[: 1 if quick else None]:
        corpus = synthetic_corpus(100) if quick else held_out.load(name)
        if len(corpus.follows):  # `graph` would take its vectors from those
            corpus = type(corpus).from_tables(corpus.table("articles"), corpus.table("shares"))
        training = {"max_steps": 1} if quick else {}
        runs = [Run(setup, "cnn", control, training=training, **labels) for setup, control in ARMS.values()]
        splits = make_splits(corpus, "kfold", folds=2 if quick else 5, validation_size=0)
        folder = (scratch() if quick else HERE / "runs") / f"cosine-{name}"
        comparison = run_comparison(corpus, runs, splits, output_dir=folder)
        row = {"Corpus": name, "Labels": labels.get("labels", "10%")}
        for heading, (setup, control) in ARMS.items():
            row[heading] = f"{100 * comparison.interval(setup, control=control).estimate:.1f}"
        for heading, other in {"Gain over labels alone": "base", "Gain over shuffled": "shuffled"}.items():
            row[heading] = points(comparison.difference("graph", other)._asdict())
        table.append(row)
        print(row, flush=True)
    record("cosine", table, quick)


if __name__ == "__main__":
    main()
