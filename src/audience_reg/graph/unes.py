"""UNES (Su, Macdonald and Ounis 2022): classify an article from the graph vectors of those who shared it."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from safetensors.numpy import load_file
from scipy.sparse import csr_array
from scipy.special import softmax

from audience_reg.errors import InputError
from audience_reg.features import CHARACTERS, WORDS, Tfidf
from audience_reg.graph import linear
from audience_reg.graph.audiences import LEAST_OVERLAP, audience_matrix, require_overlap
from audience_reg.graph.encoder import UserGraphEncoder
from audience_reg.graph.files import Saved, read_json, write_json, write_tensors
from audience_reg.graph.follow_graph import FollowGraph
from audience_reg.graph.ids import TEXT, places
from audience_reg.graph.settings import require_choice, require_count
from audience_reg.graph.sparse import degrees, normalise

logger = logging.getLogger(__name__)


def _headline(text: str) -> str:
    """Character n-grams are costly, so they read only the start of a text, where the title is."""
    return text[:300].lower()


# Saved classifiers rely on these.
TEXT_VIEWS: dict[str, dict[str, Any]] = {"words": WORDS, "characters": {**CHARACTERS, "preprocessor": _headline}}
VERSION_1_TOKENS = {"words": r"\w+|[^\w\s]", "characters": None}


class UNESClassifier(Saved):
    """Pools an audience's graph vectors into one dense layer (Eq. 4), and optionally reads the text too.

    The paper's classifier is `pooling="sum", history=False, calibrate=False`.

    Args:
        encoder: Fitted on follows, or unfitted. For co-share, a copy is always fitted on the training audiences.
            Default: ProNE, on the follows if `fit` gets a graph and else on co-share.
        pooling: "mean", the known users' mean at length 1; or "sum", which for follows counts the -1s too.
        history: Also use the labels of the training articles that each user shared.
        calibrate: Weigh the vectors, history and text by how well each predicts out of fold.
        seed: Deals the folds.
    """

    config_name = "unes_config.json"
    format_version = 2

    def __init__(
        self,
        encoder: UserGraphEncoder | None = None,
        *,
        pooling: str = "mean",
        history: bool = True,
        calibrate: bool = True,
        seed: int = 42,
    ) -> None:
        require_choice("pooling", pooling, ("mean", "sum"))
        require_count("seed", seed, 0)
        self.encoder = self._given_encoder = encoder or UserGraphEncoder(seed=seed)
        self.pooling, self.history, self.calibrate, self.seed = pooling, bool(history), bool(calibrate), int(seed)
        self.label_names: list[Any] = []
        self.view_weights: dict[str, float] = {}
        self._tensors: dict[str, np.ndarray] = {}
        self._history_ids = pa.array([], TEXT)
        self._vectorizers: dict[str, Tfidf] = {}

    @property
    def reads_text(self) -> bool:
        return bool(self._vectorizers)

    def fit(
        self,
        audiences: Any,
        labels: Sequence[Any] | np.ndarray,
        *,
        graph: FollowGraph | None = None,
        texts: Sequence[str] | None = None,
        groups: Sequence[Any] | np.ndarray | None = None,
    ) -> Self:
        """Learn from training articles.

        Args:
            audiences: A list of user ids for each article.
            labels: Names or class numbers. None, "" or a negative number is unlabelled, and only feeds co-share.
            graph: Follows, on which an unfitted encoder is fitted, and from which unseen users are embedded.
            texts: The articles' texts, for late fusion. Prediction then needs them too.
            groups: Articles of one group stay in one fold. Give them if new articles will come from new groups.
        """
        user_ids, matrix = audience_matrix(audiences)
        _require_lengths(matrix, labels=labels, texts=texts, groups=groups)
        names, numbers = _number_labels(labels)
        rows, classes = np.flatnonzero(numbers >= 0), len(names)
        folds = linear.deal_folds(numbers, _number_groups(groups, len(numbers)), np.random.default_rng(self.seed))
        texts = None if texts is None else _strings(texts)
        if texts is not None and not any(texts[row] for row in rows):
            raise InputError("No labelled article has any text. Leave `texts` out to use the audience alone.")
        pooled = self._fit_encoder(user_ids, matrix, graph, folds)[rows]
        matrix, y, folds = matrix[rows], numbers[rows], folds[rows]

        # The penalties are for inputs of length 1, and a sum can be thousands long.
        scale = np.sqrt(np.square(pooled).sum(axis=1).mean()) or 1.0
        (weight, bias), held_out = linear.choose_dense(pooled / scale, y, classes, folds, (0.3, 1, 3, 10, 100))
        tensors, evidence = {"vectors.weight": weight / scale, "vectors.bias": bias}, {"vectors": held_out}
        if self.history:
            history = linear.fit_history(matrix, y, classes)
            voters = np.flatnonzero(history.any(axis=1))
            self._history_ids, tensors["history"] = user_ids.take(voters), history[voters]

            def judge(train: np.ndarray, held: np.ndarray) -> np.ndarray:
                return linear.history_evidence(matrix[held], linear.fit_history(matrix[train], y[train], classes))

            evidence["history"] = linear.out_of_fold(judge, folds, classes)
        self._vectorizers = {}
        if texts is not None:
            for view in TEXT_VIEWS:
                vectorizer = self._vectorizers[view] = Tfidf(**TEXT_VIEWS[view], max_features=200_000)
                x = vectorizer.fit_transform(texts[row] for row in rows)
                (weight, bias), evidence[view] = linear.choose_dense(x, y, classes, folds, (3,))
                tensors |= {f"{view}.weight": weight, f"{view}.bias": bias, f"{view}.idf": vectorizer.idf}

        if self.calibrate:
            weights, tensors["bias"] = linear.weigh(np.stack(list(evidence.values())), y)
        else:
            weights, tensors["bias"] = np.full(len(evidence), 1 / len(evidence)), linear.log_prior(y, classes)
        self.label_names, self._tensors = names, tensors
        self.view_weights = dict(zip(evidence, weights.tolist(), strict=True))
        return self

    def _fit_encoder(
        self, user_ids: pa.Array, matrix: csr_array, graph: FollowGraph | None, folds: np.ndarray
    ) -> np.ndarray:
        """Fit the encoder if need be, and return each training article's pooled vector."""
        encoder = self._given_encoder
        has_follows = graph is not None and graph.article_ids is None
        if encoder.relation == "co-share" or (encoder.relation == "auto" and not has_follows):
            return self._fit_co_share(user_ids, matrix, folds)
        if not encoder.tensors:
            if graph is None:
                raise InputError(f"The {encoder.relation} encoder is not fitted. Pass graph=, or use co-share.")
            encoder = copy.copy(encoder).fit(graph.prune(keep=user_ids))
        vectors = encoder.encode(user_ids, graph)
        require_overlap(user_ids, matrix, _known(vectors))
        self.encoder = encoder
        return self._pool(matrix, vectors)

    def _fit_co_share(self, user_ids: pa.Array, matrix: csr_array, folds: np.ndarray) -> np.ndarray:
        # Everyone in a training audience is in the graph, through that very article; few in a new audience are.
        # So a training article's users are embedded from their articles in other folds, or count as strangers.
        require_overlap(user_ids, matrix, None)
        shares = matrix.tocoo()
        graph = FollowGraph.from_shares(user_ids.take(shares.col), shares.row)
        self.encoder = copy.copy(self._given_encoder).fit(graph)
        links = self.encoder.links(user_ids, graph)
        article_folds = folds[self.encoder.article_ids.cast(pa.int64()).to_numpy()]

        def judge(_: np.ndarray, held: np.ndarray) -> np.ndarray:
            users = np.unique(matrix[held].indices)
            others = links[users]
            others.data = article_folds[others.indices] != folds[held[0]]
            others.eliminate_zeros()
            return self._pool(matrix[held][:, users], self.encoder.encode_links(others))

        return linear.out_of_fold(judge, folds, self.encoder.dim)

    def _pool(self, matrix: csr_array, vectors: np.ndarray) -> np.ndarray:
        if self.pooling == "mean" or self.encoder.relation == "co-share":
            vectors = vectors * _known(vectors)[:, None]
        total = (matrix @ vectors).astype(np.float64)
        return normalise(total) if self.pooling == "mean" else total

    def predict_proba(
        self, audiences: Any, *, graph: FollowGraph | None = None, texts: Sequence[str] | None = None
    ) -> np.ndarray:
        """(articles, classes) in the order of `label_names`. With `graph`, unseen users are embedded from it."""
        self._require_fit()
        user_ids, matrix = audience_matrix(audiences)
        _require_lengths(matrix, texts=texts)
        if self.reads_text != (texts is not None):
            how = ("with", "Pass") if self.reads_text else ("without", "Leave out")
            raise InputError(f"This UNESClassifier was fitted {how[0]} the articles' texts. {how[1]} `texts`.")
        if not matrix.shape[0]:
            return np.empty((0, len(self.label_names)))
        vectors = self.encoder.encode(user_ids, None if self.encoder.relation == "co-share" else graph)
        met = np.count_nonzero(matrix @ _known(vectors).astype(np.float32))
        if met < LEAST_OVERLAP * matrix.shape[0]:
            logger.warning(
                "The audiences hardly meet the graph: %d of %d hold a user who is in it, and %d are empty. "
                "Check that they use the same user ids as training did.",
                *(met, matrix.shape[0], np.count_nonzero(degrees(matrix) == 0)),
            )
        inputs = {"vectors": self._pool(matrix, vectors)}
        if texts is not None:
            inputs |= {view: vectorizer.transform(_strings(texts)) for view, vectorizer in self._vectorizers.items()}
        tensors = self._tensors
        evidence = {view: x @ tensors[f"{view}.weight"] + tensors[f"{view}.bias"] for view, x in inputs.items()}
        if self.history:
            rows = places(user_ids, self._history_ids)
            evidence["history"] = linear.history_evidence(matrix[:, rows >= 0], tensors["history"][rows[rows >= 0]])
        logits = tensors["bias"] + sum(weight * evidence[view] for view, weight in self.view_weights.items())
        return softmax(logits, axis=1)

    def predict(self, audiences: Any, *, graph: FollowGraph | None = None, texts: Sequence[str] | None = None) -> list:
        """The likeliest label of each article."""
        best = self.predict_proba(audiences, graph=graph, texts=texts).argmax(axis=1)
        return [self.label_names[label] for label in best]

    def _require_fit(self) -> None:
        if not self._tensors:
            raise InputError("This UNESClassifier is not trained yet. Call fit or from_pretrained first.")

    def _write(self, folder: Path) -> None:
        self._require_fit()
        self.encoder.save_pretrained(folder / "encoder")
        options = {name: getattr(self, name) for name in ("pooling", "history", "calibrate", "seed")}
        tokens = {view: vectorizer.token_pattern for view, vectorizer in self._vectorizers.items()}
        self._write_config(
            folder, options=options, labels=self.label_names, view_weights=self.view_weights, tokens=tokens
        )
        terms = {view: vectorizer.terms for view, vectorizer in self._vectorizers.items()}
        write_json(folder / "unes_keys.json", {"history": self._history_ids.to_pylist(), "terms": terms})
        write_tensors(folder / "unes.safetensors", self._tensors)
        summary = (
            f"Classifies an article from the users who shared it{' and its text' * self.reads_text}, "
            f"with {self.encoder.method} vectors from the {self.encoder.relation} graph."
        )
        also = "It also names training articles' users, with the labels that each tended to share.\n" * self.history
        self._write_card(folder, summary, len(self.encoder.user_ids), also)

    @classmethod
    def _read(cls, folder: Path, config: dict[str, Any]) -> Self:
        model = cls(UserGraphEncoder.from_pretrained(folder / "encoder"), **config["options"])
        model.label_names, model.view_weights = config["labels"], config["view_weights"]
        model._tensors, keys = load_file(folder / "unes.safetensors"), read_json(folder / "unes_keys.json")
        model._history_ids = pa.array(keys["history"], TEXT)
        for view, terms in keys["terms"].items():
            options = TEXT_VIEWS[view] | {"token_pattern": config.get("tokens", VERSION_1_TOKENS)[view]}
            model._vectorizers[view] = Tfidf(terms, model._tensors[f"{view}.idf"], **options)
        return model


def _known(vectors: np.ndarray) -> np.ndarray:
    return (vectors != -1).any(axis=1)


def _strings(texts: Sequence[str]) -> list[str]:
    return ["" if pd.isna(text) else str(text).strip() for text in texts]


def _require_lengths(matrix: csr_array, **columns: Any) -> None:
    for name, values in columns.items():
        if values is not None and len(values) != matrix.shape[0]:
            raise InputError(f"There are {matrix.shape[0]:,} audiences and {len(values):,} {name}. Give one for each.")


def _number_labels(labels: Any) -> tuple[list[Any], np.ndarray]:
    values = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    values = values.mask(values < 0 if pd.api.types.is_numeric_dtype(values) else values == "")
    numbers, names = pd.factorize(values.convert_dtypes(), sort=True)
    if len(names) < 2:
        raise InputError(f"Training needs labels of two classes or more, and these have {names.tolist()}.")
    return names.tolist(), numbers


def _number_groups(groups: Any, count: int) -> np.ndarray:
    """An article without a group is a group of its own."""
    numbers = np.full(count, -1) if groups is None else pd.factorize(pd.Series(list(groups)))[0]
    return np.where(numbers < 0, numbers.max() + np.cumsum(numbers < 0), numbers)
