"""Every data set of the benchmarks: its terms, its sources, its converter and its counts."""

from collections.abc import Callable
from dataclasses import dataclass

from _lib.corpora import convert
from _lib.corpora.sources import Archive, Repository


@dataclass(frozen=True)
class DataSet:
    terms: str
    sources: list[Archive | Repository]
    convert: Callable  # takes a folder for each source, and returns tables by name
    counts: dict[str, int]  # the rows of each table, and the articles that have a label
    on_request: bool = False  # built only when it is named


def _rumours(*paths):
    return Repository("JiahaoZhang2001/Early-diffusion-signals", "5e250c2f6c3dc328f5285b48422dd2cdf224a0da", paths)


def _crawl(*paths):
    return Repository("YoruCathy/FakeNewsDetect", "a1ae009136fa148074f6cbc0196d95bd1740db05", paths)


def _cascades(site, *left_out):
    paths = (f"/data/nx_network_data/nx_network_data/{site}_*/*.json", *(f"!{name}.json" for name in left_out))
    return Repository("avik-samanta99/Fake-News-Detection", "dd003b35b31a0841fc21f2b3755f03f36b9420c0", paths)


def _fang(*more):
    tables = ["news_info", "source_publication", "report", "deny", "support_*", *more]
    paths = ("/data/news_graph/train_test_*.json", *(f"/data/news_graph/{name}.tsv" for name in tables))
    return Repository("nguyenvanhoang7398/FANG", "7addc8e56391922d63986e863925e405c4f1a399", paths)


# Our copies lack the files of 4 MiB and more. They are left out here too, so that the figures are of the same data.
LARGEST_CASCADES = ["politifact13469", "politifact14667"]
MOST_RETWEETED = [
    *(552805488631758849, 552821069036670976, 553152395371630592, 553506608203169792, 553587013409325058),
    *(553587672137334785, 553590459688570880, 580319078155468800, 580325090367315968, 580348081100734464),
    *(524927281048080385, 524947867975561216, 524952883343925249, 525056576038518785),
]

TWEETS = "Tweets are personal data, under Twitter's terms."
ARTICLES = "Articles belong to their publishers."
CASCADES = (
    "Shu, Mahudeswaran, Wang and Liu 2020, who state no licence and ask you to cite both arXiv 1903.09196 and "
    f"arXiv 1809.01286. {ARTICLES}"
)
FANG = f"Nguyen, Sugiyama, Nakov and Kan 2020, who state no licence. {TWEETS}"
MOVIELENS = "Harper and Konstan 2015: for research, with a citation. The overviews are TMDB's, under its terms."
FILMS = [
    Repository("smanihwr/ml-latest-small", "ba3cd91761e54faa64483456b619d1a1f4d70971", ("/*.csv",)),
    Repository("goodboychan/datacamp_repo", "833e7a73f57fd33af440fffde91b723508379f67", (f"/{convert.OVERVIEWS}",)),
]

