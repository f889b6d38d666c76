"""A teacher that gives training articles pseudo-labels from their text and audience, for a text-only student."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from audience_reg.data import Audiences
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, Encoder
from audience_reg.errors import InputError
from audience_reg.parallel import single_threaded_blas
from audience_reg.training.teacher import inputs, views
from audience_reg.training.teacher.ensemble import TEXT, TEXT_VECTORS, Ensemble
from audience_reg.training.teacher.evidence import is_informative
from audience_reg.training.teacher.learners import Folds
from audience_reg.training.teacher.likelihoods import Likelihood, likelihood_of
from audience_reg.training.teacher.memory import JobSize

logger = logging.getLogger(__name__)

UserLists = Audiences | Sequence[Sequence[str]]  # for each article, its users' ids or texts


class AudienceTeacher:
    """Gives unlabelled articles pseudo-labels, from every view of them that proves useful.

    A *view* is one way to compare articles: by their words, by who shared them, by what those users wrote. A view of
    the audience takes part only if it passes a permutation test. The teacher is a stacked ensemble of ridge
    regressions and label propagation on the views.

    Args:
        use_audience: False does the same from the text alone, which is self-training.
        seed: Seeds the folds and the permutation test.

    Attributes:
        probabilities: (n, C), the `teacher_probs` column for `AudienceTrainer`. Labelled rows are all zero. For
            regression, C is 1 and it holds values.
        view_weights: Each view's share of the decision; 0 means that it was not used.
        informative_views: The views of the audience that beat chance. With none, the result is self-training's.
        audience_graph: (n, n), links articles that the same users shared. It is None without `audiences`.

    Example:
        >>> teacher = AudienceTeacher().fit(texts, labels, audiences=user_ids_per_article)
        >>> train = train.add_column("teacher_probs", teacher.probabilities.tolist())
    """

    probabilities: np.ndarray
    view_weights: dict[str, float]
    informative_views: list[str]
    audience_graph: csr_matrix | None

    def __init__(self, use_audience: bool = True, seed: int = 0) -> None:
        self.use_audience = use_audience
        self.seed = seed

    def fit(
        self,
        texts: inputs.Texts,
        labels: inputs.Labels,
        *,
        audiences: UserLists | None = None,
        user_texts: Mapping[str, UserLists] | None = None,
        user_vectors: Encoder | None = None,
        num_labels: int | None = None,
        text_vectors: np.ndarray | None = None,
        copies: Sequence[int] | np.ndarray | None = None,
        judge: bool = True,
    ) -> Self:
        """Judge these articles, which must be training articles only.

        Args:
            texts: The text of each article.
            labels: Class numbers (negative or None where unknown), rows of 0 and 1, or floats (NaN or None where
                unknown).
            audiences: For each article, the ids of everyone who shared it.
            user_texts: Maps a name of your choice to each article's list of its users' texts.
            user_vectors: Anything with `encode(user_ids)`, such as a fitted `UserGraphEncoder`.
            num_labels: The number of classes. Pass 1 for a regression whose targets are all whole numbers.
            text_vectors: (n, D) vectors of the articles from a pretrained model.
            copies: Articles with the same number here are judged without each other's labels. By default those are
                the copies of one text.
            judge: False stops after the test of the audiences: the arrays stay zero and `view_weights` empty.

        Returns:
            This teacher.
        """
        texts = inputs.checked_texts(texts)
        labels, outputs = inputs.checked_labels(labels, len(texts), num_labels)
        if text_vectors is not None:
            text_vectors = inputs.checked_vectors(text_vectors, len(texts))
        if not self.use_audience:
            audiences = user_texts = user_vectors = None
        _require_memory(len(texts), outputs, audiences, user_texts, text_vectors)

        self.probabilities = np.zeros((len(texts), outputs), np.float32)
        self.view_weights = {}
        self._judged: np.ndarray | partial[np.ndarray] = self.probabilities
        with single_threaded_blas(len(texts)):
            audience_views = _audience_views(len(texts), audiences, user_texts, user_vectors)
            if self.use_audience and not audience_views:
                logger.warning("The teacher was given no audiences, so it judges by the text alone.")
            self.audience_graph = audience_views[USER_IDS].graph if USER_IDS in audience_views else None
            self._fit_views(likelihood_of(labels, outputs), texts, text_vectors, audience_views, copies, judge)
        return self

    @property
    def judged(self) -> np.ndarray:
        """(n, C) calibrated probabilities for every article. A labelled one is judged without its own label."""
        if isinstance(self._judged, partial):  # it takes a fit of the weights for each fold, which training never needs
            self._judged = self._judged()
        return self._judged

    def _fit_views(
        self,
        likelihood: Likelihood,
        texts: pa.Array,
        text_vectors: np.ndarray | None,
        audience_views: dict[str, views.View],
        copies: Sequence[int] | np.ndarray | None,
        judge: bool,
    ) -> None:
        known = likelihood.known
        beliefs = likelihood.values
        if judge or (audience_views and not known.all()):
            folds = Folds(likelihood, inputs.checked_copies(copies, texts, known), self._random("folds"))
            pretrained = None if text_vectors is None else views.dense_view(text_vectors)
            ensemble = Ensemble(folds, views.text_view(texts), pretrained)
            beliefs = np.where(known[:, None], likelihood.values, likelihood.expect(ensemble.logits))

        self.informative_views = []
        for name, view in audience_views.items():
            needs_labels = name == USER_VECTORS  # a follow graph's communities are often topics, and no more
            if is_informative(view, beliefs, known, self._random(name), confirm=needs_labels):
                self.informative_views.append(name)
        if audience_views and not self.informative_views:
            logger.info("The audiences agree with the labels and texts no more than by chance, so they are not used.")
        if not judge:
            return

        ensemble.add_audience({name: audience_views[name] for name in self.informative_views})
        self.probabilities[~known] = likelihood.predictions(ensemble.logits).pseudo_labels
        self._judged = partial(_judge_all, likelihood, ensemble.logits, folds.known, ensemble.labelled_logits)
        text_views = [TEXT] if text_vectors is None else [TEXT, TEXT_VECTORS]
        self.view_weights = ensemble.view_weights([*text_views, *audience_views])

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that adding a view changes nothing about the others."""
        return np.random.default_rng([self.seed, zlib.crc32(str(purpose).encode())])


