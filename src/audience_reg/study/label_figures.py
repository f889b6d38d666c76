"""How good the judgements of `label` are, what the shares add to them, and how many of a rare class remain.

The teacher judges each labelled article by learners, and by weights for them, that never saw its label. That is a
cross-validation, so no further one is run.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import sub

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.decision import Outputs
from audience_reg.data.duplicates import copies_among
from audience_reg.data.labels import is_labelled
from audience_reg.study.scoring.metrics import MAIN_METRIC, in_prose
from audience_reg.study.scoring.significance import Scores, measure, of_finished
from audience_reg.study.scoring.test_set import MOST_RARE_NAMED, Interval, TestSet, prevalence
from audience_reg.study.scoring.weighting import find_weighting

ONE_SIDED = 0.9  # the level of an interval whose lower end is too high 1 time in 20


@dataclass(frozen=True)
class LabelFigures:
    """`print` it for the figures in words. `judged` and `by_text` are the teacher's, for the `sample`'s articles."""

    sample: TestSet
    articles: int
    judged: Outputs
    by_text: Outputs | None  # without shares. None if the corpus has none

    @classmethod
    def of(cls, corpus: Corpus, labels: np.ndarray, judged: Outputs, by_text: Outputs | None) -> "LabelFigures":
        """`labels` has an entry for each article, and the outputs a row for each that is labelled."""
        rows = np.flatnonzero(is_labelled(labels))
        folds = np.arange(len(rows)) % 2  # an interval asks only whether there were folds
        copies = copies_among(corpus.text_column(rows))
        weighting = find_weighting(corpus, labels).take(rows)
        sample = TestSet(labels[rows], corpus.label_names, folds, copies, weighted_by=weighting)
        return cls(sample, len(labels), judged, by_text)

    @property
    def metric(self) -> str:
        return "average_precision" if self.sample.rare.any() else MAIN_METRIC[self.sample.task]

    def _measure(self, sample: TestSet) -> list[Scores]:
        """With shares, and then without them if that makes a difference."""
        outputs = [self.judged]
        if self.by_text and not np.array_equal(self.by_text.logits, self.judged.logits):
            outputs.append(self.by_text)
        return [measure(sample, one.scores[None], one.chosen)[self.metric] for one in outputs]

    @cached_property
    def _measured(self) -> list[Scores]:
        return self._measure(self.sample)

    @property
    def on_quality(self) -> str:
        ranked = self.sample.ranked
        of = f" of {self.sample.label_names[ranked[0]]}" if self.sample.rare.any() and len(ranked) == 1 else ""
        scores = [of_finished(self.sample, one).in_words(".2f") for one in self._measured]
        text = (
            f"By cross-validation on {len(self.sample.labels):,} labels, the {in_prose(self.metric)}{of} is {scores[0]}"
        )
        return f"{text} with shares, and {scores[-1]} without." if self.by_text else f"{text}."

    @property
    def on_shares(self) -> str:
        if len(self._measured) == 1:
            return "The shares agree with the labels no more than by chance, so they change nothing."
        gain = of_finished(self.sample, sub(*self._measured))
        # Whether there is a gain is a question for every label alike. Weights would leave it to a few heavy ones.
        unweighted = replace(self.sample, weighted_by=None)
        if gain.estimate > 0 and of_finished(unweighted, sub(*self._measure(unweighted)), ONE_SIDED).low > 0:
            return f"Shares help: they add about {gain.estimate:.2f}, and the labels bear out a gain."
        said = "Shares do harm" if gain.high < 0 else "These labels cannot tell what the shares add"
        return f"{said}: the gain is {gain.in_words('+.2f')}."

    def __str__(self) -> str:
        sample = self.sample
        if sample.weighting.is_withheld:
            return "These labels cannot measure how good the judgements are."
        lines = [self.on_quality, self.on_shares] if self.by_text else [self.on_quality]
        unlabelled = self.articles - len(sample.labels)
        rare = sorted(np.flatnonzero(sample.rare).tolist(), key=sample.shares.item)
        # Labels that stand for a part of the corpus cannot count what is in the rest.
        for column in rare[:MOST_RARE_NAMED] if unlabelled and not sample.weighting.is_partial else []:
            has_label = sample.truth[:, column]
            totals = np.multiply(self.articles, prevalence(sample, has_label))
            remaining = Interval(*(totals - has_label.sum()).clip(0, unlabelled))
            lines.append(
                f"{sample.label_names[column]} is rare: about {remaining.in_words(',.0f')} probably "
                f"remain among the {unlabelled:,} articles without a label."
            )
        return "\n".join(lines)
