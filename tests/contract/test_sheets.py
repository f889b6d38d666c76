"""The sheets of `sample`, as people edit, copy and lose them. `stored_sheets` has one of each form that was written."""

import csv
import io
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from audience_reg import Corpus, InputError, Run, train
from audience_reg.study.erase import erase
from audience_reg.study.sample import sample

STORED = Path(__file__).parent / "stored_sheets"
FORMS = ["without_pool", "with_pool", "record_v1"]
ARTICLES = pd.read_csv(STORED / "articles.csv")
TRUTH = ARTICLES.set_index("id")["truth"]


def stored(form):
    return pd.read_csv(STORED / form / "sheet.csv")


def corpus_folder(folder, form=None, files=None, articles=ARTICLES):
    """The stored articles with the stored sheet of one form, or with these files in that sheet's place."""
    if form:
        shutil.copytree(STORED / form, folder, ignore=files and shutil.ignore_patterns("*.csv"), dirs_exist_ok=True)
    for name, table in {"articles.csv": articles.drop(columns="truth"), **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(folder / name, index=False)
    return folder


def figures(data):
    with tempfile.TemporaryDirectory() as folder:
        return train(data, Run("tfidf"), Path(folder) / "model", test_size=0.5)


def labels_of(corpus):
    return pd.Series(corpus.articles["label"][:], corpus.articles["id"][:]).dropna()


@cache
def intact(form):
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus.load(corpus_folder(Path(folder), form))
        return corpus.articles[:], figures(corpus)


def fill(path, truth=TRUTH, rows=None):
    sheet = pd.read_csv(path)
    sheet = sheet.assign(label=sheet["id"].map(truth)[:rows])
    sheet.to_csv(path, index=False)
    return sheet


@pytest.mark.parametrize("form", FORMS)
def test_every_stored_sheet_gives_its_labels_and_measures(form):
    articles, scores = intact(form)
    drawn = pd.DataFrame(articles).set_index("id").loc[stored(form)["id"]]
    for column in ("label", "sample_round", "sample_chance"):
        assert drawn[column].tolist() == stored(form)[column].tolist()
    assert scores["test_prevalence_bad"] == pytest.approx((TRUTH == "bad").mean(), abs=0.02)
    assert "Caution" not in scores.summary


def sort_all(sheet, rng):
    return {"sheet.csv": sheet.sort_values(rng.choice(["label", "text", "sample_chance"]))}


def sort_some(sheet, rng):
    columns = list(sheet.columns[rng.integers(2) : rng.integers(4, sheet.shape[1])])
    moved = sheet[columns].sort_values(rng.choice(["label", "text"]), ignore_index=True)
    return {"sheet.csv": sheet.assign(**moved)}


def sort_labels(sheet, rng):
    columns = ["id", "label"] if "sample_row" not in sheet else ["label"]  # or else nothing would show it
    return {"sheet.csv": sheet.assign(**sheet[columns].sort_values("label", ignore_index=True))}


def filter_out(sheet, rng):
    return {"sheet.csv": sheet[(sheet["label"] == "bad") | (rng.random(len(sheet)) < 0.3)]}


def blank_some(sheet, rng):
    is_skipped = (sheet["label"] == rng.choice(["bad", "ok"])) & (rng.random(len(sheet)) < rng.uniform(0.3, 1))
    return {"sheet.csv": sheet.assign(label=sheet["label"].mask(is_skipped))}


def delete_some(sheet, rng):
    count = rng.integers(1, 4) if "sample_row" in sheet else 30  # the chances alone show only large losses
    return {"sheet.csv": sheet.drop(rng.choice(len(sheet) - 1, count, replace=False))}


def round_numbers(sheet, rng):
    return {"sheet.csv": sheet.round(int(rng.integers(4)))}


def duplicate(sheet, rng):
    return {"sheet.csv": pd.concat([sheet, sheet.sample(9, random_state=rng)]), "sheet (2).csv": sheet[:20]}


def split(sheet, rng):
    is_first = sheet["label"] == "bad" if rng.random() < 0.5 else rng.random(len(sheet)) < 0.5
    return {"ann.csv": sheet[is_first], "bob.csv": sheet[~is_first]}


HARMLESS = [sort_all, duplicate, split]
HARMFUL = [sort_some, sort_labels, filter_out, blank_some, delete_some, round_numbers]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("edit", HARMLESS + HARMFUL)
def test_an_edited_sheet_gives_the_intact_figures_or_none_or_is_refused(tmp_path, form, edit):
    rng = np.random.default_rng([FORMS.index(form), *edit.__name__.encode()])
    files = edit(stored(form), rng)
    if edit in HARMFUL:
        files = rng.choice(HARMLESS)(files["sheet.csv"], rng) if edit is not sort_labels else files
    try:
        corpus = Corpus.load(corpus_folder(tmp_path, form, files))
    except InputError as error:
        cause = "has been rounded" if edit is round_numbers else "only some columns are sorted"
        assert edit in (sort_some, sort_labels, round_numbers) and cause in str(error)
        return
    labels = labels_of(corpus)
    assert (labels == TRUTH[labels.index]).all()
    if corpus.articles[:] != intact(form)[0]:  # the figures are made from nothing else
        scores = figures(corpus)
        assert edit in (filter_out, blank_some, delete_some) and "lacks labels or rows" in scores.summary
        assert scores["test_prevalence_bad"] is None and scores["test_macro_f1"] is None


def test_the_record_restores_rounded_chances_and_a_sheet_without_it_still_measures(tmp_path):
    corpus_folder(tmp_path, "record_v1", {"sheet.csv": stored("record_v1").round(0)})
    assert Corpus.load(tmp_path).articles[:] == intact("record_v1")[0]
    alone = corpus_folder(tmp_path / "alone", files={"sheet.csv": stored("record_v1")})
    assert figures(alone)["test_prevalence_bad"] == pytest.approx(intact("record_v1")[1]["test_prevalence_bad"])


def test_the_record_of_another_draw_is_passed_over_and_a_later_format_is_refused(tmp_path):
    corpus_folder(tmp_path, "record_v1", {"sheet.csv": stored("with_pool")})
    assert Corpus.load(tmp_path).articles[:] == intact("with_pool")[0]
    record = tmp_path / "sheet.round-1.parquet"
    pd.read_parquet(record).assign(sample_format=2).to_parquet(record)
    with pytest.raises(InputError, match="format version 2"):
        Corpus.load(tmp_path)


def test_a_saved_corpus_keeps_what_the_record_says(tmp_path):
    Corpus.load(corpus_folder(tmp_path / "corpus", "record_v1")).save(tmp_path / "saved")
    articles = Corpus.load(tmp_path / "saved").articles[:]
    assert articles == intact("record_v1")[0] and articles["sample_last"].count(1) == 240


def test_an_erased_article_leaves_the_record_and_is_no_gap(tmp_path):
    theirs = stored("record_v1")["id"][5:10]
    articles = ARTICLES.assign(author=np.where(ARTICLES["id"].isin(theirs), "ann", "bob"))
    erase("ann", corpus_folder(tmp_path, "record_v1", articles=articles))
    assert not pd.read_parquet(tmp_path / "sheet.round-1.parquet")["sample_id"].isin("id:" + theirs).any()
    assert figures(tmp_path)["test_prevalence_bad"] == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("form", FORMS[1:])
def test_stopping_early_does_no_harm(tmp_path, form):
    sheet = stored(form)
    blank = corpus_folder(tmp_path / "blank", form, {"sheet.csv": sheet.assign(label=sheet["label"][:40])})
    assert figures(blank)["test_prevalence_bad"] == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("form", FORMS)
def test_a_skipped_row_widens_the_intervals_to_cover_either_label(tmp_path, form):
    sheet = stored(form)
    heaviest = sheet[:-1].query("label == 'bad'")["sample_chance"].idxmin()
    skipped = sheet.assign(label=sheet["label"].mask(sheet.index == heaviest))
    scores = figures(corpus_folder(tmp_path, form, {"sheet.csv": skipped}))
    whole = intact(form)[1]
    assert "intervals are widened" in scores.summary
    assert scores["test_prevalence_bad_low"] <= whole["test_prevalence_bad_low"]
    assert scores["test_prevalence_bad_high"] >= whole["test_prevalence_bad_high"] - 0.005


def test_rounds_are_mixed_by_their_sizes_whatever_was_found_and_wherever_new_articles_lie(tmp_path):
    is_old = ARTICLES.index % 3 > 0
    articles = ARTICLES.drop(columns="label")
    sheets = []
    for number, present in enumerate([articles[is_old], articles], start=1):
        corpus_folder(tmp_path, articles=present)
        assert f"Round {number}" in sample(tmp_path, size=50, output=tmp_path / f"{number}.csv")
        sheets.append(fill(tmp_path / f"{number}.csv"))
    second = sheets[1]
    assert (second["label"] == "bad").mean() > 0.25

    # The old articles by both rounds, of which the first counts half, and the new ones by the second alone.
    weights = 250 / second["sample_chance"] / (1 / second["sample_chance"]).sum()
    weights *= np.where(second["id"].isin(articles["id"][is_old]), 2 / 3, 1)
    weights = np.r_[np.full(50, 4 / 3 + 2 / 3), weights]
    expected = np.average(pd.concat(sheets)["label"] == "bad", weights=weights)
    assert figures(tmp_path)["test_prevalence_bad"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def two_rounds(tmp_path_factory):
    folder = corpus_folder(tmp_path_factory.mktemp("rounds"), "record_v1")
    sample(folder, size=30, output=folder / "second.csv")
    fill(folder / "second.csv")
    return folder


@pytest.mark.parametrize("lost", [[], ["*.parquet"], ["sheet.*"]])
def test_labels_that_are_lost_after_a_later_round_reach_no_figure(tmp_path, two_rounds, lost):
    shutil.copytree(two_rounds, tmp_path, ignore=shutil.ignore_patterns(*lost), dirs_exist_ok=True)
    if (tmp_path / "sheet.csv").exists():
        stored("record_v1").query("label == 'ok'").to_csv(tmp_path / "sheet.csv", index=False)
    assert figures(tmp_path)["test_prevalence_bad"] is None


def test_a_skipped_row_that_a_later_round_labels_closes_the_gap(tmp_path):
    sheet = stored("record_v1")
    corpus_folder(tmp_path, "record_v1", {"sheet.csv": sheet.assign(label=sheet["label"].mask(sheet.index == 1))})
    sample(tmp_path, size=100, output=tmp_path / "second.csv")
    assert sheet["id"][1] in fill(tmp_path / "second.csv")["id"].tolist()
    assert Corpus.load(tmp_path).articles["sample_round"][:].count(1) == 60
    assert "Caution" not in figures(tmp_path).summary


def test_sheets_that_several_people_filled_in_are_votes_and_a_labels_table_corrects_them(tmp_path):
    sheet = stored("record_v1")
    careless = sheet.assign(label=sheet["label"].mask(sheet.index < 9, "bad"))
    files = {"reviewer_1.csv": sheet, "reviewer_2.csv": sheet, "reviewer_3.csv": careless}
    assert Corpus.load(corpus_folder(tmp_path, "record_v1", files)).articles[:] == intact("record_v1")[0]
    careless[:1].to_csv(tmp_path / "labels.csv", index=False)
    assert labels_of(Corpus.load(tmp_path))[sheet["id"][0]] == "bad" != sheet["label"][0]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("done/sheet.csv", "put it in the corpus's own folder"),
        ("Copy of sheet-1.csv", 'a name without a word such as "copy"'),
        ("sheet.ods", "save it as CSV"),
    ],
)
def test_a_sheet_that_is_not_read_is_named_with_advice_that_works(tmp_path, caplog, name, advice):
    assert len(labels_of(Corpus.load(corpus_folder(tmp_path, files={name: stored("with_pool")})))) == 60
    [warning] = caplog.messages
    assert f"{name} is not read" in warning and advice in warning
    (tmp_path / name).rename(tmp_path / "sheet.csv")
    assert Corpus.load(tmp_path).articles[:] == intact("with_pool")[0]


