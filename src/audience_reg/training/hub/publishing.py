"""Saving and uploading that carry the classifier and nothing else.

Trainer uploads whatever lies in the output folder, sends optimizer state with checkpoints (its non-zero rows show
which words users wrote), and pickles the Hub token into training_args.bin.
"""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi, ModelInfo, run_as_future
from transformers import Trainer
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from audience_reg.errors import InputError
from audience_reg.models.adapters import complete_adapter
from audience_reg.models.loading import copy_sentence_files
from audience_reg.models.pooling import backbone_of, without_adapter
from audience_reg.training import compat
from audience_reg.training.hub.files import REPLACED, has_same_weights, stage, weight_files
from audience_reg.training.hub.model_card import evaluate_for_card, model_card
from audience_reg.training.hub.seen import THRESHOLDS

logger = logging.getLogger(__name__)

NO_WEIGHTS = (
    "Nothing was uploaded, because the model was saved in shards and not as a whole. With FSDP, set its "
    'state_dict_type to "FULL_STATE_DICT". With DeepSpeed, set stage3_gather_16bit_weights_on_model_save.'
)


@contextmanager
def saving(trainer: Trainer, folder: Path, *, is_checkpoint: bool) -> Iterator[None]:
    """Around `Trainer.save_model`, which then writes whole weights and no token. Adds what that leaves out."""
    model = trainer.model
    is_encoder = trainer.is_label_free and not is_checkpoint
    # Tuning without labels leaves a head untrained, which would later pass for a trained one.
    drops_head = is_encoder and without_adapter(model) is model and not compat.is_sharded(trainer)
    with (
        compat.swapped(trainer, "model", backbone_of(model) if drops_head else model),
        compat.swapped(trainer.args, "hub_token", None),  # or `training_args.bin` would hold it
        nullcontext() if is_checkpoint else compat.saving_whole_weights(trainer),
    ):
        yield
    if trainer.args.should_save:
        complete_adapter(trainer, folder, is_checkpoint=is_checkpoint)
        if is_encoder:
            copy_sentence_files(model.name_or_path, folder)
        elif not is_checkpoint:
            trainer.seen.write(folder, trainer.encoders.tokenizer)


def open_repository(trainer: Trainer, token: str | None, private: bool | None) -> None:
    """Make the repository if there is none. If it should be private, see that it is: `Trainer` never looks."""
    hub = _hub(trainer, token)
    private = trainer.args.hub_private_repo if private is None else private
    if getattr(trainer, "hub_model_id", None) is None:
        name = trainer.args.hub_model_id or Path(trainer.args.output_dir).absolute().name
        trainer.hub_model_id = hub.create_repo(name, private=private, exist_ok=True).repo_id
        trainer.repository_was_empty = _is_empty(hub.model_info(trainer.hub_model_id))
    repository = trainer.hub_model_id
    found = private and hub.model_info(repository)
    if not found or found.private:
        return
    if not trainer.repository_was_empty:  # others may depend on it
        raise InputError(
            f"{repository} exists and is public, so nothing was uploaded. Make it private on the Hub, or "
            "choose another hub_model_id."
        )
    hub.update_repo_settings(repository, private=True)
    if not _is_empty(found):
        logger.warning(
            "%s is private now, but its earlier uploads were public. To be private from the start, set "
            "hub_private_repo=True.",
            repository,
        )


def push(
    trainer: Trainer,
    message: str | None,
    token: str | None,
    revision: str | None,
    private: bool | None,
    card: dict[str, Any],
) -> Future[CommitInfo] | None:
    """Start to upload the model as it is now. All processes save, and only then does the first talk to the Hub."""
    evaluate_for_card(trainer)
    trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
    # Saved afresh, because a file in the output folder may have a published name and yet not be ours.
    with tempfile.TemporaryDirectory(prefix="audience-reg-") as place:
        saved = Path(place)
        trainer.save_model(place, _internal_call=True)
        seen = trainer.seen
        seen.folders = [folder for folder in seen.folders if has_same_weights(saved, folder)]
        trainer.save_model(_internal_call=True)
        if not trainer.is_world_process_zero():
            return None
        if not weight_files(saved):
            raise InputError(NO_WEIGHTS)
        for file in seen.scored_folder.glob(THRESHOLDS) if seen.scored_folder else ():
            shutil.copy(file, saved)
        open_repository(trainer, token, private)
        trainer.create_model_card(**card)
        text = (Path(trainer.args.output_dir) / "README.md").read_text(encoding="utf-8")
        return _upload(trainer, saved, text, message, token, revision)


def push_checkpoint(trainer: Trainer, saved: Path) -> None:
    """Start to upload a checkpoint's classifier, if the `hub_strategy` asks for that."""
    if not trainer.is_world_process_zero() or trainer.args.hub_strategy == HubStrategy.END:
        return
    pending = [job for job in trainer.push_in_progress.jobs if not job.done()] if trainer.push_in_progress else []
    if pending and not trainer.args.hub_always_push:
        return
    if not weight_files(saved):
        logger.warning(NO_WEIGHTS)
        return
    trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
    copies = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: saved.name}
    subfolder = copies.get(trainer.args.hub_strategy)
    if subfolder and trainer.push_in_progress is None:
        logger.warning("Checkpoints on the Hub hold the classifier only. Resume training from a local one.")
    message = f"Training in progress, step {trainer.state.global_step}"
    job = _upload(trainer, saved, str(model_card(trainer)), message, subfolder=subfolder)
    job.add_done_callback(_report_failure)
    trainer.push_in_progress = PushInProgress([*pending, job])  # Trainer waits for these when training ends


def _hub(trainer: Trainer, token: str | None) -> HfApi:
    return HfApi(token=trainer.args.hub_token if token is None else token)


def _upload(
    trainer: Trainer,
    saved: Path,
    card: str,
    message: str | None,
    token: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Future[CommitInfo]:
    """Stage now and send in the background, so that `saved` may be deleted as soon as this returns."""
    staging = tempfile.TemporaryDirectory(prefix="audience-reg-")
    folder = Path(staging.name)
    stage(saved, folder, getattr(trainer.encoders.tokenizer, "vocab_files_names", {}).values())
    (folder / "README.md").write_text(card, encoding="utf-8")
    replaced = list(REPLACED)
    if subfolder:
        shutil.copytree(folder, folder / subfolder)
        replaced += [f"{subfolder}/{pattern}" for pattern in replaced]
    hub = _hub(trainer, token)
    repository = trainer.hub_model_id
    revision = revision or trainer.args.hub_revision

    def send() -> CommitInfo:
        with staging:
            if revision not in (None, "main") and not revision.startswith("refs/"):
                hub.create_branch(repository, branch=revision, exist_ok=True)
            return hub.upload_folder(
                repo_id=repository,
                folder_path=folder,
                commit_message=message,
                revision=revision,
                delete_patterns=replaced,
            )

    return run_as_future(send)  # on one thread, so uploads arrive in order


def _is_empty(repository: ModelInfo) -> bool:
    return all(file.rfilename == ".gitattributes" for file in repository.siblings or ())


def _report_failure(job: Future) -> None:
    if not job.cancelled() and job.exception():
        logger.warning("An upload during training failed, and training goes on: %s", job.exception())
