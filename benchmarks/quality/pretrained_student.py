"""MiniLM as the model of `train`, with 64 labels: the default setup against labels alone, in five folds.

Finished runs are kept under benchmarks/runs/.
"""

import logging
import sys
from pathlib import Path

import numpy as np

from audience_reg import Run, make_splits
from audience_reg.data import synthetic_corpus
from audience_reg.study.compare.plan import on_fold
from audience_reg.study.compare.significance import TestSet, interval, measure
from audience_reg.study.fit import fit

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import HERE, parser, record
from _lib.invented import tiny_bert
from _lib.studies import points, scratch

LABELS = 64


def main():
    options = parser(__doc__)
    options.add_argument("--corpora", nargs="+", default=["movielens"])
    options.add_argument("--max_length", type=int, help="tokens of each article")
    options.add_argument("--bf16", action="store_true")
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)
    model = str(tiny_bert()) if args.quick else "sentence-transformers/all-MiniLM-L6-v2"
    training = {"max_steps": 2} if args.quick else {"bf16": args.bf16}
    folder = scratch() if args.quick else HERE / "runs" / "pretrained-student"
    folder.mkdir(parents=True, exist_ok=True)
    table = []
    for name in ["synthetic"] if args.quick else args.corpora:
        corpus = synthetic_corpus(120) if args.quick else held_out.load(name)
        splits = make_splits(corpus, "kfold", validation_size=0)[: 2 if args.quick else None]
        found = {"base": [], "auto": []}
        for number, split in enumerate(splits):
            for setup, parts in found.items():
                path = folder / f"{name}-{setup}-{number}-{args.max_length}{'-bf16' * args.bf16}.npy"
                if not path.exists():
                    run = Run(setup, model, labels=LABELS, max_length=args.max_length, training=training)
                    np.save(path, fit(corpus, split, on_fold(run, number)).probabilities)
                parts.append(np.load(path))
        sample = TestSet.of(corpus, splits)
        alone, taught = (measure(sample, np.concatenate(parts)[None])["macro_f1"] for parts in found.values())
        table.append(
            {
                "Corpus": name,
                "Labels alone": f"{100 * alone.by_seed[0]:.1f}",
                "Default": f"{100 * taught.by_seed[0]:.1f}",
                "Gain (95% interval)": points(interval(sample, taught - alone)._asdict()),
            }
        )
    record("pretrained_student", table, args.quick)


if __name__ == "__main__":
    main()
