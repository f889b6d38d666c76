"""Split a corpus so that nothing held out is also trained on, and hide labels to see what a few can do."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap

import numpy as np
import pandas as pd

from audience_reg.data.corpus import Corpus
from audience_reg.data.duplicates import text_key
from audience_reg.data.labels import SINGLE_LABEL, can_learn, hide, is_labelled, strata
from audience_reg.data.near_copies import near_copies
from audience_reg.data.schema import PARTS
from audience_reg.errors import InputError, require_choice

logger = logging.getLogger(__name__)

SPLIT_METHODS = ("auto", "stratified", "kfold", "group", "group-kfold", "time", "given")

VERSION = 3  # of the draw
_SMALL = 20  # test articles of one class


@dataclass(frozen=True, eq=False)
class Split:
    """Sorted rows of `corpus.articles`. Only `train` holds unlabelled articles; `validation` may be empty."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    name: str = "split"
    cut: pd.Timestamp | None = None  # of a split by time: when its test period begins

    def known(self, corpus: Corpus) -> Corpus:
        """What a model may learn from: under a split by time, no share or post that came after the cut."""
        return corpus.before(self.cut) if self.cut else corpus


def make_splits(
    corpus: Corpus,
    method: str = "auto",
    *,
    seed: int = 42,
    folds: int = 5,
    test_size: float = 0.1,
    validation_size: float = 0.1,
    keep_duplicates_together: bool = True,
    version: int = VERSION,
) -> list[Split]:
    """Split a corpus so that nothing held out is also trained on.

    Random splits keep copies of a text on one side, also those with another handle, link or a few other words. Where
    the side is decided by group, time or a column, copies of a held-out text are left out of training instead. An
    article's luck in a draw comes from the seed and its own text, so test articles stay so as a corpus grows.

    Args:
        corpus: The corpus.
        method: "stratified", "kfold", "group", "group-kfold", "time", "given" or "given:NAME". "auto" takes the
            corpus's `split` column if it has one, and otherwise "stratified".
        seed: Seeds the draw.
        folds: For "kfold" and "group-kfold".
        test_size: The share of all labelled articles to test on.
        validation_size: The share of them to validate on.
        keep_duplicates_together: False lets copies of a text fall on both sides, as the papers do.
        version: For resuming older checkpoints: 2 keeps only exact copies together, and 1 also draws by position.

    Returns:
        One split, or one for each fold. Each has the rows `train`, `validation` and `test`.

    Example:
        >>> [split] = make_splits(corpus, "stratified", test_size=0.2)
        >>> test_labels = corpus.labels()[split.test]
    """
    if not method.startswith("given:"):
        require_choice("split method", method, (*SPLIT_METHODS, "given:NAME"))
    if not (test_size > 0 and validation_size >= 0 and test_size + validation_size < 1):
        raise InputError("test_size must be above 0, validation_size at least 0, and their sum below 1.")
    if folds < 2 and method.endswith("kfold"):
        raise InputError(f"folds is {folds}. Cross-validation needs at least 2.")
    if corpus.task == SINGLE_LABEL and len(corpus.label_names) < 2:
        found = f'only the label "{corpus.label_names[0]}"' if corpus.label_names else "no labels"
        raise InputError(f'{corpus.name} has {found}. Give the articles a "label" column with two classes or more.')
    if method == "auto":
        method = "given" if corpus.fills("split") else "stratified"
    kind = _Splitter if version > 1 else _SplitterByPosition
    copies = near_copies(corpus) if version > 2 and keep_duplicates_together else corpus.copies
    splitter = kind(
        corpus, strata(corpus.labels()), copies, seed, folds, test_size, validation_size, keep_duplicates_together
    )
    return splitter.given(method) if method.startswith("given") else getattr(splitter, method.replace("-", "_"))()


def fold_tests(corpus: Corpus, labels: np.ndarray, *, by_group: bool, folds: int, seed: int) -> list[np.ndarray]:
    """The test rows of each fold, for the articles that have one of these `labels`. Fewer, if there are few labels.

    With all of the corpus's labels, these are the folds of `make_splits`.
    """
    labelled = is_labelled(labels)
    copies = near_copies(corpus)
    if by_group:
        units = corpus.table("articles")["group"].filter(labelled).drop_null().unique()
    else:
        units = np.unique(copies[labelled])
    if len(units) < 2:
        return []
    splitter = _Splitter(corpus, strata(labels), copies, seed, min(folds, len(units)))
    tests = splitter.group_folds().values() if by_group else splitter.folds_of_texts()
    return [np.flatnonzero(test & labelled) for test in tests]


def _mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's last step: each bit of a key changes half the bits of its result."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


