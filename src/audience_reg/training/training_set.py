"""Read and check the training rows, before the first step."""

import difflib
import hashlib
import logging
import re
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features
from torch import nn
from transformers import PreTrainedTokenizerBase

from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, Task, is_labelled
from audience_reg.data.values import as_list, is_missing, to_python
from audience_reg.errors import InputError
from audience_reg.models.pooling import is_bare_encoder
from audience_reg.parallel import blocks
from audience_reg.training import rows
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.label_losses import LABEL_COLUMNS, task_of_model
from audience_reg.training.plan import wants_cosine_losses, wants_teacher
from audience_reg.training.targets.audiences import ID_COLUMNS, WITHOUT_USERS
from audience_reg.training.targets.users import AUDIENCE_COLUMNS
from audience_reg.training.teacher.inputs import checked_texts

logger = logging.getLogger(__name__)

OUR_COLUMNS = ("teacher_probs", *AUDIENCE_COLUMNS)
OTHER_LABEL_NAMES = r"y|(?:\w+_)?(?:labels?|targets?|class|category|gold|verdict)(?:_(?:ids?|name|text))?"


class TrainingSet:
    """What is known of the training rows.

    Attributes:
        dataset: The rows as the caller gave them.
        columns: Those that are not the model's input; of a stream, as many rows as training will draw.
        hidden_columns: Those that training needs, and that the data set's format leaves out of its rows.
        task: The kind of labels.
        labels: In the form of `data.labels`.
        labelled: (n,) bool.
        has_audiences: Whether there is a share log, or the rows list their users.
        has_pseudo_labels: Whether the rows bring `teacher_probs` of their own.
        is_label_free: Whether there is nothing but shares to learn from, so that the cosine losses tune an encoder.
    """

    def __init__(
        self,
        dataset: rows.RowSource,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        args: AudienceTrainingArguments,
        *,
        has_shares: bool,
    ) -> None:
        self.dataset = dataset
        self.is_stream = rows.is_stream(dataset)
        self._tokenizer = tokenizer
        self._first_row = rows.first_row(dataset)

        self.columns, has_read_all = _read_columns(dataset, args, has_shares=has_shares)
        self.has_audiences = has_shares or any(name in self.columns for name in AUDIENCE_COLUMNS)

        shows_labels = any(name in self._first_row for name in LABEL_COLUMNS)
        needed = OUR_COLUMNS if shows_labels else (*OUR_COLUMNS, *LABEL_COLUMNS)
        hidden = [name for name in needed if name in self.columns and name not in self._first_row]
        self.hidden_columns = {name: self.columns[name] for name in hidden}

        labels = rows.labels_in(self.columns)
        pseudo_labels = as_list(self.columns.get("teacher_probs", []))
        given = [to_python(row) for row in pseudo_labels if not is_missing(row) and len(row)]
        self.has_pseudo_labels = bool(given)
        self.task = task_of_model(model, labels or [])
        count = max(map(len, self.columns.values()), default=0)
        self.labels = self.task.read(labels or [None] * count)
        self.labelled = is_labelled(self.labels)

        _check_class_names(dataset, model)
        self._check_pseudo_labels(given)
        has_no_label = labels is None or (has_read_all and not self.labelled.any())
        knows_who_shared = (
            has_shares or "audience_ids" in self.columns or (is_bare_encoder(model) and self.has_audiences)
        )
        self.is_label_free = has_no_label and not given and knows_who_shared
        if is_bare_encoder(model) and not self.is_label_free:
            raise InputError(
                f"{type(model).__name__} has no head, so it can only be tuned on who shared what, with `shares=` and "
                "rows without labels. To learn labels, load the model with AutoModelForSequenceClassification."
            )
        if labels is None and not given and not is_bare_encoder(model):
            self._check_without_label_column(args)
        if has_read_all and not given and not self.is_label_free:
            self._check_labels()
        if not self.has_audiences:
            self._check_without_audiences(args)

    @property
    def is_partly_labelled(self) -> bool:
        """Whether a batch may hold a row without a label."""
        return self.is_stream or not self.labelled.all()

    @cached_property
    def texts(self) -> pa.Array | None:
        """Each row's `text`, or else its decoded `input_ids`. None if the rows have neither."""
        if "text" in self.columns:
            return checked_texts(self.columns["text"])
        columns = self.columns if self.is_stream else rows.read_columns(self.dataset, ["input_ids"])
        if "input_ids" not in columns:
            return None
        texts: list[str] = []
        for block in blocks(len(columns["input_ids"])):
            texts += self._decode(as_list(columns["input_ids"][block]))
        return checked_texts(texts)

    def text_hash(self) -> str:
        """A hash of the texts, which is the same however the data set stores them."""
        digest = hashlib.sha256()
        if self.texts is not None:
            for block in blocks(len(self.texts)):
                digest.update("\0".join(self.texts[block].to_pylist()).encode())
        return digest.hexdigest()

    def stream_numbers(self) -> dict[bytes, int]:
        """Each row's number by its `row_key`, since a stream may give its rows in another order next time."""
        lists = {name: as_list(column) for name, column in self.columns.items()}
        return {rows.row_key({name: lists[name][row] for name in lists}): row for row in range(len(self.labels))}

    def _decode(self, token_ids: list[list[int]]) -> list[str]:
        if self._tokenizer is not None and hasattr(self._tokenizer, "batch_decode"):
            return self._tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return [" ".join(map(str, row)) for row in token_ids]

    def check_one_output(self, model: nn.Module) -> None:
        """With a loss of the caller's, one output for labels of 0 and 1 is more often a logit than a number."""
        config = getattr(model, "config", None)
        is_guessed = self.task == Task(REGRESSION, 1) and not getattr(config, "problem_type", None)
        if is_guessed and set(self.labels[self.labelled]) == {0, 1}:
            raise InputError(
                "The model has one output, the labels are 0 and 1, and the loss is your own. Say what that output is. "
                'For a logit, load the model with problem_type="multi_label_classification": your loss then gets '
                'labels of shape (batch, 1). For a number, give problem_type="regression".'
            )

    def _check_without_label_column(self, args: AudienceTrainingArguments) -> None:
        """A classifier may be tuned without labels, but not because they lie in a column of another name."""
        for name in self._first_row:
            if name in (args.label_names or ()) or re.fullmatch(OTHER_LABEL_NAMES, name, re.IGNORECASE):
                raise InputError(
                    f"The training rows have no `labels` column. If {name!r} holds the labels, rename it to `labels`. "
                    "To tune the encoder without labels, remove it."
                )
        if not self.is_label_free:
            raise InputError("The training rows have no `labels` column.")

    def _check_labels(self) -> None:
        if not self.labelled.any():
            raise InputError("No training row has a label.")
        classes = np.unique(self.labels[self.labelled])
        if self.task.kind == SINGLE_LABEL and len(classes) < 2:
            raise InputError(
                f"Every labelled training row has the class {classes[0]}, and one class is nothing to learn. "
                "Number the classes from 0: a negative label marks an unlabelled row."
            )

    def _check_pseudo_labels(self, given: list[list[float]]) -> None:
        outputs = self.task.outputs
        if any(len(row) != outputs for row in given):
            raise InputError(f"`teacher_probs` needs one probability for each of the model's {outputs} classes.")
        values = np.array(given, np.float32)
        if not np.isfinite(values).all() or (self.task.kind != REGRESSION and (values < 0).any()):
            raise InputError("`teacher_probs` holds negative numbers or NaN. Give probabilities, not logits.")

    def _check_without_audiences(self, args: AudienceTrainingArguments) -> None:
        """Refuse rows that were surely meant to have audiences. Unlabelled ones without any are for self-training."""
        found = f"The training rows have only the columns {list(self._first_row)}, and there is no `shares=`."
        ways = f"Pass the share log, or add a list to each row as `audience_ids` or `audience_texts`. {WITHOUT_USERS}"
        has_other_use = self.has_pseudo_labels or (args.teacher_weight != 0 and not self.labelled.all())
        asks_for_users = bool(args.article_user_weight or args.user_user_weight) or args.freeze_user_encoder is False
        if wants_cosine_losses(args) and (asks_for_users or not has_other_use):
            raise InputError(f"{found} {ways}")
        if args.control != "none" or args.user_source != "auto":
            raise InputError(f"{found} So `control` and `user_source` have no audiences to act on. Pass the share log.")
        for name in self._first_row:
            meant = difflib.get_close_matches(name, OUR_COLUMNS, n=1, cutoff=0.9)
            if meant and name not in OUR_COLUMNS and not self.labelled.all():
                raise InputError(f"The training rows have a column {name!r}, which nothing reads. Call it {meant[0]}.")


