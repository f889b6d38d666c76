"""Read and check a trainer's training set, and have its lesson planned once for all processes."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list

from audience_reg.data.audiences import is_missing
from audience_reg.data.targets import REGRESSION, is_labelled
from audience_reg.errors import InputError
from audience_reg.training import rows, text_vectors
from audience_reg.training.arguments import OWN_FIELDS, uses_audience
from audience_reg.training.lesson import Lesson, Planner, is_tested
from audience_reg.training.pooling import backbone_of, head_pooling
from audience_reg.training.sharers import ID_COLUMNS, WITHOUT_USERS, Sharers, gather
from audience_reg.training.targets import LABEL_COLUMNS, Task
from audience_reg.training.users import AUDIENCE_COLUMNS, Users

logger = logging.getLogger(__name__)

BLOCK = 4096


class Preparation:
    """What a trainer knows of its training set before the first step.

    Attributes:
        columns: Those that are not the model's input; of a stream, as many rows as training will draw.
        labels: In the form of `data.targets`.
        hidden: Columns that training needs, and that the data set's format leaves out of its rows.
        judged: Whether the rows bring a teacher's judgements of their own.
    """

    def __init__(self, trainer: Any, dataset: Any, shares: Any, users: list[Users], encoders: dict[str, Any]) -> None:
        self.trainer, self.dataset, self.shares, self.users, self.encoders = trainer, dataset, shares, users, encoders
        args = self.args = trainer.args
        names = [*LABEL_COLUMNS, "teacher_probs", *AUDIENCE_COLUMNS, *ID_COLUMNS, "text"]
        first = rows.first_row(dataset)
        self.has_audiences = shares is not None or any(name in first for name in AUDIENCE_COLUMNS)
        limit, drawn = rows.STREAM_SAMPLE, 0
        if rows.is_stream(dataset):
            names.append("input_ids")
            drawn = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            drawn = len(dataset) if hasattr(dataset, "__len__") else drawn
            limit = max(limit, drawn) if args.freeze_user_encoder is not False and self.has_audiences else limit
        self.columns = rows.read_columns(dataset, names, limit)
        needed = ["teacher_probs", *AUDIENCE_COLUMNS, *(() if set(LABEL_COLUMNS) & set(first) else LABEL_COLUMNS)]
        self.hidden = {name: self.columns[name] for name in needed if name in self.columns and name not in first}
        self.has_audiences |= any(name in self.columns for name in AUDIENCE_COLUMNS)

        labels, judgements = rows.labels_in(self.columns), rows.as_list(self.columns.get("teacher_probs", []))
        self.judged = any(not is_missing(row) and len(row) for row in judgements)
        if labels is None and not self.judged:
            raise InputError("The training rows have no `labels` column.")
        self.task = Task.of(trainer.model, labels or [])
        self.labels = self.task.read(labels or [None] * len(judgements))
        self.labelled = is_labelled(self.labels)
        self.task.check_judgements(judgements)
        # The start of a stream may be sorted by class.
        if not self.judged and (len(self.labels) < limit or drawn <= limit):
            self.task.check(self.labels)

    def check_sources(self) -> None:
        """Refuse rows that would feed no loss, as where a column's name is misspelt."""
        if self.has_audiences:
            return
        found = (
            f"The training rows have only the columns {list(rows.first_row(self.dataset))}, and there is no `shares=`."
        )
        if uses_audience(self.args) and not (self.judged and self.args.article_user_weight is None):
            raise InputError(
                f"{found} Pass the share log, or add a list to each row as `audience_ids` or `audience_texts`. "
                + WITHOUT_USERS
            )
        if not self.labelled.all() and not self.judged and self.args.teacher_weight:
            raise InputError(
                f"{found} So nothing can be learned from the {(~self.labelled).sum():,} unlabelled rows. "
                "Add `audience_ids` or `teacher_probs`, or leave those rows out."
            )

    def stream_numbers(self) -> dict[bytes, int]:
        lists = {name: rows.as_list(column) for name, column in self.columns.items()}
        return {rows.row_key({name: lists[name][row] for name in lists}): row for row in range(len(self.labels))}

    def sharers(self) -> Sharers:
        return gather(self.columns, self.shares, self.users)

    def lesson(self, previous: Lesson | None, checkpoint: Path | None, *, joint: bool) -> Lesson:
        """Planned by the first process alone, or taken from an earlier call or a checkpoint of the same rows."""
        args = self.args
        can_teach = self.has_audiences and not self.judged and args.teacher_weight > 0 and not self.labelled.all()
        if joint:  # the paper's way has no teacher, unless a setup adds one
            can_teach &= isinstance(self.shares, Sharers) and self.shares.for_teacher is not None
        labels = self.labels
        if self.task.kind == REGRESSION and labels.ndim == 2:  # a teacher judges one number, and the test goes by it
            can_teach, labels = False, labels[:, 0]
        cosine = self.has_audiences and uses_audience(args) and not joint
        has_vector = backbone_of(self.trainer.model) is not self.trainer.model
        if cosine and not has_vector and is_tested(args):
            logger.warning(
                "The model has no `base_model` to take an article vector from, so the cosine losses are off."
            )
            cosine = False
        if not can_teach and not cosine:
            return Lesson()

        def plan() -> Lesson:
            sharers = self.sharers()
            settings = [can_teach, cosine, args.seed, *(getattr(args, name) for name in OWN_FIELDS)]
            digest = hashlib.sha256(repr([settings, sharers.describe()]).encode() + self.labels.tobytes())
            for one in filter(lambda one: one is not None, (sharers.ids, *sharers.texts.values())):
                digest.update(np.ascontiguousarray(one.indices, np.int64).data)  # type: ignore[union-attr]
            key = digest.hexdigest()
            if lesson := previous if previous and previous.key == key else Lesson.load(checkpoint, key):
                return lesson
            if self.encoders["user_encoder"] is not None and not sharers.texts and not joint:
                raise InputError("`user_encoder` reads users' text, and there is none. Pass `users=`, or leave it out.")
            ways = (self._texts, self._text_vectors, self._user_encoder)
            with torch.random.fork_rng([]):  # the classifier's dropout is the same as without
                lesson = Planner(args, labels, self.task.outputs, sharers, *ways).plan(teach=can_teach, cosine=cosine)
            lesson.key = key
            return lesson

        return _once(self.trainer.accelerator, plan)

    def _texts(self) -> Any:
        if "text" in self.columns:
            return self.columns["text"]
        tokenizer = self.encoders["tokenizer"]
        ids = self.columns.get("input_ids") or rows.read_columns(self.dataset, ["input_ids"]).get("input_ids")
        if ids is None:
            raise InputError("The teacher reads each training row's `text` or `input_ids`, and these have neither.")
        texts: list[str] = []
        for start in range(0, len(ids), BLOCK):
            block = rows.as_list(ids[start : start + BLOCK])
            if hasattr(tokenizer, "batch_decode"):
                texts += tokenizer.batch_decode(block, skip_special_tokens=True)
            else:
                texts += [" ".join(map(str, row)) for row in block]
        return texts

    def _own_encoder(self) -> Any:
        """The classifier's backbone, if this process can run it alone."""
        trainer = self.trainer
        whole = text_vectors.is_whole(trainer.model) and not trainer.is_fsdp_enabled
        return backbone_of(trainer.model) if whole else None

    def _text_vectors(self, texts: Any) -> np.ndarray | None:
        encoder, tokenizer = self.encoders["text_encoder"], None
        if encoder is None and text_vectors.is_pretrained(self.trainer.model) and callable(self.encoders["tokenizer"]):
            encoder, tokenizer = self._own_encoder(), self.encoders["tokenizer"]
        if encoder is None or encoder is False:
            return None
        return text_vectors.encode_texts(encoder, texts, tokenizer, quiet=self.args.disable_tqdm)

    def _user_encoder(self) -> Callable[[list[str]], np.ndarray] | None:
        args, encoder, tokenizer = self.args, self.encoders["user_encoder"], self.encoders["user_tokenizer"]
        pooling = args.user_pooling or "mean"
        if encoder is None:
            if not args.freeze_user_encoder:
                return None
            if (encoder := self._own_encoder()) is None:
                raise InputError("A sharded classifier cannot encode users. Leave freeze_user_encoder unset.")
            tokenizer = tokenizer or self.encoders["tokenizer"]
            pooling = args.user_pooling or args.article_pooling or head_pooling(self.trainer.model)
        elif getattr(encoder, "name_or_path", None) in ("", getattr(self.trainer.model, "name_or_path", "")):
            tokenizer = tokenizer or self.encoders["tokenizer"]
        return text_vectors.text_encoder(encoder, tokenizer, pooling=pooling, max_length=args.max_user_length)


def _once(accelerator: Any, plan: Callable[[], Lesson]) -> Lesson:
    if accelerator.num_processes == 1:
        return plan()
    result: list[Any] = [None]
    if accelerator.is_main_process:
        try:
            result = [plan()]
        except InputError as error:  # the others would wait for ever
            result = [error]
    if isinstance(lesson := broadcast_object_list(result)[0], InputError):
        raise lesson
    return lesson
