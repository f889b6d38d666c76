"""Twitter15 and Twitter16: a label and a text for each source tweet, and a tree of those who passed it on."""

import html
import posixpath
import re

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.errors import InputError
from audience_reg.parallel import progress

_NODE = re.compile(r"""\[ *['"](\w+)['"], *['"](\w+)['"], *['"](-?\d+\.?\d*(?:e[-+]?\d+)?)['"] *\]""")


def _folders(files: Files) -> list[str]:
    """Those with `label.txt`, and beside it the texts or the trees. Each is empty or ends in a slash."""
    marked = {match.string[: match.start(1)] for match in files.find(r"(source_tweets\.txt|tree/\d+\.txt)")}
    return [folder for match in files.find(r"(label\.txt)") if (folder := match.string[: match.start(1)]) in marked]


def recognises(files: Files) -> bool:
    return bool(_folders(files))


def read(files: Files, draft: CorpusBuilder) -> None:
    draft.twitter_ids = True
    labelled: dict[tuple[str, str], str] = {}
    for folder in _folders(files):
        names = {name[len(folder) :].lower(): name for name in files.names if name.startswith(folder)}
        if "source_tweets.txt" not in names:
            raise InputError(f"{files.root}: {folder}source_tweets.txt is missing. It has the texts; add it.")
        texts = dict(line.partition("\t")[::2] for line in files.lines(names["source_tweets.txt"]) if line.strip())
        source = posixpath.basename(folder.rstrip("/")) or files.root.name.partition(".")[0]
        lines = [line for line in files.lines(names["label.txt"]) if line.strip()]
        for line in progress("Reading trees", lines):
            label, _, id_ = (part.strip() for part in line.rpartition(":"))
            if not label or not id_:
                draft.skipped["incomplete line in label.txt"] += 1
            elif (id_, label) in labelled:  # the two sets overlap
                draft.skipped["repeated article"] += 1
            elif not texts.get(id_, "").strip():
                draft.skipped["article without text"] += 1
            else:
                article_id = labelled[id_, label] = draft.unused_id(id_)
                draft.add("articles", id=article_id, text=html.unescape(texts[id_]), label=label, source=source)
                if tree := names.get(f"tree/{id_}.txt"):
                    _read_tree(files.lines(tree), article_id, draft)
        draft.skipped["source tweet without a label"] += len(texts.keys() - {id_ for id_, _ in labelled})


def _read_tree(lines: list[str], article_id: str, draft: CorpusBuilder) -> None:
    """Each line is "parent->child", and each of those ['user', 'tweet', 'minutes since the source tweet']."""
    edges = [_NODE.findall(line) for line in lines if line.strip()]
    draft.skipped["incomplete line in a tree"] += sum(len(edge) != 2 for edge in edges)
    edges = [edge for edge in edges if len(edge) == 2]
    authors = {child[0] for parent, child in edges if parent[0] == "ROOT"}
    # No date is given, and a retweet bears its original's id, so the delays live on as the order of the rows.
    for user_id, _, _ in sorted((child for parent, child in edges if parent[0] != "ROOT"), key=lambda n: float(n[2])):
        if user_id in authors:
            draft.skipped["reply or retweet by the thread's author"] += 1
        else:
            draft.add("shares", article_id=article_id, user_id=user_id)
