"""Rows to batches: articles padded as usual, and each distinct user of the batch tokenized and padded once."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, default_data_collator

from audience_reg.data.labels import UNLABELLED
from audience_reg.data.values import is_missing, to_python
from audience_reg.errors import InputError
from audience_reg.training.arguments import WRITERS
from audience_reg.training.batching import pad_in_groups
from audience_reg.training.label_losses import LABEL_COLUMNS
from audience_reg.training.options import AUTOMATIC
from audience_reg.training.targets.users import (
    AUDIENCE_COLUMNS,
    Keys,
    Users,
    UserSource,
    UserTable,
    UserVectors,
    as_users,
    require_column,
)

AUDIENCE_VECTOR = "audience_target"  # where the trainer puts a row's fixed audience vector, or None
FIXED = "audience_is_fixed"  # true in rows whose users need no tokenizing
NOT_FOR_THE_MODEL = (*AUDIENCE_COLUMNS, AUDIENCE_VECTOR, FIXED, "audience_sums", "teacher_probs")

Row = Mapping[str, Any]
Rows = Sequence[Row]
Collate = Callable[[Rows], Mapping[str, Any]]


def _is_unlabelled(label: Any) -> bool:
    label = to_python(label)
    return is_missing(label) or (isinstance(label, int) and label < 0)


class ArticleCollator:
    """Hands the articles, and no users, to another collator; then adds the pseudo-labels and audience vectors."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, rows: Rows) -> dict[str, Any]:
        articles = [{key: value for key, value in row.items() if key not in NOT_FOR_THE_MODEL} for row in rows]
        for name in LABEL_COLUMNS:
            # The trainer has read its rows' labels already. In a loop of your own, they are class numbers.
            if (
                name in articles[0]
                and AUDIENCE_VECTOR not in rows[0]
                and any(_is_unlabelled(row[name]) for row in articles)
            ):
                for row in articles:  # one missing label turns a formatted batch's others into floats
                    row[name] = UNLABELLED if _is_unlabelled(row[name]) else int(row[name])
        return {**self.collate(articles), **batch_targets(rows)}


class WithTargets:
    """Adds the same targets to the batches of a collator that does not, such as a subclass that goes its own way."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = dict(self.collate(rows))
        return batch if AUDIENCE_VECTOR in batch or "teacher_probs" in batch else batch | batch_targets(rows)


def batch_targets(rows: Rows) -> dict[str, torch.Tensor]:
    """The rows' pseudo-labels and audience vectors, where any row has one."""
    is_from_trainer = AUDIENCE_VECTOR in rows[0]  # in a loop of your own, a row without a pseudo-label gets zeros
    blanks = {"teacher_probs": np.nan if is_from_trainer else 0.0, AUDIENCE_VECTOR: 0.0}
    batch = {}
    for name, blank in blanks.items():
        given = {place: row[name] for place, row in enumerate(rows) if not is_missing(row.get(name)) and len(row[name])}
        if given:
            stacked = np.full((len(rows), max(map(len, given.values()))), blank, np.float32)
            stacked[list(given)] = np.stack(list(given.values()))
            batch[name] = torch.from_numpy(stacked)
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
        # A trainer that is given this collator takes over what was set here.
        self.chosen_settings: dict[str, int | None] = {"max_user_length": max_user_length} if max_user_length else {}
        if audience_size != AUTOMATIC:
            self.chosen_settings["audience_size"] = audience_size
        self.articles = ArticleCollator(article_collator or self._pad)
        self.users: Any = as_users(users)
        if isinstance(self.users, UserVectors):
            raise InputError("AudienceCollator tokenizes users' text. Give a graph encoder to AudienceTrainer instead.")
        self.read_users(self.users, user_tokenizer or tokenizer, audience_size, max_user_length, call_cost)

    def read_users(
        self, users: Users, tokenizer: PreTrainedTokenizerBase, size: int | None, max_length: int | None, call_cost: int
    ) -> None:
        """Say how users are to be read, as the trainer does once it has a user encoder."""
        self.user_tokenizer = tokenizer
        self.call_cost = call_cost
        self.audience_size = WRITERS if size == AUTOMATIC else size
        self.max_user_length = max_length or min(getattr(tokenizer, "model_max_length", 512), 512)
        self.users = users.tokenized(tokenizer, self.max_user_length) if isinstance(users, UserTable) else users

    def _pad(self, rows: Rows) -> Mapping[str, Any]:
        numeric = [{key: value for key, value in row.items() if not isinstance(value, str)} for row in rows]
        if self.tokenizer is None:
            return default_data_collator(numeric)
        return DataCollatorWithPadding(self.tokenizer)(numeric)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = self.articles(rows)
        columns = {column for row in rows for column in AUDIENCE_COLUMNS if column in row}
        if columns and not rows[0].get(FIXED):
            require_column(self.users, columns)
            batch["audience"] = self._audience([row.get(self.users.column) for row in rows])
        return batch

    def _audience(self, audiences: list[Any]) -> dict[str, Any]:
        keys, index, mask = index_users(self.users.choose(audiences, self.audience_size))
        tokens = self.users.tokens(keys, self.user_tokenizer, self.max_user_length)
        groups, places = pad_in_groups(tokens, self.user_tokenizer.pad_token_id or 0, self.call_cost)
        index[mask] = places[index[mask]]
        return {"groups": groups, "index": torch.from_numpy(index), "mask": torch.from_numpy(mask)}


def index_users(audiences: list[Keys]) -> tuple[Keys, np.ndarray, np.ndarray]:
    """The distinct users of B audiences; (B, S) places among them; and the (B, S) mask of the places that count."""
    members = list(chain.from_iterable(audiences))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(members))}
    sizes = np.array([len(audience) for audience in audiences])
    mask = np.arange(sizes.max()) < sizes[:, None]
    index = np.zeros(mask.shape, dtype=np.int64)
    index[mask] = [numbers[key] for key in members]
    return list(numbers), index, mask
