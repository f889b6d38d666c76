"""Write a sheet of the articles to label next, and the record of how they were drawn."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from audience_reg.data import Corpus
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.ingest.samples import RECORD_FORMAT, RECORD_VERSION
from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError
from audience_reg.storage import whole, write_text
from audience_reg.study.descriptions import read_descriptions, with_classes
from audience_reg.study.lines import BYTE_ORDER_MARK, column_of, log_odds, require_share, spreadsheet_csv
from audience_reg.study.sampling import TOP_SHARE, draw_flagged, draw_round
from audience_reg.study.scoring.weighting import draws_of
from audience_reg.study.setups import require_seed

logger = logging.getLogger(__name__)


def sample(
    data: CorpusSource,
    *,
    size: int,
    output: str | os.PathLike[str],
    seed: int = 42,
    typical: bool = False,
    text_encoder: Any = None,
    class_descriptions: Mapping[str, str] | str | os.PathLike[str] | None = None,
    models: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    flag: str | None = None,
    budget: float | None = None,
    columns: dict[str, str] | None = None,
    **reading: Any,
) -> str:
    """Write a sheet of the articles to label next, as `audience-reg sample` does.

    The draw is spread over the corpus's topics and audiences. Later rounds favour what still lacks labels, new
    articles, and those that are likely to have a rare class. Every article keeps some chance, and the sheet records
    it, so that its labels can be weighted to stand for the corpus. Fill in the sheet, put it into the corpus's folder
    and call this again: a few rounds of about 50 find more than one large round.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        size: How many unlabelled articles to draw.
        output: A new CSV file. The record of the draw goes beside it, as `NAME.round-N.parquet`. Keep the two together.
        seed: Seeds the draw, together with the number of the round.
        typical: Take the most typical articles. They train best, but stand only for themselves in a figure.
        text_encoder: A pretrained model (Hub id, folder, or object with `encode`) as one more view of the text.
        class_descriptions: A sentence for some classes, by their names, or a table of them. They help to find a rare
            class, even one that has no label yet.
        models: Saved classifiers, for `score` to measure. The draw is among the articles that none has seen, and
            mostly where they flag or differ. The first is measured best.
        flag: The label that `models` look for. By default it is the one that the first of them gives least.
        budget: The share of those articles that each flags: 0.05 by default.
        columns: As in `Corpus.load`.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Returns:
        What was drawn and what to do with it, in words.

    Example:
        >>> print(sample("corpus", size=50, output="corpus/sheet-2.csv"))
    """
    output = Path(output)
    models = list(map(str, [models] if isinstance(models, str | os.PathLike) else models or ()))
    if size < 1:
        raise InputError(f"--size is {size}. It must be 1 or more.")
    require_seed(seed)
    if output.suffix.lower() != ".csv":
        raise InputError(f"The sheet is a CSV file, so {output} must end in .csv.")
    if output.exists():
        raise InputError(f"{output} already exists, and may hold labels. Choose a new name for each round.")
    if models and (typical or text_encoder is not None):
        raise InputError("With --models, their scores decide the draw. Leave out --typical and --text_encoder.")
    if not models and (flag is not None or budget is not None):
        raise InputError("--flag and --budget say what classifiers flag. Name one or two with --models.")
    budget = TOP_SHARE if budget is None else budget
    require_share("budget", budget)

    descriptions = read_descriptions(class_descriptions or {})
    corpus = with_classes(Corpus.load(data, columns=columns, **reading), descriptions)
    labels = corpus.labels()
    among, odds, flag = _judge_unseen(corpus, models, flag)
    known = is_labelled(labels)[among]
    pool = among[~known]
    kind = "unseen, unlabelled articles" if models else "unlabelled articles"
    if size > len(pool):
        raise InputError(f"{corpus.name} has only {len(pool):,} {kind}, so --size is too large.")

    number = int(draws_of(corpus)["sample_round"].fillna(0).max()) + 1
    rng = np.random.default_rng([seed, number])
    if models:
        drawn = draw_flagged(np.stack(odds), known, budget, size, rng)
        drawn.index = among[drawn.index]
        how = f"drawn with higher chances for the top {100 * budget:g}% for {flag}"
    else:
        encode = None if text_encoder is None else partial(_encode, text_encoder, corpus)
        drawn, how = draw_round(
            corpus, labels, pool, size, rng, typical=typical, encode=encode, descriptions=descriptions
        )
    record = _write(corpus, number, drawn, among, pool, output)
    return (
        f"Round {number}: {size:,} of {len(pool):,} {kind}, {how}.\n"
        f"Fill in the column `{_label_column(corpus)}` of {output} from the top, skip no row, and keep the other "
        f"columns. Its labels count once it is saved in the corpus's folder. Keep {record.name} beside it."
    )


def _encode(encoder: Any, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    from audience_reg.training.targets.encoders import encode_texts  # slow to import

    return encode_texts(encoder, corpus.text_column(rows))


def _judge_unseen(
    corpus: Corpus, models: Sequence[Any], flag: str | None
) -> tuple[np.ndarray, list[np.ndarray], str | None]:
    """The rows that none of the models has seen, each model's log-odds for them, and the label that those are of."""
    if not models:
        return np.arange(len(corpus.articles)), [], flag
    # Slow to import.
    from audience_reg.study.predictor import load_predictor
    from audience_reg.study.score import outputs_for
    from audience_reg.study.seen import seen_by

    predictors = list(map(load_predictor, models))
    seen = seen_by(models, corpus)
    for model in seen.unrecorded:
        logger.warning("%s has no full record of what it trained on, so the articles are taken as unseen.", model)
    unseen = np.flatnonzero(~seen.articles)
    if not len(unseen):
        raise InputError(
            f"{' or '.join(models)} has seen every article of {corpus.name}, with its label or without. "
            "Add newer articles, and draw from those before you train on them."
        )
    odds = []
    for model, predictor in zip(models, predictors, strict=True):
        outputs = outputs_for(predictor, corpus, unseen)
        flag = predictor.names[outputs.scores.mean(axis=0).argmin()] if flag is None else flag
        odds.append(log_odds(outputs, column_of(model, predictor.names, flag)))
    return unseen, odds, flag