def _judge_all(
    likelihood: Likelihood, logits: np.ndarray, labelled_rows: np.ndarray, labelled_logits: Callable[[], np.ndarray]
) -> np.ndarray:
    logits[labelled_rows] = labelled_logits()
    return likelihood.predictions(logits).calibrated.astype(np.float32)


def _require_memory(
    articles: int,
    outputs: int,
    audiences: UserLists | None,
    user_texts: Mapping[str, UserLists] | None,
    text_vectors: np.ndarray | None,
) -> None:
    written = user_texts.values() if isinstance(user_texts, Mapping) else ()
    size = JobSize(
        articles,
        outputs,
        shares=len(audiences.indices) if isinstance(audiences, Audiences) else 0,
        dimensions=0 if text_vectors is None else text_vectors.shape[1],
        user_characters=sum(map(views.characters_read, written)),
    )
    size.require_memory()


def _audience_views(
    articles: int, audiences: UserLists | None, user_texts: Mapping[str, UserLists] | None, user_vectors: Encoder | None
) -> dict[str, views.View]:
    if user_vectors is not None and (audiences is None or not hasattr(user_vectors, "encode")):
        raise InputError("user_vectors needs an `encode(user_ids)` method, and `audiences` to say who shared what.")
    if user_texts is not None and not isinstance(user_texts, Mapping):
        raise InputError('user_texts maps names to texts, as in {"description": texts_per_article}.')
    found = {}
    if audiences is not None:
        shares, user_ids = views.memberships(audiences, "audiences", articles)
        found[USER_IDS] = views.share_view(shares)
        if user_vectors is not None:
            found[USER_VECTORS] = views.user_vector_view(shares, user_ids, user_vectors)
    for name, written in (user_texts or {}).items():
        if name in (TEXT, TEXT_VECTORS, USER_IDS, USER_VECTORS):
            raise InputError(f"user_texts has the key {name!r}, which names another view. Choose another name.")
        members, texts = views.memberships(written, f"user_texts[{name!r}]", articles, words=True)
        found[name] = views.user_text_view(members, texts)
    return found
