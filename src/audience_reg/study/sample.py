"""Choose the articles to label next, with known chances, so that the same labels both train and measure."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import optimize, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict

from audience_reg.data import Corpus
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.ingest.samples import RECORD_FORMAT, RECORD_VERSION
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, can_learn, is_labelled
from audience_reg.data.probabilities import are_rare
from audience_reg.errors import InputError
from audience_reg.storage import whole, write_text
from audience_reg.study.scoring.weighting import draws_of, judge_quietly
from audience_reg.study.spreadsheets import spreadsheet_csv
from audience_reg.training.teacher.terms import Terms

LABEL_COLUMNS = {SINGLE_LABEL: "label", MULTI_LABEL: "labels", REGRESSION: "target"}
MOST_CANDIDATES = 50_000  # in a larger corpus, so many are drawn at random first
LONGEST_CELL = 30_000  # a spreadsheet holds little more
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read the file as UTF-8

# The parts of a sheet, where a class is rare.
AT_RANDOM = 0.2  # keeps every article's chance above 0, and its weight bounded
LIKELY = 0.4  # by the teacher's probability, which finds the rare class
FLAGGED = 0.4  # by the text alone. A classifier's precision is measured on what it would flag
TOP_SHARE = 0.05  # of the articles count as flagged, or as many as are rare
CHARACTERS_READ = 1000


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
    drawn, is_targeted = draw_round(corpus, labels, pool, size, np.random.default_rng([seed, number]))
    drawn.insert(0, "sample_round", number)
    record = output.with_suffix(f".round-{number}.parquet")
    _write(corpus, drawn, pool, output, record)
    how = "with higher chances for those that may have a rare class" if is_targeted else "at random"
    return (
        f"Round {number}: {size:,} of {len(pool):,} unlabelled articles, drawn {how}.\n"
        f"Fill in the column `{LABEL_COLUMNS[corpus.task]}` of {output} from the top, skip no row, and keep the other "
        f"columns. Its labels count once it is saved in the corpus's folder. Keep {record.name} beside it."
    )


def draw_round(
    corpus: Corpus, labels: np.ndarray, pool: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[pd.DataFrame, bool]:
    """The draw's columns for `size` of the rows in `pool`, indexed by row, and whether their chances differ."""
    candidates = np.sort(rng.permutation(pool)[: max(MOST_CANDIDATES, size)])
    read = np.union1d(candidates, np.flatnonzero(is_labelled(labels)))
    priority = priorities(corpus, labels, read)[np.isin(read, candidates)]
    chances = chances_for(priority, size)
    drawn = rng.permutation(draw(chances, rng))  # so that the first rows of a sheet are a random part of it
    columns = {
        "sample_chance": [float(f"{chance:.5g}") for chance in chances[drawn] * len(candidates) / len(pool)],
        "sample_row": np.arange(1, size + 1),
        "sample_pool": len(pool),
    }
    return pd.DataFrame(columns, index=candidates[drawn]), np.ptp(priority) > 0


def priorities(corpus: Corpus, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows,): how much each article is worth labelling, with a mean of 1. All are equal unless a class is rare."""
    equal = np.ones(len(rows))
    unlabelled = ~is_labelled(labels)[rows]
    if corpus.task == REGRESSION or not can_learn(labels[rows]) or unlabelled.sum() < 20:
        return equal
    judged = judge_quietly(corpus, labels, rows)
    shares = judged[unlabelled].mean(axis=0)
    rare = are_rare(shares, corpus.task)
    if not rare.any():
        return equal

    # What a linear classifier that learned from the teacher would say of each article, had it never seen it.
    texts = [f"{text[:CHARACTERS_READ]} ." for text in corpus.text_column(rows).to_pylist()]  # all share a term
    features = Terms(pa.array(texts, pa.large_string()), runs=(4, 4))[:]
    folds = KFold(5, shuffle=True, random_state=0)
    from_text = cross_val_predict(Ridge(alpha=3.0), features, judged[:, rare], cv=folds).reshape(len(rows), -1)

    likely = judged[:, rare] / shares[rare]
    ranks = stats.rankdata(-from_text, axis=0) / len(rows)
    flagged = 1 / (1 + (ranks / shares[rare].clip(min=TOP_SHARE)) ** 3)
    flagged /= flagged.mean(axis=0)
    return AT_RANDOM + LIKELY * likely.mean(axis=1) + FLAGGED * flagged.mean(axis=1)


def chances_for(priority: np.ndarray, size: float) -> np.ndarray:
    """Chances in proportion to `priority` that add up to `size`. What would exceed 1 goes to the others."""
    scale = optimize.brentq(lambda scale: np.minimum(scale * priority, 1).sum() - size, 0, 2 / priority.min())
    return np.minimum(scale * priority, 1)


def draw(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The places of as many articles as the chances add up to, each drawn with its own (Madow 1949).

    The draw takes even steps through the articles in the order of their chances, so it misses no range of them.
    """
    order = np.lexsort((rng.random(len(chances)), chances))
    ends = chances[order].cumsum()
    steps = rng.random() + np.arange(round(ends[-1]))
    return order[np.searchsorted(ends, steps, side="right").clip(max=len(order) - 1)]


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
