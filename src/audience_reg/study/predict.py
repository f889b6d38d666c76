"""Label new articles with a saved classifier of any kind."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from audience_reg import models
from audience_reg.data import Corpus, article_texts, read_articles
from audience_reg.data.labels import SINGLE_LABEL, TASKS
from audience_reg.errors import InputError
from audience_reg.models.decision import decision_shift
from audience_reg.models.loading import quiet_library
from audience_reg.models.recipes import recipe_for
from audience_reg.study.fit import graphs
from audience_reg.study.fit.baselines import TfidfClassifier
from audience_reg.study.fit.classify import classify
from audience_reg.study.flagging import Flagging
from audience_reg.study.lines import Line, score_lines
from audience_reg.study.loading import load_text_model
from audience_reg.training import processes

BLOCK = 4096  # articles held in memory at a time
SHOWN_WORDS = 10


class _Reader(NamedTuple):
    """A classifier of texts."""

    names: list[str]
    scores: Callable[[Sequence[str]], np.ndarray]
    task: str = SINGLE_LABEL
    explain: Callable[[Sequence[str]], Any] | None = None
    lean: np.ndarray | None = None


def predict(
    model: str | os.PathLike[str],
    data: Any,
    *,
    columns: dict[str, str] | None = None,
    batch_size: int | None = None,
    explain: bool = False,
    flag: str | None = None,
    precision: float | None = None,
    budget: float | None = None,
    **reading: Any,
) -> Iterator[Line]:
    """For each article, in order: `id`, the chosen `label`, its `score`, and every label's in `scores`.

    The scores are probabilities. The choice leans towards rare classes, so its label need not be the likeliest.
    With several labels per article, `labels` lists those that apply. A regression's value is `target`.

    Args:
        model: A folder that `train` or `save_model` wrote, or a Hub id.
        data: A table or a corpus, on disk or in memory; a list of texts; or "-" for standard input.
        explain: Add `words`: the words that weighed most for the label, with their weights. For ngrams and tfidf.
        flag: A label to look for. It adds `flagged`, by the classifier's choice unless one of the next two is given.
        precision: Flag from the lowest score at which, with 90% confidence, this share of the flagged articles have the
            label. It is refused if the classifier's test labels vouch for no such score.
        budget: Flag this share of the articles, the highest scores first.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Example:
        >>> [line] = predict("classifier", ["Aliens have bought the moon"])
        >>> line["label"], line["score"]
        >>> queue = [line for line in predict("classifier", "new.csv", flag="fake", budget=0.05) if line["flagged"]]
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. It must be 1 or more.")
    flagging = Flagging(flag, precision, budget)
    folder = Path(model)
    is_unes = graphs.is_unes(model)
    corpus = _with_shares(data, columns=columns, **reading) if is_unes and not explain else None
    if corpus:
        names, scores = graphs.predict_unes(folder, corpus)
        yield from flagging.mark(_corpus_lines(corpus, names, scores), model, names, SINGLE_LABEL)
        return

    reader = _Reader(*graphs.unes_on_texts(folder)) if is_unes else _text_reader(model, batch_size)
    if explain and reader.explain is None:
        raise InputError(
            f"{model} has no weight for each word, as ngrams and tfidf have. Leave out --explain. "
            "For other models, use an attribution library such as Captum."
        )
    lines = _text_lines(reader, _blocks(data, columns, reading), explain)
    yield from flagging.mark(lines, model, reader.names, reader.task)


def _corpus_lines(corpus: Corpus, names: list[str], scores: np.ndarray) -> Iterator[Line]:
    for start in range(0, len(scores), BLOCK):
        ids = corpus.table("articles")["id"][start : start + BLOCK].to_pylist()
        yield from score_lines(ids, names, scores[start : start + BLOCK], SINGLE_LABEL)


def _blocks(data: Any, columns: dict[str, str] | None, reading: dict[str, Any]) -> Iterator[pa.Table]:
    is_folder = isinstance(data, str | os.PathLike) and Path(data).is_dir()
    if is_folder and set(reading) - {"articles"}:  # a corpus opens only once its labels are settled
        data = Corpus.load(data, columns=columns, **reading)
        columns = None
    articles = read_articles(data, columns=columns, articles=reading.get("articles", "posts"))
    yield from articles.with_format("arrow").iter(BLOCK)


def _text_lines(reader: _Reader, blocks: Iterator[pa.Table], explain: bool) -> Iterator[Line]:
    def lines_of(block: pa.Table) -> list[Line]:
        texts = article_texts(block)
        lines = list(score_lines(block["id"].to_pylist(), reader.names, reader.scores(texts), reader.task, reader.lean))
        if explain and reader.explain:
            for line, pairs in zip(lines, reader.explain(texts), strict=True):
                line["words"] = _heaviest(pairs)
        return lines

    for lines in processes.share(lines_of, blocks):
        yield from lines


def _with_shares(data: Any, **options: Any) -> Corpus | None:
    """None for articles alone, which need not make a corpus: they may lack ids. `read_articles` names any fault."""
    if (isinstance(data, str) and data == "-") or not isinstance(data, str | os.PathLike | Corpus):
        return None
    try:
        corpus = Corpus.load(data, **options)
    except InputError:
        if not isinstance(data, Corpus) and Path(data).is_dir():
            raise
        return None
    return corpus if len(corpus.shares) else None


def _text_reader(model: str | os.PathLike[str], batch_size: int | None) -> _Reader:
    if (Path(model) / "tfidf.json").exists():
        tfidf = TfidfClassifier.load(Path(model))
        return _Reader(tfidf.label_names, tfidf.probabilities, tfidf.task, tfidf.explain, tfidf.lean)
    with quiet_library():
        classifier, tokenizer = load_text_model(str(model))
    config = classifier.config
    recipe = recipe_for(classifier)
    size = batch_size or recipe.eval_batch_size
    return _Reader(
        [config.id2label[index] for index in range(config.num_labels)],
        lambda texts: classify(classifier, tokenizer, texts, batch_size=size, lean=False)[0],
        TASKS.get(config.problem_type, SINGLE_LABEL),
        partial(models.explain, classifier, tokenizer) if recipe.weighs_words else None,
        decision_shift(config),
    )


def _heaviest(pairs: Sequence[tuple[str, float]]) -> list[list[Any]]:
    heaviest = sorted(pairs, key=lambda pair: -abs(pair[1]))[:SHOWN_WORDS]
    return [[word, float(f"{weight:.4g}")] for word, weight in sorted(heaviest, key=lambda pair: -pair[1]) if weight]