def _check_class_names(dataset: rows.RowSource, model: nn.Module) -> None:
    """`class_encode_column` numbers the classes alphabetically, whatever order the model has them in.

    It is no error, since `map` can renumber the rows and leave their names as they were.
    """
    features = getattr(dataset, "features", None)
    id2label = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(features, Features) or not id2label:
        return
    of_model = [str(name).lower() for _, name in sorted(id2label.items())]
    for column in set(LABEL_COLUMNS) & set(features):
        of_rows = [name.lower() for name in getattr(features[column], "names", [])]
        if of_rows != of_model and set(of_rows) == set(of_model):
            logger.warning(
                "Caution: the data set numbers its classes as %s, and the model as %s. Unless you have renumbered the "
                "rows since, each class will be learned under another's name. Number them by `model.config.label2id`.",
                of_rows,
                of_model,
            )


def _read_columns(
    dataset: rows.RowSource, args: AudienceTrainingArguments, *, has_shares: bool
) -> tuple[dict[str, Any], bool]:
    """The columns that are not the model's input, and whether they cover every row that training will draw.

    A stream is read that far only if its rows need targets. Its start alone may be sorted by class.
    """
    names = [*LABEL_COLUMNS, *OUR_COLUMNS, *ID_COLUMNS, "text"]
    if not rows.is_stream(dataset):
        return rows.read_columns(dataset, names), True
    names.append("input_ids")
    start = rows.read_columns(dataset, names, rows.STREAM_SAMPLE)
    update = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    drawn = len(dataset) if hasattr(dataset, "__len__") else args.max_steps * update
    if drawn <= rows.STREAM_SAMPLE or max(map(len, start.values()), default=0) < rows.STREAM_SAMPLE:
        return start, True

    is_joint = args.freeze_user_encoder is False
    has_audiences = has_shares or any(name in start for name in AUDIENCE_COLUMNS)
    labels = rows.labels_in(start) or []
    has_unlabelled = not is_labelled(Task.infer(labels).read(labels)).all()
    if (has_audiences and not is_joint) or (has_unlabelled and wants_teacher(args, joint=is_joint)):
        return rows.read_columns(dataset, names, drawn), True
    return start, False
