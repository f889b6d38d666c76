"""The one way from a classifier and texts to its logits, whatever its kind, and whether it is saved or just trained.

torch and transformers take seconds to import, and a saved n-gram model needs neither. So only `TextModel` imports them.
"""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load_file, save_file

from audience_reg.data import Corpus, select_audiences
from audience_reg.data.decision import Outputs, decision_shift
from audience_reg.data.labels import PROBLEM_TYPES, SINGLE_LABEL, TASKS, to_logits
from audience_reg.errors import InputError
from audience_reg.features import WORDS, Tfidf
from audience_reg.ngrams.classifier import DIVERGED, SparseClassifier, Words
from audience_reg.ngrams.tokens import text_column
from audience_reg.parallel import blocks, progress
from audience_reg.storage import check_version

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from audience_reg.training.head.output_map import OutputMap

logger = logging.getLogger(__name__)

TFIDF_VERSION = 3  # version 1 has no task, and 1 and 2 have neither masks nor a decision shift

Texts: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray


class Predictor(ABC):
    """A classifier of texts. Its `config` has the labels, the task and the decision shift, as in transformers."""

    config: Any
    weighs_words = False  # whether it can `explain`
    has_prior = False  # whether it reads `config.uninformed_logits`
    has_bias: bool | None = None  # in its last layer. None if it has no linear one, which a calibration needs

    @property
    def names(self) -> list[str]:
        return [self.config.id2label[number] for number in range(self.config.num_labels)]

    def outputs(self, texts: Texts) -> Outputs:
        logits = self.logits(texts) if len(texts) else np.empty((0, self.config.num_labels))
        return Outputs.of(logits, self.config)

    @abstractmethod
    def logits(self, texts: Texts) -> np.ndarray:
        """(n, C), for one text or more."""

    def explain(self, texts: Texts, label: int | None) -> Words:
        """What each word adds for this label, or else for the one that its text is given."""
        raise NotImplementedError

    def calibrate(self, calibration: "OutputMap") -> None:
        raise NotImplementedError


def load_predictor(model: str | os.PathLike[str], batch_size: int | None = None) -> Predictor:
    """From a folder that `train` or `save_model` wrote, or a Hub id."""
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. It must be 1 or more.")
    folder = Path(model)
    if (folder / "unes_config.json").is_file():
        return Unes(folder)
    if (folder / "tfidf.json").is_file():
        return TfidfClassifier.load(folder)
    if ngrams := Ngrams.load(folder):
        return ngrams

    from audience_reg.models.ngrams_sparse import has_sparse_form, sparse_form
    from audience_reg.study.loading import load_text_model

    loaded, tokenizer = load_text_model(str(model))
    return (
        sparse_form(loaded, tokenizer, Ngrams) if has_sparse_form(loaded) else TextModel(loaded, tokenizer, batch_size)
    )


class Ngrams(SparseClassifier, Predictor):
    """A saved n-gram model."""

    weighs_words = True


