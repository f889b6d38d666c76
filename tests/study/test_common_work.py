import numpy as np

from audience_reg import Corpus, Run
from audience_reg.data import Split, synthetic_corpus
from audience_reg.models import build_classifier
from audience_reg.study.fit import fit
from audience_reg.study.fit.common_work import CommonWork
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
    monkeypatch.setattr(terms.Terms, "__init__", lambda self, *args: counted.append(args[0]) or count(self, *args))
    common = CommonWork(corpus, FOLDS)
    for fold in FOLDS:
        fit(corpus, fold, Run(), common.for_fold(fold))
    assert counted == [corpus.text_column(np.setdiff1d(ROWS, LABELLED))]


def test_a_fold_gets_the_tokens_that_it_would_have_made():
    corpus = corpus_with("", [])
    common = CommonWork(corpus, FOLDS)
    assert len(common.texts) == len(ROWS) - len(LABELLED)
    _, tokenizer = build_classifier("ngrams", common.texts, corpus.label_names)
    for rows in (*(fold.train for fold in FOLDS), common.rows):
        texts = corpus.text_column(rows).to_pylist()
        assert common.tokens(tokenizer, rows).to_pylist() == tokenizer(texts)["input_ids"]


def test_a_word_that_only_labelled_articles_have_stays_in_the_vocabulary():
    assert CommonWork(corpus_with("", []), FOLDS).for_fold(FOLDS[0])
    assert not CommonWork(corpus_with("telltale", LABELLED), FOLDS).for_fold(FOLDS[0])