def _label_column(corpus: Corpus) -> str:
    """The one that the corpus has, even if it is empty."""
    return next(name for name in ("labels", "target", "label") if name in corpus.articles.column_names)


def _write(
    corpus: Corpus, number: int, drawn: pd.DataFrame, among: np.ndarray, pool: np.ndarray, sheet_path: Path
) -> Path:
    """Write the sheet and its record, or neither. The sheet shows no guess, which would sway whoever fills it in.

    The round stands for the rows `among`, of which those in `pool` had no label. Gives the record's path.
    """
    articles = corpus.table("articles")
    ids = "id:" + articles["id"].to_pandas()  # a spreadsheet would round a long id, or drop its leading zeros
    drawn.insert(0, "sample_round", number)
    record = drawn.reindex(pool).assign(sample_first=number, sample_last=number)
    if len(among) < len(articles):
        record = record.reindex(among).assign(sample_among=str(number))
    record = record.assign(sample_id=ids, label=None, sample_round=number)
    record[RECORD_FORMAT] = RECORD_VERSION

    sheet = articles.select(["id", "title", "text"]).take(drawn.index.to_numpy()).to_pandas().set_axis(drawn.index)
    sheet.insert(1, _label_column(corpus), "")
    record_path = sheet_path.with_suffix(f".round-{number}.parquet")
    with whole(record_path) as scratch:
        record.to_parquet(scratch, index=False)
        write_text(sheet_path, BYTE_ORDER_MARK + spreadsheet_csv(sheet.join(drawn).assign(sample_id=ids)))
    return record_path
