"""What are 64 labels worth, with and without audiences? The default model and its rivals, on the same labels.

The runs are those of `train`, before it calibrates. The part `setfit` needs `pip install setfit`.
"""

import logging
import sys
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run, make_splits, teach
from audience_reg.data import Split, synthetic_corpus
from audience_reg.data.labels import hide
from audience_reg.data.probabilities import matching_shift
from audience_reg.study.fit.api import _learn
from audience_reg.study.sampling import draw_round
from audience_reg.training.targets.encoders import encode_texts

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out, invented, picture, rivals
from _lib.common import HERE, kept, parser, record, scratch
from _lib.held_out import gain, shown
from _lib.timelines import without_held_out_posts

CORPORA = {
    "gossipcop": "Celebrity news: fake or real",
    "reddit-college": "Reddit posts: eight forums",
    "movielens": "Film plots: five genres",
    "twitter15": "Tweets: four kinds of rumour",
    "pheme": "Tweets: rumour or not",
    "onstartups": "Questions: nine areas",
    "congress-bills": "Bills: 29 policy areas",
}
LABELS = 64
CURVE = [16, LABELS, 256, 1024]
PROLIFIC = 50  # articles that one account shared


class Study:
    """One corpus. Each arm is a method that takes the number of a draw, and gives the test articles' probabilities."""

    def __init__(self, name, corpus, split=None, quick=False):
        if split is None:
            train, test = held_out.subset(corpus)
            split = Split(train, train[:0], test)
        self.name = name
        self.split = split
        self.corpus = without_held_out_posts(corpus, split) if len(corpus.posts) else corpus
        self.truth = corpus.labels()
        self.encoder = invented.tiny_bert() if quick else rivals.MINILM
        self.draws = 1 if quick else 5

    def score(self, arm, draws=None, decide=None, **options):
        """The result of `held_out.macro_f1`."""
        key = "-".join(map(str, [self.name, arm, *options.values()]))
        runs = [
            kept(f"{key}-{draw}", partial(getattr(self, arm), draw, **options)) for draw in range(draws or self.draws)
        ]
        answers = list(map(decide or self.likeliest, runs))
        return held_out.macro_f1(self.truth, [self.split.test] * len(runs), answers)

    def likeliest(self, probabilities):
        return probabilities > 0.5 if self.truth.ndim > 1 else probabilities.argmax(1)

    def alike(self, probabilities):
        """Decisions once the classes' mean probabilities are the true shares, and are divided by the roots of those."""
        logits = np.log(probabilities + 1e-9)
        shares = np.bincount(self.truth[self.split.train], minlength=logits.shape[1]) + 0.5
        shift = matching_shift(logits, shares / shares.sum(), "single_label", penalty=0.3)
        return (logits + shift - np.log(shares) / 2).argmax(1)

    def only(self, rows):
        return hide(self.truth, np.setdiff1d(np.arange(len(self.truth)), rows))

    def random(self, draw, count=LABELS):
        return np.random.default_rng(draw).permutation(self.split.train)[:count]

    def sampled(self, draw, **options):
        rng = np.random.default_rng(draw)
        drawn, _ = draw_round(self.corpus, self.only([]), self.split.train, LABELS, rng, **options)
        return drawn.index.to_numpy()

    @cache  # noqa: B019 (a study lasts as long as the script)
    def typical(self, draw):
        return self.sampled(draw, typical=True, encode=self.vectors.__getitem__)

    @cached_property
    def vectors(self):
        """(articles, D), and 0 outside the split."""
        parts = (self.split.train, self.split.test)
        encoded = np.concatenate([encode_texts(self.encoder, self.corpus.text_column(rows)) for rows in parts])
        vectors = np.zeros((len(self.truth), encoded.shape[1]), encoded.dtype)
        vectors[np.concatenate(parts)] = encoded
        return vectors

    def learn(self, draw, count=LABELS, rows=None, **options):
        labels = self.only(self.random(draw, count) if rows is None else rows)
        run = Run(seed=draw, training={"disable_tqdm": True}, **options)
        return _learn(self.corpus, self.split, run, labels, None).probabilities

    def every(self, draw, setup):
        return self.learn(draw, rows=self.split.train, setup=setup)

    def with_sample(self, draw):
        return self.learn(draw, rows=self.sampled(draw))

    def with_typical(self, draw):
        return self.learn(draw, rows=self.typical(draw), text_encoder=self.encoder)

    def meaningless(self, draw):
        names = self.corpus.label_names
        return self.learn(draw, class_descriptions={name: f"LABEL_{names.index(name)}" for name in names})

    def swapped(self, draw):
        names = self.corpus.label_names
        return self.learn(draw, class_descriptions=dict(zip(names, [*names[1:], names[0]], strict=True)))

    def frozen(self, draw, count=None):
        rows = self.random(draw, count) if count else self.typical(draw)
        classes = len(self.corpus.label_names)
        return rivals.linear_probe(self.vectors[rows], self.truth[rows], self.vectors[self.split.test], classes)

    def setfit(self, draw):
        rows = self.typical(draw)
        given, tested = (self.corpus.text_column(part).to_pylist() for part in (rows, self.split.test))
        return rivals.setfit(given, self.truth[rows], tested, len(self.corpus.label_names), draw)

    def label(self, draw):
        """The teacher of `label`, which reads the test articles and their shares too."""
        rows = np.append(self.split.train, self.split.test)
        return teach(self.corpus, rows, self.only(self.random(draw)), seed=draw).judged[len(self.split.train) :]


