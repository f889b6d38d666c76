"""The table of targets: for each training row, a pseudo-label and a vector to be pulled towards.

A teacher makes the pseudo-labels, from each article's text and audience. An audience vector is the mean of fixed
vectors of the article's users. Both are made once, before the first step. Nothing here is trained, so there is no
weight to wrap, shard or save with the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from audience_reg import processes
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.audiences import Audiences
from audience_reg.data.labels import REGRESSION, is_labelled
from audience_reg.errors import InputError
from audience_reg.models.pooling import backbone_of, class_names, head_pooling
from audience_reg.training.arguments import ENCODED_WRITERS, FIXED_WRITERS, audience_size
from audience_reg.training.plan import Plan
from audience_reg.training.rows import sample
from audience_reg.training.targets import user_vectors
from audience_reg.training.targets.audiences import source_kind
from audience_reg.training.targets.encoders import Encode, EncoderSource, cached_encoder, encode_texts
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.teacher import AudienceTeacher, describe_classes, encode_descriptions, views
from audience_reg.training.training_set import TrainingSet, without_blanks

COMBINED_TEXT = "description+posts"  # the teacher reads its two parts apart
KIND_NAMES = {
    USER_IDS: "who shared them",
    USER_VECTORS: "users' vectors",
    "description": "users' descriptions",
    "posts": "users' posts",
    "comment": "users' comments",
}
TEXT_NAMES = {"description": "descriptions", "posts": "timelines", "comment": "comments"}
CONTROL_REMARKS = {
    "shuffled": "As a control, the audiences were shuffled: each article got another's.",
    "recomposed": "As a control, the audiences were recomposed: their users were dealt out afresh.",
}

NEARLY_ALL = 0.9  # of the articles
PROJECTED_ROWS = 20_000  # that the projection is fitted on, at the most
PENALTY = 1.0  # of its ridge regression, for each feature, with the features' mean variance at 1
# The length of a typical projected article at the start, beside the last coordinate of 1 that the loss adds. From a
# short one, the loss falls only if the model stretches the directions that tell audiences apart. That is the aim of
# tuning without labels. Under a head that starts from a probe, it would move the features that the probe was fitted to.
LENGTH = 3.0
TUNING_LENGTH = 0.15


class Encoders(NamedTuple):
    """What the trainer was given to read texts with. The fields are its arguments, and `tokenizer` the classifier's."""

    tokenizer: PreTrainedTokenizerBase | None
    user_encoder: EncoderSource | None
    user_tokenizer: PreTrainedTokenizerBase | None
    text_encoder: EncoderSource | bool | None
    class_descriptions: Mapping[str, str] | None

    def tokenizer_for_users(self, classifier: torch.nn.Module) -> PreTrainedTokenizerBase | None:
        """None leaves it to the user encoder's name. One that has none, or the classifier's, shares its tokenizer."""
        origin = "" if self.user_encoder is None else getattr(self.user_encoder, "name_or_path", None)
        is_alike = origin in ("", getattr(classifier, "name_or_path", ""))
        return self.user_tokenizer or (self.tokenizer if is_alike else None)


class Projection(NamedTuple):
    """The fixed map into the users' space: an article vector x goes to `x @ matrix + offset`."""

    matrix: np.ndarray  # (width, D)
    offset: np.ndarray  # (D,)


