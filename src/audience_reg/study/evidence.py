"""What a judgement of `label` rests on: the labelled articles and the accounts that tie an article to its label."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from audience_reg.data import Corpus
from audience_reg.data.audiences import Audiences
from audience_reg.data.labels import REGRESSION, Task, is_labelled
from audience_reg.data.near_copies import near_copies
from audience_reg.features import TOKEN, rarity, weigh
from audience_reg.linalg import compact, unit_rows
from audience_reg.parallel import blocks, progress
from audience_reg.training.teacher import AudienceTeacher
from audience_reg.training.teacher.inputs import TEXT, TEXT_VECTORS
from audience_reg.training.teacher.views import USER_ACTIVITY_POWER

SHOWN = 5  # articles, and as many accounts
CHARACTERS_READ = 2000
MOST_CELLS = 2**22  # articles × labelled articles, at a time
TEXTS_AT_A_TIME = 2**15
MOST_IN_CHAINS = 20_000  # articles that hold a word of a labelled one, and whose other words count too
WORD = re.compile(TOKEN.removesuffix(r"|[^\w\s]"))  # punctuation is no word


def _texts(corpus: Corpus, rows: np.ndarray) -> Iterator[str]:
    for block in progress("Reading words", blocks(len(rows), TEXTS_AT_A_TIME)):
        yield from (text[:CHARACTERS_READ].lower() for text in corpus.text_column(rows[block]).to_pylist())


def word_counts(texts: Iterable[str]) -> sparse.csr_matrix:
    """(texts, hashed words)."""
    vectorizer = HashingVectorizer(analyzer=WORD.findall, n_features=2**26, alternate_sign=False, norm=None, dtype="f")
    return compact(vectorizer.transform(texts))[1]


def share_matrix(corpus: Corpus) -> sparse.csr_matrix:
    """(articles, users): who shared what."""
    user_ids, numbers = corpus.sharers
    return Audiences(corpus.share_offsets, numbers, user_ids).matrix()


def out_of_reach(corpus: Corpus, known: np.ndarray, *, by_users: bool) -> np.ndarray:
    """(articles,) bool: the unlabelled ones that no chain of shared words, or users, joins to a labelled one."""
    rows = np.arange(len(known))
    labelled_words = set(WORD.findall(" ".join(_texts(corpus, rows[known][:1000]))))

    def shortened(text: str, is_kept_whole: bool) -> str:
        """One word that joins it to a label is enough, and most texts start with such a word."""
        joining = (word[0] for word in WORD.finditer(text) if word[0] in labelled_words)
        return text if is_kept_whole else next(joining, text)

    kept_whole = known | (rows % (1 + len(rows) // MOST_IN_CHAINS) == 0)
    holdings = word_counts(map(shortened, _texts(corpus, rows), kept_whole))
    if by_users:
        holdings = sparse.hstack([holdings, share_matrix(corpus)], format="csr")
    articles, others = holdings.shape
    offsets = np.r_[holdings.indptr, np.full(others, holdings.nnz)]
    graph = sparse.csr_array((holdings.data, holdings.indices + articles, offsets), (articles + others,) * 2)
    components = connected_components(graph, directed=False)[1][:articles]
    return ~np.isin(components, components[known])


def evidence(
    corpus: Corpus, given: np.ndarray, judged: np.ndarray, teacher: AudienceTeacher
) -> Iterator[dict[str, Any]]:
    """For each article in order: the `articles` and `accounts` that speak most for the label that the teacher gave it.

    The teacher's learners spread labels between articles with the same words or users. So a labelled article counts by
    how close it is in the views that the teacher relied on, and by how far its label lies from the average towards the
    judgement. An account counts likewise, by the other articles that it shared.
    """
    known = is_labelled(given)
    values = Task(corpus.task, judged.shape[1]).targets(given[known])
    signs = np.sign(judged[:, 0] - values.mean()) if corpus.task == REGRESSION else np.ones(len(judged))
    # For each article: the column that was decided on, and whether its value was judged to be high (1) or low (-1).
    decided = np.c_[judged.argmax(axis=1), signs].astype(int)

    text_weight = sum(teacher.view_weights.get(view, 0) for view in (TEXT, TEXT_VECTORS))
    counts = word_counts(_texts(corpus, np.arange(len(given))))
    views = {"text": weigh(counts, rarity(counts)) * text_weight**0.5}  # a product of two rows has the weight
    accounts: Iterable[list[dict[str, Any]]] = ([] for _ in given)
    if teacher.informative_views:
        shares = share_matrix(corpus)
        others = shares.getnnz(axis=0) - 1  # for each user, beside any one article
        damping = others.clip(min=1) ** USER_ACTIVITY_POWER * (others > 0)
        views["audience"] = unit_rows(shares.multiply(np.sqrt(damping)).tocsr()) * max(1 - text_weight, 0) ** 0.5
        beliefs = judged.astype(np.float64)
        beliefs[known] = values
        accounts = _accounts(corpus, shares, others, damping, beliefs, decided)
    articles = _articles(corpus, given, views, values - values.mean(axis=0), decided)
    return ({"articles": close, "accounts": sharers} for close, sharers in zip(articles, accounts, strict=True))


def _articles(
    corpus: Corpus, given: np.ndarray, views: dict[str, sparse.csr_matrix], votes: np.ndarray, decided: np.ndarray
) -> Iterator[list[dict[str, Any]]]:
    """`votes` (labelled articles, C) is how far each label lies from the average."""
    known = is_labelled(given)
    labelled = np.flatnonzero(known)
    copies = np.where(known, near_copies(corpus), -1)  # a labelled article was judged without its copies' labels
    pairs = [(rows, rows[labelled].T.tocsr()) for rows in views.values()]
    for block in blocks(len(given), max(MOST_CELLS // len(labelled), 1)):
        in_block = np.stack([(rows[block] @ others).toarray() for rows, others in pairs], axis=1)
        for row, closeness in enumerate(in_block, block.start):  # (views, labelled articles)
            column, sign = decided[row]
            support = closeness.sum(axis=0) * sign * votes[:, column]
            support[copies[labelled] == copies[row]] = 0
            yield [
                {
                    "id": corpus.table("articles")["id"][labelled[place]].as_py(),
                    "given": shown_label(given[labelled[place]], corpus),
                    "through": list(views)[closeness[:, place].argmax()],
                    "weight": weight,
                }
                for place, weight in _weightiest(support)
            ]


def _accounts(
    corpus: Corpus,
    shares: sparse.csr_matrix,
    others: np.ndarray,
    damping: np.ndarray,
    beliefs: np.ndarray,
    decided: np.ndarray,
) -> Iterator[list[dict[str, Any]]]:
    """`beliefs` (articles, C) holds each article's label, or else its judgement."""
    has_label = beliefs > 0.5
    with_label = shares.T @ has_label
    beliefs -= beliefs.mean(axis=0)
    records = shares.T @ beliefs
    for row, (column, sign) in enumerate(decided):
        users = shares.indices[shares.indptr[row] : shares.indptr[row + 1]]
        support = sign * (records[users, column] - beliefs[row, column]) * damping[users]
        found = []
        for place, weight in _weightiest(support):
            user = users[place]
            account = {"id": corpus.sharers[0][user].as_py(), "shared": int(others[user])}
            if corpus.task != REGRESSION:
                account["same_label"] = int(with_label[user, column] - has_label[row, column])
            found.append(account | {"weight": weight})
        yield found


def _weightiest(support: np.ndarray) -> list[tuple[Any, float]]:
    """The places of the largest entries above 0, each with its share of all that are."""
    places = np.flatnonzero(support > 1e-9)
    total = support[places].sum()
    places = places[np.argsort(-support[places], kind="stable")[:SHOWN]]
    return [(place, round(float(support[place] / total), 4)) for place in places]


def shown_label(given: Any, corpus: Corpus) -> Any:
    """An article's label as people write it."""
    if np.ndim(given):
        return [name for name, applies in zip(corpus.label_names, given, strict=True) if applies]
    if corpus.task == REGRESSION:
        return float(str(given))  # by its digits, 0.1 stays 0.1
    return corpus.label_names[given]