DATA_SETS = {
    "twitter15": DataSet(
        f"Ma, Gao and Wong 2017. {TWEETS}",
        [_rumours("/rumor_detection_acl2017/twitter15/")],
        convert.twitter15,
        {"articles": 1490, "labelled": 1490, "shares": 597_706},
    ),
    "politifact": DataSet(
        CASCADES,
        [_crawl("/dataset/politifact/"), _cascades("politifact", *LARGEST_CASCADES)],
        convert.with_cascades("politifact"),
        {"articles": 513, "labelled": 513, "shares": 340_679},
    ),
    "gossipcop": DataSet(
        CASCADES,
        [_crawl("/dataset/gossipcop/"), _cascades("gossipcop")],
        convert.with_cascades("gossipcop"),
        {"articles": 8089, "labelled": 8089, "shares": 1_161_787},
    ),
    "reddit-college": DataSet(
        "Emory NLP 2022, who state no licence. Posts and comments are personal data, under Reddit's terms.",
        [Repository("emorynlp/reddit-college", "86b4acbf92d8c2c8642bba91be93acacdb8b95fb", ("/dat/",))],
        convert.reddit_college,
        {"articles": 13_018, "labelled": 13_018, "shares": 129_152},
    ),
    "movielens": DataSet(MOVIELENS, FILMS, convert.movielens, {"articles": 7051, "labelled": 4854, "shares": 96_667}),
    "movielens-genres": DataSet(
        MOVIELENS, FILMS, convert.movielens_genres, {"articles": 7047, "labelled": 7047, "shares": 96_661}
    ),
    "onstartups": DataSet(
        "The contributors of Stack Exchange's Answers OnStartups: CC BY-SA 3.0. Descriptions often give real names.",
        [
            Repository(
                "collapsed-stacks/onstartups",
                "240fea96a6a543e3e9cf557dcfe08bb74f829622",
                ("/questions/", "/data/meta/users.jsonl"),
            )
        ],
        convert.onstartups,
        {"articles": 9925, "labelled": 4897, "shares": 27_894, "posts": 27_893},
    ),
    "congress-bills": DataSet(
        "Library of Congress (THOMAS): works of the US government, in the public domain.",
        [
            Repository(
                "aloverso/DataScienceFinalProject",
                "67883ea5b77bd83fc18a835e511090035bc9d1cd",
                ("/data/11[23]/bills/hr/*/data.json", "/data/11[23]/bills/s/*/data.json"),
            )
        ],
        convert.congress_bills,
        {"articles": 18_994, "labelled": 18_918, "shares": 246_041},
    ),
    "pheme-rnr": DataSet(
        f"Zubiaga, Liakata and Procter 2016. The labels are CC BY. {TWEETS}",
        [Archive("ndownloader.figshare.com/files/6453753", otherwise=_rumours("/pheme-rnr-dataset/"))],
        convert.as_published("pheme-rnr-dataset"),
        {"articles": 5802, "labelled": 5802, "shares": 61_707},
    ),
    "pheme-scheme": DataSet(
        f"Zubiaga et al. 2016. {TWEETS}",
        [
            _rumours(
                "/pheme-rumour-scheme-dataset/threads/",
                "!**/images/**",
                "!**/urls-content/**",
                *(f"!**/{thread}/retweets.json" for thread in MOST_RETWEETED),
            )
        ],
        convert.as_published("pheme-rumour-scheme-dataset"),
        {"articles": 330, "labelled": 330, "shares": 48_266, "follows": 94_352},
    ),
    "fang": DataSet(
        FANG, [_fang()], convert.as_published("data"), {"articles": 1054, "labelled": 1054, "shares": 64_937}
    ),
    "fang-follows": DataSet(
        FANG,
        [_fang("user_relationships")],
        convert.as_published("data"),
        {"articles": 1054, "labelled": 1054, "shares": 64_937},  # we have no copy of its follows to count
        on_request=True,
    ),
    "buzzfeed-follows": DataSet(
        f"Shu, Sliva, Wang, Tang and Liu 2017, who ask for a citation. {ARTICLES}",
        [
            Repository(
                "KaiDMML/FakeNewsNet",
                "db2f9c0534eb8268df70f9149a4a3730d739d1ca",
                ("/Data/BuzzFeed/", "!BuzzFeedUserUser.txt", "!UserFeature.mat"),
            ),
            Repository(
                "Z-Tiz/Projet_SD701", "327bc725f69bdc6b67c8add869a7e713439bc799", ("/BuzzFeedUserUser.txt.zip",)
            ),
        ],
        convert.buzzfeed_follows,
        {"articles": 182, "labelled": 182, "shares": 22_779, "follows": 634_750},
    ),
    "fakenewsnet-articles": DataSet(
        f"Shu et al. 2020, as a third party crawled it. {ARTICLES}",
        [_crawl("/dataset/")],
        convert.as_published("dataset"),
        {"articles": 16_932, "labelled": 16_932},
    ),
    "recovery": DataSet(
        "Zhou, Mulay, Ferrara and Zafarani 2020: CC BY-NC-SA 4.0.",
        [
            Repository(
                "apurvamulay/ReCOVery",
                "86a1b9c0d02f8f88dd48de5fe8dd767f8f57e483",
                ("/dataset/reliable/", "/dataset/unreliable/"),
            )
        ],
        convert.as_published("dataset"),
        {"articles": 2031, "labelled": 2031},
    ),
    "cora": DataSet(
        "McCallum, Nigam, Rennie and Seymore 2000, in the selection of Sen et al. 2008. No terms are stated.",
        [
            Repository(
                "mikhmakarov/graph_text",
                "b5d9d89398115f1a8e43895b390e0d8146efbd6c",
                tuple(f"/data/cora/cora.{part}" for part in ("text", "labels", "cites")),
            )
        ],
        convert.cora,
        {"articles": 2708, "labelled": 2708, "shares": 13_264},
    ),
    "ag-news": DataSet(
        "Zhang, Zhao and LeCun 2015: for non-commercial research.",
        [
            Repository(
                "HenryPengZou/JointMatch",
                "e976613f55776ce597a2fa06c30ef02512bef82d",
                ("/data/ag_news/dev.csv", "/data/ag_news/test.csv"),
            )
        ],
        convert.ag_news,
        {"articles": 15_600, "labelled": 15_600},
    ),
    "blogcatalog": DataSet(
        "Tang and Liu 2009, from the repository of DeepWalk (Perozzi, Al-Rfou and Skiena 2014).",
        [
            Repository(
                "phanein/deepwalk", "6e6dff245e4692e9bea47e9017c1034e51afbf29", ("/example_graphs/blogcatalog.mat",)
            )
        ],
        convert.blogcatalog,
        {"follows": 667_966, "groups": 14_476},
    ),
}
