"""A linear classifier on words, word pairs and runs of characters, with a small article vector as in fastText.

The tokenizer gives one id for a word, and the model looks up the word's features. So a text stays a short list of ids,
and a word's runs of characters are added up once for a batch.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .classifier import ClassifierConfig, Encoder, InputError, PooledClassifier, is_recording


class NgramsConfig(ClassifierConfig):
    """The settings of `NgramsForSequenceClassification`.

    Attributes:
        vocab_size: Words, and pieces of words. `build_classifier` takes this and the next two as upper limits.
        num_pairs: Pairs of neighbouring tokens.
        num_runs: Runs of 2 to 5 characters.
        runs_per_token: A longer word keeps its weightiest runs.
        hidden_size: The width of the article vector, whose last number is a constant 1.
        max_tokens: Tokens read of each text.
        short_tokens: A calibrated model is less sure of a text with fewer tokens. `AudienceTrainer` sets it.

    Example:
        >>> model, tokenizer = build_classifier("ngrams", training_texts, ["fake", "real"], vocab_size=20_000)
    """

    model_type = "audience_reg_ngrams"

    vocab_size: int = 50_000
    num_pairs: int = 50_000
    num_runs: int = 40_000
    runs_per_token: int = 24
    hidden_size: int = 17
    max_tokens: int = 1000
    short_tokens: int = 1
    pad_token_id: int = 0
    unk_token_id: int = 1

    @property
    def pair_slots(self) -> int:
        """The size of the hash table of pairs. Where two fall in one slot, the rarer is left out."""
        return 16 * self.num_pairs + 1


def pair_keys(first: Any, second: Any) -> Any:
    """One number for two token ids, in int64 tensors or arrays."""
    return first * 2_654_435_761 + second


class Bags(torch.autograd.Function):
    """Weighted sums of rows of a table. Backward is one more `embedding_bag`, several times faster than torch's own."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        """table (R, D), rows (N,) and weights (N,) bag after bag, sizes (B,) -> (B, D)."""
        ctx.save_for_backward(rows, weights, sizes)
        ctx.height = len(table)
        return _bags(table.detach(), rows, weights, sizes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, weights, sizes = ctx.saved_tensors
        order = rows.int().argsort(stable=True)
        bags = torch.repeat_interleave(sizes.int(), output_size=len(rows)).index_select(0, order)
        uses = _tally(rows, ctx.height)
        return _bags(grad.contiguous(), bags, weights.index_select(0, order), uses), None, None, None


def _bags(table: Tensor, rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, (sizes.cumsum(0) - sizes).to(rows), per_sample_weights=weights, mode="sum")


def _tally(values: Tensor, size: int) -> Tensor:
    """`torch.bincount`, without making the host wait for a GPU."""
    return values.new_zeros(size).index_add_(0, values, torch.ones_like(values))


class FeatureVectors(nn.Embedding):
    """An embedding that can also add up its rows. FSDP and DeepSpeed gather a weight only while its module runs."""

    def forward(self, features: Tensor, weights: Tensor | None = None, sizes: Tensor | None = None) -> Tensor:
        """Each feature's vector; or, given `weights` and `sizes` as `Bags` takes them, each bag's sum in float32."""
        if weights is None:
            return super().forward(features)
        table = _at_least_float32(self.weight)
        return Bags.apply(table, features, weights.to(table.dtype), sizes)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _occurrences(values: Tensor) -> Tensor:
    """(B, N) -> (B, N): how often each value occurs in its row. No shape depends on a value, so it can be exported."""
    ordered, order = values.sort(dim=1)
    groups = F.pad((ordered[:, 1:] != ordered[:, :-1]).long().cumsum(1), (1, 0))
    sizes = torch.zeros_like(groups).scatter_add(1, groups, torch.ones_like(groups))
    return torch.zeros_like(groups).scatter(1, order, sizes.gather(1, groups))


class NgramsModel(Encoder):
    """The article vector is the sum of its features' vectors, weighted as in TF-IDF, and then a constant 1.

    A *term* is a token or a known pair of neighbouring tokens. One that occurs n times counts 1 + log n, and the sum is
    divided by the length of the text's term weights. The features are the terms, then the runs of characters.
    The vectors start at zero, so a feature that training never saw adds nothing. The constant gives even that first
    article vector a direction, without which the gradient of a cosine would have no bound.
    """

    config_class = NgramsConfig

    weights: Tensor  # (features,): how much each counts, mostly by its rarity
    runs: Tensor  # (vocab_size, runs_per_token): a token's features besides itself, then zeros
    lengths: Tensor  # (terms,): the length of all of a term's weights
    slots: Tensor  # (pair_slots,): the number of the pair whose key falls here, or 0
    keys: Tensor  # (num_pairs,)
    table: Tensor | None  # (terms, D), for serving only: all that a term adds

    def __init__(self, config: NgramsConfig) -> None:
        super().__init__(config)
        terms = config.vocab_size + config.num_pairs
        self.embeddings = FeatureVectors(terms + config.num_runs, config.hidden_size - 1)
        self.register_buffer("weights", torch.ones(terms + config.num_runs))
        self.register_buffer("runs", torch.zeros(config.vocab_size, config.runs_per_token, dtype=torch.int32))
        self.register_buffer("lengths", torch.ones(terms))
        self.register_buffer("slots", torch.zeros(config.pair_slots, dtype=torch.int32))
        self.register_buffer("keys", torch.full((config.num_pairs,), -1))
        self.register_buffer("table", None)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.zeros_(module.weight)

    @can_return_tuple
    def forward(
        self, input_ids: Tensor | None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        if input_ids is None:
            raise InputError("ngrams needs `input_ids`: it has no vector for a token. `explain` gives words' weights.")
        terms = self.terms(input_ids, attention_mask)
        has_adapter = not isinstance(self.embeddings, FeatureVectors)
        if self.table is not None:
            vectors = (self.shares(terms).flatten(1)[:, None] @ F.embedding(terms.flatten(1), self.table))[:, 0]
        elif is_recording() or has_adapter or terms.device.type not in ("cpu", "cuda"):
            vectors = torch.add(*self.by_position(terms)).sum(1)
        else:
            with torch.autocast(terms.device.type, enabled=False):
                vectors = self.by_distinct_term(terms)
        vectors = vectors.to(self.embeddings.weight.dtype)  # not `self.dtype`, which DataParallel's copies lack
        return BaseModelOutputWithPooling(pooler_output=F.pad(vectors, (0, 1), value=1.0))

    def read(self, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        """(B, T): the ids, with 0 for padding and for all else that the model does not read."""
        mask = input_ids != self.config.pad_token_id if mask is None else mask.bool()
        has_features = input_ids < self.config.vocab_size  # a token added later has none
        return input_ids.long() * (mask & has_features & (mask.cumsum(1) <= self.config.max_tokens))

    def terms(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """(B, T) -> (B, 2, T): the tokens, then the pair that ends at each. 0 stands for none."""
        ids = self.read(input_ids, attention_mask)
        wanted = pair_keys(F.pad(ids, (1, 0))[:, :-1], ids)
        pairs = _take(self.slots, wanted % self.config.pair_slots).long()
        return torch.stack([ids, (pairs + self.config.vocab_size) * (_take(self.keys, pairs) == wanted)], dim=1)

    def evidence(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """(B,): how far a text's logits count. 0 without a known token, and under 1 for an unusually short text.

        Every text's weights are scaled to unit norm, so three words would otherwise speak as loudly as three hundred.
        """
        ids = self.read(input_ids, attention_mask)
        share_of_usual = ((ids > 0).sum(1) / self.config.short_tokens).clamp(max=1)
        return share_of_usual.sqrt() * (_take(self.weights, ids) > 0).any(1)

    def shares(self, terms: Tensor) -> Tensor:
        """(B, 2, T): how much the term at each place counts in its text."""
        counts = _occurrences(terms.flatten(0, 1)).view(terms.shape).float()
        shares = (1 + counts.log()) / counts * (terms > 0)
        length = ((shares * self.lengths[terms]).square() * counts).sum((1, 2), keepdim=True).sqrt()
        return shares / length.clamp(min=1e-6)

    def by_position(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 2, T) -> (B, T, D) twice: what each token, and the pair that it ends, add to the article vector."""
        shares = self.shares(terms)[..., None]
        return shares[:, 0] * self.token_vectors(terms[:, 0]), shares[:, 1] * self.feature_vectors(terms[:, 1])

    def token_vectors(self, tokens: Tensor) -> Tensor:
        """(...) -> (..., D): a token's own vector, and those of its runs of characters."""
        total = self.feature_vectors(tokens)
        for run in self.runs[tokens].long().unbind(-1):  # one at a time, or this would be the largest tensor by far
            total = total + self.feature_vectors(run)
        return total

    def feature_vectors(self, features: Tensor) -> Tensor:
        """(...) -> (..., D), weighted. The feature 0 adds nothing."""
        return self.embeddings(features) * (self.weights[features] * (features > 0))[..., None]

    def by_distinct_term(self, terms: Tensor) -> Tensor:
        """(B, 2, T) -> (B, D): the sum of `by_position`, in far less time and memory."""
        texts = len(terms)
        height = len(self.lengths)
        keys = terms + torch.arange(texts, device=terms.device)[:, None, None] * height
        keys = keys.flatten().index_select(0, terms.flatten().nonzero()[:, 0])
        if texts * height < 2**31:
            keys = keys.int()  # sorts faster
        keys, counts = keys.sort().values.unique_consecutive(return_counts=True)  # each distinct term of each text
        text = (keys // height).long()
        term = keys - text * height
        present = terms.new_zeros(height, dtype=torch.bool).index_fill_(0, term, True)
        table = self._term_vectors(present.nonzero()[:, 0])

        shares = 1 + counts.to(table.dtype).log()
        squares = (shares * _take(self.lengths, term)).square()
        length = shares.new_zeros(texts).index_add_(0, text, squares).sqrt()
        shares = shares / _take(length, text).clamp(min=1e-6)
        return Bags.apply(table, _take(present.cumsum(0) - 1, term), shares, _tally(text, texts))

    def _term_vectors(self, distinct: Tensor) -> Tensor:
        """(U,) terms in rising order, so tokens before pairs -> (U, D), in at least float32."""
        tokens = distinct[distinct < self.config.vocab_size].int()
        pairs = distinct[len(tokens) :].int()
        of_tokens = torch.cat([tokens[:, None], self.runs.index_select(0, tokens)], dim=1)
        sizes = F.pad(of_tokens.count_nonzero(1), (0, len(pairs)), value=1)
        features = torch.cat([of_tokens[of_tokens > 0], pairs])
        return _at_least_float32(self.embeddings(features, _take(self.weights, features), sizes))


def _take(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, which this does faster."""
    return values.index_select(0, places.flatten()).view(places.shape)


class NgramsForSequenceClassification(PooledClassifier):
    """A linear classifier on words, word pairs and runs of characters. It trains in seconds on a CPU.

    Example:
        >>> model, tokenizer = build_classifier("ngrams", training_texts, ["fake", "real"])
        >>> logits = model(**tokenizer(["Aliens have bought the moon"], return_tensors="pt")).logits
    """

    config_class = NgramsConfig
    encoder_class = NgramsModel

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            # A small head has to learn from the labels, and so uses what a cosine loss puts in the article vector.
            init.normal_(module.weight, std=0.05)
            init.zeros_(module.bias)

    @torch.no_grad()
    def for_serving(self) -> Self:
        """A copy that gives the same logits from one row of a table for each term. Its export is smaller and faster."""
        served = copy.deepcopy(self)
        encoder = served.model
        tokens, pairs = torch.arange(len(encoder.lengths)).tensor_split([self.config.vocab_size])
        encoder.table = torch.cat([encoder.token_vectors(tokens), encoder.feature_vectors(pairs)])
        encoder.weights = encoder.weights[tokens]
        head = served.classifier.weight
        if self.num_labels < encoder.table.shape[1]:  # the logits are the shorter rows
            encoder.table = encoder.table @ head[:, :-1].T
            head.data = torch.cat([torch.eye(self.num_labels), head[:, -1:]], dim=1)
        return served
