"""Labels as labelling tools save them, and several votes for an article."""

import json
import random
from collections import Counter

import pandas as pd
import pytest
from platform_records import POST, at, commit, iso, lines

from audience_reg.data import Corpus, read_articles
from audience_reg.errors import InputError


def labels_of(corpus):
    column = {"single_label": "label", "multi_label": "labels", "regression": "target"}[corpus.task]
    return corpus.articles[column][:]


def rows(column, cells, **more):
    columns = {column: cells} | more
    return [{"id": i, "text": f"text {i}"} | {name: columns[name][i] for name in columns} for i in range(len(cells))]


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def load(request, folder):
    """Load rows as JSON Lines, or after pandas has read them and saved them again."""

    def load(records, columns=None, **options):
        frame = pd.DataFrame(records)
        writers = {
            "jsonl": lambda: lines(*records),
            "csv": lambda: frame.to_csv(index=False),
            "parquet": frame.to_parquet,
        }
        return Corpus.load(folder({f"articles.{request.param}": writers[request.param]()}), columns, **options)

    return load


def test_an_empty_list_beside_single_names_is_unclear_until_an_option_settles_it(load):
    records = rows("label", [["Scam"], ["news"], []])
    with pytest.raises(InputError, match=r'(line|row) [34]: .*--unlabelled "\[\]".*--classes "\[\]"'):
        load(records)
    assert labels_of(load(records, unlabelled=["[]"])) == ["scam", "news", None]
    assert labels_of(load(records, classes=["[]"])) == [["scam"], ["news"], []]


def test_lists_of_one_name_are_one_label_and_a_backlog_is_unclear_with_several_too():
    assert labels_of(Corpus.load(rows("label", [["a"], ["b"]]))) == ["a", "b"]
    assert labels_of(Corpus.load(rows("label", [["a", "b"], ["b"], []]))) == [["a", "b"], ["b"], []]
    backlog = rows("label", [["a", "b"], [], []])
    with pytest.raises(InputError, match="nobody has seen"):
        Corpus.load(backlog)
    assert labels_of(Corpus.load(backlog, unlabelled="[]")) == [["a", "b"], None, None]
    assert labels_of(Corpus.load(backlog, {"labels": "label"})) == [["a", "b"], [], []]


def test_a_hash_sign_separates_only_names_that_also_stand_alone():
    assert labels_of(Corpus.load(rows("label", ["b#a", "a", "c#", None]))) == [["a", "b"], ["a"], ["c#"], None]
    for kept in (["food#price", "food#taste"], ["#a", "a"], ["[Serious]", "joke"]):
        assert labels_of(Corpus.load(rows("label", kept))) == [name.lower() for name in kept]
    assert labels_of(Corpus.load(rows("label", ["a#b", "a"]), classes=["a#b"])) == ["a#b", "a"]


def test_choices_in_a_cell_are_several_labels():
    cells = ["spam", json.dumps({"choices": ["spam", "Abuse"]}), json.dumps([{"taxonomy": [["harm", "scam"]]}])]
    assert labels_of(Corpus.load(rows("label", cells))) == [["spam"], ["abuse", "spam"], ["harm/scam"]]


def annotation(*choices, question="verdict", cancelled=False):
    result = [{"from_name": question, "type": "choices", "value": {"choices": list(choices)}}]
    return {"id": 9, "was_cancelled": cancelled, "result": result}


def tasks(*annotations):
    data = ({"id": f"a{i}", "text": f"text {i}", "label": "guess"} for i in range(len(annotations)))
    return [{"id": i, "data": own, "annotations": annotations[i]} for i, own in enumerate(data)]


def test_label_studios_tasks_give_their_own_ids_and_the_majority_of_their_annotations(folder):
    x, y = annotation("x"), annotation("y")
    export = tasks([x], [x, y, y], [x, y], [annotation("x", cancelled=True)], [])
    corpus = Corpus.load(folder({"articles.json": export}))
    assert corpus.articles["id"][:] == ["a0", "a1", "a2", "a3", "a4"]
    assert labels_of(corpus) == ["x", "y", None, None, None]
    beside = Corpus.load(folder({"articles.csv": "id,text\na1,one\n1,other\n", "labels.json": export}))
    assert labels_of(beside) == ["y", None]
    first = {"label": "annotations.0.result.0.value.choices"}
    assert labels_of(Corpus.load(folder({"articles.json": export[:3]}), first)) == ["x", "x", "x"]
    with pytest.raises(InputError, match=r"several questions \(topic, verdict\)"):
        Corpus.load(folder({"articles.json": tasks([x], [annotation("z", question="topic")])}))


