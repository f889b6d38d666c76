"""What every benchmark shares: its options, where the real data is, and how results are recorded."""

import argparse
import atexit
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import joblib
import psutil
from filelock import FileLock

HERE = Path(__file__).resolve().parents[1]  # benchmarks/
RESULTS = HERE / "results"
UNRECORDED = HERE / "runs" / "unrecorded"
LIBRARIES = ["torch", "transformers", "datasets", "numba", "duckdb", "scikit-learn"]

# What this process has read.
_data_sets = set()
_own_paths = []
_reused_seconds = {}


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--quick", action="store_true", help="run in seconds on invented data and record nothing")
    return options


@cache
def scratch():
    """A folder that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="audience-reg-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def cpu_seconds():
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def kept(key, compute):
    """What `compute()` returns. It is kept under this key, so that a stopped script goes on where it was."""
    runs = scratch() if "--quick" in sys.argv else HERE / "runs"
    path = runs / version("audience-reg") / Path(sys.argv[0]).stem / key
    with FileLock(f"{path}.lock"):
        if path.exists():
            result, process, seconds = joblib.load(path)
            if process != os.getpid():
                _reused_seconds[key] = seconds
            return result
        start = cpu_seconds()
        result = compute()
        seconds = cpu_seconds() - start
        joblib.dump((result, os.getpid(), seconds), f"{path}.unfinished")
        Path(f"{path}.unfinished").replace(path)
    print(f"{key}: {seconds:.1f} CPU seconds", flush=True)
    return result


def data(name):
    """The path of one data set of benchmarks/data.py, which is downloaded and built if it is not there yet."""
    from _lib.corpora import store
    from _lib.corpora.sources import SourceError

    name = name.removesuffix(store.PACKED)
    try:
        path = store.ensure(name)
    except SourceError as error:
        sys.exit(str(error))
    if name in store.DATA_SETS:
        _data_sets.add(name)
    return path


def own_data(path):
    """The path of data that the caller brings. What is measured on it is not recorded."""
    _own_paths.append(str(path))
    return path


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    machine = f"{cpu}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return f"{torch.cuda.get_device_name()} with {machine}"
    return machine


def has_bf16(device=None):
    """Whether this device, or else the one that `Trainer` takes, computes in bf16. Imitating it is far slower."""
    import torch

    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def commit():
    """The commit that is running, marked if the package or a benchmark differs from it."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=HERE, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "../src", "*.py")
    head = git("rev-parse", "--short", "HEAD") or "unknown"
    return f"{head} with changes" if changed else head


COMMIT = commit()  # at the start, since a long run may outlast it


def provenance():
    script = Path(sys.argv[0]).resolve().relative_to(HERE.parent).as_posix()
    return {
        "command": shlex.join(["python", script, *sys.argv[1:]]),
        "package": version("audience-reg"),
        "commit": COMMIT,
        "hardware": hardware(),
        "cpu_seconds": round(cpu_seconds() + sum(_reused_seconds.values())),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}},
    }


def markdown(rows):
    """A table from dicts whose keys are its headings."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    lines = [headings, ["---"] * len(headings), *([str(row.get(key, "")) for key in headings] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def record(name, rows, quick):
    """Print the rows and, unless this is a quick run, keep them for `tables.py` to put in the docs."""
    print(markdown(rows))
    if not quick:
        text = json.dumps({**provenance(), "rows": rows}, indent=1, ensure_ascii=False)
        result_path(name).write_text(text + "\n", encoding="utf-8")


def result_path(name):
    """Where this run's result goes: into results/, unless it is on other data than the benchmarks'."""
    from _lib.corpora import store

    reasons = [f"{path} is not the benchmarks' data" for path in _own_paths]
    reasons += filter(None, map(store.difference, sorted(_data_sets)))
    if not reasons:
        return RESULTS / f"{name}.json"
    UNRECORDED.mkdir(parents=True, exist_ok=True)
    print(f"Not recorded, since {'; '.join(reasons)}. The result is in {UNRECORDED}.")
    return UNRECORDED / f"{name}.json"
