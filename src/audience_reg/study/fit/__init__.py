"""One run: checking it, fitting it and saving what it made."""

from audience_reg.study.fit.api import fit, train
from audience_reg.study.fit.checks import check
from audience_reg.study.fit.evaluation_plan import run_labels
