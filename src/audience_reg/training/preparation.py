"""All that the trainer works out before its first step: the targets, then the weights of their losses."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import nn, random

from audience_reg.data.audience_data import AudienceData
from audience_reg.data.labels import REGRESSION
from audience_reg.errors import InputError
from audience_reg.models.pooling import backbone_of, is_bare_encoder
from audience_reg.models.recipes import Recipe, recipe_for
from audience_reg.storage.memo import content_hash
from audience_reg.training import compat, processes
from audience_reg.training import plan as weights
from audience_reg.training.arguments import (
    ENCODED_WRITERS,
    FIXED_WRITERS,
    AudienceTrainingArguments,
    audience_size,
    with_defaults,
)
from audience_reg.training.checkpoints import Resumed, key_of_version_1
from audience_reg.training.head.layer import TargetScale, output_layer
from audience_reg.training.head.warm_start import HeadStart, pseudo_labels_of, start_head, with_projection
from audience_reg.training.loss import AudienceLoss
from audience_reg.training.targets.audiences import Shares, gather_audiences, source_kind
from audience_reg.training.targets.encoders import Encoders
from audience_reg.training.targets.first_pass import FirstPass
from audience_reg.training.targets.table import AudienceTargets, TargetSettings, build_targets
from audience_reg.training.targets.users import Users
from audience_reg.training.training_set import TrainingSet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """What the trainer was given beside the arguments of `Trainer`."""

    shares: Shares
    users: Sequence[Users]
    encoders: Encoders
    audience_loss: AudienceLoss | None = None
    met_a_trainer: bool = False  # whether the model was another trainer's before


@dataclass(frozen=True)
class Prepared:
    """What one call of `train` learns from.

    Attributes:
        args: The caller's, with the trainer's choices in the open fields other than the weights.
        head_start: The linear probe, or why there is none.
        refits_bias: Whether the last layer's bias is fitted to the pseudo-labels again after training.
        scale: That of a regression which trains on standardised targets.
        saves_standardised: Whether its checkpoints are on that scale too, as in a run that an older release began.
    """

    training_set: TrainingSet
    args: AudienceTrainingArguments
    recipe: Recipe
    targets: AudienceTargets
    weights: weights.LossWeights
    head_start: HeadStart
    refits_bias: bool
    scale: TargetScale | None
    saves_standardised: bool
    is_joint: bool
    has_own_loss: bool

    @property
    def summary(self) -> list[str]:
        """What was found and what is used, in sentences."""
        lines = list(self.targets.summary)
        if self.training_set.is_label_free:
            lines.append("No article has a label, so the cosine losses alone tune the encoder, and no head is saved.")
        return [*lines, self.head_start.remark] if self.head_start.remark else lines

    @property
    def uses_unlabelled_rows(self) -> bool:
        return self.is_joint or bool(self.weights.teacher_weight or self.weights.article_user_weight)

    @property
    def choices(self) -> dict[str, Any]:
        """What a resumed run must not choose anew."""
        others = {name: getattr(self.args, name) for name in ("min_labelled_share", "standardise_targets")}
        return asdict(self.weights) | others | {"saves_standardised": self.saves_standardised}


@dataclass(frozen=True)
class Preparation:
    """Makes the targets and the probe, and settles what the arguments leave open.

    Attributes:
        resumed: The checkpoint that the run goes on from, if any.
        shared: Whether several processes train, and divide this work among them.
        joint: Whether a user encoder is trained too.
        sharded: Whether the model's weights are spread over processes.
        has_own_loss: Whether the caller gave `compute_loss_func`.
    """

    training_set: TrainingSet
    first_pass: FirstPass
    sources: Sources
    resumed: Resumed
    _: KW_ONLY
    shared: bool
    joint: bool
    sharded: bool
    has_own_loss: bool

    def prepare(self, args: AudienceTrainingArguments, previous: AudienceTargets) -> Prepared:
        """Targets are taken from the checkpoint or from the `previous` call, if those were for the same rows."""
        if self.has_own_loss:
            self.training_set.check_one_output(self._model)
        if self.joint and self.resumed.had_teacher:
            args = with_defaults(args, {"teacher_weight": self._recipe.teacher_weight})
        # The forked random numbers leave the classifier's dropout the same as without.
        with processes.together(self.shared), compat.loading_whole_models(), random.fork_rng([]):
            targets = self._find_targets(args, previous)
            head_start = self._find_head_start(args, targets)
        return self._settle(args, targets, head_start)

    @property
    def _model(self) -> nn.Module:
        return self.first_pass.model

    @property
    def _recipe(self) -> Recipe:
        return recipe_for(self._model)

    def _wants_probe(self, args: AudienceTrainingArguments) -> bool:
        return self._recipe.is_pretrained and not self.joint if args.linear_probe is None else args.linear_probe

    def _find_targets(self, args: AudienceTrainingArguments, previous: AudienceTargets) -> AudienceTargets:
        training_set = self.training_set
        sources = self.sources
        settings = _target_settings(training_set, self._model, args, joint=self.joint)
        if not settings.teach and not settings.pull:
            return AudienceTargets()
        audiences = gather_audiences(training_set.columns, sources.shares, sources.users, args, teach=settings.teach)
        key = _key(training_set, audiences, settings, args)
        if previous.key == key:
            return previous
        older_key = partial(key_of_version_1, training_set.labels, audiences, settings, args)
        # The checkpoint may be on one machine only.
        stored = processes.once(lambda: self.resumed.targets(key, older_key, training_set))
        return stored or replace(self._make_targets(args, audiences, settings), key=key)

    def _make_targets(
        self, args: AudienceTrainingArguments, audiences: AudienceData, settings: TargetSettings
    ) -> AudienceTargets:
        training_set = self.training_set
        encoders = self.sources.encoders
        can_read_rows = self._recipe.is_pretrained and _has_article_vector(self._model) and not self.sharded
        settings = _with_encoders(settings, audiences, self._model, args, encoders, sharded=self.sharded)
        if can_read_rows and encoders.text_encoder in (None, True):
            settings = replace(settings, encode_articles=lambda texts: self.first_pass.article_vectors(len(texts)))
        labels = training_set.labels
        if training_set.task.kind == REGRESSION and labels.ndim == 2:
            labels = labels[:, 0]  # the permutation test goes by one number
        targets = build_targets(training_set.texts, labels, audiences, settings)
        if not can_read_rows or self.resumed.is_before_version_2:
            return targets
        return with_projection(
            targets, self.first_pass, args.article_pooling, args.seed, is_label_free=training_set.is_label_free
        )

    def _find_head_start(self, args: AudienceTrainingArguments, targets: AudienceTargets) -> HeadStart:
        if not self._wants_probe(args) or self.training_set.is_label_free or self.resumed.path:
            return HeadStart()
        if self.sharded:
            return HeadStart.without_probe("the model is sharded")
        if not _has_article_vector(self._model):
            return HeadStart.without_probe("the model has no `base_model`")
        pseudo_labels = None if args.teacher_weight == 0 else pseudo_labels_of(self.training_set, targets)
        met_a_trainer = self.sources.met_a_trainer
        return start_head(self.training_set, pseudo_labels, self.first_pass, args.seed, met_a_trainer=met_a_trainer)

    def _settle(self, args: AudienceTrainingArguments, targets: AudienceTargets, head_start: HeadStart) -> Prepared:
        training_set = self.training_set
        recipe = self._recipe
        joint = self.joint
        taught = args.teacher_weight != 0 and (targets.pseudo_labels is not None or training_set.has_pseudo_labels)
        began_with = self.resumed.choices(args, recipe, training_set.labelled, taught=taught, joint=joint)
        settled = weights.settle_weights(
            args,
            recipe,
            training_set.labelled,
            taught=taught,
            pulled=joint or targets.vectors is not None,
            joint=joint,
            label_free=training_set.is_label_free,
            resumed=began_with,
        )
        by_count = weights.weighs_by_count(args, recipe, taught=taught) and not joint
        # The caller's own loss expects the caller's unit, and may weigh the classes already.
        defaults = {
            "min_labelled_share": weights.labelled_share(recipe, by_count=by_count),
            "standardise_targets": recipe.is_ours and not self.has_own_loss,
            "favour_rare_classes": not self.has_own_loss,
            "article_pooling": _default_pooling(targets, joint=joint),
        }
        args = with_defaults(args, {name: began_with.get(name, value) for name, value in defaults.items()})
        return Prepared(
            training_set,
            args,
            recipe,
            targets,
            settled,
            head_start,
            # The best checkpoint must stay as it was measured.
            refits_bias=self._wants_probe(args) and not self.has_own_loss and not args.load_best_model_at_end,
            scale=_target_scale(training_set, self._model, args),
            saves_standardised=began_with.get("saves_standardised", self.resumed.path is not None),
            is_joint=joint,
            has_own_loss=self.has_own_loss,
        )


def _has_article_vector(model: nn.Module) -> bool:
    return backbone_of(model) is not model or is_bare_encoder(model)


def _default_pooling(targets: AudienceTargets, *, joint: bool) -> str | None:
    """None stands for what the model's own head reads."""
    if joint:
        return "max"  # as in the audience paper
    return "mean" if targets.projection else None


