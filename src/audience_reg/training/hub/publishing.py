"""Saving and uploading that carry the classifier and nothing else.

Trainer uploads whatever lies in the output folder, sends optimizer state with checkpoints (its non-zero rows show
which words users wrote), and pickles the Hub token into training_args.bin.
"""

import copy
import json
import logging
import shutil
import tempfile
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import Trainer
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.trainer_utils import HubStrategy
from transformers.utils.hub import PushInProgress, hf_api

from audience_reg.training.hub.model_card import is_hub_id, model_card, public_name

logger = logging.getLogger(__name__)

CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
PUBLISHED = (
    *CONFIGS,
    "generation_config.json",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A config in which every local path is cut down to its last part."""
    cleaned = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            cleaned[key] = without_paths(value)
        elif isinstance(value, str) and key.endswith(("_path", "_file", "_dir")):
            cleaned[key] = public_name(value)
    return cleaned


def code_files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    """The modelling files in `folder` that a config's `auto_map` needs."""
    entries = [entry if isinstance(entry, list) else [entry] for entry in settings.get("auto_map", {}).values()]
    modules = {folder / f"{name.rpartition('.')[0]}.py" for names in entries for name in names if name}
    present = [module for module in modules if module.parent == folder and module.is_file()]
    return [*present, *(Path(file) for module in present for file in get_relative_import_files(module))]


def stage(saved: Path, staging: Path, vocabulary_files: list[str]) -> None:
    """Copy the publishable files of a folder that `save_model` has just written."""
    for pattern in (*PUBLISHED, *vocabulary_files):
        for file in saved.glob(pattern):
            shutil.copyfile(file, staging / file.name)
    for file in (staging / name for name in CONFIGS if (staging / name).exists()):
        settings = json.loads(file.read_text(encoding="utf-8"))
        file.write_text(json.dumps(without_paths(settings), indent=2) + "\n", encoding="utf-8")
        for module in code_files(saved, settings):
            shutil.copyfile(module, staging / module.name)
        if file.name == "adapter_config.json" and not is_hub_id(settings.get("base_model_name_or_path")):
            logger.warning(
                "The adapter's base model is not on the Hub, so the upload cannot be used without a copy of it. "
                "To publish a whole model, push model.merge_and_unload()."
            )


def _report_failure(job: Future) -> None:
    if not job.cancelled() and job.exception():
        logger.warning("An upload during training failed, and training goes on: %s", job.exception())


class PublishingTrainer(Trainer):
    """A Trainer that uploads a fixed list of files, keeps the Hub token out of every file, and writes our card."""

    args: Any
    push_in_progress: PushInProgress | None

    @cached_property
    def card_facts(self) -> dict[str, Any]:
        """What the card says beyond what the trainer knows: data, setup, base_model, label_fraction, metrics."""
        return {}

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        args = self.args
        self.args = copy.copy(args)
        self.args.hub_token = None
        try:
            super()._save(output_dir, state_dict)
        finally:
            self.args = args

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md in the output folder. Takes the arguments of `Trainer.create_model_card`."""
        if self.is_world_process_zero():
            model_card(self, *args, **kwargs).save(Path(self.args.output_dir) / "README.md")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Upload the classifier, its tokenizer and its card. Takes the arguments of `Trainer.push_to_hub`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        token = self.args.hub_token if token is None else token
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        # Saved afresh, because a file in the output folder may have a published name and yet not be ours.
        with tempfile.TemporaryDirectory(prefix="audience-reg-") as saved:
            self.save_model(saved, _internal_call=True)
            if not self.is_world_process_zero():
                return None
            self.create_model_card(**kwargs)
            card = (Path(self.args.output_dir) / "README.md").read_text(encoding="utf-8")
            self._finish_current_push()
            job = self._upload(Path(saved), card, commit_message, token, revision or self.args.hub_revision)
        return job.result() if blocking else job

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == HubStrategy.END:
            return
        pending = [job for job in self.push_in_progress.jobs if not job.done()] if self.push_in_progress else []
        if pending and not self.args.hub_always_push:
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        saved = Path(checkpoint_folder)
        copies = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: saved.name}
        subfolder = copies.get(self.args.hub_strategy)
        if subfolder and self.push_in_progress is None:
            logger.warning("Checkpoints on the Hub hold the classifier only. Resume training from a local one.")
        message = f"Training in progress, step {self.state.global_step}"
        job = self._upload(
            saved, str(model_card(self)), message, self.args.hub_token, self.args.hub_revision, subfolder
        )
        job.add_done_callback(_report_failure)
        self.push_in_progress = PushInProgress([*pending, job])

    def _upload(
        self,
        saved: Path,
        card: str,
        message: str | None,
        token: str | None,
        revision: str | None,
        subfolder: str | None = None,
    ) -> Future[CommitInfo]:
        """Stage now and send in the background, so that `saved` may be deleted as soon as this returns."""
        staging = tempfile.TemporaryDirectory(prefix="audience-reg-")
        folder = Path(staging.name)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        vocabulary_files = list(getattr(tokenizer, "vocab_files_names", {}).values())
        stage(saved, folder, vocabulary_files)
        (folder / "README.md").write_text(card, encoding="utf-8")
        if subfolder:
            shutil.copytree(folder, folder / subfolder)
        repository = self.hub_model_id

        def send() -> CommitInfo:
            with staging:
                return hf_api().upload_folder(
                    repo_id=repository, folder_path=folder, commit_message=message, token=token, revision=revision
                )

        return hf_api().run_as_future(send)
