"""All that is particular to one family of models. No other file tells the families apart.

The numbers were chosen on validation articles. `benchmarks/quality/` measures what they give.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from audience_reg.errors import InputError
from audience_reg.models.cnn import CNNConfig
from audience_reg.models.han import HANConfig
from audience_reg.models.loading import load_config, was_loaded
from audience_reg.models.ngrams import NgramsConfig
from audience_reg.models.pooling import setting

FEW_ARTICLES = 5000
LABELLED_SHARE = 0.25  # of a batch, at the least
COUNTED_SHARE = 0.1  # the same, where labels and pseudo-labels weigh by their numbers


class WholeUpdate(int):
    """A batch size that is meant for a whole update, so that the trainer divides it among the devices.

    Our own models learn in a few dozen updates. If each of eight devices took a whole batch, there would be too few.
    """

    def per_batch(self, batches: int) -> int:
        """The size of each batch, if so many make an update."""
        return max(round(self / batches), 1)


class RecipeLength(int):
    """A number of epochs or steps that a recipe chose. A model that starts from its direct solution needs none."""


@dataclass(frozen=True)
class Recipe:
    """How one family of models is best trained. Whatever the caller sets wins over it.

    Attributes:
        name: The family's name, which for our own models is also that of `--model`.
        arguments: Fields of `TrainingArguments`.
        paper_arguments: What the audience paper sets instead, or None if it has no such model.
        min_steps: Epochs are added to reach this many steps, up to `max_epochs`.
        max_steps: A larger corpus is learned from part of an epoch.
        eval_batch_size: Articles that are classified at a time.
        long_read: Tokens read of each article where there are under `FEW_ARTICLES`, if more than otherwise.
        cheap_up_to: On a corpus of up to this many articles, it is quick enough to train six times unasked.
        is_pretrained: Its encoder knows more than the training articles, so the teacher reads them with it.
        is_ours: It is built from the training articles, and ends in one linear layer.
        takes_word_vectors: It can start from pretrained word vectors.
        memorises: A number of articles. It fits about so many perfectly, which leaves its bias to chance. It would
            memorise labels that recur in every batch, so labels and pseudo-labels weigh by their numbers.
    """

    name: str
    arguments: Mapping[str, Any]
    paper_arguments: Mapping[str, Any] | None = None
    min_steps: int = 200
    max_epochs: int = 200
    max_steps: float = math.inf
    eval_batch_size: int = 32
    long_read: int | None = None
    cheap_up_to: float = 0
    is_pretrained: bool = False
    is_ours: bool = False
    takes_word_vectors: bool = False
    memorises: int = 0

    def arguments_for(self, articles: int) -> dict[str, Any]:
        """`arguments`, suited to this many training articles."""
        return dict(self.arguments)

    def length_for(self, epochs: float, steps_per_epoch: int) -> dict[str, int]:
        """The argument that keeps training between `min_steps` and `max_steps`, if `epochs` would not."""
        if epochs * steps_per_epoch > self.max_steps:
            return {"max_steps": RecipeLength(self.max_steps)}
        needed = min(math.ceil(self.min_steps / steps_per_epoch), self.max_epochs)
        return {"num_train_epochs": RecipeLength(needed)} if needed > epochs else {}

    def has_length_and_rate_of(self, args: Any) -> bool:
        """Whether these `TrainingArguments` leave both to the recipe."""
        length = args.max_steps if args.max_steps > 0 else args.num_train_epochs
        return isinstance(length, RecipeLength) and args.learning_rate == self.arguments["learning_rate"]

    def labelled_share(self, *, is_taught: bool) -> float:
        """The default of `min_labelled_share`, which says how often labels recur and so goes with their weight."""
        return COUNTED_SHARE if self.memorises and is_taught else LABELLED_SHARE

    def tokens_for(self, articles: int) -> int | None:
        """How many tokens of an article a new model reads, or None for its config's default."""
        return self.long_read if articles < FEW_ARTICLES else None


class NgramsRecipe(Recipe):
    """The model learns best in about 80 steps: fewer leave rare classes unlearned, and many more learn noise."""

    def arguments_for(self, articles: int) -> dict[str, Any]:
        batch_size = min(max(math.ceil(articles / 27), 32), 512)  # 27 steps in each of three epochs
        steps_per_epoch = math.ceil(max(articles, 1) / batch_size)
        epochs = max(3, math.ceil(40 / steps_per_epoch))
        suited = {"per_device_train_batch_size": WholeUpdate(batch_size), "num_train_epochs": RecipeLength(epochs)}
        return {**self.arguments, **suited, **self.length_for(epochs, steps_per_epoch)}


