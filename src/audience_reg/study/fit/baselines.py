"""Classifiers without a neural network: TF-IDF with a linear model, and the UNES paper's SVM and guess."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from audience_reg.data import Corpus, Split, apply_control, select_audiences
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activate, is_labelled, task_of
from audience_reg.data.probabilities import shifted
from audience_reg.features import WORDS, Tfidf
from audience_reg.storage import check_version
from audience_reg.study.fit.outcome import Outcome, Unsaved
from audience_reg.study.fit.texts import Texts
from audience_reg.study.setups import Run
from audience_reg.training.head.output_map import Calibration

FORMAT_VERSION = 3  # version 1 has no task, and 1 and 2 have neither masks nor a lean


def _per_class(scores: np.ndarray, seen: np.ndarray, classes: int) -> np.ndarray:
    """scikit-learn's columns (one, for two classes) as one per class; a class without labels gets no chance."""
    scores = scores.reshape(len(scores), -1)
    full = np.full((len(scores), classes), -1e4)
    full[:, seen] = np.column_stack([np.zeros(len(scores)), scores]) if len(seen) == 2 else scores
    return full


def _each_label(
    labels: np.ndarray, fit_one: Callable[[np.ndarray], Any], constant: Callable[[float], Any]
) -> list[Any]:
    """One result for each label. A label that always or never applies gets a constant logit."""
    odds = np.log(len(labels) + 1)
    return [fit_one(one) if np.ptp(one) else constant(odds if one[0] else -odds) for one in labels.T.astype(np.int64)]


def _linear_model(features: Any, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights (terms, C) and biases (C,)."""
    task = task_of(labels)
    if task == REGRESSION:
        ridge = Ridge(alpha=1.0).fit(features, labels)
        return ridge.coef_[:, None], np.array([ridge.intercept_])
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    if task == MULTI_LABEL:
        rows = _each_label(
            labels,
            lambda column: np.r_[model.fit(features, column).coef_[0], model.intercept_],
            lambda logit: np.r_[np.zeros(features.shape[1]), logit],
        )
        return np.column_stack(rows)[:-1], np.column_stack(rows)[-1]
    model.fit(features, labels)
    weight = _per_class(model.coef_.T, model.classes_, classes)
    weight[:, np.setdiff1d(np.arange(classes), model.classes_)] = 0
    return weight, _per_class(model.intercept_[None], model.classes_, classes)[0]


@dataclass
class TfidfClassifier:
    """Logistic regression on words and word pairs; ridge regression for a number."""

    label_names: list[str]
    vectorizer: Tfidf
    weight: np.ndarray  # (terms, classes)
    bias: np.ndarray
    task: str = SINGLE_LABEL
    decision_shift: np.ndarray | None = None  # as in the config of a neural classifier
    uninformed_logits: np.ndarray | None = None  # likewise

    @classmethod
    def fit(cls, texts: Sequence[str], labels: np.ndarray, label_names: list[str]) -> "TfidfClassifier":
        rare = 2 if len(texts) > 2000 else 1
        vectorizer = Tfidf(**WORDS, min_df=rare, max_features=300_000)
        weight, bias = _linear_model(vectorizer.fit_transform(texts), labels, len(label_names))
        return cls(label_names, vectorizer, weight, bias, task_of(labels))

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        if not len(texts):
            return np.empty((0, len(self.label_names)))
        features = self.vectorizer.transform(texts)
        logits = features @ self.weight + self.bias
        if self.uninformed_logits is not None:
            logits[features.getnnz(axis=1) == 0] = self.uninformed_logits
        return activate(logits, self.task)

    def calibrate(self, calibration: Calibration) -> None:
        """Its classes weighed alike in training. That lean leaves the probabilities, and stays in the decisions."""
        self.weight = calibration.factor * self.weight
        self.bias = calibration.factor * self.bias + calibration.shift
        self.decision_shift = calibration.decision_shift
        self.uninformed_logits = calibration.prior

    @property
    def lean(self) -> np.ndarray:
        return np.zeros(len(self.label_names)) if self.decision_shift is None else self.decision_shift

    def explain(self, texts: Sequence[str]) -> list[list[tuple[str, float]]]:
        """For each text, its terms and what each adds to the logit of the chosen class, beyond the classes' mean."""
        weight = self.weight - self.weight.mean(axis=1, keepdims=True) if self.task == SINGLE_LABEL else self.weight
        terms = self.vectorizer.terms
        chosen = shifted(self.probabilities(texts), self.lean, self.task).argmax(axis=1)
        return [
            [(terms[term], value * weight[term, label]) for term, value in zip(row.indices, row.data, strict=True)]
            for row, label in zip(self.vectorizer.transform(texts), chosen, strict=True)
        ]

    def save(self, folder: Path) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "labels": self.label_names,
            "token_pattern": self.vectorizer.token_pattern,
            "masks": self.vectorizer.masks,
            "terms": self.vectorizer.terms,
        }
        (folder / "tfidf.json").write_text(json.dumps(description), encoding="utf-8")
        arrays = {"idf": self.vectorizer.idf, "weight": self.weight, "bias": self.bias, "decision_shift": self.lean}
        if self.uninformed_logits is not None:
            arrays["uninformed_logits"] = self.uninformed_logits
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / "tfidf.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "TfidfClassifier":
        saved = json.loads((folder / "tfidf.json").read_text(encoding="utf-8"))
        check_version(folder, saved["format_version"], FORMAT_VERSION)
        arrays = load_file(folder / "tfidf.safetensors")
        masks = saved.get("masks", ())
        vectorizer = Tfidf(saved["terms"], arrays["idf"], masks=masks, token_pattern=saved["token_pattern"], **WORDS)
        task = saved.get("task", SINGLE_LABEL)
        calibrated = (arrays.get("decision_shift"), arrays.get("uninformed_logits"))
        return cls(saved["labels"], vectorizer, arrays["weight"], arrays["bias"], task, *calibrated)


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
    texts = Texts(corpus.text_column())
    train = split.train[is_labelled(labels)[split.train]]
    classifier = TfidfClassifier.fit(texts.take(train), labels[train], corpus.label_names)

    def predict(rows: np.ndarray) -> np.ndarray:
        return classifier.probabilities(texts.take(rows))

    unsaved = Unsaved(predict, lambda assessment: classifier.save(folder), classifier) if folder else None
    return Outcome(predict(split.test), unsaved=unsaved)


