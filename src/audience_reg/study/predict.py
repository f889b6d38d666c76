"""Label new articles with a saved classifier of any kind."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from audience_reg import processes
from audience_reg.data import Corpus, read_articles
from audience_reg.data.corpus import joined_texts
from audience_reg.data.decision import Line, Outputs, task_in
from audience_reg.errors import InputError
from audience_reg.parallel import blocks, progress
from audience_reg.study.lines import Blocks, column_to_flag, with_flags
from audience_reg.study.predictor import Predictor, Unes, load_predictor

BLOCK = 8192  # articles held in memory at a time
LINES = 200  # made at a time. So few are gone again before Python looks for garbage among them
SHOWN_WORDS = 10


class Judged(NamedTuple):
    ids: list[str]
    logits: np.ndarray
    more: dict[str, list[Any]]  # further fields of the lines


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
    predictor = load_predictor(model, batch_size)
    if explain and not predictor.weighs_words:
        raise InputError(
            f"{model} has no weight for each word, as ngrams and tfidf have. Leave out --explain. "
            "For other models, use an attribution library such as Captum."
        )
    names = predictor.names
    column = column_to_flag(model, names, task_in(predictor.config), flag, precision, budget)
    threshold = precision and _threshold(model, names[cast(int, column)], precision)

    def judge(articles: pa.Table, logits: np.ndarray | None = None) -> Judged:
        texts = joined_texts(articles)
        more = {"words": list(map(_heaviest, predictor.explain(texts, column)))} if explain else {}
        if with_text:
            more["text"] = texts.to_pylist()
        return Judged(articles["id"].to_numpy().tolist(), predictor.logits(texts) if logits is None else logits, more)

    judged = processes.share(judge, _articles(data, columns, reading))
    if isinstance(predictor, Unes):
        if corpus := _with_shares(data, columns=columns, **reading):
            logits = predictor.logits_with_shares(corpus)
            judged = (judge(corpus.table("articles")[block], logits[block]) for block in blocks(len(logits), BLOCK))
        else:
            predictor.warn_of_no_shares()
    yield from with_flags(_lines(judged, predictor), column, budget, threshold)


def _threshold(model: str | os.PathLike[str], label: str, precision: float) -> float:
    from audience_reg.study.scoring.thresholds import read_promises, threshold_for  # slow to import

    promises = read_promises(model)
    if promises is None:
        raise InputError(
            f"No precision can be promised for {model}: its labels were picked by hand or stand for only a part of the "
            "corpus, such as one period, or it comes from Python or from an earlier release. Use --budget, or "
            "run `audience-reg score MODEL DATA --save` on new labels from `audience-reg sample`."
        )
    return threshold_for(label, precision, promises[label])


def _lines(judged: Iterable[Judged], predictor: Predictor) -> Blocks:
    for ids, logits, more in judged:
        for block in blocks(len(ids), LINES):
            outputs = Outputs.of(logits[block], predictor.config)
            lines = outputs.lines(ids[block], predictor.names)
            for name, values in more.items():
                for line, value in zip(lines, values[block], strict=True):
                    line[name] = value
            yield lines, outputs


def _articles(data: Any, columns: dict[str, str] | None, reading: dict[str, Any]) -> Iterator[pa.Table]:
    table = None if columns or reading else _bare_texts(data)
    if table is None:
        is_folder = isinstance(data, str | os.PathLike) and Path(data).is_dir()
        if is_folder and set(reading) - {"articles"}:  # a corpus opens only once its labels are settled
            data = Corpus.load(data, columns=columns, **reading)
            columns = None
        table = read_articles(data, columns=columns, articles=reading.get("articles", "posts")).with_format("arrow")
    yield from (table[block] for block in progress("Predicting", blocks(len(table), BLOCK)))


def _bare_texts(data: Any) -> pa.Table | None:
    """A list of valid strings needs no reading, which would take longer than judging thousands of them."""
    if isinstance(data, list) and set(map(type, data)) == {str}:
        with suppress(UnicodeError):
            ids = pa.array(np.arange(len(data))).cast(pa.string())
            return pa.table({"id": ids, "title": pa.nulls(len(data)), "text": pa.array(data, pa.large_string())})
    return None


def _with_shares(data: Any, **options: Any) -> Corpus | None:
    """None for articles alone, which need not make a corpus: they may lack ids. `read_articles` names any fault."""
    if not isinstance(data, str | os.PathLike | Corpus) or data == "-":
        return None
    try:
        corpus = Corpus.load(data, **options)
    except InputError:
        if not isinstance(data, Corpus) and Path(data).is_dir():
            raise
        return None
    return corpus if corpus.shares else None


def _heaviest(pairs: Sequence[tuple[str, float]]) -> list[list[Any]]:
    heaviest = sorted(pairs, key=lambda pair: -abs(pair[1]))[:SHOWN_WORDS]
    return [[word, float(f"{weight:.4g}")] for word, weight in sorted(heaviest, key=lambda pair: -pair[1]) if weight]
