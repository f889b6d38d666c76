"""The result files of studies, which hold scores with intervals: writing them, looking scores up and showing them."""

import json
from functools import cache

from _lib.common import HERE, RESULTS, markdown, result_path, scratch

PUBLISHED = json.loads((HERE / "papers" / "published.json").read_text(encoding="utf-8"))
NOT_MEASURED = "not measured yet"
# What `cell` looks for where its caller names nothing else.
USUAL = {"control": "none", "source": "all", "selection": "earliest", "post_selection": "newest"}
LIMITS = {
    "num_train_epochs": "epochs capped at {:g}",
    "max_length": "articles cut to {} tokens",
    "max_user_length": "users cut to {} tokens",
    "audience_size": "audiences cut to {} users",
    "training_articles": "{:,} training articles",
    "bf16": "in bf16",
}
_folder = RESULTS  # where this process last saved, and so where it looks scores up


def save(name, head, cells, *, quick, is_whole):
    """Write a result file with a line for each cell, and return its path, which `common.result_path` decides."""
    global _folder
    path = scratch() / f"{name}.json" if quick else result_path(name, is_whole=is_whole)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    lines.append(' "cells": [\n  ' + ",\n  ".join(map(json.dumps, cells)) + "\n ]")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    _folder = path.parent
    recorded.cache_clear()
    return path


def rounded(interval):
    return {name: round(float(value), 4) for name, value in interval._asdict().items()}


@cache
def recorded(name):
    path = _folder / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def first_cell(name, wanted):
    """The first cell of this result that contradicts nothing in `wanted`, or None."""
    for found in (recorded(name) or {}).get("cells", []):
        if all(found.get(key, value) == value for key, value in wanted.items()):
            return found
    return None


def cell(name, setup, metric="macro_f1", **where):
    """One score of a paper's study. A difference has a metric such as "macro_f1 - base"."""
    return first_cell(name, {"setup": setup, "metric": metric, **USUAL, **where})


def share(found):
    """0.712 (0.65–0.77)"""
    if not found:
        return ""
    return f"{found['estimate']:.3f} ({max(found['low'], 0):.2f}–{min(found['high'], 1):.2f})"


def points(found):
    """+1.2 (-0.4 to +2.8)"""
    if not found:
        return ""
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * found[key] for key in ("estimate", "low", "high")))


def claimed_gain(found):
    """The outcome of a claim that a difference is above 0."""
    if not found:
        return NOT_MEASURED
    if found["low"] > 0:
        return f"**Held**: {points(found)}"
    if found["high"] < 0:
        return f"**Did not hold**: {points(found)}"
    return f"**Not confirmed**: {points(found)}"


def claimed_tie(found):
    """The outcome of a claim that a difference is not above 0."""
    if not found:
        return NOT_MEASURED
    if found["low"] > 0:
        return f"**Did not hold**: {points(found)}"
    return f"**No loss shown**: {points(found)}"


def noted_table(rows, names):
    """The rows above a note on each of these studies; or nothing, where there are no rows."""
    return f"{markdown(rows)}\n\n{notes(*names)}" if rows else ""


def notes(*names):
    """How each study was run, for the foot of its table."""
    lines = []
    for result in filter(None, map(recorded, names)):
        how = []
        if "seeds" in result:
            how.append("1 seed" if len(result["seeds"]) == 1 else f"{len(result['seeds'])} seeds")
        how += [LIMITS[key].format(value) for key, value in result.get("limits", {}).items() if key in LIMITS]
        if result.get("intervals") == "test articles":
            how.append("intervals cover the test articles only")
        how.append(f"release {result.get('package', '0.1.0')}")  # the first did not name itself
        lines.append(f"- `{result['command']}`: {', '.join(how)}; on {result['hardware']}.")
    return "\n".join(dict.fromkeys(lines))
