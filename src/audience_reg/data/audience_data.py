"""All that is known of the users behind a list of articles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from audience_reg.data.audiences import Audiences, apply_control

# The kinds of knowledge, beside those of users' text, which go by their own names.
USER_IDS = "audience"
USER_VECTORS = "user_vectors"


class Encoder(Protocol):
    """Anything that gives each string a vector: a `UserGraphEncoder` for ids, a sentence encoder for texts."""

    def encode(self, keys: list[str], /) -> Any: ...


@dataclass(frozen=True)
class AudienceData:
    """The one form in which the teacher, the cosine losses and a trained user encoder read audiences.

    Attributes:
        ids: Who shared each article.
        texts: Each kind of users' text, by name. A user who has no such text takes no place there.
        encoder: Gives the users in `ids` their vectors. A row of -1 stands for a user whom it does not know.
    """

    ids: Audiences | None = None
    texts: Mapping[str, Audiences] = field(default_factory=dict)
    encoder: Encoder | None = None

    def __bool__(self) -> bool:
        """Whether any article has an audience."""
        return any(len(audiences.indices) for audiences in self.parts)

    @property
    def parts(self) -> list[Audiences]:
        return list(self.texts.values()) if self.ids is None else [self.ids, *self.texts.values()]

    @property
    def kinds(self) -> list[str]:
        """The kinds of knowledge that it has."""
        kinds = [] if self.ids is None else [USER_IDS]
        kinds += self.texts
        if self.encoder is not None:
            kinds.append(USER_VECTORS)
        return kinds

    def only(self, kind: str) -> "AudienceData":
        """With one kind of knowledge. Users' vectors keep the ids, without which nobody could look them up."""
        if kind in self.texts:
            return AudienceData(texts={kind: self.texts[kind]})
        return AudienceData(self.ids, encoder=self.encoder if kind == USER_VECTORS else None)

    def map(self, change: Callable[[Audiences], Audiences]) -> "AudienceData":
        """With `change` applied to the ids and to each kind of text."""
        ids = None if self.ids is None else change(self.ids)
        return replace(self, ids=ids, texts={kind: change(writers) for kind, writers in self.texts.items()})

    def with_control(self, control: str, seed: int) -> "AudienceData":
        """With the link between articles and audiences broken, as `apply_control` does it."""
        return self.map(lambda audiences: apply_control(audiences, control, seed))

    def describe(self) -> str:
        """Its size in words. It names no user."""
        parts = []
        if self.ids is not None:
            shared = np.count_nonzero(self.ids.sizes)
            parts.append(f"{len(self.ids.indices):,} shares of {shared:,} articles by {len(self.ids.user_ids):,} users")
        parts += [f"{len(writers.user_ids):,} users' texts ({kind})" for kind, writers in self.texts.items()]
        if self.encoder is not None:
            parts.append("users' vectors")
        return ", ".join(parts) or "no audiences"
