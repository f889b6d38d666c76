"""The n-gram model's tokenizer, and a quick way to its ids for many texts.

A known word is one token, and any other is spelled in pieces. `tokenizers` spends nearly all its time on looking for
what to mask. So a compiled loop cuts texts into *parts* that can be tokenized alone, most of them one word or one sign,
and another spells the words. Only a part that is neither plain nor remembered goes to the tokenizer, to be masked.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from scipy.sparse import csr_matrix
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from audience_reg.errors import InputError
from audience_reg.features import TOKEN
from audience_reg.masking import FEWEST_DIGITS, GAP_SIGNS, WORD_MASKS, masking_steps
from audience_reg.parallel import compiled

Texts: TypeAlias = Iterable[str] | pa.Array | pa.ChunkedArray

PAD = "<pad>"
UNKNOWN = "<unk>"
# The first ids. The last of them opens every text, so that an empty one has a token, and cutting ids truncates text.
RESERVED = (PAD, UNKNOWN, "<s>")
UNKNOWN_ID = 1
OPENING_ID = 2
INSIDE = "##"  # marks a piece that goes on with a word
LONGEST_WORD = 40

IDS = pa.list_(pa.int32())
NO_LIMIT = 1e6  # a tokenizer's `model_max_length` above this is the library's way of saying that it is not set
BLOCK_BYTES = 2**23
REMEMBERED = 2**17  # parts that a reader keeps the words of,
LONGEST_REMEMBERED = 60  # of so many characters at most

# A part that is its own word, and the two commonest that are masked.
_PLAIN = r"^[ \n]?(?:[a-z]+|\w{1,6}|[ -~\n])$"
_LINK_OR_HANDLE = re.compile(r"\s?(?:(http)s?://[!-~]*[/\w]|(@)\w{1,99})([.,:!?]?)", re.ASCII).fullmatch

_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # of a hash of bytes, which has 64 bits and so stands for them
_BUCKETS = np.uint64(2**17)

# What a character means for cutting. One without a kind is safe: it stays with its neighbours.
_SPACE = 1
_ALONE = 2  # a token by itself, which Unicode's normal form joins to no neighbour
_DOT = 4  # if a word follows in the same stretch, they may be a link
_GAP = 8  # may stand between the digits of a masked number
_DIGIT = 16
_SIGN = 32  # of a handle or a link; or a character that may become one, or a digit, in the normal form
_KINDS = {  # a later line overrules an earlier one
    rf"{GAP_SIGNS}\p{{Cf}}\ufe0e\ufe0f": _GAP,
    r"\d": _DIGIT,
    r"@/\p{NFKC_QC=N}\p{Cn}": _SIGN,
    r"!-'+,;?\[-^`{-~‘’“”。、，！？\u4e00-\u9fff": _ALONE,
    r"()*\-–—": _ALONE | _GAP,
    ".:": _ALONE | _GAP | _DOT,
    r" \t-\r": _SPACE | _GAP,
}
_LAST_CODE = 0xFFFF  # is no character, and stands for all after it


def backend_of(model: models.Model, steps: list[normalizers.Normalizer], token: str, opening: str) -> Tokenizer:
    """A tokenizer that normalizes by `steps`, finds words by the pattern `token`, and starts a text with `opening`."""
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(token), behavior="removed", invert=True)
    special = {"id": "opening", "ids": [OPENING_ID], "tokens": [opening]}
    backend.post_processor = processors.TemplateProcessing("opening $A", "opening $A opening $B", [special])
    return backend


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def ngram_backend(tokens: Iterable[str]) -> Tokenizer:
    model = models.WordPiece(
        numbered([*RESERVED, *tokens]),
        unk_token=UNKNOWN,
        continuing_subword_prefix=INSIDE,
        max_input_chars_per_word=LONGEST_WORD,
    )
    return backend_of(model, masking_steps(WORD_MASKS), TOKEN, RESERVED[OPENING_ID])


_RULES = ngram_backend([])
_SPELLING = ("unk_token", "continuing_subword_prefix", "max_input_chars_per_word")


def split(backend: Tokenizer, text: str) -> list[str]:
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))]


def can_be_cut(backend: Tokenizer | None, settings: Mapping[str, Any]) -> bool:
    """Whether a `TokenReader` gives this tokenizer's ids: it is today's, unchanged. `settings` are transformers'."""
    return (
        backend is not None
        and _rules(backend) == _rules(_RULES)
        and {token.content for token in backend.get_added_tokens_decoder().values()} == {PAD, UNKNOWN}
        and settings["split_special_tokens"]
        and settings.get("truncation_side") != "left"
        and settings["model_max_length"] <= NO_LIMIT
    )


