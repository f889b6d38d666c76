"""Print the lower bounds of pyproject.toml as exact pins, torch aside."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in [*project["dependencies"], *project["optional-dependencies"]["dev"]]:
    if ">=" in requirement and not requirement.startswith("torch>="):
        print(requirement.replace(">=", "==", 1))
