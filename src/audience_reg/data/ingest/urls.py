"""One address for one page, however it is spelled, and the article that a spelled address means."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from urllib.parse import unquote_plus, urlsplit

from w3lib.url import canonicalize_url

# Only parameters that say how a reader came. One that may choose the page, such as "id", "p" or "source", stays.
_TRACKING = re.compile(
    r"(amp;)?((utm|mtm|hsa|mc|mkt|vero|oly|wt|guce)[_.].+|(fb|g|d|ms|tw|tt|y)clid|[gw]braid|gad_source|_ga|_gl"
    r"|_hs(enc|mi)|igsh(id)?|mibextid|srsltid|ref|ref_(src|url)|referr?er|smid|smtyp|cmp|cmpid|ocid|ncid|icid|intcmp"
    r"|(at|ns|pk)_(campaign|medium|source|mchannel|linkname|fee|kwd|format|custom\d|(link|ptr|bbc|campaign)_\w+)"
    r"|ito|mbid|taid|xtor|sr_share|s_cid|ftag|guccounter|unlocked_article_code|__twitter_impression|share_id)",
    re.IGNORECASE,
)
_TRACKING_ON = {
    "youtube.com": {"si", "feature", "pp", "t"},
    "open.spotify.com": {"si"},
    "x.com": {"s", "t"},
    "twitter.com": {"s", "t"},
    "wsj.com": {"mod", "st", "reflink"},
}
# A post's lasting id, and its address in a browser. The groups of both spell the same key.
_POSTS = [
    ("bluesky", r"at://([^/]+)/app\.bsky\.feed\.post/([^/]+)$"),
    ("bluesky", r"https://bsky\.app/profile/(did:[^/]+)/post/([^/?]+)"),
    # A handle changes and a capture seldom has it, but the record's key is a time in microseconds.
    ("record", r"(?:at://[^/]+/app\.bsky\.feed\.post|https://bsky\.app/profile/[^/]+/post)/([2-7a-z]{13})\b"),
    ("x", r"(?:https://(?:mobile\.)?(?:x|twitter)\.com/[^?]*/status(?:es)?/)?(\d+)(?:$|[/?])"),
    ("reddit", r"(?:t3_|https://(?:\w+\.)?reddit\.com/(?:[^?]*/)?comments/|https://redd\.it/)([0-9a-z]+)"),
    ("mastodon", r"https://([^/]+)/(?:@[^/@]+|(?:\w+/)?users/[^/]+/statuses)/(\d+)$"),
]


@lru_cache(2**16)
def page_url(address: str) -> str | None:
    """The address with https, and without www, tracking parameters, fragment or last slash. None if it is no page's."""
    try:
        parts = urlsplit(canonicalize_url(address.strip(), keep_fragments=True))
        host = re.sub(r"^www\d?\.(?=.+\.)", "", (parts.hostname or "").rstrip("."))
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not host:
        return None
    path = parts.path.rstrip("/")
    pairs = parts.query.split("&")
    if host == "youtu.be" and path:
        host, path, pairs = "youtube.com", "/watch", sorted([f"v={path[1:]}", *pairs])
    names = [unquote_plus(pair.partition("=")[0]) for pair in pairs]
    query = "&".join(
        pair
        for pair, name in zip(pairs, names, strict=True)
        if pair and not _TRACKING.fullmatch(name) and name not in _TRACKING_ON.get(host, ())
    )
    place = host if port in (None, 80, 443) else f"{host}:{port}"
    route = f"#{parts.fragment}" if parts.fragment.startswith(("!", "/")) else ""  # some sites choose the page by it
    return f"https://{place}{path}{'?' * bool(query)}{query}{route}"


def _keys(spelled: str) -> list[tuple[str, ...]]:
    """What an id or address may be known by, the surest first."""
    page = page_url(spelled) if spelled[:4].lower() == "http" else None
    posts = [(kind, *match.groups()) for kind, pattern in _POSTS if (match := re.match(pattern, page or spelled))]
    return [("page", page), *posts] if page else posts


def match_ids(spelled: Iterable[str], article_ids: Iterable[str]) -> dict[str, str]:
    """The article that each address in `spelled` means. One that fits no article, or several, is left out."""
    wanted = {one: _keys(one if "://" in one else f"https://{one}") for one in spelled if re.search(r"://|\w\.\w", one)}
    found: dict[tuple[str, ...], set[str]] = {key: set() for key in chain(*wanted.values())}
    for article_id in article_ids if found else ():
        for key in found.keys() & _keys(article_id):
            found[key].add(article_id)
    matches = {}
    for one, keys in wanted.items():
        # A DID names the account for good, so another account's post will not do.
        fits = [found[key] for key in keys if found[key] and not ("/did:" in one and key[0] == "record")]
        if fits and len(fits[0]) == 1:
            [matches[one]] = fits[0]
    return matches
