"""Read and check the training rows, before the first step."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features
from torch import nn
from transformers import PreTrainedTokenizerBase

from audience_reg.data.audiences import members
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, TASKS, Task, can_learn, is_labelled
from audience_reg.data.values import as_list, is_missing
from audience_reg.errors import InputError
from audience_reg.models.pooling import class_names, is_bare_encoder, setting
from audience_reg.parallel import blocks
from audience_reg.training import rows
from audience_reg.training.arguments import AudienceTrainingArguments, wants_cosine_losses
from audience_reg.training.rows import AUDIENCE_COLUMNS, ID_COLUMNS, LABEL_COLUMNS, NOT_FOR_THE_MODEL, RowSource
from audience_reg.training.teacher.inputs import checked_texts

logger = logging.getLogger(__name__)

OTHER_LABEL_NAMES = r"y|(?:\w+_)?(?:labels?|targets?|class|category|gold|verdict)(?:_(?:ids?|name|text))?"
LARGEST_EXACT_FLOAT = 2**24  # in float32, which a data set's format may have turned whole ids into
WITHOUT_USERS = "To train without users, set article_user_weight and user_user_weight to 0."


class Articles(NamedTuple):
    """The distinct articles among the training rows. Rows repeat where a caller has oversampled the labelled ones."""

    first_row: np.ndarray  # the sorted number of each article's first row, or of its first labelled row
    of_row: np.ndarray  # each row's article


def task_of_model(model: nn.Module, labels: Sequence[Any]) -> Task:
    """As the model's config says or, where it does not, as the labels look."""
    kind = TASKS.get(setting(model, "problem_type"))
    outputs = setting(model, "num_labels")
    return Task(kind, outputs) if kind and outputs else Task.infer(labels, outputs, kind)


def without_blanks(pseudo_labels: np.ndarray, labels: np.ndarray, task: Task) -> np.ndarray:
    """With NaN for the zeros that stand for no pseudo-label. Only in a regression's unlabelled row are they a value."""
    is_blank = ~pseudo_labels.any(1) & (is_labelled(labels) | (task.kind != REGRESSION))
    return np.where(is_blank[:, None], np.nan, pseudo_labels)


def decoded(token_ids: Any, tokenizer: Any) -> Iterator[str]:
    """The text of each row of a column of ids. Without a tokenizer, the ids stand for words."""
    for block in blocks(len(token_ids)):
        ids = as_list(token_ids[block])
        if hasattr(tokenizer, "batch_decode"):
            yield from tokenizer.batch_decode(ids, skip_special_tokens=True)
        else:
            yield from (" ".join(map(str, row)) for row in ids)


