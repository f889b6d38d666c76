"""The fixed map from an article's vector into the users' space, where the article–user loss compares the two.

It is never trained, so there is no weight to wrap, shard or save with the model.
"""

from dataclasses import dataclass

import numpy as np
import torch

MOST_ROWS = 20_000  # that it is fitted on
PENALTY = 1.0  # of the ridge regression, for each feature, with the features' mean variance at 1

# The length of a typical projected article at the start, beside the last coordinate of 1 that the loss adds. From a
# short one, the loss falls only if the model stretches the directions that tell audiences apart. That is the aim of
# tuning without labels. Under a head that starts from a probe, it would move the features that the probe was fitted to.
LENGTH = 3.0
TUNING_LENGTH = 0.15


@dataclass(frozen=True)
class Projection:
    """An article vector x goes to `x @ matrix + offset`."""

    matrix: np.ndarray  # (width, D)
    offset: np.ndarray  # (D,)


def random_projection(width: int, size: int) -> Projection:
    """Orthonormal directions, one for each of the users' dimensions. A model that starts from nothing grows into them.

    They depend on nothing but their shape. Where there is room, they leave out the direction (1, 1, …), which all
    vectors share after a ReLU.
    """
    size = min(size, width)  # the users' leading dimensions say the most
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(width, size, generator=generator, device="cpu", dtype=torch.float32)
    if width > size:
        directions -= directions.mean(0)
    return Projection(torch.linalg.qr(directions).Q.numpy(), np.zeros(size, np.float32))


def fit_projection(articles: np.ndarray, audiences: np.ndarray, length: float = LENGTH) -> Projection:
    """The ridge regression from a pretrained model's (n, width) article vectors to their (n, D) audience vectors.

    Such a model would have to be twisted to satisfy a random projection. This one asks it to sharpen what it has.
    """
    mean = articles.mean(0, dtype=np.float64)
    centred = articles - mean
    gram = centred.T @ centred
    ridge = PENALTY * np.trace(gram) / len(articles) + 1e-9
    matrix = np.linalg.solve(gram + ridge * np.eye(len(gram)), centred.T @ audiences)
    typical_length = np.sqrt(np.square(centred @ matrix).sum(1).mean())
    matrix *= length / (typical_length or 1)
    return Projection(matrix.astype(np.float32), (-mean @ matrix).astype(np.float32))
