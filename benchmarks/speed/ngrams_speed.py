"""How fast `ngrams` predicts, from texts to probabilities, beside a scikit-learn pipeline with the same features."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.few_labels_runs import load

REPEATS = 3


def rates(name, quick):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union
    from transformers import pipeline

    from audience_reg.features import CHARACTERS, TOKEN, WORDS
    from audience_reg.models import build_classifier
    from audience_reg.study.fit.classify import classify

    corpus = load(name, quick)
    step = max(2, len(corpus.articles) // 750)
    texts, labels, unseen = corpus.texts()[::step], corpus.labels()[::step], corpus.texts()[1::step]
    model, tokenizer = build_classifier("ngrams", texts, corpus.label_names)  # its speed is the same once trained
    config = model.config
    words = TfidfVectorizer(token_pattern=TOKEN, max_features=config.vocab_size + config.num_pairs, **WORDS)
    runs = TfidfVectorizer(max_features=config.num_runs, **CHARACTERS)
    peer = make_pipeline(make_union(words, runs), LogisticRegression(max_iter=20, tol=0.01)).fit(texts, labels)
    stock = pipeline("text-classification", model, tokenizer=tokenizer, device="cpu", truncation=True, batch_size=256)
    ways = {
        "scikit-learn": peer.predict_proba,
        "`predict`": lambda texts: classify(model, tokenizer, texts, batch_size=256, quiet=True),
        "`pipeline`": stock,
    }
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(1 if quick else REPEATS):
        for way, call in ways.items():
            start = time.process_time()
            call(unseen)
            best[way] = min(best[way], time.process_time() - start + 1e-9)
    row = {"Corpus": name, "Characters per article": round(sum(map(len, unseen)) / len(unseen))}
    for way, seconds in best.items():
        row[way] = f"{len(unseen) / seconds:,.0f}" + f" ({best['scikit-learn'] / seconds:.1f}×)" * (way[0] == "`")
    return row


def main():
    quick = parser(__doc__).parse_args().quick
    record("ngrams_speed", [rates(name, quick) for name in ["twitter15", "gossipcop"][: 1 if quick else None]], quick)


if __name__ == "__main__":
    main()
