"""What the teacher gains, with the same defaults on every corpus.

curve         the CNN on one split, with 2 to 100% of the labels
folds         the CNN in five-fold cross-validation, with 10%
minilm        MiniLM on the curve's split, with 10%
"""

from common import HERE, data, markdown, parser
from studies import add_limits, cell, limits, measure, notes, points, recorded, scratch, seeds, share, verdict

CORPORA = {"twitter15": "twitter15", "fakenewsnet-2017": "fakenewsnet-2017.tar.xz", "pheme-rnr": "pheme-rnr.tar.xz"}
FRACTIONS = [0.02, 0.05, 0.1, 0.25, 1.0]
SPLIT = {"seed": 42, "test_size": 0.25, "validation_size": 0.05}  # no setting was chosen on these test articles
ARMS = {
    "base": ("base", "none"),
    "tfidf": ("tfidf", "none"),
    "self-training": ("self-training", "none"),
    "teacher, shuffled": ("teacher", "shuffled"),
    "teacher": ("teacher", "none"),
}
STUDIES = {corpus: f"few-labels-{corpus}" for corpus in CORPORA}
PARTS = {part: {"Articles": part} for part in ("all", "untouched")}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def differences(study, **where):
    return {
        f"teacher − {other}": points(cell(study, "teacher", f"macro_f1 - {other}", **where))
        for other in ("base", "self-training", "shuffled")
    }


def gains():
    rows = [
        {"Corpus": corpus, "Labels": f"{fraction:.0%}", **differences(study, label_fraction=fraction)}
        for corpus, study in STUDIES.items()
        for fraction in FRACTIONS
        if verdict(study, "teacher", label_fraction=fraction)
    ]
    return f"{markdown(rows)}\n\n{notes(*STUDIES.values())}"


def scores():
    rows = [
        {
            "Corpus": corpus,
            "Labels": f"{fraction:.0%}",
            **{
                name: share(cell(study, setup, control=control, label_fraction=fraction))
                for name, (setup, control) in ARMS.items()
            },
        }
        for corpus, study in STUDIES.items()
        for fraction in FRACTIONS
        if cell(study, "base", label_fraction=fraction)
    ]
    return markdown(rows)


def at_a_tenth(kind, sources):
    """`sources` maps each part of the test articles to the columns that name it."""
    studies = {corpus: f"{study}-{kind}" for corpus, study in STUDIES.items()}
    rows = [
        {"Corpus": corpus, **columns}
        | {setup: share(cell(study, setup, source=source)) for setup in ("base", "teacher")}
        | differences(study, source=source)
        for corpus, study in studies.items()
        for source, columns in sources.items()
        if recorded(study)
    ]
    return f"{markdown(rows)}\n\n{notes(*studies.values())}"


TABLES = {
    "few-labels-gains": gains,
    "few-labels-scores": scores,
    "few-labels-folds": lambda: at_a_tenth("folds", PARTS),
    "few-labels-minilm": lambda: at_a_tenth("minilm", {"all": {}}),
}


def draw(path):
    from matplotlib.figure import Figure

    styles = [
        ("#000000", "s", "-"),
        ("#999999", "x", ":"),
        ("#E69F00", "^", "-"),
        ("#56B4E9", "o", "--"),
        ("#0072B2", "o", "-"),
    ]
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    for axes, (corpus, study) in zip(figure.subplots(1, len(STUDIES)), STUDIES.items(), strict=True):
        for (name, (setup, control)), (colour, marker, line) in zip(ARMS.items(), styles, strict=True):
            found = {100 * f: one for f in FRACTIONS if (one := cell(study, setup, control=control, label_fraction=f))}
            mean, low, high = ([100 * one[key] for one in found.values()] for key in ("estimate", "low", "high"))
            axes.plot(list(found), mean, color=colour, marker=marker, linestyle=line, markersize=5, label=name)
            if name == "teacher":
                axes.fill_between(list(found), low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set(title=corpus, xscale="log", xlabel="Training labels kept (%)")
        axes.set_xticks([100 * f for f in FRACTIONS], [f"{100 * f:g}" for f in FRACTIONS])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    figure.axes[0].set_ylabel("Test macro-F1")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=130)


def mark_untouched(corpus, test):
    """The corpus with `source` telling the curve's test articles from those on which defaults were chosen."""
    from audience_reg import Corpus

    articles = corpus.table("articles").to_pandas().assign(source="tuning")
    articles.loc[test, "source"] = "untouched"
    others = {name: corpus.table(name) for name in ("shares", "users", "posts") if len(corpus.table(name))}
    return Corpus.from_tables(articles, **others, name=corpus.name)


def run_study(kind, name, args):
    from audience_reg import Corpus
    from audience_reg.data import make_splits, synthetic_corpus
    from audience_reg.study.compare.plan import plan_runs

    corpus = synthetic_corpus(100) if args.quick else Corpus.load(data(CORPORA[name]))
    splits = make_splits(corpus, "stratified", **SPLIT)
    if kind.endswith("folds"):
        corpus = mark_untouched(corpus, splits[0].test)
        splits = make_splits(corpus, "kfold", folds=2 if args.quick else 5, **SPLIT)
    fractions = args.fractions if kind == "curve" and not args.quick else 0.1
    model = MINILM if kind.startswith("minilm") and not args.quick else "cnn"
    runs = plan_runs("teacher", seeds=seeds(args), label_fraction=fractions, model=model, **limits(args))
    study = STUDIES[name] if kind == "curve" else f"{STUDIES[name]}-{kind}"
    measure(study, corpus, runs, splits, metrics=["macro_f1"], quick=args.quick)


def main():
    options = parser(__doc__)
    options.add_argument("--study", choices=["curve", "folds", "minilm"], default="curve")
    options.add_argument("--corpora", nargs="*", choices=CORPORA, default=list(CORPORA), help="none: only draw")
    options.add_argument("--fractions", nargs="+", type=float, choices=FRACTIONS, default=FRACTIONS)
    add_limits(options, seeds=5)
    args = options.parse_args()
    for kind in ["curve", "folds"] if args.quick else [args.study]:
        for name in args.corpora[:1] if args.quick else args.corpora:
            run_study(kind, name, args)
    draw((scratch() if args.quick else HERE.parent / "docs") / "few-labels.png")
    print(*(table() for table in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
