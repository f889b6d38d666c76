"""Read or choose each article's audience, and break the link between them for the controls."""

import re
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from scipy.sparse import csr_matrix

from audience_reg.data.schema import SCIENTIFIC
from audience_reg.data.values import as_list, is_missing, to_python
from audience_reg.errors import InputError

if TYPE_CHECKING:
    from audience_reg.data.corpus import Corpus

MAX_POSTS = 200
USER_TEXTS = ("description", "posts", "description+posts", "comment")
SELECTIONS = ("earliest", "latest")
POST_SELECTIONS = ("newest", "oldest")
CONTROLS = ("none", "shuffled", "recomposed")
_LOST_DIGITS = re.compile(SCIENTIFIC).fullmatch


@dataclass(frozen=True, eq=False)
class Audiences:
    """The users of article i are `user_ids[indices[indptr[i]:indptr[i + 1]]]`; `texts` is aligned with `user_ids`."""

    indptr: np.ndarray
    indices: np.ndarray
    user_ids: pa.Array
    texts: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def to_arrow(self) -> pa.ListArray:
        """A list of user ids for each article."""
        return pa.ListArray.from_arrays(pa.array(self.indptr, pa.int32()), self.user_ids.take(self.indices))

    def matrix(self) -> csr_matrix:
        """Articles by users, 1 where the user is in the audience."""
        ones = np.ones(len(self.indices), np.float32)
        # A copy, since SciPy sorts indices in place and their order here means something.
        return csr_matrix((ones, self.indices, self.indptr), shape=(len(self), len(self.user_ids)), copy=True)

    def take(self, rows: np.ndarray) -> "Audiences":
        """The audiences of these articles. The row -1 stands for an article that nobody shared."""
        starts = self.indptr[rows]
        ends = np.where(rows < 0, starts, self.indptr[rows + 1])
        return replace(self, indptr=_offsets(ends - starts), indices=self.indices[_spans(starts, ends)])

    def first(self, size: int | None) -> "Audiences":
        """The first `size` users of each article."""
        if size is None:
            return self
        indices = self.indices[_spans(self.indptr[:-1], self.indptr[1:], limit=size)]
        return replace(self, indptr=_offsets(np.diff(self.indptr).clip(max=size)), indices=indices)

    def latest_first(self) -> "Audiences":
        """Each article's users in the opposite order."""
        return replace(self, indices=self.indices[_spans(self.indptr[:-1], self.indptr[1:], backwards=True)])

    def compact(self) -> "Audiences":
        """Without the ids and texts of users who are in no audience."""
        used = np.zeros(len(self.user_ids), bool)
        used[self.indices] = True
        if used.all():
            return self
        texts = None if self.texts is None else self.texts.filter(used)
        places = np.cumsum(used, dtype=self.indices.dtype) - 1
        return Audiences(self.indptr, places[self.indices], self.user_ids.filter(used), texts)

    def only(self, users: np.ndarray) -> "Audiences":
        """Without the users for whom this mask is false."""
        if users.all():
            return self
        kept = users[self.indices]
        return replace(self, indptr=_offsets(kept)[self.indptr], indices=self.indices[kept])

    def padded(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers of the distinct users; (articles, S) places among those; and the mask of the places in use."""
        users, places = np.unique(self.indices, return_inverse=True)
        sizes = np.diff(self.indptr)
        mask = np.arange(sizes.max()) < sizes[:, None]
        index = np.zeros(mask.shape, np.int64)
        index[mask] = places
        return users, index, mask

    def users(self) -> Dataset:
        """The `id` and `text` of each user."""
        texts = pa.nulls(len(self.user_ids), pa.string()) if self.texts is None else self.texts
        return Dataset(pa.table({"id": self.user_ids, "text": texts}), fingerprint=uuid.uuid4().hex)


def members(audience: Any, name: str, *, texts: bool = False) -> list[str]:
    """One article's users: their distinct ids, in order, or their `texts`. Empty cells are nobody."""
    if is_missing(audience):
        return []
    if isinstance(audience, str | bytes | dict) or not hasattr(audience, "__iter__"):
        raise InputError(f"{name} holds a {type(audience).__name__}. Give a list for each article, even [].")
    users = [
        user for user in to_python(audience) if not is_missing(user) and (not isinstance(user, str) or user.strip())
    ]
    for user in users:
        if texts and not isinstance(user, str):
            raise InputError(f"{name} must hold strings, not {user!r}. Ids go in `audience_ids` or `audiences`.")
        if not texts and (_LOST_DIGITS(user) if isinstance(user, str) else not isinstance(user, int | np.integer)):
            raise InputError(f"{name} holds {user!r}. Give ids as text or integers: as floats, long ids lose digits.")
    return users if texts else list(dict.fromkeys(map(str, users)))


def parse_audiences(audiences: Any, name: str = "audiences", *, texts: bool = False) -> Audiences:
    """`Audiences` from a list of ids for each article, or of `texts`. Users are numbered in sorted order."""
    if isinstance(audiences, Audiences):
        if texts and audiences.texts is None:
            raise InputError(f"{name} holds no texts. Choose them with `select_audiences(..., text=...)`.")
        return audiences
    if isinstance(audiences, pa.Array | pa.ChunkedArray) and not texts and _lists_ids(audiences.type):
        return group_shares(
            pc.list_parent_indices(audiences).to_numpy(), pc.list_flatten(audiences), len(audiences), name
        )
    lists = [members(users, f"{name}[{row}]", texts=texts) for row, users in enumerate(as_list(audiences))]
    flat = pa.array([user for users in lists for user in users], pa.large_string())
    users = flat.unique().sort()
    offsets = _offsets(np.array([len(users) for users in lists]))
    return Audiences(offsets, pc.index_in(flat, users).to_numpy().astype(np.int64), users, users if texts else None)


def _lists_ids(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return is_list and (pa.types.is_integer(kind.value_type) or kind.value_type in (pa.string(), pa.large_string()))


def group_shares(articles: np.ndarray, users: Any, count: int, name: str, *, texts: bool = False) -> Audiences:
    """`parse_audiences` for an Arrow column of `users`, each with the number of their article. Order is kept."""
    distinct = pc.unique(users).drop_null()
    words = distinct.cast(pa.large_string())
    if not texts:
        members(words.filter(pc.match_substring_regex(words, f"^{SCIENTIFIC}$"))[:1].to_pylist(), name)  # refuses
    order = pc.sort_indices(words)
    order = order.filter(pc.not_equal(pc.utf8_trim_whitespace(words.take(order)), ""))
    indices = pc.index_in(users, distinct.take(order)).fill_null(-1).to_numpy().astype(np.int64)
    kept = np.flatnonzero(indices >= 0)
    if not texts:
        kept = kept[
            np.sort(np.unique(articles[kept].astype(np.int64) * len(order) + indices[kept], return_index=True)[1])
        ]
    kept = kept[np.argsort(articles[kept], kind="stable")]
    words = words.take(order)
    sizes = np.bincount(articles[kept], minlength=count)
    return Audiences(_offsets(sizes), indices[kept], words, words if texts else None)


def _require(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise InputError(f"{name} is {value!r}. Choose from {', '.join(map(str, options))}.")


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def _ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each of consecutive runs of these sizes."""
    return np.arange(sizes.sum()) - np.repeat(_offsets(sizes)[:-1], sizes)


def _spans(starts: np.ndarray, ends: np.ndarray, backwards: bool = False, limit: int | None = None) -> np.ndarray:
    """The positions in each range, from its start or from its end, `limit` at most."""
    sizes = ends - starts if limit is None else (ends - starts).clip(max=limit)
    return np.repeat(ends - 1, sizes) - _ranks(sizes) if backwards else np.repeat(starts, sizes) + _ranks(sizes)


def _wide(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.large_string())  # users' texts together can pass the 2 GB of a plain string array


def _join(*parts: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, parts[0].type))


def select_audiences(
    corpus: "Corpus",
    rows: Sequence[int] | np.ndarray,
    *,
    text: str | None = None,
    size: int | None = 10,
    selection: str = "earliest",
    post_selection: str = "newest",
) -> Audiences:
    """Choose the users of some articles of a corpus.

    Args:
        corpus: The corpus.
        rows: The articles. No other article's shares are read.
        text: Also read this of each user: "description", "posts", "description+posts" or "comment". A user who has no
            such text takes no place. A comment belongs to a share, so its id names a user and an article.
        size: How many users an article keeps; None for all.
        selection: Whether those are its "earliest" users or its "latest".
        post_selection: Whether a user's "newest" posts are read, or the "oldest".

    Returns:
        An audience for each of `rows`.

    Example:
        >>> audiences = select_audiences(corpus, range(8), text="description")
        >>> user_ids_per_article = audiences.to_arrow().to_pylist()
    """
    _require("text", text, (None, *USER_TEXTS))
    _require("selection", selection, SELECTIONS)
    _require("post_selection", post_selection, POST_SELECTIONS)
    if size is not None and size < 1:
        raise InputError(f"The audience size is {size}. It must be at least 1.")
    rows = np.arange(len(corpus.articles))[rows if len(rows) else slice(0)]
    shares = corpus.table("shares")
    offsets = corpus.share_offsets
    starts = offsets[rows]
    ends = offsets[rows + 1]
    sizes = ends - starts
    (sharers, numbers) = corpus.sharers
    positions = _spans(starts, ends, backwards=selection == "latest")

    described = corpus.table("users").filter(pc.field("description").is_valid())
    posts = _visible_posts(corpus, positions) if text and "posts" in text else None
    if text == "comment":
        usable = shares["text"].is_valid().to_numpy()[positions]
    elif text:
        writers = [*(described["id"].chunks if text != "posts" else []), *(posts["user_id"].chunks if posts else [])]
        writes = pc.is_in(sharers, pa.chunked_array(writers, pa.string()).unique())
        usable = writes.to_numpy(zero_copy_only=False)[numbers[positions]]
    if text:
        positions = positions[usable]
        sizes = np.diff(_offsets(usable)[_offsets(sizes)])
    if size is not None:
        positions = positions[_ranks(sizes) < size]
        sizes = sizes.clip(max=size)

    # Users are in sorted order, and not by first appearance, which would follow the order of the articles.
    if text == "comment":
        articles = _wide(corpus.table("articles")["id"]).combine_chunks().take(np.repeat(rows, sizes))
        ids = _join(_wide(sharers).take(numbers[positions]), articles, separator="\t")
        user_ids = ids.unique().sort()
        indices = pc.index_in(ids, user_ids).to_numpy()
    else:
        chosen = Audiences(_offsets(sizes), numbers[positions], sharers).compact()
        user_ids = chosen.user_ids
        indices = chosen.indices

    texts = None
    if text == "comment":
        texts = _wide(shares["text"]).take(positions[np.unique(indices, return_index=True)[1]]).combine_chunks()
    elif text and text != "posts":
        texts = _wide(described["description"]).take(pc.index_in(user_ids, described["id"])).combine_chunks()
    if posts is not None:
        timelines = _timelines(posts, user_ids, post_selection)
        texts = timelines if texts is None else pc.coalesce(_join(texts, timelines, separator="\n"), texts, timelines)
    return Audiences(_offsets(sizes), indices, user_ids, texts)


def _visible_posts(corpus: "Corpus", own_shares: np.ndarray) -> pa.Table:
    """The posts, except those that are shares of other articles: a timeline can quote a test article."""
    posts = corpus.table("posts")
    shares = corpus.table("shares")
    others = np.ones(shares.num_rows, bool)
    others[own_shares] = False
    hidden = shares.select(["user_id", "id"]).filter(others).drop_null()
    keys = [_join(_wide(table["user_id"]), _wide(table["id"]), separator="\t") for table in (posts, hidden)]
    found = pc.is_in(*keys)
    return posts.filter(pc.invert(found)) if pc.any(found).as_py() else posts


def _timelines(posts: pa.Table, user_ids: pa.Array, post_selection: str) -> pa.Array:
    """Each user's chosen posts, one a line. The preferred end comes first, so that truncation keeps it."""
    owner = pc.index_in(posts["user_id"], user_ids)
    posts = posts.filter(owner.is_valid())
    owner = owner.drop_null().to_numpy()
    order = np.argsort(owner, kind="stable")
    sizes = np.bincount(owner, minlength=len(user_ids))
    bounds = _offsets(sizes)
    chosen = order[_spans(bounds[:-1], bounds[1:], backwards=post_selection == "newest", limit=MAX_POSTS)]
    lines = _wide(posts["text"]).take(chosen).combine_chunks()
    lists = pa.LargeListArray.from_arrays(_offsets(sizes.clip(max=MAX_POSTS)), lines, mask=pa.array(sizes == 0))
    return pc.binary_join(lists, pa.scalar("\n", pa.large_string()))


def shuffle_audiences(audiences: Audiences, rng: np.random.Generator) -> Audiences:
    """Hand each audience, whole, to another article: the paper's "random subset" control."""
    ring = rng.permutation(len(audiences))
    donor = np.empty_like(ring)
    donor[ring] = np.roll(ring, 1)  # passing along a ring leaves no article with its own
    return audiences.take(donor)


def recompose_audiences(audiences: Audiences, rng: np.random.Generator) -> Audiences:
    """Deal the users out afresh. Audiences keep their sizes, users their number of places, and nobody sits twice."""
    indices = audiences.indices.tolist()
    article = np.repeat(np.arange(len(audiences)), np.diff(audiences.indptr)).tolist()
    dealt = rng.permutation(audiences.indices).tolist()
    seats = Counter(zip(article, dealt, strict=True))
    for i in range(len(dealt)):
        # Someone dealt twice to one article trades places with a user elsewhere, where that makes no new double.
        for j in rng.integers(len(dealt), size=200).tolist() if seats[article[i], dealt[i]] > 1 else ():
            if not seats[article[j], dealt[i]] and not seats[article[i], dealt[j]]:
                seats.subtract([(article[i], dealt[i]), (article[j], dealt[j])])
                dealt[i], dealt[j] = dealt[j], dealt[i]
                seats.update([(article[i], dealt[i]), (article[j], dealt[j])])
                break
    if max(seats.values(), default=0) > 1:
        dealt = _trade(article, indices, rng)
    return replace(audiences, indices=np.array(dealt, np.int64))


def _trade(article: list[int], users: list[int], rng: np.random.Generator) -> list[int]:
    """Mix by many valid trades. Slower than dealing, but never stuck when a user is in nearly every audience."""
    seats = set(zip(article, users, strict=True))
    for _ in range(10):
        for i, j in enumerate(rng.permutation(len(users)).tolist()):
            if (article[i], users[j]) not in seats and (article[j], users[i]) not in seats:
                seats -= {(article[i], users[i]), (article[j], users[j])}
                users[i], users[j] = users[j], users[i]
                seats |= {(article[i], users[i]), (article[j], users[j])}
    return users


def apply_control(audiences: Audiences, control: str, seed: int) -> Audiences:
    """Apply a control. "recomposed" shuffles first, as the paper does, so that not even an audience's size is left."""
    _require("control", control, CONTROLS)
    if control == "none":
        return audiences
    rng = np.random.default_rng(seed)
    shuffled = shuffle_audiences(audiences, rng)
    return shuffled if control == "shuffled" else recompose_audiences(shuffled, rng)