@dataclass
class _Splitter:
    """A method for each way to split. Each chooses masks of articles, and `_finish` removes what would leak."""

    grows = True

    corpus: Corpus
    labels: np.ndarray  # each article's class for the draw, and -1 where unlabelled
    copies: np.ndarray
    seed: int
    folds: int
    test_size: float = 0
    validation_size: float = 0
    together: bool = True

    def __post_init__(self) -> None:
        self.labelled = self.labels >= 0
        self.totals = np.bincount(self.labels[self.labelled])
        self.units = self.copies if self.together else np.arange(len(self.labels))

    def _column(self, name: str, method: str) -> pd.Series:
        articles = self.corpus.table("articles")
        if not self.corpus.fills(name):
            others = [f"given:{column[6:]}" for column in articles.column_names if column.startswith("split_")]
            raise InputError(
                f'The split "{method}" needs a "{name}" column in the articles, and {self.corpus.name} has none. '
                f"Add it, or choose from {', '.join(['stratified', 'kfold', *others])}."
            )
        return articles[name].to_pandas()

    def _order(self, units: np.ndarray, ids: np.ndarray, draw: int) -> np.ndarray:
        return np.argsort(self._luck(units, ids, draw), kind="stable")

    @cached_property
    def unit_keys(self) -> np.ndarray:
        """A hash of each unit's text."""
        keys = self.corpus.text_keys
        if self.together:
            return pd.Series(keys).groupby(self.units).min().to_numpy()
        return keys + _mix(pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64))  # copies part as if by chance

    def _luck(self, units: np.ndarray, ids: np.ndarray, draw: int) -> np.ndarray:
        """A random 64-bit number for each of these units, which is the same whatever else the corpus holds."""
        keys = self.unit_keys if units is self.units else self.group_keys
        return _mix(keys[ids] ^ np.uint64(text_key(f"{self.seed} {draw}")))

    def _counts(self, units: np.ndarray, pool: np.ndarray, draw: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The units with a labelled article in `pool`, in random order, and their articles per class."""
        pool = pool & self.labelled
        ids, position = np.unique(units[pool], return_inverse=True)
        counts = np.zeros((len(ids), len(self.totals)), np.int64)
        np.add.at(counts, (position, self.labels[pool]), 1)
        order = self._order(units, ids, draw)
        return ids[order], counts[order]

    def _sample(self, pool: np.ndarray, share: float, draw: int = 1, loosely: bool = False) -> np.ndarray:
        """About `share` of each class, drawn from `pool` in whole units. Every class keeps a unit for training."""
        if not share:
            return np.zeros_like(pool)
        ids, counts = self._counts(self.units, pool, draw)
        room = np.round(self.totals * share).clip(1)
        if loosely:
            # An exact count would push old articles out as new ones come, which a small test set feels. So it takes
            # those whose own luck is good enough, as long as that is within two articles of the count.
            lucky = counts[self._luck(self.units, ids, draw) < share * 2.0**64].sum(0)
            slack = np.where(room <= _SMALL, ((room + 1) // 4).clip(max=2), 0)
            room = lucky.clip(room - slack, room + slack)
        room = np.minimum(room, counts.sum(0) - 1).clip(0)
        chosen = np.zeros(len(ids), bool)
        for i, count in enumerate(counts):
            if (count <= room).all():
                chosen[i] = True
                room -= count
                if not room.any():
                    break
        for of_class in counts.T:
            # A class whose every text has more copies than there is room for still has to be tested.
            holders = np.flatnonzero(of_class)
            if len(holders) > 1 and not chosen[holders].any():
                chosen[holders[counts[holders].sum(1).argmin()]] = True
        return pool & self.labelled & np.isin(self.units, ids[chosen])

    def _deal(self, units: np.ndarray, pool: np.ndarray) -> Iterator[np.ndarray]:
        """Deal whole units into folds, largest first, each to the fold that is shortest of its classes."""
        ids, counts = self._counts(units, pool)
        if len(ids) < self.folds:
            raise InputError(f"{self.corpus.name} has {len(ids)} distinct labelled articles. Use fewer folds.")
        held = np.zeros((self.folds, len(self.totals)))
        fold = np.empty(len(ids), np.int64)
        for i in np.argsort(-counts.sum(1), kind="stable"):
            fold[i] = np.lexsort((held.sum(1), held @ (counts[i] / self.totals**2)))[0]
            held[fold[i]] += counts[i]
        return (pool & np.isin(units, ids[fold == k]) for k in range(self.folds))

    def folds_of_texts(self) -> Iterator[np.ndarray]:
        """Fill one fold after another in the order of the draw, so that few articles move when some are added."""
        ids, counts = self._counts(self.units, self.labelled)
        sizes = counts.sum(1)
        ends = np.r_[0, self.totals.cumsum()]
        # Each class's remainder goes to the folds after those that took the last one.
        room = np.diff((ends - np.arange(self.folds)[:, None] + self.folds - 1) // self.folds)
        if (sizes == 1).sum() < len(ids) / 2:  # too few single articles to even out folds
            return self._deal(self.units, self.labelled)
        fold = np.empty(len(ids), np.int64)
        for i in np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]:
            fold[i] = i * self.folds // len(ids)
            if (counts[i] > room[fold[i]].clip(0)).any():
                fold[i] = (room @ counts[i]).argmax()
            room[fold[i]] -= counts[i]
        for of_class, left in zip(counts.T, room.T, strict=True):
            singles = np.flatnonzero((sizes == 1) & (of_class == 1))
            places = np.arange(self.folds).repeat(left.clip(0))
            fold[singles] = places[np.arange(len(singles)) * len(places) // max(len(singles), 1)]
        if len(np.unique(fold)) < self.folds:
            return self._deal(self.units, self.labelled)
        return (self.labelled & np.isin(self.units, ids[fold == k]) for k in range(self.folds))

    def _pick_groups(self, pool: np.ndarray | bool, share: float) -> np.ndarray:
        """Random whole groups of about the wanted size, with every class on both sides if a few tries find that."""
        ids, counts = self._counts(self.groups, pool & (self.groups >= 0))
        target = share * self.totals.sum()
        tries = []
        for draw in range(2, 52):
            order = self._order(self.groups, ids, draw)
            held = counts[order].cumsum(0)[:-1]
            k = np.abs(held.sum(1) - target).argmin()
            missing = 2 * (held[k] == counts.sum(0)).sum() + (held[k] == 0).sum()
            tries.append((missing, max(abs(np.log2(held[k].sum() / target)), 1.25), draw, ids[order[: k + 1]]))
        return pool & np.isin(self.groups, min(tries)[-1])

    def _read_groups(self, method: str) -> dict[str, int]:
        """Number each article's group (-1 for none, which only trains). Gives the numbers of those that have labels."""
        self.groups, names = pd.factorize(self._column("group", method), sort=True)
        self.group_keys = np.array(list(map(text_key, names)), np.uint64)
        present = {names[group]: group for group in np.unique(self.groups[self.labelled]) if group >= 0}
        if len(present) < 2:
            raise InputError(f"{self.corpus.name} has labels in fewer than two groups. Use a stratified split.")
        return present

    def _around_groups(self, name: str, test: np.ndarray) -> Split:
        pool = ~np.isin(self.units, self.units[test])
        # A whole group is the better validation set, but with few groups training cannot spare one.
        if self.validation_size and len(np.unique(self.groups[pool & self.labelled])) >= 10:
            return self._finish(name, test, self._pick_groups(~test, self.validation_size))
        return self._finish(name, test, self._sample(pool, self.validation_size))

    def stratified(self) -> list[Split]:
        # One draw for both: a test article that newer ones push out goes to validation, and is still not trained on.
        test = self._sample(self.labelled, self.test_size, draw=0, loosely=self.grows and self.together)
        return [self._finish("stratified", test, self._sample(~test, self.validation_size, draw=0))]

    def kfold(self) -> list[Split]:
        tests = enumerate(self.folds_of_texts(), 1)
        return [self._finish(f"fold-{k}", test, self._sample(~test, self.validation_size)) for k, test in tests]

    def group(self) -> list[Split]:
        self._read_groups("group")
        return [self._around_groups("group", self._pick_groups(True, self.test_size))]

    def group_folds(self) -> dict[str, np.ndarray]:
        """The test articles of each fold, by its name."""
        present = self._read_groups("group-kfold")
        if self.folds >= len(present):
            return {name: self.groups == group for name, group in present.items()}
        return {f"fold-{k}": test for k, test in enumerate(self._deal(self.groups, self.groups >= 0), 1)}

    def group_kfold(self) -> list[Split]:
        return list(starmap(self._around_groups, self.group_folds().items()))

    def time(self) -> list[Split]:
        times = self._column("time", "time")
        if undated := times.isna().sum():
            logger.warning("%s: the split by time leaves out %d articles without a time", self.corpus.name, undated)
        known = times[self.labelled].dropna().sort_values()
        distinct = known.unique()
        if len(distinct) < 2:
            raise InputError(f"{self.corpus.name} has fewer than two distinct times with labels. Use another split.")
        n_test = max(round(len(known) * self.test_size), 1)
        n_held = min(n_test + round(len(known) * self.validation_size), len(known))
        # Equal times stay together, and the first always trains.
        test, held = ((times >= max(known.iloc[-n], distinct[1])).to_numpy() for n in (n_test, n_held))
        return [replace(self._finish("time", test, held & ~test, times.notna().to_numpy()), cut=times[test].min())]

    def given(self, method: str) -> list[Split]:
        column = method.replace("given", "split", 1).replace(":", "_", 1).lower()
        values = self._column(column, method)
        train, validation, test = (values.isin(names).to_numpy() for names in PARTS.values())
        empty = values.isna().to_numpy()
        for row in np.flatnonzero(~(train | validation | test | empty))[:1]:
            place = f'{self.corpus.name}, article "{self.corpus.articles[int(row)]["id"]}"'
            raise InputError(f'{place}: {column} is "{values[row]}". Use train, validation or test, or leave it empty.')
        if unplaced := (empty & self.labelled).sum():
            logger.warning("%s: %d labelled articles have no %s and are left out", self.corpus.name, unplaced, column)
        return [self._finish(method, test, validation, train | (empty & ~self.labelled))]

    def _finish(
        self, name: str, test: np.ndarray, validation: np.ndarray, may_train: np.ndarray | bool = True
    ) -> Split:
        train = may_train & ~validation & ~test
        test = test & self.labelled
        validation = validation & self.labelled & ~np.isin(self.units, self.units[test])
        leaking = np.isin(self.units, self.units[validation | test])
        leaking |= ~self.labelled & np.isin(self.copies, self.copies[validation | test])
        if dropped := (train & leaking).sum():
            level = logging.DEBUG if name.startswith("fold-") else logging.INFO  # or each fold would say it
            logger.log(level, "%d copies of held-out texts are left out of training (%s split).", dropped, name)
        train = train & ~leaking
        if not (test.any() and can_learn(self.corpus.labels()[train])):
            kinds = "classes" if self.corpus.task == SINGLE_LABEL else "different labels"
            lack = f"fewer than two {kinds} to train on" if test.any() else "no labelled article to test on"
            raise InputError(
                f'The split "{name}" of {self.corpus.name} has {lack}. '
                "Label more articles (copies of one text count once), or choose another split."
            )
        return Split(np.flatnonzero(train), np.flatnonzero(validation), np.flatnonzero(test), name)


class _SplitterByPosition(_Splitter):
    """The draw of version 1. Its checkpoints hold a hash of their split's rows, and resume only on the same."""

    grows = False

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _order(self, units: np.ndarray, ids: np.ndarray, draw: int) -> np.ndarray:
        return self.rng.permutation(len(ids))

    def folds_of_texts(self) -> Iterator[np.ndarray]:
        return self._deal(self.units, self.labelled)


def visible_labels(
    corpus: Corpus, split: Split, fraction: float = 1.0, seed: int = 42, count: int | None = None
) -> np.ndarray:
    """The labels that training may see, in the form of `corpus.labels()`. All other articles are unlabelled.

    Either `fraction` of each class in train and in validation, or `count` labels in the two together, in the classes'
    proportions. With one seed, fewer labels are a subset of more. Each class keeps a training label.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"The label fraction is {fraction}. It must be above 0 and at most 1.")
    if count is not None and fraction < 1:
        raise InputError("Both a number of labels and a label fraction are given. Choose one.")
    labels = corpus.labels()
    classes = strata(labels)
    rng = np.random.default_rng([seed, 1])  # not the stream that made the split
    drawn = [
        (rng.permutation(part[classes[part] == label]), least)
        for part, least in ((np.asarray(split.train, np.int64), 1), (np.asarray(split.validation, np.int64), 0))
        for label in range(classes.max() + 1)
    ]
    hidden = np.ones(len(labels), bool)
    if count is None:
        for rows, least in drawn:
            hidden[rows[: max(round(fraction * len(rows)), least)]] = False
    else:
        hidden[_first(drawn, count, len(labels), corpus.task == SINGLE_LABEL)] = False
    return hide(labels, hidden)


def _first(drawn: list[tuple[np.ndarray, int]], count: int, size: int, every_class: bool) -> np.ndarray:
    """Merge the classes' rows into one queue, each spread evenly along it, and take its head."""
    places = np.ones(size)
    for rows, least in drawn:
        places[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        places[rows[: least * every_class]] = 0
    needed = max((places == 0).sum(), 2)
    if count < needed:
        raise InputError(f"{count} labels are too few to learn from, or to give each class one. Keep {needed} or more.")
    queue = np.concatenate([np.zeros(0, np.int64), *(rows for rows, _ in drawn)])
    if count > len(queue):
        logger.warning("%d labels were asked for, but there are only %d outside the test set", count, len(queue))
    return queue[np.argsort(places[queue], kind="stable")[:count]]
