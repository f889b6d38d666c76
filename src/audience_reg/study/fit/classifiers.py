"""Goes once `checks` imports this from `neural`."""

from audience_reg.study.fit.neural import check_model  # noqa: F401