def test_a_sheet_saved_as_unicode_text_is_read(tmp_path):
    stored("with_pool").to_csv(tmp_path / "sheet.txt", sep="\t", encoding="utf-16", index=False)
    assert Corpus.load(corpus_folder(tmp_path)).articles[:] == intact("with_pool")[0]


def test_labels_in_a_column_of_their_own_are_named_with_advice_that_works(tmp_path, caplog):
    sheet = stored("record_v1")
    corpus_folder(tmp_path, "record_v1", {"sheet.csv": sheet.assign(label=None, label_ann=sheet["label"])})
    Corpus.load(tmp_path)
    assert '--columns "labels.label=label_ann"' in caplog.text
    assert Corpus.load(tmp_path, {"labels.label": "label_ann"}).articles[:] == intact("record_v1")[0]


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_empty_target_column_gives_a_sheet_of_targets(tmp_path, is_saved):
    folder = corpus_folder(tmp_path / "corpus", articles=ARTICLES.drop(columns="label").assign(target=None))
    if is_saved:
        Corpus.load(folder).save(tmp_path / "saved")
        folder = tmp_path / "saved"
    sample(folder, size=2, output=folder / "sheet.csv")
    sheet = pd.read_csv(folder / "sheet.csv")
    assert "target" in sheet and "label" not in sheet
    for column in ("target", "label"):  # earlier releases wrote the second
        sheet.assign(target=["0,5", "1,5"]).rename(columns={"target": column}).to_csv(folder / "sheet.csv", index=False)
        assert sorted(filter(None, Corpus.load(folder).articles["target"])) == [0.5, 1.5]


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_empty_labels_column_gives_a_sheet_that_takes_several_labels(tmp_path, is_saved):
    folder = corpus_folder(tmp_path / "corpus", articles=ARTICLES.drop(columns="label").assign(labels=None))
    if is_saved:
        Corpus.load(folder).save(tmp_path / "saved")
        folder = tmp_path / "saved"
    assert "column `labels`" in sample(folder, size=2, output=folder / "sheet.csv")
    sheet = pd.read_csv(folder / "sheet.csv")
    assert "labels" in sheet and "label" not in sheet
    for column in ("labels", "label"):  # earlier releases wrote the second
        sheet.assign(labels=["a|b", "c"]).rename(columns={"labels": column}).to_csv(folder / "sheet.csv", index=False)
        assert Corpus.load(folder).label_names == ["a", "b", "c"]


