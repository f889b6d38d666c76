"""DeepWalk (Perozzi, Al-Rfou and Skiena 2014): skip-gram with negative sampling over random walks."""

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.methods.simd import WIDTH, add_scaled, dot, load, new_table, store
from audience_reg.graph.methods.walks import random_walks
from audience_reg.graph.settings import DeepWalkSettings
from audience_reg.graph.sparse import draw, new_state
from audience_reg.parallel import blocks, in_threads, kernel, progress, thread_count

NEGATIVES_PER_PAIR = 5
# Threads update the tables without locks, so their result varies. Fits of fewer steps are quick on one.
STEPS_WORTH_THREADS = 4_000_000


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
    """One pass of SGD over the walks, in place. Both tables come from `new_table`.

    word2vec draws five negatives for each pair. They do not depend on the pair's context, so here each position
    draws `negatives` of them once, weighted to give the same expected gradient from fewer dot products.
    """
    dim = vectors.shape[1]
    targets = np.empty(2 * window + negatives, np.uint32)
    steps = np.zeros(len(targets), np.float32)
    for walk in walks:
        length = len(walk)
        while walk[length - 1] < 0:
            length -= 1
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
            for t in range(count):
                steps[t] = 0
            for column in range(0, dim, WIDTH):
                centre = load(vectors, node, column)
                for t in range(count):
                    steps[t] += dot(centre, load(contexts, targets[t], column))
            push = rate * np.float32(NEGATIVES_PER_PAIR * pairs / negatives)
            for t in range(count):
                chance = sigmoid(steps[t])
                steps[t] = rate * (np.float32(1) - chance) if t < pairs else -push * chance
            for column in range(0, dim, WIDTH):
                moved = centre = load(vectors, node, column)
                for t in range(count):
                    target = targets[t]
                    step = steps[t]
                    context = load(contexts, target, column)
                    moved = add_scaled(moved, step, context)
                    store(contexts, target, column, add_scaled(context, step, centre))
                store(vectors, node, column, moved)


def deepwalk(graph: csr_array, dim: int, settings: DeepWalkSettings, rng: np.random.Generator) -> np.ndarray:
    """(nodes, dim) vectors, centred. Walks are made as they are needed and never all held."""
    size = graph.shape[0]
    vectors, contexts = new_table(size, dim), new_table(size, dim)  # columns beyond `dim` stay zero
    for part in blocks(size):
        vectors[part, :dim] = (rng.random((part.stop - part.start, dim), np.float32) - 0.5) / dim
    # In the long run, a walk visits nodes in proportion to the edges that lead to them.
    visits = np.bincount(graph.indices, minlength=size) ** 0.75
    noise = np.repeat(np.arange(size, dtype=np.uint32), np.ceil(visits * (16 / visits.mean())).astype(np.int64))

    starts = np.concatenate([rng.permutation(size).astype(np.int32) for _ in range(settings.walks)])
    parts = blocks(len(starts), min(512, max(1, len(starts) // 100)))
    seed = int(new_state(rng))

    def work(part: slice) -> None:
        own = np.random.default_rng([seed, part.start])
        walks = random_walks(graph, starts[part], settings.walk_length, own)
        rate = np.float32(settings.learning_rate * (1 - part.start / len(starts)))
        skip_gram(walks, vectors, contexts, noise, settings.window, settings.negatives, rate, new_state(own))

    threads = thread_count() if len(starts) * settings.walk_length > STEPS_WORTH_THREADS else 1
    with progress("DeepWalk", total=len(parts)) as bar:
        for _ in in_threads(work, parts, threads):
            bar.update()
    vectors += contexts  # both tables describe a node, and their mean is less noisy than either
    vectors = np.ascontiguousarray(vectors[:, :dim])
    vectors /= 2
    vectors -= vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    return vectors