class TrainingSet:
    """What is known of the training rows.

    Attributes:
        given: The rows as the caller gave them.
        dataset: The same, to be taken by their numbers; of a stream, as many rows as training will draw.
        columns: Those that are not the model's input.
        task: The kind of labels.
        labels: In the form of `data.labels`.
        labelled: (n,) bool.
        hides_labels: Whether the data set's format leaves them out of its rows.
        pseudo_labels: (n, outputs), if the rows bring `teacher_probs` of their own. NaN where a row has none.
        has_audiences: Whether there is a share log, or the rows list their users.
        has_token_ids: Whether they have `input_ids`.
        is_label_free: Whether there is nothing but shares to learn from, so that the cosine losses tune an encoder.
    """

    def __init__(
        self,
        dataset: RowSource,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        args: AudienceTrainingArguments,
        *,
        has_shares: bool,
    ) -> None:
        self.given = dataset
        self.dataset = _read_ahead(dataset, args, has_shares=has_shares)
        if not len(self.dataset):
            raise InputError("The training set has no rows.")
        self._tokenizer = tokenizer
        self._has_shares = has_shares
        names = self.dataset[0].keys()
        self.columns = rows.read_columns(self.dataset, [*LABEL_COLUMNS, *NOT_FOR_THE_MODEL, *ID_COLUMNS, "text"])
        self.has_audiences = has_shares or bool(self.columns.keys() & AUDIENCE_COLUMNS)

        labels = rows.labels_in(self.columns)
        self.task = task_of_model(model, labels)
        self.labels = self.task.read(labels or [None] * len(self.dataset))
        self.labelled = is_labelled(self.labels)
        self.hides_labels = bool(labels) and not names & LABEL_COLUMNS
        self.has_token_ids = "input_ids" in names
        self.pseudo_labels = self._read_pseudo_labels()

        is_bare = is_bare_encoder(model)
        knows_who_shared = has_shares or "audience_ids" in self.columns or (is_bare and self.has_audiences)
        self.is_label_free = knows_who_shared and not self.labelled.any() and self.pseudo_labels is None
        if is_bare and not self.is_label_free:
            raise InputError(
                f"{type(model).__name__} has no head, so it can only be tuned on who shared what, with `shares=` and "
                "rows without labels. To learn labels, load the model with AutoModelForSequenceClassification."
            )
        _check_class_names(dataset, model)
        if self.pseudo_labels is None and not is_bare:
            self._check_labels(names, args, has_column=bool(labels))
        if not self.has_audiences:
            self._check_without_audiences(names, args)

    @cached_property
    def texts(self) -> pa.Array | None:
        """Each row's `text`, or else its decoded `input_ids`. None if the rows have neither."""
        if "text" in self.columns:
            return checked_texts(self.columns["text"])
        ids = rows.read_column(self.dataset, "input_ids")
        return None if ids is None else checked_texts(list(decoded(ids, self._tokenizer)))

    @cached_property
    def ids(self) -> pa.Array:
        """Each row's id, as text."""
        name = next((name for name in ID_COLUMNS if name in self.columns), None)
        if name is None:
            raise InputError(
                "`shares=` is joined to the training rows by their `id` column, and they have none. Keep it."
            )
        column = self.columns[name]
        if isinstance(column, pa.ChunkedArray) and column.type in (pa.string(), pa.large_string()):
            return pc.utf8_trim_whitespace(column).fill_null("").cast(pa.string()).combine_chunks()
        return pa.array([_id_as_text(value, name) for value in as_list(column)], pa.string())

    @cached_property
    def articles(self) -> Articles:
        """Rows are one article if the share log knows them by one id. Without a log, all that they hold must agree."""
        if self._has_shares:
            keys = [id_ or number for number, id_ in enumerate(self.ids.to_pylist())]
        else:
            parts = [self.texts, self.labels, *(self.columns.get(name) for name in (*ID_COLUMNS, *AUDIENCE_COLUMNS))]
            keys = [hash(repr(row)) for row in zip(*(as_list(part) for part in parts if part is not None), strict=True)]
        codes = pd.factorize(np.array(keys, object))[0]
        labelled_first = np.argsort(~self.labelled, kind="stable")
        first_rows = labelled_first[np.unique(codes[labelled_first], return_index=True)[1]]
        return Articles(*np.unique(first_rows[codes], return_inverse=True))

    @property
    def article_texts(self) -> pa.Array:
        """The text of each of `articles`."""
        if self.texts is None:
            raise InputError("The teacher reads each training row's `text` or `input_ids`, and these have neither.")
        first_rows = self.articles.first_row
        return self.texts if len(first_rows) == len(self.texts) else self.texts.take(first_rows)

    def mixed_sampler(
        self, args: AudienceTrainingArguments, share: float, epoch: Callable[[], int]
    ) -> rows.MixedSampler:
        """An order in which labelled rows make up this `share` of every batch."""
        strategy = args.train_sampling_strategy
        if strategy not in ("random", "group_by_length"):
            raise InputError(
                f"train_sampling_strategy={strategy!r} cannot keep labels in every batch beside unlabelled rows. "
                'Use "group_by_length", which saves padding too.'
            )
        lengths = None
        if strategy == "group_by_length":
            name = args.length_column_name
            columns = rows.read_columns(self.dataset, [name, "input_ids"])
            if not columns:
                raise InputError(f"group_by_length needs the column `input_ids` or `{name}`. Add one.")
            lengths = np.asarray(columns[name] if name in columns else pc.list_value_length(columns["input_ids"]))
        seed = args.seed if args.data_seed is None else args.data_seed
        update = args.train_batch_size * args.gradient_accumulation_steps
        return rows.MixedSampler(self.labelled, share, seed, epoch, lengths, update)

    def _check_labels(self, names: Iterable[str], args: AudienceTrainingArguments, *, has_column: bool) -> None:
        """A classifier may be tuned without labels, but not because they lie in a column of another name."""
        for name in () if has_column else names:
            if name in (args.label_names or ()) or re.fullmatch(OTHER_LABEL_NAMES, name, re.IGNORECASE):
                raise InputError(
                    f"The training rows have no `labels` column. If {name!r} holds the labels, rename it to `labels`. "
                    "To tune the encoder without labels, remove it."
                )
        classes = np.unique(self.labels[self.labelled])
        if not (len(classes) or self.is_label_free):
            raise InputError(
                "No training row has a label." if has_column else "The training rows have no `labels` column."
            )
        if self.task.kind == SINGLE_LABEL and len(classes) == 1:
            raise InputError(
                f"Every labelled training row has the class {classes[0]}, and one class is nothing to learn. "
                "Number the classes from 0: a negative label marks an unlabelled row."
            )

    def _read_pseudo_labels(self) -> np.ndarray | None:
        column = as_list(self.columns.get("teacher_probs", []))
        given = {number: row for number, row in enumerate(column) if not is_missing(row) and len(row)}
        if not given:
            return None
        outputs = self.task.outputs
        if any(len(row) != outputs for row in given.values()):
            raise InputError(f"`teacher_probs` needs one probability for each of the model's {outputs} classes.")
        values = np.array(list(given.values()), np.float64)
        if not np.isfinite(values).all() or (self.task.kind != REGRESSION and (values < 0).any()):
            raise InputError("`teacher_probs` holds negative numbers or NaN. Give probabilities, not logits.")
        pseudo_labels = np.full((len(column), outputs), np.nan)
        pseudo_labels[list(given)] = values
        return without_blanks(pseudo_labels, self.labels, self.task)

    def _check_without_audiences(self, names: Iterable[str], args: AudienceTrainingArguments) -> None:
        """Refuse rows that were surely meant to have audiences. Unlabelled ones without any are for self-training."""
        found = f"The training rows have only the columns {list(names)}, and there is no `shares=`."
        has_other_use = self.pseudo_labels is not None or (args.teacher_weight != 0 and not self.labelled.all())
        asks_for_users = args.article_user_weight or args.user_user_weight or args.freeze_user_encoder is False
        if wants_cosine_losses(args) and (asks_for_users or not has_other_use):
            raise InputError(
                f"{found} Pass the share log, or add a list to each row as `audience_ids` or `audience_texts`. "
                f"{WITHOUT_USERS}"
            )
        if args.control != "none" or args.user_source != "auto":
            raise InputError(f"{found} So `control` and `user_source` have no audiences to act on. Pass the share log.")
        for name in names:
            meant = difflib.get_close_matches(name, NOT_FOR_THE_MODEL, n=1, cutoff=0.9)
            if meant and name not in NOT_FOR_THE_MODEL and not self.labelled.all():
                raise InputError(f"The training rows have a column {name!r}, which nothing reads. Call it {meant[0]}.")


