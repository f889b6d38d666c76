"""The sheets that `sample` writes, once they are filled in and dropped into a corpus folder."""

import io

import pandas as pd
import pytest
from platform_records import POST, at, commit, lines

from audience_reg.data import Corpus
from audience_reg.errors import InputError

LONG = "1034180558460720370"
ARTICLES = f"id,text\n007,one\n{LONG},two\nc,three\nd,four\n"
HEADER = "id,label,title,text,sample_round,sample_chance,sample_id\n"
FIRST = HEADER + f'7,x,,one,1,"0,5",id:007\n1.03E+18,,,two,1,0.5,id:{LONG}\nc,,,three,1,0.5,id:c\n'
SECOND = HEADER + f"7,,,one,2,0.1,id:007\n1.03E+18,y,,two,2,2.5E-01,id:{LONG}\nc,NA,,three,2,1,id:c\n"


def draws(corpus):
    return [(row["label"], row["sample_round"], row["sample_chance"]) for row in corpus.articles]


def test_rounds_under_any_name_give_labels_and_chances_that_survive_saving(folder, tmp_path, caplog):
    workbook = io.BytesIO()
    pd.read_csv(io.StringIO(SECOND), dtype=str).to_excel(workbook, index=False)
    root = folder({"articles.csv": ARTICLES, "to label.csv": FIRST, "articles round 2.xlsx": workbook.getvalue()})
    corpus = Corpus.load(root)
    assert draws(corpus) == [("x", 1, 0.5), ("y", 2, 0.25), (None, 2, 1.0), (None, None, None)]
    assert not caplog.text
    assert Corpus.load(root / "articles.csv").fingerprint == corpus.fingerprint
    corpus.save(tmp_path / "saved")
    assert Corpus.load(tmp_path / "saved").fingerprint == corpus.fingerprint
    (root / "labels.csv").write_text("id,label\n007,y\n")
    assert draws(Corpus.load(root))[0] == ("y", 1, 0.5)
    assert draws(Corpus.load(corpus, labels=root / "labels.csv"))[0] == ("y", 1, 0.5)


def test_a_sheet_serves_a_dump_and_articles_without_ids(folder):
    capture = lines(commit(0, "ann", POST, "a", text="Kites"))
    root = folder({"capture.jsonl": capture, "sheet.csv": HEADER + f"a,x,,Kites,1,1,id:{at('ann', 'a')}\n"})
    assert draws(Corpus.load(root)) == [("x", 1, 1.0)]
    root = folder({"articles.csv": "text\none\ntwo\n", "sheet.csv": HEADER + "1,x,,two,1,0.5,id:1\n"})
    assert draws(Corpus.load(root)) == [(None, None, None), ("x", 1, 0.5)]


def test_a_spare_copy_is_named_and_not_read(folder, caplog):
    corpus = Corpus.load(folder({"articles.csv": ARTICLES, "sheet_old.csv": FIRST}))
    assert "sample_chance" not in corpus.articles.column_names
    assert "sheet_old.csv is not read" in caplog.text


@pytest.mark.parametrize(
    ("cells", "message"), [("1,0", 'sample_chance "0"'), ("1,50%", '"50%"'), ("1.5,1", "sample_round")]
)
def test_a_changed_chance_or_round_is_refused(folder, cells, message):
    with pytest.raises(InputError, match=f"sheet.csv, line 2: .*{message}"):
        Corpus.load(folder({"articles.csv": ARTICLES, "sheet.csv": HEADER + f"c,x,,three,{cells},id:c\n"}))


@pytest.mark.parametrize("pool", ["2000", "2000.0", "2,000", "2.000", "2\u00a0000"])
def test_the_size_of_the_pool_is_read_however_its_thousands_are_grouped(folder, pool):
    sheet = f'label,sample_round,sample_chance,sample_pool,sample_id\nspam,1,0.5,"{pool}",id:a\n'
    corpus = Corpus.load(folder({"articles.csv": "id,text\na,words\n", "sheet.csv": sheet}))
    assert corpus.articles[0]["sample_pool"] == 2000
