"""People's own tables, as they are really saved."""

import csv
import gzip
import io
import json
import zipfile
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from audience_reg.data import Corpus, join_corpora, load_follows, read_articles
from audience_reg.errors import InputError

ROWS = [
    ["id", "text", "label"],
    ["1034180558460720370", 'Café: he said "no", twice; it’s €5', "fake"],
    ["007", "two\nlines", "real"],
    ["NA", "niño", ""],
]
EXPECTED = [(id_, text, label or None) for id_, text, label in ROWS[1:]]
TWO = "id,text\na,one\nb,two\n"


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def values(table, *names):
    return list(zip(*(table[name] for name in names), strict=True))


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("export.csv", CLEAN)


CLEAN = as_csv(ROWS)
FRAME = pd.DataFrame(ROWS[1:], columns=ROWS[0])
BY_ID = FRAME.set_index("id").rename_axis(None)
SAVED_AS = {
    "clean": ("articles.csv", CLEAN),
    "semicolons": ("articles.csv", "sep=;\n" + as_csv(ROWS, delimiter=";")),
    "tabs": ("articles.tsv", as_csv(ROWS, delimiter="\t")),
    "byte-order mark": ("articles.csv", CLEAN.encode("utf-8-sig")),
    "cp1252": ("articles.csv", CLEAN.replace("\n", "\r\n").encode("cp1252")),
    "utf-16": ("articles.csv", as_csv(ROWS, delimiter="\t").encode("utf-16")),
    "mixed line ends": ("articles.csv", CLEAN.replace("\n", "\r\n", 2)),
    "blank rows": ("articles.csv", CLEAN.replace("fake\n", "fake\n\n  \n,,\n") + "\n\n"),
    "title": ("articles.csv", 'Our 5" export,,\nof Monday\n\n' + CLEAN),
    "header case": ("Articles.CSV", CLEAN.replace("id,text,label", "Article ID,TEXT ,Label")),
    "index and spare columns": ("articles.csv", as_csv([[i or "", *row, ""] for i, row in enumerate(ROWS)])),
    "spaces": ("articles.csv", CLEAN.replace("id,text,label", "id, text, label").replace(",niño", ", niño")),
    "two files strung together": ("articles.csv", as_csv(ROWS[:2]) + "\ufeff" + as_csv([ROWS[0], *ROWS[2:]])),
    "trailing commas": ("articles.csv", as_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])])),
    "nameless index": ("articles.csv", BY_ID.to_csv()),
    "index in parquet": ("articles.parquet", BY_ID.assign(spare=np.ones(3, np.float16)).to_parquet()),
    "workbook": ("articles.xlsx", saved(lambda file: FRAME.to_excel(file, startrow=2, index=False))),
    "zip": ("articles.zip", saved(zipped)),
    **{f"to_json {way}": ("articles.json", BY_ID.to_json(orient=way)) for way in ("columns", "index", "split")},
    "to_json table": ("articles.json", FRAME.to_json(orient="table", indent=1)),
    "json columns": ("articles.json", json.dumps(FRAME.to_dict("list"))),
    "json wrapper": ("articles.json", json.dumps({"id": 1, "data": FRAME.to_dict("records")}).replace("}", ",}")),
    "gzip": ("articles.csv.gz", gzip.compress(CLEAN.encode())),
    "json lines": (
        "articles.jsonl",
        "\n\n".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:]).replace(
            '"1034180558460720370"', "1034180558460720370"
        ),
    ),
    "json list": ("articles.json", json.dumps([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]], indent=1)),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_way_of_saving_gives_the_same_articles(folder, way):
    corpus = Corpus.load(folder(dict([SAVED_AS[way]])))
    assert values(corpus.articles, "id", "text", "label") == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "£5"),
        ("cp1252", "20°C"),
        ("cp1252", "Zoë è"),
        ("cp1250", "Městská rada včera schválila nový rozpočet a řekla, že daně nezvýší."),
        ("cp1250", "A városi tanács tegnap elfogadta a jövő évi költségvetést, és nem emeli az adókat."),
        ("cp1251", "Новости дня из города"),
        ("cp1253", "Το δημοτικό συμβούλιο ενέκρινε τον προϋπολογισμό."),
        ("cp1254", "Belediye başkanı dün yaptığı açıklamada köprünün yarın açılacağını söyledi."),
        ("cp1255", "מועצת העיר אישרה אתמול את התקציב החדש."),
        ("cp1256", "وافق مجلس المدينة أمس على الميزانية الجديدة."),
        ("cp1257", "Miesto taryba vakar patvirtino naują biudžetą ir pažadėjo nedidinti mokesčių."),
        ("cp874", "สภาเมืองอนุมัติงบประมาณใหม่เมื่อวานนี้"),
        ("cp932", "今日のニュースです"),
        ("gbk", "市议会昨天通过了新的预算。"),
        ("cp949", "시의회는 어제 새 예산안을 통과시켰다."),
        ("cp950", "市議會昨天通過了新的預算。"),
    ],
)
def test_windows_code_pages_are_told_apart(folder, encoding, text):
    rows = [["id", "text"], *([i, text if len(text) > 5 else "plain " * 20] for i in range(40)), ["last", text]]
    assert Corpus.load(folder({"articles.csv": as_csv(rows).encode(encoding)})).texts()[-1] == text


