"""Does the swap also pay for other pretrained families than MiniLM's?

As in swap.py, on Twitter15. To keep it short, both trainers take 100 steps, and there are two draws.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.pretrained import Draw, gain, run_all

MODELS = {"DistilBERT": "distilbert/distilbert-base-uncased", "ModernBERT": "answerdotai/ModernBERT-base"}
STEPS = 100
DRAWS = 2


def answers(draw, steps, swapped):
    if not swapped:
        return draw.answers(draw.stock_trainer(max_steps=steps))
    return draw.answers(draw.audience_trainer(draw.rows(draw.split.train), draw.corpus.shares, max_steps=steps))


def main():
    quick = parser(__doc__).parse_args().quick
    draws = {name: [Draw("twitter15", number, model) for number in range(DRAWS)] for name, model in MODELS.items()}
    if quick:
        draws = {"tiny": [Draw.quick()]}
    jobs = {
        f"{name}-{draw.number}-{swapped}": partial(answers, draw, 1 if quick else STEPS, swapped)
        for name in draws
        for draw in draws[name]
        for swapped in (True, False)
    }
    found = run_all(jobs, "families", quick)

    table = []
    for name, own in draws.items():
        stock, ours = ([found[f"{name}-{draw.number}-{swapped}"] for draw in own] for swapped in (False, True))
        row = {"Model": name}
        for heading, given in {"`Trainer`": stock, "`AudienceTrainer`": ours}.items():
            row[heading] = f"{np.mean([draw.score(one) for draw, one in zip(own, given, strict=True)]):.1f}"
        table.append(row | {"Gain (95% interval)": gain(own, ours, stock)})
    record("families", table, quick)


if __name__ == "__main__":
    main()
