"""The docs' snippets run and print what the pages show, links lead somewhere, and generated pages are up to date.

A `text` block right after a snippet shows what it prints, or a part of that. In it, `...` stands for anything, and a
number with decimals may be a little off, as it is on another processor. `<!-- not run: why -->` skips a snippet.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tiny
from docs_data import MINILM, ROOT, write_tutorial_data
from markdown_it import MarkdownIt

from audience_reg import Run, cli, train
from audience_reg.cli.options import COMMANDS
from audience_reg.data import synthetic_corpus

MANUAL = sorted(ROOT.glob("docs/*.md"))
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *MANUAL,
    *REFERENCE,
    *sorted(ROOT.glob("benchmarks/*.md")),
    ROOT / "examples/README.md",
]
SNIPPET = re.compile(
    r"(?P<skipped><!-- not run: [^\n]*-->\n)?^```(?P<language>python|bash)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<shown>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)
DECIMAL = r"\d+\.\d+"


class Snippet(NamedTuple):
    language: str
    code: str
    shown: str | None


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def snippets(page):
    """The manual's commands are run too. Those of other pages name data that the reader brings."""
    languages = ("python", "bash") if page in MANUAL else ("python",)
    found = SNIPPET.finditer(page.read_text(encoding="utf-8"))
    return [
        Snippet(one["language"], one["code"], one["shown"])
        for one in found
        if not one["skipped"] and one["language"] in languages
    ]


def shows(shown, printed):
    parts = [r"\s*".join(map(re.escape, part.split())) for part in shown.split("...")]
    pattern = re.sub(r"\d+\\\.\d+", lambda _: f"({DECIMAL})", ".*?".join(parts))
    match = re.search(pattern, printed, re.DOTALL)
    if match is None:
        return False
    expected = [float(number) for number in re.findall(DECIMAL, shown)]
    return [float(number) for number in match.groups()] == pytest.approx(expected, rel=0.05, abs=0.05)


def run_command(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program == "audience-reg":
        cli.main(words)
    elif program == "python":
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    else:
        print(subprocess.run([program, *words], capture_output=True, text=True, check=True).stdout)


@pytest.fixture(scope="module")
def reference_data(tmp_path_factory):
    """What the look-up pages take for granted."""
    folder = tmp_path_factory.mktemp("reference")
    synthetic_corpus(200).save(folder / "corpus")
    train(folder / "corpus", Run(training={"max_steps": 2}), folder / "classifier")
    tiny.classifier().base_model.save_pretrained(folder / "minilm")
    tiny.tokenizer().save_pretrained(folder / "minilm")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=name_of)
def test_snippets_print_what_the_page_shows(page, request, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    if page not in MANUAL:
        shutil.copytree(request.getfixturevalue("reference_data"), tmp_path, dirs_exist_ok=True)
    elif page.name != "tutorial.md":
        write_tutorial_data()
    namespace = {"__name__": "docs"}
    for language, code, shown in snippets(page):
        assert shown or "print(" not in code, f"The page does not show what this prints:\n{code}"
        capsys.readouterr()
        caplog.clear()
        code = code.replace(MINILM, "minilm")
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line, monkeypatch)
        output = capsys.readouterr()
        printed = "\n".join([*caplog.messages, output.err, output.out])
        assert shows(shown or "", printed), f"{code}\nThe page shows:\n{shown}\nIt printed:\n{printed}"


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("Found 7 scams.\nScore 0.81 in all", True),
        ("First a log. Found 7 scams, and more. Score 0.83", True),
        ("Found 8 scams. Score 0.81", False),
        ("Found 7 scams. Score 0.61", False),
        ("Score 0.81. Found 7 scams.", False),
    ],
)
def test_output_may_differ_only_in_gaps_and_last_digits(printed, same):
    assert shows("Found 7 scams...\nScore 0.81", printed) is same


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_table_is_shown_as_one(page):
    assert "|---" not in MarkdownIt().enable("table").render(page.read_text(encoding="utf-8")).replace(" ", "")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert heading in anchors, f"{path}#{heading}"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_names_every_option(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    options = set(re.findall(r"--(\w+)", capsys.readouterr().out)) - {"help", "num_train_epochs", "bf16"}
    commands = (ROOT / "docs/reference/cli.md").read_text(encoding="utf-8")
    trainer = (ROOT / "docs/reference/trainer.md").read_text(encoding="utf-8")
    compare = (ROOT / "docs/reference/compare.md").read_text(encoding="utf-8")
    named = set(re.findall(r"--(\w+)", commands)) | set(re.findall(r"`(\w+)`", trainer + compare))
    assert not options - named


def test_generated_pages_are_up_to_date():
    done = subprocess.run([sys.executable, ROOT / "docs/generate.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_benchmarks_costs_are_listed_and_fit_in_six_cpu_hours():
    listed = subprocess.check_output([sys.executable, ROOT / "benchmarks/tables.py"], text=True)
    assert "| python benchmarks/gpu.py |" in listed
    assert 0 < float(re.search(r"In all, (.+) CPU hours", listed)[1]) <= 6


def test_every_recorded_result_stands_once_in_the_benchmarks():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("benchmarks/*.md"))
    shown = " ".join(re.findall(r"<!-- results: (.+) -->", pages)).split()
    assert sorted(shown) == sorted(file.stem for file in ROOT.glob("benchmarks/results/*.json"))


def test_the_package_names_no_page_that_an_install_lacks():
    sources = Path(cli.__file__).parent.rglob("*.py")
    assert not [file.name for file in sources if re.search(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))]
