"""The audience losses (audience paper, equations 6 to 9).

Both depend on an audience only through the sum of its users' unit vectors, so both are linear in its size.
They use no matrix product, which autocast would run in half precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

COLLAPSED = 0.01  # a spread of users' vectors under which they are all but the same


class AudienceSums(NamedTuple):
    """All that the losses need to know about each of B audiences."""

    total: Tensor  # (B, D): the sum of the users' unit vectors
    size: Tensor  # (B,): how many users
    squares: Tensor  # (B,): the sum of their squared lengths, which is `size` less the zero vectors


def unit(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1, in float32 or better. A zero vector stays zero and gets no gradient."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    usable = length > 1e-12
    return vectors / length.where(usable, 1.0) * usable


def sum_audiences(users: Tensor, mask: Tensor) -> AudienceSums:
    """(B, S, D), (B, S) bool. What lies under a false mask is never read, NaN included."""
    mask = mask.bool()
    units = unit(users.where(mask.unsqueeze(-1), 0.0))
    return AudienceSums(units.sum(1), mask.sum(1).to(units.dtype), units.square().sum((1, 2)))


def article_user_loss_from_sums(articles: Tensor, sums: AudienceSums) -> Tensor:
    """`article_user_loss` for audiences that are already summed."""
    similarity = (unit(articles) * sums.total).sum(-1) / sums.size.clamp(min=1)
    return (1 - similarity) * (sums.size > 0)


def user_user_loss_from_sums(sums: AudienceSums) -> Tensor:
    """`user_user_loss` for summed audiences: the cosines of all ordered pairs add up to |total|² - squares."""
    pairs = sums.size * (sums.size - 1)
    similarity = (sums.total.square().sum(-1) - sums.squares) / pairs.clamp(min=1)
    return (1 - similarity) * (pairs > 0)


def article_user_loss(articles: Tensor, users: Tensor, mask: Tensor) -> Tensor:
    """The mean cosine distance from each article to its users (equation 6).

    Args:
        articles: (B, D).
        users: (B, S, D), up to S users for each article.
        mask: (B, S) bool, true where there is a user.

    Returns:
        (B,), with 0 for an article without users.

    Example:
        >>> article_user_loss(torch.tensor([[1.0, 0.0]]), torch.eye(2)[None], torch.ones(1, 2, dtype=torch.bool))
        tensor([0.5000])
    """
    return article_user_loss_from_sums(articles, sum_audiences(users, mask))


def user_user_loss(users: Tensor, mask: Tensor) -> Tensor:
    """The mean cosine distance between the different users of each article (equations 7 to 9).

    Args:
        users: (B, S, D), up to S users for each article.
        mask: (B, S) bool, true where there is a user.

    Returns:
        (B,), with 0 for an article of fewer than two users.

    Example:
        >>> user_user_loss(torch.eye(2)[None], torch.ones(1, 2, dtype=torch.bool))
        tensor([1.])
    """
    return user_user_loss_from_sums(sum_audiences(users, mask))


def distance_between_audiences(total: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cosine distance over pairs of users of different articles, and the number of such pairs.

    Their ratio is the spread of user vectors. Near 0, the user encoder gives everyone the same vector.
    """
    pairs = size.sum().square() - size.square().sum()
    return pairs - (total.sum(0).square().sum() - total.square().sum()), pairs
