"""From paired intervals to a verdict, in a word and in a sentence."""

from collections.abc import Sequence

from audience_reg.study.results import WORDS, Arm, Finding, Interval
from audience_reg.study.setups import get_setup

LEVEL = 0.95
USEFUL_GAIN = 0.05  # a comparison that could have missed a gain of this much is called too small


def corrected_level(tested: int, against: str = "base") -> float:
    """Bonferroni's level, at which all of `tested` verdicts hold together.

    Against base a verdict can be wrong at either end of the interval; against anything else, only at the lower.
    """
    return 1 - (1 - LEVEL) / max(tested, 1) * (1 if against == "base" else 2)


def verdict(against_base: Interval, against_shuffled: Interval | None) -> str:
    """The second test needs no correction of its own: "helps" is said only when both are passed."""
    if against_base.high < 0:
        return "hurts"
    if against_base.low <= 0:
        return "no-effect"
    return "helps" if against_shuffled and against_shuffled.low > 0 else "helps-without-audience"


def judge(arm: Arm, differences: dict[str, Interval]) -> Finding:
    said = verdict(differences["base"], differences.get("shuffled"))
    # An interval that withholds a better verdict may be so wide that it hides a useful gain.
    gap = differences.get({"no-effect": "base", "helps-without-audience": "shuffled"}.get(said, ""))
    too_small = gap is not None and min(gap.high, max(gap.high - gap.estimate, gap.estimate - gap.low)) > USEFUL_GAIN
    return Finding(arm, differences, said, too_small, _explain(arm, differences, said, too_small))


def _explain(arm: Arm, differences: dict[str, Interval], said: str, too_small: bool) -> str:
    setup, base = get_setup(arm.setup), differences["base"]
    if said == "hurts":
        return "It scores below the base model, by more than chance explains."
    if said == "no-effect" and too_small:
        return f"This comparison is too small to tell: a gain of {100 * base.high:.0f} points could have gone unseen."
    if said == "no-effect":
        return f"It is within chance of the base model. A gain above {100 * base.high:.1f} points is unlikely."
    if not setup.uses_audience:
        return "It beats the base model, and it reads no audience."
    if "shuffled" not in differences:
        return "It beats the base model, but no shuffled control was run to show why."
    if said != "helps":
        text = "It beats the base model, but not measurably its own shuffled control, so who shared gets no credit."
        return text + " A larger comparison might yet tell the two apart." * too_small
    text = "It beats the base model, and it beats itself with audiences swapped between articles."
    if setup.rival in differences and differences[setup.rival].low <= 0:
        text += f" It is not measurably better than {setup.rival}, which needs no audience."
    return text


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
