"""Moved to `lines`."""

from audience_reg.study.lines import spreadsheet_csv  # noqa: F401
