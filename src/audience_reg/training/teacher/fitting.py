"""A teacher that gives training articles pseudo-labels from their text and audience, for a text-only student."""

import logging
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from scipy.sparse import csr_matrix

from audience_reg.data.audience_data import AudienceData, Encoder
from audience_reg.data.labels import REGRESSION, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.training.teacher import inputs, parts, views
from audience_reg.training.teacher.classes import Descriptions, checked_descriptions
from audience_reg.training.teacher.inputs import UserLists

logger = logging.getLogger(__name__)


class AudienceTeacher:
    """Gives unlabelled articles pseudo-labels, from every view of them that proves useful.

    A *view* is one way to compare articles: by their words, by who shared them, by what those users wrote. A view of
    the audience takes part only if it passes a permutation test. The teacher is a stacked ensemble of ridge
    regressions and label propagation on the views.

    A corpus of over 100,000 articles is judged in parts, each with the labelled articles, so that memory stays bounded.
    What the parts found out about each user then corrects their judgements.

    Args:
        use_audience: False does the same from the text alone, which is self-training.
        seed: Seeds the folds and the permutation test.

    Attributes:
        probabilities: (n, C), the `teacher_probs` column for `AudienceTrainer`. Labelled rows are all zero. For
            regression, C is 1 and it holds values.
        view_weights: Each view's share of the decision; 0 means that it was not used.
        informative_views: The views of the audience that beat chance. With none, the result is self-training's.
        audience_graph: (n, n), links articles that the same users shared. None without `audiences`, or in parts.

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
        class_descriptions: Descriptions | None = None,
        class_vectors: np.ndarray | None = None,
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
            class_descriptions: What each class is: a name or a sentence. Give a list or `{name: sentence}` in the order
                of the classes, or `{number: sentence}`. The labels decide how far the teacher relies on them.
            class_vectors: (C, D) vectors of those texts, from the model that gave `text_vectors`.
            copies: Articles with the same number here are judged without each other's labels. By default those are
                the copies of one text.
            judge: False stops after the test of the audiences: the arrays stay zero and `view_weights` empty.

        Returns:
            This teacher.
        """
        texts = inputs.checked_texts(texts)
        labels, outputs = inputs.checked_labels(labels, len(texts), num_labels)
        text_vectors = inputs.checked_vectors(text_vectors, "text_vectors", len(texts))
        descriptions = [""] if task_of(labels) == REGRESSION else checked_descriptions(class_descriptions, outputs)
        class_vectors = inputs.checked_vectors(class_vectors, "class_vectors", outputs)
        if class_vectors is not None and (text_vectors is None or text_vectors.shape[1] != class_vectors.shape[1]):
            raise InputError("class_vectors needs `text_vectors` of the same width, from the same model.")
        copies = inputs.checked_copies(copies, texts, is_labelled(labels))
        users = AudienceData()
        if self.use_audience:
            users = inputs.checked_audiences(len(texts), audiences, user_texts, user_vectors)
            if not users.kinds:
                logger.warning("The teacher was given no audiences, so it judges by the text alone.")
        common = views.common_texts.get()
        articles = inputs.Articles(
            texts, labels, outputs, copies, text_vectors, users, descriptions, class_vectors, common
        )

        found = parts.judge(articles, self.seed, only_test=not judge)
        self.informative_views, self.audience_graph, self.view_weights, logits, self._cross_fitted = found
        if users.kinds and not self.informative_views:
            logger.info("The audiences agree with the labels and texts no more than by chance, so they are not used.")

        self.probabilities = np.zeros((len(texts), outputs), np.float32)
        self._judged = self.probabilities
        if logits is not None:
            self._likelihood = articles.likelihood
            self._shift = self._likelihood.shift(logits)
            unknown = ~self._likelihood.known
            if unknown.any():
                self.probabilities[unknown] = self._likelihood.pseudo_labels(logits[unknown] + self._shift)
        return self

    @property
    def judged(self) -> np.ndarray:
        """(n, C) calibrated probabilities for every article. A labelled one is judged without its own label."""
        if self._cross_fitted:  # it takes a fit of the weights for each fold, which training never needs
            self._judged = self._likelihood.judged(self._cross_fitted() + self._shift).astype(np.float32)
            self._cross_fitted = None
        return self._judged
