"""Where a class is rare and labels are picked by hand, do the printed figures and verdicts hold on new articles?

With the most shared articles labelled, every figure is withheld, so those are left to `hand_picked.py`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, f1_score, precision_score, recall_score

from audience_reg import Corpus, Run, compare, predict, train
from audience_reg.study.compare import run_comparison
from audience_reg.study.terminal import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import rare_corpora, rare_report
from _lib.common import parser, record
from _lib.rare_corpora import PICKINGS, PROBLEMS, RARE
from _lib.shared_fits import shared_fits


def on_new_articles(draw, model):
    """The truth about a saved classifier, by scikit-learn."""
    lines = list(predict(model, draw.new["text"].tolist()))
    scores = np.array([line["scores"][RARE] for line in lines])
    chosen = np.array([line["label"] == RARE for line in lines])
    truth = (draw.new["label"] == RARE).to_numpy()
    weights = {"sample_weight": draw.new_weights}
    order = np.argsort(-scores, kind="stable")
    top = order[draw.new_weights[order].cumsum() <= 0.05]
    figures = {
        "macro_f1": f1_score(truth, chosen, average="macro", **weights),
        "average_precision": average_precision_score(truth, scores, **weights),
        f"prevalence_{RARE}": draw.is_rare.mean(),
        f"precision_{RARE}": precision_score(truth, chosen, zero_division=0, **weights),
        f"recall_{RARE}": recall_score(truth, chosen, **weights),
        "top_precision": np.average(truth[top], weights=draw.new_weights[top]),
    }
    return figures, float(np.average(scores, weights=draw.new_weights))


def printed_figures(scores, model, names):
    """Each figure's estimate and interval, from test_results.json and from the card."""
    printed = {name: [scores.get(f"test_{name}{end}") for end in ("", "_low", "_high")] for name in names}
    card = (Path(model) / "README.md").read_text(encoding="utf-8")
    return printed | {"top_precision": rare_report.top_precision(card)}


def verdict(corpus, training, *, in_full):
    """`compare` with its defaults, or for a fifth of the cost the first seed of `auto` and `base` alone."""
    with tempfile.TemporaryDirectory() as folder:
        if in_full:
            comparison = compare(corpus, output_dir=folder, report=False, training=training)
        else:
            runs = [Run(setup, training=training) for setup in ("base", "auto")]
            comparison = run_comparison(corpus, runs, "kfold", output_dir=folder, spare_validation=True)
    [finding] = [one for one in comparison.headlines if one.arm.setup == "auto"]
    return {"verdict": finding.verdict, "gains": finding.differences, "metric": comparison.metric}


def one_run(draw, labels, picking, seed, training, *, in_full):
    articles = rare_corpora.label_by(picking, draw, labels, seed)
    corpus = Corpus.from_tables(articles, draw.shares)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "auto"
        scores = train(corpus, Run(training=training), model)
        truth, mean_score = on_new_articles(draw, model)
        result = {
            "withheld": scores["test_macro_f1"] is None,
            "hand_picked": "not a random sample" in scores.summary,
            "printed": printed_figures(scores, model, truth),
            "truth": truth,
            "mean_score": mean_score,
        }
        train(corpus, Run("base", training=training), Path(folder) / "base")
        result["base"], _ = on_new_articles(draw, Path(folder) / "base")

    result |= verdict(corpus, training, in_full=in_full)
    if in_full:
        result["shuffled"] = verdict_on_shuffled(articles, draw.shares, training)
    return result


def verdict_on_shuffled(articles, shares, training):
    """What the first seed says of a corpus whose articles have each other's audiences."""
    others = dict(zip(articles["id"], np.random.default_rng(0).permutation(articles["id"]), strict=True))
    corpus = Corpus.from_tables(articles, shares.assign(article_id=shares["article_id"].map(others)))
    with tempfile.TemporaryDirectory() as folder:
        return compare(corpus, output_dir=folder, seeds=1, split="kfold", report=False, training=training).verdicts[
            "auto"
        ]


def main():
    options = parser(__doc__)
    options.add_argument("--draws", type=int, nargs="+", default=range(5), help="their seeds")
    options.add_argument("--corpora", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options.add_argument("--labels", nargs="+", choices=PICKINGS, default=["sample", "random", "even"])
    options.add_argument(
        "--work", type=Path, help="a folder that keeps fits and finished runs, so that a run can go on"
    )
    options.add_argument("--brief", action="store_true", help="run the whole of `compare` not even on gossipcop")
    args = options.parse_args()
    training = {"disable_tqdm": True, "logging_strategy": "no"}

    if args.quick:
        with quiet_package(), shared_fits():
            run = one_run(rare_corpora.invented(), 60, "sample", 0, training | {"max_steps": 2}, in_full=False)
        results = {("invented", "sample"): [run]}
    else:
        results = {}
        for seed in args.draws:
            for name in args.corpora:
                for picking in args.labels:
                    run = kept_run(name, picking, seed, training, args.work, brief=args.brief)
                    results.setdefault((name, picking), []).append(run)
    for part, rows in rare_report.tables(results).items():
        record(f"rare_class-{part}", rows, args.quick)


def kept_run(name, picking, seed, training, work, *, brief):
    in_full = (name, picking) == ("gossipcop", "sample") and not brief
    file = work and work / "runs" / f"{name}-{picking}-{seed}{'-full' if in_full else ''}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    with quiet_package(), shared_fits(work and work / "fits"):
        run = one_run(
            rare_corpora.draw_corpus(name, seed), PROBLEMS[name].labels, picking, seed, training, in_full=in_full
        )
    if file:
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(run))
    return run


if __name__ == "__main__":
    main()
