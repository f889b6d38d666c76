"""The `audience-reg` command: calls the function behind each command, and prints.

Each command imports what it needs when it runs, so that none waits for another's libraries.
"""

import atexit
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audience_reg.cli.options import parse
from audience_reg.errors import InputError
from audience_reg.study.setups import Run
from audience_reg.study.terminal import audit_text, printable, quiet_package

if TYPE_CHECKING:
    from audience_reg.data import Corpus

Options = dict[str, Any]

RUN_FIELDS = {option.name for option in fields(Run)}
TRAINING = ("output_dir", "split", "split_seed", "folds", "test_size", "validation_size")
READING = ("columns", "articles", "unlabelled", "classes", "labels_file")
OTHER_FORMATS = (".tsv", ".xlsx", ".parquet", ".gz", ".zst", ".zip")
STOPPED_BY: dict[int, str] = {
    signal.SIGINT: "interrupted.",
    signal.SIGTERM: "stopped from outside, as a launcher does when another of its processes has failed.",
}


def _take(options: Options, names: Iterable[str]) -> Options:
    """Remove these options. Arguments are evaluated in order, so a later `**options` passes only the rest."""
    return {name: options.pop(name) for name in names if name in options}


def _say(text: object) -> None:
    print(printable(text), flush=True)


def _write_lines(
    make_lines: Callable[[Options], Iterable[dict[str, Any]]], output: Path | None = None, **options: Any
) -> None:
    """To standard output, or to the file of `--output`. Launched processes share the work."""
    from audience_reg import processes
    from audience_reg.study.lines import is_table, write_lines

    if output is not None:
        output = Path(output)
        _check_output(output, options)
    options["with_text"] = is_table(output)
    if options["data"] == "-" and processes.launched() > 1:
        raise InputError("Several processes cannot share standard input. Give them a file.")
    with processes.together():
        if processes.is_first():
            write_lines(make_lines(options), output)
        else:
            with quiet_package():  # the first gives the same account
                deque(make_lines(options), maxlen=0)  # making the lines is its part of the work


def _check_output(output: Path, options: Options) -> None:
    suffix = output.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise InputError(
            f"--output writes JSON lines or CSV, and {output} is named as another format. Use .jsonl or .csv."
        )
    if output.exists() and not output.is_file():
        raise InputError(f"--output is {output}, which is not a plain file. Give a file's name, such as lines.jsonl.")
    for name in options.keys() & {"data", "model", "labels_file"}:
        if output.resolve().is_relative_to(Path(options[name]).resolve()):
            if output.exists():
                raise InputError(f"--output would replace {output}, which this command may read. Choose another file.")
            if suffix == ".csv" and name == "data":
                raise InputError(f"{output} is in the corpus, where it could be read as labels. Write it elsewhere.")


def _reading(options: Options) -> Options:
    """Take the options that say how to read the data, under the names that `Corpus.load` has for them."""
    return {name.removesuffix("_file"): value for name, value in _take(options, READING).items()}


def _load(options: Options) -> "Corpus":
    """Take the data, and the options that say how to read it."""
    from audience_reg.data import Corpus

    return Corpus.load(options.pop("data"), **_reading(options))


def _demo(**options: Any) -> None:
    from audience_reg.study.demo import demo

    for line in demo(**options):
        _say(line)


def _inspect(**options: Any) -> None:
    from audience_reg.data import audit

    result = audit(_load(options))
    _say(json.dumps(result, indent=2) if "json" in options else audit_text(result))


def _convert(data: list[str], output_dir: str, users: str | None = None, **options: Any) -> None:
    from audience_reg.data import Corpus, join_corpora
    from audience_reg.storage import require_unused

    require_unused(output_dir)
    reading = _reading(options)
    corpus = join_corpora([Corpus.load(one, **reading) for one in data], users)
    corpus.save(output_dir)
    _say(f"{len(corpus.articles)} articles and {len(corpus.shares)} shares are in {output_dir}.")
    for reason, count in corpus.skipped.items():
        _say(f"Skipped {count}: {reason}")


def _sample(**options: Any) -> None:
    from audience_reg.study.sample import sample

    _say(sample(_load(options), **options))


