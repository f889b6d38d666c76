"""Erasing users leaves no byte of them, and leaves everyone else as they were."""

import bz2
import gzip
import io
import json
import subprocess
import sys
import zipfile

import pandas as pd
import pyarrow.parquet as pq
import pytest

from audience_reg.data import Corpus, erase_users, join_corpora
from audience_reg.errors import InputError
from audience_reg.storage.formats import open_bytes, zstd

GONE = "zq_7731"
SECRETS = [GONE, "my secret remark", "my secret biography", "my secret timeline", "my secret article"]
TABLES = {
    "articles": {
        "id": ["a", "b", "c"],
        "text": ["café", f"about {GONE}, and {GONE}0", "my secret article"],
        "author": ["ann", "bob", GONE],
    },
    "shares": {
        "article_id": ["a", "a", "b", "c"],
        "user_id": [GONE, "007", f"{GONE}0", "007"],
        "text": ["my secret remark", f'@{GONE} said "my secret remark",\nthen left', "fine", "of theirs"],
        "reply_to": ["", GONE, "007", ""],
    },
    "users": {"id": [GONE, "007"], "description": ["my secret biography", "a spy"]},
    "posts": {"user_id": [GONE, "007"], "text": ["my secret timeline", f"RT @{GONE}: my secret time…"]},
    "follows": {"follower": [GONE, "007", "007"], "followee": ["007", GONE, f"{GONE}0"]},
    "labels": {"id": ["a", "c"], "label": ["fake", "real"]},
}


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def workbook(frame):
    frame.to_excel(file := io.BytesIO(), index=False)
    return file.getvalue()


FORMATS = {
    "csv": lambda frame: ("Export\n" + frame.to_csv(index=False, sep=";")).encode("cp1252"),
    "tsv.gz": lambda frame: gzip.compress(frame.to_csv(index=False, sep="\t").encode("utf-16")),
    "jsonl.zst": lambda frame: zstd.compress(frame.to_json(orient="records", lines=True).encode()),
    "json": lambda frame: frame.to_json(),
    "json.bz2": lambda frame: bz2.compress(json.dumps({"data": frame.to_dict("records")}, indent=1).encode()),
    "parquet": lambda frame: frame.astype("category").to_parquet(compression=None),
    "xlsx": workbook,
    "zip": lambda frame: zipped("table.csv", frame.to_csv(index=False)),
}


