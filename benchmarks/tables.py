"""Put the recorded results into the pages, between `<!-- results: NAME -->` and `<!-- end -->`.

NAME is a file in results/, or a table that a study's script builds from its files. `python docs/generate.py` writes
the pages. A result that no page shows yet goes at the end of README.md, so that none is ever missing.
"""

import ast
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

from _lib import few_labels_report
from _lib.common import HERE, RESULTS, markdown
from papers import audience_paper, unes_paper

BLOCK = re.compile(r"(<!-- results: ([\w.-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
STUDIES = audience_paper.TABLES | few_labels_report.TABLES | unes_paper.TABLES
INDEX = HERE / "README.md"
NO_RESULT = "*Not measured yet.*"
FIRST_RELEASE = "0.1.0"  # its results do not name their release


def recorded() -> dict[str, dict]:
    return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in sorted(RESULTS.glob("*.json"))}


def release(result: dict) -> str:
    return result.get("package", FIRST_RELEASE)


def releases(results: list[dict]) -> str:
    return " and ".join(sorted({release(result) for result in results}))


def cost(results: list[dict]) -> str:
    if not all("cpu_seconds" in result for result in results):
        return "not recorded"
    seconds = sum(result["cpu_seconds"] for result in results)
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def table(result: dict) -> str:
    source = f"`{result['command']}`, with release {release(result)}, on {result['hardware']}."
    return f"{markdown(result['rows'])}\n\n{source}" if "rows" in result else source


def fill(text: str, contents: dict[str, str]) -> str:
    def block(match: re.Match) -> str:
        start, name, end = match.groups()
        content = (STUDIES[name]() or NO_RESULT) if name in STUDIES else contents.get(name, NO_RESULT)
        return f"{start}{content}\n{end}" if content else start + end

    return BLOCK.sub(block, text)


def link(title: str, page: Path) -> str:
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{title}]({page.name}#{anchor})"


def places(filled: dict[Path, str], results: dict[str, dict]) -> dict[str, str]:
    """A link to the section that shows each result, in the pages' order. A section's title is its question."""
    named = {match[2] for text in filled.values() for match in BLOCK.finditer(text)}
    found = {}
    for page, text in filled.items():
        for section in re.split(r"^#+ ", text, flags=re.MULTILINE)[1:]:
            title = section.partition("\n")[0]
            blocks = {match[2]: match[0] for match in BLOCK.finditer(section)}
            studies = "".join(block for name, block in blocks.items() if name in STUDIES)
            for name, result in results.items():
                if name in blocks or (name not in named and f"`{result['command']}`" in studies):
                    found.setdefault(name, link(title, page))
    return found


def question(result: dict) -> str:
    """The first line of the script that recorded it."""
    script = HERE.parent / shlex.split(result["command"])[1]
    return ast.get_docstring(ast.parse(script.read_text(encoding="utf-8"))).partition("\n")[0]


def index_table(links: dict[str, str], results: dict[str, dict]) -> str:
    """One row for each section and command. A command may have recorded several files."""
    groups = defaultdict(list)
    for name, place in links.items():
        command = results[name]["command"].removeprefix("python benchmarks/")
        groups[place, command].append(results[name])
    return markdown(
        [
            {"Question": place, "Command": f"`{command}`", "CPU time": cost(group), "Release": releases(group)}
            for (place, command), group in groups.items()
        ]
    )


def pages() -> dict[Path, str]:
    """What each page that shows results should hold."""
    results = recorded()
    contents = {name: table(result) for name, result in results.items()}
    index = INDEX.read_text(encoding="utf-8")
    listed = dict.fromkeys(re.findall(r"^\| \[.*?\]\(([\w-]+\.md)\)", index, flags=re.MULTILINE))
    filled = {HERE / name: fill((HERE / name).read_text(encoding="utf-8"), contents) for name in listed}

    links = places(filled, results)
    unplaced = [name for name in results if name not in links]
    links |= {name: link(name, INDEX) for name in unplaced}
    own = {
        "index": index_table(links, results),
        "unplaced": "\n\n".join(f"### {name}\n\n{question(results[name])}\n\n{contents[name]}" for name in unplaced),
    }
    few_labels = [result for name, result in results.items() if re.match("few_labels-(?!setfit)", name)]
    contents["few-labels-release"] = f"Measured with release {releases(few_labels)}."
    front_page = HERE.parent / "README.md"
    return {**filled, INDEX: fill(index, own), front_page: fill(front_page.read_text(encoding="utf-8"), contents)}
