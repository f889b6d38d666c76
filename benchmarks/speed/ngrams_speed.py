"""How many articles a second does `ngrams` classify in bulk, beside scikit-learn and fastText with the same features?

From texts to probabilities, in CPU time on one thread. fastText is measured if it is installed. The last two
columns show what limits ours: the speed of the tokenizer alone, which masks handles and spells unknown words.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from tokenizers import Tokenizer

from audience_reg import predict
from audience_reg.data import synthetic_corpus
from audience_reg.features import CHARACTERS, TOKEN, WORDS
from audience_reg.models import build_classifier, token_column
from audience_reg.study.export import export
from audience_reg.study.predict import BLOCK

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import parser, record
from _lib.studies import scratch

TRAINING = 1000  # articles; a model's speed does not depend on how well it was trained
SLOW_SAMPLE = 500  # articles for the ways whose speed does not depend on the number


def scikit_learn(texts, labels, config):
    words = TfidfVectorizer(token_pattern=TOKEN, max_features=config.vocab_size + config.num_pairs, **WORDS)
    runs = TfidfVectorizer(max_features=config.num_runs, **CHARACTERS)
    peer = make_pipeline(make_union(words, runs), LogisticRegression(max_iter=20, tol=0.05))
    return peer.fit(texts, labels).predict_proba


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
    return lambda unseen: peer.predict([line(text) for text in unseen], k=-1)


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


def rate(classify, texts):
    classify(texts[:2])
    start = time.process_time()
    classify(texts)
    return len(texts) / (time.process_time() - start + 1e-9)


def row(name, corpus, quick):
    rows = np.random.default_rng(0).permutation(np.flatnonzero(corpus.labels() >= 0))
    texts = corpus.text_column(rows).to_pylist()
    size = min(TRAINING, len(texts) // 2)
    training = texts[:size], corpus.labels()[rows[:size]]
    unseen = texts[size:]

    model, tokenizer = build_classifier("ngrams", texts[:size], corpus.label_names)
    folder = scratch() / name
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    peers = {"scikit-learn": rate(scikit_learn(*training, model.config), unseen[:SLOW_SAMPLE])}
    if find_spec("fasttext"):
        peers["fastText"] = rate(fast_text(*training, model.config), unseen)
    ours = {"`predict`": rate(lambda texts: list(predict(folder, texts)), unseen)}
    standalone = tokenizer.backend_tokenizer
    limits = {
        "Tokenizing alone, in `predict`": rate(lambda texts: token_column(tokenizer, texts), unseen[:BLOCK]),
        "Tokenizing alone, for the export": rate(standalone.encode_batch_fast, unseen[:SLOW_SAMPLE]),
    }
    if not quick:
        ours["The export"] = rate(exported(folder), unseen[:SLOW_SAMPLE])
    return {
        "Corpus": name,
        "Articles": f"{len(unseen):,}",
        "Characters per article": round(sum(map(len, unseen)) / len(unseen)),
        **{way: f"{speed:,.0f}" for way, speed in peers.items()},
        **{way: f"{speed:,.0f} ({speed / max(peers.values()):.1f}× the faster peer)" for way, speed in ours.items()},
        **{way: f"{speed:,.0f}" for way, speed in limits.items()},
    }


def main():
    quick = parser(__doc__).parse_args().quick
    if quick:
        rows = [row("invented", synthetic_corpus(120), quick)]
    else:
        rows = [row(name, held_out.load(name), quick) for name in ("reddit-college", "gossipcop")]
    record("ngrams_speed", rows, quick)


if __name__ == "__main__":
    main()
