"""The `audience-reg` command: parses arguments and prints."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from audience_reg import __version__
from audience_reg.errors import InputError
from audience_reg.study.setups import GRAPH_METHODS, RELATIONS, SET_BY_RUN, SETUPS, Run
from audience_reg.study.terminal import audit_text, printable

DATA_HELP = "a corpus folder, a table, a platform's dump, or a public data set: its folder, archive, URL or Hub id"
RUN_FIELDS = {option.name for option in fields(Run)}
SPLIT_OPTIONS = ("split", "split_seed", "folds", "test_size", "validation_size")
READING = {
    "columns": "columns",
    "articles": "articles",
    "labels_file": "labels",
    "unlabelled": "unlabelled",
    "classes": "classes",
}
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
        if action.dest in stock or action.dest in SET_BY_RUN:
            action.help = argparse.SUPPRESS
        elif action.default is not None:
            action.help += f" Default: {action.default}."
        action.default = argparse.SUPPRESS
        if action.dest == "output_dir":
            action.required = True
            action.help = "where the results go"
        if action.dest == "audience_size":
            action.type = _audience_size
            action.help = "Users per article, or 'all'. Default: all, but the text of 10."
        if action.dest == "freeze_user_encoder":
            action.nargs = "?"
            action.const = True
        if action.dest == "resume_from_checkpoint":
            action.nargs = "?"
            action.const = "true"
            action.help = "a checkpoint; alone, the newest in --output_dir"
    return parser


def _add_run_options(parser: argparse.ArgumentParser, several: dict[str, Any]) -> None:
    add = parser.add_argument
    add("--model", help="ngrams (the default), cnn, han, a Hub id or a folder")
    add("--preset", choices=["paper"], help="the papers' settings in place of ours")
    add("--labels", type=int, metavar="N", help="how many training and validation labels to keep", **several)
    add("--label_fraction", type=float, help="the share of training and validation labels to keep", **several)
    add("--selection", choices=["earliest", "latest"], help="which users make an audience", **several)
    add("--post_selection", choices=["newest", "oldest"], help="which of a user's posts are read", **several)
    add("--graph_method", choices=GRAPH_METHODS, **several)
    add("--relation", choices=RELATIONS, help="auto: followers, or co-share without follows", **several)
    add("--word_vectors", help="for cnn and han: a GloVe or word2vec text file, or a Hub repository")
    add("--user_encoder", help="a Hub id or folder to encode users' text with")
    add("--text_encoder", help="a pretrained model, by Hub id or folder, as one more of the teacher's views")
    add("--max_length", type=int, help="tokens read of each article")
    add("--patience", type=int, help="evaluations without a gain before training stops (3); 0 never stops")
    add(
        "--split",
        help="auto, stratified, group, time, given, given:NAME, kfold or group-kfold",
        **several,
    )
    add("--folds", type=int, help="for cross-validation (5)")
    add("--split_seed", type=int, help="default: 42, whatever --seed is")
    add("--test_size", type=float, help="default: 0.1")
    add("--validation_size", type=float, help="default: 0.1, or none where labels are few")


def _add_columns(add: Callable[..., Any]) -> None:
    text = "names of your own, such as articles.text=body"
    add("--columns", type=_mapping, nargs="+", action="extend", metavar="OURS=YOURS", help=text)


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    _add_columns(add)
    add(
        "--articles",
        choices=["posts", "links"],
        help="in a platform's dump, what is classified: posts, or the pages that they link to",
    )
    add("--labels_file", metavar="FILE", help="a table of id and label, if it does not lie beside the data")
    add("--unlabelled", metavar="NAME", help="labels that mean that an article has none, such as unknown", **many)
    add(
        "--classes", metavar="NAME", help="labels that are real classes although they look like a missing value", **many
    )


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
            description=summary[0].upper() + summary[1:] + ".",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            conflict_handler="resolve",  # a few training arguments are options of the run too
            parents=[_training_fields()] if trains and name == command else [],
            epilog=ALSO if trains else None,
        )
        if name not in ("demo", "erase"):
            _add_reading_options(sub)
        return sub

    sub = add("demo", "run the whole job on a built-in synthetic corpus")
    sub.add_argument("--output_dir", help="default: a new folder named audience-reg-demo")

    sub = add("inspect", "count a corpus and audit it for leaks")
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--json", action="store_true")

    sub = add("convert", "write one or several data sets as one corpus folder")
    sub.add_argument("data", nargs="+", help=DATA_HELP)
    sub.add_argument("--users", choices=["same", "separate"], help="whether one user id in two corpora is one person")
    sub.add_argument("--output_dir", required=True)

    sub = add("train", "train and save one classifier", trains=True)
    sub.usage = "%(prog)s DATA --output_dir DIR [options]"
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--setup", help=", ".join(SETUPS) + "; default: auto")
    sub.add_argument("--control", choices=["none", "shuffled", "recomposed"])
    _add_run_options(sub, {})

    sub = add("predict", "label new articles with a saved classifier, one JSON line each")
    sub.add_argument("model", help="a folder that `train` wrote, or a Hub id")
    sub.add_argument("data", help="a table of articles, a corpus, or - for standard input")
    sub.add_argument("--explain", action="store_true", help="add the words that weighed most; for ngrams and tfidf")
    sub.add_argument("--per_device_eval_batch_size", type=int, dest="batch_size")

    sub = add("label", "judge every article of a corpus by its text and its audience, one JSON line each")
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--text_encoder", help="a pretrained model, by Hub id or folder, as one more view of the text")
    sub.add_argument("--labels", type=int, metavar="N", help="keep so many labels, to see what a few would give")
    sub.add_argument("--label_fraction", type=float, help="the same, as a share")
    sub.add_argument("--seed", type=int)

    sub = add("erase", "erase users from corpus folders, graph encoders and UNES classifiers, and empty the cache")
    sub.add_argument(
        "paths", nargs="*", default=[], metavar="PATH", help="a corpus folder, graph encoder or UNES classifier"
    )
    sub.add_argument("--users", nargs="+", action="extend", metavar="ID", help="the users' ids")
    _add_columns(sub.add_argument)
    sub.add_argument("--users_file", metavar="FILE", help="a file with one id a line, or a table with a user_id column")

    sub = add("embed", "fit a user graph encoder")
    sub.add_argument("data", help=DATA_HELP + "; or a folder with only follows")
    sub.add_argument("--method", choices=GRAPH_METHODS, default="prone")
    sub.add_argument(
        "--relation", choices=RELATIONS, default="auto", help="auto: followers, or co-share without follows"
    )
    sub.add_argument("--dim", type=int)
    sub.add_argument("--seed", type=int)
    sub.add_argument("--preset", choices=["paper"])
    sub.add_argument("--output_dir", required=True)

    sub = add("compare", "find out whether audiences help", trains=True)
    sub.usage = "%(prog)s DATA --output_dir DIR [options]"
    sub.add_argument("data", help=DATA_HELP)
    sub.add_argument("--setups", nargs="+", help=", ".join(SETUPS) + "; default: auto")
    sub.add_argument("--seeds", type=int, help="how many: 5, or with few labels 2 in five folds")
    sub.add_argument("--controls", nargs="+", choices=["shuffled", "recomposed"], help="shuffled is always run")
    sub.add_argument("--show_user_text", action="store_true", help="quote users in the report")
    sub.add_argument("--map_articles", nargs=2, metavar="ID", help="two articles whose audiences the report maps")
    _add_run_options(sub, {"nargs": "+"})
    return parser


def _take(options: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _say(text: object) -> None:
    print(printable(text), flush=True)


def _json_lines(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row))  # which escapes all but ASCII


def _reading(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the options that say how to read the data, under the names that `Corpus.load` has for them."""
    found = {READING[name]: value for name, value in _take(options, READING).items()}
    return found | {"columns": dict(found.get("columns", ())) or None}


