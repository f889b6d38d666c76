"""A teacher that labels training articles from their text and their audience, for a text-only student to learn."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from audience_reg.data import Audiences
from audience_reg.errors import InputError
from audience_reg.training.teacher import inputs, views
from audience_reg.training.teacher.evidence import is_informative
from audience_reg.training.teacher.judges import Folds
from audience_reg.training.teacher.memory import Job
from audience_reg.training.teacher.panel import AUDIENCE, TEXT, TEXT_VECTORS, USER_VECTORS, Panel
from audience_reg.training.teacher.tasks import Task, read_task
from audience_reg.training.teacher.work import own_threads

logger = logging.getLogger(__name__)


class AudienceTeacher:
    """Judges the training articles from every view of them that proves useful.

    With `use_audience=False` it does the same from the text alone, which is self-training. After `fit`:

    - `probabilities` (n, C) is the `teacher_probs` column for `AudienceTrainer`. Labelled rows are all zero.
    - `judged` (n, C) is calibrated and covers every article, a labelled one without its own label.
    - `view_weights` maps each view to its share of the decision; 0 means that it was not used.
    - `informative_views` names the views of the audience that beat chance. With none, the result is self-training's.
    - `audience_graph` (n, n) links articles that the same users shared. It is None without `audiences`.

    For regression, C is 1 and both arrays hold values.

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
        texts: Sequence[str | None] | pa.Array | pa.ChunkedArray,
        labels: Sequence[Any] | np.ndarray,
        *,
        audiences: Audiences | Sequence[Sequence[str]] | None = None,
        user_texts: Mapping[str, Audiences | Sequence[Sequence[str]]] | None = None,
        user_vectors: Any = None,
        num_labels: int | None = None,
        text_vectors: Any = None,
        copies: Sequence[int] | np.ndarray | None = None,
        judge: bool = True,
    ) -> Self:
        """Judge these articles, which must be training articles only.

        `labels` are class numbers (negative or None where unknown), rows of 0 and 1, or floats (NaN or None where
        unknown; pass `num_labels=1` if all are whole). `audiences` lists the ids of everyone who shared each article.
        `user_texts` maps a name of your choice to each article's list of its users' texts. `user_vectors` is any
        object with `encode(user_ids)`, such as a fitted `UserGraphEncoder`. `text_vectors` (n, D) come from a
        pretrained model. Articles with the same number in `copies` are judged without each other's labels.
        `judge=False` stops after the test of the audiences: the arrays stay zero and `view_weights` empty.
        """
        texts = inputs.checked_texts(texts)
        labels, width = inputs.checked_labels(labels, len(texts), num_labels)
        vectors = None if text_vectors is None else inputs.checked_vectors(text_vectors, len(texts))
        shares = len(audiences.indices) if isinstance(audiences, Audiences) and self.use_audience else 0
        written = user_texts.values() if isinstance(user_texts, Mapping) and self.use_audience else ()
        read, dimensions = sum(map(views.characters_read, written)), 0 if vectors is None else vectors.shape[1]
        Job(len(texts), width, shares, dimensions=dimensions, user_characters=read).require_memory()
        self.probabilities, self.view_weights = np.zeros((len(texts), width), np.float32), {}
        self._judged: np.ndarray | partial[np.ndarray] = self.probabilities
        with own_threads(len(texts)):
            others = _audience_views(len(texts), audiences, user_texts, user_vectors) if self.use_audience else {}
            self._consult(read_task(labels, width), texts, vectors, others, copies, judge)
        return self

    def _consult(
        self, task: Task, texts: pa.Array, vectors: Any, others: dict[str, views.View], copies: Any, judge: bool
    ) -> None:
        self.audience_graph = others[AUDIENCE].graph if AUDIENCE in others else None
        beliefs = task.values
        if judge or (others and not task.known.all()):
            folds = Folds(task, inputs.checked_copies(copies, texts, task.known), self._random("folds"))
            panel = Panel(folds, views.text_view(texts), None if vectors is None else views.dense_view(vectors))
            beliefs = np.where(task.known[:, None], task.values, task.expect(panel.logits))
        self.informative_views = [
            name
            for name, view in others.items()  # a follow graph's communities are often topics, and no more
            if is_informative(view, beliefs, task.known, self._random(name), confirm=name == USER_VECTORS)
        ]
        if others and not self.informative_views:
            logger.info("The audiences agree with the labels and texts no more than by chance, so they are not used.")
        if judge:
            panel.add_audience({name: others[name] for name in self.informative_views})
            self.probabilities[~task.known] = task.verdicts(panel.logits)[1]
            self._judged = partial(_judge_all, task, panel.logits, folds.known, panel.labelled_logits)
            self.view_weights = panel.view_weights([TEXT, *([] if vectors is None else [TEXT_VECTORS]), *others])

    @property
    def judged(self) -> np.ndarray:
        if isinstance(self._judged, partial):  # it takes a weighing for each fold, which training has no use for
            self._judged = self._judged()
        return self._judged

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that adding a view changes nothing about the others."""
        return np.random.default_rng([self.seed, zlib.crc32(str(purpose).encode())])


def _judge_all(task: Task, logits: np.ndarray, rows: np.ndarray, of_rows: Callable[[], np.ndarray]) -> np.ndarray:
    logits[rows] = of_rows()
    return task.verdicts(logits)[0].astype(np.float32)


def _audience_views(
    articles: int, audiences: Any, user_texts: Mapping[str, Any] | None, user_vectors: Any
) -> dict[str, views.View]:
    found = {}
    if user_vectors is not None and (audiences is None or not hasattr(user_vectors, "encode")):
        raise InputError("user_vectors needs an `encode(user_ids)` method, and `audiences` to say who shared what.")
    if user_texts is not None and not isinstance(user_texts, Mapping):
        raise InputError('user_texts maps names to texts, as in {"description": texts_per_article}.')
    if audiences is not None:
        shares, user_ids = views.memberships(audiences, "audiences", articles)
        found[AUDIENCE] = views.share_view(shares)
        if user_vectors is not None:
            found[USER_VECTORS] = views.user_vector_view(shares, user_ids, user_vectors)
    for name, written in (user_texts or {}).items():
        if name in (TEXT, TEXT_VECTORS, AUDIENCE, USER_VECTORS):
            raise InputError(f"user_texts has the key {name!r}, which names another view. Choose another name.")
        found[name] = views.user_text_view(*views.memberships(written, f"user_texts[{name!r}]", articles, words=True))
    if not found:
        logger.warning("The teacher was given no audiences, so it judges by the text alone.")
    return found
