"""The convolutional classifier of Kim (2014), at the sizes of the audience paper."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .classifier import PooledClassifier, WordConfig, WordEncoder, is_recording


class CNNConfig(WordConfig):
    """The settings of `CNNForSequenceClassification`.

    Attributes:
        windows: How many words each kind of filter reads.
        feature_maps: Filters of each kind.
        max_tokens: Tokens read of each text.
        classifier_dropout: Dropout before the linear layer.

    Example:
        >>> model, tokenizer = build_classifier("cnn", training_texts, ["fake", "real"], feature_maps=50)
    """

    model_type = "audience_reg_cnn"

    windows: tuple[int, ...] | list[int] = (3, 4, 5)
    feature_maps: int = 100
    max_tokens: int = 500
    classifier_dropout: float = 0.5

    @property
    def hidden_size(self) -> int:
        return len(self.windows) * self.feature_maps


class BestWindows(torch.autograd.Function):
    """A convolution and its maximum over time, for a batch given as rows of a table of distinct words.

    Forward multiplies each distinct word by the filters once, and a window adds up its words' products. Backward
    visits only the window that won each map. `embedding_bag` is torch's fused gather-and-reduce.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor, windows: Tensor, starts: Tensor) -> Tensor:
        """table (U, E), weight (F, E, W), windows (N, W) of table rows, starts (B,) of texts in windows -> (B, F)."""
        maps, _, width = weight.shape
        filters = weight.permute(2, 0, 1).flatten(0, 1)
        scores = F.embedding_bag(windows * width + torch.arange(width), (table @ filters.T).view(-1, maps), mode="sum")
        best, _, _, winners = torch.embedding_bag(scores, torch.arange(len(scores)), starts, mode=2)  # 2 is "max"
        ctx.save_for_backward(table, filters, windows, winners)
        return best

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        table, filters, windows, winners = ctx.saved_tensors
        width = windows.shape[1]
        words = windows.T.index_select(1, winners.T.flatten()).view(len(filters), -1)  # (W·F, B)
        weights = grad.T.repeat(width, 1)
        to_filters = F.embedding_bag(words, table, per_sample_weights=weights, mode="sum")
        order = words.flatten().int().argsort(stable=True)
        counts = torch.bincount(words.flatten(), minlength=len(table))
        to_table = F.embedding_bag(
            order // len(grad), filters, counts.cumsum(0) - counts, per_sample_weights=weights.take(order), mode="sum"
        )
        return to_table, to_filters.unflatten(0, (width, -1)).permute(1, 2, 0), None, None


class CNNModel(WordEncoder):
    """Each feature is the largest ReLU of one filter over the windows that hold a word; padding reads as zeros."""

    config_class = CNNConfig

    def __init__(self, config: CNNConfig) -> None:
        super().__init__(config)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(config.embedding_size, config.feature_maps, width, padding=width - 1) for width in config.windows
        )
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        input_ids, mask = self.read(input_ids, attention_mask, inputs_embeds)
        vectors = self.token_vectors(input_ids, inputs_embeds)
        mask = mask & (mask.cumsum(1) <= self.config.max_tokens)
        # An adapter that wraps a convolution must be called, and a GPU is quicker at the plain formula.
        is_bare = all(type(convolution) is nn.Conv1d for convolution in self.convolutions)
        is_suited = input_ids.is_cpu and self.embeddings.weight.itemsize >= 4 and not is_recording()
        if is_bare and is_suited and vectors is None:
            features = self.pool_distinct(input_ids, mask)
        else:
            features = self.pool_plain(input_ids, mask, vectors)
        return BaseModelOutputWithPooling(pooler_output=torch.cat(features, dim=1))

    def pool_plain(self, input_ids: Tensor, mask: Tensor, vectors: Tensor | None = None) -> list[Tensor]:
        words = ((self.embeddings(input_ids) if vectors is None else vectors) * mask[..., None]).transpose(1, 2)
        features = []
        for width, convolution in zip(self.config.windows, self.convolutions, strict=True):
            holds_word = F.conv1d(mask[:, None].to(words.dtype), words.new_ones(1, 1, width), padding=width - 1) > 0
            features.append((convolution(words).relu() * holds_word).amax(2))
        return features

    def pool_distinct(self, input_ids: Tensor, mask: Tensor) -> list[Tensor]:
        """The same values and gradients as `pool_plain`, several times faster on a CPU."""
        ids = input_ids[mask]
        present = torch.bincount(ids, minlength=1) > 0
        table = F.pad(self.embeddings(present.nonzero().T)[0], (0, 0, 1, 0))  # row 0 is the padding
        rows = torch.zeros_like(input_ids, dtype=torch.long).masked_scatter(mask, present.cumsum(0)[ids])
        has_words = mask.any(1, keepdim=True)
        features = []
        for width, convolution in zip(self.config.windows, self.convolutions, strict=True):
            windows = F.pad(rows, (width - 1, width - 1)).unfold(1, width, 1)
            kept = windows.any(2)
            kept[:, :1] |= ~has_words  # every text needs a window to take the maximum of
            counts = kept.sum(1)
            with torch.autocast("cpu", enabled=False):
                best = BestWindows.apply(table, convolution.weight, windows[kept], counts.cumsum(0) - counts)
            features.append((best + convolution.bias).relu() * has_words)
        return features


class CNNForSequenceClassification(PooledClassifier):
    """The audience paper's convolutional network: filters over a few words, then the maximum over the text.

    Example:
        >>> model, tokenizer = build_classifier("cnn", training_texts, ["fake", "real"])
        >>> logits = model(**tokenizer(["Aliens have bought the moon"], return_tensors="pt")).logits
    """

    config_class = CNNConfig
    encoder_class = CNNModel