class TextModel(Predictor):
    """A Hugging Face sequence classifier, whose weights only `calibrate` may still change."""

    def __init__(self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", batch_size: int | None = None):
        from audience_reg.models import last_layer
        from audience_reg.models.recipes import recipe_for

        head = last_layer.output_layer(model)
        self.model = model
        self.tokenizer = tokenizer
        self.config = model.config
        self.batch_size = batch_size or recipe_for(model).eval_batch_size
        self.has_prior = last_layer.has_prior(model)
        self.has_bias = None if head is None else head.bias is not None

    @cached_property
    def _compiled(self) -> SparseClassifier | None:
        from audience_reg.models.ngrams_sparse import has_sparse_form, sparse_form

        return sparse_form(self.model, self.tokenizer) if has_sparse_form(self.model) else None

    def logits(self, texts: Texts) -> np.ndarray:
        return self.logits_and_vectors(texts, None)[0]

    def logits_and_vectors(self, texts: Texts, pooling: str | None) -> tuple[np.ndarray, np.ndarray]:
        """(n, C) logits and (n, D) article vectors. Texts of like length share a batch."""
        import torch

        from audience_reg.models.loading import padding_side
        from audience_reg.models.pooling import classify_and_pool
        from audience_reg.models.token_columns import pad_ids, token_column

        if self._compiled:
            return self._compiled.logits_and_vectors(texts)
        self.model.eval()
        ids = token_column(self.tokenizer, texts)
        longest_first = np.argsort(-pc.list_value_length(ids).to_numpy(), kind="stable")
        rows = ids.to_numpy()[longest_first]  # a view for each text
        side = padding_side(self.model, self.tokenizer)
        size = self.batch_size
        if self.config.is_encoder_decoder and np.ptp([np.sum(row == self.config.eos_token_id) for row in rows]):
            size = 1  # BART and T5 refuse a batch whose texts hold their end token more and less often

        logits = []
        vectors = []
        for block in progress("Predicting", blocks(len(rows), size)):
            batch = pad_ids(rows[block], self.tokenizer.pad_token_id, side)
            inputs = {name: one.to(self.model.device) for name, one in batch.items()}
            with torch.no_grad():
                output, pooled = classify_and_pool(self.model, inputs, pooling)
            if not output.logits.isfinite().all():
                raise InputError(DIVERGED)
            logits.append(output.logits.float().cpu())
            vectors.append(pooled.float().cpu())
        places = np.argsort(longest_first)
        return torch.cat(logits).numpy()[places], torch.cat(vectors).numpy()[places]

    def calibrate(self, calibration: "OutputMap") -> None:
        calibration.write_into(self.model)
        vars(self).pop("_compiled", None)


class TfidfClassifier(Predictor):
    """A linear model of words and word pairs, with `weight` (terms, C) and `bias` (C,)."""

    weighs_words = has_prior = has_bias = True

    def __init__(self, names: list[str], task: str, vectorizer: Tfidf, weight: np.ndarray, bias: np.ndarray) -> None:
        self.config = _config(names, task)
        self.vectorizer = vectorizer
        self.weight = weight
        self.bias = bias

    def _features(self, texts: Texts) -> Any:
        return self.vectorizer.transform(text_column(texts).to_pylist())

    def logits(self, texts: Texts) -> np.ndarray:
        features = self._features(texts)
        logits = features @ self.weight + self.bias
        if self.config.uninformed_logits is not None:
            logits[features.getnnz(axis=1) == 0] = self.config.uninformed_logits
        return logits

    def explain(self, texts: Texts, label: int | None) -> Words:
        """With one label an article, a term's weight is what it adds to the logit beyond the classes' mean."""
        outputs = self.outputs(texts)
        weight = self.weight - self.weight.mean(axis=1, keepdims=True) if outputs.task == SINGLE_LABEL else self.weight
        terms = self.vectorizer.terms
        labels = outputs.best if label is None else [label] * len(texts)
        return [
            [(terms[term], value * weight[term, column]) for term, value in zip(row.indices, row.data, strict=True)]
            for row, column in zip(self._features(texts), labels, strict=True)
        ]

    def calibrate(self, calibration: "OutputMap") -> None:
        self.weight = calibration.factor * self.weight
        self.bias = calibration.apply(self.bias)
        self.config.decision_shift = calibration.decision_shift
        self.config.uninformed_logits = calibration.prior

    def save(self, folder: Path) -> None:
        description = {
            "format_version": TFIDF_VERSION,
            "task": TASKS[self.config.problem_type],
            "labels": self.names,
            "token_pattern": self.vectorizer.token_pattern,
            "masks": self.vectorizer.masks,
            "terms": self.vectorizer.terms,
        }
        (folder / "tfidf.json").write_text(json.dumps(description), encoding="utf-8")
        arrays = {
            "idf": self.vectorizer.idf,
            "weight": self.weight,
            "bias": self.bias,
            "decision_shift": decision_shift(self.config),
            "uninformed_logits": self.config.uninformed_logits,
        }
        known = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
        save_file(known, folder / "tfidf.safetensors")

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / "tfidf.json").read_text(encoding="utf-8"))
        check_version(folder, saved["format_version"], TFIDF_VERSION)
        arrays = load_file(folder / "tfidf.safetensors")
        masks = saved.get("masks", ())
        vectorizer = Tfidf(saved["terms"], arrays["idf"], masks=masks, token_pattern=saved["token_pattern"], **WORDS)
        classifier = cls(saved["labels"], saved.get("task", SINGLE_LABEL), vectorizer, arrays["weight"], arrays["bias"])
        classifier.config.decision_shift = arrays.get("decision_shift")
        classifier.config.uninformed_logits = arrays.get("uninformed_logits")
        return classifier


class Unes(Predictor):
    """A classifier that also reads who shared an article, where that is known."""

    def __init__(self, folder: Path) -> None:
        from audience_reg.graph import UNESClassifier  # slow to import

        self.model = UNESClassifier.from_pretrained(folder)
        self.config = _config(self.model.label_names, SINGLE_LABEL)

    def logits(self, texts: Texts) -> np.ndarray:
        read = text_column(texts) if self.model.reads_text else None
        return to_logits(self.model.predict_proba([[]] * len(texts), texts=read), SINGLE_LABEL)

    def logits_with_shares(self, corpus: Corpus) -> np.ndarray:
        """For every article. New users are placed by the follows."""
        from audience_reg.graph import FollowGraph

        follows = self.model.encoder.relation != "co-share" and corpus.follows
        scores = self.model.predict_proba(
            select_audiences(corpus, np.arange(len(corpus.articles)), size=None),
            graph=FollowGraph.from_corpus(corpus, "followers") if follows else None,
            texts=corpus.text_column() if self.model.reads_text else None,
        )
        return to_logits(scores, SINGLE_LABEL)

    def warn_of_no_shares(self) -> None:
        then = "they are judged by their text" if self.model.reads_text else "unes can only give the class frequencies"
        logger.warning("The articles come without shares, so %s. To use sharers, pass a corpus with `shares`.", then)


def _config(names: list[str], task: str) -> SimpleNamespace:
    return SimpleNamespace(
        id2label=names, num_labels=len(names), problem_type=PROBLEM_TYPES[task], uninformed_logits=None
    )
