"""Find what would stop a run before anything is trained or written."""

import logging
from collections.abc import Callable

import numpy as np

from audience_reg.data import Corpus, Split, apply_control, select_audiences
from audience_reg.data.labels import SINGLE_LABEL, Task, can_learn, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.models.loading import load_config
from audience_reg.models.recipes import is_built_anew
from audience_reg.study.fit import graphs
from audience_reg.study.fit.evaluation_plan import run_labels
from audience_reg.study.fit.settings import training_arguments
from audience_reg.study.scoring.metrics import score
from audience_reg.study.setups import GRAPH_METHODS, RELATIONS, Run, require_choice
from audience_reg.training.arguments import wants_cosine_losses
from audience_reg.training.teacher.inputs import require_few_classes

logger = logging.getLogger(__name__)


def check(corpus: Corpus, split: Split, run: Run, warn: Callable[..., None] = logger.warning) -> None:
    """Raise now what would otherwise stop this run, or let it train without the users that it names."""
    setup = run.traits
    if run.preset is not None:
        require_choice("preset", run.preset, ["paper"])
    require_choice("graph_method", run.graph_method, GRAPH_METHODS)
    require_choice("relation", run.relation, RELATIONS)
    labels = run_labels(corpus, split, run)
    _check_labels(labels[split.train], corpus.label_names)
    texts = corpus.text_column()
    if "text" in setup.reads and not any(str(texts[row]).strip() for row in split.train):
        raise InputError(f"No training article has any text, which {run.setup} reads. Only unes needs none.")
    if setup.teacher and not is_labelled(labels)[split.train].all():
        require_few_classes(len(corpus.label_names))
    elif setup.teacher and run.setup != "auto":
        warn(
            "%s: every training article has a label, so the teacher has nothing to judge and adds nothing. "
            "Add unlabelled articles, or hide labels with --labels.",
            run.setup,
        )
    if setup.uses_audience and run.setup != "auto":
        _check_audiences(corpus, split, run)
    if setup.uses_graph and (setup.own_model or corpus.follows or run.relation != "auto"):
        graphs.check_graph(corpus, split, run)
    if not setup.own_model:
        _check_text_model(corpus, split, run, labels)


def check_tuning(corpus: Corpus, run: Run) -> None:
    """The same, for a corpus without labels."""
    lack = f'{corpus.name} has no labels. Give some articles a "label"'
    if not corpus.shares:
        raise InputError(f"{lack}, with two classes or more.")
    if not run.recipe.is_pretrained or not run.traits.cosine:
        raise InputError(
            f"{lack}, or tune a pretrained encoder on who shared what: leave out --setup, and add "
            "--model sentence-transformers/all-MiniLM-L6-v2."
        )
    if run.preset or run.labels is not None or run.label_fraction != 1:
        raise InputError(f"{lack}, or leave out --preset, --labels and --label_fraction, which are for labels.")
    _check_model(run)


def _check_model(run: Run) -> None:
    """Refuse a model that cannot be found, and options that it has no use for."""
    recipe = run.recipe
    if run.preset and recipe.paper_arguments is None:
        raise InputError(f"The papers have no settings for {recipe.name}. Leave out the preset, or choose cnn or han.")
    if run.word_vectors and not (is_built_anew(run.model) and recipe.takes_word_vectors):
        raise InputError(f"Word vectors are for cnn and han; {run.model} has its own. Leave out word_vectors.")
    recomputes = run.training.get("activation_checkpointing") or run.training.get("gradient_checkpointing")
    if recomputes and recipe.is_ours:
        raise InputError(f"Activation checkpointing is for transformers. {run.model} has no layers to recompute.")
    if run.max_length is not None and run.max_length < 3:
        raise InputError(f"max_length is {run.max_length}. It must be 3 or more.")
    if not is_built_anew(run.model) and not callable(run.model):
        load_config(run.model)
    if run.user_encoder:
        load_config(run.user_encoder)


def _check_text_model(corpus: Corpus, split: Split, run: Run, labels: np.ndarray) -> None:
    args, _ = training_arguments(split, run, labels)
    if run.traits.cosine not in (None, "auto") and not wants_cosine_losses(args):
        raise InputError(f"Both audience weights are 0, so {run.setup} would train without users. Use base.")
    if metric := run.training.get("metric_for_best_model"):
        names = corpus.label_names
        metrics = score(labels, Task(corpus.task, len(names)).targets(labels), names)  # of a perfect classifier
        require_choice("metric", metric.removeprefix("eval_"), ["loss", *metrics])
    _check_model(run.essential())


def _check_labels(labels: np.ndarray, names: list[str]) -> None:
    if can_learn(labels):
        return
    if task_of(labels) == SINGLE_LABEL:
        found = [names[label] for label in np.unique(labels[labels >= 0])]
        raise InputError(f"Training needs labels of two classes or more, and the training articles have {found}.")
    raise InputError("No two training articles differ in their labels, so there is nothing to learn. Label more.")


def _check_audiences(corpus: Corpus, split: Split, run: Run) -> None:
    text = run.traits.user_text
    audiences = select_audiences(
        corpus, split.train, text=text, size=1, selection=run.selection, post_selection=run.post_selection
    )
    if not len(audiences.indices):
        lack = "has a share" if text is None else f"has a user with text of the kind {text!r}"
        raise InputError(
            f"The setup {run.setup} needs audiences, and no training article of {corpus.name} {lack}. "
            "`audience-reg inspect` shows what the corpus holds; the setups auto and base need no users."
        )
    apply_control(audiences, run.control, run.seed)
