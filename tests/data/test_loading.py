"""Archives, URLs, the cache, saving and joining."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from audience_reg.data import Corpus, join_corpora, loading
from audience_reg.data.ingest import files
from audience_reg.data.schema import COLUMNS
from audience_reg.errors import InputError

TABLES = {
    "articles.csv": "id,text,label\na,one,fake\nb,two,real\n",
    "shares.csv": "article_id,user_id\na,1\nb,2\nc,3\n",
}


def pack(root, kind="gztar"):
    return Path(shutil.make_archive(str(root), kind, root.parent, root.name))


def leftovers(cache):
    return [path for path in cache.glob("*/*") if path.suffix not in (".lock", ".version")]


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_is_known_by_its_content_and_refused_when_cut_off(folder, cache, kind):
    root = folder(TABLES | {"._articles.csv": b"\0\5", "__MACOSX/articles.csv": b"\0"})
    archive = pack(root, kind).rename(root.with_name("download"))
    whole = archive.read_bytes()
    for size in [512 * 3, 512 * 4 + 9] if kind == "tar" else [len(whole) // 2, len(whole) - 5]:
        archive.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut off"):
            Corpus.load(archive)
        assert not leftovers(cache)
    archive.write_bytes(whole)
    assert Corpus.load(archive).fingerprint == Corpus.load(root).fingerprint


@pytest.mark.parametrize("name", ["../outside.csv", "a/../../outside.csv", "{}/outside.csv", "..\\outside.csv", "link"])
def test_paths_that_leave_an_archive_are_refused(tmp_path, cache, name):
    member = tarfile.TarInfo(name.format(tmp_path))
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, "../outside.csv"
    else:
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            archive.writestr(member.name, "")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(member, io.BytesIO())
    for path in tmp_path.glob("data.*"):
        with pytest.raises(InputError, match="leaves its folder"):
            Corpus.load(path)
    assert not list(tmp_path.rglob("*outside.csv")) and not leftovers(cache)


def test_an_archive_is_refused_by_the_size_it_declares(tmp_path, cache):
    member = tarfile.TarInfo("articles.csv")
    member.size = 2**30
    (tmp_path / "data.tar").write_bytes(member.tobuf())
    with pytest.raises(InputError, match=r"unpacks to more than 0\.5 GiB"):
        Corpus.load(tmp_path / "data.tar")


def test_the_size_limit_holds_for_zip_files(folder, cache, monkeypatch):
    monkeypatch.setattr(files, "ALWAYS_ALLOWED", 2**20)
    with pytest.raises(InputError, match="unpacks to more than"):
        Corpus.load(pack(folder({"articles.csv": b"x" * 2**22}), "zip"))
    assert not leftovers(cache)


def test_a_url_is_fetched_again_only_when_it_changed(folder, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fetched = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.command)

    pack(folder(TABLES, "rumours"), "bztar").rename(tmp_path / "6453753")
    (tmp_path / "page").write_text("<html>Please sign in</html>")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        for _ in range(2):
            corpus = Corpus.load(f"{site}/6453753")
        assert (corpus.name, corpus.texts(), fetched.count("GET")) == ("rumours", ["one", "two"], 1)
        pack(folder({"articles.csv": "id,text\na,newer\n"}), "zip").replace(tmp_path / "6453753")
        assert Corpus.load(f"{site}/6453753").texts() == ["newer"]
        with pytest.raises(InputError, match=f"{site}/page: this is a web page"):
            Corpus.load(f"{site}/page")
        with pytest.raises(InputError, match="404"):
            Corpus.load(f"{site}/missing")
        monkeypatch.setattr(Handler, "do_HEAD", lambda handler: handler.send_error(503))
        assert Corpus.load(f"{site}/6453753").texts() == ["newer"]
        server.shutdown()


def test_the_cache_is_used_until_the_files_or_the_reader_change(folder, cache, monkeypatch):
    root = folder(TABLES)
    first = Corpus.load(root).articles.cache_files
    (root / "notes.txt").write_text("not a table")
    assert first and Corpus.load(root).articles.cache_files == first
    before = (root / "articles.csv").stat()
    (root / "articles.csv").write_text(TABLES["articles.csv"].replace("one", "uno"))
    os.utime(root / "articles.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = Corpus.load(root)
    assert second.texts() == ["uno", "two"]
    monkeypatch.setattr(loading, "_reader_version", lambda: "a later release")
    assert Corpus.load(root).articles.cache_files != second.articles.cache_files


def test_two_processes_load_at_once_without_importing_torch(folder, cache):
    script = """if True:
        import sys
        from audience_reg.data import Corpus
        print("ready", flush=True)
        input()
        print(Corpus.load(sys.argv[1]).texts(), {"torch", "transformers"} & set(sys.modules))"""
    command = [sys.executable, "-c", script, str(pack(folder(TABLES)))]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate()[0] for process in processes] == ["['one', 'two'] set()\n"] * 2
    assert len(leftovers(cache)) == 1


def test_a_saved_corpus_is_the_same_corpus_and_is_never_overwritten(invented, tmp_path):
    invented.save(tmp_path / "saved")
    loaded = Corpus.load(tmp_path / "saved")  # a pickle needs the cache, which an earlier test may have emptied
    for again in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert all(again.table(name).equals(invented.table(name)) for name in COLUMNS)
        assert again.fingerprint == invented.fingerprint
    with pytest.raises(InputError, match="already exists"):
        invented.save(tmp_path / "saved")


def test_the_fingerprint_tells_where_one_cell_ends():
    texts = [["ab", "c"], ["a", "bc"]]
    assert len({Corpus.from_tables({"id": [1, 2], "text": text}).fingerprint for text in texts}) == 2


def test_a_corpus_of_format_version_1_opens():
    corpus = Corpus.load(Path(__file__).parent / "corpus-v1")
    assert corpus.texts() == ["Moon\nThe moon is cheese.", "It rained."]
    assert (corpus.articles["label"][:], corpus.articles["split_10"][:]) == (["fake", "real"], ["train", "test"])
    assert corpus.shares[0]["time"].isoformat() == "2024-01-02T03:04:05+00:00"
    assert [len(table) for table in (corpus.shares, corpus.users, corpus.posts, corpus.follows)] == [2, 1, 1, 1]
    assert corpus.skipped == {"share that names no known article": 1}
    assert corpus.fingerprint == "3a9bf8caa5fa01e44f5bb11313a4433f"  # as stored checkpoints hold it


def test_what_is_not_a_corpus_is_named(folder, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        Corpus.load(tmp_path / "missing")
    with pytest.raises(InputError, match=r"it holds news\.csv"):
        Corpus.load(folder({"news.csv": "id,text\n"}))
    with pytest.raises(InputError, match=r"several corpora \(a, b\)"):
        Corpus.load(folder({"a/articles.csv": "", "b/articles.csv": ""}))


def test_joined_ids_cannot_collide(folder):
    first = Corpus.load(folder(TABLES, "news"))
    articles = {"id": ["a"], "text": ["three"], "label": ["fake"], "source": ["wire"], "split": ["test"]}
    second = Corpus.from_tables(articles, {"article_id": ["a"], "user_id": [1]}, {"id": [1]}, name="news")
    joined = join_corpora([first, second], users="separate")
    assert joined.articles["id"][:] == joined.shares["article_id"][:] == ["news:a", "news:b", "news-2:a"]
    assert (joined.shares["user_id"][:], joined.users["id"][:]) == (["news:1", "news:2", "news-2:1"], ["news-2:1"])
    assert (joined.articles["source"][:], joined.articles["split"][:]) == (["news", "news", "wire"], [None] * 3)
    assert joined.skipped == first.skipped
    with pytest.raises(InputError, match="given twice"):
        join_corpora([first, first])


@pytest.mark.parametrize("rows", [[], [2], [2, 0, 2], [0, 1, 2]])
def test_the_texts_of_some_rows_are_those_of_the_whole_column(invented, rows):
    assert invented.text_column(np.array(rows, int)).to_pylist() == [invented.texts()[row] for row in rows]
