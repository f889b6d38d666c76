"""Pad users' texts in groups of like length, so that little of the work is padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MAX_GROUP_TOKENS = 4096  # bounds the memory of one call of the encoder, whatever the audiences' size


def length_groups(lengths: np.ndarray, call_cost: int) -> list[np.ndarray]:
    """Indices of texts, in the groups with the least padded tokens plus `call_cost` tokens for each group."""
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    best = np.zeros(len(ends))
    starts = np.zeros(len(ends), dtype=int)
    for stop, width in enumerate(widths, 1):
        costs = best[:stop] + (ends[stop] - ends[:stop]) * width + call_cost
        starts[stop] = costs.argmin()
        best[stop] = costs[starts[stop]]
    groups = []
    stop = len(widths)
    while stop:
        members = order[ends[starts[stop]] : ends[stop]]
        per_call = max(1, max(MAX_GROUP_TOKENS, call_cost) // max(widths[stop - 1], 1))
        groups += np.array_split(members, -(-len(members) // per_call))
        stop = starts[stop]
    return groups


def pad_in_groups(
    tokens: Sequence[Sequence[int]], pad_id: int, call_cost: int
) -> tuple[list[dict[str, Tensor]], np.ndarray]:
    """Encoder inputs for each group, and for each text its row among all the groups' outputs."""
    lengths = np.array([len(text) for text in tokens], dtype=np.int64)
    places = np.zeros(len(tokens), dtype=np.int64)
    inputs = []
    done = 0
    for members in length_groups(lengths, call_cost):
        mask = np.arange(max(lengths[members].max(), 1)) < lengths[members, None]
        ids = np.full(mask.shape, pad_id, dtype=np.int64)
        ids[mask] = [token for member in members for token in tokens[member]]
        inputs.append({"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()})
        places[members] = np.arange(done, done + len(members))
        done += len(members)
    return inputs, places
