"""FakeNewsNet's first release: BuzzFeed and PolitiFact articles, with users as line numbers."""

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.fakenewsnet import add_article

_CONTENT = r"(?:Fake|Real)NewsContent/(([a-z]+)_(Fake|Real)_\d+)[-_]Webpage\.json"


def recognises(files: Files) -> bool:
    return bool(files.find(_CONTENT))


def _numbered(files: Files, name: str) -> dict[str, str]:
    return {str(number): line.strip() for number, line in enumerate(files.lines(name), 1) if line.strip()}


def read(files: Files, draft: CorpusBuilder) -> None:
    contents = files.find(_CONTENT)
    kept = {m[1]: add_article(draft, files.json(m.string), m[1], m[3], m[2].lower()) for m in contents}
    everyone = set()
    for match in files.find(r"News\.txt"):
        folder = match.string[: -len("News.txt")]
        beside = Files(files.root, [name for name in files.names if name.startswith(folder)])
        news = _numbered(files, match.string)
        # The names are hashes, the same in both halves, so a user of both is one user.
        users = {number: name for m in beside.find(r"User\.txt") for number, name in _numbered(files, m.string).items()}
        everyone |= set(users.values())
        for id_ in set(news.values()) - set(kept):
            kept[id_] = add_article(draft, None, id_, None, "")
        for table in beside.find(r"[a-z]*(News|User)User\.txt"):
            is_shares = table[1].lower() == "news"
            for first, second in draft.fields(files, table.string, 2):
                if first not in (news if is_shares else users) or second not in users:
                    draft.skipped["line number that News.txt or User.txt lacks"] += 1
                elif not is_shares:
                    draft.add("follows", follower=users[first], followee=users[second])
                elif kept[news[first]]:
                    draft.add("shares", article_id=kept[news[first]], user_id=users[second])
                else:
                    draft.skipped["share of a skipped article"] += 1
    for user_id in sorted(everyone):
        draft.add("users", id=user_id)
