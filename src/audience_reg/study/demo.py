"""The whole job in small, on a synthetic corpus."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import audience_reg
from audience_reg.parallel import thread_count
from audience_reg.storage import require_unused

REAL_DATA = "https://www.dropbox.com/s/7ewzdrbelpmrnxu/rumdetect2017.zip"
ARTICLES = 800
LABELS = 48
TEST_SIZE = 0.4


def demo(output_dir: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """Run the demo, and yield what to tell the user as it goes."""
    if output_dir is None:
        names = (Path(f"audience-reg-demo{f'-{number}' * (number > 1)}") for number in itertools.count(1))
        output_dir = next(name for name in names if not name.exists())
    require_unused(output_dir)
    folder = Path(output_dir)
    yield (
        f"This corpus is synthetic: {ARTICLES} articles in made-up words, built so that who shared one gives its class "
        f"away. The scores say nothing about real news. It keeps {LABELS} labels.\n\n"
        "1. Does the audience help? Training with it is held against labels alone and against shuffled audiences."
    )
    helper = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(helper, stderr=subprocess.DEVNULL) if thread_count() > 1 else nullcontext():
        corpus = _invented()
        yield str(audience_reg.compare(corpus, labels=LABELS, test_size=TEST_SIZE, output_dir=folder))

    yield "\n2. Train one classifier, and predict from text alone."
    corpus.save(folder / "corpus")
    run = audience_reg.Run(labels=LABELS)
    scores = audience_reg.train(corpus, run, folder / "classifier", test_size=TEST_SIZE)
    yield f"{scores.summary}\nThe first articles:"
    for line in itertools.islice(audience_reg.predict(folder / "classifier", corpus), 3):
        yield f"  {line['id']}: {line['label']} ({line['score']:.2f})"

    yield (
        f"\nOpen {folder / 'report.html'} for the report. Audiences help on real data too, such as Twitter15 (Ma, Gao "
        f"and Wong 2017). Download and unpack {REAL_DATA}, and run this beside its folder twitter15:\n"
        "audience-reg compare twitter15 --labels 64 --output_dir twitter15-study"
    )


def _invented() -> "audience_reg.Corpus":
    """With what most people have: texts, labels, and who shared what."""
    from audience_reg.data import synthetic_corpus

    whole = synthetic_corpus(ARTICLES, text_signal=0.1)
    texts = whole.table("articles").select(["id", "title", "text", "label"])
    return whole.from_tables(texts, whole.table("shares").select(["article_id", "user_id"]), name=whole.name)


def compile_loops() -> None:
    """After an install, each loop is compiled at its first call. A second core does that while torch is loading."""
    from audience_reg.data import synthetic_corpus
    from audience_reg.data.labels import hide
    from audience_reg.training.teacher import teach

    corpus = synthetic_corpus(100)  # its follows lead to the graph's loops too, which the report needs
    teach(corpus, np.arange(100), hide(corpus.labels(), np.arange(50)))


if __name__ == "__main__":
    compile_loops()
