"""How far do 64 labels go, with the classes' names, a good choice of articles and a pretrained encoder?

Each corpus gives 2,400 training articles and 600 that guided no default. The runs are those of `train`, before it
calibrates. Finished runs are kept under benchmarks/runs/, and each table is recorded with the arms that are complete.
"""

import logging
import sys
import time
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from audience_reg import Run, teach
from audience_reg.data import Split, synthetic_corpus
from audience_reg.study.fit.api import _learn

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out, invented, rivals
from _lib.common import HERE, parser, record, scratch

CORPORA = ["twitter15", "movielens", "onstartups", "pheme", "congress-bills", "gossipcop", "reddit-college"]
LABELS = 64
DRAWS = 5


class Study:
    """One corpus. Each arm takes the number of a draw, and gives the test articles' probabilities."""

    def __init__(self, name, quick):
        self.corpus = synthetic_corpus(200) if quick else held_out.load(name)
        self.encoder = str(invented.tiny_bert()) if quick else rivals.MINILM
        train, test = held_out.subset(self.corpus)
        self.split = Split(train, train[:0], test)
        self.truth = self.corpus.labels()

    def only(self, rows):
        labels = np.full(len(self.truth), -1)
        labels[rows] = self.truth[rows]
        return labels

    def random(self, draw, count=LABELS):
        return np.random.default_rng(draw).permutation(self.split.train)[:count]

    def sampled(self, draw, **options):
        from audience_reg.study.sampling import draw_round

        rng = np.random.default_rng(draw)
        drawn, _ = draw_round(self.corpus, self.only([]), self.split.train, LABELS, rng, **options)
        return drawn.index.to_numpy()

    @cache  # noqa: B019 (a study lasts as long as the script)
    def typical(self, draw):
        return self.sampled(draw, typical=True, encode=lambda rows: self.vectors[self.split.train.searchsorted(rows)])

    def encode(self, rows):
        from audience_reg.training.targets.encoders import encode_texts

        return encode_texts(self.encoder, self.corpus.text_column(rows))

    @cached_property
    def vectors(self):
        return self.encode(self.split.train)

    @cached_property
    def test_vectors(self):
        return self.encode(self.split.test)

    def learn(self, draw, rows=None, **options):
        labels = self.only(self.random(draw) if rows is None else rows)
        run = Run(seed=draw, training={"disable_tqdm": True}, **options)
        return _learn(self.corpus, self.split, run, labels, None).probabilities

    def with_sample(self, draw):
        return self.learn(draw, self.sampled(draw))

    def with_typical(self, draw):
        return self.learn(draw, self.typical(draw), text_encoder=self.encoder)

    def meaningless(self, draw):
        names = self.corpus.label_names
        return self.learn(draw, class_descriptions={name: f"LABEL_{names.index(name)}" for name in names})

    def swapped(self, draw):
        names = self.corpus.label_names
        return self.learn(draw, class_descriptions=dict(zip(names, [*names[1:], names[0]], strict=True)))

    def frozen(self, draw, count=None):
        rows = self.random(draw, count) if count else self.typical(draw)
        vectors = self.vectors[self.split.train.searchsorted(rows)]
        return rivals.linear_probe(vectors, self.truth[rows], self.test_vectors, len(self.corpus.label_names))

    def label(self, draw):
        """The teacher of `label`, which reads the test articles and their shares too."""
        rows = np.append(self.split.train, self.split.test)
        return teach(self.corpus, rows, self.only(self.random(draw)), seed=draw).judged[len(self.split.train) :]

    def macro_f1(self, probabilities, alike):
        """With `alike`, the classes' mean probabilities are first brought to the roots of the true classes' shares."""
        from audience_reg.data.probabilities import matching_shift

        truth = self.truth[self.split.test]
        logits = np.log(probabilities + 1e-9)
        if alike:
            shares = np.bincount(self.truth[self.split.train], minlength=logits.shape[1]) + 0.5
            logits += matching_shift(logits, shares / shares.sum(), "single_label", penalty=0.3) - np.log(shares) / 2
        return 100 * f1_score(truth, logits.argmax(1), labels=np.unique(truth), average="macro")


ARMS = {
    "Default": Study.learn,
    "`sample`": Study.with_sample,
    "`sample --typical` and MiniLM": Study.with_typical,
    "Frozen MiniLM, the same labels": Study.frozen,
    "Frozen MiniLM, 1,024 labels": partial(Study.frozen, count=1024),
    "Meaningless names": Study.meaningless,
    "Swapped names": Study.swapped,
    "`label`": Study.label,
    "Labels alone": partial(Study.learn, setup="base"),
    "Cosine losses alone": partial(Study.learn, setup="graph"),
    "`unes+text`": partial(Study.learn, setup="unes+text"),
}
NUMBERS = {arm: number for number, arm in enumerate(ARMS)}
TABLES = {
    "choice": list(ARMS)[:5],
    "names": ["Default", "Meaningless names", "Swapped names"],
    "cosine": ["Labels alone", "Cosine losses alone"],
    "label": ["`label`", "Default", "`unes+text`"],
}


def main():
    options = parser(__doc__)
    options.add_argument("--arms", nargs="*", type=int, default=list(NUMBERS.values()), help=f"of {NUMBERS}")
    options.add_argument("--draws", type=int, default=DRAWS)
    options.add_argument("--runs", type=Path, default=HERE / "runs" / "sixty-four", help="the folder of finished runs")
    args = options.parse_args()
    logging.getLogger("audience_reg").setLevel(logging.ERROR)
    folder = scratch() if args.quick else args.runs
    folder.mkdir(parents=True, exist_ok=True)
    studies = {name: Study(name, args.quick) for name in (["invented"] if args.quick else CORPORA)}

    def path(name, arm, draw):
        return folder / f"{name}-{NUMBERS[arm]}-{draw}.npy"

    for name, study in studies.items():
        for draw in range(1 if args.quick else args.draws):
            for arm in ARMS:
                if NUMBERS[arm] in args.arms and not path(name, arm, draw).exists():
                    start = time.process_time()
                    np.save(path(name, arm, draw), ARMS[arm](study, draw))
                    print(f"{name}, draw {draw}, {arm}: {time.process_time() - start:.1f} CPU seconds", flush=True)

    def finished(arm):
        return [draw for draw in range(DRAWS) if all(path(name, arm, draw).exists() for name in studies)]

    for table, arms in TABLES.items():
        arms = list(filter(finished, arms))
        draws = [draw for draw in range(DRAWS) if all(draw in finished(arm) for arm in arms)]
        scores = {
            name: [
                np.mean([study.macro_f1(np.load(path(name, arm, draw)), table == "label") for draw in draws])
                for arm in arms
            ]
            for name, study in studies.items()
        }
        scores["Mean"] = np.mean(list(scores.values()), axis=0)
        rows = [
            {"Corpus": name, "Draws": len(draws)} | {arm: f"{score:.1f}" for arm, score in zip(arms, own, strict=True)}
            for name, own in scores.items()
        ]
        if len(arms) > 1:
            record(f"sixty_four-{table}", rows, args.quick)


if __name__ == "__main__":
    main()
