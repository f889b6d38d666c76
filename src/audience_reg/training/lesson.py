"""All that is worked out before the first step: the teacher's judgements and each article's audience vector."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from audience_reg.data.targets import is_labelled
from audience_reg.storage import check_version
from audience_reg.training import user_vectors
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size
from audience_reg.training.sharers import Sharers
from audience_reg.training.teacher import AudienceTeacher, views
from audience_reg.training.teacher.panel import AUDIENCE, USER_VECTORS

FORMAT_VERSION = 1
FILE = "audience_targets.safetensors"
USER_USER_WEIGHT = 1.0
LEAST_WEIGHT = 0.1  # of the article–user loss
WORDS = {AUDIENCE: "who shared", USER_VECTORS: "users' vectors"}


@dataclass
class Lesson:
    """Rows are those of the training set. It holds no user's id, text or vector, only means over audiences."""

    judgements: np.ndarray | None = None  # (n, outputs), read in unlabelled rows only
    targets: np.ndarray | None = None  # (n, D)
    terms: dict[str, float] = field(default_factory=dict)  # the user–user loss and the users' spread
    summary: list[str] = field(default_factory=list)
    teacher: AudienceTeacher | None = None
    key: str = ""  # a hash of the rows and settings that it was made for

    def save(self, checkpoint: Path) -> None:
        if not self.key:
            return
        arrays = {name: getattr(self, name) for name in ("judgements", "targets") if getattr(self, name) is not None}
        notes = {"format_version": FORMAT_VERSION, "key": self.key, "terms": self.terms, "summary": self.summary}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        checkpoint.mkdir(parents=True, exist_ok=True)
        save_file(arrays, checkpoint / FILE, {"lesson": json.dumps(notes)})

    @classmethod
    def load(cls, checkpoint: Path | None, key: str) -> Self | None:
        """What the checkpoint's run learned from, if it had these rows. Its classifier has moved on since."""
        if checkpoint is None or not (checkpoint / FILE).is_file():
            return None
        with safe_open(checkpoint / FILE, "np") as file:
            notes = json.loads(file.metadata()["lesson"])
            check_version(checkpoint, notes["format_version"], FORMAT_VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        return cls(terms=notes["terms"], summary=notes["summary"], key=key, **arrays) if notes["key"] == key else None


@dataclass
class Planner:
    """Makes a `Lesson`. The callables are there because their results are costly, and not always needed."""

    args: AudienceTrainingArguments
    labels: np.ndarray
    outputs: int
    sharers: Sharers
    texts: Callable[[], Any]
    text_vectors: Callable[[Any], np.ndarray | None] = lambda _: None
    user_encoder: Callable[[], Callable[[list[str]], np.ndarray] | None] = lambda: None

    def plan(self, *, teach: bool, cosine: bool) -> Lesson:
        labelled = is_labelled(self.labels)
        found = f"Found {labelled.sum():,} labelled and {(~labelled).sum():,} unlabelled articles, with "
        lesson = Lesson(summary=[f"{found}{self.sharers.describe()}."])
        if teach:
            own = self.sharers.for_teacher
            lesson.teacher = self._fit(self.sharers if own is None else own, judge=True)
            lesson.judgements = lesson.teacher.probabilities
            weights = ", ".join(f"{view} {share:.0%}" for view, share in lesson.teacher.view_weights.items())
            lesson.summary.append(f"A teacher judges the unlabelled articles. Its weights: {weights}.")
        elif labelled.all() and self.args.teacher_weight:
            lesson.summary.append("Every article has a label, so there is nothing for a teacher to judge.")
        if cosine and self.sharers:
            self._add_targets(lesson, lesson.teacher if self.sharers.for_teacher is None else None)
        return lesson

    def _fit(self, sharers: Sharers, *, judge: bool) -> AudienceTeacher:
        texts = self.texts()
        return AudienceTeacher(bool(sharers), self.args.seed).fit(
            texts,
            self.labels,
            **sharers.teacher_options(),
            num_labels=self.outputs,
            text_vectors=self.text_vectors(texts) if judge else None,
            judge=judge,
        )

    def useful_kinds(self, teacher: AudienceTeacher | None = None) -> tuple[list[str], AudienceTeacher | None]:
        """The kinds of users' vectors that take part, and the teacher that tested them."""
        args, sharers = self.args, self.sharers
        kinds = [AUDIENCE] * (sharers.ids is not None and sharers.ids_count)
        kinds += [*sharers.texts, *[USER_VECTORS] * (sharers.encoder is not None)]
        # Without labels, as where the rows bring another teacher's judgements, there is nothing to test against.
        if is_tested(args) and is_labelled(self.labels).any():
            teacher = teacher or self._fit(sharers, judge=False)
            passed = {
                view if view in (*sharers.texts, USER_VECTORS) else AUDIENCE for view in teacher.informative_views
            }
            kinds = [kind for kind in kinds if kind in passed]
        return kinds, teacher

    def _add_targets(self, lesson: Lesson, teacher: AudienceTeacher | None) -> None:
        args, (kinds, teacher) = self.args, self.useful_kinds(teacher)
        if not kinds:
            lesson.summary.append(
                "The audiences agree with the labels no more than by chance, so the cosine losses are off."
            )
            return
        weight = USER_USER_WEIGHT if args.user_user_weight is None else args.user_user_weight
        pulled = user_vectors.merge([user_vectors.pull_together(*self._users(kind, teacher), weight) for kind in kinds])
        lesson.targets = pulled.targets
        lesson.terms = {"user_user_loss": pulled.user_user_loss, "user_spread": pulled.user_spread}
        sources = " and ".join(WORDS.get(kind, f"users' texts ({kind})") for kind in kinds)
        count = 0 if args.article_user_weight == 0 else pulled.targets.any(1).sum()
        lesson.summary.append(
            f"The cosine losses pull {count:,} articles towards fixed user vectors, made from {sources}."
        )

    def _users(self, kind: str, teacher: AudienceTeacher | None) -> tuple[np.ndarray, Any]:
        """One kind of vectors, and the audiences that they belong to."""
        ids, size = self.sharers.ids, audience_size(self.args, None)
        if kind in self.sharers.texts:
            writers, encode = self.sharers.texts[kind].first(audience_size(self.args)).compact(), self.user_encoder()
            assert writers.texts is not None
            if encode is None:
                return user_vectors.from_words(writers.texts), writers
            return user_vectors.from_encoder(encode, writers.texts), writers
        assert ids is not None
        if kind == USER_VECTORS:
            vectors = user_vectors.from_encoder(self.sharers.encoder.encode, ids.user_ids)
            return vectors, ids.only(np.asarray(vectors.any(1))).first(size)
        graph = None if teacher is None else teacher.audience_graph
        if graph is None:  # as the teacher makes it, or ties between neighbours would fall otherwise
            graph = views.share_view(views.memberships(ids, "audiences", len(ids))[0]).graph
        return user_vectors.from_shares(ids.matrix(), graph), ids.first(size)


def is_tested(args: AudienceTrainingArguments) -> bool:
    """Whether audiences must pass the teacher's test. A weight that was given holds without it."""
    return args.article_user_weight is None and not args.user_user_weight


def default_weights(labelled: np.ndarray, *, pretrained: bool, taught: bool) -> dict[str, float]:
    """The more articles have a label, the less an audience adds to it.

    A pretrained model moves little in training, and a strong pull would spend that on the users, not on the teacher.
    """
    pull = 0 if pretrained and taught else 2 * float(1 - labelled.mean())
    return {"prediction_weight": 1.0, "article_user_weight": max(LEAST_WEIGHT, pull)}
