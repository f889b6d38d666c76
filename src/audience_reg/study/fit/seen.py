"""Which articles a saved classifier has trained on, so that training it further is never scored on those."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from audience_reg.data import Corpus, Split
from audience_reg.data.near_copies import near_copies
from audience_reg.errors import InputError
from audience_reg.models.loading import load_config
from audience_reg.models.recipes import is_built_anew, recipe_named
from audience_reg.storage import check_version, whole
from audience_reg.study.setups import Run, get_setup

FILE = "trained_on.safetensors"  # 64-bit hashes of texts. It is never uploaded
FORMAT_VERSION = 1
NO_TEXTS = np.empty(0, np.uint64)
FEWEST_UNSEEN = 10  # test articles
SOME_SEEN = "Articles that the starting model had trained on were not tested."
ALL_SEEN = (
    "Caution: the starting model has trained on nearly all of the labelled articles, with their labels or without. So "
    "they cannot score or calibrate it, and figures are withheld. Train from scratch, or label articles that are new."
)
UNKNOWN = (
    "Caution: the starting model has no record of what it trained on, and a score on articles that it saw would be too "
    'high. So figures are withheld. Mark articles that it never saw as "test" in a column `split`, or train from '
    "scratch."
)


def seen_by_start(corpus: Corpus, run: Run) -> np.ndarray | None:
    """(articles,) bool: those that the run's starting model trained on, with their copies. None if nobody can tell."""
    keys = _keys_of_start(corpus, run)
    if keys is None:
        return None
    if not len(keys):
        return np.zeros(len(corpus.articles), bool)
    copies = near_copies(corpus)
    return np.isin(copies, copies[np.isin(corpus.text_keys, keys)])


def without_seen(splits: Sequence[Split], seen: np.ndarray) -> list[Split]:
    """The same splits, tested only on articles that were not seen. One that has none is dropped."""
    cut = [replace(split, test=split.test[~seen[split.test]]) if seen[split.test].any() else split for split in splits]
    return [split for split in cut if len(split.test)]


def why_untestable(splits: Sequence[Split], seen: np.ndarray | None) -> str | None:
    """The caution, if the starting model leaves these splits nothing to test on. A given split is the user's word."""
    if seen is None:
        return None if all(split.name.startswith("given") for split in splits) else UNKNOWN
    was_seen = seen[np.concatenate([split.test for split in splits])]
    return ALL_SEEN if was_seen.any() and (~was_seen).sum() < FEWEST_UNSEEN else None


def record_seen(corpus: Corpus, run: Run, rows: np.ndarray, folder: Path) -> None:
    """Note that the classifier in `folder` has seen these rows, and all that its starting model had."""
    earlier = _keys_of_start(corpus, run)
    if earlier is not None:
        keys = np.union1d(earlier, corpus.text_keys[rows])
        with whole(folder / FILE) as scratch:
            save_file({"texts": keys}, scratch, metadata={"format_version": str(FORMAT_VERSION)})


def _keys_of_start(corpus: Corpus, run: Run) -> np.ndarray | None:
    if get_setup(run.setup).own_model or is_built_anew(run.model):
        return NO_TEXTS
    record = Path(run.model) / FILE
    if record.is_file():
        with safe_open(record, "numpy") as stored:
            check_version(record, int(stored.metadata()["format_version"]), FORMAT_VERSION)
            return stored.get_tensor("texts")
    return None if _may_know_corpus(corpus, run.model) else NO_TEXTS


def _may_know_corpus(corpus: Corpus, model: str) -> bool:
    """Whether this package trained the model, or anyone did on these labels. A pretrained encoder is neither."""
    try:
        config = load_config(model)
    except InputError:  # checking the run reports it
        return False
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    has_these_labels = is_classifier and set(config.id2label.values()) >= set(corpus.label_names)
    was_trained_here = hasattr(config, "decision_shift") or (Path(model) / "test_results.json").exists()
    return has_these_labels or was_trained_here or (recipe_named(model).is_ours and config.problem_type is not None)
