"""Run a study through `compare`'s machinery, commit its scores with intervals, and look them up for the tables.

Finished runs are kept under benchmarks/runs/, so a command can be interrupted, or started twice to use two cores.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

from _lib.common import HERE, RESULTS, provenance, result_path

PUBLISHED = json.loads((HERE / "papers" / "published.json").read_text(encoding="utf-8"))
NOT_MEASURED = "not run: no CPU time"
_results = RESULTS


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="audience-reg-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def add_limits(options, seeds):
    add = options.add_argument
    add("--seeds", type=int, default=seeds)
    add("--max_epochs", type=float, help="train for no longer than this; the tables say so")
    add("--max_length", type=int, help="tokens of each article")
    add("--audience_size", type=int)
    add("--bf16", action="store_true")


def seeds(args):
    return range(42, 42 + (1 if args.quick else args.seeds))


def limits(args):
    """The fields of `Run` that the options of `add_limits` set."""
    training = {"num_train_epochs": args.max_epochs, "audience_size": args.audience_size, "bf16": args.bf16}
    training = {name: value for name, value in training.items() if value}
    if args.quick:
        return {"training": {"max_steps": 1, "eval_strategy": "no"}, "max_length": 24}
    return {"training": training, "max_length": args.max_length}


def measure(name, corpus, runs, splits, *, metrics, quick, against=()):
    """Train `runs` and record each cell with its 95% interval. `against` names further pairs, as column changes."""
    from audience_reg.study.compare import run_comparison

    comparison = run_comparison(corpus, runs, splits, output_dir=(scratch() if quick else HERE / "runs") / name)
    scores = comparison.results.groupby([*comparison.arms[0]._fields, "source", "metric"])["value"]
    lone_run = all(len(by_seed) == 1 for by_seed in comparison.outcomes.values())
    lone_run &= all(len(folds) == 1 for folds in comparison.splits.values())
    if lone_run:
        # One run says nothing of other seeds. As five equal runs, its interval covers the test articles alone.
        for arm, by_seed in comparison.outcomes.items():
            comparison.outcomes[arm] = dict.fromkeys(range(5), *by_seed.values())
    cells = []
    for arm in comparison.arms:
        where = {key: value for key, value in arm._asdict().items() if value != "none" or key == "control"}
        if "model" in where:
            where["model"] = Path(arm.model).name
        for source in comparison.sources[arm.split]:
            for metric in (metric for metric in metrics if (*arm, source, metric) in scores.groups):
                each = scores.get_group((*arm, source, metric)).round(4).tolist()
                interval = comparison.estimate(arm, None, metric, source)
                cells.append({**where, "source": source, "metric": metric, **_rounded(interval), "runs": each})
        others = comparison.opponents(arm) if arm.control == "none" else {}
        others |= {next(iter(change.values())): comparison.partner(arm, **change) for change in against}
        for source, (label, other) in product(comparison.sources[arm.split], others.items()):
            if other:
                difference = _rounded(comparison.estimate(arm, other, "macro_f1", source))
                cells.append({**where, "source": source, "metric": f"macro_f1 - {label}", **difference})
    verdicts = [
        {**finding.arm._asdict(), "model": Path(finding.arm.model).name, "verdict": finding.verdict}
        for finding in comparison.findings
    ]
    trained = next((run for run in runs if run.training or run.max_length), runs[0])
    head = {
        **provenance(),
        "data": corpus.name,
        "seeds": sorted({run.seed for run in runs}),
        "intervals": "test articles" if lone_run else "runs and test articles",
        "limits": {**trained.training, **({"max_length": trained.max_length} if trained.max_length else {})},
    }
    save(name, head, {"cells": cells, "verdicts": verdicts}, quick)


def save(name, head, lists, quick):
    """Write a result file with a line for each row of `lists`. After a quick run, `recorded` sees only quick runs."""
    global _results
    path = scratch() / f"{name}.json" if quick else result_path(name)
    _results = path.parent
    parts = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    parts += [f' "{key}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n ]" for key, rows in lists.items()]
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
    recorded.cache_clear()


def _rounded(interval):
    return {name: round(float(value), 4) for name, value in interval._asdict().items()}


@cache
def recorded(name):
    path = _results / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def _find(name, kind, where):
    rows = (recorded(name) or {}).get(kind, [])
    return next((row for row in rows if all(row.get(key, value) == value for key, value in where.items())), None)


def cell(name, setup, metric="macro_f1", *, control="none", source="all", **where):
    return _find(name, "cells", {"setup": setup, "metric": metric, "control": control, "source": source, **where})


def verdict(name, setup, **where):
    return (_find(name, "verdicts", {"setup": setup, **where}) or {}).get("verdict", "")


def share(found):
    """0.712 (0.65–0.77)"""
    return f"{found['estimate']:.3f} ({max(found['low'], 0):.2f}–{min(found['high'], 1):.2f})" if found else ""


def points(found):
    """+1.2 (-0.4 to +2.8)"""
    return (
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * found[key] for key in ("estimate", "low", "high")))
        if found
        else ""
    )


def notes(*names):
    """How each study was run, for the foot of its table."""
    words = {
        "num_train_epochs": "epochs capped at {:g}",
        "max_length": "articles cut to {} tokens",
        "audience_size": "audiences cut to {} users",
        "bf16": "in bf16",
    }
    lines = {}
    for result in filter(None, map(recorded, names)):
        cuts = [words[key].format(value) for key, value in result["limits"].items() if key in words]
        count = len(result["seeds"])
        how = ", ".join([f"{count} seed{'s' * (count > 1)}", *cuts])
        how += " (intervals cover the test articles only)" * (result["intervals"] == "test articles")
        lines[f"- `{result['command']}`: {how}; on {result['hardware']}."] = None
    return "\n".join(lines)
