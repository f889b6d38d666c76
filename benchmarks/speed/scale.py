"""What do large inputs cost? Each command runs as a new process with one thread and an empty cache. It needs Linux.

label      `label` on generated corpora of two sizes
train      the default `train` on one
processes  `label` in one process on one core, and in two on a core each. It is in wall time, so keep the machine idle
classes    `label` with 1,000 classes
sample     `sample` on congress-bills, of which half is labelled
tables     `convert` on CSV files
graph      `embed` on a table of follows

Run it with --quick first, which compiles the loops.
"""

import filecmp
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import cpu_seconds, data, kept, parser, record

from audience_reg import cli

QUICK = "--quick" in sys.argv
LABELS = 256
SHARES = 10  # of an article, on average
USERS = 5  # for each article
TOPICS = 200
WORDS = 62  # of an article, before it is cut to
CHARACTERS = 250
BLOCK = 20_000  # articles that are generated at a time


def vocabulary():
    """The distinct words of gossipcop, and its running text as their numbers."""
    if QUICK:
        return pa.array([f"word{number}" for number in range(500)]), np.arange(500)
    texts = pq.read_table(data("gossipcop") / "articles.parquet")["text"].combine_chunks()
    words = pc.list_flatten(pc.utf8_split_whitespace(texts)).dictionary_encode()
    return words.dictionary, words.indices.to_numpy()


def sentences(words, chosen):
    lists = pa.FixedSizeListArray.from_arrays(words.take(chosen.ravel()).cast(pa.string()), chosen.shape[1])
    return pc.utf8_slice_codeunits(pc.binary_join(lists.cast(pa.list_(pa.string())), " "), 0, CHARACTERS)


def draw_users(rng, classes, users, loyalty):
    """Even ids lean to one class and odd ids to the other. The user of rank r is drawn in proportion to 1 / r."""
    ranks = (20 * ((users / 40 + 1) ** rng.random(len(classes)) - 1)).astype(np.int64)
    return 10**9 + 2 * ranks + np.where(rng.random(len(classes)) < loyalty, classes, rng.integers(2, size=len(classes)))


def invent(folder, articles, write=pq.write_table, suffix="parquet"):
    """Write a corpus, and return its true classes. An article's topic gives a tenth of its words, and leans to one."""
    rng = np.random.default_rng(0)
    words, running = vocabulary()
    own_words = rng.integers(len(words), size=(TOPICS, 30))
    truth = rng.integers(2, size=articles)
    for start in range(0, articles, BLOCK):
        ids = np.arange(start, min(start + BLOCK, articles))
        shape = (len(ids), WORDS)
        topics = 2 * rng.integers(TOPICS // 2, size=len(ids)) + (truth[ids] ^ (rng.random(len(ids)) < 0.15))
        topical = own_words[topics[:, None], rng.integers(30, size=shape)]
        texts = sentences(words, np.where(rng.random(shape) < 0.1, topical, rng.choice(running, shape)))
        labels = pa.array(np.array(["fake", "real"])[truth[ids]], mask=ids >= LABELS)
        sizes = rng.lognormal(0, 1, len(ids))
        shared = rng.choice(ids, SHARES * len(ids), p=sizes / sizes.sum())
        tables = {
            "articles": {"id": ids, "text": texts, "label": labels},
            "shares": {"article_id": shared, "user_id": draw_users(rng, truth[shared], USERS * articles, 0.5)},
        }
        for name, columns in tables.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            write(pa.table(columns), folder / name / f"{start:09d}.{suffix}")
    return truth


def run(*arguments, launcher=()):
    """The cost of a command. Its memory is that of its largest process, as sampled ten times a second."""
    began = time.perf_counter()
    used = cpu_seconds()
    peak = np.zeros(2)
    if QUICK and not launcher:  # spares the imports
        cli.main(list(map(str, arguments)))
    else:
        with tempfile.TemporaryDirectory() as cache:
            command = list(map(str, [sys.executable, *launcher, "-m", "audience_reg", *arguments]))
            process = psutil.Popen(command, env=os.environ | {"AUDIENCE_REG_CACHE": cache, "OMP_NUM_THREADS": "1"})
            while process.poll() is None:
                with suppress(psutil.Error):  # it has just ended
                    for one in process.children() if launcher else [process]:
                        memory = one.memory_info()
                        peak = np.maximum(peak, [memory.rss, memory.rss - memory.shared])
                time.sleep(0.1)
        if process.returncode:
            sys.exit(f"Failed: {' '.join(command)}")
    return {
        "Seconds": round(time.perf_counter() - began, 1),
        "CPU seconds": round(cpu_seconds() - used, 1),
        "Peak memory (GB)": round(peak[0] / 1e9, 2),
        "Private memory (GB)": round(peak[1] / 1e9, 2),
    }


def cost(*arguments):
    found = run(*arguments)
    return {name: found[name] for name in ("CPU seconds", "Peak memory (GB)")}


def accuracy(lines, truth):
    found = pd.read_json(lines, lines=True)[LABELS:]
    return round(100 * np.mean((found["label"] == "real") == truth[found["id"]]), 1)


def label(folder, articles):
    truth = invent(folder / "corpus", articles)
    found = cost("label", folder / "corpus", "--output", folder / "lines.jsonl")
    return [{"Articles": f"{articles:,}", **found, "Accuracy": accuracy(folder / "lines.jsonl", truth)}]


def train(folder, articles):
    invent(folder / "corpus", articles)
    no_folds = ["--split", "stratified", "--validation_size", 0.2] if QUICK else []
    found = cost("train", folder / "corpus", "--output_dir", folder / "model", *no_folds)
    return [{"Articles": f"{articles:,}", **found}]


def processes(folder, articles):
    truth = invent(folder / "corpus", articles)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
    # `--multi_gpu` is what starts several processes, on CPUs too.
    two = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, *place]
    rows = []
    for count, launcher in enumerate([(), two], 1):
        lines = folder / f"{count}.jsonl"
        found = run("label", folder / "corpus", "--output", lines, launcher=launcher)
        assert filecmp.cmp(lines, folder / "1.jsonl", shallow=False), "two processes must write what one does"
        rows.append({"Articles": f"{articles:,}", "Processes": count, **found, "Accuracy": accuracy(lines, truth)})
    return [row | {"Speed-up": round(rows[0]["Seconds"] / row["Seconds"], 2)} for row in rows]


