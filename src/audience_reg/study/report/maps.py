"""Maps of articles, as a classifier sees them, and of users. No id or text of a user is in them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, stats
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA, KernelPCA
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_distances
from sklearn.neighbors import kneighbors_graph

from audience_reg.data import Corpus
from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, is_labelled, rarest_label
from audience_reg.data.probabilities import truth_table
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UserGraphEncoder
from audience_reg.study.evidence import share_matrix
from audience_reg.study.report.figures import COLOURS, Panel, looks
from audience_reg.study.results import Arm, Results, mapped_positions

HUBER = 1.345  # in standard deviations of the residuals; the usual constant
CORE = 0.75  # the share of the points that are taken for no outliers
ROUNDING = 1e-4  # a direction this much shorter than the longest is none
NEIGHBOURS = 15
FEWEST_FOR_OVERLAP = 20  # articles of a class
SAMPLED_USERS = 10_000
EMBEDDED_EDGES = 150_000
DRAWN_USERS = 2_000
DRAWN_AUDIENCE = 300
FEWEST_USERS = 20


def robust_mds(vectors: np.ndarray) -> np.ndarray:
    """(n, 2) points whose distances follow the vectors' cosine distances.

    This is SMACOF from the classical solution, with Huber's weights on the residuals renewed every round, so
    that distances that a plane cannot show do not bend the rest.
    """
    target = cosine_distances(vectors.astype(float))
    points = KernelPCA(2, kernel="precomputed", eigen_solver="dense").fit_transform(-(target**2) / 2)
    for _ in range(3):
        residuals = abs(cdist(points, points) - target)
        limit = HUBER * np.median(residuals) / stats.norm.ppf(0.75) + 1e-9
        weights = limit / residuals.clip(limit)
        inverse = np.linalg.inv(laplacian(weights) + 1 / len(weights))
        for _ in range(15):
            points = inverse @ (laplacian(weights * target / cdist(points, points).clip(1e-9)) @ points)
    return points


def robust_pca(vectors: np.ndarray, components: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """(n, components) scores on axes that outliers did not choose, and an (n,) mask of those outliers.

    The steps are those of ROBPCA (Hubert, Rousseeuw and Vanden Branden 2005) without its last MCD step: find
    the least outlying points by projection, fit axes to them, then refit to all that lie near those axes.
    """
    vectors = vectors.astype(float)
    first, second = np.random.default_rng(0).choice(vectors, (2, 250))
    projected = vectors @ (first - second).T
    deviations = abs(projected - np.median(projected, axis=0))
    outlyingness = (deviations / (np.quantile(deviations, CORE, axis=0) + 1e-12)).max(axis=1)
    core = outlyingness <= np.quantile(outlyingness, CORE)

    axes = _principal_axes(vectors[core], components)
    scores = axes.transform(vectors)
    residuals = np.linalg.norm(vectors - axes.inverse_transform(scores), axis=1) ** (2 / 3)  # close to normal
    spread = stats.median_abs_deviation(residuals, scale="normal")
    near = residuals <= np.median(residuals) + 1.96 * spread + ROUNDING
    distances = (scores**2 / (axes.explained_variance_ + 1e-24)).sum(axis=1)
    middle, far = stats.chi2.ppf([0.5, 0.999], components)
    regular = core | (near & (distances <= np.median(distances) * far / middle))
    return _principal_axes(vectors[regular], components).transform(vectors), ~regular


@np.errstate(invalid="ignore")  # the vectors may all be the same
def _principal_axes(vectors: np.ndarray, components: int | None = None) -> PCA:
    return PCA(components, svd_solver="full").fit(vectors)


def overlap(points: np.ndarray, labels: np.ndarray) -> float:
    """The average overlap of the classes (Maitra and Melnykov 2010): 0 when apart, 1 when the same.

    Each class with enough points is taken for a Gaussian; the result is NaN unless two have. The overlap of two is the
    chance that a point of the first is assigned to the second, plus the reverse. It is integrated over fixed Sobol
    points, to about three decimals.
    """
    width = points.shape[1]
    gaussians = []
    for label in np.unique(labels):
        if len(part := points[labels == label]) > width + 1:
            covariance = np.cov(part.T) + np.eye(width) * (1e-8 * part.var(axis=0).sum() + 1e-18)  # it may be flat
            gaussians.append((stats.multivariate_normal(part.mean(axis=0), covariance), len(part)))
    errors = []
    for (own, size), (other, other_size) in permutations(gaussians, 2):
        drawn = stats.qmc.MultivariateNormalQMC(own.mean, own.cov, rng=0).random(2**14)
        errors.append(np.heaviside(other.logpdf(drawn) - own.logpdf(drawn) + np.log(other_size / size), 0.5))
    return 2 * np.mean(errors) if errors else np.nan


def nearest(vectors: np.ndarray) -> sparse.csr_matrix:
    """(n, n): for each vector, up to 15 others that are nearest by cosine distance."""
    return kneighbors_graph(vectors, min(len(vectors) // 4, NEIGHBOURS), metric="cosine")


def separation(neighbours: sparse.csr_matrix, labels: np.ndarray) -> float:
    """The AUC of telling each point's class from its neighbours' classes: 0.5 when mixed, 1 when apart."""
    truth = labels[:, None] == np.unique(labels)
    return roc_auc_score(truth, neighbours @ truth) if np.ptp(labels) else 0.5


def _classes(corpus: Corpus) -> tuple[np.ndarray, list[str]]:
    """Class numbers (-1 where unlabelled) and names: one of an article's labels, or its third of the targets."""
    labels = corpus.labels()
    if corpus.task == SINGLE_LABEL:
        return labels, corpus.label_names
    if corpus.task == MULTI_LABEL:
        applies = labels > 0.5
        has_colour = stats.rankdata(-applies.sum(axis=0), "ordinal") < len(COLOURS)
        classes = rarest_label(applies & has_colour)
        names = [*corpus.label_names, "no common label"]
    else:
        classes = np.searchsorted(np.nanquantile(labels, [1 / 3, 2 / 3]), labels)
        names = ["lowest third", "middle third", "highest third"]
    return np.where(is_labelled(labels), classes, -1), names


