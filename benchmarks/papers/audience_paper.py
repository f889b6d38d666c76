"""The audience paper's tables and figures, by its method and by our default.

Its own data comes without users, so the setups with users run on corpora that have them. `--data` takes a full crawl.
"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from audience_reg import Corpus, Run, make_splits
from audience_reg.data import join_corpora, synthetic_corpus

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import audience_report as report
from _lib import held_out
from _lib.audience_report import AUDIENCES, PAPER, SETUPS, SOURCES, USER_SETUPS
from _lib.common import data, own_data, parser, record
from _lib.paper_runs import Part, Study, run_command

TABLES = report.TABLES
MODELS = {"cnn": "cnn", "han": "han", "distilbert": "distilbert/distilbert-base-uncased"}
PER_CLASS = tuple(f"{metric}_{label}" for label in ("fake", "real") for metric in PAPER["metrics"])
AGAINST = {
    "base": "base",
    "shuffled": "shuffled",
    "recomposed": "recomposed",
    "latest users": {"selection": "latest"},
    "oldest posts": {"post_selection": "oldest"},
}


def papers_data(args, sources=tuple(SOURCES)):
    """The articles of these sources as one corpus."""
    if args.quick:
        from _lib import invented

        paths = [*invented.crawl(), *(args.data or [])]
    elif args.data:
        paths = map(own_data, args.data)
    else:
        names = {"recovery" if source == "recovery" else "fakenewsnet-articles" for source in sources}
        paths = map(data, sorted(names))
    return join_corpora([Corpus.load(path) for path in paths])


def papers_split(corpus):
    """80, 10 and 10%, with copies of a text on both sides. Version 1 draws the rows of the recorded runs."""
    return {"plain": make_splits(corpus, "stratified", keep_duplicates_together=False, version=1)}


def in_folds(corpus, args):
    return corpus, {"kfold": make_splits(corpus, "kfold", folds=2 if args.quick else 5)}


def load_papers_data(study, args):
    corpus = papers_data(args)
    return corpus, papers_split(corpus)


def load_source(study, args):
    source = study.picked_by["corpora"]
    articles = papers_data(args, [source]).table("articles").to_pandas()
    return in_folds(Corpus.from_tables(articles[articles["source"] == source], name=source), args)


def load_corpus(study, args):
    return synthetic_corpus(120) if args.quick else held_out.load(study.picked_by["corpora"])


def load_with_users(study, args):
    """The labelled articles, as the paper has no others, with timelines that hold nothing of a held-out article."""
    from _lib.timelines import with_timelines, without_held_out_posts

    corpus = load_corpus(study, args)
    articles = corpus.table("articles").to_pandas().dropna(subset="label")
    shares = corpus.table("shares").to_pandas()
    shares = shares[shares["article_id"].isin(articles["id"])]
    corpus = Corpus.from_tables(articles, shares, corpus.users, corpus.posts, name=corpus.name)
    splits = papers_split(corpus)
    [split] = splits["plain"]
    if study.picked_by["corpora"] == "onstartups":
        corpus = without_held_out_posts(corpus, split)
    elif study.picked_by["corpora"] != "pheme":
        corpus = with_timelines(corpus, split)
    return corpus, splits


def table1(args):
    ours = papers_data(args).table("articles").to_pandas().value_counts(["source", "label"])
    rows = []
    for source, name in SOURCES.items():
        row = {"Source": name}
        for label, theirs in PAPER["table1"][source].items():
            row[f"{label}: paper / ours"] = f"{theirs:,} / {ours.get((source, label), 0):,}"
        rows.append(row)
    record("audience_paper-table1", rows, args.quick)


def vector_cells(comparison):
    """The figures behind the paper's figures 3 to 5, for each setup: means over seeds, and the median p-values."""
    from audience_reg.study.report.maps import overlap, robust_mds, robust_pca
    from audience_reg.study.results import mapped_positions

    [split] = comparison.splits["plain"]
    labels = comparison.corpus.labels()[split.test[mapped_positions(len(split.test))]]
    tests = comparison.tests.query("against == 'base' and source == 'all'")
    tests = tests.query("selection != 'latest' and post_selection != 'oldest'")
    cells = []
    for setup in comparison.results["setup"].unique():
        arm = comparison.find(setup, selection="earliest", post_selection="newest")
        by_seed = {"confidence": [], "overlap_mds": [], "overlap_pca": []}
        for [run] in comparison.outcomes[arm].values():
            scores, outliers = robust_pca(run.vectors)
            by_seed["confidence"].append(run.probabilities.max(axis=1).mean())
            by_seed["overlap_mds"].append(overlap(robust_mds(run.vectors), labels))
            by_seed["overlap_pca"].append(overlap(scores[~outliers], labels[~outliers]))
        found = {metric: np.mean(values) for metric, values in by_seed.items()}
        found |= tests.loc[tests["setup"] == setup, ["t_p", "kruskal_p"]].median().to_dict()
        for metric, value in found.items():
            if np.isfinite(value):
                cells.append({"setup": setup, "metric": metric, "estimate": round(float(value), 4)})
    return cells


def plain_run(model, args):
    """The run without users: by the paper's protocol, or by our defaults."""
    if model == "default":
        return Run("base")
    if model != "distilbert":
        return Run("base", MODELS[model], preset="paper", word_vectors=args.word_vectors)
    if args.quick and not args.plan:
        from _lib import invented

        return Run("base", invented.tiny_bert(), preset="paper")
    return Run("base", MODELS[model], preset="paper")


def on_papers_data(model, args, minutes, **limits):
    setups = SETUPS if args.data else ["base"]  # only a full crawl has users
    runs = [replace(plain_run(model, args), setup=setup) for setup in setups]
    name = f"audience_paper-{model}"
    return Study(name, load_papers_data, runs, minutes, {"models": model}, limits=limits, metrics=PER_CLASS)