def content(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if path.suffix == ".parquet":  # with the dictionaries, which may hold values that no row uses
        return str([column.chunks and str(column.chunks[0]) for column in pq.read_table(path).columns]).encode()
    with open_bytes(path) as file:
        return file.read().replace(b"\0", b"")


def left_in(*folders, secrets=SECRETS):
    found = b" ".join(content(path) for folder in folders for path in folder.rglob("*") if path.is_file())
    return [secret for secret in secrets if secret.encode() in found.replace(f"{GONE}0".encode(), b"")]


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ending", FORMATS)
def test_no_byte_of_a_user_is_left_and_the_others_stay(folder, cache, ending):
    root = folder({f"{name}.{ending}": FORMATS[ending](pd.DataFrame(table)) for name, table in TABLES.items()})
    assert left_in(root) == SECRETS
    removed = erase_users(root, [GONE])
    assert removed == {f"{name}.{ending}": 2 if name in ("shares", "follows") else 1 for name in TABLES}
    assert not left_in(root, cache)
    corpus = Corpus.load(root)
    assert corpus.texts() == ["café", f"about [erased], and {GONE}0"]
    assert (corpus.articles["label"][:], corpus.skipped) == (["fake", None], {})
    assert corpus.shares["user_id"][:] == ["007", f"{GONE}0"]
    assert corpus.shares["text"][:] == ['@[erased] said "[erased]",\nthen left', "fine"]
    assert (corpus.posts["text"][:], len(corpus.users), len(corpus.follows)) == (["RT @[erased]"], 1, 1)


def test_a_small_number_is_erased_as_a_user_and_nowhere_else(folder, cache):
    articles = "id,text,likes\n7,7 wonders,7\n"
    root = folder(
        {
            "articles.csv": articles,
            "shares-1.csv": "article_id,user_id,id,text\r\n7,7.0,1,mine\r\n7,17,7,@7 has 7\r\n",
            "shares_old.csv": "article_id,user_id\n7,7\n7,8\n",
            "follows.csv": "# edges\n7 8 0.5\n8 9 7\n",
        }
    )
    pd.DataFrame({"description": ["x", "mine", "y"]}, pd.RangeIndex(6, 9, name="id")).to_parquet(root / "users.parquet")
    erase_users(root, 7)
    assert (root / "articles.csv").read_text() == articles
    assert (root / "shares-1.csv").read_bytes() == b"article_id,user_id,id,text\r\n7,17,7,@[erased] has 7\r\n"
    assert (root / "shares_old.csv").read_text() == "article_id,user_id\n7,8\n"
    assert (root / "follows.csv").read_text() == "# edges\n8 9 7\n"
    assert Corpus.load(root).users[:] == {"id": ["6", "8"], "description": ["x", "y"]}


def test_a_joined_corpus_and_the_cache_are_cleaned(tmp_path, cache):
    one = Corpus.from_tables(TABLES["articles"] | {"text": list("xyz")}, TABLES["shares"], TABLES["users"], name="one")
    other = Corpus.from_tables({"id": ["d"], "text": ["four"]}, name="other")
    join_corpora([one, other], users="separate").save(tmp_path / "joined")
    assert left_in(cache)
    erase_users(tmp_path / "joined", [GONE])
    assert not left_in(tmp_path / "joined", cache)
    assert set(Corpus.load(tmp_path / "joined").shares["user_id"]) == {"one:007", f"one:{GONE}0"}


def event(did, collection, rkey, **record):
    commit = {"operation": "create", "collection": f"app.bsky.{collection}", "rkey": rkey, "record": record}
    return json.dumps({"did": did, "time_us": 1_700_000_000_000_000, "kind": "commit", "commit": commit}) + "\n"


def test_a_capture_loses_the_user_with_their_posts(folder, cache, tmp_path):
    gone, ann, bob = f"did:plc:{GONE}", "did:plc:ann", "did:plc:bob"
    theirs, hers = (f"at://{did}/app.bsky.feed.post/1" for did in (gone, ann))
    lines = [
        event(gone, "feed.post", "1", text="my secret article"),
        event(ann, "feed.post", "1", text="hers"),
        event(gone, "feed.post", "2", text="my secret remark", reply={"root": {"uri": hers}}),
        event(ann, "feed.like", "3", subject={"uri": theirs}),
        event(bob, "feed.like", "3", subject={"uri": hers}),
        event(bob, "graph.follow", "4", subject=gone),
        event(gone, "feed.post", "5", text="my secret timeline")[:-9],
    ]
    root = folder(
        {"day.jsonl.gz": gzip.compress("".join(lines).encode()), "labels.csv": f"id,label\n{theirs},x\n{hers},y"}
    )
    Corpus.load(root).save(tmp_path / "converted")
    for place in (root, tmp_path / "converted"):
        erase_users(place, [gone])
        assert not left_in(place, cache)
        corpus = Corpus.load(place)
        assert (corpus.texts(), corpus.shares["user_id"][:], len(corpus.follows)) == (["hers"], [bob], 0)


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": f"ask {GONE}"},
        {".hidden/backup.zip": zipped("old/data.txt", f"a {GONE}")},
        {f"profiles/{GONE}.png": "picture"},
        {"posts.feather": "opaque"},
        {"users.csv": f"account,bio\n{GONE},mine\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_what_cannot_be_cleaned_is_refused_by_name_and_nothing_changes(folder, cache, files):
    root = folder({"articles.csv": "id,text\na,x\n", "shares.csv": f"article_id,user_id\na,{GONE}\n"} | files)
    before = snapshot(root)
    with pytest.raises(InputError, match=f"{next(iter(files))}.*Nothing was erased"):
        erase_users(root, [GONE])
    assert snapshot(root) == before


def test_nothing_changes_while_another_process_uses_the_cache(folder, cache):
    root = folder({"articles.csv": "id,text\na,x\n", "shares.csv": f"article_id,user_id\na,{GONE}\n"})
    script = f"""if True:
        from audience_reg.storage.cache import Lease, cache_folder
        with Lease(cache_folder("corpora") / "{"0" * 32}"):
            input("holding\\n")"""
    before = snapshot(root)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match="Another running process"):
            erase_users(root, [GONE])
        other.kill()
    assert snapshot(root) == before
    assert erase_users(root, [GONE]) == {"shares.csv": 1}
