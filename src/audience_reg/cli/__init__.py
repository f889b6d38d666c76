"""The `audience-reg` command: calls the function behind each command, and prints.

Each command imports what it needs when it runs, so that none waits for another's libraries.
"""

import gc
import io
import json
import logging
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audience_reg.cli.options import parse
from audience_reg.errors import InputError
from audience_reg.study.setups import Run
from audience_reg.study.terminal import audit_text, printable

if TYPE_CHECKING:
    from audience_reg.data import Corpus

Options = dict[str, Any]
Lines = Iterable[dict[str, Any]]

RUN_FIELDS = {option.name for option in fields(Run)}
SPLIT_OPTIONS = ("split", "split_seed", "folds", "test_size", "validation_size")
# The options that say how to read the data, with the names that `Corpus.load` has for them.
READING = {
    "columns": "columns",
    "articles": "articles",
    "labels_file": "labels",
    "unlabelled": "unlabelled",
    "classes": "classes",
}
OTHER_FORMATS = (".tsv", ".xlsx", ".parquet", ".gz", ".zst", ".zip")
OBJECTS_BETWEEN_COLLECTIONS = 100_000
STOPPED_BY = {
    signal.SIGINT: "interrupted.",
    signal.SIGTERM: "stopped from outside, as a launcher does when another of its processes has failed.",
}


def _take(options: Options, names: Iterable[str]) -> Options:
    return {name: options.pop(name) for name in names if name in options}


def _say(text: object) -> None:
    print(printable(text), flush=True)


def _write_lines(make_lines: Callable[[Options], Lines], options: Options) -> None:
    """To standard output, or to the file of `--output`. Launched processes share the work."""
    from audience_reg import processes
    from audience_reg.study.lines import is_table, write_lines

    output = options.pop("output", None)
    if output is not None:
        _check_output(Path(output), options)
    if is_table(output):
        options["with_text"] = True
    if options["data"] == "-" and processes.launched() > 1:
        raise InputError("Several processes cannot share standard input. Give them a file.")
    with processes.together():
        if processes.is_first():
            write_lines(make_lines(options), output)
        else:
            logging.getLogger("audience_reg").setLevel(logging.ERROR)  # the first gives the same account
            deque(make_lines(options), maxlen=0)  # making the lines is its part of the work


def _check_output(output: Path, options: Options) -> None:
    suffix = output.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise InputError(
            f"--output writes JSON lines or CSV, and {output} is named as another format. Use .jsonl or .csv."
        )
    if output.exists() and not output.is_file():
        raise InputError(f"--output is {output}, which is not a plain file. Give a file's name, such as lines.jsonl.")
    for name in ("data", "model", "labels_file"):
        if name in options and output.resolve().is_relative_to(Path(options[name]).resolve()):
            if output.exists():
                raise InputError(f"--output would replace {output}, which this command may read. Choose another file.")
            if suffix == ".csv" and name == "data":
                raise InputError(f"{output} is in the corpus, where it could be read as labels. Write it elsewhere.")


def _reading(options: Options) -> Options:
    """Take the options that say how to read the data."""
    reading = {READING[name]: value for name, value in _take(options, READING).items()}
    reading["columns"] = dict(reading.get("columns", ())) or None
    return reading


def _load(options: Options) -> "Corpus":
    from audience_reg.data import Corpus

    return Corpus.load(options.pop("data"), **_reading(options))


def _demo(options: Options) -> None:
    from audience_reg.study.demo import demo

    for line in demo(**options):
        _say(line)


def _inspect(options: Options) -> None:
    from audience_reg.data import audit

    result = audit(_load(options))
    _say(json.dumps(result, indent=2) if options.get("json") else audit_text(result))


def _convert(options: Options) -> None:
    from audience_reg.data import Corpus, join_corpora
    from audience_reg.storage import require_unused

    output_dir = options["output_dir"]
    require_unused(output_dir)
    reading = _reading(options)
    corpus = join_corpora([Corpus.load(one, **reading) for one in options["data"]], options.get("users"))
    corpus.save(output_dir)
    _say(f"{len(corpus.articles)} articles and {len(corpus.shares)} shares are in {output_dir}.")
    for reason, count in corpus.skipped.items():
        _say(f"Skipped {count}: {reason}")


