"""Running means of the loss terms and of the users' spread, kept on the device until they are logged."""

import logging

import torch
from accelerate import Accelerator
from torch import Tensor

from audience_reg.losses import distance_between_audiences

logger = logging.getLogger(__name__)

COLLAPSED = 0.01
NAMES = ("prediction_loss", "article_user_loss", "user_user_loss", "teacher_loss", "user_spread")


class TermLog:
    """`known` holds the terms that were settled before training."""

    def __init__(self, known: dict[str, float] | None = None) -> None:
        self._known = known or {}
        self.latest = dict(known or {})
        self._sums: dict[str, Tensor] = {}
        self._previous: tuple[Tensor, Tensor] | None = None
        self._warned = False

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        entry = torch.stack([total.detach().float(), count.float().to(total.device)])
        self._sums[name] = self._sums[name] + entry if name in self._sums else entry

    def add_users(self, total: Tensor, size: Tensor) -> None:
        """Audiences are compared within a batch, since the encoder moves; a batch of one, with the batch before."""
        previous = self._previous
        self._previous = (total, size)
        if len(total) == 1 and previous is not None:
            total = torch.cat([previous[0], total])
            size = torch.cat([previous[1], size])
        self.add("user_spread", *distance_between_audiences(total, size))

    def take(self, accelerator: Accelerator) -> dict[str, float]:
        """The means over all processes since the last call. Every process must call it."""
        nothing = torch.zeros(2, device=accelerator.device)
        own = torch.stack([self._sums.pop(name, nothing).to(nothing) for name in NAMES])
        sums = accelerator.reduce(own, "sum").tolist()
        means = {name: total / count for name, (total, count) in zip(NAMES, sums, strict=True) if count}
        if means.get("user_spread", 1) < COLLAPSED and not self._warned and accelerator.is_main_process:
            self._warned = True
            logger.warning(
                "User vectors have collapsed: users of different articles are only %.4f apart in cosine distance, so "
                "the audience losses are near 0 and teach nothing. Leave freeze_user_encoder unset: fixed user "
                "vectors cannot collapse.",
                means["user_spread"],
            )
        self.latest |= means
        return self._known | means