@dataclass
class Targets:
    """A row for each training row. It holds no user's id, text or vector, only means over audiences.

    Attributes:
        pseudo_labels: (n, outputs), with NaN in a row that has none.
        vectors: (n, D), each of length 1, or 0 for an article without an audience.
        projection: From a pretrained model's article vectors to those. Other models get a random one.
        terms: The logged terms that do not change in training: the user–user loss and the users' spread.
        summary: What was found and what is used, in sentences.
        teacher: The teacher that made the pseudo-labels.
        keys: Hashes of the rows and settings that these were made for.
    """

    pseudo_labels: np.ndarray | None = None
    vectors: np.ndarray | None = None
    projection: Projection | None = None
    terms: dict[str, float] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    teacher: AudienceTeacher | None = None
    keys: tuple[str, str] = ("", "")

    def pseudo_labels_of(self, numbers: np.ndarray) -> np.ndarray:
        """The number -1 stands for a row that the table lacks, here and below."""
        if self.pseudo_labels is None:
            return np.full((len(numbers), 1), np.nan)
        return np.where(numbers[:, None] < 0, np.nan, self.pseudo_labels[numbers])

    def is_taught(self, numbers: np.ndarray) -> np.ndarray:
        return ~np.isnan(self.pseudo_labels_of(numbers)[:, 0])

    def wanted(self, training_set: TrainingSet, numbers: np.ndarray) -> np.ndarray:
        """(n, outputs): each row's label in the form of a prediction, or else its pseudo-label."""
        labels = training_set.task.targets(training_set.labels[numbers])
        return np.where(training_set.labelled[numbers, None], labels, self.pseudo_labels_of(numbers))

    def vectors_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.vectors[numbers] * (numbers[:, None] >= 0)  # type: ignore[index]


def build_targets(
    training_set: TrainingSet, audiences: AudienceData, plan: Plan, encoders: Encoders, reader: RowReader
) -> Targets:
    """Fit the teacher and place the users, as far as the plan has those. `audiences` has a row for each article."""
    labels = training_set.labels[training_set.articles.first_row]
    found = f"{count_labels(labels)}, with {_sizes(audiences)}." if audiences else f"{count_labels(labels)}."
    targets = Targets(training_set.pseudo_labels, summary=[found])
    if plan.args.control in CONTROL_REMARKS:
        targets.summary.append(CONTROL_REMARKS[plan.args.control])
    if plan.fits_teacher:
        _add_pseudo_labels(targets, training_set, audiences, plan, encoders, reader)
    elif training_set.labelled.all():
        targets.summary.append("Every article has a label, so there is nothing for a teacher to judge.")
    if plan.makes_audience_vectors and audiences:
        _add_vectors(targets, training_set, audiences, plan, _user_encoder(encoders, reader.model, audiences, plan))
    if plan.choices["fits_projection"] and targets.vectors is not None:
        targets.projection = _projection_for(targets.vectors, training_set, plan, reader)
    return targets


def count_labels(labels: np.ndarray) -> str:
    """How every summary starts."""
    labelled = is_labelled(labels)
    return f"Found {labelled.sum():,} labelled and {(~labelled).sum():,} unlabelled articles"


def _sizes(audiences: AudienceData) -> str:
    parts = [] if audiences.ids is None else [AudienceData(audiences.ids).describe()]
    for kind, writers in audiences.texts.items():
        parts.append(f"{len(writers.user_ids):,} {TEXT_NAMES.get(kind, 'texts of users')}")
    return _listed(parts if audiences.encoder is None else [*parts, KIND_NAMES[USER_VECTORS]])


def _in_words(kinds: Sequence[str], *first: str) -> str:
    """Such as "their text, who shared them and users' posts"."""
    return _listed([*first, *(KIND_NAMES.get(kind, "users' texts") for kind in kinds)])


def _listed(parts: Sequence[str]) -> str:
    *others, last = dict.fromkeys(parts)
    return f"{', '.join(others)} and {last}" if others else last


# Pseudo-labels


