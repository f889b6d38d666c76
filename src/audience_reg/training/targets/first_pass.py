"""Run a pretrained model over training rows before training, and keep what it makes of each.

One pass serves three readers: the teacher's pretrained view, the fitted projection and the linear probe.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from audience_reg.models.pooling import is_bare_encoder, run_and_pool
from audience_reg.parallel import blocks, progress
from audience_reg.training import processes, rows
from audience_reg.training.collator import Row
from audience_reg.training.head.layer import output_layer
from audience_reg.training.label_losses import Batch, logits_of
from audience_reg.training.targets.embedding_cache import VectorCache, encoder_key

BLOCK = 512  # rows that are sorted by length together
BATCH_TOKENS = 4096  # bounds the memory of one call of the model
BATCH_ROWS = 32


class Readings(NamedTuple):
    """What the untouched model makes of n rows."""

    articles: np.ndarray  # (n, width): the backbone's last states, pooled
    head_inputs: np.ndarray  # (n, features): what the last layer reads. It has no columns if that cannot be found.


@dataclass
class FirstPass:
    """Reads training rows, by their numbers. Results are cached on disk under the model's weights and the row's tokens.

    Attributes:
        to_batch: Makes the model's inputs of rows as the caller has them, on the CPU.
        autocast: The precision of training.
    """

    model: nn.Module
    dataset: rows.RowSource
    to_batch: Callable[[Sequence[Row]], Batch]
    pooling: str = "mean"
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(self, numbers: np.ndarray) -> Readings:
        both = np.concatenate(list(self._read(numbers)))
        width = self._example.articles.shape[1]
        return Readings(both[:, :width], both[:, width:])

    def article_vectors(self, count: int) -> np.ndarray:
        """`articles` alone, of the first `count` rows. It needs half the memory."""
        width = self._example.articles.shape[1]
        return np.concatenate([part[:, :width].copy() for part in self._read(np.arange(count))])

    @property
    def finds_head_inputs(self) -> bool:
        """Whether the model's logits are those of a linear layer, whose input can be read."""
        return self._example.head_inputs.shape[1] > 0

    def _read(self, numbers: np.ndarray) -> Iterable[np.ndarray]:
        """Both kinds of vector side by side, block by block. Several processes take the blocks in turn."""
        parts = processes.share(self._read_block, rows.iterate_rows(self.dataset, numbers, BLOCK))
        return progress("Reading articles", parts, total=len(blocks(len(numbers), BLOCK)))

    @cached_property
    def _example(self) -> Readings:
        return self._run([rows.first_row(self.dataset)])

    @cached_property
    def _cache_key(self) -> str:
        with self.autocast():
            device = next(self.model.parameters()).device.type
            precision = torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device))
        head = None if is_bare_encoder(self.model) else output_layer(self.model)
        return encoder_key(self.model, None, "first pass", self.pooling, precision, without=head)

    def _read_block(self, block: Sequence[Row]) -> np.ndarray:
        keys, lengths = _describe(self.to_batch(block))
        place_of = {key: place for place, key in enumerate(keys)}

        def read(missing: list[str]) -> np.ndarray:
            places = np.array([place_of[key] for key in missing])
            longest_first = np.argsort(-lengths[places], kind="stable")
            size = int(np.clip(BATCH_TOKENS // max(lengths[places].max(), 1), 1, BATCH_ROWS))
            parts = []
            for batch in blocks(len(places), size):
                readings = self._run([block[place] for place in places[longest_first[batch]]])
                parts.append(np.hstack(readings))
            return np.concatenate(parts)[np.argsort(longest_first)]

        return VectorCache(read, self._cache_key)(keys)

    @torch.no_grad()
    def _run(self, batch_rows: Sequence[Row]) -> Readings:
        model = self.model
        device = next(model.parameters()).device
        inputs = {name: value.to(device) for name, value in self.to_batch(batch_rows).items()}
        head = None if is_bare_encoder(model) else output_layer(model)
        calls: list[tuple[Tensor, Tensor]] = []
        watching = (
            nullcontext() if head is None else head.register_forward_hook(lambda _, x, y: calls.append((x[0], y)))
        )

        was_training = model.training
        model.eval()
        with watching, self.autocast():
            output, articles = run_and_pool(model, inputs, self.pooling)
        model.train(was_training)

        head_inputs = _head_inputs(*calls[0], logits_of(output)) if len(calls) == 1 else None
        if head_inputs is None:
            head_inputs = articles[:, :0]
        return Readings(articles.float().cpu().numpy(), head_inputs.float().cpu().numpy())


def _head_inputs(read: Tensor, written: Tensor, logits: Tensor) -> Tensor | None:
    """(B, features): what the last layer `read` to give these `logits`, or None if it did not give them.

    A decoder's last layer scores every token, and the model picks one of them.
    """
    written = written.float().to(logits.device)
    if read.dim() == 3:
        token = (written - logits[:, None]).abs().sum(2).argmin(1)
        article = torch.arange(len(token), device=token.device)
        read = read.to(token.device)[article, token]
        written = written[article, token]
    return read if written.shape == logits.shape and torch.equal(written, logits) else None


def _describe(batch: Batch) -> tuple[list[str], np.ndarray]:
    """For each row of a batch: a hash of its inputs without their padding, and its number of tokens."""
    arrays = {name: value.double().numpy() for name, value in sorted(batch.items())}
    first = next(iter(arrays.values()))
    is_token = arrays["attention_mask"] > 0 if "attention_mask" in arrays else np.ones(first.shape[:2], bool)
    keys = []
    for row, mask in enumerate(is_token):
        digest = hashlib.blake2b(digest_size=16)
        for name, array in arrays.items():
            values = array[row][mask] if array.shape[: is_token.ndim] == is_token.shape else array[row]
            digest.update(name.encode() + values.tobytes())
        keys.append(digest.hexdigest())
    return keys, is_token.reshape(len(is_token), -1).sum(1)
