"""The loss of one batch (equation 10 of the audience paper, with a term for pseudo-labels).

    loss = prediction_weight   × the mean loss on labels
         + teacher_weight      × the mean loss on pseudo-labels
         + article_user_weight × the mean cosine distance from an article to its users
         + user_user_weight    × the mean cosine distance between an article's users

The last term appears here only if a user encoder is trained. Fixed users were pulled together before training, in
`user_vectors.pull_together`, and each audience has become one vector. Every mean is over the whole update.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from audience_reg import losses
from audience_reg.errors import InputError
from audience_reg.models.pooling import run_and_pool
from audience_reg.training.collator import AUDIENCE_VECTOR
from audience_reg.training.label_losses import (
    Batch,
    Counts,
    LabelLoss,
    Output,
    count_targets,
    logits_of,
    task_loss,
)
from audience_reg.training.plan import LossWeights
from audience_reg.training.targets.projection import Projection, random_projection
from audience_reg.training.term_log import TermLog

AudienceLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # with the signature of `losses.article_user_loss`


class CosineTerms(NamedTuple):
    """The cosine losses of B articles. With fixed users there is only the first."""

    article_user: Tensor  # (B,)
    user_user: Tensor | None = None  # (B,)
    audiences: losses.AudienceSums | None = None  # from which the users' spread is logged


class Forward(Protocol):
    """Runs the model as `Trainer` has wrapped it. Gives its output, and the cosine losses if the batch has users."""

    def __call__(self, wrapped: nn.Module, inputs: dict[str, Any]) -> tuple[Output, CosineTerms | None]: ...


class FixedUsersForward:
    """The `Forward` for fixed users: each article is pulled towards the vector that its row brings."""

    def __init__(
        self, model: nn.Module, pooling: str | None, projection: Projection | None, loss: AudienceLoss
    ) -> None:
        self._model = model
        self._pooling = pooling
        self._projection = projection
        self._loss = loss
        self._on_device: tuple[Tensor, Tensor] | None = None

    def __call__(self, wrapped: nn.Module, inputs: dict[str, Any]) -> tuple[Output, CosineTerms | None]:
        targets = inputs.pop(AUDIENCE_VECTOR, None)
        if targets is None:
            return wrapped(**inputs), None
        output, articles = run_and_pool(self._model, inputs, self._pooling, through=wrapped)
        return output, CosineTerms(self._article_user_loss(articles, targets.to(articles.device)))

    def _article_user_loss(self, articles: Tensor, targets: Tensor) -> Tensor:
        """(B, width) and (B, D) -> (B,)."""
        if self._on_device is None:
            projection = self._projection or random_projection(articles.shape[1], targets.shape[1])
            matrix = torch.tensor(projection.matrix, device=articles.device)
            self._on_device = matrix, torch.tensor(projection.offset, device=articles.device)
        matrix, offset = self._on_device
        with torch.autocast(articles.device.type, enabled=False):
            projected = torch.addmm(offset, articles.float(), matrix)
        targets = targets[:, : len(offset)]
        # A last coordinate of 1 bounds the gradient of a short vector, which would otherwise drown out the labels'.
        projected = pad(projected, (0, 1), value=1.0)
        users = pad(targets, (0, 1))[:, None]  # each audience counts as one user
        return per_article(self._loss, projected, users, targets.any(1, keepdim=True))


def per_article(loss: AudienceLoss, articles: Tensor, users: Tensor, mask: Tensor) -> Tensor:
    """(B,): an article–user loss, which may be the caller's own."""
    values = loss(articles, users, mask)
    if not isinstance(values, Tensor) or values.shape != articles.shape[:1]:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"`audience_loss` gave {found} for {len(articles)} articles. Return a tensor with one loss for each, as "
            "`losses.article_user_loss` does: the trainer takes the mean over the whole update."
        )
    return values


class Objective:
    """Adds up the weighted terms, and keeps their running means in `terms`."""

    def __init__(self, weights: LossWeights, label_loss: LabelLoss, forward: Forward, terms: TermLog) -> None:
        self.weights = weights
        self.label_loss = label_loss
        self.forward = forward
        self.terms = terms

    def __call__(self, wrapped: nn.Module, batch: Batch, counts: Tensor, processes: int) -> tuple[Tensor, Output]:
        """This batch's part of the update's loss, and the model's output.

        Args:
            wrapped: The model as `Trainer` calls it.
            batch: From the collator.
            counts: The `count_targets` of the whole update, on all processes.
            processes: How many processes average their gradients.
        """
        output, cosine = self.forward(wrapped, self.label_loss.model_inputs(batch))
        here = Counts(*count_targets(batch))
        pseudo_labels = batch.get("teacher_probs")

        on_labels = self.label_loss(output, batch.get("labels"), Counts(*counts).labels)
        device = on_labels.device
        divisors = Counts(*(counts.to(device).clamp(min=1) / processes))
        self.terms.add("prediction_loss", on_labels, here.labels)
        loss = self.weights.prediction_weight * on_labels / divisors.labels

        if pseudo_labels is not None:
            on_pseudo_labels = task_loss(self.label_loss.task, logits_of(output), pseudo_labels).to(device)
            self.terms.add("teacher_loss", on_pseudo_labels, here.pseudo_labels)
            loss = loss + self.weights.teacher_weight * on_pseudo_labels / divisors.pseudo_labels

        if cosine is not None:
            to_users = cosine.article_user.sum().to(device)
            self.terms.add("article_user_loss", to_users, here.articles)
            loss = loss + self.weights.article_user_weight * to_users / divisors.articles

        if cosine is not None and cosine.user_user is not None and cosine.audiences is not None:
            among_users = cosine.user_user.sum().to(device)
            self.terms.add("user_user_loss", among_users, here.articles)
            self.terms.add_users(cosine.audiences.total.detach(), cosine.audiences.size)
            loss = loss + self.weights.user_user_weight * among_users / divisors.articles
        return loss, output