def curves(study):
    return {
        "Labels alone": [study.score("learn", count=count, setup="base") for count in CURVE],
        "Frozen MiniLM": [study.score("frozen", count=count) for count in CURVE],
        "Default": [study.score("learn", count=count) for count in CURVE],
    }


def headline(study):
    default = study.score("learn", count=LABELS)
    self_training = study.score("learn", setup="self-training")
    return {
        "Frozen MiniLM": study.score("frozen", count=LABELS),
        "Labels alone": study.score("learn", count=LABELS, setup="base"),
        "With class names and unlabelled text": self_training,
        "With audiences too": default,
        "Every label": study.score("every", draws=1, setup="base"),
        "Gain from audiences": default - self_training,
    }


def choice(study):
    return {
        "At random": study.score("learn", count=LABELS),
        "`sample`": study.score("with_sample"),
        "`sample --typical` and MiniLM": study.score("with_typical"),
        "Frozen MiniLM, the same labels": study.score("frozen"),
        "Frozen MiniLM, 1,024 labels": study.score("frozen", count=1024),
    }


def parts(study):
    alone = study.score("learn", count=LABELS, setup="base")
    every_auto, every_base = (study.score("every", draws=1, setup=setup) for setup in ("auto", "base"))
    return {
        "Gain from names": study.score("learn", count=LABELS) - study.score("meaningless"),
        "Gain from cosine losses alone": study.score("learn", setup="graph") - alone,
        "Gain from audiences, with every label": every_auto - every_base,
    }


def harm(study):
    return {
        "Gain from swapped names": study.score("swapped") - study.score("meaningless"),
        "Gain from shuffled audiences": study.score("learn", control="shuffled")
        - study.score("learn", setup="self-training"),
    }


def label(study):
    score = partial(study.score, decide=study.alike)
    return {
        "`label`": score("label"),
        "`predict`": score("learn", count=LABELS),
        "`unes+text`": score("learn", setup="unes+text"),
    }


def setfit(study):
    ours, theirs = (study.score(arm, draws=1) for arm in ("with_typical", "setfit"))
    return {"Ours": ours, "SetFit": theirs, "Gain": ours - theirs}


def harder(study):
    count = 256 if study.truth.ndim > 1 else LABELS
    self_training, default = (study.score("learn", count=count, setup=setup) for setup in ("self-training", "auto"))
    return {"Without audiences": self_training, "With audiences": default, "Gain": default - self_training}


def harder_studies():
    corpus = held_out.load("gossipcop")
    for name, method in {"gossipcop, later articles": "time", "gossipcop, other publishers": "group"}.items():
        [split] = make_splits(corpus, method, test_size=0.2, validation_size=0)
        train = np.sort(np.random.default_rng(0).permutation(split.train)[:2400])
        yield Study(name, corpus, Split(train, train[:0], split.test, cut=split.cut))
    shares = corpus.table("shares").to_pandas()
    articles_shared = shares.groupby("user_id")["article_id"].transform("nunique")
    modest = Corpus.from_tables(corpus.table("articles"), shares[articles_shared <= PROLIFIC])
    yield Study(f"gossipcop, no account with over {PROLIFIC} articles", modest)
    yield Study("movielens-genres", held_out.load("movielens-genres"))


def rows_of(columns, studies, names=None):
    """A row for each study. Given their `names`, a last row has the mean."""
    found = {study.name: columns(study) for study in studies}
    if names:
        means = {key: np.mean([row[key] for row in found.values()], axis=0) for key in found[studies[0].name]}
        found = dict(zip(names, found.values(), strict=False)) | {"Mean": means}
    return [
        {"Corpus": name} | {key: gain(scores) if "Gain" in key else shown(scores) for key, scores in row.items()}
        for name, row in found.items()
    ]


def main():
    options = parser(__doc__)
    options.add_argument("part", nargs="?", choices=["setfit", "harder"], help="in place of the main run")
    args = options.parse_args()
    quick = args.quick
    logging.getLogger("audience_reg").setLevel(logging.ERROR)
    if args.part == "harder":
        return record("few_labels-harder", rows_of(harder, list(harder_studies())), quick)
    if quick:
        studies = [Study("gossipcop", synthetic_corpus(100), quick=True)]
    else:
        studies = [Study(name, held_out.load(name)) for name in CORPORA]
    if args.part == "setfit":
        return record("few_labels-setfit", rows_of(setfit, studies, CORPORA), quick)

    tables = [choice, parts, harm, label]
    for study in studies:  # one corpus after another, since runs reuse what the last one made of the same texts
        for columns in [curves, headline, *tables]:
            columns(study)
    titles = [f"{about} ({name})" for name, about in CORPORA.items()]
    record("few_labels", rows_of(headline, studies, titles), quick)
    for columns in tables:
        record(f"few_labels-{columns.__name__}", rows_of(columns, studies, CORPORA), quick)
    panels = {
        f"{CORPORA[study.name]}\n({study.name})": headline(study) | choice(study) | curves(study) for study in studies
    }
    return picture.draw(panels, CURVE, (scratch() if quick else HERE) / "few-labels.png")


if __name__ == "__main__":
    main()
