"""Each method's settings: our defaults, and the sizes and epochs of the UNES paper."""

import math
from dataclasses import dataclass
from typing import Any

from audience_reg.errors import InputError, require_choice


@dataclass(frozen=True)
class ProNESettings:
    iterations: int = 4
    mu: float = 0.2
    theta: float = 0.5


@dataclass(frozen=True)
class DeepWalkSettings:
    walks: int = 10
    walk_length: int = 80
    window: int = 10
    negatives: int = 32
    learning_rate: float = 0.035
    directed: bool = False


@dataclass(frozen=True)
class NetworkSettings:
    hidden: int = 64
    epochs: int = 10
    max_steps: int | None = 500
    batch_size: int = 512
    learning_rate: float = 0.005
    temperature: float = 0.1

    def steps_per_epoch(self, nodes: int) -> int:
        return math.ceil(nodes / self.batch_size)


@dataclass(frozen=True)
class GraphSAGESettings(NetworkSettings):
    neighbours: int = 10


@dataclass(frozen=True)
class ClusterGCNSettings(NetworkSettings):
    epochs: int = 50
    cluster_size: int = 500
    clusters_per_batch: int = 8

    def steps_per_epoch(self, nodes: int) -> int:
        return math.ceil(nodes / (self.cluster_size * self.clusters_per_batch))


Settings = ProNESettings | DeepWalkSettings | NetworkSettings

METHODS: dict[str, type[Settings]] = {
    "prone": ProNESettings,
    "deepwalk": DeepWalkSettings,
    "graphsage": GraphSAGESettings,
    "cluster_gcn": ClusterGCNSettings,
}
OWN_NETWORK = "own_network"  # what an encoder calls the caller's network. It stores the vectors, and not that code.
PAPER: dict[str, dict[str, Any]] = {
    "graphsage": {"hidden": 16, "epochs": 30, "max_steps": None},
    "cluster_gcn": {"hidden": 16, "epochs": 1000, "max_steps": None},
}


def require_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def make_settings(method: str, preset: str | None, given: dict[str, Any]) -> Settings:
    if method != OWN_NETWORK:
        require_choice("graph method", method, METHODS)
    require_choice("preset", preset, [None, "paper"])
    kind = METHODS.get(method, GraphSAGESettings)
    chosen = dict(PAPER.get(method, {})) if preset else {}
    for name, value in given.items():
        require_choice(f"{method} setting", name, vars(kind()))
        match getattr(kind, name):  # the default shows what kind of value it takes
            case bool():
                value = bool(value)
            case float():
                if not isinstance(value, int | float) or not 0 < value < math.inf:
                    raise InputError(f"{name} must be a positive number, not {value!r}.")
                value = float(value)
            case _ if value is not None or name != "max_steps":
                value = require_count(name, value, 2 if name in ("walk_length", "batch_size", "cluster_size") else 1)
        chosen[name] = value
    return kind(**chosen)
