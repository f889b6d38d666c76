"""Each method on BlogCatalog: CPU time against gensim, and micro-F1 for fitted users and for users left out.

Half of the users are labelled, and the defaults were chosen inside that half. Run it on one thread.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from gensim.models import Word2Vec
from sklearn.linear_model import LogisticRegression

from audience_reg.graph import METHODS, FollowGraph, UserGraphEncoder
from audience_reg.graph.sparse import random_walks

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, kept, parser, record


def load(quick):
    if not quick:
        return (pd.read_parquet(data("blogcatalog") / f"{name}.parquet") for name in ("follows", "groups"))
    follower, other = np.random.default_rng(0).integers(120, size=(2, 1500))
    follows = pd.DataFrame({"follower": follower, "followee": follower // 40 * 40 + other % 40})
    return follows, pd.DataFrame({"user_id": np.arange(120), "group": np.arange(120) // 40})


def to_graph(follows):
    return FollowGraph.from_edges(follows["follower"], follows["followee"])


def micro_f1(vectors, member, train, test):
    """DeepWalk's protocol: one-vs-rest logistic regression, and each user gets their true number of groups."""
    models = (LogisticRegression(solver="newton-cholesky").fit(vectors[train], group[train]) for group in member.T)
    scores = np.column_stack([model.decision_function(vectors[test]) for model in models])
    chosen = (-scores).argsort(axis=1).argsort(axis=1) < member[test].sum(axis=1, keepdims=True)
    return 100 * chosen[member[test]].mean()


def by_gensim(graph, users):
    """The seconds of one epoch of skip-gram alone, without walks or vocabulary, and its vectors."""
    rng = np.random.default_rng(0)
    starts = np.concatenate([rng.permutation(graph.num_users) for _ in range(10)])
    walks = graph.user_ids.to_numpy(zero_copy_only=False)[random_walks(graph.edges, starts, 80, rng)].tolist()
    model = Word2Vec(vector_size=64, window=10, sg=1, negative=5, min_count=0, workers=1, epochs=1)
    model.build_vocab(walks)
    start = time.process_time()
    model.train(walks, total_examples=len(walks), epochs=1)
    return time.process_time() - start, model.wv[[str(user) for user in users]]


def by_ours(method, graph, users):
    UserGraphEncoder(method).fit(FollowGraph.from_edges([0, 1, 2], [1, 2, 0]))  # compile and import first
    start = time.process_time()
    encoder = UserGraphEncoder(method).fit(graph)
    return time.process_time() - start, encoder.encode(users)


def main():
    quick = parser(__doc__).parse_args().quick
    follows, groups = load(quick)
    table = pd.crosstab(groups["user_id"], groups["group"])
    users = table.index.to_numpy()
    member = table.to_numpy() > 0
    train, test = np.array_split(np.random.default_rng(0).permutation(len(users)), 2)
    graph = to_graph(follows)

    rows = []
    for method in ["gensim", *METHODS]:
        embed = by_gensim if method == "gensim" else partial(by_ours, method)
        seconds, vectors = kept(method, partial(embed, graph, users))
        row = {"Method": f"`{method}`", "CPU seconds": f"{seconds:.1f}"}
        row["Micro-F1"] = f"{micro_f1(vectors, member, train, test):.1f}"
        if method in METHODS:
            scores = []
            for new in np.array_split(test, 1 if quick else 5):
                encoder = UserGraphEncoder(method).fit(to_graph(follows[~follows.isin(users[new]).any(axis=1)]))
                scores.append(micro_f1(encoder.encode(users, graph), member, train, new))
            row["New users"] = f"{np.mean(scores):.1f}"
        rows.append(row)
    record("graph_blogcatalog", rows, quick)


if __name__ == "__main__":
    main()
