"""Fixed vectors for users, and from them one target for each article. Nothing here is trained, so nothing collapses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import linalg
from scipy.sparse import csr_matrix, diags
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd, svd_flip

from audience_reg import losses
from audience_reg.data.audiences import Audiences
from audience_reg.linalg import commonest, matmul, unit_rows
from audience_reg.parallel import in_blocks, progress
from audience_reg.training import rows
from audience_reg.training.targets import encoders
from audience_reg.training.teacher.terms import Terms
from audience_reg.training.teacher.views import encoded_users

SIZE = 64
REACH = 0.95  # the nearer to 1, the more the broadest divisions among articles outweigh the finer ones
ROUNDS = 2  # of pulling users together
SAMPLE = 20_000  # users from whom the main directions of their vectors are found
SAMPLED_AUDIENCES = 5000  # the same for users' texts
TERMS_PER_AUDIENCE = 2  # only the commonest words and pairs are kept, since the rest add mostly noise
FEWEST_TERMS = 2000
NO_RUNS = (1, 1)  # the shortest and longest run of characters; a run has two at the least
MAX_CHARACTERS = 2000


class Pulled(NamedTuple):
    """What became of one kind of users' vectors."""

    vectors: np.ndarray  # (articles, D): rows of length 1, or 0 without an audience
    user_user_loss: float
    user_spread: float


def from_shares(members: csr_matrix, graph: csr_matrix) -> np.ndarray:
    """Each user as the mean of their articles' places in the graph of who shared what (a spectral embedding)."""
    degrees = np.asarray(graph.sum(1)).ravel()
    if not degrees.any():
        return np.zeros((members.shape[1], 1), np.float32)
    # The added degree keeps a few articles that share nobody with the rest from taking a dimension each.
    roots = np.sqrt(degrees + 0.1 * degrees.mean())
    links = (diags(1 / roots) @ graph @ diags(1 / roots)).astype(np.float32)
    first = (roots / np.linalg.norm(roots)).astype(np.float32)[:, None]  # this direction only tells how much was shared
    basis = np.random.default_rng(0).standard_normal((len(degrees), min(SIZE + 8, len(degrees))), np.float32)
    for _ in progress("Placing users", range(6 if len(degrees) < 100_000 else 3)):
        for _ in range(3):
            basis += 2 * matmul(links, basis)
            basis -= first @ (first.T @ basis)
        basis = linalg.qr(basis, mode="economic", overwrite_a=True, check_finite=False)[0]
    basis -= first @ (first.T @ basis)
    values, vectors = np.linalg.eigh(basis.T @ matmul(links, basis))
    scaled = vectors * (values > 1e-4) / np.sqrt(1 - REACH * values.clip(max=1))
    places = basis @ scaled[:, ::-1][:, :SIZE]
    places[degrees == 0] = 0
    return matmul(members.T, _unit(places))


def from_words(writers: Audiences) -> np.ndarray:
    """Latent semantic analysis of users' texts, which needs no second model.

    The directions are those in which *audiences* differ most. One user's few words are mostly noise, and the directions
    in which single users differ would follow that noise. Words and their pairs count, which in a script without spaces
    are characters and their pairs.
    """
    texts: Any = writers.texts
    terms = Terms(pc.utf8_slice_codeunits(texts, 0, MAX_CHARACTERS).cast(pa.large_string()), runs=NO_RUNS)
    if not terms.shape[1]:  # no two users have a word in common
        return np.zeros((len(texts), 1), np.float32)
    with_users = np.flatnonzero(writers.sizes)
    members = writers.take(rows.sample(with_users, SAMPLED_AUDIENCES)).matrix()
    common = commonest(terms.counts, max(TERMS_PER_AUDIENCE * members.shape[0], FEWEST_TERMS))

    sampled_users = np.unique(members.indices)
    audiences = normalize(members[:, sampled_users] @ terms[sampled_users][:, common])
    components = min(SIZE + 1, *audiences.shape)  # the first is little more than their mean
    _, strengths, directions = randomized_svd(audiences, components, n_iter=4, random_state=0)
    directions = directions.T
    if components > SIZE and strengths[-1] > 0:
        # The weakest direction shows how strong noise is. Each direction counts by the part of it that is not noise.
        directions = directions * (1 - (strengths[-1] / strengths) ** 2)
    parts = in_blocks(lambda block: terms[block][:, common] @ directions, len(texts), terms.block, "Encoding users")
    return np.vstack(list(parts)).astype(np.float32, copy=False)


