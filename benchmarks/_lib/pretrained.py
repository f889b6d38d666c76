"""What the benchmarks of pretrained models share: the data of one draw and a user's script."""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, set_seed
from transformers.utils import logging

from _lib import held_out
from _lib.common import has_bf16, kept, scratch
from _lib.invented import tiny_bert
from _lib.rivals import MINILM
from audience_reg import AudienceTrainer, AudienceTrainingArguments
from audience_reg.data import Split, synthetic_corpus, visible_labels

LABELS = 64
TOKENS = 64
WITHOUT_COSINE = {"article_user_weight": 0, "user_user_weight": 0}
TESTED = 600  # articles in one draw

logging.set_verbosity_error()
logging.disable_progress_bar()


@cache
def load(name):
    return synthetic_corpus(120) if name == "invented" else held_out.load(name)


@dataclass(frozen=True)
class Draw:
    """One draw of labels and of test articles. Those come from the fifth that guided no setting."""

    corpus_name: str
    number: int
    model_name: str = MINILM

    @classmethod
    def several(cls, name, count, quick):
        if quick:
            return [cls("invented", 0, tiny_bert())]
        return [cls(name, number) for number in range(count)]

    @property
    def corpus(self):
        return load(self.corpus_name)

    @property
    def seed(self):
        return 42 + self.number

    @cached_property
    def split(self):
        is_test = held_out.kept_back(self.corpus)
        test = np.flatnonzero(is_test & (self.corpus.labels() >= 0))
        tested = np.random.default_rng(self.seed).permutation(test)[:TESTED]
        return Split(np.flatnonzero(~is_test), np.empty(0, int), np.sort(tested))

    @cached_property
    def labels(self):
        return visible_labels(self.corpus, self.split, seed=self.seed, count=LABELS)

    @property
    def labelled(self):
        return self.split.train[self.labels[self.split.train] >= 0]

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.model_name)

    def rows(self, chosen, with_labels=True):
        texts = self.corpus.text_column(chosen).to_pylist()
        starts = [text[: 16 * TOKENS] for text in texts]
        columns = {"id": self.corpus.table("articles")["id"].take(chosen), "text": texts}
        columns |= self.tokenizer(starts, truncation=True, max_length=TOKENS)
        if with_labels:
            columns["labels"] = self.labels[chosen]
        return Dataset(pa.table(columns))

    def classifier(self):
        set_seed(self.seed)
        return AutoModelForSequenceClassification.from_pretrained(
            self.model_name, num_labels=len(self.corpus.label_names)
        )

    def arguments(self, **settings):
        """`Trainer`'s own defaults, without output, and in bf16 where the machine has it."""
        quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        device = {"bf16": has_bf16(), "use_cpu": not torch.cuda.is_available(), "per_device_eval_batch_size": 32}
        return AudienceTrainingArguments(scratch(), seed=self.seed, **quiet, **device, **settings)

    def stock_trainer(self, **settings):
        rows = self.rows(self.labelled)
        trainer = Trainer(
            self.classifier(), self.arguments(**settings), train_dataset=rows, processing_class=self.tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def audience_trainer(self, rows, shares, model=None, **settings):
        model = self.classifier() if model is None else model
        parts = {"train_dataset": rows, "processing_class": self.tokenizer, "shares": shares, "quiet": True}
        trainer = AudienceTrainer(model, self.arguments(**settings), **parts)
        trainer.remove_callback(PrinterCallback)
        return trainer

    def answers(self, trainer):
        """Train, then give the classifier's decision on each test article, as `audience-reg predict` would."""
        trainer.train()
        logits = trainer.predict(self.rows(self.split.test, with_labels=False)).predictions
        return (logits + getattr(trainer.model.config, "decision_shift", 0)).argmax(1)


def score(draws, arm, answer):
    """The result of `held_out.macro_f1` for what `answer(draw)` gives. `arm` names its runs."""
    answers = [kept(f"{draw.corpus_name}-{arm}-{draw.number}", partial(answer, draw)) for draw in draws]
    return held_out.macro_f1(draws[0].corpus.labels(), [draw.split.test for draw in draws], answers)
