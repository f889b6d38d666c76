"""Which words made an n-gram model decide as it did. The model is linear, so the account is exact."""

from collections import defaultdict
from typing import Any

import torch

from audience_reg.data.decision import Outputs
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.models.ngrams import NgramsForSequenceClassification
from audience_reg.models.token_columns import Texts, token_column
from audience_reg.models.tokenizer import INSIDE, RESERVED_NGRAMS


@torch.no_grad()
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
    encoder = model.model
    head = model.classifier.weight.float()
    explained = []
    for ids in token_column(tokenizer, texts).to_pylist():
        input_ids = torch.tensor([ids], device=model.device)
        own, paired = (part[0].float() @ head[:, :-1].T for part in encoder.by_position(encoder.terms(input_ids)))
        paired[2:] /= 2  # the first word's pair is with the start token
        parts = own + paired
        parts[1:-1] += paired[2:]
        logits = model.classifier.bias + head[:, -1]  # of a text without words
        if model.has_prior:
            weight = encoder.evidence(input_ids)
            logits = head.new_tensor(model.config.uninformed_logits).lerp(logits, weight)
            parts *= weight
        outputs = Outputs.of((logits + parts.sum(0)).cpu().numpy(), model.config)
        weights = parts[:, outputs.best if label is None else label]
        if outputs.task == SINGLE_LABEL:
            weights = weights - (parts.sum(1) - weights) / (model.num_labels - 1)
        words = _by_word(tokenizer.convert_ids_to_tokens(ids), weights.tolist())
        words.sort(key=lambda word: -abs(word[1]) if outputs.task == REGRESSION else -word[1])
        explained.append(words[:top])
    return explained


def _by_word(tokens: list[str], weights: list[float]) -> list[tuple[str, float]]:
    """Join the pieces of a word, and add up its occurrences."""
    totals: dict[str, float] = defaultdict(float)
    rest = ""
    pending = 0.0
    for token, weight in zip(reversed(tokens), reversed(weights), strict=True):
        rest = token.removeprefix(INSIDE) + rest
        pending += weight
        if not token.startswith(INSIDE):
            totals[rest] += pending
            rest = ""
            pending = 0.0
    return [(word, weight) for word, weight in totals.items() if weight or word not in RESERVED_NGRAMS]
