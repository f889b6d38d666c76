"""UNES (Su, Macdonald and Ounis 2022): classify an article from the graph vectors of those who shared it."""

import copy
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from scipy.special import softmax

from audience_reg.data.labels import deal_folds
from audience_reg.data.values import places
from audience_reg.errors import InputError, require_choice
from audience_reg.features import Tfidf
from audience_reg.graph.encoder import UserGraphEncoder
from audience_reg.graph.files import Json, Saved
from audience_reg.graph.follow_graph import NO_IDS, TEXT, FollowGraph, as_text
from audience_reg.graph.methods.networks import Tensors
from audience_reg.graph.settings import require_count
from audience_reg.graph.sparse import selection
from audience_reg.graph.unes import views
from audience_reg.graph.unes.calibration import stage_of
from audience_reg.graph.unes.inputs import (
    TEXT_VIEWS,
    VERSION_1_TOKENS,
    audience_matrix,
    little_overlap,
    number_labels,
    read_texts,
    require_overlap,
)
from audience_reg.graph.unes.views import Teacher
from audience_reg.linalg import has_vector, unit_rows
from audience_reg.masking import WORD_MASKS, Masks
from audience_reg.parallel import blocks

logger = logging.getLogger(__name__)

# These bound the cost of a calibrated classifier's dense layers. Users' history learns from every article.
MAX_UNLABELLED = 20_000
MAX_CHARACTERS = 3000


