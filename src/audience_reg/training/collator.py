"""Rows to batches: articles padded as usual, and each distinct user of the batch tokenized and padded once."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorWithPadding, default_data_collator

from audience_reg.errors import InputError
from audience_reg.training.batching import pad_in_groups
from audience_reg.training.users import AUDIENCE_COLUMNS, UserTable, UserVectors, as_users, require_column

UNLABELLED = -100
LABEL_COLUMNS = ("labels", "label")
NOT_FOR_THE_MODEL = (*AUDIENCE_COLUMNS, "audience_sums", "teacher_probs")

Rows = Sequence[Mapping[str, Any]]
Collate = Callable[[Any], Mapping[str, Any]]


def is_unlabelled(label: Any) -> bool:
    """None, NaN, or a negative integer: `datasets` writes -1 and torch -100."""
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    return label is None or (isinstance(label, int) and label < 0) or (isinstance(label, float) and math.isnan(label))


class ArticleCollator:
    """Hands the articles, and no users, to another collator; then adds the teacher's targets."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, rows: Rows) -> dict[str, Any]:
        articles = [{key: value for key, value in row.items() if key not in NOT_FOR_THE_MODEL} for row in rows]
        for name in LABEL_COLUMNS:
            if name in articles[0] and any(is_unlabelled(row[name]) for row in articles):
                for row in articles:  # one missing label turns a formatted batch's others into floats
                    row[name] = UNLABELLED if is_unlabelled(row[name]) else int(row[name])
        batch = dict(self.collate(articles))
        targets = [row.get("teacher_probs") for row in rows]
        width = max((len(target) for target in targets if target is not None), default=0)
        if width:
            filled = [np.zeros(width) if target is None or not len(target) else target for target in targets]
            batch["teacher_probs"] = torch.from_numpy(np.stack(filled).astype(np.float32))
        return batch


class AudienceCollator:
    """Collate articles with their audiences. `AudienceTrainer` makes one; use it directly in your own loop.

    A batch holds the classifier's inputs and, if the rows have audiences, `batch["audience"]`:

    - `groups`: a list of `input_ids` and `attention_mask`, with each distinct user once, grouped by length;
    - `index`: (B, S), each user's row in the concatenated outputs of those groups;
    - `mask`: (B, S), true where there is a user.

    Args:
        tokenizer: The classifier's. It tokenizes users too, unless `user_tokenizer` is given.
        users: For rows with `audience_ids`: a table with `id`, and `text` or `description`.
        audience_size: The first so many users with text are kept; None keeps all.
        max_user_length: Tokens kept of each user; by default the tokenizer's limit, or 512.
        article_collator: Replaces the padding of articles.
        call_cost: How many padding tokens it is worth to save one call of the user encoder.
    """

    def __init__(
        self,
        tokenizer: Any,
        users: Any = None,
        *,
        user_tokenizer: Any = None,
        audience_size: int | None = 10,
        max_user_length: int | None = None,
        article_collator: Collate | None = None,
        call_cost: int = 64,
    ) -> None:
        self.tokenizer = tokenizer
        self.user_tokenizer = tokenizer if user_tokenizer is None else user_tokenizer
        self.audience_size = audience_size
        self.max_user_length = max_user_length or min(getattr(self.user_tokenizer, "model_max_length", 512), 512)
        self.call_cost = call_cost
        # A trainer that is given this collator takes over what was set here.
        self.chosen_settings: dict[str, int | None] = {} if audience_size == 10 else {"audience_size": audience_size}
        if max_user_length:
            self.chosen_settings["max_user_length"] = max_user_length
        self.articles = ArticleCollator(article_collator or self._pad)
        source = as_users(users)
        if isinstance(source, UserVectors):
            raise InputError("AudienceCollator tokenizes users' text. Give a graph encoder to AudienceTrainer instead.")
        if isinstance(source, UserTable):
            source = source.tokenized(self.user_tokenizer, self.max_user_length)
        self.users = source

    def _pad(self, rows: Rows) -> Mapping[str, Any]:
        numeric = [{key: value for key, value in row.items() if not isinstance(value, str)} for row in rows]
        return (default_data_collator if self.tokenizer is None else DataCollatorWithPadding(self.tokenizer))(numeric)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = self.articles(rows)
        columns = {column for row in rows for column in AUDIENCE_COLUMNS if column in row}
        if columns:
            require_column(self.users, columns)
            batch["audience"] = self._audience([row.get(self.users.column) for row in rows])
        return batch

    def _audience(self, audiences: list[Any]) -> dict[str, Any]:
        chosen = self.users.choose(audiences, self.audience_size)
        members = list(chain.from_iterable(chosen))
        numbers = {key: number for number, key in enumerate(dict.fromkeys(members))}
        tokens = self.users.tokens(list(numbers), self.user_tokenizer, self.max_user_length)
        groups, places = pad_in_groups(tokens, self.user_tokenizer.pad_token_id or 0, self.call_cost)
        sizes = np.array([len(audience) for audience in chosen])
        mask = np.arange(sizes.max()) < sizes[:, None]
        index = np.zeros(mask.shape, dtype=np.int64)
        index[mask] = places[[numbers[key] for key in members]]
        return {"groups": groups, "index": torch.from_numpy(index), "mask": torch.from_numpy(mask)}
