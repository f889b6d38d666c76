"""How does `label` scale: with the number of articles under a cap on memory, and with processes and machines?

articles   CPU time and peak memory of the command, with what it may allocate capped at 6 GB (`ulimit -d`)
processes  one process on one core against two on a core each, in wall time; run it on an idle Linux machine
machines   whether a launch as two machines, on loopback, writes the same bytes as one process

Each generated article has 250 characters of real words and 10 shares. 256 articles are labelled.
"""

import filecmp
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from teacher_scale import LABELS, in_new_process, invent

SHARES = 10
CHARACTERS = 250
CAP = 6 * 10**9
TWO_PARTS = 200_000


@contextmanager
def generated(articles, quick):
    """A folder with `corpus` and `truth.npy`."""
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(invent, Path(scratch), articles, False, quick, SHARES, 0, CHARACTERS)
        yield Path(scratch)


def start(folder, name, launcher=(), *, cores=None, cap=None, cache="cache"):
    """`label`, writing to `name` in the folder. Its cache is the folder's own, so the first run reads the files."""

    def limit():
        if cores:
            os.sched_setaffinity(0, cores)
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    command = [sys.executable, *launcher, "-m", "audience_reg", "label", folder / "corpus", "--output", folder / name]
    environment = os.environ | {"AUDIENCE_REG_CACHE": str(folder / cache), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(list(map(str, command)), env=environment, preexec_fn=limit)


def finish(process):
    """Wait for it, and return what it used."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`label` failed with the status {status}.")
    return usage


def accelerate(*options):
    """`--multi_gpu` is what starts several processes, on CPUs too."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    place = ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, *place, *options]


def accuracy(folder, name):
    truth = np.load(folder / "truth.npy")
    with (folder / name).open() as file:
        right = [(line["label"] == "real") == truth[int(line["id"])] for line in map(json.loads, file)]
    assert len(right) == len(truth)
    return f"{100 * np.mean(right[LABELS:] or right):.1f}"


def same_bytes(folder, first, second):
    return "yes" if filecmp.cmp(folder / first, folder / second, shallow=False) else "no"


def articles(quick):
    first_cost = None
    for count in [300] if quick else [TWO_PARTS, 2_000_000]:
        with generated(count, quick) as folder:
            usage = finish(start(folder, "lines.jsonl", cap=CAP))
            seconds = usage.ru_utime + usage.ru_stime
            first_cost = first_cost or seconds / count
            row = {
                "Articles": f"{count:,}",
                "CPU seconds": f"{seconds:.0f}",
                "Time per article, against the first row": f"{seconds / count / first_cost:.2f}",
                "Peak memory, mapped files included (GB)": f"{usage.ru_maxrss * 1024 / 1e9:.1f}",
                "Accuracy": accuracy(folder, "lines.jsonl"),
            }
        print(row, file=sys.stderr, flush=True)
        yield row


def processes(quick):
    cores = sorted(os.sched_getaffinity(0))
    with generated(300 if quick else TWO_PARTS, quick) as folder:
        seconds = []
        for name, launcher, count in [("one", (), 1), ("two", accelerate(), 2)]:
            began = time.perf_counter()
            finish(start(folder, f"{name}.jsonl", launcher, cores=cores[:count], cache=name))
            seconds.append(time.perf_counter() - began)
        yield {
            "Articles": f"{TWO_PARTS:,}",
            "One process (s)": f"{seconds[0]:.1f}",
            "Two processes (s)": f"{seconds[1]:.1f}",
            "Ratio": f"{seconds[0] / seconds[1]:.2f}",
            "Same output": same_bytes(folder, "one.jsonl", "two.jsonl"),
        }


def machines(quick):
    count = 300 if quick else 110_000
    with generated(count, quick) as folder:
        finish(start(folder, "one.jsonl"))
        launcher = accelerate("--num_machines", 2)
        ranks = [start(folder, "two.jsonl", [*launcher, "--machine_rank", rank], cache=str(rank)) for rank in (0, 1)]
        for process in ranks:
            finish(process)
        yield {
            "Articles": f"{count:,}",
            "Two machines give the output of one": same_bytes(folder, "one.jsonl", "two.jsonl"),
        }


def main():
    parts = {part.__name__: part for part in (articles, processes, machines)}
    options = parser(__doc__)
    options.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; default: all, or the first if quick"
    )
    args = options.parse_args()
    for name in args.parts or (["articles"] if args.quick else parts):
        record(f"label_scale-{name}", list(parts[name](args.quick)), args.quick)


if __name__ == "__main__":
    main()