def test_a_yes_or_no_for_each_label(load):
    def cats(*marks):
        return rows("cats", [{"SPAM": spam, "ABUSE": abuse} for spam, abuse in marks])

    assert labels_of(load(cats((1.0, 0.0), (0.0, 0.0), (1.0, 1.0)))) == [["spam"], [], ["abuse", "spam"]]
    assert labels_of(load(cats((True, False), (False, True)))) == ["spam", "abuse"]
    with pytest.raises(InputError, match=r'has the value "0\.5"'):
        load(cats((0.5, 0.5)))


@pytest.mark.parametrize(
    "cell", [{"name": "spam", "score": 0.9}, [[0, 4, "PER"]], [{"start": 0}, {"start": 1}], '{"choi']
)
def test_a_record_is_never_a_class(cell):
    with pytest.raises(InputError, match=r"row 2: the label .*record"):
        Corpus.load(rows("label", ["spam", cell]))


def test_one_column_for_each_label(folder, caplog):
    def load(marks, **options):
        table = "id,text,Spam,abuse\n" + "".join(f"{i},t{i},{row}\n" for i, row in enumerate(marks))
        return labels_of(Corpus.load(folder({"articles.csv": table}), options.pop("columns", several), **options))

    several = {"labels": "spam, abuse"}
    assert load(["1,0", "0,0", "TRUE,yes", ",", "1,"]) == [["spam"], [], ["abuse", "spam"], None, None]
    assert "1 rows, such as line 6, leave some of the labels blank" in caplog.text
    assert load(["1,0", "0,1"]) == [["spam"], ["abuse"]]
    assert load(["1,0", "0,1"], columns={"label": "spam,abuse"}) == ["spam", "abuse"]
    assert load(["x,", "x,x", ","], unlabelled=["[]"]) == [["spam"], ["abuse", "spam"], None]
    for marks, columns, message in (
        (["x,", "x,x", ","], several, "line 4: .*nobody has seen"),
        (["1,maybe"], several, 'line 2: .*"abuse" has the value "maybe"'),
        (["1,0"], {"labels": "spam,abuze"}, 'no column "abuze"'),
    ):
        with pytest.raises(InputError, match=message):
            load(marks, columns=columns)


def test_only_accepted_labels_count(load):
    records = rows("label", ["SCAM", "SCAM", "NEWS", "NEWS"], answer=["accept", "reject", "accept", "ignore"])
    corpus = load(records)
    assert labels_of(corpus) == ["scam", None, "news", None]
    assert corpus.skipped == {"row that rejects, withdraws or skips a label": 2}
    assert labels_of(load(records, {"label": "answer"})) == ["accept", "reject", "accept", None]


def test_a_mistyped_verdict_is_refused():
    with pytest.raises(InputError, match='row 3: "answer" is "rejekt"'):
        Corpus.load(rows("label", ["a", "b", "b"], answer=["accept", "reject", "rejekt"]))


def test_columns_that_only_share_a_tools_name_change_nothing():
    records = rows("label", ["a", "b"], answer=["reject", "Paris"], neg=[True, False])
    assert labels_of(Corpus.load(records)) == ["a", "b"]
    assert labels_of(Corpus.load(rows("annotations", [[{"start": 0}]], cats=[3]))) == [None]


def test_prodigys_choices_without_ids(folder):
    def task(text, chosen, answer="accept"):
        options = [{"id": name, "text": name} for name in "AB"]
        return {"text": text, "options": options, "accept": [chosen], "answer": answer, "_input_hash": len(text)}

    export = lines(task("x", "A"), task("x", "B"), task("x", "B"), task("yy", "A", "reject"), task("zzz", "A"))
    corpus = Corpus.load(folder({"articles.jsonl": export}))
    assert (corpus.texts(), labels_of(corpus)) == (["x", "yy", "zzz"], ["b", None, "a"])


