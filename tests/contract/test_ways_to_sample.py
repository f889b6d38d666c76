"""Which articles `sample` chooses, and what their labels then stand for."""

import shutil

import numpy as np
import pandas as pd
import pytest

from audience_reg import Corpus, InputError, Run, predict, score, train
from audience_reg.study.sample import sample

TOPICS = 8


def invent(count, start=0, bad=0.1):
    """Each topic has its own words. A bad article mostly has a telling word, and a few others have one too."""
    rng = np.random.default_rng(start)
    topics = np.arange(count) % TOPICS
    is_bad = rng.permutation(count) < bad * count
    tells = rng.random(count) < np.where(is_bad, 0.8, 0.04)
    words = [[f"{chr(97 + topic) * 3}{n}" for n in rng.integers(12, size=8)] for topic in topics]
    texts = [" ".join(own + ["scam"] * int(told)) for own, told in zip(words, tells, strict=True)]
    truth = np.where(is_bad, "bad", "ok")
    return pd.DataFrame({"id": start + np.arange(count), "text": texts, "topic": topics, "truth": truth})


def save(folder, articles, name="articles.csv"):
    articles.drop(columns=["topic", "truth"]).to_csv(folder / name, index=False)


def drawn(folder, articles, name="sheet.csv", labels=None, **options):
    """Draws a sheet, fills it in if there are `labels`, and gives it with all that is known of its articles."""
    sample(folder, output=folder / name, **options)
    sheet = pd.read_csv(folder / name)
    found = articles.set_index("id").loc[sheet["id"]].reset_index()
    if labels:
        sheet.assign(label=found[labels]).to_csv(folder / name, index=False)
    return found.assign(chance=sheet["sample_chance"])


def figures(folder):
    return train(folder, Run("tfidf"), folder.with_name(f"{folder.name}-model"), test_size=0.5)


@pytest.mark.parametrize("typical", [False, True])
@pytest.mark.parametrize("shown_by", ["text", "audience", "encoder"])
def test_a_first_round_reaches_every_topic(tmp_path, shown_by, typical):
    articles = invent(240)
    options = {}
    if shown_by == "audience":
        articles["text"] = [" ".join(map(str, row)) for row in np.random.default_rng(0).integers(99, size=(240, 9))]
        shares = pd.DataFrame({"article_id": articles["id"], "user_id": articles["topic"]})
        shares.to_csv(tmp_path / "shares.csv", index=False)
    if shown_by == "encoder":
        articles["text"] = articles["id"].astype(str)

        class Encoder:
            def encode(self, texts):
                return np.eye(TOPICS)[[int(text) % TOPICS for text in texts]]

        options["text_encoder"] = Encoder()
    save(tmp_path, articles)
    sheet = drawn(tmp_path, articles, size=TOPICS, typical=typical, **options)
    assert sheet["topic"].nunique() >= TOPICS - (shown_by == "audience")  # a random draw has five or so
    assert sheet["chance"].tolist() == pytest.approx([1 if typical else TOPICS / 240] * TOPICS, rel=1e-4)


