"""What the benchmarks of pretrained models share: the data of one draw, a user's script, and resumable runs."""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from filelock import FileLock, Timeout
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, set_seed
from transformers.utils import logging

from _lib import held_out
from _lib.common import HERE, has_bf16, scratch
from _lib.invented import tiny_bert
from audience_reg import AudienceTrainer, AudienceTrainingArguments
from audience_reg.data import Split, synthetic_corpus, visible_labels

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = 64
TOKENS = 64
TESTED = 600  # articles in one draw
DRAWS = 3
INVENTED = {"invented": partial(synthetic_corpus, 120)}

logging.set_verbosity_error()
logging.disable_progress_bar()


@cache
def load(name):
    return INVENTED[name]() if name in INVENTED else held_out.load(name)


@dataclass(frozen=True)
class Draw:
    """One draw of labels and of test articles. Those come from the fifth that guided no setting."""

    corpus_name: str
    number: int
    model_name: str = MINILM

    @classmethod
    def quick(cls, number=0):
        return cls("invented", number, tiny_bert())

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

    def score(self, answers):
        return 100 * f1_score(self.corpus.labels()[self.split.test], answers, average="macro")


def run_all(jobs, folder_name, quick):
    """Each job's array, by its name. They are kept, so a command can be stopped, or started twice on two cores."""
    folder = scratch() if quick else HERE / "runs" / folder_name
    folder.mkdir(parents=True, exist_ok=True)
    for waits in (False, True):
        for name, job in jobs.items():
            path = folder / f"{name}.npy"
            try:
                with FileLock(folder / f"{name}.lock").acquire(blocking=waits):
                    if not path.exists():
                        np.save(folder / f"{name}.part.npy", job())
                        (folder / f"{name}.part.npy").replace(path)
                        print("Finished", name, flush=True)
            except Timeout:
                continue
    return {name: np.load(folder / f"{name}.npy") for name in jobs}


def gain(draws, answers, rival_answers):
    """The mean gain in macro-F1 over the draws, with a 95% interval from resampling both draws and test articles."""
    rng = np.random.default_rng(0)
    truth = draws[0].corpus.labels()
    classes = len(draws[0].corpus.label_names)

    def macro_f1(draw, guesses, weights):
        table = np.bincount(truth[draw.split.test] * classes + guesses, weights[draw.split.test], classes**2)
        table = table.reshape(classes, classes)
        totals = table.sum(0) + table.sum(1)
        return 100 * np.mean(2 * table.diagonal()[totals > 0] / totals[totals > 0])

    def mean_gain(chosen, weights):
        return np.mean(
            [macro_f1(draws[n], answers[n], weights) - macro_f1(draws[n], rival_answers[n], weights) for n in chosen]
        )

    everyone = np.arange(len(draws))
    resampled = [mean_gain(rng.choice(everyone, len(draws)), rng.poisson(1, len(truth))) for _ in range(1000)]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{mean_gain(everyone, np.ones(len(truth))):+.1f} ({low:+.1f} to {high:+.1f})"
