"""How often do intervals hold the truth, where a class is rare? Stand-ins on cached features allow many draws."""

import sys
from itertools import product
from pathlib import Path

import numpy as np

from audience_reg.study.scoring.significance import measure, of_finished
from audience_reg.study.scoring.test_set import prevalence
from audience_reg.study.scoring.thresholds import of_flags, top_share

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora, rare_report, stand_ins
from _lib.common import parser, record
from _lib.rare_corpora import PROBLEMS, RARE

LABELS = 150
DRAWS = 100
GAINS = {"average_precision": "Gain in average precision", "macro_f1": "Gain in macro-F1"}


def one_run(draw, kernels, labels, picking, rng):
    """The figures of the learner with audiences, and its gains over labels alone. None with under two rare labels."""
    rows, weights = stand_ins.label(kernels, draw.is_rare, labels, rng, at_random=picking == "random")
    if draw.is_rare[rows].sum() < 2:
        return None
    sample = stand_ins.labelled(draw.is_rare, rows, weights)

    def learn(learner):
        folded, new = stand_ins.cross_validated(kernels[learner], rows, sample, draw.is_rare)
        truth = draw.truth_about(new[:, 1], stand_ins.decided(new, sample)[:, 1])
        return folded, measure(sample, folded[None], stand_ins.decided(folded, sample)), truth

    scores, ours, truth = learn("audiences")
    _, theirs, their_truth = learn("labels alone")
    is_rare = sample.truth[:, 1]
    decided = of_flags(sample, is_rare, stand_ins.decided(scores, sample)[:, 1])
    printed = {f"{name}_{RARE}": figure for name, figure in decided.items()}
    printed[f"prevalence_{RARE}"] = prevalence(sample, is_rare)
    printed["top_precision"] = of_flags(sample, is_rare, top_share(scores[:, 1], 0.05, weights))["precision"]
    for metric, heading in GAINS.items():
        printed[metric] = of_finished(sample, ours[metric])
        printed[heading] = of_finished(sample, ours[metric] - theirs[metric])
        truth[heading] = truth[metric] - their_truth[metric]
    return {"printed": printed, "truth": truth}


def row(runs):
    return rare_report.intervals(runs) | {heading: rare_report.coverage(runs, heading) for heading in GAINS.values()}


def main():
    args = parser(__doc__).parse_args()
    labels, draws = (60, 2) if args.quick else (LABELS, DRAWS)
    rng = np.random.default_rng(0)
    results = {}
    for name in ["invented"] if args.quick else PROBLEMS:
        draw = rare_corpora.invented() if args.quick else rare_corpora.draw_corpus(name, 0)
        kernels = stand_ins.kernels(draw)
        for picking, _ in product(["sample", "random"], range(draws)):
            if run := one_run(draw, kernels, labels, picking, rng):
                results.setdefault((name, picking), []).append(run)
    record("intervals", rare_report.table(results, row), args.quick)


if __name__ == "__main__":
    main()
