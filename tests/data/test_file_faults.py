"""What the CSV and JSON readers promise, and the true cause of each refusal."""

import csv
import io
import json
import random
import zipfile

import pytest

from audience_reg.data import Corpus, erase_users, read_articles
from audience_reg.data.ingest import draft
from audience_reg.data.ingest.csv_files import MAX_COLUMNS
from audience_reg.data.ingest.json_text import NEXT_RECORD, values_in
from audience_reg.errors import InputError


def texts(folder, content, name="new.csv"):
    return read_articles(folder({name: content}) / name)["text"][:]


@pytest.mark.parametrize("seed", range(8))
def test_what_the_csv_module_writes_is_read_back(folder, seed):
    rng = random.Random(seed)
    pieces = ["word", '"', ",", ";", "\t", "|", "\n", " ", "é"]
    cells = ["x" + "".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(30)]
    file = io.StringIO()
    file.write(rng.choice(["", "Monday's export\n\n"]))
    writer = csv.writer(file, delimiter=",;\t|"[seed % 4], lineterminator=rng.choice(["\n", "\r\n"]))
    writer.writerows([("id", "text"), *enumerate(cells)])
    assert texts(folder, file.getvalue() + "\n" * rng.randrange(3)) == cells


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,text\na,one", ["one"]),
        ("id,text\na,one,,\nb,two,,\n", ["one", "two"]),
        ("text\none\n\nthree\n", ["one", "", "three"]),
        ('id|text\na|"one\nb|two"\n', ['"one', 'two"']),
        ('id\ttext\na\t"one\ttab\nand a line"\n', ["one\ttab\nand a line"]),
        ('id,text\na,"one\nb,two\nand more"\n', ["one\nb,two\nand more"]),
        ("# from the archive\nid,text\na,one\n", ["one"]),
    ],
)
def test_a_csv_file_is_read_in_the_one_way_that_fits_it(folder, content, expected):
    assert texts(folder, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('Title\n\nid,text\na,"x\ny"\nb,two,three\n', "line 6: 3 cells, but the header has 2"),
        ('id;text\nz;zero\na;"one\nb;two\nc;three"\n', "line 3: a quote opens here"),
        ('id\ttext\tlabel\na\t"one\tx\nb\ttwo\n', "line 3: fewer cells"),
        ("id,text\na,one\nb,two,\n", "line 3: the rows differ"),
    ],
)
def test_a_fault_in_a_csv_file_is_named_with_its_line(folder, content, message):
    with pytest.raises(InputError, match=message):
        texts(folder, content)


def wide(columns):
    return "id,text," + ",".join(f"feature number {i}" for i in range(columns)) + "\na,one" + ",1" * columns + "\n"


def test_a_wide_table_is_read_and_one_past_the_limit_is_refused_as_that(folder):
    assert texts(folder, wide(1100)) == ["one"]
    with pytest.raises(InputError, match=f"line 1: the header has more than {MAX_COLUMNS:,} columns"):
        texts(folder, wide(10_000))


@pytest.mark.parametrize("start", ["# Monday\n", "// Monday\n// by Ann\n", "/* Monday,\n by Ann */\n"])
def test_a_comment_in_json_is_refused_as_that(folder, start):
    with pytest.raises(InputError, match=r"line 1: not JSON \(it has a comment\)"):
        texts(folder, start + '{"id": 1, "text": "one"}\n', "new.jsonl")


def test_a_code_fence_is_refused_as_that(folder):
    with pytest.raises(InputError, match="code fence"):
        texts(folder, "```csv\nid,text\na,one\n```\n")


def test_fasttexts_format_is_named(folder):
    with pytest.raises(InputError, match=r'fastText.*"label" and "text"'):
        Corpus.load(folder({"train.txt": "__label__a one\n__label__b two, text\n"}) / "train.txt")


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize("field", ["text", "label", "other"])
def test_deeply_nested_json_is_read_or_refused_in_one_line(folder, depth, field):
    row = json.dumps({"id": 1, "text": "one", field: "DEEP"}).replace('"DEEP"', '{"a":' * depth + "1" + "}" * depth)
    root = folder({"articles.jsonl": row})
    if (field, depth) == ("other", 600):
        assert Corpus.load(root).texts() == ["one"]
        return
    with pytest.raises(InputError, match=r"^articles.jsonl.{,300}(nested too deeply|record).{,300}$"):
        Corpus.load(root)


def test_a_deeply_nested_value_in_memory_is_refused():
    value = []
    for _ in range(100_000):
        value = [value]
    with pytest.raises(InputError, match="nested too deeply"):
        Corpus.load({"text": ["one"], "other": [value]})


def test_json_values_keep_their_offsets_past_spare_commas_and_damage():
    text = '[\n {"a": [1,], "b": ", ]"},\n {"a": broken},\n {"a": NaN}\n]'
    found = list(values_in(text, NEXT_RECORD))
    assert [one.value for one in found] == [{"a": [1], "b": ", ]"}, None, {"a": None}]
    assert [text[one.start : one.end] for one in found if not one.problem] == ['{"a": [1,], "b": ", ]"}', '{"a": NaN}']


def test_a_zip_of_one_table_may_hold_hidden_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("export/new.csv", "id,text\na,one\na,one\n")
        archive.writestr("export/.DS_Store", "")
        archive.writestr("__MACOSX/export/._new.csv", "")
    assert read_articles(tmp_path / "new.zip")["text"][:] == ["one", "one"]


def test_a_spill_that_fills_the_disk_is_one_line(folder, monkeypatch):
    def spill(builder, *_):
        builder.db.execute("SET memory_limit = '20MB'; SET max_temp_directory_size = '1MB'")
        builder.db.execute("CREATE TABLE large AS SELECT md5(range::VARCHAR) FROM range(5000000)")

    monkeypatch.setattr(draft.CorpusBuilder, "write", spill)
    with pytest.raises(InputError, match=r"^Could not write to .*no room left.*AUDIENCE_REG_CACHE.*$"):
        Corpus.load(folder({"articles.csv": "id,text\na,one\n"}))


def test_lines_that_hold_nothing_but_records_are_rows_to_read_and_to_erase(folder, cache):
    def lines(rows):
        return "".join(json.dumps(row) + "\n" for row in rows)

    posts = [{"post": {"id": f"p{n}", "text": f"words {n}"}, "forum": {"id": 7, "name": "News"}} for n in range(3)]
    shares = [{"post": {"id": f"p{n % 3}"}, "user": {"id": f"u{n}"}} for n in range(4)]
    path = folder({"articles.jsonl": lines(posts), "shares.jsonl": lines(shares)})
    columns = {"articles.id": "post.id", "text": "post.text", "article_id": "post.id", "user_id": "user.id"}
    corpus = Corpus.load(path, columns=columns)
    assert corpus.texts() == ["words 0", "words 1", "words 2"] and len(corpus.shares) == 4

    erase_users(path, ["u3"], columns=columns)
    assert (path / "shares.jsonl").read_text() == lines(shares[:3])
