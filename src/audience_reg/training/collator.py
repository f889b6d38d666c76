"""From rows to batches: what the trainer's loaders do around any collator, and the collator for one's own loop."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import Sampler
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, Trainer, default_data_collator

from audience_reg.data.audiences import parse_audiences
from audience_reg.data.labels import SINGLE_LABEL, UNLABELLED, Task, is_labelled
from audience_reg.data.values import is_missing, to_python
from audience_reg.errors import InputError
from audience_reg.models.last_layer import TargetScale
from audience_reg.models.pooling import without_adapter
from audience_reg.models.token_columns import tokenize
from audience_reg.training.arguments import WRITERS
from audience_reg.training.options import AUTOMATIC
from audience_reg.training.plan import Plan
from audience_reg.training.rows import (
    AUDIENCE_COLUMNS,
    HAS_LABEL,
    ID_COLUMNS,
    LABEL_COLUMNS,
    NOT_FOR_THE_MODEL,
    ROW_NUMBER,
    Batch,
    Collate,
    Row,
    RowSource,
    as_dataset,
    has_label,
    is_stream,
    labels_of,
    numbered,
)
from audience_reg.training.targets.encoders import pad_in_groups
from audience_reg.training.targets.users import NEEDS_IDS, UserSource, UserTable, as_users
from audience_reg.training.training_set import TrainingSet

MakeSampler: TypeAlias = Callable[[RowSource], Sampler]
Loading: TypeAlias = tuple[RowSource, Collate, MakeSampler, int]  # what a loader is made of; the last is its workers

FROM_TRAINER = "from_trainer"  # a column that marks the trainer's rows: it has read their labels and audiences itself


class Batcher:
    """Makes a batch of rows as the caller has them: it drops columns, reads the labels and calls the collator.

    It keeps what `remove_unused_columns` would. Padding takes no strings, and only our collator takes audiences.
    """

    scale: TargetScale | None = None  # standardises a regression's labels

    def __init__(self, trainer: Trainer, task: Task) -> None:
        model = without_adapter(trainer.accelerator.unwrap_model(trainer.model))
        self.task = task
        self._collate = collate = trainer.data_collator
        self._keeps_unread = not trainer.args.remove_unused_columns
        self._read = {*inspect.signature(model.forward).parameters, *LABEL_COLUMNS, *trainer.label_names}
        self._dropped = {*NOT_FOR_THE_MODEL, ROW_NUMBER}
        if collate is default_data_collator or type(collate) is DataCollatorWithPadding:
            self._dropped |= {*ID_COLUMNS, "text"} - self._read
        self._mark = {FROM_TRAINER: True} if isinstance(collate, AudienceCollator) else {}

    def passes(self, name: str) -> bool:
        return name not in self._dropped and (self._keeps_unread or name in self._read)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        articles = [{name: row[name] for name in row if self.passes(name)} | self._mark for row in rows]
        name = next((name for name in LABEL_COLUMNS if any(name in row for row in articles)), None)
        if name:  # bring the labels into one form, under this name alone
            given = [row.get(name) for row in articles]
            labels = self.task.read(given)
            if self.scale:
                labels = self.scale.standardise(labels)
            if self.task.kind != SINGLE_LABEL:
                labels = labels.astype(np.float32)
            as_tensors = any(map(torch.is_tensor, given))  # the caller's collator may count on it
            for row, label in zip(articles, torch.as_tensor(labels) if as_tensors else labels.tolist(), strict=True):
                for other in LABEL_COLUMNS:
                    row.pop(other, None)
                row[name] = label
        return dict(self._collate(articles))


class TrainingBatcher(Batcher):
    """Its batches also have what the loss needs to look up their targets and to count them."""

    def __init__(self, trainer: Trainer, training_set: TrainingSet, scale: TargetScale | None) -> None:
        super().__init__(trainer, training_set.task)
        self.scale = scale
        self._hidden_labels = training_set.labels if training_set.hides_labels else None
        if self._mark and type(self._collate) is not AudienceCollator:  # a subclass may want the audiences
            self._read.update(AUDIENCE_COLUMNS)
            self._dropped -= self._read
        if training_set.is_label_free:
            self._dropped.update(LABEL_COLUMNS)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        if self._hidden_labels is not None:
            rows = [{**row, "labels": self._hidden_labels[row[ROW_NUMBER]]} for row in rows]
        batch = super().__call__(rows)
        batch[ROW_NUMBER] = np.array([row[ROW_NUMBER] for row in rows])
        batch[HAS_LABEL] = has_label(batch["labels"]) if "labels" in batch else np.zeros(len(rows), bool)
        return batch


def for_training(
    trainer: Trainer, training_set: TrainingSet, plan: Plan, scale: TargetScale | None, stock: MakeSampler
) -> Loading:
    """Rows that no loss reads are left out, and labels are kept in every batch, unless the caller picks the rows."""
    args = trainer.args
    batcher = TrainingBatcher(trainer, training_set, scale)
    has_own_sampler = type(trainer)._get_train_sampler is not Trainer._get_train_sampler
    is_read = training_set.labelled | plan.uses_unlabelled_rows | has_own_sampler
    dataset = numbered(training_set.given, batcher.passes, np.flatnonzero(is_read), training_set.dataset)

    def sampler(chosen: RowSource) -> Sampler:
        if not is_read.all():
            return stock(chosen)
        is_mixed = 0 < training_set.labelled.mean() < 1
        if not is_mixed or has_own_sampler or args.train_sampling_strategy == "sequential":
            return stock(training_set.dataset)  # the caller's may have a `length` column
        return training_set.mixed_sampler(
            args, plan.choices["min_labelled_share"], lambda: int(trainer.state.epoch or 0)
        )

    workers = args.dataloader_num_workers
    if is_stream(dataset) and plan.uses_unlabelled_rows:
        workers = min(workers, 1)  # more would draw other rows than those that have targets
    return dataset, batcher, sampler, workers


def for_evaluation(
    trainer: Trainer, dataset: RowSource, task_of: Callable[[Any], Task], stock: MakeSampler, only_labelled: bool
) -> Loading:
    dataset = as_dataset(dataset)
    labels = labels_of(dataset)
    batcher = Batcher(trainer, task_of(labels))
    labelled = np.flatnonzero(is_labelled(batcher.task.read(labels)))
    dataset = numbered(dataset, batcher.passes, labelled if only_labelled and len(labelled) else None)
    return dataset, batcher, stock, trainer.args.dataloader_num_workers


class AudienceCollator:
    """Collate articles with their audiences, for a training loop of your own. `AudienceTrainer` needs none.

    A batch holds the classifier's inputs and, if the rows have audiences, `batch["audience"]`:

    - `groups`: a list of `input_ids` and `attention_mask`, with each distinct user once, grouped by length;
    - `index`: (B, S), each user's row in the concatenated outputs of those groups;
    - `mask`: (B, S), true where there is a user.

    Args:
        tokenizer: The classifier's. It tokenizes users too, unless `user_tokenizer` is given.
        users: For rows with `audience_ids`: a table with `id`, and `text` or `description`.
        user_tokenizer: The user encoder's tokenizer.
        audience_size: The first so many users with text are kept: 10 by default, and all with None.
        max_user_length: Tokens kept of each user; by default the tokenizer's limit, or 512.
        article_collator: Replaces the padding of articles.
        call_cost: How many padding tokens it is worth to save one call of the user encoder.

    Example:
        >>> batch = AudienceCollator(tokenizer, corpus.users)(rows)
        >>> audience = batch.pop("audience")
        >>> encoded = torch.cat([user_encoder(**group).pooler_output for group in audience["groups"]])
        >>> users = encoded[audience["index"]]  # (B, S, D), for `losses.article_user_loss`
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        users: UserSource | None = None,
        *,
        user_tokenizer: PreTrainedTokenizerBase | None = None,
        audience_size: int | None = AUTOMATIC,
        max_user_length: int | None = None,
        article_collator: Collate | None = None,
        call_cost: int = 64,
    ) -> None:
        self.tokenizer = tokenizer
        self.users: Any = None if users is None else as_users(users)
        if not isinstance(self.users, UserTable | None):
            raise InputError("AudienceCollator tokenizes users' text. Give a graph encoder to AudienceTrainer instead.")
        self.user_tokenizer = user_tokenizer
        self.audience_size = WRITERS if audience_size == AUTOMATIC else audience_size
        self.max_user_length = max_user_length
        self.article_collator = article_collator or self._pad
        self.call_cost = call_cost
        self.chosen_settings: dict[str, int | None] = {}  # the arguments that a trainer takes over
        if max_user_length:
            self.chosen_settings["max_user_length"] = max_user_length
        if audience_size != AUTOMATIC:
            self.chosen_settings["audience_size"] = audience_size

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        articles = [{name: row[name] for name in row if name not in (*NOT_FOR_THE_MODEL, FROM_TRAINER)} for row in rows]
        if FROM_TRAINER in rows[0]:
            return dict(self.article_collator(articles))
        for name in LABEL_COLUMNS:
            if name in articles[0] and any(_is_unlabelled(row[name]) for row in articles):
                for row in articles:  # one missing label turns a formatted batch's others into floats
                    row[name] = UNLABELLED if _is_unlabelled(row[name]) else int(row[name])
        batch = dict(self.article_collator(articles))
        if any(row.keys() & AUDIENCE_COLUMNS for row in rows):
            batch["audience"] = self._audience(rows)
        return batch

    def _pad(self, rows: Sequence[Row]) -> Batch:
        numeric = [{name: value for name, value in row.items() if not isinstance(value, str)} for row in rows]
        return DataCollatorWithPadding(self.tokenizer)(numeric)

    def _audience(self, rows: Sequence[Row]) -> dict[str, Any]:
        column = "audience_ids" if self.users else "audience_texts"
        if not any(column in row for row in rows):
            raise InputError(NEEDS_IDS if self.users else "The rows have `audience_ids`, so pass `users=`: a table.")
        audiences = parse_audiences([row.get(column) for row in rows], f"`{column}`", texts=not self.users)
        if self.users:
            audiences = self.users.writers(audiences)
        users, index, mask = audiences.first(self.audience_size).padded()

        tokenizer = self.user_tokenizer or self.tokenizer
        max_length = self.max_user_length or min(tokenizer.model_max_length, 512)
        tokens = tokenize(tokenizer, audiences.texts.take(users).to_pylist(), max_length)  # type: ignore[union-attr]
        groups, places = pad_in_groups(tokens, tokenizer.pad_token_id or 0, self.call_cost)
        index[mask] = places[index[mask]]
        return {"groups": groups, "index": torch.from_numpy(index), "mask": torch.from_numpy(mask)}


def _is_unlabelled(label: Any) -> bool:
    label = to_python(label)
    return is_missing(label) or (isinstance(label, int) and label < 0)
