"""Maps of articles, as a classifier sees them, and of users. No id or text of a user is in them."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, stats
from sklearn.decomposition import PCA

from audience_reg.data import Corpus
from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, is_labelled, rarest_label
from audience_reg.data.probabilities import truth_table
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UserGraphEncoder
from audience_reg.study.report.canvas import COLOURS, GREY, Panel, look
from audience_reg.study.report.projections import nearest, overlap, robust_mds, robust_pca, separation
from audience_reg.study.report.tables import quote_article
from audience_reg.study.results import Arm, Results, mapped_positions

FEWEST_FOR_OVERLAP = 20  # articles of a class
SAMPLED_USERS = 10_000
EMBEDDED_EDGES = 150_000
DRAWN_USERS = 2_000
DRAWN_AUDIENCE = 300
FEWEST_USERS = 20


def _classes(corpus: Corpus) -> tuple[np.ndarray, list[str]]:
    """Class numbers (-1 where unlabelled) and names: one of an article's labels, or its third of the targets."""
    labels = corpus.labels()
    if corpus.task == SINGLE_LABEL:
        return labels, corpus.label_names
    known = is_labelled(labels)
    if corpus.task == MULTI_LABEL:
        applies = labels > 0.5
        has_colour = stats.rankdata(-applies.sum(axis=0), "ordinal") < len(COLOURS)
        classes = rarest_label(applies & has_colour)
        names = [*corpus.label_names, "no common label"]
    else:
        cuts = np.quantile(labels[known], [1 / 3, 2 / 3])
        classes = np.searchsorted(cuts, labels)
        low, high = (f"{float(f'{cut:.3g}'):,.12g}" for cut in cuts)
        names = [f"up to {low}", f"{low} to {high}", f"above {high}"]
    return np.where(known, classes, -1), names


def _scatter(
    name: str, title: str, points: np.ndarray, classes: np.ndarray, names: Sequence[str], caption: str
) -> Panel:
    """Beyond seven classes the rarest are grey, since more colours cannot be told apart."""
    axis = "Dimension" if name.startswith("mds") else "Component"
    panel = Panel(name, title, f"{axis} 1", f"{axis} 2", 3.1, caption)
    common = np.sort(np.argsort(-np.bincount(classes, minlength=len(names)), kind="stable")[: len(COLOURS)])
    kinds = [(names[one], classes == one, look(number)) for number, one in enumerate(common)]
    kinds.append(("other classes", ~np.isin(classes, common), {"color": GREY, "marker": "."}))
    for layer, (kind, chosen, style) in product(range(4), kinds):  # in turns, so that no class buries the others
        if chosen.any():
            part = points[chosen, :2][layer::4].T
            panel.plot(f"{kind} ({chosen.sum():,})", *part, ls="", ms=4.5, mew=0, alpha=0.7, rasterized=True, **style)
    panel.axes.set(xticks=[], yticks=[])
    return panel


def article_maps(comparison: Results, shown: Sequence[Arm]) -> Iterator[Panel]:
    test = comparison.splits[shown[0].split][0].test
    classes, names = _classes(comparison.corpus)
    labels = classes[test[mapped_positions(len(test))]]
    for arm in shown:
        vectors = comparison.stored(arm)[0].vectors
        if len(vectors) < 10 or not np.ptp(vectors, axis=0).any():
            continue
        scores, outliers = robust_pca(vectors)
        # The overlap fits a Gaussian to each class, which a few points or one far outlier would decide.
        counted = ~outliers & (np.bincount(labels, ~outliers)[labels] >= FEWEST_FOR_OVERLAP)
        for method, points in {"mds": robust_mds(vectors), "pca": scores}.items():
            caption = "Too few articles in each class for an overlap."
            if len(set(labels[counted])) > 1:
                value = overlap(points[counted], labels[counted])
                caption = f"Overlap {value:.3f}, without the outliers ({outliers.sum()})."
            yield _scatter(
                f"{method}/{arm.setup}", f"{arm.setup}: robust {method.upper()}", points, labels, names, caption
            )


def article_rows(corpus: Corpus, ids: Sequence[str] | None) -> list[int]:
    """The rows of the two articles that someone chose for the map, if any."""
    if ids is None:
        return []
    if isinstance(ids, str) or len(ids) != 2 or ids[0] == ids[1]:
        raise InputError(f"map_articles takes the ids of two articles, not {ids!r}.")
    for one in ids:
        if pc.index(corpus.table("shares")["article_id"], str(one)).as_py() < 0:
            raise InputError(f"map_articles: {corpus.name} has no shared article with the id {one!r}. Choose another.")
    return [pc.index(corpus.table("articles")["id"], str(one)).as_py() for one in ids]


