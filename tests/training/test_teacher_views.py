import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from audience_reg import linalg, parallel
from audience_reg.data import synthetic_corpus
from audience_reg.data.labels import hide
from audience_reg.features import CHARACTERS, TOKEN, WORDS
from audience_reg.storage import memo
from audience_reg.training.teacher import neighbours, parts, teach, terms, views
from audience_reg.training.teacher.views import CommonTexts, text_view


@pytest.fixture(autouse=True)
def no_remembered_views():
    memo.forget()
    yield
    memo.forget()


@pytest.mark.parametrize("seed", range(3))
def test_hashed_terms_give_the_products_of_scikit_learns_tfidf(seed, monkeypatch):
    monkeypatch.setattr(terms, "BLOCK_CHARACTERS", 200)
    rng, words = np.random.default_rng(seed), ["a", "It's", "Longer", "word!", "假新闻", "झूठी", "🙂", "x_1", "\n", "\t"]
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(12, size=40)]
    shared = {"token_pattern": TOKEN, "min_df": 2, "sublinear_tf": True}
    parts = [TfidfVectorizer(**shared | options).fit_transform(texts) for options in (WORDS, CHARACTERS)]
    theirs, ours = normalize(sparse.hstack(parts)), terms.Terms(pa.array(texts))[np.arange(40)]
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_users_words_give_the_products_of_scikit_learns_tfidf(seed, monkeypatch):
    monkeypatch.setattr(views, "WRITERS", 20)
    rng, words = np.random.default_rng(seed), ["a", "A", "It's", "word!", "假新闻", "झूठी", "🙂", "x_1", "\n"]
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(5, size=28)] + ["once", None]
    members = np.c_[rng.random((40, 28)) < 0.1, np.eye(40, 2)]
    split = TfidfVectorizer(token_pattern=TOKEN).build_analyzer()
    bags = [[word for user in np.flatnonzero(row) for word in set(split(texts[user] or ""))] for row in members]
    theirs = TfidfVectorizer(analyzer=list, min_df=2, sublinear_tf=True).fit_transform(bags)
    ours = views.user_text_view(sparse.csr_matrix(members, dtype=np.float32), pa.array(texts)).features
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=1e-5)


def test_components_span_what_a_full_svd_finds(monkeypatch):
    rng = np.random.default_rng(0)
    matrix = (rng.random((200, 4)) @ rng.random((4, 60)) + rng.normal(0, 0.01, (200, 60))).astype(np.float32)
    left, values, _ = np.linalg.svd(matrix)
    for entries in (10**6, 6000):
        monkeypatch.setattr(views, "SVD_ENTRIES", (entries, entries))
        found = views._projection(sparse.csr_matrix(matrix), np.full(60, 200), 4)(matrix)
        np.testing.assert_allclose(found @ found.T, left[:, :4] * values[:4] ** 2 @ left[:, :4].T, atol=0.01)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_neighbours_found_in_blocks_are_those_of_a_full_search(layout, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 350)
    features = np.random.default_rng(0).random((50, 8))
    products = features @ features.T * (1 - np.eye(50))
    expected = np.where(products >= np.sort(products)[:, [-4]], products**3, 0)
    graph = neighbours.find_neighbours(layout(features), 4).graph(power=3)
    np.testing.assert_allclose(graph.toarray(), (expected + expected.T) / (2 * expected.sum()), rtol=1e-5)


def test_a_large_search_drops_the_commonest_features_first(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_PRODUCTS", 20)
    monkeypatch.setattr(neighbours, "PRODUCTS_PER_ARTICLE", (1, 100))
    features = sparse.csr_matrix(np.c_[np.ones(6), np.repeat(np.eye(3), 2, axis=0)])
    assert neighbours.find_neighbours(features, 5).graph(power=1).tolil().rows.tolist() == [
        [1],
        [0],
        [3],
        [2],
        [5],
        [4],
    ]


def test_the_index_finds_the_neighbours_within_its_part(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_EXACT", 0)
    vectors = normalize(np.random.default_rng(0).normal(size=(600, 8)))
    vectors[:5] = 0
    graph = neighbours.find_neighbours(vectors, 20).graph(power=1)
    closest = np.argsort(-vectors @ vectors.T)[5:, 1:11]
    assert np.take_along_axis(graph.toarray()[5:] > 0, closest, 1).mean() > 0.45  # half lie in the other part
    assert not graph[:5].nnz and not graph.diagonal().any()


def test_the_large_path_teaches_too_and_alike_on_any_number_of_cores(monkeypatch):
    corpus = synthetic_corpus(300)
    labels = hide(corpus.labels(), np.arange(20, 300))
    exact = teach(corpus, np.arange(300), labels).judged
    memo.forget()
    results = []
    for module, name, value in [
        (neighbours, "MAX_EXACT", 0),
        (terms, "MAX_HELD_TERMS", 0),
        (terms, "BLOCK_CHARACTERS", 5000),
        (linalg, "BLOCK_PRODUCTS", 100_000),
    ]:
        monkeypatch.setattr(module, name, value)
    for cores in (1, 3):
        monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
        monkeypatch.setattr(parallel, "_cores", lambda: 3)
        results.append(teach(corpus, np.arange(300), labels).judged)
        memo.forget()
    np.testing.assert_array_equal(*results)
    of_exact, of_large = ((judged.argmax(1) == corpus.labels()).mean() for judged in (exact, results[0]))
    assert of_large > max(of_exact - 0.02, 0.9)


def test_views_are_remembered_by_content_up_to_a_limit(monkeypatch):
    texts = pa.array(["red apple", "red cherry", "blue sea", "blue sky"])
    first = text_view(texts[:3])
    assert text_view(texts[:3]) is first
    assert text_view(texts[1:]) is not first
    assert text_view(pa.array(["red app", "lered cherry", "blue sea"])) is not first
    monkeypatch.setattr(memo, "MAX_RESULTS", 1)
    text_view(texts)
    assert text_view(texts[:3]) is not first


def test_added_articles_get_the_neighbours_of_a_full_search(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 200)
    vectors = np.random.default_rng(0).standard_normal((60, 8)).astype(np.float32)
    extended = neighbours.find_neighbours(vectors[:50], 5).extended(vectors)
    products = vectors @ vectors.T
    np.fill_diagonal(products, 0)
    np.testing.assert_array_equal(extended.nearest, products.argsort(1)[:, -5:])


def view_with_common(texts, common):
    return text_view(texts, CommonTexts(common))


def test_a_view_from_common_texts_is_nearly_the_texts_own():
    texts = pa.array(synthetic_corpus(300).texts())
    own = text_view(texts)
    shared = view_with_common(texts, texts.filter(np.arange(300) % 30 > 0))
    assert shared is not own
    for first, second in [(own, shared), (own.svd_view, shared.svd_view)]:
        for rows in (slice(None), slice(0, None, 30)):
            links = [view.graph[rows].toarray().ravel() for view in (first, second)]
            assert np.corrcoef(*links)[0, 1] > 0.75
    products = [(view.features @ view.features.T).toarray().ravel() for view in (own, shared)]
    assert np.corrcoef(*products)[0, 1] > 0.99


def test_common_texts_are_not_used_by_a_teacher_that_lacks_one():
    texts = pa.array(synthetic_corpus(60).texts())
    own = text_view(texts[1:])
    assert view_with_common(texts[1:], texts[:50]) is own


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert parts.bytes_available() > 10**6
    (tmp_path / "memory.max").write_text("1000\n")
    assert parts.bytes_available() == 700
