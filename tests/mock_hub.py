"""A Hub on loopback, for uploads and downloads through the real clients.

with mock_hub(tmp_path) as hub:
    model.push_to_hub("someone/name")
    hub.files["someone/name"]["config.json"], hub.private["someone/name"], hub.received
"""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import pytest
import transformers.utils.hub
from huggingface_hub import constants

OWNER = "someone"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # repository -> path -> bytes, as they stand now
        self.private = {}  # repository -> bool
        self.commits = []  # (repository, {path: bytes}), oldest first
        self.revisions = []  # the branch of each commit
        self.received = []  # every request body and every decoded file, ever
        self.tokens = set()  # from the headers of uploads
        self.refuse_commits = False

    def sha(self, repository):
        return hashlib.sha1(b"".join(k.encode() + v for k, v in sorted(self.files[repository].items()))).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def parts(self):
        return [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append(body)
        match self.parts():
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repository = f"{request.get('organization') or OWNER}/{request['name']}"
                hub.files.setdefault(repository, {})
                hub.private.setdefault(repository, request.get("visibility") == "private")
                self.reply({"url": f"{hub.url}/{repository}"})
            case ["api", "validate-yaml"] | ["api", "models", _, _, "branch", _]:
                self.reply({})
            case ["api", "models", _, _, "preupload", _]:
                files = json.loads(body)["files"]
                self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
            case ["api", "models", _, _, "commit", _] if hub.refuse_commits:
                self.reply({"error": "This token may not write"}, 403)
            case ["api", "models", owner, name, "commit", revision]:
                self.commit(f"{owner}/{name}", revision, [json.loads(line) for line in body.splitlines()])
            case _:
                self.reply({"error": f"not mocked: {self.path}"}, 404)

    def commit(self, repository, revision, lines):
        hub = self.server
        files = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in lines if x["key"] == "file"}
        for line in lines:
            if line["key"] == "deletedFile":
                del hub.files[repository][line["value"]["path"]]
        hub.files[repository].update(files)
        hub.commits.append((repository, files))
        hub.revisions.append(revision)
        hub.received.extend(files.values())
        hub.tokens.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
        sha = hub.sha(repository)
        self.reply({"commitOid": sha, "commitUrl": f"{hub.url}/{repository}/commit/{sha}"})

    def do_GET(self):
        hub, parts = self.server, self.parts()
        owner, name, *rest = [*(parts[2:] if parts[0] == "api" else parts), "", ""][: max(len(parts), 4)]
        repository = f"{owner}/{name}"
        if repository not in hub.files:
            return self.reply({"error": "no such repository"}, 404, {"X-Error-Code": "RepoNotFound"})
        files, headers = hub.files[repository], {"X-Repo-Commit": hub.sha(repository)}
        path = "/".join(filter(None, rest[2:]))
        if rest[0] == "resolve" and path in files:
            self.reply(files[path], headers={**headers, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'})
        elif rest[0] == "tree" and (listed := [file for file in files if file.startswith(path)]):
            oids = {file: hashlib.sha1(files[file]).hexdigest() for file in listed}
            self.reply([{"type": "file", "path": file, "size": len(files[file]), "oid": oids[file]} for file in listed])
        elif rest[0] in ("resolve", "tree"):
            self.reply({"error": "no such file"}, 404, {**headers, "X-Error-Code": "EntryNotFound"})
        else:
            siblings = [{"rfilename": file} for file in files]
            info = {"id": repository, "sha": hub.sha(repository), "private": hub.private.get(repository, False)}
            self.reply({**info, "siblings": siblings})

    do_HEAD = do_GET


@contextmanager
def mock_hub(folder):
    """Point huggingface_hub, transformers and child processes at a new Hub, with an empty cache under `folder`."""
    hub, home = Hub(), Path(folder) / "hf-home"
    thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True)
    thread.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            patch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_DISABLE_XET": 1}.items():
            patch.setenv(name, str(value))
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "127.0.0.1")
        # The clients read their environment on import.
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr(transformers.utils.hub, "_hf_api", None)
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
            hub.shutdown()
            hub.server_close()
            thread.join()
