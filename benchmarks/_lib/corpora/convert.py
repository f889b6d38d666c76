"""From downloaded files to tables. Each function takes one folder for each source, and returns tables by name.

Sets that the package reads as they are published go through its own readers.
"""

import json
import random
import re
import zipfile
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
from scipy.io import loadmat
from selectolax.lexbor import LexborHTMLParser

from audience_reg import Corpus

TABLES = ("articles", "shares", "users", "posts", "follows")


def as_published(path):
    """The converter for a set that `Corpus.load` reads at `path` inside its download."""
    return lambda download: _tables(Corpus.load(download / path))


def _tables(corpus):
    return {name: corpus.table(name).to_pandas() for name in TABLES if corpus.table(name).num_rows}


def _json(path):
    return json.loads(path.read_bytes())


def _dates(values, unit=None):
    return pd.to_datetime(values, unit=unit, utc=True)


def _renumbered(tables, ids):
    """The tables with these articles named a1, a2, ... in a seeded order. The splits depend on that order."""
    ids = list(ids)
    random.Random(0).shuffle(ids)
    names = {old: f"a{number}" for number, old in enumerate(ids, start=1)}
    articles = tables["articles"].assign(id=lambda table: table["id"].map(names))
    shares = tables["shares"].assign(article_id=lambda table: table["article_id"].map(names))
    return tables | {"articles": articles.sort_values("id"), "shares": shares}


def _first_shares(shares):
    """Each user's earliest share of each article."""
    return shares.sort_values("time", kind="stable").drop_duplicates(["article_id", "user_id"])


def twitter15(download):
    """In the published order, with mentions masked."""
    folder = download / "rumor_detection_acl2017/twitter15"
    tables = _tables(Corpus.load(folder))
    order = [line.split(":")[1] for line in (folder / "label.txt").read_text(encoding="utf-8").split()]
    articles = tables["articles"].set_index("id").loc[order].reset_index()
    articles["text"] = articles["text"].str.replace(r"@\w+", "@user", regex=True)
    return {"articles": articles[["id", "text", "label"]], "shares": tables["shares"][["article_id", "user_id"]]}


def buzzfeed_follows(fakenewsnet, follows):
    folder = fakenewsnet / "Data/BuzzFeed"
    with zipfile.ZipFile(follows / "BuzzFeedUserUser.txt.zip") as archive:
        archive.extract("BuzzFeedUserUser.txt", folder)
    published_order = (folder / "News.txt").read_text(encoding="utf-8").split()
    return _renumbered(_tables(Corpus.load(folder)), published_order)


def blogcatalog(download):
    matrices = loadmat(download / "example_graphs/blogcatalog.mat")
    followers, followees = matrices["network"].tocsr().nonzero()
    groups, members = matrices["group"].T.tocsr().nonzero()
    return {
        "follows": pd.DataFrame({"follower": followers, "followee": followees}, dtype="int64"),
        "groups": pd.DataFrame({"user_id": members, "group": groups}, dtype="int64"),
    }


# FakeNewsNet's articles with their cascades

ARTICLE_CHARACTERS = {"gossipcop": 2500, "politifact": 10_000}
TWEET, RETWEET = 2, 3  # the types of a cascade's nodes; the others are the article and replies


def with_cascades(site):
    """The converter for "gossipcop" or "politifact": the articles that have both a text and a cascade."""

    def convert(crawl, cascades):
        articles = []
        shares = []
        for path in sorted(cascades.glob(f"data/nx_network_data/nx_network_data/{site}_*/*.json")):
            label = path.parent.name.removeprefix(f"{site}_")
            page = crawl / "dataset" / site / label / path.stem / "news content.json"
            content = _json(page) if page.exists() else {}
            tweets = [node for node in _descendants(_json(path)) if node["type"] in (TWEET, RETWEET)]
            if not tweets or not content.get("text", "").strip():
                continue
            text = f"{content['title'].strip()}\n\n{content['text'].strip()}"
            articles.append(
                {
                    "id": path.stem,
                    "text": text[: ARTICLE_CHARACTERS[site]].strip(),
                    "label": label,
                    "group": _publisher(content["url"]),
                    "time": _dates(int(median(tweet["time"] for tweet in tweets)), "s"),
                }
            )
            shares += [(path.stem, str(tweet["user"]), tweet["time"]) for tweet in tweets]
        # An id that is filed under both labels has no label that could be trusted.
        articles = pd.DataFrame(articles).drop_duplicates("id", keep=False)
        shares = pd.DataFrame(shares, columns=["article_id", "user_id", "time"])
        shares = _first_shares(shares[shares["article_id"].isin(articles["id"])])
        return {"articles": articles, "shares": shares.assign(time=_dates(shares["time"], "s"))}

    return convert


def _descendants(root):
    waiting = root.get("children", [])[::-1]
    while waiting:
        node = waiting.pop()
        waiting += node.get("children", [])[::-1]
        yield node


def _publisher(url):
    original = re.sub(r"^.*web\.archive\.org/web/[^/]+/", "", url)
    host = urlsplit(original if "://" in original else f"//{original}").hostname or ""
    return host.removeprefix("www.") or None


