"""Saving and uploading that carry the classifier and nothing else.

Trainer uploads whatever lies in the output folder, sends optimizer state with checkpoints (its non-zero rows show
which words users wrote), and pickles the Hub token into training_args.bin.
"""

import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi, ModelInfo, run_as_future
from torch.distributed.fsdp import StateDictType
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy
from transformers.utils import PushInProgress

from audience_reg.errors import InputError
from audience_reg.training.compat import swapped
from audience_reg.training.hub.model_card import is_adapter, model_card
from audience_reg.training.hub.staging import LABELS, has_weights, replaced_files, stage

logger = logging.getLogger(__name__)

NO_WEIGHTS = (
    "Nothing was uploaded, because the model was saved in shards and not as a whole. With FSDP, set its "
    'state_dict_type to "FULL_STATE_DICT". With DeepSpeed, set stage3_gather_16bit_weights_on_model_save.'
)


def saves_checkpoint(output_dir: str | None, internal_call: bool) -> bool:
    """Whether a call of `save_model` with these arguments is `Trainer`'s own, for a checkpoint."""
    return internal_call and Path(output_dir or "").name.startswith(PREFIX_CHECKPOINT_DIR)


def _is_empty(repository: ModelInfo) -> bool:
    return all(file.rfilename == ".gitattributes" for file in repository.siblings or ())


def _report_failure(job: Future) -> None:
    if not job.cancelled() and job.exception():
        logger.warning("An upload during training failed, and training goes on: %s", job.exception())


class PublishingTrainer(Trainer):
    """A Trainer that uploads a fixed list of files, keeps the Hub token out of every file, and writes our card."""

    args: Any
    hub_model_id: Any
    push_in_progress: PushInProgress | None = None
    also_published: Sequence[Path] = ()  # files that belong to the model, though `save_model` does not write them
    _repository_was_empty = False

    @cached_property
    def card_facts(self) -> dict[str, Any]:
        """What the card says beyond what the trainer knows, such as `data`, `metrics` and `findings`."""
        return {}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the plain classifier. Call it on every process, since FSDP and DeepSpeed gather the weights here."""
        whole = nullcontext() if saves_checkpoint(output_dir, _internal_call) else self._saving_whole_weights()
        with swapped(self.args, "hub_token", None), whole:
            super().save_model(output_dir, _internal_call=True)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if is_adapter(model) and self.args.should_save:  # an adapter is saved without the model's config
            labels = {key: getattr(model.config, key) for key in ("id2label", "problem_type")}
            labels["decision_shift"] = getattr(model.config, "decision_shift", None)
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / LABELS).write_text(json.dumps(labels, indent=2) + "\n", encoding="utf-8")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _saving_whole_weights(self) -> AbstractContextManager[None]:
        """FSDP and DeepSpeed can be set to save in shards. `Trainer` then writes no weights that anything can load."""
        if self.is_fsdp_enabled:
            return swapped(self.accelerator.state.fsdp_plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
        if self.is_deepspeed_enabled and self.deepspeed is not None:
            return swapped(self.deepspeed._config.zero_config, "gather_16bit_weights_on_model_save", True)
        return nullcontext()

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md in the output folder. Takes the arguments of `Trainer.create_model_card`."""
        if self.is_world_process_zero():
            model_card(self, *args, **kwargs).save(Path(self.args.output_dir) / "README.md")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Make the repository if there is none. If it should be private, see that it is: `Trainer` never looks."""
        if not self.is_world_process_zero():
            return
        hub = self._hub(token)
        name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        private = self.args.hub_private_repo if private is None else private
        self.hub_model_id = hub.create_repo(name, private=private, exist_ok=True).repo_id
        self._repository_was_empty = _is_empty(hub.model_info(self.hub_model_id))
        if private:
            self._make_private(hub)

    def _make_private(self, hub: HfApi) -> None:
        found = hub.model_info(self.hub_model_id)
        if found.private:
            return
        if not self._repository_was_empty:  # others may depend on it
            raise InputError(
                f"{self.hub_model_id} exists and is public, so nothing was uploaded. Make it private on the Hub, or "
                "choose another hub_model_id."
            )
        hub.update_repo_settings(self.hub_model_id, private=True)
        if not _is_empty(found):
            logger.warning(
                "%s is private now, but its earlier uploads were public. To be private from the start, set "
                "hub_private_repo=True.",
                self.hub_model_id,
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Upload the classifier, its tokenizer and its card. Takes the arguments of `Trainer.push_to_hub`.

        Call it on every process: all of them save, and only then does the first one talk to the Hub.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        # Saved afresh, because a file in the output folder may have a published name and yet not be ours.
        with tempfile.TemporaryDirectory(prefix="audience-reg-") as saved:
            self.save_model(saved, _internal_call=True)
            if not self.is_world_process_zero():
                return None
            if not has_weights(Path(saved)):
                raise InputError(NO_WEIGHTS)
            for file in self.also_published:
                shutil.copy(file, saved)
            if self.hub_model_id is None:
                self.init_hf_repo(token, private)
            elif self.args.hub_private_repo if private is None else private:
                self._make_private(self._hub(token))
            self.create_model_card(**kwargs)
            card = (Path(self.args.output_dir) / "README.md").read_text(encoding="utf-8")
            job = self._upload(Path(saved), card, commit_message, token, revision)
        return job.result() if blocking else job

    # Private in Trainer. Its version uploads the output folder and the optimizer's state, and passes no public hook.
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == HubStrategy.END:
            return
        pending = [job for job in self.push_in_progress.jobs if not job.done()] if self.push_in_progress else []
        if pending and not self.args.hub_always_push:
            return
        saved = Path(checkpoint_folder)
        if not has_weights(saved):
            logger.warning(NO_WEIGHTS)
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        copies = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: saved.name}
        subfolder = copies.get(self.args.hub_strategy)
        if subfolder and self.push_in_progress is None:
            logger.warning("Checkpoints on the Hub hold the classifier only. Resume training from a local one.")
        message = f"Training in progress, step {self.state.global_step}"
        job = self._upload(saved, str(model_card(self)), message, subfolder=subfolder)
        job.add_done_callback(_report_failure)
        self.push_in_progress = PushInProgress([*pending, job])  # Trainer waits for these when training ends

    def _hub(self, token: str | None) -> HfApi:
        return HfApi(token=self.args.hub_token if token is None else token)

    def _upload(
        self,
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
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        stage(saved, folder, list(getattr(tokenizer, "vocab_files_names", {}).values()))
        (folder / "README.md").write_text(card, encoding="utf-8")
        replaced = replaced_files()
        if subfolder:
            shutil.copytree(folder, folder / subfolder)
            replaced += [f"{subfolder}/{pattern}" for pattern in replaced]
        hub = self._hub(token)
        repository = self.hub_model_id
        revision = revision or self.args.hub_revision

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
