"""The commands of `audience-reg` and their options, typed or in a file. Showing them imports no torch."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from audience_reg import __version__
from audience_reg.errors import InputError
from audience_reg.study.setups import GRAPH_METHODS, RELATIONS, SET_BY_RUN, SETUPS

TRAINING_COMMANDS = ("train", "compare")
DATA_HELP = "a corpus folder, a table, a platform's dump, or a public data set: its folder, archive, URL or Hub id"
MODEL_HELP = "a folder that `train` or `save_model` wrote, or a Hub id"
SETUP_HELP = ", ".join(SETUPS) + "; default: auto"
RELATION_HELP = "auto: followers, or co-share without follows"
SEVERAL = {"nargs": "+", "action": "extend"}  # values of an option, which may be repeated
ALSO = "Every field of transformers.TrainingArguments is an option too, such as --num_train_epochs, --bf16 or --seed."

Parser = argparse.ArgumentParser
Add = Callable[..., object]  # a parser's `add_argument`


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options that were given for it, on the command line or in the file of `--config`."""
    parser = Parser(
        prog="audience-reg", description="Train a text classifier with its audience; predict from text alone."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_options) in COMMANDS.items():
        parents = []
        if name in TRAINING_COMMANDS and name in argv[:1]:
            parents = [_training_help() if {"--help", "-h"} & set(argv) else _training_options()]
        command_parser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,  # so that the defaults stay in the functions that are called
            allow_abbrev=False,
            conflict_handler="resolve",  # a few training arguments are options of the run too
            parents=parents,
        )
        add_options(command_parser.add_argument)
        if name in TRAINING_COMMANDS:
            command_parser.usage = "%(prog)s DATA --output_dir DIR [options]"
            command_parser.epilog = ALSO
        if name not in ("demo", "export", "erase"):
            _add_reading_options(command_parser.add_argument_group("reading the data").add_argument)

    options = vars(parser.parse_args(argv))
    command = options.pop("command")
    command_parser = commands.choices[command]
    if "config" in options:
        options = read_config(options.pop("config"), command_parser) | options
    if command in TRAINING_COMMANDS and not options.keys() >= {"data", "output_dir"}:
        command_parser.error("DATA and --output_dir are both required, here or in the file of --config")
    # No shell has expanded a "~" that stands in a file, or after "--output_dir=".
    paths = {name: os.path.expanduser(text) for name, text in options.items() if isinstance(text, str)}  # noqa: PTH111
    return command, options | paths


