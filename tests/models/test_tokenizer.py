import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from audience_reg.errors import InputError
from audience_reg.models import build_classifier
from audience_reg.models.tokenizer import clip_words, frequent_words, word_tokenizer

# In the expected tokens, | stands for a sentence boundary.
CASES = {
    "Mr. Smith didn’t go. “Why?” It's 3.5 km!": "| mr . smith did n't go . | \" why ? \" | it 's 3.5 km !",
    "The U.S. army met J. Doe": "| the u.s. army met j . doe",
    "RT @Some_One: #Breaking https://t.co/Ab1. 😀😀": "| rt <user> : # breaking <url> . | 😀 😀",
    "Title\r\n\r\n  Body. \n More \n": "| title | body . | more",
    "Café NAÏVE Привет zero\u200bwidth ｗｉｄｅ": "| café naïve привет zerowidth wide",
    "你好。世界！「好。」对iPhone": "| 你 好 。 | 世 界 ! | 「 好 。 」 | 对 iphone",
    "ニュースです": "| ニ ュ ー ス で す",
    "ข่าวดี": "| ข่ า ว ดี",
    "यह सच है। नहीं": "| यह सच है । | नहीं",
    "<pad> <unk>": "| < pad > < unk >",
    " ": "|",
    "": "|",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    word_tokenizer(frequent_words(CASES, 1000), 50).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_a_saved_tokenizer_splits_words_and_sentences(tokenizer, text, expected):
    assert " ".join(tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)).replace("\n", "|") == expected


@given(st.text(max_size=80))
def test_any_text_gives_a_token_and_no_padding_however_its_accents_are_composed(tokenizer, text):
    ids = tokenizer(text, truncation=True).input_ids
    assert 1 <= len(ids) <= 50
    assert tokenizer.pad_token_id not in ids
    assert tokenizer(unicodedata.normalize("NFD", text), truncation=True).input_ids == ids


@given(st.text("ab.!你。 \n", max_size=60), st.integers(2, 12))
def test_clipping_words_first_changes_no_truncated_ids(tokenizer, text, count):
    whole, clipped = tokenizer([text, clip_words(text, count)], truncation=True, max_length=count).input_ids
    assert clipped == whole


def test_the_vocabulary_keeps_the_most_frequent_words_and_no_handle():
    model, tokenizer = build_classifier("cnn", ["b b b @me @me @me @me. A a", "rare\nc\nc"], "ab", vocab_size=7)
    assert tokenizer.convert_ids_to_tokens(range(7)) == ["<pad>", "<unk>", "\n", "<user>", "b", "a", "c"]
    assert model.config.vocab_size == len(tokenizer) == 7
    assert tokenizer("rare").input_ids == [2, model.config.unk_token_id]


@pytest.mark.parametrize(
    ("name", "texts", "options", "message"),
    [
        ("lstm", ["a"], {}, '"cnn" or "han"'),
        ("cnn", ["", " "], {}, "no words"),
        ("cnn", ["a"], {"feature_map": 3}, 'Did you mean "feature_maps"'),
        ("han", ["a"], {"max_length": 0}, "2 or more"),
    ],
)
def test_bad_settings_are_refused(name, texts, options, message):
    with pytest.raises(InputError, match=message):
        build_classifier(name, texts, "ab", **options)
