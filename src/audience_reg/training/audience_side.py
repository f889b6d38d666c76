"""The audience paper's way: a user encoder and a projection that are trained beside the classifier."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from audience_reg import losses
from audience_reg.errors import InputError
from audience_reg.storage import check_version
from audience_reg.training import frozen, user_encoders
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size
from audience_reg.training.batching import pad_in_groups
from audience_reg.training.collator import AudienceCollator, Collate
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.users import BLOCK, Users, UserTable, UserVectors, tokenize

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER = "audience"


def choose_users(users: Users, audiences: list[Any], size: int | None) -> list[list[Any]]:
    """Each row's users, or an error that says why no row has any."""
    chosen = users.choose(audiences, size)
    unknown = users.unknown(audiences) if isinstance(users, UserTable) else set()
    if any(chosen):
        if unknown:
            logger.warning("%d ids in `audience_ids` match no user in `users`, and are left out.", len(unknown))
        return chosen
    if not any(audience is not None and len(audience) for audience in audiences):
        cause = f"`{users.column}` is empty in all {len(audiences)} training rows that were read"
    elif unknown:
        cause = f"the ids in `audience_ids`, such as {min(unknown)!r}, match no user with text in `users`"
    elif isinstance(users, UserVectors):
        cause = "the ids in `audience_ids` match no user that the graph encoder knows"
    else:
        cause = "every user's text is empty"
    raise InputError(
        f"No training row has an audience: {cause}. "
        "To train without users, set article_user_weight and user_user_weight to 0."
    )


