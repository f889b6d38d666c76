"""The places that data is downloaded from, each at one fixed version."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from http.client import HTTPException
from urllib.request import urlopen

TIMEOUT = 60  # seconds without a byte


class SourceError(Exception):
    """A source has moved, has changed or cannot be reached."""


def address(host_and_path):
    """AUDIENCE_REG_MIRROR names a server that has every source under /HOST/PATH."""
    mirror = os.environ.get("AUDIENCE_REG_MIRROR")
    return f"{mirror.rstrip('/')}/{host_and_path}" if mirror else f"https://{host_and_path}"


@dataclass(frozen=True)
class Repository:
    """Some files of one commit on GitHub. Git checks each against the commit's hash, so none can have changed.

    `paths` are patterns as in .gitignore. No other file is downloaded.
    """

    name: str
    commit: str
    paths: tuple[str, ...]

    @property
    def url(self):
        return address(f"github.com/{self.name}")

    def __str__(self):
        return f"{self.url} at {self.commit[:12]}"

    def download(self, folder):
        if not shutil.which("git"):
            raise SourceError(f"Downloading {self} needs git. Install it.")
        folder.mkdir()
        self._git(folder, "init")
        self._git(folder, "remote", "add", "origin", self.url)
        self._git(folder, "sparse-checkout", "set", "--no-cone", *self.paths)
        self._git(folder, "fetch", "--depth=1", "--filter=blob:none", "origin", self.commit)
        self._git(folder, "-c", "core.autocrlf=false", "checkout", self.commit)

    def _git(self, folder, *words):
        # Asked for a repository that is gone, GitHub wants a password.
        settings = {"GIT_TERMINAL_PROMPT": "0", "GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "600"}
        command = ["git", "--git-dir=.git", "--work-tree=.", *words]
        done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            raise SourceError(
                f"Could not download {self}. The repository has moved, has lost that commit or cannot be reached. "
                f"Git says:\n{done.stderr.strip()}"
            )


@dataclass(frozen=True)
class Archive:
    """A publisher's tar archive at an address that names one version, or else a repository with the same files."""

    host_and_path: str
    otherwise: Repository

    def __str__(self):
        return f"{address(self.host_and_path)}, or else {self.otherwise}"

    def download(self, folder):
        url = address(self.host_and_path)
        try:
            with urlopen(url, timeout=TIMEOUT) as response, tempfile.TemporaryFile(dir=folder.parent) as file:
                shutil.copyfileobj(response, file)
                file.seek(0)
                with tarfile.open(fileobj=file) as archive:
                    archive.extractall(folder, filter="data")
        except (OSError, EOFError, HTTPException, tarfile.TarError) as error:
            print(f"{url} gave no archive ({str(error).splitlines()[0]}). Taking {self.otherwise}.", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            self.otherwise.download(folder)
