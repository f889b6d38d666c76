"""List what each recorded benchmark costs.

For docs/generate.py, `pages` puts results/NAME.json between `<!-- results: NAME -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path

from _lib.common import HERE, RESULTS, markdown

BLOCK = re.compile(r"(<!-- results: ([\w.-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def recorded() -> dict[str, dict]:
    return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in sorted(RESULTS.glob("*.json"))}


def table(result: dict) -> str:
    source = f"`{result['command']}`, release {result['package']}, {result['hardware']}."
    return f"{markdown(result['rows'])}\n\n{source}"


def pages() -> dict[Path, str]:
    """What each page that shows results should hold."""
    from papers import audience_paper, unes_paper

    results = recorded()
    studies = getattr(audience_paper, "TABLES", {}) | getattr(unes_paper, "TABLES", {})

    def filled(match: re.Match) -> str:
        start, name, end = match.groups()
        if name in studies:
            return f"{start}{studies[name]()}\n{end}"
        if "rows" not in results.get(name, {}) or "package" not in results[name]:
            return match[0]
        return f"{start}{table(results[name])}\n{end}"

    paths = [HERE.parent / "README.md", *HERE.glob("*.md")]
    return {path: BLOCK.sub(filled, path.read_text(encoding="utf-8")) for path in paths}


def main() -> None:
    # A command may record several results. The time of each includes that of those before it.
    results = sorted(recorded().values(), key=lambda result: result.get("cpu_seconds", 0))
    last = {result["command"]: result for result in results}
    rows = []
    total = 0
    for command, result in sorted(last.items()):
        minutes = result.get("cpu_seconds", 0) / 60
        on_gpu = "NVIDIA" in result["hardware"]
        cost = "needs a GPU" if on_gpu else f"{minutes:.1f}" if minutes else "not recorded"
        rows.append({"Command": command, "Release": result.get("package", ""), "CPU minutes": cost})
        total += 0 if on_gpu else minutes
    print(markdown(rows))
    print(f"\nIn all, {total / 60:.1f} CPU hours.")


if __name__ == "__main__":
    main()
