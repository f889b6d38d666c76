"""Label new articles with a saved classifier of any kind."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from audience_reg import processes
from audience_reg.data import Corpus, read_articles
from audience_reg.data.corpus import joined_texts
from audience_reg.data.decision import Line, Outputs, task_in
from audience_reg.errors import InputError
from audience_reg.parallel import blocks, progress
from audience_reg.study.flagging import Flagging
from audience_reg.study.predictor import Unes, load_predictor

BLOCK = 8192  # articles held in memory at a time
SHOWN_WORDS = 10

Block = tuple[list[Line], np.ndarray]  # lines, and their logits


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
    with_text: bool = False,
    **reading: Any,
) -> Iterator[Line]:
    """For each article, in order: `id`, the chosen `label`, its `score`, and every label's in `scores`.

    The scores are probabilities. The choice leans towards rare classes, so its label need not be the likeliest.
    With several labels per article, `labels` lists those that apply. A regression's value is `target`.

    Args:
        model: A folder that `train` or `save_model` wrote, or a Hub id.
        data: A table or a corpus, on disk or in memory; a list of texts; or "-" for standard input.
        explain: Add `words`: the words that weighed most for the label, or for `flag`, with their weights.
            For ngrams and tfidf.
        flag: A label to look for. It adds `flagged`, by the classifier's choice unless one of the next two is given.
        precision: Flag from the lowest score at which, with 90% confidence, this share of the flagged articles have the
            label. It is refused if the classifier's test labels vouch for no such score.
        budget: Flag this share of the articles, the highest scores first.
        with_text: Add the article's `text`, as the table of `--output FILE.csv` has it.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Example:
        >>> [line] = predict("classifier", ["Aliens have bought the moon"])
        >>> line["label"], line["score"]
        >>> queue = [line for line in predict("classifier", "new.csv", flag="fake", budget=0.05) if line["flagged"]]
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. It must be 1 or more.")
    flagging = Flagging(flag, precision, budget)
    predictor = load_predictor(model, batch_size)
    if explain and not predictor.weighs_words:
        raise InputError(
            f"{model} has no weight for each word, as ngrams and tfidf have. Leave out --explain. "
            "For other models, use an attribution library such as Captum."
        )
    names = predictor.names
    flagged = flagging.column(model, names)

    def judge(articles: pa.Table) -> Block:
        texts = joined_texts(articles)
        outputs = predictor.outputs(texts)
        lines = outputs.lines(articles["id"].to_pylist(), names)
        if explain:
            for line, pairs in zip(lines, predictor.explain(texts, flagged), strict=True):
                line["words"] = _heaviest(pairs)
        return _with_texts(lines, texts) if with_text else lines, outputs.logits

    judged = processes.share(judge, _articles(data, columns, reading))
    if isinstance(predictor, Unes):
        corpus = _with_shares(data, columns=columns, **reading)
        if corpus:
            judged = _judge_with_shares(predictor, corpus, with_text)
        else:
            predictor.warn_of_no_shares()
    yield from flagging.flag(judged, model, names, task_in(predictor.config))


def _judge_with_shares(predictor: Unes, corpus: Corpus, with_text: bool) -> Iterator[Block]:
    logits = predictor.logits_with_shares(corpus)
    for block in blocks(len(logits), BLOCK):
        articles = corpus.table("articles")[block]
        lines = Outputs.of(logits[block], predictor.config).lines(articles["id"].to_pylist(), predictor.names)
        yield _with_texts(lines, joined_texts(articles)) if with_text else lines, logits[block]


def _with_texts(lines: list[Line], texts: pa.Array) -> list[Line]:
    return [line | {"text": text} for line, text in zip(lines, texts.to_pylist(), strict=True)]


def _articles(data: Any, columns: dict[str, str] | None, reading: dict[str, Any]) -> Iterator[pa.Table]:
    is_folder = isinstance(data, str | os.PathLike) and Path(data).is_dir()
    if is_folder and set(reading) - {"articles"}:  # a corpus opens only once its labels are settled
        data = Corpus.load(data, columns=columns, **reading)
        columns = None
    articles = read_articles(data, columns=columns, articles=reading.get("articles", "posts"))
    table = articles.with_format("arrow")
    yield from (table[block] for block in progress("Predicting", blocks(len(table), BLOCK)))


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


def _heaviest(pairs: Sequence[tuple[str, float]]) -> list[list[Any]]:
    heaviest = sorted(pairs, key=lambda pair: -abs(pair[1]))[:SHOWN_WORDS]
    return [[word, float(f"{weight:.4g}")] for word, weight in sorted(heaviest, key=lambda pair: -pair[1]) if weight]
