import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import mahalanobis, pdist
from sklearn.decomposition import PCA

from audience_reg.study.report.maps import nearest, overlap, robust_mds, robust_pca, separation


def overlap_of(sizes, means, covariances):
    """Of classes whose points have exactly these means and covariances."""
    parts = []
    for size, mean, covariance in zip(sizes, means, covariances, strict=True):
        white = PCA(whiten=True).fit_transform(np.random.default_rng(0).normal(size=(size, len(mean))))
        parts.append(mean + white @ np.linalg.cholesky(covariance).T)
    return overlap(np.vstack(parts), np.repeat([0, 1], sizes))


@given(st.integers(0, 999), st.integers(2, 3), st.integers(20, 80))
def test_overlap_matches_the_closed_form_for_equal_covariances(seed, width, size):
    rng = np.random.default_rng(seed)
    means, root = rng.normal(size=(2, width)), rng.normal(size=(width, width))
    covariance = root @ root.T + np.eye(width) / 2
    distance, odds = mahalanobis(*means, np.linalg.inv(covariance)), np.log(size / (100 - size))
    expected = stats.norm.cdf(-distance / 2 - odds / distance) + stats.norm.cdf(-distance / 2 + odds / distance)
    assert overlap_of([size, 100 - size], means, [covariance] * 2) == pytest.approx(expected, abs=4e-3)


def test_overlap_matches_the_closed_form_for_one_centre_and_two_spreads():
    radius_squared = 2 * np.log(4) / (1 - 1 / 4)  # where the densities of N(0, I) and N(0, 4I) cross
    expected = stats.chi2.sf(radius_squared, 2) + stats.chi2.cdf(radius_squared / 4, 2)
    assert overlap_of([50, 50], np.zeros((2, 2)), [np.eye(2), 4 * np.eye(2)]) == pytest.approx(expected, abs=2e-3)


def test_overlap_of_points_averages_over_pairs_of_classes_and_skips_tiny_ones():
    labels = np.append(np.repeat([0, 1, 2], 4000), 3)
    points = (
        np.random.default_rng(0).normal(size=(len(labels), 2)) + np.array([[0, 0], [2, 0], [50, 0], [0, 0]])[labels]
    )
    assert overlap(points, labels) == pytest.approx(2 * stats.norm.cdf(-1) / 3, abs=0.01)
    assert np.isnan(overlap(points[:4000], labels[:4000]))


def test_mds_follows_cosine_distances_despite_outliers():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.eye(3, 30), 30, axis=0) + 0.01 * rng.normal(size=(90, 30))
    vectors = np.vstack([clusters, np.eye(30)[10:20]]) * rng.uniform(1, 9, (100, 1))

    def error(points):
        return np.abs(pdist(points[:90]) - pdist(clusters, "cosine")).mean()

    assert error(robust_mds(vectors)) < 0.02


def test_outliers_do_not_choose_the_axes_of_robust_pca():
    vectors = np.random.default_rng(0).normal(size=(200, 12)) * np.r_[6, 3, 2, [0.3] * 9]
    vectors[:20, -1] += 80
    scores, outliers = robust_pca(vectors)
    assert outliers[:20].all()
    assert outliers[20:].mean() < 0.08
    assert abs(np.corrcoef(scores[20:, 0], vectors[20:, 0])[0, 1]) > 0.98
    assert abs(np.corrcoef(PCA().fit_transform(vectors)[20:, 0], vectors[20:, 0])[0, 1]) < 0.9


def test_vectors_that_are_nearly_all_alike_give_finite_maps():
    vectors = np.zeros((30, 2))
    vectors[:2] = 1
    assert np.isfinite(robust_mds(vectors)).all()
    assert np.isfinite(overlap(robust_pca(vectors, 2)[0], np.arange(30) % 2))


def test_separation_tells_apart_what_explained_variance_cannot():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 2
    vectors = rng.normal(size=(600, 8)) + 3 * np.eye(8)[labels]
    assert separation(nearest(vectors), labels) > 0.97
    assert separation(nearest(vectors), rng.permutation(labels)) == pytest.approx(0.5, abs=0.08)
