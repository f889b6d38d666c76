"""The cost of one training step with users, against the stock Trainer.

Steps run through the trainers' own loaders and methods, in turns on the same articles, and are timed in CPU seconds.
"""

import copy
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from audience_reg import AudienceTrainer, AudienceTrainingArguments, Corpus
from audience_reg.data import select_audiences, synthetic_corpus

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, has_bf16, parser, record
from _lib.invented import tiny_bert

BATCH, SIZE = 16, 10
ON = {"article_user_weight": 1.0}  # so that the losses are at work, whatever these few audiences say
JOINT = {"freeze_user_encoder": False}


class Stepper:
    def __init__(self, kind, model, tokenizer, rows, bf16, users=None, **settings):
        common = {"per_device_train_batch_size": BATCH, "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        common |= {"train_sampling_strategy": "sequential", "bf16": bf16, "use_cpu": not torch.cuda.is_available()}
        common |= {"learning_rate": 0.0}  # every variant keeps the same weights, at the same cost
        arguments = TrainingArguments if kind is Trainer else AudienceTrainingArguments
        args = arguments(tempfile.gettempdir(), **common, **settings)
        more = {} if users is None else {"users": users}
        self.trainer = kind(copy.deepcopy(model), args, train_dataset=rows, processing_class=tokenizer, **more)
        self.trainer.remove_callback(PrinterCallback)
        self.trainer.train()
        self.loader = self.trainer.callback_handler.train_dataloader
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))

    def step(self):
        trainer, model = self.trainer, self.trainer.model_wrapped
        clock = time.perf_counter if trainer.args.device.type == "cuda" else time.process_time
        start = clock()
        (batch,), count = trainer.get_batch_samples(self.batches, 1, trainer.args.device)
        loss = trainer.training_step(model, batch, count)
        trainer.accelerator.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        model.zero_grad()
        loss.item()
        return clock() - start


def seconds(steppers, steps):
    """Mean time of each one's step, with the order of turns rotated."""
    names, totals = list(steppers), dict.fromkeys(steppers, 0.0)
    for turn in range(steps):
        for name in np.roll(names, turn):
            totals[name] += steppers[name].step()
    return {name: total / steps for name, total in totals.items()}


def main():
    args = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    corpus = synthetic_corpus(64) if args.quick else Corpus.load(data("pheme-rnr.tar.xz"))
    rng = np.random.default_rng(0)
    steps = 2 if args.quick else 12
    picked = rng.permutation(len(corpus.articles))[: BATCH * steps]
    texts = corpus.texts()
    name = tiny_bert() if args.quick else "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    articles = Dataset.from_dict({**tokenizer([texts[row] for row in picked]), "labels": corpus.labels()[picked]})

    audiences = select_audiences(corpus, picked, text="description", size=SIZE)
    users, ids = audiences.users(), audiences.to_arrow().to_pylist()
    text_of = dict(zip(users["id"], users["text"], strict=True))
    by_text = articles.add_column("audience_texts", [[text_of[user] for user in audience] for audience in ids])
    by_id = articles.add_column("audience_ids", ids)
    crowds = [rng.choice(list(text_of), min(1000, len(text_of)), replace=False).tolist() for _ in picked]
    crowded = articles.add_column("audience_ids", crowds)

    def make(kind, rows, users=None, **settings):
        return Stepper(kind, model, tokenizer, rows, has_bf16(), users, **settings)

    stock = "Stock `Trainer`"
    light = {
        stock: make(Trainer, articles),
        "Default, users' ids": make(AudienceTrainer, by_id, **ON),
        "Default, 1,000 ids an article": make(AudienceTrainer, crowded, **ON),
        "Default, users' text": make(AudienceTrainer, by_text, **ON),
    }
    assert all("article_user_loss" in one.trainer.state.log_history[-1] for one in list(light.values())[1:])
    times = seconds(light, 3 * steps)
    rows = [{"Step": name, "ms": round(1000 * t), "× stock": f"{t / times[stock]:.2f}"} for name, t in times.items()]

    times = seconds({stock: light[stock], "joint": make(AudienceTrainer, by_id, users, **JOINT)}, steps // 2)
    ratio = f"{times['joint'] / times[stock]:.2f}"
    rows.append({"Step": "`freeze_user_encoder=False`, 10 users", "ms": round(1000 * times["joint"]), "× stock": ratio})
    record("trainer_step", rows, args.quick)


if __name__ == "__main__":
    main()
