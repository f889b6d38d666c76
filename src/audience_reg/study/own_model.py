"""`Run(model=function)`: a model of the caller's, made anew for every run."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from audience_reg.errors import InputError
from audience_reg.models.recipes import Recipe, recipe_for

Classifier = tuple[PreTrainedModel, PreTrainedTokenizerBase]


class Facts(NamedTuple):
    """Of what a function makes under a fixed seed."""

    recipe: Recipe
    start: str  # the folder or Hub id that its weights come from, or ""
    digest: str  # of its settings and weights. The function's name or source would miss a changed setting


class OwnModel(str):
    """The function's name, which stands wherever another model's name does. Calling it calls the function."""

    function: Callable[[], Classifier]

    @classmethod
    def of(cls, function: Callable[[], Classifier]) -> Self:
        named = getattr(function, "func", function)  # a `partial` has no name of its own
        own = cls(f"{getattr(named, '__name__', 'model')}()")
        own.function = function
        return own

    def __call__(self) -> Classifier:
        made: Any = self.function()
        is_pair = isinstance(made, tuple | list) and len(made) == 2
        if not is_pair or not hasattr(made[0], "config") or not isinstance(made[1], PreTrainedTokenizerBase):
            raise InputError(f"{self} must return a Hugging Face classifier and its tokenizer, as a pair.")
        for weight in made[0].parameters():
            if weight.requires_grad:
                if hasattr(weight, "was_handed_over"):
                    raise InputError(
                        f"{self} returned weights that it has returned before, so one run would learn from another's "
                        "test articles. Load or build the model inside the function."
                    )
                weight.was_handed_over = True
        return made

    @cached_property
    def facts(self) -> Facts:
        set_seed(0)
        model, tokenizer = self()
        adapters = list(map(_settings, getattr(model, "peft_config", {}).values()))
        settings = [model, model.config, adapters, sorted(tokenizer.get_vocab().items()), tokenizer.model_max_length]
        digest = hashlib.sha256(repr(settings).encode())
        for weight in model.parameters():
            digest.update(bytes([weight.requires_grad]))
            digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy())
        return Facts(recipe_for(model), model.config.name_or_path, digest.hexdigest())


def _settings(adapter: object) -> list[str]:
    """A set has another order in every process."""
    return sorted(f"{name}={sorted(one) if isinstance(one, set) else one}" for name, one in vars(adapter).items())
