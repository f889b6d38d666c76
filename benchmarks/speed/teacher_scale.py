"""CPU time and peak memory of `train`, or of the teacher alone, on generated corpora of growing size.

Each article has 500 characters of real words, 50 shares and 10 follows to its name. 256 articles are labelled.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record

SHARES, FOLLOWS, USERS, LABELS, TOPICS = 50, 10, 5, 256, 200
WORDS, CHARACTERS, BLOCK = 125, 500, 20_000


def vocabulary(quick):
    """Every word of gossipcop, as often as it occurs there."""
    if quick:
        return pa.array([f"word{number}" for number in range(500)]), np.arange(500)
    texts = pq.read_table(data("gossipcop") / "articles.parquet")["text"].combine_chunks()
    words = pc.list_flatten(pc.utf8_split_whitespace(texts)).dictionary_encode()
    return words.dictionary, words.indices.to_numpy()


def draw_users(rng, classes, users, loyalty):
    """Even ids lean to one class and odd ids to the other. The user of rank r is drawn in proportion to 1 / r."""
    ranks = (20 * ((users / 40 + 1) ** rng.random(len(classes)) - 1)).astype(np.int64)
    return 2 * ranks + np.where(rng.random(len(classes)) < loyalty, classes, rng.integers(2, size=len(classes)))


def sentences(words, chosen, characters):
    lists = pa.FixedSizeListArray.from_arrays(words.take(chosen.ravel()).cast(pa.string()), chosen.shape[1])
    return pc.utf8_slice_codeunits(pc.binary_join(lists.cast(pa.list_(pa.string())), " "), 0, characters)


def invent(folder, articles, comments, quick, shares=SHARES, follows=FOLLOWS, characters=CHARACTERS):
    """An article has a topic, which gives a tenth of its words and leans to one class."""
    rng, (words, running) = np.random.default_rng(0), vocabulary(quick)
    own_words, users = rng.integers(len(words), size=(TOPICS, 30)), USERS * articles
    truth = rng.integers(2, size=articles)
    np.save(folder / "truth.npy", truth)
    for start in range(0, articles, BLOCK):
        ids = np.arange(start, min(start + BLOCK, articles))
        classes, shape = truth[ids], (len(ids), WORDS * characters // CHARACTERS)
        topics = 2 * rng.integers(TOPICS // 2, size=len(ids)) + (classes ^ (rng.random(len(ids)) < 0.15))
        topical = own_words[topics[:, None], rng.integers(30, size=shape)]
        chosen = np.where(rng.random(shape) < 0.1, topical, rng.choice(running, shape))
        texts = sentences(words, chosen, characters)
        labels = pa.array(np.array(["fake", "real"])[classes], mask=ids >= min(LABELS, articles // 2))
        sizes = rng.lognormal(0, 1, len(ids))
        shared = rng.choice(ids, shares * len(ids), p=sizes / sizes.sum())
        followers = rng.integers(users, size=follows * len(ids))
        tables = {
            "articles": {"id": ids, "text": texts, "label": labels},
            "shares": {"article_id": shared, "user_id": 10**9 + draw_users(rng, truth[shared], users, 0.5)},
            "follows": {"follower": 10**9 + followers, "followee": 10**9 + draw_users(rng, followers % 2, users, 0.8)},
        }
        if comments:
            written = sentences(words, rng.choice(running, (len(shared) // 5, 50)), 200)
            tables["shares"]["text"] = pa.concat_arrays([written, pa.nulls(len(shared) - len(written), pa.string())])
        for name, columns in tables.items():
            table = pa.table(columns)
            if len(table):
                (folder / "corpus" / name).mkdir(parents=True, exist_ok=True)
                pq.write_table(table, folder / "corpus" / name / f"{start:09d}.parquet")


def measure(folder, job, quick):
    """In a new process: CPU seconds with imports and reading the files, peak bytes, and accuracy on 2,000 articles."""
    if not quick:
        os.environ["AUDIENCE_REG_CACHE"] = str(folder / "cache")
    import audience_reg
    from audience_reg.study.label import label

    started, corpus = time.process_time(), audience_reg.Corpus.load(folder / "corpus")
    reading = time.process_time() - started
    if job == "train":
        run = audience_reg.Run(training={"max_steps": 2} if quick else {})
        audience_reg.train(corpus, run, folder / "model", **({"test_size": 0.2} if quick else {}))
    else:
        lines = [line for row, line in enumerate(label(corpus)) if row >= len(corpus.articles) - 2000]
    seconds = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if job == "train":
        lines = audience_reg.predict(folder / "model", corpus.table("articles")[-2000:].select(["id", "text"]))
    truth = np.load(folder / "truth.npy")
    right = np.mean([(line["label"] == "real") == truth[int(line["id"])] for line in lines])
    return {"seconds": seconds, "reading": reading, "peak": peak, "right": right, "shares": len(corpus.shares)}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    options = parser(__doc__)
    options.add_argument("job", nargs="?", choices=["label", "train"], default="label")
    options.add_argument("--articles", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    options.add_argument("--comments", action="store_true", help="a fifth of the shares has 200 characters of text")
    args = options.parse_args()
    rows, last = [], None
    for articles in [200] if args.quick else args.articles:
        with tempfile.TemporaryDirectory() as scratch:
            run = (lambda function, *arguments: function(*arguments)) if args.quick else in_new_process
            run(invent, Path(scratch), articles, args.comments, args.quick)
            found = run(measure, Path(scratch), args.job, args.quick)
        print(articles, found, file=sys.stderr, flush=True)
        rows.append(
            {
                "Articles": f"{articles:,}",
                "Distinct shares": f"{found['shares']:,}",
                "CPU seconds": f"{found['seconds']:.0f}",
                "Of these, reading the files": f"{found['reading']:.0f}",
                "Times the row above": f"{found['seconds'] / last:.1f}" if last else "",
                "Peak memory (GB)": f"{found['peak'] / 1e9:.1f}",
                "Accuracy": f"{100 * found['right']:.0f}",
            }
        )
        last = found["seconds"]
    record(f"teacher_scale-{args.job}-{articles}{'-comments' * args.comments}", rows, args.quick)


if __name__ == "__main__":
    main()