def test_rejections_outvote_an_acceptance_and_undo_the_articles_own_label(folder):
    sheet = "id,label,answer,annotator\na,x,accept,1\na,x,reject,2\na,x,reject,3\nb,x,reject,1\nc,y,reject,1\n"
    root = folder({"articles.csv": "id,text,label\na,one,\nb,two,x\nc,three,x\n", "labels.csv": sheet})
    assert labels_of(Corpus.load(root)) == [None, None, "x"]


def test_a_labellers_last_word_holds_whichever_file_it_is_in(folder):
    def label(second, post, value, **more):
        return {"src": "did:plc:mod", "uri": at("ann", post), "val": value, "cts": iso(second)} | more

    def load(*more):
        files = {
            "capture.jsonl": lines(*(commit(0, "ann", POST, post, text=post) for post in "abcd")),
            "labels-1.jsonl": lines(label(2, "a", "scam", neg=True), *(label(1, post, "scam") for post in "abcd")),
            "labels-2.json": {"labels": [label(3, "a", "fine"), *(label(2, post, "scam", neg=True) for post in "bc")]},
            "labels-3.jsonl": lines(label(3, "c", "scam"), *more),
        }
        corpus = Corpus.load(folder(files))
        return dict(zip(corpus.texts(), labels_of(corpus), strict=True))

    assert load() == {"a": "fine", "b": None, "c": "scam", "d": "scam"}
    assert load(label(4, "d", "rude"))["d"] == ["rude", "scam"]


@pytest.mark.parametrize("seed", range(4))
def test_random_votes_equal_a_count_by_hand(folder, seed):
    rng = random.Random(seed)
    votes = [(f"a{i}", voter, rng.choice(["x", "y", "z", ""])) for i in range(40) for voter in range(rng.randint(1, 5))]
    rng.shuffle(votes)
    expected = {}
    for id_ in {vote[0] for vote in votes}:
        counts = Counter(label for other, _, label in votes if other == id_ and label)
        leaders = [label for label, count in counts.items() if count == max(counts.values())]
        expected[id_] = leaders[0] if len(leaders) == 1 else None
    table = pd.DataFrame(votes, columns=["id", "annotator", "label"]).assign(text=lambda frame: frame["id"])
    table = table.drop(columns="annotator") if seed % 2 else table
    files = {"articles.csv": table.to_csv(index=False), "shares.csv": "article_id,user_id\na0,ann\n"}
    if seed >= 2:
        files |= {"labels.csv": files["articles.csv"], "articles.csv": table[["id", "text"]].to_csv(index=False)}
    corpus = Corpus.load(folder(files))
    assert sorted(zip(corpus.articles["id"], labels_of(corpus), strict=True)) == sorted(expected.items())
    assert corpus.shares["article_id"][:] == ["a0"]


def test_votes_go_label_by_label_and_targets_by_their_mean():
    def voted(column, cells, **more):
        return labels_of(Corpus.load({"id": [1] * len(cells), "text": ["t"] * len(cells), column: cells} | more))

    assert voted("labels", ["a|b", "a|c", "b"]) == [["a", "b"]]
    assert voted("labels", ["a|b", "a"]) == [None]
    assert voted("target", [1, 2, 6]) == [3.0]
    assert voted("label", ["a", "a", "b"], annotator=[1, 1, 2]) == [None]


def test_a_stored_corpus_keeps_what_earlier_rules_made_of_such_files(folder):
    def stored(version, **columns):
        articles = pd.DataFrame({"id": ["1", "1~2", "2"], "text": ["t", "t", "u"]} | columns).to_parquet()
        return folder({"articles.parquet": articles, "corpus.json": {"format_version": version}})

    classes = ['{"choices": ["a", "b"]}', "a#b", "a"]
    corpus = Corpus.load(stored(1, label=classes))
    assert (corpus.articles["id"][:], labels_of(corpus)) == (["1", "1~2", "2"], classes)
    backlog = stored(2, labels=[["a"], ["b"], []])
    assert labels_of(Corpus.load(backlog)) == [["a"], ["b"], []]
    assert labels_of(Corpus.load(backlog, unlabelled=["[]"])) == ["a", "b", None]


def test_no_fault_in_the_labels_is_in_the_way_of_predicting(folder):
    root = folder({"new.jsonl": lines(*rows("label", [["a"], [], {"odd": "record"}]))})
    assert len(read_articles(root / "new.jsonl")) == 3
