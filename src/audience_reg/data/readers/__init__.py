"""One reader for each layout. A public set is known by its files' names, and a platform's dump by their content."""

from pathlib import Path

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files, OneFile
from audience_reg.data.ingest.table_files import ENDING
from audience_reg.data.readers import dumps, news_sets, own, rumour_sets
from audience_reg.data.readers.dumps import is_dump
from audience_reg.errors import InputError

_PUBLIC = {
    "pheme": (rumour_sets.is_pheme, rumour_sets.read_pheme),
    "rumoureval": (rumour_sets.is_rumoureval, rumour_sets.read_rumoureval),
    "twitter15": (rumour_sets.is_twitter15, rumour_sets.read_twitter15),
    "fang": (news_sets.is_fang, news_sets.read_fang),
    "fakenewsnet": (news_sets.is_fakenewsnet, news_sets.read_fakenewsnet),
    "fakenewsnet_2017": (news_sets.is_fakenewsnet_2017, news_sets.read_fakenewsnet_2017),
    "recovery": (news_sets.is_recovery, news_sets.read_recovery),
    "fakenewsnet_index": (news_sets.is_fakenewsnet_index, news_sets.read_fakenewsnet_index),
}


def read(files: Files, draft: CorpusBuilder) -> None:
    found = [name for name, (recognises, _) in _PUBLIC.items() if recognises(files)]
    # A crawl often lies beside the index files that it was made from, and says more than they do.
    if "fakenewsnet" in found and "fakenewsnet_index" in found:
        found.remove("fakenewsnet_index")
    if "rumoureval" in found and "pheme" in found and not files.find(r"reactions/[^/]+\.json"):
        found.remove("pheme")  # both keep a thread's first tweet in `source-tweet`
    if len(found) > 1:
        kinds = " and ".join(found)
        raise InputError(f"{files.root} holds several data sets ({kinds}). Pass each on its own; convert joins them.")
    if not found and not _has_articles_table(files, draft) and dumps.read(files, draft):
        return
    if not found and not own.recognises(files):
        seen = ", ".join(files.names[:5]) + (", ..." if len(files.names) > 5 else "") or "nothing"
        raise InputError(
            f"{files.root} is neither a corpus nor a data set that we know, nor a dump from Bluesky, Mastodon, Reddit "
            f"or X; it holds {seen}. A corpus needs articles.csv, articles.tsv, articles.jsonl or articles.parquet."
        )
    if found:
        _refuse_links(files, draft)
    (_PUBLIC[found[0]][1] if found else own.read)(files, draft)


def _has_articles_table(files: Files, draft: CorpusBuilder) -> bool:
    tables = files.find(f"articles{ENDING}")
    return any(not is_dump(files.path(match.string), draft.columns.given) for match in tables)


def _refuse_links(files: Files, draft: CorpusBuilder) -> None:
    if draft.articles == "links":
        raise InputError(f"{files.root} is no platform's dump, so it has no links to read. Leave out --articles links.")


def read_one_file(path: Path, name: str, draft: CorpusBuilder) -> None:
    """A file of a public set, a dump, or else a table under any name."""
    files = OneFile(path, name)
    if news_sets.is_recovery(files) or news_sets.is_fakenewsnet_index(files) or is_dump(path, draft.columns.given):
        read(files, draft)
    else:
        _refuse_links(files, draft)
        own.read_one_file(files, name, draft)