def _load(options: dict[str, Any]) -> Any:
    from audience_reg.data import Corpus

    return Corpus.load(options.pop("data"), **_reading(options))


def _demo(options: dict[str, Any]) -> None:
    from audience_reg.study.demo import demo

    for line in demo(**options):
        _say(line)


def _inspect(options: dict[str, Any]) -> None:
    from audience_reg.data import audit

    result = audit(_load(options))
    _say(json.dumps(result, indent=2) if options.get("json") else audit_text(result))


def _convert(options: dict[str, Any]) -> None:
    from audience_reg.data import Corpus, join_corpora
    from audience_reg.storage import require_unused

    require_unused(output_dir := options["output_dir"])
    reading = _reading(options)
    corpora = [Corpus.load(one, **reading) for one in options["data"]]
    corpus = corpora[0] if len(corpora) == 1 else join_corpora(corpora, users=options.get("users"))
    corpus.save(output_dir)
    _say(f"{len(corpus.articles)} articles and {len(corpus.shares)} shares are in {output_dir}.")
    for reason, count in corpus.skipped.items():
        _say(f"Skipped {count}: {reason}")


def _train(options: dict[str, Any]) -> None:
    from audience_reg.study.fit import train

    corpus = _load(options)
    output_dir = options.pop("output_dir")
    splitting = _take(options, SPLIT_OPTIONS)
    run = _take(options, RUN_FIELDS)
    scores = train(corpus, Run(**run, training=options), output_dir, **splitting)
    if os.environ.get("RANK", "0") == "0":
        _say(f"{scores.summary}\nThe classifier and test_results.json are in {output_dir}.")


