"""Get the text classifier that `--model` names, and run one over texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as hf_logging

from audience_reg.data.targets import MULTI_LABEL, REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.models import (
    DEFAULTS,
    CNNConfig,
    NgramsConfig,
    PooledTransformerForSequenceClassification,
    build_classifier,
    token_column,
)
from audience_reg.models.build import CLASSIFIERS, FEW_ARTICLES
from audience_reg.models.token_columns import Texts, pad_ids
from audience_reg.study.setups import Run
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.user_encoders import length_limit

PROBLEM_TYPES = {
    SINGLE_LABEL: "single_label_classification",
    MULTI_LABEL: "multi_label_classification",
    REGRESSION: "regression",
}
MEMORISED = 256  # with this many training articles, the two shifts of `favour_rare_classes` count alike
LONG_READ = 2000  # tokens. The rest of a long article adds to few examples, and only slows training on many


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Turn the many ways in which a model can be missing into one message."""
    expected = "A model is ngrams, cnn, han, a Hub id or a folder written by `save_pretrained`."
    path = Path(name)
    if not (path / "config.json").is_file() and (path.exists() or path.is_absolute() or str(name).startswith(".")):
        raise InputError(f"There is no model in {name}: it has no config.json. {expected}")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"The model {str(name)!r} could not be loaded. {expected}\n{error}") from error


@contextmanager
def quiet_library() -> Iterator[None]:
    """Without the bars that transformers shows for every model that it loads or saves."""
    set_hook = getattr(hf_logging, "set_tqdm_hook", lambda hook: None)  # before transformers 5.4, the bars stay
    previous = set_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        set_hook(previous)


def family(model: str) -> str | None:
    """Which of `DEFAULTS` this name, folder or Hub id is; None for a transformer."""
    if model in DEFAULTS:
        return model
    try:
        with loading(model):
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except InputError:  # `check_model` reports it
        return None
    return next((name for name, kind in CLASSIFIERS.items() if isinstance(config, kind.config_class)), None)


def padding_side(model: Any, tokenizer: Any) -> str:
    """Decoders' tokenizers often pad on the left, for generation. Positions would then depend on batch mates."""
    return tokenizer.padding_side if model.config.model_type == "xlnet" else "right"  # XLNet reads the last position


def article_length(run: Run, articles: int, checkpoint: str | None) -> int | None:
    """How many tokens of an article to read, or None for the model's own limit.

    `articles` counts the unlabelled training articles too, so that every setup of a comparison reads the same text.
    """
    if run.model != "cnn" or run.max_length or run.preset:
        return run.max_length
    if checkpoint:  # the length decided its vocabulary
        return CNNConfig.from_pretrained(checkpoint).max_tokens
    return LONG_READ if articles < FEW_ARTICLES else None


def user_length(run: Run, model: Any) -> int | None:
    """How many tokens of a user to read, where the tokenizer's limit was changed for the articles' sake."""
    if run.model == "cnn" and not run.user_encoder and not run.max_length:
        return CNNConfig.max_tokens
    if run.model in DEFAULTS or run.user_encoder or not run.max_length:
        return None
    return length_limit(model.base_model, AutoTokenizer.from_pretrained(run.model, trust_remote_code=False))


def check_model(run: Run) -> None:
    if run.model == "ngrams" and run.preset:
        raise InputError("The papers have no settings for ngrams. Leave out the preset, or choose cnn or han.")
    if run.model not in ("cnn", "han") and run.word_vectors:
        raise InputError(f"Word vectors are for cnn and han; {run.model} has its own. Leave out word_vectors.")
    if any(run.training.get(f"{kind}_checkpointing") for kind in ("activation", "gradient")) and family(run.model):
        raise InputError(f"Activation checkpointing is for transformers. {run.model} has no layers to recompute.")
    if run.max_length is not None and run.max_length < 3:
        raise InputError(f"max_length is {run.max_length}. It must be 3 or more.")
    for name in ([] if run.model in DEFAULTS else [run.model]) + ([run.user_encoder] if run.user_encoder else []):
        with loading(name):
            AutoConfig.from_pretrained(name, trust_remote_code=False)