def user_maps(corpus: Corpus, map_articles: Sequence[str] | None) -> Iterator[Panel]:
    """Users by their place in the follow graph, or else in the graph of shares."""
    labels, names = _classes(corpus)
    sizes = np.diff(corpus.share_offsets)
    pair = article_rows(corpus, map_articles) or _most_shared(labels, sizes)
    if not sizes.any():
        return
    rng = np.random.default_rng(0)
    ids, users = corpus.sharers
    shared = sparse.csr_array((np.ones(len(users)), users, corpus.share_offsets)).T.tocsr()  # (users, articles)
    articles = np.repeat(np.arange(len(sizes)), sizes)
    audiences = [user for row in pair for user in rng.permutation(users[articles == row])[:DRAWN_AUDIENCE]]
    sampled = rng.permutation(len(ids))[:SAMPLED_USERS]
    embedded = np.unique([*sampled, *audiences])
    encoder = _fit_follows(corpus, ids.take(embedded), rng)
    if encoder is None:
        # A sample alone falls apart into islands; the users who shared most hold the graph together.
        priority = np.where(np.isin(users, embedded), 0, 1 / np.bincount(users)[users])
        own = np.lexsort((rng.random(len(users)), priority))[:EMBEDDED_EDGES]
        if len(embedded) < FEWEST_USERS or len(np.unique(articles[own])) < 3:
            return
        encoder = UserGraphEncoder("prone").fit(FollowGraph.from_shares(ids.take(users[own]), articles[own]))
    is_linked = encoder.rows(ids) >= 0
    drawn = sampled[(is_linked & (shared @ (labels >= 0) > 0))[sampled]][:DRAWN_USERS]

    def favourites(labels: np.ndarray) -> np.ndarray:
        """The class that each drawn user shared most; ties are broken by lot."""
        counts = shared[drawn] @ truth_table(labels, len(names))
        return (counts + rng.random(counts.shape) / 2).argmax(axis=1)

    if len(drawn) >= FEWEST_USERS:
        vectors = encoder.encode(ids.take(drawn))
        classes = favourites(labels)
        neighbours = nearest(vectors)
        chance = []
        for _ in range(5):  # users of one article lie together and share its label, whatever that label is
            dealt = labels.copy()
            dealt[labels >= 0] = rng.permutation(labels[labels >= 0])
            chance.append(separation(neighbours, favourites(dealt)))
        note = (
            f", against {np.mean(chance):.2f} with the articles' labels shuffled." if np.isfinite(chance).all() else "."
        )
        yield _user_map("graph", f"Users in the {encoder.relation} graph", vectors, classes, names, note)
        yield _user_map("random", "Random vectors", rng.normal(size=vectors.shape), classes, names, ".")

    either = [user for user in np.unique(audiences) if is_linked[user]]
    if len(pair) == 2 and len(either) >= 4:
        sides = (shared[either][:, pair].toarray() > 0) @ [1, 2] - 1
        first, second = np.array([*names, "unlabelled"])[labels[pair]]
        kinds = [f"shared A, {first}", f"shared B, {second}", "shared both"]
        note = " (in a graph of shares, two audiences lie apart by construction)" * (encoder.relation == "co-share")
        note += ". A: “{}” B: “{}”".format(*(quote_article(corpus, row, 110) for row in pair))
        vectors = encoder.encode(ids.take(either))
        yield _user_map("two-articles", "The audiences of two articles", vectors, sides, kinds, note)


def _user_map(
    name: str, title: str, vectors: np.ndarray, classes: np.ndarray, names: Sequence[str], note: str
) -> Panel:
    analysis = PCA(svd_solver="full")
    with np.errstate(invalid="ignore"):  # the vectors may all be the same
        points = analysis.fit_transform(vectors)
    explained = np.nan_to_num(analysis.explained_variance_ratio_).cumsum()
    caption = f"Two components explain {explained[1]:.0%} of the variance"
    if len(explained) > 50:
        caption += f", and 50 explain {explained[49]:.0%}"
    if np.ptp(classes):
        caption += f". Separation {separation(nearest(vectors), classes):.2f}"
    return _scatter(f"users/{name}", title, points, classes, names, caption + note)


def _fit_follows(corpus: Corpus, sharers: pa.Array, rng: np.random.Generator) -> UserGraphEncoder | None:
    """An encoder of the follow graph around these users. None if it reaches too few of them."""
    follows = corpus.table("follows")
    follower, followee = map(pc.field, ("follower", "followee"))
    near = follows.filter((follower.isin(sharers) | followee.isin(sharers)) & (follower != followee))
    if len(near) < FEWEST_USERS:
        return None
    if len(follows) > EMBEDDED_EDGES:
        follows = near.take(rng.permutation(len(near))[:EMBEDDED_EDGES])
    graph = FollowGraph.from_edges(follows["follower"], follows["followee"])
    pruned = graph.prune(sharers)
    encoder = UserGraphEncoder("prone").fit(pruned if pruned.num_edges >= FEWEST_USERS else graph)
    return encoder if (encoder.rows(sharers) >= 0).sum() >= FEWEST_USERS else None


def _most_shared(labels: np.ndarray, counts: np.ndarray) -> list[int]:
    """The most shared article, and the most shared one of another class."""
    rows = [row for row in np.argsort(-counts, kind="stable") if counts[row] and labels[row] >= 0]
    return rows[:1] + [row for row in rows if labels[row] != labels[rows[0]]][:1]