def _check_class_names(dataset: RowSource, model: nn.Module) -> None:
    """`class_encode_column` numbers the classes alphabetically, whatever order the model has them in.

    It is no error, since `map` can renumber the rows and leave their names as they were.
    """
    features = getattr(dataset, "features", None)
    if not isinstance(features, Features):
        return
    of_model = [name.lower() for name in class_names(model)]
    for column in features.keys() & LABEL_COLUMNS:
        of_rows = [name.lower() for name in getattr(features[column], "names", [])]
        if of_rows != of_model and set(of_rows) == set(of_model):
            logger.warning(
                "Caution: the data set numbers its classes as %s, and the model as %s. Unless you have renumbered the "
                "rows since, each class will be learned under another's name. Number them by `model.config.label2id`.",
                of_rows,
                of_model,
            )


def _read_ahead(dataset: RowSource, args: AudienceTrainingArguments, *, has_shares: bool) -> RowSource:
    """A stream as far as training will draw it. The start is enough if it shows that no row needs a target."""
    start = rows.in_fixed_order(dataset)
    if start is dataset or len(start) < rows.STREAM_SAMPLE:
        return start
    if hasattr(dataset, "__len__"):
        return list(dataset)
    columns = rows.read_columns(start, [*LABEL_COLUMNS, *NOT_FOR_THE_MODEL])
    given = rows.labels_in(columns)
    labels = Task.infer(given).read(given)
    if not has_shares and len(columns) == 1 and is_labelled(labels).all() and can_learn(labels):
        return start
    update = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return rows.in_fixed_order(dataset, max(args.max_steps * update, len(start)))


def _id_as_text(value: object, column: str) -> str:
    if isinstance(value, float) and abs(value) < LARGEST_EXACT_FLOAT and value.is_integer():
        value = int(value)
    found = members([value], f"`{column}`")
    return found[0].strip() if found else ""
