"""Label new articles with a saved classifier of any kind."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from audience_reg.data import Corpus, article_texts, read_articles
from audience_reg.errors import InputError
from audience_reg.study.fit import graphs
from audience_reg.study.fit.baselines import TfidfClassifier
from audience_reg.study.fit.classifiers import classify, loading
from audience_reg.training.user_encoders import length_limit

BLOCK = 4096  # articles held in memory at a time


def predict(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    columns: dict[str, str] | None = None,
    batch_size: int = 32,
) -> Iterator[dict[str, Any]]:
    """The `id`, `label` and `score` of each article in a table or a corpus folder, in order."""
    folder = Path(model)
    if graphs.is_unes(folder):
        if Path(data).is_file() and Path(data).suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet"):
            raise InputError(f"{model} classifies audiences, so it needs a corpus folder with shares, not one table.")
        corpus = Corpus.load(data, columns=columns)
        yield from _rows(corpus.articles["id"], *graphs.predict_unes(folder, corpus))
        return

    articles = read_articles(data, columns=columns)
    if (folder / "tfidf.json").exists():
        tfidf = TfidfClassifier.load(folder)
        names, probabilities = tfidf.label_names, tfidf.probabilities
    else:
        classifier, tokenizer = _load_text_model(str(model))
        names = [classifier.config.id2label[index] for index in range(classifier.config.num_labels)]

        def probabilities(texts: Any) -> np.ndarray:
            return classify(classifier, tokenizer, texts, batch_size=batch_size)[0]

    for start in range(0, len(articles), BLOCK):
        block = articles.select(range(start, min(start + BLOCK, len(articles))))
        yield from _rows(block["id"], names, probabilities(article_texts(block)))


def _load_text_model(name: str) -> tuple[Any, Any]:
    with loading(name):
        options = {"trust_remote_code": False, "output_loading_info": True}
        classifier, report = AutoModelForSequenceClassification.from_pretrained(name, **options)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if report["missing_keys"]:
        raise InputError(f"{name} is not a trained classifier: it lacks {min(report['missing_keys'])}. Train it first.")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer. Save one beside the model with `tokenizer.save_pretrained`.")
    if tokenizer.model_max_length > 1e6:  # the library's way of saying that it is not set
        tokenizer.model_max_length = length_limit(classifier.base_model, tokenizer)
    return classifier.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), tokenizer


def _rows(ids: Any, names: list[str], probabilities: np.ndarray) -> Iterator[dict[str, Any]]:
    for article, row in zip(ids, probabilities, strict=True):
        yield {"id": article, "label": names[row.argmax()], "score": round(float(row.max()), 6)}
