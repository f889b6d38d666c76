"""The user tower: a user encoder and a projection, which are trained beside the classifier."""

import copy
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from audience_reg import losses
from audience_reg.errors import InputError
from audience_reg.models.loading import reads_words
from audience_reg.models.pooling import backbone_of, run_and_pool
from audience_reg.parallel import blocks
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size
from audience_reg.training.batching import pad_in_groups
from audience_reg.training.collator import AudienceCollator, Collate, index_users
from audience_reg.training.joint import checkpoints, vocabulary
from audience_reg.training.joint.fixed_users import FixedUsers, FixedUsersCollator
from audience_reg.training.label_losses import Output
from audience_reg.training.loss import AudienceLoss, CosineTerms, per_article
from audience_reg.training.targets.embedding_cache import cached_backbone, cached_sentence_encoder
from audience_reg.training.targets.encoders import Encoders, reading_length
from audience_reg.training.targets.user_encoders import TextUserEncoder, load_encoder
from audience_reg.training.targets.users import BLOCK, Key, Keys, Users, UserVectors, tokenize

# How many padding tokens it is worth to save one call of the user encoder.
CPU_CALL_COST = 64  # small calls cost a CPU little
GPU_CALL_COST = 2048  # they leave a GPU idle
WORD_MODEL_CALL_COST = 32768  # the CNN and HAN spend their time per call


