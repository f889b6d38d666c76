"""Whether `train` and the manual's Python call learn the same: the default model with 64 labels, in five folds."""

import sys
from pathlib import Path

import numpy as np
from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import PrinterCallback, TrainingArguments, set_seed

from audience_reg import AudienceTrainer, Run, make_splits
from audience_reg.data import synthetic_corpus, visible_labels
from audience_reg.models import build_classifier, ngrams_arguments
from audience_reg.study.fit import fit

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import parser, record, scratch

LABELS = 64


def in_python(corpus, split, seed):
    """For the test articles: the classifier's decisions, and the likeliest classes."""
    texts = corpus.texts()
    labels = visible_labels(corpus, split, seed=seed, count=LABELS)
    set_seed(seed)
    model, tokenizer = build_classifier("ngrams", [texts[row] for row in split.train], corpus.label_names)
    rows = Dataset.from_dict({"id": corpus.articles["id"][:], "text": texts, "labels": labels})
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(scratch(), **ngrams_arguments(len(split.train)), seed=seed, **quiet)
    train = rows.select(split.train)
    trainer = AudienceTrainer(model, args, train_dataset=train, processing_class=tokenizer, shares=corpus, quiet=True)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    logits = trainer.predict(rows.select(split.test)).predictions
    return (logits + model.config.decision_shift).argmax(1), logits.argmax(1)


def compare_ways(name, corpus, folds):
    scores = {"`train`": [], "`AudienceTrainer`": [], "The same, without the lean": []}
    differing = 0
    for fold, split in enumerate(make_splits(corpus, "kfold", validation_size=0)[:folds]):
        seed = 42 + fold
        by_train = fit(corpus, split, Run(labels=LABELS, seed=seed)).probabilities.argmax(1)
        by_trainer, likeliest = in_python(corpus, split, seed)
        differing += int((by_train != by_trainer).sum())
        for way, guesses in zip(scores, (by_train, by_trainer, likeliest), strict=True):
            scores[way].append(100 * f1_score(corpus.labels()[split.test], guesses, average="macro"))
    means = {way: f"{np.mean(values):.1f}" for way, values in scores.items()}
    return {"Corpus": name, **means, "Test articles answered differently": differing}


def main():
    quick = parser(__doc__).parse_args().quick
    if quick:
        rows = [compare_ways("invented", synthetic_corpus(120), folds=1)]
    else:
        rows = [compare_ways(name, held_out.load(name), folds=5) for name in ("movielens", "twitter15")]
    record("one_way", rows, quick)


if __name__ == "__main__":
    main()
