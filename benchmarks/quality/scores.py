"""Do the figures that the package prints hold, on corpora whose every label is known?

labels   Many draws of labels measure one fixed classifier: bias, intervals, hand-picked labels and promises.
train    `train` and `predict` run on some of those draws, and are checked on new articles.
label    So does `label`, with the real audiences and with shuffled ones.
models   Sheets from `sample --models` compare two fixed classifiers.
"""

import logging
import re
import sys
from functools import cache, partial
from itertools import product
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

from audience_reg import Corpus, InputError, Run, label, predict, train
from audience_reg.data import synthetic_corpus
from audience_reg.data.ingest.samples import DRAW_COLUMNS
from audience_reg.study.sampling import draw_flagged, draw_round
from audience_reg.study.scoring.assessment import Assessment, Predictions
from audience_reg.study.scoring.significance import gains
from audience_reg.study.scoring.test_set import TestSet, prevalence
from audience_reg.study.scoring.thresholds import of_flags, promises
from audience_reg.study.scoring.weighting import Weighting, find_weighting
from audience_reg.study.terminal import quiet_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, kept, parser, record

QUICK = "--quick" in sys.argv
# For each corpus: the column and value of the class to find, its share, the column of the texts, and how many labels.
PROBLEMS = {
    "gossipcop": ("label", "fake", 0.05, "text", 150),
    "reddit-college": ("label", "CollegeRant", 0.07, "text", 150),
    "congress-bills": ("enacted", "enacted", 0.029, "title", 300),
}
RARE = ["reddit-college"] if QUICK else list(PROBLEMS)
NAMES = ["other", "sought"]  # which say nothing of the classes
ARTICLES = 200 if QUICK else 3000
FIRST_SEED = 7000  # no rule or setting was chosen on these draws
DRAWS = {"sample": 30, "random": 70, "even": 10, "most shared": 10}
TABLES = ("articles", "shares")
PRECISIONS = (0.2, 0.3, 0.5)
FIGURES = {
    "prevalence_sought": "Prevalence",
    "macro_f1": "Macro-F1",
    "average_precision": "Average precision",
    "precision_sought": "Precision",
    "recall_sought": "Recall",
}


def invented():
    corpus = synthetic_corpus(500, text_signal=0.5)
    return (corpus.table(one).to_pandas() for one in TABLES)


