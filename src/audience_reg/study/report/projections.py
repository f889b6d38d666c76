"""Vectors in two or three dimensions, and how far their classes separate."""

from itertools import permutations

import numpy as np
from scipy import linalg, stats
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

HUBER = 1.345  # in standard deviations of the residuals; the usual constant


def robust_mds(vectors: np.ndarray, rounds: int = 3, steps: int = 15) -> np.ndarray:
    """(n, 2) points whose distances follow the vectors' cosine distances.

    This is SMACOF from the classical solution, with Huber's weights on the residuals renewed every round, so
    that distances that a plane cannot show do not bend the rest.
    """
    unit = normalize(np.asarray(vectors, dtype=np.float64))
    target = np.maximum(1 - unit @ unit.T, 0)
    np.fill_diagonal(target, 0)
    n = len(target)
    squared = target**2
    centred = (squared.mean(axis=0) + squared.mean(axis=1)[:, None] - squared.mean() - squared) / 2
    values, axes = linalg.eigh(centred, subset_by_index=[n - 2, n - 1])
    points = (axes * np.sqrt(np.maximum(values, 0)))[:, ::-1]
    for _ in range(rounds):
        residuals = np.abs(cdist(points, points) - target)
        limit = HUBER * np.median(residuals) / stats.norm.ppf(0.75)
        if limit < 1e-9:
            break
        weights = limit / np.maximum(residuals, limit)
        inverse = np.linalg.inv(np.diag(weights.sum(axis=1)) - weights + 1 / n)
        pull = weights * target
        for _ in range(steps):
            distances = cdist(points, points)
            ratios = np.divide(pull, distances, out=np.zeros((n, n)), where=distances > 1e-12)
            points = inverse @ (ratios.sum(axis=1)[:, None] * points - ratios @ points)
    return points


def robust_pca(vectors: np.ndarray, components: int = 3, keep: float = 0.75) -> tuple[np.ndarray, np.ndarray]:
    """(n, components) scores on axes that outliers did not choose, and an (n,) mask of those outliers.

    The steps are those of ROBPCA (Hubert, Rousseeuw and Vanden Branden 2005) without its last MCD step: find
    the least outlying share `keep` by projection, fit axes to them, then refit to all that lie near those axes.
    """
    vectors = np.asarray(vectors, dtype=np.float64)
    pairs = np.random.default_rng(0).integers(len(vectors), size=(2, 250))
    projected = vectors @ (vectors[pairs[0]] - vectors[pairs[1]]).T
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


def pca(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(n, 2) scores, and the cumulative share of variance that each number of components explains."""
    centred = np.asarray(vectors, dtype=np.float64) - np.mean(vectors, axis=0)
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    return centred @ axes[:2].T, np.cumsum(singular**2) / max((singular**2).sum(), 1e-30)


def mixture_overlap(weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> float:
    """The average overlap of a Gaussian mixture (Maitra and Melnykov 2010): 0 when apart, 1 when the same.

    The overlap of two components is the chance that a point of the first is assigned to the second, plus the
    reverse. It is integrated over fixed Sobol points, to about three decimals.
    """
    normal = stats.qmc.MultivariateNormalQMC(np.zeros(means.shape[1]), rng=0).random(2**14)
    roots = np.linalg.cholesky(covariances)

    def log_density(component: int, points: np.ndarray) -> np.ndarray:
        standard = (points - means[component]) @ np.linalg.inv(roots[component]).T
        return np.log(weights[component]) - np.log(np.diag(roots[component])).sum() - (standard**2).sum(axis=1) / 2

    errors = []
    for own, other in permutations(range(len(weights)), 2):
        points = means[own] + normal @ roots[own].T
        errors.append(np.heaviside(log_density(other, points) - log_density(own, points), 0.5).mean())
    return 2 * float(np.mean(errors))


def overlap(points: np.ndarray, labels: np.ndarray) -> float:
    """`mixture_overlap` with one Gaussian for each class that has enough points. NaN unless two classes do."""
    width = points.shape[1]
    classes = [part for label in np.unique(labels) if len(part := points[labels == label]) > width + 1]
    if len(classes) < 2:
        return np.nan
    ridge = np.eye(width) * max(1e-9 * points.var(axis=0).sum(), 1e-18)  # a class may lie on a line
    return mixture_overlap(
        np.array([len(part) for part in classes]),
        np.array([part.mean(axis=0) for part in classes]),
        np.array([np.cov(part.T) + ridge for part in classes]),
    )


def nearest(vectors: np.ndarray, count: int = 15) -> np.ndarray:
    """(n, count): each vector's nearest others by cosine distance."""
    search = NearestNeighbors(n_neighbors=min(count, len(vectors) - 1), algorithm="brute").fit(normalize(vectors))
    return search.kneighbors(return_distance=False)


def separation(neighbours: np.ndarray, labels: np.ndarray) -> float:
    """The AUC of telling each point's class from its neighbours' classes: 0.5 when mixed, 1 when apart."""
    truths = [labels == label for label in np.unique(labels)]
    if len(truths) < 2:
        return np.nan
    return float(np.mean([roc_auc_score(truth, truth[neighbours].mean(axis=1)) for truth in truths]))
