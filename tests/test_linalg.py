import numpy as np
import pytest
from scipy import sparse

from audience_reg import linalg, parallel


@pytest.fixture
def matrix():
    return sparse.random(200, 300, 0.1, "csr", np.float32, np.random.default_rng(0))


@pytest.mark.parametrize("layout", ["tocsr", "tocsc", "toarray"])
def test_products_in_blocks_are_those_of_numpy_on_any_number_of_threads(matrix, layout, monkeypatch):
    values = np.random.default_rng(0).normal(size=(300, 3, 2))
    monkeypatch.setattr(linalg, "BLOCK_PRODUCTS", 100)
    products = []
    for threads in (1, 3):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        products.append(linalg.matmul(getattr(matrix, layout)(), values))
    np.testing.assert_array_equal(*products)
    np.testing.assert_allclose(products[0], np.tensordot(matrix.toarray(), values, 1), atol=1e-5)


def test_very_short_rows_get_length_one_unless_they_are_taken_for_rounding():
    rows = np.array([[3e-25, 4e-25], [0, 0]], np.float32)
    np.testing.assert_allclose(linalg.unit_rows(rows.copy()), [[0.6, 0.8], [0, 0]], rtol=1e-6)
    assert not linalg.unit_rows(rows, 1e-5).any()


def test_the_leading_axes_have_the_singular_values_and_are_zero_beyond_the_rank(matrix):
    matrix = sparse.vstack([matrix[:10]] * 3)
    strengths = np.linalg.norm(matrix @ linalg.leading_axes(matrix, 12, np.random.default_rng(0)), axis=0)
    np.testing.assert_allclose(strengths, np.linalg.svd(matrix.toarray())[1][:12], atol=1e-4)
