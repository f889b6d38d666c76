"""What audiences give each training row to learn from: a pseudo-label, and a vector to be pulled towards."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from audience_reg.data import Audiences
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.training import processes
from audience_reg.training.targets import user_vectors
from audience_reg.training.targets.projection import Projection
from audience_reg.training.teacher import AudienceTeacher, views

KIND_NAMES = {USER_IDS: "who shared", USER_VECTORS: "users' vectors"}
COMBINED_TEXT = "description+posts"  # the teacher reads its two parts apart


@dataclass(frozen=True)
class TargetSettings:
    """Which targets to make, and how.

    Attributes:
        outputs: The classifier's number of outputs.
        teach: Whether a teacher gives the unlabelled rows pseudo-labels.
        pull: Whether articles get a vector for the cosine losses.
        permutation_test: Whether a kind of users' vectors must pass the permutation test to take part in those.
        only_kind: The one kind of users' vectors to take, or None for all.
        user_user_weight: How far the users of one article are pulled together.
        audience_size: How many users of an article count; None for all.
        max_writers: The same where users are known by their text.
        seed: The teacher's.
        encode_articles: From the texts to (n, D) pretrained vectors, as one more view for the teacher.
        encode_users: From users' texts to their vectors. By default these come from the TF-IDF of the texts.
    """

    outputs: int
    teach: bool = True
    pull: bool = True
    permutation_test: bool = True
    only_kind: str | None = None
    user_user_weight: float = 1.0
    audience_size: int | None = None
    max_writers: int | None = None
    seed: int = 42
    encode_articles: Callable[[pa.Array], np.ndarray] | None = None
    encode_users: Callable[[list[str]], np.ndarray] | None = None


@dataclass
class AudienceTargets:
    """A row for each training row. It holds no user's id, text or vector, only means over audiences.

    Attributes:
        pseudo_labels: (n, outputs), read in unlabelled rows only.
        vectors: (n, D), each of length 1, or 0 for an article without an audience.
        projection: Maps a pretrained model's article vectors to those. Other models get a random one.
        terms: The logged terms that do not change in training: the user–user loss and the users' spread.
        summary: What was found and what is used, in sentences.
        teacher: The teacher that made the pseudo-labels.
        key: A hash of the rows and settings that these were made for.
    """

    pseudo_labels: np.ndarray | None = None
    vectors: np.ndarray | None = None
    projection: Projection | None = None
    terms: dict[str, float] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    teacher: AudienceTeacher | None = None
    key: str = ""


def build_targets(
    texts: pa.Array | None, labels: np.ndarray, audiences: AudienceData, settings: TargetSettings
) -> AudienceTargets:
    """Fit the teacher and place the users. Everything given must be of training articles only.

    Args:
        texts: The text of each article. Only the teacher and the permutation test read it.
        labels: In the form of `data.labels`.
        audiences: Who shared each article, and what is known of them. If it is empty, the teacher self-trains.
        settings: Which targets to make.

    Example:
        >>> audiences = AudienceData(parse_audiences([["ann", "bo"], ["cy"], ["bo"]]))
        >>> targets = build_targets(texts, np.array([0, 1, -1]), audiences, TargetSettings(outputs=2))
        >>> targets.pseudo_labels[2]
    """
    targets = AudienceTargets(summary=[f"{count_labels(labels)}, with {audiences.describe()}."])
    if settings.teach:
        targets.teacher = _fit_teacher(texts, labels, _without_combined_text(audiences), settings, only_test=False)
        targets.pseudo_labels = targets.teacher.probabilities
        targets.summary.append(_describe_teacher(targets.teacher, audiences))
    elif is_labelled(labels).all():
        targets.summary.append("Every article has a label, so there is nothing for a teacher to judge.")
    if settings.pull and audiences:
        _add_vectors(targets, texts, labels, audiences, settings)
    return targets


def count_labels(labels: np.ndarray) -> str:
    """How every summary starts."""
    labelled = is_labelled(labels)
    return f"Found {labelled.sum():,} labelled and {(~labelled).sum():,} unlabelled articles"


def _without_combined_text(audiences: AudienceData) -> AudienceData:
    texts = {kind: writers for kind, writers in audiences.texts.items() if kind != COMBINED_TEXT}
    return AudienceData(audiences.ids, texts, audiences.encoder)


def _fit_teacher(
    texts: pa.Array | None, labels: np.ndarray, audiences: AudienceData, settings: TargetSettings, *, only_test: bool
) -> AudienceTeacher:
    """With `only_test`, it stops after the permutation test."""
    if texts is None:
        raise InputError("The teacher reads each training row's `text` or `input_ids`, and these have neither.")
    text_vectors = settings.encode_articles(texts) if settings.encode_articles and not only_test else None
    return AudienceTeacher(use_audience=bool(audiences), seed=settings.seed).fit(
        texts,
        labels,
        audiences=audiences.ids,
        user_texts=audiences.texts,
        user_vectors=audiences.encoder,
        num_labels=settings.outputs,
        text_vectors=text_vectors,
        judge=not only_test,
    )


def _describe_teacher(teacher: AudienceTeacher, audiences: AudienceData) -> str:
    if not audiences:
        return "There are no shares, so this is self-training: a teacher judges the unlabelled articles by their text."
    used = [KIND_NAMES.get(view, f"users' texts ({view})") for view in teacher.informative_views]
    if not used:
        return (
            "A teacher judges the unlabelled articles by their text alone, since the audiences say no more than chance."
        )
    return f"A teacher judges the unlabelled articles by their text, and by {' and '.join(used)}."


def _add_vectors(
    targets: AudienceTargets,
    texts: pa.Array | None,
    labels: np.ndarray,
    audiences: AudienceData,
    settings: TargetSettings,
) -> None:
    kinds = [settings.only_kind] if settings.only_kind else audiences.kinds
    teacher = targets.teacher
    # Without labels, as where the rows bring another teacher's pseudo-labels, there is nothing to test against.
    if settings.permutation_test and is_labelled(labels).any():
        if teacher is None or not set(kinds) <= set(teacher.view_weights):
            tested = audiences.only(settings.only_kind) if settings.only_kind else audiences
            teacher = _fit_teacher(texts, labels, tested, settings, only_test=True)
        kinds = [kind for kind in kinds if kind in teacher.informative_views]
    if not kinds:
        targets.summary.append(
            "The audiences agree with the labels no more than by chance, so the cosine losses are off."
        )
        return

    merged = processes.once(lambda: _audience_vectors(kinds, audiences, settings, teacher))
    targets.vectors = merged.targets
    targets.terms = {"user_user_loss": merged.user_user_loss, "user_spread": merged.user_spread}
    sources = " and ".join(KIND_NAMES.get(kind, f"users' texts ({kind})") for kind in kinds)
    pulled = merged.targets.any(1).sum()
    targets.summary.append(
        f"The cosine losses pull {pulled:,} articles towards fixed user vectors, made from {sources}."
    )


def _audience_vectors(
    kinds: list[str], audiences: AudienceData, settings: TargetSettings, teacher: AudienceTeacher | None
) -> user_vectors.Pulled:
    parts = []
    for kind in kinds:
        users, members = _place_users(kind, audiences, settings, teacher)
        parts.append(user_vectors.pull_together(users, members, settings.user_user_weight))
        del users  # there can be millions
    return user_vectors.merge(parts)


def _place_users(
    kind: str, audiences: AudienceData, settings: TargetSettings, teacher: AudienceTeacher | None
) -> tuple[np.ndarray, Audiences]:
    """Users' starting vectors of one kind, and the audiences that those users make up."""
    if kind in audiences.texts:
        writers = audiences.texts[kind].first(settings.max_writers).compact()
        assert writers.texts is not None
        if settings.encode_users is None:
            return user_vectors.from_words(writers), writers
        return user_vectors.from_encoder(settings.encode_users, writers.texts), writers

    ids = audiences.ids
    assert ids is not None
    if kind == USER_VECTORS:
        assert audiences.encoder is not None
        vectors = user_vectors.from_encoder(audiences.encoder.encode, ids.user_ids)
        return vectors, ids.only(np.asarray(vectors.any(1))).first(settings.audience_size)

    graph = None if teacher is None else teacher.audience_graph
    if graph is None:  # as the teacher makes it, or ties between neighbours would fall otherwise
        graph = views.share_graph(ids)
    return user_vectors.from_shares(ids.matrix(), graph), ids.first(settings.audience_size)
