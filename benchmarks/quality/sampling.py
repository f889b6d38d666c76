"""What do the labels of `sample` measure?

rounds   Do three rounds estimate a rare class's share without bias, and do their intervals hold it?
models   How well do 100 more labels from `sample --models` measure the top 5% of new articles, and compare classifiers?

Each labels one corpus again and again. The articles stay the same, so the work on their texts and shares is done once.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import Ridge

from audience_reg import Corpus
from audience_reg.data import Split
from audience_reg.data.ingest.samples import DRAW_COLUMNS
from audience_reg.data.labels import hide
from audience_reg.features import WORDS, Tfidf
from audience_reg.study.sampling import draw_flagged, draw_round, sheet_columns
from audience_reg.study.scoring.significance import gains
from audience_reg.study.scoring.test_set import TestSet, prevalence
from audience_reg.study.scoring.thresholds import of_flags
from audience_reg.study.scoring.weighting import Weighting, judge_quietly, weigh_drawn

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora
from _lib.common import parser, record
from _lib.rare_corpora import PROBLEMS, RARE, ROUNDS

CORPUS = "reddit-college"
SIZE = 50  # of a round
NEW = 2000  # articles
MORE_LABELS = 100
BUDGET = 0.05
GAP = 0.15  # in precision, between the two classifiers
SHEETS = 6  # for each pair of classifiers


def rounds_of(corpus, size, seed):
    """After each round: the labels so far, the columns of all draws, and the rows of the last."""
    truth = corpus.labels()
    draws = pd.DataFrame(np.nan, range(len(truth)), list(DRAW_COLUMNS))
    labels = hide(truth, draws.index)
    for number in range(1, ROUNDS + 1):
        pool = np.flatnonzero(labels < 0)
        drawn, _ = draw_round(corpus, labels, pool, size, np.random.default_rng([seed, number]))
        draws.update(drawn.assign(sample_round=number))
        draws.loc[pool, ["sample_first", "sample_last"]] = 1, number
        labels[drawn.index] = truth[drawn.index]
        yield labels, draws, drawn.index


def estimates(corpus, size, seed):
    """After each round: the estimate, the ends of its interval, and the share of the rare class in that sheet."""
    is_rare = corpus.labels() == corpus.label_names.index(RARE)
    for labels, draws, last in rounds_of(corpus, size, seed):
        known = np.flatnonzero(labels >= 0)
        weighting = weigh_drawn(corpus, labels, np.arange(len(labels)), draws, labels >= 0)
        sample = TestSet.of(corpus, [Split(known[:0], known[:0], known)], weighting)
        yield *prevalence(sample, is_rare[known]), is_rare[last].mean()


def rounds(quick):
    draw = rare_corpora.invented() if quick else rare_corpora.draw_corpus(CORPUS, 0)
    corpus = Corpus.from_tables(draw.articles, draw.shares)
    draws, size = (2, 20) if quick else (80, SIZE)
    results = 100 * np.array([list(estimates(corpus, size, seed)) for seed in range(draws)])
    truth = 100 * draw.is_rare.mean()
    rows = [
        {
            "Rounds": number,
            "Rare in the last sheet": f"{found.mean():.1f}",
            "Prevalence": f"{truth:.2f}",
            "Mean estimate": f"{estimated.mean():.2f}",
            "Its standard error": f"{estimated.std(ddof=1) / np.sqrt(draws):.2f}",
            "Within the interval": f"{((low <= truth) & (truth <= high)).sum()} of {draws}",
            "Its width": f"{(high - low).mean():.1f}",
        }
        for number, (estimated, low, high, found) in enumerate(results.transpose(1, 2, 0), start=1)
    ]
    record("sampling", rows, quick)


def two_weeks(draw, count):
    """A team's articles, and so many new ones with the same mix. The team gives up some if there are too few."""
    everything = pd.concat([draw.articles, draw.new], ignore_index=True)
    is_rare = everything["label"] == RARE
    rare = round(count * draw.is_rare.mean())
    new = pd.concat([everything[is_rare].tail(rare), everything[~is_rare].tail(count - rare)])
    return draw.articles.drop(new.index, errors="ignore"), new.sample(frac=1, random_state=0)


def top(odds):
    return stats.rankdata(-odds, "ordinal") <= BUDGET * len(odds)


