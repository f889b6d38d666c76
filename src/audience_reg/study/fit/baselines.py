"""Classifiers without a neural network: TF-IDF with a linear model, and the UNES paper's SVM and guess."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from audience_reg.data import Corpus, Split, apply_control, select_audiences
from audience_reg.features import WORDS, Tfidf
from audience_reg.storage import check_version
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.setups import Run

FORMAT_VERSION = 1


def _per_class(scores: np.ndarray, seen: np.ndarray, classes: int) -> np.ndarray:
    """scikit-learn's columns (one, for two classes) as one per class; a class without labels gets no chance."""
    scores = scores.reshape(len(scores), -1)
    full = np.full((len(scores), classes), -1e4)
    full[:, seen] = np.column_stack([np.zeros(len(scores)), scores]) if len(seen) == 2 else scores
    return full


@dataclass
class TfidfClassifier:
    """Logistic regression on words and word pairs."""

    label_names: list[str]
    vectorizer: Tfidf
    weight: np.ndarray  # (terms, classes)
    bias: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], labels: np.ndarray, label_names: list[str]) -> "TfidfClassifier":
        rare = 2 if len(texts) > 2000 else 1
        vectorizer = Tfidf(**WORDS, min_df=rare, max_features=300_000)
        model = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
        model.fit(vectorizer.fit_transform(texts), labels)
        bias = _per_class(model.intercept_[None], model.classes_, len(label_names))[0]
        weight = _per_class(model.coef_.T, model.classes_, len(label_names))
        weight[:, np.setdiff1d(np.arange(len(label_names)), model.classes_)] = 0
        return cls(label_names, vectorizer, weight, bias)

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        return softmax(self.vectorizer.transform(texts) @ self.weight + self.bias, axis=1)

    def save(self, folder: Path) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "labels": self.label_names,
            "token_pattern": self.vectorizer.token_pattern,
            "terms": self.vectorizer.terms,
        }
        (folder / "tfidf.json").write_text(json.dumps(description), encoding="utf-8")
        save_file({"idf": self.vectorizer.idf, "weight": self.weight, "bias": self.bias}, folder / "tfidf.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "TfidfClassifier":
        saved = json.loads((folder / "tfidf.json").read_text(encoding="utf-8"))
        check_version(folder, saved["format_version"], FORMAT_VERSION)
        arrays = load_file(folder / "tfidf.safetensors")
        vectorizer = Tfidf(saved["terms"], arrays["idf"], **WORDS, token_pattern=saved["token_pattern"])
        return cls(saved["labels"], vectorizer, arrays["weight"], arrays["bias"])


def has_comments(corpus: Corpus) -> bool:
    text = corpus.table("shares")["text"]
    return text.null_count < len(text)


def comments(corpus: Corpus, split: Split, run: Run) -> list[str]:
    """For each article, what its users wrote, earliest first. A control mixes them within each part of the split."""
    joined = [""] * len(corpus.articles)
    for rows in (split.train, split.validation, split.test):
        if len(rows):
            audiences = select_audiences(corpus, rows, text="comment", size=None)
            audiences = apply_control(audiences, run.control, run.seed)
            assert audiences.texts is not None
            written = audiences.texts.take(audiences.indices).to_pylist()
            for row, start, stop in zip(rows, audiences.indptr, audiences.indptr[1:], strict=False):
                joined[row] = "\n".join(written[start:stop])
    return joined


def tfidf(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    texts, train = corpus.texts(), split.train[labels[split.train] >= 0]
    classifier = TfidfClassifier.fit([texts[row] for row in train], labels[train], corpus.label_names)
    if folder:
        classifier.save(folder)
    return Outcome(classifier.probabilities([texts[row] for row in split.test]))


def svm(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    """UNES paper, sections 4.2 and 4.4. The scores are squashed margins: they rank well and are not calibrated."""
    texts = corpus.texts()
    if has_comments(corpus):
        texts = [f"{text}\n{replies}" for text, replies in zip(texts, comments(corpus, split, run), strict=True)]
    train = split.train[labels[split.train] >= 0]
    vectorizer = Tfidf(damp=False, max_features=10_000)
    model = SVC(C=10, gamma=0.1).fit(vectorizer.fit_transform(texts[row] for row in train), labels[train])
    margins = model.decision_function(vectorizer.transform(texts[row] for row in split.test))
    return Outcome(softmax(_per_class(margins, model.classes_, len(corpus.label_names)), axis=1))


def guess(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    rng = np.random.default_rng([run.seed, *split.test[:8]])
    return Outcome(rng.dirichlet(np.ones(len(corpus.label_names)), len(split.test)))
