"""Unsupervised training of our two networks, or of the caller's own, on a GPU if there is one."""

from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import ClusterGCNConv, MessagePassing, SAGEConv

from audience_reg.errors import InputError
from audience_reg.graph.methods.networks import Batch, Tensors
from audience_reg.graph.methods.prone import prone
from audience_reg.graph.settings import GraphSAGESettings, NetworkSettings, ProNESettings
from audience_reg.graph.sparse import from_pairs, sample_neighbours, with_partners
from audience_reg.parallel import blocks, progress

DEFAULT_FEATURES = 64  # for a network whose first layer does not say how many it takes
MOST_WHOLE_EDGES = 2_000_000  # a larger graph gives its vectors from sampled neighbours, block by block
MOST_SAMPLED_HOPS = 3


class Network(nn.Module):
    """Two torch-geometric layers: a tanh after the first, and length 1 after the second.

    In a graph of shares, the last nodes are articles and get no vector. An encoder keeps no edges, and so not the users
    from whom the articles got their hidden state, only that state.
    """

    article_states: Tensor

    def __init__(self, method: str, features: int, hidden: int, dim: int) -> None:
        super().__init__()
        conv = SAGEConv if method == "graphsage" else ClusterGCNConv
        self.first = conv(features, hidden)
        self.second = conv(hidden, dim)
        self.register_buffer("article_states", torch.empty(0, hidden))

    @staticmethod
    def linears(conv: nn.Module) -> tuple[nn.Linear, nn.Linear]:
        """The maps of the aggregate and of the node's own state."""
        return (conv.lin_l, conv.lin_r) if isinstance(conv, SAGEConv) else (conv.lin_out, conv.lin_root)  # type: ignore[return-value]

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        users = len(x) - len(self.article_states)
        hidden = torch.cat([torch.tanh(self.first(x, edge_index)[:users]), self.article_states])
        return F.normalize(self.second(hidden, edge_index)[:users])

    def on_batch(self, batch: Batch) -> Tensor:
        """The same for a batch's targets, through `embedding_bag`, which makes no tensor per edge."""
        device = next(self.parameters()).device
        inputs, aggregates, targets, others, offsets = (torch.as_tensor(array, device=device) for array in batch)
        neighbours, own = self.linears(self.first)
        hidden = torch.tanh(neighbours(aggregates) + own(inputs))
        mixed = F.embedding_bag(others, hidden, offsets, mode="mean")
        neighbours, own = self.linears(self.second)
        return F.normalize(neighbours(mixed) + own(hidden.index_select(0, targets)))

    def tensors(self) -> Tensors:
        """On the CPU, they share the weights' memory."""
        weights: dict[str, Tensor] = {}
        for name, conv in self.named_children():
            neighbours, own = self.linears(conv)
            weights |= {f"{name}.neighbours": neighbours.weight, f"{name}.bias": neighbours.bias}
            weights[f"{name}.own"] = own.weight
        return {name: weight.detach().cpu().numpy() for name, weight in weights.items()}


def restore(method: str, tensors: Tensors, shares: bool) -> Network:
    hidden, features = tensors["first.own"].shape
    with torch.random.fork_rng(devices=[]):
        network = Network(method, features, hidden, len(tensors["second.own"]))
    if shares:
        network.article_states = torch.tensor(tensors["hidden"])
    network.float().cpu()
    for name, weight in network.tensors().items():
        weight[:] = tensors[name]
    return network.eval()


def train(
    method: str, batches: Iterator[Batch], inputs: np.ndarray, dim: int, settings: NetworkSettings, seed: int
) -> Tensors:
    """Train one of our two networks on these batches of the nodes' `inputs`, and return its weights."""
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on as if there had been no fit
        torch.default_generator.manual_seed(seed)
        network = Network(method, inputs.shape[1], settings.hidden, dim).to(_device(), torch.float32)
    _optimise(network, map(network.on_batch, batches), len(inputs), settings)
    return network.tensors()


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.enable_grad()
def _optimise(network: nn.Module, outputs: Iterator[Tensor], nodes: int, settings: NetworkSettings) -> None:
    """InfoNCE on unit vectors: each node in the first half of an output must pick its partner in the second."""
    steps = settings.epochs * settings.steps_per_epoch(nodes)
    steps = min(steps, settings.max_steps or steps)
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for vectors in progress("Training the network", islice(outputs, steps), total=steps):
        own, partners = vectors.chunk(2)
        scores = (own / settings.temperature) @ partners.T
        optimizer.zero_grad()
        F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)).backward()
        optimizer.step()
        schedule.step()


def fit_own_network(
    network: nn.Module, graph: csr_array, settings: GraphSAGESettings, rng: np.random.Generator
) -> np.ndarray:
    """Train `network(x, edge_index)` in place. Returns a vector of length 1 for each node of the symmetric graph."""
    inputs = prone(graph, _input_width(network), ProNESettings(), rng)
    hops = np.clip(sum(isinstance(layer, MessagePassing) for layer in network.modules()), 1, MOST_SAMPLED_HOPS)
    device = _device()
    network.to(device)

    def run(x: np.ndarray, edges: np.ndarray) -> Tensor:
        vectors = network(torch.as_tensor(x, device=device), torch.as_tensor(edges, device=device).long())
        if not isinstance(vectors, Tensor) or vectors.dim() != 2 or len(vectors) != len(x):
            raise InputError("The network in `method` must map (x, edge_index) to a tensor with a row for each node.")
        return F.normalize(vectors)

    def embed(targets: np.ndarray) -> Tensor:
        """From a subgraph in which each hop draws some neighbours of every node that the last one added."""
        pairs = []
        reached = frontier = np.unique(targets)
        for _ in range(hops):
            drawn = sample_neighbours(graph, frontier, settings.neighbours, rng).ravel()
            pairs.append([drawn, frontier.repeat(settings.neighbours)])
            frontier = np.setdiff1d(drawn, reached)
            reached = np.union1d(reached, frontier)
        senders, receivers = reached.searchsorted(np.hstack(pairs))
        edges = np.stack(from_pairs(senders, receivers, (len(reached),) * 2).nonzero())
        return run(inputs[reached], edges).index_select(
            0, torch.as_tensor(reached.searchsorted(targets), device=device)
        )

    count = len(inputs)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(rng.integers(2**31))
        embed(np.arange(1))  # lazy layers make their weights now, before the optimizer lists them
        batches = (rng.choice(count, size, replace=False) for size in repeat(min(count, settings.batch_size)))
        _optimise(network.train(), (embed(with_partners(graph, nodes, rng)) for nodes in batches), count, settings)

    network.eval()
    with torch.no_grad():
        if graph.nnz <= MOST_WHOLE_EDGES:
            vectors = run(inputs, np.stack(graph.nonzero()))
        else:
            vectors = torch.cat([embed(np.r_[block]).cpu() for block in blocks(count)])
    return vectors.float().cpu().numpy()


def _input_width(network: nn.Module) -> int:
    """How many features the network takes, as it or its first layer says."""
    first_layer = next((part for part in network.modules() if isinstance(part, MessagePassing | nn.Linear)), None)
    for part in (network, first_layer):
        width = getattr(part, "in_channels", None) or getattr(part, "in_features", None)
        if isinstance(width, int) and width > 0:
            return width
    return DEFAULT_FEATURES
