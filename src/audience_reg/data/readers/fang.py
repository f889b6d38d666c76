"""FANG: titles, who engaged with each and how soon, five official splits, and follows if present."""

import math

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.errors import InputError


def recognises(files: Files) -> bool:
    return bool(files.find(r"news_info\.tsv"))


def _splits(files: Files, known: set[str], draft: CorpusBuilder) -> dict[str, dict[str, str]]:
    splits: dict[str, dict[str, str]] = {}
    for match in files.find(r"train_test_(\d+)\.json"):
        parts = files.json(match.string)
        if not isinstance(parts, dict) or not all(isinstance(ids, list) for ids in parts.values()):
            raise InputError(f"{match.string} is not JSON with lists of train, val and test ids. Download it again.")
        parts = {"validation" if part == "val" else part: ids for part, ids in parts.items()}
        splits[f"split_{match[1]}"] = {id_: part for part, ids in parts.items() for id_ in ids}
    draft.skipped["id in a split that names no article"] += len(set().union(*splits.values()) - known)
    return splits


def _delay(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf


def read(files: Files, draft: CorpusBuilder) -> None:
    def rows(pattern: str, count: int) -> list[list[str]]:
        return [row for match in files.find(rf"({pattern})\.tsv") for row in draft.fields(files, match.string, count)]

    lines = [line for match in files.find(r"news_info\.tsv") for line in files.lines(match.string) if line.strip()]
    news = [[*line.split("\t", 2), "", ""][:3] for line in lines]  # an empty title may have lost its tab
    publishers = {id_: publisher.removeprefix("source_") for publisher, id_ in rows("source_publication", 2)}
    splits = _splits(files, {row[0] for row in news}, draft)
    for id_, label, title in news:
        parts = {column: split.get(id_) for column, split in splits.items()}
        parts["split"] = parts.get("split_90")  # the one that the UNES paper reports
        group = publishers.get(id_)
        draft.add("articles", id=draft.unused_id(id_), text=title, label=label, source="fang", group=group, **parts)

    # Times are seconds since publication, of which no date is given; they live on as the order of the rows.
    shares = sorted(rows("report|deny|support_neutral|support_negative", 3), key=lambda row: (_delay(row[2]), row[0]))
    for user_id, article_id, _ in shares:
        draft.add("shares", article_id=article_id, user_id=user_id)
    for user_id in sorted({row[0] for row in shares}):
        draft.add("users", id=user_id)
    # FANG's own code takes each line as a link in both directions.
    pairs = [(one, other) for one, other in rows("user_relationships", 2)]
    for follower, followee in dict.fromkeys(pairs + [(other, one) for one, other in pairs]):
        draft.add("follows", follower=follower, followee=followee)
