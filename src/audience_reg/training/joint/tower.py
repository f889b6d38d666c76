"""The user tower: a user encoder and a projection, which are trained beside the classifier."""

import copy
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg import losses
from audience_reg.data.audiences import Audiences
from audience_reg.errors import InputError
from audience_reg.models.loading import reads_words
from audience_reg.models.pooling import backbone_of
from audience_reg.models.token_columns import tokenize
from audience_reg.parallel import blocks
from audience_reg.storage import check_version
from audience_reg.training.arguments import AudienceTrainingArguments
from audience_reg.training.checkpoints import JOINT_FOLDER
from audience_reg.training.loss import AudienceLoss, on_device_of, per_article
from audience_reg.training.targets.encoders import (
    Encode,
    TextEncoder,
    cached_encoder,
    encodes_itself,
    in_blocks,
    load_encoder,
    pad_in_groups,
    predicting,
    reading_length,
)
from audience_reg.training.targets.table import Encoders
from audience_reg.training.targets.users import UserVectors

FORMAT_VERSION = 1
WEIGHTS = "weights.safetensors"
DESCRIPTION = "audience.json"
# How many padding tokens it is worth to save one call of the user encoder.
CPU_CALL_COST = 64  # small calls cost a CPU little
GPU_CALL_COST = 2048  # they leave a GPU idle
WORD_MODEL_CALL_COST = 32768  # the CNN and HAN spend their time per call
MAX_USER_WORDS = 50_000


