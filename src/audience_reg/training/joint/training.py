"""Fit a jointly trained user encoder into a `Trainer`."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import nn
from transformers import Trainer

from audience_reg.data import Corpus
from audience_reg.data.audience_data import USER_VECTORS
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models.pooling import run_and_pool
from audience_reg.parallel import hidden_progress
from audience_reg.training import compat
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size
from audience_reg.training.collator import AudienceCollator, Collate
from audience_reg.training.joint import checkpoints
from audience_reg.training.joint.tower import JointModel, UserTower
from audience_reg.training.label_losses import Batch, Output
from audience_reg.training.loss import CosineTerms
from audience_reg.training.plan import wants_cosine_losses
from audience_reg.training.preparation import Prepared, Sources
from audience_reg.training.rows import RowTransform
from audience_reg.training.targets.audiences import WITHOUT_USERS, gather_audiences, source_kind
from audience_reg.training.targets.encoders import is_sharded
from audience_reg.training.targets.users import (
    InlineTexts,
    Keys,
    Users,
    UserTable,
    UserVectors,
    as_users,
    require_column,
)

logger = logging.getLogger(__name__)

WAYS_OUT = (
    "Leave freeze_user_encoder unset, for fixed user vectors; or run one process per GPU with plain data parallelism: "
    "accelerate launch --multi_gpu --num_processes N your_script.py"
)


class JointTraining:
    """All that one trainer needs for a trained user encoder. It is also the `Forward` of that trainer's loss.

    The trainer's `model` stays the plain classifier, so that it is saved alone. Its `model_wrapped` becomes `model`
    here, which holds the classifier and the user tower, so that both are synchronised, autocast and clipped.
    """

    model: JointModel

    def __init__(self, trainer: Trainer) -> None:
        _check_devices(trainer)
        self._trainer = trainer
        self._tower: UserTower | None = None

    @staticmethod
    def is_wanted(args: AudienceTrainingArguments, checkpoint: Path | None) -> bool:
        """A checkpoint of joint training resumes that way, whatever the arguments say."""
        return checkpoints.is_joint(checkpoint) or (args.freeze_user_encoder is False and wants_cosine_losses(args))

    @property
    def user_encoder(self) -> nn.Module | None:
        if self._tower is None:
            return None
        return self._tower.encoder.backbone if self._tower.encoder else self._tower.user_module

    def set_up(
        self,
        prepared: Prepared,
        sources: Sources,
        transform: RowTransform,
        collator: AudienceCollator,
        example: Batch,
        checkpoint: Path | None,
    ) -> Collate:
        """Build or restore the user tower, and wrap it with the classifier.

        `transform` is changed to pass each row's users on, and the result is the collator for such rows. `example` is
        a batch of articles, which shows how wide their vectors are.
        """
        trainer = self._trainer
        args = prepared.args
        users, audiences, are_in_rows = _find_users(prepared, sources)
        chosen = _choose_users(users, as_list(audiences), audience_size(args))
        tower = self._tower = self._tower or self._build_tower(args, sources, users, chosen, example, checkpoint)
        if tower.fixed_users and prepared.weights.article_user_weight == 0:
            raise InputError(
                "With fixed user vectors the user–user loss is a constant, and article_user_weight is 0, "
                "so users would teach nothing. Give article_user_weight a value above 0."
            )
        if checkpoint:
            self.load(checkpoint)
        if tower.encoder and compat.wants_checkpointing(args, trainer.model):
            tower.encoder.save_memory()

        self.model = JointModel(trainer.model, tower, args.article_pooling)
        accelerator = trainer.accelerator
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
        accelerator.ddp_handler.find_unused_parameters = True
        accelerator.prepare_model(trainer.model, evaluation_mode=True)  # or evaluation would run without autocast
        trainer.model_wrapped = accelerator.prepare_model(self.model)

        transform.drop.discard(users.column)
        transform.has_fixed_users = tower.encoder is None
        if tower.fixed_users and not prepared.training_set.is_stream:
            with hidden_progress(args.disable_tqdm or not trainer.is_local_process_zero()):
                transform.added["audience_sums"] = tower.fixed_users.sums(chosen, together=True)
        elif not are_in_rows:
            transform.added[users.column] = audiences
        return tower.collator(collator, args.device)

    def __call__(self, wrapped: nn.Module, inputs: dict[str, Any]) -> tuple[Output, CosineTerms | None]:
        model = self.model if wrapped is self._trainer.model else wrapped
        return model(**inputs)

    def add_weights_to(self, optimizer: torch.optim.Optimizer) -> None:
        """The caller's own optimizer lacks the tower's weights. A new group would not fit their scheduler."""
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        lacking = [
            weight for weight in self.model.tower.parameters() if weight.requires_grad and id(weight) not in held
        ]
        optimizer.param_groups[0]["params"].extend(lacking)

    def save(self, checkpoint: Path) -> None:
        assert self._tower is not None
        checkpoints.save(checkpoint, self._tower.changing_weights() | self._tower.frozen_copy, self._tower.words)

    def load(self, checkpoint: Path) -> None:
        assert self._tower is not None
        checkpoints.restore(self._tower.changing_weights(), checkpoint)

    def _build_tower(
        self,
        args: AudienceTrainingArguments,
        sources: Sources,
        users: Users,
        chosen: list[Keys],
        example: Batch,
        checkpoint: Path | None,
    ) -> UserTower:
        classifier = self._trainer.model
        encoders = sources.encoders
        if self._trainer.model_init and isinstance(encoders.user_encoder, nn.Module):
            # Every trial of a search starts from the same weights.
            encoders = replace(encoders, user_encoder=copy.deepcopy(encoders.user_encoder))
        if self._trainer.model_init and isinstance(users, UserVectors) and users.is_trainable:
            users = copy.deepcopy(users)
        inputs = {name: value.to(args.device) for name, value in example.items()}
        # Its own random numbers: every process builds the same tower, and the classifier's dropout is as without.
        with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
            torch.manual_seed(args.seed + 1)
            with torch.no_grad():
                _, articles = run_and_pool(classifier.eval(), inputs, "mean")
            return UserTower(
                args, classifier, encoders, users, chosen, articles.shape[-1], checkpoint, sources.audience_loss
            )


def _check_devices(trainer: Trainer) -> None:
    args = trainer.args
    refused = {
        "DataParallel": args.n_gpu > 1,
        "FSDP": trainer.is_fsdp_enabled or is_sharded(trainer.model),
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


def _find_users(prepared: Prepared, sources: Sources) -> tuple[Users, Any, bool]:
    """Who stands behind the audiences; each row's list of their ids or texts; and whether the rows hold those lists."""
    args = prepared.args
    columns = prepared.training_set.columns
    if len(sources.users) > 1:
        raise InputError("A jointly trained user encoder takes one thing as `users=`, not a list.")
    users = sources.users[0] if sources.users else InlineTexts()
    is_as_given = (args.control, args.selection, args.user_source) == ("none", "earliest", "auto")
    if sources.shares is None and is_as_given:
        require_column(users, columns)
        return users, columns[users.column], True

    audiences = gather_audiences(columns, sources.shares, sources.users, args, teach=False)
    kind = source_kind(audiences, args.user_source)
    if sources.users and audiences.ids is not None and kind not in audiences.texts:
        return users, audiences.ids.to_arrow(), False
    if kind is None and audiences.kinds:
        kind = USER_VECTORS if USER_VECTORS in audiences.kinds else next(iter(audiences.texts), None)
    if kind == USER_VECTORS and audiences.ids is not None:
        return as_users(audiences.encoder), audiences.ids.to_arrow(), False
    if kind is None or kind not in audiences.texts:
        way = "Add some to the corpus" if isinstance(sources.shares, Corpus) else "Pass `users=`"
        raise InputError(
            f"A jointly trained user encoder reads users' text. {way}, or leave freeze_user_encoder unset."
        )
    writers = audiences.texts[kind].first(audience_size(args)).compact()
    return as_users(writers.users()), writers.to_arrow(), False


def _choose_users(users: Users, audiences: list[Any], size: int | None) -> list[Keys]:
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
    raise InputError(f"No training row has an audience: {cause}. {WITHOUT_USERS}")
