"""Build or load the text classifier that `--model` names."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from audience_reg.data.labels import PROBLEM_TYPES, SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.models import PooledTransformerForSequenceClassification, build_classifier
from audience_reg.models.extend import with_new_words
from audience_reg.models.loading import length_limit, load_config, load_tokenizer, loading, padding_side
from audience_reg.models.recipes import PAPER_CONFIG, is_built_anew, recipe_named
from audience_reg.models.token_columns import Texts
from audience_reg.study.setups import Run
from audience_reg.training.checkpoints import Resumed

logger = logging.getLogger(__name__)


def check_model(run: Run) -> None:
    """Refuse a model that cannot be found, and options that it has no use for."""
    recipe = recipe_named(run.model)
    if run.preset and recipe.paper_arguments is None:
        raise InputError(f"The papers have no settings for {recipe.name}. Leave out the preset, or choose cnn or han.")
    if run.word_vectors and not (is_built_anew(run.model) and recipe.takes_word_vectors):
        raise InputError(f"Word vectors are for cnn and han; {run.model} has its own. Leave out word_vectors.")
    recomputes = run.training.get("activation_checkpointing") or run.training.get("gradient_checkpointing")
    if recomputes and recipe.is_ours:
        raise InputError(f"Activation checkpointing is for transformers. {run.model} has no layers to recompute.")
    if run.max_length is not None and run.max_length < 3:
        raise InputError(f"max_length is {run.max_length}. It must be 3 or more.")
    if not is_built_anew(run.model):
        load_config(run.model)
    if run.user_encoder:
        load_config(run.user_encoder)


def article_length(run: Run, articles: int, checkpoint: str | None) -> int | None:
    """How many tokens of an article to read, or None for the model's own limit.

    `articles` counts the unlabelled training articles too, so that every setup of a comparison reads the same text.
    """
    if run.max_length or run.preset or not is_built_anew(run.model):
        return run.max_length
    recipe = recipe_named(run.model)
    if checkpoint and recipe.long_read:  # the length decided its vocabulary
        return load_config(checkpoint).max_tokens
    return recipe.tokens_for(articles)


def user_length(run: Run, model: PreTrainedModel) -> int | None:
    """How many tokens of a user to read, where the tokenizer's limit was changed for the articles' sake."""
    if run.user_encoder:
        return None
    if is_built_anew(run.model):
        was_lengthened = recipe_named(run.model).long_read and not run.max_length
        return type(model.config).max_tokens if was_lengthened else None
    return length_limit(model.base_model, load_tokenizer(run.model)) if run.max_length else None


def new_classifier(
    run: Run, texts: Texts, label_names: Sequence[str], task: str = SINGLE_LABEL, checkpoint: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A classifier to be trained on `texts`, and its tokenizer, which knows how many tokens it reads."""
    if not is_built_anew(run.model):
        model, tokenizer = _load(run, label_names, task)
        # A checkpoint from before vocabularies were extended resumes with the one that it has.
        keeps_vocabulary = checkpoint and Resumed(Path(checkpoint)).is_before_version_2
        if recipe_named(run.model).is_ours and not keeps_vocabulary:
            return with_new_words(model, tokenizer, texts)
        return model, tokenizer
    config: dict[str, Any] = {"problem_type": PROBLEM_TYPES[task]}
    if run.preset == "paper" and not run.word_vectors:
        config |= PAPER_CONFIG
    return build_classifier(
        run.model, texts, label_names, word_vectors=run.word_vectors, max_length=run.max_length, **config
    )


def _load(run: Run, label_names: Sequence[str], task: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    recipe = recipe_named(run.model)
    classes: dict[str, Any] = {
        "id2label": dict(enumerate(label_names)),
        "label2id": {name: index for index, name in enumerate(label_names)},
        "problem_type": PROBLEM_TYPES[task],
    }
    with loading(run.model):
        if run.preset == "paper" and not recipe.is_ours:
            model = PooledTransformerForSequenceClassification.from_backbone(run.model, **classes)
        else:
            model = AutoModelForSequenceClassification.from_pretrained(
                run.model, **classes, ignore_mismatched_sizes=True, dtype=torch.float32, trust_remote_code=False
            )
    saved_names = list(load_config(run.model).id2label.values())
    if recipe.is_ours and saved_names != list(label_names):  # what it says of its old classes is wrong for these
        _reset_head(model)
        logger.info(
            "The starting model has the classes %s, and these labels have %s. So it gets a new head, for those.",
            saved_names,
            list(label_names),
        )
    return model, tokenizer_for(model, run)


def _reset_head(model: PreTrainedModel) -> None:
    model.classifier.load_state_dict(type(model)(model.config).classifier.state_dict())


def tokenizer_for(model: PreTrainedModel, run: Run) -> PreTrainedTokenizerBase:
    """The saved model's tokenizer, set to pad as that model needs and to read as much as the run asks."""
    tokenizer = load_tokenizer(run.model)
    tokenizer.padding_side = padding_side(model, tokenizer)
    model.config.pad_token_id = tokenizer.pad_token_id
    if run.max_length and run.max_length > tokenizer.model_max_length:
        raise InputError(f"max_length is {run.max_length}, and {run.model} reads {tokenizer.model_max_length} tokens.")
    if run.max_length or not recipe_named(run.model).is_ours:  # our own tokenizers know their limit
        tokenizer.model_max_length = run.max_length or length_limit(model.base_model, tokenizer)
    return tokenizer
