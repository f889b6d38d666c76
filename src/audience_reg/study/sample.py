"""Choose the articles to label next, with known chances, so that the same labels both train and measure."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from audience_reg.data import Corpus
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study.scoring.chances import chances_for, priorities
from audience_reg.study.scoring.rounds import Rounds
from audience_reg.study.spreadsheets import spreadsheet_csv

LABEL_COLUMNS = {SINGLE_LABEL: "label", MULTI_LABEL: "labels", REGRESSION: "target"}
MOST_CANDIDATES = 50_000  # in a larger corpus, so many are drawn at random first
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
        output: A new CSV file.
        seed: Seeds the draw, together with the number of the round.
        columns: As in `Corpus.load`.
        reading: Other options of `Corpus.load`, such as `articles="links"`.

    Returns:
        What was drawn and what to do with it, in words.

    Example:
        >>> print(sample("corpus", size=50, output="corpus/labels-2.csv"))
    """
    _check_options(size, Path(output), seed)
    corpus = Corpus.load(data, columns=columns, **reading)
    labels = corpus.labels()
    unlabelled = np.flatnonzero(~is_labelled(labels))
    if size > len(unlabelled):
        raise InputError(f"{corpus.name} has only {len(unlabelled):,} unlabelled articles, so --size is too large.")

    number = Rounds.of(corpus, labels).last + 1
    rng = np.random.default_rng([seed, number])
    candidates = np.sort(rng.permutation(unlabelled)[: max(MOST_CANDIDATES, size)])
    read = np.union1d(candidates, np.flatnonzero(is_labelled(labels)))
    priority = priorities(corpus, labels, read)[np.isin(read, candidates)]
    chances = chances_for(priority, size)
    drawn = rng.permutation(draw(chances, rng))  # so that the first rows of a sheet are a random part of it

    own_chances = chances[drawn] * len(candidates) / len(unlabelled)
    sheet = _sheet(corpus, candidates[drawn], own_chances, number, pool=len(unlabelled))
    write_text(Path(output), BYTE_ORDER_MARK + spreadsheet_csv(sheet))
    how = "with higher chances for those that may have a rare class" if np.ptp(priority) else "at random"
    return (
        f"Round {number}: {size:,} of {len(unlabelled):,} unlabelled articles, drawn {how}.\n"
        f"Fill in the column `{LABEL_COLUMNS[corpus.task]}` of {output} from the top, skip no row, and keep the other "
        "columns. Its labels count once it is saved in the corpus's folder."
    )


def _check_options(size: int, output: Path, seed: int) -> None:
    if size < 1:
        raise InputError(f"--size is {size}. It must be 1 or more.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be 0 or more.")
    if output.suffix.lower() != ".csv":
        raise InputError(f"The sheet is a CSV file, so {output} must end in .csv.")
    if output.exists():
        raise InputError(f"{output} already exists, and may hold labels. Choose a new name for each round.")


def draw(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The places of as many articles as the chances add up to, each drawn with its own (Madow 1949).

    The draw takes even steps through the articles in the order of their chances, so it misses no range of them.
    """
    order = np.lexsort((rng.random(len(chances)), chances))
    ends = chances[order].cumsum()
    steps = rng.random() + np.arange(round(ends[-1]))
    return order[np.searchsorted(ends, steps, side="right").clip(max=len(order) - 1)]


def _sheet(corpus: Corpus, rows: np.ndarray, chances: np.ndarray, number: int, *, pool: int) -> pd.DataFrame:
    """It shows no guess, which would sway whoever fills it in."""
    articles = corpus.table("articles").select(["id", "title", "text"]).take(rows).to_pandas().fillna("")
    return pd.DataFrame(
        {
            "id": articles["id"],
            LABEL_COLUMNS[corpus.task]: "",
            "title": articles["title"].str[:LONGEST_CELL],
            "text": articles["text"].str[:LONGEST_CELL],
            "sample_round": number,
            "sample_chance": [float(f"{chance:.5g}") for chance in chances],
            "sample_row": np.arange(1, len(rows) + 1),
            "sample_pool": pool,
            "sample_id": "id:" + articles["id"],  # a spreadsheet would round a long id, or drop its leading zeros
        }
    )
