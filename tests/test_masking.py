import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from audience_reg.graph import UNESClassifier
from audience_reg.masking import WORD_MASKS, mask, masking_steps, redact
from audience_reg.models import build_classifier, token_column
from audience_reg.models.tokenizer import clip_words

STORED = Path(__file__).parent / "unmasked"
PERSONAL = {
    "@": [
        "@Some_One",
        "@some.one@social.example",
        "@some-one.bsky.example",
        "＠someone",
        "@some\u200bone",
        "@张三",
        "@राम",
        "some.one+news@mail.example",
        "o'someone@mail.example",
        "4155550199@sms.example",
        "u/Some-One",
        "/user/someone",
        "did:plc:abc234someone",
    ],
    "http": [
        "https://social.example/someone?tab=1",
        "www.someone.example",
        "twitter.com/someone",
        "t.me/someone",
        "m.facebook.com/profile.php?id=12345",
        "vk.com/кто_то",
        "social.example/@someone",
        "someone.bsky.social",
        "someone.substack.com/p/post",
        "at://did:plc:abc234/app.bsky.feed.post/3k",
    ],
    "number": [
        "4155550199",
        "555-0199",
        "+1 (415) 555–0199",
        "+33 6 12 34 56 78",
        "415.555.0199",
        "030 / 123 456",
        "4111 1111 1111 1111",
        "2019-2020-1111-1111",
        "４１５\u00a0５５５\u00a0０１９９",
        "٠٥٠ ١٢٣ ٤٥٦٧",
    ],
}
ORDINARY = [
    "toy story (1995) costs $1,299.99, or 1,000,000 yen",
    "from 2019-2020, on 2020-01-15 and 15.01.2020 at 10:30",
    "the u.s./china talks, and/or 24/7 menu/prices",
    "cnn.com says 5 @ $3",
]


@pytest.mark.parametrize(("placeholder", "text"), [(key, text) for key, texts in PERSONAL.items() for text in texts])
def test_what_names_a_person_becomes_a_placeholder(placeholder, text):
    assert mask(f"Ask {text}, today").replace(" ", "") == f"ask{placeholder},today"


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_numbers_and_slashes_stay(text):
    assert mask(text) == text


def test_a_sentence_without_spaces_goes_on_after_a_handle_or_link():
    assert mask("你好@someone请看t.me/someone谢谢").replace(" ", "") == "你好@请看http谢谢"


def test_a_quote_keeps_its_case():
    assert redact("Ask @Ann at Twitter.com/Ann or 555-0199!") == "Ask [user] at [link] or [number]!"


def test_every_way_to_tokenize_masks_alike():
    rng = random.Random(0)
    parts = [*(text for texts in PERSONAL.values() for text in texts), *ORDINARY, *"0123456789" * 6, *" " * 40]
    parts += [*"()-./:@_\n²⑳月é", "word", "www.", "tel:"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(500)]
    in_a_tokenizer = normalizers.Sequence(masking_steps(WORD_MASKS))
    assert [mask(text) for text in texts] == [in_a_tokenizer.normalize_str(text) for text in texts]
    for name in ("ngrams", "cnn"):
        _, tokenizer = build_classifier(name, texts, ["a", "b"], max_length=8)
        assert token_column(tokenizer, texts).to_pylist() == tokenizer(texts, truncation=True)["input_ids"]


def test_a_text_is_never_clipped_inside_a_number():
    for count in range(1, 8):
        assert "415" not in mask(clip_words("do call tel:415 555 0199 or not at all", count))


@pytest.mark.parametrize("name", ["ngrams", "cnn", "han"])
def test_a_saved_tokenizer_masks_without_this_package(name, tmp_path):
    build_classifier(name, ["ask @ann or call 555-0100 at t.me/ann"], ["a", "b"])[1].save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for texts in PERSONAL.values():
        encoded = {tuple(tokenizer.encode(f"ask {text} or").ids) for text in texts}
        assert len(encoded) == 1
        assert tokenizer.token_to_id("<unk>") not in encoded.pop()


def test_a_unes_classifier_from_before_the_masks_predicts_as_it_did(tmp_path):
    expected = json.loads((STORED / "expected.json").read_text())
    UNESClassifier.from_pretrained(STORED / "unes").save_pretrained(tmp_path / "again")
    for folder in (STORED / "unes", tmp_path / "again"):
        found = UNESClassifier.from_pretrained(folder).predict_proba([[], []], texts=expected["texts"])
        np.testing.assert_allclose(found, expected["unes"], atol=1e-6)
