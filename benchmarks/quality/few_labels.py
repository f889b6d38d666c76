"""What audiences are worth with few labels: the same defaults on every corpus, in five folds.

Trains the runs that benchmarks/runs/ lacks, then records every score that has all of its runs, and draws the picture.
Several processes share the folds out.
"""

import logging
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import HERE, parser
from _lib.few_labels_report import TABLES, draw, record
from _lib.few_labels_runs import ALONE, DEFAULT, FIRST, RIVALLED, SETFIT, SETFIT_FOLDS, Study, plan
from _lib.studies import scratch


def main():
    options = parser(__doc__)
    corpora = list(dict.fromkeys(name for name, _ in plan()))
    options.add_argument("--corpora", nargs="+", choices=corpora, help="train only these, and record nothing")
    options.add_argument("--setfit", action="store_true", help="train only SetFit, and record nothing")
    options.add_argument("--finished", action="store_true", help="train nothing, and record what is finished")
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)

    planned = {("gossipcop", "kfold"): [DEFAULT, ALONE]} if args.quick else plan()
    if args.setfit:
        planned = {(name, "kfold"): [SETFIT] for name in RIVALLED}
    folder = scratch() if args.quick else HERE / "runs" / "few-labels"
    chosen = {key: arms for key, arms in planned.items() if key[0] in (args.corpora or corpora)}
    studies = {Study(*key, folder, args.quick): arms for key, arms in chosen.items()}
    if args.setfit:
        for number, study in product(range(SETFIT_FOLDS), studies):
            study.train([SETFIT], number)
    elif not args.finished:
        for first, (study, arms) in product((True, False), studies.items()):
            arms = [arm for arm in arms if (arm in FIRST) == first]
            for number in range(study.draws if arms else 0):
                study.train(arms, number)
    if not args.corpora and not args.setfit:
        record(studies, args.quick)
        draw((scratch() if args.quick else HERE.parent / "docs") / "few-labels.png")
        print(*(table() for table in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
