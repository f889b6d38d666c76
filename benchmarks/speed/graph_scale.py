"""CPU time and peak memory from a Parquet file of integer edges, at three sizes, each job in its own process."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.graph import FollowGraph, UserGraphEncoder

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record

EDGES_PER_USER = 20
TABLES = {"build": {"relations": "Both relations"}, "embed": {"prone": "ProNE", "graphsage": "GraphSAGE"}}


def write_edges(path, edges):
    """64-bit ids in random order. Four edges in five stay in a community of 500; the rest favour popular users."""
    rng = np.random.default_rng(0)
    users = edges // EDGES_PER_USER
    ids = rng.integers(1, 2**62, users)
    with pq.ParquetWriter(path, pa.schema({"follower": pa.int64(), "followee": pa.int64()})) as writer:
        for start in range(0, edges, 1_000_000):
            size = min(1_000_000, edges - start)
            source = rng.integers(users, size=size)
            near = (source // 500 * 500 + rng.integers(500, size=size)) % users
            target = np.where(rng.random(size) < 0.8, near, (users * rng.random(size) ** 3).astype(np.int64))
            writer.write_table(pa.table({"follower": ids[source], "followee": ids[target]}))


def measure(job, path):
    if job != "relations":  # compile and import first
        UserGraphEncoder(job).fit(FollowGraph.from_edges([0, 1, 2], [1, 2, 0]))
    start = time.process_time()
    table = pq.read_table(path)
    graph = FollowGraph.from_edges(table["follower"], table["followee"])
    del table
    if job == "relations":
        assert graph.adjacency("followers").nnz > graph.adjacency("friends").nnz > 0
    else:
        assert np.isfinite(UserGraphEncoder(job).fit(graph).encode(graph.user_ids[:1000])).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([time.process_time() - start, peak / 1e9]))


def main():
    options = parser(__doc__)
    options.add_argument("--edges", type=int, nargs="+", default=[500_000, 5_000_000, 50_000_000])
    options.add_argument("--job", nargs=2, metavar=("JOB", "FILE"), help="measure one job in this process")
    options.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = options.parse_args()
    if args.job:
        return measure(*args.job)
    rows = {table: [] for table in args.tables}
    for edges in [20_000] if args.quick else args.edges:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "follows.parquet"
            write_edges(path, edges)
            for table in args.tables:
                row = {"Edges": f"{edges:,}", "Users": f"{edges // EDGES_PER_USER:,}"}
                for job, heading in list(TABLES[table].items())[: 1 if args.quick else None]:
                    command = [sys.executable, __file__, "--job", job, str(path)]
                    seconds, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                    row[heading] = f"{seconds:.1f} s, {peak:.2f} GB"
                rows[table].append(row)
    for table in args.tables:
        record(f"graph_scale-{table}", rows[table], args.quick)


if __name__ == "__main__":
    main()
