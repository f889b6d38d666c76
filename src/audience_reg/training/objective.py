"""The loss of one batch (equation 10 of the audience paper, with a term for pseudo-labels).

    loss = prediction_weight   × the mean loss on labels
         + teacher_weight      × the mean loss on pseudo-labels
         + article_user_weight × the mean cosine distance from an article to its users
         + user_user_weight    × the mean cosine distance between an article's users

The last term appears here only if a user encoder is trained. Fixed users were pulled together before training, in
`user_vectors.pull_together`, and each audience has become one vector. Every mean is over the whole update.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from audience_reg import losses
from audience_reg.training.collator import TARGET
from audience_reg.training.label_losses import Batch, CustomLoss, LabelLoss, Output, count_targets, logits_of, task_loss
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.term_log import TermLog
from audience_reg.training.weights import LossWeights


class CosineTerms(NamedTuple):
    """The cosine losses of B articles. With fixed users there is only the first."""

    article_user: Tensor  # (B,)
    user_user: Tensor | None = None  # (B,)
    audiences: losses.AudienceSums | None = None  # from which the users' spread is logged


class Forward(Protocol):
    """Runs the model as `Trainer` has wrapped it. Gives its output, and the cosine losses if the batch has users."""

    def __call__(self, wrapped: nn.Module, inputs: dict[str, Any]) -> tuple[Output, CosineTerms | None]: ...


def projection(width: int, size: int) -> Tensor:
    """(width, size): fixed orthonormal directions of the article vector, one for each of the users' dimensions.

    They depend on nothing but their shape, so there is no weight to wrap, shard or save. Where there is room, they
    leave out the direction (1, 1, …), which all vectors share after a ReLU.
    """
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(width, size, generator=generator, device="cpu", dtype=torch.float32)
    if width > size:
        directions -= directions.mean(0)
    return torch.linalg.qr(directions).Q


class FixedUsersForward:
    """The `Forward` for fixed users: each article is pulled towards the vector that its row brings."""

    def __init__(self, classifier: nn.Module, pooling: str | None) -> None:
        self._classifier = classifier
        self._pooling = pooling
        self._projection: Tensor | None = None

    def __call__(self, wrapped: nn.Module, inputs: dict[str, Any]) -> tuple[Output, CosineTerms | None]:
        targets = inputs.pop(TARGET, None)
        if targets is None:
            return wrapped(**inputs), None
        output, articles = classify_and_pool(self._classifier, inputs, self._pooling, through=wrapped)
        return output, CosineTerms(self._article_user_loss(articles, targets))

    def _article_user_loss(self, articles: Tensor, targets: Tensor) -> Tensor:
        """(B, width) and (B, D) -> (B,)."""
        width = articles.shape[1]
        targets = targets[:, :width].to(articles.device)  # the leading dimensions say the most
        if self._projection is None:
            self._projection = projection(width, targets.shape[1]).to(articles.device)
        with torch.autocast(articles.device.type, enabled=False):
            projected = articles.float() @ self._projection
        # A last coordinate of 1 bounds the gradient of a short vector, which would otherwise drown out the labels'.
        projected = pad(projected, (0, 1), value=1.0)
        users = pad(targets, (0, 1))[:, None]  # each audience counts as one user
        return losses.article_user_loss(projected, users, mask=targets.any(1, keepdim=True))


class Objective:
    """Adds up the weighted terms, and keeps their running means in `terms`."""

    def __init__(self, weights: LossWeights, label_loss: LabelLoss, forward: Forward, terms: TermLog) -> None:
        self.weights = weights
        self.label_loss = label_loss
        self.forward = forward
        self.terms = terms

    def __call__(
        self, wrapped: nn.Module, batch: Batch, counts: Tensor, processes: int, custom: CustomLoss | None
    ) -> tuple[Tensor, Output]:
        """This batch's part of the update's loss, and the model's output.

        Args:
            wrapped: The model as `Trainer` calls it.
            batch: From the collator.
            counts: The `count_targets` of the whole update, on all processes.
            processes: How many processes average their gradients.
            custom: The caller's own loss on labels.
        """
        articles_here, labels_here, pseudo_labels_here = count_targets(batch)
        inputs = dict(batch)
        pseudo_labels = inputs.pop("teacher_probs", None)
        cosine: CosineTerms | None = None

        def run(**model_inputs: Any) -> Output:
            nonlocal cosine
            output, cosine = self.forward(wrapped, model_inputs)
            return output

        on_labels, output = self.label_loss(run, inputs, counts[1], custom)
        device = on_labels.device
        articles, labels, judged = counts.to(device).clamp(min=1) / processes
        self.terms.add("prediction_loss", on_labels, labels_here)
        loss = self.weights.prediction_weight * on_labels / labels

        if pseudo_labels is not None:
            on_pseudo_labels = task_loss(self.label_loss.task, logits_of(output), pseudo_labels).to(device)
            self.terms.add("teacher_loss", on_pseudo_labels, pseudo_labels_here)
            loss = loss + self.weights.teacher_weight * on_pseudo_labels / judged

        if cosine is not None:
            to_users = cosine.article_user.sum().to(device)
            self.terms.add("article_user_loss", to_users, articles_here)
            loss = loss + self.weights.article_user_weight * to_users / articles

        if cosine is not None and cosine.user_user is not None and cosine.audiences is not None:
            among_users = cosine.user_user.sum().to(device)
            self.terms.add("user_user_loss", among_users, articles_here)
            self.terms.add_users(cosine.audiences.total.detach(), cosine.audiences.size)
            loss = loss + self.weights.user_user_weight * among_users / articles
        return loss, output
