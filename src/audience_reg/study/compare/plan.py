"""Which runs a comparison needs, and what to call them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split, make_splits
from audience_reg.data.audiences import CONTROLS
from audience_reg.data.labels import is_labelled
from audience_reg.data.values import to_python
from audience_reg.errors import InputError
from audience_reg.study.fit.evaluation_plan import is_cheap, is_drawn
from audience_reg.study.rows import tested_rows
from audience_reg.study.setups import VARIANTS, Run, get_setup, refuse_idle_options, require_choice

SEEDS = 5
SEEDS_WITH_FOLDS = 2
FEW_LABELS = 1000  # a tenth of fewer cannot show a gain of 10 points
SEED_STEP = 10_000  # between folds: intervals count on the luck of training being new in every run


def plan_runs(
    setups: str | Sequence[str],
    *,
    seeds: int | Sequence[int],
    controls: str | Sequence[str] = (),
    **settings: Any,
) -> list[Run]:
    """The runs of these setups, and of what they must be held against: base, tfidf, rivals and controls.

    `settings` are fields of `Run`. `labels`, `label_fraction`, `selection`, `post_selection`, `graph_method` and
    `relation` may each be several values; `seed` is the first of `seeds`. The shuffled control is always included.
    """
    known = [name for name in vars(Run()) if name not in ("setup", "control")]
    if unknown := [name for name in settings if name not in known]:
        raise InputError(
            f"compare has no option {unknown[0]!r}. A run's options are {', '.join(known)}; "
            'fields of the training arguments go in training={"num_train_epochs": 2}.'
        )
    controls = several(["none", "shuffled", *several(controls)])
    for control in controls:
        require_choice("control", control, CONTROLS)
    settings = {name: value for name, value in settings.items() if value is not None}
    first = settings.pop("seed", Run.seed)
    seeds = several(range(first, first + seeds) if isinstance(seeds, int | np.integer) else seeds)
    options = {
        name: several(settings.pop(name)) for name in ("label_fraction", "labels", *VARIANTS) if name in settings
    }
    for name, values in {"seeds": seeds, **options}.items():
        if not values:
            raise InputError(f"{name} is empty or below 1, so there is nothing to train. Give at least one.")
    if outside := [fraction for fraction in options.get("label_fraction", []) if not 0 < fraction <= 1]:
        raise InputError(f"label_fraction must be above 0 and at most 1, not {outside[0]}. For 10%, give 0.1.")

    usual = Run(**settings)  # once for all runs, since it may build a model and read the class descriptions
    chosen = several(setups)
    if callable(usual.model):
        chosen.append("trainer")
    names = several(["base", "tfidf", *chosen, *(rival for name in chosen if (rival := get_setup(name).rival))])
    asked = [
        replace(usual, setup=name, control=control, seed=seed, **dict(zip(options, values, strict=True)))
        for seed, values, name, control in product(seeds, product(*options.values()), names, controls)
        if control == "none" or get_setup(name).uses_audience
    ]
    refuse_idle_options(asked)
    runs: dict[str, Run] = {}
    for run in asked:
        runs.setdefault(repr(run.essential()), run)
    return list(runs.values())


def needs_folds(corpus: Corpus, runs: Sequence[Run]) -> bool:
    """Whether one test set would be too small to tell anything, and cross-validation is to be had cheaply."""
    few = 20 <= is_labelled(corpus.labels()).sum() < FEW_LABELS
    return few and is_drawn(corpus, "auto") and all(not run.preset and is_cheap(corpus, run) for run in runs)


def plan_splits(corpus: Corpus, split: Any, **options: Any) -> dict[str, list[Split]]:
    """The folds of each way to split, by its name. `options` go to `make_splits`.

    `split` is a method, a `Split`, a list of either, or a dict of names to folds. Ready splits whose test sets
    do not overlap are the folds of one cross-validation; otherwise each stands alone.
    """
    designs: dict[str, list[Split]] = {}
    for name, folds in _named_folds(corpus, split, options):
        designs[f"{name} ({len(designs) + 1})" if name in designs else name] = folds
    if not designs:
        raise InputError("split is empty, so there is nothing to test on. Give a method such as 'stratified'.")
    labelled = is_labelled(corpus.labels())
    for name, folds in designs.items():
        if not folds or not _disjoint(folds):
            raise InputError(f"Split {name!r} needs folds whose test sets do not overlap. Name such splits apart.")
        for fold in folds:
            if not len(fold.test) or not labelled[fold.test].all():
                raise InputError(f"Split {name!r} has an empty test set or an unlabelled test article. Label them.")
            if np.isin(fold.test, np.append(fold.train, fold.validation)).any():
                raise InputError(f"Split {name!r} tests on articles that it trains or validates on. Keep them apart.")
    return designs


def _named_folds(corpus: Corpus, split: Any, options: dict[str, Any]) -> list[tuple[str, list[Split]]]:
    if isinstance(split, Mapping):
        return [(name, _listed(folds)) for name, folds in split.items()]
    found = []
    for method in several(one for one in _listed(split) if isinstance(one, str)):
        folds = make_splits(corpus, method, **options)
        found.append((folds[0].name if method == "auto" else method, folds))
    ready = [one for one in _listed(split) if isinstance(one, Split)]
    if len(ready) > 1 and _disjoint(ready):
        return [*found, ("folds", ready)]
    return found + [(one.name, [one]) for one in ready]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def several(values: Any) -> list[Any]:
    """One value or many as a list without repeats."""
    return list(dict.fromkeys(map(to_python, _listed(values))))


def _disjoint(folds: Sequence[Split]) -> bool:
    rows = tested_rows(folds)
    return len(set(rows)) == len(rows)
