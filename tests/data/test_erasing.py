"""Erasing users takes their rows and their mentions, and leaves every other byte."""

import bz2
import gzip
import io
import json
import os
import random
import subprocess
import sys
import zipfile

import pandas as pd
import pyarrow.parquet as pq
import pytest

from audience_reg.data import Corpus, erase_users, join_corpora
from audience_reg.data.erasing import folder as erasing
from audience_reg.errors import InputError
from audience_reg.storage import cache as caching
from audience_reg.storage.formats import open_bytes, zstd

GONE = "zq_7731"
SECRETS = [GONE, "my secret remark", "my secret biography", "my secret timeline", "my secret article"]
TABLES = {
    "articles": {
        "id": ["a", "b", "c"],
        "text": ["café", f"about @{GONE}, and {GONE}0", "my secret article"],
        "author": ["ann", "bob", GONE],
    },
    "shares": {
        "article_id": ["a", "a", "b", "c"],
        "user_id": [GONE, "007", f"{GONE}0", "007"],
        "text": ["my secret remark", f'@{GONE} said "no",\nthen left', "fine", "of theirs"],
        "reply_to": ["", GONE, "007", ""],
    },
    "users": {"id": [GONE, "007"], "description": ["my secret biography", "a spy"]},
    "posts": {"user_id": [GONE, "007"], "text": ["my secret timeline", f"RT @{GONE}: hello"]},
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
    "split.json": lambda frame: frame.to_json(orient="split"),
    "index.json": lambda frame: frame.to_json(orient="index"),
    "lists.json": lambda frame: json.dumps(frame.to_dict("list")),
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
    assert corpus.texts() == ["café", f"about @[erased], and {GONE}0"]
    assert (corpus.articles["label"][:], corpus.skipped) == (["fake", None], {})
    assert corpus.shares["user_id"][:] == ["007", f"{GONE}0"]
    assert corpus.shares["text"][:] == ['@[erased] said "no",\nthen left', "fine"]
    assert (corpus.posts["text"][:], len(corpus.users), len(corpus.follows)) == (["RT @[erased]: hello"], 1, 1)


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
    assert (root / "shares_old.csv").read_text() == "article_id,user_id\n7,7\n7,8\n"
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


SMALL = {"articles.csv": "id,text\na,x\n", "shares.csv": f"article_id,user_id\na,{GONE}\na,bob\n"}


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": f"ask {GONE}"},
        {".hidden/backup.zip": zipped("old/data.txt", f"a {GONE}")},
        {f"profiles/{GONE}.png": "picture"},
        {"old/posts.feather": "opaque"},
        {"user_ids.npy": "opaque"},
        {"shares_old.csv": SMALL["shares.csv"]},
        {"old/shares.parquet": pd.DataFrame({"user_id": [GONE]}).to_parquet()},
    ],
    ids=lambda files: next(iter(files)),
)
def test_other_files_that_may_name_them_are_listed_and_left(folder, cache, caplog, files):
    root = folder(SMALL | files | {"readme.txt": f"ask {GONE}0"})
    before = snapshot(root)
    assert erase_users(root, [GONE, "nobody"]) == {"shares.csv": 1}
    assert snapshot(root) == before | {root / "shares.csv": b"article_id,user_id\na,bob\n"}
    assert [message.split()[0] for message in caplog.messages[1:]] == [str(root / next(iter(files)))]
    assert caplog.messages[0].endswith("has no user with the id 'nobody'")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"users.xlsx": workbook(pd.DataFrame({"id": [GONE]}))}, "users.xlsx.*Save its tables as CSV"),
        ({"users.csv": f"account,bio\n{GONE},mine\n"}, "users.csv.*--columns"),
        ({f"posts/user_id={GONE}/0.csv": "text\nmine\n"}, "0.csv holds a user in a place that we cannot rewrite"),
    ],
)
def test_what_cannot_be_cleaned_is_refused_by_name_and_nothing_changes(folder, cache, files, message):
    root = folder(SMALL | files)
    before = snapshot(root)
    with pytest.raises(InputError, match=f"{message}.*Nothing was erased"):
        erase_users(root, [GONE])
    assert snapshot(root) == before


def test_a_workbook_without_them_is_no_obstacle(folder, cache):
    root = folder(SMALL | {"users.xlsx": workbook(pd.DataFrame({"id": ["bob"]}))})
    assert erase_users(root, [GONE]) == {"shares.csv": 1}


