"""The whole job in small, on a synthetic corpus."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from audience_reg.data import synthetic_corpus
from audience_reg.models.loading import quiet_library
from audience_reg.storage import require_unused
from audience_reg.study.compare import compare
from audience_reg.study.fit import train
from audience_reg.study.predict import predict
from audience_reg.study.setups import Run

REAL_DATA = "https://www.dropbox.com/s/7ewzdrbelpmrnxu/rumdetect2017.zip"
LABELS = 48
TEST_SIZE = 0.4


def demo(output_dir: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """Run the demo, and yield what to tell the user as it goes."""
    if output_dir is None:
        names = (Path(f"audience-reg-demo{f'-{number}' * (number > 1)}") for number in itertools.count(1))
        output_dir = next(name for name in names if not name.exists())
    require_unused(output_dir)
    folder = Path(output_dir)
    corpus = synthetic_corpus(1500, text_signal=0.1)
    yield (
        f"This corpus is synthetic: {len(corpus.articles)} articles in made-up words, built so that who shared one "
        f"gives its class away. The scores say nothing about real news. It keeps {LABELS} labels."
    )

    yield "\n1. Does the audience help? Training with it is held against labels alone and against shuffled audiences."
    yield str(compare(corpus, labels=LABELS, split="stratified", test_size=TEST_SIZE, output_dir=folder))

    yield "\n2. Train one classifier, and predict from text alone."
    corpus.save(folder / "corpus")
    run = Run(labels=LABELS, training={"disable_tqdm": True})
    with quiet_library():
        scores = train(corpus, run, folder / "classifier", test_size=TEST_SIZE)
        first = list(itertools.islice(predict(folder / "classifier", folder / "corpus"), 3))
    yield f"{scores.summary}\nThe first articles:"
    for row in first:
        yield f"  {row['id']}: {row['label']} ({row['score']:.2f})"

    yield (
        f"\nOpen {folder / 'report.html'} for the report. Audiences help on real data too, such as Twitter15 (Ma, Gao "
        f"and Wong 2017). Download and unpack {REAL_DATA}, and run this beside its folder twitter15:"
    )
    yield "audience-reg compare twitter15 --labels 64 --output_dir twitter15-study"
