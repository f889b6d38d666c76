"""CPU time of a training step on GossipCop articles: HAN and CNN against their plain formulas."""

import copy
import sys
import time
from pathlib import Path

import numpy as np
import torch

from audience_reg.data import Corpus, synthetic_corpus
from audience_reg.models import build_classifier

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record

# The method that skips work, the plain one that gives the same result, and what the plain one computes.
PATHS = {
    "han": ("encode_filled", "encode_grid", "a full 50×50 grid"),
    "cnn": ("pool_distinct", "pool_plain", "convolutions over the padded batch"),
}


def articles(quick):
    if quick:
        return synthetic_corpus(40).texts()
    corpus = Corpus.load(data("fakenewsnet-articles.tar.xz"))
    sources = corpus.table("articles")["source"].to_pylist()
    return [text for text, source in zip(corpus.texts(), sources, strict=True) if source == "gossipcop"]


def step(model, optimizer, batch):
    start = time.process_time()
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - start


def measure(name, texts, steps, batch_size, **config):
    torch.manual_seed(0)
    ours, tokenizer = build_classifier(name, texts, ["fake", "real"], **config)
    plain = copy.deepcopy(ours)
    fast_path, plain_path, description = PATHS[name]
    setattr(plain.base_model, fast_path, getattr(plain.base_model, plain_path))
    batches = [
        {
            **tokenizer(texts[start : start + batch_size], padding=True, truncation=True, return_tensors="pt"),
            "labels": torch.arange(batch_size) % 2,
        }
        for start in range(0, (steps + 1) * batch_size, batch_size)
    ]
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(**batches[0]).logits, plain.eval()(**batches[0]).logits)
    pairs = [(model.train(), torch.optim.AdamW(model.parameters(), fused=True)) for model in (ours, plain)]
    seconds = [[step(model, optimizer, batch) for model, optimizer in pairs] for batch in batches]
    fast, slow = 1000 * np.mean(seconds[1:], axis=0)  # the first step allocates the optimizer's state
    return {
        "Model": name,
        "Embedding size": ours.config.embedding_size,
        "Step (ms)": round(fast),
        "Plain step (ms)": round(slow),
        "Speed-up": f"{slow / fast:.1f}×",
        "The plain step runs": description,
    }


def main():
    quick = parser(__doc__).parse_args().quick
    torch.set_num_threads(1)
    texts = articles(quick)
    texts = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:1500]]
    sizes = (1, 2) if quick else (8, 32)
    rows = [measure(name, texts, *sizes, **config) for name in PATHS for config in ({}, {"embedding_size": 300})]
    record("han_step", rows, quick)


if __name__ == "__main__":
    main()
