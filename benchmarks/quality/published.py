"""How near do a few labels come to the best published accuracy on AG News and Cora?"""

import logging
import sys
from functools import partial
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run, label
from audience_reg.data import Split, synthetic_corpus
from audience_reg.study.fit.api import _learn

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out, invented, rivals
from _lib.common import has_bf16, kept, parser, record

MPNET = "sentence-transformers/all-mpnet-base-v2"


def few_labels(truth, rows, count, draw):
    """`count` of each class among `rows`, and -1 for every other article."""
    labels = np.full(len(truth), -1)
    shuffled = np.random.default_rng(draw).permutation(rows)
    for number in np.unique(truth):
        labels[shuffled[truth[shuffled] == number][:count]] = number
    return labels


def by_classifier(corpus, run):
    """10 labels a class, and the test articles' text alone."""
    truth = corpus.labels()
    parts = corpus.table("articles")["split"].to_pandas()
    is_test = (parts == "test").to_numpy() if parts.notna().all() else held_out.kept_back(corpus)
    train = np.flatnonzero(~is_test)
    split = Split(train, train[:0], np.flatnonzero(is_test))
    probabilities = _learn(corpus, split, run, few_labels(truth, train, 10, run.seed), None).probabilities
    return np.mean(probabilities.argmax(1) == truth[is_test])


def by_ngrams(corpus, encoder, draw):
    return by_classifier(corpus, Run(seed=draw, text_encoder=encoder, training={"disable_tqdm": True}))


def by_probe(corpus, encoder, draw):
    """The encoder is the classifier. Fine-tuning it would take hours on a CPU, so one step follows its probe."""
    training = {"disable_tqdm": True, "max_steps": 1, "bf16": has_bf16()}
    return by_classifier(corpus, Run(model=encoder, seed=draw, max_length=64, training=training))


def by_label(corpus, encoder, draw):
    """20 labels a class, scored on every other article."""
    truth = corpus.labels()
    is_hidden = few_labels(truth, np.arange(len(truth)), 20, draw) < 0
    articles = corpus.table("articles").to_pandas()
    few = Corpus.from_tables(articles.assign(label=articles["label"].mask(is_hidden)), corpus.table("shares"))
    found = np.array([line["label"] for line in label(few, seed=draw, text_encoder=encoder)])
    return np.mean((found == articles["label"].to_numpy())[is_hidden])


# Each test's corpus, method in words and in code, encoder, and draws. A draw of the larger encoder takes 15 minutes.
TESTS = {
    "ag-news": ("ag-news", "The default model, with MiniLM in the teacher", by_ngrams, rivals.MINILM, 5),
    "ag-news-mpnet": ("ag-news", "all-mpnet-base-v2, with its probe as the head", by_probe, MPNET, 1),
    "cora": ("cora", "`label`, with MiniLM", by_label, rivals.MINILM, 5),
}
PUBLISHED = {"ag-news": "89.35", "cora": "84.6"}


def main():
    options = parser(__doc__)
    options.add_argument("tests", nargs="*", default=list(TESTS), help=", ".join(TESTS))
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)
    for name in args.tests:
        source, method, accuracy, encoder, draws = TESTS[name]
        if args.quick:
            one_draw = partial(accuracy, synthetic_corpus(100), invented.tiny_bert())
        else:
            one_draw = partial(accuracy, held_out.load(source), encoder)
        scores = [100 * kept(f"{name}-{draw}", partial(one_draw, draw)) for draw in range(1 if args.quick else draws)]
        row = {
            "Ours": method,
            "Draws": draws,
            "Accuracy": f"{np.mean(scores):.1f}",
            "Worst and best draw": f"{min(scores):.1f} to {max(scores):.1f}",
            "Best published": PUBLISHED[source],
        }
        record(f"published-{name}", [row], args.quick)


if __name__ == "__main__":
    main()
