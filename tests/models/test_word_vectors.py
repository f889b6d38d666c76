import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from mock_hub import mock_hub
from safetensors.numpy import save

from audience_reg.errors import InputError
from audience_reg.models import build_classifier
from audience_reg.models.word_vectors import read_word_vectors

GLOVE = 'route 66 9 9 9\nthe 1 2 3\n" 4 5 6\n. . . 7 8 9\n1990 0.5 -1e-2 0\nnull 3 2 1\n\x85 0 0 0\n'.encode()
EXPECTED = {"the": [1, 2, 3], '"': [4, 5, 6], "1990": [0.5, -0.01, 0], "null": [3, 2, 1]}


def assert_vectors(found, expected):
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-6)


def static_layout(words, **tensors):
    vocabulary = json.dumps({"tokens": {word: row for row, word in enumerate(words)}})
    return {"vocab.json": vocabulary.encode(), "model.safetensors": save(tensors)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain [1].txt", GLOVE),
        ("word2vec.vec", b"7 3\n" + GLOVE.replace(b"\n", b" \n")),
        ("windows.txt", b"\xef\xbb\xbf7 3\r\n" + GLOVE.replace(b"\n", b"\r\n") + b"\r\n"),
        ("tabs.txt", GLOVE.replace(b" ", b"\t")),
        ("a.txt.gz", gzip.compress(GLOVE)),
        ("a.txt.bz2", bz2.compress(GLOVE)),
        ("a.txt.xz", lzma.compress(GLOVE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_to_save_a_text_file_gives_the_same_vectors(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_vectors(read_word_vectors(tmp_path / name, ["the", "route", "."], extra=10), EXPECTED)


def test_a_zip_file_must_hold_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("3d.txt", GLOVE)
    assert_vectors(read_word_vectors(tmp_path / "a.zip", ["the"], extra=10), EXPECTED)
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("50d.txt", GLOVE)
    with pytest.raises(InputError, match=r"3d\.txt, 50d\.txt"):
        read_word_vectors(tmp_path / "a.zip", ["the"])


@given(st.lists(st.text("abcé01", min_size=1, max_size=5), min_size=1, unique=True), st.integers(1, 6), st.booleans())
def test_what_gensim_writes_is_read_back(tmp_path_factory, words, size, header):
    theirs = KeyedVectors(size)
    theirs.add_vectors(words, np.random.default_rng(0).normal(size=(len(words), size)))
    path = tmp_path_factory.mktemp("vectors") / "vectors.txt"
    theirs.save_word2vec_format(str(path), write_header=header)
    assert_vectors(read_word_vectors(path, words), {word: theirs[word] for word in words})


def test_a_word_takes_its_capitalised_vector_only_if_it_has_none(tmp_path):
    (tmp_path / "a.txt").write_text("Paris 1 1\nUS 2 2\nus 3 3\nPARIS 4 4\n's 5 5\n")
    found = read_word_vectors(tmp_path / "a.txt", ["paris", "us", "'s"])
    assert_vectors(found, {"paris": [1, 1], "us": [3, 3], "'s": [5, 5]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no word vectors"),
        ("a.bin", b"1 2\nthe " + np.float32([0.3, 0.7]).tobytes(), "binary word2vec"),
        ("a.txt", GLOVE + b"cut 1", "line 8"),
        ("a.txt", b"9 3\n" + GLOVE, "says 9"),
        ("a.txt", b"a 1 2\nb 1 2\nthe x 2\n", "line 3"),
        ("a.txt", b"a 1 2\nb 1 2\nthe nan 2\n", "finite"),
        ("a.txt", b"der 1 2\n", "their language"),
        ("a.gz", gzip.compress(GLOVE)[:-12], "download it again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_word_vectors(tmp_path / name, ["the"])


def test_staticvectors_load_from_the_hub_and_a_wrong_name_is_explained(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files["someone/glove"] = static_layout(EXPECTED, vectors=np.float32(list(EXPECTED.values())))
        assert_vectors(read_word_vectors("someone/glove", ["the"], extra=10), EXPECTED)
        for source, message in [("someone/other", "staticvectors layout"), ("vectors/glove.txt", "no such file")]:
            with pytest.raises(InputError, match=message):
                read_word_vectors(source, ["the"])


def test_quantized_staticvectors_are_decoded(tmp_path):
    codewords = np.float32([[[1, 2], [3, 4]], [[5, 6], [7, 8]]])
    files = static_layout("ab", vectors=np.uint8([[0, 1], [1, 0]]), pq=np.array([2, 2]), codewords=codewords)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert_vectors(read_word_vectors(tmp_path, ["a", "b"]), {"a": [1, 2, 7, 8], "b": [3, 4, 5, 6]})


@pytest.mark.parametrize("name", ["cnn", "han"])
def test_a_model_starts_from_the_vectors_and_fills_its_vocabulary_with_their_words(tmp_path, name):
    (tmp_path / "a.txt").write_bytes(GLOVE)
    model, tokenizer = build_classifier(name, ["The null cat"], "ab", word_vectors=tmp_path / "a.txt", vocab_size=7)
    assert set(tokenizer.get_vocab()) == {"<pad>", "<unk>", "\n", "the", "null", "cat", '"'}
    for word in ("the", "null", '"'):
        assert model.get_input_embeddings().weight[tokenizer.vocab[word]].tolist() == EXPECTED[word]


def test_real_glove_agrees_with_gensim(real_data):
    path = real_data / "glove.6B.50d.top10k.txt.gz"
    theirs = KeyedVectors.load_word2vec_format(path, no_header=True)
    ours = read_word_vectors(path, ["the"], extra=10_000)
    assert len(ours) > 9_500
    assert_vectors({word: ours[word] for word in ('"', "n't", "u.s.")}, {w: theirs[w] for w in ('"', "n't", "u.s.")})