def _map(name: str, title: str, points: np.ndarray, classes: np.ndarray, names: Sequence[str], caption: str) -> Panel:
    """Points in a plane, or each class's histogram if they have one coordinate.

    Beyond seven classes the rarest are grey, since more colours cannot be told apart.
    """
    panel = Panel(name, title, "", caption=caption)
    panel.axes.set(xticks=[], yticks=[])
    common = np.sort(pd.Series(classes).value_counts().index[: len(COLOURS)])
    kinds = [(names[one], classes == one, look) for one, look in zip(common, looks(), strict=False)]
    if (others := ~np.isin(classes, common)).any():
        kinds.append(("other classes", others, {"color": "grey", "marker": "."}))
    for kind, chosen, look in kinds:
        key = f"{kind} ({chosen.sum():,})"
        if points.shape[1] == 1:
            heights, edges = np.histogram(points[chosen], np.histogram_bin_edges(points, 16), density=True)
            panel.plot(key, (edges[1:] + edges[:-1]) / 2, heights, drawstyle="steps-mid", **look)
            panel.axes.set(xlabel="Place along that direction", ylabel="Share of the class")
            continue
        panel.axes.set_aspect("equal", "datalim")
        for layer in range(4):  # in turns, so that no class buries the others
            part = points[chosen, :2][layer::4].T
            panel.plot(key, *part, ls="", ms=4.5, mew=0, alpha=0.7, zorder=layer, rasterized=True, **look)
    return panel


def article_maps(comparison: Results, shown: Sequence[Arm]) -> Iterator[Panel]:
    """In no more directions than the vectors have. A solved linear model has one less than it has classes."""
    test = comparison.splits[shown[0].split][0].test
    classes, names = _classes(comparison.corpus)
    labels = classes[test[mapped_positions(len(test))]]
    for arm in shown:
        vectors = comparison.stored(arm)[0].vectors
        if len(vectors) < 10:
            continue
        lengths = np.linalg.svd(vectors - vectors[0], compute_uv=False)
        directions = (lengths > ROUNDING * lengths[0]).sum()
        if not directions:
            continue
        scores, outliers = robust_pca(vectors, min(directions, 3))
        views = [("pca", "robust PCA" if directions > 1 else "its one direction", scores)]
        if directions > 2:  # or else the first shows all that there is
            views.append(("mds", "robust MDS", robust_mds(vectors)))
        # The overlap fits a Gaussian to each class, which a few points or one far outlier would decide.
        counted = ~outliers & (np.bincount(labels, ~outliers)[labels] >= FEWEST_FOR_OVERLAP)
        for section, title, points in views:
            caption = "Too few articles in each class for an overlap."
            if (value := overlap(points[counted], labels[counted])) >= 0:
                caption = f"Overlap {value:.3f}, without the outliers ({outliers.sum()})."
            yield _map(f"{section}/{arm.setup}", f"{arm.setup}: {title}", points, labels, names, caption)


def article_rows(corpus: Corpus, ids: Sequence[str] | None) -> list[int]:
    """The rows of the two articles whose audiences are mapped: by default, the most shared of two classes."""
    sizes = pd.Series(np.diff(corpus.share_offsets))
    if ids is None:
        by_shares = pd.Series(_classes(corpus)[0])[sizes[sizes > 0].sort_values(ascending=False, kind="stable").index]
        return by_shares[by_shares >= 0].drop_duplicates().index[:2].tolist()
    if isinstance(ids, str) or len(ids) != 2 or ids[0] == ids[1]:
        raise InputError(f"map_articles takes the ids of two articles, not {ids!r}.")
    rows = [pc.index(corpus.table("articles")["id"], str(one)).as_py() for one in ids]
    for one, row in zip(ids, rows, strict=True):
        if not sizes.get(row):
            raise InputError(f"map_articles: {corpus.name} has no shared article with the id {one!r}. Choose another.")
    return rows


