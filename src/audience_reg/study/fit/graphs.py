"""The setups and commands that use a graph: `graph`, `unes`, `unes+text` and `embed`."""

import logging
import os
from pathlib import Path

import numpy as np

from audience_reg.data import Corpus, Split, apply_control, load_follows, select_audiences
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, hide
from audience_reg.data.near_copies import near_copies
from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UNESClassifier, UserGraphEncoder
from audience_reg.graph.encoder import require_edges
from audience_reg.graph.follow_graph import places, resolve_relation
from audience_reg.graph.sparse import edge_counts
from audience_reg.graph.unes.inputs import audience_matrix, require_overlap
from audience_reg.graph.unes.views import Teacher
from audience_reg.storage import require_unused
from audience_reg.storage.writing import claimed
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.rows import held_out
from audience_reg.study.setups import Run
from audience_reg.training.teacher import teach

logger = logging.getLogger(__name__)


def _new_encoder(corpus: Corpus, run: Run) -> UserGraphEncoder:
    return UserGraphEncoder(run.graph_method, resolve_relation(corpus, run.relation), seed=run.seed, preset=run.preset)


def _training_graph(corpus: Corpus, rows: np.ndarray, relation: str) -> FollowGraph:
    """The pruned graph, checked against the audiences of `rows`. No other article's shares touch it."""
    user_ids, audiences = audience_matrix(select_audiences(corpus, rows, size=None))
    graph = FollowGraph.from_corpus(corpus, relation, rows)
    if relation == "co-share":
        require_overlap(user_ids, audiences, None)
        return graph
    require_edges(graph, relation)
    graph = graph.prune(keep=user_ids)
    linked = graph.user_ids.filter(edge_counts(graph.adjacency(relation)) > 0)
    require_overlap(user_ids, audiences, places(user_ids, linked) >= 0)
    return graph


def check_graph(corpus: Corpus, split: Split, run: Run) -> None:
    """Raise the InputError that fitting this run's graph would, before anything is trained."""
    if run.traits.own_model and corpus.task != SINGLE_LABEL:
        has = "a number to predict" if corpus.task == REGRESSION else "several labels each"
        raise InputError(f"{run.setup} gives an article one class, and those of {corpus.name} have {has}. Use auto.")
    _training_graph(corpus, split.train, _new_encoder(corpus, run).relation)


def fit_user_encoder(corpus: Corpus, split: Split, run: Run) -> UserGraphEncoder:
    """The users' vectors for the cosine losses."""
    encoder = _new_encoder(corpus, run)
    return encoder.fit(_training_graph(corpus, split.train, encoder.relation))


def fit_unes(
    corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, _: object = None
) -> Outcome:
    """Unlabelled articles teach too, except under the paper's preset. A control mixes audiences within each part."""
    encoder = _new_encoder(corpus, run)
    graph = None if encoder.relation == "co-share" else FollowGraph.from_corpus(corpus, encoder.relation)
    texts = corpus.text_column() if "text" in run.traits.reads else None

    def inputs(rows: np.ndarray) -> dict:
        audiences = apply_control(select_audiences(corpus, rows, size=None), run.control, run.seed)
        return {"audiences": audiences, "graph": graph, "texts": None if texts is None else texts.take(rows)}

    if run.preset:
        model = UNESClassifier(encoder, pooling="sum", history=False, calibrate=False, seed=run.seed)
        teacher = None
    else:
        model = UNESClassifier(encoder, seed=run.seed)
        teacher = _teacher(corpus, split, run, labels)
    model.fit(labels=labels[split.train], groups=_fold_groups(corpus, split), teacher=teacher, **inputs(split.train))
    probabilities = np.zeros((len(split.test), len(corpus.label_names)))
    probabilities[:, model.label_names] = model.predict_proba(**inputs(split.test))
    model.label_names = [corpus.label_names[label] for label in model.label_names]
    if folder:
        model.save_pretrained(folder)
    return Outcome(probabilities)


def _teacher(corpus: Corpus, split: Split, run: Run, labels: np.ndarray) -> Teacher:
    """The teacher of the training articles, as a function of which labels UNES hides. It has only their classes."""
    classes = np.setdiff1d(labels[split.train], -1)

    def judge(numbers: np.ndarray) -> np.ndarray:
        visible = hide(labels, split.train[numbers < 0])
        teacher = teach(
            corpus, split.train, visible, control=run.control, seed=run.seed, class_descriptions=run.class_descriptions
        )
        return teacher.judged[:, classes]

    return judge


def _fold_groups(corpus: Corpus, split: Split) -> np.ndarray:
    """Inner folds part articles as the split does: by group if it holds whole groups out, else by text."""
    groups = corpus.table("articles")["group"].to_pandas()
    train = groups.iloc[split.train]
    test = groups.iloc[split.test]
    by_group = test.notna().all() and not test.isin(train).any() and train.nunique() > 1
    return train.to_numpy() if by_group else near_copies(corpus)[split.train]


def embed(
    data: str | os.PathLike[str] | Corpus,
    method: str,
    relation: str,
    output_dir: str | os.PathLike[str],
    *,
    dim: int | None = None,
    seed: int = 42,
    preset: str | None = None,
    columns: dict[str, str] | None = None,
) -> UserGraphEncoder:
    """Fit an encoder on a corpus, or on a folder that has only follows, and save it.

    Every user with an edge gets a vector: nobody is pruned. If the articles have a `split` column, co-share leaves
    out the shares of validation and test articles.
    """
    with claimed(output_dir):
        require_unused(output_dir)
        follows = load_follows(data, columns=columns)
        encoder = UserGraphEncoder(method, relation, dim, seed, preset=preset)
        if len(follows) and relation != "co-share":
            graph = FollowGraph.from_edges(follows["follower"], follows["followee"])
        else:
            graph = _graph_of_corpus(data, relation, columns)
        encoder.fit(graph).save_pretrained(output_dir)
    return encoder


def _graph_of_corpus(
    data: str | os.PathLike[str] | Corpus, relation: str, columns: dict[str, str] | None
) -> FollowGraph:
    try:
        corpus = Corpus.load(data, columns=columns)
    except InputError as error:  # the files were read before, so what is lacking is the articles
        raise InputError(
            f"The graph of {data} is empty. followers and friends need rows in `follows`; "
            "co-share needs `articles` and `shares`."
        ) from error
    left_out = held_out(corpus)
    if left_out.any():
        logger.info("%s: the shares of %d validation and test articles stay out", corpus.name, left_out.sum())
    return FollowGraph.from_corpus(corpus, relation, np.flatnonzero(~left_out))
