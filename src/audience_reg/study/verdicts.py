"""From paired intervals to a verdict, in a word and in a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass

from audience_reg.study.plan import Arm
from audience_reg.study.setups import get_setup
from audience_reg.study.significance import Interval

LEVEL = 0.95
METRIC = "macro_f1"
USEFUL_GAIN = 0.05  # a comparison that could have missed a gain of this much is called too small
WORDS = {
    "helps": "helps",
    "helps-without-audience": "helps, but not because of who shared",
    "no-effect": "no measurable effect",
    "hurts": "hurts",
}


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


def points(interval: Interval) -> str:
    """A difference in percentage points, with its interval."""
    estimate, low, high = (f"{round(100 * value, 1) + 0:+.1f}".replace("-", "−") for value in interval)
    return f"{estimate} ({low} to {high})"


@dataclass(frozen=True)
class Finding:
    """What became of one setup in one condition."""

    arm: Arm
    differences: dict[str, Interval]  # against "base", and against its controls and rival where they were run

    @property
    def verdict(self) -> str:
        return verdict(self.differences["base"], self.differences.get("shuffled"))

    @property
    def too_small(self) -> bool:
        """Whether an interval that withholds a better verdict is so wide that it may hide a useful gain."""
        against = {"no-effect": "base", "helps-without-audience": "shuffled"}.get(self.verdict)
        if against not in self.differences:
            return False
        estimate, low, high = self.differences[against]
        return high > USEFUL_GAIN and max(high - estimate, estimate - low) > USEFUL_GAIN

    @property
    def explanation(self) -> str:
        setup, base = get_setup(self.arm.setup), self.differences["base"]
        if self.verdict == "hurts":
            return "It scores below the base model, by more than chance explains."
        if self.verdict == "no-effect" and self.too_small:
            return (
                f"This comparison is too small to tell: a gain of {100 * base.high:.0f} points could have gone unseen."
            )
        if self.verdict == "no-effect":
            return f"It is within chance of the base model. A gain above {100 * base.high:.1f} points is unlikely."
        if not setup.uses_audience:
            return "It beats the base model, and it reads no audience."
        if "shuffled" not in self.differences:
            return "It beats the base model, but no shuffled control was run to show why."
        if self.verdict != "helps":
            text = "It beats the base model, but not measurably its own shuffled control, so who shared gets no credit."
            return text + " A larger comparison might yet tell the two apart." * self.too_small
        text = "It beats the base model, and it beats itself with audiences swapped between articles."
        if setup.rival in self.differences and self.differences[setup.rival].low <= 0:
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
