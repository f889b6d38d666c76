"""The tokenizer of `ngrams`: a known word is one token, and any other is spelled in pieces.

Only its mask for phone and card numbers looks across a space. So many texts can be tokenized by tokenizing each
distinct stretch between spaces once, which is several times faster, and makes no Python object for a text.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from audience_reg.features import TOKEN
from audience_reg.masking import MAY_HOLD_NUMBER, WORD_MASKS, masking_steps

PAD = "<pad>"
UNKNOWN = "<unk>"
START = "<s>"
RESERVED = (PAD, UNKNOWN, START)
INSIDE = "##"  # marks a piece that goes on with a word
LONGEST_WORD = 40
# The normalizer leaves most stretches of lower-case English as they are, and Python splits those faster.
_PLAIN = re.compile(r"(?![^.:]*[.:].*\w|(?:\D*\d){7})[!-.0-?\[-~‘’“”–—]*")
_PLAIN_TOKEN = re.compile(TOKEN)


def _backend(vocabulary: dict[str, int]) -> Tokenizer:
    options = {"continuing_subword_prefix": INSIDE, "max_input_chars_per_word": LONGEST_WORD}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=UNKNOWN, **options))
    backend.normalizer = normalizers.Sequence(masking_steps(WORD_MASKS))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(TOKEN), behavior="removed", invert=True)
    return backend


def ngram_tokenizer(tokens: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    """A start token opens every text, so that an empty one still has a token."""
    vocabulary = {token: index for index, token in enumerate([*RESERVED, *tokens])}
    backend = _backend(vocabulary)
    backend.post_processor = processors.TemplateProcessing(
        single=[START, "$A"], pair=[START, "$A", START, "$B"], special_tokens=[(START, vocabulary[START])]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # "<pad>" in an article is text
    )


def is_ngram_tokenizer(tokenizer: Any) -> bool:
    """Whether this is ours, with no change that could make it look across a space."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    ours = _backend({})
    return (
        backend is not None
        and isinstance(backend.model, models.WordPiece)
        and set(tokenizer.get_added_vocab()) == {PAD, UNKNOWN}
        and tokenizer.truncation_side == "right"
        and _rules(backend) == _rules(ours)
    )


def _rules(backend: Tokenizer) -> list[bytes | None]:
    return [None if part is None else part.__getstate__() for part in (backend.normalizer, backend.pre_tokenizer)]


class Words(NamedTuple):
    words: pa.DictionaryArray  # of all texts in a row
    starts: np.ndarray  # (n + 1,): where each text starts among them


def split_words(texts: pa.Array) -> Words:
    """The words that the tokenizer finds in these texts, of which none may be null."""
    backend = _backend({})
    normalize = backend.normalizer.normalize_str
    split = backend.pre_tokenizer.pre_tokenize_str
    stretches = pc.ascii_split_whitespace(pc.ascii_lower(_keep_numbers_whole(texts)))
    coded = stretches.values.dictionary_encode()
    spelled = [
        _PLAIN_TOKEN.findall(one) if _PLAIN.fullmatch(one) else [word for word, _ in split(normalize(one))]
        for one in coded.dictionary.to_pylist()
    ]
    lists = pa.array(spelled, pa.large_list(pa.string()))
    words = pa.LargeListArray.from_arrays(lists.offsets, lists.values.dictionary_encode()).take(coded.indices)
    return Words(words.values, words.offsets.to_numpy()[stretches.offsets.to_numpy()])


def _keep_numbers_whole(texts: pa.Array) -> pa.Array:
    """Give no-break spaces to the few texts that may hold a long number. The normalizer turns them back."""
    chosen = pc.match_substring_regex(texts, MAY_HOLD_NUMBER)
    return pc.replace_with_mask(texts, chosen, pc.replace_substring(texts.filter(chosen), " ", "\u00a0"))


def count_words(texts: Words) -> tuple[list[str], np.ndarray]:
    """The distinct words of these texts, and how often each occurs."""
    words = texts.words
    counts = np.bincount(words.indices.to_numpy(), minlength=len(words.dictionary))
    short = pc.utf8_length(words.dictionary).to_numpy() <= LONGEST_WORD
    return words.dictionary.filter(short).to_pylist(), counts[short]


def encode(tokenizer: Any, texts: Words) -> pa.Array:
    """The same ids as `tokenizer(texts, truncation=True)`."""
    words, starts = texts
    model = tokenizer.backend_tokenizer.model
    spelled = [[piece.id for piece in model.tokenize(word)] for word in words.dictionary.to_pylist()]
    pieces = pa.array(spelled, pa.large_list(pa.int32())).take(words.indices)
    ids = pieces.values
    starts = pieces.offsets.to_numpy()[starts]
    sizes = np.diff(starts).clip(max=tokenizer.model_max_length - 1) + 1
    offsets = np.concatenate([[0], sizes.cumsum()])
    places = np.arange(offsets[-1]) + np.repeat(starts[:-1] - offsets[:-1], sizes)
    values = np.concatenate([[0], ids.to_numpy()], dtype=np.int32)[places]
    values[offsets[:-1]] = RESERVED.index(START)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