class AudienceSide(nn.Module):
    """Gives the two audience losses for a batch's article vectors.

    `encoder` is trained, and is None when users' vectors are fixed; `frozen` supplies those.
    """

    def __init__(
        self,
        args: AudienceTrainingArguments,
        classifier: nn.Module,
        tokenizer: Any,
        *,
        users: Users,
        chosen: list[list[Any]],
        user_encoder: Any,
        user_tokenizer: Any,
        article_width: int,
        checkpoint: Path | None,
    ) -> None:
        super().__init__()
        self.users, self.audience_size = users, audience_size(args)
        self.encoder: user_encoders.TextUserEncoder | None = None
        self.frozen: frozen.FrozenUsers | None = None
        self.words: list[str] = []
        self._frozen_copy: dict[str, Tensor] = {}
        example = next(chain.from_iterable(chosen))

        if isinstance(users, UserVectors):
            if user_encoder is not None:
                raise InputError("`users` already gives each user a vector, so leave out `user_encoder`.")
            self.frozen = frozen.FrozenUsers(users, None, example)
        elif hasattr(user_encoder, "encode") and not isinstance(user_encoder, str):
            self.frozen = frozen.FrozenUsers(users, frozen.cached_sentence_encoder(user_encoder), example)
        else:
            if user_encoder is None:
                encoder = self._copy_classifier(args, classifier, user_tokenizer or tokenizer, chosen, checkpoint)
            else:
                backbone, self.tokenizer = user_encoders.load_encoder(
                    user_encoder, user_tokenizer, classifier, tokenizer
                )
                encoder = user_encoders.TextUserEncoder(backbone, args.user_pooling or "mean")
            if self.tokenizer is None:
                raise InputError("Users' text needs a tokenizer. Pass it as `processing_class=`.")
            self.max_length = args.max_user_length or user_encoders.length_limit(encoder.backbone, self.tokenizer)
            if self.max_length > user_encoders.positions(encoder.backbone):
                limit = user_encoders.positions(encoder.backbone)
                raise InputError(f"max_user_length is {self.max_length}, and the user encoder reads {limit} tokens.")
            self.tokenizer = copy.deepcopy(self.tokenizer)  # or the saved classifier's would keep users' truncation
            if checkpoint and not _has_encoder(checkpoint):  # version 1 trained a projection onto a frozen encoder
                if user_encoder is None:  # a resumed classifier has moved on, so checkpoints keep where it started
                    self._frozen_copy = encoder.state_dict(prefix="frozen.")
                    _restore(self._frozen_copy, checkpoint)
                cache = frozen.cached_backbone(encoder, self.tokenizer, self.max_length)
                self.frozen = frozen.FrozenUsers(users, cache, example)
            else:
                self.encoder = encoder.to(args.device)
                for weight in self.encoder.parameters():  # half precision would round most updates away
                    weight.data = weight.data.float() if weight.requires_grad else weight.data

        width = self.frozen.width if self.frozen else self._encoder_width(example, args.device)
        foreign = self.frozen is not None and not self._frozen_copy
        self.projection = nn.Linear(article_width, width, bias=False) if foreign or width != article_width else None
        if self.frozen and args.article_user_weight == 0:
            raise InputError(
                "With fixed user vectors the user–user loss is a constant, and article_user_weight is 0, "
                "so users would teach nothing. Give article_user_weight a value above 0."
            )
        self.to(args.device)

    def _copy_classifier(
        self, args: Any, classifier: nn.Module, tokenizer: Any, chosen: list[list[Any]], checkpoint: Path | None
    ) -> user_encoders.TextUserEncoder:
        by_word = user_encoders.reads_words(tokenizer)
        backbone = user_encoders.copy_backbone(classifier, share_frozen=not by_word)
        if checkpoint:
            self.words = _read_description(checkpoint)["words"]
        elif by_word and isinstance(backbone.get_input_embeddings(), nn.Embedding):  # an adapter cannot grow
            self.words = user_encoders.unknown_words(tokenizer, self._texts(chosen))
        self.tokenizer = user_encoders.add_words(backbone, tokenizer, self.words) if self.words else tokenizer
        return user_encoders.TextUserEncoder(backbone, args.user_pooling or args.article_pooling)

    def _texts(self, chosen: list[list[Any]]) -> Iterator[str]:
        assert not isinstance(self.users, UserVectors)
        keys = list(dict.fromkeys(chain.from_iterable(chosen)))
        for start in range(0, len(keys), BLOCK):
            yield from self.users.texts(keys[start : start + BLOCK])

    @torch.no_grad()
    def _encoder_width(self, example: Any, device: torch.device) -> int:
        assert self.encoder is not None
        [group], _ = pad_in_groups(tokenize(self.tokenizer, list(self._texts([[example]])), self.max_length), 0, 0)
        return self.encoder.eval()([{name: part.to(device) for name, part in group.items()}]).shape[-1]

    def collator(self, given: AudienceCollator, device: torch.device) -> Collate:
        if self.encoder is None:
            return frozen.FrozenCollator(given, self.users.column)
        # Small calls cost a CPU little. They leave a GPU idle, and the word models spend their time per call.
        if user_encoders.reads_words(self.tokenizer) and getattr(self.encoder.backbone, "pools_text", False):
            call_cost = 32768
        else:
            call_cost = 64 if device.type == "cpu" else 2048
        given.read_users(self.users, self.tokenizer, self.audience_size, self.max_length, call_cost)
        return given

    def sum_all(self, chosen: list[list[Any]], show_progress: bool) -> np.ndarray | None:
        if self.frozen is None:
            return None
        progress = partial(tqdm, desc="Encoding users", unit="block", delay=1, disable=not show_progress)
        return self.frozen.sums(chosen, together=True, progress=progress)

    def forward(self, articles: Tensor, audience: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(B, D) → each article's two losses, and its audience's summed unit vectors and size."""
        if self.projection is not None:
            articles = self.projection(articles.to(self.projection.weight.dtype))
        if self.frozen is not None:
            packed = audience.get("sums")
            if packed is None:
                chosen = self.users.choose(audience["members"], self.audience_size)
                with torch.autocast(articles.device.type, enabled=False):
                    packed = torch.from_numpy(self.frozen.sums(chosen)).to(articles.device)
            sums = losses.AudienceSums(packed[:, :-2], packed[:, -2], packed[:, -1])
        else:
            assert self.encoder is not None
            vectors = self.encoder(audience["groups"]) if audience["groups"] else articles.new_zeros(articles.shape)
            # Unlike indexing, this adds up the gradients of a repeated user in a fixed order.
            sums = losses.sum_audiences(nn.functional.embedding(audience["index"], vectors), audience["mask"])
        return (
            losses.article_user_loss_from_sums(articles, sums),
            losses.user_user_loss_from_sums(sums),
            sums.total.detach(),
            sums.size,
        )

    def _changing_weights(self) -> dict[str, Tensor]:
        fixed = {id(weight) for weight in self.parameters() if not weight.requires_grad}
        tensors = {id(tensor): (name, tensor) for name, tensor in self.state_dict(keep_vars=True).items()}
        return dict(entry for identity, entry in tensors.items() if identity not in fixed)  # tied weights once

    def save(self, checkpoint: Path) -> None:
        folder = checkpoint / FOLDER
        folder.mkdir(exist_ok=True)
        tensors = {name: tensor.detach().contiguous() for name, tensor in self._changing_weights().items()}
        tensors |= {name: tensor.clone() for name, tensor in self._frozen_copy.items()}
        save_file(tensors, folder / "weights.safetensors")
        description = {"format_version": FORMAT_VERSION, "words": self.words}
        (folder / "audience.json").write_text(json.dumps(description), encoding="utf-8")

    def load(self, checkpoint: Path) -> None:
        _restore(self._changing_weights(), checkpoint)


def is_joint(checkpoint: Path | None) -> bool:
    """Whether a checkpoint holds weights that were trained beside the classifier."""
    return checkpoint is not None and (checkpoint / FOLDER).is_dir()


def _has_encoder(checkpoint: Path) -> bool:
    _read_description(checkpoint)
    with safe_open(checkpoint / FOLDER / "weights.safetensors", "pt") as file:
        return any(name.startswith("encoder.") for name in file.keys())  # noqa: SIM118 (it is no dict)


def _read_description(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / FOLDER / "audience.json"
    if not path.exists():
        raise InputError(
            f"{checkpoint} holds no user encoder, so it is not a checkpoint of this kind of run. "
            "To start from its classifier, load that with `from_pretrained` and train without resuming."
        )
    description = json.loads(path.read_text(encoding="utf-8"))
    check_version(checkpoint, description["format_version"], FORMAT_VERSION)
    return description


@torch.no_grad()
def _restore(tensors: Mapping[str, Tensor], checkpoint: Path) -> None:
    _read_description(checkpoint)
    saved = load_file(checkpoint / FOLDER / "weights.safetensors")
    for name, tensor in tensors.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise InputError(f"{checkpoint} was made with another user encoder: {name} does not match.")
        tensor.copy_(saved[name])


class JointModel(nn.Module):
    """The classifier and the audience side as one module, so that both are synchronised, autocast and clipped."""

    def __init__(self, classifier: nn.Module, side: AudienceSide, pooling: str) -> None:
        super().__init__()
        self.classifier, self.side, self.pooling = classifier, side, pooling

    def forward(self, audience: Mapping[str, Any] | None = None, **inputs: Any) -> Any:
        """The classifier's output, and what `AudienceSide` gives if there are users."""
        if audience is None:
            return self.classifier(**inputs), None
        output, articles = classify_and_pool(self.classifier, inputs, self.pooling)
        return output, self.side(articles, audience)
