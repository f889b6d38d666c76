"""Fit the audience paper's jointly trained user encoder into a `Trainer`."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import nn

from audience_reg.errors import InputError
from audience_reg.training import compat, rows, text_vectors
from audience_reg.training.arguments import audience_size
from audience_reg.training.audience_side import AudienceSide, JointModel, choose_users
from audience_reg.training.pooling import classify_and_pool
from audience_reg.training.preparation import Preparation
from audience_reg.training.sharers import Sharers
from audience_reg.training.users import InlineTexts, Users, as_users, require_column

WAYS_OUT = (
    "Leave freeze_user_encoder unset, for fixed user vectors; or run one process per GPU with plain data parallelism: "
    "accelerate launch --multi_gpu --num_processes N your_script.py"
)


def check_devices(trainer: Any) -> None:
    args = trainer.args
    refused = {
        "DataParallel": args.n_gpu > 1,
        "FSDP": trainer.is_fsdp_enabled or not text_vectors.is_whole(trainer.model),
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a model split over devices": len({weight.device for weight in trainer.model.parameters()}) > 1,
    }
    for name in filter(refused.get, refused):
        raise InputError(f"A jointly trained user encoder does not work with {name}. {WAYS_OUT}")
    static = getattr(args, "ddp_static_graph", None)  # the first releases of transformers 5 lack it
    if args.world_size > 1 and (args.ddp_find_unused_parameters is False or static):
        raise InputError(
            "A process whose batch has no users would hang with ddp_find_unused_parameters=False or "
            "ddp_static_graph=True. Leave both unset."
        )


def find_users(prepared: Preparation) -> tuple[Users, Any]:
    """Who stands behind the rows' audiences, and those audiences: a list of ids or texts for each row."""
    if len(prepared.users) > 1:
        raise InputError("A jointly trained user encoder takes one thing as `users=`, not a list.")
    users = prepared.users[0] if prepared.users else InlineTexts()
    if prepared.shares is None:
        require_column(users, prepared.columns)
        return users, prepared.columns[users.column]
    sharers = prepared.sharers()
    if prepared.users and not isinstance(prepared.shares, Sharers) and sharers.ids is not None:
        return users, sharers.ids.to_arrow()
    if sharers.encoder is not None and sharers.ids is not None:
        return as_users(sharers.encoder), sharers.ids.to_arrow()
    if not sharers.texts:
        raise InputError(
            "A jointly trained user encoder reads users' text. Pass `users=`, or leave freeze_user_encoder unset."
        )
    writers = next(iter(sharers.texts.values()))
    return as_users(writers.users()), writers.to_arrow()


class Joint:
    """The user encoder of one trainer, and the module that holds it together with the classifier."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.side: AudienceSide | None = None
        self.model: JointModel | None = None

    def set_up(
        self, args: Any, prepared: Preparation, example: Mapping[str, Any], checkpoint: Path | None
    ) -> tuple[AudienceSide, dict[str, Any]]:
        """Build or restore the side, and wrap it with the classifier. Also returns the columns that the rows need."""
        trainer = self.trainer
        check_devices(trainer)
        users, audiences = find_users(prepared)
        chosen = choose_users(users, rows.as_list(audiences), audience_size(args))
        side = self.side = self.side or self._build(args, prepared, users, chosen, example, checkpoint)
        if checkpoint:
            side.load(checkpoint)
        if side.encoder and compat.wants_checkpointing(args, trainer.model):
            side.encoder.save_memory()

        self.model = JointModel(trainer.model, side, args.article_pooling)
        accelerator = trainer.accelerator
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
        accelerator.ddp_handler.find_unused_parameters = True
        accelerator.prepare_model(trainer.model, evaluation_mode=True)  # or evaluation would run without autocast
        trainer.model_wrapped = accelerator.prepare_model(self.model)

        added = {} if prepared.shares is None else {users.column: audiences}
        if not rows.is_stream(prepared.dataset) and side.frozen:
            added = {"audience_sums": side.sum_all(chosen, trainer.is_local_process_zero() and not args.disable_tqdm)}
        return side, added

    def _build(
        self, args: Any, prepared: Preparation, users: Users, chosen: list, example: Mapping, checkpoint: Path | None
    ) -> AudienceSide:
        model, encoder = self.trainer.model, prepared.encoders["user_encoder"]
        inputs = {name: value.to(args.device) for name, value in example.items() if name != "labels"}
        if self.trainer.model_init and isinstance(encoder, nn.Module):
            encoder = copy.deepcopy(encoder)  # every trial starts from the same weights
        # Its own random numbers: every process builds the same side, and the classifier's dropout is as without.
        with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
            torch.manual_seed(args.seed + 1)
            with torch.no_grad():
                _, vectors = classify_and_pool(model.eval(), inputs, "mean")
            return AudienceSide(
                args,
                model,
                prepared.encoders["tokenizer"],
                users=users,
                chosen=chosen,
                user_encoder=encoder,
                user_tokenizer=prepared.encoders["user_tokenizer"],
                article_width=vectors.shape[-1],
                checkpoint=checkpoint,
            )

    def complete(self, optimizer: torch.optim.Optimizer) -> None:
        """The caller's own optimizer lacks the side's weights. A new group would not fit their scheduler."""
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        weights = self.side.parameters() if self.side else ()
        optimizer.param_groups[0]["params"].extend(one for one in weights if one.requires_grad and id(one) not in held)
