"""What the classes are called is evidence: an article that resembles a class's description may belong to it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from audience_reg.errors import InputError

Descriptions = Mapping[Any, str | None] | Sequence[str | None]

PLACEHOLDER = re.compile(r"(label|class)?[\W_\d]*", re.IGNORECASE)  # such as "LABEL_0" or "3"


def describe_classes(names: Sequence[Any], descriptions: Mapping[Any, str | None] | None = None) -> list[str]:
    """A text for each class: its description, or else its name. The text is empty where the name is only a number."""
    if descriptions is not None and not isinstance(descriptions, Mapping):
        raise InputError('class_descriptions maps a class\'s name to a sentence, as in {"spam": "Unwanted adverts"}.')
    names = [str(name) for name in names]
    texts = ["" if PLACEHOLDER.fullmatch(name) else name.replace("_", " ") for name in names]
    numbers = {name.lower(): number for number, name in enumerate(names)}  # a corpus's labels are read in lower case
    numbers |= {name: number for number, name in enumerate(names)}
    for name, text in (descriptions or {}).items():
        number = numbers.get(str(name), numbers.get(str(name).strip().lower()))
        if number is None:
            raise InputError(f'class_descriptions describes "{name}", which is none of the classes {names[:20]}.')
        if not isinstance(text, str | None):
            raise InputError(f'The description of "{name}" is a {type(text).__name__}. Give a sentence.')
        if text is not None:
            texts[number] = text
    return texts


def checked_descriptions(descriptions: Descriptions | None, classes: int) -> list[str]:
    """A text for each class, from any form that `AudienceTeacher.fit` takes."""
    if descriptions is None:
        return [""] * classes
    if isinstance(descriptions, Mapping) and not any(isinstance(key, str) for key in descriptions):
        return describe_classes(range(classes), descriptions)
    if isinstance(descriptions, str) or len(descriptions) != classes:
        raise InputError(f"class_descriptions needs a text for each of the {classes} classes, in their order.")
    if isinstance(descriptions, Mapping):
        return describe_classes(list(descriptions), descriptions)
    return describe_classes(range(classes), dict(enumerate(descriptions)))
