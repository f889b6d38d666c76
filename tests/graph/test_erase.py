import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from audience_reg.data import Corpus, select_audiences
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UNESClassifier, UserGraphEncoder
from audience_reg.study.erase import erase, read_user_ids

GONE, STAYS = "zq7xgone", "user3"
WRITTEN = ["keeps axolotls", "posted on zeppelins", "commented about quokkas"]
NAMES = ["corpus", "own", "follows", "shares", "unes", "unes-follows"]


def contents(folder):
    """Each file's bytes. Parquet is compressed, so its rows count too."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    rows = {name: repr(pq.read_table(folder / name).to_pydict()).encode() for name in files if name.endswith("parquet")}
    return {name: data + rows.get(name, b"") for name, data in files.items()}


def traces(folder):
    secrets = [secret.encode() for secret in (GONE, *WRITTEN)]
    return {name for name, data in contents(folder).items() if any(secret in data for secret in secrets)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("erase"), np.random.default_rng(0)
    users = np.array([GONE, *(f"user{number}" for number in range(1, 20))])
    sharers = users[(2 * rng.integers(10, size=(40, 4)) + np.arange(40)[:, None] % 2).ravel()]
    tables = {
        "articles": {"id": range(40), "text": [f"story {n}" for n in range(40)], "label": ["fake", "real"] * 20},
        "shares": {"article_id": np.arange(40).repeat(4), "user_id": sharers},
        "users": {"id": users, "description": np.where(users == GONE, WRITTEN[0], "a reader")},
        "posts": {"user_id": users, "text": np.where(users == GONE, WRITTEN[1], "hello")},
        "follows": {"follower": np.tile(users, 2), "followee": np.r_[np.roll(users, 1), np.roll(users, 2)]},
    }
    tables["shares"]["text"] = np.where(sharers == GONE, WRITTEN[2], "look")
    (folder / "own").mkdir()
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(folder / "own" / f"{name}.csv", index=False)
    corpus = Corpus.load(folder / "own")
    corpus.save(folder / "corpus")
    follows, audiences = FollowGraph.from_corpus(corpus), select_audiences(corpus, np.arange(40), size=None)
    UserGraphEncoder("graphsage", max_steps=1).fit(follows).save_pretrained(folder / "follows")
    posts = [f"at://{users[number % 20]}/post/{number}" for number in np.arange(40).repeat(4)]
    UserGraphEncoder().fit(FollowGraph.from_shares(sharers, posts)).save_pretrained(folder / "shares")
    mentions = [f"says @{GONE.upper()} of {text}" for text in corpus.texts()]
    UNESClassifier().fit(audiences, corpus.labels(), texts=mentions).save_pretrained(folder / "unes")
    UNESClassifier().fit(audiences, corpus.labels(), graph=follows).save_pretrained(folder / "unes-follows")
    return folder


@pytest.fixture
def work(original, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "work")


def test_no_byte_of_a_users_id_or_text_is_left_and_everyone_else_stays(work, original, tmp_path):
    select_audiences(Corpus.load(work / "corpus"), np.arange(40), text="description").users()
    (work / "follows" / "graph_ids.json").chmod(0o600)
    (work / "unes" / "README.md").write_text("my own card")
    mode = (work / "follows" / "graph_ids.json").stat().st_mode
    assert all(traces(work / name) for name in NAMES) and traces(tmp_path / "cache")
    report = erase([GONE], [work / name for name in NAMES])
    assert not traces(tmp_path)
    assert contents(work).keys() == contents(original).keys()
    assert (work / "follows" / "graph_ids.json").stat().st_mode == mode
    assert (work / "unes" / "README.md").read_text() == "my own card"
    assert "users' histories (1)" in str(report) and "backups" in str(report) and GONE not in str(report)

    for name in ("corpus", "own"):
        before, after = (Corpus.load(folder / name).table("shares").to_pandas() for folder in (original, work))
        assert after.equals(before[before["user_id"] != GONE].reset_index(drop=True))
    for name in ("follows", "shares"):
        before, after = (UserGraphEncoder.from_pretrained(f / name).encode([STAYS, GONE]) for f in (original, work))
        assert np.array_equal(after[0], before[0]) and (after[1] == -1).all()
    for name, texts in [("unes", ["story 3"]), ("unes-follows", None)]:
        before, after = (UNESClassifier.from_pretrained(folder / name) for folder in (original, work))
        assert np.allclose(
            after.predict_proba([[STAYS, GONE]], texts=texts), before.predict_proba([[STAYS]], texts=texts)
        )
    newcomer = FollowGraph.from_edges(["new", "new"], [STAYS, GONE])
    assert np.array_equal(
        UserGraphEncoder.from_pretrained(work / "follows").encode(["new"], newcomer),
        UserGraphEncoder.from_pretrained(original / "follows").encode(
            ["new"], FollowGraph.from_edges(["new"], [STAYS])
        ),
    )
    assert "holds none of these users" in str(erase(GONE, work / "unes"))


def test_a_classifier_of_version_1_is_found_inside_a_corpus_and_can_lose_everyone(work):
    folder = shutil.copytree(Path(__file__).parent / "version_1", work / "corpus" / "old")
    before = UNESClassifier.from_pretrained(folder).predict_proba([["u5"]], texts=["odd news"])
    (work / "corpus" / "asked.txt").write_text("u0")
    report = erase(["u0"], [work / "corpus"], skip=[work / "corpus" / "asked.txt"])
    assert list(report.removed) == [folder.parent.resolve(), folder.resolve()]
    assert not any(b'"u0"' in data for data in contents(folder).values())
    assert np.allclose(UNESClassifier.from_pretrained(folder).predict_proba([["u5"]], texts=["odd news"]), before)
    erase([f"u{number}" for number in range(6)], [folder / "encoder"])
    assert not any(b'"u5"' in data for data in contents(folder).values())
    assert UNESClassifier.from_pretrained(folder).predict([["u5"]], texts=["odd"]) == ["fake"]


def test_a_bad_folder_or_id_changes_nothing(work, original, tmp_path):
    (work / "empty").mkdir()
    for ids, last, message in [
        ([GONE], "absent", "not a folder"),
        ([GONE], "empty", "empty"),
        ([" "], "unes", "no user"),
        ([GONE, "1.02E+18"], "unes", "lose digits"),
    ]:
        with pytest.raises(InputError, match=message):
            erase(ids, [work / "follows", work / "corpus", work / last])
        assert contents(work) == contents(original)
    (work / "shares" / "graph_ids.json").rename(tmp_path / "elsewhere")
    (work / "shares" / "graph_ids.json").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="is a link"):
        erase([GONE], [work / "follows", work / "shares"])
    assert contents(work) == contents(original)


def states_after_kills(folder, monkeypatch):
    """Erase from `folder`. Gives a copy of it for each state that it went through, which is what a kill leaves."""
    states = {}
    is_copying = []

    def noting(step):
        def noted(*arguments, **options):
            if not is_copying:
                is_copying.append(True)
                state = tuple(sorted((str(path), path.stat().st_ino) for path in folder.rglob("*") if path.is_file()))
                if state not in states:
                    states[state] = shutil.copytree(folder, folder.with_name(f"killed-{len(states)}"))
                is_copying.clear()
            return step(*arguments, **options)

        return noted

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "fsync"):
            patch.setattr(os, name, noting(getattr(os, name)))
        erase([GONE], folder)
    return list(states.values())


def test_after_a_kill_at_any_step_and_newer_rows_nothing_is_lost_and_nobody_returns(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "corpus"
    folder.mkdir()
    (folder / "articles.csv").write_text(f"id,text,author\na,hi @{GONE},ann\nb,mine,{GONE}\n")
    (folder / "labels.csv").write_text("id,label\na,real\nb,fake\n")
    (folder / "shares.csv").write_text(f"article_id,user_id\na,{GONE}\nb,ann\na,bob\n")
    states = states_after_kills(folder, monkeypatch)
    assert {len(traces(state) & {"articles.csv", "shares.csv"}) for state in states} == {0, 1, 2}
    for state in states:
        with (state / "shares.csv").open("a") as file:
            file.write(f"a,newcomer\na,{GONE}\n")
        erase([GONE], state)
        assert contents(state) == {
            "articles.csv": b"id,text,author\na,hi @[erased],ann\n",
            "labels.csv": b"id,label\na,real\n",
            "shares.csv": b"article_id,user_id\na,bob\na,newcomer\n",
        }


def test_after_a_kill_at_any_step_a_model_is_finished_or_a_newer_one_is_kept(work, original, monkeypatch):
    states = states_after_kills(work / "unes", monkeypatch)
    assert len(states) > 5
    newer = shutil.copytree(original / "unes-follows", work / "newer")
    erase([GONE], newer)
    for state in states:
        retrained = shutil.copytree(state, state.with_name(f"{state.name}-retrained"))
        shutil.copytree(original / "unes-follows", retrained, dirs_exist_ok=True)
        erase([GONE], [state, retrained])
        assert contents(state) == contents(work / "unes")
        assert contents(retrained) == contents(newer)


def test_a_dry_run_reports_the_same_and_changes_nothing(work, original, tmp_path):
    Corpus.load(work / "own")
    folders = [work / "own", work / "unes"]
    planned = erase([GONE], folders, dry_run=True)
    assert contents(work) == contents(original)
    assert traces(tmp_path / "cache")
    assert "would remove rows of follows.csv (4)" in str(planned)
    assert planned.removed == erase([GONE], folders).removed


def test_every_id_that_was_not_found_is_named(work):
    assert erase([f"@{GONE}", STAYS, "nobody"], [work / "own"]).not_found == [f"@{GONE}", "nobody"]
    assert erase([STAYS, "nobody"], [work / "own", work / "unes"]).not_found == ["nobody"]
    assert "none was searched.\nNot found: ann, 7." in str(erase(["ann", 7]))


def test_a_model_keeps_articles_and_words_that_only_look_like_the_user():
    articles = ["https://news.example/economy/rates", "at://economy/post/1", "at://ann/post/economy"]
    encoder = UserGraphEncoder(dim=2).fit(
        FollowGraph.from_shares(["economy", "ann", "bob"] * 3, np.repeat(articles, 3))
    )
    encoder.erase_users(["economy"])
    assert set(encoder.article_ids.to_pylist()) == {articles[0], articles[2]}
    model = UNESClassifier().fit([["economy"], ["ann"]] * 5, [0, 1] * 5, texts=["the economy", "a hoax"] * 5)
    assert model.erase_users(["economy"])["terms that name them"] == 0


def test_a_handle_goes_from_a_vocabulary_from_before_the_masks():
    model = UNESClassifier.from_pretrained(Path(__file__).parents[1] / "unmasked" / "unes")
    assert model.erase_users(["ann"])["terms that name them"] == len(["ann", "@ ann", "ann 555"])


def test_a_text_classifier_is_not_said_to_hold_nobody():
    with pytest.raises(InputError, match="its vocabulary may hold names"):
        erase(["ann"], Path(__file__).parents[1] / "unmasked" / "tfidf", dry_run=True)


@pytest.mark.parametrize(
    "content",
    [
        b"007\nNA\n\n1234567890123456789\n",
        '"007"\r\n NA \r\n1234567890123456789'.encode("utf-16"),
        b"\xef\xbb\xbfid;User ID\n1;007\n2;NA\n3;\n4;1234567890123456789\n",
        b'{"user_id": "007"}\n{"user_id": "NA"}\n{"user_id": 1234567890123456789}\n',
    ],
)
def test_ids_are_read_exactly_from_a_list_or_a_table(content, tmp_path):
    (tmp_path / "ids.txt").write_bytes(content)
    assert read_user_ids(tmp_path / "ids.txt") == ["007", "NA", "1234567890123456789"]


@pytest.mark.parametrize(
    ("content", "message"), [("name,why\nann,asked\n", "line 1 has several"), ("1.02E+18", "digits")]
)
def test_an_unclear_file_of_ids_is_refused(content, message, tmp_path):
    (tmp_path / "ids.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_user_ids(tmp_path / "ids.csv")
