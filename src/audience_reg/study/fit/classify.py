"""Run a text classifier over texts."""

import numpy as np
import pyarrow.compute as pc
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, TASKS, activate
from audience_reg.errors import InputError
from audience_reg.models import token_column
from audience_reg.models.decision import leaned
from audience_reg.models.loading import padding_side
from audience_reg.models.pooling import classify_and_pool
from audience_reg.models.token_columns import Texts, pad_ids
from audience_reg.parallel import blocks, progress


@torch.no_grad()
def classify(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Texts,
    *,
    pooling: str | None = "max",
    batch_size: int = 32,
    lean: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Scores (n, C) and article vectors (n, D). Texts of like length share a batch.

    With `lean`, the largest score is the model's decision. Without it, they are the scores that `pipeline` would give.
    """
    ids = token_column(tokenizer, texts)
    if not len(ids):
        return np.zeros((0, model.config.num_labels), np.float32), np.zeros((0, 0), np.float32)
    longest_first = np.argsort(-pc.list_value_length(ids).to_numpy(), kind="stable")
    rows = ids.to_numpy()  # a view for each text
    side = padding_side(model, tokenizer)

    logits = []
    vectors = []
    model.eval()
    for block in progress("Predicting", blocks(len(ids), batch_size)):
        batch = pad_ids(rows[longest_first[block]], tokenizer.pad_token_id, side)
        output, pooled = classify_and_pool(model, {name: one.to(model.device) for name, one in batch.items()}, pooling)
        logits.append(output.logits.float().cpu())
        vectors.append(pooled.float().cpu())

    places = np.argsort(longest_first)
    scores = activate(torch.cat(logits).numpy()[places], _task_in_pipeline(model.config))
    if not np.isfinite(scores).all():
        raise InputError("The model's predictions are not numbers: its training diverged. Lower learning_rate.")
    if lean:
        scores = leaned(scores, model.config)
    return scores, torch.cat(vectors).numpy()[places]


def _task_in_pipeline(config: PreTrainedConfig) -> str:
    """`pipeline` squashes a lone logit, unless the config says that it is a regression's."""
    task = TASKS.get(config.problem_type, SINGLE_LABEL)
    return MULTI_LABEL if config.num_labels == 1 and task != REGRESSION else task
