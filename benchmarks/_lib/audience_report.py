"""The tables of the audience paper, from the results of papers/audience_paper.py."""

from itertools import product

from _lib.studies import NOT_MEASURED, PUBLISHED, cell, claimed_gain, claimed_tie, noted_table, points, recorded, share

PAPER = PUBLISHED["audience"]
MODELS = {"cnn": "CNN", "han": "HAN", "distilbert": "DistilBERT"}
WITH_DEFAULT = MODELS | {"default": "Our default"}
SETUPS = ["base", "description", "posts", "description+posts"]
SOURCES = {"politifact": "PolitiFact", "gossipcop": "GossipCop", "recovery": "ReCOVery"}
# The setups that each corpus has users' text for. The posts of gossipcop and politifact are stand-ins.
USER_SETUPS = {"onstartups": SETUPS[1:], "gossipcop": ["posts"], "politifact": ["posts"], "pheme": ["description"]}
# What stands for a user in the cosine losses where no timeline is made up. Only PHEME's users have text.
AUDIENCES = {"politifact": "graph", "gossipcop": "graph", "pheme": "description"}


def grid_study(corpus, model):
    return f"audience_paper-grid-{corpus}-{model}"


def class_table(published, label):
    rows = []
    for model, setup, source in product(MODELS, SETUPS, SOURCES):
        study = f"audience_paper-{model}"
        ours = [cell(study, setup, f"{metric}_{label}", source=source, split="plain") for metric in PAPER["metrics"]]
        if not ours[0]:
            continue
        paper = {name: by_source[source] for name, by_source in PAPER[published][model].items()}
        row = {"Model": MODELS[model], "Setup": setup, "Source": SOURCES[source]}
        for heading, theirs, own in zip(["Precision", "Recall", "F1"], paper[setup], ours, strict=True):
            row[f"{heading}: paper / ours"] = f"{theirs:.3f} / {share(own)}"
        row["Paper's best F1 with users"] = f"{max(paper[name][2] for name in SETUPS[1:]):.3f}"
        rows.append(row)
    return noted_table(rows, [f"audience_paper-{model}" for model in MODELS])


def table2():
    return class_table("table2", "fake")


def table3():
    return class_table("table3", "real")


def defaults():
    best = {"Model": "The paper's best of 12"}
    together = {"Model": "`ngrams`, one for all three, by the paper's split"}
    apart = {"Model": "`ngrams`, one for each data set, in folds"}
    for source, name in SOURCES.items():
        published = [scores[source][2] for setups in PAPER["table2"].values() for scores in setups.values()]
        best[name] = f"{max(published):.3f}"
        together[name] = share(cell("audience_paper-together", "auto", "f1_fake", source=source)) or NOT_MEASURED
        apart[name] = share(cell(f"audience_paper-defaults-{source}", "auto", "f1_fake")) or NOT_MEASURED
    studies = ["audience_paper-together", *(f"audience_paper-defaults-{source}" for source in SOURCES)]
    return noted_table([best, together, apart], studies)


def audiences():
    rows = []
    for corpus, users in AUDIENCES.items():
        study = f"audience_paper-audiences-{corpus}"
        for setup in ("base", users, "unes", "unes+text"):
            if cell(study, setup):
                row = {"Corpus": corpus, "Setup": f"`{setup}`", "Macro-F1": share(cell(study, setup))}
                rows.append(row | gains(study, setup, ["base", "shuffled"]))
    return noted_table(rows, [f"audience_paper-audiences-{corpus}" for corpus in AUDIENCES])


def gains(study, setup, others):
    return {f"− {other}": points(cell(study, setup, f"macro_f1 - {other}")) for other in others}


def grid_table(columns):
    """A row for each corpus, model and setup of which `columns(study, setup)` finds something."""
    rows = []
    studies = []
    for corpus, model, setup in product(USER_SETUPS, WITH_DEFAULT, [*SETUPS, "auto"]):
        study = grid_study(corpus, model)
        found = columns(study, setup) if cell(study, setup) else {}
        if any(found.values()):
            rows.append({"Corpus": corpus, "Model": WITH_DEFAULT[model], "Setup": f"`{setup}`"} | found)
            studies.append(study)
    return noted_table(rows, studies)


def grid():
    return grid_table(lambda study, setup: {"Macro-F1": share(cell(study, setup))} | gains(study, setup, ["base"]))


def selection():
    return grid_table(lambda study, setup: gains(study, setup, ["latest users", "oldest posts"]))


def controls():
    return grid_table(lambda study, setup: gains(study, setup, ["shuffled", "recomposed"]))


def vectors():
    headings = {
        "confidence": "Mean confidence",
        "t_p": "t-test against base, p",
        "kruskal_p": "Kruskal–Wallis, p",
        "overlap_mds": "Overlap, MDS",
        "overlap_pca": "Overlap, PCA",
    }

    def columns(study, setup):
        found = {heading: cell(study, setup, metric) for metric, heading in headings.items()}
        return {heading: f"{one['estimate']:.3f}" if one else "" for heading, one in found.items()}

    return grid_table(columns)


def moved(study, setup, metric, direction):
    """The outcome of a claim that the losses raise (+1) or lower (−1) a figure that has no interval."""
    before = cell(study, "base", metric)
    after = cell(study, setup, metric)
    if not before or not after:
        return NOT_MEASURED
    way = "As claimed" if direction * round(after["estimate"] - before["estimate"], 3) > 0 else "Not as claimed"
    return f"{way}: {before['estimate']:.3f} to {after['estimate']:.3f}"


def claims():
    """The paper's method is its CNN, on which it ran its controls. Gains are in points of macro-F1."""

    def gain(other):
        return lambda study, setup: claimed_gain(cell(study, setup, f"macro_f1 - {other}"))

    def tie(other):
        return lambda study, setup: claimed_tie(cell(study, setup, f"macro_f1 - {other}"))

    # Each claim's outcome, its corpora, the paper's setup and ours. None is the corpus's fullest setup.
    everywhere = list(USER_SETUPS)
    listed = {
        "The cosine losses improve a classifier": (gain("base"), everywhere, None, "auto"),
        "Users' timelines help": (gain("base"), ["onstartups"], "posts", "posts"),
        "Shuffled audiences do as well as real ones": (tie("shuffled"), everywhere, None, "auto"),
        "The latest sharers do as well as the earliest": (tie("latest users"), everywhere[1:], None, None),
        "The classes' vectors overlap less": (lambda *run: moved(*run, "overlap_mds", -1), everywhere, None, "auto"),
        "Confidence rises": (lambda *run: moved(*run, "confidence", +1), everywhere, None, "auto"),
    }
    rows = []
    for claim, (outcome, corpora, theirs, ours) in listed.items():
        for corpus in corpora:
            fullest = USER_SETUPS[corpus][-1]
            rows.append(
                {
                    "Claim": claim,
                    "Corpus": corpus,
                    "The paper's method": outcome(grid_study(corpus, "cnn"), theirs or fullest),
                    "Our default": outcome(grid_study(corpus, "default"), ours or fullest),
                }
            )
    studies = [grid_study(corpus, model) for corpus, model in product(USER_SETUPS, ("cnn", "default"))]
    return noted_table(rows, studies) if any(map(recorded, studies)) else ""


TABLES = {
    "audience-claims": claims,
    "audience-table2": table2,
    "audience-table3": table3,
    "audience-defaults": defaults,
    "audience-audiences": audiences,
    "audience-grid": grid,
    "audience-vectors": vectors,
    "audience-selection": selection,
    "audience-controls": controls,
}
