"""Check training on a GPU: equal updates in bf16 and fp16, the cost of a step, and the graph networks.

The articles are invented, so it needs no data set, only DistilBERT's weights. It exits with an error if a check fails.
"""

import copy
import functools
import statistics
import sys
import time

import numpy as np
import torch
from _lib.common import parser, record
from _lib.invented import tiny_bert
from _lib.studies import scratch
from datasets import Dataset
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from audience_reg import AudienceTrainer, AudienceTrainingArguments, FollowGraph, UserGraphEncoder
from audience_reg.data import synthetic_corpus
from audience_reg.models import build_classifier

GPUS = torch.cuda.device_count()
UPDATE = 16 * max(GPUS, 1)  # articles in one update; a process that sees several GPUs gives each a part
# How far two updates may differ, as a share of their norm. A loss that is scaled wrongly gives 0.5 or more.
TOLERANCE = {"float32": 0.01, "bf16": 0.15, "fp16": 0.05}
MAX_COST = 1.05
COSINE = {
    "article_user_weight": 1.0,
    "user_user_weight": 0.1,
}  # named, so that they act whatever the audiences are worth


class Task:
    """A model with tokenized articles, of which three in four lose their label for `AudienceTrainer`."""

    def __init__(self, name, corpus, quick):
        texts = [" ".join([text] * (1 if quick else 3)) for text in corpus.texts()]
        torch.manual_seed(0)
        if name == "DistilBERT":
            source = tiny_bert() if quick else "distilbert/distilbert-base-uncased"
            self.model = AutoModelForSequenceClassification.from_pretrained(source)
            self.tokenizer = AutoTokenizer.from_pretrained(source)
        else:
            sizes = {"max_sentences": 4, "max_words": 12} if quick and name == "HAN" else {}
            self.model, self.tokenizer = build_classifier(name.lower(), texts, corpus.label_names, **sizes)
        self.name, self.log = name, corpus.table("shares").select(["article_id", "user_id"])
        self.columns = {"id": corpus.articles["id"][:], "text": texts, **self.tokenizer(texts, truncation=True)}
        self.labels = corpus.labels().tolist()

    def trainer(self, kind, precision, articles=None, parts=1, weights=None, all_labels=False, **settings):
        settings |= {"bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": not GPUS}
        settings |= {"per_device_train_batch_size": 16 // parts, "gradient_accumulation_steps": parts}
        settings |= {"save_strategy": "no", "disable_tqdm": True}
        labels, more = self.labels, {}
        if kind is AudienceTrainer and not all_labels:
            labels = [label if row < 8 or row % 4 == 0 else None for row, label in enumerate(labels)]
        if kind is AudienceTrainer:
            more = {"shares": self.log, "quiet": True}
        args = (AudienceTrainingArguments if weights else TrainingArguments)(scratch(), **settings, **weights or {})
        rows = Dataset.from_dict({**self.columns, "labels": labels}).take(articles or len(labels))
        trainer = kind(copy.deepcopy(self.model), args, train_dataset=rows, processing_class=self.tokenizer, **more)
        trainer.remove_callback(PrinterCallback)
        return trainer


class WithoutChance(TrainerCallback):
    """Takes dropout out, and stops after the first update. fp16 skips updates until its loss scale fits."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        model.config.word_dropout = 0.0

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        control.should_training_stop = not optimizer.step_was_skipped


def update(task, kind, precision, **options):
    """The change of all weights in one step of plain gradient descent, which hides no factor as Adam would."""
    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer = task.trainer(
        kind, precision, UPDATE, max_steps=20, train_sampling_strategy="sequential", **plain, **options
    )
    trainer.add_callback(WithoutChance)
    trainer.train()
    pairs = zip(trainer.model.parameters(), task.model.parameters(), strict=True)
    return torch.cat([(after.detach().cpu() - before.detach()).flatten() for after, before in pairs])


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def row(check, model, precision, result, wanted, passed):
    cells = {"Check": check, "Model": model, "Precision": precision, "Result": result, "Wanted": wanted}
    return {**cells, "Passed": {True: "yes", False: "no", None: ""}[passed]}


def equal_updates(task, precisions):
    exact = update(task, AudienceTrainer, "float32", weights=COSINE)
    for precision in precisions:
        ours = functools.partial(update, task, AudienceTrainer, precision)
        whole = exact if precision == "float32" else ours(weights=COSINE)
        plain = ours(weights=dict.fromkeys(COSINE, 0.0), all_labels=True)
        errors = {
            "Update without audiences, against the stock `Trainer`'s": distance(
                plain, update(task, Trainer, precision)
            ),
            "Update from four small batches, against one large": distance(ours(weights=COSINE, parts=4), whole),
        }
        if precision != "float32":
            errors["Update, against float32's"] = distance(whole, exact)
        for check, error in errors.items():
            limit = TOLERANCE[precision]
            yield row(check, task.name, precision, f"{error:.1e}", f"differs by {limit} at most", error <= limit)


class Stopwatch(TrainerCallback):
    """Times the last three quarters of the steps. It waits for the GPU at their two ends only."""

    def on_step_end(self, args, state, control, **kwargs):
        first = state.max_steps // 4
        if state.global_step in (first, state.max_steps):
            for gpu in range(GPUS):
                torch.cuda.synchronize(gpu)
            now = time.perf_counter() if GPUS else time.process_time()
            if state.global_step == first:
                self.start = now
            else:
                self.seconds = (now - self.start) / (state.max_steps - first)


def step_cost(task, precision, steps, rounds):
    seconds = {Trainer: [], AudienceTrainer: []}
    for turn in range(rounds):
        for kind in list(seconds)[:: -1 if turn % 2 else 1]:
            trainer, watch = task.trainer(kind, precision, max_steps=steps), Stopwatch()
            trainer.add_callback(watch)
            trainer.train()
            seconds[kind].append(watch.seconds)
    assert any("article_user_loss" in entry for entry in trainer.state.log_history), "the audiences took no part"
    stock, ours = (statistics.median(times) for times in seconds.values())
    result = f"{ours / stock:.2f} × ({1000 * ours:.1f} ms against {1000 * stock:.1f})"
    held = task.name == "DistilBERT" and rounds > 1  # the small models' steps are mostly the host's overhead
    wanted, passed = (f"{MAX_COST} × at most", ours <= MAX_COST * stock) if held else ("", None)
    return row("Default step, against the stock `Trainer`'s", task.name, precision, result, wanted, passed)


def same_logits(task):
    """The CNN and HAN take another path on a GPU than on a CPU."""
    batch = task.tokenizer(task.columns["text"][:UPDATE], padding=True, truncation=True, return_tensors="pt")
    model, device = copy.deepcopy(task.model).eval(), "cuda" if GPUS else "cpu"
    with torch.no_grad():
        on_cpu = model(**batch).logits
        error = distance(model.to(device)(**batch.to(device)).logits.cpu(), on_cpu)
    return row(
        "Logits, against the CPU's", task.name, "float32", f"{error:.1e}", "differs by 0.01 at most", error <= 0.01
    )


def graph_network(method, users, quick):
    """Four communities, in which nine of ten follows stay."""
    rng = np.random.default_rng(0)
    follower = np.repeat(np.arange(users), 10)
    inside = follower % 4 + 4 * rng.integers(users // 4, size=len(follower))
    followee = np.where(rng.random(len(follower)) < 0.9, inside, rng.integers(users, size=len(follower)))
    encoder = UserGraphEncoder(method, **{"max_steps": 5} if quick else {})
    start = time.perf_counter()
    encoder.fit(FollowGraph.from_edges(follower, followee))
    seconds, sample = time.perf_counter() - start, np.arange(min(users, 2000))
    accuracy = cross_val_score(LogisticRegression(), encoder.encode(sample), sample % 4, cv=2).mean()
    result = f"{accuracy:.2f}, fitted in {seconds:.0f} s"
    return row(
        f"Communities of {users:,} users, accuracy", method, "float32", result, "0.9 at least", bool(accuracy >= 0.9)
    )


def main():
    quick = parser(__doc__).parse_args().quick
    if not GPUS and not quick:
        sys.exit("torch sees no CUDA GPU here. Pass --quick to try this script on the CPU.")
    halves = ["bf16"] * (not GPUS or torch.cuda.is_bf16_supported(including_emulation=False)) + ["fp16"] * bool(GPUS)
    corpus = synthetic_corpus(160 if quick else 2000)
    device = f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else "CPU"
    rows = [row("Device", "", "", device, "", None)]
    for name in ("DistilBERT", "HAN", "CNN"):
        task = Task(name, corpus, quick)
        rows += equal_updates(task, halves if quick else ["float32", *halves])
        rows.append(step_cost(task, halves[0], *(4, 1) if quick else (120, 5)))
        if name != "DistilBERT":
            rows.append(same_logits(task))
    rows += [graph_network(method, 400 if quick else 50_000, quick) for method in ("graphsage", "cluster_gcn")]
    record("gpu", rows, quick)
    if any(line["Passed"] == "no" for line in rows):
        sys.exit("A check failed. See the last column.")


if __name__ == "__main__":
    main()