def new_classifier(run: Run, texts: Texts, label_names: Sequence[str], task: str = SINGLE_LABEL) -> tuple[Any, Any]:
    """A classifier to be trained on `texts`, and its tokenizer, which knows how many tokens it reads."""
    if run.model in DEFAULTS:
        paper = {"embedding_size": 300, "word_dropout": 0.0} if run.preset == "paper" and not run.word_vectors else {}
        options: dict[str, Any] = {"word_vectors": run.word_vectors, "max_length": run.max_length, **paper}
        return build_classifier(run.model, texts, label_names, problem_type=PROBLEM_TYPES[task], **options)
    classes: dict[str, Any] = {
        "id2label": dict(enumerate(label_names)),
        "label2id": {name: index for index, name in enumerate(label_names)},
        "problem_type": PROBLEM_TYPES[task],
    }
    with loading(run.model):
        tokenizer = AutoTokenizer.from_pretrained(run.model, trust_remote_code=False)
        if run.preset == "paper" and not family(run.model):
            model = PooledTransformerForSequenceClassification.from_backbone(run.model, **classes)
        else:
            model = AutoModelForSequenceClassification.from_pretrained(
                run.model,
                **classes,
                ignore_mismatched_sizes=True,
                dtype=torch.float32,
                trust_remote_code=False,
            )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what a folder without tokenizer files gives
        raise InputError(f"{run.model} has no tokenizer. Save one beside the model with `tokenizer.save_pretrained`.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = padding_side(model, tokenizer)
    model.config.pad_token_id = tokenizer.pad_token_id
    if run.max_length and run.max_length > tokenizer.model_max_length:
        raise InputError(f"max_length is {run.max_length}, and {run.model} reads {tokenizer.model_max_length} tokens.")
    if run.max_length or not family(run.model):  # our own tokenizers know their limit
        tokenizer.model_max_length = run.max_length or length_limit(model.base_model, tokenizer)
    return model, tokenizer


@torch.no_grad()
def favour_rare_classes(model: Any, labels: np.ndarray, tokenizer: Any = None, texts: Sequence[str] = ()) -> None:
    """Move the bias of a trained n-gram model, CNN or HAN towards rare classes. The arguments are its training rows.

    Cross-entropy aims at accuracy and names a rare class too seldom for a good macro-F1. So half of the log prior is
    taken out, or with several labels three quarters of each one's log odds. An n-gram model fits a few articles
    perfectly, which leaves its bias to chance: the fewer they are, the more of the shift comes from their mean logits.
    """
    known = labels[is_labelled(labels)]
    if task_of(labels) == REGRESSION:
        return
    if task_of(labels) == MULTI_LABEL:
        shift = np.log((known.sum(0) + 1) / ((1 - known).sum(0) + 1)).clip(max=0) * 0.75 * known.any(0)
    else:
        shift = np.log(np.bincount(known, minlength=model.num_labels).clip(min=1)) / 2
        if isinstance(model.config, NgramsConfig) and len(texts):
            _, vectors = classify(model, tokenizer, texts[:: len(texts) // 512 + 1], batch_size=256, quiet=True)
            logits = model.classifier(torch.from_numpy(vectors.mean(0)).to(model.classifier.bias)).float().cpu().numpy()
            seen = np.bincount(known, minlength=model.num_labels) > 0  # a class without a label must stay unlikely
            gap = 0.75 * logits - shift
            shift += (gap - gap[seen].mean()) * seen * MEMORISED / (MEMORISED + len(texts))
        shift -= shift.mean()
    model.classifier.bias -= torch.from_numpy(shift).to(model.classifier.bias)


@torch.no_grad()
def classify(
    model: Any, tokenizer: Any, texts: Texts, *, pooling: str = "max", batch_size: int = 32, quiet: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The scores that `pipeline` would give (n, C), and article vectors (n, D). Texts of like length share a batch."""
    ids = token_column(tokenizer, texts)
    if not len(ids):
        return np.zeros((0, model.config.num_labels), np.float32), np.zeros((0, 0), np.float32)
    order = np.argsort(-pc.list_value_length(ids).to_numpy(), kind="stable")
    rows = ids.to_numpy()  # a view for each text
    scores, vectors = [], []
    model.eval()
    for start in tqdm(range(0, len(ids), batch_size), "Predicting", delay=1, leave=False, disable=quiet):
        batch = pad_ids(rows[order[start : start + batch_size]], tokenizer.pad_token_id, padding_side(model, tokenizer))
        output, pooled = classify_and_pool(model, {name: one.to(model.device) for name, one in batch.items()}, pooling)
        scores.append(_as_in_pipeline(output.logits.float(), model.config).cpu())
        vectors.append(pooled.float().cpu())
    if not all(part.isfinite().all() for part in scores):
        raise InputError("The model's predictions are not numbers: its training diverged. Lower learning_rate.")
    places = np.argsort(order)
    return torch.cat(scores).numpy()[places], torch.cat(vectors).numpy()[places]


def _as_in_pipeline(logits: torch.Tensor, config: Any) -> torch.Tensor:
    if config.problem_type == PROBLEM_TYPES[REGRESSION]:
        return logits
    apart = config.problem_type == PROBLEM_TYPES[MULTI_LABEL] or config.num_labels == 1
    return logits.sigmoid() if apart else logits.softmax(-1)
