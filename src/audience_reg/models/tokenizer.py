"""The tokenizers of our own models, made only of `tokenizers` parts, so that they load wherever transformers does.

The CNN and HAN read whole words and the ends of sentences. For `ngrams`, a known word is one token, and any other is
spelled in pieces. Only its mask for phone and card numbers looks across a space. So many texts can be tokenized by
tokenizing each distinct stretch between spaces once, which is several times faster, and makes no object for a text.
"""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from audience_reg.features import TOKEN
from audience_reg.masking import MAY_HOLD_NUMBER, UNSPACED_SCRIPTS, WORD_MASKS, masking_steps, masks

PAD = "<pad>"
UNKNOWN = "<unk>"
BOUNDARY = "\n"
# The first ids. The last of them opens every text, so that an empty one has a token, and cutting ids truncates text.
RESERVED_WORDS = (PAD, UNKNOWN, BOUNDARY)
RESERVED_NGRAMS = (PAD, UNKNOWN, "<s>")
OPENING_ID = 2
INSIDE = "##"  # marks a piece that goes on with a word
LONGEST_WORD = 40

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
# The normalizer leaves most stretches of lower-case English as they are, and Python splits those faster.
_PLAIN = re.compile(r"(?![^.:]*[.:].*\w|(?:\D*\d){7})[!-.0-?\[-~‘’“”–—]*")
_PLAIN_TOKEN = re.compile(TOKEN)


def _backend(model: models.Model, steps: list[normalizers.Normalizer], token: str) -> Tokenizer:
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(token), behavior="removed", invert=True)
    return backend


def _word_backend(vocabulary: dict[str, int]) -> Tokenizer:
    steps = [
        *masking_steps(masks(link="<url>", user="<user>", number="<number>")),
        normalizers.Replace(Regex("[‘’]"), "'"),
        normalizers.Replace(Regex("[“”„]"), '"'),
        normalizers.Strip(),
        normalizers.Replace(Regex(_SENTENCE_END), BOUNDARY),
    ]
    return _backend(models.WordLevel(vocabulary, unk_token=UNKNOWN), steps, _TOKEN)


def _ngram_backend(vocabulary: dict[str, int]) -> Tokenizer:
    model = models.WordPiece(
        vocabulary, unk_token=UNKNOWN, continuing_subword_prefix=INSIDE, max_input_chars_per_word=LONGEST_WORD
    )
    return _backend(model, masking_steps(WORD_MASKS), TOKEN)


def word_tokenizer(words: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    """A boundary token opens every text and stands between its sentences."""
    return _tokenizer(_word_backend, [*RESERVED_WORDS, *words], max_length)


def ngram_tokenizer(tokens: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    return _tokenizer(_ngram_backend, [*RESERVED_NGRAMS, *tokens], max_length)


def _tokenizer(make_backend: Callable, tokens: list[str], max_length: int) -> PreTrainedTokenizerFast:
    backend = make_backend({token: number for number, token in enumerate(dict.fromkeys(tokens))})
    opening = {"id": "opening", "ids": [OPENING_ID], "tokens": [tokens[OPENING_ID]]}
    backend.post_processor = processors.TemplateProcessing("opening $A", "opening $A opening $B", [opening])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # "<pad>" in an article is text
    )


def _split(backend: Tokenizer, text: str) -> list[str]:
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))]


# Whole words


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
    tokens = _split(_SPELLER, word)
    return tokens[0] if len(tokens) == 1 else None


# Many texts at a time, for ngrams


def is_ngram_tokenizer(tokenizer: Any) -> bool:
    """Whether this is ours, with no change that could make it look across a space."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    return (
        isinstance(getattr(backend, "model", None), models.WordPiece)
        and set(tokenizer.get_added_vocab()) == {PAD, UNKNOWN}
        and tokenizer.truncation_side == "right"
        and _rules(backend) == _rules(_ngram_backend({}))
    )


def _rules(backend: Tokenizer) -> str:
    return repr([backend.normalizer, backend.pre_tokenizer])


class Words(NamedTuple):
    words: pa.DictionaryArray  # of all texts in a row
    starts: np.ndarray  # (n + 1,): where each text starts among them


def split_words(texts: pa.Array) -> Words:
    """The words that the tokenizer finds in these texts, of which none may be null."""
    # The few texts that may hold a long number get no-break spaces. The normalizer turns them back.
    chosen = pc.match_substring_regex(texts, MAY_HOLD_NUMBER)
    texts = pc.replace_with_mask(texts, chosen, pc.replace_substring(texts.filter(chosen), " ", "\u00a0"))
    stretches = pc.ascii_split_whitespace(pc.ascii_lower(texts))
    coded = stretches.values.dictionary_encode()
    backend = _ngram_backend({})
    spelled = [
        _PLAIN_TOKEN.findall(one) if _PLAIN.fullmatch(one) else _split(backend, one)
        for one in coded.dictionary.to_pylist()
    ]
    lists = pa.array(spelled, pa.large_list(pa.string()))
    words = pa.LargeListArray.from_arrays(lists.offsets, lists.values.dictionary_encode()).take(coded.indices)
    return Words(words.values, words.offsets.to_numpy()[stretches.offsets])


def encode(tokenizer: Any, texts: Words) -> pa.Array:
    """The same ids as `tokenizer(texts, truncation=True)`."""
    model = tokenizer.backend_tokenizer.model
    spelled = [[piece.id for piece in model.tokenize(word)] for word in texts.words.dictionary.to_pylist()]
    pieces = pa.array(spelled, pa.large_list(pa.int32())).take(texts.words.indices)
    starts = pieces.offsets.to_numpy()[texts.starts]
    sizes = np.minimum(np.diff(starts) + 1, tokenizer.model_max_length)
    offsets = np.append(0, sizes.cumsum())
    places = np.arange(offsets[-1]) + np.repeat(starts[:-1] - offsets[:-1], sizes)
    values = np.pad(pieces.values, (1, 0))[places]
    values[offsets[:-1]] = OPENING_ID
    return pa.ListArray.from_arrays(offsets, values)
