"""ProNE (Zhang, Dong, Wang, Tang and Ding 2019): a sparse factorisation, then a band-pass filter over the graph."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.sparse import csr_array

from audience_reg.graph.settings import ProNESettings
from audience_reg.graph.sparse import degrees, neighbour_sum
from audience_reg.linalg import SPARE_DIMENSIONS, unit_rows, whiten
from audience_reg.parallel import blocks, progress

FILTER_DEGREE = 6


def prone(graph: csr_array, dim: int, settings: ProNESettings, rng: np.random.Generator) -> np.ndarray:
    """(nodes, dim) unit vectors for a symmetric graph in which every node has an edge.

    At most three arrays of that size are alive at once.
    """
    vectors = unit_rows(factorise(graph, dim, settings.iterations, rng))
    return unit_rows(whiten(band_pass(graph, vectors, settings), 0.5))


def factorise(graph: csr_array, dim: int, iterations: int, rng: np.random.Generator) -> np.ndarray:
    """U √S of the matrix log P(j | i) - log noise(j) over the edges, by randomised SVD."""
    degree = degrees(graph)
    noise = (graph @ (1 / degree).astype(np.float32)) ** 0.75
    row = -np.log(degree).astype(np.float32)
    column = -np.log(noise / noise.sum())
    right = rng.standard_normal((len(degree), dim + SPARE_DIMENSIONS), np.float32)
    left = neighbour_sum(graph, right, row, column)
    for _ in progress("ProNE: factorising", range(iterations)):
        neighbour_sum(graph, whiten(left), column, row, out=right)
        neighbour_sum(graph, whiten(right), row, column, out=left)
    return np.ascontiguousarray(whiten(left, 0.5)[:, :dim])


def band_pass(graph: csr_array, x: np.ndarray, settings: ProNESettings) -> np.ndarray:
    """(A + I) (I - g(L)) x, where g is a Gaussian and L = I - P, with P the mean over a node and its neighbours."""

    def gain(p: np.ndarray) -> np.ndarray:
        return 1 - np.exp(-settings.theta * ((1 - p - settings.mu) ** 2 / 2 - 1))

    coefficients = Chebyshev.interpolate(gain, FILTER_DEGREE).convert(kind=Polynomial).coef.astype(np.float32)
    size = (degrees(graph) + 1).astype(np.float32)
    share = 1 / size
    total = coefficients[-1] * x
    spare = np.empty_like(x)
    for coefficient in progress("ProNE: filtering", [*coefficients[-2::-1], 0]):  # Horner's rule
        neighbour_sum(graph, total, share, out=spare)
        for part in blocks(len(x)):
            spare[part] += share[part, None] * total[part] + coefficient * x[part]
        total, spare = spare, total
    total *= size[:, None]
    return total