class World:
    """A team's articles with their true labels and their shares, and new articles that the team never sees."""

    def __init__(self, name):
        column, value, self.share, text, labels = PROBLEMS[name]
        self.labels = 60 if QUICK else labels
        table, shares = invented() if QUICK else (pd.read_parquet(data(name) / f"{one}.parquet") for one in TABLES)
        articles = table[["id"]].assign(
            text=table[text].str[:600], sought=table[column] == ("fake" if QUICK else value)
        )
        articles = articles.dropna().drop_duplicates("text").sample(frac=1, random_state=FIRST_SEED)
        due = round(self.share * ARTICLES)
        is_own = articles.groupby("sought").cumcount() < np.where(articles["sought"], due, ARTICLES - due)
        own = articles[is_own].sample(frac=1, random_state=FIRST_SEED, ignore_index=True)
        self.truth = own.pop("sought").to_numpy(int)
        self.articles = own.assign(label=np.take(NAMES, self.truth))
        self.shares = shares.loc[shares["article_id"].isin(own["id"]), ["article_id", "user_id"]]
        self.corpus = Corpus.from_tables(self.articles, self.shares)

        # The new articles have more than their share of the class, and are weighted to the team's mix.
        new = articles[~is_own].groupby("sought").head(1500)
        self.new_texts = new["text"].tolist()
        self.new_truth = new["sought"].to_numpy(int)
        self.new_weights = ([1 - self.share, self.share] / np.bincount(self.new_truth))[self.new_truth] * len(new)

        # The fixed classifier learns from the new articles, so it has seen none of the team's.
        terms = TfidfVectorizer(sublinear_tf=True, min_df=2)
        model = LogisticRegression(C=10).fit(terms.fit_transform(self.new_texts), self.new_truth, self.new_weights)
        self.scores = model.predict_proba(terms.transform(own["text"]))[:, 1]
        self.true_figures = figures(sample_of(self.truth), self.scores, top(self.scores))

    def pick(self, picking, seed):
        """The articles, with labels that were picked in this way."""
        rng = np.random.default_rng(seed)
        articles = self.articles
        if picking == "sample":
            draws = self.three_rounds(rng)
            articles = articles.join(draws)
            rows = draws["sample_round"].dropna().index
        else:
            shuffled = articles.sample(frac=1, random_state=seed)
            priority = {
                "random": pd.Series(0, shuffled.index),
                "even": shuffled.groupby("label").cumcount(),
                "most shared": -shuffled["id"].map(self.shares["article_id"].value_counts()),
            }
            rows = priority[picking].sort_values(kind="stable").index[: self.labels]
        return articles.assign(label=articles["label"][rows])

    def three_rounds(self, rng):
        """The columns that `sample` would record. The corpus stays the same, so its texts are read only once."""
        draws = pd.DataFrame(np.nan, self.articles.index, list(DRAW_COLUMNS))
        for number in (1, 2, 3):
            labels = np.where(draws["sample_round"] > 0, self.truth, -1)
            pool = np.flatnonzero(labels < 0)
            drawn, _ = draw_round(self.corpus, labels, pool, self.labels // 3, rng)
            draws.update(drawn.assign(sample_round=number))
            draws.loc[pool, ["sample_first", "sample_last"]] = 1, number
        return draws.dropna(axis=1, how="all")


world_of = cache(World)


def sample_of(labels, weighting=None):
    return TestSet(labels, NAMES, 0 * labels, np.arange(len(labels)), weighted_by=weighting)


def top(scores):
    return stats.rankdata(-scores, "ordinal") <= 0.05 * len(scores)


def outputs(scores, chosen):
    return np.c_[1 - scores, scores], np.c_[~chosen, chosen]


def figures(sample, scores, chosen):
    return Assessment(sample, Predictions(*outputs(scores, chosen)), None, "", None, []).figures


def checked(printed, truth):
    """For each figure, whether its interval holds the truth, and its width."""
    found = {}
    for name in FIGURES.keys() & printed:
        _, low, high = printed[name]
        found |= {name: low - 1e-9 <= truth[name][0] <= high + 1e-9, f"width of {name}": high - low}
    return found


def runs(measure, name, picking, draws):
    """A row for each draw of labels. The parts share their draws."""
    world = world_of(name)

    def run(seed):
        articles = kept(f"{name}-{picking}-{seed}", partial(world.pick, picking, seed))
        if articles["label"].nunique() < 2:  # every command refuses that
            return {"noticed": 1, "withheld": 1}
        return kept(f"{name}-{picking}-{seed}-{measure.__name__}", partial(measure, world, articles))

    return pd.DataFrame(map(run, FIRST_SEED + np.arange(1 if QUICK else draws)), dtype=float)


def count(flags):
    return f"{flags.sum():.0f} of {flags.count()}"


def percent(values, digits=0):
    return f"{100 * values.mean():.{digits}f}"


def of_fixed(world, articles):
    """What `score` would say of the fixed classifier, which flags its top 5%."""
    corpus = Corpus.from_tables(articles, world.shares)
    labels = corpus.labels()
    known = labels >= 0
    weighting = find_weighting(corpus, labels)
    found = {"noticed": "not a random sample" in weighting.note, "withheld": weighting.is_withheld}
    if weighting.is_withheld:
        return found
    sample = sample_of(labels[known], weighting.take(known))
    printed = figures(sample, world.scores[known], top(world.scores)[known])
    found |= checked(printed, world.true_figures) | {"estimate": printed["prevalence_sought"].estimate}
    cuts = promises(sample, world.scores[known], labels[known] == 1) if weighting.can_promise else []
    for wanted in PRECISIONS:
        if reaching := [cut for cut, least in cuts if least >= wanted]:
            found[f"broken {wanted}"] = world.truth[world.scores >= reaching[0]].mean() < wanted
    for number in (1, 2, 3) if "sample_round" in articles else ():
        so_far = (articles["sample_round"] <= number).to_numpy()
        sample = sample_of(labels[so_far], find_weighting(corpus, np.where(so_far, labels, -1)).take(so_far))
        found[f"after {number}"] = prevalence(sample, labels[so_far] == 1).estimate
        found[f"in {number}"] = labels[articles["sample_round"] == number].mean()
    return found


def labels_part():
    found = {}
    for name, picking in product(RARE, DRAWS):
        draws = 200 if (name, picking) == ("reddit-college", "sample") else DRAWS[picking]
        found[name, picking] = runs(of_fixed, name, picking, draws)

    own = found["reddit-college", "sample"]
    rows = [
        {
            "Round": number,
            "Rare in its sheet": percent(own[f"in {number}"]),
            "Mean estimate": percent(own[f"after {number}"], 2),
            "Standard error": f"{100 * own[f'after {number}'].sem():.2f}",
        }
        for number in (1, 2, 3)
    ]
    record("scores-rounds", rows, QUICK)

    intervals = []
    promised = []
    for name, picking in product(RARE, ["sample", "random"]):
        own = found[name, picking]
        row = {"Corpus": name, "Labels": picking}
        cells = {title: f"{percent(own[one])} ({percent(own[f'width of {one}'])})" for one, title in FIGURES.items()}
        intervals.append(row | {"Draws": len(own)} | cells)
        broken = own.reindex(columns=[f"broken {wanted}" for wanted in PRECISIONS])
        cells = [f"{percent(one.notna())} ({percent(one == 1)})" for _, one in broken.items()]
        promised.append(row | dict(zip(map(str, PRECISIONS), cells, strict=True)))
    record("scores-intervals", intervals, QUICK)
    record("scores-promises", promised, QUICK)

    rows = []
    for name in RARE:
        even = found[name, "even"].reindex(columns=["estimate", "prevalence_sought"])
        noticed = {picking.capitalize(): count(found[name, picking]["noticed"]) for picking in list(DRAWS)[1:]}
        estimate = {"Even: prevalence": percent(even["estimate"], 1), "Even: held": count(even["prevalence_sought"])}
        withheld = {"Most shared: withheld": count(found[name, "most shared"]["withheld"])}
        rows.append({"Corpus": name} | noticed | estimate | withheld)
    record("scores-picking", rows, QUICK)


def of_train(world, articles):
    """What `train` prints and `predict` promises, against the truth on the new articles."""
    run = Run("tfidf") if QUICK else Run(training={"disable_tqdm": True})
    truth = world.new_truth
    with TemporaryDirectory() as model:
        said = train(Corpus.from_tables(articles, world.shares), run, model)
        lines = pd.json_normalize(list(predict(model, world.new_texts)))
        scores = lines["scores.sought"].to_numpy()
        true = figures(sample_of(truth, Weighting(world.new_weights)), scores, (lines["label"] == "sought").to_numpy())
        printed = {name: [said[f"test_{name}{end}"] for end in ("", "_low", "_high")] for name in FIGURES}
        found = checked(printed, true) if said["test_macro_f1"] is not None else {}
        for wanted in PRECISIONS:
            try:
                flagged = [line["flagged"] for line in predict(model, world.new_texts, flag="sought", precision=wanted)]
            except InputError:
                continue
            found[f"kept {wanted}"] = world.new_weights[flagged] @ (truth[flagged] - wanted) >= 0
    return found | {"mean score": np.average(scores, weights=world.new_weights), "ece": true["ece"].estimate}


def train_part():
    rows = []
    for name in RARE:
        own = runs(of_train, name, "random" if QUICK else "sample", 8)
        rows.append(
            {
                "Corpus": name,
                "Prevalence": f"{100 * world_of(name).share:.1f}",
                "Mean score": percent(own["mean score"], 1),
                "Calibration error": percent(own["ece"], 1),
                "Intervals that held": count(own[list(FIGURES)].stack()),
                "Promises kept": count(own.filter(like="kept").stack()),
            }
        )
    record("scores-train", rows, QUICK)


def judged(articles, shares):
    """The messages of `label`, and each article's score."""
    package = logging.getLogger("audience_reg")
    messages = BufferingHandler(1000)
    package.addHandler(messages)
    with quiet_package(logging.INFO):
        scores = [line["scores"]["sought"] for line in label(Corpus.from_tables(articles, shares))]
    package.removeHandler(messages)
    return "\n".join(message.getMessage() for message in messages.buffer), scores


def of_label(world, articles):
    said, scores = judged(articles, world.shares)
    ids = articles["id"]
    rng = np.random.default_rng(articles["label"].dropna().index.to_numpy())
    others = dict(zip(ids, rng.permutation(ids), strict=True))
    shuffled, _ = judged(articles, world.shares.assign(article_id=world.shares["article_id"].map(others)))
    numbers = re.search(r"precision of sought is (\S+) \(95% interval (\S+) to (\S+)\) with shares, and (\S+)", said)
    printed, low, high, by_text = map(float, numbers.groups()) if numbers else [np.nan] * 4
    truth = average_precision_score(world.truth, scores)
    found = {"True": truth, "Printed": printed, "Printed without shares": by_text}
    return found | {
        "Held": numbers and low <= truth <= high,
        "Helps": "Shares help" in said,
        "Shuffled": "Shares help" in shuffled,
    }


def label_part():
    rows = []
    for name in RARE:
        own = runs(of_label, name, "sample", 20)
        rows.append({"Corpus": name} | dict(own.iloc[:, :3].apply(percent)) | dict(own.iloc[:, 3:].apply(count)))
    record("scores-label", rows, QUICK)


def one_sheet(world, scores, is_random, rng):
    """What `score --against` says of the top 5% of two classifiers, from 100 labels."""
    rows, weights = rng.permutation(ARTICLES)[:100], np.ones(100)
    if not is_random:
        sheet = draw_flagged(scores, np.zeros(ARTICLES, bool), 0.05, 100, rng)
        rows, weights = sheet.index.to_numpy(), 1 / sheet["sample_chance"].to_numpy()
    sample = sample_of(world.truth[rows], Weighting(weights))
    flags = np.stack([world.truth == 1, *map(top, scores)])
    ours, theirs = (world.truth[flagged].mean() for flagged in flags[1:])
    _, low, high = of_flags(sample, *flags[:2, rows])["precision"]
    gain = gains(sample, *map(outputs, scores[:, rows], flags[1:, rows]), flags[:, rows])["precision"]
    found = {"Held": low <= ours <= high, "Width": high - low, "Lead": ours - theirs}
    return found | {"First kept": gain.low > 0, "Second kept": gain.high < 0}


def models_part():
    rows = []
    for name, is_random in product(RARE, [False, True]):
        world = world_of(name)
        rng = np.random.default_rng(FIRST_SEED)
        odds = special.logit(world.scores)
        wanted = world.truth[top(odds)].mean() - 0.15
        sheets = []
        for _ in range(2 if QUICK else 100):
            rivals = odds + np.outer(np.geomspace(0.3, 10, 25), rng.normal(0, odds.std(), ARTICLES))
            rival = min(rivals, key=lambda rival: abs(world.truth[top(rival)].mean() - wanted))
            sheets.append(one_sheet(world, special.expit([odds, rival]), is_random, rng))
        row = {"Corpus": name, "Sheet": "random" if is_random else "sample"}
        rows.append(row | dict(pd.DataFrame(sheets).apply(percent)))
    record("scores-models", rows, QUICK)


def main():
    parts = {"labels": labels_part, "train": train_part, "label": label_part, "models": models_part}
    options = parser(__doc__)
    options.add_argument("part", nargs="?", choices=parts, help="by default, all")
    chosen = options.parse_args().part
    with quiet_package():
        for name in [chosen] if chosen else parts:
            parts[name]()


if __name__ == "__main__":
    main()
