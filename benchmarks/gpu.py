"""Does every model train on a GPU as on a CPU: in half precision, as a replica, under FSDP, and through `train`?

The articles and the transformers' weights are invented, so nothing is downloaded. It exits with an error if a check
fails. `--quick` tries the script itself on a CPU.
"""

import copy
import functools
import json
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from _lib.common import parser, record, scratch
from _lib.invented import tiny_bert
from datasets import Dataset
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DistilBertConfig,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from audience_reg import AudienceTrainer, AudienceTrainingArguments, FollowGraph, Run, UserGraphEncoder, predict, train
from audience_reg.data import synthetic_corpus
from audience_reg.models import PooledTransformerConfig, PooledTransformerForSequenceClassification, build_classifier
from audience_reg.training.head.output_map import OutputMap

OURS = ("ngrams", "cnn", "han")
MODELS = (*OURS, "pooled", "DistilBERT")
GPUS = torch.cuda.device_count()
UPDATE = 16 * max(GPUS, 1)  # articles in one update; a process that sees several GPUs gives each a part
# How far two updates may differ, as a share of their norm. A loss that is scaled wrongly gives 0.5 or more.
TOLERANCE = {"float32": 0.01, "bf16": 0.15, "fp16": 0.05}
MAX_COST = 1.05
# Named, so that the cosine losses act whatever the audiences are worth. The lean is no part of an update.
COSINE = {"article_user_weight": 1.0, "user_user_weight": 0.1, "favour_rare_classes": False}
PLAIN = COSINE | {"article_user_weight": 0.0, "user_user_weight": 0.0}


def transformer(name, small):
    """DistilBERT's architecture with random weights, under its own head or under ours."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_bert(), model_input_names=["input_ids", "attention_mask"])
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16} if small else {}
    config = DistilBertConfig(vocab_size=len(tokenizer), **sizes)
    if name == "pooled":
        return PooledTransformerForSequenceClassification(PooledTransformerConfig(text_config=config)), tokenizer
    return AutoModelForSequenceClassification.from_config(config), tokenizer


class Task:
    """A model with tokenized articles, of which three in four lose their label for `AudienceTrainer`."""

    def __init__(self, name, corpus, small):
        texts = [" ".join([text] * (1 if small else 3)) for text in corpus.texts()]
        torch.manual_seed(0)
        if name in OURS:
            sizes = {"max_sentences": 4, "max_words": 12} if small and name == "han" else {}
            self.model, self.tokenizer = build_classifier(name, texts, corpus.label_names, **sizes)
        else:
            self.model, self.tokenizer = transformer(name, small or name == "pooled")
        if name == "ngrams":  # its vectors start at zero, where every path would agree
            torch.nn.init.normal_(self.model.get_input_embeddings().weight, std=0.1)
        self.name = name
        self.log = corpus.table("shares").select(["article_id", "user_id"])
        self.columns = {"id": corpus.articles["id"][:], "text": texts, **self.tokenizer(texts, truncation=True)}
        self.labels = corpus.labels().tolist()
        self.batch = self.tokenizer(texts[:16], padding=True, truncation=True, return_tensors="pt")

    def logits(self, model, device="cpu"):
        with torch.no_grad():
            return model.eval()(**{name: ids.to(device) for name, ids in self.batch.items()}).logits.float().cpu()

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


def agreement(check, task, precision, ours, theirs):
    error = distance(ours, theirs)
    limit = TOLERANCE[precision]
    return row(check, task.name, precision, f"{error:.1e}", f"differs by {limit} at most", error <= limit)


def equal_updates(task, precisions):
    exact = update(task, AudienceTrainer, "float32", weights=COSINE)
    for precision in precisions:
        ours = functools.partial(update, task, AudienceTrainer, precision)
        whole = exact if precision == "float32" else ours(weights=COSINE)
        plain = ours(weights=PLAIN, all_labels=True)
        stock = update(task, Trainer, precision)
        in_parts = ours(weights=COSINE, parts=4)
        yield agreement("Update without audiences, against the stock `Trainer`'s", task, precision, plain, stock)
        yield agreement("Update from four small batches, against one large", task, precision, in_parts, whole)
        if precision != "float32":
            yield agreement("Update, against float32's", task, precision, whole, exact)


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
    yield row("Default step, against the stock `Trainer`'s", task.name, precision, result, wanted, passed)


def same_logits(task):
    """Our models take other paths on a GPU than on a CPU, and DataParallel's replicas have no parameters."""
    device = "cuda" if GPUS else "cpu"
    on_cpu = task.logits(task.model)
    model = copy.deepcopy(task.model).to(device).eval()
    yield agreement("Logits, against the CPU's", task, "float32", task.logits(model, device), on_cpu)
    if GPUS:
        [replica] = torch.nn.parallel.replicate(model, [0])
        yield agreement("Logits of a replica", task, "float32", task.logits(replica, device), on_cpu)
    yield agreement("Logits with halved weights", task, "bf16", task.logits(model.bfloat16(), device), on_cpu)