@pytest.mark.parametrize("separator", ",;\t|")
def test_text_stays_text_whichever_separator_splits_it(tmp_path, separator):
    texts = ["hello;=1+1;bye", "a\t+1", "a|@b", "a,=1", 'a;"=1', "one\n-2", " =1", "plain \x1b[31m"]
    ids = ["=1+1", "007", "a;=1", *"bcdef"]
    pd.DataFrame({"id": ids, "text": texts}).to_csv(tmp_path / "articles.csv", index=False)
    sample(tmp_path, size=len(ids), output=tmp_path / "sheet.csv")
    written = (tmp_path / "sheet.csv").read_text(encoding="utf-8-sig")
    cells = [cell for row in csv.reader(io.StringIO(written), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if re.match(r'[\s"]*[=+\-@]', cell) or "\x1b" in cell]
    pd.read_csv(tmp_path / "sheet.csv").assign(label="x").to_csv(tmp_path / "sheet.csv", index=False)
    assert labels_of(Corpus.load(tmp_path)).index.tolist() == ids


@pytest.mark.parametrize("words", [("Y", "N"), ("TRUE", "FALSE")])
def test_a_sheet_with_other_words_for_the_classes_is_refused(tmp_path, words):
    articles = pd.DataFrame({"id": range(20), "text": "words", "label": ["yes", "no", None, None] * 5})
    articles.to_csv(tmp_path / "articles.csv", index=False)
    sample(tmp_path, size=4, output=tmp_path / "sheet.csv")
    pd.read_csv(tmp_path / "sheet.csv").assign(label=words * 2).to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(InputError, match="Spell them alike"):
        Corpus.load(tmp_path)


def test_sample_never_replaces_a_sheet_nor_draws_more_than_there_is(tmp_path):
    corpus_folder(tmp_path, "with_pool")
    with pytest.raises(InputError, match="may hold labels"):
        sample(tmp_path, size=2, output=tmp_path / "sheet.csv")
    with pytest.raises(InputError, match="only 180 unlabelled"):
        sample(tmp_path, size=181, output=tmp_path / "more.csv")