def _predict(options: dict[str, Any]) -> None:
    from audience_reg.study.predict import predict

    reading = _reading(options)
    _json_lines(predict(**options, **reading))


def _label(options: dict[str, Any]) -> None:
    from audience_reg.study.label import label

    corpus = _load(options)
    _json_lines(label(corpus, **options))


def _erase(options: dict[str, Any]) -> None:
    from audience_reg.study.erase import erase, read_user_ids

    files = [options["users_file"]] if "users_file" in options else []
    ids = [*options.get("users", []), *(user for file in files for user in read_user_ids(file))]
    _say(erase(ids, options["paths"], skip=files, **_reading(options)))


def _embed(options: dict[str, Any]) -> None:
    from audience_reg.study.fit.graphs import embed

    # Follows alone make no corpus, and need none of the options that say what an article or a label is.
    reads_articles = set(options) & set(READING) - {"columns"}
    data = _load(options) if reads_articles else options.pop("data")
    reading = _reading(options)
    embed(data, **options, **reading)
    _say(f"The encoder is in {options['output_dir']}. It holds a vector for each user: keep it private.")


def _compare(options: dict[str, Any]) -> None:
    from audience_reg.study.compare import compare

    own = ("output_dir", "setups", "seeds", "controls", "show_user_text", "map_articles", *SPLIT_OPTIONS, *RUN_FIELDS)
    corpus = _load(options)
    named = _take(options, own)
    comparison = compare(corpus, training=options, **named)
    _say(f"{comparison}\n\nThe report is {comparison.output_dir / 'report.html'}")


class _PrintableLog(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _logging_to_terminal() -> Iterator[None]:
    """Show the package's account of its work. A program that calls `main` gets its logging back as it was."""
    package = logging.getLogger("audience_reg")
    root = logging.getLogger()
    level = package.level
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableLog())
    if not root.handlers:
        root.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        yield
    finally:
        package.setLevel(level)
        root.removeHandler(handler)


COMMANDS = {
    "demo": _demo,
    "inspect": _inspect,
    "convert": _convert,
    "train": _train,
    "predict": _predict,
    "label": _label,
    "erase": _erase,
    "embed": _embed,
    "compare": _compare,
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    options = vars(_parser(argv[0] if argv else None).parse_args(argv))
    command = options.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _logging_to_terminal():
            COMMANDS[command](options)
    except BrokenPipeError:  # as in `predict ... | head`; the redirection keeps the last flush quiet
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        sys.exit("audience-reg: the machine ran out of memory. docs/scaling.md says how much each job needs.")
    except (InputError, OSError) as error:
        sys.exit(printable(f"audience-reg: {error}"))
