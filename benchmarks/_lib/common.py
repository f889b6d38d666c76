"""What every benchmark shares: its options, where the real data is, and how results are recorded."""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parents[1]  # benchmarks/
RESULTS = HERE / "results"
LIBRARIES = ["torch", "transformers", "datasets", "numba", "duckdb", "scikit-learn"]


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--quick", action="store_true", help="run in seconds on invented data and record nothing")
    return options


def data(name):
    """The path of one public data set under AUDIENCE_REG_DATA."""
    folder = os.environ.get("AUDIENCE_REG_DATA")
    if not folder or not (Path(folder) / name).exists():
        sys.exit(f"Set AUDIENCE_REG_DATA to a folder that holds {name} (see docs/public-data.md), or pass --quick.")
    return Path(folder) / name


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{cpu}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def commit():
    """The commit that is running, marked if the package or a benchmark differs from it."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=HERE, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "../src", "*.py")
    return (git("rev-parse", "--short", "HEAD") or "unknown") + " with changes" * bool(changed)


COMMIT = commit()  # at the start, since a long run may outlast it


def provenance():
    return {
        "command": shlex.join(
            ["python", Path(sys.argv[0]).resolve().relative_to(HERE.parent).as_posix(), *sys.argv[1:]]
        ),
        "package": version("audience-reg"),
        "commit": COMMIT,
        "hardware": hardware(),
        "cpu_seconds": round(sum(os.times()[:4])),  # this process and its children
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
        (RESULTS / f"{name}.json").write_text(text + "\n", encoding="utf-8")
