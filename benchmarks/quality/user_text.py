"""What does users' text add, with 64 labels: to a CNN through the cosine losses, and to the default model?

GossipCop's sharers have no text, so they get stand-in timelines. The invented corpora have descriptions in which one
word of fifty points to the article's class, and no user who shares twice. Scores are macro-F1, as means of three draws.
"""

import sys
from functools import cache, partial
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run
from audience_reg.study.fit import fit

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.pretrained import DRAWS, INVENTED, LABELS, Draw, gain, run_all
from _lib.timelines import with_timelines, without_held_out_posts

CNN_TOKENS = 128
WORDS = 2000
CUES = 100  # words that point to each class
ARTICLE_SIGNAL = 0.12
USER_SIGNAL = 0.02
SHARERS = 60


@cache
def faint_descriptions(space, articles=1500):
    """Two classes, in invented words of two Chinese characters, which `space` joins."""
    rng = np.random.default_rng(0)
    words = np.array(
        [chr(0x4E00 + first) + chr(0x4E00 + second) for first, second in rng.integers(1500, size=(WORDS, 2))]
    )

    def write(classes, length, signal, first_cue):
        shape = (len(classes), length)
        cues = first_cue + CUES * classes[:, None] + rng.integers(CUES, size=shape)
        chosen = np.where(rng.random(shape) < signal, cues, rng.integers(WORDS, size=shape))
        return [space.join(row) for row in words[chosen].tolist()]

    classes = rng.integers(2, size=articles)
    texts = write(classes, 30, ARTICLE_SIGNAL, first_cue=0)
    shared = np.repeat(np.arange(articles), SHARERS)
    users = {"id": np.arange(len(shared)), "description": write(classes[shared], 10, USER_SIGNAL, first_cue=2 * CUES)}
    table = {"id": np.arange(articles), "text": texts, "label": np.array(["fake", "real"])[classes]}
    return Corpus.from_tables(table, {"article_id": shared, "user_id": users["id"]}, users)


INVENTED["invented, with spaces"] = partial(faint_descriptions, " ")
INVENTED["invented, without spaces"] = partial(faint_descriptions, "")

# The corpus; how its tables are made for a split; the model; the setup to beat; and the setup with users' text.
CASES = [
    ("gossipcop", with_timelines, "cnn", "base", "posts"),
    ("invented, with spaces", None, "cnn", "base", "description"),
    ("invented, without spaces", None, "cnn", "base", "description"),
    ("pheme", None, "ngrams", "self-training", "auto"),
    ("onstartups", without_held_out_posts, "ngrams", "self-training", "auto"),
]


def answers(draw, remake, model, setup, training):
    corpus = remake(draw.corpus, draw.split) if remake and setup != "base" else draw.corpus
    length = CNN_TOKENS if model == "cnn" else None
    run = Run(setup, model, seed=draw.seed, labels=LABELS, max_length=length, training=training)
    return fit(corpus, draw.split, run).probabilities.argmax(1)


def main():
    quick = parser(__doc__).parse_args().quick
    cases = [("invented", with_timelines, "cnn", "base", "posts")] if quick else CASES
    training = {"max_steps": 1} if quick else {}
    draws = {name: [Draw(name, number) for number in range(1 if quick else DRAWS)] for name, *_ in cases}
    jobs = {
        f"{name}-{draw.number}-{setup}": partial(answers, draw, remake, model, setup, training)
        for name, remake, model, *setups in cases
        for draw in draws[name]
        for setup in setups
    }
    found = run_all(jobs, "user_text", quick)

    table = []
    for name, _, model, rival, setup in cases:
        without, with_text = ([found[f"{name}-{draw.number}-{one}"] for draw in draws[name]] for one in (rival, setup))
        row = {"Corpus": name, "Model": model, "Setups": f"`{rival}`, `{setup}`"}
        for heading, given in {"Without users": without, "With users": with_text}.items():
            row[heading] = f"{np.mean([draw.score(one) for draw, one in zip(draws[name], given, strict=True)]):.1f}"
        table.append(row | {"Gain (95% interval)": gain(draws[name], with_text, without)})
    record("user_text", table, quick)


if __name__ == "__main__":
    main()
