"""Quote a text in the report, which gets passed on, without naming anybody."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data import Corpus
from audience_reg.masking import redact

HIDDEN = "[user]"
_MAY_BE_ID = re.compile(r"\w[\w.:-]{2,}\w")


def quote(corpus: Corpus, text: str, length: int) -> str:
    """The start of a text on one line, without handles, links, long numbers or the ids of the corpus's users."""
    text = redact(" ".join(text[: 8 * length].split()))
    # A plain word that is also somebody's id says nothing of them.
    words = pa.array([word for word in _MAY_BE_ID.findall(text) if not word.isalpha()], pa.string())
    user_ids = corpus.sharers[0]
    named = set(user_ids.filter(pc.is_in(user_ids, words)).to_pylist())
    text = _MAY_BE_ID.sub(lambda word: HIDDEN if word[0] in named else word[0], text)
    return text if len(text) <= length else text[:length].rstrip() + "…"
