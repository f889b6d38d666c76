"""How many of the corpus's articles each labelled one stands for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

ADVICE = "Label articles that `audience-reg sample` draws: their chances are known, so they both train and measure."


@dataclass(frozen=True)
class Weighting:
    """Weights for some articles, and how they were come by.

    Attributes:
        values: (n,). Only their ratios matter, and only those of labelled articles.
        note: What to tell the user of them. It starts with "Caution" where the labels were picked by hand.
        is_equal: Nothing calls for weights, so every article counts alike.
        is_withheld: No weights would make these articles stand for the corpus, so no figure may be given.
        is_partial: The labels stand for only a part of the corpus, such as one period, so nothing may be promised.
        classes: (n,) numbers from 0, where the weights come from an estimate of how common each class is.
        factors: (draws, classes). Each row scales the classes' weights to another estimate that fits the data.
    """

    values: np.ndarray
    note: str = ""
    is_equal: bool = False
    is_withheld: bool = False
    is_partial: bool = False
    classes: np.ndarray | None = None
    factors: np.ndarray | None = None

    @classmethod
    def equal(cls, articles: int) -> Self:
        return cls(np.ones(articles), is_equal=True)

    @classmethod
    def withheld(cls, articles: int, caution: str) -> Self:
        return cls(np.ones(articles), caution, is_withheld=True)

    def with_caution(self, caution: str) -> Self:
        return replace(self, note=f"{self.note}\n{caution}".strip())

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, values=self.values[rows], classes=None if self.classes is None else self.classes[rows])

    def alternatives(self, most: int | None = None) -> list[np.ndarray]:
        """Other weights that the data allows as well. None where the weights are known."""
        if self.factors is None:
            return []
        return [self.values * factors[self.classes] for factors in self.factors[:most]]
