"""Unsupervised training of a two-layer graph network, on a GPU if there is one."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import ClusterGCNConv, SAGEConv

from audience_reg.graph.methods.networks import Batch, Tensors
from audience_reg.graph.settings import NetworkSettings
from audience_reg.parallel import progress


class Network(nn.Module):
    """Two torch-geometric layers: a tanh after the first, and length 1 after the second."""

    def __init__(self, method: str, features: int, hidden: int, dim: int) -> None:
        super().__init__()
        conv = SAGEConv if method == "graphsage" else ClusterGCNConv
        self.first = conv(features, hidden)
        self.second = conv(hidden, dim)

    @staticmethod
    def linears(conv: nn.Module) -> tuple[nn.Linear, nn.Linear]:
        """The maps of the aggregate and of the node's own state."""
        return (conv.lin_l, conv.lin_r) if isinstance(conv, SAGEConv) else (conv.lin_out, conv.lin_root)  # type: ignore[return-value]

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return F.normalize(self.second(torch.tanh(self.first(x, edge_index)), edge_index))

    def on_batch(self, batch: Batch) -> Tensor:
        """The same for a batch's targets, through `embedding_bag`, which makes no tensor per edge."""
        device = next(self.parameters()).device
        arrays = (*batch[:3], batch.mix.indices.astype(np.int64), batch.mix.indptr.astype(np.int64), batch.mix.data)
        inputs, aggregates, targets, indices, offsets, weights = (torch.as_tensor(a, device=device) for a in arrays)
        neighbours, own = self.linears(self.first)
        hidden = torch.tanh(neighbours(aggregates) + own(inputs))
        mixed = F.embedding_bag(indices, hidden, offsets[:-1], mode="sum", per_sample_weights=weights)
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


class SharesNetwork(Network):
    """For users and the articles that they shared, which are the last nodes. It returns the users' vectors.

    An encoder keeps no edges, and so not the users from whom the articles got their hidden state, only that state.
    """

    article_states: Tensor

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        users = len(x) - len(self.article_states)
        hidden = torch.cat([torch.tanh(self.first(x, edge_index)[:users]), self.article_states])
        return F.normalize(self.second(hidden, edge_index)[:users])


def pair_loss(vectors: Tensor, temperature: float) -> Tensor:
    """InfoNCE on unit vectors: each node of the first half must pick its partner among the second half by cosine."""
    nodes, partners = vectors.chunk(2)
    scores = (nodes / temperature) @ partners.T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def train(
    method: str, batches: Iterator[Batch], steps: int, features: int, dim: int, settings: NetworkSettings, seed: int
) -> Tensors:
    """Train one of our two networks on these batches, and return its weights."""
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on as if there had been no fit
        torch.default_generator.manual_seed(seed)
        network = Network(method, features, settings.hidden, dim)
    network.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    with progress(method, total=steps) as bar, torch.enable_grad():
        for batch in islice(batches, steps):
            loss = pair_loss(network.on_batch(batch), settings.temperature)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.update()
    return network.tensors()


def restore(method: str, tensors: Tensors, *, shares: bool = False) -> Network:
    hidden, features = tensors["first.own"].shape
    with torch.random.fork_rng(devices=[]):
        network = (SharesNetwork if shares else Network)(method, features, hidden, len(tensors["second.own"]))
    if shares:
        network.register_buffer("article_states", torch.tensor(tensors["hidden"]))
    network.float().cpu()
    for name, weight in network.tensors().items():
        weight[:] = tensors[name]
    return network.eval()