def _training_options() -> Parser:
    """An option for each training argument, of the type that transformers gives it."""
    from transformers import HfArgumentParser

    from audience_reg.training.arguments import AudienceTrainingArguments

    parser = HfArgumentParser(AudienceTrainingArguments, add_help=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        if action.dest == "audience_size":
            action.type = _audience_size
        if action.dest == "freeze_user_encoder":
            action.nargs = "?"
            action.const = True
    return parser


def _training_help() -> Parser:
    """Our own training arguments, only to be listed."""
    from audience_reg.training.options import AudienceOptions

    parser = Parser(add_help=False)
    group = parser.add_argument_group("the trainer")
    for option in fields(AudienceOptions):
        if option.name not in SET_BY_RUN:
            default = "" if option.default is None else f" Default: {option.default}."
            text = option.metadata["help"].replace("%", "%%")
            also = " Give a number, or 'all'." * (option.name == "audience_size")
            group.add_argument(f"--{option.name}", metavar="VALUE", help=text + also + default)
    return parser


def _audience_size(text: str) -> int | None:
    return None if text == "all" else int(text)


def _column_mapping(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected TABLE.COLUMN=YOURS, such as articles.text=body; got {text!r}")
    return ours, theirs


def _add_columns(add: Add) -> None:
    add(
        "--columns",
        type=_column_mapping,
        metavar="OURS=YOURS",
        help="your names, such as articles.text=body",
        **SEVERAL,
    )


def _add_reading_options(add: Add) -> None:
    _add_columns(add)
    add(
        "--articles",
        choices=["posts", "links"],
        help="in a platform's dump, what is classified: posts, or the pages that they link to",
    )
    add("--labels_file", metavar="FILE", help="a table of id and label, if not beside the data")
    add("--unlabelled", metavar="NAME", help="labels that mean that an article has none, such as unknown", **SEVERAL)
    add("--classes", metavar="NAME", help="real classes that look like a missing value", **SEVERAL)


def _add_teacher_options(add: Add) -> None:
    add("--text_encoder", metavar="NAME", help="a pretrained model, by Hub id or folder, as one more view of the text")
    add("--class_descriptions", metavar="FILE", help="a table of label and description: a sentence on each class")


def _add_flag_options(add: Add, purpose: str) -> None:
    add("--flag", metavar="LABEL", help=purpose)
    add("--budget", type=float, metavar="SHARE", help="the share of the articles to flag")


def _add_line_options(add: Add, explanation: str) -> None:
    add("--explain", action="store_true", help=explanation)
    _add_flag_options(add, "add `flagged`, for this label; with --precision or --budget")
    add("--precision", type=float, metavar="P", help="the share of the flagged ones that should have the label")
    add("--output", metavar="FILE", help="a file for the JSON lines; FILE.csv gives a table for reviewers")


def _add_run_options(add: Add, values: str | None = None) -> None:
    """What `train` and `compare` share. `values` is "+" where an option may list several, to be compared."""
    add("data", nargs="?", help=DATA_HELP)
    add("--output_dir", metavar="DIR", help="where the results go")
    add("--config", metavar="FILE", help="options from a JSON or YAML file; those given here win")
    add("--model", help="ngrams (the default), cnn, han, a Hub id or a folder")
    add("--preset", choices=["paper"], help="the papers' settings in place of ours")
    add("--labels", type=int, metavar="N", nargs=values, help="how many training and validation labels to keep")
    add("--label_fraction", type=float, nargs=values, help="the share of training and validation labels to keep")
    add("--selection", choices=["earliest", "latest"], nargs=values, help="which users make an audience")
    add("--post_selection", choices=["newest", "oldest"], nargs=values, help="which of a user's posts are read")
    add("--graph_method", choices=GRAPH_METHODS, nargs=values)
    add("--relation", choices=RELATIONS, nargs=values, help=RELATION_HELP)
    add("--word_vectors", help="for cnn and han: a GloVe or word2vec text file, or a Hub repository")
    add("--user_encoder", help="a Hub id or folder to encode users' text with")
    _add_teacher_options(add)
    add("--max_length", type=int, help="tokens read of each article")
    add("--patience", type=int, help="evaluations without a gain before training stops (3); 0 never stops")
    add("--split", nargs=values, help="auto, stratified, group, time, given, given:NAME, kfold or group-kfold")
    add("--folds", type=int, help="for cross-validation (5)")
    add("--split_seed", type=int, help="default: 42, whatever --seed is")
    add("--test_size", type=float, help="default: 0.1")
    add("--validation_size", type=float, help="default: 0.1, or none where labels are few")
    add(
        "--resume_from_checkpoint",
        nargs="?",
        const="true",
        metavar="CHECKPOINT",
        help="a checkpoint; alone, the newest in --output_dir",
    )


def _demo(add: Add) -> None:
    add("--output_dir", help="default: a new folder named audience-reg-demo")


def _inspect(add: Add) -> None:
    add("data", help=DATA_HELP)
    add("--json", action="store_true")


def _convert(add: Add) -> None:
    add("data", nargs="+", help=DATA_HELP)
    add("--users", choices=["same", "separate"], help="whether one user id in two corpora is one person")
    add("--output_dir", required=True)


def _sample(add: Add) -> None:
    add("data", help=DATA_HELP)
    add("--size", type=int, metavar="N", required=True, help="how many articles")
    add("--output", metavar="FILE", required=True, help="the sheet to write, such as sheet.csv")
    add("--seed", type=int)
    add("--typical", action="store_true", help="the most typical articles: they train best, but cannot measure")
    add("--models", nargs="+", metavar="MODEL", help="draw where labels say most about one classifier, or two")
    _add_flag_options(add, "with --models: the label that they look for")
    _add_teacher_options(add)


def _train(add: Add) -> None:
    add("--setup", help=SETUP_HELP)
    add("--control", choices=["none", "shuffled", "recomposed"])
    _add_run_options(add)


def _predict(add: Add) -> None:
    add("model", help=MODEL_HELP)
    add("data", help="a table of articles, a corpus, or - for standard input")
    _add_line_options(add, "add the words that weighed most; for ngrams and tfidf")
    add("--per_device_eval_batch_size", type=int, dest="batch_size")


def _score(add: Add) -> None:
    add("model", help=MODEL_HELP)
    add("data", help="a corpus or a table, with labels")
    add("--against", metavar="OTHER", help="another classifier: say which of the two to keep")
    _add_flag_options(add, "also give the precision and recall of what is flagged for this label")
    add("--save", action="store_true", help="store the figures and thresholds with the model, for predict --precision")
    add("--json", action="store_true", help="print every figure, and the summary to standard error")
    add("--per_device_eval_batch_size", type=int, dest="batch_size")


def _label(add: Add) -> None:
    add("data", help=DATA_HELP)
    _add_line_options(add, "add `evidence`: the labelled articles and accounts that weighed most")
    _add_teacher_options(add)
    add("--labels", type=int, metavar="N", help="keep so many labels, to see what a few would give")
    add("--label_fraction", type=float, help="the same, as a share")
    add("--seed", type=int)


def _export(add: Add) -> None:
    add("model", help=MODEL_HELP)
    add("--output_dir", required=True, help="a new or empty folder, for model.onnx and tokenizer.json")


def _erase(add: Add) -> None:
    add("paths", nargs="*", default=[], metavar="PATH", help="a corpus folder, graph encoder or UNES classifier")
    add("--users", metavar="ID", help="the users' ids", **SEVERAL)
    add("--users_file", metavar="FILE", help="a file with one id a line, or a table with a user_id column")
    add("--dry_run", action="store_true", help="list what would go, and change nothing")
    _add_columns(add)


def _embed(add: Add) -> None:
    add("data", help=DATA_HELP + "; or a folder with only follows")
    add("--method", choices=GRAPH_METHODS, default="prone")
    add("--relation", choices=RELATIONS, default="auto", help=RELATION_HELP)
    add("--dim", type=int)
    add("--seed", type=int)
    add("--preset", choices=["paper"])
    add("--output_dir", required=True)


def _compare(add: Add) -> None:
    add("--setups", nargs="+", help=SETUP_HELP)
    add("--seeds", type=int, help="how many: 5, or with few labels 2 in five folds")
    add("--controls", nargs="+", choices=["shuffled", "recomposed"], help="shuffled is always run")
    add("--show_user_text", action="store_true", help="quote users in the report")
    add("--map_articles", nargs=2, metavar="ID", help="two articles whose audiences the report maps")
    _add_run_options(add, values="+")


COMMANDS = {
    "demo": ("run the whole job on a built-in synthetic corpus", _demo),
    "inspect": ("count a corpus and audit it for leaks", _inspect),
    "convert": ("write one or several data sets as one corpus folder", _convert),
    "sample": ("choose the articles to label next, as a sheet to fill in", _sample),
    "train": ("train and save one classifier", _train),
    "score": ("measure a saved classifier on new labels, or compare two", _score),
    "predict": ("label new articles with a saved classifier, one JSON line each", _predict),
    "label": ("judge every article of a corpus by its text and its audience, one JSON line each", _label),
    "export": ("write a classifier as ONNX, to be served without torch", _export),
    "erase": ("erase users from corpus folders, graph encoders and UNES classifiers, and empty the cache", _erase),
    "embed": ("fit a user graph encoder", _embed),
    "compare": ("find out whether audiences help", _compare),
}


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
    is_json = path.lower().endswith(".json")
    try:
        mapping = json.loads(content, object_pairs_hook=_without_repeats) if is_json else _read_yaml(content)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} cannot be read as {'JSON' if is_json else 'YAML'}: {cause}") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path} must give each option's name and its value, such as `model: cnn`.")
    return mapping


def _read_yaml(content: bytes) -> Any:
    """Plain values stay as they were written: YAML would make False of `save_strategy: no`, and 7 of the label 007."""
    loader = yaml.SafeLoader(content)

    def read(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [read(item, (*path, "")) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return None if not node or (len(path) == 1 and node.tag.endswith(":null")) else node.value
        if path and not path[0].endswith("columns"):
            return loader.construct_object(node, deep=True)  # settings for another library, which wants their types
        return _without_repeats([(str(key.value), read(value, (*path, str(key.value)))) for key, value in node.value])

    return read(loader.get_single_node(), ())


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
