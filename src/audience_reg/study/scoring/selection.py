"""Moved to `weighting`."""

from audience_reg.study.scoring.weighting import FEWEST_ARTICLES, find_weighting, weigh_test_articles

__all__ = ["FEWEST_ARTICLES", "find_weighting", "weigh_test_articles"]
