"""Vectors in two or three dimensions, and how far their classes separate."""

from itertools import permutations

import numpy as np
from scipy import stats
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import cdist
from sklearn.decomposition import KernelPCA
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_distances
from sklearn.neighbors import NearestNeighbors

HUBER = 1.345  # in standard deviations of the residuals; the usual constant
NEIGHBOURS = 15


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
        drawn = part.mean(axis=0) + covariance.colorize(normal)
        gaussians.append((stats.multivariate_normal(part.mean(axis=0), covariance), len(part), drawn))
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
    truths = [labels == label for label in np.unique(labels)]
    if len(truths) < 2:
        return np.nan
    return float(np.mean([roc_auc_score(truth, truth[neighbours].mean(axis=1)) for truth in truths]))
