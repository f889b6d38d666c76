"""Many runs on the same splits and seeds, and whether the audience helped."""

from audience_reg.study.compare.comparison import compare, run_comparison
