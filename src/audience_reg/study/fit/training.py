"""Train one run of any setup, and predict its test articles."""

import logging
import os
import pkgutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from audience_reg.data import Corpus, Split, apply_control, make_splits, select_audiences, visible_labels
from audience_reg.errors import InputError
from audience_reg.storage import new_folder, require_unused
from audience_reg.study.fit import graphs
from audience_reg.study.fit.classifiers import check_model
from audience_reg.study.fit.metrics import score
from audience_reg.study.fit.outcome import Outcome, scores_on_test, write_scores
from audience_reg.study.fit.text import training_arguments
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.arguments import uses_audience

logger = logging.getLogger(__name__)


def run_labels(corpus: Corpus, split: Split, run: Run) -> np.ndarray:
    """The labels that this run may see."""
    count = {} if run.labels is None else {"count": run.labels}
    return visible_labels(corpus, split, run.label_fraction, run.seed, **count)


def check(corpus: Corpus, split: Split, run: Run) -> None:
    """Raise now what would otherwise stop this run, or let it train without the users that it names."""
    setup = get_setup(run.setup)
    if run.preset not in (None, "paper"):
        raise InputError(f"There is no preset {run.preset!r}; the only one is 'paper'.")
    if not len(split.test):
        raise InputError("The split has no labelled test articles.")
    labels = run_labels(corpus, split, run)
    known = np.unique(labels[split.train][labels[split.train] >= 0])
    if len(known) < 2:
        found = [corpus.label_names[label] for label in known]
        raise InputError(f"Training needs labels of two classes or more, and the training articles have {found}.")
    if "text" in setup.reads:
        texts = corpus.texts()
        if not any(texts[row].strip() for row in split.train):
            raise InputError(f"No training article has any text, which {run.setup} reads. Only unes needs none.")
    if setup.teacher and (labels[split.train] >= 0).all():
        logger.warning(
            "%s: every training article has a label, so the teacher has nothing to judge and adds nothing. "
            "Add unlabelled articles, or hide labels with label_fraction.",
            run.setup,
        )

    if setup.uses_audience and run.setup != "auto":
        text = setup.user_text
        options = {"selection": run.selection, "post_selection": run.post_selection}
        audiences = select_audiences(corpus, split.train, text=text, size=1, **options)
        if not len(audiences.indices):
            lack = "has a share" if text is None else f"has a user with text of the kind {text!r}"
            raise InputError(
                f"The setup {run.setup} needs audiences, and no training article of {corpus.name} {lack}. "
                "`audience-reg inspect` shows what the corpus holds; the setup base needs no users."
            )
        apply_control(audiences, run.control, run.seed)
    if setup.uses_graph and (setup.own_model or len(corpus.follows) or run.relation != "auto"):
        graphs.check_graph(corpus, split, run)
    if not setup.own_model:
        args, _ = training_arguments(split, run, labels, Path(tempfile.gettempdir()), scratch=True)
        if setup.cosine not in (None, "auto") and not uses_audience(args):
            raise InputError(f"Both audience weights are 0, so {run.setup} would train without users. Use base.")
        classes = np.arange(len(corpus.label_names))
        metrics = ["loss", *score(classes, np.eye(len(classes)), corpus.label_names)]
        if (args.metric_for_best_model or "loss").removeprefix("eval_") not in metrics:
            raise InputError(f"There is no metric {args.metric_for_best_model!r}. Choose from {', '.join(metrics)}.")
        check_model(run.essential())


def fit(corpus: Corpus, split: Split, run: Run, output_dir: str | os.PathLike[str] | None = None) -> Outcome:
    """With an `output_dir`, the classifier and `test_results.json` are saved there."""
    setup = get_setup(run.setup)
    if output_dir is not None and not setup.saves:
        raise InputError(f"{run.setup} is a baseline for `compare`, and saves no classifier.")
    labels = run_labels(corpus, split, run)
    way = pkgutil.resolve_name(f"{__package__}.{setup.fit}")
    if output_dir is None or not setup.own_model:  # a text model writes checkpoints as it goes
        return way(corpus, split, run, labels, output_dir and Path(output_dir))
    with new_folder(output_dir) as scratch:
        outcome = way(corpus, split, run, labels, scratch)
        write_scores(scores_on_test(corpus, split, outcome.probabilities), scratch)
    return outcome


def train(
    data: str | os.PathLike[str] | Corpus,
    run: Run | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    split: str = "auto",
    split_seed: int = 42,
    test_size: float = 0.1,
    validation_size: float = 0.1,
    columns: dict[str, str] | None = None,
) -> dict[str, float]:
    """What `audience-reg train` does. Returns the contents of `test_results.json`."""
    if output_dir is None:
        raise InputError('Say where the classifier goes: train(data, output_dir="model").')
    run = run or Run()
    setup = get_setup(run.setup)
    if not run.training.get("resume_from_checkpoint"):
        require_unused(output_dir)
    if setup.own_model and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(f"{run.setup} trains in one process. Run it without `accelerate launch`.")
    if setup.own_model and run.training.get("push_to_hub"):
        raise InputError(f"--push_to_hub is for text models, and {run.setup} is not one. See docs/hub.md.")
    corpus = data if isinstance(data, Corpus) else Corpus.load(data, columns=columns)
    sizes: dict[str, Any] = {"test_size": test_size, "validation_size": validation_size}
    splits = make_splits(corpus, split, seed=split_seed, keep_duplicates_together=run.preset != "paper", **sizes)
    if len(splits) > 1:
        raise InputError(f"The split {split!r} has {len(splits)} folds, and `train` trains one model. Use `compare`.")
    check(corpus, splits[0], run)
    return scores_on_test(corpus, splits[0], fit(corpus, splits[0], run, output_dir).probabilities)
