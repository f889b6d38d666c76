"""Run every benchmark with `--quick`, each in a fork of this process, so that the libraries are imported once."""

import gc
import importlib
import os
import runpy
import sys
import time
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
SLOW_IMPORTS = ["transformers.trainer", "transformers.pipelines", "datasets", "numba", "sklearn.linear_model"]


def main():
    gc.set_threshold(100_000)
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    scripts = [BENCHMARKS / name for name in sys.argv[1:]] or [
        script for script in sorted(BENCHMARKS.rglob("*.py")) if "parser(__doc__)" in script.read_text(encoding="utf-8")
    ]
    failed = []
    for script in scripts:
        start = time.monotonic()
        if os.fork() == 0:
            sys.argv, sys.path[0] = [str(script), "--quick"], str(script.parent)
            runpy.run_path(str(script), run_name="__main__")
            return
        if os.wait()[1]:
            failed.append(script.name)
        print(f"== {script.name} --quick: {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
