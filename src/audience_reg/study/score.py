"""How good a saved classifier is on labels that it has not seen, and whether it is better than another."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.corpus import CorpusSource
from audience_reg.data.decision import Outputs, task_in
from audience_reg.data.ingest.label_columns import name_of
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled
from audience_reg.data.near_copies import near_copies
from audience_reg.data.probabilities import truth_table
from audience_reg.errors import InputError
from audience_reg.storage import write_text
from audience_reg.study.lines import column_to_flag, highest, log_odds
from audience_reg.study.predictor import Predictor, Unes, load_predictor
from audience_reg.study.rows import with_label
from audience_reg.study.scoring import thresholds
from audience_reg.study.scoring.assessment import FILE, Assessment, Predictions, Scores, findings_for
from audience_reg.study.scoring.metrics import MAIN_METRIC, in_prose
from audience_reg.study.scoring.significance import gains
from audience_reg.study.scoring.test_set import UNKNOWN, Interval, TestSet
from audience_reg.study.scoring.weighting import find_weighting
from audience_reg.study.seen import seen_by

KINDS = {SINGLE_LABEL: "one class", MULTI_LABEL: "several labels", REGRESSION: "a number"}


def score(
    model: str | os.PathLike[str],
    data: CorpusSource,
    *,
    against: str | os.PathLike[str] | None = None,
    flag: str | None = None,
    budget: float | None = None,
    save: bool = False,
    columns: dict[str, str] | None = None,
    batch_size: int | None = None,
) -> Scores:
    """Score any saved classifier on the labels of a corpus or a table, as `audience-reg score` does.

    Articles that a model is known to have seen, even without a label, are left out. The figures stand for all the
    others, labelled or not: labels from `sample` are weighted by their chances.

    Args:
        model: A folder that `train` or `save_model` wrote, or a Hub id.
        data: A `Corpus`, or anything that `Corpus.load` takes.
        against: Another classifier. It adds the paired `gain_<metric>` of `model` over it, and says which to keep.
        flag: A label to look for. It adds `test_precision` and `test_recall`, of what `predict` would flag.
        budget: The share of the articles to flag.
        save: Store the figures and thresholds in the model's folder and on its card, for `predict` with `precision`.
        columns: As in `Corpus.load`.

    Returns:
        The figures of `test_results.json`, each with its 95% interval as `_low` and `_high`. `summary` has the words.

    Example:
        >>> scores = score("new-model", "corpus", against="old-model", flag="fake", budget=0.05)
        >>> scores["gain_precision_low"], scores.summary
    """
    model = str(model)
    if save and not Path(model).is_dir():
        raise InputError(f"{model} is not a folder, so the figures cannot be saved there. Download the model first.")
    models = [model] if against is None else [model, str(against)]
    predictors = [load_predictor(one, batch_size) for one in models]
    corpus = Corpus.load(data, columns=columns)
    if flag is not None and corpus.task == REGRESSION:
        raise InputError(f"{corpus.name} has no classes, so what is flagged has no precision. Leave out --flag.")
    column = column_to_flag(model, predictors[0].names, corpus.task, flag, None, budget)

    seen = seen_by(models, corpus)
    unseen = np.flatnonzero(~seen.articles)
    tested = with_label(unseen, corpus.labels())
    draw = f"`audience-reg sample`, adding `--models {' '.join(models)}` and your --flag and --budget, if any"
    if not is_labelled(corpus.labels()).any():
        raise InputError(f"{corpus.name} has no labels to score on. Draw articles to label with `audience-reg sample`.")
    if not len(tested):
        raise InputError(
            f"{' or '.join(models)} has seen every labelled article of {corpus.name}, with its label or "
            f"without. Add newer articles, and label some with {draw}."
        )
    labels = _labels_for(predictors, models, corpus, tested)
    weighting = find_weighting(corpus, corpus.labels(), unseen).take(tested)
    sample = TestSet(labels, predictors[0].names, 0 * tested, near_copies(corpus)[tested], None, weighting)

    rows = unseen if budget else tested  # a budget is spent on all of them, as `predict` spends it
    places = np.searchsorted(rows, tested)
    said = []  # by each classifier, with a column for each class of the first
    flags = []
    for predictor in predictors:
        outputs = outputs_for(predictor, corpus, rows)
        is_class = _classes(predictor, corpus)[:, None] == _classes(predictors[0], corpus)
        chosen = outputs.chosen[places] @ is_class
        said.append((outputs.scores[places] @ is_class, chosen))
        if budget and is_class[:, column].any():
            flags.append(_within_budget(log_odds(outputs, is_class[:, column].argmax()), budget, places, sample))
        elif column is not None:
            flags.append(chosen[:, column])

    method = f"It was tested on {len(tested):,} labelled articles of {Path(corpus.name).name}."
    if len(unseen) < len(corpus.articles):
        method += f" The figures are for the {len(unseen):,} articles that are neither seen nor a copy of a seen one."
    findings = findings_for(corpus, sample, "given", reads_audience=isinstance(predictors[0], Unes))
    assessment = Assessment(sample, Predictions(*said[0]), _labels_trained(model), method, None, findings)
    unknown = {}
    if seen.calibrated[tested].any():
        unknown = {"ece": UNKNOWN, "brier": UNKNOWN}
        assessment.method += " They calibrated the model, so they cannot measure its calibration."
    assessment.figures |= unknown
    scores = assessment.scores()

    lines = [scores.summary]
    lines += [
        f"Caution: {one} has no full record of what it trained on, so these articles are taken as unseen. "
        "If it has seen them, its figures are too good."
        for one in seen.unrecorded
    ]
    if column is not None:
        lines.append(_add_flags(scores, sample.for_flagged(), flags[0], column, budget))
    if against is not None:
        ours, theirs = said
        found = gains(sample, ours, theirs, np.stack([sample.truth[:, column], *flags]) if flags else None) | unknown
        scores.add("gain", found, is_withheld=weighting.is_withheld)
        advice = f"Label more with {draw}. If the interval stays as wide, add newer articles."
        lines.append(_which_to_keep(found, sample, model, against, advice))
    if save:
        lines.append(_save(assessment, Path(model), corpus.name))
    scores.summary = "\n".join(lines)
    return scores


def _classes(predictor: Predictor, corpus: Corpus) -> np.ndarray:
    """Its outputs' names, as the corpus would spell them. Labels that are all numbers may be the outputs' numbers."""
    if corpus.task == REGRESSION:
        return np.array(corpus.label_names)
    names = list(map(name_of, predictor.names))
    are_numbers = all(map(str.isdecimal, corpus.label_names)) and not any(map(str.isdecimal, names))
    return np.arange(len(names)).astype(str) if are_numbers else np.array(names)


def _labels_for(
    predictors: Sequence[Predictor], models: Sequence[str], corpus: Corpus, tested: np.ndarray
) -> np.ndarray:
    """The `tested` articles' labels in the first classifier's terms. One that cannot give such labels is refused."""
    task = task_in(predictors[0].config)
    labels = corpus.labels()[tested]
    names = np.array(corpus.label_names)
    truth = truth_table(labels, len(names))
    used = names[truth.any(axis=0)]
    # A label that applies alone on every article of a file reads as a class.
    needed = MULTI_LABEL if (task, corpus.task) == (MULTI_LABEL, SINGLE_LABEL) else corpus.task
    for predictor, model in zip(predictors, models, strict=True):
        own_task = task_in(predictor.config)
        if own_task != needed or (own_task == REGRESSION and len(predictor.names) > 1):
            gives = "several numbers" if own_task == needed else KINDS[own_task]
            raise InputError(f"{model} gives an article {gives}, and {corpus.name} gives it {KINDS[needed]}.")
        unknown = np.setdiff1d(used, _classes(predictor, corpus))
        if len(unknown) and (predictor is predictors[0] or len(unknown) == len(used)):  # an older one may lack a class
            raise InputError(
                f'{corpus.name} has the label "{unknown[0]}", and {model} knows only {", ".join(predictor.names)}. '
                "Spell the labels as the model does, or name its classes in the `id2label` of its config."
            )

    if task == REGRESSION:
        return labels
    truth = truth @ (names[:, None] == _classes(predictors[0], corpus))
    return truth.argmax(axis=1) if task == SINGLE_LABEL else truth.astype(float)


def outputs_for(predictor: Predictor, corpus: Corpus, rows: np.ndarray) -> Outputs:
    """What `predict` says of these articles of a corpus."""
    if isinstance(predictor, Unes) and corpus.shares:
        return Outputs.of(predictor.logits_with_shares(corpus)[rows], predictor.config)
    return predictor.outputs(corpus.text_column(rows))


def _within_budget(odds: np.ndarray, budget: float, places: np.ndarray, sample: TestSet) -> np.ndarray:
    """Which of the sample's articles, at these `places` among all, have the highest odds."""
    if len(odds) == len(places) and not sample.weighting.is_equal:  # a sheet, without the articles that it stands for
        return thresholds.top_share(odds, budget, sample.weights)
    return highest(odds, budget)[places]


