"""What both papers' scripts share: the published figures, kept runs, and scores in words."""

import json
from dataclasses import replace

import numpy as np

from _lib import invented
from _lib.common import HERE, kept
from audience_reg.storage.memo import content_hash
from audience_reg.study.fit import fit
from audience_reg.study.scoring.significance import gains, intervals

PUBLISHED = json.loads((HERE / "papers" / "published.json").read_text(encoding="utf-8"))


def shortened(run, quick, max_length=None, **training):
    """A neural run within these limits. In a quick run it takes one step, and a BERT is tiny."""
    if not quick:
        return replace(run, max_length=max_length, training=training)
    model = invented.tiny_bert() if "bert" in run.model else run.model
    return replace(run, model=model, max_length=24, training={"max_steps": 1, "eval_strategy": "no"})


def outputs(corpus, split, run):
    """The test articles' probabilities, and their vectors if the model has any."""

    def train():
        outcome = fit(corpus, split, run)
        return outcome.probabilities, outcome.article_vectors

    return kept(f"{run.setup}-{content_hash(corpus, split.train, split.test, run)[:16]}", train)


def predicted(corpus, splits, run):
    """The probabilities of every fold's test articles."""
    return np.concatenate([outputs(corpus, split, run)[0] for split in splits])


def with_interval(interval):
    """0.712 (0.65–0.77)"""
    return "{:.3f} ({:.2f}–{:.2f})".format(*interval)


def score(sample, probabilities, metric):
    return with_interval(intervals(sample, probabilities)[metric])


def gain(sample, ours, theirs, metric):
    """In points: +1.2±1.6"""
    estimate, low, high = gains(sample, (ours, None), (theirs, None))[metric]
    return f"{100 * estimate:+.1f}±{50 * (high - low):.1f}"
