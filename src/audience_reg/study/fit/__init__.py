"""One run: checking it, fitting it and saving what it made."""

from audience_reg.study.fit.checks import check
from audience_reg.study.fit.design import run_labels
from audience_reg.study.fit.training import fit, train
