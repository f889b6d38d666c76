"""From paired intervals to a verdict, in a word and in a sentence, and what limits a comparison."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from audience_reg.data.labels import REGRESSION, is_labelled
from audience_reg.data.probabilities import decisions
from audience_reg.study.label_figures import LabelFigures
from audience_reg.study.results import LEVEL, Arm, Results
from audience_reg.study.scoring.significance import ASSUMED_SEED_SD, ENOUGH_DF
from audience_reg.study.scoring.test_set import Interval

WORDS = {
    "helps": "helps",
    "helps-without-audience": "helps, but not because of who shared",
    "inconclusive": "the data could not tell",
    "no-effect": "no useful gain",
    "hurts": "hurts",
}
ANSWERS = {  # by the best verdict on any setup that uses audiences
    "helps": "Yes, with {}.",
    "helps-without-audience": "There is a gain, but it cannot be traced to who shared.",
    "inconclusive": "This comparison is too small to tell.",
    "no-effect": "No, or too little to matter.",
    "hurts": "No. It made the model worse.",
}
USEFUL_GAIN = 0.05  # "no-effect" is said only when a gain of this much is ruled out
POWER = 1.4  # an effect of this many margins is found four times in five
ERRATIC = 0.06  # a standard deviation between seeds from which a few of them no longer hold the level
FEW_GROUPS = 10


class Finding(NamedTuple):
    """What became of one setup in one condition."""

    arm: Arm
    differences: dict[str, Interval]  # against "base", and against its controls and rival where they were run
    verdict: str
    explanation: str


class Verdicts(Results):
    """Finished runs, and what they say of each setup."""

    shared: LabelFigures | None = None  # what the shares add for articles that have been shared

    @cached_property
    def tested(self) -> list[Arm]:
        """The arms that get a verdict. The plain `Trainer` is a reference, as base is."""
        arms = [arm for arm in self.arms if arm.control == "none" and arm.setup != "trainer"]
        return [arm for arm in arms if "base" in self.opponents(arm)]

    def level(self, against: str = "base") -> float:
        """Bonferroni's level, at which the verdicts of every setup in every condition hold together.

        Against base a verdict can be wrong at either end of the interval; against anything else, only at the lower.
        """
        return 1 - (1 - LEVEL) / max(len(self.tested), 1) * (1 if against == "base" else 2)

    @cached_property
    def findings(self) -> list[Finding]:
        """One for each setup in each condition; setups that use audiences come first."""
        setups = [arm.setup for arm in self.arms]
        arms = sorted(self.tested, key=lambda arm: (not arm.traits.uses_audience, setups.index(arm.setup)))
        return [self._judge(arm) for arm in arms]

    @cached_property
    def by_setup(self) -> dict[str, list[Finding]]:
        return {setup: list(own) for setup, own in groupby(self.findings, lambda finding: finding.arm.setup)}

    @cached_property
    def headlines(self) -> list[Finding]:
        """For each setup, the finding that decides its verdict."""
        return list(map(deciding, self.by_setup.values()))

    @property
    def answer(self) -> str:
        """Whether the share log is worth keeping for new texts, which the trained classifiers judge."""
        found = {one.arm: one.verdict for one in self.headlines if one.arm.traits.uses_audience}
        if self.is_withheld:
            return "These labels cannot tell."
        if not found:
            return "No setup in this comparison uses audiences."
        best = min(found.values(), key=list(WORDS).index)
        if best != "helps" and not self.corpus.shares:
            return "This corpus has no shares."
        if all(self.has_nothing_to_judge(arm) and self.is_base(arm) for arm in found):
            return "No. Every article has a label, so the teacher had nothing to judge."
        return ANSWERS[best].format(" and ".join(arm.setup for arm in found if found[arm] == best))

    def is_base(self, arm: Arm) -> bool:
        return self.is_same_model(arm, self.opponents(arm)["base"])

    def has_nothing_to_judge(self, arm: Arm) -> bool:
        """Whether it has a teacher, and a label for every training article."""
        return bool(arm.traits.teacher) and all(run.details.get("unlabelled") == 0 for run in self.stored(arm))

    def _judge(self, arm: Arm) -> Finding:
        gaps = {name: self.estimate(arm, other, level=self.level(name)) for name, other in self.opponents(arm).items()}
        if self.is_withheld:
            return Finding(arm, gaps, "inconclusive", "Its scores on the corpus cannot be measured.")
        said = verdict(gaps["base"], gaps.get("shuffled"))
        sentences = []
        if self.has_nothing_to_judge(arm):
            sentences.append(
                "Every training article has a label, so the teacher had nothing to judge. "
                "Add unlabelled articles, or hide labels with --labels."
            )
        if arm.traits.uses_audience and not self.corpus.shares:
            sentences.append("The corpus has no shares.")
        sentences.append(self._explain(arm, gaps, said))

        open_gap = gaps.get("shuffled" if said == "helps-without-audience" else "base")
        if open_gap and open_gap.low <= 0 and open_gap.high >= USEFUL_GAIN:  # more labels might change the verdict
            sentences.append(self._advice(arm, growth(open_gap)))
        return Finding(arm, gaps, said, " ".join(sentences))

    def _explain(self, arm: Arm, gaps: dict[str, Interval], said: str) -> str:
        setup = arm.traits
        if self.is_base(arm):
            return "It is the same model as base."
        if said == "hurts":
            return "It scores below the base model, by more than chance explains."
        if said == "inconclusive":
            return "Its gain over the base model may be useful, or may be none."
        if said == "no-effect":
            return (
                f"It is within chance of the base model. A gain above {100 * gaps['base'].high:.1f} points is unlikely."
            )
        if not setup.uses_audience or not self.corpus.shares:
            return "It beats the base model, and it reads no audience."
        if "shuffled" not in gaps:
            return "It beats the base model, but no shuffled control was run to show why."
        if said != "helps":
            return "It beats the base model, but not measurably its own shuffled control, so who shared gets no credit."
        text = "It beats the base model, and it beats itself with audiences swapped between articles."
        if setup.rival in gaps and gaps[setup.rival].low <= 0:
            text += f" It is not measurably better than {setup.rival}, which needs no audience."
        return text

    def _advice(self, arm: Arm, times: float) -> str:
        """What would settle an open question that needs so many times more test articles."""
        sample = self.samples[arm.split]
        groups = sample.group_count
        if not sample.degrees_of_freedom:
            return "One held-out group cannot settle it: use the group-kfold split."
        labelled = is_labelled(self.corpus.labels()).sum()
        needed = _rounded(labelled * times)
        spread = f", if they come from about {_rounded(groups * times):,} groups to test on" if groups else ""
        text = f"About {needed:,} labelled articles, in place of {labelled:,}, would probably settle it{spread}."
        if needed > len(self.corpus.articles):
            text += " The corpus has fewer articles than that."
        cheaper = {
            "the group-kfold split" if groups else "the kfold split": len(sample.labels) < labelled / 2,
            "--seeds 5": len(self.seeds(arm)) < 5,
        }
        if any(cheaper.values()):
            text += f" Try {' and '.join(filter(cheaper.get, cheaper))} first, which may need fewer."
        if self.rare_labels:
            text += " What counts is labels of the rare class, and `audience-reg sample` finds more of those."
        return text

    @property
    def remarks(self) -> list[str]:
        """What to know of how the verdicts were reached, a line each."""
        lines = [line for sample in self.samples.values() for line in sample.weighting.note.splitlines()]
        if self.rare_labels and not self.is_withheld:
            named = textwrap.shorten(", ".join(self.rare_labels), 60, placeholder=" …")
            lines.insert(0, f"A class is rare ({named}), so setups are judged by their ranking: by average precision.")
        return list(dict.fromkeys(lines))

    def cautions(self) -> Iterator[str]:
        """What limits this comparison, and what to do about it."""
        yield from self.remarks
        if self.is_withheld:
            return
        for split in self.splits:
            yield from self._on_split(split)
        if self.task != REGRESSION and not self.rare_labels:  # a ranking does not depend on the answers
            for arm in self.arms:
                guesses = decisions(self.probabilities(arm), self.task)
                constant = (guesses == guesses[:, :1]).all(axis=(1, 2)).sum()
                if constant and arm.control == "none":
                    yield (
                        f"{self.name(arm)} gave every test article the same answer with {constant} of {len(guesses)} "
                        "seeds, so it is easy to beat. It may need more epochs or labels."
                    )
        for finding in self.headlines:
            tfidf = self.partner(finding.arm, setup="tfidf")
            if finding.verdict == "helps" and tfidf and self.estimate(finding.arm, tfidf).estimate <= 0:
                yield f"{finding.arm.setup} helps this model, yet plain tfidf scores at least as well."

    def _on_split(self, split: str) -> Iterator[str]:
        sample = self.samples[split]
        groups = sample.group_count
        seeds = min(map(len, self.outcomes.values()))
        folds = len(self.splits[split])
        if 0 < groups < FEW_GROUPS:
            yield (
                f"The {split} split holds out only {groups} of the groups. Intervals must cover groups not yet seen, "
                "so they are wide, and with one group unbounded. The group-kfold split tests on every group."
            )
        elif "inconclusive" in {one.verdict for one in self.findings if one.arm.split == split}:
            yield f"With {len(sample.labels):,} test articles, some intervals are too wide to show a useful gain."
        if seeds * folds == 1:
            yield (
                "One seed shows nothing of the luck of training, so the intervals assume that it has a standard "
                f"deviation of {100 * ASSUMED_SEED_SD:.0f} points. Use --seeds 5."
            )
        scores = self.results.query("split == @split and source == 'all' and metric == @self.metric")
        spread = scores.groupby([*Arm._fields, "fold"])["value"].std().max()
        if (seeds - 1) * folds < ENOUGH_DF and spread > ERRATIC:
            yield (
                f"Scores vary by up to {100 * spread:.0f} points between seeds. With so few seeds, even these "
                "intervals may be too narrow. Run five."
            )


def verdict(against_base: Interval, against_shuffled: Interval | None) -> str:
    """The second test needs no correction of its own: "helps" is said only when both are passed."""
    if against_base.high < 0:
        return "hurts"
    if against_base.low <= 0:
        return "no-effect" if against_base.high < USEFUL_GAIN else "inconclusive"
    return "helps" if against_shuffled and against_shuffled.low > 0 else "helps-without-audience"


def growth(gap: Interval) -> float:
    """How many times more test articles would give four chances in five of a verdict, if the estimate holds.

    A margin shrinks with the root of their number. It must come to exclude 0 or a useful gain, whichever is further.
    """
    margin = max(gap.high - gap.estimate, gap.estimate - gap.low)
    return (POWER * margin / max(gap.estimate, USEFUL_GAIN - gap.estimate)) ** 2


def deciding(findings: Sequence[Finding]) -> Finding:
    """The condition that gives a setup its one verdict.

    The best verdict in any condition stands, unless the setup hurts in another by more than it gained there.
    """
    best = min(findings, key=lambda one: (list(WORDS).index(one.verdict), -one.differences["base"].low))
    worst = min(findings, key=lambda one: (one.verdict != "hurts", one.differences["base"].estimate))
    gain = best.differences["base"].estimate if best.verdict.startswith("helps") else 0
    return worst if worst.verdict == "hurts" and -worst.differences["base"].estimate >= gain else best


def points(interval: Interval) -> str:
    """A difference in percentage points, with its interval."""
    return "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*np.multiply(100, interval)).replace("-", "−")


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
