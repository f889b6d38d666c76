"""Who follows whom, or who shared what. Ids are text, whatever they came as."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from audience_reg.data.values import number_ids, places
from audience_reg.errors import InputError, require_choice
from audience_reg.graph.sparse import edge_counts, from_pairs, induced

if TYPE_CHECKING:
    from audience_reg.data import Corpus

RELATIONS = ("followers", "friends", "co-share")
TEXT = pa.large_string()
NO_IDS = pa.array([], TEXT)


@dataclass(frozen=True, eq=False, repr=False)
class FollowGraph:
    """Users and their edges. Build one with `from_edges`, `from_shares` or `from_corpus`.

    Attributes:
        user_ids: The users, as sorted text.
        edges: Boolean CSR matrix of followers by followees, or for shares, of users by articles.
        article_ids: The articles of a graph of shares, as sorted text; None for a graph of follows.

    Example:
        >>> graph = FollowGraph.from_edges(followers=["ann", "bob"], followees=["bob", "eve"])
        >>> graph.num_edges
        2
    """

    user_ids: pa.Array
    edges: csr_array
    article_ids: pa.Array | None = None

    @classmethod
    def from_edges(cls, followers: Any, followees: Any) -> Self:
        """`followers[i]` follows `followees[i]`. Ids are strings or integers, and 7 is the same user as "7".

        Repeated edges and self-loops are dropped.
        """
        followers, followees = _columns(followers=followers, followees=followees)
        if followers.type != followees.type:
            followers = followers.cast(TEXT)
            followees = followees.cast(TEXT)
        ids, numbers = number_ids(pa.chunked_array(followers.chunks + followees.chunks), TEXT)
        sources, targets = np.split(numbers, 2)
        edges = csr_array((sources != targets, (sources, targets)), (len(ids), len(ids)))
        edges.eliminate_zeros()
        if not edges.nnz:
            raise InputError("The graph is empty: in every edge a user follows themselves. Pass two different columns.")
        return cls(ids, edges)

    @classmethod
    def from_shares(cls, user_ids: Any, article_ids: Any) -> Self:
        """The `co-share` graph: `user_ids[i]` shared `article_ids[i]`.

        Articles are nodes of their own, so an audience of n costs n edges where a clique would cost n².
        """
        users, articles = _columns(user_ids=user_ids, article_ids=article_ids)
        users, rows = number_ids(users, TEXT)
        articles, columns = number_ids(articles, TEXT)
        return cls(users, from_pairs(rows, columns, (len(users), len(articles))), articles)

    @classmethod
    def from_corpus(cls, corpus: "Corpus", relation: str = "auto", rows: Any = None) -> Self:
        """The graph that `relation` needs; "auto" takes the follows if there are any, else the shares.

        `rows` are the training rows of `corpus.articles` (default: all). Only their shares enter a co-share graph.
        """
        if resolve_relation(corpus, relation) != "co-share":
            follows = corpus.table("follows")
            return cls.from_edges(follows["follower"], follows["followee"])
        shares = corpus.table("shares").select(["user_id", "article_id"])
        if rows is not None:
            shares = shares.filter(np.isin(corpus.shared_articles(), rows))
        if not len(shares):
            raise InputError(f"{corpus.name} has no shares of training articles to build a graph from. Add `shares`.")
        return cls.from_shares(shares["user_id"], shares["article_id"])

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """The follows in a torch-geometric `Data`. Node i is `data.user_ids[i]` or, without those, the user "i"."""
        ids = as_text(data.user_ids if "user_ids" in data else np.arange(data.num_nodes), "data.user_ids")
        if (
            data.edge_index is None
            or len(ids) + len(data.get("article_ids", ())) != data.num_nodes
            or len(ids.unique()) < len(ids)
        ):
            raise InputError("`data` needs an `edge_index` and, if it has `user_ids`, a distinct one for each node.")
        sources, targets = data.edge_index.cpu().numpy()
        if "article_ids" in data:
            return cls.from_shares(ids.take(sources), as_text(data.article_ids, "articles").take(targets - len(ids)))
        return cls.from_edges(ids.take(sources), ids.take(targets))

    def to_data(self) -> Any:
        """A torch-geometric `Data`, with edges from follower to followee. Shared articles are nodes after the users."""
        import torch
        from torch_geometric.data import Data

        pairs = torch.tensor(np.stack(self.edges.nonzero())).long()
        data = Data(edge_index=pairs, num_nodes=self.num_users, user_ids=self.user_ids.to_pylist())
        if self.article_ids is not None:
            pairs[1] += self.num_users
            data.num_nodes += len(self.article_ids)
            data.article_ids = self.article_ids.to_pylist()
        return data

    @property
    def num_users(self) -> int:
        return len(self.user_ids)

    @property
    def num_edges(self) -> int:
        return self.edges.nnz

    def adjacency(self, relation: str = "followers") -> csr_array:
        """A boolean matrix with one row per user: every follow, the mutual follows (Eq. 2), or the shares."""
        require_choice("relation", relation, RELATIONS)
        if relation == "co-share" and self.article_ids is None:
            raise InputError("co-share needs shares, but this graph holds follows. Use FollowGraph.from_shares.")
        if relation != "co-share" and self.article_ids is not None:
            raise InputError(f"{relation} needs follows, but this graph holds shares. Use the relation co-share.")
        return self.edges * self.edges.T if relation == "friends" else self.edges

    def prune(self, keep: Any = ()) -> Self:
        """Drop users with under two edges, as the UNES paper does, except those in `keep`: the training sharers.

        Edges in both directions count. In a graph of shares everyone has shared something, so everyone stays.
        """
        if self.article_ids is not None:
            return self
        stay = np.flatnonzero((edge_counts(self.edges) >= 2) | (places(self.user_ids, as_text(keep, "keep")) >= 0))
        return type(self)(self.user_ids.take(stay), induced(self.edges, stay))


def resolve_relation(corpus: "Corpus", relation: str) -> str:
    """The relation that "auto" means for this corpus; any other is checked against it."""
    require_choice("relation", relation, ("auto", *RELATIONS))
    if relation == "auto":
        return "followers" if len(corpus.follows) else "co-share"
    if relation != "co-share" and not len(corpus.follows):
        raise InputError(
            f"{corpus.name} has no follows, which the relation {relation} needs. Add a `follows` table, "
            "or use the relation co-share, which links users through the articles that they shared."
        )
    return relation


def _columns(**named: Any) -> list[pa.ChunkedArray]:
    first, second = (_id_column(values, name) for name, values in named.items())
    names = " and ".join(named)
    if len(first) != len(second):
        raise InputError(f"{names} have {len(first):,} and {len(second):,} ids. Give one of each for every edge.")
    if not len(first):
        raise InputError(f"The graph is empty: {names} hold no ids. Pass at least one edge.")
    return [first, second]


def as_text(values: Any, name: str) -> pa.Array:
    return _id_column(values, name).cast(TEXT).combine_chunks()


def _id_column(values: Any, name: str) -> pa.ChunkedArray:
    """Check a sequence of ids. Integers stay integers here, which takes far less memory than their digits."""
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a sequence of ids, not one {type(values).__name__}. Put it in a list.")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _to_arrow(values, name)
    column = pa.chunked_array(values)
    if not len(column):
        return pa.chunked_array(NO_IDS)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string_view(column.type):
        column = column.cast(TEXT)
    is_text = column.type in (pa.string(), TEXT)
    missing = pc.equal(column, "").fill_null(True) if is_text else column.is_null()
    if pc.any(missing).as_py():
        raise InputError(f"{name}[{pc.index(missing, True)}] is empty. Drop the rows that have no id.")
    if not is_text and not pa.types.is_integer(column.type):
        raise InputError(
            f"{name} holds {column.type} values, but ids are strings or integers: long ids lose digits as floats. "
            "Read the column as text, for example with dtype=str."
        )
    return column


def _to_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if not hasattr(values, "dtype"):
        values = list(values)
    elif not hasattr(values, "iloc"):
        values = np.asarray(values)
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} has the shape {values.shape}. Pass one flat sequence of ids.")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # integers among strings, or beyond 64 bits
        for place, value in enumerate(values):
            if not isinstance(value, str | int | np.integer):
                raise InputError(f"{name}[{place}] is {value!r}, but ids are strings or integers.") from None
        return pa.array([str(value) for value in values], TEXT)
