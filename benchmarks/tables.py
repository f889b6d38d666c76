"""List what each recorded benchmark costs.

For docs/generate.py, `pages` puts results/NAME.json between `<!-- results: NAME -->` and `<!-- end -->`.
A block may name several results, whose rows then share one table.
"""

import json
import re
from pathlib import Path

from _lib.common import HERE, RESULTS, markdown

BLOCK = re.compile(r"(<!-- results: ([\w. -]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def recorded() -> dict[str, dict]:
    return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in sorted(RESULTS.glob("*.json"))}


def table(results: list[dict]) -> str:
    commands: dict[str, dict[str, None]] = {}
    for result in results:
        commands.setdefault(f"release {result['package']}, {result['hardware']}", {})[result["command"]] = None
    sources = [f"`{'`, `'.join(own)}`: {where}." for where, own in commands.items()]
    return "\n\n".join([markdown([row for result in results for row in result["rows"]]), *sources])


def pages() -> dict[Path, str]:
    """What each page that shows results should hold."""
    results = recorded()

    def filled(match: re.Match) -> str:
        start, names, end = match.groups()
        return f"{start}{table([results[name] for name in names.split()])}\n{end}"

    paths = [HERE.parent / "README.md", *HERE.glob("*.md")]
    return {path: BLOCK.sub(filled, path.read_text(encoding="utf-8")) for path in paths}


def main() -> None:
    rows = {}
    minutes: dict[str, float] = {}
    for result in recorded().values():
        command = result["command"]
        cost = "needs a GPU"
        if "NVIDIA" not in result["hardware"]:
            # A command may record several results. The time of each includes that of those before it.
            minutes[command] = max(minutes.get(command, 0), result["cpu_seconds"] / 60)
            cost = f"{minutes[command]:.1f}"
        rows[command] = {"Command": command, "Release": result["package"], "CPU minutes": cost}
    print(markdown([rows[command] for command in sorted(rows)]))
    print(f"\nIn all, {sum(minutes.values()) / 60:.1f} CPU hours.")


if __name__ == "__main__":
    main()
