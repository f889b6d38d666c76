"""Run the classifier over rows outside of training: for its logits, or for the vectors that lie behind them.

A pretrained model's first pass serves three readers: the teacher's pretrained view, the projection and the probe.
"""

import hashlib
import inspect
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import Trainer

from audience_reg.models.last_layer import output_layer
from audience_reg.models.pooling import classify_and_pool, is_bare_encoder, logits_of, without_adapter
from audience_reg.models.recipes import recipe_for
from audience_reg.parallel import blocks
from audience_reg.training import rows
from audience_reg.training.rows import Collate, Row
from audience_reg.training.targets.encoders import (
    ARTICLES_AT_ONCE,
    MAX_GROUP_TOKENS,
    VectorCache,
    in_blocks,
    predicting,
)

BATCH_ROWS = 32


@dataclass
class RowReader:
    """Runs a trainer's model on rows, by their numbers. `collate` makes a batch of rows as the caller has them."""

    trainer: Trainer
    dataset: rows.RowSource
    collate: Collate
    pooling: str = "mean"

    @property
    def model(self) -> nn.Module:
        return self.trainer.model  # which sharding may wrap in the course of a run

    def logits(self, numbers: np.ndarray) -> np.ndarray:
        """(n, outputs), of the model as it now is. Unlike `Trainer.predict`, it keeps every row and their order."""
        with predicting(self.model):
            outputs = (self.model(**self._on_device(batch)) for batch in self._batches(numbers))
            return torch.cat([logits_of(output).cpu() for output in outputs]).numpy()

    def article_vectors(self, numbers: np.ndarray) -> np.ndarray:
        """(n, width): the backbone's last states, pooled."""
        return self._read(numbers, slice(self.width))

    def head_inputs(self, numbers: np.ndarray) -> np.ndarray:
        """(n, features): what the last layer reads. It has no columns if that cannot be found."""
        return self._read(numbers, slice(self.width, None))

    def head_inputs_in_training(self, numbers: np.ndarray) -> np.ndarray:
        """`head_inputs` with dropout on."""
        return np.concatenate([self._run(batch, dropout=True)[1] for batch in self._batches(numbers)])

    @cached_property
    def width(self) -> int:
        return self._run([self.dataset[0]])[0].shape[1]

    def _batches(self, numbers: np.ndarray) -> Iterable[list[Row]]:
        recipe = recipe_for(self.model)
        size = recipe.eval_batch_size if recipe.is_ours else self.trainer.args.per_device_eval_batch_size
        return (rows.take_rows(self.dataset, numbers[block].tolist()) for block in blocks(len(numbers), size))

    def _read(self, numbers: np.ndarray, columns: slice) -> np.ndarray:
        """Both kinds of vector are cached side by side, under the untouched model's weights and each row's tokens."""
        return in_blocks(partial(self._read_block, columns), numbers, ARTICLES_AT_ONCE, "Reading articles")

    @cached_property
    def _head(self) -> nn.Linear | None:
        return None if is_bare_encoder(self.model) else output_layer(self.model)

    @cached_property
    def _cache(self) -> VectorCache:
        with self.trainer.accelerator.autocast():
            device = next(self.model.parameters()).device.type
            precision = torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device))
        return VectorCache(self.model, None, "first pass", self.pooling, precision, without=self._head)

    def _read_block(self, columns: slice, numbers: list[int]) -> np.ndarray:
        block = rows.take_rows(self.dataset, numbers)
        keys, lengths = _describe(self._inputs(block))

        def read(places: list[int]) -> np.ndarray:
            longest_first = np.argsort(-lengths[places], kind="stable")
            ordered = [block[places[place]] for place in longest_first]
            size = int(np.clip(MAX_GROUP_TOKENS // lengths[places].max(initial=1), 1, BATCH_ROWS))
            vectors = [np.hstack(self._run(ordered[part])) for part in blocks(len(places), size)]
            return np.concatenate(vectors)[np.argsort(longest_first)]

        return self._cache(read, keys, range(len(keys)))[:, columns].copy()

    def _inputs(self, batch_rows: Sequence[Row]) -> dict[str, Tensor]:
        """Nothing but what the model needs to predict."""
        inputs = {name: value for name, value in self.collate(batch_rows).items() if isinstance(value, Tensor)}
        labels = inspect.signature(without_adapter(self.model).forward).parameters.get("labels")
        if labels is None or labels.default is not labels.empty:
            inputs.pop("labels", None)
        return inputs

    def _on_device(self, batch_rows: Sequence[Row]) -> dict[str, Tensor]:
        return send_to_device(self._inputs(batch_rows), next(self.model.parameters()).device)

    def _run(self, batch_rows: Sequence[Row], *, dropout: bool = False) -> list[np.ndarray]:
        """The article vectors and the head's inputs."""
        calls: list[tuple[Tensor, Tensor]] = []
        head = self._head
        watching = head.register_forward_hook(lambda _, x, y: calls.append((x[0], y))) if head else nullcontext()
        with watching, predicting(self.model, dropout=dropout), self.trainer.accelerator.autocast():
            output, articles = classify_and_pool(self.model, self._on_device(batch_rows), self.pooling)
        head_inputs = _head_inputs(*calls[0], logits_of(output)) if len(calls) == 1 else articles[:, :0]
        return [part.float().cpu().numpy() for part in (articles, head_inputs)]


def _head_inputs(read: Tensor, written: Tensor, logits: Tensor) -> Tensor:
    """(B, features): what the last layer `read` to give these `logits`. No features, if it did not give them."""
    read, written = read.to(logits.device), written.to(logits)
    if read.dim() == 3:  # a decoder's last layer scores every token, and the model picks one of them
        picked = torch.arange(len(read)), (written - logits[:, None]).abs().sum(2).argmin(1)
        read, written = read[picked], written[picked]
    return read if torch.equal(written, logits) else logits[:, :0]


def _describe(batch: dict[str, Tensor]) -> tuple[list[str], np.ndarray]:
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