def _rules(backend: Tokenizer) -> str:
    """The last step is judged by what it adds to a word, since releases name its pieces differently."""
    word = _RULES.encode("a", add_special_tokens=False)
    opened = backend.post_processor and backend.post_processor.process(word).ids
    spelling = [getattr(backend.model, name, None) for name in _SPELLING]
    return repr([backend.normalizer, backend.pre_tokenizer, spelling, backend.id_to_token(OPENING_ID), opened])


# Columns of texts


def text_column(texts: Texts) -> pa.ChunkedArray:
    if isinstance(texts, str):
        raise InputError("texts is one string. Give a list with a text for each article.")
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        try:
            texts = pa.array(list(texts), pa.large_string(), from_pandas=True)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(f"Give each article's text as a string of valid Unicode. {error}") from error
    return texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([texts])


def in_one_piece(texts: pa.ChunkedArray) -> pa.Array:
    """A missing text is an empty one."""
    return texts.cast(pa.large_string()).combine_chunks().fill_null("")


def blocks(texts: Texts, most: int) -> Iterator[pa.Array]:
    texts = text_column(texts)
    ends = pc.binary_length(texts).fill_null(0).to_numpy().cumsum(dtype=np.int64)
    start = 0
    while start < len(texts):
        stop = min(start + most, int(np.searchsorted(ends, ends[start] + BLOCK_BYTES, "right")))
        yield in_one_piece(texts[start:stop])
        start = stop


# Parts


class Parts(NamedTuple):
    words: pa.ListArray  # of each distinct part, in the order of their first use. Some words are empty
    numbers: pa.Array  # of all texts' parts in a row. Each text starts with the empty part, which is nowhere else
    starts: np.ndarray  # (n + 1,): where each text starts among them


def _words_in(part: str) -> str:
    """With a space between them."""
    return " ".join(split(_RULES, part)) if part else RESERVED[OPENING_ID]


def cut(texts: pa.Array, remembered: Callable[[str], str] = _words_in) -> Parts:
    """`texts` are large strings, and none is null."""

    def words_in(part: str) -> str:
        if masked := _LINK_OR_HANDLE(part):
            return " ".join(masked.groups(""))
        return _words_in(part) if len(part) > LONGEST_REMEMBERED else remembered(part)

    data, offsets = _bytes_of(pc.ascii_lower(texts))
    cuts, starts = compiled(_cut)(data, offsets, _kinds())
    parts = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data)).dictionary_encode()
    is_odd = pc.invert(pc.match_substring_regex(parts.dictionary, _PLAIN))
    odd = parts.dictionary.filter(is_odd).to_numpy(zero_copy_only=False)
    spaced = pc.replace_with_mask(parts.dictionary, is_odd, pa.array(map(words_in, odd), pa.large_string()))
    return Parts(pc.ascii_split_whitespace(spaced), parts.indices, starts)


