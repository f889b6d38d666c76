"""DeepWalk (Perozzi, Al-Rfou and Skiena 2014): skip-gram with negative sampling over random walks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from scipy.sparse import csr_array

from audience_reg.graph.settings import DeepWalkSettings
from audience_reg.graph.sparse import draw, new_state, random_walks
from audience_reg.parallel import blocks, in_threads, kernel, progress, thread_count

NEGATIVES_PER_PAIR = 5
# Threads update the tables without locks, so their result varies. Fits of fewer steps are quick on one.
STEPS_WORTH_THREADS = 4_000_000

# A value of 64 floats for the kernel, which stays in vector registers from one statement to the next. Plain loops write
# each partial sum back to memory, and take a third longer. LLVM cuts these values to the processor's width.
# Nothing checks bounds: tables must be C-contiguous float32, and a multiple of `WIDTH` wide.
WIDTH = 64
CACHE_LINE = 64  # bytes
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_FAST = ("fast",)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes("Lanes")
_TABLE = types.float32[:, ::1]


def new_table(rows: int, columns: int) -> np.ndarray:
    """Zeros, widened to a multiple of `WIDTH`. Rows start on a cache line, so that no load straddles two."""
    columns = -(-columns // WIDTH) * WIDTH
    memory = np.zeros(rows * columns + CACHE_LINE // 4, np.float32)
    return memory[-memory.ctypes.data % CACHE_LINE // 4 :][: rows * columns].reshape(rows, columns)


def _address(context: Any, builder: Any, table: Any, row: Any, column: Any) -> Any:
    array = context.make_array(_TABLE)(context, builder, table)
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, _TABLE, array, [row, column]), _VECTOR.as_pointer()
    )


@intrinsic
def load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """table[row, column : column + WIDTH]"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, *values), align=4)

    return _LANES(_TABLE, types.intp, types.intp), generate


@intrinsic
def store(_: Any, table: Any, row: Any, column: Any, x: Any) -> Any:
    """table[row, column : column + WIDTH] = x"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, *values[:3]), align=4)
        return context.get_dummy_value()

    return types.void(_TABLE, types.intp, types.intp, _LANES), generate


@intrinsic
def add_scaled(_: Any, x: Any, factor: Any, y: Any) -> Any:
    """x + factor * y"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        x, factor, y = values
        first = builder.insert_element(_VECTOR(ir.Undefined), factor, ir.IntType(32)(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))
        return builder.fadd(x, builder.fmul(repeated, y, flags=_FAST), flags=_FAST)

    return _LANES(_LANES, types.float32, _LANES), generate


@intrinsic
def dot(_: Any, x: Any, y: Any) -> Any:
    """x @ y"""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        total = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f32")
        return builder.call(total, [ir.FloatType()(0), builder.fmul(*values, flags=_FAST)], fastmath=_FAST)

    return types.float32(_LANES, _LANES), generate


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
    tables = new_table(size, dim), new_table(size, dim)
    vectors, contexts = (table[:, :dim] for table in tables)  # the other columns stay zero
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
