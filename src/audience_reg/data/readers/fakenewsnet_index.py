"""FakeNewsNet's four index files: titles, and the ids of tweets without their users."""

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.fakenewsnet import publisher

_INDEX = r"(politifact|gossipcop)_(fake|real)\.csv(\.(gz|bz2|xz))?"


def recognises(files: Files) -> bool:
    return bool(files.find(_INDEX))


def read(files: Files, draft: CorpusBuilder) -> None:
    draft.twitter_ids = True
    seen = set()
    for match in files.find(_INDEX):
        source = match[1].lower()
        label = match[2].lower()
        for row in draft.open(files, match.string, ["id", "title"]).rows("id", "title"):
            if not row["title"].strip():
                draft.skipped["article without text"] += 1
            elif (row["id"], label) in seen:
                draft.skipped["repeated article"] += 1
            else:
                seen.add((row["id"], label))
                id_ = draft.unused_id(row["id"])
                group = publisher(row.get("newsurl"))
                draft.add("articles", id=id_, text=row["title"], label=label, source=source, group=group)
                draft.skipped["tweet id without its user"] += len(row.get("tweetids", "").split())
