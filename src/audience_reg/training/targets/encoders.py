"""Pretrained encoders, which give the teacher a view of the articles and can read users' text."""

import copy
import os
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedTokenizerBase

from audience_reg.data.audience_data import Encoder
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models.loading import length_limit, max_positions
from audience_reg.models.pooling import backbone_of, head_pooling
from audience_reg.parallel import blocks, progress
from audience_reg.training import processes
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.targets.embedding_cache import Encode, cached_backbone, cached_sentence_encoder
from audience_reg.training.targets.user_encoders import TextUserEncoder, load_encoder

EncoderSource: TypeAlias = str | os.PathLike[str] | nn.Module | Encoder  # a Hub id, a folder, a model, or has `encode`

VIEW_TOKENS = 128  # the start of an article tells its topic, at a fraction of the cost
CHARACTERS_PER_TOKEN = 16  # at the most, so that cutting a text before it is tokenized loses nothing
BLOCK = 512


@dataclass(frozen=True)
class Encoders:
    """What the trainer was given to read texts with. The fields are its arguments, and `tokenizer` the classifier's."""

    tokenizer: PreTrainedTokenizerBase | None = None
    user_encoder: EncoderSource | None = None
    user_tokenizer: PreTrainedTokenizerBase | None = None
    text_encoder: EncoderSource | bool | None = None

    def for_articles(self) -> partial[np.ndarray] | None:
        """`text_encoder`, as a function of the articles' texts. None unless it names an encoder."""
        if self.text_encoder is None or isinstance(self.text_encoder, bool):
            return None
        return partial(encode_texts, self.text_encoder)

    def for_users(self, model: nn.Module, args: AudienceTrainingArguments, *, sharded: bool) -> Encode | None:
        """What reads users' text: `user_encoder`, or with `freeze_user_encoder=True` the classifier's backbone."""
        encoder = self.user_encoder
        tokenizer = self.user_tokenizer
        pooling = args.user_pooling or "mean"
        if encoder is None:
            if not args.freeze_user_encoder:
                return None
            if sharded:
                raise InputError("A sharded classifier cannot encode users. Leave freeze_user_encoder unset.")
            encoder = backbone_of(model)
            tokenizer = tokenizer or self.tokenizer
            pooling = args.user_pooling or args.article_pooling or head_pooling(model)
        elif getattr(encoder, "name_or_path", None) in ("", getattr(model, "name_or_path", "")):
            tokenizer = tokenizer or self.tokenizer
        return _text_encoder(encoder, tokenizer, pooling=pooling, max_length=args.max_user_length)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or DeepSpeed has spread the model over processes, so that one cannot run it alone."""
    return any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")
        for weight in model.parameters()
    )


def encode_texts(encoder: EncoderSource, texts: pa.Array | list[str]) -> np.ndarray:
    """(n, D) vectors of the start of each text, for `AudienceTeacher.fit(text_vectors=...)`."""
    encode = _text_encoder(encoder, None, at_most=VIEW_TOKENS)

    def encode_block(block: slice) -> np.ndarray:
        starts = [(text or ".")[: CHARACTERS_PER_TOKEN * VIEW_TOKENS] for text in as_list(texts[block])]
        return np.asarray(encode(starts), np.float32)

    jobs = blocks(len(texts), BLOCK)
    return np.concatenate(list(progress("Reading articles", processes.share(encode_block, jobs), total=len(jobs))))


def _text_encoder(
    encoder: EncoderSource,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    pooling: str = "mean",
    max_length: int | None = None,
    at_most: int | None = None,
) -> Encode:
    """A cached function from texts to vectors. It reads `max_length` tokens, or else its own limit up to `at_most`."""
    is_name = isinstance(encoder, str | os.PathLike)
    if not is_name and hasattr(encoder, "encode"):
        return cached_sentence_encoder(encoder)
    backbone, tokenizer = load_encoder(encoder, tokenizer)
    limit = reading_length(backbone, tokenizer, max_length)
    if at_most and not max_length:
        limit = min(limit, at_most)
    own_tokenizer = copy.deepcopy(tokenizer)  # or the saved classifier's would keep this truncation
    return cached_backbone(TextUserEncoder(backbone, pooling), own_tokenizer, limit, move=is_name)


def reading_length(backbone: nn.Module, tokenizer: PreTrainedTokenizerBase | None, max_user_length: int | None) -> int:
    """How many tokens of a user's text this encoder reads."""
    if tokenizer is None:
        raise InputError("Users' text needs a tokenizer. Pass it as `processing_class=` or `user_tokenizer=`.")
    positions = max_positions(backbone)
    if max_user_length and max_user_length > positions:
        raise InputError(f"max_user_length is {max_user_length}, and the user encoder reads {positions} tokens.")
    return max_user_length or length_limit(backbone, tokenizer)
