"""Read or choose each article's audience, and break the link between them for the controls."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from scipy.sparse import csr_matrix

from audience_reg.data.schema import SCIENTIFIC
from audience_reg.data.values import as_list, is_missing, places, to_python
from audience_reg.errors import InputError, require_choice

if TYPE_CHECKING:
    from audience_reg.data.corpus import Corpus

MAX_POSTS = 200
TRADES = 10  # rounds in which every user of a recomposed audience is offered another place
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

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.indptr)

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
        return self._cut(starts, (self.indptr[rows + 1] - starts).clip(min=0))

    def first(self, size: int | None) -> "Audiences":
        """The first `size` users of each article."""
        return self if size is None else self._cut(self.indptr[:-1], self.sizes.clip(max=size))

    def latest_first(self) -> "Audiences":
        """Each article's users in the opposite order."""
        return self._cut(self.indptr[1:] - 1, self.sizes, step=-1)

    def _cut(self, starts: np.ndarray, sizes: np.ndarray, step: int = 1) -> "Audiences":
        """Audiences of these `sizes`, each read from its place in `indices` onwards, or backwards."""
        indptr = _offsets(sizes)
        read = np.repeat(starts - step * indptr[:-1], sizes) + step * np.arange(indptr[-1])
        return replace(self, indptr=indptr, indices=self.indices[read])

    def compact(self) -> "Audiences":
        """Without the ids and texts of users who are in no audience."""
        used = np.zeros(len(self.user_ids), bool)
        used[self.indices] = True
        if used.all():
            return self
        texts = None if self.texts is None else self.texts.filter(used)
        numbers = np.cumsum(used, dtype=self.indices.dtype) - 1
        return Audiences(self.indptr, numbers[self.indices], self.user_ids.filter(used), texts)

    def only(self, users: np.ndarray) -> "Audiences":
        """Without the users for whom this mask is false."""
        if users.all():
            return self
        kept = users[self.indices]
        return replace(self, indptr=_offsets(kept)[self.indptr], indices=self.indices[kept])

    def padded(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers of the distinct users; (articles, S) places among those; and the mask of the places in use."""
        users, numbers = np.unique(self.indices, return_inverse=True)
        mask = np.arange(self.sizes.max()) < self.sizes[:, None]
        index = np.zeros(mask.shape, np.int64)
        index[mask] = numbers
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
    users = [user for user in to_python(audience) if not is_missing(user) and str(user).strip()]
    for user in users:
        if texts and not isinstance(user, str):
            raise InputError(f"{name} must hold strings, not {user!r}. Ids go in `audience_ids` or `audiences`.")
        if not texts and (_LOST_DIGITS(user) if isinstance(user, str) else not isinstance(user, int | np.integer)):
            raise InputError(f"{name} holds {user!r}. Give ids as text or integers: as floats, long ids lose digits.")
    return users if texts else list(dict.fromkeys(map(str, users)))


def parse_audiences(audiences: Any, name: str = "audiences", *, texts: bool = False) -> Audiences:
    """`Audiences` from a list of ids for each article, or of `texts`. Users are numbered in sorted order."""
    match audiences:
        case Audiences(texts=None) if texts:
            raise InputError(f"{name} holds no texts. Choose them with `select_audiences(..., text=...)`.")
        case Audiences():
            return audiences
        case pa.Array() | pa.ChunkedArray() if not texts and _lists_ids(audiences.type):
            articles = pc.list_parent_indices(audiences).to_numpy()
            return group_shares(articles, pc.list_flatten(audiences), len(audiences), name)
    lists = [members(users, f"{name}[{row}]", texts=texts) for row, users in enumerate(as_list(audiences))]
    flat = pa.array([user for users in lists for user in users], pa.large_string())
    users = flat.unique().sort()
    offsets = _offsets(list(map(len, lists)))
    return Audiences(offsets, places(flat, users).astype(np.int64), users, users if texts else None)


def _lists_ids(kind: pa.DataType) -> bool:
    match kind:
        case pa.ListType(value_type=item) | pa.LargeListType(value_type=item):
            return pa.types.is_integer(item) or item in (pa.string(), pa.large_string())
    return False


def group_shares(articles: np.ndarray, users: Any, count: int, name: str) -> Audiences:
    """The audiences of `count` articles, from an Arrow column of `users` and the number of each one's article."""
    users = _wide(users)
    ids = users.unique()
    members(ids.filter(pc.match_substring_regex(ids, f"^{SCIENTIFIC}$"))[:1].to_pylist(), name)  # refuses
    ids = ids.filter(pc.not_equal(pc.utf8_trim_whitespace(ids), "")).sort()
    indices = places(users, ids).astype(np.int64)
    is_repeated = pd.Index(indices * count + articles).duplicated()
    kept = (indices >= 0) & ~is_repeated
    return _grouped(articles[kept], indices[kept], count, ids)


def group_comments(shares: pa.Table, chosen: np.ndarray, articles: np.ndarray, count: int) -> Audiences:
    """The same for the text of the `chosen` shares. Two people who wrote the same stay apart."""
    users, shared, texts = (_wide(shares[name]).take(chosen) for name in ("user_id", "article_id", "text"))
    keys = _join(users, shared, "\t")
    found = group_shares(articles, keys, count, "`shares`")
    return replace(found, texts=texts.take(pc.index_in(found.user_ids, keys)).combine_chunks())


def _grouped(groups: np.ndarray, indices: np.ndarray, count: int, ids: pa.Array) -> Audiences:
    """Within each of the `count` groups, the order is kept."""
    return Audiences(_offsets(np.bincount(groups, minlength=count)), indices[np.argsort(groups, kind="stable")], ids)


def _offsets(sizes: Any) -> np.ndarray:
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def _wide(column: Any) -> Any:
    return column.cast(pa.large_string())  # users' texts together can pass the 2 GB of a plain string array


def _join(first: Any, second: Any, separator: str) -> Any:
    """Row by row. Where one of the two is missing, the other stands alone."""
    return pc.binary_join_element_wise(_wide(first), _wide(second), _wide(pa.scalar(separator)), null_handling="skip")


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
    require_choice("kind of text", text, (None, *USER_TEXTS))
    require_choice("selection", selection, SELECTIONS)
    require_choice("post_selection", post_selection, POST_SELECTIONS)
    if size is not None and size < 1:
        raise InputError(f"The audience size is {size}. It must be at least 1.")
    rows = np.arange(len(corpus.articles))[rows if len(rows) else slice(0)]
    sharers, numbers = corpus.sharers  # in sorted order, which tells nothing of the order of the articles
    audiences = Audiences(corpus.share_offsets, np.arange(len(numbers)) if text == "comment" else numbers, sharers)
    audiences = audiences.take(rows)
    if selection == "latest":
        audiences = audiences.latest_first()
    if text is None:
        return audiences.first(size).compact()
    if text == "comment":
        shares = corpus.table("shares")
        chosen = audiences.only(shares["text"].is_valid().to_numpy()).first(size)
        return group_comments(shares, chosen.indices, np.repeat(np.arange(len(rows)), chosen.sizes), len(rows))

    described = corpus.table("users").filter(pc.field("description").is_valid() & ("description" in text))
    posts = _visible_posts(corpus, rows) if "posts" in text else corpus.table("posts")[:0]
    writers = pa.concat_arrays([described["id"].unique(), posts["user_id"].unique()])
    audiences = audiences.only(np.asarray(pc.is_in(sharers, writers))).first(size).compact()
    ids = audiences.user_ids
    descriptions = _wide(described["description"]).combine_chunks().take(pc.index_in(ids, described["id"]))
    return replace(audiences, texts=_join(descriptions, _timelines(posts, ids, post_selection), "\n"))


def _visible_posts(corpus: "Corpus", rows: np.ndarray) -> pa.Table:
    """The posts, except those that are shares of other articles than these: a timeline can quote a test article."""
    posts = corpus.table("posts")
    is_other = np.isin(corpus.shared_articles(), rows, invert=True)
    hidden = corpus.table("shares").select(["user_id", "id"]).filter(is_other).drop_null()
    found = pc.is_in(*(_join(table["user_id"], table["id"], "\t") for table in (posts, hidden)))
    return posts.filter(pc.invert(found)) if pc.any(found).as_py() else posts


def _timelines(posts: pa.Table, user_ids: pa.Array, post_selection: str) -> pa.Array:
    """Each user's chosen posts, one a line. The preferred end comes first, so that truncation keeps it."""
    owners = places(posts["user_id"], user_ids)
    theirs = np.flatnonzero(owners >= 0)
    chosen = _grouped(owners[theirs], theirs, len(user_ids), user_ids)
    chosen = (chosen.latest_first() if post_selection == "newest" else chosen).first(MAX_POSTS)
    lines = _wide(posts["text"]).take(chosen.indices).combine_chunks()
    lists = pa.LargeListArray.from_arrays(chosen.indptr, lines, mask=pa.array(chosen.sizes == 0))
    return pc.binary_join(lists, _wide(pa.scalar("\n")))


def shuffle_audiences(audiences: Audiences, rng: np.random.Generator) -> Audiences:
    """Hand each audience, whole, to another article: the paper's "random subset" control."""
    ring = rng.permutation(len(audiences))
    donor = np.empty_like(ring)
    donor[ring] = np.roll(ring, 1)  # passing along a ring leaves no article with its own
    return audiences.take(donor)


def recompose_audiences(audiences: Audiences, rng: np.random.Generator) -> Audiences:
    """Deal the users out afresh. Audiences keep their sizes, users their number of places, and nobody sits twice."""
    users = audiences.indices.astype(np.int64)
    articles = np.repeat(np.arange(len(audiences)), audiences.sizes) * len(audiences.user_ids)
    for _ in range(TRADES):
        # Random pairs of places trade their users, unless one of those sits at the other's article or is going there.
        pairs = rng.permutation(len(users))[len(users) % 2 :].reshape(2, -1)
        seats = np.append(articles + users, articles[pairs] + users[pairs[::-1]])
        is_taken = pd.Index(seats).duplicated()[len(users) :].reshape(2, -1)
        pairs = pairs[:, ~is_taken.any(0)]
        users[pairs] = users[pairs[::-1]]
    return replace(audiences, indices=users)


def apply_control(audiences: Audiences, control: str, seed: int) -> Audiences:
    """Apply a control. "recomposed" shuffles first, as the paper does, so that not even an audience's size is left."""
    require_choice("control", control, CONTROLS)
    if control == "none":
        return audiences
    rng = np.random.default_rng(seed)
    shuffled = shuffle_audiences(audiences, rng)
    return shuffled if control == "shuffled" else recompose_audiences(shuffled, rng)
