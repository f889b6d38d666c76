import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mock_hub import mock_hub

from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UNESClassifier, UserGraphEncoder

VERSION_1 = Path(__file__).parent / "version_1"
AUDIENCES, TEXTS = [["u0", "new"], ["u5", "u4"]], ["odd", "news"]


@pytest.fixture
def model():
    return UNESClassifier.from_pretrained(VERSION_1)


def test_a_folder_of_version_1_predicts_as_it_did_when_saved(model):
    graph = FollowGraph.from_edges(["new"], ["u1"])
    assert model.label_names == ["fake", "real"]
    assert model.predict_proba(AUDIENCES, graph=graph, texts=TEXTS)[:, 0] == pytest.approx([0.88309, 0.10021], abs=1e-4)
    assert model.encoder.encode(["new"], graph)[0] == pytest.approx([0.08943, -0.6797, 0.72802], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("unes_config.json", json.dumps({"format_version": 99}), "Upgrade"),
        ("encoder/graph_config.json", json.dumps({"format_version": 99}), "Upgrade"),
        ("encoder/graph_ids.json", json.dumps({"users": ["a"], "articles": []}), "different encoders"),
        ("unes.safetensors", "cut short", "damaged"),
    ],
)
def test_newer_and_damaged_folders_are_refused(name, content, message, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "model")
    (tmp_path / "model" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        UNESClassifier.from_pretrained(tmp_path / "model")


def test_the_wrong_folder_is_named_and_a_used_one_is_kept(model, tmp_path):
    with pytest.raises(InputError, match="not a UserGraphEncoder"):
        UserGraphEncoder.from_pretrained(VERSION_1)
    with pytest.raises(InputError, match="not a folder"):
        UserGraphEncoder.from_pretrained(tmp_path / "absent")
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_uploads_are_private_say_what_they_hold_and_load_again(model, tmp_path):
    with mock_hub(tmp_path) as hub:
        model.push_to_hub("someone/unes")
        model.encoder.push_to_hub("vectors", private=None)
        assert hub.private == {"someone/unes": True, "someone/vectors": True}
        for files in hub.files.values():
            assert b"holds personal data" in files["README.md"]
            assert {Path(name).suffix for name in files} == {".md", ".json", ".safetensors"}
        loaded = UNESClassifier.from_pretrained("someone/unes")
        assert np.array_equal(loaded.predict_proba(AUDIENCES, texts=TEXTS), model.predict_proba(AUDIENCES, texts=TEXTS))
        with pytest.raises(InputError, match="neither a folder nor"):
            UserGraphEncoder.from_pretrained("someone/absent")


def test_a_public_repository_gets_users_only_when_asked(model, tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files["someone/open"], hub.private["someone/open"] = {}, False
        with pytest.raises(InputError, match="is public"):
            model.push_to_hub("someone/open")
        assert not hub.commits
        model.push_to_hub("someone/open", private=False)
        assert "unes.safetensors" in hub.files["someone/open"]
