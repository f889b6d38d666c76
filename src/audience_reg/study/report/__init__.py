"""The figures of a comparison, and the page that holds them."""

from audience_reg.study.report.page import draw_figures, render
from audience_reg.study.report.user_maps import article_rows

__all__ = ["article_rows", "draw_figures", "render"]
