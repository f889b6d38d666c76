"""Write the recorded results into the docs, between `<!-- results: NAME -->` and `<!-- end -->`."""

import argparse
import json
import re
import sys
from pathlib import Path

from _lib import few_labels_report
from _lib.common import HERE, RESULTS, markdown
from papers import audience_paper, unes_paper

BLOCK = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
STUDIES = audience_paper.TABLES | few_labels_report.TABLES | unes_paper.TABLES


def fill(match):
    if match[2] in STUDIES:
        return f"{match[1]}{STUDIES[match[2]]()}\n{match[3]}"
    result = json.loads((RESULTS / f"{match[2]}.json").read_text(encoding="utf-8"))
    return f"{match[1]}{markdown(result['rows'])}\n\n`{result['command']}` on {result['hardware']}.\n{match[3]}"


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("pages", nargs="*", type=Path, help="default: every page under docs/")
    options.add_argument("--check", action="store_true", help="change nothing; fail if a table is out of date")
    args = options.parse_args()
    for page in args.pages or sorted((HERE.parent / "docs").glob("*.md")):
        old = page.read_text(encoding="utf-8")
        new = BLOCK.sub(fill, old)
        if new != old and args.check:
            sys.exit(f"{page.name} differs from the recorded results. Run: python benchmarks/tables.py")
        if new != old:
            page.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
