import json

import pytest

from audience_reg.data import synthetic_corpus


@pytest.fixture
def folder(tmp_path):
    """Write {path: text, bytes, a value for JSON, or None for an empty folder} into a new folder."""

    def write(files, name=None):
        root = tmp_path / (name or f"data{len(list(tmp_path.iterdir()))}")
        root.mkdir(exist_ok=True)
        for path, content in files.items():
            (root / path if content is None else (root / path).parent).mkdir(parents=True, exist_ok=True)
            if content is not None:
                text = content if isinstance(content, str | bytes) else json.dumps(content)
                (root / path).write_bytes(text.encode() if isinstance(text, str) else text)
        return root

    return write


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def invented():
    return synthetic_corpus()
