"""Saved encoders and classifiers: JSON and safetensors in a folder, here or on the Hub."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from audience_reg.errors import InputError
from audience_reg.graph.methods.networks import Tensors
from audience_reg.storage import check_version, new_folder

Json = dict[str, Any]

CARD = """---
library_name: audience-reg
tags:
- graph-embedding
---
# {name}

{summary}

**This folder holds personal data:** users' ids and a vector for each, from which their neighbours and communities can
be inferred. Keep it private unless you may publish that.

```python
from audience_reg import {name}

model = {name}.from_pretrained("this folder or repository")
```"""


class Saved:
    """Saving, loading and uploading. A folder holds a config, the keys of its tables, the tensors, and a card."""

    config_name: ClassVar[str]
    keys_name: ClassVar[str]
    tensors_name: ClassVar[str]
    summary: ClassVar[str]  # for the card
    format_version: ClassVar[int] = 1
    tensors: Tensors  # empty before a fit

    def _require_fit(self) -> None:
        if not self.tensors:
            raise InputError(f"This {type(self).__name__} is not fitted yet. Call fit or from_pretrained first.")

    def _write(self, folder: Path) -> None:
        raise NotImplementedError

    @classmethod
    def _read(cls, folder: Path, config: Json, keys: Json, tensors: Tensors) -> Self:
        raise NotImplementedError

    def _write_files(self, folder: Path, config: Json, keys: Json) -> None:
        texts = {
            self.config_name: json.dumps({"format_version": self.format_version, **config}, indent=1),
            self.keys_name: json.dumps(keys),
            "README.md": CARD.format(name=type(self).__name__, summary=self.summary),
        }
        for name, text in texts.items():
            (folder / name).write_text(text + "\n", encoding="utf-8")
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays = {name: np.ascontiguousarray(array) for name, array in self.tensors.items()}
        save_file(arrays, folder / self.tensors_name)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write a new or empty folder, whole or not at all."""
        with new_folder(save_directory) as folder:
            self._write(folder)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None, token: str | None = None
    ) -> Self:
        """Load a folder, or a Hub repository named "owner/name"."""
        folder = Path(name_or_path)
        if not folder.is_dir():
            folder = _download(name_or_path, revision, token)
        if not (folder / cls.config_name).is_file():
            raise InputError(
                f"{name_or_path} has no {cls.config_name}, so it is not a {cls.__name__}. "
                "Name a folder that its save_pretrained wrote."
            )
        try:
            config = json.loads((folder / cls.config_name).read_bytes())
            check_version(name_or_path, config.pop("format_version"), cls.format_version)
            keys = json.loads((folder / cls.keys_name).read_bytes())
            return cls._read(folder, config, keys, load_file(folder / cls.tensors_name))
        except InputError:
            raise
        except (FileNotFoundError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise InputError(f"{folder} is damaged or incomplete ({error!r}). Copy or save it again.") from error

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, token: str | None = None) -> str:
        """Upload, and return the commit's URL. The files hold users' ids, so only `private=False` publishes them."""
        from huggingface_hub import HfApi

        api = HfApi(token=token)
        private = private is not False
        with tempfile.TemporaryDirectory() as folder:
            self._write(Path(folder))
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            if private and not api.model_info(repo_id).private:
                raise InputError(
                    f"{repo_id} exists and is public, and a {type(self).__name__} holds users' ids and vectors. "
                    "Make it private, choose another name, or pass private=False to publish them."
                )
            return str(api.upload_folder(repo_id=repo_id, folder_path=folder).commit_url)


def _download(name: str | os.PathLike[str], revision: str | None, token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if not isinstance(name, str) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise InputError(f"{name} is not a folder. Name a saved folder, or a Hub repository as owner/name.")
    try:
        return Path(snapshot_download(name, revision=revision, token=token, allow_patterns=["*.json", "*.safetensors"]))
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is neither a folder nor a Hub repository that you can read: {error}") from error
