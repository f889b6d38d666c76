"""What the trainer adds to a checkpoint, so that a resumed run goes on as it began."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import REGRESSION
from audience_reg.models.recipes import Recipe
from audience_reg.storage import check_version
from audience_reg.training.arguments import AudienceTrainingArguments, with_defaults
from audience_reg.training.plan import shared_by_count, weighs_by_count
from audience_reg.training.targets.projection import Projection
from audience_reg.training.targets.table import AudienceTargets, TargetSettings, count_labels
from audience_reg.training.training_set import TrainingSet

# Before version 3, a standardised regression's weights were saved as they were trained. Version 1 also has no `choices`
# and no projection, and another kind of key.
FORMAT_VERSION = 3
FILE = "audience_targets.safetensors"
NOTES = "lesson"  # the entry of the file's metadata
RUN_RECORD = "run.json"  # what `train` adds to its checkpoints
VERSION_1_ARGUMENTS = (
    "prediction_weight",
    "article_user_weight",
    "user_user_weight",
    "teacher_weight",
    "audience_size",
    "article_pooling",
    "user_pooling",
    "freeze_user_encoder",
    "max_user_length",
    "min_labelled_share",
)


def numbered_checkpoints(folder: str | Path) -> list[Path]:
    """Every checkpoint in the folder, oldest first."""
    found = {}
    for path in Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*"):
        step = path.name.partition("-")[2]
        if step.isdecimal() and path.is_dir():
            found[int(step)] = path
    return [found[step] for step in sorted(found)]


def whole_checkpoints(folder: str | Path, written_last: str = TRAINER_STATE_NAME) -> list[Path]:
    """Those that have the file that is written last. A run that is killed while it saves leaves one without it."""
    return [path for path in numbered_checkpoints(folder) if (path / written_last).is_file()]


def save_targets(checkpoint: Path, targets: AudienceTargets, choices: dict[str, Any]) -> None:
    """`choices` are the values that the trainer gave the arguments that were left open."""
    arrays = {"judgements": targets.pseudo_labels, "targets": targets.vectors}
    if targets.projection:
        arrays |= {"projection_matrix": targets.projection.matrix, "projection_offset": targets.projection.offset}
    notes = {
        "format_version": FORMAT_VERSION,
        "key": targets.key,
        "terms": targets.terms,
        "summary": targets.summary,
        "choices": choices,
    }
    checkpoint.mkdir(parents=True, exist_ok=True)
    present = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    present = present or {"nothing": np.zeros(1)}  # older releases of safetensors cannot read a file without a tensor
    save_file(present, checkpoint / FILE, {NOTES: json.dumps(notes)})


@dataclass
class Resumed:
    """What a checkpoint says of the run that wrote it. Without a checkpoint, it says nothing."""

    path: Path | None = None
    notes: dict[str, Any] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        if self.path and (self.path / FILE).is_file():
            with safe_open(self.path / FILE, "np") as file:
                self.notes = json.loads(file.metadata()[NOTES])
            check_version(self.path, self.notes["format_version"], FORMAT_VERSION)

    @property
    def is_before_version_2(self) -> bool:
        """Such a run had no fitted projection, and may have stored no targets at all."""
        return self.path is not None and self.notes.get("format_version", 1) == 1

    @property
    def had_teacher(self) -> bool:
        if not (self.path and self.notes):
            return False
        with safe_open(self.path / FILE, "np") as file:
            names = file.keys()
        return "judgements" in names

    def targets(
        self, key: str, key_of_version_1: Callable[[], str], training_set: TrainingSet
    ) -> AudienceTargets | None:
        """What the run learned from, if it had these rows. They cannot be made again: its classifier has moved on."""
        if not (self.path and self.notes):
            return None
        is_version_1 = self.is_before_version_2
        if not is_version_1:
            has_these_rows = self.notes["key"] == key
        elif self._is_of_train:  # which has checked the corpus, the split and the settings itself
            has_these_rows = self.notes["summary"][0].startswith(count_labels(training_set.labels))
        else:
            has_these_rows = self.notes["key"] == key_of_version_1()
        if not has_these_rows:
            return None
        arrays = load_file(self.path / FILE)
        pseudo_labels = arrays.get("judgements")
        if is_version_1 and self._is_of_train and training_set.task.kind == REGRESSION and pseudo_labels is not None:
            known = training_set.labels[training_set.labelled]  # `train` stored standardised values
            pseudo_labels = pseudo_labels * known.std() + known.mean()
        projection = None
        if "projection_matrix" in arrays:
            projection = Projection(arrays["projection_matrix"], arrays["projection_offset"])
        notes = self.notes
        return AudienceTargets(
            pseudo_labels, arrays.get("targets"), projection, notes["terms"], notes["summary"], key=key
        )

    def choices(
        self, args: AudienceTrainingArguments, recipe: Recipe, labelled: np.ndarray, *, taught: bool, joint: bool
    ) -> dict[str, Any]:
        """The values that the run gave the arguments that were left open."""
        if self.path is None:
            return {}
        if "choices" in self.notes:
            return self.notes["choices"]

        # Before version 2 they were not stored, and were these.
        choices: dict[str, Any] = {"min_labelled_share": 0.25, "standardise_targets": self._is_of_train}
        if joint:
            return choices
        pull = 0 if recipe.is_pretrained and taught else 2 * float(1 - labelled.mean())
        choices |= {"prediction_weight": 1.0, "teacher_weight": 2.5, "article_user_weight": max(0.1, pull)}
        if self._is_of_train and weighs_by_count(args, recipe, taught=taught):
            choices |= shared_by_count(11.0, 6, labelled) | {"min_labelled_share": 0.1}
        return choices

    @property
    def _is_of_train(self) -> bool:
        return self.path is not None and (self.path / RUN_RECORD).is_file()


def key_of_version_1(
    labels: np.ndarray, audiences: AudienceData, settings: TargetSettings, args: AudienceTrainingArguments
) -> str:
    """The hash under which format version 1 stored the targets of these rows and settings."""
    then = with_defaults(args, {"teacher_weight": 2.5, "min_labelled_share": 0.25})
    values = [settings.teach, settings.pull, args.seed, *(getattr(then, name) for name in VERSION_1_ARGUMENTS)]
    stored_labels = labels.astype(np.float32) if labels.dtype.kind == "f" else labels
    digest = hashlib.sha256(repr([values, audiences.describe()]).encode() + stored_labels.tobytes())
    for part in audiences.parts:
        digest.update(np.ascontiguousarray(part.indices, np.int64).data)
    return digest.hexdigest()