def test_json_keeps_its_layout_escapes_and_digits(folder, cache):
    kept = '{"id":"a", "score": 1.10, "big":1e400,"text" : "caf\\u00e9 \\/ \\u003c ü @%s", "audience_ids": [%s"bob"]}'
    theirs = '\t{"id": "b", "text": "mine", "user": {"id": "ann"}},\r\n'
    root = folder({"articles.json": '{"data": [\r\n' + theirs + "\t" + kept % ("Ann", '"ann", ') + ",\r\n]}"})
    erase_users(root, ["ann"])
    assert (root / "articles.json").read_bytes().decode() == '{"data": [\r\n\t' + kept % ("[erased]", "") + ",\r\n]}"


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away")
def test_a_file_keeps_its_owner_and_permissions(folder, cache):
    shares = folder(SMALL) / "shares.csv"
    os.chown(shares, 1234, 5678)
    shares.chmod(0o640)
    erase_users(shares.parent, [GONE])
    assert (shares.stat().st_uid, shares.stat().st_gid, shares.stat().st_mode & 0o777) == (1234, 5678, 0o640)


def test_posts_and_reposts_in_one_file(folder, cache):
    rows = ["id,text,by,of\n", "1,mine,7,-1\n", "2,,8,1\n", "3,hi @7,8,\n", "4,,7,3\n", "7,,9,3\n"]
    root = folder({"tweets.csv": "".join(rows), "labels.csv": "id,label\n1,a\n3,b\n"})
    erase_users(root / "tweets.csv", [7], columns={"shares.article_id": "of", "shares.user_id": "by"})
    assert (root / "tweets.csv").read_text() == "id,text,by,of\n3,hi @[erased],8,\n7,,9,3\n"
    assert (root / "labels.csv").read_text() == "id,label\n3,b\n"


def test_a_repost_of_their_post_does_not_become_an_article(folder, cache):
    kept = '{"id": 2, "body": "his", "user": {"id": 8}, "retweeted": null}\n'
    repost = '{"id": 3, "body": "mine", "user": {"id": 8}, "retweeted": {"id": 1, "user": {"id": 7}}}\n'
    path = folder({"tweets.jsonl": kept + repost}) / "tweets.jsonl"
    erase_users(path, [7], columns={"text": "body", "user_id": "user.id", "shares.article_id": "retweeted.id"})
    assert path.read_text() == kept


def test_their_article_goes_from_a_sheet_of_sample(folder, cache):
    header = "id,text,label,sample_id,sample_round,sample_chance\n"
    sheet = header + "7,mine,fake,id:007,1,0.5\na,x,real,id:a,1,0.5\n"
    root = folder(SMALL | {"articles.csv": "id,text,author\n007,mine,ann\na,x,cy\n", "round.csv": sheet})
    erase_users(root, ["ann"])
    assert (root / "round.csv").read_text() == header + "a,x,real,id:a,1,0.5\n"


def test_a_handle_is_theirs_only_where_their_own_row_says_so(folder, cache):
    articles = "id,text,author\na,你好twitter.com/Zed谢谢 @zed,Ann\n"
    root = folder(SMALL | {"articles.csv": articles + "b,mine,zed\n", "users.csv": "id,screen_name\nann,Zed\n"})
    erase_users(root, ["ann"])
    assert (root / "articles.csv").read_bytes().decode() == articles.replace("Zed", "[erased]").replace(
        "zed", "[erased]"
    )


def test_an_article_that_someone_else_posted_too_stays(folder, cache):
    root = folder(SMALL | {"articles.csv": "id,text,author\na,x,ann\na,x,cy\n"})
    assert erase_users(root, ["ann"]) == {"articles.csv": 1}


PEOPLE = ["economy", "7", "17", "ann", "ann-marie", "ann.b", "did:plc:x1", "rates", "fake", "émile"]
NO_MENTIONS = ["{}", "#{}", "a@{}.example", "@{}x", "https://news.example/{}/rates", "news.example/u/{}", '"{}",\n']
MENTIONS = ["@{}", "(@{}).", "at://{}/app.bsky.feed.post/1", "https://bsky.app/profile/{}"]


def random_corpus(rng, gone):
    """Each table as pairs of a row and what a plain loop makes of it."""

    def text():
        pieces = [(rng.choice(NO_MENTIONS + MENTIONS), rng.choice(PEOPLE)) for _ in range(3)]
        pieces = [(form, user) for form, user in pieces if ":" not in user or "://" in form]
        before = [form.format(user) for form, user in pieces]
        after = [form.format("[erased]" if form in MENTIONS and user in gone else user) for form, user in pieces]
        return " ".join(["so", *before]), " ".join(["so", *after])

    def row(goes, field="text", **cells):
        before, after = text()
        return cells | {field: before}, None if goes else cells | {field: after}

    tables = {"articles": [], "labels": [], "shares": [], "users": [], "posts": [], "follows": []}
    for user in PEOPLE:
        author = rng.choice(PEOPLE)
        id_ = rng.choice([user, f"https://news.example/{user}/rates", f"at://{user}/app.bsky.feed.post/1"])
        goes = author in gone or (id_.startswith("at://") and user in gone)
        tables["articles"].append(row(goes, id=id_, author=author, group=rng.choice(PEOPLE[:4])))
        label = {"id": id_, "label": rng.choice(["fake", "economy"])}
        tables["labels"].append((label, None if goes else label))
        for sharer in rng.sample(PEOPLE, 3):
            tables["shares"].append(row(goes or sharer in gone, article_id=id_, user_id=sharer, likes="7"))
        tables["users"].append(row(user in gone, "description", id=user))
        tables["posts"].append(row(user in gone, user_id=user, id=rng.choice(PEOPLE)))
        follow = {"follower": user, "followee": rng.choice(PEOPLE)}
        tables["follows"].append((follow, None if set(follow.values()) & gone else follow))
    return tables


WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "tsv": lambda frame: b"\xfe\xff" + frame.to_csv(index=False, sep="\t", quoting=1).encode("utf-16-be"),
    "jsonl": lambda frame: frame.to_json(orient="records", lines=True).encode(),
    "json": lambda frame: json.dumps(frame.to_dict("records"), indent=2, ensure_ascii=False).encode(),
    "parquet": lambda frame: frame.to_parquet(),
}


@pytest.mark.parametrize("seed", range(12))
def test_the_result_is_that_of_a_plain_loop(folder, cache, seed):
    rng = random.Random(seed)
    gone = set(rng.sample(PEOPLE, rng.randint(1, 3)))
    before = {"billing/invoices.csv": "".join(f"{user},{user}\n" for user in ["user_id", *PEOPLE]).encode()}
    expected = dict(before)
    for table, rows in random_corpus(rng, gone).items():
        ending = rng.choice(list(WRITERS))
        before[f"{table}.{ending}"] = WRITERS[ending](pd.DataFrame([old for old, _ in rows]))
        expected[f"{table}.{ending}"] = WRITERS[ending](pd.DataFrame([new for _, new in rows if new]))
    root = folder(before)
    erase_users(root, gone)
    assert set(snapshot(root)) == {root / name for name in expected}
    for name, content in expected.items():
        if name.endswith("parquet"):
            pd.testing.assert_frame_equal(pd.read_parquet(root / name), pd.read_parquet(io.BytesIO(content)))
        else:
            assert (root / name).read_bytes() == content


@pytest.mark.parametrize(
    ("name", "message"), [("shares.csv", "shares.csv changed meanwhile"), ("shares-2.csv", "shares-2.csv arrived")]
)
def test_rows_that_arrive_meanwhile_are_not_lost(folder, cache, monkeypatch, name, message):
    root = folder(SMALL)
    check = erasing._check

    def with_a_new_row(*arguments):
        check(*arguments)
        with (root / name).open("a") as file:
            file.write("a,newcomer\n")

    monkeypatch.setattr(erasing, "_check", with_a_new_row)
    with pytest.raises(InputError, match=f"{message}.*Nothing was erased"):
        erase_users(root, [GONE])
    assert (root / name).read_text() == SMALL.get(name, "") + "a,newcomer\n"


@pytest.mark.skipif(os.name != "posix", reason="Windows refuses the rename itself")
def test_a_file_that_a_collector_keeps_open_is_refused(folder, cache):
    root = folder(SMALL)
    with (root / "shares.csv").open("a"), pytest.raises(InputError, match="rows that it adds would be lost"):
        erase_users(root, [GONE])


def test_a_second_erasure_at_once_is_refused_and_does_the_first_no_harm(folder, cache, monkeypatch):
    root = folder(SMALL)

    def second_erasure(*_):
        with pytest.raises(InputError, match="Another erasure"):
            erase_users(root, ["bob"])

    monkeypatch.setattr(erasing, "_check", second_erasure)
    erase_users(root, [GONE])
    assert (root / "shares.csv").read_text() == "article_id,user_id\na,bob\n"
    assert sorted(path.name for path in root.iterdir()) == list(SMALL)


def test_a_folder_that_cannot_be_read_is_refused(folder, cache, monkeypatch):
    root = folder(SMALL | {"shares/1.csv": SMALL["shares.csv"]})
    scandir = os.scandir

    def without_the_right(path):  # root may read anything, whatever its mode
        if str(path) == str(root / "shares"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", without_the_right)
    with pytest.raises(InputError, match=r"shares cannot be read.*Nothing was erased"):
        erase_users(root, [GONE])


def test_a_corpus_that_windows_keeps_mapped_is_named(folder, cache, monkeypatch):
    root = folder(SMALL)
    corpus = Corpus.load(root)

    def as_on_windows(path):
        raise PermissionError(13, "The file is being used by another process", str(path))

    monkeypatch.setattr(caching, "remove", as_on_windows)
    with pytest.raises(InputError, match=f"still has .*{corpus.name} open.*Nothing was erased"):
        erase_users(root, [GONE])
    assert (root / "shares.csv").read_text() == SMALL["shares.csv"]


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


def test_a_zip_of_one_table_is_cleaned_when_it_is_named_itself(folder, cache):
    path = folder({"export.zip": zipped("posts.csv", f"id,text,author\na,mine,{GONE}\nb,his,bob\n")}) / "export.zip"
    assert erase_users(path, [GONE]) == {"export.zip": 1}
    assert content(path) == b"id,text,author\nb,his,bob\n"