def _target_settings(
    training_set: TrainingSet, model: nn.Module, args: AudienceTrainingArguments, *, joint: bool
) -> TargetSettings:
    task = training_set.task
    is_teachable = not (task.kind == REGRESSION and task.outputs > 1)  # a teacher judges one number
    needs_teacher = not training_set.labelled.all() and not (
        training_set.has_pseudo_labels or training_set.is_label_free
    )
    pull = training_set.has_audiences and weights.wants_cosine_losses(args) and not joint
    if pull and not _has_article_vector(model) and weights.tests_audiences(args):
        logger.warning("The model has no `base_model` to take an article vector from, so the cosine losses are off.")
        pull = False
    return TargetSettings(
        outputs=1 if task.kind == REGRESSION else task.outputs,
        teach=needs_teacher and is_teachable and weights.wants_teacher(args, joint=joint),
        pull=pull,
        permutation_test=weights.tests_audiences(args),
        user_user_weight=weights.user_user_weight(args),
        audience_size=audience_size(args, automatic=None),
        max_writers=audience_size(args, automatic=FIXED_WRITERS),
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
        settings = replace(settings, encode_articles=encoders.for_articles())
    if not settings.pull:
        return settings
    if encoders.user_encoder is not None and not audiences.texts:
        raise InputError("`user_encoder` reads users' text, and there is none. Pass `users=`, or leave it out.")
    encode_users = encoders.for_users(model, args, sharded=sharded) if audiences.texts else None
    writers = audience_size(args, automatic=ENCODED_WRITERS) if encode_users else settings.max_writers
    source = source_kind(audiences, args.user_source)
    return replace(settings, only_kind=source, encode_users=encode_users, max_writers=writers)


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
