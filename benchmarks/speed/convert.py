"""CPU time and peak memory of converting a CSV corpus to Parquet, at two sizes ten times apart."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record


def invent(folder, shares):
    """Tables with ids as long as Twitter's, in no order, with one user for 10 shares and one article for 100."""
    articles, users = shares // 100, shares // 10
    queries = {
        "articles": f"""SELECT 'article-' || i AS id, repeat(md5(i::VARCHAR) || ', ', 30) AS text,
            if(i % 3 = 0, 'fake', 'real') AS label FROM range({articles}) t(i)""",
        "users": f"""SELECT 1000000000000000000 + i AS id, repeat(md5(i::VARCHAR), 3) AS description
            FROM range({users}) t(i)""",
        "shares": f"""SELECT 'article-' || hash(i || 'a') % {articles} AS article_id,
            1000000000000000000 + hash(i || 'u') % {users} AS user_id, 1200000000000000000 + i AS id,
            TIMESTAMP '2020-01-01' + to_seconds(hash(i || 't') % 30000000) AS time FROM range({shares}) t(i)""",
    }
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute("SET enable_progress_bar = false")
        for name, query in queries.items():
            db.sql(query).write_csv(str(folder / f"{name}.csv"))


def convert(folder):
    os.environ["AUDIENCE_REG_CACHE"] = str(folder / "cache")
    from audience_reg.data import Corpus

    start = time.process_time()
    corpus = Corpus.load(folder)
    corpus.save(folder / "converted")
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak, len(corpus.shares) + sum(corpus.skipped.values()), len(corpus.users)


def in_new_process(function, *arguments):
    """Peak memory belongs to a process, so each step gets its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    args = parser(__doc__).parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rows, times = [], []
    for shares in (1_000, 10_000) if args.quick else (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            in_new_process(invent, folder, shares)
            size = sum(path.stat().st_size for path in folder.iterdir())
            seconds, peak, read, users = in_new_process(convert, folder)
        assert read == shares, "every share must be kept or counted as skipped"
        times.append(seconds)
        rows.append(
            {
                "Shares": f"{shares:,}",
                "Users": f"{users:,}",
                "CSV (MB)": f"{size / 1e6:,.0f}",
                "CPU seconds": f"{seconds:.1f}",
                "Time ratio": f"{seconds / times[0]:.1f}",
                "Peak memory (GB)": f"{peak / 1e9:.2f}",
            }
        )
    record("convert", rows, args.quick)


if __name__ == "__main__":
    main()
