"""A Hub on loopback, for uploads and downloads through the real clients. Like the real one, it refuses a card with
invalid metadata, and a commit to a branch that does not exist.

with mock_hub(tmp_path) as hub:
    model.push_to_hub("someone/name")
    hub.files["someone/name"]["config.json"], hub.private["someone/name"], hub.received
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import pytest
import transformers.utils.hub
import yaml
from huggingface_hub import constants

OWNER = "someone"
REPOSITORY_ID = re.compile(r"(?:[\w-]+/)?[\w.-]+", re.ASCII)


def card_errors(card):
    """Why the Hub would refuse this README's metadata. Its lists of licences and languages are not checked."""
    block = re.match(r"\s*---\n(.*?)\n---(\n|$)", card, re.DOTALL)
    try:
        metadata = (yaml.safe_load(block[1]) if block else None) or {}
    except yaml.YAMLError as error:
        return [f"Invalid YAML in README.md: {error}"]
    errors, ids = [], []
    for key in ("base_model", "datasets"):
        values = metadata.get(key, [])
        ids += [(key, value) for value in (values if isinstance(values, list) else [values])]
    for entry in metadata.get("model-index", []):
        errors += ['"model-index.name" is required'] * (not entry.get("name"))
        for result in entry["results"]:
            ids.append(("dataset.type", result.get("dataset", {}).get("type")))
            needed = [("task", result.get("task", {}), "type"), ("dataset", result.get("dataset", {}), "name")]
            needed += [("metrics", metric, key) for metric in result["metrics"] for key in ("type", "value")]
            errors += [f'"{name}.{key}" is required' for name, part, key in needed if part.get(key) in (None, "")]
    return errors + [
        f'"{key}" with value "{value}" fails to match the required pattern'
        for key, value in ids
        if not (isinstance(value, str) and REPOSITORY_ID.fullmatch(value))
    ]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # repository -> path -> bytes, as they stand now on main
        self.branches = {}  # (repository, branch) -> path -> bytes, for the other branches
        self.private = {}  # repository -> bool
        self.commits = []  # (repository, {path: bytes}), oldest first
        self.revisions = []  # the branch of each commit
        self.public_commits = 0  # made while their repository was public
        self.received = []  # every request body and every decoded file, ever
        self.tokens = set()  # from the headers of uploads
        self.refuse_commits = False

    def tree(self, repository, revision):
        """The files at a branch, or at the commit that is its head; None if there is no such revision."""
        trees = {branch: files for (name, branch), files in self.branches.items() if name == repository}
        trees["main"] = self.files[repository]
        return trees.get(revision, next((files for files in trees.values() if sha(files) == revision), None))


def sha(files):
    return hashlib.sha1(b"".join(path.encode() + content for path, content in sorted(files.items()))).hexdigest()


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

    def missing(self, kind, headers=None):
        self.reply({"error": f"{kind} not found"}, 404, {**(headers or {}), "X-Error-Code": f"{kind}NotFound"})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append(body)
        match self.parts():
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repository = f"{request.get('organization') or OWNER}/{request['name']}"
                status = 409 if repository in hub.files else 200
                if status == 200:
                    hub.files[repository], hub.private[repository] = {}, wants_private(request)
                self.reply({"url": f"{hub.url}/{repository}"}, status)
            case ["api", "validate-yaml"]:
                errors = [{"message": error} for error in card_errors(json.loads(body)["content"])]
                self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)
            case ["api", "models", owner, name, *_] if f"{owner}/{name}" not in hub.files:
                self.missing("Repo")
            case ["api", "models", owner, name, "settings"]:
                hub.private[f"{owner}/{name}"] = wants_private(json.loads(body))
                self.reply({})
            case ["api", "models", owner, name, "branch", branch]:
                if hub.tree(f"{owner}/{name}", branch) is not None:
                    return self.reply({"error": "Reference already exists"}, 409)
                hub.branches[f"{owner}/{name}", branch] = dict(hub.files[f"{owner}/{name}"])
                self.reply({})
            case ["api", "models", owner, name, _, revision] if hub.tree(f"{owner}/{name}", revision) is None:
                self.missing("Revision")
            case ["api", "models", _, _, "preupload", _]:
                files = json.loads(body)["files"]
                self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
            case ["api", "models", _, _, "commit", _] if hub.refuse_commits:
                self.reply({"error": "This token may not write"}, 403)
            case ["api", "models", owner, name, "commit", revision]:
                self.commit(f"{owner}/{name}", revision, [json.loads(line) for line in body.splitlines()])
            case _:
                self.reply({"error": f"not mocked: {self.path}"}, 404)

    do_PUT = do_POST

    def commit(self, repository, revision, lines):
        hub, tree = self.server, self.server.tree(repository, revision)
        files = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in lines if x["key"] == "file"}
        deleted = {line["value"]["path"] for line in lines if line["key"] == "deletedFile"}
        if errors := card_errors(files.get("README.md", b"").decode()):
            return self.reply({"error": errors[0]}, 400)
        if deleted - tree.keys():
            return self.missing("Entry")
        for path in deleted:
            del tree[path]
        tree.update(files)
        hub.commits.append((repository, files))
        hub.revisions.append(revision)
        hub.public_commits += not hub.private.get(repository)
        hub.received.extend(files.values())
        hub.tokens.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
        self.reply({"commitOid": sha(tree), "commitUrl": f"{hub.url}/{repository}/commit/{sha(tree)}"})

    def do_GET(self):
        hub, parts = self.server, self.parts()
        owner, name, action, revision, *rest = [*(parts[2:] if parts[0] == "api" else parts), "", "", "", ""]
        repository, path = f"{owner}/{name}", "/".join(filter(None, rest))
        if repository not in hub.files:
            return self.missing("Repo")
        if (files := hub.tree(repository, revision or "main")) is None:
            return self.missing("Revision")
        headers = {"X-Repo-Commit": sha(files)}
        listed = {file: hashlib.sha1(content).hexdigest() for file, content in files.items() if file.startswith(path)}
        if action == "resolve" and path in files:
            self.reply(files[path], headers={**headers, "ETag": f'"{listed[path]}"'})
        elif action == "tree" and (listed or not path):
            self.reply(
                [{"type": "file", "path": file, "size": len(files[file]), "oid": listed[file]} for file in listed]
            )
        elif action in ("resolve", "tree"):
            self.missing("Entry", headers)
        else:
            info = {"id": repository, "sha": sha(files), "private": hub.private.get(repository, False)}
            self.reply({**info, "siblings": [{"rfilename": file} for file in files]})

    do_HEAD = do_GET


def wants_private(request):
    """Older clients send `private`, and newer ones `visibility`."""
    return request.get("visibility") == "private" or bool(request.get("private"))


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
        patch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
            hub.shutdown()
            hub.server_close()
            thread.join()