def classes(folder, count):
    """Four labelled texts of 20 words for each class, which has ten words of its own."""
    rng = np.random.default_rng(0)
    words, running = vocabulary()
    truth = np.arange(4 * count) % count
    shape = (len(truth), 20)
    own = rng.integers(len(words), size=(count, 10))[truth[:, None], rng.integers(10, size=shape)]
    texts = sentences(words, np.where(rng.random(shape) < 0.3, own, rng.choice(running, shape)))
    articles = {"id": np.arange(len(truth)), "text": texts, "label": [f"class {number}" for number in truth]}
    pq.write_table(pa.table(articles), folder / "articles.parquet")
    found = cost("label", folder / "articles.parquet", "--output", folder / "lines.jsonl")
    return [{"Classes": f"{count:,}", "Texts": f"{len(truth):,}", **found}]


def sample(folder, size):
    if QUICK:
        invent(folder / "corpus", 400)
    else:
        (folder / "corpus").mkdir()
        shutil.copy(data("congress-bills") / "shares.parquet", folder / "corpus")
        articles = pd.read_parquet(data("congress-bills") / "articles.parquet")
        articles.loc[::2, "label"] = None
        articles.to_parquet(folder / "corpus" / "articles.parquet")
    return [{"Drawn": size, **cost("sample", folder / "corpus", "--size", size, "--output", folder / "sheet.csv")}]


def tables(folder, articles):
    invent(folder / "corpus", articles, pyarrow.csv.write_csv, "csv")
    megabytes = sum(file.stat().st_size for file in folder.rglob("*.csv")) // 10**6
    found = cost("convert", folder / "corpus", "--output_dir", folder / "converted")
    return [{"Articles": f"{articles:,}", "Shares": f"{SHARES * articles:,}", "CSV (MB)": megabytes, **found}]


def graph(folder, users):
    rng = np.random.default_rng(0)
    followers = rng.integers(users, size=20 * users)
    follows = {"follower": 10**9 + followers, "followee": draw_users(rng, followers % 2, users, 0.8)}
    pq.write_table(pa.table(follows), folder / "follows.parquet")
    found = cost("embed", folder / "follows.parquet", "--output_dir", folder / "encoder")
    return [{"Users": f"{users:,}", "Follows": f"{len(followers):,}", **found}]


# Each part with its sizes, and its size in a quick run.
PARTS = {
    "label": (label, [100_000, 1_000_000], 400),
    "train": (train, [100_000], 300),
    "processes": (processes, [500_000], 400),
    "classes": (classes, [1000], 10),
    "sample": (sample, [50], 10),
    "tables": (tables, [500_000], 400),
    "graph": (graph, [250_000], 200),
}


def measured(part, size):
    with tempfile.TemporaryDirectory() as folder:
        return part(Path(folder), size)


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help="default: all, but no launch in a quick run")
    for name in options.parse_args().parts or [name for name in PARTS if not QUICK or name != "processes"]:
        part, sizes, quick_size = PARTS[name]
        rows = []
        for size in [quick_size] if QUICK else sizes:
            rows += kept(f"{name}-{size}", partial(measured, part, size))
        record(f"scale-{name}", rows, QUICK)


if __name__ == "__main__":
    main()