def blurred(odds, is_rare, gap, rng):
    """The same classifier with as much noise as brings its precision nearest to `gap` below its own."""
    noise = rng.standard_normal(len(odds)) * odds.std()
    rivals = [odds + scale * noise for scale in np.geomspace(0.1, 30, 120)]
    wanted = is_rare[top(odds)].mean() - gap
    return min(rivals, key=lambda rival: abs(is_rare[top(rival)].mean() - wanted))


def one_sheet(odds, is_rare, way, size, rng):
    """What `score` says of the first of two classifiers, with one sheet drawn in this way."""
    nothing = np.zeros(len(is_rare), bool)
    if way == "at random":
        sheet = sheet_columns(rng.permutation(len(is_rare))[:size], np.ones(size), len(is_rare))
    else:
        sheet = draw_flagged(odds[: 1 if way == "for the first" else 2], nothing, BUDGET, size, rng)
    rows = sheet.index.to_numpy()
    weighting = Weighting(1 / sheet["sample_chance"].to_numpy())
    sample = TestSet(is_rare[rows].astype(int), ["common", RARE], 0 * rows, rows, None, weighting)
    flags = np.stack([is_rare, *map(top, odds)])
    chances = stats.rankdata(odds, axis=1)[:, rows] / len(is_rare)
    outputs = [
        (np.c_[1 - own, own], np.c_[~flagged, flagged]) for own, flagged in zip(chances, flags[1:, rows], strict=True)
    ]
    precision = of_flags(sample, *flags[:2, rows])["precision"]
    gain = gains(sample, *outputs, flags[:, rows])["precision"]
    ours, theirs = (is_rare[flagged].mean() for flagged in flags[1:])
    return {
        "precision": ours,
        "gap": ours - theirs,
        "covers": precision.low <= ours <= precision.high,
        "width": precision.high - precision.low,
        "first": gain.low > 0,
        "second": gain.high < 0,
    }


def sheets_for(draw, quick):
    """A line for each sheet. The classifier is a ridge regression that learns from the teacher of `sample`'s labels."""
    own, new = two_weeks(draw, 100 if quick else NEW)
    corpus = Corpus.from_tables(own, draw.shares[draw.shares["article_id"].isin(own["id"])])
    tfidf = Tfidf(min_df=2, **WORDS)
    features = tfidf.fit_transform(corpus.texts())
    new_features = tfidf.transform(new["text"])
    is_rare = (new["label"] == RARE).to_numpy()
    size, more, draws, sheets = (30, 20, 1, 1) if quick else (SIZE, MORE_LABELS, 10, SHEETS)
    for seed in range(draws):
        *_, (labels, _, _) = rounds_of(corpus, size, seed)
        judged = judge_quietly(corpus, labels, np.arange(len(labels)))[:, 1]
        odds = Ridge(alpha=3.0).fit(features, np.where(labels < 0, judged, labels)).predict(new_features)
        rng = np.random.default_rng(seed)
        for _ in range(sheets):
            pair = np.stack([odds, blurred(odds, is_rare, GAP, rng)])
            for way in ("at random", "for the first", "for both"):
                yield {"way": way} | one_sheet(pair, is_rare, way, more, rng)
            alike = np.stack([blurred(odds, is_rare, GAP / 3, rng) for _ in range(2)])
            yield {"way": "for two equals"} | one_sheet(alike, is_rare, "for both", more, rng)


def models(quick):
    draws = (
        {"invented": rare_corpora.invented()} if quick else {one: rare_corpora.draw_corpus(one, 0) for one in PROBLEMS}
    )
    rows = []
    for name, draw in draws.items():
        for way, sheets in pd.DataFrame(sheets_for(draw, quick)).groupby("way", sort=False):
            mean = 100 * sheets.drop(columns="way").mean()
            rows.append(
                {
                    "Corpus": name,
                    "Drawn": way,
                    "Precision": f"{mean['precision']:.0f}",
                    "Within its interval": f"{mean['covers']:.0f}",
                    "Its width": f"{mean['width']:.1f}",
                    "Lead of the first": f"{mean['gap']:.1f}",
                    "First preferred": f"{mean['first']:.0f}",
                    "Second preferred": f"{mean['second']:.0f}",
                }
            )
    record("sampling-models", rows, quick)


def main():
    options = parser(__doc__)
    options.add_argument("question", nargs="?", choices=["rounds", "models"], help="by default, both")
    args = options.parse_args()
    for question in (rounds, models):
        if args.question in (None, question.__name__):
            question(args.quick)


if __name__ == "__main__":
    main()
