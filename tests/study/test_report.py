import base64
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from study.invented_runs import pretend_to_train

from audience_reg.data import Corpus, synthetic_corpus
from audience_reg.study.compare import compare
from audience_reg.study.report.figures import Panel
from audience_reg.study.report.maps import article_maps

SCRIPT = "<script>alert(1)</script>"
LABELS = ["$5^$ off", "_<b>假新闻</b>", "شائعة\x01"]


class Page(HTMLParser):
    """The tags of a report, its text, and the text inside its figures."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self.drawn = set(), "", [], {}
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            image = ElementTree.fromstring(base64.b64decode(attributes["src"].split(",")[1]))
            self.drawn[attributes["alt"]] = " ".join(image.itertext())

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    plain = synthetic_corpus(150, n_classes=3)
    articles, shares, users = (plain.table(name).to_pandas() for name in ("articles", "shares", "users"))
    corpus = Corpus.from_tables(
        articles=articles.assign(
            text=SCRIPT + " " + articles.text,
            source=SCRIPT + articles.source,
            label=articles.label.map(dict(zip(plain.label_names, LABELS, strict=True))),
        ),
        shares=shares.assign(user_id="secret-id-" + shares.user_id, text="private comment"),
        users=users.assign(id="secret-id-" + users.id, description="private <img src=x> " + users.description),
    )
    with pytest.MonkeyPatch.context() as patch:
        pretend_to_train(patch)
        comparison = compare(
            corpus,
            "description",
            output_dir=tmp_path_factory.mktemp("report"),
            seeds=2,
            test_size=0.4,
            label_fraction=[0.2, 1],
            selection=["earliest", "latest"],
            training={"hub_token": "secret-token"},
        )
    return comparison, Page(comparison.output_dir / "report.html")


def test_the_report_loads_nothing_and_shows_markup_as_text(awkward):
    page = awkward[1]
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert SCRIPT in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert all(f'id="{link[1:]}"' in page.source for link in page.links if link.startswith("#"))


def test_it_has_the_figures_of_both_papers_with_labels_as_written(awkward):
    drawn = awkward[1].drawn
    assert {"Confidence", "Calibration", "base: robust PCA", "Random vectors", "AUC"} <= set(drawn)
    assert {"Users in the co-share graph", "The audiences of two articles", "Spread between audiences"} <= set(drawn)
    assert all(label.strip("\x01") in drawn["description: robust MDS"] for label in LABELS)


@pytest.mark.parametrize(("directions", "titles"), [(1, ["its one direction"]), (2, ["robust PCA"])])
def test_articles_are_mapped_in_no_more_directions_than_the_model_has(awkward, monkeypatch, directions, titles):
    comparison = awkward[0]
    run = comparison.stored(comparison.arms[0])[0]
    flat = run.vectors[:, :directions] @ np.random.default_rng(0).normal(size=(directions, 17)) + 1
    monkeypatch.setattr(comparison, "stored", lambda arm: [replace(run, vectors=flat.astype(np.float32))])
    panels = list(article_maps(comparison, comparison.arms[:1]))
    assert [panel.title.partition(": ")[2] for panel in panels] == titles
    if directions == 1:  # each class's histogram has an area of 1
        assert [
            np.diff(x)[0] * y.sum() for x, y in (line.get_data() for line in panels[0].axes.lines)
        ] == pytest.approx([1] * 3, rel=1e-4)


def test_it_says_what_limits_the_comparison(awkward):
    text = awkward[1].text
    assert "This comparison is too small to tell." in text
    assert "The user encoder collapsed in description, 20% of labels, earliest users (2 of 2 runs)" in text
    assert "shuffled, 20% of labels, earliest users (2 of 2" not in text


def test_users_appear_only_on_request(awkward, monkeypatch):
    monkeypatch.setattr(Panel, "uri", "data:image/svg+xml;base64," + base64.b64encode(b"<svg/>").decode())  # quicker
    comparison, page = awkward
    assert not re.search("secret-|private", page.text + " ".join(page.drawn.values()))
    asked = Page(comparison.write_report(show_user_text=True, map_articles=["a1", "a2"]))
    assert "private <img src=x>" in asked.text
    assert "private comment" in asked.text
    assert "secret-" not in asked.text


def test_a_few_erratic_seeds_are_pointed_out(tmp_path, monkeypatch):
    pretend_to_train(monkeypatch, lambda run: 0.9 if run.seed == 42 else 0.5)
    corpus = Corpus.from_tables(articles=synthetic_corpus(60).table("articles"))
    compare(corpus, [], output_dir=tmp_path, seeds=2, test_size=0.5)
    assert "even these intervals may be too narrow" in Page(tmp_path / "report.html").text


def test_a_corpus_of_a_few_articles_and_nothing_else_gets_a_report(tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    articles = {"id": list("abcdefgh"), "text": [f"text {i}" for i in range(8)], "label": ["x", "y"] * 4}
    comparison = compare(Corpus.from_tables(articles=articles), [], output_dir=tmp_path, seeds=1)
    assert "One seed shows nothing of the luck of training" in Page(tmp_path / "report.html").text
    figures = comparison.figures()
    assert set(figures) == {"differences", "training/prediction_loss", "confidence/all", "calibration"}
    assert figures["differences"].axes[0].get_xlabel().startswith("Points gained")

    compare(comparison.corpus, [], output_dir=tmp_path, seeds=2, report=False)
    assert not (tmp_path / "report.html").exists()
