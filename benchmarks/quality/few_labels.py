"""What audiences are worth with few labels: the same defaults on every corpus, in five folds.

Trains the runs that benchmarks/runs/ lacks, records each corpus once it has all of its runs, and draws the picture.
Several processes share the folds out.
"""

import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import HERE, RESULTS, parser, scratch
from _lib.few_labels_report import TABLES, draw
from _lib.few_labels_runs import ALONE, DEFAULT, FROZEN, RIVALLED, SETFIT, SETFIT_FOLDS, Study, plan
from _lib.few_labels_scores import record


def results(args):
    """Each result's name and studies. A corpus is read only when its turn comes."""
    folder = HERE / "runs" / "few-labels"
    if args.quick:
        yield "gossipcop", [Study("gossipcop", "kfold", [DEFAULT, ALONE, FROZEN], scratch(), quick=True)]
    elif args.setfit:
        import setfit  # noqa: F401 (now, so that importing it is not timed)

        arms = [DEFAULT, SETFIT]
        yield "setfit", [Study(name, "kfold", arms, folder, quick=False, draws=SETFIT_FOLDS) for name in RIVALLED]
    else:
        for name in args.corpora:
            yield name, [Study(name, split, arms, folder, quick=False) for split, arms in plan()[name].items()]


def main():
    options = parser(__doc__)
    options.add_argument("--corpora", nargs="+", choices=plan(), default=list(plan()))
    options.add_argument("--setfit", action="store_true", help="hold the default against SetFit: pip install setfit")
    options.add_argument("--finished", action="store_true", help="train nothing, and record what is finished")
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)

    for name, studies in results(args):
        if not args.finished:
            for study in studies:
                study.train()
        if all(study.is_finished() for study in studies):
            folder = record(name, studies, args.quick).parent
            draw((HERE if folder == RESULTS else folder) / "few-labels.png")
        else:
            print(f"{name} lacks some runs, and is not recorded. Once they have ended, run this again.")
    print(*(table() for table in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
