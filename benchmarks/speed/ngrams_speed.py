"""How many articles does `predict` classify in a CPU second, beside fastText with the same features?

Both go from a saved model and a list of texts to each text's probabilities, on one thread. fastText is measured if it
is installed (`pip install fasttext-wheel`).
"""

import random
import re
import string
import sys
import time
from collections import Counter, deque
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from audience_reg import predict
from audience_reg.data import synthetic_corpus
from audience_reg.models import build_classifier
from audience_reg.study.export import export

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import parser, record, scratch

CORPORA = ("pheme", "reddit-college", "gossipcop")
COLD = 5000  # texts, none of which the model was built from; it is built from up to as many others
STREAM = 100_000
SLOW_SAMPLE = 500  # texts for the export, whose speed does not depend on their number
TRIES = 3


def stream(texts):
    """The texts over and over, without end. A word, number or link that they hold once is spelled anew each time.

    The share of those is the chance that the next word is new (Good and Turing). So new words keep coming as often as
    they do at the end of the corpus, where in a real stream they would become rarer.
    """
    split = [re.split(r"(\w+(?:[^\w\s]+\w+)*)", text) for text in texts]
    counts = Counter(word.lower() for text in split for word in text[1::2])
    rare = [word for text in split for word in text[1::2] if counts[word.lower()] == 1]
    yield from texts
    for turn in count():
        rng = random.Random(turn)
        letters, digits = ("".join(rng.sample(kind, len(kind))) for kind in (string.ascii_lowercase, string.digits))
        cipher = str.maketrans(string.ascii_letters + string.digits, letters + letters.upper() + digits)
        respelled = {word: word.translate(cipher) for word in rare}
        yield from ("".join(map(respelled.get, text, text)) for text in split)


def fast_text(texts, labels, config):
    """Words, pairs of words and runs of 2 to 5 characters, in vectors as wide as ours."""
    import fasttext

    def line(text):
        return text.lower().replace("\n", " ")

    file = scratch() / "fasttext.txt"
    file.write_text("".join(f"__label__{label} {line(text)}\n" for label, text in zip(labels, texts, strict=True)))
    features = {"wordNgrams": 2, "minn": 2, "maxn": 5, "bucket": config.num_pairs + config.num_runs}
    # With few threads, fastText can fail with NaN. Its training is not timed, and it predicts on one thread anyway.
    peer = fasttext.train_supervised(str(file), dim=config.hidden_size - 1, epoch=1, thread=12, verbose=0, **features)
    saved = str(file.with_suffix(".bin"))
    peer.save_model(saved)
    return lambda unseen: fasttext.load_model(saved).predict([line(text) for text in unseen], k=-1)


def exported(folder):
    import onnxruntime

    export(folder, folder / "served")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "served" / "model.onnx", options)
    tokenizer = Tokenizer.from_file(str(folder / "served" / "tokenizer.json"))

    def classify(texts):
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), 64):
            batch = tokenizer.encode_batch_fast(texts[start : start + 64])
            ids = np.array([one.ids for one in batch])
            session.run(None, {"input_ids": ids, "attention_mask": np.array([one.attention_mask for one in batch])})

    return classify


def rates(ways, texts, tries=1):
    """Each way's best. They take turns, so that all meet the same load. No call remembers anything of another."""
    seconds = {name: [] for name in ways}
    for _ in range(tries):
        for name, classify in ways.items():
            classify(texts[:2])  # imports, and compiled code
            start = time.process_time()
            classify(texts)
            seconds[name].append(time.process_time() - start + 1e-9)
    return {name: len(texts) / min(taken) for name, taken in seconds.items()}


def contest(name, corpus, quick):
    """The ways to classify, the saved model, and the texts that it was not built from."""
    labelled = dict(zip(corpus.text_column().to_pylist(), corpus.labels(), strict=True))  # without copies
    texts = random.Random(0).sample(list(labelled), len(labelled))
    size = len(texts) // 2 if quick else min(len(texts) - COLD, COLD)
    model, tokenizer = build_classifier("ngrams", texts[:size], corpus.label_names)
    folder = scratch() / name
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ways = {"`predict`": lambda texts: deque(predict(folder, texts), maxlen=0)}
    if find_spec("fasttext"):
        ways["fastText"] = fast_text(texts[:size], map(labelled.get, texts[:size]), model.config)
    return ways, folder, texts[size:]


def rows_of(name, corpus, quick):
    ways, folder, unseen = contest(name, corpus, quick)
    cold = rates(ways, unseen[:COLD], TRIES)
    if not quick:
        cold |= rates({"The export": exported(folder)}, unseen[:SLOW_SAMPLE])
    streamed = list(islice(stream(unseen), 200 if quick else STREAM))
    for texts, speeds in [(unseen[:COLD], cold), (streamed, rates(ways, streamed))]:
        row = {"Corpus": name, "Characters per text": sum(map(len, texts)) // len(texts), "Texts": f"{len(texts):,}"}
        row |= {way: f"{speed:,.0f}" for way, speed in speeds.items()}
        if "fastText" in speeds:
            row["`predict` over fastText"] = f"{speeds['`predict`'] / speeds['fastText']:.2f}"
        yield row


def main():
    quick = parser(__doc__).parse_args().quick
    corpora = {"invented": synthetic_corpus(120)} if quick else {name: held_out.load(name) for name in CORPORA}
    rows = [row for name, corpus in corpora.items() for row in rows_of(name, corpus, quick)]
    record("ngrams_speed", rows, quick)


if __name__ == "__main__":
    main()
