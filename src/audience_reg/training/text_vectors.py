"""Texts as a pretrained encoder sees them: a view for the teacher, and a way to read users."""

import copy
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm

from audience_reg.errors import InputError
from audience_reg.training import frozen
from audience_reg.training.pooling import backbone_of
from audience_reg.training.user_encoders import TextUserEncoder, length_limit, load_encoder, positions

VIEW_TOKENS = 128  # the start of an article tells its topic, at a fraction of the cost
BLOCK = 512


def is_pretrained(model: Any) -> bool:
    """Whether the classifier was loaded with an encoder that knows more than these training rows."""
    backbone = backbone_of(model)
    config = getattr(model, "config", None)
    from_scratch = getattr(backbone, "pools_text", False) and not getattr(config, "sub_configs", None)
    return bool(getattr(config, "name_or_path", "")) and backbone is not model and not from_scratch


def is_whole(model: Any) -> bool:
    """Whether one process can run the model alone, which sharding by FSDP or DeepSpeed rules out."""
    return not any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")
        for weight in model.parameters()
    )


def text_encoder(
    encoder: Any,
    tokenizer: Any = None,
    *,
    pooling: str = "mean",
    max_length: int | None = None,
    most: int | None = None,
) -> Callable[[list[str]], np.ndarray]:
    """A cached function from texts to vectors. `encoder` is a Hub id, a folder, a model, or has `encode(texts)`."""
    named = isinstance(encoder, str | os.PathLike)
    if not named and hasattr(encoder, "encode"):
        return frozen.cached_sentence_encoder(encoder)
    backbone, tokenizer = load_encoder(encoder, tokenizer, None, None)
    if tokenizer is None:
        raise InputError("Users' text needs a tokenizer. Pass it as `processing_class=` or `user_tokenizer=`.")
    if max_length and max_length > positions(backbone):
        raise InputError(f"max_user_length is {max_length}, and the user encoder reads {positions(backbone)} tokens.")
    limit = max_length or min(length_limit(backbone, tokenizer), most or 10**9)
    # A copy of the tokenizer, or the saved classifier's would keep this truncation.
    return frozen.cached_backbone(TextUserEncoder(backbone, pooling), copy.deepcopy(tokenizer), limit, move=named)


def encode_texts(encoder: Any, texts: Any, tokenizer: Any = None, *, quiet: bool = False) -> np.ndarray:
    """(n, D) vectors of the start of each text, for `AudienceTeacher.fit(text_vectors=...)`."""
    encode, parts = text_encoder(encoder, tokenizer, most=VIEW_TOKENS), []
    for start in tqdm(range(0, len(texts), BLOCK), "Reading articles", delay=2, leave=False, disable=quiet or None):
        block = texts[start : start + BLOCK]
        block = block.to_pylist() if hasattr(block, "to_pylist") else block
        parts.append(np.asarray(encode([(text or "")[: 16 * VIEW_TOKENS] or "." for text in block]), np.float32))
    return np.concatenate(parts)