class UserTower(nn.Module):
    """Gives the cosine losses for a batch's article vectors.

    Users' vectors come from the `encoder` or the `user_module`. Without either, they are fixed, and are made once.

    Attributes:
        encoder: A text encoder that is trained.
        user_module: The caller's own module from ids to vectors, which is trained.
        projection: A learned map from articles into the users' space, where the two differ.
        words: What the encoder's vocabulary has beyond the classifier's.
        frozen_copy: The weights of a frozen copy of the classifier, which a checkpoint must keep.
    """

    def __init__(
        self,
        args: AudienceTrainingArguments,
        classifier: nn.Module,
        encoders: Encoders,
        vectors: UserVectors | None,
        audiences: Audiences,
        article_width: int,
        checkpoint: Path | None,
    ) -> None:
        super().__init__()
        self.encoder: TextEncoder | None = None
        self.user_module: nn.Module | None = None
        self.projection: nn.Linear | None = None
        self.words, saved = _read(checkpoint) if checkpoint else ([], {})
        self.frozen_copy = {name: weight for name, weight in saved.items() if name.startswith("frozen.")}
        self._vectors = vectors
        self._encode_fixed: Encode | None = None
        given = encoders.user_encoder
        # Some runs of format version 1 trained only the projection, and they resume that way.
        is_frozen = checkpoint is not None and all(name.startswith(("projection.", "frozen.")) for name in saved)

        if vectors and given is not None:
            raise InputError("`users` already gives each user a vector, so leave out `user_encoder`.")
        if vectors and vectors.is_trainable and not is_frozen:
            self.user_module = vectors.encoder
        elif vectors:
            self._encode_fixed = vectors.encode
        elif encodes_itself(given):
            self._encode_fixed = cached_encoder(given)
        else:
            encoder = self._new_encoder(args, classifier, encoders, audiences, is_new=checkpoint is None)
            if self.frozen_copy:  # the resumed classifier has moved on, so checkpoints keep where it started
                encoder.load_state_dict({name.removeprefix("frozen."): one for name, one in self.frozen_copy.items()})
            if is_frozen:
                self._encode_fixed = cached_encoder(
                    encoder.backbone, self._tokenizer, pooling=encoder.pooling, max_length=self._max_length
                )
            else:
                self.encoder = encoder
                for weight in encoder.parameters():
                    if weight.requires_grad:
                        weight.data = weight.data.float()  # half precision would round most updates away
        self.to(args.device)

        self.read(audiences)
        with predicting(self):
            width = self._encode(np.array([0])).shape[1]
        if width != article_width or (self.encoder is None and not self.frozen_copy):
            self.projection = nn.Linear(article_width, width, bias=False).to(args.device)

    def read(self, audiences: Audiences) -> None:
        """Get these users ready: tokenize their texts for a trained encoder, or make their fixed vectors."""
        self.audiences = audiences
        keys: Any = audiences.user_ids if self._vectors else audiences.texts
        if self.encoder:
            texts = (keys[part].to_pylist() for part in blocks(len(keys)))
            tokens = (tokenize(self._tokenizer, block, self._max_length) for block in texts)
            self._tokens = pa.concat_arrays([pa.array(block, pa.large_list(pa.int32())) for block in tokens])
        elif self._encode_fixed:
            self._fixed = in_blocks(self._encode_fixed, keys)

    def forward(
        self, articles: Tensor, numbers: np.ndarray, own_loss: AudienceLoss | None
    ) -> tuple[Tensor, losses.AudienceSums]:
        """For the (B, width) vectors of the articles with these `numbers`: (B,) article–user losses, and the sums."""
        if self.projection:
            articles = self.projection(articles.to(self.projection.weight.dtype))
        distinct, index, is_user = self.audiences.take(numbers).padded()
        vectors = self._encode(distinct) if len(distinct) else articles.new_zeros(articles.shape)
        # Unlike indexing, this adds up the gradients of a repeated user in a fixed order.
        users = nn.functional.embedding(on_device_of(index, vectors), vectors).to(articles.device)
        mask = on_device_of(is_user, articles)
        sums = losses.sum_audiences(users, mask)
        if own_loss:
            return per_article(own_loss, articles, users, mask), sums
        return losses.article_user_loss_from_sums(articles, sums), sums

    def _encode(self, users: np.ndarray) -> Tensor:
        """(users, D)."""
        if self._encode_fixed:
            return torch.from_numpy(self._fixed[users])
        if not self.encoder:
            return self._vectors.encode_for_training(self.audiences.user_ids.take(users).to_pylist())  # type: ignore[union-attr]
        tokens = self._tokens.take(users).to_numpy(zero_copy_only=False)
        groups, places = pad_in_groups(tokens, self._tokenizer.pad_token_id or 0, self._call_cost)
        vectors = self.encoder(groups)
        return vectors[on_device_of(places, vectors)]

    def _new_encoder(
        self,
        args: AudienceTrainingArguments,
        classifier: nn.Module,
        encoders: Encoders,
        writers: Audiences,
        *,
        is_new: bool,
    ) -> TextEncoder:
        """`user_encoder`, or else a copy of the classifier's backbone. It also settles how users' text is read."""
        tokenizer = encoders.tokenizer_for_users(classifier)
        if encoders.user_encoder is not None:
            backbone, tokenizer = load_encoder(encoders.user_encoder, tokenizer)
            pooling = args.user_pooling or "mean"
        else:
            # A word model's copy also learns its users' words. Otherwise, weights that LoRA leaves frozen are shared.
            original = backbone_of(classifier)
            can_grow = reads_words(tokenizer)
            shared = {} if can_grow else {id(one): one for one in original.parameters() if not one.requires_grad}
            backbone = copy.deepcopy(original, shared)
            pooling = args.user_pooling or args.article_pooling or "max"
            if is_new and can_grow and isinstance(backbone.get_input_embeddings(), nn.Embedding):  # and no adapter
                self.words = _unknown_words(tokenizer, map(str, writers.texts or ()))
            if self.words:
                tokenizer = _add_words(backbone, tokenizer, self.words)

        self._max_length = reading_length(backbone, tokenizer, args.max_user_length)
        self._tokenizer: Any = copy.deepcopy(tokenizer)  # or the saved classifier's would keep users' truncation
        self._call_cost = CPU_CALL_COST if args.device.type == "cpu" else GPU_CALL_COST
        if reads_words(tokenizer) and getattr(backbone, "pools_text", False):
            self._call_cost = WORD_MODEL_CALL_COST
        return TextEncoder(backbone, pooling)

    def save(self, checkpoint: Path) -> None:
        folder = checkpoint / JOINT_FOLDER
        folder.mkdir(exist_ok=True)
        weights = self._changing_weights() | self.frozen_copy
        save_file(
            {name: one.detach().to("cpu", copy=True).contiguous() for name, one in weights.items()}, folder / WEIGHTS
        )
        description = {"format_version": FORMAT_VERSION, "words": self.words}
        (folder / DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")

    @torch.no_grad()
    def load(self, checkpoint: Path) -> None:
        _, saved = _read(checkpoint)
        for name, tensor in self._changing_weights().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise InputError(f"{checkpoint} was made with another user encoder: {name} does not match.")
            tensor.copy_(saved[name])

    def _changing_weights(self) -> dict[str, Tensor]:
        """The state that training changes. A tied weight appears once."""
        fixed = {weight for weight in self.parameters() if not weight.requires_grad}
        names = {tensor: name for name, tensor in self.state_dict(keep_vars=True).items()}
        return {name: tensor for tensor, name in names.items() if tensor not in fixed}


def _read(checkpoint: Path) -> tuple[list[str], dict[str, Tensor]]:
    """The words that a checkpoint's user encoder added, and its weights."""
    folder = checkpoint / JOINT_FOLDER
    if not (folder / DESCRIPTION).exists():
        raise InputError(
            f"{checkpoint} holds no user encoder, so it is not a checkpoint of this kind of run. "
            "To start from its classifier, load that with `from_pretrained` and train without resuming."
        )
    description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    check_version(checkpoint, description["format_version"], FORMAT_VERSION)
    return description["words"], load_file(folder / WEIGHTS)


def _unknown_words(tokenizer: PreTrainedTokenizerFast, texts: Iterable[str]) -> list[str]:
    """Words that the tokenizer lacks and that at least two users wrote, most common first."""
    backend = tokenizer.backend_tokenizer
    counts: Counter[str] = Counter()
    for text in texts:
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        counts.update(dict(backend.pre_tokenizer.pre_tokenize_str(text)).keys() if backend.pre_tokenizer else {text})
    repeated = sorted((-counts[word], word) for word in counts.keys() - tokenizer.get_vocab() if counts[word] > 1)
    return [word for _, word in repeated[:MAX_USER_WORDS]]


def _add_words(
    backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, words: list[str]
) -> PreTrainedTokenizerFast:
    """Give a user encoder a fresh vector for each word, and a new tokenizer. The classifier never gets them."""
    known = backbone.get_input_embeddings().weight
    first = max(len(known), len(tokenizer))
    scale = known.std().item()
    weight = backbone.resize_token_embeddings(first + len(words), mean_resizing=False).weight
    nn.init.normal_(weight.data[first:], std=scale)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= tokenizer.get_vocab() | {word: number for number, word in enumerate(words, first)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        model_max_length=tokenizer.model_max_length,
        split_special_tokens=tokenizer.split_special_tokens,
        **tokenizer.special_tokens_map,
    )
