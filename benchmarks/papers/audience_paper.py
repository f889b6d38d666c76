"""The audience paper's tables and claims.

Its own data comes without users, so the setups with users run on corpora that have them. `--data` takes a full crawl.
"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from scipy.stats import ttest_ind

from audience_reg import Corpus, Run, make_splits
from audience_reg.data import join_corpora, synthetic_corpus
from audience_reg.study.report.maps import overlap, robust_mds, robust_pca
from audience_reg.study.results import mapped_positions
from audience_reg.study.scoring.significance import intervals
from audience_reg.study.scoring.test_set import TestSet

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib import held_out, invented
from _lib.common import data, has_bf16, own_data, parser, record
from _lib.paper_runs import PUBLISHED, gain, outputs, score, shortened, with_interval
from _lib.timelines import with_timelines, without_held_out_posts

PAPER = PUBLISHED["audience"]
MODELS = {"cnn": "CNN", "han": "HAN", "distilbert": "DistilBERT", "ngrams": "`ngrams`"}
SOURCES = {"politifact": "PolitiFact", "gossipcop": "GossipCop", "recovery": "ReCOVery"}
WITH_USERS = ["description", "posts", "description+posts"]
USER_SETUPS = {"onstartups": WITH_USERS, "gossipcop": ["posts"], "pheme": ["description"]}

# How runs are shortened for a CPU: on the paper's data, and on the corpora with users.
ONE_EPOCH = {"num_train_epochs": 1, "bf16": has_bf16()}
SHORT = {"max_length": 128, "max_user_length": 48}
DISTILBERT_ARTICLES = 8000
TABLE2 = {"cnn": {"num_train_epochs": 6}, "han": {"num_train_epochs": 2}, "distilbert": ONE_EPOCH | {"max_length": 64}}
GRID = {
    ("onstartups", "cnn"): SHORT | {"num_train_epochs": 20},
    ("onstartups", "han"): SHORT | {"num_train_epochs": 15},
    ("onstartups", "distilbert"): ONE_EPOCH | {"max_length": 48, "max_user_length": 24},
    ("gossipcop", "cnn"): SHORT | {"num_train_epochs": 10},
    ("pheme", "cnn"): SHORT | {"num_train_epochs": 10},
}


def papers_data(args):
    if args.quick:
        paths = [*invented.crawl(), *args.data]
    else:
        paths = map(own_data, args.data) if args.data else map(data, ["fakenewsnet-articles", "recovery"])
    return join_corpora([Corpus.load(path) for path in paths])


def papers_split(corpus):
    """80, 10 and 10%, with copies of a text on both sides. Version 1 draws the rows of the recorded runs."""
    return make_splits(corpus, "stratified", keep_duplicates_together=False, version=1)[0]


def papers_run(model, limits, args):
    """The run without users, by the paper's protocol."""
    if model == "distilbert":
        run = Run("base", "distilbert/distilbert-base-uncased", preset="paper")
    else:
        run = Run("base", model, preset="paper", word_vectors=args.word_vectors)
    return shortened(run, args.quick, **limits)


def table1(args):
    ours = papers_data(args).table("articles").to_pandas().value_counts(["source", "label"])
    for source, name in SOURCES.items():
        sizes = PAPER["table1"][source].items()
        yield {"Paper / ours": name} | {label: f"{size:,} / {ours[source, label]:,}" for label, size in sizes}


