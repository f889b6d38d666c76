"""The audience paper's tables, on its own data sets and on PHEME.

table1          the data sets' sizes
table2, table3  the paper's protocol; both tables come from the same runs
defaults        our default settings, with the paper's split and with copies of a text kept on one side
pheme           the cosine losses against base, both controls, and the latest users
events          the same losses with each of PHEME's events held out
"""

import argparse
from itertools import product

from common import data, markdown, parser, record
from studies import NOT_MEASURED, PUBLISHED, add_limits, cell, limits, measure, notes, points, recorded, seeds, share

PAPER = PUBLISHED["audience"]
MODELS = {"cnn": "cnn", "han": "han", "distilbert": "distilbert/distilbert-base-uncased"}
NAMES = {"cnn": "CNN", "han": "HAN", "distilbert": "DistilBERT", "tfidf": "TF-IDF"}
SETUPS = ["base", "description", "posts", "description+posts"]
SOURCES = {"politifact": "PolitiFact", "gossipcop": "GossipCop", "recovery": "ReCOVery"}
SPLITS = {"plain": False, "copies together": True}
PER_CLASS = [f"{metric}_{label}" for label in ("fake", "real") for metric in PAPER["metrics"]]


def class_table(table, label):
    rows = []
    for model, setup, source in product(MODELS, SETUPS, SOURCES):
        found = [cell(f"paper-{model}", setup, f"{m}_{label}", source=source, split="plain") for m in PAPER["metrics"]]
        why = "not run: needs a GPU" if model == "distilbert" else NOT_MEASURED
        ours = [share(one) or "not run" for one in found]
        if not found[0]:
            ours[-1] = why if setup == "base" else "not run: needs users' text"
        row = {"Model": NAMES[model], "Setup": setup, "Source": SOURCES[source]}
        for name, theirs, own in zip(
            ["Precision", "Recall", "F1"], PAPER[table][model][setup][source], ours, strict=True
        ):
            row[f"{name}: paper / ours"] = f"{theirs:.3f} / {own}"
        rows.append(row)
    return f"{markdown(rows)}\n\n{notes(*(f'paper-{model}' for model in MODELS))}"


def defaults_table():
    best = {
        name: f"{max(cells[source][2] for setups in PAPER['table2'].values() for cells in setups.values()):.3f}"
        for source, name in SOURCES.items()
    }
    rows = [{"Model": "The paper's best, on its own crawl", "Settings": "paper", "Split": "plain", **best}]
    studies = [("defaults", "tfidf"), ("defaults", "cnn"), ("defaults", "han"), ("paper", "cnn"), ("paper", "han")]
    studies = [
        (kind, model) for kind, model in studies if (kind, model) != ("defaults", "han") or recorded("defaults-han")
    ]
    for split, (kind, model) in product(SPLITS, studies):
        study, setup = (f"{kind}-cnn", "tfidf") if model == "tfidf" else (f"{kind}-{model}", "base")
        found = {name: cell(study, setup, "f1_fake", source=source, split=split) for source, name in SOURCES.items()}
        ours = {name: share(one) or NOT_MEASURED for name, one in found.items()}
        rows.append({"Model": NAMES[model], "Settings": kind, "Split": split, **ours})
    return f"{markdown(rows)}\n\n{notes(*(f'{kind}-{model}' for kind, model in studies))}"


def pheme_table(prefix, models):
    rows = []
    for model in models:
        study = f"{prefix}-{model}"
        if not recorded(study):
            rows.append({"Model": NAMES[model], "Setup": "", "Macro-F1": NOT_MEASURED})
        for setup in ("tfidf", "base", "description", "comment"):
            if found := cell(study, setup, selection="earliest"):
                row = {"Model": NAMES[setup if setup == "tfidf" else model], "Setup": setup, "Macro-F1": share(found)}
                for other in ("base", "shuffled", "recomposed", "latest"):
                    if difference := cell(study, setup, f"macro_f1 - {other}", selection="earliest"):
                        row[f"− {other}"] = points(difference)
                rows.append(row)
    return f"{markdown(rows)}\n\n{notes(*(f'{prefix}-{model}' for model in models))}"


