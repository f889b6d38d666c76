"""What a run gives back, and its scores."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.study.fit.metrics import score


@dataclass
class Outcome:
    probabilities: np.ndarray  # (test articles, classes)
    article_vectors: np.ndarray | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def scores_on_test(corpus: Corpus, split: Split, probabilities: np.ndarray) -> dict[str, float]:
    scores = score(corpus.labels()[split.test], probabilities, corpus.label_names)
    return {"test_articles": len(split.test), **{f"test_{name}": value for name, value in scores.items()}}


def write_scores(scores: dict[str, float], folder: Path) -> None:
    defined = {name: None if np.isnan(value) else value for name, value in scores.items()}
    (folder / "test_results.json").write_text(json.dumps(defined, indent=2) + "\n", encoding="utf-8")
