"""What does changing `Trainer` to `AudienceTrainer` gain for MiniLM with 64 labels, and which part gains it?

Every script has `Trainer`'s default batch of 8 and rate of 5e-5, and reads 64 tokens. Scores are macro-F1 of the
classifier's decisions, as means of three draws. Finished runs are kept under benchmarks/runs/.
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


class Results:
    """The answers of the finished runs, by corpus and arm."""

    def __init__(self, draws, found):
        self.draws = draws
        self.found = found

    def answers(self, name, arm):
        return [self.found[f"{name}-{draw.number}-{arm}"] for draw in self.draws[name]]

    def score(self, name, arm, row=Ellipsis):
        pairs = zip(self.draws[name], self.answers(name, arm), strict=True)
        return np.mean([draw.score(answers[row]) for draw, answers in pairs])

    def table(self, arms, gains):
        """The scores of `arms`, and the swap's gains over the keys of `gains`."""
        rows = []
        for name, draws in self.draws.items():
            row = {"Corpus": name} | {HEADINGS[arm]: f"{self.score(name, arm):.1f}" for arm in arms}
            for arm, heading in gains.items():
                row[heading] = gain(draws, self.answers(name, "swap"), self.answers(name, arm))
            rows.append(row)
        means = {arm: np.mean([self.score(name, arm) for name in self.draws]) for arm in arms}
        last = {"Corpus": "Mean"} | {HEADINGS[arm]: f"{mean:.1f}" for arm, mean in means.items()}
        last |= {heading: f"{means['swap'] - means[arm]:+.1f}" for arm, heading in gains.items()}
        return [*rows, last]

    def short_row(self, name):
        rivals = [self.score(name, "logistic", row) for row in range(3)]
        return {
            "Corpus": name,
            f"`AudienceTrainer`, {FEW_STEPS} steps": f"{self.score(name, 'short'):.1f}",
            "Logistic regression, C = 1": f"{rivals[0]:.1f}",
            "The best of C = 1, 10 and 100 on the test articles": f"{max(rivals):.1f}",
        }


def gain_rows(results, arms):
    return results.table(arms, {"stock": "Gain over `Trainer`"})


def part_rows(results, arms):
    return results.table(arms, {"self-training": "Gain from audiences", "no-cosine": "Of which cosine losses"})


def short_rows(results, arms):
    return [results.short_row(name) for name in results.draws]


TABLES = {
    "gain": ("swap", ["stock", "labels", "swap"], gain_rows),
    "short": ("swap-short", ["short", "logistic"], short_rows),
    "parts": ("swap-parts", ["self-training", "no-cosine", "swap"], part_rows),
}


def main():
    options = parser(__doc__)
    options.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(TABLES)}; default: all")
    args = options.parse_args()
    if args.quick:
        draws = {"invented": [Draw.quick()]}
    else:
        draws = {name: [Draw(name, number) for number in range(DRAWS)] for name in CORPORA}
    job_of = arms(2, 1) if args.quick else arms(STEPS, FEW_STEPS)
    for table in args.tables or TABLES:
        result_name, own_arms, make_rows = TABLES[table]
        jobs = {
            f"{name}-{draw.number}-{arm}": partial(job_of[arm], draw)
            for arm in own_arms
            for name in draws
            for draw in draws[name]
        }
        results = Results(draws, run_all(jobs, "swap", args.quick))
        record(result_name, make_rows(results, own_arms), args.quick)


if __name__ == "__main__":
    main()