class UNESClassifier(Saved):
    """Pools an audience's graph vectors into one dense layer (Eq. 4), and optionally reads the text too.

    The paper's classifier is `pooling="sum", history=False, calibrate=False`.

    Args:
        encoder: Fitted on follows, or unfitted. For co-share, a copy is always fitted on the training audiences.
            Default: ProNE, on the follows if `fit` gets a graph and else on co-share.
        pooling: "mean", the known users' mean at length 1; or "sum", which for follows counts the -1s too.
        history: Also use the labels of the training articles that each user shared.
        calibrate: Weigh the vectors, history and text by how well each predicts out of fold, for each number of
            known sharers.
        seed: Deals the folds.

    Example:
        >>> classifier = UNESClassifier().fit(user_ids_per_article, labels)
        >>> classifier.predict([["ann", "bob"]])
    """

    config_name = "unes_config.json"
    keys_name = "unes_keys.json"
    tensors_name = "unes.safetensors"
    summary = (
        "Classifies an article from the users who shared it. With `history`, it holds the labels that each user of the "
        "training articles tended to share."
    )
    format_version = 3  # 1 and 2 have no masks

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
        self.seed = require_count("seed", seed, 0)
        self.encoder = self._given_encoder = encoder or UserGraphEncoder(seed=seed)
        self.pooling = pooling
        self.history = bool(history)
        self.calibrate = bool(calibrate)
        self.label_names: list[Any] = []
        self.view_weights: dict[str, float] = {}
        self.tensors: dict[str, np.ndarray] = {}
        self._history_ids = NO_IDS
        self._vectorizers: dict[str, Tfidf] = {}
        self._characters: int | None = None
        self._masks: Masks = ()

    @property
    def reads_text(self) -> bool:
        return bool(self._vectorizers)

    @property
    def user_ids(self) -> pa.Array:
        """Every user who has a vector or a history."""
        return pa.concat_arrays([self.encoder.user_ids, self._history_ids]).unique()

    def fit(
        self,
        audiences: Any,
        labels: Sequence[Any] | np.ndarray,
        *,
        graph: FollowGraph | None = None,
        texts: Sequence[str] | None = None,
        groups: Sequence[Any] | np.ndarray | None = None,
        teacher: Teacher | None = None,
    ) -> Self:
        """Learn from training articles.

        Args:
            audiences: A list of user ids for each article.
            labels: Names or class numbers. None, "" or a negative number is unlabelled.
            graph: Follows, on which an unfitted encoder is fitted, and from which unseen users are embedded.
            texts: The articles' texts, for late fusion. Prediction then needs them too.
            groups: Articles of one group stay in one fold. Give them if new articles will come from new groups.
            teacher: Lets unlabelled articles teach too. It takes class numbers (places among the sorted labels, -1 if
                unknown) and returns every article's probabilities. It is called again with each fold's labels hidden.
        """
        if teacher is not None and not (callable(teacher) and self.calibrate):
            raise InputError("`teacher` must be a function from class numbers to probabilities, with calibrate=True.")
        user_ids, matrix = audience_matrix(audiences, labels=labels, texts=texts, groups=groups)
        names, numbers = number_labels(labels)
        rng = np.random.default_rng(self.seed)
        folds = deal_folds(numbers, groups, rng, 5 if self.calibrate else 10)
        rows = np.flatnonzero(numbers >= 0)
        if len(rows) == len(numbers):
            teacher = None
        if teacher is not None:
            rows = np.union1d(rows, rng.permutation(np.flatnonzero(numbers < 0))[:MAX_UNLABELLED])
        characters = MAX_CHARACTERS if self.calibrate else None
        vectorizers = {}
        if texts is not None:
            texts = read_texts(texts, rows, characters, WORD_MASKS)
            if not any(texts):
                raise InputError("No labelled article has any text. Leave `texts` out to use the audience alone.")
            vectorizers = {view: Tfidf(**options, max_features=200_000) for view, options in TEXT_VIEWS.items()}

        vectors_for = self._fit_encoder(user_ids, matrix, graph, folds)
        features = {view: vectorizer.fit_transform(texts or ()) for view, vectorizer in vectorizers.items()}
        training = views.Views(matrix, numbers, folds, rows, features, vectors_for, self._pool, self.history)
        tensors, weights = training.fit_calibrated(teacher) if self.calibrate else training.fit_plain()
        if self.history:
            voters = np.flatnonzero(tensors["history"].any(axis=1))
            self._history_ids = user_ids.take(voters)
            tensors["history"] = tensors["history"][voters]
        self.tensors = tensors | {f"{view}.idf": vectorizer.idf for view, vectorizer in vectorizers.items()}
        self.label_names = names
        self._vectorizers = vectorizers
        self._characters = characters
        self._masks = WORD_MASKS
        self.view_weights = dict(zip(training.names, weights.tolist(), strict=True))
        return self

    def _fit_encoder(
        self, user_ids: pa.Array, matrix: csr_array, graph: FollowGraph | None, folds: np.ndarray
    ) -> Callable[[int, np.ndarray], np.ndarray]:
        """Fit the encoder if need be. The result gives some users' vectors, as one fold's articles may see them."""
        encoder = self._given_encoder
        has_follows = graph is not None and graph.article_ids is None
        if encoder.relation == "co-share" or (encoder.relation == "auto" and not has_follows):
            return self._fit_co_share(user_ids, matrix, folds)
        if not encoder.tensors:
            if graph is None:
                raise InputError(f"The {encoder.relation} encoder is not fitted. Pass graph=, or use co-share.")
            encoder = copy.copy(encoder).fit(graph.prune(keep=user_ids))
        vectors = encoder.encode(user_ids, graph)
        require_overlap(user_ids, matrix, has_vector(vectors))
        self.encoder = encoder
        return lambda _, users: vectors[users]

    def _fit_co_share(
        self, user_ids: pa.Array, matrix: csr_array, folds: np.ndarray
    ) -> Callable[[int, np.ndarray], np.ndarray]:
        # Everyone in a training audience is in the graph, through that very article; few in a new audience are.
        # So a training article's users are embedded from their articles in other folds, or count as strangers.
        require_overlap(user_ids, matrix, None)
        shares = matrix.tocoo()
        graph = FollowGraph.from_shares(user_ids.take(shares.col), shares.row)
        self.encoder = copy.copy(self._given_encoder).fit(graph)
        links = self.encoder.links(user_ids, graph)
        article_folds = folds[self.encoder.article_ids.cast(pa.int64()).to_numpy()]

        def vectors_for(fold: int, users: np.ndarray) -> np.ndarray:
            others = links[users]
            others.data = article_folds[others.indices] != fold
            others.eliminate_zeros()
            return self.encoder.encode_links(others)

        return vectors_for

    def _pool(self, matrix: csr_array, vectors: np.ndarray) -> np.ndarray:
        if self.pooling == "mean" or self.encoder.relation == "co-share":
            vectors = vectors * has_vector(vectors)[:, None]
        total = (matrix @ vectors).astype(np.float64)
        return unit_rows(total) if self.pooling == "mean" else total

    def predict_proba(
        self, audiences: Any, *, graph: FollowGraph | None = None, texts: Sequence[str] | None = None
    ) -> np.ndarray:
        """(articles, classes) in the order of `label_names`. With `graph`, unseen users are embedded from it.

        An audience may be an article's first few sharers. With none, the text decides, or else the class frequencies.
        """
        self._require_fit()
        user_ids, matrix = audience_matrix(audiences, texts=texts)
        if self.reads_text != (texts is not None):
            how = "with the articles' texts. Pass" if self.reads_text else "without the articles' texts. Leave out"
            raise InputError(f"This UNESClassifier was fitted {how} `texts`.")
        vectors = self.encoder.encode(user_ids, None if self.encoder.relation == "co-share" else graph)
        tensors = self.tensors
        history = None
        if self.history:
            history = selection(places(user_ids, self._history_ids), len(self._history_ids)) @ tensors["history"]
        known = matrix @ views.is_known(vectors, history)
        if complaint := little_overlap(matrix, known):
            logger.warning("%s is in it. Check that they use the same user ids as training did.", complaint)
        evidence = views.audience_evidence(tensors, self._pool, matrix, vectors, history)
        evidence |= {view: np.empty_like(evidence["vectors"]) for view in self._vectorizers}
        for part in blocks(len(known)) if self.reads_text else ():
            chosen = read_texts(texts, np.r_[part], self._characters, self._masks)
            for view, vectorizer in self._vectorizers.items():
                evidence[view][part] = views.dense_evidence(tensors, view, vectorizer.transform(chosen))
        stacked = np.stack([evidence[view] for view in self.view_weights], axis=1)
        if "bias" in tensors:  # the weights do not depend on the number of known sharers
            return softmax(list(self.view_weights.values()) @ stacked + tensors["bias"], axis=1)
        stage = stage_of(known, len(tensors["stages.bias"]))
        logits = np.einsum("av,avc->ac", tensors["stages.weights"][stage], stacked)
        return softmax(logits + tensors["stages.bias"][stage], axis=1)

    def predict(self, audiences: Any, *, graph: FollowGraph | None = None, texts: Sequence[str] | None = None) -> list:
        """The likeliest label of each article."""
        best = self.predict_proba(audiences, graph=graph, texts=texts).argmax(axis=1)
        return [self.label_names[label] for label in best]

    def erase_users(self, user_ids: Any) -> dict[str, int]:
        """Forget these users, and count what went. What they added to the fitted layers stays."""
        ids = as_text(user_ids, "user_ids")
        self.encoder = self._given_encoder = copy.copy(self.encoder)  # the caller's own is left alone
        removed = self.encoder.erase_users(ids)
        tensors = self.tensors
        if self.history:
            stay = places(self._history_ids, ids) < 0
            self._history_ids = self._history_ids.filter(stay)
            tensors["history"] = tensors["history"][stay]
            removed["users' histories"] = int((~stay).sum())
        if self.reads_text:
            words = self._vectorizers["words"]
            terms = np.array(words.terms, object)
            names = _names_among(ids.to_pylist(), set(terms))
            stay = np.array([names.isdisjoint(term.split()) for term in terms])
            tensors |= {name: tensors[name][stay] for name in ("words.weight", "words.idf")}
            self._restore("words", terms[stay].tolist(), words.token_pattern)
            removed["terms that name them"] = int((~stay).sum())
        return removed

    def _restore(self, view: str, terms: list[str], token_pattern: str | None) -> None:
        options: dict[str, Any] = TEXT_VIEWS[view] | {"token_pattern": token_pattern}
        self._vectorizers[view] = Tfidf(terms, self.tensors[f"{view}.idf"], **options)

    def _write(self, folder: Path) -> None:
        self._require_fit()
        self.encoder.save_pretrained(folder / "encoder")
        config = {
            "options": {name: getattr(self, name) for name in ("pooling", "history", "calibrate", "seed")},
            "tokens": {view: vectorizer.token_pattern for view, vectorizer in self._vectorizers.items()},
            "masks": self._masks,
            "labels": self.label_names,
            "view_weights": self.view_weights,
            "characters": self._characters,
        }
        terms = {view: vectorizer.terms for view, vectorizer in self._vectorizers.items()}
        keys = {"history": self._history_ids.to_pylist(), "terms": terms}
        self._write_files(folder, config, keys)

    @classmethod
    def _read(cls, folder: Path, config: Json, keys: Json, tensors: Tensors) -> Self:
        model = cls(UserGraphEncoder.from_pretrained(folder / "encoder"), **config["options"])
        model.label_names = config["labels"]
        model.view_weights = config["view_weights"]
        model.tensors = tensors
        model._history_ids = pa.array(keys["history"], TEXT)
        model._characters = config.get("characters")
        model._masks = config.get("masks", ())
        for view, terms in keys["terms"].items():
            model._restore(view, terms, config.get("tokens", VERSION_1_TOKENS)[view])
        return model


def _names_among(ids: list[str], terms: set[str]) -> set[str]:
    """The ids that are names in this vocabulary. A plain word or small number is one only where it followed "@"."""
    from audience_reg.data.erasing.names import COUNTED  # training loads nothing of the eraser

    names = {id_.lower().lstrip("@") for id_ in ids}
    return {name for name in names if f"@ {name}" in terms or not (name.isalpha() or COUNTED.fullmatch(name))}