# Reddit

POSTS_A_CLASS = 2000
POST_CHARACTERS = 2000
QUOTED_COMMENTS = 5
COMMENT_CHARACTERS = 300


def reddit_college(download):
    """A draw of the posts that other people commented on. The commenters are the audience."""
    articles = []
    shares = []
    paths = sorted(download.glob("dat/*/*.json"))
    for path in np.random.default_rng(0).permutation(paths):
        post = _json(path)
        comments = [one for one in _comments(post["comments"]) if _is_reader(one["author"], post)]
        if comments:
            title = post.get("title") or post["title:"]  # as most of the files spell it
            text = f"{title}\n\n{post['text']}"[:POST_CHARACTERS].strip()
            articles.append({"id": post["sid"], "text": text, "label": path.parent.name, "time": post["created"]})
            shares += [
                (post["sid"], one["author"], one["text"][:COMMENT_CHARACTERS], one["created"]) for one in comments
            ]
    articles = pd.DataFrame(articles).groupby("label").head(POSTS_A_CLASS)
    shares = pd.DataFrame(shares, columns=["article_id", "user_id", "text", "time"])
    shares = _first_shares(shares[shares["article_id"].isin(articles["id"])])
    shares["text"] = shares["text"].where(shares.groupby("article_id").cumcount() < QUOTED_COMMENTS)
    return {
        "articles": articles.assign(time=_dates(articles["time"], "s")),
        "shares": shares.assign(time=_dates(shares["time"], "s")),
    }


def _is_reader(name, post):
    """Whether this commenter is neither deleted, nor the post's author, nor a bot by its name."""
    return name not in (None, "AutoModerator", post["author"]) and not name.lower().endswith("bot")


def _comments(by_id):
    for comment in by_id.values():
        yield comment
        yield from _comments(comment.get("replies", {}))


# MovieLens

FIVE_GENRES = {"action", "comedy", "documentary", "drama", "horror"}
OVERVIEWS = "Feature.Engineering.for.NLP.in.Python/dataset/movie_overviews.csv"


def movielens(ratings, overviews):
    """A film has a label if exactly one of five genres applies."""
    films = _films(ratings, overviews)
    films["label"] = films.pop("labels").map(lambda genres: _only(FIVE_GENRES & set(genres)))
    return _with_raters(films, ratings)


def movielens_genres(ratings, overviews):
    films = _films(ratings, overviews)
    return _with_raters(films[films["labels"].map(len) > 0], ratings)


def _only(values):
    return next(iter(values)) if len(values) == 1 else None


def _films(ratings, overviews):
    texts = pd.read_csv(overviews / OVERVIEWS, dtype=str).dropna(subset="overview").drop_duplicates("id")
    films = pd.read_csv(ratings / "movies.csv", usecols=["movieId", "genres"])
    films = films.merge(pd.read_csv(ratings / "links.csv", dtype={"tmdbId": str})).merge(
        texts, left_on="tmdbId", right_on="id"
    )
    genres = films["genres"].str.lower().str.split("|")
    return pd.DataFrame(
        {
            "id": films["movieId"],
            "text": films["title"] + "\n\n" + films["overview"],
            "labels": genres.map(lambda names: sorted(set(names) - {"(no genres listed)"})),
        }
    )


def _with_raters(films, ratings):
    rated = pd.read_csv(ratings / "ratings.csv")
    shares = pd.DataFrame(
        {"article_id": rated["movieId"], "user_id": rated["userId"], "time": _dates(rated["timestamp"], "s")}
    )
    return {
        "articles": films[films["id"].isin(shares["article_id"])],
        "shares": shares[shares["article_id"].isin(films["id"])],
    }


# Answers OnStartups

AREAS = {
    "company law": "legal llc incorporation contract legal-documents",
    "equity": "equity co-founder founder founders partner partnership partnerships shares stock-options",
    "funding": "funding angel investment investors pitch seed-funding valuation venture-capital",
    "intellectual property": "intellectual-property copyright patent trademark",
    "marketing": "marketing advertising branding market-research promotion seo social-media",
    "payments": "payments credit-cards",
    "sales": "sales customers pricing selling",
    "staff": "compensation employees hiring outsourcing salary",
    "tax": "tax accounting",
}
QUESTION_CHARACTERS = 3000
ANSWER_CHARACTERS = {"shares": 200, "posts": 500}
COMMUNITY = "-1"  # the account that holds the posts of deleted users
POST = re.compile(
    r"^## (?P<title>.*)\n\n"
    r"- posted by: .*/users/-1/(?P<user>-?\d+)-.* on (?P<date>[\d-]+)\n"
    r"(?:- tagged: (?P<tags>.*)\n)?"
    r"- score: .*\n",
    re.MULTILINE,
)


