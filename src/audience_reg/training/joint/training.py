"""Fit a jointly trained user encoder into a `Trainer`."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import DistributedDataParallelKwargs
from torch import nn
from transformers import Trainer

from audience_reg import losses
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData
from audience_reg.data.audiences import Audiences
from audience_reg.errors import InputError
from audience_reg.models.pooling import classify_and_pool
from audience_reg.training import compat
from audience_reg.training.arguments import audience_size
from audience_reg.training.joint.tower import UserTower
from audience_reg.training.loss import RunningMeans
from audience_reg.training.plan import Plan
from audience_reg.training.targets.audiences import source_kind
from audience_reg.training.targets.first_pass import RowReader
from audience_reg.training.targets.users import UserVectors, as_users
from audience_reg.training.training_set import TrainingSet

logger = logging.getLogger(__name__)

WAYS_OUT = (
    "Leave freeze_user_encoder unset, for fixed user vectors; or run one process per GPU with plain data parallelism: "
    "accelerate launch --multi_gpu --num_processes N your_script.py"
)


class JointTraining(nn.Module):
    """The classifier and the user tower as one module, so that both are synchronised, autocast and clipped.

    It becomes the trainer's `model_wrapped`. The trainer's `model` stays the plain classifier, which is saved alone.
    """

    tower: UserTower

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.classifier = trainer.model
        self._trainer = trainer
        self._spread = RunningMeans(["user_spread"])
        self._previous: list[torch.Tensor] = []
        self._has_warned = False

    @property
    def user_encoder(self) -> nn.Module | None:
        return self.tower.encoder.backbone if self.tower.encoder else self.tower.user_module

    def read(
        self, training_set: TrainingSet, known: AudienceData, plan: Plan, reader: RowReader, checkpoint: Path | None
    ) -> None:
        """Choose each article's users. The first call also builds the tower, which later runs train further."""
        _check_devices(self._trainer, plan)
        self._pooling = plan.choices["article_pooling"]
        self._article_of_row = np.append(training_set.articles.of_row, -1)
        audiences, vectors = _choose_users(known, plan)
        if hasattr(self, "tower"):
            self.tower.read(audiences)
        else:
            encoders = self._trainer.encoders
            if self._trainer.model_init:  # every trial of a search starts from the same weights
                encoders = encoders._replace(user_encoder=_copied(encoders.user_encoder))
                vectors = vectors and UserVectors(_copied(vectors.encoder))
            torch.default_generator.manual_seed(plan.args.seed + 1)  # so that every process builds the same tower
            self.tower = UserTower(plan.args, self.classifier, encoders, vectors, audiences, reader.width, checkpoint)
        if self.user_encoder is None and not plan.weights["article_user_weight"]:
            raise InputError(
                "With fixed user vectors the user–user loss is a constant, and article_user_weight is 0, "
                "so users would teach nothing. Give article_user_weight a value above 0."
            )
        if checkpoint:
            self.tower.load(checkpoint)

    def wrap(self) -> None:
        """Have the trainer call this module in place of its classifier."""
        trainer = self._trainer
        if self.tower.encoder:
            compat.checkpoint_alike(trainer, self.tower.encoder.backbone)
        accelerator = trainer.accelerator
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
        accelerator.ddp_handler.find_unused_parameters = True
        accelerator.prepare_model(trainer.model, evaluation_mode=True)  # or evaluation would run without autocast
        trainer.model_wrapped = accelerator.prepare_model(self)

    def forward(self, numbers: np.ndarray | None = None, **inputs: Any) -> Any:
        """The classifier's output. With the rows' `numbers`, also the two cosine losses, summed over the batch."""
        if numbers is None:
            return self.classifier(**inputs)
        output, articles = classify_and_pool(self.classifier, inputs, self._pooling)
        to_users, sums = self.tower(articles, self._article_of_row[numbers], self._trainer.audience_loss)

        # For the log, audiences are compared within a batch, since the encoder moves; a batch of one, with the last.
        latest = [part.detach() for part in sums]
        batches = [self._previous, latest] if self._previous and len(sums.size) == 1 else [latest]
        total, size, _ = map(torch.cat, zip(*batches, strict=True))
        self._spread.add(*losses.distance_between_audiences(total, size))
        self._previous = latest
        return output, {"article_user": to_users.sum(), "user_user": losses.user_user_loss_from_sums(sums).sum()}

    def take_spread(self) -> dict[str, float]:
        """The latest mean distance between users of different articles, for the log. Every process must call it."""
        accelerator = self._trainer.accelerator
        spread = self._spread.take(accelerator).get("user_spread", 1)
        if spread < losses.COLLAPSED and not self._has_warned and accelerator.is_main_process:
            self._has_warned = True
            logger.warning(
                "User vectors have collapsed: users of different articles are only %.4f apart in cosine distance, so "
                "the audience losses are near 0 and teach nothing. Leave freeze_user_encoder unset: fixed user "
                "vectors cannot collapse.",
                spread,
            )
        return self._spread.latest

    def add_weights_to(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """The caller's own optimizer lacks the tower's weights. A new group would not fit their scheduler."""
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        lacking = [weight for weight in self.tower.parameters() if weight.requires_grad and weight not in held]
        optimizer.param_groups[0]["params"].extend(lacking)
        return optimizer


def _copied(source: Any) -> Any:
    return copy.deepcopy(source) if isinstance(source, nn.Module) else source


def _check_devices(trainer: Trainer, plan: Plan) -> None:
    args = trainer.args
    refused = {
        "DataParallel": args.n_gpu > 1,
        "FSDP": plan.is_sharded,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a model split over devices": len({weight.device for weight in trainer.model.parameters()}) > 1,
    }
    for name, is_in_use in refused.items():
        if is_in_use:
            raise InputError(f"A jointly trained user encoder does not work with {name}. {WAYS_OUT}")
    static_graph = getattr(args, "ddp_static_graph", None)  # the first releases of transformers 5 lack it
    if args.world_size > 1 and (args.ddp_find_unused_parameters is False or static_graph):
        raise InputError(
            "A process whose batch has no users would hang with ddp_find_unused_parameters=False or "
            "ddp_static_graph=True. Leave both unset."
        )


def _choose_users(known: AudienceData, plan: Plan) -> tuple[Audiences, UserVectors | None]:
    """Each article's users, with their texts or else with what gives them vectors. `users=` goes before a corpus's."""
    size = audience_size(plan.args)
    tables = [kind for kind in known.texts if kind.startswith("users")]
    if len(tables) + isinstance(known.encoder, UserVectors) > 1:
        raise InputError("A jointly trained user encoder takes one thing as `users=`, not a list.")
    kinds = [source_kind(known, plan.args.user_source), *tables, USER_VECTORS, *known.texts]
    kind = next((kind for kind in kinds if kind in known.kinds and kind != USER_IDS), None)
    if kind is None:
        raise InputError(
            "A jointly trained user encoder reads users' text. Pass `users=` or a corpus that has some, "
            "or leave freeze_user_encoder unset."
        )
    if kind in known.texts:
        return known.texts[kind].first(size).compact(), None
    vectors: Any = as_users(known.encoder)
    ids = known.parts[0]
    return ids.only(np.concatenate(list(vectors.knows(ids.user_ids)))).first(size).compact(), vectors
