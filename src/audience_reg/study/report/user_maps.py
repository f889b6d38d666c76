"""Maps of users by their place in the graph. They are pictures of points: no id or text of a user is in them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from audience_reg.data import Corpus
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UserGraphEncoder
from audience_reg.study.fit.texts import Texts
from audience_reg.study.report.canvas import Panel, scatter
from audience_reg.study.report.classes import map_classes
from audience_reg.study.report.projections import nearest, pca, separation
from audience_reg.study.report.quotes import quote

SAMPLED_USERS = 10_000
EMBEDDED_EDGES = 150_000
DRAWN_USERS = 2_000
DRAWN_AUDIENCE = 300
FEWEST_USERS = 20


def article_rows(corpus: Corpus, ids: Sequence[str] | None) -> list[int] | None:
    """The rows of the two articles that someone chose for the map."""
    if ids is None:
        return None
    if isinstance(ids, str) or len(ids) != 2 or len(set(ids)) != 2:
        raise InputError(f"map_articles takes the ids of two articles, not {ids!r}.")
    rows = [pc.index(corpus.table("articles")["id"], str(one)).as_py() for one in ids]
    for one, row in zip(ids, rows, strict=True):
        if row < 0 or pc.index(corpus.table("shares")["article_id"], str(one)).as_py() < 0:
            raise InputError(f"map_articles: {corpus.name} has no shared article with the id {one!r}. Choose another.")
    return rows


def user_maps(corpus: Corpus, map_articles: Sequence[str] | None) -> Iterator[tuple[str, Panel]]:
    pair = article_rows(corpus, map_articles)
    shares = corpus.table("shares")
    (labels, class_names) = map_classes(corpus)
    rng = np.random.default_rng(0)
    if not len(shares):
        return
    coded = pc.dictionary_encode(shares["user_id"].combine_chunks())
    users = coded.indices.to_numpy()
    ids = coded.dictionary
    articles = pc.index_in(shares["article_id"], corpus.table("articles")["id"].combine_chunks()).to_numpy()
    shared = sparse.csr_array((np.ones(len(users)), (users, articles)), shape=(len(ids), len(labels)))

    pair = pair or _most_shared(labels, np.bincount(articles, minlength=len(labels)))
    audiences = [_some(users[articles == row], DRAWN_AUDIENCE, rng) for row in pair]
    sampled = rng.permutation(len(ids))[:SAMPLED_USERS]
    embedded = np.unique(np.concatenate([sampled, *audiences]))
    encoder = _fit_follows(corpus, ids.take(embedded), rng)
    if encoder is None:
        # A sample alone falls apart into islands; the users who shared most hold the graph together.
        priority = np.where(np.isin(users, embedded), 0, 1 / np.bincount(users)[users])
        own = np.lexsort((rng.random(len(users)), priority))[:EMBEDDED_EDGES]
        if len(embedded) < FEWEST_USERS or len(np.unique(articles[own])) < 3:
            return
        encoder = UserGraphEncoder("prone").fit(FollowGraph.from_shares(ids.take(users[own]), articles[own]))

    def linked(numbers: np.ndarray) -> np.ndarray:
        return numbers[encoder.rows(ids.take(numbers)) >= 0]

    def classes_of(numbers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The class that each user shared most; ties are broken by lot."""
        counts = shared[numbers] @ (labels[:, None] == np.arange(len(class_names)))
        return (counts + rng.random(counts.shape) / 2).argmax(axis=1)

    drawn = linked(sampled[shared[sampled] @ (labels >= 0) > 0])[:DRAWN_USERS]
    if len(drawn) >= FEWEST_USERS:
        vectors = encoder.encode(ids.take(drawn))
        classes = classes_of(drawn, labels)
        neighbours = nearest(vectors)
        chance = []
        for _ in range(5):  # users of one article lie together and share its label, whatever that label is
            dealt = labels.copy()
            dealt[labels >= 0] = rng.permutation(labels[labels >= 0])
            chance.append(separation(neighbours, classes_of(drawn, dealt)))
        note = f", against {np.mean(chance):.2f} with the articles' labels shuffled" * bool(np.isfinite(chance).all())
        title = f"Users in the {encoder.relation} graph"
        yield "users/graph", _map(title, vectors, classes, class_names, note)
        yield "users/random", _map("Random vectors", rng.normal(size=vectors.shape), classes, class_names)

    if len(pair) == 2:
        either = linked(np.union1d(*audiences))
        sides = np.column_stack([shared[either][:, [row]].toarray() > 0 for row in pair]) @ [1, 2] - 1
        if len(either) >= 4:
            texts = Texts(corpus.text_column())
            kinds = [class_names[labels[row]] if labels[row] >= 0 else "unlabelled" for row in pair]
            names = [f"shared A, {kinds[0]}", f"shared B, {kinds[1]}", "shared both"]
            note = " (in a graph of shares, two audiences lie apart by construction)" * (encoder.relation == "co-share")
            note += ". A: “{}” B: “{}”".format(*(quote(corpus, texts[row], 110) for row in pair))
            panel = _map("The audiences of two articles", encoder.encode(ids.take(either)), sides, names, note)
            yield "users/two-articles", panel


def _map(title: str, vectors: np.ndarray, classes: np.ndarray, names: Sequence[str], note: str = "") -> Panel:
    points, explained = pca(vectors)
    caption = f"Two components explain {explained[1]:.0%} of the variance"
    caption += f", and 50 explain {explained[49]:.0%}" if len(explained) > 50 else ""
    apart = separation(nearest(vectors, min(15, max(len(vectors) // 4, 1))), classes)
    caption += ("" if np.isnan(apart) else f". Separation {apart:.2f}") + note + "." * (not note.endswith("”"))
    return Panel("users", scatter(title, points, classes, names, "Component"), caption)


def _fit_follows(corpus: Corpus, sharers: pa.Array, rng: np.random.Generator) -> UserGraphEncoder | None:
    """An encoder of the follow graph around these users. None if it reaches too few of them."""
    follows = corpus.table("follows")
    near = pc.or_(pc.is_in(follows["follower"], sharers), pc.is_in(follows["followee"], sharers))
    edges = follows.filter(pc.and_(near, pc.not_equal(follows["follower"], follows["followee"])))
    if len(edges) < FEWEST_USERS:
        return None
    edges = follows if len(follows) <= EMBEDDED_EDGES else edges.take(_some(np.arange(len(edges)), EMBEDDED_EDGES, rng))
    graph = FollowGraph.from_edges(edges["follower"], edges["followee"])
    pruned = graph.prune(sharers)
    encoder = UserGraphEncoder("prone").fit(pruned if pruned.num_edges >= FEWEST_USERS else graph)
    return encoder if (encoder.rows(sharers) >= 0).sum() >= FEWEST_USERS else None


def _most_shared(labels: np.ndarray, counts: np.ndarray) -> list[int]:
    """The most shared article, and the most shared one of another class."""
    rows = [row for row in np.argsort(-counts, kind="stable") if counts[row] and labels[row] >= 0]
    return rows[:1] + [row for row in rows if labels[row] != labels[rows[0]]][:1]


def _some(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return values if len(values) <= count else rng.choice(values, count, replace=False)
