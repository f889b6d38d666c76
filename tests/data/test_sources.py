"""Tables in parts, in memory, on standard input and on the Hub; edge lists; logs of shares."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import datasets
import huggingface_hub
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from audience_reg.data import Corpus, join_corpora, load_follows, read_articles, read_shares
from audience_reg.data.ingest import remote
from audience_reg.errors import InputError
from audience_reg.storage.formats import zstd

TWO = "id,text\na,one\nb,two\n"


def test_a_table_in_parts_is_the_table(folder):
    frames = [pd.DataFrame({"article_id": [article], "user_id": [user]}) for article, user in ["a1", "a2", "b3", "b4"]]
    lines = frames[1].to_json(orient="records", lines=True).encode()
    root = folder(
        {
            "articles/part-0.csv": "id,text\na,one\n",
            "articles/part-1.csv": "text,id\ntwo,b\none,a\n",
            "articles/_SUCCESS": "",
            "posts-seed1/config.json": {"model_type": "cnn"},
            "shares.snappy.parquet": frames[0].to_parquet(),
            "shares_2.jsonl.zst": zstd.compress(lines[:9]) + zstd.compress(lines[9:]),
            "shares_10.csv": frames[2].to_csv(),
            "shares_11/article_id=b/0.parquet": frames[3][["user_id"]].to_parquet(),
        }
    )
    whole = Corpus.load(folder({"articles.csv": TWO, "shares.csv": pd.concat(frames).to_csv(index=False)}))
    assert Corpus.load(root).fingerprint == whole.fingerprint


def test_a_file_that_looks_like_a_table_is_named_on_every_load(folder, caplog):
    names = ["week2_shares.csv", "shares_old.csv", "label.csv", "shares-2.xls", "monday.csv", "articles_notes.csv"]
    root = folder({"articles.csv": TWO, "notes.txt": "hello"} | dict.fromkeys(names, "article_id,user_id\na,1\n"))
    for _ in range(2):
        caplog.clear()
        assert not len(Corpus.load(root).shares)
        assert [name for name in [*names, "notes.txt"] if name in caplog.text] == names


def test_weekly_corpora_keep_their_users_and_articles():
    def week(name, articles, users):
        shares = {"article_id": list(articles), "user_id": users}
        return Corpus.from_tables({"id": list(articles), "text": list(articles)}, shares, name=name)

    joined = join_corpora([week("w1", "ab", ["ann", "bob"]), week("w2", "bc", ["eve", "ann"])])
    assert joined.shares["article_id"][:] == ["w1:a", "w1:b", "w1:b", "w2:c"]
    assert joined.shares["user_id"][:] == ["ann", "bob", "eve", "ann"]
    counted = [week("w1", "a", [1]), week("w2", "b", [1])]
    with pytest.raises(InputError, match="--users same"):
        join_corpora(counted)
    assert join_corpora(counted, users="same").shares["user_id"][:] == ["1", "1"]


def test_tables_in_memory_are_corpora():
    frame = pd.DataFrame({"text": ["one", "two"], "audience_ids": [["ann", 2**62 + 1], []]}, index=["a", "b"])
    corpus = Corpus.load(frame)
    assert (corpus.articles["id"][:], corpus.shares["user_id"][:]) == (["a", "b"], ["ann", str(2**62 + 1)])
    parts = DatasetDict({name: Dataset.from_dict({"text": [name], "label": [0]}) for name in ("train", "test", "rest")})
    articles = Corpus.load(parts).articles
    assert (articles["id"][:], articles["split"][:]) == (["0", "1", "2"], ["train", "test", None])
    assert read_articles(parts)["text"][:] == ["train", "test", "rest"]
    with pytest.raises(InputError, match="from_tables"):
        Corpus.load({"articles": frame, "shares": frame})


TEXTS = ["one, or two", "", "three", ""]


@pytest.mark.parametrize(
    "data",
    [
        TEXTS,
        pd.DataFrame({"text": ["one, or two", None, "three", " "]}),
        pd.DataFrame({"text": TEXTS}).to_csv(index=False),
        pd.DataFrame({"text": TEXTS, "note": ""}).to_csv(index=False),
        pd.DataFrame({"text": TEXTS}).to_json(orient="records", lines=True),
        'text\n"one, or two"\n\nthree\n""\n\n',
        "one, or two\n\nthree\n\n",
    ],
)
def test_every_row_to_classify_keeps_its_place(data, monkeypatch):
    if isinstance(data, str):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data.encode())))
    articles = read_articles("-" if isinstance(data, str) else data)
    assert (articles["id"][:], articles["text"][:]) == (["0", "1", "2", "3"], TEXTS)


def test_a_log_of_shares_follows_the_rules_of_a_corpus(folder):
    log = pd.DataFrame({"article_id": [1, 2, 1, 1, 1], "user_id": [7, 8, 9, 7, None], "time": [5, 4, 3, 2, 1]})
    for source in (log, folder({"log.csv": log.to_csv()}) / "log.csv"):
        shares = read_shares(source).to_pydict()
        assert (shares["article_id"], shares["user_id"]) == (["1", "1", "2"], ["7", "9", "8"])


@pytest.mark.parametrize(
    "text",
    [
        "1,2\n3,1\n",
        "Source,Target,Weight\n1,2,0.5\n3,1,1\n",
        "followee;follower\n2;1\n1;3\n",
        "# Nodes: 3\n# FromNodeId\tToNodeId\n1\t2\n\n3\t1\n",
        "% directed\nfrom to\n 1  2 0.5\n3 1 {'weight': 2}\n",
    ],
)
def test_edge_lists_are_follows(folder, text):
    assert load_follows(folder({"graph": text}) / "graph").to_pydict() == {
        "follower": ["1", "3"],
        "followee": ["2", "1"],
    }


def test_an_edge_list_is_not_guessed_at(folder):
    root = folder({"a": "user1 user2\nuser2 user3\n", "b": "user,followed_by\nann,bob\n", "c": "1 2\n\n1 2 3 4 5\n"})
    assert len(load_follows(root / "a")) == 2
    assert (
        load_follows(root / "b", columns={"follower": "followed_by", "followee": "user"})["follower"][0].as_py()
        == "bob"
    )
    for name, message in (("b", 'no column "follower"'), ("c", "line 3: .* 5 cells")):
        with pytest.raises(InputError, match=message):
            load_follows(root / name)


REPOSITORIES = {
    "team/tables": {"articles.csv": TWO, "shares.csv": "article_id,user_id\na,007\n", "code.py": "raise SystemExit"},
    "team/splits": {"data/train.csv": "id,text,label\n007,one,x\n", "data/test.csv": "id,text,label\n8,two,y\n"},
}
CONFIGURATIONS = {
    "a folder": "- config_name: en\n  data_dir: en\n  default: true\n- config_name: de\n  data_dir: de",
    "any depth": "- config_name: default\n  data_files: data/**/*.csv",
    "one level": "- config_name: default\n  data_files:\n  - split: train\n    path: data/*.csv",
}
CONFIGURED_FILES = ["en/train.csv", "en/test.csv", "de/train.csv", "data/a.csv", "data/more/articles.csv"]
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0]).removeprefix("/api")
        _, _, owner, name, action, _, *file = [*path.split("/"), "", ""]
        files = REPOSITORIES.get(f"{owner}/{name}")
        if files is None:
            body = "{}"
        elif action == "resolve":
            body = files["/".join(filter(None, file))]
        elif action == "tree":
            body = json.dumps([{"type": "file", "path": f, "size": len(files[f]), "oid": COMMIT} for f in files])
        else:
            body = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]})
        self.send_response(200 if files else 404)
        headers = {
            "ETag": hashlib.sha1(body.encode()).hexdigest(),
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
        }
        for key, value in (headers | ({} if files else {"X-Error-Code": "RepoNotFound"})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(remote, "snapshot_download", api.snapshot_download)
        yield
        server.shutdown()


@pytest.mark.parametrize("way", CONFIGURATIONS)
def test_a_configuration_gives_the_rows_that_datasets_loads(local_hub, folder, tmp_path, monkeypatch, way):
    files = {name: f"id,text\n{name},of {name}\n" for name in CONFIGURED_FILES}
    files["README.md"] = f"---\nconfigs:\n{CONFIGURATIONS[way]}\n---\n"
    monkeypatch.setitem(REPOSITORIES, "team/configured", files)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    splits = datasets.load_dataset(str(folder(files)), cache_dir=tmp_path / "datasets")
    expected = [id_ for split in splits.values() for id_ in split["id"]]
    assert sorted(Corpus.load("team/configured").articles["id"]) == sorted(expected)


def test_a_data_set_on_the_hub_is_read_and_a_mistyped_path_is_named(local_hub, cache, tmp_path, monkeypatch):
    assert Corpus.load("team/tables").shares["user_id"][:] == ["007"]
    assert not list(cache.rglob("code.py"))
    articles = Corpus.load("team/splits").articles
    assert (articles["id"][:], articles["split"][:]) == (["007", "8"], ["train", "test"])
    assert read_articles("team/splits")["text"][:] == ["one", "two"]
    with pytest.raises(InputError, match=r"dat/corpus does not exist on this machine, and the Hub"):
        Corpus.load("dat/corpus")
    monkeypatch.setattr(remote, "snapshot_download", None)
    (tmp_path / "data").mkdir()
    for path in ("data/corpsu", "dat/news.csv", "corpsu"):
        with pytest.raises(InputError, match=r"does not exist\. Pass"):
            Corpus.load(path)