def _train(**options: Any) -> None:
    from audience_reg import processes
    from audience_reg.study.fit import train

    corpus = _load(options)
    own = _take(options, TRAINING)
    scores = train(corpus, Run(**_take(options, RUN_FIELDS), training=options), **own)
    if processes.is_first():
        saved = "The classifier and test_results.json are" if scores else "The encoder is"
        _say(f"{scores.summary}\n{saved} in {own['output_dir']}.")


def _score(**options: Any) -> None:
    from audience_reg.study.score import score

    as_json = options.pop("json", False)
    scores = score(data=_load(options), **options)
    print(printable(scores.summary), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        _say(json.dumps(scores, indent=2))


def _predicted_lines(options: Options) -> Iterable[dict[str, Any]]:
    from audience_reg.study.predict import predict

    return predict(**_reading(options), **options)


def _labelled_lines(options: Options) -> Iterable[dict[str, Any]]:
    from audience_reg.study.label import label

    return label(_load(options), **options)


def _export(model: str, output_dir: str) -> None:
    from audience_reg.study.export import export

    export(model, output_dir)
    _say(f"model.onnx and tokenizer.json are in {output_dir}.")


def _erase(users: Sequence[str] = (), **options: Any) -> None:
    from audience_reg.study.erase import erase, read_user_ids

    files = _take(options, ["users_file"]).values()
    ids = [*users, *(user for file in files for user in read_user_ids(file))]
    _say(erase(ids, skip=files, **options))


def _embed(**options: Any) -> None:
    from audience_reg.study.fit.graphs import embed

    # Follows alone make no corpus, and need none of the options that say what an article or a label is.
    if options.keys() & set(READING) - {"columns"}:
        options["data"] = _load(options)
    embed(**options)
    _say(f"The encoder is in {options['output_dir']}. It holds a vector for each user: keep it private.")


def _compare(**options: Any) -> None:
    from audience_reg.study.compare import compare

    own = ("setups", "seeds", "controls", "show_user_text", "map_articles", *TRAINING, *RUN_FIELDS)
    comparison = compare(_load(options), **_take(options, own), training=options)
    _say(f"{comparison}\n\nThe report is {comparison.output_dir / 'report.html'}")


class _PrintableLog(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """On Ctrl-C or `kill`, remove what is half-written and say one line, whatever error a library makes of it."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with ExitStack() as afterwards:
        with suppress(ValueError):  # only the main thread may handle signals
            for number in STOPPED_BY:
                if signal.getsignal(number) != signal.SIG_IGN:
                    afterwards.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        except BaseException:
            if not received:
                raise
            print(f"audience-reg: {STOPPED_BY[received[0]]}", file=sys.stderr)
            sys.exit(128 + received[0])  # as shells report a signal


def _run(argv: Sequence[str], stack: ExitStack) -> None:
    """The `stack` gives a program that calls `main` its logging and its garbage collector back as they were."""
    # torch and transformers make a million objects as they load, which Python would search for garbage many times.
    stack.callback(gc.set_threshold, *gc.get_threshold())
    stack.callback(gc.unfreeze)
    gc.set_threshold(100_000)
    command, options = parse(argv)

    from audience_reg.storage import writing_to

    stack.enter_context(quiet_package(logging.INFO))
    if not logging.root.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableLog())
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
    if "columns" in options:
        options["columns"] = dict(options["columns"])
    if folder := options.get("output_dir"):  # the libraries that write there report a full disk in many ways
        stack.enter_context(writing_to(Path(folder)))
    COMMANDS[command](**options)


COMMANDS: dict[str, Callable[..., None]] = {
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
    if argv is None:  # the process is ours, and Python would spend a second on its garbage as it ends
        atexit.register(gc.freeze)
    try:
        with _stopping_cleanly(), ExitStack() as stack:
            _run(sys.argv[1:] if argv is None else argv, stack)
    except BrokenPipeError:  # as in `predict ... | head`; the redirection keeps the last flush quiet
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        sys.exit("audience-reg: the machine ran out of memory. Close other programs, or try a part of the data.")
    except (InputError, OSError) as error:
        sys.exit(printable(f"audience-reg: {error}"))
