"""A run's checkpoints: resume only the run that wrote them, and clear them away when it is done."""

import hashlib
import json
import logging
import shutil
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.storage import check_version, require_unused, write_text
from audience_reg.study.setups import USER_TEXTS, Run, get_setup
from audience_reg.training.checkpoints import RUN_RECORD, Resumed, numbered_checkpoints, whole_checkpoints

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 has other defaults, and draws splits and labels in another way
# Training arguments, by how their names start, that a resumed run may change: they say when to stop, and how to report.
MAY_CHANGE = (
    "num_train_epochs",
    "max_steps",
    "patience",
    "resume_",
    "save_",
    "eval_",
    "per_device_eval_",
    "log",
    "report_",
    "disable_tqdm",
    "push_",
    "hub_",
    "dataloader_",
    "ddp_",
    "activation_checkpointing",
    "use_cpu",
)


class RunCheckpoints(TrainerCallback):
    """Notes in each checkpoint which run it belongs to. The note goes last, so it also marks the checkpoint whole.

    Checkpoints hold the user encoder, so they outlive the run only if its settings say something about saving.
    """

    def __init__(self, corpus: Corpus, split: Split, run: Run, folder: Path) -> None:
        rows = json.dumps([part.tolist() for part in (split.train, split.validation, split.test)])
        settings = asdict(run.essential())
        training = settings.pop("training")
        self.identity = {
            **settings,
            **{name: str(value) for name, value in training.items() if not name.startswith(MAY_CHANGE)},
            "corpus": corpus.stored_fingerprint,
            "split": hashlib.sha256(rows.encode()).hexdigest(),
        }
        self._ignored = {"training", *run.training.keys() - training}  # earlier records may hold idle arguments
        self.folder = folder
        self.version = FORMAT_VERSION
        self.keep = any(name.startswith("save_") for name in run.training)

    def start(self, asked: str | bool | None) -> Path | None:
        """The checkpoint that `resume_from_checkpoint` names, or None to begin. Refuses one of another run."""
        resume = checkpoint_to_resume(self.folder, asked)
        if resume is None:
            return None
        record = _record(resume)
        # A setting that a later release adds is absent from the record, and counts only if it is not the default.
        then = vars(Run()) | record["run"]
        if Resumed(resume).is_before_version_2 and get_setup(then["setup"]).cosine not in USER_TEXTS:
            self._ignored.add("selection")  # which those releases recorded for other setups only
        names = (then | self.identity).keys() - self._ignored
        changed = sorted(name for name in names if then.get(name) != self.identity.get(name))
        if changed:
            raise InputError(f"{resume} belongs to a run with another {' and '.join(changed)}. Resume with the same.")
        self.keep |= record["keep"]
        self.version = record["format_version"]
        return resume

    def clear_cut_short(self) -> None:
        """Remove what a kill left. A checkpoint that `Trainer` finished may be another program's, so it is kept."""
        for path in _cut_short(self.folder):
            if (path / TRAINER_STATE_NAME).exists():
                aside = path.rename(path.with_name(f"unfinished-{path.name}-{uuid.uuid4().hex[:6]}"))
                logger.warning(
                    "%s has no %s, and was moved to %s. Remove it if it is of no use.", path, RUN_RECORD, aside
                )
            else:
                shutil.rmtree(path)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.should_save:
            record = {"format_version": self.version, "run": self.identity, "keep": self.keep}
            checkpoint = self.folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
            write_text(checkpoint / RUN_RECORD, json.dumps(record, indent=2))

    def tidy(self) -> None:
        for checkpoint in [] if self.keep else _whole(self.folder):
            shutil.rmtree(checkpoint)


def checkpoint_to_resume(folder: Path, asked: str | bool | None) -> Path | None:
    """None to train from the start. Refuses a folder that holds anything but the run that is resumed."""
    resume = _named(folder, asked)
    if resume:
        if resume.resolve().parent != folder.resolve():
            require_unused(folder)
        return resume
    cut_short = set(_cut_short(folder))
    if cut_short and cut_short >= set(folder.iterdir()) - {folder / "runs"}:  # TensorBoard's
        if asked:
            return None
        raise InputError(
            f"{folder} already exists, and holds only a checkpoint that was cut short. "
            "Add --resume_from_checkpoint to train there from the start, or choose another folder."
        )
    if asked:
        raise InputError(f"{folder} has no checkpoint to resume from. Leave out --resume_from_checkpoint.")
    if _whole(folder):
        raise InputError(
            f"{folder} already exists, and holds checkpoints. "
            "Add --resume_from_checkpoint to go on from the newest, or choose another folder."
        )
    require_unused(folder)
    return None


def begun_in_version_1(run: Run, folder: Path) -> Run | None:
    """The run that this command meant when it wrote the checkpoint that it resumes, if that has format version 1.

    The defaults were then `base` and `cnn`. Neither `auto` nor `ngrams` existed, so they can only be today's defaults.
    """
    checkpoint = _named(folder, run.resume)
    if checkpoint is None or _record(checkpoint)["format_version"] > 1:
        return None
    setup = "base" if run.setup == "auto" else run.setup
    model = "cnn" if run.model == "ngrams" else run.model
    return replace(run, setup=setup, model=model)


def _whole(folder: Path) -> list[Path]:
    return whole_checkpoints(folder, written_last=RUN_RECORD)


def _cut_short(folder: Path) -> list[Path]:
    return [path for path in numbered_checkpoints(folder) if not (path / RUN_RECORD).is_file()]


def _named(folder: Path, asked: str | bool | None) -> Path | None:
    """`asked` is a checkpoint, or "true" for the newest whole one."""
    if str(asked).lower() == "true":
        return next(reversed(_whole(folder)), None)
    return Path(str(asked)) if asked else None


def _record(checkpoint: Path) -> dict[str, Any]:
    try:
        record = json.loads((checkpoint / RUN_RECORD).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise InputError(
            f"{checkpoint} is not a whole checkpoint of `audience-reg train`: its {RUN_RECORD} is missing or cut short."
        ) from error
    check_version(checkpoint, record["format_version"], FORMAT_VERSION)
    return record
