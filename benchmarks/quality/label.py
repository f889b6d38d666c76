"""How good is `label` with few labels, how well does `doubt` find flipped ones, and how fast is it?

scores     five draws of the labels; the score covers the articles whose labels were hidden
doubt      a tenth of 200 labels is flipped, and cleanlab on MiniLM vectors is the rival (pip install cleanlab)
speed      CPU time beside scikit-learn's TF-IDF of the same features with LabelSpreading
shortcuts  the ways of judging a large corpus, forced on small ones; three draws of the labels
"""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from scipy import sparse, stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.semi_supervised import LabelSpreading

from audience_reg.data import Corpus, Split, synthetic_corpus, visible_labels
from audience_reg.features import CHARACTERS, TOKEN, WORDS
from audience_reg.storage import memo
from audience_reg.study.label import doubts, label
from audience_reg.training.teacher import neighbours, parts, teach, terms, views

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.held_out import kept_back, load
from _lib.rivals import MINILM

# Accuracy of Prompt-and-Align (Wu et al., CIKM 2023), from its authors' logs, on their own balanced test sets.
PUBLISHED = {"gossipcop": {16: 61.1, 64: 74.6}, "politifact": {16: 85.3, 64: 86.8}}
PROLIFIC = 50


def corpora(names, quick):
    return [("synthetic", synthetic_corpus(240))] if quick else ((name, load(name)) for name in names)


def seeds(quick):
    return range(2 if quick else 5)


def drawn(corpus, count, seed):
    rows = np.arange(len(corpus.articles))
    return visible_labels(corpus, Split(rows, rows[:0], rows[:0]), seed=seed, count=count)


def interval(values, sign=""):
    """The mean over the draws, with its 95% interval."""
    mean, half = np.mean(values), stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{mean:{sign}.1f} ({mean - half:{sign}.1f} to {mean + half:{sign}.1f})"


def calibration_error(confidence, right):
    """The gap between confidence and accuracy, averaged over ten bins of confidence."""
    return np.abs(np.bincount((confidence * 10).astype(int).clip(max=9), confidence - right)).sum() / len(right)


def judged(corpus, count, seed):
    """The rows whose labels were hidden, and `label`'s class and score for each."""
    lines = list(label(corpus, labels=count, seed=seed))
    rows = np.array([row for row, truth in enumerate(corpus.labels()) if truth >= 0 and "given" not in lines[row]])
    guesses = [corpus.label_names.index(lines[row]["label"]) for row in rows]
    return rows, np.array(guesses), np.array([lines[row]["score"] for row in rows])


def macro_f1(truth, guesses):
    return 100 * f1_score(truth, guesses, average="macro")


def without_prolific(corpus):
    shares = corpus.table("shares").select(["article_id", "user_id"]).to_pandas()
    kept = shares.groupby("user_id")["user_id"].transform("size") <= PROLIFIC
    return Corpus.from_tables(corpus.table("articles"), pa.Table.from_pandas(shares[kept], preserve_index=False))


def scores(quick):
    for name, whole in corpora(["gossipcop", "politifact", "twitter15", "reddit-college", "movielens", "pheme"], quick):
        truth, apart = whole.labels(), kept_back(whole)
        cases = [(name, whole, count) for count in PUBLISHED.get(name, [64])]
        if name == "gossipcop":
            cases.append((f"{name}, users with {PROLIFIC} shares at most", without_prolific(whole), 64))
        for title, corpus, count in cases:
            draws = [judged(corpus, count, seed) for seed in seeds(quick)]
            rows, guesses, confidence = map(np.concatenate, zip(*draws, strict=True))
            fifth = [macro_f1(truth[rows][apart[rows]], guesses[apart[rows]]) for rows, guesses, _ in draws]
            yield {
                "Corpus": title,
                "Labels": count,
                "Macro-F1": interval([macro_f1(truth[rows], guesses) for rows, guesses, _ in draws]),
                "On the kept-back fifth": f"{np.mean(fifth):.1f}",
                "Calibration error": f"{calibration_error(confidence, truth[rows] == guesses):.2f}",
                "Accuracy": f"{100 * np.mean(truth[rows] == guesses):.1f}",
                "Published accuracy": PUBLISHED.get(title, {}).get(count, ""),
            }


