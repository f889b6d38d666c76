"""Maps of articles, as a classifier sees them, and of users. No id or text of a user is in them."""

from collections.abc import Iterator, Sequence
from itertools import permutations, product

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
from sklearn.neighbors import NearestNeighbors

from audience_reg.data import Corpus
from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, is_labelled, rarest_label
from audience_reg.data.probabilities import truth_table
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UserGraphEncoder
from audience_reg.study.report.canvas import COLOURS, GREY, Panel, look
from audience_reg.study.report.tables import quote_article
from audience_reg.study.results import Arm, Results, mapped_positions

HUBER = 1.345  # in standard deviations of the residuals; the usual constant
NEIGHBOURS = 15
FEWEST_FOR_OVERLAP = 20  # articles of a class
SAMPLED_USERS = 10_000
EMBEDDED_EDGES = 150_000
DRAWN_USERS = 2_000
DRAWN_AUDIENCE = 300
FEWEST_USERS = 20


def robust_mds(vectors: np.ndarray, rounds: int = 3, steps: int = 15) -> np.ndarray:
    """(n, 2) points whose distances follow the vectors' cosine distances.

    This is SMACOF from the classical solution, with Huber's weights on the residuals renewed every round, so
    that distances that a plane cannot show do not bend the rest.
    """
    target = cosine_distances(vectors.astype(np.float64))
    points = KernelPCA(2, kernel="precomputed", eigen_solver="dense").fit_transform(-(target**2) / 2)
    for _ in range(rounds):
        residuals = np.abs(cdist(points, points) - target)
        limit = HUBER * np.median(residuals) / stats.norm.ppf(0.75)
        if limit < 1e-9:
            break
        weights = limit / np.maximum(residuals, limit)
        inverse = np.linalg.inv(laplacian(weights) + 1 / len(weights))
        for _ in range(steps):
            distances = cdist(points, points)
            ratios = weights * target / np.where(distances > 1e-12, distances, np.inf)
            points = inverse @ (laplacian(ratios) @ points)
    return points


def robust_pca(vectors: np.ndarray, components: int = 3, keep: float = 0.75) -> tuple[np.ndarray, np.ndarray]:
    """(n, components) scores on axes that outliers did not choose, and an (n,) mask of those outliers.

    The steps are those of ROBPCA (Hubert, Rousseeuw and Vanden Branden 2005) without its last MCD step: find
    the least outlying share `keep` by projection, fit axes to them, then refit to all that lie near those axes.
    """
    vectors = vectors.astype(np.float64)
    first, second = np.random.default_rng(0).choice(vectors, (2, 250))
    projected = vectors @ (first - second).T
    deviations = np.abs(projected - np.median(projected, axis=0))
    outlyingness = (deviations / (np.quantile(deviations, keep, axis=0) + 1e-12)).max(axis=1)
    core = outlyingness <= np.quantile(outlyingness, keep)
    scores, residuals = _project(vectors, core, components)
    powered = residuals ** (2 / 3)  # close to normal
    spread = stats.median_abs_deviation(powered, scale="normal")
    near = powered <= np.median(powered) + stats.norm.ppf(0.975) * spread + 1e-6
    distances = ((scores / (scores[core].std(axis=0) + 1e-12)) ** 2).sum(axis=1)
    cutoff = np.median(distances) * stats.chi2.ppf(0.999, components) / stats.chi2.ppf(0.5, components)
    regular = core | (near & (distances <= cutoff))
    return _project(vectors, regular, components)[0], ~regular


def _project(vectors: np.ndarray, chosen: np.ndarray, components: int) -> tuple[np.ndarray, np.ndarray]:
    """Everyone's scores on the principal axes of the chosen rows, and their distances from that subspace."""
    centred = vectors - vectors[chosen].mean(axis=0)
    axes = np.linalg.svd(centred[chosen], full_matrices=False)[2][:components]
    scores = centred @ axes.T
    return np.pad(scores, [(0, 0), (0, components - len(axes))]), np.linalg.norm(centred - scores @ axes, axis=1)


def overlap(points: np.ndarray, labels: np.ndarray) -> float:
    """The average overlap of the classes (Maitra and Melnykov 2010): 0 when apart, 1 when the same.

    Each class with enough points is taken for a Gaussian; the result is NaN unless two have. The overlap of two is the
    chance that a point of the first is assigned to the second, plus the reverse. It is integrated over fixed Sobol
    points, to about three decimals.
    """
    width = points.shape[1]
    classes = [part for label in np.unique(labels) if len(part := points[labels == label]) > width + 1]
    ridge = np.eye(width) * max(1e-9 * points.var(axis=0).sum(), 1e-18)  # a class may lie on a line
    normal = stats.qmc.MultivariateNormalQMC(np.zeros(width), rng=0).random(2**14)
    gaussians = []
    for part in classes:
        covariance = stats.Covariance.from_cholesky(np.linalg.cholesky(np.cov(part.T) + ridge))
        mean = part.mean(axis=0)
        gaussians.append((stats.multivariate_normal(mean, covariance), len(part), mean + covariance.colorize(normal)))
    errors = [
        np.heaviside(other.logpdf(drawn) - own.logpdf(drawn) + np.log(other_size / size), 0.5).mean()
        for (own, size, drawn), (other, other_size, _) in permutations(gaussians, 2)
    ]
    return 2 * float(np.mean(errors)) if errors else np.nan


def nearest(vectors: np.ndarray) -> np.ndarray:
    """(n, up to 15): each vector's nearest others by cosine distance."""
    search = NearestNeighbors(n_neighbors=np.clip(len(vectors) // 4, 1, NEIGHBOURS), metric="cosine").fit(vectors)
    return search.kneighbors(return_distance=False)


def separation(neighbours: np.ndarray, labels: np.ndarray) -> float:
    """The AUC of telling each point's class from its neighbours' classes: 0.5 when mixed, 1 when apart."""
    truths = labels == np.unique(labels)[:, None]
    if len(truths) < 2:
        return np.nan
    return float(np.mean([roc_auc_score(truth, truth[neighbours].mean(axis=1)) for truth in truths]))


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
    by_shares = pd.Series(labels).take(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)])
    return by_shares[by_shares >= 0].drop_duplicates().index[:2].tolist()
