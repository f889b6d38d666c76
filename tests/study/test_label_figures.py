import re

import numpy as np
from sklearn.metrics import average_precision_score

from audience_reg.data import Corpus
from audience_reg.data.decision import Outputs
from audience_reg.data.labels import SINGLE_LABEL
from audience_reg.study.label_figures import LabelFigures
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting


def outputs(odds):
    return Outputs(np.column_stack([0 * odds, odds]), SINGLE_LABEL)


def figures_of(truth, weighting, with_shares, by_text, articles=3000):
    rows = np.arange(len(truth))
    sample = TestSet(truth * 1, ["real", "fake"], rows % 2, rows, weighted_by=weighting)
    return LabelFigures(sample, articles, outputs(with_shares), outputs(by_text))


def test_the_figures_are_weighted_and_count_the_rare_articles_that_are_left():
    rng = np.random.default_rng(0)
    truth = np.arange(150) < 30
    weights = np.where(truth, 5.0, 23.75)  # 150 of 3,000 are fake
    with_shares, by_text = [[3.0], [0.5]] * truth + rng.normal(size=(2, 150))
    figures = figures_of(truth, Weighting(weights), with_shares, by_text)
    expected = [average_precision_score(truth, one, sample_weight=weights) for one in (with_shares, by_text)]
    printed = re.findall(r"([\d.]+) \(95%", figures.on_quality)
    assert printed == [f"{one:.2f}" for one in expected]
    assert "Shares help" in str(figures)
    assert "fake is rare: about 120 " in str(figures) and "2,850 articles without a label" in str(figures)

    assert "Shares do harm" in str(figures_of(truth, Weighting(weights), by_text, with_shares))
    assert "change nothing" in str(figures_of(truth, Weighting(weights), by_text, by_text))
    assert "remain" not in str(figures_of(truth, Weighting(weights, is_partial=True), with_shares, by_text))
    assert "0." not in str(figures_of(truth, Weighting.withheld(150, "Caution"), with_shares, by_text))


def test_a_regression_without_shares_gets_its_r2_and_no_word_on_shares():
    targets = np.arange(40.0) + 0.5
    corpus = Corpus.from_tables({"id": list(map(str, targets)), "text": list(map(str, targets)), "target": targets})
    said = str(LabelFigures.of(corpus, corpus.labels(), Outputs(targets[:, None] + 4, corpus.task), None))
    assert f"R² is {1 - 16 / targets.var():.2f}" in said and "hares" not in said
