"""A run's checkpoints: resume only the run that wrote them, and clear them away when it is done."""

import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from audience_reg.data import Corpus, Split
from audience_reg.errors import InputError
from audience_reg.storage import check_version
from audience_reg.study.setups import Run

FORMAT_VERSION = 1
RECORD = "run.json"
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
            "corpus": corpus.fingerprint,
            "split": hashlib.sha256(rows.encode()).hexdigest(),
        }
        self.folder = folder
        self.keep = any(name.startswith("save_") for name in run.training)

    def _whole(self) -> list[Path]:
        found = (path.parent for path in self.folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{RECORD}"))
        return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))

    def resume_from(self, asked: Any) -> str | None:
        """The checkpoint for `resume_from_checkpoint`, which is a folder or "true" for the newest."""
        if not asked:
            return None
        if str(asked).lower() == "true":
            if not self._whole():
                raise InputError(f"{self.folder} has no checkpoint to resume from.")
            asked = self._whole()[-1]
        if not (Path(asked) / RECORD).is_file():
            raise InputError(f"{asked} is not a whole checkpoint of `audience-reg train`: it has no {RECORD}.")
        record = json.loads((Path(asked) / RECORD).read_text(encoding="utf-8"))
        check_version(asked, record["format_version"], FORMAT_VERSION)
        # A setting that a later release adds is absent from the record, and counts only if it is not the default.
        then = {name: value for name, value in asdict(Run()).items() if name != "training"} | record["run"]
        if changed := sorted(name for name in then | self.identity if then.get(name) != self.identity.get(name)):
            raise InputError(f"{asked} belongs to a run with another {' and '.join(changed)}. Resume with the same.")
        self.keep |= record["keep"]
        return str(asked)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            record = {"format_version": FORMAT_VERSION, "run": self.identity, "keep": self.keep}
            checkpoint = self.folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
            (checkpoint / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")

    def tidy(self) -> None:
        for checkpoint in [] if self.keep else self._whole():
            shutil.rmtree(checkpoint)
