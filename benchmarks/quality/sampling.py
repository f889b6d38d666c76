"""Do three rounds of `sample` estimate a rare class's share without bias, and do their intervals hold it?

It labels one corpus again and again. The articles stay the same, so the work on their texts and shares is done once.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from audience_reg import Corpus
from audience_reg.data import Split
from audience_reg.data.ingest.samples import DRAW_COLUMNS
from audience_reg.data.labels import hide
from audience_reg.study.sampling import draw_round
from audience_reg.study.scoring.test_set import TestSet, prevalence
from audience_reg.study.scoring.weighting import weigh_drawn

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora
from _lib.common import parser, record
from _lib.rare_corpora import RARE, ROUNDS

CORPUS = "reddit-college"
SIZE = 50  # of a round


def one_draw(corpus, size, seed):
    """After each round: the estimate, the ends of its interval, and the share of the rare class in that sheet."""
    truth = corpus.labels()
    is_rare = truth == corpus.label_names.index(RARE)
    rows = np.arange(len(truth))
    draws = pd.DataFrame(np.nan, rows, list(DRAW_COLUMNS))
    labels = hide(truth, rows)
    for number in range(1, ROUNDS + 1):
        pool = np.flatnonzero(labels < 0)
        drawn, _ = draw_round(corpus, labels, pool, size, np.random.default_rng([seed, number]))
        draws.update(drawn.assign(sample_round=number))
        draws.loc[pool, ["sample_first", "sample_last"]] = 1, number
        labels[drawn.index] = truth[drawn.index]

        known = np.flatnonzero(labels >= 0)
        weighting = weigh_drawn(corpus, labels, rows, draws, labels >= 0)
        sample = TestSet.of(corpus, [Split(known[:0], known[:0], known)], weighting)
        yield *prevalence(sample, is_rare[known]), is_rare[drawn.index].mean()


def main():
    options = parser(__doc__)
    options.add_argument("--draws", type=int, default=250)
    args = options.parse_args()
    draw = rare_corpora.invented() if args.quick else rare_corpora.draw_corpus(CORPUS, 0)
    corpus = Corpus.from_tables(draw.articles, draw.shares)
    draws, size = (2, 20) if args.quick else (args.draws, SIZE)
    results = 100 * np.array([list(one_draw(corpus, size, seed)) for seed in range(draws)])
    truth = 100 * draw.is_rare.mean()
    rows = [
        {
            "Rounds": number,
            "Rare in the last sheet": f"{found.mean():.1f}",
            "Prevalence": f"{truth:.2f}",
            "Mean estimate": f"{estimates.mean():.2f}",
            "Its standard error": f"{estimates.std(ddof=1) / np.sqrt(draws):.2f}",
            "Within the interval": f"{((low <= truth) & (truth <= high)).sum()} of {draws}",
            "Its width": f"{(high - low).mean():.1f}",
        }
        for number, (estimates, low, high, found) in enumerate(results.transpose(1, 2, 0), start=1)
    ]
    record("sampling", rows, args.quick)


if __name__ == "__main__":
    main()
