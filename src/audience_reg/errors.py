"""The error that users can act on."""

from collections.abc import Iterable


class InputError(ValueError):
    """Data or settings that cannot be used. The message names the place, the cause and the way out.

    Example:
        >>> try:
        ...     corpus = Corpus.load("corpus")
        ... except InputError as error:
        ...     print(error)
    """


class MissingColumn(InputError):
    """A table lacks a column. The message ends with advice on `columns=`, and `cause` is what comes before that."""

    cause = ""


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in list(choices):
        raise InputError(f"There is no {name} {value!r}. Choose from {', '.join(map(str, choices))}.")
