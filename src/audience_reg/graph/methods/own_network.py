"""Train the caller's own torch-geometric network, with the loss and the ProNE inputs of our two."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import MessagePassing

from audience_reg.errors import InputError
from audience_reg.graph.methods.network_training import pair_loss
from audience_reg.graph.methods.prone import prone
from audience_reg.graph.methods.walks import sample_neighbours
from audience_reg.graph.settings import GraphSAGESettings, ProNESettings
from audience_reg.graph.sparse import from_pairs
from audience_reg.parallel import blocks, progress

DEFAULT_FEATURES = 64  # for a network whose first layer does not say how many it takes
MOST_WHOLE_EDGES = 2_000_000  # a larger graph gives its vectors from sampled neighbours, block by block
MOST_SAMPLED_HOPS = 3


class Subgraph(NamedTuple):
    """Some nodes with what they read. `targets` are their places among `nodes`."""

    nodes: np.ndarray
    edge_index: np.ndarray
    targets: np.ndarray


def fit_own_network(
    network: nn.Module, graph: csr_array, settings: GraphSAGESettings, rng: np.random.Generator
) -> np.ndarray:
    """Train `network(x, edge_index)` in place. Returns a vector of length 1 for each node of the symmetric graph."""
    layers = [layer for layer in network.modules() if isinstance(layer, MessagePassing)]
    inputs = prone(graph, _input_width(network), ProNESettings(), rng)
    hops = int(np.clip(len(layers), 1, MOST_SAMPLED_HOPS))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device)

    def embed(part: Subgraph) -> Tensor:
        x = torch.as_tensor(inputs[part.nodes], device=device)
        vectors = network(x, torch.as_tensor(part.edge_index, dtype=torch.long, device=device))
        if not isinstance(vectors, Tensor) or vectors.dim() != 2 or len(vectors) != len(x):
            raise InputError("The network in `method` must map (x, edge_index) to a tensor with a row for each node.")
        return F.normalize(vectors.index_select(0, torch.as_tensor(part.targets, device=device)))

    def around(nodes: np.ndarray) -> Subgraph:
        return _sample_subgraph(graph, nodes, hops, settings.neighbours, rng)

    count = graph.shape[0]
    steps = settings.epochs * len(blocks(count, settings.batch_size))
    steps = min(steps, settings.max_steps or steps)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(int(rng.integers(2**31)))
        embed(around(np.arange(1)))  # lazy layers make their weights now, before the optimizer lists them
        optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        network.train()
        for _ in progress("Training the network", range(steps)):
            nodes = rng.choice(count, min(count, settings.batch_size), replace=False)
            partners = sample_neighbours(graph, nodes, 1, rng)[:, 0]
            loss = pair_loss(embed(around(np.concatenate([nodes, partners]))), settings.temperature)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    network.eval()
    everyone = np.arange(count)
    if graph.nnz <= MOST_WHOLE_EDGES:
        parts = iter([Subgraph(everyone, np.stack(graph.nonzero()), everyone)])
    else:
        parts = (around(everyone[block]) for block in blocks(count))
    with torch.no_grad():
        return np.concatenate([embed(part).float().cpu().numpy() for part in parts])


def _input_width(network: nn.Module) -> int:
    """How many features the network takes, as it or its first layer says."""
    first_layer = next((part for part in network.modules() if isinstance(part, MessagePassing | nn.Linear)), None)
    for part in (network, first_layer):
        width = getattr(part, "in_channels", None) or getattr(part, "in_features", None)
        if isinstance(width, int) and width > 0:
            return width
    return DEFAULT_FEATURES


def _sample_subgraph(
    graph: csr_array, targets: np.ndarray, hops: int, neighbours: int, rng: np.random.Generator
) -> Subgraph:
    """Each hop draws so many neighbours of every node that the last one added."""
    senders = []
    receivers = []
    reached = frontier = np.unique(targets)
    for _ in range(hops):
        drawn = sample_neighbours(graph, frontier, neighbours, rng).ravel()
        senders.append(drawn)
        receivers.append(np.repeat(frontier, neighbours))
        frontier = np.setdiff1d(drawn, reached)
        reached = np.union1d(reached, frontier)
    places = [np.searchsorted(reached, np.concatenate(ends)) for ends in (senders, receivers)]
    distinct = from_pairs(places[0], places[1], (len(reached), len(reached)))
    return Subgraph(reached, np.stack(distinct.nonzero()), np.searchsorted(reached, targets))
