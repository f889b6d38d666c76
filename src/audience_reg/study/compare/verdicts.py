"""From paired intervals to a verdict, in a word and in a sentence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from audience_reg.study.results import WORDS, Arm, Finding, Interval
from audience_reg.study.setups import get_setup

LEVEL = 0.95
USEFUL_GAIN = 0.05  # "no-effect" is said only when a gain of this much is ruled out
POWER = 1.4  # an effect of this many margins is found four times in five


def corrected_level(tested: int, against: str = "base") -> float:
    """Bonferroni's level, at which all of `tested` verdicts hold together.

    Against base a verdict can be wrong at either end of the interval; against anything else, only at the lower.
    """
    return 1 - (1 - LEVEL) / max(tested, 1) * (1 if against == "base" else 2)


class Circumstances(NamedTuple):
    """What a verdict's explanation needs to know beside the intervals."""

    labelled: int  # articles of the corpus
    tested: int
    articles: float = math.inf  # labelled or not
    groups: int | None = None  # that are held out for testing
    seeds: int = 5
    has_shares: bool = True
    nothing_to_judge: bool = False  # every training article has a label
    same_as_base: bool = False
    has_rare_class: bool = False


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


def judge(arm: Arm, differences: dict[str, Interval], facts: Circumstances) -> Finding:
    if math.isnan(differences["base"].estimate):
        return Finding(arm, differences, "inconclusive", False, "Its scores on the corpus cannot be measured.")
    said = verdict(differences["base"], differences.get("shuffled"))
    shuffled = differences.get("shuffled")
    gap = differences["base"] if said == "inconclusive" else None
    if said == "helps-without-audience" and shuffled and shuffled.high >= USEFUL_GAIN:
        gap = shuffled
    text = _explain(arm, differences, said, facts)
    needed = None
    if gap is not None:
        advice, needed = _advice(gap, facts)
        text += f" {advice}"
    return Finding(arm, differences, said, gap is not None, text, needed)


def _advice(gap: Interval, facts: Circumstances) -> tuple[str, int | None]:
    """What would settle an open question, and the number of labelled articles in that."""
    if facts.groups == 1 or not math.isfinite(growth(gap)):
        return "One held-out group cannot settle it: use the group-kfold split.", None
    needed = _rounded(facts.labelled * growth(gap))
    text = f"About {needed:,} labelled articles, in place of {facts.labelled:,}, would probably settle it"
    if facts.groups:
        text += f", if they come from about {_rounded(facts.groups * growth(gap)):,} groups to test on"
    text += "."
    if needed > facts.articles:
        text += " The corpus has fewer articles than that."
    cheaper = []
    if facts.tested < facts.labelled / 2:
        cheaper.append("the group-kfold split" if facts.groups else "the kfold split")
    if facts.seeds < 5:
        cheaper.append("five seeds")
    if cheaper:
        text += f" Try {' and '.join(cheaper)} first, which may need fewer."
    if facts.has_rare_class:
        text += " What counts is labels of the rare class, and `audience-reg sample` finds more of those."
    return text, needed


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit


def _explain(arm: Arm, differences: dict[str, Interval], said: str, facts: Circumstances) -> str:
    setup = get_setup(arm.setup)
    base = differences["base"]
    notes = []
    if setup.teacher and facts.nothing_to_judge:
        notes.append(
            "Every training article has a label, so the teacher had nothing to judge. "
            "Add unlabelled articles, or hide labels with --labels."
        )
    if setup.uses_audience and not facts.has_shares:
        notes.append("The corpus has no shares.")
    if setup.teacher and facts.same_as_base:
        return " ".join([*notes, "It is the same model as base."])
    if said == "hurts":
        text = "It scores below the base model, by more than chance explains."
    elif said == "inconclusive":
        text = "Its gain over the base model may be useful, or may be none."
    elif said == "no-effect":
        text = f"It is within chance of the base model. A gain above {100 * base.high:.1f} points is unlikely."
    elif not setup.uses_audience or not facts.has_shares:
        text = "It beats the base model, and it reads no audience."
    elif "shuffled" not in differences:
        text = "It beats the base model, but no shuffled control was run to show why."
    elif said != "helps":
        text = "It beats the base model, but not measurably its own shuffled control, so who shared gets no credit."
    else:
        text = "It beats the base model, and it beats itself with audiences swapped between articles."
        if setup.rival in differences and differences[setup.rival].low <= 0:
            text += f" It is not measurably better than {setup.rival}, which needs no audience."
    return " ".join([*notes, text])


def deciding(findings: Sequence[Finding]) -> Finding:
    """The condition that gives a setup its one verdict.

    The best verdict in any condition stands, unless the setup hurts in another by more than it gained there.
    """
    best = min(findings, key=lambda one: (list(WORDS).index(one.verdict), -one.differences["base"].low))
    harms = [one for one in findings if one.verdict == "hurts"]
    if not harms:
        return best
    worst = min(harms, key=lambda one: one.differences["base"].estimate)
    gain = best.differences["base"].estimate if best.verdict.startswith("helps") else 0
    return worst if -worst.differences["base"].estimate >= gain else best
