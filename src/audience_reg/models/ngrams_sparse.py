"""From the n-gram model in torch to its compiled form in `audience_reg.ngrams`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from audience_reg.errors import InputError
from audience_reg.models.ngrams import NgramsForSequenceClassification, NgramsModel
from audience_reg.models.token_columns import token_reader
from audience_reg.ngrams.classifier import Features, SparseClassifier
from audience_reg.ngrams.tokens import Texts


def sparse_features(encoder: NgramsModel) -> Features:
    """An article vector is their `terms(input_ids).matrix @ matrix() @ embeddings`, and then a constant 1."""
    return Features(_arrays(dict(encoder.named_buffers())), encoder.config.max_tokens)


def _arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: (one.float() if one.is_floating_point() else one).numpy(force=True) for name, one in tensors.items()}


def has_sparse_form(model: nn.Module) -> bool:
    """Whether this is an n-gram model, in no wrapper and not sharded."""
    is_ours = type(model) is NgramsForSequenceClassification
    return is_ours and type(model.classifier) is nn.Linear and model.classifier.weight.dim() == 2


@torch.no_grad()
def sparse_form(model: Any, tokenizer: Any, kind: Any = SparseClassifier) -> Any:
    """The model as it is now, as a `SparseClassifier` or a `kind` of one."""
    features = torch.arange(len(model.model.weights), device=model.device)
    state = dict(model.named_buffers()) | {
        "embeddings.weight": model.model.embeddings(features),  # with what an adapter adds
        "classifier.weight": model.classifier.weight,
        "classifier.bias": model.classifier.bias,
    }
    return kind(model.config, _arrays(state), token_reader(tokenizer), tokenizer.convert_ids_to_tokens)


def explain(
    model: Any, tokenizer: Any, texts: Texts, top: int | None = 10, label: int | None = None
) -> list[list[tuple[str, float]]]:
    """For each text, the `top` words that weighed most for the predicted class, as (word, weight).

    A weight is what the word adds to that class's logit over the mean of the other classes'. With several labels it is
    what it adds to the likeliest label's logit. For regression it is what it adds to the value, and the largest in size
    come first. A pair's weight is halved between its words. A text's result is the sum of its weights and a part
    that no word adds. `label` is the number of a class to explain in place of the predicted one.
    """
    if not isinstance(model, NgramsForSequenceClassification):
        raise InputError(f"Only ngrams can list its words' weights, and this is a {type(model).__name__}. Use Captum.")
    return sparse_form(model, tokenizer).explain(texts, label, top)
