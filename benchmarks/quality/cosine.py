"""What do the cosine losses give a model that takes steps, without a teacher? 64 labels, in five draws.

Where the labels switch the losses off, the run is the one on labels alone, so its gain is 0 and it is not trained.
"""

import sys
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from transformers import set_seed

from audience_reg.data import Split
from audience_reg.models import DEFAULTS, build_classifier

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import kept, parser, record
from _lib.held_out import gain, macro_f1
from _lib.pretrained import WITHOUT_COSINE, Draw

CORPORA = ["pheme", "onstartups", "congress-bills"]  # where audiences say little about the label
DRAWS = 5
ARTICLES = 2000  # that are trained on
STEPS = {"CNN": 200, "MiniLM": 100}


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


def trainer_for(draw, steps, **settings):
    rows = draw.rows(draw.split.train)
    return draw.audience_trainer(rows, draw.corpus.shares, teacher_weight=0, max_steps=steps, **settings)


def both_answers(draw, steps):
    """The answers with the cosine losses and without, or None if the labels switch them off."""
    pulled = trainer_for(draw, steps)
    pulled.prepare()
    if not pulled.loss_weights["article_user_weight"]:
        return None
    return draw.answers(pulled), draw.answers(trainer_for(draw, steps, **WITHOUT_COSINE))


def main():
    quick = parser(__doc__).parse_args().quick
    rows = []
    for model, kind in {"CNN": CNNDraw, "MiniLM": SmallDraw}.items():
        for name in CORPORA[:1] if quick else CORPORA:
            draws = kind.several(name, DRAWS, quick)
            answer = partial(both_answers, steps=1 if quick else STEPS[model])
            found = [kept(f"{model}-{name}-{draw.number}", partial(answer, draw)) for draw in draws]
            tests = [draw.split.test for draw in draws]
            pairs = [both or (test * 0, test * 0) for both, test in zip(found, tests, strict=True)]
            pulled, alone = (macro_f1(draws[0].corpus.labels(), tests, side) for side in zip(*pairs, strict=True))
            row = {"Model": model, "Corpus": name, "Draws with the losses on": sum(map(bool, found))}
            rows.append(row | {"Gain over labels alone": gain(pulled - alone)})
    record("cosine", rows, quick)


if __name__ == "__main__":
    main()
