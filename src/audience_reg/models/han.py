"""The hierarchical attention network of Yang et al. (2016), at the sizes of the audience paper."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import ModelOutput, can_return_tuple

from .classifier import PooledClassifier, WordConfig, WordEncoder, is_recording

# Rows are run in groups of about this many, sorted by length: fewer means less padding but more GRU steps.
GROUP_SIZE = 192


class HANConfig(WordConfig):
    model_type = "audience_reg_han"

    gru_size: int = 50
    max_sentences: int = 50
    max_words: int = 50
    boundary_token_id: int = 2
    classifier_dropout: float = 0.5

    @property
    def hidden_size(self) -> int:
        return 2 * self.gru_size

    @property
    def max_tokens(self) -> int:
        return self.max_sentences * self.max_words


@dataclass
class HANEncoderOutput(ModelOutput):
    pooler_output: Tensor | None = None
    word_attentions: Tensor | None = None
    sentence_attentions: Tensor | None = None
    sentence_ids: Tensor | None = None


@dataclass
class HANClassifierOutput(ModelOutput):
    """The last three come with `output_attentions=True`.

    word_attentions (B, T): each token's weight within its sentence. sentence_attentions (B, max_sentences): each
    sentence's weight within its text. sentence_ids (B, T): each token's sentence, or -1 if it was not read.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    word_attentions: Tensor | None = None
    sentence_attentions: Tensor | None = None
    sentence_ids: Tensor | None = None


class MaskedGRU(nn.Module):
    """A bidirectional GRU that ignores padding, without the packed sequences that cannot be exported."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.rightward = nn.GRU(input_size, hidden_size, batch_first=True)
        self.leftward = nn.GRU(input_size, hidden_size, batch_first=True)

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """inputs (N, L, E) padded on the right, lengths (N,) -> (N, L, 2H), meaningless past each length."""
        rows, steps = inputs.shape[:2]
        step = torch.arange(steps, device=inputs.device)
        mirror = torch.where(step < lengths[:, None], lengths[:, None] - 1 - step, step)
        mirror = (mirror + steps * torch.arange(rows, device=inputs.device)[:, None]).flatten()

        def reverse(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, mirror).view(values.shape)

        return torch.cat([self.rightward(inputs)[0], reverse(self.leftward(reverse(inputs))[0])], dim=2)


class AttentiveGRU(nn.Module):
    """One level of the hierarchy: the attention-weighted sum of a GRU's states."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gru = MaskedGRU(input_size, hidden_size)
        self.projection = nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.context = nn.Linear(2 * hidden_size, 1, bias=False)

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """inputs (N, L, E), lengths (N,) -> vectors (N, 2H) and weights (N, L); zeros for an empty row."""
        states = self.gru(inputs, lengths)
        mask = torch.arange(inputs.shape[1], device=inputs.device) < lengths[:, None]
        scores = self.context(self.projection(states).tanh()).squeeze(2)
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1) * mask
        return (weights[:, None] @ states).squeeze(1), weights


class HANModel(WordEncoder):
    """Reads flat ids: a boundary token starts a sentence, and one that is too long continues as the next."""

    config_class = HANConfig

    def __init__(self, config: HANConfig) -> None:
        super().__init__(config)
        self.words = AttentiveGRU(config.embedding_size, config.gru_size)
        self.sentences = AttentiveGRU(config.hidden_size, config.gru_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> HANEncoderOutput:
        height, width = self.config.max_sentences, self.config.max_words
        ids, mask = self.read(input_ids, attention_mask)
        cells = self.locate(input_ids == self.config.boundary_token_id, mask)
        blank = cells.new_zeros(cells.shape[0], height * width + 1)
        grid = blank.scatter(1, cells, ids.long())[:, :-1].reshape(-1, width)
        lengths = blank.scatter(1, cells, torch.ones_like(cells))[:, :-1].reshape(-1, width).sum(1)
        counts = (lengths > 0).view(-1, height).sum(1)

        encode = self.encode_grid if is_recording() else self.encode_filled
        vector, word_weights, sentence_weights = encode(grid, lengths, counts)
        if not (self.config.output_attentions if output_attentions is None else output_attentions):
            return HANEncoderOutput(pooler_output=vector)
        return HANEncoderOutput(
            pooler_output=vector,
            word_attentions=F.pad(word_weights.reshape(-1, height * width), (0, 1)).gather(1, cells),
            sentence_attentions=sentence_weights,
            sentence_ids=(cells // width).masked_fill(cells == height * width, -1),
        )

    def locate(self, boundaries: Tensor, mask: Tensor) -> Tensor:
        """Each token's cell (B, T) in the flattened grid; one past the end for padding and for what does not fit."""
        height, width = self.config.max_sentences, self.config.max_words
        ones = mask.long()
        position = ones.cumsum(1) - 1
        sentence = (boundaries & mask).long().cumsum(1)
        sizes = F.pad(torch.zeros_like(ones), (0, 1)).scatter_add(1, sentence, ones)
        column = (position - (sizes.cumsum(1) - sizes).gather(1, sentence)) % width
        row = ((column == 0) & mask).long().cumsum(1) - 1
        return (row * width + column).masked_fill(~mask | (row >= height), height * width)

    def encode_grid(self, grid: Tensor, lengths: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """grid (B·Z, W) of ids, lengths (B·Z,), counts (B,) of sentences -> vectors, word and sentence weights."""
        sentences, word_weights = self.words(self.embeddings(grid), lengths)
        vector, weights = self.sentences(sentences.view(-1, self.config.max_sentences, sentences.shape[1]), counts)
        return vector, word_weights, weights

    def encode_filled(self, grid: Tensor, lengths: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same as `encode_grid`, skipping empty rows and most padding."""
        height, width = self.config.max_sentences, self.config.max_words
        filled = lengths.argsort(descending=True, stable=True)[: max(int(counts.sum()), 1)]
        groups = filled.tensor_split(-(-len(filled) // GROUP_SIZE))
        blocks = [grid[rows, : max(int(lengths[rows[0]]), 1)] for rows in groups]
        # One look-up for all groups, since the backward pass of each fills a gradient as large as the vocabulary.
        words = self.embeddings(torch.cat([block.flatten() for block in blocks])).split([b.numel() for b in blocks])
        encoded = [
            self.words(embedded.view(*block.shape, -1), lengths[rows])
            for embedded, block, rows in zip(words, blocks, groups, strict=True)
        ]

        def spread(parts: list[Tensor]) -> Tensor:
            return parts[0].new_zeros(len(grid), parts[0].shape[1]).index_copy(0, filled, torch.cat(parts))

        sentences = spread([vectors for vectors, _ in encoded]).view(len(counts), height, -1)
        word_weights = spread([F.pad(weights, (0, width - weights.shape[1])) for _, weights in encoded])
        vector, weights = self.sentences(sentences[:, : max(int(counts.max()), 1)], counts)
        return vector, word_weights, F.pad(weights, (0, height - weights.shape[1]))


class HANForSequenceClassification(PooledClassifier):
    config_class = HANConfig
    encoder_class = HANModel
    output_class = HANClassifierOutput
