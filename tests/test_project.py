"""Imports go one way, and the public names are there."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import audience_reg
from audience_reg.data import synthetic_corpus
from audience_reg.study.fit import train
from audience_reg.study.setups import Run

ROOT = Path(__file__).parents[1]
ROWS = [
    ["errors", "masking", "parallel"],
    ["linalg", "processes", "storage"],
    ["data", "features", "losses"],
    ["ngrams"],
    ["graph", "models"],
    ["training"],
    ["study"],
    ["cli"],
    ["__main__"],
]
LEVELS = {part: level for level, parts in enumerate(ROWS) for part in parts}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A folder that holds a saved n-gram classifier."""
    folder = tmp_path_factory.mktemp("stock")
    train(synthetic_corpus(200), Run("base", training={"max_steps": 2}), folder / "classifier", split="stratified")
    return folder


def imports():
    """Every (importing module, imported module) of the package, as tuples of names. Imports in functions count."""
    package = ROOT / "src" / "audience_reg"
    files = {file.relative_to(package).with_suffix("").parts: file for file in package.rglob("*.py")}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))) if module != ("__init__",) else ():
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                home = ["audience_reg", *module[: -node.level]] if node.level else []
                names = [".".join([*home, node.module, name]) for name in names]
            for name in [tuple(name.split(".")[1:]) for name in names if name.startswith("audience_reg.")]:
                spellings = [name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")]
                if name != ("__version__",):
                    yield module, next(one for one in spellings if one in files)


def test_imports_run_one_way():
    for module, other in imports():
        assert module[0] == other[0] or LEVELS[other[0]] < LEVELS[module[0]], f"{module} imports {other}"


def test_the_files_and_folders_of_each_folder_import_each_other_without_a_circle():
    graph = TopologicalSorter()
    for module, other in imports():
        depth = next(n for n in range(1, 9) if module[:n] != other[:n])
        graph.add(module[:depth], other[:depth])
    assert len(list(graph.static_order())) > 50  # raises at a circle


def test_the_report_needs_nothing_of_compare():
    assert not [pair for pair in imports() if pair[0][:2] == ("study", "report") and pair[1][1:2] == ("compare",)]


def test_dir_lists_every_public_name():
    assert {"train", "predict", "Run", "teach", "make_splits", "select_audiences"} < set(dir(audience_reg))
    assert all(getattr(audience_reg, name) for name in dir(audience_reg))
    assert audience_reg.train is train


@pytest.mark.parametrize(
    "imports",
    [
        "import audience_reg, sys; assert 'torch' not in sys.modules; from transformers import pipeline",
        "from transformers import pipeline; import audience_reg",
        "import audience_reg, peft; from transformers import pipeline",
    ],
)
def test_importing_the_package_in_any_order_lets_pipeline_load_our_models(stock, imports):
    code = f"{imports}; print(type(pipeline('text-classification', 'classifier').model).__module__)"
    done = subprocess.run([sys.executable, "-c", code], cwd=stock, capture_output=True, text=True, input="")
    assert done.stdout.strip() == "audience_reg.models.ngrams", done.stderr


def test_the_audience_papers_grid_runs_with_the_real_crawl_sample(real_data):
    """The sample has five articles of one class, so the quick mode's generated crawl goes with it."""
    command = [sys.executable, ROOT / "benchmarks" / "papers" / "audience_paper.py", "table2", "--quick"]
    command += ["--models", "cnn", "han", "distilbert", "--data"]
    done = subprocess.run([*command, real_data / "fakenewsnet-crawl-sample.tar.xz"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if re.match(r"\| (CNN|HAN|DistilBERT)\b", line)]
    assert len(rows) == 3 * 4 * 3


@pytest.mark.parametrize("name", sorted(set(audience_reg.__all__) - {"losses"}))
def test_every_public_name_has_a_docstring_with_an_example(name):
    assert ">>> " in getattr(audience_reg, name).__doc__
