"""Keep people out of vocabularies: links, handles, e-mail addresses, and phone and card numbers become placeholders.

A mask is a pattern and its replacement, for lower-case text in Unicode's form NFKC. `tokenizers` and `regex` read the
patterns alike. Every model stores the masks that it was trained with, so a change here leaves saved models as they are.
`ngrams/tokens.py` must know where a mask may apply: by an @, a slash, a word after a dot or a colon, or many digits.
"""

import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import regex
from tokenizers import Regex, normalizers

Masks: TypeAlias = Sequence[Sequence[str]]

# In these scripts a sentence may go on right after a link or a handle, without a space.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
LETTER = rf"[\w&&[^{UNSPACED_SCRIPTS}]]"
_INVISIBLE = r"[\p{Cf}\ufe0e\ufe0f]"  # these would split a word, or hide a handle

# Any link may name a user, so all are masked: with a scheme, or as a host and a path.
_HOST = r"(?<![a-z0-9-])(?:[a-z0-9-]{1,63}\.){1,5}"
_PERSONAL_HOSTS = r"bsky\.social|github\.io|(?:blogspot|medium|substack|tumblr|wordpress)\.com"
_PATH = rf"[!-~{LETTER}]*[/{LETTER}]"
_LINK = rf"(?:(?:https?|ftp|at)://|www\.){_PATH}|{_HOST}(?:[a-z]{{2,24}}/{_PATH}|(?:{_PERSONAL_HOSTS})(?:/{_PATH})?)"

_MAILBOX = rf"[.+%'’\-{LETTER}]"
_NO_PLAIN_WORD = r"(?<![a-z])(?![a-z]*+ )"  # only for speed: rules out most places at once
_USER = "|".join(
    [
        rf"{_NO_PLAIN_WORD}(?<!{_MAILBOX}){_MAILBOX}++(?<={LETTER})@[.@\-{LETTER}]*{LETTER}",  # an e-mail address
        rf"@[.@\-{LETTER}]{{0,99}}{LETTER}",  # a handle, with its server on Mastodon
        r"@[\w-]{1,30}",  # a handle in a script without spaces
        rf"(?:u(?<!{LETTER}u)|/(?<!{LETTER}/)user)/[\-{LETTER}]+",  # Reddit
        r"did:(?:plc|web):[a-z0-9.-]*[a-z0-9]",  # Bluesky
    ]
)

# Seven digits or more, however they are grouped, unless they are a date or two years. Only this looks past a space.
FEWEST_DIGITS = 7
GAP_SIGNS = r" ()./_*·−\p{Pd}"
_GAP = f"[{GAP_SIGNS}]{{0,3}}"
_YEAR = r"(?:19|20)\d\d"
_DATE = rf"{_YEAR}[./-]\d\d?[./-]\d\d?|\d\d?[./-]\d\d?[./-]{_YEAR}|{_YEAR}{_GAP}(?<!\d){_YEAR}"
_NUMBER = rf"\+?(?<!\d)(?=\d)(?!(?:{_DATE})(?!{_GAP}\d))\d(?:{_GAP}\d){{{FEWEST_DIGITS - 1},}}"


def masks(link: str, user: str, number: str) -> Masks:
    """The masks, in the order in which they apply, with these placeholders."""
    return ((_INVISIBLE, ""), (_LINK, link), (_USER, user), (_NUMBER, number))


# Placeholders that any way to split words keeps whole.
WORD_MASKS = masks(link=" http ", user="@", number=" number ")


def mask(text: str, masks: Masks = WORD_MASKS) -> str:
    """The text in lower case, and masked. A model from before there were masks has none, and gets the text as it is."""
    if masks:
        text = unicodedata.normalize("NFKC", text).lower()
    for pattern, placeholder in masks:
        text = regex.sub(pattern, placeholder, text, flags=regex.VERSION1)
    return text


def redact(text: str) -> str:
    """The text for people to read: in its own case, and with placeholders in brackets."""
    text = unicodedata.normalize("NFKC", text)
    for pattern, placeholder in masks(link="[link]", user="[user]", number="[number]"):
        text = regex.sub(pattern, placeholder, text, flags=regex.VERSION1 | regex.IGNORECASE)
    return text


def masking_steps(masks: Masks) -> list[normalizers.Normalizer]:
    """What `mask` does, as the first steps of a tokenizer, which is saved with them."""
    replacements = [normalizers.Replace(Regex(pattern), placeholder) for pattern, placeholder in masks]
    return [normalizers.NFKC(), normalizers.Lowercase(), *replacements]
