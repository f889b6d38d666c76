"""Settle an article's label from all the rows that speak of it."""

from collections import Counter, defaultdict
from datetime import datetime
from statistics import fmean
from typing import NamedTuple, TypeAlias

from audience_reg.data.ingest.label_columns import ACCEPTED, REJECTED
from audience_reg.data.labels import MULTI_LABEL, REGRESSION

Names: TypeAlias = tuple[str, ...]  # the labels that apply, sorted; for a target, its number


class Vote(NamedTuple):
    """With a `verdict`, it speaks of one label and leaves the others open. Without, it is a whole answer."""

    names: Names
    file: int  # a later file has a higher number
    voter: str | None = None
    verdict: str | None = None
    time: datetime | None = None


def standing_votes(votes: list[Vote]) -> list[Vote]:
    """One article's votes as whole answers, without what was withdrawn or outvoted by rejections."""
    verdicts = _latest_verdicts([vote for vote in votes if vote.verdict])
    accepted = Counter(vote.names[0] for vote in verdicts if vote.verdict == ACCEPTED)
    rejected = Counter(vote.names[0] for vote in verdicts if vote.verdict == REJECTED)
    last_file = max((vote.file for vote in verdicts), default=-1)
    denied = {name for vote in verdicts for name in vote.names if accepted[name] <= rejected[name]}

    # The labels that one voter accepts add up, over all files.
    by_voter: dict[str | None, list[str]] = defaultdict(list)
    for vote in verdicts:
        if vote.verdict == ACCEPTED and vote.names[0] not in denied:
            by_voter[vote.voter].append(vote.names[0])
    standing = [Vote(tuple(sorted(names)), last_file, voter) for voter, names in by_voter.items()]

    for vote in votes:
        if vote.verdict or (vote.voter and vote in standing):  # an export may repeat a row
            continue
        names = tuple(name for name in vote.names if name not in denied or vote.file > last_file)
        if names or not vote.names:
            standing.append(vote._replace(names=names))
    return standing


def _latest_verdicts(votes: list[Vote]) -> list[Vote]:
    """Each voter's last word on each label."""
    if all(vote.time for vote in votes):
        votes = sorted(votes, key=lambda vote: vote.time or datetime.min)
    return list({(vote.voter, vote.names): vote for vote in votes}.values())


def majority(answers: list[Names], task: str) -> Names | None:
    """What most voters gave, label by label if several may apply, or None for a tie. Targets give their mean."""
    if len(set(answers)) == 1:
        return answers[0]
    if task == REGRESSION:
        return (repr(fmean(float(number) for (number,) in answers)),)
    counts = Counter(name for names in answers for name in names)
    if task == MULTI_LABEL:
        if any(2 * count == len(answers) for count in counts.values()):
            return None
        return tuple(sorted(name for name, count in counts.items() if 2 * count > len(answers)))
    (leader, most), (_, second_most) = counts.most_common(2)
    return (leader,) if most > second_most else None
