"""With 150 labels and the defaults of `train`: do its scores, and its interval, hold on articles that it never saw?"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg import Corpus, Run, predict, train
from audience_reg.data import synthetic_corpus
from audience_reg.models.loading import quiet_library
from audience_reg.study.scoring.metrics import score

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out
from _lib.common import COMMIT, parser, record

CORPORA = ["twitter15", "politifact", "gossipcop", "reddit-college", "movielens"]


def team_corpus(corpus, rows, labels, rng):
    """What a team has: these articles and their shares, with a random few of them labelled."""
    articles = corpus.table("articles").take(rows)
    kept = rng.choice(np.flatnonzero(corpus.labels()[rows] >= 0), labels, replace=False)
    sheet = pc.if_else(np.isin(np.arange(len(rows)), kept), articles["label"], pa.scalar(None, pa.string()))
    articles = articles.select(["id", "title", "text"]).append_column("label", sheet)
    shares = corpus.table("shares")
    return Corpus.from_tables(articles, shares.filter(pc.is_in(shares["article_id"], articles["id"].combine_chunks())))


def one_draw(corpus, draw, labels, training):
    back = held_out.kept_back(corpus)
    new, texts = np.flatnonzero(back & (corpus.labels() >= 0)), corpus.texts()
    own = team_corpus(corpus, np.flatnonzero(~back), labels, np.random.default_rng(draw))
    with tempfile.TemporaryDirectory() as folder, quiet_library():
        told = train(own, Run(seed=draw, training=training), folder)
        rows = list(predict(folder, [texts[row] for row in new]))
    return {
        "told": [told[f"test_macro_f1{end}"] for end in ("", "_low", "_high")],
        "labels": corpus.labels()[new].tolist(),
        "chosen": [corpus.label_names.index(row["label"]) for row in rows],
        "scores": [[row["scores"].get(name, 0) for name in corpus.label_names] for row in rows],
        "names": corpus.label_names,
    }


def summary(name, draws):
    names, told = draws[0]["names"], np.array([one["told"] for one in draws])
    found = np.array([score(one["labels"], np.eye(len(names))[one["chosen"]], names)["macro_f1"] for one in draws])
    pooled = score(*(np.concatenate([one[part] for one in draws]) for part in ("labels", "scores")), names)
    worst = max(score(one["labels"], one["scores"], names)["ece"] for one in draws)
    return {
        "Corpus": name,
        "New articles": f"{len(draws[0]['labels']):,}",
        "Macro-F1 that `train` printed": f"{100 * told[:, 0].mean():.1f} ± {50 * (told[:, 2] - told[:, 1]).mean():.1f}",
        "On the new articles": f"{100 * found.mean():.1f}",
        "Within the interval": f"{((told[:, 1] <= found) & (found <= told[:, 2])).sum()} of {len(draws)}",
        "Calibration error, pooled": f"{pooled['ece']:.3f}",
        "In the worst draw": f"{worst:.3f}",
    }


def main():
    options = parser(__doc__)
    options.add_argument("--draws", type=int, default=5)
    options.add_argument("--work", type=Path, help="a folder that keeps finished draws, so that a run can go on")
    args = options.parse_args()
    quiet, rows = {"disable_tqdm": True, "logging_strategy": "no"}, []
    for name in ["synthetic"] if args.quick else CORPORA:
        corpus, draws = synthetic_corpus(100) if args.quick else held_out.load(name), []
        for draw in range(1 if args.quick else args.draws):
            file = args.work and args.work / f"{COMMIT}-{name}-{draw}.json"
            if file and file.exists():
                draws.append(json.loads(file.read_text()))
                continue
            draws.append(one_draw(corpus, draw, *((30, quiet | {"max_steps": 2}) if args.quick else (150, quiet))))
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(draws[-1]))
        rows.append(summary(name, draws))
    record("calibration", rows, args.quick)


if __name__ == "__main__":
    main()
