"""Labels: placeholders, the three tasks, and labels tables."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Sequence

from audience_reg.data import Corpus, audit, join_corpora
from audience_reg.errors import InputError

THREE = "id,text\na,one\nb,two\nc,three\n"


def labelled(column, values, **options):
    return Corpus.load({"id": range(len(values)), "text": range(len(values)), column: values}, **options)


def test_placeholders_are_no_class():
    corpus = labelled("label", ["x", "y", -100, -100.0, "Unlabeled", "unlabelled", "<NA>", "NA", "\\N", pd.NA])
    assert (corpus.label_names, corpus.labels().tolist()) == (["x", "y"], [0, 1] + [-1] * 8)
    assert labelled("label", ["EU", "NA"], classes=["NA"]).label_names == ["eu", "na"]
    assert labelled("label", [-1, 1]).label_names == ["-1", "1"]


@pytest.mark.parametrize("word", ["-1", "None", "unknown", "?", "-"])
def test_a_label_that_may_be_a_placeholder_is_refused_until_an_option_settles_it(word):
    with pytest.raises(InputError, match=r"row 3: .*--unlabelled=.*--classes="):
        labelled("label", [0, 1, word])
    assert labelled("label", [0, 1, word], unlabelled=[word]).labels().tolist() == [0, 1, -1]


def test_a_stored_corpus_opens_as_it_was_while_new_files_follow_the_rules(folder):
    root = folder({"corpus.json": {"format_version": 1}})
    labels, users = ["-100", "unknown", "real"], ["7", "7.0", "NULL"]
    pd.DataFrame({"id": list("abc"), "text": ["NULL", "y", "z"], "label": labels}).to_parquet(root / "articles.parquet")
    pd.DataFrame({"article_id": list("aaa"), "user_id": users}).to_parquet(root / "shares.parquet")
    (root / "shares.csv").write_text("article_id,user_id\nb,NULL\nb,7.0\n")
    corpus = Corpus.load(root)
    assert (corpus.articles["label"][:], corpus.shares["user_id"][:]) == (labels, [*users, "7"])
    assert corpus.texts()[0] == "NULL"


@pytest.mark.parametrize(
    "cells",
    [
        [["B", "a"], ["a"], [], None],
        ["b | a", "a", "[]", ""],
        ["['b', 'a']", '["a"]', "[]", "NA"],
        ["['b' 'a']", "a", "|", -100],
    ],
)
def test_several_labels_are_read_however_they_are_written(cells):
    corpus = labelled("labels", cells)
    assert (corpus.task, corpus.label_names) == ("multi_label", ["a", "b"])
    np.testing.assert_array_equal(corpus.labels(), [[1, 1], [1, 0], [0, 0], [np.nan, np.nan]])


def test_a_dataset_gives_several_labels_by_name_or_by_place():
    rows = Dataset.from_dict({"text": ["x", "y"], "labels": [[0, 2], [1]]})
    named = Corpus.load(rows.cast_column("labels", Sequence(ClassLabel(names=["hate", "none", "spam"]))))
    assert named.articles["labels"][:] == [["hate", "spam"], ["none"]]
    places = labelled("labels", [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0], [np.nan] * 3]).labels()
    np.testing.assert_array_equal(places, [[1, 0, 1], [0, 1, 0], [np.nan] * 3])


def test_a_sheet_of_targets_has_decimal_commas_and_a_total(folder):
    corpus = Corpus.load(folder({"articles.csv": "id;text;target\na;x;1,5\nb;y;2,250\nTotal;;3,75\n"}))
    assert (corpus.labels().tolist(), corpus.skipped) == ([1.5, 2.25], {"row of totals": 1})


def test_the_columns_settle_the_task():
    assert labelled("labels", ["a", "b"]).task == "single_label"
    assert (
        Corpus.load({"text": ["x", "y"], "label": ["for", "against"], "target": ["a topic"] * 2}).task == "single_label"
    )
    assert labelled("target", [0, 1], columns={"label": "target"}).label_names == ["0", "1"]
    np.testing.assert_array_equal(labelled("target", [-100, "1,5", "NA", 1e-3]).labels(), [-100, 1.5, np.nan, 1e-3])


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("target", [1, "high"], 'row 2: target "high" is not a plain number'),
        ("target", ["1,500"], "not a plain number"),
        ("target", ["1,5", "1.500"], "not a plain number"),
        ("label", ["spam", "spam", "spam\0"], "another spelling"),
        ("label", ["a", "a|b"], "looks like several labels"),
        ("labels", ["a", "a, b"], "looks like several labels"),
        ("label", np.arange(30) / 7, "--columns target=label"),
    ],
)
def test_labels_of_another_task_are_refused(column, values, message):
    with pytest.raises(InputError, match=message):
        labelled(column, values)


@pytest.mark.parametrize(("column", "values"), [("labels", [["a", "b"], [], None]), ("target", [0.1, -2, None])])
def test_each_task_is_saved_joined_and_counted(tmp_path, column, values):
    corpus = labelled(column, values)
    corpus.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "corpus.json").read_text())["format_version"] == 2
    assert Corpus.load(tmp_path / "saved").fingerprint == corpus.fingerprint
    joined = join_corpora([corpus, Corpus.load(["unlabelled"])])
    assert joined.articles[column][:] == [*values, None]
    report = audit(joined)
    assert (report["unlabelled"], report["labels"]) == (2, {"a": 1, "b": 1} if column == "labels" else {"target": 2})


def test_later_labels_replace_earlier_ones_and_strays_are_counted(folder):
    files = {
        "articles.csv": "id,text,label\na,one,x\nb,two,x\nc,three,\n",
        "labels-9.csv": "Article ID;Label\nb;y\nc;x\nd;x\n",
        "labels-10.jsonl": '{"id": "c", "label": "y"}\n{"id": "a", "label": null}\n',
    }
    corpus = Corpus.load(folder(files))
    assert corpus.articles["label"][:] == ["x", "y", "y"]
    assert corpus.skipped == {"label that a later file replaced": 2, "label that names no known article": 1}


def test_labels_are_found_beside_a_file_an_archive_and_a_joined_corpus(folder, tmp_path):
    root = folder({"in/articles.csv": THREE, "news.csv": THREE, "labels.csv": "id,label\na,x\nc,y\n"})
    archive = shutil.make_archive(root / "news", "gztar", root, "in")
    join_corpora([Corpus.load(root / "in"), Corpus.load(["more"])]).save(tmp_path / "joined")
    shutil.copy(root / "labels.csv", tmp_path / "joined")
    corpora = [Corpus.load(path) for path in (root / "news.csv", archive, tmp_path / "joined")]
    corpora += [Corpus.load(root / "in", labels=one) for one in (root / "labels.csv", pd.read_csv(root / "labels.csv"))]
    assert [corpus.articles["label"][:3] for corpus in corpora] == [["x", None, "y"]] * 5


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("id,label\na,x\nb,y\na,y\n", 'labels.csv, line 4: id "a" is also on line 2, with another label'),
        ("id,label\n1,x\n", "none of its ids names an article"),
        ("id,verdict\na,x\n", "--columns labels.label=NAME"),
        ("id,label,score,scores\na,x,0.9,{}\n", "a model's guesses"),
    ],
)
def test_a_labels_table_that_cannot_be_trusted_is_refused(folder, sheet, message):
    with pytest.raises(InputError, match=message):
        Corpus.load(folder({"articles.csv": THREE, "labels.csv": sheet}))
