"""CPU time and peak memory of converting an invented Jetstream capture to Parquet, at two sizes ten times apart."""

import os
import random
import resource
import sys
import tempfile
import time
from base64 import b32encode
from hashlib import blake2b
from pathlib import Path

from convert import in_new_process

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record

START = 1_780_000_000
CID = "bafyrei" + "x" * 52
WORDS = [f"{a}{b}{c}" for a in ("ka", "lo", "mi", "su", "te") for b in ("ran", "vel", "dor") for c in ("", "a", "is")]
# Roughly the mix of the live stream, in hundredths.
KINDS = (
    ["like"] * 62 + ["repost"] * 11 + ["follow"] * 9 + ["post"] * 6 + ["reply"] * 5 + ["quote"] + ["profile"]
    + ["unlike"] * 3 + ["block"] * 2
)  # fmt: skip


def invent(path, events):
    """Write events as long as real ones, with one user for ten events. Returns what a reader should find.

    Every share names a post of the capture, which is the most work: in a real one, many posts are older than it.
    """
    rng = random.Random(0)
    digests = (blake2b(b"%d" % i, digest_size=15).digest() for i in range(events // 10))
    users = ["did:plc:" + b32encode(digest).decode().lower() for digest in digests]
    texts = [" ".join(rng.choices(WORDS, k=20)) for _ in range(1000)]
    posts, likes, shares = [], [], 0
    with path.open("w", encoding="utf-8") as file:
        for i in range(events):
            kind = KINDS[int(rng.random() * 100)] if posts else "post"
            did, key = users[int(rng.random() ** 2 * len(users))], f"3m{i * 2654435761 % 2**44:011x}"
            if i % 400 == 0:
                stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(START + i // 400))
            subject = f'{{"cid":"{CID}","uri":"{posts[int(rng.random() ** 2 * len(posts))] if posts else ""}"}}'
            collection, operation, text = "app.bsky.feed.post", "create", f'"text":"{texts[i % 1000]} {i}"'
            if kind in ("like", "repost"):
                collection, fields = f"app.bsky.feed.{kind}", f'"subject":{subject}'
            elif kind in ("follow", "block"):
                collection, fields = f"app.bsky.graph.{kind}", f'"subject":"{users[int(rng.random() * len(users))]}"'
            elif kind == "profile":
                collection, key, fields = "app.bsky.actor.profile", "self", f'"description":"{texts[i % 1000]}"'
            elif kind == "reply":
                fields = f'{text},"reply":{{"parent":{subject},"root":{subject}}}'
            elif kind == "quote":
                fields = f'{text},"embed":{{"$type":"app.bsky.embed.record","record":{subject}}}'
            elif kind == "unlike":
                collection, operation = "app.bsky.feed.like", "delete"
                shares -= bool(likes)
                did, key = likes.pop() if likes else (did, key)
            else:
                fields = f'{text},"langs":["en"]'
            if kind == "like" and len(likes) < 1000:
                likes.append((did, key))
            if kind in ("post", "quote"):
                posts.append(f"at://{did}/{collection}/{key}")
            shares += kind in ("like", "repost", "reply", "quote")
            content = f',"record":{{"$type":"{collection}","createdAt":"{stamp}",{fields}}},"cid":"{CID}"'
            file.write(
                f'{{"did":"{did}","time_us":{START * 10**6 + i * 2500},"kind":"commit","commit":{{"rev":"{key}",'
                f'"operation":"{operation}","collection":"{collection}","rkey":"{key}"'
                f"{content if operation == 'create' else ''}}}}}\n"
            )
    return len(posts), shares


def convert(folder):
    os.environ["AUDIENCE_REG_CACHE"] = str(folder / "cache")
    from audience_reg.data import Corpus

    start = time.process_time()
    corpus = Corpus.load(folder / "capture.jsonl")
    corpus.save(folder / "converted")
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    repeated = corpus.skipped.get("later share of an article by the same user", 0)
    return seconds, peak, len(corpus.articles), len(corpus.shares), repeated


def main():
    args = parser(__doc__).parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rows, times = [], []
    for events in (10_000,) if args.quick else (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            expected = invent(folder / "capture.jsonl", events)
            size = (folder / "capture.jsonl").stat().st_size
            seconds, peak, articles, shares, repeated = in_new_process(convert, folder)
        assert (articles, shares + repeated) == expected, "every post and share that was written must be found"
        times.append(seconds)
        rows.append(
            {
                "Events": f"{events:,}",
                "File (MB)": f"{size / 1e6:,.0f}",
                "Articles": f"{articles:,}",
                "Shares": f"{shares:,}",
                "CPU seconds": f"{seconds:.1f}",
                "Events per CPU second": f"{round(events / seconds, -3):,.0f}",
                "Time ratio": f"{seconds / times[0]:.1f}",
                "Peak memory (GB)": f"{peak / 1e9:.2f}",
            }
        )
    record("jetstream", rows, args.quick)


if __name__ == "__main__":
    main()
