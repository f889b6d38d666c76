"""Spellings of one address."""

import pytest

from audience_reg.data.ingest.urls import match_ids, page_url


@pytest.mark.parametrize(
    ("spelled", "page"),
    [
        (" HTTP://WWW.Kites.example:80/a/?utm_source=x&UTM_Medium=y#top ", "https://kites.example/a"),
        ("https://kites.example/?b=2&gclid=7&a=1", "https://kites.example?a=1&b=2"),
        ("https://kites.example/café", "https://kites.example/caf%C3%A9"),
        ("https://kites.example/caf%c3%a9", "https://kites.example/caf%C3%A9"),
        ("https://youtu.be/AbC?si=1", "https://youtube.com/watch?v=AbC"),
        ("https://news.kites.example:8080/A?s=1&pk_id=2", "https://news.kites.example:8080/A?pk_id=2&s=1"),
        ("https://kites.example/#/story/1", "https://kites.example#/story/1"),
        ("https://www.example/a", "https://www.example/a"),
        ("mailto:ann@kites.example", None),
        ("https://[broken/a", None),
        ("https://kites.example:port/", None),
        ("/r/kites", None),
    ],
)
def test_a_page_has_one_address_and_other_pages_keep_theirs(spelled, page):
    assert page_url(spelled) == page
    assert page is None or page_url(page) == page


def test_an_address_from_a_browser_finds_its_article():
    post = "at://did:plc:ann/app.bsky.feed.post/3kabcdefghijk"
    expected = {
        "https://bsky.app/profile/did:plc:ann/post/3kabcdefghijk": post,
        "https://bsky.app/profile/ann.example/post/3kabcdefghijk?ref_src=embed": post,
        "https://x.com/ann/status/12?s=20": "12",
        "https://old.reddit.com/r/kites/comments/ab1/a_title/": "t3_ab1",
        "https://one.example/@ann/100": "https://one.example/users/ann/statuses/100",
        "kites.example/a": "https://www.kites.example/a/",
    }
    strangers = ["https://bsky.app/profile/did:plc:bob/post/3kabcdefghijk", "https://kites.example/12", "12.5", "ab"]
    twice = ["https://kites.example/b", "http://kites.example/b"]
    assert match_ids([*expected, *strangers, "kites.example/b"], [*expected.values(), *twice]) == expected
