"""All that the trainer works out before its first step: the targets, then the weights of their losses."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import nn, random

from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import REGRESSION
from audience_reg.errors import InputError
from audience_reg.models.recipes import Recipe, recipe_for
from audience_reg.storage.memo import content_hash
from audience_reg.training import weights
from audience_reg.training.arguments import AudienceTrainingArguments, audience_size, with_defaults
from audience_reg.training.audiences import Shares, gather_audiences, source_kind
from audience_reg.training.checkpoints import Resumed
from audience_reg.training.encoders import Encoders
from audience_reg.training.head import TargetScale, output_layer
from audience_reg.training.pooling import backbone_of
from audience_reg.training.targets import AudienceTargets, TargetSettings, build_targets
from audience_reg.training.training_set import TrainingSet
from audience_reg.training.users import Users

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """What the trainer was given beside the arguments of `Trainer`."""

    shares: Shares
    users: Sequence[Users]
    encoders: Encoders


@dataclass(frozen=True)
class Prepared:
    """What one call of `train` learns from.

    Attributes:
        args: The caller's, with the trainer's choices in the open fields other than the weights.
        scale: That of a regression which trains on standardised targets.
    """

    training_set: TrainingSet
    args: AudienceTrainingArguments
    recipe: Recipe
    targets: AudienceTargets
    weights: weights.LossWeights
    scale: TargetScale | None
    is_joint: bool

    @property
    def uses_unlabelled_rows(self) -> bool:
        return self.is_joint or bool(self.weights.teacher_weight or self.weights.article_user_weight)

    @property
    def choices(self) -> dict[str, Any]:
        """What a resumed run must not choose anew."""
        others = {name: getattr(self.args, name) for name in ("min_labelled_share", "standardise_targets")}
        return asdict(self.weights) | others


def prepare(
    training_set: TrainingSet,
    model: nn.Module,
    args: AudienceTrainingArguments,
    sources: Sources,
    *,
    accelerator: Accelerator,
    joint: bool,
    sharded: bool,
    resumed: Resumed,
    previous: AudienceTargets | None,
) -> Prepared:
    """Make the targets once for all processes, and settle what the arguments leave open.

    Targets are taken from the `resumed` checkpoint or the `previous` call, if those were for the same rows.
    """
    settings = _target_settings(training_set, model, args, joint=joint)

    def find_targets() -> AudienceTargets:
        audiences = gather_audiences(training_set.columns, sources.shares, sources.users, args, teach=settings.teach)
        key = _key(training_set, audiences, settings, args)
        known = previous if previous and previous.key == key else resumed.targets(key, training_set)
        if known:
            return known
        with random.fork_rng([]):  # the classifier's dropout is the same as without
            complete = _with_encoders(settings, audiences, model, args, sources.encoders, sharded=sharded)
            labels = training_set.labels
            if training_set.task.kind == REGRESSION and labels.ndim == 2:
                labels = labels[:, 0]  # the permutation test goes by one number
            return replace(build_targets(training_set.texts, labels, audiences, complete), key=key)

    targets = _on_main_process(accelerator, find_targets) if settings.teach or settings.pull else AudienceTargets()

    recipe = recipe_for(model)
    labelled = training_set.labelled
    taught = args.teacher_weight != 0 and (targets.pseudo_labels is not None or training_set.has_pseudo_labels)
    pulled = joint or targets.vectors is not None
    began_with = resumed.choices(args, recipe, labelled, taught=taught, joint=joint)
    settled = weights.settle_weights(
        args, recipe, labelled, taught=taught, pulled=pulled, joint=joint, resumed=began_with
    )
    defaults = {
        "min_labelled_share": weights.labelled_share(recipe, taught=taught),
        "standardise_targets": recipe.is_ours,
        "article_pooling": "max" if joint else None,  # as in the audience paper
    }
    args = with_defaults(args, {name: began_with.get(name, value) for name, value in defaults.items()})
    return Prepared(training_set, args, recipe, targets, settled, _target_scale(training_set, model, args), joint)


def _target_settings(
    training_set: TrainingSet, model: nn.Module, args: AudienceTrainingArguments, *, joint: bool
) -> TargetSettings:
    task = training_set.task
    is_teachable = not (task.kind == REGRESSION and task.outputs > 1)  # a teacher judges one number
    needs_teacher = not training_set.labelled.all() and not training_set.has_pseudo_labels
    pull = training_set.has_audiences and weights.wants_cosine_losses(args) and not joint
    if pull and backbone_of(model) is model and weights.tests_audiences(args):
        logger.warning("The model has no `base_model` to take an article vector from, so the cosine losses are off.")
        pull = False
    return TargetSettings(
        outputs=1 if task.kind == REGRESSION else task.outputs,
        teach=needs_teacher and is_teachable and weights.wants_teacher(args, joint=joint),
        pull=pull,
        test=weights.tests_audiences(args),
        user_user_weight=weights.user_user_weight(args),
        audience_size=audience_size(args, automatic=None),
        writers=audience_size(args),
        seed=args.seed,
    )


def _with_encoders(
    settings: TargetSettings,
    audiences: AudienceData,
    model: nn.Module,
    args: AudienceTrainingArguments,
    encoders: Encoders,
    *,
    sharded: bool,
) -> TargetSettings:
    """Add what depends on the audiences, or is costly to load."""
    if settings.teach:
        settings = replace(settings, encode_articles=encoders.for_articles(model, sharded=sharded))
    if not settings.pull:
        return settings
    if encoders.user_encoder is not None and not audiences.texts:
        raise InputError("`user_encoder` reads users' text, and there is none. Pass `users=`, or leave it out.")
    encode_users = encoders.for_users(model, args, sharded=sharded) if audiences.texts else None
    return replace(settings, source=source_kind(audiences, args.user_source), encode_users=encode_users)


def _key(
    training_set: TrainingSet, audiences: AudienceData, settings: TargetSettings, args: AudienceTrainingArguments
) -> str:
    """A hash of what decides the targets. The classifier's weights are no part of it, since training moves them."""
    reading = [
        args.user_source,
        args.freeze_user_encoder,
        args.user_pooling,
        args.article_pooling,
        args.max_user_length,
    ]
    members = [(part.indptr, part.indices.astype("int64")) for part in audiences.parts]
    return content_hash(settings, reading, training_set.labels, training_set.text_hash(), audiences.describe(), members)


def _target_scale(training_set: TrainingSet, model: nn.Module, args: AudienceTrainingArguments) -> TargetScale | None:
    is_one_number = training_set.task.kind == REGRESSION and training_set.labels.ndim == 1
    if not (args.standardise_targets and is_one_number and training_set.labelled.any()):
        return None
    head = output_layer(model)
    return None if head is None else TargetScale.of(training_set.labels, head)


def _on_main_process(accelerator: Accelerator, find: Callable[[], AudienceTargets]) -> AudienceTargets:
    if accelerator.num_processes == 1:
        return find()
    outcome: AudienceTargets | InputError | None = None
    if accelerator.is_main_process:
        try:
            outcome = find()
        except InputError as error:  # the others would wait for ever
            outcome = error
    [shared] = broadcast_object_list([outcome])
    if isinstance(shared, InputError):
        raise shared
    return shared
