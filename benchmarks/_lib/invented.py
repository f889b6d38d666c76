"""Stand-ins for quick runs: a tiny BERT, and a crawl in the layouts of FakeNewsNet and ReCOVery."""

import json
from functools import cache

import pandas as pd
from transformers import AutoModelForSequenceClassification, BertConfig, BertTokenizer

from _lib.common import scratch
from audience_reg.data import synthetic_corpus


def tiny_bert():
    """The folder of a random BERT that knows the synthetic corpus's words."""
    folder = scratch() / "tiny-bert"
    if not folder.exists():
        seen = {word.strip(".") for text in synthetic_corpus(100).texts() for word in text.split()}
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(seen)]
        BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=512).save_pretrained(folder)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = BertConfig(vocab_size=len(words), **sizes)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return str(folder)


@cache
def crawl(articles=240):
    """Two folders: FakeNewsNet with tweets and timelines, and ReCOVery with hydrated tweets and timelines."""
    corpus = synthetic_corpus(articles, n_users=30)
    fakenewsnet, recovery = scratch() / "fakenewsnet", scratch() / "recovery"
    descriptions = dict(zip(corpus.users["id"], corpus.users["description"], strict=True))

    def write(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content), encoding="utf-8")

    def tweet(row):
        user = {"id_str": str(1000 + int(row.user_id[1:])), "description": descriptions[row.user_id]}
        return {
            "id_str": str(1000 + int(row.id)),
            "created_at": f"{row.time:%a %b %d %H:%M:%S +0000 %Y}",
            "text": row.text,
            "user": user,
        }

    shares, news, links = corpus.table("shares").to_pandas().groupby("article_id"), [], []
    for number, article in enumerate(corpus.articles):
        tweets = [tweet(row) for row in shares.get_group(article["id"]).itertuples()]
        source = ("politifact", "gossipcop", "recovery")[number % 3]
        folder = fakenewsnet / source / article["label"] / f"{source}-{number}"
        if source == "recovery":
            reliability = int(article["label"] == "real")
            news.append(
                {"news_id": number, "title": article["title"], "body_text": article["text"], "reliability": reliability}
            )
            links += [{"news_id": number, "tweet_id": one["id_str"]} for one in tweets]
            write(recovery / "tweets" / f"{number}.json", tweets)
        else:
            write(folder / "news content.json", {"title": article["title"], "text": article["text"]})
            for one in tweets:
                write(folder / "tweets" / f"{one['id_str']}.json", one)
    pd.DataFrame(news).to_csv(recovery / "recovery-news-data.csv", index=False)
    pd.DataFrame(links).to_csv(recovery / "recovery-social-media-data.csv", index=False)
    for _, posts in corpus.table("posts").to_pandas().groupby("user_id"):
        timeline = [tweet(row) for row in posts.itertuples()]
        for root in (fakenewsnet, recovery):
            write(root / "user_timeline_tweets" / f"{timeline[0]['user']['id_str']}.json", timeline)
    return [fakenewsnet, recovery]
