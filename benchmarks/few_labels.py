"""What the teacher gains: macro-F1 against the share of labels, with the same defaults on every corpus."""

from common import HERE, data, markdown, parser
from studies import cell, measure, notes, points, scratch, share, verdict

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


def gains():
    rows = [
        {
            "Corpus": corpus,
            "Labels": f"{fraction:.0%}",
            **{
                f"teacher − {other}": points(cell(study, "teacher", f"macro_f1 - {other}", label_fraction=fraction))
                for other in ("base", "self-training", "shuffled")
            },
        }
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


TABLES = {"few-labels-gains": gains, "few-labels-scores": scores}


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


def main():
    from audience_reg import Corpus
    from audience_reg.data import make_splits, synthetic_corpus
    from audience_reg.study.plan import plan_runs

    options = parser(__doc__)
    options.add_argument("--corpora", nargs="*", choices=CORPORA, default=list(CORPORA), help="none: only draw")
    options.add_argument("--fractions", nargs="+", type=float, choices=FRACTIONS, default=FRACTIONS)
    args = options.parse_args()
    settings = {"seeds": 1, "label_fraction": 0.25, "training": {"max_steps": 2}} if args.quick else {}
    runs = plan_runs("teacher", **{"seeds": 5, "label_fraction": args.fractions, **settings})
    for name in args.corpora[:1] if args.quick else args.corpora:
        corpus = synthetic_corpus(100) if args.quick else Corpus.load(data(CORPORA[name]))
        splits = make_splits(corpus, "stratified", **SPLIT)
        measure(STUDIES[name], corpus, runs, splits, metrics=["macro_f1"], quick=args.quick)
    draw((scratch() if args.quick else HERE.parent / "docs") / "few-labels.png")
    print(gains(), scores(), sep="\n\n")


if __name__ == "__main__":
    main()
