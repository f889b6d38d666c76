"""benchmarks/data.py on invented repositories, served on loopback; and what may replace a recorded result."""

import importlib
import json
import runpy
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from audience_reg import Corpus

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
serving = runpy.run_path(str(Path(__file__).with_name("mirror.py")))["serving"]

RATINGS = {
    "movies.csv": "movieId,title,genres\n1,A,Comedy|Romance\n2,B,Comedy|Drama\n3,C,(no genres listed)\n4,D,Drama\n",
    "links.csv": "movieId,imdbId,tmdbId\n1,1,11\n2,2,22\n3,3,33\n4,4,\n",
    "ratings.csv": "userId,movieId,rating,timestamp\n7,1,4,900\n8,1,2,800\n7,2,5,1000\n8,3,1,1100\n8,4,3,1200\n",
}
OVERVIEWS = "id,title,overview,tagline\n11,Ponds,A frog falls in love.,\n22,Rain,It rains.,\n33,Fog,Nothing is seen.,\n"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """The benchmarks' modules, with an empty data folder, empty results, and every source on a server of our own."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    common = importlib.import_module("_lib.common")
    data_sets = importlib.import_module("_lib.corpora.catalogue").DATA_SETS
    for name in ("served", "results"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(common, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(common, "UNRECORDED", tmp_path / "unrecorded")
    monkeypatch.setattr(common, "_data_sets", set())
    monkeypatch.setattr(common, "_own_paths", [])
    monkeypatch.setenv("AUDIENCE_REG_DATA", str(tmp_path / "data"))

    def publish(source, files):
        """Serve these files under the name of a catalogued repository, and pin their commit."""
        folder = write(tmp_path / "served/github.com" / source.name, files)
        git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Data"]):
            subprocess.run([*git, *words], check=True, capture_output=True)
        return replace(source, commit=subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip())

    def catalogue(name, *files, **counts):
        sources = list(map(publish, data_sets[name].sources, files))
        change(name, sources=sources, counts=counts)

    def change(name, **fields):
        monkeypatch.setitem(data_sets, name, replace(data_sets[name], **fields))

    def run(*words):
        monkeypatch.setattr(sys, "argv", [str(BENCHMARKS / "data.py"), *words])
        runpy.run_path(sys.argv[0], run_name="__main__")

    def record(rows, *words):
        monkeypatch.setattr(sys, "argv", [str(BENCHMARKS / "quality/example.py"), *words])
        common.record("example", rows, quick=False)

    with serving(tmp_path / "served") as server:
        monkeypatch.setenv("AUDIENCE_REG_MIRROR", server.url)
        helpers = {"publish": publish, "catalogue": catalogue, "change": change, "run": run, "record": record}
        yield SimpleNamespace(common=common, data_sets=data_sets, server=server, folder=tmp_path / "data", **helpers)


@pytest.fixture
def films(bench):
    overviews = {"Feature.Engineering.for.NLP.in.Python/dataset/movie_overviews.csv": OVERVIEWS}
    bench.catalogue("movielens", RATINGS, overviews, articles=3, labelled=1, shares=4)
    return bench


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def column(corpus, table, name):
    return corpus.table(table)[name].to_pylist()


def built(bench):
    return [path.name for path in bench.folder.iterdir() if path.suffix != ".lock"]


def test_a_benchmark_builds_what_it_needs_from_the_pinned_commit_and_only_once(films):
    ratings = films.data_sets["movielens"].sources[0]
    films.publish(ratings, {"movies.csv": "rewritten since"})

    corpus = Corpus.load(films.common.data("movielens"))
    assert corpus.texts() == ["Ponds\n\nA frog falls in love.", "Rain\n\nIt rains.", "Fog\n\nNothing is seen."]
    assert column(corpus, "articles", "label") == ["comedy", None, None]
    assert column(corpus, "shares", "user_id") == ["8", "7", "7", "8"]
    assert built(films) == ["movielens"]

    films.server.asked.clear()
    films.run("movielens")
    assert not films.server.asked


def test_terms_can_be_read_without_a_download(bench, capsys):
    bench.run("--terms", "recovery")
    assert "CC BY-NC-SA" in capsys.readouterr().out
    assert not bench.server.asked


@pytest.mark.parametrize("change", [{"name": "someone/renamed"}, {"commit": "1" * 40}])
def test_a_moved_source_is_named_after_the_terms_and_nothing_is_left(films, change, capsys):
    ratings, overviews = films.data_sets["movielens"].sources
    moved = replace(overviews, **change)
    films.change("movielens", sources=[ratings, moved])
    with pytest.raises(SystemExit, match="Not ready: movielens"):
        films.run("movielens")
    printed = capsys.readouterr()
    assert "Harper and Konstan" in printed.out
    assert f"{moved.name} at {moved.commit[:12]}. The repository has moved" in printed.err
    assert not built(films)


def test_other_counts_are_refused(films):
    films.change("movielens", counts={"articles": 4})
    with pytest.raises(SystemExit, match="has changed: it gives 3 articles, not 4 articles"):
        films.common.data("movielens")
    assert not built(films)


@pytest.mark.parametrize("at_publisher", ["archive", "other archive", "web page", "nothing"])
def test_the_publisher_comes_first_and_the_repository_stands_in(bench, tmp_path, at_publisher):
    def thread(text):
        tweet = {"id_str": "1", "text": text, "user": {"id_str": "5"}}
        return {"pheme-rnr-dataset/flood/rumours/1/source-tweet/1.json": tweet}

    [source] = bench.data_sets["pheme-rnr"].sources
    source = replace(source, otherwise=bench.publish(source.otherwise, thread("From the copy")))
    bench.change("pheme-rnr", sources=[source], counts={"articles": 1})
    published = tmp_path / "served" / source.host_and_path
    published.parent.mkdir(parents=True)
    if at_publisher == "web page":
        published.write_text("<html>Moved</html>")
    elif at_publisher != "nothing":
        files = thread("From the publisher") if at_publisher == "archive" else {"README": "Withdrawn"}
        with tarfile.open(published, "w:bz2") as archive:
            archive.add(write(tmp_path / "files", files), ".")

    if at_publisher == "other archive":
        with pytest.raises(SystemExit, match="no longer has the expected layout"):
            bench.common.data("pheme-rnr")
    else:
        expected = "From the publisher" if at_publisher == "archive" else "From the copy"
        assert Corpus.load(bench.common.data("pheme-rnr.tar.xz")).texts() == [expected]


def test_cascades_give_tweets_and_retweets_once_a_user_and_no_replies(bench):
    def node(kind, user, time, *children):
        return {"type": kind, "user": user, "time": time, "children": children}

    page = {"title": "Title", "text": "Body", "url": "https://web.archive.org/web/2017/http://www.news.example/a"}
    cascade = node(1, 0, None, node(2, 1, 300, node(3, 2, 400), node(4, 3, 500)), node(2, 1, 100))
    cascades = {f"data/nx_network_data/nx_network_data/gossipcop_fake/g{n}.json": cascade for n in (1, 2)}
    bench.catalogue("gossipcop", {"dataset/gossipcop/fake/g1/news content.json": page}, cascades, articles=1)
    corpus = Corpus.load(bench.common.data("gossipcop"))
    assert column(corpus, "articles", "group") == ["news.example"]
    assert column(corpus, "shares", "user_id") == ["1", "2"]
    assert [time.timestamp() for time in column(corpus, "shares", "time")] == [100, 400]


def test_reddit_audiences_hold_nested_replies_and_neither_the_author_nor_bots(bench):
    def comment(author, **replies):
        return {"author": author, "text": f"by {author}", "created": 5, "replies": replies}

    post = {"sid": "a", "title:": "Exams", "text": "Soon", "author": "op", "created": 1}
    files = {
        "dat/College/a.json": post | {"comments": {"x": comment("op", y=comment("kim")), "z": comment(None)}},
        "dat/College/b.json": post | {"sid": "b", "comments": {"x": comment("op"), "y": comment("RemindMeBot")}},
    }
    bench.catalogue("reddit-college", files, articles=1)
    assert column(Corpus.load(bench.common.data("reddit-college")), "shares", "text") == ["by kim"]


def test_onstartups_has_answers_as_shares_and_timelines(bench):
    def post(title, user, body, tags=""):
        by = f"- posted by: [Name](https://stack.example/users/-1/{user}-name) on 2012-01-02"
        return f"## {title}\n\n{by}\n{tags}- score: 1\n\n{body}\n\n"

    answers = post("Answer 5", 2, "<p>Ask &amp; pay.</p>") + post("Answer 6", 1, "Mine") + post("Answer 7", -1, "Gone")
    footer = "## No Answers\n\nNone came.\n\n"
    files = {
        "questions/1/a.md": post("Taxes?", 1, "How?", "- tagged: `tax`, `saas`\n") + answers + "\n---\n\nLicence",
        "questions/2/b.md": post("Both?", 1, "Why?", "- tagged: `tax`, `llc`\n") + footer + "\n---\n\nLicence",
        "data/meta/users.jsonl": '{"Id": 2, "AboutMe": "<p>Accountant</p>"}\n{"Id": 3, "AboutMe": "Silent"}\n',
    }
    bench.catalogue("onstartups", files, articles=2, shares=1)
    corpus = Corpus.load(bench.common.data("onstartups"))
    articles = corpus.table("articles").to_pandas().set_index("text")
    assert articles["label"].fillna("").to_dict() == {"How?": "tax", "Why?": ""}
    assert column(corpus, "shares", "article_id") == [articles["id"]["How?"]]
    assert column(corpus, "posts", "text") == ["Ask & pay."]
    assert column(corpus, "users", "description") == ["Accountant"]


def test_bills_have_their_sponsors_without_those_who_withdrew(bench):
    cosponsors = [
        {"thomas_id": "2", "sponsored_at": "2011-02-01", "withdrawn_at": None},
        {"thomas_id": "3", "sponsored_at": "2011-02-01", "withdrawn_at": "2011-03-01"},
    ]
    bill = {"official_title": "To tax.", "summary": {"text": "Taxes."}, "introduced_at": "2011-01-20"}
    bill |= {"sponsor": {"thomas_id": "1"}, "cosponsors": cosponsors, "history": {"enacted": False}}
    files = {
        f"data/112/bills/hr/hr{number}/data.json": bill | {"bill_id": f"hr{number}", "subjects_top_term": area}
        for number, area in enumerate(["Private legislation", *["Taxation"] * 50, "Arts"])
    }
    files["data/112/bills/hr/hr1/data.json"] |= {"official_title": "For the relief of a citizen."}
    law = {"bill_id": "s1", "official_title": "To fund.", "subjects_top_term": "Taxation", "history": {"enacted": True}}
    files["data/112/bills/s/s1/data.json"] = bill | law
    bench.catalogue("congress-bills", files, articles=51, labelled=50)
    assert set(column(Corpus.load(bench.common.data("congress-bills")), "shares", "user_id")) == {"1", "2"}
    assert pd.read_parquet(bench.common.data("congress-bills") / "articles.parquet")["enacted"].eq("enacted").sum() == 1


def rows_in(folder):
    return json.loads((folder / "example.json").read_text(encoding="utf-8"))["rows"]


def test_a_run_on_other_data_does_not_replace_a_recorded_result(films, capsys):
    shares = films.common.data("movielens") / "shares.parquet"
    films.record([{"score": 1}])
    pd.read_parquet(shares).head(2).to_parquet(shares)
    films.record([{"score": 2}])
    assert rows_in(films.common.RESULTS) == [{"score": 1}]
    assert "2 shares, not 3 articles" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Not ready"):
        films.run("movielens")


def test_a_run_on_the_callers_own_data_is_never_recorded(bench):
    bench.common.own_data("my-crawl")
    bench.record([{"score": 1}])
    assert not any(bench.common.RESULTS.iterdir())
