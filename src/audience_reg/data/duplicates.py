"""Which articles are copies of one another."""

import hashlib
import re
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from audience_reg.data.schema import SECOND_LABEL
from audience_reg.parallel import progress

_SHORT_LINK = re.compile(r"https?://t\.co/\S*")
_SHORT_TEXT = 20


def _words(text: str | None) -> list[str]:
    text = unicodedata.normalize("NFKC", text or "").casefold()
    return _SHORT_LINK.sub("", text).split() or text.split()  # Twitter shortens the same link anew in each tweet


def first_ids(ids: list[str]) -> list[str]:
    """The id under which each article was listed, before a second label made it "ID~2"."""
    known = set(ids)
    return [base if (base := SECOND_LABEL.sub("", id_)) in known else id_ for id_ in ids]


def text_key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def copies_among(texts: pa.Array) -> np.ndarray:
    """`copy_groups` for bare texts. Where a text has several lines, the first counts as its title."""
    parts = [text.partition("\n") for text in texts.to_pylist()]
    articles = {
        "id": list(map(str, range(len(texts)))),
        "title": [title if body else "" for title, _, body in parts],
        "text": [body or title for title, _, body in parts],
    }
    return copy_groups(pa.table(articles))[0]


def copy_groups(articles: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Number the articles so that copies share a number. Case and spacing do not count; empty texts are no copies.

    Also gives each article a 64-bit hash of its text, or of its id if it has none.

    Articles are copies if their title and text agree, or their text alone does (a story under a new headline), unless
    that is a placeholder: a few words that fill much of the corpus, where the titles are the real texts.
    """
    ids = articles["id"].to_pylist()
    short = articles["text"].filter(pc.less(pc.utf8_length(articles["text"]), _SHORT_TEXT))
    counts = Counter(" ".join(_words(text)) for text in short.to_pylist())
    placeholders = {text for text, count in counts.items() if count > max(10, len(ids) / 20)}
    first: dict[str | int, int] = {}  # the first article with each id, and with each text's key
    links = []
    keys = []
    rows = (row for batch in articles.select(["title", "text"]).to_batches(1024) for row in batch.to_pylist())
    for i, (id_, row) in enumerate(zip(progress("Finding copies", first_ids(ids)), rows, strict=True)):
        title = _words(row["title"])
        body = _words(row["text"])
        texts = {" ".join(title + body), " ".join(body)} - {""} - (placeholders if title else set())
        own = list(map(text_key, sorted(texts, key=len)))
        links += [(i, first.setdefault(key, i)) for key in (id_, *own)]
        keys.append(own[0] if own else text_key(ids[i]))
    return linked_groups(np.array(links).T, len(ids)), np.array(keys, np.uint64)


def linked_groups(links: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` things, the same for those that a chain of (2, n) `links` joins."""
    graph = coo_array((np.ones(links.shape[1]), links), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
