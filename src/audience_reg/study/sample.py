"""Write a sheet of the articles to label next, and the record of how they were drawn."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from audience_reg.data import Corpus
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.ingest.samples import RECORD_FORMAT, RECORD_VERSION
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled
from audience_reg.errors import InputError
from audience_reg.storage import whole, write_text
from audience_reg.study.sampling import chances_for, draw, draw_round  # noqa: F401
from audience_reg.study.scoring.weighting import draws_of
from audience_reg.study.spreadsheets import spreadsheet_csv

LABEL_COLUMNS = {SINGLE_LABEL: "label", MULTI_LABEL: "labels", REGRESSION: "target"}
LONGEST_CELL = 30_000  # a spreadsheet holds little more
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read the file as UTF-8


def sample(
    data: CorpusSource,
    *,
    size: int,
    output: str | os.PathLike[str],
    seed: int = 42,
    columns: dict[str, str] | None = None,
    **reading: Any,
) -> str:
    """Write a sheet of the articles to label next, as `audience-reg sample` does.

    Where a class is rare, articles that are likely to have it get a higher chance, and every other keeps some. The
    sheet records the chances, so that `train`, `compare` and `label` can weight its labels to stand for the corpus.
    Without labels, or without a rare class, the draw is at random. Fill in the sheet, put it into the corpus's folder
    and call this again: a few rounds of about 50 find more than one large round.

    Args:
        data: A `Corpus`, or anything that `Corpus.load` takes.
        size: How many unlabelled articles to draw.
        output: A new CSV file. The record of the draw goes beside it, as `NAME.round-N.parquet`. Keep the two together.
        seed: Seeds the draw, together with the number of the round.
        columns: As in `Corpus.load`.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Returns:
        What was drawn and what to do with it, in words.

    Example:
        >>> print(sample("corpus", size=50, output="corpus/labels-2.csv"))
    """
    output = Path(output)
    if size < 1:
        raise InputError(f"--size is {size}. It must be 1 or more.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be 0 or more.")
    if output.suffix.lower() != ".csv":
        raise InputError(f"The sheet is a CSV file, so {output} must end in .csv.")
    if output.exists():
        raise InputError(f"{output} already exists, and may hold labels. Choose a new name for each round.")
    corpus = Corpus.load(data, columns=columns, **reading)
    labels = corpus.labels()
    pool = np.flatnonzero(~is_labelled(labels))
    if size > len(pool):
        raise InputError(f"{corpus.name} has only {len(pool):,} unlabelled articles, so --size is too large.")

    number = int(draws_of(corpus)["sample_round"].fillna(0).max()) + 1
    drawn, how = draw_round(corpus, labels, pool, size, np.random.default_rng([seed, number]))
    drawn.insert(0, "sample_round", number)
    record = output.with_suffix(f".round-{number}.parquet")
    _write(corpus, drawn, pool, output, record)
    return (
        f"Round {number}: {size:,} of {len(pool):,} unlabelled articles, {how}.\n"
        f"Fill in the column `{LABEL_COLUMNS[corpus.task]}` of {output} from the top, skip no row, and keep the other "
        f"columns. Its labels count once it is saved in the corpus's folder. Keep {record.name} beside it."
    )


def _write(corpus: Corpus, drawn: pd.DataFrame, pool: np.ndarray, sheet_path: Path, record_path: Path) -> None:
    """Write the sheet and its record, or neither. The sheet shows no guess, which would sway whoever fills it in."""
    articles = corpus.table("articles")
    ids = "id:" + articles["id"].to_pandas()  # a spreadsheet would round a long id, or drop its leading zeros
    number = drawn["sample_round"].max()
    record = drawn.reindex(pool).assign(
        sample_id=ids, label=None, sample_round=number, sample_first=number, sample_last=number
    )
    record[RECORD_FORMAT] = RECORD_VERSION

    sheet = articles.select(["id", "title", "text"]).take(drawn.index.to_numpy()).to_pandas().fillna("")
    sheet = sheet.set_axis(drawn.index).map(lambda cell: cell[:LONGEST_CELL])
    sheet.insert(1, LABEL_COLUMNS[corpus.task], "")
    with whole(record_path) as scratch:
        record.to_parquet(scratch, index=False)
        write_text(sheet_path, BYTE_ORDER_MARK + spreadsheet_csv(sheet.join(drawn).assign(sample_id=ids)))
