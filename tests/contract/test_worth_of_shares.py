"""`compare` says whether the share log is worth keeping, for new texts and for articles that have been shared."""

import re

import pytest

from audience_reg import compare
from audience_reg.data import synthetic_corpus

QUICK = {"seeds": 1, "labels": 40, "training": {"disable_tqdm": True}}


def test_shares_can_help_with_shared_articles_where_the_text_says_nothing(tmp_path):
    corpus = synthetic_corpus(200, audience_signal=0.9, text_signal=0)
    said = str(compare(corpus, "teacher", output_dir=tmp_path, **QUICK))
    assert "For new texts: Yes" not in said
    assert re.search("For articles that have been shared.*Shares help", said)
    with_shares, without = map(float, re.search(r"is (\S+) \(.*\) with shares, and (\S+) ", said).groups())
    assert with_shares > 0.8 and without == pytest.approx(0.5, abs=0.15)

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Shares help" in page
    assert not re.search(r"\bp (=|&lt;) 0", page)


def test_shares_that_say_nothing_get_no_credit(tmp_path):
    corpus = synthetic_corpus(200, audience_signal=0, text_signal=0.6)
    said = str(compare(corpus, "teacher", output_dir=tmp_path, report=False, **QUICK))
    assert "For articles that have been shared" in said and "Shares help" not in said