class UserTower(nn.Module):
    """Gives the two cosine losses for a batch's article vectors.

    Attributes:
        encoder: The trained user encoder, or None where users' vectors are given.
        user_module: The caller's own module from ids to vectors, which is trained in its place.
        fixed_users: Supplies those given vectors.
        projection: A learned map from articles into the users' space, where the two differ.
        words: What the encoder's vocabulary has beyond the classifier's.
        frozen_copy: The weights of a frozen copy of the classifier, which a checkpoint must keep.
    """

    def __init__(
        self,
        args: AudienceTrainingArguments,
        classifier: nn.Module,
        encoders: Encoders,
        users: Users,
        chosen: list[Keys],
        article_width: int,
        checkpoint: Path | None,
        audience_loss: AudienceLoss | None,
    ) -> None:
        super().__init__()
        self.audience_loss = audience_loss
        self.user_module: nn.Module | None = None
        self.users = users
        self.audience_size = audience_size(args)
        self.encoder: TextUserEncoder | None = None
        self.fixed_users: FixedUsers | None = None
        self.words: list[str] = []
        self.frozen_copy: dict[str, Tensor] = {}
        some_user = next(chain.from_iterable(chosen))
        given = encoders.user_encoder

        if isinstance(users, UserVectors):
            if given is not None:
                raise InputError("`users` already gives each user a vector, so leave out `user_encoder`.")
            if users.is_trainable and (checkpoint is None or checkpoints.has_weights(checkpoint, "user_module.")):
                self.user_module = users.encoder.to(args.device)
            else:
                self.fixed_users = FixedUsers(users, None, some_user)
        elif hasattr(given, "encode") and not isinstance(given, str):
            self.fixed_users = FixedUsers(users, cached_sentence_encoder(given), some_user)
        else:
            encoder = self._new_encoder(args, classifier, encoders, chosen, checkpoint)
            if checkpoint and not checkpoints.has_weights(checkpoint, "encoder."):
                self._freeze(encoder, checkpoint, some_user, is_copy=given is None)
            else:
                self.encoder = _in_full_precision(encoder.to(args.device))

        width = self.fixed_users.width if self.fixed_users else self._encoder_width(some_user, args.device)
        is_other_space = self.encoder is None and not self.frozen_copy
        needs_projection = is_other_space or width != article_width
        self.projection = nn.Linear(article_width, width, bias=False) if needs_projection else None
        self.to(args.device)

    def forward(self, articles: Tensor, audience: Mapping[str, Any]) -> CosineTerms:
        """`articles` is (B, D), and `audience` is the collator's."""
        if self.projection is not None:
            articles = self.projection(articles.to(self.projection.weight.dtype))
        if self.fixed_users is not None:
            sums = self.fixed_users.of_batch(audience, self.audience_size, articles.device)
            users = sums.total[:, None]  # only each audience's sum is kept
            mask = sums.size[:, None] > 0
        else:
            users, mask = self._encode_users(audience, articles)
            sums = losses.sum_audiences(users, mask)
        if self.audience_loss is None:
            article_user = losses.article_user_loss_from_sums(articles, sums)
        else:
            article_user = per_article(self.audience_loss, articles, users, mask)
        return CosineTerms(article_user, losses.user_user_loss_from_sums(sums), sums)

    def _encode_users(self, audience: Mapping[str, Any], articles: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, S, D) vectors of the batch's users, and the (B, S) mask of the places that hold one."""
        nobody = articles.new_zeros(articles.shape)
        if isinstance(self.users, UserVectors):
            keys, index, mask = index_users(self.users.choose(audience["members"], self.audience_size))
            vectors = self.users.encode_for_training(keys) if keys else nobody
            audience = {"index": torch.from_numpy(index), "mask": torch.from_numpy(mask)}
        else:
            assert self.encoder is not None
            vectors = self.encoder(audience["groups"]) if audience["groups"] else nobody
        # Unlike indexing, this adds up the gradients of a repeated user in a fixed order.
        users = nn.functional.embedding(audience["index"].to(vectors.device), vectors)
        return users, audience["mask"].to(vectors.device)

    def collator(self, given: AudienceCollator, device: torch.device) -> Collate:
        """The collator that gives `forward` its `audience`."""
        if self.encoder is None:
            return FixedUsersCollator(given, self.users.column)
        call_cost = CPU_CALL_COST if device.type == "cpu" else GPU_CALL_COST
        if reads_words(self.tokenizer) and getattr(self.encoder.backbone, "pools_text", False):
            call_cost = WORD_MODEL_CALL_COST
        given.read_users(self.users, self.tokenizer, self.audience_size, self.max_length, call_cost)
        return given

    def changing_weights(self) -> dict[str, Tensor]:
        """The state that training changes. A tied weight appears once."""
        fixed = {id(weight) for weight in self.parameters() if not weight.requires_grad}
        by_identity = {id(tensor): (name, tensor) for name, tensor in self.state_dict(keep_vars=True).items()}
        return dict(entry for identity, entry in by_identity.items() if identity not in fixed)

    def _new_encoder(
        self,
        args: AudienceTrainingArguments,
        classifier: nn.Module,
        encoders: Encoders,
        chosen: list[Keys],
        checkpoint: Path | None,
    ) -> TextUserEncoder:
        """`user_encoder`, or else a copy of the classifier's backbone. It also sets `tokenizer` and `max_length`."""
        if encoders.user_encoder is None:
            given_tokenizer = encoders.user_tokenizer or encoders.tokenizer
            backbone, tokenizer = self._copy_backbone(classifier, given_tokenizer, chosen, checkpoint)
            pooling = args.user_pooling or args.article_pooling or "max"
        else:
            backbone, tokenizer = load_encoder(
                encoders.user_encoder, encoders.user_tokenizer, classifier, encoders.tokenizer
            )
            pooling = args.user_pooling or "mean"
        self.max_length = reading_length(backbone, tokenizer, args.max_user_length)
        self.tokenizer = copy.deepcopy(tokenizer)  # or the saved classifier's would keep users' truncation
        return TextUserEncoder(backbone, pooling)

    def _copy_backbone(
        self, classifier: nn.Module, tokenizer: PreTrainedTokenizerBase, chosen: list[Keys], checkpoint: Path | None
    ) -> tuple[nn.Module, PreTrainedTokenizerBase]:
        """A word model's copy also learns its users' words. Otherwise, weights that LoRA leaves frozen are shared."""
        original = backbone_of(classifier)
        can_grow = reads_words(tokenizer)
        shared = {} if can_grow else {id(one): one for one in original.parameters() if not one.requires_grad}
        backbone = copy.deepcopy(original, shared)
        if checkpoint:
            self.words = checkpoints.added_words(checkpoint)
        elif can_grow and isinstance(backbone.get_input_embeddings(), nn.Embedding):  # an adapter cannot grow
            self.words = vocabulary.unknown_words(tokenizer, self._texts(chosen))
        if self.words:
            tokenizer = vocabulary.add_words(backbone, tokenizer, self.words)
        return backbone, tokenizer

    def _freeze(self, encoder: TextUserEncoder, checkpoint: Path, some_user: Key, *, is_copy: bool) -> None:
        """Resume a run that trained only the projection, as `freeze_user_encoder=True` did in format version 1."""
        if is_copy:  # the resumed classifier has moved on, so checkpoints keep where it started
            self.frozen_copy = encoder.state_dict(prefix="frozen.")
            checkpoints.restore(self.frozen_copy, checkpoint)
        encode = cached_backbone(encoder, self.tokenizer, self.max_length)
        self.fixed_users = FixedUsers(self.users, encode, some_user)

    def _texts(self, chosen: list[Keys]) -> Iterator[str]:
        assert not isinstance(self.users, UserVectors)
        keys = list(dict.fromkeys(chain.from_iterable(chosen)))
        for block in blocks(len(keys), BLOCK):
            yield from self.users.texts(keys[block])

    @torch.no_grad()
    def _encoder_width(self, some_user: Key, device: torch.device) -> int:
        if isinstance(self.users, UserVectors):
            return self.users.encode([some_user]).shape[1]
        assert self.encoder is not None
        tokens = tokenize(self.tokenizer, list(self._texts([[some_user]])), self.max_length)
        [group], _ = pad_in_groups(tokens, pad_id=0, call_cost=0)
        return self.encoder.eval()([{name: part.to(device) for name, part in group.items()}]).shape[-1]


def _in_full_precision(encoder: TextUserEncoder) -> TextUserEncoder:
    """Half precision would round most updates away."""
    for weight in encoder.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return encoder


class JointModel(nn.Module):
    """The classifier and the user tower as one module."""

    def __init__(self, classifier: nn.Module, tower: UserTower, pooling: str | None) -> None:
        super().__init__()
        self.classifier = classifier
        self.tower = tower
        self.pooling = pooling

    def forward(self, audience: Mapping[str, Any] | None = None, **inputs: Any) -> tuple[Output, CosineTerms | None]:
        """The classifier's output, and the cosine losses if the batch has users."""
        if audience is None:
            return self.classifier(**inputs), None
        output, articles = run_and_pool(self.classifier, inputs, self.pooling)
        return output, self.tower(articles, audience)
