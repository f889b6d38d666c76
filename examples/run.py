"""`audience-reg train` as a script, for launchers that need one. It takes the same arguments.

accelerate launch --multi_gpu --num_processes 4 examples/run.py DATA --model M --setup S --output_dir DIR
"""

import sys

from audience_reg.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
