"""Moved to `lines`."""

from audience_reg.study.lines import Flagging, threshold_for  # noqa: F401