@pytest.mark.parametrize("typical", [False, True])
def test_a_later_round_goes_where_labels_are_missing(tmp_path, typical):
    articles = invent(400)
    is_labelled = (articles["topic"] < 4) & (articles["id"] < 120)
    save(tmp_path, articles.assign(label=(articles["id"] // 8 % 2).map({0: "a", 1: "b"}).where(is_labelled)))
    assert (drawn(tmp_path, articles, size=20, typical=typical)["topic"] >= 4).sum() >= 15


def test_new_articles_get_higher_chances_though_they_are_like_the_old(tmp_path):
    articles = invent(400, bad=0.5)
    save(tmp_path, articles[:200])
    drawn(tmp_path, articles, labels="truth", size=60)
    save(tmp_path, articles[200:], "articles-2.csv")
    sheet = drawn(tmp_path, articles, "second.csv", size=30)
    assert sheet.query("id >= 200")["chance"].mean() > 2 * sheet.query("id < 200")["chance"].mean()


@pytest.mark.parametrize("typical", [False, True])
@pytest.mark.parametrize("texts", [["a"], ["a", "b"], ["same"] * 50, [""] * 3 + ["x"]])
def test_any_number_of_articles_can_be_drawn_however_alike_they_are(tmp_path, texts, typical):
    corpus = Corpus.from_tables({"id": range(len(texts)), "text": texts})
    size = min(len(corpus.articles), 40)
    sample(corpus, size=size, output=tmp_path / "sheet.csv", typical=typical)
    assert pd.read_csv(tmp_path / "sheet.csv")["id"].nunique() == size


def test_typical_labels_measure_nothing_and_then_stand_for_themselves(tmp_path):
    articles = invent(200, bad=0.4)
    save(tmp_path, articles)
    typical = drawn(tmp_path, articles, labels="truth", size=30, typical=True)
    alone = figures(tmp_path)
    assert alone["test_macro_f1"] is None and "without --typical" in alone.summary

    second = drawn(tmp_path, articles, "second.csv", labels="truth", size=40)
    others = np.average(second["truth"] == "bad", weights=1 / second["chance"])
    expected = ((typical["truth"] == "bad").sum() + 170 * others) / 200
    together = train(tmp_path, Run("tfidf"), tmp_path.with_name("with-typical"), test_size=0.5)
    assert together["test_prevalence_bad"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def next_week(tmp_path_factory):
    """A corpus with a first round, a good and a poor classifier of it, newer articles, and a sheet for those two."""
    folder = tmp_path_factory.mktemp("weeks") / "corpus"
    folder.mkdir()
    old = invent(300)
    save(folder, old)
    first = drawn(folder, old, labels="truth", size=100)
    models = [folder.with_name("good"), folder.with_name("poor")]
    for model, labels in zip(models, [old["truth"], np.where(old["id"] < 30, "bad", "ok")], strict=True):
        train(old.assign(label=labels), Run("tfidf"), model)
    new = invent(400, start=1000, bad=0.2)
    save(folder, new, "articles-2.csv")
    second = drawn(folder, new, "second.csv", labels="truth", size=80, models=models, flag="bad", budget=0.1)
    return folder, models, new, first, second


def flags(model, articles):
    lines = predict(model, articles["text"].tolist(), flag="bad", budget=0.1)
    return pd.Series([line["flagged"] for line in lines], articles["id"])


def test_a_sheet_for_classifiers_is_of_unseen_articles_and_mostly_of_what_they_flag(next_week):
    _, models, new, _, sheet = next_week
    good, poor = (flags(model, new) for model in models)
    assert sheet["id"].isin(new["id"]).all()
    assert (good | poor)[sheet["id"]].mean() > 0.75 > 0.2 > (good | poor).mean()
    chances = sheet.groupby(np.maximum(2 * good, poor)[sheet["id"]].to_numpy())["chance"]
    assert chances.min()[2] > chances.max()[1] == chances.min()[1] > chances.max()[0]


def test_score_weighs_such_a_sheet_and_tells_the_classifiers_apart(next_week):
    folder, models, new, _, sheet = next_week
    scores = score(models[0], folder, against=models[1], flag="bad", budget=0.1)
    weighted = np.average(sheet["truth"] == "bad", weights=1 / sheet["chance"])
    assert scores["test_prevalence_bad"] == pytest.approx(weighted)
    assert scores["test_precision_low"] < (new["truth"] == "bad")[flags(models[0], new).to_numpy()].mean() + 1e-9
    assert scores["gain_precision_low"] > 0 and "Caution" not in scores.summary
    assert score(models[0], folder / "second.csv")["test_prevalence_bad"] == pytest.approx(weighted)


def test_in_the_figures_of_train_such_a_sheet_stands_for_the_unseen_articles_only(next_week, tmp_path):
    folder, _, _, first, second = next_week
    Corpus.load(folder).save(tmp_path / "saved")
    old = (first["truth"] == "bad").mean()
    new = np.average(second["truth"] == "bad", weights=1 / second["chance"])
    scores = figures(tmp_path / "saved")
    assert scores["test_prevalence_bad"] == pytest.approx((3 * old + 4 * new) / 7) and "Caution" not in scores.summary


def test_a_second_sheet_for_classifiers_adds_to_the_first_and_shows_if_that_is_lost(next_week, tmp_path):
    folder, models, new, _, second = next_week
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    third = drawn(tmp_path, new, "third.csv", labels="truth", size=40, models=models)
    by_second, by_third = (np.average(one["truth"] == "bad", weights=1 / one["chance"]) for one in (second, third))
    by_third = ((second["truth"] == "bad").sum() + 320 * by_third) / 400
    scores = score(models[0], tmp_path, against=models[1])
    assert scores["test_prevalence_bad"] == pytest.approx((by_second + by_third) / 2)
    for path in tmp_path.glob("second.*"):
        path.unlink()
    assert score(models[0], tmp_path, against=models[1])["test_prevalence_bad"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 321}, "only 320 unseen"),
        ({"typical": True}, "Leave out --typical"),
        ({"flag": "spam"}, 'no label "spam"'),
        ({"budget": 5}, "Give a share"),
        ({"models": [], "flag": "bad"}, "with --models"),
        ({"data": invent(300)}, "has seen every article"),
    ],
)
def test_a_draw_for_classifiers_that_cannot_be_made_writes_nothing(next_week, tmp_path, options, message):
    folder, models, *_ = next_week
    with pytest.raises(InputError, match=message):
        sample(**{"data": folder, "size": 5, "output": tmp_path / "sheet.csv", "models": models} | options)
    assert not list(tmp_path.iterdir())
