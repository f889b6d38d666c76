import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity

from audience_reg import losses


def distance(one, other):
    return 1 - cosine_similarity(one, other, dim=0)


def mean(values):
    return sum(values) / len(values) if values else torch.zeros((), dtype=torch.float64)


@st.composite
def batches(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    b, s, d = draw(st.integers(1, 5)), draw(st.integers(0, 7)), draw(st.integers(2, 6))
    articles = torch.randn(b, d, generator=generator, dtype=torch.float64) * draw(st.sampled_from([1e-3, 1, 1e4]))
    users = torch.randn(b, s, d, generator=generator, dtype=torch.float64)
    return articles, users, torch.rand(b, s, generator=generator) < 0.6


@given(batches(), st.booleans())
def test_losses_equal_plain_loops(batch, zero_user):
    articles, users, mask = batch
    if zero_user:
        users[:, :1] = 0
    audiences = [list(row[present]) for row, present in zip(users, mask, strict=True)]
    to_users = [mean([distance(a, user) for user in audience]) for a, audience in zip(articles, audiences, strict=True)]
    between = [mean([distance(*pair) for pair in itertools.permutations(audience, 2)]) for audience in audiences]
    torch.testing.assert_close(losses.article_user_loss(articles, users, mask), torch.stack(to_users))
    torch.testing.assert_close(losses.user_user_loss(users, mask), torch.stack(between))


@given(batches())
def test_gradients_equal_finite_differences(batch):
    _, users, mask = batch
    articles = torch.ones(len(users), users.shape[-1], dtype=torch.float64, requires_grad=True)

    def both(articles, users):
        return losses.article_user_loss(articles, users, mask) + losses.user_user_loss(users, mask)

    assert torch.autograd.gradcheck(both, (articles, users.requires_grad_()), fast_mode=users.numel() > 0)


@given(batches())
def test_spread_is_the_mean_distance_between_users_of_different_articles(batch):
    _, users, mask = batch
    members = [(row, users[row, slot]) for row, slot in mask.nonzero().tolist()]
    pairs = [distance(u, v) for (a, u), (b, v) in itertools.permutations(members, 2) if a != b]
    total, count = losses.distance_between_audiences(*losses.sum_audiences(users, mask)[:2])
    assert count == len(pairs)
    assert total.item() == pytest.approx(float(sum(pairs)), abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_zero_vectors_empty_audiences_and_masked_nan_give_finite_gradients(dtype):
    articles, users = torch.ones(3, 4, dtype=dtype), torch.ones(3, 2, 4, dtype=dtype)
    articles[0], users[1, 0], users[2] = 0, 0, torch.nan
    mask = torch.tensor([[True, True], [True, True], [False, False]])
    articles.requires_grad_(), users.requires_grad_()
    total = losses.article_user_loss(articles, users, mask) + losses.user_user_loss(users, mask)
    total.sum().backward()
    torch.testing.assert_close(total, torch.tensor([1.0, 1.5, 0.0]))
    assert articles.grad.isfinite().all() and users.grad.isfinite().all()


def test_autocast_leaves_the_losses_in_float32():
    torch.manual_seed(0)
    articles, users, mask = torch.randn(4, 64).bfloat16(), torch.randn(4, 9, 64).bfloat16(), torch.ones(4, 9).bool()
    with torch.autocast("cpu", torch.bfloat16):
        inside = losses.article_user_loss(articles, users, mask), losses.user_user_loss(users, mask)
    assert torch.equal(inside[0], losses.article_user_loss(articles.float(), users.float(), mask))
    assert torch.equal(inside[1], losses.user_user_loss(users.float(), mask))


def test_an_audience_of_200_000_needs_no_table_of_pairs():
    users = torch.eye(2).repeat(100_000, 1).unsqueeze(0)
    assert losses.user_user_loss(users, torch.ones(1, 200_000).bool()).item() == pytest.approx(0.5, abs=1e-4)