def _paper(batch_size: int, prediction_weight: float, cosine_weight: float) -> dict[str, Any]:
    """Section 4.2 of the audience paper. It sets no limit on epochs: early stopping ends the run."""
    return {
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "num_train_epochs": 100,
        "logging_steps": 50,
        "patience": 7,
        "metric_for_best_model": "loss",
        "per_device_train_batch_size": batch_size,
        "prediction_weight": prediction_weight,
        "article_user_weight": cosine_weight,
        "user_user_weight": cosine_weight,
    }


# The paper's word models, where no pretrained vectors are given.
PAPER_CONFIG = {"embedding_size": 300, "word_dropout": 0.0}

_FROM_SCRATCH = {
    "per_device_train_batch_size": 32,
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.1,
    "weight_decay": 0.0,
}

NGRAMS = NgramsRecipe(
    "ngrams",
    {
        **_FROM_SCRATCH,
        "learning_rate": 0.025,
        "per_device_train_batch_size": 64,
        "adam_epsilon": 1e-4,  # or Adam would move a feature of one article as far as one of thousands
        "max_grad_norm": 0.0,
    },
    min_steps=1,
    max_steps=2000,
    eval_batch_size=256,
    cheap_up_to=math.inf,
    is_ours=True,
    memorises=256,
)
CNN = Recipe(
    "cnn",
    {**_FROM_SCRATCH, "learning_rate": 3e-3},
    paper_arguments=_paper(32, 0.8, 0.1),
    long_read=2000,  # the rest of a long article adds to few examples, and only slows training on many
    cheap_up_to=2000,
    is_ours=True,
    takes_word_vectors=True,
)
HAN = Recipe(
    "han",
    {**_FROM_SCRATCH, "learning_rate": 5e-3},
    paper_arguments=_paper(32, 0.5, 0.25),
    cheap_up_to=2000,
    is_ours=True,
    takes_word_vectors=True,
)
UNTRAINED = Recipe(
    "untrained",
    {"learning_rate": 5e-5, "num_train_epochs": 3, "per_device_train_batch_size": 16, "warmup_steps": 0.06},
    paper_arguments=_paper(8, 0.33, 0.33),
    max_epochs=50,
)
PRETRAINED = replace(UNTRAINED, name="pretrained", is_pretrained=True)

# For a pretrained model that is tuned without labels. Only the cosine losses move it, and it must move further.
TUNING_ARGUMENTS = {"learning_rate": 1e-4, "per_device_train_batch_size": 32}

_BY_MODEL_TYPE = {NgramsConfig.model_type: NGRAMS, CNNConfig.model_type: CNN, HANConfig.model_type: HAN}
OUR_RECIPES = {recipe.name: recipe for recipe in _BY_MODEL_TYPE.values()}
DEFAULTS: dict[str, dict[str, Any]] = {name: dict(recipe.arguments) for name, recipe in OUR_RECIPES.items()}


def recipe_for(model: nn.Module) -> Recipe:
    """The recipe of any classifier, by its config and by whether its weights were loaded."""
    return _BY_MODEL_TYPE.get(setting(model, "model_type"), PRETRAINED if was_loaded(model) else UNTRAINED)


def recipe_named(name: str) -> Recipe:
    """The recipe of what `--model` names: one of our families, a folder or a Hub id."""
    if is_built_anew(name):
        return OUR_RECIPES[name]
    try:
        return _BY_MODEL_TYPE.get(load_config(name).model_type, PRETRAINED)
    except InputError:  # loading the model reports it
        return PRETRAINED


def is_built_anew(name: str) -> bool:
    """Whether this names one of our families, and not a saved model."""
    return name in OUR_RECIPES


def ngrams_arguments(articles: int) -> dict[str, Any]:
    """The training arguments that suit an n-gram model. With them, `AudienceTrainer` learns what `train` does.

    Args:
        articles: The number of training rows, unlabelled ones included.

    Returns:
        Fields of `TrainingArguments`: `DEFAULTS["ngrams"]`, with a batch size and a length that suit that number.

    Example:
        >>> args = TrainingArguments("out", **ngrams_arguments(len(train_dataset)))
    """
    return NGRAMS.arguments_for(articles)
