"""What changing the class name gains: one MiniLM script with 64 labels, run with `Trainer` and with `AudienceTrainer`.

Both take the same number of steps. Each draw has its own labels and its own fold of test articles.
Finished runs are kept under benchmarks/runs/.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from audience_reg import AudienceTrainer, make_splits
from audience_reg.data import synthetic_corpus, visible_labels
from audience_reg.study.compare.significance import TestSet, interval, measure

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import HERE, parser, record
from _lib.invented import tiny_bert
from _lib.studies import points, scratch

LABELS, TOKENS, TESTED = 64, 128, 600


def script(name, corpus, split, tested, seed, steps, bf16, swap):
    """The logits of the `tested` articles."""
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(corpus.label_names))
    labels = visible_labels(corpus, split, seed=seed, count=LABELS)

    def rows(chosen):
        texts = corpus.text_column().take(chosen).to_pylist()
        table = {"id": corpus.table("articles")["id"].take(chosen), "text": texts, "labels": labels[chosen]}
        return Dataset(pa.table({**table, **tokenizer(texts, truncation=True, max_length=TOKENS)}))

    settings = {"max_steps": steps, "per_device_train_batch_size": 16, "warmup_steps": 0.06, "seed": seed, "bf16": bf16}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": True}
    args, train = TrainingArguments(scratch(), **settings, **quiet), np.union1d(split.train, split.validation)
    if swap:
        trainer = AudienceTrainer(
            model, args, train_dataset=rows(train), processing_class=tokenizer, shares=corpus.shares
        )
    else:
        trainer = Trainer(model, args, train_dataset=rows(train[labels[train] >= 0]), processing_class=tokenizer)
    trainer.train()
    return trainer.predict(rows(tested).remove_columns("labels")).predictions


def main():
    options = parser(__doc__)
    options.add_argument("--corpora", nargs="+", default=["twitter15", "gossipcop", "movielens"])
    options.add_argument("--draws", type=int, choices=range(2, 6), default=5)
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--bf16", action="store_true")
    args = options.parse_args()
    name, steps = (tiny_bert(), 2) if args.quick else ("sentence-transformers/all-MiniLM-L6-v2", args.steps)
    folder = scratch() if args.quick else HERE / "runs" / "swap"
    folder.mkdir(parents=True, exist_ok=True)
    table = []
    for corpus_name in ["synthetic"] if args.quick else args.corpora:
        corpus = synthetic_corpus(120) if args.quick else held_out.load(corpus_name)
        splits = make_splits(corpus, "kfold")[: 2 if args.quick else args.draws]
        tested = [np.sort(np.random.default_rng(0).permutation(split.test)[:TESTED]) for split in splits]
        logits = {False: [], True: []}
        for draw, split in enumerate(splits):
            for swap, found in logits.items():
                path = folder / f"{corpus_name}-{draw}-{steps}-{'swap' if swap else 'stock'}{'-bf16' * args.bf16}.npy"
                if not path.exists():
                    np.save(path, script(name, corpus, split, tested[draw], 42 + draw, steps, args.bf16, swap))
                found.append(np.load(path))
        rows, folds = np.concatenate(tested), np.repeat(np.arange(len(tested)), list(map(len, tested)))
        sample = TestSet(corpus.labels()[rows], corpus.label_names, folds, corpus.copies[rows])
        certain = np.eye(len(corpus.label_names))
        stock, swapped = (
            measure(sample, certain[np.concatenate(one).argmax(1)][None])["macro_f1"] for one in logits.values()
        )
        table.append(
            {
                "Corpus": corpus_name,
                "`Trainer`": f"{100 * stock.by_seed[0]:.1f}",
                "`AudienceTrainer`": f"{100 * swapped.by_seed[0]:.1f}",
                "Gain (95% interval)": points(interval(sample, swapped - stock)._asdict()),
            }
        )
        print(table[-1], flush=True)
    record("swap", table, args.quick)


if __name__ == "__main__":
    main()