def user_maps(corpus: Corpus, map_articles: Sequence[str] | None, quote: Callable[[int], str]) -> Iterator[Panel]:
    """Users by their place in the follow graph, or else in the graph of shares. `quote` gives a row's first words."""
    labels, names = _classes(corpus)
    pair = article_rows(corpus, map_articles)
    rng = np.random.default_rng(0)
    ids, users = corpus.sharers
    if len(ids) < FEWEST_USERS:
        return
    shares = share_matrix(corpus)
    audiences = [user for row in pair for user in rng.permutation(shares[[row]].indices)[:DRAWN_AUDIENCE]]
    sampled = rng.permutation(len(ids))[:SAMPLED_USERS]
    embedded = np.unique([*sampled, *audiences])
    encoder = _fit_follows(corpus, ids.take(embedded), rng)
    if encoder is None:
        # A sample alone falls apart into islands; the users who shared most hold the graph together.
        priority = np.where(np.isin(users, embedded), 0, 1 / np.bincount(users)[users])
        own = np.lexsort((rng.random(len(users)), priority))[:EMBEDDED_EDGES]
        articles = shares.tocoo().row[own]
        if len(np.unique(articles)) < 3:
            return
        encoder = UserGraphEncoder("prone").fit(FollowGraph.from_shares(ids.take(users[own]), articles))
    is_linked = encoder.rows(ids) >= 0
    drawn = sampled[(is_linked & ((labels >= 0) @ shares > 0))[sampled]][:DRAWN_USERS]

    def favourites(labels: np.ndarray) -> np.ndarray:
        """The class that each drawn user shared most; ties are broken by lot."""
        counts = shares[:, drawn].T @ truth_table(labels, len(names))
        return (counts + rng.random(counts.shape) / 2).argmax(axis=1)

    if len(drawn) >= FEWEST_USERS:
        vectors = encoder.encode(ids.take(drawn))
        classes = favourites(labels)
        neighbours = nearest(vectors)
        chance = []
        dealt = labels.copy()
        for _ in range(5):  # users of one article lie together and share its label, whatever that label is
            dealt[labels >= 0] = rng.permutation(labels[labels >= 0])
            chance.append(separation(neighbours, favourites(dealt)))
        note = f"With the articles' labels shuffled, it is {np.mean(chance):.2f}."
        yield _user_map("graph", f"Users in the {encoder.relation} graph", vectors, classes, names, note)
        yield _user_map("random", "Random vectors", rng.normal(size=vectors.shape), classes, names, "")

    either = [user for user in np.unique(audiences) if is_linked[user]]
    if len(pair) == 2 and len(either) >= 4:
        sides = [1, 2] @ (shares[pair][:, either].toarray() > 0) - 1
        first, second = np.array([*names, "unlabelled"])[labels[pair]]
        kinds = [f"shared A, {first}", f"shared B, {second}", "shared both"]
        note = "A: “{}” B: “{}”".format(*map(quote, pair))
        vectors = encoder.encode(ids.take(either))
        yield _user_map("two-articles", "The audiences of two articles", vectors, sides, kinds, note)


def _user_map(
    name: str, title: str, vectors: np.ndarray, classes: np.ndarray, names: Sequence[str], note: str
) -> Panel:
    axes = _principal_axes(vectors)
    explained = np.nan_to_num(axes.explained_variance_ratio_)
    caption = (
        f"Two components explain {explained[:2].sum():.0%} of the variance, and 50 explain {explained[:50].sum():.0%}. "
        f"The separation is {separation(nearest(vectors), classes):.2f}. {note}"
    )
    return _map(f"users/{name}", title, axes.transform(vectors), classes, names, caption)


def _fit_follows(corpus: Corpus, sharers: pa.Array, rng: np.random.Generator) -> UserGraphEncoder | None:
    """An encoder of the follow graph around these users. None if it reaches too few of them."""
    follows = corpus.table("follows")
    follower, followee = map(pc.field, ("follower", "followee"))
    near = follows.filter((follower.isin(sharers) | followee.isin(sharers)) & (follower != followee))
    if len(near) < FEWEST_USERS:
        return None
    if len(follows) > EMBEDDED_EDGES:
        follows = near.take(rng.permutation(len(near))[:EMBEDDED_EDGES])
    graph = FollowGraph.from_edges(follows["follower"], follows["followee"]).prune(sharers)
    if graph.num_edges < FEWEST_USERS:
        return None
    encoder = UserGraphEncoder("prone").fit(graph)
    return encoder if (encoder.rows(sharers) >= 0).sum() >= FEWEST_USERS else None
