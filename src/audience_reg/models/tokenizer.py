"""The tokenizers of our own models, made only of `tokenizers` parts, so that they load wherever transformers does.

The CNN and HAN read whole words and the ends of sentences. The n-gram model's rules are in `ngrams/tokens.py`.
"""

import re
from collections.abc import Iterable
from itertools import islice

from tokenizers import Regex, Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

from audience_reg.masking import UNSPACED_SCRIPTS, masking_steps, masks
from audience_reg.ngrams.tokens import PAD, UNKNOWN, backend_of, ngram_backend, numbered, split

BOUNDARY = "\n"
RESERVED_WORDS = (PAD, UNKNOWN, BOUNDARY)  # the first ids

# Scripts without spaces are read character by character, which needs no dictionary.
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{UNSPACED_SCRIPTS}]]"
_CLITIC = "'(?:s|re|ve|ll|d|m)"
_TOKEN = "|".join(
    [
        r"\d+(?:[.,:]\d+)+",
        r"(?:[a-z]\.){2,}",
        rf"[a-z]+(?=n't\b)|n't\b|(?<=[a-z.]){_CLITIC}\b",  # "do n't" and "it 's", as GloVe spells them
        rf"{_LETTER}+",
        r"<url>|<user>|<number>|\.{3}|\n",
        r"\S\p{M}*",
    ]
)
_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|jr|sr|sen|rep|gov|gen|lt|col|sgt|vs|jan|feb|aug|sept|oct|nov|dec|[a-z]"
_CLOSERS = r"[\"')\]»」』]*"
# \K keeps the punctuation, so that only the space after it is replaced.
_SENTENCE_END = "|".join(
    [
        rf"\.(?<!\b(?:{_ABBREVIATIONS})\.){_CLOSERS}\K\s+",
        rf"[!?؟۔।॥።]{_CLOSERS}\K\s+",
        rf"。(?>{_CLOSERS})\K\s*(?=\S)",
        rf"[!?](?>{_CLOSERS})\K(?=[「『{UNSPACED_SCRIPTS}])",
        r"[\n\r\u2028\u2029]\s*",
    ]
)
_BEFORE_A_WORD = re.compile(r"\s(?=[^\W\d_])")


def _word_backend(vocabulary: dict[str, int]) -> Tokenizer:
    steps = [
        *masking_steps(masks(link="<url>", user="<user>", number="<number>")),
        normalizers.Replace(Regex("[‘’]"), "'"),
        normalizers.Replace(Regex("[“”„]"), '"'),
        normalizers.Strip(),
        normalizers.Replace(Regex(_SENTENCE_END), BOUNDARY),
    ]
    return backend_of(models.WordLevel(vocabulary, unk_token=UNKNOWN), steps, _TOKEN, BOUNDARY)


def word_tokenizer(words: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    """A boundary token opens every text and stands between its sentences."""
    return _tokenizer(_word_backend(numbered([*RESERVED_WORDS, *words])), max_length)


def ngram_tokenizer(tokens: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    return _tokenizer(ngram_backend(tokens), max_length)


def _tokenizer(backend: Tokenizer, max_length: int) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # "<pad>" in an article is text
    )


def clip_words(text: str, count: int) -> str:
    """The start of `text` that covers `count` tokens, and is quicker to split. It never ends inside a phone number."""
    cut = next(islice(_BEFORE_A_WORD.finditer(text), count, None), None)
    return text[: cut.start()] if cut else text


def frequent_words(texts: Iterable[str], limit: int) -> list[str]:
    """The most frequent words of `texts`, as the tokenizer splits them; ties go by spelling."""
    backend = _word_backend({})
    trainer = trainers.WordLevelTrainer(vocab_size=limit + 1, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    ranks = backend.get_vocab()
    return sorted(ranks.keys() - set(RESERVED_WORDS), key=ranks.__getitem__)[:limit]


_SPELLER = _word_backend({})


def as_token(word: str) -> str | None:
    """The one token that a word becomes, or None if it becomes several."""
    if word.isascii() and word.isalpha():
        return word.lower()
    if re.fullmatch(_CLITIC, word):  # a token only when it follows a word
        return word
    tokens = split(_SPELLER, word)
    return tokens[0] if len(tokens) == 1 else None
