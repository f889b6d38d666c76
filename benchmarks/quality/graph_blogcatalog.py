"""Each method on BlogCatalog: CPU time against gensim, and micro-F1 for fitted users and for users left out.

Half of the users are labelled, and the defaults were chosen inside that half. Run it on one thread.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from gensim.models import Word2Vec
from sklearn.linear_model import LogisticRegression

from audience_reg.graph import METHODS, FollowGraph, UserGraphEncoder
from audience_reg.graph.sparse import random_walks

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record


def load(quick):
    if not quick:
        return (pd.read_parquet(data("blogcatalog") / f"{name}.parquet") for name in ("follows", "groups"))
    rng = np.random.default_rng(0)
    follower = rng.integers(120, size=1500)
    follows = pd.DataFrame({"follower": follower, "followee": follower // 40 * 40 + rng.integers(40, size=1500)})
    return follows, pd.DataFrame({"user_id": np.arange(120), "group": np.arange(120) // 40})


def hits(vectors, member, train, test):
    """DeepWalk's protocol: one-vs-rest logistic regression, and each user gets their true number of groups."""
    models = (LogisticRegression(solver="newton-cholesky").fit(vectors[train], group[train]) for group in member.T)
    scores = np.column_stack([model.decision_function(vectors[test]) for model in models])
    chosen = (-scores).argsort(axis=1).argsort(axis=1) < member[test].sum(axis=1, keepdims=True)
    return (chosen & member[test]).sum()


def gensim_epoch(graph, users):
    """The seconds of one epoch of skip-gram alone, without walks or vocabulary, and its vectors."""
    rng = np.random.default_rng(0)
    starts = np.concatenate([rng.permutation(graph.num_users) for _ in range(10)])
    walks = graph.user_ids.to_numpy(zero_copy_only=False)[random_walks(graph.edges, starts, 80, rng)].tolist()
    model = Word2Vec(vector_size=64, window=10, sg=1, negative=5, min_count=0, workers=1, epochs=1)
    model.build_vocab(walks)
    start = time.process_time()
    model.train(walks, total_examples=len(walks), epochs=1)
    return time.process_time() - start, model.wv[[str(user) for user in users]]


def micro_f1(found, member, test):
    """With the true number of groups, precision, recall and micro-F1 are equal."""
    return 100 * found / member[test].sum()


def left_out_hits(method, follows, users, member, train, parts):
    """Each part of the test users in turn is removed from the graph, and embedded from its edges afterwards."""
    graph = to_graph(follows)
    found = 0
    for part in parts:
        rest = follows[~follows.isin(users[part]).any(axis=1)]
        encoder = UserGraphEncoder(method).fit(to_graph(rest))
        found += hits(encoder.encode(users, graph), member, train, part)
    return found


def to_graph(follows):
    return FollowGraph.from_edges(follows["follower"], follows["followee"])


def timed_fit(method, graph, seed):
    start = time.process_time()
    encoder = UserGraphEncoder(method, seed=seed).fit(graph)
    return time.process_time() - start, encoder


def main():
    quick = parser(__doc__).parse_args().quick
    follows, groups = load(quick)
    table = pd.crosstab(groups["user_id"], groups["group"])
    users = table.index.to_numpy()
    member = table.to_numpy() > 0
    train, test = np.array_split(np.random.default_rng(0).permutation(len(users)), 2)
    graph = to_graph(follows)

    gensim_seconds, vectors = gensim_epoch(graph, users)
    rows = [
        {
            "Method": "gensim, one epoch",
            "CPU seconds": f"{gensim_seconds:.1f}",
            "Times faster": "1",
            "Micro-F1": f"{micro_f1(hits(vectors, member, train, test), member, test):.1f}",
        }
    ]
    for method in METHODS:
        UserGraphEncoder(method).fit(FollowGraph.from_edges([0, 1, 2], [1, 2, 0]))  # compile and import first
        fits = [timed_fit(method, graph, seed) for seed in ([42] if quick else [42, 43, 44])]
        seconds = np.mean([took for took, _ in fits])
        scores = [micro_f1(hits(encoder.encode(users), member, train, test), member, test) for _, encoder in fits]
        left_out = left_out_hits(method, follows, users, member, train, np.array_split(test, 1 if quick else 5))
        rows.append(
            {
                "Method": f"`{method}`",
                "CPU seconds": f"{seconds:.1f}",
                "Times faster": f"{gensim_seconds / seconds:.0f}",
                "Micro-F1": f"{np.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})",
                "Left out of the fit": f"{micro_f1(left_out, member, test):.1f}",
            }
        )
    record("graph_blogcatalog", rows, quick)


if __name__ == "__main__":
    main()
