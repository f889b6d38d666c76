"""Handles, addresses and numbers that are planted in articles reach no saved classifier, and no report."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from audience_reg.data import Corpus
from audience_reg.study.compare import compare
from audience_reg.study.fit import train
from audience_reg.study.predictor import load_predictor
from audience_reg.study.setups import Run

PLANTED = [
    "@zqxhandle",
    "u/zqxredditor",
    "twitter.com/zqxprofile",
    "https://social.example/@zqxfriend",
    "zqxblog.bsky.social",
    "zqxfirst.zqxlast@zqxmail.example",
    "+1 (415) 867-5309",
    "4929 8675 3091 5309",
]
SECRET = re.compile(r"zqx|(?<![\w.+/])(8675|5309)(?![\w+/])")  # such digits also occur in long numbers and in base64
QUICK = {"max_steps": 2, "disable_tqdm": True}


@pytest.fixture(scope="module")
def corpus():
    ids = [f"at://did:plc:zqxauthor{number % 7}/app.bsky.feed.post/{number}" for number in range(48)]
    texts = [f"aliens {PLANTED[number // 2 % 8]} story {number} {PLANTED[number // 6]}" for number in range(48)]
    articles = {"id": ids, "text": texts, "label": ["fake", "real"] * 24}
    users = [f"did:plc:zqxreader{number % 10}" for number in range(48 * 3)]
    return Corpus.from_tables(articles, {"article_id": ids * 3, "user_id": users})


def content(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return " ".join(path.read_bytes().decode(errors="replace") for path in files)


@pytest.mark.parametrize("options", [{"model": "ngrams"}, {"model": "cnn"}, {"model": "han"}, {"setup": "tfidf"}])
def test_no_saved_file_of_a_text_classifier_holds_them(corpus, tmp_path, options):
    train(corpus, Run(**options, training={} if "setup" in options else QUICK), tmp_path / "model", test_size=0.25)
    saved = content(tmp_path / "model")
    assert "aliens" in saved
    assert not SECRET.findall(saved)


def test_a_unes_classifier_holds_only_its_users(corpus, tmp_path):
    train(corpus, Run("unes+text"), tmp_path / "model", test_size=0.25)
    saved = content(tmp_path / "model")
    assert "aliens" in saved
    assert not SECRET.findall(re.sub(r"did:plc:zqxreader\d", "", saved))


def test_the_report_holds_none(corpus, tmp_path):
    compare(corpus, ["unes"], output_dir=tmp_path, seeds=1, test_size=0.4, training=QUICK)
    saved = content(tmp_path)
    assert "aliens" in saved  # it quotes articles that only their audiences tell apart
    assert not SECRET.findall(re.sub(r"base64,[^\"')]*", "", saved))


def test_a_tfidf_classifier_from_before_the_masks_predicts_as_it_did():
    stored = Path(__file__).parents[1] / "unmasked"
    expected = json.loads((stored / "expected.json").read_text())
    found = load_predictor(stored / "tfidf").outputs(expected["texts"]).scores
    np.testing.assert_allclose(found, expected["tfidf"])
