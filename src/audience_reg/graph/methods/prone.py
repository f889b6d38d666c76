"""ProNE (Zhang, Dong, Wang, Tang and Ding 2019): a sparse factorisation, then a band-pass filter over the graph."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.sparse import csr_array
from tqdm import tqdm

from audience_reg.graph.settings import ProNESettings
from audience_reg.graph.sparse import degrees, neighbour_sum, normalise
from audience_reg.parallel import blocks, progress

FILTER_DEGREE = 6
OVERSAMPLING = 16


def prone(graph: csr_array, dim: int, settings: ProNESettings, rng: np.random.Generator) -> np.ndarray:
    """(nodes, dim) unit vectors for a symmetric graph in which every node has an edge.

    At most three arrays of that size are alive at once.
    """
    with progress("ProNE", total=2 * settings.iterations + FILTER_DEGREE + 2) as bar:
        vectors = normalise(factorise(graph, dim, settings.iterations, rng, bar))
        return normalise(_whiten(band_pass(graph, vectors, settings, bar), 0.5))


def factorise(graph: csr_array, dim: int, iterations: int, rng: np.random.Generator, bar: tqdm) -> np.ndarray:
    """U √S of the matrix log P(j | i) - log noise(j) over the edges, by randomised SVD."""
    degree = degrees(graph)
    noise = neighbour_sum(graph, (1 / degree).astype(np.float32)[:, None], np.ones(len(degree)))[:, 0] ** 0.75
    row = -np.log(degree).astype(np.float32)
    column = -np.log(noise / noise.sum())
    right = rng.standard_normal((len(degree), dim + OVERSAMPLING), np.float32)
    left = neighbour_sum(graph, right, row, column)
    bar.update()
    for _ in range(iterations):
        neighbour_sum(graph, _whiten(left, 0), column, row, out=right)
        neighbour_sum(graph, _whiten(right, 0), row, column, out=left)
        bar.update(2)
    return np.ascontiguousarray(_whiten(left, 0.5)[:, :dim])


def band_pass(graph: csr_array, x: np.ndarray, settings: ProNESettings, bar: tqdm) -> np.ndarray:
    """(A + I) (I - g(L)) x, where g is a Gaussian and L = I - P, with P the mean over a node and its neighbours."""

    def gain(p: np.ndarray) -> np.ndarray:
        return 1 - np.exp(-settings.theta * ((1 - p - settings.mu) ** 2 / 2 - 1))

    coefficients = Chebyshev.interpolate(gain, FILTER_DEGREE).convert(kind=Polynomial).coef.astype(np.float32)
    size = (degrees(graph) + 1).astype(np.float32)
    share = 1 / size
    total = coefficients[-1] * x
    spare = np.empty_like(x)
    for coefficient in [*coefficients[-2::-1], np.float32(0)]:  # Horner's rule
        neighbour_sum(graph, total, share, out=spare)
        for part in blocks(len(x)):
            spare[part] += share[part, None] * total[part] + coefficient * x[part]
        total, spare = spare, total
        bar.update()
    total *= size[:, None]
    return total


def _whiten(x: np.ndarray, power: float) -> np.ndarray:
    """Overwrite x = U S Vᵀ with U S^power. Directions that a small graph does not have become zero."""
    gram = np.zeros((x.shape[1], x.shape[1]))
    for part in blocks(len(x)):
        block = x[part].astype(np.float64)
        gram += block.T @ block
    squares, directions = np.linalg.eigh(gram)
    squares = squares[::-1]
    directions = directions[:, ::-1]
    real = squares > 1e-10 * squares[0]
    scale = np.where(real, squares, 1) ** ((power - 1) / 2) * real
    change = (directions * scale).astype(np.float32)
    for part in blocks(len(x)):
        x[part] = x[part] @ change
    return x
