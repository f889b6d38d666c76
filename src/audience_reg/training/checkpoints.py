"""A run's checkpoints: finding them, and what the trainer adds so that a resumed run goes on as it began."""

import hashlib
import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import REGRESSION
from audience_reg.errors import InputError
from audience_reg.models.recipes import recipe_for
from audience_reg.parallel import blocks
from audience_reg.storage import check_version
from audience_reg.storage.memo import content_hash
from audience_reg.training.arguments import FIXED_WRITERS, AudienceTrainingArguments, audience_size, wants_cosine_losses
from audience_reg.training.plan import LEAST_COSINE_WEIGHT, TEACHER_WEIGHT, Plan, usual_cosine_weight, weights_by_count
from audience_reg.training.targets.table import Projection, Targets, count_labels
from audience_reg.training.training_set import TrainingSet, without_blanks

logger = logging.getLogger(__name__)

# Before version 4, zeros stood for no pseudo-label. Before version 3, a standardised regression's weights were saved as
# they were trained. Version 1 also has no `choices` and no projection, and another kind of key.
FORMAT_VERSION = 4
CHECKPOINT = rf"{PREFIX_CHECKPOINT_DIR}-\d+"
FILE = "audience_targets.safetensors"
NOTES = "lesson"  # the entry of the file's metadata
RUN_RECORD = "run.json"  # what `train` adds to its checkpoints
JOINT_FOLDER = "audience"  # what a jointly trained user encoder adds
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
    found = [path for path in Path(folder).glob("*/") if re.fullmatch(CHECKPOINT, path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def whole_checkpoints(folder: str | Path, written_last: str = TRAINER_STATE_NAME) -> list[Path]:
    """Those that have the file that is written last. A run that is killed while it saves leaves one without it."""
    return [path for path in numbered_checkpoints(folder) if (path / written_last).is_file()]


def checkpoint_to_resume(folder: str, asked: str | bool | None) -> Path | None:
    """The checkpoint that `resume_from_checkpoint` names. True means the newest whole one."""
    if asked is not True:
        return Path(asked) if asked else None
    found = whole_checkpoints(folder)
    if not found:
        raise InputError(f"{folder} has no whole checkpoint to resume from. Start afresh, with train().")
    return found[-1]


def set_aside_earlier_run(args: AudienceTrainingArguments) -> None:
    """Move the output folder's checkpoints into a new subfolder.

    A new run would overwrite some, delete others for `save_total_limit`, and later resume from one that is not its own.
    """
    folder = Path(args.output_dir)
    with args.main_process_first(local=args.save_on_each_node):
        earlier = numbered_checkpoints(folder)
        if earlier and args.should_save and args.save_strategy != "no":
            candidates = (folder / f"earlier-run-{number}" for number in itertools.count(1))
            aside = next(itertools.filterfalse(Path.exists, candidates))
            aside.mkdir()
            for checkpoint in earlier:
                checkpoint.rename(aside / checkpoint.name)
            logger.warning("%s held the checkpoints of an earlier run. They are now in %s.", folder, aside)


def trains_jointly(args: AudienceTrainingArguments, checkpoint: Path | None) -> bool:
    """A checkpoint of joint training resumes that way, whatever the arguments say."""
    was_joint = checkpoint is not None and (checkpoint / JOINT_FOLDER).is_dir()
    return was_joint or (args.freeze_user_encoder is False and wants_cosine_losses(args))


def save_targets(checkpoint: Path, targets: Targets, plan: Plan) -> None:
    matrix, offset = targets.projection or (None, None)
    arrays = {
        "judgements": targets.pseudo_labels if plan.fits_teacher else None,
        "targets": targets.vectors,
        "projection_matrix": matrix,
        "projection_offset": offset,
    }
    notes = {
        "format_version": FORMAT_VERSION,
        "key": targets.keys[0],
        "key_of_texts": targets.keys[1],
        "terms": targets.terms,
        "summary": targets.summary,
        "choices": plan.choices,
    }
    checkpoint.mkdir(parents=True, exist_ok=True)
    present = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    present = present or {"nothing": np.zeros(1)}  # older releases of safetensors cannot read a file without a tensor
    save_file(present, checkpoint / FILE, {NOTES: json.dumps(notes)})


def keys_of_targets(training_set: TrainingSet, audiences: AudienceData, plan: Plan, classes: object) -> tuple[str, str]:
    """Two hashes: of the rows, shares and settings, and of the texts of users and classes.

    The encoders are left out, so a resumed run keeps the targets that it began with. Checkpoints hold the hashes, so
    the names and order here are part of their format. Earlier ones lack the second.
    """
    args = plan.args
    of_texts = content_hash([_hash_of(writers.texts) for writers in audiences.texts.values()], repr(classes))
    audiences = _of_rows(audiences, training_set)
    settings = {
        "outputs": 1 if plan.task.kind == REGRESSION else plan.task.outputs,
        "teach": plan.fits_teacher,
        "pull": plan.makes_audience_vectors,
        "permutation_test": plan.tests_audiences,
        "only_kind": None,
        "user_user_weight": 1.0 if args.user_user_weight is None else args.user_user_weight,
        "audience_size": audience_size(args, automatic=None),
        "max_writers": audience_size(args, automatic=FIXED_WRITERS),
        "seed": args.seed,
        "encode_articles": None,
        "encode_users": None,
    }
    reading = [
        args.user_source,
        args.freeze_user_encoder,
        args.user_pooling,
        args.article_pooling,
        args.max_user_length,
    ]
    members = [(part.indptr, part.indices.astype("int64")) for part in audiences.parts]
    rows = (training_set.labels, _hash_of(training_set.texts))
    return content_hash(("TargetSettings", settings), reading, *rows, audiences.describe(), members), of_texts


def _hash_of(texts: pa.Array | None) -> str:
    """It is the same however the texts are stored."""
    digest = hashlib.sha256()
    for block in blocks(len(texts or ())):
        digest.update("\0".join(texts[block].to_pylist()).encode())  # type: ignore[index]
    return digest.hexdigest()


def _of_rows(audiences: AudienceData, training_set: TrainingSet) -> AudienceData:
    return audiences.map(lambda part: part.take(training_set.articles.of_row))


class Resumed:
    """What a checkpoint says of the run that wrote it, in today's form whatever its version."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_of_train = (path / RUN_RECORD).is_file()
        self._notes: dict[str, Any] = {}
        self._arrays: list[str] = []
        if (path / FILE).is_file():
            with safe_open(path / FILE, "np") as file:
                self._notes = json.loads(file.metadata()[NOTES])
                self._arrays = file.keys()
            check_version(path, self._notes["format_version"], FORMAT_VERSION)
        self.is_before_version_2 = "choices" not in self._notes

    def choices(self, args: AudienceTrainingArguments, model: nn.Module, training_set: TrainingSet) -> dict[str, Any]:
        """The values that the run gave the arguments that were left open."""
        if not self.is_before_version_2:
            pooling = {"article_pooling": "mean"} if "projection_matrix" in self._arrays else {}
            return {"saves_standardised": True} | pooling | self._notes["choices"]
        choices: dict[str, Any] = {
            "min_labelled_share": 0.25,
            "standardise_targets": self._is_of_train,
            "saves_standardised": True,
            "fits_projection": False,
        }
        if trains_jointly(args, self._path):
            return choices | {"teacher_weight": TEACHER_WEIGHT * ("judgements" in self._arrays)}
        recipe = recipe_for(model)
        is_taught = args.teacher_weight != 0 and not training_set.labelled.all()
        is_least = recipe.is_pretrained and is_taught
        cosine_weight = LEAST_COSINE_WEIGHT if is_least else usual_cosine_weight(training_set.labelled)
        choices |= {"prediction_weight": 1.0, "teacher_weight": TEACHER_WEIGHT, "article_user_weight": cosine_weight}
        is_open = args.prediction_weight is None and args.teacher_weight is None
        if self._is_of_train and is_taught and is_open and recipe.memorises:
            choices |= weights_by_count(11.0, training_set.labelled)
        return choices

    def targets(
        self, keys: tuple[str, str], training_set: TrainingSet, audiences: AudienceData, plan: Plan
    ) -> Targets | None:
        """What the run learned from, if it had these rows. They cannot be made again: its classifier has moved on."""
        notes = self._notes
        labels = training_set.labels
        is_old_train = self.is_before_version_2 and self._is_of_train
        if not notes:
            return None
        if is_old_train:  # which has checked the corpus, the split and the settings itself
            has_these_rows = notes["summary"][0].startswith(count_labels(labels))
        elif self.is_before_version_2:
            has_these_rows = notes["key"] == _key_of_version_1(training_set, audiences, plan)
        else:
            has_these_rows = (notes["key"], notes.get("key_of_texts", keys[1])) == keys
        if not has_these_rows:
            logger.warning("%s was made for other rows, shares or settings, so its targets are made anew.", self._path)
            return None

        arrays = load_file(self._path / FILE)
        targets = Targets(training_set.pseudo_labels, arrays.get("targets"), None, notes["terms"], notes["summary"])
        if "judgements" in arrays:
            targets.pseudo_labels = without_blanks(arrays["judgements"], labels, plan.task)
            if is_old_train and plan.task.kind == REGRESSION:  # it stored standardised values
                targets.pseudo_labels = targets.pseudo_labels * np.nanstd(labels) + np.nanmean(labels)
        if "projection_matrix" in arrays:
            targets.projection = Projection(arrays["projection_matrix"], arrays["projection_offset"])
        return targets


def _key_of_version_1(training_set: TrainingSet, audiences: AudienceData, plan: Plan) -> str:
    audiences = _of_rows(audiences, training_set)
    defaults = {"teacher_weight": 2.5, "min_labelled_share": 0.25}
    given = vars(plan.args)
    values = [defaults.get(name) if given[name] is None else given[name] for name in VERSION_1_ARGUMENTS]
    described = repr([[plan.fits_teacher, plan.makes_audience_vectors, plan.args.seed, *values], audiences.describe()])
    labels = training_set.labels.astype(np.float32) if training_set.labels.dtype.kind == "f" else training_set.labels
    digest = hashlib.sha256(described.encode() + labels.tobytes())
    for part in audiences.parts:
        digest.update(part.indices.astype(np.int64).data)
    return digest.hexdigest()
