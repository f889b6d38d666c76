"""Check what the teacher is given, and bring it into one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData, Encoder
from audience_reg.data.audiences import Audiences, parse_audiences
from audience_reg.data.duplicates import copies_among
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, UNLABELLED, Task, can_learn, task_of
from audience_reg.data.values import as_list, is_missing
from audience_reg.errors import InputError
from audience_reg.training.teacher.likelihoods import LIKELIHOODS, Likelihood
from audience_reg.training.teacher.views import CommonTexts


@dataclass(frozen=True)
class StoredTexts:
    """The texts of some rows of a corpus, which stay in its files until they are taken."""

    corpus: Any
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray) -> pa.Array:
        return self.corpus.text_column(self.rows[places])


Texts: TypeAlias = Sequence[str | None] | pa.Array | pa.ChunkedArray | StoredTexts
Labels = Sequence[Any] | np.ndarray
UserLists = Audiences | Sequence[Sequence[str]]  # for each article, its users' ids or texts

# The views of an article that need no audience.
TEXT = "text"
TEXT_VECTORS = "text_vectors"

MAX_CLASSES = 2000  # every article has a score for each, from every learner

NOTHING_TO_LEARN = {
    SINGLE_LABEL: "labels of two classes or more",
    MULTI_LABEL: "two articles whose labels differ",
    REGRESSION: "two different targets",
}


@dataclass(frozen=True)
class Articles:
    """All that the teacher knows of some articles.

    Attributes:
        labels: In the form of `data.labels`.
        outputs: The width of a prediction.
        copies: A number for each article, shared by labelled copies of one text.
        text_vectors: From a pretrained model.
        descriptions: A text for each output, which may be empty.
        class_vectors: Of those texts, from the same model.
        common_texts: Those of the texts that other teachers read too.
    """

    texts: pa.Array
    labels: np.ndarray
    outputs: int
    copies: np.ndarray
    text_vectors: np.ndarray | None
    audiences: AudienceData
    descriptions: list[str]
    class_vectors: np.ndarray | None
    common_texts: CommonTexts | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: np.ndarray) -> "Articles":
        vectors = None if self.text_vectors is None else self.text_vectors[rows]
        audiences = self.audiences.map(lambda users: users.take(rows))
        return replace(
            self,
            texts=self.texts.take(rows),
            labels=self.labels[rows],
            copies=self.copies[rows],
            text_vectors=vectors,
            audiences=audiences,
        )

    @cached_property
    def likelihood(self) -> Likelihood:
        return LIKELIHOODS[task_of(self.labels)](self.labels, self.outputs, np.flatnonzero(self.descriptions))


def checked_texts(texts: Texts) -> pa.Array:
    """One Arrow array, in which a missing text is an empty one."""
    if isinstance(texts, StoredTexts):
        return texts
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    column: Any = texts
    if getattr(texts, "type", None) not in (pa.string(), pa.large_string(), pa.string_view()):
        strings = ["" if is_missing(text) else text for text in as_list(texts)]
        for row, text in enumerate(strings):
            if not isinstance(text, str):
                raise InputError(f"texts[{row}] is a {type(text).__name__}. Give each article's text as a string.")
        column = pa.array([text.encode(errors="replace") for text in strings], pa.large_binary())
    column = column.cast(pa.large_string()).fill_null("")
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def checked_labels(labels: Labels, articles: int, num_labels: int | None) -> tuple[np.ndarray, int]:
    """The labels in the form of `data.labels`, and the width of a prediction."""
    if len(labels) != articles:
        raise InputError(f"labels has {len(labels)} entries for {articles} texts. Give one each, -1 if unknown.")
    labels, kind = _without_lone_column(labels)
    task = Task.infer(labels, num_labels, kind)
    require_few_classes(task.outputs)
    values = task.read(labels)
    if task.kind == REGRESSION and isinstance(labels, np.ndarray) and labels.dtype.kind == "f":
        values[labels == UNLABELLED] = UNLABELLED  # in an array of floats only NaN is unlabelled, as in a corpus
    if not can_learn(values):
        raise InputError(f"The teacher needs {NOTHING_TO_LEARN[task.kind]}. Label more articles.")
    return values, task.outputs


def require_few_classes(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise InputError(
            f"There are {classes:,} classes, and the teacher takes {MAX_CLASSES:,} at most. Check that the labels are "
            "classes, not ids or free text, and merge the rarest ones."
        )


def _without_lone_column(labels: Labels) -> tuple[Labels, str | None]:
    """A single column is one label that applies or not if it holds only 0 and 1, and otherwise a plain list."""
    first: Any = next((label for label in labels if not is_missing(label)), None)
    if np.shape(first) != (1,):
        return labels, None
    values = Task(REGRESSION, 1).read(labels)
    if np.isin(values[~np.isnan(values)], (0, 1)).all():
        return values[:, None], MULTI_LABEL
    return values, None


def checked_vectors(vectors: Any, name: str, texts: int) -> np.ndarray | None:
    """(texts, D) finite floats."""
    if vectors is None:
        return None
    vectors = np.asarray(vectors)
    if vectors.ndim != 2 or len(vectors) != texts or vectors.dtype.kind not in "iuf" or not vectors.shape[1]:
        raise InputError(f"{name} has the shape {vectors.shape}. Give {texts} rows of numbers, one per text.")
    if not np.isfinite(vectors).all():
        raise InputError(f"{name} holds NaN or infinity. Give a row of zeros for a text that has no vector.")
    return vectors.astype(np.float32, copy=False)


def checked_audiences(
    articles: int, audiences: UserLists | None, user_texts: Mapping[str, UserLists] | None, user_vectors: Encoder | None
) -> AudienceData:
    if user_vectors is not None and (audiences is None or not hasattr(user_vectors, "encode")):
        raise InputError("user_vectors needs an `encode(user_ids)` method, and `audiences` to say who shared what.")
    if user_texts is not None and not isinstance(user_texts, Mapping):
        raise InputError('user_texts maps names to texts, as in {"description": texts_per_article}.')

    def parsed(lists: UserLists, name: str, texts: bool) -> Audiences:
        if len(lists) != articles:
            raise InputError(f"{name} has {len(lists)} entries for {articles} articles. Give one for each, even if [].")
        return parse_audiences(lists, name, texts=texts)

    ids = None if audiences is None else parsed(audiences, "audiences", texts=False)
    writers = {}
    for name, written in (user_texts or {}).items():
        if name in (TEXT, TEXT_VECTORS, USER_IDS, USER_VECTORS):
            raise InputError(f"user_texts has the key {name!r}, which names another view. Choose another name.")
        writers[name] = parsed(written, f"user_texts[{name!r}]", texts=True)
    return AudienceData(ids, writers, user_vectors)


def checked_copies(copies: Sequence[int] | np.ndarray | None, texts: pa.Array, known: np.ndarray) -> np.ndarray:
    """A number for each article, shared by labelled copies. Unless given, copies are found as in a corpus."""
    if copies is None:
        numbers = -1 - np.arange(len(known))
        numbers[known] = copies_among(texts.take(np.flatnonzero(known)))
        return numbers
    if np.shape(copies) != known.shape:
        raise InputError(f"copies has the shape {np.shape(copies)}. Give a number for each of {len(known)} texts.")
    return np.asarray(copies)
