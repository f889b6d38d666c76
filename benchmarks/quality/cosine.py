"""What do the cosine losses give a model that takes steps, without a teacher? 64 labels, in five draws.

Where the labels switch the losses off, the run is the one on labels alone, so its gain is 0 and it is not trained.
Finished runs are kept under benchmarks/runs/.
"""

import sys
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from transformers import set_seed

from audience_reg.data import Split
from audience_reg.models import DEFAULTS, build_classifier

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record
from _lib.pretrained import Draw, gain, run_all

CORPORA = {
    "cnn": ["twitter15", "pheme", "onstartups", "congress-bills"],
    "MiniLM": ["pheme", "onstartups", "congress-bills"],
}
DRAWS = 5
ARTICLES = 2000  # that are trained on
STEPS = {"cnn": 200, "MiniLM": 100}


class SmallDraw(Draw):
    @cached_property
    def split(self):
        whole = super().split
        train = np.sort(np.random.default_rng(0).permutation(whole.train)[:ARTICLES])
        return Split(train, whole.validation, whole.test)


class CNNDraw(SmallDraw):
    @cached_property
    def tokenizer(self):
        return self._build()[1]

    def classifier(self):
        return self._build()[0]

    def _build(self):
        set_seed(self.seed)
        return build_classifier("cnn", self.corpus.text_column(self.split.train), self.corpus.label_names)

    def arguments(self, **settings):
        return super().arguments(**DEFAULTS["cnn"], **settings)


def both_answers(draw, steps):
    """(2, test articles): the answers with the cosine losses and without. It has no columns if they are off."""
    rows = draw.rows(draw.split.train)
    pulled = draw.audience_trainer(rows, draw.corpus.shares, teacher_weight=0, max_steps=steps)
    pulled.prepare()
    if not pulled.loss_weights["article_user_weight"]:
        return np.zeros((2, 0), int)
    answers = draw.answers(pulled)
    alone = draw.audience_trainer(rows, None, teacher_weight=0, article_user_weight=0, max_steps=steps)
    return np.stack([answers, draw.answers(alone)])


def main():
    options = parser(__doc__)
    options.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(CORPORA)}; default: both")
    args = options.parse_args()
    quick = args.quick
    table = []
    for model in args.models or CORPORA:
        kind = CNNDraw if model == "cnn" else SmallDraw
        for name in ["invented"] if quick else CORPORA[model]:
            draws = [kind.quick()] if quick else [kind(name, number) for number in range(DRAWS)]
            jobs = {
                f"{model}-{name}-{one.number}": partial(both_answers, one, 1 if quick else STEPS[model])
                for one in draws
            }
            found = list(run_all(jobs, "cosine", quick).values())
            pairs = [
                both if both.size else np.zeros((2, len(one.split.test)), int)
                for one, both in zip(draws, found, strict=True)
            ]
            row = {"Model": model.replace("cnn", "CNN"), "Corpus": name}
            row["Draws in which the labels keep the losses on"] = sum(both.size > 0 for both in found)
            table.append(row | {"Gain over labels alone": gain(draws, *zip(*pairs, strict=True))})
            print(table[-1], flush=True)
    record("cosine", table, quick)


if __name__ == "__main__":
    main()
