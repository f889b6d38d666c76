"""Does `predict --precision` keep its promise, and is one still given?

One classifier's scores are held fixed, and its test labels drawn many times. `rare_class.py` runs the whole product.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from scipy import special
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from audience_reg import InputError
from audience_reg.study.flagging import threshold_for
from audience_reg.study.sampling import chances_for, draw
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.thresholds import write_promises
from audience_reg.study.scoring.weighting import Weighting
from audience_reg.study.terminal import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora
from _lib.common import parser, record
from _lib.rare_corpora import PRECISIONS, PROBLEMS, RARE

FLAT_SHARE = 0.3  # of the articles, from the top
FLAT = [(0.47, 200), (0.495, 600)]  # the precision there, and the number of labels
DRAWS = 400


def cached_scores(corpus):
    """A linear classifier's scores for the new articles, from the highest down, and each one's label and weight."""
    vectorizer = TfidfVectorizer(sublinear_tf=True, min_df=2)
    model = LogisticRegression(C=10).fit(vectorizer.fit_transform(corpus.articles["text"]), corpus.is_rare)
    logits = model.decision_function(vectorizer.transform(corpus.new["text"]))
    order = np.argsort(-logits)
    return logits[order], corpus.new_is_rare[order], corpus.new_weights[order]


def population(corpus, size=20_000):
    """The new articles, each as often as its weight says: their logits, and whether each is of the rare class."""
    logits, is_rare, weights = cached_scores(corpus)
    rows = np.repeat(np.arange(len(logits)), np.diff((size * weights.cumsum()).round().astype(int), prepend=0))
    return logits[rows], is_rare[rows].astype(float)


def one_draw(logits, truth, chances, rng, folder):
    """What each promise really gives, or None where it is refused. `truth` is each article's chance of being rare."""
    rows = draw(chances, rng)
    labels = (rng.random(len(rows)) < truth[rows]).astype(int)
    if not labels.any():
        return [None] * len(PRECISIONS)
    weights = 1 / chances[rows]
    # As in cross-validation, the labels that test the scores also calibrate them.
    scaling = LogisticRegression().fit(logits[rows, None], labels, sample_weight=weights / weights.mean())
    scores = special.expit(scaling.decision_function(logits[:, None]))
    sample = TestSet(labels, ["common", RARE], 0 * labels, np.arange(len(rows)), weighted_by=Weighting(weights))
    write_promises(folder, sample, np.column_stack([1 - scores[rows], scores[rows]]))

    def reached(wanted):
        try:
            return truth[scores >= threshold_for(folder, RARE, wanted)].mean()
        except InputError:
            return None

    return [reached(wanted) for wanted in PRECISIONS]


def many_draws(corpora, draws):
    cases = []
    for name, (corpus, labels) in corpora.items():
        logits, truth = population(corpus)
        cases.append((name, logits, truth, labels))
    _, logits, _, _ = cases[0]
    is_top = logits >= np.quantile(logits, 1 - FLAT_SHARE)
    cases += [(f"flat at {level}", logits, np.where(is_top, level, 0.02), labels) for level, labels in FLAT]

    rows = []
    for (name, logits, truth, labels), picking in product(cases, ["at random", "by unequal chances"]):
        rng = np.random.default_rng(0)
        priority = np.ones(len(logits))
        if picking != "at random":  # half by a noisy view of the scores, which favours the top
            favoured = special.softmax(logits / logits.std() + rng.normal(0, 0.5, len(logits)))
            priority += len(logits) * favoured
        chances = chances_for(priority, labels)
        with tempfile.TemporaryDirectory() as folder:
            runs = [one_draw(logits, truth, chances, rng, Path(folder)) for _ in range(draws)]
        rows.append({"Corpus": name, "Labels": f"{labels} {picking}"} | cells(runs))
    return rows


def cells(runs):
    """For each precision: the share of runs that gave a promise, and of those that gave one which failed."""
    row = {}
    for wanted, reached in zip(PRECISIONS, zip(*runs, strict=True), strict=True):
        given = np.array([one for one in reached if one is not None])
        row[f"`--precision {wanted}`"] = f"{len(given) / len(runs):.1%}; {(given < wanted).sum() / len(runs):.1%}"
    return row


def main():
    options = parser(__doc__)
    options.add_argument("part", nargs="?", choices=["draws"], default="draws", help="the table to make")
    args = options.parse_args()
    if args.quick:
        corpora = {"invented": (rare_corpora.invented(), 60)}
    else:
        corpora = {name: (rare_corpora.draw_corpus(name, 0), one.labels) for name, one in PROBLEMS.items()}
    with quiet_package():
        record("promises-draws", many_draws(corpora, 3 if args.quick else DRAWS), args.quick)


if __name__ == "__main__":
    main()