def with_users(corpus, model, args, minutes, seeds=1, **limits):
    """Base and the setups with users. The CNN gets the controls too, as in the paper, and so does our default."""
    base = plain_run(model, args)
    real = [replace(base, setup=setup) for setup in USER_SETUPS[corpus]]
    runs = [base, *real]
    if model in ("cnn", "default"):
        runs += [replace(run, control=control) for run, control in product(real, ("shuffled", "recomposed"))]
        if corpus == "onstartups":  # only its posts have times, but few of its audiences are cut short
            runs.append(replace(base, setup="posts", post_selection="oldest"))
        else:
            runs += [replace(run, selection="latest") for run in real]
    if model == "default":
        runs += [Run("auto"), Run("auto", control="shuffled")]
    return Study(
        report.grid_study(corpus, model),
        load_with_users,
        runs,
        minutes,
        {"corpora": corpus, "models": model},
        seeds=seeds,
        limits=limits,
        against=AGAINST,
        more_cells=vector_cells,
    )


def with_every_label(corpus, minutes):
    users = AUDIENCES[corpus]
    runs = [Run("base"), Run(users), Run(users, control="shuffled")]
    if users == "graph":
        runs += [Run("unes"), Run("unes+text")]

    def load(study, args):
        return in_folds(load_corpus(study, args), args)

    return Study(f"audience_paper-audiences-{corpus}", load, runs, minutes, {"corpora": corpus}, against=AGAINST)


def parts(args):
    short = {"max_length": 128, "max_user_length": 48}
    one_epoch = {"num_train_epochs": 1, "bf16": True}
    protocol = [
        on_papers_data("cnn", args, 6, num_train_epochs=6),
        on_papers_data("han", args, 7, num_train_epochs=2),
        on_papers_data("distilbert", args, 16, **one_epoch, max_length=64, training_articles=8000),
    ]
    grid = [
        with_users("onstartups", "cnn", args, 32, num_train_epochs=20, **short),
        with_users("onstartups", "han", args, 20, num_train_epochs=15, **short),
        with_users("onstartups", "distilbert", args, 35, **one_epoch, max_length=48, max_user_length=24),
        with_users("gossipcop", "cnn", args, 20, num_train_epochs=10, **short),
        with_users("politifact", "cnn", args, 14, seeds=3, num_train_epochs=40, **short),
        with_users("pheme", "cnn", args, 8, num_train_epochs=10, **short),
        with_users("onstartups", "default", args, 6, seeds=3),
        with_users("gossipcop", "default", args, 8, seeds=3),
        with_users("politifact", "default", args, 3, seeds=3),
        with_users("pheme", "default", args, 3, seeds=3),
    ]
    on_onstartups = grid[:3]
    controlled = [study for study in grid if study.picked_by["models"] in ("cnn", "default")]
    together = Study("audience_paper-together", load_papers_data, [Run()], 1, seeds=3, metrics=PER_CLASS)
    apart = [
        Study(f"audience_paper-defaults-{source}", load_source, [Run()], 1, {"corpora": source}, metrics=PER_CLASS)
        for source in SOURCES
    ]
    audiences = [with_every_label("politifact", 2), with_every_label("gossipcop", 8), with_every_label("pheme", 2)]
    return {
        "table1": Part("the data sets' sizes", count=table1),
        "table2": Part("the paper's protocol on its data: the fake class", protocol, (report.table2,)),
        "table3": Part("the same runs: the real class", protocol, (report.table3,)),
        "together": Part("our default, one model for the three data sets", [together], (report.defaults,)),
        "defaults": Part("our default, a model for each data set, in five folds", apart, (report.defaults,)),
        "grid": Part("each model with and without users' text", grid, (report.grid,)),
        "figure3": Part("confidence", on_onstartups, (report.vectors,), figures=("confidence/",)),
        "figure4": Part("articles' vectors, by MDS", on_onstartups, (report.vectors,), figures=("mds/",)),
        "figure5": Part("articles' vectors, by PCA", on_onstartups, (report.vectors,), figures=("pca/",)),
        "figure6": Part("early against late users, and new against old posts", controlled, (report.selection,)),
        "figure7": Part("real audiences against shuffled and recomposed ones", controlled, (report.controls,)),
        "figure8": Part("articles on which the setups disagree, for the HAN", grid[1:2], report=True),
        "audiences": Part("the cosine losses and UNES with every label, in five folds", audiences, (report.audiences,)),
        "claims": Part("each claim's outcome", controlled, (report.claims,)),
    }


QUICK_SAMPLE = {
    ("table2", "audience_paper-cnn"),
    ("together", "audience_paper-together"),
    ("defaults", "audience_paper-defaults-recovery"),
    ("grid", "audience_paper-grid-onstartups-distilbert"),
    ("figure4", "audience_paper-grid-onstartups-han"),
    ("figure6", "audience_paper-grid-gossipcop-cnn"),
    ("audiences", "audience_paper-audiences-politifact"),
    ("claims", "audience_paper-grid-pheme-default"),
}


def main():
    options = parser(__doc__)
    options.add_argument("--models", nargs="+", choices=[*MODELS, "default"])
    options.add_argument("--corpora", nargs="+", choices=[*USER_SETUPS, "recovery"])
    options.add_argument("--data", nargs="+", help="your own crawls of FakeNewsNet and ReCOVery, with their users")
    options.add_argument("--word_vectors", help="the paper used 300-dimensional GloVe: NeuML/glove-6B")
    run_command(options, parts, QUICK_SAMPLE)


if __name__ == "__main__":
    main()