def cleanlab_doubts(texts, given):
    """cleanlab's two scores for a label, from a logistic regression's cross-validated probabilities."""
    from cleanlab.rank import get_label_quality_scores

    from audience_reg.training.targets.encoders import encode_texts

    vectors = encode_texts(MINILM, texts)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    found = cross_val_predict(LogisticRegression(C=10), vectors, given, cv=10, method="predict_proba")
    return [-get_label_quality_scores(given, found, method=name) for name in ("self_confidence", "normalized_margin")]


def doubt(quick):
    for name, corpus in corpora(["twitter15", "gossipcop"], quick):
        found, classes = [], len(corpus.label_names)
        for seed in seeds(quick):
            given, rng = drawn(corpus, 200, seed), np.random.default_rng(seed)
            known, flipped = np.flatnonzero(given >= 0), rng.permutation(200) < 20
            given[known] = (given[known] + flipped * rng.integers(1, classes, 200)) % classes
            teacher = teach(corpus, np.arange(len(given)), given, seed=seed)
            rivals = [rng.random(200)] if quick else cleanlab_doubts(corpus.text_column().take(known), given[known])
            rankings = [doubts(given[known], teacher.judged[known]), *rivals]
            found.append(
                [[100 * f(flipped, one) for f in (average_precision_score, roc_auc_score)] for one in rankings]
            )
        for column, measure in enumerate(["Average precision", "ROC AUC"]):
            ours, *rivals = np.array(found)[:, :, column].T
            theirs = max(rivals, key=np.mean)
            means = {"`doubt`": f"{ours.mean():.1f}", "cleanlab": f"{theirs.mean():.1f}"}
            yield {"Corpus": name, "Measure": measure, **means, "Difference": interval(ours - theirs, "+")}


def label_spreading(corpus, given):
    texts = [text[: terms.MAX_CHARACTERS] for text in corpus.texts()]
    shared = {"token_pattern": TOKEN, "min_df": 2, "sublinear_tf": True, "dtype": np.float32}
    kinds = WORDS, CHARACTERS | {"ngram_range": views.RUNS}
    features = [TfidfVectorizer(**shared | options).fit_transform(texts) for options in kinds]
    reading = time.process_time()
    return LabelSpreading("knn", n_neighbors=20, alpha=0.9).fit(sparse.hstack(features, "csr"), given), reading


def warm_up():
    """Load the compiled kernels, and forget every view."""
    list(label(synthetic_corpus(200), labels=16))
    memo.forget()


def speed(quick):
    for _, corpus in corpora(["gossipcop"], quick):
        warm_up()
        truth, start = corpus.labels(), time.process_time()
        rows, guesses, _ = judged(corpus, 64, 0)
        middle = time.process_time()
        model, reading = label_spreading(corpus, drawn(corpus, 64, 0))
        theirs = model.transduction_[rows]
        for name, seconds, found in [
            ("`label`", middle - start, guesses),
            ("TF-IDF and LabelSpreading", time.process_time() - middle, theirs),
            ("Of that, the TF-IDF", reading - middle, None),
        ]:
            score = "" if found is None else f"{macro_f1(truth[rows], found):.1f}"
            yield {"Method": name, "CPU seconds": f"{seconds:.1f}", "Macro-F1": score}


def shortcuts(quick):
    for name, corpus in corpora(["gossipcop", "reddit-college", "twitter15", "movielens"], quick):
        truth = corpus.labels()
        ways = {
            "Exact": nullcontext(),
            "Gain from the bounds": patch.multiple(neighbours, MAX_EXACT=0, MAX_PRODUCTS=0),
            "Gain from four parts": patch.object(parts, "PART_ARTICLES", len(truth) // 4 + 1),
        }
        found = {}
        for heading, way in ways.items():
            with way:
                draws = [judged(corpus, 64, seed) for seed in seeds(quick)[:3]]
            memo.forget()
            found[heading] = np.array([macro_f1(truth[rows], guesses) for rows, guesses, _ in draws])
        exact = found.pop("Exact")
        gains = {heading: interval(scores - exact, "+") for heading, scores in found.items()}
        yield {"Corpus": name, "Exact": f"{exact.mean():.1f}", **gains}


def main():
    studies = {study.__name__: study for study in (scores, doubt, speed, shortcuts)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(studies)}; default: all")
    args = options.parse_args()
    for name in args.parts or studies:
        record(f"label-{name}", list(studies[name](args.quick)), args.quick)


if __name__ == "__main__":
    main()
