import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from audience_reg.features import CHARACTERS, TOKEN, WORDS, Tfidf


@pytest.mark.parametrize(("text", "tokens"), [("यह खबर झूठी है", 4), ("假新闻", 3), ("It's fake!", 5)])
def test_words_of_every_script_are_counted_alike(text, tokens):
    assert Tfidf().fit_transform([text]).nnz == tokens


@pytest.mark.parametrize("options", [WORDS, CHARACTERS])
def test_the_weights_are_scikit_learns(options):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["a", "bb", "Cab", "!", "新"], size)) for size in range(30)]
    theirs = TfidfVectorizer(sublinear_tf=True, **{"token_pattern": TOKEN, **options}).fit(texts[:20])
    ours = Tfidf(**options)
    ours.fit_transform(texts[:20])
    restored = Tfidf(ours.terms, ours.idf, **options)
    np.testing.assert_allclose(restored.transform(texts).toarray(), theirs.transform(texts).toarray())
