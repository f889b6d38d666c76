"""Rows to batches: articles padded as usual, and each distinct user of the batch tokenized and padded once."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, default_data_collator

from audience_reg.data.audiences import parse_audiences
from audience_reg.data.labels import UNLABELLED
from audience_reg.data.values import is_missing, to_python
from audience_reg.errors import InputError
from audience_reg.training.arguments import WRITERS
from audience_reg.training.options import AUTOMATIC
from audience_reg.training.rows import LABEL_COLUMNS, NOT_FOR_THE_MODEL, Batch, Collate, Row
from audience_reg.training.targets.encoders import pad_in_groups, tokenize
from audience_reg.training.targets.users import NEEDS_IDS, UserSource, UserTable, as_users

FROM_TRAINER = "from_trainer"  # a column that marks the trainer's rows: it has read their labels and audiences itself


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
        self.users: Any = None if users is None else as_users(users)
        if not isinstance(self.users, UserTable | None):
            raise InputError("AudienceCollator tokenizes users' text. Give a graph encoder to AudienceTrainer instead.")
        self.user_tokenizer = user_tokenizer
        self.audience_size = audience_size
        self.max_user_length = max_user_length
        self.article_collator = article_collator or self._pad
        self.call_cost = call_cost

    @property
    def chosen_settings(self) -> dict[str, int | None]:
        """The arguments that a trainer takes over from this collator."""
        settings: dict[str, int | None] = {"max_user_length": self.max_user_length} if self.max_user_length else {}
        return settings if self.audience_size == AUTOMATIC else settings | {"audience_size": self.audience_size}

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        articles = [{name: row[name] for name in row if name not in (*NOT_FOR_THE_MODEL, FROM_TRAINER)} for row in rows]
        if FROM_TRAINER in rows[0]:
            return dict(self.article_collator(articles))
        for name in LABEL_COLUMNS:
            if name in articles[0] and any(_is_unlabelled(row[name]) for row in articles):
                for row in articles:  # one missing label turns a formatted batch's others into floats
                    row[name] = UNLABELLED if _is_unlabelled(row[name]) else int(row[name])
        batch = dict(self.article_collator(articles))
        if any("audience_ids" in row or "audience_texts" in row for row in rows):
            batch["audience"] = self._audience(rows)
        return batch

    def _pad(self, rows: Sequence[Row]) -> Batch:
        numeric = [{name: value for name, value in row.items() if not isinstance(value, str)} for row in rows]
        if self.tokenizer is None:
            return default_data_collator(numeric)
        return DataCollatorWithPadding(self.tokenizer)(numeric)

    def _audience(self, rows: Sequence[Row]) -> dict[str, Any]:
        column = "audience_ids" if self.users else "audience_texts"
        if not any(column in row for row in rows):
            raise InputError(NEEDS_IDS if self.users else "The rows have `audience_ids`, so pass `users=`: a table.")
        audiences = parse_audiences([row.get(column) for row in rows], f"`{column}`", texts=not self.users)
        size = WRITERS if self.audience_size == AUTOMATIC else self.audience_size
        if self.users:
            audiences = self.users.writers(audiences)
        users, index, mask = audiences.first(size).padded()

        tokenizer = self.user_tokenizer or self.tokenizer
        max_length = self.max_user_length or min(tokenizer.model_max_length, 512)
        assert audiences.texts is not None
        tokens = tokenize(tokenizer, audiences.texts.take(users).to_pylist(), max_length)
        groups, places = pad_in_groups(tokens, tokenizer.pad_token_id or 0, self.call_cost)
        index[mask] = places[index[mask]]
        return {"groups": groups, "index": torch.from_numpy(index), "mask": torch.from_numpy(mask)}


def _is_unlabelled(label: Any) -> bool:
    label = to_python(label)
    return is_missing(label) or (isinstance(label, int) and label < 0)