def _sample(options: Options) -> None:
    from audience_reg.study.sample import sample

    corpus = _load(options)
    _say(sample(corpus, **options))


def _train(options: Options) -> None:
    from audience_reg import processes
    from audience_reg.study.fit import train

    gc.freeze()  # each fold collects its garbage, and need not search the libraries for it
    corpus = _load(options)
    output_dir = options.pop("output_dir")
    splitting = _take(options, SPLIT_OPTIONS)
    run = _take(options, RUN_FIELDS)
    scores = train(corpus, Run(**run, training=options), output_dir, **splitting)
    if processes.is_first():
        saved = "The classifier and test_results.json are" if scores else "The encoder is"
        _say(f"{scores.summary}\n{saved} in {output_dir}.")


def _score(options: Options) -> None:
    from audience_reg.study.score import score

    as_json = options.pop("json", False)
    corpus = _load(options)
    scores = score(data=corpus, **options)
    print(printable(scores.summary), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        _say(json.dumps(scores, indent=2))


def _predicted_lines(options: Options) -> Lines:
    from audience_reg.study.predict import predict

    reading = _reading(options)
    return predict(**options, **reading)


def _labelled_lines(options: Options) -> Lines:
    from audience_reg.study.label import label

    corpus = _load(options)
    return label(corpus, **options)


def _export(options: Options) -> None:
    from audience_reg.study.export import export

    export(**options)
    _say(f"model.onnx and tokenizer.json are in {options['output_dir']}.")


def _erase(options: Options) -> None:
    from audience_reg.study.erase import erase, read_user_ids

    files = [options["users_file"]] if "users_file" in options else []
    ids = [*options.get("users", []), *(user for file in files for user in read_user_ids(file))]
    _say(erase(ids, options["paths"], skip=files, dry_run="dry_run" in options, **_reading(options)))


def _embed(options: Options) -> None:
    from audience_reg.study.fit.graphs import embed

    # Follows alone make no corpus, and need none of the options that say what an article or a label is.
    reads_articles = set(options) & set(READING) - {"columns"}
    data = _load(options) if reads_articles else options.pop("data")
    reading = _reading(options)
    embed(data, **options, **reading)
    _say(f"The encoder is in {options['output_dir']}. It holds a vector for each user: keep it private.")


def _compare(options: Options) -> None:
    from audience_reg.study.compare import compare

    gc.freeze()  # as in `_train`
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


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """On Ctrl-C or `kill`, remove what is half-written and say one line, whatever error a library makes of it."""
    received: list[signal.Signals] = []

    def stop(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    earlier = {}
    if threading.current_thread() is threading.main_thread():
        heeded = [number for number in STOPPED_BY if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    except BaseException:
        if not received:
            raise
        print(f"audience-reg: {STOPPED_BY[received[0]]}", file=sys.stderr)
        sys.exit(128 + received[0])  # as shells report a signal
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """torch and transformers make a million objects as they load, which Python would search for garbage many times."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _run(command: str, options: Options) -> None:
    from audience_reg.storage import writing_to

    if "class_descriptions" in options:
        from audience_reg.study.descriptions import read_descriptions

        options["class_descriptions"] = read_descriptions(options["class_descriptions"])
    folder = options.get("output_dir")  # the libraries that write there report a full disk in many ways
    with _logging_to_terminal(), writing_to(Path(folder)) if folder else nullcontext():
        COMMANDS[command](options)


COMMANDS: dict[str, Callable[[Options], None]] = {
    "demo": _demo,
    "inspect": _inspect,
    "convert": _convert,
    "sample": _sample,
    "train": _train,
    "score": _score,
    "predict": partial(_write_lines, _predicted_lines),
    "label": partial(_write_lines, _labelled_lines),
    "export": _export,
    "erase": _erase,
    "embed": _embed,
    "compare": _compare,
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A fault that the user can mend ends it with one line, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _stopping_cleanly(), _collecting_seldom():
            _run(*parse(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # as in `predict ... | head`; the redirection keeps the last flush quiet
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        sys.exit("audience-reg: the machine ran out of memory. Close other programs, or try a part of the data.")
    except (InputError, OSError) as error:
        sys.exit(printable(f"audience-reg: {error}"))
