"""The `audience-reg` command: parses arguments and prints."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from audience_reg import __version__
from audience_reg.errors import InputError
from audience_reg.study.setups import SETUPS, Run

DATA_HELP = "a corpus folder, or a public data set: its folder, its archive or the archive's URL"
METHODS = ["prone", "deepwalk", "graphsage", "cluster_gcn"]
RELATIONS = ["auto", "followers", "friends", "co-share"]
RUN_FIELDS = {option.name for option in fields(Run)}
SPLIT_OPTIONS = ("split", "split_seed", "folds", "test_size", "validation_size")
ALSO = "Every field of transformers.TrainingArguments is an option too, such as --num_train_epochs, --bf16 or --seed."


def _mapping(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected TABLE.COLUMN=YOURS, such as articles.text=body; got {text!r}")
    return ours, theirs


def _audience_size(text: str) -> int | None:
    return None if text == "all" else int(text)


def _training_fields() -> argparse.ArgumentParser:
    """An option for each training argument. Only those that are given show up in the result."""
    from transformers import HfArgumentParser, TrainingArguments

    from audience_reg.training.arguments import AudienceTrainingArguments

    stock = {option.name for option in fields(TrainingArguments)}
    parser = HfArgumentParser(AudienceTrainingArguments, add_help=False)
    for action in parser._actions:
        if action.dest in stock:
            action.help = argparse.SUPPRESS
        elif action.default is not None:
            action.help += f" Default: {action.default}."
        action.default = argparse.SUPPRESS
        if action.dest == "output_dir":
            action.required, action.help = True, "where the results go"
        if action.dest == "audience_size":
            action.type, action.help = _audience_size, "Users per article, or 'all'. Default: 10; all with a graph."
        if action.dest == "resume_from_checkpoint":
            action.nargs, action.const, action.help = "?", "true", "a checkpoint; alone, the newest in --output_dir"
    return parser


def _add_run_options(parser: argparse.ArgumentParser, several: dict[str, Any]) -> None:
    add = parser.add_argument
    add("--model", help="ngrams (the default), cnn, han, a Hub id or a folder")
    add("--preset", choices=["paper"], help="the papers' settings in place of ours")
    add("--labels", type=int, metavar="N", help="how many training and validation labels to keep", **several)
    add("--label_fraction", type=float, help="the share of training and validation labels to keep", **several)
    add("--selection", choices=["earliest", "latest"], help="which users make an audience", **several)
    add("--post_selection", choices=["newest", "oldest"], help="which of a user's posts are read", **several)
    add("--graph_method", choices=METHODS, **several)
    add("--relation", choices=RELATIONS, help="auto: followers, or co-share without follows", **several)
    add("--word_vectors", help="for cnn and han: a GloVe or word2vec text file, or a Hub repository")
    add("--user_encoder", help="a Hub id or folder to encode users with, in place of a copy of the classifier")
    add("--text_encoder", help="a pretrained model, by Hub id or folder, as one more of the teacher's views")
    add("--max_length", type=int, help="tokens read of each article")
    add("--patience", type=int, help="evaluations without a gain before training stops (3); 0 never stops")
    add(
        "--split",
        help="auto, stratified, group, time, given, given:NAME; to compare also kfold, group-kfold",
        **several,
    )
    add("--split_seed", type=int, help="default: 42, whatever --seed is")
    add("--test_size", type=float, help="default: 0.1")
    add("--validation_size", type=float, help="default: 0.1")


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="audience-reg", description="Train a text classifier with its audience; predict from text alone."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, *, trains: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary.capitalize() + ".",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            parents=[_training_fields()] if trains and name == command else [],
            epilog=ALSO if trains else None,
        )
        if name != "demo":
            text = "names of your own, such as articles.text=body; may be repeated"
            sub.add_argument("--columns", type=_mapping, nargs="+", action="extend", metavar="OURS=YOURS", help=text)
        return sub

    sub = add("demo", "run the whole job on a built-in synthetic corpus")
    sub.add_argument("--output_dir", help="default: a new folder named audience-reg-demo")

    sub = add("inspect", "count a corpus and audit it for leaks")
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--json", action="store_true")

    sub = add("convert", "write one or several data sets as one corpus folder")
    sub.add_argument("data", nargs="+", help=DATA_HELP)
    sub.add_argument("--output_dir", required=True)

    sub = add("train", "train and save one classifier", trains=True)
    sub.usage = "%(prog)s DATA --output_dir DIR [options]"
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--setup", help=", ".join(SETUPS) + "; default: auto")
    sub.add_argument("--control", choices=["none", "shuffled", "recomposed"])
    _add_run_options(sub, {})

    sub = add("predict", "label articles, one JSON line each")
    sub.add_argument("model", help="a folder that `train` wrote, or a Hub id")
    sub.add_argument("data", help="a table of articles, or a corpus folder")
    sub.add_argument("--per_device_eval_batch_size", type=int, dest="batch_size")

    sub = add("embed", "fit a user graph encoder")
    sub.add_argument("data", help=DATA_HELP + "; or a folder with only follows")
    sub.add_argument("--method", choices=METHODS, default="prone")
    sub.add_argument("--relation", choices=RELATIONS[1:], default="followers")
    sub.add_argument("--dim", type=int)
    sub.add_argument("--seed", type=int)
    sub.add_argument("--preset", choices=["paper"])
    sub.add_argument("--output_dir", required=True)

    sub = add("compare", "find out whether audiences help", trains=True)
    sub.usage = "%(prog)s DATA --output_dir DIR [options]"
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--setups", nargs="+", help=", ".join(SETUPS) + "; default: auto")
    sub.add_argument("--seeds", type=int, help="how many (5)")
    sub.add_argument("--folds", type=int, help="for kfold and group-kfold (5)")
    sub.add_argument("--controls", nargs="+", choices=["shuffled", "recomposed"], help="shuffled is always run")
    sub.add_argument("--show_user_text", action="store_true", help="quote users in the report")
    sub.add_argument("--map_articles", nargs=2, metavar="ID", help="two articles whose audiences the report maps")
    _add_run_options(sub, {"nargs": "+"})
    return parser


def _take(options: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _demo(**options: Any) -> None:
    from audience_reg.study.demo import demo

    for line in demo(**options):
        print(line, flush=True)


def _inspect(data: str, columns: dict[str, str] | None, **options: Any) -> None:
    from audience_reg.data import Corpus, audit

    result = audit(Corpus.load(data, columns=columns))
    if options.get("json"):
        print(json.dumps(result, indent=2))
        return
    for name, value in result.items():
        if name != "findings" and value != {}:
            parts = (f"{key} {count}" for key, count in value.items()) if isinstance(value, dict) else [str(value)]
            print(f"{name.replace('_', ' '):<16}{', '.join(parts)}")
    print("\nFindings" if result["findings"] else "\nNo findings.")
    for finding in result["findings"]:
        print(f"- {finding['message']}")


def _convert(data: list[str], columns: dict[str, str] | None, output_dir: str) -> None:
    from audience_reg.data import Corpus, join_corpora
    from audience_reg.storage import require_unused

    require_unused(output_dir)
    corpora = [Corpus.load(one, columns=columns) for one in data]
    corpus = corpora[0] if len(corpora) == 1 else join_corpora(corpora)
    corpus.save(output_dir)
    print(f"{len(corpus.articles)} articles and {len(corpus.shares)} shares are in {output_dir}.")
    for reason, count in corpus.skipped.items():
        print(f"Skipped {count}: {reason}")


def _train(data: str, columns: dict[str, str] | None, output_dir: str, **options: Any) -> None:
    from audience_reg.study.fit import train

    splitting, run = _take(options, SPLIT_OPTIONS), _take(options, RUN_FIELDS)
    scores = train(data, Run(**run, training=options), output_dir, columns=columns, **splitting)
    if os.environ.get("RANK", "0") == "0":
        print(f"Test macro-F1 {scores['test_macro_f1']:.3f} on {scores['test_articles']} articles.")
        print(f"The classifier and test_results.json are in {output_dir}.")


def _predict(**options: Any) -> None:
    from audience_reg.study.predict import predict

    for row in predict(**options):
        print(json.dumps(row))


def _embed(**options: Any) -> None:
    from audience_reg.study.fit.graphs import embed

    embed(**options)
    print(f"The encoder is in {options['output_dir']}. It holds a vector for each user: keep it private.")


def _compare(data: str, columns: dict[str, str] | None, output_dir: str, **options: Any) -> None:
    from audience_reg.data import Corpus
    from audience_reg.study.compare import compare

    own = ("setups", "seeds", "controls", "show_user_text", "map_articles", *SPLIT_OPTIONS, *RUN_FIELDS)
    named = _take(options, own)
    comparison = compare(Corpus.load(data, columns=columns), output_dir=output_dir, training=options, **named)
    print(comparison)
    print(f"\nThe report is {os.path.join(output_dir, 'report.html')}")  # noqa: PTH118


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    options = vars(_parser(argv[0] if argv else None).parse_args(argv))
    command = options.pop("command")
    if command != "demo":
        options["columns"] = dict(options.get("columns", ())) or None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("audience_reg").setLevel(logging.INFO)
    handlers = (_demo, _inspect, _convert, _train, _predict, _embed, _compare)
    try:
        next(handler for handler in handlers if handler.__name__ == f"_{command}")(**options)
    except BrokenPipeError:  # as in `predict ... | head`; the redirection keeps the last flush quiet
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        sys.exit(f"audience-reg: {error}")
