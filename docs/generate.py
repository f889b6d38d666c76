"""Write every generated part of the docs: the API page from the docstrings, and the tables from the recorded results.

It reads the source and does not import it, so the page is the same whichever libraries are installed.
"""

import argparse
import ast
import re
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))

import tables  # noqa: E402

API_PAGE = ROOT / "docs" / "reference" / "api.md"
LINE_WIDTH = 110

# The page's order. A name of `__init__.pyi` that is not here goes under "Other names".
SECTIONS = {
    "Training": [
        "AudienceTrainer",
        "AudienceTrainingArguments",
        "AudienceCollator",
        "losses.article_user_loss",
        "losses.user_user_loss",
    ],
    "The commands, from Python": [
        "train",
        "Run",
        "score",
        "predict",
        "decide",
        "label",
        "study.sample.sample",
        "compare",
        "study.compare.run_comparison",
        "export",
        "study.erase.erase",
        "study.erase.Erasure",
    ],
    "The teacher": ["AudienceTeacher", "teach"],
    "Data": [
        "Corpus",
        "make_splits",
        "select_audiences",
        "data.visible_labels",
        "data.apply_control",
        "data.audit",
        "data.join_corpora",
        "data.read_shares",
        "data.erase_users",
        "data.synthetic_corpus",
        "storage.clear_cache",
        "InputError",
    ],
    "Models": [
        "models.build_classifier",
        "models.ngrams_arguments",
        "models.explain",
        "models.token_column",
        "models.IdCollator",
        "NgramsConfig",
        "NgramsForSequenceClassification",
        "CNNConfig",
        "CNNForSequenceClassification",
        "HANConfig",
        "HANForSequenceClassification",
        "PooledTransformerConfig",
        "PooledTransformerForSequenceClassification",
    ],
    "Graphs": ["FollowGraph", "UserGraphEncoder", "UNESClassifier"],
}
# A class's other methods may change without notice.
MEMBERS = {
    "AudienceTrainer": [
        "prepare",
        "train",
        "calibrate",
        "save_model",
        "push_to_hub",
        "create_model_card",
        "teacher",
        "audience_summary",
        "loss_weights",
        "user_encoder",
        "is_label_free",
    ],
    "AudienceTeacher": ["fit", "judged"],
    "Corpus": ["load", "from_tables", "save", "table", "labels", "texts"],
    "PooledTransformerForSequenceClassification": ["from_backbone"],
    "FollowGraph": ["from_edges", "from_shares", "from_corpus", "from_data", "to_data", "adjacency", "prune"],
    "UserGraphEncoder": [
        "fit",
        "encode",
        "to_module",
        "erase_users",
        "save_pretrained",
        "from_pretrained",
        "push_to_hub",
    ],
    "UNESClassifier": ["fit", "predict", "predict_proba", "erase_users"],
}
# These names' fields have a table with their defaults on another page, so only the link to it is given.
FIELDS_ELSEWHERE = {
    "AudienceTrainingArguments": "trainer.md#arguments",
    "Run": "cli.md#options-of-train-and-compare",
    "NgramsConfig": "models.md#ngrams",
    "CNNConfig": "models.md#cnn-and-han",
    "HANConfig": "models.md#cnn-and-han",
}
# The first takes every field of `TrainingArguments`, and no caller makes the others.
WITHOUT_SIGNATURE = {"AudienceTrainingArguments", "Corpus", "study.erase.Erasure", "FollowGraph"}
# These subjects' pages have examples that run, which take the place of the docstrings'.
EXAMPLES_ELSEWHERE = {
    "The teacher": "teacher.md#from-python",
    "Data": "corpus.md",
    "Models": "models.md",
    "Graphs": "graphs.md",
}
# Arguments that many functions describe in these very words. The introduction has them once.
COMMON_ARGUMENTS = {
    "data": "A `Corpus`, or anything that `Corpus.load` takes.",
    "columns": "As in `Corpus.load`.",
    "reading": 'Other options of `Corpus.load`, such as `articles="links"`.',
    "model": "A folder that `train` or `save_model` wrote, or a Hub id.",
}
INTRODUCTION = """\
# API

<!-- Generated from the docstrings by `python docs/generate.py`. -->

These names, and what the manual and the other look-up pages say of them, are the public interface. Anything else may
change. Import each from `audience_reg`, or from the submodule that its name starts with.

Seven of them are also at home in a submodule: `data.make_splits`, `data.select_audiences`, `training.teacher.teach`,
`study.setups.Run`, `study.fit.train`, `study.predict.predict` and `study.export.export`. `models.DEFAULTS` holds the
[training arguments of our own models](models.md). `InputError` is a `ValueError`. `UNESClassifier` has the same
`save_pretrained`, `from_pretrained` and `push_to_hub` as `UserGraphEncoder`.
"""


