"""How near do a few labels come to the best published accuracy on AG News and Cora?"""

import logging
import sys
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run, label
from audience_reg.data import Split, synthetic_corpus
from audience_reg.study.fit.api import _learn

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out, invented, rivals
from _lib.common import parser, record

DRAWS = 5


def few_labels(truth, rows, count, draw):
    """`count` of each class among `rows`, and -1 for every other article."""
    labels = np.full(len(truth), -1)
    shuffled = np.random.default_rng(draw).permutation(rows)
    for number in np.unique(truth):
        labels[shuffled[truth[shuffled] == number][:count]] = number
    return labels


def by_the_classifier(corpus, encoder, draw):
    """10 labels a class, and the test articles' text alone."""
    truth = corpus.labels()
    parts = corpus.table("articles")["split"].to_pandas()
    is_test = (parts == "test").to_numpy() if parts.notna().all() else held_out.kept_back(corpus)
    train = np.flatnonzero(~is_test)
    split = Split(train, train[:0], np.flatnonzero(is_test))
    run = Run(seed=draw, text_encoder=encoder, training={"disable_tqdm": True})
    probabilities = _learn(corpus, split, run, few_labels(truth, train, 10, draw), None).probabilities
    return np.mean(probabilities.argmax(1) == truth[is_test])


def by_label(corpus, encoder, draw):
    """20 labels a class, scored on every other article."""
    truth = corpus.labels()
    is_hidden = few_labels(truth, np.arange(len(truth)), 20, draw) < 0
    articles = corpus.table("articles").to_pandas()
    few = Corpus.from_tables(articles.assign(label=articles["label"].mask(is_hidden)), corpus.table("shares"))
    found = np.array([line["label"] for line in label(few, seed=draw, text_encoder=encoder)])
    return np.mean((found == articles["label"].to_numpy())[is_hidden])


TESTS = {
    "ag-news": ("10", "The default model", by_the_classifier, "89.35"),
    "cora": ("20", "`label`", by_label, "84.6"),
}


def main():
    options = parser(__doc__)
    options.add_argument("corpora", nargs="*", default=list(TESTS), help=" or ".join(TESTS))
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)
    encoder = invented.tiny_bert() if args.quick else rivals.MINILM
    for name in args.corpora:
        count, method, accuracy, published = TESTS[name]
        corpus = synthetic_corpus(200) if args.quick else held_out.load(name)
        scores = [100 * accuracy(corpus, encoder, draw) for draw in range(1 if args.quick else DRAWS)]
        row = {
            "Labels a class": count,
            "Ours, with MiniLM in the teacher": method,
            "Accuracy": f"{np.mean(scores):.1f}",
        }
        row |= {"Worst and best draw": f"{min(scores):.1f} to {max(scores):.1f}", "Best published": published}
        record(f"published-{name}", [row], args.quick)


if __name__ == "__main__":
    main()