def _bytes_of(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 of a new array of large strings, and where each starts."""
    _, offsets, data = strings.buffers()
    return np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(strings) + 1)


@cache
def _kinds() -> np.ndarray:
    characters = "".join(map(chr, range(_LAST_CODE + 1)))
    kinds = np.zeros(len(characters), np.uint8)
    for members, kind in _KINDS.items():
        for found in regex.finditer(f"[{members}]+", characters):
            kinds[found.start() : found.end()] = kind
    return kinds


def _cut(data: np.ndarray, offsets: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each part starts in the UTF-8 `data`, and where each text starts among the parts.

    It cuts before every space, and around what stands alone. Where a mask may apply, it takes back the cuts of the
    whole stretch between two spaces, and those of earlier stretches over which a number may reach.
    """
    cuts = np.empty(len(data) + len(offsets), np.int64)
    starts = np.empty(len(offsets), np.int64)
    count = starts[0] = 0
    for text in range(len(offsets) - 1):
        cuts[count] = offsets[text]
        count += 1
        stretch = number = count  # the first part of each
        digits = seen = 0  # of the number so far, and the kinds in the stretch so far
        previous = _ALONE
        for place in range(offsets[text], offsets[text + 1]):
            code: Any = np.int64(data[place])
            if code >= 0xC0:
                code = (code & 0x1F) << 6 | data[place + 1] & 0x3F
                if data[place] >= 0xE0:
                    code = min(code << 6 | data[place + 2] & 0x3F, _LAST_CODE)
            elif code >= 0x80:
                continue
            kind = kinds[code]
            if not (kind or previous or seen & _DOT):  # the inside of a word, which is most of a text
                continue
            if kind & _SPACE:
                stretch = count
                seen = 0
            cuts[count] = place
            count += (kind & _SPACE | (kind | previous) & _ALONE) > 0
            previous = kind
            seen |= kind

            if not digits:
                number = stretch
            if kind & _SIGN or (seen & _DOT and not kind & _ALONE):
                digits = FEWEST_DIGITS
            elif kind & _DIGIT:
                digits += 1
            elif not kind & _GAP:
                digits = 0
            if digits >= FEWEST_DIGITS and not kind & (_SPACE | _ALONE):
                stretch = number
                seen |= _SIGN
            if seen & _SIGN:
                count = stretch + 1
        starts[text + 1] = count
    cuts[count] = offsets[-1]
    return cuts[: count + 1], starts


# Ids


class TokenReader:
    """Gives the ids of `tokenizer(texts, truncation=True)`, for the tokenizer with this `vocabulary`."""

    def __init__(self, vocabulary: Mapping[str, int], max_length: int) -> None:
        self.max_length = max_length
        self.remembered = lru_cache(REMEMBERED)(_words_in)
        hashes = _hashes(list(vocabulary))
        self.table = csr_matrix((hashes, (hashes % _BUCKETS, list(vocabulary.values()))), (_BUCKETS, 2**31 - 1))

    def __call__(self, texts: Texts) -> pa.ChunkedArray:
        return pa.chunked_array([self.ids(cut(block, self.remembered)) for block in blocks(texts, BLOCK_BYTES)], IDS)

    def ids(self, parts: Parts) -> pa.ListArray:
        words = parts.words.values
        words = pc.if_else(pc.greater(pc.utf8_length(words), LONGEST_WORD), UNKNOWN, words)
        pieces, bounds = compiled(_spell)(*_bytes_of(words), self.table.data, self.table.indices, self.table.indptr)
        by_part = pa.ListArray.from_arrays(bounds[parts.words.offsets], pieces).take(parts.numbers)
        by_text = pa.ListArray.from_arrays(by_part.offsets.take(parts.starts), by_part.values)
        return pc.list_slice(by_text, 0, self.max_length)


def _hashes(tokens: list[str]) -> np.ndarray:
    """As `_spell` works them out, byte by byte."""
    data, offsets = _bytes_of(pa.array(tokens, pa.large_string()))
    bytes_left = np.repeat(offsets[1:], np.diff(offsets)) - np.arange(len(data))
    return np.add.reduceat(data * _FACTOR ** bytes_left.astype(np.uint64), offsets[:-1])


[_INSIDE_HASH] = _hashes([INSIDE])


def _spell(
    data: np.ndarray, offsets: np.ndarray, hashes: np.ndarray, ids: np.ndarray, buckets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """WordPiece: again and again the longest token with which the rest of a word starts.

    Returns the ids of all words in a row, and where each word starts among them.
    """
    pieces = np.empty(len(data), np.int32)
    bounds = np.empty(len(offsets), np.int32)
    count = bounds[0] = 0
    for word in range(len(offsets) - 1):
        start = reached = offsets[word]
        end = offsets[word + 1]
        state = np.uint64(0)
        while start < end:
            for place in range(start, end):
                state = (state + data[place]) * _FACTOR
                bucket = np.int64(state % _BUCKETS)
                for entry in range(buckets[bucket], buckets[bucket + 1]):
                    if hashes[entry] == state:
                        pieces[count] = ids[entry]
                        reached = place + 1
            if reached == start:  # so the whole word is unknown
                count = bounds[word]
                pieces[count] = UNKNOWN_ID
                reached = end
            count += 1
            start = reached
            state = _INSIDE_HASH
        bounds[word + 1] = count
    return pieces[:count], bounds
