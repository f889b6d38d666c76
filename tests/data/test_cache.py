"""The cache, and faults of the machine."""

import errno
import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import duckdb
import pytest

from audience_reg.data import Corpus
from audience_reg.data.ingest import draft, table_files
from audience_reg.errors import InputError
from audience_reg.storage import cache_entry, clear_cache, new_folder, open_bytes, prune_cache
from audience_reg.storage.formats import zstd


def corpus_of(folder, text):
    return folder({"articles.csv": f"id,text\na,{text}\n"})


def cached_texts(cache):
    gc.collect()
    prune_cache()
    return sorted(Corpus(path).texts()[0] for path in cache.glob("corpora/*") if path.is_dir())


def test_entries_go_with_their_source_but_not_while_in_use(folder, cache):
    roots = [corpus_of(folder, text) for text in ("kept", "changed", "gone", "in use")]
    in_use = [Corpus.load(root) for root in roots][-1]
    (roots[1] / "articles.csv").write_text("id,text\na,new\n")
    shutil.rmtree(roots[2])
    shutil.rmtree(roots[3])
    assert cached_texts(cache) == ["in use", "kept"]
    assert pickle.loads(pickle.dumps(in_use)).texts() == ["in use"]
    del in_use
    (roots[0] / "shares-2.csv").write_text("article_id,user_id\na,1\n")
    assert len(Corpus.load(roots[0]).shares) == 1
    assert cached_texts(cache) == ["kept"]


def test_the_entries_used_longest_ago_go_when_the_cache_is_too_large(folder, cache, monkeypatch):
    roots = [corpus_of(folder, letter * 100_000) for letter in "abc"]
    for root in [*roots, roots[0]]:
        Corpus.load(root)
    monkeypatch.setenv("AUDIENCE_REG_CACHE_GB", "0.00025")
    assert [text[0] for text in cached_texts(cache)] == ["a", "c"]


def test_a_new_entry_of_any_kind_makes_room_but_spares_those_in_use(cache, monkeypatch):
    class Owner:
        pass

    monkeypatch.setenv("AUDIENCE_REG_CACHE_GB", "0.000001")
    owners = [Owner(), Owner()]
    for number, owner in enumerate(owners):
        cache_entry("user-vectors", f"{number:032}.sqlite", owner).write_bytes(bytes(2000))
    del owner, owners[0]
    cache_entry("user-vectors", f"{2:032}.sqlite", Owner())
    assert [path.name for path in (cache / "user-vectors").iterdir()] == [f"{1:032}.sqlite"]


def test_clearing_leaves_what_is_not_ours(folder, cache):
    Corpus.load(corpus_of(folder, "secret"))
    (cache / "downloads").mkdir()
    (cache / "downloads" / "thesis.pdf").write_text("mine")
    assert clear_cache() > 0
    assert [path.name for path in cache.rglob("*") if path.is_file() and path.stat().st_size] == ["thesis.pdf"]


@pytest.mark.parametrize("name", ["corpus.json", "articles.arrow"])
def test_an_entry_that_was_cut_off_is_rebuilt(folder, cache, name):
    root = corpus_of(folder, "one")
    for size in (0, 40):
        assert Corpus.load(root).texts() == ["one"]
        os.truncate(next(cache.glob(f"corpora/*/{name}")), size)
    assert Corpus.load(root).texts() == ["one"]


def test_a_bad_answer_does_not_destroy_the_good_copy(folder, cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    answer = [200, b"id,text\na,good\n"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer[0])
            self.send_header("Content-Length", len(answer[1]))
            self.end_headers()
            self.wfile.write(answer[1] if self.command == "GET" else b"")

        do_HEAD, log_message = do_GET, lambda *_: None

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/news.csv"
        for given in (list(answer), (202, b""), (200, b"<!DOCTYPE html>Sign in"), (200, b'{"error": "busy"}')):
            answer[:] = given
            assert Corpus.load(url).texts() == ["good"]
        answer[:] = 200, b"id,text\na,good\n"
        os.truncate(next(path for path in cache.glob("downloads/*") if not path.suffix), 13)
        assert Corpus.load(url).texts() == ["good"]
        server.shutdown()


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ((table_files, "check_unpacked"), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
        ((draft.CorpusBuilder, "clean"), duckdb.IOException(f"Could not write file: {os.strerror(errno.ENOSPC)}")),
    ],
)
def test_a_full_disk_is_not_blamed_on_the_file(folder, cache, monkeypatch, place, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(*place, fail)
    with pytest.raises(InputError, match=r"^Could not write to .*cache: there is no room left.*AUDIENCE_REG_CACHE"):
        Corpus.load(corpus_of(folder, "one"))


def test_a_cache_that_cannot_be_made_names_the_way_out(folder, monkeypatch):
    root = corpus_of(folder, "one")
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(root / "articles.csv" / "cache"))
    with pytest.raises(InputError, match="set AUDIENCE_REG_CACHE to another folder"):
        Corpus.load(root)


def test_the_next_write_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    script = """if True:
        import sys
        from audience_reg.storage import new_folder
        with new_folder(sys.argv[1]) as folder:
            (folder / "shares.parquet").touch()
            input("writing\\n")"""
    command = [sys.executable, "-c", script, str(tmp_path / "first")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with new_folder(tmp_path / "second"):
            assert list(tmp_path.rglob("shares.parquet"))
        other.kill()
    with new_folder(tmp_path / "third"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["second", "third"]


def test_zstd_is_read_with_the_largest_window_and_refused_when_cut_off(tmp_path):
    # A frame that declares a window of 2 GiB and holds one raw block.
    (path := tmp_path / "dump").write_bytes(b"\x28\xb5\x2f\xfd\x00\xa8\x19\x00\x00one" + zstd.compress(b" two"))
    with open_bytes(path) as file:
        assert file.read() == b"one two"
    os.truncate(path, path.stat().st_size - 1)
    with open_bytes(path) as file, pytest.raises(EOFError):
        file.read()