def onstartups(download):
    """Those who answered a question are its audience, and a user's answers are their timeline."""
    articles = []
    answers = []
    for path in sorted(download.glob("questions/*/*.md")):
        question, *replies = _posts(path)
        tags = set(re.findall("`([^`]+)`", question["tags"] or ""))
        articles.append(
            {
                "id": path.parent.name,
                "title": question["title"],
                "text": question["text"][:QUESTION_CHARACTERS],
                "label": _only([area for area, own in AREAS.items() if tags & set(own.split())]),
                "time": _dates(question["date"]),
            }
        )
        answers += [
            (path.parent.name, reply["user"], reply["title"].removeprefix("Answer "), reply["date"], reply["text"])
            for reply in replies
            if reply["user"] not in (COMMUNITY, question["user"])
        ]
    answers = pd.DataFrame(answers, columns=["article_id", "user_id", "id", "time", "text"])
    answers = _first_shares(answers.assign(time=_dates(answers["time"])))
    cut = {table: answers.assign(text=answers["text"].str[:length]) for table, length in ANSWER_CHARACTERS.items()}

    profiles = pd.read_json(download / "data/meta/users.jsonl", lines=True).dropna(subset="AboutMe")
    users = pd.DataFrame({"id": profiles["Id"].astype(str), "description": profiles["AboutMe"].map(_plain)})
    tables = {
        "articles": pd.DataFrame(articles),
        "shares": cut["shares"],
        "posts": cut["posts"][answers["text"] != ""].drop(columns="article_id"),
        "users": users[users["id"].isin(answers["user_id"]) & (users["description"] != "")],
    }
    return _renumbered(tables, tables["articles"]["id"])


def _posts(path):
    """The question of a page, then its answers."""
    page = path.read_text(encoding="utf-8").rpartition("\n---\n")[0]  # the rest is the licence
    page = page.partition("\n## No Answers\n")[0]
    headers = list(POST.finditer(page))
    ends = [header.start() for header in headers[1:]] + [len(page)]
    for header, end in zip(headers, ends, strict=True):
        yield header.groupdict() | {"text": _plain(page[header.end() : end])}


def _plain(html):
    lines = LexborHTMLParser(html).text().splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


# Congress

SUMMARY_CHARACTERS = 2000
FEWEST_BILLS = 50  # of a policy area that is a class


def congress_bills(download):
    """Bills with a summary, labelled by policy area. A bill's sponsor and cosponsors are its audience.

    Private bills, which are for the relief of one person, are left out. Five public ones go with them by their titles.
    """
    articles = []
    shares = []
    for bill in map(_json, sorted(download.glob("data/*/bills/*/*/data.json"))):
        area = (bill["subjects_top_term"] or "").lower()
        is_private = area == "private legislation" or "relief of" in bill["official_title"].lower()
        if not bill["summary"] or not bill["sponsor"] or is_private:
            continue
        articles.append(
            {
                "id": bill["bill_id"],
                "title": bill["official_title"],
                "text": bill["summary"]["text"][:SUMMARY_CHARACTERS].strip(),
                "label": area or None,
                "time": _dates(bill["introduced_at"]),
                "enacted": "enacted" if bill["history"]["enacted"] else "not enacted",
            }
        )
        shares.append((bill["bill_id"], bill["sponsor"]["thomas_id"], bill["introduced_at"]))
        cosponsors = [member for member in bill["cosponsors"] if not member["withdrawn_at"]]
        shares += [(bill["bill_id"], member["thomas_id"], member["sponsored_at"]) for member in cosponsors]
    articles = pd.DataFrame(articles).sort_values("id")
    articles["label"] = articles["label"].where(articles["label"].map(articles["label"].value_counts()) >= FEWEST_BILLS)
    shares = pd.DataFrame(shares, columns=["article_id", "user_id", "time"])
    return {"articles": articles, "shares": _first_shares(shares.assign(time=_dates(shares["time"])))}


def cora(download):
    """A paper's users are itself, the papers that it cites and those that cite it."""

    def read(part, *names):
        return pd.read_csv(download / f"data/cora/cora.{part}", sep="\t", names=names, dtype=str)

    articles = read("text", "id", "text").merge(read("labels", "id", "label"))
    articles["text"] = articles["text"].str.strip()
    articles["label"] = articles["label"].str.replace("_", " ").str.lower()
    cites = read("cites", "cited", "citing").to_numpy()
    links = np.vstack([articles[["id", "id"]], np.hstack([cites, cites[:, ::-1]]).reshape(-1, 2)])
    return {"articles": articles, "shares": pd.DataFrame(links, columns=["article_id", "user_id"]).drop_duplicates()}


def ag_news(download):
    """The official test set, and 8,000 articles of the training set. This copy has no titles."""
    topics = {1: "world", 2: "sports", 3: "business", 4: "science and technology"}
    parts = []
    for split, file in (("train", "dev.csv"), ("test", "test.csv")):
        rows = pd.read_csv(download / "data/ag_news" / file)
        texts = rows["content"].str.replace("\\", " ")  # a backslash stands for a line break
        ids = [f"{split}{row}" for row in rows.index]
        parts.append(pd.DataFrame({"id": ids, "text": texts, "label": rows["label"].map(topics), "split": split}))
    return {"articles": pd.concat(parts, ignore_index=True)}
