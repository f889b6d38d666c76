"""The hierarchical attention network of Yang et al. (2016), at the sizes of the audience paper."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import ModelOutput, can_return_tuple

from .classifier import PooledClassifier, WordConfig, WordEncoder, is_recording


class HANConfig(WordConfig):
    """The settings of `HANForSequenceClassification`.

    Attributes:
        gru_size: The width of each direction of the GRUs.
        max_sentences: Sentences read of each text.
        max_words: Tokens in a sentence. A longer one continues as the next.
        classifier_dropout: Dropout before the linear layer.

    Example:
        >>> model, tokenizer = build_classifier("han", training_texts, ["fake", "real"], max_sentences=20)
    """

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
class HANOutput(ModelOutput):
    """The encoder gives `pooler_output`, and the classifier `logits`. `output_attentions=True` adds these:

    word_attentions (B, T): each token's weight within its sentence. sentence_attentions (B, max_sentences): each
    sentence's weight within its text. sentence_ids (B, T): each token's sentence, or -1 if it was not read.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    pooler_output: Tensor | None = None
    word_attentions: Tensor | None = None
    sentence_attentions: Tensor | None = None
    sentence_ids: Tensor | None = None


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1) * mask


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
        mirror = (lengths[:, None] - 1 - step).clamp(min=0)
        mirror = (mirror + steps * torch.arange(rows, device=inputs.device)[:, None]).flatten()

        def reverse(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, mirror).view(values.shape)

        if inputs.is_cuda and not is_recording():
            for gru in (self.rightward, self.leftward):  # cuDNN gives no gradients in eval mode; they have no dropout
                gru.train(self.training or torch.is_grad_enabled())
        return torch.cat([self.rightward(inputs)[0], reverse(self.leftward(reverse(inputs))[0])], dim=2)

    def ragged(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """`forward` without padding: inputs (M, E) fill the true cells of mask (N, L), row by row -> (M, 2H).

        Each step advances both directions of the rows that are still going, which are kept first.
        """
        row, column = mask.nonzero(as_tuple=True)
        lengths = mask.sum(1)
        going = mask.sum(0)
        rank = lengths.argsort(descending=True, stable=True).argsort()
        slots = (going.cumsum(0) - going)[torch.stack([column, lengths[row] - 1 - column])] + rank[row]
        from_input, from_state, input_bias, state_bias = (
            torch.stack([getattr(gru, name) for gru in (self.rightward, self.leftward)])
            for name in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
        )
        ordered = inputs.index_select(0, slots.argsort(1).flatten()).view(2, *inputs.shape)
        projected = torch.baddbmm(input_bias[:, None], ordered, from_input.mT)
        size = self.rightward.hidden_size
        state = projected.new_zeros(2, len(mask), size)
        states = []
        for step in projected.split(going[going > 0].tolist(), dim=1):
            state = state[:, : step.shape[1]]
            gates, candidate = step.split([2 * size, size], dim=2)
            state_gates, recalled = torch.baddbmm(state_bias[:, None], state, from_state.mT).split([2 * size, size], 2)
            reset, update = (gates + state_gates).sigmoid().chunk(2, dim=2)
            state = torch.addcmul(candidate, reset, recalled).tanh().lerp(state, update)
            states.append(state)
        places = torch.stack([slots[0], slots[1] + len(inputs)], dim=1).flatten()
        return torch.cat(states, dim=1).flatten(0, 1).index_select(0, places).view(len(inputs), -1)


class AttentiveGRU(nn.Module):
    """One level of the hierarchy: the attention-weighted sum of a GRU's states."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gru = MaskedGRU(input_size, hidden_size)
        self.projection = nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.context = nn.Linear(2 * hidden_size, 1, bias=False)

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """inputs (N, L, E), mask (N, L) -> vectors (N, 2H) and weights (N, L); zeros for an empty row."""
        states = self.gru(inputs, mask.sum(1))
        weights = masked_softmax(self.score(states), mask)
        return (weights[:, None] @ states).squeeze(1), weights

    def ragged(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for inputs (M, E) that hold the rows end to end."""
        states = self.gru.ragged(inputs, mask)
        scores = self.score(states)
        weights = masked_softmax(scores.new_zeros(mask.shape).masked_scatter(mask, scores), mask)
        weighted = weights[mask][:, None] * states
        return weighted.new_zeros(len(mask), states.shape[1]).index_add(0, mask.nonzero()[:, 0], weighted), weights

    def score(self, states: Tensor) -> Tensor:
        return self.context(self.projection(states).tanh()).squeeze(-1)


class HANModel(WordEncoder):
    """Reads flat ids: a boundary token starts a sentence, and one that is too long continues as the next.

    With `inputs_embeds`, the sentences are those of `input_ids` if both are given. Otherwise a vector that points the
    way of the boundary token's starts a sentence, so scaling the vectors, as integrated gradients do, moves none.
    """

    config_class = HANConfig

    def __init__(self, config: HANConfig) -> None:
        super().__init__(config)
        self.words = AttentiveGRU(config.embedding_size, config.gru_size)
        self.sentences = AttentiveGRU(config.hidden_size, config.gru_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> HANOutput:
        height = self.config.max_sentences
        width = self.config.max_words
        ids, mask = self.read(input_ids, attention_mask, inputs_embeds)
        if input_ids is None:
            boundary = self.embeddings.weight[self.config.boundary_token_id]
            starts = F.cosine_similarity(inputs_embeds.float(), boundary.float(), dim=-1) > 1 - 1e-5  # type: ignore[union-attr]
        else:
            starts = input_ids == self.config.boundary_token_id
        cells = self.locate(starts, mask, height, width)
        embed: Callable = self.embeddings
        vectors = self.token_vectors(ids, inputs_embeds)
        if vectors is not None:  # a table with a row for each token
            embed = partial(F.embedding, weight=F.pad(vectors.flatten(0, 1), (0, 0, 1, 0)), padding_idx=0)
            ids = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
        blank = cells.new_full((cells.shape[0], height * width + 1), -1)
        grid = blank.scatter(1, cells, ids.long())[:, :-1].reshape(-1, width)  # -1 where there is no token
        filled = grid >= 0  # (B·height, width)
        used = filled[:, 0].view(-1, height)  # (B, height): the sentences that there are

        # Skipping the padding takes many small steps that wait for their sizes. Only a CPU gains by it.
        if is_recording() or not grid.is_cpu or not used.any():
            sentences, word_weights = self.words(embed(grid * filled), filled)
            vector, sentence_weights = self.sentences(sentences.view(*used.shape, -1), used)
        else:
            sentences, word_weights = self.words.ragged(embed(grid[filled][None])[0], filled)
            vector, sentence_weights = self.sentences.ragged(sentences[used.flatten()], used)
        if not (self.config.output_attentions if output_attentions is None else output_attentions):
            return HANOutput(pooler_output=vector)
        return HANOutput(
            pooler_output=vector,
            word_attentions=F.pad(word_weights.reshape(-1, height * width), (0, 1)).gather(1, cells),
            sentence_attentions=sentence_weights,
            sentence_ids=(cells // width).masked_fill(cells == height * width, -1),
        )

    def locate(self, boundaries: Tensor, mask: Tensor, height: int, width: int) -> Tensor:
        """Each token's cell (B, T) in the flattened grid; one past the end for padding and for what does not fit."""
        ones = mask.long()
        position = ones.cumsum(1) - 1
        sentence = (boundaries & mask).cumsum(1)
        sizes = F.pad(torch.zeros_like(ones), (0, 1)).scatter_add(1, sentence, ones)
        column = (position - (sizes.cumsum(1) - sizes).gather(1, sentence)) % width
        row = ((column == 0) & mask).cumsum(1) - 1
        return (row * width + column).masked_fill(~mask | (row >= height), height * width)


class HANForSequenceClassification(PooledClassifier):
    """The audience paper's hierarchical attention network: GRUs with attention over words, then over sentences.

    Example:
        >>> model, tokenizer = build_classifier("han", training_texts, ["fake", "real"])
        >>> logits = model(**tokenizer(["Aliens have bought the moon"], return_tensors="pt")).logits
    """

    config_class = HANConfig
    encoder_class = HANModel
    output_class = HANOutput
