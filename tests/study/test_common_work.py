import numpy as np
import pyarrow as pa

from audience_reg import Corpus, Run
from audience_reg.data import Split, synthetic_corpus
from audience_reg.models import build_classifier
from audience_reg.study.fit import fit
from audience_reg.study.fit.common_work import CommonWork
from audience_reg.study.fit.texts import Texts, token_table
from audience_reg.training.teacher import terms

ROWS = np.arange(420)
LABELLED = ROWS[::21]
FOLDS = [Split(np.setdiff1d(ROWS, test), ROWS[:0], test, "fold") for test in np.split(LABELLED, 2)]


def corpus_with(word, rows):
    whole = synthetic_corpus(len(ROWS))
    texts = [f"{text} {word}" if row in rows else text for row, text in enumerate(whole.texts())]
    labels = [label if row in LABELLED else None for row, label in enumerate(whole.articles["label"])]
    articles = {"id": whole.articles["id"][:], "text": texts, "label": labels}
    return Corpus.from_tables(articles, whole.table("shares").select(["article_id", "user_id"]))


def test_folds_count_terms_once_and_in_no_test_article(monkeypatch):
    corpus = corpus_with("", [])
    counted = []
    count = terms.Terms.__init__
    monkeypatch.setattr(terms.Terms, "__init__", lambda self, texts: counted.append(texts) or count(self, texts))
    common = CommonWork(corpus, FOLDS)
    for fold in FOLDS:
        with common.shared_by(fold):
            fit(corpus, fold, Run(training={"max_steps": 1}))
    assert counted == [corpus.text_column(np.setdiff1d(ROWS, LABELLED))]


def test_a_fold_gets_the_tokens_that_it_would_have_made():
    corpus = corpus_with("", [])
    texts = Texts(corpus.text_column()).take(FOLDS[0].train)
    with CommonWork(corpus, FOLDS).shared_by(FOLDS[0]):
        assert len(texts.for_vocabulary()) == len(ROWS) - len(LABELLED)
        _, tokenizer = build_classifier("ngrams", texts.for_vocabulary().arrow(), corpus.label_names)
        table = token_table(tokenizer, texts)
    assert table["input_ids"].to_pylist() == tokenizer(list(texts))["input_ids"]
    assert table["length"].type == pa.int32()


def test_a_word_that_only_labelled_articles_have_stays_in_the_vocabulary():
    corpus = corpus_with("telltale", LABELLED)
    texts = Texts(corpus.text_column()).take(FOLDS[0].train)
    with CommonWork(corpus, FOLDS).shared_by(FOLDS[0]):
        assert texts.for_vocabulary() is texts
