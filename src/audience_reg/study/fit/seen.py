"""Goes once `compare` imports these from `evaluation_plan`."""

from audience_reg.study.fit.evaluation_plan import seen_by_start, why_untestable, without_seen  # noqa: F401
