"""DeepWalk (Perozzi, Al-Rfou and Skiena 2014): skip-gram with negative sampling over random walks."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from scipy.sparse import csr_array

from audience_reg.graph.settings import DeepWalkSettings
from audience_reg.graph.sparse import draw, new_state, random_walks
from audience_reg.parallel import blocks, in_threads, kernel, progress, thread_count

NEGATIVES_PER_PAIR = 5
# Threads update the tables without locks, so their result varies. Fits of fewer steps are quick on one.
STEPS_WORTH_THREADS = 4_000_000

# The kernel works on so many columns at a time. Nothing checks bounds: its tables must come from `new_table`.
WIDTH = 64
CACHE_LINE = 64  # bytes


def new_table(rows: int, columns: int) -> np.ndarray:
    """(rows, blocks, WIDTH) zeros, with room for `columns`. Rows start on a cache line, so no load straddles two."""
    size = rows * math.ceil(columns / WIDTH) * WIDTH
    memory = np.zeros(size + CACHE_LINE, np.float32)
    return memory[-memory.ctypes.data % CACHE_LINE // 4 :][:size].reshape(rows, -1, WIDTH)


@intrinsic
def _on_stack(_: Any) -> Any:
    """Room for `WIDTH` floats. Unlike an array, it can stay in vector registers, which saves a third of the time."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(types.float32), WIDTH)

    return types.CPointer(types.float32)(), generate


@kernel
def sigmoid(x: np.float32) -> np.float32:
    """The logistic function to within 0.002, by a Padé form of tanh that vectorises."""
    half = min(max(x, np.float32(-9.9)), np.float32(9.9)) * np.float32(0.5)
    square = half * half
    above = np.float32(135135) + square * (np.float32(17325) + square * (np.float32(378) + square))
    below = np.float32(135135) + square * (np.float32(62370) + square * (np.float32(3150) + square * np.float32(28)))
    return np.float32(0.5) + np.float32(0.5) * half * above / below


@kernel
def skip_gram(
    walks: np.ndarray,
    vectors: np.ndarray,
    contexts: np.ndarray,
    noise: np.ndarray,
    window: int,
    negatives: int,
    rate: np.float32,
    state: np.uint64,
) -> None:
    """One pass of SGD over the walks, in place.

    word2vec draws five negatives for each pair. They do not depend on the pair's context, so here each position
    draws `negatives` of them once, weighted to give the same expected gradient from fewer dot products.
    """
    centre = _on_stack()
    moved = _on_stack()
    targets = np.empty(2 * window + negatives, np.uint32)
    steps = np.zeros(len(targets), np.float32)
    for walk in walks:
        length = np.sum(walk >= 0)
        for place in range(length if length > 1 else 0):
            state, shrink = draw(state, window)
            pairs = 0
            for other in range(max(0, place - window + shrink), min(length, place + window - shrink + 1)):
                if other != place:
                    targets[pairs] = walk[other]
                    pairs += 1
            count = pairs + negatives
            for t in range(pairs, count):
                state, choice = draw(state, len(noise))
                targets[t] = noise[choice]

            node = np.uint32(walk[place])
            steps[:] = 0
            for block in range(vectors.shape[1]):
                for k in range(WIDTH):
                    centre[k] = vectors[node, block, k]
                for t in range(count):
                    total = steps[t]
                    for k in range(WIDTH):
                        total += centre[k] * contexts[targets[t], block, k]
                    steps[t] = total
            push = rate * np.float32(NEGATIVES_PER_PAIR * pairs / negatives)
            for t in range(count):
                chance = sigmoid(steps[t])
                steps[t] = rate * (np.float32(1) - chance) if t < pairs else -push * chance
            for block in range(vectors.shape[1]):
                for k in range(WIDTH):
                    moved[k] = centre[k] = vectors[node, block, k]
                for t in range(count):
                    target = targets[t]
                    step = steps[t]
                    for k in range(WIDTH):
                        moved[k] += step * contexts[target, block, k]
                        contexts[target, block, k] += step * centre[k]
                for k in range(WIDTH):
                    vectors[node, block, k] = moved[k]


def deepwalk(graph: csr_array, dim: int, settings: DeepWalkSettings, rng: np.random.Generator) -> np.ndarray:
    """(nodes, dim) vectors, centred. Walks are made as they are needed and never all held."""
    size = graph.shape[0]
    tables = new_table(size, dim), new_table(size, dim)
    vectors, contexts = (table.reshape(size, -1)[:, :dim] for table in tables)  # the other columns stay zero
    vectors[:] = (rng.random((size, dim), np.float32) - 0.5) / dim
    # In the long run, a walk visits nodes in proportion to the edges that lead to them.
    visits = np.bincount(graph.indices, minlength=size) ** 0.75
    noise = np.repeat(np.arange(size, dtype=np.uint32), np.ceil(visits * (16 / visits.mean())).astype(np.int64))

    starts = np.concatenate([rng.permutation(size).astype(np.int32) for _ in range(settings.walks)])
    parts = blocks(len(starts), np.clip(len(starts) // 100, 1, 512))
    seed = int(new_state(rng))

    def work(part: slice) -> None:
        own = np.random.default_rng([seed, part.start])
        walks = random_walks(graph, starts[part], settings.walk_length, own)
        rate = np.float32(settings.learning_rate * (1 - part.start / len(starts)))
        skip_gram(walks, *tables, noise, settings.window, settings.negatives, rate, new_state(own))

    threads = thread_count() if len(starts) * settings.walk_length > STEPS_WORTH_THREADS else 1
    list(progress("DeepWalk", in_threads(work, parts, threads), total=len(parts)))
    vectors += contexts  # both tables describe a node, and their mean is less noisy than either
    vectors -= vectors.mean(axis=0, dtype=np.float64)
    return vectors / 2