def whole_command(name, corpus, precision, quick):
    """`train` and `predict`, with the teacher, the calibration and the saving."""
    folder = scratch() / f"trained-{name}"
    training = {precision: True, "disable_tqdm": True, "logging_strategy": "no", "max_steps": 2 if quick else 80}
    train(corpus, Run(model=name, labels=64, training=training), folder, split="stratified", validation_size=0.1)
    predicted = [line["label"] for line in predict(folder, corpus.texts())]
    accuracy = np.mean(np.array(predicted) == np.array(corpus.label_names)[corpus.labels()])
    passed = None if quick else bool(accuracy > 0.55)
    yield row("`train`, then `predict`: accuracy", name, precision, f"{accuracy:.2f}", "over 0.55", passed)


def start_sharded_runs(report):
    """FSDP needs a launcher, which runs this file again with `--sharded`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return subprocess.Popen([*launcher, f"--nproc_per_node={GPUS}", __file__, "--sharded", report])


def sharded_run(task, folder):
    """The head is changed after a forward pass, as calibration changes it."""
    in_shards = {"fsdp": "full_shard", "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    trainer = task.trainer(AudienceTrainer, "float32", max_steps=3, weights=COSINE, **in_shards)
    trainer.train()
    assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule), "the model was not sharded"
    before = task.logits(trainer.model, trainer.args.device)
    OutputMap(2.0, np.array([0.5, -0.5])).write_into(trainer.model)
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    saved = task.logits(AutoModelForSequenceClassification.from_pretrained(folder))
    yield agreement("Saved logits after FSDP", task, "float32", saved, 2 * before + torch.tensor([0.5, -0.5]))


def run_sharded(report):
    corpus = synthetic_corpus(160)
    rows = []
    for name in MODELS:
        rows += attempt(name, sharded_run(Task(name, corpus, small=True), report.parent / f"sharded-{name}"))
    if torch.distributed.get_rank() == 0:
        report.write_text(json.dumps(rows))


def sharded_rows(launch, report):
    launch.wait()
    yield from json.loads(report.read_text())


def attempt(model, checks):
    """The rows of these checks. An error makes one too, so that the other checks still run."""
    rows = []
    start = time.perf_counter()
    try:
        rows.extend(checks)
    except Exception as error:
        traceback.print_exc()
        rows.append(row(checks.__name__, model, "", type(error).__name__, "no error", False))
    print(f"{checks.__name__}, {model}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return rows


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
    yield row(
        f"Communities of {users:,} users, accuracy", method, "float32", result, "0.9 at least", bool(accuracy >= 0.9)
    )


def half_precisions():
    if not GPUS:
        return ["bf16"]
    return ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]


def merged(rows):
    """Differences that passed one check in one precision share a row, which shows the largest."""
    groups = {}
    for number, line in enumerate(rows):
        can_merge = line["Wanted"].startswith("differs") and line["Passed"] == "yes"
        groups.setdefault((line["Check"], line["Precision"]) if can_merge else number, []).append(line)
    return [
        max(lines, key=lambda line: float(line["Result"])) | {"Model": f"worst of {len(lines)}"}
        if len(lines) > 1
        else lines[0]
        for lines in groups.values()
    ]


def main():
    options = parser(__doc__)
    options.add_argument("--sharded", type=Path, metavar="FILE", help="run only the checks of FSDP, under a launcher")
    args = options.parse_args()
    quick = args.quick
    if args.sharded:
        run_sharded(args.sharded)
        return
    if not GPUS and not quick:
        sys.exit("torch sees no CUDA GPU here. Pass --quick to try this script on the CPU.")

    report = scratch() / "sharded.json"
    launch = start_sharded_runs(report) if GPUS else None
    halves = half_precisions()
    corpus = synthetic_corpus(160 if quick else 1000)
    tasks = [Task(name, corpus, quick) for name in (("ngrams", "DistilBERT") if quick else MODELS)]
    rows = [row("Device", "", "", f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else "CPU", "", None)]
    for task in tasks:
        rows += attempt(task.name, same_logits(task))
        rows += attempt(task.name, equal_updates(task, halves if quick else ["float32", *halves]))
    for name in OURS[:1] if quick else OURS:
        rows += attempt(name, whole_command(name, corpus, halves[0], quick))
    for method in ("graphsage", "cluster_gcn"):
        rows += attempt(method, graph_network(method, 400 if quick else 10_000, quick))
    if launch:
        rows += attempt("every", sharded_rows(launch, report))
    for task in tasks:  # last, when nothing else uses the GPU
        rounds = 3 if task.name == "DistilBERT" and not quick else 1
        rows += attempt(task.name, step_cost(task, halves[0], 4 if quick else 60, rounds))
    record("gpu", merged(rows), quick)
    if any(line["Passed"] == "no" for line in rows):
        sys.exit("A check failed. See the last column.")


if __name__ == "__main__":
    main()
