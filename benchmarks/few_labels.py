"""What audiences are worth with few labels: the same defaults on every corpus, in five folds.

Trains the runs that benchmarks/runs/ lacks, then records every score that has all of its runs, and draws the picture.
"""

import logging

from common import HERE, parser
from few_labels_report import TABLES, draw, record
from few_labels_runs import ALONE, DEFAULT, RIVALLED, SETFIT, SETFIT_FOLDS, Study, plan
from studies import scratch

SPLIT = {"seed": 42, "test_size": 0.25, "validation_size": 0.05}  # for teacher_follows.py


def main():
    options = parser(__doc__)
    corpora = list(dict.fromkeys(name for name, _ in plan()))
    options.add_argument("--corpora", nargs="+", choices=corpora, help="train only these, and record nothing")
    options.add_argument("--setfit", action="store_true", help="train only SetFit, and record nothing")
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)

    planned = {("gossipcop", "kfold"): [DEFAULT, ALONE]} if args.quick else plan()
    if args.setfit:
        planned = {(name, "kfold"): [SETFIT] for name in RIVALLED}
    folder = scratch() if args.quick else HERE / "runs" / "few-labels"
    studies = {}
    for (name, method), arms in planned.items():
        if name in (args.corpora or corpora):
            study = Study(name, method, folder, args.quick)
            studies[study] = arms
            for number in range(SETFIT_FOLDS if args.setfit else study.draws):
                for arm in arms:  # fold by fold, so that the teacher's views are made once for each
                    study.train(arm, number)
    if not args.corpora and not args.setfit:
        record(studies, args.quick)
        draw((scratch() if args.quick else HERE.parent / "docs") / "few-labels.png")
        print(*(table() for table in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
