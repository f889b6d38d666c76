"""What does changing `Trainer` to `AudienceTrainer` gain for MiniLM with 64 labels, and which part gains it?

Every script has `Trainer`'s default batch of 8 and rate of 5e-5, and reads 64 tokens. Scores are macro-F1 of the
likeliest class, as means of three draws. Finished runs are kept under benchmarks/runs/.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.pretrained import DRAWS, Draw, gain, run_all

CORPORA = ["twitter15", "gossipcop", "reddit-college", "movielens"]
STEPS = 200
FEW_STEPS = 30
WITHOUT_COSINE = {"article_user_weight": 0, "user_user_weight": 0}


def stock(draw, steps):
    return draw.answers(draw.stock_trainer(max_steps=steps))


def swap(draw, steps, **settings):
    rows = draw.rows(draw.split.train)
    return draw.answers(draw.audience_trainer(rows, draw.corpus.shares, max_steps=steps, **settings))


def self_training(draw, steps):
    return draw.answers(draw.audience_trainer(draw.rows(draw.split.train), None, max_steps=steps))


def probe_on_labels(draw):
    """The head from the 64 labels alone, and no fine-tuning."""
    trainer = draw.audience_trainer(draw.rows(draw.labelled), None, max_steps=1, learning_rate=0.0, **WITHOUT_COSINE)
    return draw.answers(trainer)


def logistic_regression(draw):
    """scikit-learn's, on what the untouched head reads, fitted to the labels and to the same teacher's pseudo-labels.

    There is a row of answers for each penalty.
    """
    trainer = draw.audience_trainer(draw.rows(draw.split.train), draw.corpus.shares)
    trainer.prepare()
    labels = draw.labels[draw.split.train]
    targets = np.where(labels >= 0, labels, trainer.teacher.probabilities.argmax(1))
    train = head_inputs(draw, draw.split.train)
    test = head_inputs(draw, draw.split.test)
    return np.stack([LogisticRegression(C=c, max_iter=500).fit(train, targets).predict(test) for c in (1, 10, 100)])


HEAD_INPUTS = {}


def head_inputs(draw, chosen):
    """BERT's pooled output, which no draw changes."""
    if draw.corpus_name not in HEAD_INPUTS:
        read = []
        trainer = draw.stock_trainer()
        trainer.model.classifier.register_forward_hook(lambda _, inputs, output: read.append(inputs[0].float().cpu()))
        trainer.predict(draw.rows(np.arange(len(draw.labels)), with_labels=False))
        HEAD_INPUTS[draw.corpus_name] = torch.cat(read).numpy()
    return HEAD_INPUTS[draw.corpus_name][chosen]


def arms(steps, few_steps):
    return {
        "stock": partial(stock, steps=steps),
        "swap": partial(swap, steps=steps),
        "labels": probe_on_labels,
        "short": partial(swap, steps=few_steps),
        "logistic": logistic_regression,
        "no-cosine": partial(swap, steps=steps, **WITHOUT_COSINE),
        "self-training": partial(self_training, steps=steps),
    }


HEADINGS = {
    "stock": "`Trainer`",
    "labels": "Probe on the labels alone",
    "self-training": "Self-training",
    "no-cosine": "Teacher, no cosine losses",
    "swap": "`AudienceTrainer`",
}
GAINS = {"stock": "Gain over `Trainer`", "self-training": "Of which audiences", "no-cosine": "Of which cosine losses"}


def main():
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=list(arms(0, 0)), help="run these arms, and record nothing")
    args = options.parse_args()
    if args.quick:
        draws = {"invented": [Draw.quick()]}
    else:
        draws = {name: [Draw(name, number) for number in range(DRAWS)] for name in CORPORA}
    chosen = arms(2, 1) if args.quick else arms(STEPS, FEW_STEPS)
    jobs = {
        f"{name}-{draw.number}-{arm}": partial(chosen[arm], draw)
        for arm in args.only or chosen
        for name in draws
        for draw in draws[name]
    }
    found = run_all(jobs, "swap", args.quick)
    if args.only:
        return

    def answers(name, arm):
        return [found[f"{name}-{draw.number}-{arm}"] for draw in draws[name]]

    def score(name, arm, row=Ellipsis):
        return np.mean([draw.score(one[row]) for draw, one in zip(draws[name], answers(name, arm), strict=True)])

    main_table = []
    short_table = []
    for name in draws:
        scores = {heading: f"{score(name, arm):.1f}" for arm, heading in HEADINGS.items()}
        gains = {
            heading: gain(draws[name], answers(name, "swap"), answers(name, arm)) for arm, heading in GAINS.items()
        }
        main_table.append({"Corpus": name, **scores, **gains})
        rivals = [score(name, "logistic", row) for row in range(3)]
        short_table.append(
            {
                "Corpus": name,
                f"`AudienceTrainer`, {FEW_STEPS} steps": f"{score(name, 'short'):.1f}",
                "Logistic regression, C = 1": f"{rivals[0]:.1f}",
                "The best of C = 1, 10 and 100 on the test articles": f"{max(rivals):.1f}",
            }
        )
    means = {arm: np.mean([score(name, arm) for name in draws]) for arm in HEADINGS}
    mean_gains = {heading: f"{means['swap'] - means[arm]:+.1f}" for arm, heading in GAINS.items()}
    main_table.append({"Corpus": "Mean", **{HEADINGS[arm]: f"{mean:.1f}" for arm, mean in means.items()}, **mean_gains})
    record("swap", main_table, args.quick)
    record("swap-short", short_table, args.quick)


if __name__ == "__main__":
    main()
