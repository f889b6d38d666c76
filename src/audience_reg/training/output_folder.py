"""Keep the checkpoints of different runs in one `output_dir` apart."""

import itertools
import logging
from pathlib import Path

from audience_reg.errors import InputError
from audience_reg.training.checkpoints import numbered_checkpoints, whole_checkpoints

logger = logging.getLogger(__name__)


def checkpoint_to_resume(folder: str, asked: str | bool | None) -> Path | None:
    """The checkpoint that `resume_from_checkpoint` names. True means the newest whole one."""
    if asked is not True:
        return Path(asked) if asked else None
    found = whole_checkpoints(folder)
    if not found:
        raise InputError(f"{folder} has no whole checkpoint to resume from. Start afresh, with train().")
    return found[-1]


def set_aside_earlier_run(folder: str) -> None:
    """Move the folder's checkpoints into a new subfolder.

    A new run would overwrite some, delete others for `save_total_limit`, and later resume from one that is not its own.
    """
    earlier = numbered_checkpoints(folder)
    if not earlier:
        return
    candidates = (Path(folder) / f"earlier-run-{number}" for number in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for checkpoint in earlier:
        checkpoint.rename(aside / checkpoint.name)
    logger.warning("%s held the checkpoints of an earlier run. They are now in %s.", folder, aside)