def _add_pseudo_labels(
    targets: Targets,
    training_set: TrainingSet,
    audiences: AudienceData,
    plan: Plan,
    encoders: Encoders,
    reader: RowReader,
) -> None:
    articles = training_set.articles
    names = class_names(reader.model) or range(plan.task.outputs)
    descriptions = describe_classes(names, encoders.class_descriptions)
    text_vectors = None  # the teacher's pretrained view of the articles
    encode = None
    if not isinstance(encoders.text_encoder, bool | None):
        encode = partial(encode_texts, encoders.text_encoder)
        text_vectors = encode(training_set.article_texts)
    elif plan.reads_rows and encoders.text_encoder is not False:
        encode = encoders.tokenizer and partial(encode_texts, backbone_of(reader.model), tokenizer=encoders.tokenizer)
        text_vectors = reader.article_vectors(articles.first_row)
    apart = {kind: writers for kind, writers in audiences.texts.items() if kind != COMBINED_TEXT}
    teacher = targets.teacher = _fit_teacher(
        training_set,
        replace(audiences, texts=apart),
        plan,
        text_vectors=text_vectors,
        class_descriptions=descriptions,
        class_vectors=encode and encode_descriptions(encode, descriptions),
    )
    of_articles = without_blanks(teacher.probabilities, training_set.labels[articles.first_row], plan.task)
    targets.pseudo_labels = of_articles[articles.of_row]

    sentence = f"A teacher judges the unlabelled articles by {_in_words(teacher.informative_views, 'their text')}"
    if not audiences:
        sentence += " alone, which is self-training"
    elif not teacher.informative_views:
        sentence += " alone, since the audiences say no more than chance"
    targets.summary.append(f"{sentence}.")


def _fit_teacher(training_set: TrainingSet, audiences: AudienceData, plan: Plan, **options: Any) -> AudienceTeacher:
    """The `options` are those of `AudienceTeacher.fit`."""
    labels = training_set.labels[training_set.articles.first_row]
    is_regression = plan.task.kind == REGRESSION
    return AudienceTeacher(use_audience=bool(audiences), seed=plan.args.seed).fit(
        training_set.article_texts,
        labels[:, 0] if is_regression and labels.ndim == 2 else labels,  # the test goes by one number
        audiences=audiences.ids,
        user_texts=audiences.texts,
        user_vectors=audiences.encoder,
        num_labels=1 if is_regression else plan.task.outputs,
        **options,
    )


# Audience vectors


def _add_vectors(
    targets: Targets, training_set: TrainingSet, audiences: AudienceData, plan: Plan, encode: Encode | None
) -> None:
    only_kind = source_kind(audiences, plan.args.user_source)
    kinds = [only_kind] if only_kind else audiences.kinds
    teacher = targets.teacher
    # Without labels, as where the rows bring another teacher's pseudo-labels, there is nothing to test against.
    if plan.tests_audiences and training_set.labelled.any():
        # Reuse the teacher's permutation test if it had a view of each kind. Otherwise run the test by itself.
        if teacher is None or not set(kinds) <= set(teacher.view_weights):
            teacher = _fit_teacher(
                training_set, audiences.only(only_kind) if only_kind else audiences, plan, judge=False
            )
        kinds = [kind for kind in kinds if kind in teacher.informative_views]
    if not kinds:
        targets.summary.append(
            "The audiences agree with the labels no more than by chance, so the cosine losses are off."
        )
        return
    if training_set.is_label_free and kinds == [USER_IDS]:
        _require_overlap(audiences.parts[0])

    def of_kind(kind: str) -> user_vectors.Pulled:
        """One kind at a time, since users can be millions."""
        users, members = _place_users(kind, audiences, plan, encode, teacher)
        return user_vectors.pull_together(users, members, plan.weights["user_user_weight"])

    merged = processes.once(lambda: user_vectors.merge([of_kind(kind) for kind in kinds]))
    targets.vectors = merged.vectors[training_set.articles.of_row]
    targets.terms = {"user_user_loss": merged.user_user_loss, "user_spread": merged.user_spread}
    targets.summary.append(
        f"The cosine losses pull {merged.vectors.any(1).sum():,} articles towards fixed user vectors, "
        f"made from {_in_words(kinds)}."
    )


def _require_overlap(ids: Audiences) -> None:
    """Ids tell articles apart only through users who shared several of them, and not nearly all."""
    counts = np.bincount(ids.indices)
    if not ((counts > 1) & (counts < NEARLY_ALL * np.count_nonzero(ids.sizes))).any():
        raise InputError(
            "There is nothing to learn from these shares: each user shared one article only, or nearly all of them. "
            "Tuning without labels needs users who shared several."
        )


