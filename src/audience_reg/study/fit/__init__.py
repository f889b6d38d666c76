"""One run: checking it, fitting it and saving what it made."""

from audience_reg.study.fit.training import check, fit, run_labels, train