def svm(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    """UNES paper, sections 4.2 and 4.4. The scores are squashed margins: they rank well and are not calibrated."""
    texts = corpus.texts()
    task = task_of(labels)
    if has_comments(corpus):
        texts = [f"{text}\n{replies}" for text, replies in zip(texts, comments(corpus, split, run), strict=True)]
    train = split.train[is_labelled(labels)[split.train]]
    vectorizer = Tfidf(damp=False, max_features=10_000)
    known = labels[train]
    features = vectorizer.fit_transform(texts[row] for row in train)
    tested = vectorizer.transform(texts[row] for row in split.test)
    if task == REGRESSION:
        ruler = TransformedTargetRegressor(SVR(C=10, gamma=0.1), transformer=StandardScaler())
        return Outcome(ruler.fit(features, known).predict(tested)[:, None])
    model = SVC(C=10, gamma=0.1)

    def margins(targets: np.ndarray) -> np.ndarray:
        return model.fit(features, targets).decision_function(tested)

    if task == MULTI_LABEL:
        logits = np.column_stack(_each_label(known, margins, lambda logit: np.full(len(split.test), logit)))
    else:
        logits = _per_class(margins(known), model.classes_, len(corpus.label_names))
    return Outcome(activate(logits, task))


def guess(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None) -> Outcome:
    rng = np.random.default_rng([run.seed, *split.test[:8]])
    task = task_of(labels)
    classes = len(corpus.label_names)
    if task == REGRESSION:
        return Outcome(rng.choice(labels[split.train[is_labelled(labels)[split.train]]], (len(split.test), 1)))
    if task == MULTI_LABEL:
        return Outcome(rng.random((len(split.test), classes)))
    return Outcome(rng.dirichlet(np.ones(classes), len(split.test)))
