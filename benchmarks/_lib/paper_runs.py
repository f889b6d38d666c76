"""What both papers' scripts share: a study, how it is trained and recorded, and their command line.

Finished runs are kept under benchmarks/runs/, so a command can be interrupted, or started twice to use two cores.
"""

import argparse
import shlex
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from _lib.common import HERE, has_bf16, markdown, provenance
from _lib.studies import USUAL, rounded, save, scratch
from audience_reg import InputError, Run

FIRST_SEED = 42
ARM = ["setup", "control", "model", "split", "selection", "post_selection", "graph_method", "relation"]
COMPARED_BY = ["macro_f1", "auc"]
TRAINING_LIMITS = ["num_train_epochs", "max_user_length", "audience_size", "bf16"]
QUICK = {"max_length": 24, "training": {"max_steps": 1, "eval_strategy": "no"}}


@dataclass(frozen=True)
class Study:
    """Some runs on one corpus, recorded in one result file."""

    name: str
    load: Callable  # takes the study and the command's options; returns a corpus, and its splits by name
    runs: list[Run]
    minutes: float  # about, on one core
    picked_by: dict[str, str] = field(default_factory=dict)  # the options that pick this study, with their values
    seeds: int = 1
    limits: dict = field(default_factory=dict)  # how it is shortened, by the names in `studies.LIMITS`
    metrics: tuple[str, ...] = ("macro_f1",)
    against: dict = field(default_factory=dict)  # what to subtract, by name, as `Comparison.difference` takes it
    more_cells: Callable | None = None  # takes the comparison


@dataclass(frozen=True)
class Part:
    """One table or figure."""

    about: str
    studies: list[Study] = field(default_factory=list)
    tables: tuple[Callable, ...] = ()  # each returns Markdown
    figures: tuple[str, ...] = ()  # how their names start in `Comparison.figures`
    report: bool = False  # it is a section of the comparison's report
    count: Callable | None = None  # for a table that needs no training; takes the command's options


def _add_options(options):
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    add = options.add_argument
    add("part", nargs="?", help="one of those below, or all")
    add("--plan", action="store_true", help="list the studies and their CPU minutes, and train nothing")
    add("--unshortened", action="store_true", help="the whole of every text, corpus and training; this needs a GPU")
    add("--seeds", type=int)
    add("--max_epochs", type=float, dest="num_train_epochs", metavar="EPOCHS")
    add("--max_length", type=int, help="tokens of each article")
    add("--audience_size", type=int)
    add("--bf16", action="store_true", default=None)


def run_command(options, make_parts, quick_sample):
    """Do what the command line asks for. `make_parts` takes its options, and returns the parts by name.

    `--quick` without a part runs only the pairs of part and study in `quick_sample`.
    """
    _add_options(options)
    usual = make_parts(options.parse_args([]))
    options.epilog = "parts:\n" + "\n".join(f"  {name:10} {part.about}" for name, part in usual.items())
    args = options.parse_args()
    parts = make_parts(args)
    if args.part not in (*parts, "all") and (args.part or not args.quick):
        options.error(f"name a part: {', '.join(parts)} or all")
    chosen = {}
    for name, part in parts.items():
        studies = [study for study in part.studies if _is_picked(study, args)]
        if not args.part:
            studies = [study for study in studies if (name, study.name) in quick_sample]
        if args.part in (name, "all", None) and (studies or part.count):
            chosen[name] = replace(part, studies=studies)
    if not chosen:
        options.error(f"{args.part} has no study with these options. `{args.part} --plan` lists those that it has")

    if args.plan:
        print(_plan(chosen, parts))
        return
    comparisons = {}
    for name, part in chosen.items():
        print(f"\n## {name}: {part.about}\n", flush=True)
        if part.count:
            part.count(args)
        for study in part.studies:
            if study.name not in comparisons:
                comparisons[study.name] = measure(study, _command(study, parts), args)
            _draw(comparisons[study.name], part)
        for table in part.tables:
            print(table(), end="\n\n")


def _is_picked(study, args):
    return all(value in (getattr(args, option) or [value]) for option, value in study.picked_by.items())


def _command(study, parts):
    """The command that runs this study alone."""
    words = shlex.split(provenance()["command"])[:2]
    words.append(next(name for name, part in parts.items() if study in part.studies))
    for option, value in study.picked_by.items():
        words += [f"--{option}", value]
    return shlex.join(words)


def _plan(chosen, parts):
    studies = {study.name: study for part in chosen.values() for study in part.studies}.values()
    rows = [{"Command": f"`{_command(study, parts)}`", "CPU minutes": f"{study.minutes:g}"} for study in studies]
    return markdown([*rows, {"Command": "In all", "CPU minutes": f"{sum(study.minutes for study in studies):.0f}"}])