def exported_names() -> list[str]:
    stub = ast.parse((ROOT / "src" / "audience_reg" / "__init__.pyi").read_text(encoding="utf-8"))
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom) and node.module]
    return [alias.name for node in imports for alias in node.names]


def find(package: griffe.Module, name: str) -> griffe.Object:
    """What importing this name gives. A function hides the module that it is named after."""
    found = package[name]
    if found.is_alias:
        found = found.final_target
    return found[found.name] if found.is_module else found


def signature(name: str, parameters: griffe.Parameters) -> str:
    """The call with its defaults. The types are left to the descriptions."""
    parts = []
    for parameter in parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is griffe.ParameterKind.var_positional:
            parts.append(f"*{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        else:
            has_star = any(part.startswith("*") for part in parts)
            if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
                parts.append("*")
            parts.append(parameter.name if parameter.default is None else f"{parameter.name}={parameter.default}")
    one_line = f"{name}({', '.join(parts)})"
    if len(one_line) <= LINE_WIDTH:
        return one_line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + ")"


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def table(heading: str, meanings: dict[str, str]) -> str:
    rows = [f"| `{name}` | {meaning} |" for name, meaning in meanings.items()]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def is_example(section: griffe.DocstringSection) -> bool:
    kind = section.kind.value
    return kind == "examples" or (kind == "admonition" and ">>>" in section.value.description)


def render_section(section: griffe.DocstringSection, owner: str) -> str:
    kind = section.kind.value
    if kind == "text":
        return section.value
    if kind in ("parameters", "other parameters", "attributes"):
        if owner in FIELDS_ELSEWHERE:
            return f"See [the fields and their defaults]({FIELDS_ELSEWHERE[owner]})."
        meanings = {entry.name: cell(entry.description) for entry in section.value}
        own = {name: meaning for name, meaning in meanings.items() if meaning != COMMON_ARGUMENTS.get(name)}
        return table("Attribute" if kind == "attributes" else "Argument", own)
    if kind == "examples":
        return "\n\n".join(f"```pycon\n{text}\n```" if text.startswith(">>>") else text for _, text in section.value)
    if kind == "admonition":
        text = section.value.description
        return f"```pycon\n{text}\n```" if ">>>" in text else f"**{section.title}.** {text}"
    if kind == "raises":
        return "\n\n".join(f"**Raises** `{entry.annotation}`: {cell(entry.description)}" for entry in section.value)
    return f"**{kind.capitalize()}:** " + " ".join(cell(entry.description) for entry in section.value)


def render(name: str, documented: griffe.Object, level: int, with_examples: bool) -> str:
    parts = [f"{'#' * level} `{name}`"]
    has_own_init = documented.is_class and "__init__" in documented.members and name not in WITHOUT_SIGNATURE
    if documented.is_function or has_own_init:
        parts.append(f"```text\n{signature(documented.name, documented.parameters)}\n```")
    if documented.docstring:
        sections = documented.docstring.parse(
            "google", warnings=False, returns_multiple_items=False, returns_named_value=False
        )
        parts += [render_section(section, name) for section in sections if with_examples or not is_example(section)]
    for member in MEMBERS.get(name, []):
        parts.append(render(f"{name}.{member}", documented[member], level + 1, with_examples))
    return "\n\n".join(parts)


def anchor(name: str) -> str:
    return re.sub(r"\W", "", name).lower()


def api_page() -> str:
    package = griffe.load("audience_reg", search_paths=[ROOT / "src"], allow_inspection=False)
    placed = {name for names in SECTIONS.values() for name in names}
    others = [name for name in exported_names() if name not in placed]
    sections = SECTIONS | {"Other names": others} if others else SECTIONS
    contents = ["| Subject | Names |", "|---|---|"]
    body = []
    for title, names in sections.items():
        links = ", ".join(f"[`{name}`](#{anchor(name)})" for name in names)
        contents.append(f"| {title} | {links} |")
        body.append(f"## {title}")
        examples = EXAMPLES_ELSEWHERE.get(title)
        if examples:
            body.append(f"See [the examples]({examples}).")
        body += [render(name, find(package, name), level=3, with_examples=not examples) for name in names]
    common = ["Where a function's table leaves out one of these, it means:", table("Argument", COMMON_ARGUMENTS)]
    return "\n\n".join([INTRODUCTION + "\n" + "\n".join(contents), *common, *body]) + "\n"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--check", action="store_true", help="change nothing; fail if a page is out of date")
    check = options.parse_args().check
    pages = {API_PAGE: api_page(), **tables.pages()}
    stale = [page for page, text in pages.items() if page.read_text(encoding="utf-8") != text]
    if check and stale:
        names = ", ".join(page.relative_to(ROOT).as_posix() for page in stale)
        sys.exit(f"Out of date: {names}. Run: python docs/generate.py")
    for page in stale:
        page.write_text(pages[page], encoding="utf-8")


if __name__ == "__main__":
    main()
