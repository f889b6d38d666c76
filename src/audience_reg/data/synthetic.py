"""An invented corpus in which the worth of the audience is known."""

from itertools import product
from typing import Any

import numpy as np

from audience_reg.data.corpus import Corpus
from audience_reg.data.labels import MULTI_LABEL, PROBLEM_TYPES, REGRESSION, SINGLE_LABEL
from audience_reg.errors import InputError, require_choice

_CUES = 60  # words that point to one class: too many to learn from a few labels
_FILLERS = 200
_INTERESTS = 20
_START = np.datetime64("2024-01-01T00:00:00", "us")


def synthetic_corpus(
    n_articles: int = 600,
    *,
    n_users: int | None = None,
    n_classes: int = 2,
    audience_signal: float = 0.9,
    text_signal: float = 0.15,
    seed: int = 0,
    task: str = SINGLE_LABEL,
) -> Corpus:
    """Invent a corpus with all five tables, in made-up words that are the same for every seed.

    Each class has a community of users, who write in words of their own and mostly follow each other.
    `audience_signal` is the chance that a sharer is drawn from the article's community and not from everyone: at 0,
    audiences say nothing about labels. `text_signal` is the chance that a word of an article points to its class.

    With `task="multi_label"`, a third of the articles have a second class, which takes half their words and sharers.
    With `task="regression"`, every article is a blend of the first and the last class, and `target` says how much.
    """
    require_choice("task", task, PROBLEM_TYPES)
    n_users = max(n_articles // 2, 20 * n_classes) if n_users is None else n_users
    if not (2 <= n_classes <= min(n_articles, n_users, 50) and 0 <= audience_signal <= 1 and 0 <= text_signal <= 1):
        raise InputError(
            "A synthetic corpus needs 2 to 50 classes, an article and a user for each, and signals in 0..1."
        )
    rng = np.random.default_rng(seed)
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    words = np.random.default_rng(0).permutation(["".join(pair) for pair in product(syllables, repeat=2)])
    fillers = words[:_FILLERS]
    own_words = words[_FILLERS:][: n_classes * (_CUES + _INTERESTS)].reshape(n_classes, -1)
    cues = own_words[:, :_CUES]
    interests = own_words[:, _CUES:]

    def write(classes: np.ndarray, length: int, *vocabularies: tuple[np.ndarray, float]) -> list[str]:
        """A text for each entry of `classes`, or for each row of a class per word.

        Each (words by class, share) takes its share of the places.
        """
        grid = rng.choice(fillers, (len(classes), length))
        for vocabulary, share in vocabularies:
            own = vocabulary[classes.reshape(len(classes), -1), rng.integers(vocabulary.shape[1], size=grid.shape)]
            grid = np.where(rng.random(grid.shape) < share, own, grid)
        return [" ".join(row) for row in grid.tolist()]

    def draw_users(classes: np.ndarray, loyalty: float) -> np.ndarray:
        members = (n_users - classes + n_classes - 1) // n_classes
        loyal = classes + n_classes * rng.integers(members)
        return np.where(rng.random(len(classes)) < loyalty, loyal, rng.integers(n_users, size=len(classes)))

    names = np.array(["fake", "real"] if n_classes == 2 else [f"class-{k:02d}" for k in range(n_classes)])
    every_article = np.arange(n_articles)
    labels = rng.permutation(every_article % n_classes)
    extra = np.random.default_rng([seed, 1])  # a stream of its own leaves the rest the same for every task
    second = labels
    blend = np.zeros(n_articles)
    known: dict[str, Any] = {"label": names[labels]}
    if task == MULTI_LABEL:
        second = (labels + extra.integers(1, n_classes, n_articles) * (extra.random(n_articles) < 1 / 3)) % n_classes
        blend += 0.5
        known = {"labels": [sorted(set(pair)) for pair in names[np.c_[labels, second]].tolist()]}
    elif task == REGRESSION:
        labels, second, blend = labels * 0, labels * 0 + n_classes - 1, extra.random(n_articles).round(3)
        known = {"target": blend}

    def blended(rows: np.ndarray) -> np.ndarray:
        return np.where(extra.random(rows.shape) < blend[rows], second[rows], labels[rows])

    def article_text(length: int) -> list[str]:
        return write(blended(every_article[:, None].repeat(length, 1)), length, (cues, text_signal))

    article_ids = np.array([f"a{i}" for i in range(n_articles)])
    published = _START + every_article.astype("timedelta64[h]")
    sentences = [article_text(10) for _ in range(2)]
    articles = {
        "id": article_ids,
        "title": article_text(4),
        "text": [f"{one}. {other}." for one, other in zip(*sentences, strict=True)],
        **known,
        "source": rng.choice(["north", "south"], n_articles),
        "group": rng.choice([f"event-{k}" for k in range(1, 7)], n_articles),
        "time": published,
    }

    every_user = np.arange(n_users)
    community = every_user % n_classes
    user_ids = np.array([f"u{i}" for i in rng.permutation(n_users)])  # an id says nothing of its community
    voice = (cues, 0.3), (interests, 0.4)
    article = np.repeat(every_article, rng.integers(6, 15, n_articles))
    article, sharer = np.unique([article, draw_users(blended(article), audience_signal)], axis=1)
    shares = {
        "article_id": article_ids[article],
        "user_id": user_ids[sharer],
        "time": published[article] + rng.integers(1, 86_400, len(article)).astype("timedelta64[s]"),
        "text": write(community[sharer], 6, *voice),
    }
    shares["id"] = np.argsort(np.argsort(shares["time"]))
    listed = np.argsort(user_ids)
    users = {"id": user_ids[listed], "description": write(community[listed], 8, *voice)}
    author = np.repeat(every_user, 3)
    posts = {
        "user_id": user_ids[author],
        "text": write(community[author], 6, *voice),
        "id": len(article) + np.arange(len(author)),
        "time": _START - np.arange(len(author), 0, -1).astype("timedelta64[m]"),
    }
    follower = np.repeat(every_user, 8)
    edges = np.stack([follower, draw_users(community[follower], 0.85)])
    edges = np.unique(np.hstack([edges, edges[::-1, rng.random(len(follower)) < 0.5]]), axis=1)
    edges = rng.permutation(edges[:, edges[0] != edges[1]], axis=1)
    follows = {"follower": user_ids[edges[0]], "followee": user_ids[edges[1]]}
    return Corpus.from_tables(articles, shares, users, posts, follows, name="synthetic")
