"""`--config FILE`: a command's options from a JSON or YAML file, checked as if they had been typed."""

import argparse
import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from audience_reg.errors import InputError


def read_config(path: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The options in the file, as `parser` gives those of a command line."""
    actions = {flag.removeprefix("--"): action for action in parser._actions for flag in action.option_strings}
    for name in ("config", "help", "-h"):
        del actions[name]
    parser.exit_on_error = False
    options: dict[str, Any] = {}
    for key, value in _read_mapping(path).items():
        name = key.removeprefix("--").replace("-", "_")
        if name != "data" and name not in actions:
            guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, actions, n=1))
            raise InputError(f"{path}: `{parser.prog}` has no option {key}.{guess}")
        if value is None and name == "audience_size":
            value = "all"
        if value is None:
            continue
        words = ["--", _word(value)] if name == "data" else _as_typed(name, value, actions[name])
        try:
            options |= vars(parser.parse_args(words))
        except argparse.ArgumentError as error:
            raise InputError(f"{path}: {key}: {error.message}.") from None
    return options


def _read_mapping(path: str) -> dict[str, Any]:
    content = Path(path).read_bytes()
    is_json = Path(path).suffix.lower() == ".json"
    try:
        mapping = json.loads(content, object_pairs_hook=_without_repeats) if is_json else _read_yaml(content)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} cannot be read as {'JSON' if is_json else 'YAML'}: {cause}") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path} must give each option's name and its value, such as `model: cnn`.")
    return mapping


def _read_yaml(content: bytes) -> dict[str, Any] | None:
    """Plain values stay as they were written: YAML would make False of `save_strategy: no`, and 7 of the label 007."""
    loader = yaml.SafeLoader(content)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None

    def read(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [item.value if isinstance(item, yaml.ScalarNode) else read(item) for item in node.value]
        return loader.construct_object(node, deep=True)

    return _without_repeats([(str(key.value), read(value)) for key, value in root.value])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice. Keep one.")
        mapping[key] = value
    return mapping


def _as_typed(name: str, value: Any, action: argparse.Action) -> list[str]:
    """The words that give an option this value on a command line."""
    flag = f"--{name}"
    if action.nargs == 0 or name == "resume_from_checkpoint":  # a switch
        if _word(value).lower() in ("true", "yes"):
            return [flag]
        if _word(value).lower() in ("false", "no"):
            return []
    if name == "columns" and isinstance(value, dict):
        value = [f"{ours}={theirs}" for ours, theirs in value.items()]
    if not isinstance(value, list):
        return [f"{flag}={_word(value)}"]
    if action.nargs in (None, "?") and len(value) != 1:
        raise InputError(f"The file of --config gives {name} {len(value)} values. It takes one.")
    return [flag, *map(_word, value)] if value else []


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
