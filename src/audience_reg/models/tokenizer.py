"""A word tokenizer made only of `tokenizers` parts, so that it loads wherever transformers does."""

import re
from collections.abc import Callable, Iterable
from itertools import islice

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from audience_reg.masking import UNSPACED_SCRIPTS, masking_steps, masks

PAD = "<pad>"
UNKNOWN = "<unk>"
BOUNDARY = "\n"
RESERVED = (PAD, UNKNOWN, BOUNDARY)

# Scripts without spaces are read character by character, which needs no dictionary.
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{UNSPACED_SCRIPTS}]]"
_TOKEN = "|".join(
    [
        r"\d+(?:[.,:]\d+)+",
        r"(?:[a-z]\.){2,}",
        r"[a-z]+(?=n't\b)|n't\b|(?<=[a-z.])'(?:s|re|ve|ll|d|m)\b",  # "do n't" and "it 's", as GloVe spells them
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


def _backend(vocabulary: dict[str, int]) -> Tokenizer:
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    backend.normalizer = normalizers.Sequence(
        [
            *masking_steps(masks(link="<url>", user="<user>", number="<number>")),
            normalizers.Replace(Regex("[‘’]"), "'"),
            normalizers.Replace(Regex("[“”„]"), '"'),
            normalizers.Strip(),
            normalizers.Replace(Regex(_SENTENCE_END), BOUNDARY),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_TOKEN), behavior="removed", invert=True)
    return backend


def clip_words(text: str, count: int) -> str:
    """The start of `text` that covers `count` tokens, and is quicker to split. It never ends inside a phone number."""
    cut = next(islice(_BEFORE_A_WORD.finditer(text), count, None), None)
    return text[: cut.start()] if cut else text


def frequent_words(texts: Iterable[str], limit: int) -> list[str]:
    """The most frequent words of `texts`, as the tokenizer splits them; ties go by spelling."""
    backend = _backend({})
    trainer = trainers.WordLevelTrainer(vocab_size=limit + 1, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    ranks = backend.get_vocab()
    return sorted(ranks.keys() - set(RESERVED), key=ranks.__getitem__)[:limit]


def token_speller() -> Callable[[str], str | None]:
    """A function that gives the one token a word becomes, or None if it becomes several."""
    backend = _backend({})
    normalize = backend.normalizer.normalize_str
    split = backend.pre_tokenizer.pre_tokenize_str

    def spell(word: str) -> str | None:
        if word.isascii() and word.isalpha():
            return word.lower()
        if word in ("'s", "'re", "'ve", "'ll", "'d", "'m"):  # tokens only when they follow a word
            return word
        tokens = split(normalize(word))
        return tokens[0][0] if len(tokens) == 1 else None

    return spell


def word_tokenizer(words: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    """A tokenizer that knows `words`. A boundary token opens every text and stands between its sentences."""
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([*RESERVED, *words]))}
    backend = _backend(vocabulary)
    # At the start rather than the end: an empty text still has a token, and cutting ids equals truncating text.
    backend.post_processor = processors.TemplateProcessing(
        single=["boundary", "$A"],
        pair=["boundary", "$A", "boundary", "$B"],
        special_tokens=[{"id": "boundary", "ids": [vocabulary[BOUNDARY]], "tokens": [BOUNDARY]}],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # "<pad>" in an article is text
    )