@pytest.mark.parametrize("text", ["Новости дня из города", "市议会昨天通过了新的预算。"])
def test_one_stray_byte_does_not_garble_a_utf8_file(folder, text):
    rows = as_csv([["id", "text"], *([i, text] for i in range(40))]).encode()
    with pytest.raises(InputError, match="not text in one encoding"):
        Corpus.load(folder({"articles.csv": rows + b"last,caf\xe9\n"}))


def test_ids_are_kept_exactly(folder):
    shares = "article_id,user_id,id\na,1034180558460720371,\na,,5\na,1034180558460720372,\na,007,\na,NA,\na,null,\n"
    corpus = Corpus.load(folder({"articles.csv": TWO, "shares.csv": shares + "a,1e18,\na,1.5,\n"}))
    expected = ["1034180558460720371", "1034180558460720372", "007", "NA", "null", "1e18", "1.5"]
    assert corpus.shares["user_id"][:] == expected
    assert corpus.skipped == {"share without an article id or user id": 1}


def test_numbers_in_parquet_json_and_pandas_files_meet_the_same_ids(folder):
    root = folder(
        {"shares.csv": "article_id,user_id\n1.0,7\n2.0,8\n,9\n", "users.jsonl": f'{{"id": {2**70}}}\n{{"id": 7}}'}
    )
    pd.DataFrame({"id": [1, 2], "text": ["a", "b"], "label": [0.0, np.nan]}).to_parquet(root / "articles.parquet")
    pd.DataFrame({"follower": [7.0, np.nan], "followee": [2**62 + 1, 3]}).to_parquet(root / "follows.parquet")
    corpus = Corpus.load(root)
    assert values(corpus.shares, "article_id", "user_id") == [("1", "7"), ("2", "8")]
    assert corpus.users["id"][:] == [str(2**70), "7"]
    assert values(corpus.follows, "follower", "followee") == [("7", str(2**62 + 1))]
    assert corpus.articles["label"][:] == ["0", None]


@pytest.mark.parametrize("ids", [pa.array([1.0, 1.02e18]), pa.array([1.0, 2.0**53]), pa.array([1, 2e7], pa.float32())])
def test_floats_too_large_to_be_exact_are_refused_as_ids(ids):
    with pytest.raises(InputError, match=r"articles, row 2: id .* has lost digits"):
        Corpus.from_tables({"id": ids, "text": ["a", "b"]})