def _user_encoder(encoders: Encoders, model: torch.nn.Module, audiences: AudienceData, plan: Plan) -> Encode | None:
    """What reads users' text: `user_encoder`, or with `freeze_user_encoder=True` the classifier's backbone."""
    args = plan.args
    encoder = encoders.user_encoder
    pooling = args.user_pooling
    if encoder is not None and not audiences.texts:
        raise InputError("`user_encoder` reads users' text, and there is none. Pass `users=`, or leave it out.")
    if encoder is None:
        if not (args.freeze_user_encoder and audiences.texts):
            return None
        if plan.is_sharded:
            raise InputError("A sharded classifier cannot encode users. Leave freeze_user_encoder unset.")
        encoder = backbone_of(model)
        pooling = pooling or args.article_pooling or head_pooling(model)
    return cached_encoder(
        encoder, encoders.tokenizer_for_users(model), pooling=pooling, max_length=args.max_user_length
    )


def _place_users(
    kind: str, audiences: AudienceData, plan: Plan, encode: Encode | None, teacher: AudienceTeacher | None
) -> tuple[np.ndarray, Audiences]:
    """Users' starting vectors of one kind, and the audiences that those users make up."""
    if kind in audiences.texts:
        writers = audiences.texts[kind].first(audience_size(plan.args, ENCODED_WRITERS if encode else FIXED_WRITERS))
        writers = writers.compact()
        return user_vectors.from_encoder(encode, writers.texts) if encode else user_vectors.from_words(writers), writers

    ids = audiences.parts[0]
    size = audience_size(plan.args, automatic=None)
    if audiences.encoder is not None and kind == USER_VECTORS:
        vectors = user_vectors.from_encoder(audiences.encoder.encode, ids.user_ids)
        return vectors, ids.only(np.any(vectors, 1)).first(size)
    graph = None if teacher is None else teacher.audience_graph
    if graph is None:  # as the teacher makes it, or ties between neighbours would fall otherwise
        graph = views.share_graph(ids)
    return user_vectors.from_shares(ids.matrix(), graph), ids.first(size)


# The projection


def _projection_for(vectors: np.ndarray, training_set: TrainingSet, plan: Plan, reader: RowReader) -> Projection | None:
    shared = np.intersect1d(training_set.articles.first_row, np.flatnonzero(vectors.any(1)))
    if len(shared) < 2:
        return None
    numbers = sample(shared, PROJECTED_ROWS, plan.args.seed)
    pooling = plan.choices["article_pooling"]
    articles = (reader if pooling == reader.pooling else replace(reader, pooling=pooling)).article_vectors(numbers)
    return fit_projection(articles, vectors[numbers], TUNING_LENGTH if training_set.is_label_free else LENGTH)


def fit_projection(articles: np.ndarray, audiences: np.ndarray, length: float = LENGTH) -> Projection:
    """The ridge regression from a pretrained model's (n, width) article vectors to their (n, D) audience vectors.

    Such a model would have to be twisted to satisfy a random projection. This one asks it to sharpen what it has.
    """
    mean = articles.mean(0, dtype=np.float64)
    centred = articles - mean
    matrix = ridge(centred, audiences, PENALTY)
    typical_length = np.sqrt(np.square(centred @ matrix).sum(1).mean())
    matrix *= length / (typical_length or 1)
    return Projection(matrix.astype(np.float32), (-mean @ matrix).astype(np.float32))


def ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """The weights of a ridge regression without an intercept. The `penalty` is a multiple of the summed variances."""
    gram = inputs.T.astype(np.float64) @ inputs
    return np.linalg.solve(gram + (penalty * inputs.var(0).sum() + 1e-9) * np.eye(len(gram)), inputs.T @ targets)


def random_projection(width: int, size: int) -> Projection:
    """Orthonormal directions, one for each of the users' dimensions. A model that starts from nothing grows into them.

    They depend on nothing but their shape. Where there is room, they leave out the direction (1, 1, …), which all
    vectors share after a ReLU.
    """
    size = min(size, width)  # the users' leading dimensions say the most
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(width, size, generator=generator, device="cpu", dtype=torch.float32)
    if width > size:
        directions -= directions.mean(0)
    return Projection(torch.linalg.qr(directions).Q.numpy(), np.zeros(size, np.float32))
