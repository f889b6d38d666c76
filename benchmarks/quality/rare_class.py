"""Where a class is rare, do the figures of `train` and `label`, and the promises of `--precision`, hold?"""

import json
import logging
import re
import sys
import tempfile
from itertools import product
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from audience_reg import Corpus, InputError, Run, label, predict, train
from audience_reg.study.terminal import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora, rare_report
from _lib.common import parser, record
from _lib.rare_corpora import PICKINGS, PRECISIONS, PROBLEMS, RARE

INTERVAL = r"([\d.,]+) \(95% interval ([\d.,]+) to ([\d.,]+)\)"


def of_train(draw, articles):
    """What `train` prints of a default classifier, and the truth about it on the new articles."""
    texts = draw.new["text"].tolist()

    def reached(model, wanted):
        try:
            flagged = np.array([line["flagged"] for line in predict(model, texts, flag=RARE, precision=wanted)])
        except InputError:
            return None
        return np.average(draw.new_is_rare[flagged], weights=draw.new_weights[flagged]) if flagged.any() else None

    with tempfile.TemporaryDirectory() as model, quiet_package():
        scores = train(Corpus.from_tables(articles, draw.shares), Run(training={"disable_tqdm": True}), model)
        lines = list(predict(model, texts))
        rare_scores = np.array([line["scores"][RARE] for line in lines])
        truth = draw.truth_about(rare_scores, np.array([line["label"] == RARE for line in lines]))
        printed = {name: [scores.get(f"test_{name}{end}") for end in ("", "_low", "_high")] for name in truth}
        card = (Path(model) / "README.md").read_text(encoding="utf-8")
        return {
            "printed": printed | {"top_precision": rare_report.top_precision(card)},
            "truth": truth,
            "mean_score": np.average(rare_scores, weights=draw.new_weights),
            "promises": [reached(model, wanted) for wanted in PRECISIONS],
        }


def of_label(draw, articles):
    """What `label` says, with the real audiences and with shuffled ones, and the truth about its judgements."""
    said, scores = judged(articles, draw.shares)
    others = dict(zip(articles["id"], np.random.default_rng(0).permutation(articles["id"]), strict=True))
    said_of_shuffled, _ = judged(articles, draw.shares.assign(article_id=draw.shares["article_id"].map(others)))
    patterns = {
        "average_precision": f"average precision of {RARE} is {INTERVAL}",
        "by_text": f"{INTERVAL} without\\.",
        "remaining": f"{RARE} is rare: about {INTERVAL}",
    }
    return {
        "printed": {name: numbers(pattern, said) for name, pattern in patterns.items()},
        "truth": {
            "average_precision": average_precision_score(draw.is_rare, scores),
            "remaining": int(draw.is_rare.sum() - (articles["label"] == RARE).sum()),
        },
        "helps": "Shares help" in said,
        "shuffled_helps": "Shares help" in said_of_shuffled,
    }


def judged(articles, shares):
    """The messages of `label`, and each article's score."""
    package = logging.getLogger("audience_reg")
    messages = BufferingHandler(1000)
    package.setLevel(logging.INFO)
    package.addHandler(messages)
    scores = [line["scores"][RARE] for line in label(Corpus.from_tables(articles, shares))]
    package.removeHandler(messages)
    return "\n".join(message.getMessage() for message in messages.buffer), scores


def numbers(pattern, text):
    found = re.search(pattern, text)
    return [float(number.replace(",", "")) for number in found.groups()] if found else [None] * 3


def labelled(name, picking, seed, work):
    """A corpus, and its articles with one draw of labels. The draws share the corpus, and so the work on its texts."""
    draw = rare_corpora.draw_corpus(name, 0)
    file = work / f"{name}-{picking}-{seed}.parquet"
    if not file.exists():
        with quiet_package():
            rare_corpora.label_by(picking, draw, PROBLEMS[name].labels, seed).to_parquet(file)
    return draw, pd.read_parquet(file)


def runs(measure, names, pickings, draws, work):
    """By corpus and picking, the result of each draw."""
    found = {}
    for name, picking, seed in product(names, pickings, range(draws)):
        file = work / f"{name}-{picking}-{seed}-{measure.__name__}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(*labelled(name, picking, seed, work))))
        found.setdefault((name, picking), []).append(json.loads(file.read_text()))
    return found


def main():
    options = parser(__doc__)
    options.add_argument("--work", type=Path, help="a folder that keeps finished runs, so that the script can go on")
    options.add_argument("--labels", nargs="+", choices=PICKINGS, default=["sample", "random"], help="for train")
    options.add_argument("--draws", type=int, default=5, help="of the labels, for train")
    args = options.parse_args()
    if args.quick:
        draw = rare_corpora.invented()
        articles = rare_corpora.label_by("sample", draw, 60, 0)
        trained, of_labels = ({("invented", "sample"): [measure(draw, articles)]} for measure in (of_train, of_label))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            work = args.work or Path(scratch)
            work.mkdir(parents=True, exist_ok=True)
            trained = runs(of_train, PROBLEMS, args.labels, args.draws, work)
            of_labels = runs(of_label, ["gossipcop", "reddit-college"], ["sample"], 10, work)

    record("rare_class-intervals", rare_report.table(trained, rare_report.intervals), args.quick)
    record("rare_class-scores", rare_report.table(trained, rare_report.scores), args.quick)
    record("rare_class-promises", rare_report.table(trained, rare_report.promises), args.quick)
    record("rare_class-label", rare_report.table(of_labels, rare_report.label), args.quick)


if __name__ == "__main__":
    main()