def _add_flags(scores: Scores, sample: TestSet, flagged: np.ndarray, column: int, budget: float | None) -> str:
    """Adds the precision and recall of what is flagged, and gives them in a sentence."""
    found = thresholds.of_flags(sample, sample.truth[:, column], flagged)
    if budget and not sample.weighting.is_equal:  # a sheet for another model may have missed what only this one flags
        covered = min(np.average(flagged, weights=sample.weights) / budget, 1)
        estimate, low, high = found["precision"]
        found["precision"] = Interval(estimate, min(low, estimate * covered), max(high, 1 - (1 - estimate) * covered))
    is_measured = flagged.any() and not sample.weighting.is_withheld
    scores.add("test", found, is_withheld=not is_measured)
    name = sample.label_names[column]
    what = f"the top {100 * budget:g}% for {name}" if budget else f"what it calls {name}"
    if not is_measured:
        return f"The labels say nothing of {what}. Label some of those with `audience-reg sample --models`."
    precision, recall = (found[metric].in_words(".0%") for metric in ("precision", "recall"))
    return f"In {what}, precision is {precision} and recall {recall}."


def _which_to_keep(found: dict[str, Interval], sample: TestSet, model: object, other: object, more: str) -> str:
    """By the paired gains of `model` over the `other`."""
    metric = "average_precision" if sample.rare.any() and "average_precision" in found else MAIN_METRIC[sample.task]
    name, gain = ("precision there", found["precision"]) if "precision" in found else (in_prose(metric), found[metric])
    said = f"Against {other}, the gain in {name} is {gain.in_words('+.3f')}."
    if sample.weighting.is_withheld:
        return f"These labels cannot compare the two. Keep the one in use. {more}"
    if gain.low > 0 or gain.high < 0:
        return f"{said}\nKeep {model if gain.low > 0 else other}: it is the better one on these labels."
    if gain.low == gain.high:
        return f"{said}\nKeep either: they say the same of every labelled article."
    return f"{said}\nKeep the one in use, since the labels cannot tell them apart. {more}"


def _labels_trained(model: str) -> int | None:
    """Only `train` records it."""
    earlier = Path(model, FILE)
    return json.loads(earlier.read_bytes()).get("train_labels") if earlier.is_file() else None


def _save(assessment: Assessment, folder: Path, data: str) -> str:
    from audience_reg.training.hub.model_card import card_with_results  # slow to import

    sample = assessment.sample
    if sample.weighting.is_withheld:
        raise InputError(f"There are no figures to save, so {folder} is unchanged. {sample.weighting.note}")
    card = card_with_results(folder, assessment.card_facts(), sample.label_names, data)
    assessment.write(folder)
    write_text(folder / "README.md", card)
    can_promise = (folder / thresholds.FILE).exists()
    then = "`predict --precision` can use it" if can_promise else "These labels can promise no precision"
    return f"The figures are in {folder / FILE} and on the card. {then}."
