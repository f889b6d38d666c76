"""How often an interval shows a difference between simulated setups: where there is none, and where there is."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from audience_reg.study.scoring.significance import TestSet, interval, measure

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record


@dataclass(frozen=True)
class Design:
    articles: int
    seeds: int
    folds: int = 1
    groups: int = 0
    seed_luck: float = 0.1  # in the units of a margin, where 0.04 is about one point of macro-F1
    fitted: bool = False


DESIGNS = {
    "50 articles, 1 seed": Design(50, 1),
    "200 articles, 5 folds, 2 seeds": Design(200, 2, folds=5, fitted=True),
    "600 articles, 2 seeds": Design(600, 2),
    "600 articles, 5 seeds": Design(600, 5),
    "600 articles, 20 groups, 2 seeds": Design(600, 2, groups=20),
    "600 articles, 2 unstable seeds": Design(600, 2, seed_luck=0.25),
    "600 articles, 2 erratic seeds": Design(600, 2, seed_luck=0.5),
    "600 articles, 5 erratic seeds": Design(600, 5, seed_luck=0.5),
}


class Unranked(TestSet):
    ranked = np.empty(0, int)  # only macro-F1 is simulated, and the metrics of ranking would take most of the time


def simulate(design, advantage, rng):
    """The interval of the macro-F1 difference between two setups that are alike but for `advantage`."""
    n = design.articles
    labels = (rng.random(n) < 0.4).astype(np.int64)
    signs, units = 2 * labels - 1, np.arange(n)
    groups = np.zeros(n, np.int64)
    if design.groups:
        groups = rng.choice(design.groups, n, p=rng.dirichlet(np.full(design.groups, 3)))
    folds = (groups if design.groups else units) % design.folds
    sample = Unranked(labels, ["a", "b"], folds, units, groups if design.groups else None)
    difficulty = 0.8 * rng.normal(size=n)

    def drawn(gain):
        """A setup suits some articles and groups better than others, and each run has its luck."""
        margins = 0.7 + gain + difficulty + 0.4 * rng.normal(size=n) + 0.4 * rng.normal(size=(design.seeds, n))
        margins += design.seed_luck * rng.normal(size=(design.seeds, design.folds))[:, folds]
        return signs * (margins + (0.3 * rng.normal(size=design.groups)[groups] if design.groups else 0))

    def fitted(gain):
        """A real learner on features of its own, so that folds depend on each other through their training sets."""
        features = rng.normal(size=(n, 50)) + (0.03 + gain / 5) * signs[:, None]
        weights = np.stack([signs[folds != fold] @ features[folds != fold] / n for fold in range(design.folds)])
        return np.tile((features * weights[folds]).sum(axis=1), (design.seeds, 1))

    scores = []
    for gain in (advantage, 0):
        positive = expit((fitted if design.fitted else drawn)(gain))
        scores.append(measure(sample, np.stack([1 - positive, positive], axis=2))["macro_f1"])
    return interval(sample, scores[0] - scores[1])


def main():
    args = parser(__doc__).parse_args()
    rows, rng = [], np.random.default_rng(7000)
    for name, design in DESIGNS.items():
        null = np.array([simulate(design, 0, rng) for _ in range(4 if args.quick else 1000)])
        real = np.array([simulate(design, 0.7, rng) for _ in range(4 if args.quick else 50)])
        rows.append(
            {
                "Test set": name,
                "Wrong verdicts": f"{np.mean((null[:, 1] > 0) | (null[:, 2] < 0)):.1%}",
                "Margin": f"±{50 * np.median(null[:, 2] - null[:, 1]):.0f}",
                "Planted gain": f"{100 * real[:, 0].mean():.0f}",
                "Found": f"{np.mean(real[:, 1] > 0):.0%}",
            }
        )
    record("verdict_level", rows, args.quick)


if __name__ == "__main__":
    main()