def _draw(comparison, part):
    if part.report:
        print(f"See {comparison.write_report()}")
    if part.figures:
        for name, figure in comparison.figures().items():
            if name.startswith(part.figures):
                path = comparison.output_dir / f"{name.replace('/', '-')}.png"
                figure.savefig(path, dpi=150)
                print(f"Drew {path}")


def measure(planned, command, args):
    """Train the study's runs that are not kept yet, and record each score with its 95% interval."""
    from audience_reg.study.compare import run_comparison

    if not has_bf16():
        planned = replace(planned, limits={name: limit for name, limit in planned.limits.items() if name != "bf16"})
    study = _as_asked(planned, args)
    corpus, splits = study.load(study, args)
    splits = {name: [_shortened(fold, study.limits) for fold in folds] for name, folds in splits.items()}
    seeds = list(range(FIRST_SEED, FIRST_SEED + study.seeds))
    runs = [_limited(run, seed, study.limits, args) for seed in seeds for run in study.runs]
    folder = (scratch() if args.quick else HERE / "runs") / f"{study.name}-{corpus.fingerprint[:8]}"
    clock = folder.with_name(f"{folder.name}.seconds")
    with _timed(clock):
        comparison = run_comparison(corpus, runs, splits, output_dir=folder)

    is_lone = study.seeds == 1 and all(len(folds) == 1 for folds in splits.values())
    cells = _cells(_without_seed_variance(comparison) if is_lone else comparison, comparison.results, study)
    if study.more_cells:
        cells += study.more_cells(comparison)
    head = provenance() | {
        "cpu_seconds": round(sum(map(float, clock.read_text().split()))),
        "data": corpus.name,
        "seeds": seeds,
        "intervals": "test articles" if is_lone else "runs and test articles",
        "limits": study.limits,
    }
    is_whole = study == planned and not getattr(args, "word_vectors", None)
    if is_whole:
        head["command"] = command
    save(study.name, head, cells, quick=args.quick, is_whole=is_whole)
    return comparison


def _as_asked(study, args):
    limits = {} if args.unshortened else dict(study.limits)
    for name in ("num_train_epochs", "max_length", "audience_size", "bf16"):
        if getattr(args, name):
            limits[name] = getattr(args, name)
    return replace(study, limits=limits, seeds=1 if args.quick else args.seeds or study.seeds)


def _shortened(split, limits):
    """A draw of the split's training articles. The validation set shrinks as the training set does."""
    if "training_articles" not in limits:
        return split
    count = limits["training_articles"]
    rng = np.random.default_rng(FIRST_SEED)
    train = rng.permutation(split.train)[:count]
    validation = rng.permutation(split.validation)[: count // 8]
    return replace(split, train=np.sort(train), validation=np.sort(validation))


def _limited(run, seed, limits, args):
    if args.quick:
        return replace(run, seed=seed, **QUICK)
    training = {name: limits[name] for name in TRAINING_LIMITS if name in limits}
    return replace(run, seed=seed, max_length=limits.get("max_length"), training=training)


@contextmanager
def _timed(clock):
    """Add this block's CPU seconds to a file, so that a resumed study knows its whole cost."""
    start = time.process_time()
    try:
        yield
    finally:
        clock.parent.mkdir(parents=True, exist_ok=True)
        with clock.open("a") as file:
            print(time.process_time() - start, file=file)


def _without_seed_variance(comparison):
    """One run says nothing of other seeds. As five equal runs, its interval covers the test articles alone."""
    repeated = {arm: dict.fromkeys(range(5), by_seed[FIRST_SEED]) for arm, by_seed in comparison.outcomes.items()}
    return replace(comparison, outcomes=repeated)


def _cells(comparison, results, study):
    cells = []
    for values, runs in results[results["metric"].isin(study.metrics)].groupby([*ARM, "source", "metric"], sort=False):
        where = dict(zip([*ARM, "source", "metric"], values, strict=True))
        shown = {key: value for key, value in where.items() if value != "none" or key == "control"}
        cells.append(shown | rounded(comparison.interval(**where)) | {"runs": runs["value"].round(4).tolist()})
        is_usual = all(shown.get(key, USUAL[key]) == USUAL[key] for key in ("control", "selection", "post_selection"))
        if is_usual and where["metric"] in COMPARED_BY:
            for name, other in study.against.items():
                with suppress(InputError):  # this arm has no such partner
                    difference = comparison.difference(against=other, **where)
                    cells.append(shown | {"metric": f"{where['metric']} - {name}"} | rounded(difference))
    return cells
