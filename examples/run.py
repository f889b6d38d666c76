"""`audience-reg train` as a script, for launchers that need one. It takes the same arguments.

accelerate launch --multi_gpu --num_processes 4 examples/run.py DATA --output_dir DIR [--model M]

With no `--setup`, it does what `AudienceTrainer(..., shares=log)` does: a teacher judges the unlabelled articles, and
the cosine losses pull articles towards their audiences.
"""

import sys

from audience_reg.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