TABLES = {
    "audience-table2": lambda: class_table("table2", "fake"),
    "audience-table3": lambda: class_table("table3", "real"),
    "audience-defaults": defaults_table,
    "audience-pheme": lambda: pheme_table("pheme", MODELS),
    "audience-events": lambda: pheme_table("events", ["cnn"]),
}


def count(corpus, quick):
    ours = corpus.table("articles").to_pandas().value_counts(["source", "label"])
    rows = [
        {"Source": name}
        | {
            f"{label}: paper / ours": f"{n:,} / {ours.get((source, label), 0):,}"
            for label, n in PAPER["table1"][source].items()
        }
        for source, name in SOURCES.items()
    ]
    record("audience-table1", rows, quick)


def on_news(corpus, model, args):
    """With users' timelines in the data, the paper's protocol runs all four setups."""
    from audience_reg.data import make_splits
    from audience_reg.study.setups import Run

    paper = args.table != "defaults"
    setups = (SETUPS if len(corpus.posts) else ["base"]) if paper else ["base", "tfidf"][: 1 + (model == "cnn")]
    settings = {"preset": "paper" if paper else None, **limits(args)}
    settings["word_vectors"] = None if model == "distilbert" else args.word_vectors
    runs = [Run(setup, MODELS[model], seed=seed, **settings) for seed in seeds(args) for setup in setups]
    splits = {name: make_splits(corpus, "stratified", keep_duplicates_together=SPLITS[name]) for name in args.splits}
    measure(f"{'paper' if paper else 'defaults'}-{model}", corpus, runs, splits, metrics=PER_CLASS, quick=args.quick)


def on_pheme(corpus, model, args):
    from audience_reg.study.setups import Run

    arms = [("base", {}), *[("tfidf", {})] * (model == "cnn")]
    for setup in ["description"] if model == "distilbert" else ["description", "comment"]:
        arms.append((setup, {}))
        if model != "distilbert":
            arms.append((setup, {"control": "shuffled"}))
        if model != "distilbert" and args.table == "pheme":
            arms += [(setup, {"control": "recomposed"}), (setup, {"selection": "latest"})]
    runs = [
        Run(setup, MODELS[model], seed=seed, **more, **limits(args)) for seed in seeds(args) for setup, more in arms
    ]
    split = "stratified" if args.table == "pheme" else "group-kfold"
    against = [{"selection": "latest"}] if args.table == "pheme" else []
    measure(f"{args.table}-{model}", corpus, runs, split, metrics=["macro_f1"], quick=args.quick, against=against)


def main():
    import invented

    from audience_reg import Corpus
    from audience_reg.data import join_corpora, synthetic_corpus

    options = parser(__doc__)
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    tables = ["table1", "table2", "table3", "defaults", "pheme", "events"]
    options.add_argument("table", nargs="?", choices=tables, help="may be left out with --quick, which then runs all")
    options.add_argument("--models", nargs="+", choices=MODELS, default=["cnn", "han"])
    options.add_argument("--data", nargs="+", help="your own crawls of FakeNewsNet and ReCOVery")
    options.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    options.add_argument("--word_vectors", help="the paper used 300-dimensional GloVe: NeuML/glove-6B")
    add_limits(options, seeds=3)
    args = options.parse_args()
    if not args.table and not args.quick:
        options.error("name a table")
    if args.quick:
        MODELS["distilbert"], args.splits = invented.tiny_bert(), ["plain"]

    for table in [args.table] if args.table else [name for name in tables if name != "table3"]:
        args.table = table
        if args.table in ("pheme", "events"):
            corpus = synthetic_corpus(60) if args.quick else Corpus.load(data("pheme-rnr.tar.xz"))
        else:
            shared = ("fakenewsnet-articles.tar.xz", "recovery.tar.xz")
            paths = [*invented.crawl(), *(args.data or [])] if args.quick else args.data or map(data, shared)
            corpus = join_corpora([Corpus.load(path) for path in paths])
        if args.table == "table1":
            count(corpus, args.quick)
            continue
        if args.quick:
            args.models = list(MODELS) if args.table in ("table2", "table3") else ["cnn"]
        for model in ["cnn"] if args.table == "events" else args.models:
            (on_pheme if args.table in ("pheme", "events") else on_news)(corpus, model, args)
        print(TABLES[f"audience-{args.table}"]())


if __name__ == "__main__":
    main()