REFUSED = {
    'shares.csv, line 6: user_id "1.02E\\+18" has lost digits': {
        "shares.csv": 'Export\narticle_id,user_id,text\na,1,"two\nlines"\n\nb,1.02E+18,\n'
    },
    'line 2: user_id "1,02E\\+18"': {"shares.csv": "article_id;user_id\na;1,02E+18\n"},
    "shares.jsonl, line 3: user_id": {"shares.jsonl": '{"article_id": "a"}\n\n{"article_id": "a", "user_id": 1.02e18}'},
    "shares.jsonl, line 2: not JSON": {"shares.jsonl": '{"article_id": "a"}\n{"article_id": "a", "us'},
    'line 6: id "a" is also on line 2, with different text': {"articles.csv": 'id,text\na,"x\ny"\nb,two\n\na,z\n'},
    "line 3: the article has no id": {"articles.csv": "id,text\na,one\n,two\n"},
    "line 3: 3 cells, but the header has 2": {"articles.csv": "id,text\na,one\nb,two, three\n"},
    "line 3: fewer cells": {"articles.csv": "id,text,label\na,one,x\nb,broken\nline,y\n"},
    "line 4: a quote is not closed": {"articles.csv": 'id,text\na,"o\nne"\nb,"cut of'},
    "line 3: a quote is not closed": {"articles.csv": 'id,text\na,one\n"b,two\nc,three\n'},
    "line 2: a quote is not closed": {"articles.csv": 'id,text\na,"No" he said\nb,two\n'},
    'no column "text"; it has "id", "body"': {"articles.csv": "id,body\na,one\n"},
    'two columns named "text"': {"articles.csv": "id,text,Text\na,one,two\n"},
    'line 3: label "real." looks like another spelling of "real"': {
        "articles.csv": "id,text,label\na,one,real\nb,two,Real.\nc,three,real\n"
    },
    'line 3: label "ｒｅａｌ" looks like': {"articles.csv": "id,text,label\na,one,real\nb,two,ｒｅａｌ\n"},
    "two files for one table": {"articles.tsv": TWO},
    "shares.xls is not in a format that we read": {"shares.xls": b"PK"},
    "shares.parquet/part-0.parquet could not be read": {"shares.parquet/part-0.parquet": b""},
    "shares.parquet could not be read": {"shares.parquet": b"PAR1 and no more"},
    "shares.csv.gz could not be read": {"shares.csv.gz": gzip.compress(b"article_id,user_id\n" * 99)[:-9]},
    "shares.csv is empty": {"shares.csv": ""},
    "shares.zip: this is a web page": {"shares.zip": "\n<!DOCTYPE html><title>Sign in</title>"},
    "line 3: a second header": {"articles.csv": "id,text\na,one\ntext,id\ntwo,b\n"},
    "line 2: a quote opens here": {"articles.csv": 'id,text\na,"one\nb,two\nc,three"\n'},
    "line 3: the rows differ in their number of cells": {"articles.csv": "id,text,label\na,one,x\nb,two, three,\n"},
    "has no articles": {"articles.csv": "id,text\n"},
    "not text in one encoding": {"articles.csv": "id,text\na,café\n".encode() + b"b,caf\xe9\n"},
    "holds lists or records": {"follows.parquet": pd.DataFrame({"follower": [1], "followee": [[2, 3]]}).to_parquet()},
    '"followee" holds lists': {"follows.jsonl": '{"follower": 1, "followee": [2, 3]}'},
    "format version 3.*Upgrade": {"corpus.json": {"format_version": 3}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_place_and_cause(folder, message):
    with pytest.raises(InputError, match=message):
        Corpus.load(folder({"articles.csv": TWO} | REFUSED[message]))


def test_a_stored_corpus_keeps_classes_that_look_alike(folder):
    articles = pd.DataFrame({"id": ["a", "b"], "text": ["one", "two"], "label": ["real", "real."]})
    root = folder({"articles.parquet": articles.to_parquet(), "corpus.json": {"format_version": 1}})
    stored = Corpus.load(root)
    assert stored.label_names == ["real", "real."]
    other = Corpus.from_tables({"id": ["c"], "text": ["three"], "label": ["fake"]}, name="other")
    assert join_corpora([stored, other]).label_names == ["fake", "real", "real."]


def test_a_long_cell_is_read(folder):
    text = "word, " * 100_000
    assert Corpus.load(folder({"articles.csv": as_csv([["id", "text"], ["a", text]])})).texts() == [text]


@pytest.mark.parametrize(("name", "mebibytes"), [("articles.csv", 17), ("articles.csv", 70), ("articles.jsonl", 70)])
def test_a_cell_beyond_the_limit_is_refused(folder, name, mebibytes):
    start, end = ("id,text\nb,", "\n") if name.endswith("csv") else ('{"id": 0, "text": ""}\n{"id": 1, "text": "', '"}')
    with pytest.raises(InputError, match=r"line 2: a cell is longer than the limit of 16 MiB"):
        Corpus.load(folder({name: start + "x" * (mebibytes * 2**20) + end}))


def test_tabs_may_separate_text_whose_quotes_mean_nothing(folder):
    corpus = Corpus.load(folder({"articles.tsv": 'id\ttext\na\t"No" he said\nb\t"open\n'}))
    assert corpus.texts() == ['"No" he said', '"open']
    assert Corpus.load(folder({"articles.tsv": 'id\ttext\na\t"open\nb\ttwo\n'})).texts() == ['"open', "two"]


def test_two_stray_quotes_swallow_no_rows(folder):
    corpus = Corpus.load(folder({"articles.tsv": 'id\ttext\tlabel\na\t"one\tx\nb\ttwo\ty\nc\tthree"\ty\n'}))
    assert values(corpus.articles, "text", "label") == [('"one', "x"), ("two", "y"), ('three"', "y")]


def test_placeholders_are_nobody_and_a_number_is_one_user(folder):
    users = ["NULL", "\\N", "[deleted]", "NA", "nan", "None", "7", "7.0"]
    shares = as_csv([["article_id", "user_id"], *(["a", user] for user in users)])
    corpus = Corpus.load(folder({"articles.csv": TWO, "shares.csv": shares}))
    assert corpus.shares["user_id"][:] == ["NA", "nan", "None", "7"]
    assert corpus.skipped["share without an article id or user id"] == 3


def test_half_an_emoji_and_nan_in_json_are_read(folder):
    lines = '{"id": 1, "text": "cut \\ud83d", "title": NaN}\n{"id": 2, "text": "\\ud83d\\ude00"},\n'
    assert Corpus.load(folder({"articles.jsonl": lines})).texts() == ["cut ?", "😀"]


def test_the_exact_name_maps_and_reaches_into_records(folder):
    row = {"article_id": "a", "author_id": "flat", "author.id": "dotted", "user": {"id_str": "nested"}}
    row["by"] = [{"name": "listed"}]
    expected = {"author_id": "flat", "author.id": "dotted", "user.id_str": "nested", "by.0.name": "listed"}
    for files in ({"shares.jsonl": row}, {"shares.parquet": pd.DataFrame([row]).to_parquet()}):
        root = folder({"articles.csv": TWO} | files)
        for name, user in expected.items():
            assert Corpus.load(root, {"user_id": name}).shares["user_id"][:] == [user]


def test_binary_ids_and_a_counted_index_are_read(folder):
    root = folder({})
    pd.DataFrame({"text": ["x", "y"]}, pd.RangeIndex(5, 7, name="id")).to_parquet(root / "articles.parquet")
    pq.write_table(pa.table({"article_id": [b"5", b"6"], "user_id": [b"\xff\x01", b"ann"]}), root / "shares.parquet")
    assert values(Corpus.load(root).shares, "article_id", "user_id") == [("5", "ff01"), ("6", "ann")]


def test_a_workbook_may_hold_several_tables_but_no_long_id_as_a_number(tmp_path):
    def workbook(user):
        with pd.ExcelWriter(tmp_path / "week.xlsx") as writer:
            pd.DataFrame({"article_id": ["007"], "user_id": [user]}).to_excel(writer, sheet_name="Shares")
            FRAME.to_excel(writer, sheet_name="Sheet 1")
        return tmp_path / "week.xlsx"

    assert values(Corpus.load(workbook(5)).shares, "article_id", "user_id") == [("007", "5")]
    with pytest.raises(InputError, match=r'sheet "Shares", line 2: user_id .* has lost digits'):
        Corpus.load(workbook(1034180558460720370))


def test_labels_differ_in_more_than_case_and_spaces_and_numbers_stay_numbers():
    corpus = Corpus.from_tables(
        {"id": range(7), "text": ["t"] * 7, "label": ["Fake", "fake ", "FAKE", 0, 1.0, " ", None]}
    )
    assert corpus.label_names == ["0", "1", "fake"]
    assert corpus.labels().tolist() == [2, 2, 2, 0, 1, -1, -1]


def test_a_dataset_gives_its_class_names_and_its_selection():
    data = Dataset.from_dict({"id": [1, 2, 3, 4], "text": list("abcd"), "label": [1, 0, -1, 0]})
    corpus = Corpus.from_tables(data.cast_column("label", ClassLabel(names=["real", "fake"])).select([2, 1, 0]))
    assert values(corpus.articles, "id", "label") == [("3", None), ("2", "real"), ("1", "fake")]


def test_a_repeated_article_counts_once(folder):
    corpus = Corpus.load(folder({"articles.csv": "id,text,label\na,x,\na,x,fake\na,x,Fake\nb,y,fake\nb,y,real\n"}))
    assert values(corpus.articles, "id", "label") == [("a", "fake"), ("b", None)]
    assert corpus.skipped == {"repeated article": 3, "label of an article whose votes are tied": 1}


def test_other_column_names_can_be_mapped(folder):
    root = folder(
        {
            "articles.csv": "news,Body Text,verdict\nn1,one,fake\n",
            "shares.csv": "news,account,text\nn1,u1,wow\n",
            "users.csv": "account,bio\nu1,hello\n",
        }
    )
    columns = {"id": "news", "article_id": "news", "text": "body text", "user_id": "account", "description": "bio"}
    corpus = Corpus.load(root, columns=columns | {"articles.label": "verdict"})
    assert values(corpus.articles, "id", "text", "label") == [("n1", "one", "fake")]
    assert values(corpus.shares, "article_id", "user_id", "id", "text") == [("n1", "u1", None, "wow")]
    assert values(corpus.users, "id", "description") == [("u1", "hello")]
    with pytest.raises(InputError, match='no table has a column "verdikt"'):
        Corpus.load(root, columns=columns | {"label": "verdikt"})
    with pytest.raises(InputError, match='"verdict" is not a column of a corpus'):
        Corpus.load(root, columns={"verdict": "label"})


def times(*spelled):
    return Corpus.from_tables({"id": range(len(spelled)), "text": ["t"] * len(spelled), "time": spelled}).articles[
        "time"
    ]


@pytest.mark.parametrize(
    "spelled",
    [
        ["2024-02-01 13:30", "2024-02-01T13:30:00Z", "2024-02-01T15:30:00+02:00", "Thu Feb 01 13:30:00 +0000 2024"],
        ["1 Feb 2024 1:30 PM", "2024/02/01 13:30", "01.02.2024 13:30", "Thu, 01 Feb 2024 15:30:00 GMT+0200"],
        [datetime(2024, 2, 1, 13, 30), pd.Timestamp("2024-02-01 08:30", tz="America/New_York")],
        [1706794200],
        ["1706794200000", 1706794200, 1706794200 * 10**6],
        [45323.5625],
        [20240201133000],
    ],
)
def test_times_are_read_however_they_are_spelled(spelled):
    assert set(times(*spelled)) == {datetime(2024, 2, 1, 13, 30, tzinfo=UTC)}


def test_one_clear_date_settles_the_order_of_day_and_month():
    assert times("01/02/2024", "13/02/2024", "")[0].month == 2
    assert times("01/02/24", "02/13/24", "NaT")[0].month == 1


@pytest.mark.parametrize(
    ("spelled", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2: .* could have the day or the month first"),
        (["13/01/2024", "01/13/2024"], "has the month first, but"),
        (["24/02/13", "24/03/01"], "could have the year first or last"),
        (["2024-01-01", "soon"], 'row 2: time "soon" is not a date'),
        (["2024-02-31"], "is not a date"),
        (["13:30"], "is not a date"),
        (["1 Feb 2024 13:30 IST"], "names its zone"),
    ],
)
def test_unclear_times_are_refused(spelled, message):
    with pytest.raises(InputError, match=message):
        times(*spelled)


def test_articles_to_predict_need_no_id_and_keep_their_places(folder):
    root = folder({"new.csv": "Title,text,time\nBig,news,whenever\n,,later\n,more,\n", "one.csv": "text\na, b; c\nd\n"})
    articles = read_articles(root / "new.csv")
    assert values(articles, "id", "title", "text") == [("0", "Big", "news"), ("1", None, ""), ("2", None, "more")]
    assert read_articles(root / "one.csv")["text"][:] == ["a, b; c", "d"]


def test_follows_alone_are_distinct_edges_without_loops(folder):
    root = folder({"follows.csv": "follower,followee\n1,2\n2,1\n1,2\n3,3\n"})
    assert load_follows(root).to_pydict() == {"follower": ["1", "2"], "followee": ["2", "1"]}


IDS = st.from_regex(r"[0-9]{1,25}|NA|null|[a-zé,;\"'|]{1,6}", fullmatch=True)
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r") | st.sampled_from('",;\t\n\\'), max_size=30)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(IDS, TEXTS.map(lambda text: f"<{text}"), min_size=1), st.sets(IDS), st.sampled_from(",;\t"))
def test_generated_tables_survive_writing_and_reading(folder, articles, users, separator):
    shares = [(article, user) for article in articles for user in sorted(users)]
    root = folder(
        {
            "articles.csv": as_csv([("id", "text"), *articles.items()], delimiter=separator),
            "shares.csv": as_csv([("article_id", "user_id"), *shares], delimiter=separator),
        }
    )
    corpus = Corpus.load(root)
    assert values(corpus.articles, "id", "text") == list(articles.items())
    assert values(corpus.shares, "article_id", "user_id") == shares
    corpus.save(root / "saved")
    assert Corpus.load(root / "saved").fingerprint == corpus.fingerprint