def table2(model, args):
    """Tables 2 and 3. Only a full crawl has users, and on it nothing is shortened."""
    corpus = papers_data(args)
    split = papers_split(corpus)
    if model == "distilbert" and not args.data:
        rng = np.random.default_rng(42)
        train = rng.permutation(split.train)[:DISTILBERT_ARTICLES]
        validation = rng.permutation(split.validation)[: DISTILBERT_ARTICLES // 8]
        split = replace(split, train=np.sort(train), validation=np.sort(validation))
    if model == "ngrams":
        runs = [Run("base")]
    elif args.data:
        runs = [replace(papers_run(model, {}, args), setup=setup) for setup in ["base", *WITH_USERS]]
    else:
        runs = [papers_run(model, TABLE2[model], args)]
    sample = TestSet.of(corpus, [split])
    sources = corpus.table("articles")["source"].take(split.test).to_numpy()
    for run, source in product(runs, SOURCES):
        own = sources == source
        scores = intervals(sample.take(own), outputs(corpus, split, run)[0][own])
        yield table2_row(model, run.setup, source, scores)


def table2_row(model, setup, source, scores):
    row = {"Model": MODELS[model] + f", {setup}" * (setup != "base"), "Source": SOURCES[source]}
    for label, table in {"fake": PAPER["table2"], "real": PAPER["table3"]}.items():
        if model in table:
            row[f"Paper, {label}"] = "{:.3f}, {:.3f}, {:.3f}".format(*table[model][setup][source])
        precision, recall, f1 = (scores[f"{metric}_{label}"] for metric in ("precision", "recall", "f1"))
        row[f"Ours, {label}"] = f"{precision.estimate:.3f}, {recall.estimate:.3f}, {with_interval(f1)}"
        if model in table:
            row[f"Paper with users, {label}"] = f"{max(table[model][one][source][2] for one in WITH_USERS):.3f}"
    return row


def with_users(name, args):
    """The labelled articles, as the paper has no others, with timelines that hold nothing of a held-out article."""
    corpus = synthetic_corpus(120) if args.quick else held_out.load(name)
    articles = corpus.table("articles").to_pandas().dropna(subset="label")
    shares = corpus.table("shares").to_pandas()
    shares = shares[shares["article_id"].isin(articles["id"])]
    corpus = Corpus.from_tables(articles, shares, corpus.users, corpus.posts, name=corpus.name)
    split = papers_split(corpus)
    if name == "onstartups":
        corpus = without_held_out_posts(corpus, split)
    elif name == "gossipcop":
        corpus = with_timelines(corpus, split)
    return corpus, split


def rivals(name, run):
    """What a run with users is held against. Only the CNN gets the controls, as in the paper."""
    found = {"base": replace(run, setup="base")}
    if run.model == "cnn":
        found |= {control: replace(run, control=control) for control in ("shuffled", "recomposed")}
        if name != "onstartups":  # few of its audiences are cut short, but only its posts have times
            found["latest users"] = replace(run, selection="latest")
        elif run.setup == "posts":
            found["oldest posts"] = replace(run, post_selection="oldest")
    return found


def grid(name, model, args):
    """The figures behind figures 3 to 7."""
    corpus, split = with_users(name, args)
    sample = TestSet.of(corpus, [split])
    base = papers_run(model, GRID[name, model], args)
    mapped = mapped_positions(len(split.test))
    labels = sample.labels[mapped]
    for setup in ["base", *USER_SETUPS[name]]:
        run = replace(base, setup=setup)
        probabilities, vectors = outputs(corpus, split, run)
        confidences = probabilities.max(axis=1)
        components, outliers = robust_pca(vectors[mapped])
        overlaps = overlap(robust_mds(vectors[mapped]), labels), overlap(components[~outliers], labels[~outliers])
        row = {
            "Run": f"{name}, {MODELS[model]}" if run == base else f"with {setup}",
            "Macro-F1": score(sample, probabilities, "macro_f1"),
            "Confidence (p)": f"{confidences.mean():.3f}",
            "Overlap": "{:.2f}, {:.2f}".format(*overlaps),
        }
        if run != base:
            row["Confidence (p)"] += f" ({ttest_ind(confidences, outputs(corpus, split, base)[0].max(axis=1))[1]:.2f})"
            for heading, rival in rivals(name, run).items():
                row[f"− {heading}"] = gain(sample, probabilities, outputs(corpus, split, rival)[0], "macro_f1")
        yield row


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help="some of table1, table2 and grid; by default all")
    options.add_argument("--models", nargs="+", choices=MODELS)
    options.add_argument("--corpora", nargs="+", choices=USER_SETUPS)
    options.add_argument("--data", nargs="+", default=[], help="crawls of FakeNewsNet and ReCOVery, with their users")
    options.add_argument("--word_vectors", help="with --data. The paper used 300-dimensional GloVe: NeuML/glove-6B")
    args = options.parse_args()
    if args.word_vectors and not args.data:
        options.error("--word_vectors goes with --data")
    parts = args.parts or ["table1", "table2", "grid"]
    models = args.models or (["cnn"] if args.quick else MODELS)
    corpora = args.corpora or (["gossipcop"] if args.quick else USER_SETUPS)
    if "table1" in parts:
        record("audience_paper-table1", list(table1(args)), args.quick)
    for model in models if "table2" in parts else []:
        record(f"audience_paper-{model}", list(table2(model, args)), args.quick)
    for name, model in product(corpora, models) if "grid" in parts else []:
        if (name, model) in GRID:
            record(f"audience_paper-grid-{name}-{model}", list(grid(name, model, args)), args.quick)


if __name__ == "__main__":
    main()
