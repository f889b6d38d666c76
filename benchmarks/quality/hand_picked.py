"""Are hand-picked labels noticed, is the prevalence right, and how many of a rare class does `sample` find?

It trains no classifier, and so takes a tenth of the time of `rare_class.py`, whose corpora and labels it shares.
"""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np

from audience_reg import Corpus, label
from audience_reg.data import Split
from audience_reg.study.scoring.test_set import TestSet, prevalence
from audience_reg.study.scoring.weighting import find_weighting
from audience_reg.study.terminal import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora
from _lib.common import parser, record
from _lib.rare_corpora import PICKINGS, PROBLEMS, RARE
from _lib.rare_report import count, percent


def one_run(draw, labels, picking, seed):
    articles = rare_corpora.label_by(picking, draw, labels, seed)
    if articles["label"].nunique() < 2:  # every command refuses that, and says to label the other class
        return {"found": 0.0, "hand_picked": False, "withheld": True, "truth": draw.is_rare.mean()}
    corpus = Corpus.from_tables(articles, draw.shares)
    weighting = find_weighting(corpus, corpus.labels())
    known = np.flatnonzero(corpus.labels() >= 0)
    sample = TestSet.of(corpus, [Split(known[:0], known[:0], known)], weighting)
    counted = articles[articles["sample_round"] > 1] if picking == "sample" else articles.iloc[known]
    return {
        "found": (counted["label"] == RARE).mean(),
        "hand_picked": "not a random sample" in weighting.note,
        "withheld": weighting.is_withheld,
        "truth": draw.is_rare.mean(),
        "printed": prevalence(sample, draw.is_rare[known]),
        "mean_score": np.mean([line["scores"][RARE] for line in label(corpus)]),
    }


def summary(runs):
    given = [run for run in runs if not run["withheld"]]
    return {
        "Rare among 100 labels": percent(run["found"] for run in runs),
        "Said to be hand-picked": count(run["hand_picked"] for run in runs),
        "Withheld or refused": count(run["withheld"] for run in runs),
        "Prevalence": percent(run["truth"] for run in runs),
        "Printed": percent(run["printed"][0] for run in given),
        "Within its interval": count(run["printed"][1] <= run["truth"] <= run["printed"][2] for run in given),
        "Its width": percent(run["printed"][2] - run["printed"][1] for run in given),
        "Mean score of `label`": percent(run["mean_score"] for run in given),
    }


def kept_run(name, picking, seed, work):
    file = work and work / f"{name}-{picking}-{seed}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    run = one_run(rare_corpora.draw_corpus(name, seed), PROBLEMS[name].labels, picking, seed)
    if file:
        work.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(run))
    return run


def main():
    options = parser(__doc__)
    options.add_argument("--work", type=Path, help="a folder that keeps finished runs, so that a run can go on")
    args = options.parse_args()
    quick = args.quick
    results = {}
    with quiet_package():
        if quick:
            results["invented", "even"] = [one_run(rare_corpora.invented(), 40, "even", 0)]
        for name, seed, picking in () if quick else product(PROBLEMS, range(5), PICKINGS):
            results.setdefault((name, picking), []).append(kept_run(name, picking, seed, args.work))
    rows = [{"Corpus": name, "Labels": picking} | summary(runs) for (name, picking), runs in results.items()]
    record("hand_picked", rows, quick)


if __name__ == "__main__":
    main()