def from_encoder(encode: Callable[[list[str]], Any], keys: pa.Array) -> np.ndarray:
    """The vectors of a sentence encoder or a graph encoder, cut down to their main directions. All -1 means unknown."""

    def units(block: list[str]) -> np.ndarray:
        return _unit(encoded_users(encode, block))

    sample = encoders.in_blocks(units, keys.take(rows.sample(len(keys), SAMPLE)))
    mean = sample.sum(0) / max(sample.any(1).sum(), 1)

    def centred(vectors: np.ndarray) -> np.ndarray:
        return (vectors - mean) * vectors.any(1, keepdims=True)

    directions = main_directions(centred(sample))
    if len(sample) == len(keys):
        return centred(sample) @ directions
    return encoders.in_blocks(lambda block: centred(units(block)) @ directions, keys)


def pull_together(users: np.ndarray, audiences: Audiences, weight: float) -> Pulled:
    """Move each user towards the others who shared the same articles, and give each article its users' mean.

    This lowers the user–user loss while every user stays tied to where they began: `weight` is the pull of the
    others against that tie. The mean over articles is taken out each time, so no common direction can grow.
    `users` is overwritten.
    """
    members = audiences.only(np.any(users, 1)).matrix()
    sizes = members.getnnz(1)
    by_user = members.T.tocsr()
    pulls = (weight / by_user.getnnz(1).clip(min=1)).astype(np.float32)[:, None]
    present = (sizes > 0)[:, None]

    def means(vectors: np.ndarray) -> np.ndarray:
        totals = matmul(members, vectors)
        totals /= sizes.clip(min=1)[:, None]
        return totals

    def middle(of_articles: np.ndarray) -> np.ndarray:
        return (of_articles.sum(0, dtype=np.float64) / max(present.sum(), 1)).astype(np.float32)

    def centre(of_articles: np.ndarray) -> np.ndarray:
        return np.subtract(of_articles, middle(of_articles), out=of_articles, where=present)

    start = _unit(users)
    np.subtract(start, middle(means(start)), out=start, where=start.any(1, keepdims=True))
    pooled = means(_unit(start))
    for _ in progress("Pulling users together", range(ROUNDS if weight else 0)):
        moved = matmul(by_user, centre(pooled))
        moved *= pulls
        moved += start
        del pooled  # users can be millions, so two arrays of them are all that is held
        pooled = means(_unit(moved))
        del moved

    # The mean cosine distance between users of one article, and that between users of different articles.
    size = torch.from_numpy(sizes).float()
    total = torch.from_numpy(pooled) * size[:, None]
    within = losses.user_user_loss_from_sums(losses.AudienceSums(total, size, squares=size))
    across, pairs = losses.distance_between_audiences(total, size)
    del total
    return Pulled(_unit(centre(pooled)), float(within.mean()), float(across / pairs.clamp(min=1)))


def merge(parts: list[Pulled]) -> Pulled:
    """One target from several kinds. Its dimensions are in order of variance, so a narrow model can take the first."""
    targets = np.hstack([part.vectors for part in parts])
    distances = np.mean([part[1:] for part in parts], axis=0).tolist()
    targets = targets @ main_directions(targets)
    # Each dimension counts by its spread once more: the broad divisions carry over to new articles, the fine ones less.
    spread = targets.std(0)
    return Pulled(_unit(targets * (spread / (spread.max() or 1))), *distances)


def main_directions(vectors: np.ndarray) -> np.ndarray:
    """(D, at most SIZE), for centred vectors. Signs are settled, since libraries differ in them."""
    directions = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))[1][:, ::-1][:, :SIZE]
    return svd_flip(directions, directions.T.copy())[0].astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Rows of length 1, in place. What is left of a row after centring may be only rounding, and becomes 0."""
    return unit_rows(vectors, 1e-5)
